"""The skewness of a small output along one direction, from one pass back over the graph and one forward.

Let m be a weighted sum of a row's outputs. To leading order in the standardised noise ε, with g = ∂m/∂ε and
H the Hessian, its third cumulant is

    κ₃ = Σⱼ γⱼ gⱼ³ + 3 gᵀ H g.

The first term is the masks' own skew: a rare drop pulls a margin toward zero. For the second, the deviation
ε = g is pushed forward, which gives each node x its tangent δ = Cov(x, m). With c = ∂m/∂x from the pass back,
a nonlinearity f adds c · f″[δ, δ] to gᵀ H g, and a mask that multiplies x by 1 + a ε adds 2 a g c δ.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from avp_fx.core.correlation import Estimate
from avp_fx.core.numerics import TINY, plus
from avp_fx.core.precision import coarse, coarsely, fine
from avp_fx.core.rows import Rows
from avp_fx.core.skew import margin_weights, row_covariance, variance_along
from avp_fx.estimators.heuristics import MOST_SWEEPS

if TYPE_CHECKING:
    from avp_fx.estimators.interface import Design
    from avp_fx.estimators.run import Run

# f″ is the change of a rule's slope over this many deviations of m.
_STEP = 0.25
# So few outputs have one margin, and that is the direction which the quadrature integrates along.
_MOST_OUTPUTS_WITH_ONE_MARGIN = 2


def _has_skew(design: "Design", n: int) -> bool:
    """Whether output `n` is given one. Gaussian noise through linear steps has none."""
    graph = design.graph
    if not (design.matches_moments and 0 < graph.nodes[n].entries <= MOST_SWEEPS):
        return False
    return any(graph.nodes[x].kind == "nonlinear" or graph.nodes[x].drop_rate for x in graph.upstream([n]))


def _can_lean(run: "Run", n: int) -> bool:
    # A result knows its rows only as whole axes.
    return _has_skew(run.design, n) and all(len(parts) == 1 for parts in run.rows(n).parts)


def skew_work(design: "Design") -> float:
    """As in `Estimator.work`."""
    nodes, work = design.graph.nodes, 0.0
    for n in design.demand.column_outputs.union(design.targets).intersection(design.graph.outputs):
        if _has_skew(design, n) and _needs_a_pass(design, n):
            work += nodes[n].passes(25, 1)
            for node in map(nodes.__getitem__, design.graph.upstream([n]) - design.demand.certain):
                work += node.pushes(2 * design.cases) + node.passes(8 * (node.kind != "linear"), design.cases)
    return work


def _needs_a_pass(design: "Design", n: int) -> bool:
    """Not where the cases of a conditioning show the skew, or most of it."""
    entries = design.graph.nodes[n].entries
    # Mask cases multiply the cost of a pass, and a lone output is most often a regression's.
    return entries > (1 if design.fixed else _MOST_OUTPUTS_WITH_ONE_MARGIN if design.conditioned else 0)


def measure_columns(run: "Run", n: int, estimate: Estimate) -> None:
    """Sets `run.skewness[n]` for an output that is read off columns."""
    rows, (mean, var, correlation) = run.rows(n), estimate
    if correlation is None or not _can_lean(run, n):
        return
    covariance = row_covariance(var, correlation, rows)
    third = _by_a_pass(run, n, margin_weights(rows.gather(mean[None]), covariance), covariance)
    if third is not None:
        run.skewness[n] = rows.scatter(third[0, ..., None])


def measure_swept(run: "Run", tail: "Run | None", n: int, own: slice, estimate: Estimate) -> None:
    """The same for a swept one. `own` is its target's part of the joint."""
    design, rows, (mean, var, correlation) = run.design, run.rows(n), estimate
    if correlation is None or not _can_lean(run, n):
        return
    joint, by_pass = run.joint.part(own), _needs_a_pass(design, n)
    covariance = joint.covariance[0] if tail is None else row_covariance(var, correlation, rows)
    weights, target = margin_weights(rows.gather(mean[None]), covariance), n
    if tail is not None:
        target, cotangents = min(tail.beliefs), _cotangents(tail, list(tail.linear), rows.scatter(weights))
        weights = run.rows(target).gather(cotangents[target])

    third = None if by_pass and not design.fixed else _between_cases(run, own, weights)
    if by_pass:
        within = run.cases.part(own) if design.fixed else joint
        third = plus(third, _averaged(run, _by_a_pass(run, target, weights, within.covariance)))
    if tail is not None:
        tangents = {target: run.rows(target).scatter((joint.covariance * weights[..., None, :]).sum(-1))}
        third = plus(third, _pushed(tail, list(tail.linear), tangents, cotangents))
    if third is not None:
        run.skewness[n] = rows.scatter(third[0, ..., None])


