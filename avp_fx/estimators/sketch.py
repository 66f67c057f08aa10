"""All sources share a few columns, through fixed ±1 probes.

A sketch is unbiased but noisy. The diagonal is smooth but misses correlations, mostly by a factor
that similar entries share. So the sketch sets that factor, pooled over such entries, and counts
for more on its own as the rank r grows. With s the sum of the squared columns and d the diagonal:

    v = (1 − τ) d Σs / Σd + τ s,    τ = r / (r + r₀)

A transformer has a few features with most of the variance, whose ratio says nothing of the others'. There
the sums give such features less weight, and v is kept where s, as v χ²ᵣ / r, would not be a rare event.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.core.correlation import Estimate
from avp_fx.core.layout import Map, batched, expanded
from avp_fx.core.numerics import TINY, root
from avp_fx.core.precision import coarse, coarsely, fine
from avp_fx.core.probes import probes
from avp_fx.estimators import heuristics
from avp_fx.estimators.belief import Belief, Part
from avp_fx.estimators.deflation import Deflation
from avp_fx.estimators.graph import Pooling
from avp_fx.estimators.interface import Design, Estimator, SourceKey
from avp_fx.estimators.run import Run
from avp_fx.estimators.wide_head import WideOutput

_POOLS = F.avg_pool1d, F.avg_pool2d, F.avg_pool3d
_RESIZES = "upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"


@dataclass(frozen=True, eq=False)
class Sketch(Estimator):
    name = "sketch"
    rank: int
    least: int
    wide: tuple[WideOutput, ...] = ()
    """The outputs whose last layer its columns do not go through."""

    @classmethod
    def obstacle(cls, design: Design) -> str:
        return "" if design.untracked else "no source is left that needs columns"

    @classmethod
    def offers(cls, design: Design) -> Iterator[Design]:
        graph, demand, outputs = design.graph, design.demand, _sketched_outputs(design)
        sketched = {key.node for key in design.untracked}
        # A sketched result is scaled to its variance, so its columns must hold all of that.
        last = {key for key in demand.last if key.node in outputs and sketched & graph.upstream([key.node])}
        least = heuristics.FEATURE_RANK if outputs else heuristics.HIDDEN_RANK
        if outputs and all(graph.nodes[n].pooling.in_stream for n in outputs):
            least = heuristics.STREAM_RANK
        if any(graph.nodes[n].pooling.positions for n in outputs or demand.corrected):
            least = heuristics.MAP_RANK
        elif any(node.second_order and node.reads_correlations for node in graph.nodes):
            least = heuristics.FEATURE_RANK
        least = heuristics.DEFLATED_RANK if design.uses(Deflation) else least
        for rank in design.ranks(least):
            # Whoever asks for a rank, or for more than the least, wants what its columns can give.
            is_default = rank == least and design.options.rank is None and design.options.cov != "full"
            wide = tuple(_wide_outputs(design, sketched, may_survey=is_default))
            yield design.plus(cls(rank, least, wide, sources=frozenset(design.untracked) | last))

    @classmethod
    def error_without(cls, design: Design) -> float:
        return math.inf if design.untracked else 0.0

    @property
    def _factored(self) -> set[int]:
        return {n for output in self.wide for n in output.nodes}

    def work(self, design: Design) -> float:
        nodes, demand, columns = design.graph.nodes, design.demand, self.rank * design.cases
        work = sum(nodes[n].pushes(columns) for n in demand.carriers - self._factored)
        work += sum(output.work(design.graph, int(design.width)) for output in self.wide)
        for node in map(nodes.__getitem__, demand.corrected - self._factored):
            maps = bool(node.pooling.positions)
            pooled = 6 + 12 * maps + 8 * node.pooling.uneven
            work += node.passes(2 + maps, columns) + node.passes(pooled, design.cases)
        entered = (nodes[key.node] for key in self.sources if key.node not in self._factored)
        return work + sum(x.passes(3 + x.masks_correlated * design.width / 8, columns) for x in entered)

    def width(self, design: Design) -> float:
        return self.rank

    def error(self, design: Design) -> float:
        # An early site matters most: each later step both amplifies and mixes its noise.
        carriers, sites = sorted(design.demand.carriers), design.graph.sites(design.body)
        reach = {n: (1 + len(carriers) - bisect_left(carriers, n)) ** 2 for n in sites}
        held = sum(reach[key.node] for key in design.trackers if key.is_site and key not in self.sources)
        share = 1 - (1 - heuristics.LEAST_SKETCHED_SHARE) * held / sum(reach.values())
        outputs = len(_sketched_outputs(design)) / len(design.graph.outputs)
        whole = outputs * heuristics.OUTPUT_SKETCH_ERROR + (1 - outputs) * heuristics.HIDDEN_SKETCH_ERROR
        return whole * share * heuristics.error_left(self.rank, self.least)

    def reason(self, design: Design) -> str:
        use = "the outputs' covariance" if _sketched_outputs(design) else "the variances between layers"
        return f"{self.rank} shared columns estimate {use}"

    def form(self, design: Design, n: int) -> tuple[str, str] | None:
        if self not in design.present(n):
            return None
        if n in self._factored:
            return "factored", "its columns are worked out on request"
        corrects = n in design.demand.corrected
        why = "the sketch corrects the diagonal" if corrects else "a later step sums correlated entries"
        return f"low-rank {self.rank}", why

    def carry(self, run: Run, n: int, operands: Sequence[Belief], belief: Belief) -> Belief:
        if n in self._factored or not any(self.name in x.parts for x in operands):
            return belief
        stacks = (
            x.parts[self.name].columns if self.name in x.parts else x.zeros(self.rank) for x in operands
        )
        corrects = n in run.design.demand.corrected
        part = _Probed(run.design.graph.nodes[n].pooling, corrects, coarsely(run.linear[n].push, *stacks))
        if not part.corrects or belief.diagonal is None:
            return belief.with_part(self.name, part)
        var = _rescaled(belief.diagonal, part.columns, part.pooling)
        refitted = replace(part, columns=_refitted(part.columns, var, part.pooling))
        return belief.with_part(self.name, refitted, diagonal=var)

    def admit(self, run: Run, key: SourceKey, belief: Belief) -> Belief:
        source, salt = run.sources[key], 2 * key.node + key.is_site
        run.directions[key] = partial(probes, source.block, self.rank, salt, belief.mean)
        earlier = belief.parts[self.name].columns if self.name in belief.parts else None
        columns = source.probed(self.rank, salt, belief.mean, earlier)
        pooling, corrects = run.design.graph.nodes[key.node].pooling, key.node in run.design.demand.corrected
        return super().admit(run, key, belief).with_part(self.name, _Probed(pooling, corrects, fine(columns)))

    def read(self, run: Run, n: int) -> Estimate | None:
        return next((output.read(run) for output in self.wide if output.nodes[-1] == n), None)


def _sketched_outputs(design: Design) -> set[int]:
    return design.demand.column_outputs - set(design.tail)


def _wide_outputs(design: Design, sketched: set[int], may_survey: bool) -> Iterator[WideOutput]:
    """Those whose hidden columns hold all of the variance, in one case."""
    graph = design.graph
    for n in () if design.fixed or design.targets else sorted(_sketched_outputs(design)):
        output = WideOutput.find(graph, n, may_survey)
        if output is not None and sketched & graph.upstream([output.layer]):
            yield output


@dataclass(frozen=True)
class _Probed(Part):
    """The response to the probes. The variance of the probed sources stays in the diagonal."""

    pooling: Pooling
    corrects: bool
    columns: Tensor

    def corrected(self, diagonal: Tensor, push: Map) -> Tensor:
        return _rescaled(diagonal, push(self.columns), self.pooling)

    def covariance(self, other: Any, own: Belief, others: Belief) -> Tensor | None:
        if own.diagonal is None or others.diagonal is None:
            return None
        rho = _correlation(self.columns, other.columns, self.pooling)
        return rho * root(own.diagonal) * root(others.diagonal)

    def expected(self, bilinear: Map, other: Any, mostly_cancels: bool) -> Tensor:
        terms = bilinear(self.columns, other.columns)
        return _significant_sum(terms) if mostly_cancels else terms.sum(0)

    @property
    def collisions(self) -> float:
        return 1 / self.columns.shape[0]

    def given(self, whole: Belief, side: Belief, along: Callable[..., Tensor], seen: Tensor) -> Belief:
        columns, diagonal = fine(coarse(self.columns) - along(seen)), side.diagonal
        if self.corrects and whole.diagonal is not None:
            diagonal = _rescaled(whole.diagonal, columns, self.pooling)
        return side.with_part(Sketch.name, replace(self, columns=columns), diagonal=diagonal)


def _rescaled(diagonal: Tensor, sketch: Tensor, pooling: Pooling) -> Tensor:
    """The variance of the sketched sources, given what it would be with no correlation."""
    seen = _seen(sketch)
    if not pooling.axes:
        return seen
    if pooling.uneven:
        return _among_uneven(expanded(diagonal, seen.shape), seen, sketch.shape[0], _trust(sketch, pooling))
    if pooling.positions:
        diagonal = diagonal * _ratio_by_level(seen, expanded(diagonal, seen.shape), pooling.positions)
    ratio = seen.sum(pooling.axes, keepdim=True) / (diagonal.sum(pooling.axes, keepdim=True) + TINY)
    if pooling.local:
        rank = sketch.shape[0]
        ratio = ratio + (_nearby_ratio(seen, diagonal, len(pooling.positions)) - ratio) * (rank / (rank + 2))
    return (diagonal * ratio).lerp(seen, _trust(sketch, pooling))


def _among_uneven(diagonal: Tensor, seen: Tensor, rank: int, trust: float) -> Tensor:
    # The floor keeps gradients finite in a token that has no variance.
    outsized = (diagonal.mean(-1, keepdim=True) * heuristics.OUTSIZED_VARIANCE).clamp_min(1e-18)
    divisor = diagonal + outsized
    ours, theirs = ((x / divisor).sum(-1, keepdim=True) for x in (diagonal, seen))
    pooled = (diagonal * (theirs / ours.clamp_min(1e-12))).lerp(seen, trust)
    # Wilson and Hilferty: the cube root of χ²ᵣ / r is nearly normal.
    var = 2 / (9 * rank)
    low, high = ((1 - var + sign * heuristics.MOST_STANDARD_ERRORS * var**0.5) ** 3 for sign in (-1, 1))
    return pooled.clamp(seen / high, seen / low if low > 0 else None)


def _ratio_by_level(seen: Tensor, diagonal: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Quiet and busy parts of a map differ in their correlations, so the ratio is regressed on the level."""
    # The floors keep gradients finite in a channel that has no variance.
    typical = diagonal.mean(axes, keepdim=True).clamp_min(1e-20)
    relative = diagonal / typical
    level, quiet = relative / (relative + 1), relative + heuristics.QUIET_LEVEL
    weights, ratios = relative / quiet, seen / typical / quiet
    total, overall = (x.mean(axes, keepdim=True).clamp_min(1e-6) for x in (weights, ratios))
    level = level - (weights * level).mean(axes, keepdim=True) / total
    spread = (weights * level.square()).mean(axes, keepdim=True) / total + heuristics.LEAST_LEVEL_SPREAD
    slope = (ratios * level).mean(axes, keepdim=True) / overall / spread
    return (1 + slope * level).clamp_min(heuristics.LEAST_SHARE_LEFT)


