"""The skewness of a swept output along one direction, from one pass back over the graph and one forward.

Let m be a weighted sum of a row's outputs. To leading order in the standardised noise ε, with g = ∂m/∂ε and
H the Hessian, its third cumulant is

    κ₃ = Σⱼ γⱼ gⱼ³ + 3 gᵀ H g.

The first term is the masks' own skew: a rare drop pulls a margin toward zero. For the second, the deviation
ε = g is pushed forward, which gives each node x its tangent δ = Cov(x, m). With c = ∂m/∂x from the pass back, a
nonlinearity f adds c · f″[δ, δ] to gᵀ H g, and a mask that multiplies x by 1 + a ε adds 2 a g c δ.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from avp_fx.core.numerics import TINY, plus
from avp_fx.core.precision import coarse, coarsely, fine
from avp_fx.core.rows import Rows
from avp_fx.core.skew import margin_weights, variance_along
from avp_fx.estimators.heuristics import MOST_SWEEPS
from avp_fx.estimators.interface import Design
from avp_fx.estimators.run import Joint, Run

# f″ is the change of a rule's slope over this many deviations of m.
_STEP = 0.25
# So few outputs have one margin, and that is the direction which the quadrature integrates along.
_MOST_OUTPUTS_WITH_ONE_MARGIN = 2


def _can_lean(design: Design, n: int) -> bool:
    """Whether swept output `n` is given a skew. Gaussian noise through linear steps has none."""
    nodes = [design.graph.nodes[x] for x in design.graph.upstream([n])]
    bends = any(node.kind == "nonlinear" or node.drop_rate for node in nodes)
    return design.matches_moments and bends and 0 < design.graph.nodes[n].entries <= MOST_SWEEPS


def needs_a_pass(design: Design, n: int) -> bool:
    """Not where the cases of a conditioning show the skew."""
    has_one_margin = design.graph.nodes[n].entries <= _MOST_OUTPUTS_WITH_ONE_MARGIN and n in design.targets
    return _can_lean(design, n) and not design.fixed and not (design.conditioned and has_one_margin)


def work_of_a_pass(design: Design, n: int) -> float:
    nodes = design.graph.nodes
    steps = [nodes[x] for x in design.graph.upstream([n])]
    return nodes[n].passes(25, 1) + sum(x.pushes(2) + x.passes(8 * (x.kind != "linear"), 1) for x in steps)


def measure(run: Run, tail: Run | None, n: int, mean: Tensor, covariance: Tensor, own: slice) -> None:
    """Sets `run.skewness[n]`. `covariance` is (*rows, K, K), and `own` picks the target's part of the joint."""
    rows = run.rows(n)
    # A result knows its rows only as whole axes.
    has_whole_rows = all(len(parts) == 1 for parts in rows.parts)
    if not (has_whole_rows and _can_lean(run.design, n)):
        return
    weights = margin_weights(rows.gather(mean), covariance)
    if needs_a_pass(run.design, n):
        run.skewness[n] = rows.scatter(_by_a_pass(run, tail, n, rows.scatter(weights))[..., None])[0]
    elif run.joint.mixture is not None:
        run.skewness[n] = rows.scatter(_of_cases(*run.joint.mixture, run.joint.mean, weights, own))


def _of_cases(chances: Tensor, cases: Joint, mean: Tensor, weights: Tensor, own: slice) -> Tensor:
    """By the law of total cumulance, with each case taken as Gaussian."""
    apart = ((cases.mean - mean)[..., own] * weights).sum(-1, keepdim=True)
    within = variance_along(weights, cases.covariance[..., own, own])
    return (chances * apart * (apart.square() + 3 * within)).sum(0)


def _by_a_pass(run: Run, tail: Run | None, n: int, weights: Tensor) -> Tensor:
    """(1, *rows)."""
    nodes = run.design.graph.nodes
    owners = {x: tail if tail and x in tail.linear else run for x in sorted(run.design.graph.upstream([n]))}
    cotangents: dict[int, Any] = {n: weights}
    for x, owner in reversed(owners.items()):
        cotangent = coarse(cotangents[x]) if nodes[x].is_product else cotangents[x]
        for operand, part in zip(nodes[x].operands, owner.pulled(x, cotangent), strict=True):
            cotangents[operand] = plus(cotangents.get(operand), fine(part))
    tangents: dict[int, Tensor] = {}
    third: Any = None
    for x, owner in owners.items():
        tangents[x], term = _advanced(owner, x, tangents, cotangents[x])
        third = plus(third, term)
    # The variance that this pass sees, which leaves out the quadrature and the products of shared masks.
    return 3 * third * _row_sums(weights * tangents[n], run.rows(n)).clamp_min(1e-6) ** -1.5


def _advanced(run: Run, n: int, tangents: Mapping[int, Tensor], cotangent: Tensor) -> tuple[Tensor, Any]:
    """Node `n`'s tangent, and its term of κ₃ / 3."""
    node, linear, rows = run.design.graph.nodes[n], run.linear[n], run.rows(n)
    given, term = [tangents[x] for x in node.operands], None
    tangent: Any = None
    if given:
        tangent = coarsely(linear.push, *given) if node.is_product else linear.push(*given)
    if linear.homogeneous:
        # By Stein's lemma, E f = μ E f′ + v E f″. That spares running the rule again.
        x = run.beliefs[node.operands[0]]
        second = (linear.mean - linear.push(x.mean)) * (given[0].square() / (x.var + TINY))
        term = _row_sums(cotangent * second, rows)
    elif node.kind == "nonlinear":
        beliefs = {x: run.beliefs[x] for x in node.operands}
        moved = {x: replace(old, mean=old.mean.add(tangents[x], alpha=_STEP)) for x, old in beliefs.items()}
        term = _row_sums(cotangent * (run.linearized(n, moved).push(*given) - tangent), rows) / _STEP
    if linear.noise is not None:
        pull = _shared_sums(cotangent * linear.noise, node.shared)
        if linear.gain is not None:
            factor = pull.square() * (mask_skew(linear.gain) / 3)
            if tangent is not None:
                factor = factor.addcmul(_shared_sums(cotangent * tangent, node.shared), 2 * linear.gain)
            term = _row_sums(pull * factor, rows.collapsed(node.shared))
        tangent = linear.noise * pull if tangent is None else tangent.addcmul(linear.noise, pull)
    # A shared mask's products with its operand are correlated, and of higher order.
    if linear.fresh is not None and not node.shared:
        tangent = tangent.addcmul(linear.fresh, cotangent)
    return tangent, term


def mask_skew(gain: Tensor) -> Tensor:
    """Of ε in a mask 1 + gain·ε."""
    return gain - 1 / gain.clamp_min(1e-3)


def _shared_sums(terms: Tensor, axes: tuple[int, ...]) -> Tensor:
    return terms.sum(axes, keepdim=True) if axes else terms


def _row_sums(terms: Tensor, rows: Rows) -> Tensor:
    """From (1, *shape) to (1, *rows)."""
    block = [1 + axis for axis in range(len(rows.parts)) if axis not in rows.positions]
    if block and rows.positions == (0,) and all(len(parts) == 1 for parts in rows.parts):
        return terms.sum(block)  # the usual layout, in a fifth of the operators
    return rows.gather(terms, any_order=True).sum(-1)
