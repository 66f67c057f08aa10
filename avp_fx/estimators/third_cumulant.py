"""The skewness of a swept output along one direction, from one more pass over the graph.

Let m be a weighted sum of a row's outputs. To leading order in the standardised noise ε, with g = ∂m/∂ε and
H the Hessian, its third cumulant is

    κ₃ = Σⱼ γⱼ gⱼ³ + 3 gᵀ H g.

The first term is the masks' own skew: a rare drop pulls a margin toward zero. For the second, the deviation
ε = g is pushed forward, which gives each node x its tangent δ = Cov(x, m). With c = ∂m/∂x from the sweeps, a
nonlinearity f adds c · f″[δ, δ] to gᵀ H g, and a mask that multiplies x by 1 + a ε adds 2 a g c δ.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from avp_fx.core.numerics import TINY, plus, root
from avp_fx.core.precision import coarsely
from avp_fx.core.rows import Rows
from avp_fx.core.skew import Skew
from avp_fx.estimators.heuristics import MOST_SWEEPS
from avp_fx.estimators.interface import Design
from avp_fx.estimators.run import Run

# f″ is the change of a rule's slope over this many deviations of m.
_STEP = 0.25
# So few outputs have one margin, and that is the direction which the quadrature integrates along.
_MOST_OUTPUTS_WITH_ONE_MARGIN = 2
# A class this far behind the top one is masked out, and would blur the differences among the others.
_MASKED_GAP = 5e3


def can_lean(design: Design, n: int) -> bool:
    """Whether swept output `n` is given a skew. Gaussian noise through linear steps has none."""
    nodes = [design.graph.nodes[x] for x in design.graph.upstream([n])]
    bends = any(node.kind == "nonlinear" or node.drop_rate for node in nodes)
    return design.matches_moments and bends and 0 < design.graph.nodes[n].entries <= MOST_SWEEPS


def needs_a_pass(design: Design, n: int) -> bool:
    """Otherwise the cases of a conditioning show the skew."""
    has_one_margin = design.graph.nodes[n].entries <= _MOST_OUTPUTS_WITH_ONE_MARGIN and n in design.targets
    return not design.fixed and not (design.conditioned and has_one_margin)


def direction_of(mean: Tensor, covariance: Tensor) -> Tensor:
    """The weights (*rows, K) of m, which has variance 1. For logits, m is the leading classes' margin."""
    weights = torch.ones_like(mean)
    if mean.shape[-1] > 1:
        behind = mean - mean.amax(-1, keepdim=True)
        live = behind > -_MASKED_GAP
        count, kept = live.sum(-1, keepdim=True).clamp_min(1), behind.where(live, 0)
        centred = (kept - kept.sum(-1, keepdim=True) / count) * live
        shares = (centred / root(centred.square().sum(-1, keepdim=True) / count)).exp() * live
        weights = (shares - shares.sum(-1, keepdim=True) / count) * live
    var = _variance(weights, covariance)
    return weights * (var > TINY) / root(var.clamp_min(0))


def _variance(weights: Tensor, covariance: Tensor) -> Tensor:
    return ((covariance * weights[..., None, :]).sum(-1) * weights).sum(-1, keepdim=True)


def from_cases(run: Run, own: slice, rows: Rows) -> Skew | None:
    """By the law of total cumulance, with each case taken as Gaussian. `own` picks the output's entries."""
    if run.joint.mixture is None:
        return None
    (weights, cases), covariance = run.joint.mixture, run.joint.covariance[0, ..., own, own]
    direction = direction_of(run.joint.mean[0, ..., own], covariance)
    apart = ((cases.mean - run.joint.mean)[..., own] * direction).sum(-1, keepdim=True)
    within = _variance(direction, cases.covariance[..., own, own])
    return Skew.along(direction, (weights * apart * (apart.square() + 3 * within)).sum(0), covariance, rows)