def _refitted(sketch: Tensor, var: Tensor, pooling: Pooling) -> Tensor:
    """The sketch with each entry scaled toward a better estimate of its variance.

    Later steps then inherit the noise in its correlations alone. That estimate is only good enough
    where positions are pooled, and scaling a few columns would weaken their correlations.
    """
    if not pooling.positions or sketch.shape[0] <= heuristics.MOST_UNSCALED_COLUMNS:
        return sketch
    gain = ((var + TINY) / (_seen(sketch).lerp(var, 1 / sketch.shape[0]) + TINY)).sqrt()
    return coarsely(lambda columns: columns * gain, sketch)


def _seen(sketch: Tensor) -> Tensor:
    return coarsely(lambda columns: columns.square().sum(0), sketch)


def _nearby_ratio(seen: Tensor, diagonal: Tensor, space: int) -> Tensor:
    pool, resize = _POOLS[space - 1], getattr(torch.ops.aten, _RESIZES[space - 1]).default
    window = [min(heuristics.NEIGHBOURHOOD, size) for size in seen.shape[-space:]]
    pooled = batched(lambda t: pool(t, window, ceil_mode=True), space + 1)
    ratio = pooled(seen) / (pooled(expanded(diagonal, seen.shape)) + TINY)
    return batched(lambda t: resize(t, seen.shape[-space:], False), space + 1)(ratio)


