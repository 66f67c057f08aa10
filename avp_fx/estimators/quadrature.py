"""Corrects the sweeps' covariance where the output bends along its most uncertain direction.

Near a decision boundary a network saturates, and a linear model overshoots. So take t = u·ε, where u
is the unit direction of the noise that moves the outputs most, and carry the mean alone through the
graph again with t held on either side. The spread of those means replaces the linear model's along u.

Masks are skewed, and so is t. With m₃ and m₄ its moments, its three-point Gauss rule has the outer points

    t± = m₃ / 2 ± h,    h² = m₄ − 3 m₃² / 4,    of weights 1 / (2 h |t±|)
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from avp_fx.core.numerics import TINY, root, top_eigenvector, with_columns
from avp_fx.core.private import expression
from avp_fx.core.rows import Rows
from avp_fx.estimators import heuristics
from avp_fx.estimators.graph import NoiseGraph
from avp_fx.estimators.interface import Belief, Design, Estimator, SourceKey
from avp_fx.estimators.linearization import Conditioning
from avp_fx.estimators.nearby import nearby
from avp_fx.estimators.run import Joint, Run
from avp_fx.estimators.source import Source
from avp_fx.estimators.sweeps import paths_to_outputs
from avp_fx.estimators.third_cumulant import mask_skew


class Quadrature(Estimator):
    name = "quadrature"

    @classmethod
    def obstacle(cls, design: Design) -> str:
        if not design.targets_suffice or design.fixed:
            return "mask cases are in use" if design.fixed else "it needs swept outputs"
        if design.graph.before_a_quadratic_form:
            return "a quadratic form's own rule holds its curvature"
        if not _can_saturate(design, design.targets):
            return "no nonlinearity is fitted to a sum of correlated entries"
        return "" if _has_few_outputs(design.graph) else "no one direction dominates so many outputs"

    @classmethod
    def offers(cls, design: Design) -> Iterator[Design]:
        sites = design.graph.sites(design.graph.upstream(design.targets))
        yield design.plus(cls(), conditioned=tuple(sites))

    @classmethod
    def error_without(cls, design: Design) -> float:
        graph = design.graph
        if not (_has_few_outputs(graph) and _can_saturate(design, graph.outputs)):
            return 0.0
        sites = graph.sites(graph.before_a_fit(graph.outputs))
        return heuristics.SATURATION_ERROR * (1 - len(design.fixed) / len(sites))

    def work(self, design: Design) -> float:
        nodes = design.graph.nodes
        means = sum(nodes[n].pushes(2) + nodes[n].moments(2) / 2 for n in design.body)
        variances = sum(nodes[n].passes(12, 2) for n in design.demand.corrected)
        direction = sum(nodes[n].passes(16, 1) for n in design.conditioned) + nodes[-1].passes(50, 1)
        return means + variances + direction

    def error(self, design: Design) -> float:
        return heuristics.QUADRATURE_ERROR

    def reason(self, design: Design) -> str:
        return "the mean is run again on both sides of the direction that moves it most"

    def finish(self, run: Run) -> None:
        rule, covariance = _gauss_rule(run), run.joint.covariance
        sides: dict[int, Belief] = {}
        for n, belief in run.beliefs.items():
            node, rows = run.design.graph.nodes[n], run.rows(n)
            means = rule.sides.applied(n, nearby(run, n, sides), rows).mean
            means = means + run.shifts[n] if n in run.shifts else means
            # No other kind of step has a mean that depends on its operands' covariance.
            is_read = any(
                run.design.graph.nodes[user].kind == "nonlinear" for user in run.design.graph.users[n]
            )
            side = rule.given(belief, means, rows) if is_read else replace(belief, mean=means)
            sides[n] = replace(side, for_mean_only=True)
            if node.kind == "nonlinear" and (fresh := run.linear[n].fresh) is not None:
                operands = [(run.beliefs[x], sides[x]) for x in node.operands]
                twice = _counted_twice(fresh, operands, run.cotangents[n], rows)
                covariance = covariance if twice is None else covariance - twice
        run.joint = rule.combined(run.joint.mean, covariance, run.target_means(sides))


def _has_few_outputs(graph: NoiseGraph) -> bool:
    targets = {path[0] for path in paths_to_outputs(graph)}
    return sum(graph.nodes[n].entries for n in targets) <= heuristics.MOST_OUTPUTS_FOR_QUADRATURE


def _can_saturate(design: Design, ends: Iterable[int]) -> bool:
    before = design.graph.before_a_fit(ends)
    return design.matches_moments and any(design.graph.nodes[n].breaks_diagonal for n in before)


class _GaussRule(NamedTuple):
    """The outer two points of t's rule. Tensors are (cases or columns, *rows, 1 or K)."""

    sides: Conditioning
    weights: Tensor
    per_gap: Tensor
    """One over the distance between the points."""
    loading: Tensor
    """The outputs' linear response to t."""
    seen: Mapping[str, Tensor]
    """By estimator: each column's own value of t."""

    def given(self, whole: Belief, means: Tensor, rows: Rows) -> Belief:
        """A node's belief on the two sides: their `means`, and the first pass's covariance less t's part."""
        # A masked entry is −∞ on both sides.
        slope, diagonal = (means[1:] - means[:1]).nan_to_num(0) * rows.scatter(self.per_gap), whole.diagonal
        if diagonal is not None and whole.held() is None:
            diagonal = torch.maximum(
                diagonal.addcmul(slope, slope, value=-1), diagonal * heuristics.LEAST_SHARE_LEFT
            )
        side = replace(whole, mean=means, diagonal=diagonal)
        for name, part in whole.parts.items():
            if name in self.seen:
                side = part.given(whole, side, lambda values: slope * rows.scatter(values), self.seen[name])
        return side

    def combined(self, mean: Tensor, covariance: Tensor, sides: Tensor) -> Joint:
        """From the first pass's moments, and the means on the sides.

        The middle point is not run: it lies where the rule gives the first pass's mean. Where t has
        nearly two values the middle has little weight to do that with, and the sides decide.
        """
        middle = 1 - self.weights.sum(0, keepdim=True)
        inferred = mean - (self.weights * (sides - mean)).sum(0, keepdim=True) / middle.clamp_min(0.5)
        rest = covariance - self.loading[..., :, None] * self.loading[..., None, :]
        return Joint(torch.cat([sides, inferred]), rest).mixed(torch.cat([self.weights, middle]))