def _between_cases(run: "Run", own: slice, weights: Tensor) -> Tensor | None:
    """(1, *rows): what a conditioning's cases add, by the law of total cumulance."""
    rates, mixture = run.conditioning.weights, run.joint.mixture
    cases = (run.cases if mixture is None else mixture[1]).part(own)
    var = variance_along(weights, cases.covariance)[..., 0]
    if mixture is not None:
        apart = ((cases.mean - run.joint.part(own).mean) * weights).sum(-1)
        return (mixture[0][..., 0] * apart * (apart.square() + 3 * var)).sum(0, keepdim=True)
    if rates is None:
        return None
    # The effects of single drops add, and each is a Bernoulli variable.
    effects = ((cases.mean[1:] - cases.mean[:1]) * weights).sum(-1)
    rates = rates.reshape(-1, *[1] * (effects.ndim - 1))
    factor = (1 - 2 * rates) * effects.square() + 3 * (var[1:] - var[:1])
    return (rates * (1 - rates) * effects * factor).sum(0, keepdim=True)


def _averaged(run: "Run", thirds: Tensor | None) -> Tensor | None:
    """Over the mask cases. Where drops are rare, the case without any stands for all."""
    if thirds is None or not run.design.fixed:
        return thirds
    mixture = run.joint.mixture
    return thirds[:1] if mixture is None else (mixture[0][..., 0] * thirds).sum(0, keepdim=True)


def _by_a_pass(run: "Run", target: int, weights: Tensor, covariance: Tensor) -> Tensor | None:
    """(cases, *rows): the third cumulant within each case, in which the target has this `covariance`."""
    design, rows = run.design, run.rows(target)
    if target in design.demand.certain:
        return None
    numbers = sorted(design.graph.upstream([target]) - design.demand.certain)
    seed = rows.scatter(weights).expand_as(run.beliefs[target].mean)
    tangents = {n: run.beliefs[n].zeros() for n in design.demand.certain}
    if (third := _pushed(run, numbers, tangents, _cotangents(run, numbers, seed))) is None:
        return None
    # The pass sees neither the quadrature nor the products of shared masks, so it gives only the shape.
    seen = _row_sums(seed * tangents[target], rows).clamp_min(1e-6)
    return third * (variance_along(weights, covariance)[..., 0].clamp_min(1e-6) / seen) ** 1.5


def _cotangents(run: "Run", numbers: Sequence[int], seed: Tensor) -> dict[int, Tensor]:
    """Of these nodes and their operands, given that of the last."""
    found: dict[int, Any] = {numbers[-1]: seed}
    for n in reversed(numbers):
        node = run.design.graph.nodes[n]
        parts = run.pulled(n, coarse(found[n]) if node.is_product else found[n])
        for x, part in zip(node.operands, parts, strict=True):
            found[x] = plus(found.get(x), fine(part))
    return found


def _pushed(
    run: "Run", numbers: Sequence[int], tangents: dict[int, Tensor], cotangents: Mapping[int, Tensor]
) -> Tensor | None:
    """Adds these nodes to `tangents`, and returns their part of κ₃."""
    total = None
    for n in numbers:
        tangents[n], term = _advanced(run, n, tangents, cotangents[n])
        total = plus(total, term)
    return None if total is None else 3 * total


def _advanced(run: "Run", n: int, tangents: Mapping[int, Tensor], cotangent: Tensor) -> tuple[Tensor, Any]:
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
    elif node.kind == "nonlinear" and linear.rounded:
        # A product's slope is linear in its operands, so it needs no difference, which rounding would spoil.
        moved = {x: replace(run.beliefs[x].without_parts(), mean=tangents[x]) for x in node.operands}
        term = _row_sums(cotangent * coarsely(run.linearized(n, moved).push, *given), rows)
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
    """From (cases, *shape) to (cases, *rows)."""
    block = [1 + axis for axis in range(len(rows.parts)) if axis not in rows.positions]
    if block and rows.positions == (0,) and all(len(parts) == 1 for parts in rows.parts):
        return terms.sum(block)  # the usual layout, in a fifth of the operators
    return rows.gather(terms, any_order=True).sum(-1)