def _correlation(first: Tensor, second: Tensor, pooling: Pooling) -> Tensor:
    """The correlation, entry by entry, of two tensors sketched with the same probes."""
    sums = [(a * b).sum(0) for a, b in ((first, second), (first, first), (second, second))]
    own = sums[0] / (root(sums[1]) * root(sums[2]))
    if not (axes := pooling.axes):
        return own
    pooled = sums[0].sum(axes, keepdim=True) / ((root(sums[1]) * root(sums[2])).sum(axes, keepdim=True))
    return pooled + (own - pooled) * _trust(first, pooling)


def _significant_sum(terms: Tensor) -> Tensor:
    """The sum over the columns, shrunk to zero where their own scatter could explain it."""
    rank, total = terms.shape[0], terms.sum(0)
    if rank == 1:
        return total
    # The total's squared standard error is (rank Σ terms² − total²) / (rank − 1).
    weight, scatter = heuristics.SQUARED_STANDARD_ERRORS / (rank - 1), terms.square().sum(0)
    # Rounded terms may cancel exactly, and the ratio's gradient must stay finite there.
    ratio = scatter / (total.square().add(scatter, alpha=1e-6) + TINY)
    return total * torch.rsub(ratio, 1 + weight, alpha=weight * rank).clamp(0, 1)


def _trust(sketch: Tensor, pooling: Pooling) -> float:
    rank = sketch.shape[0]
    half = heuristics.HALF_TRUST_IF_DISTINCT if pooling.distinct else heuristics.HALF_TRUST_IF_ALIKE
    return rank / (rank + (heuristics.HALF_TRUST_IN_A_STREAM if pooling.in_stream else half))