def from_a_pass(run: Run, tail: Run | None, n: int, start: int, mean: Tensor, covariance: Tensor) -> Skew:
    """For output `n`, of this `mean` (*rows, K). Its target's sweeps begin at `start`."""
    rows, direction = run.rows(n), direction_of(mean, covariance)
    cotangents = {n: rows.scatter(direction[None])}
    for x, linear in reversed(tail.linear.items()) if tail else ():
        (operand,) = run.design.graph.nodes[x].operands
        origin = torch.empty_like(tail.beliefs[operand].mean)  # type: ignore[union-attr]
        (cotangents[operand],) = torch.func.vjp(linear.push, origin)[1](cotangents[x])
    target = min(cotangents)
    weights = run.rows(target).gather(cotangents[target]).movedim(-1, 0)[..., None]
    for x in run.design.graph.upstream([target]) - {target}:
        sweeps = run.cotangents[x][start : start + weights.shape[0]]
        cotangents[x] = coarsely(lambda a, b: (a * b).sum(0), sweeps, run.rows(x).scatter(weights))

    tangents: dict[int, Tensor] = {}
    third: Any = None
    for x in sorted(cotangents):
        owner = tail if tail and x in tail.linear else run
        tangents[x], term = _advanced(owner, x, tangents, cotangents[x])
        third = plus(third, term)
    # The linear model's own variance, which the quadrature may have changed since.
    var = _row_sums(cotangents[n] * tangents[n], rows).clamp_min(1e-6)
    return Skew.along(direction, (third * var**-1.5)[0], covariance, rows)


def _advanced(run: Run, n: int, tangents: Mapping[int, Tensor], cotangent: Tensor) -> tuple[Tensor, Any]:
    """Node `n`'s tangent, and its term of the third cumulant."""
    node, linear, rows = run.design.graph.nodes[n], run.linear[n], run.rows(n)
    given, term = [tangents[x] for x in node.operands], None
    tangent: Any = None
    if node.kind == "nonlinear":
        moved = {x: replace(b := run.beliefs[x], mean=b.mean + _STEP * tangents[x]) for x in node.operands}
        tangent = linear.push(*given)
        term = _row_sums(cotangent * (run.linearized(n, moved).push(*given) - tangent), rows) * (3 / _STEP)
    elif given:
        tangent = coarsely(linear.push, *given) if node.is_product else linear.push(*given)
    if linear.noise is not None:
        pull = _shared_sums(cotangent * linear.noise, node.shared)
        if linear.gain is not None:
            factor = mask_skew(linear.gain) * pull.square()
            if tangent is not None:
                factor = factor + 6 * linear.gain * _shared_sums(cotangent * tangent, node.shared)
            term = _row_sums(pull * factor, rows.collapsed(node.shared))
        tangent = plus(tangent, linear.noise * pull)
    # A shared mask's products with its operand are correlated, and of higher order.
    if linear.fresh is not None and not node.shared:
        tangent = torch.addcmul(tangent, linear.fresh, cotangent)
    return tangent, term


def mask_skew(gain: Tensor) -> Tensor:
    """Of ε in a mask 1 + gain·ε."""
    return gain - 1 / gain.clamp_min(1e-3)


def _shared_sums(terms: Tensor, axes: tuple[int, ...]) -> Tensor:
    return terms.sum(axes, keepdim=True) if axes else terms


def _row_sums(terms: Tensor, rows: Rows) -> Tensor:
    return rows.gather(terms, any_order=True).sum(-1, keepdim=True)


def work_of_a_pass(design: Design, n: int) -> float:
    nodes, sweeps = design.graph.nodes, design.graph.nodes[n].entries
    work = nodes[n].passes(40, 1)
    for node in map(nodes.__getitem__, design.graph.upstream([n])):
        work += node.pushes(1 + (node.kind == "nonlinear"))
        if node.kind != "linear":
            work += node.passes(1, sweeps) + node.passes(8, 1) + node.moments(1) / 3
    return work