def _counted_twice(fresh: Tensor, pairs: list[tuple[Belief, Belief]], cotangent: Tensor, rows: Rows) -> Any:
    """The part of a narrow nonlinearity's fresh variance that t causes, which the sides show again.

    `pairs` hold each operand's belief in the first pass and on the sides.
    """
    size = math.prod(rows.block)
    alike = all(whole.mean.shape == fresh.shape for whole, _ in pairs)
    if not isinstance(size, int) or size > heuristics.WIDEST_NARROW_LAYER or not alike:
        return None
    shares = [(1 - side.var[:1] / (whole.var + TINY)).clamp(0, 1) for whole, side in pairs]
    return Source(fresh * shares[0] * shares[-1], rows).gram(cotangent)


def _gauss_rule(run: Run) -> _GaussRule:
    """It is exact to t's fourth moment, and each mask's conditional mean is its regression on t and t²."""
    variables = {n: run.sources[SourceKey(n, True)].variables for n in run.design.conditioned}
    gains = {n: run.linear[n].gain for n in variables}
    top = top_eigenvector(run.joint.covariance).movedim(-1, 0)[..., None]
    pulls = {n: (top * run.sensitivities[n]).sum(0) for n in variables}
    length = root(_total(pull.square() for pull in pulls.values()))
    unit = {n: pull / length for n, pull in pulls.items()}
    skews: dict[int, Any] = {n: _skew(gain, variables[n]) for n, gain in gains.items()}
    leans, squares = {n: skews[n] * u for n, u in unit.items()}, {n: u.square() for n, u in unit.items()}
    third = _total(leans[n] * squares[n] for n in unit)
    excess = {n: 0 if gain is None else skews[n] ** 2 - 2 for n, gain in gains.items()}
    fourth = 3 + _total(excess[n] * squares[n].square() for n in unit)

    span = (fourth - third.square()).clamp_min(1 + 1e-4)
    reach = (third.square() / 4 + span).sqrt()
    points = torch.cat([third / 2 - reach, third / 2 + reach])
    offsets = points - third
    shifts = {n: variables[n].scatter(u * (offsets + leans[n])) for n, u in unit.items()}
    seen: dict[str, Tensor] = {}
    for key, directions in run.directions.items():
        if key.is_site and key.node in unit:
            name = run.design.trackers[key].name
            own = (unit[key.node] @ directions().T).movedim(-1, 0)[..., None]
            seen[name] = own + with_columns(seen[name], own.shape[0]) if name in seen else own
    loading = _total(run.sensitivities[n] * u for n, u in unit.items())[..., 0].movedim(0, -1)
    return _GaussRule(Conditioning(shifts), 1 / (2 * reach * points.abs()), 0.5 / reach, loading, seen)


def _skew(gain: Tensor | None, variables: Rows) -> Tensor | float:
    """Of a mask's variables; Gaussian noise has no gain, and no skew."""
    if gain is None:
        return 0.0
    skew = mask_skew(gain)
    return variables.gather(skew.expand(1, *variables.shape)) if skew.ndim else skew


def _total(terms: Iterable[Tensor]) -> Tensor:
    """Over the sites and their variables."""
    # Sites of one width are added first, which spares all but one of their sums.
    by_width: dict[Any, Tensor] = {}
    for term in terms:
        width = expression(term.shape[-1])
        by_width[width] = by_width[width] + term if width in by_width else term
    return reduce(torch.add, (term.sum(-1, keepdim=True) for term in by_width.values()))
