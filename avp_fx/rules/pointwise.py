"""Turns a formula for a function of one number into a rule."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from typing import Any, TypeAlias

import sympy
import torch
from torch import Tensor

from avp_fx.core import gaussian
from avp_fx.core.errors import OptionError
from avp_fx.core.gaussian import Matched
from avp_fx.core.layout import Map
from avp_fx.core.numerics import TINY, unless_rounding
from avp_fx.estimators.belief import Jump
from avp_fx.estimators.linearization import Linearization
from avp_fx.rules.affine import broadcast_shape, broadcaster, by_slope
from avp_fx.rules.registry import Rule, rule
from avp_fx.rules.step import Random, Refusal, Step, aligned, randoms

X = sympy.Symbol("x", real=True)
SMOOTH_POINTS, ROUGH_POINTS = 16, 64
# The grid over a uniform u is even in its logit, where the tails that log u reaches are wide.
_UNIFORM_POINTS, _UNIFORM_REACH = 256, 14.0

Matcher = Callable[[Tensor, Tensor], Matched]
Formula: TypeAlias = sympy.Expr | Callable[..., sympy.Expr]


def matched(x: Random, match: Matcher, *others: Any) -> Step:
    """A pointwise step from its Gaussian moments. `others` are fixed tensors that it broadcasts with."""
    if randoms(*others):
        raise Refusal("one of its parameters is random")
    fit = broadcaster(x, shape := broadcast_shape(x, *others))

    def linearize() -> Linearization:
        jump = None if x.first_order else x.known.jump
        mean, slope, fresh = match(fit(x.mean), fit(x.var)) if jump is None else _mixed(match, x, jump, fit)
        return Linearization(mean, *by_slope(x, shape, slope), fresh)

    return Step("nonlinear", [aligned(x)], linearize)


def _mixed(match: Matcher, x: Random, jump: Jump, fit: Map) -> Matched:
    """A Gaussian for each value of the heaviest mask. The slope is the regression over both."""
    odds, rest = jump.gain.square(), (x.var - jump.loading.square()).clamp_min(0)
    sides = []
    for value in (jump.gain, -1 / jump.gain):
        var = fit(unless_rounding(jump.rest_given(value, rest), x.var))
        mean, slope, fresh = match(fit(unless_rounding(x.mean + value * jump.loading, x.mean.abs())), var)
        sides.append((mean, slope, slope * var, torch.addcmul(fresh, slope * var, slope)))
    kept, lost = sides
    rate = fit((odds / (1 + odds)).expand_as(x.mean)) if odds.ndim else odds / (1 + odds)
    mean, tangent, covariance, var = (a + rate * (b - a) for a, b in zip(kept, lost, strict=True))
    secant = (kept[0] - lost[0]) * (rate * (1 - rate)).sqrt()
    loading, total = fit(jump.loading), fit(rest + jump.loading.square())
    # The secant is rounding error where the noise is this small.
    least = (1000 * torch.finfo(mean.dtype).eps * fit(x.mean)).square() + TINY
    slope = (covariance + secant * loading + tangent * least) / (total + least)
    return mean, slope, (var + secant.square() - slope.square() * total).clamp_min(0)


def by_quadrature(function: Map, points: int, one_signed: bool = False) -> Matcher:
    return lambda mean, var: gaussian.integrated(function, mean, var, points, one_signed)


def from_function(function: Map, points: int = SMOOTH_POINTS, one_signed: bool = False) -> Rule:
    """The rule of an operator that torch computes as `function(x, *its other arguments)`."""

    def step(x: Random, *args: Any, **kwargs: Any) -> Step:
        match = by_quadrature(lambda t: function(t, *args, **kwargs), points, one_signed)
        return replace(matched(x, match, *args, *kwargs.values()), grid_points=points)

    return step


def from_formula(formula: Formula) -> Rule:
    """The rule for a sympy expression in one symbol, or for a function from the other arguments to one."""

    def step(x: Random, *args: Any, **kwargs: Any) -> Step:
        if any(isinstance(argument, Random | Tensor) for argument in (*args, *kwargs.values())):
            raise Refusal("its formula takes numbers, and one of its parameters is a tensor")
        return matched(x, matcher(formula if isinstance(formula, sympy.Expr) else formula(*args, **kwargs)))

    return step


@cache
def matcher(expression: sympy.Expr) -> Matcher:
    """A closed form where the expression is a polynomial between knots, and quadrature otherwise."""
    if len(expression.free_symbols) != 1:
        raise OptionError(f"A pointwise formula needs exactly one symbol, and {expression} has not.")
    expression = expression.subs(*expression.free_symbols, X)
    knots, pieces = _pieces(expression)
    if not all(piece.is_polynomial(X) for piece in pieces):
        branches = [sympy.lambdify(X, piece, "torch") if piece.has(X) else float(piece) for piece in pieces]
        points = ROUGH_POINTS if knots else SMOOTH_POINTS
        points = gaussian.PERIODIC_POINTS if expression.has(sympy.sin, sympy.cos, sympy.tan) else points
        return by_quadrature(lambda t: _evaluated(t, knots, branches), points)
    polynomials = [[float(c) for c in reversed(sympy.Poly(piece, X).all_coeffs())] for piece in pieces]
    if knots == [0] and all(len(p) <= 2 and p[0] == 0 for p in polynomials):
        left, right = (p[-1] for p in polynomials)
        return lambda mean, var: gaussian.hinged(mean, var, left, right)
    return lambda mean, var: gaussian.piecewise(mean, var, knots, polynomials)


def _pieces(expression: sympy.Expr) -> tuple[list[float], list[sympy.Expr]]:
    """The points where the expression changes form, and its form between them."""
    folded = sympy.piecewise_fold(expression.rewrite(sympy.Piecewise))
    relations = folded.atoms(sympy.core.relational.Relational)
    knots = sorted({float(at) for r in relations for at in sympy.solve(r.lhs - r.rhs, X)})
    margin = 2 + max(map(abs, knots), default=0) / 2**20
    edges = [knots[0] - margin, *knots, knots[-1] + margin] if knots else [-1, 1]
    inside = [low / 2 + high / 2 for low, high in pairwise(edges)]
    return knots, [folded.xreplace({r: r.subs(X, point) for r in relations}) for point in inside]


def _evaluated(x: Tensor, knots: list[float], branches: list[Any]) -> Tensor:
    result = torch.zeros_like(x)
    for (low, high), branch in zip(pairwise([None, *knots, None]), branches, strict=True):
        # Clamped, so that a branch cannot overflow where it does not apply.
        value = branch if isinstance(branch, float) else branch(x.clamp(low, high) if knots else x)
        result = result + value if low is None else torch.where(x > low, value, result)
    return result


def curve(function: Map, x: Tensor, *fixed: Tensor, points: int, one_signed: bool, uniform: bool) -> Tensor:
    """Several pointwise operators on one random tensor, as one function."""
    return function(x, *fixed)


def line(function: Map, x: Tensor, *fixed: Tensor) -> Tensor:
    """The same, where the function is affine."""
    return function(x, *fixed)


@rule(curve, pointwise=True)
def _curve(function: Map, x: Random, *fixed: Tensor, points: int, one_signed: bool, uniform: bool) -> Step:
    if not uniform or x.first_order:
        return from_function(function, points, one_signed)(x, *fixed)
    return matched(x, partial(_over_uniform, lambda u: function(u, *fixed)), *fixed)


def _over_uniform(function: Map, mean: Tensor, var: Tensor) -> Matched:
    """For a uniform draw itself. Its moments differ from ½ and 1/12 only where it is shifted or muted."""
    logits = torch.linspace(
        -_UNIFORM_REACH, _UNIFORM_REACH, _UNIFORM_POINTS, dtype=mean.dtype, device=mean.device
    )
    u = logits.reshape(-1, *[1] * mean.ndim).sigmoid()
    weights = u * (1 - u) / (u * (1 - u)).sum()
    values = function(u)
    expected = (weights * values).sum(0)
    slope = 12 * (weights * (values - expected) * (u - 0.5)).sum(0)
    fresh = ((weights * (values - expected).square()).sum(0) - slope.square() / 12).clamp_min(0)
    return expected + slope * (mean - 0.5), slope, 12 * var * fresh


@rule(line, pointwise=True)
def _line(function: Map, x: Random, *fixed: Tensor) -> Step:
    fit = broadcaster(x, shape := broadcast_shape(x, *fixed))

    def linearize() -> Linearization:
        slope = gaussian.derivative(lambda t: function(t, *fixed), fit(x.mean))
        mean = function(fit(x.mean), *fixed)
        return Linearization(mean, *by_slope(x, shape, slope))

    return Step("linear", [aligned(x)], linearize)
