"""One run of a design on tensors: a forward pass over the nodes, with each estimator doing its part."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from avp_fx.core.correlation import Correlation, Estimate
from avp_fx.core.numerics import plus
from avp_fx.core.rows import Rows
from avp_fx.estimators.interface import Belief, Design, Estimator, SourceKey
from avp_fx.estimators.jumps import with_heaviest_jump
from avp_fx.estimators.leaning import with_lean
from avp_fx.estimators.linearization import Conditioning, Linearization, Transposable
from avp_fx.estimators.source import Source
from avp_fx.estimators.third_cumulant import measure_columns


class Joint(NamedTuple):
    """The moments of the K entries that a design's targets have in each row."""

    mean: Tensor
    """(cases, *rows, K)."""
    covariance: Tensor
    """(cases, *rows, K, K)."""
    mixture: "tuple[Tensor, Joint] | None" = None
    """The weights and the cases that it was mixed from."""

    def part(self, entries: slice) -> "Joint":
        return Joint(self.mean[..., entries], self.covariance[..., entries, entries])

    def mixed(self, weights: Tensor) -> "Joint":
        """One case, by the law of total covariance."""
        weights = weights.reshape(*weights.shape, *[1] * (self.mean.ndim - weights.ndim))
        mean = (weights * self.mean).sum(0, keepdim=True)
        apart = self.mean - mean
        between = apart[..., :, None] * apart[..., None, :]
        covariance = (weights[..., None] * (self.covariance + between)).sum(0, keepdim=True)
        return Joint(mean, covariance, (weights, self))


@dataclass
class Run:
    design: Design
    linearized: Callable[[int, Mapping[int, Belief]], Linearization]
    """A node's rule, applied to its operands' beliefs."""
    rows: Callable[[int], Rows]
    conditioning: Conditioning = field(default_factory=Conditioning)
    beliefs: dict[int, Belief] = field(default_factory=dict)
    linear: dict[int, Linearization] = field(default_factory=dict)
    sources: dict[SourceKey, Source] = field(default_factory=dict)
    directions: dict[SourceKey, Callable[[], Tensor]] = field(default_factory=dict)
    """For a source with columns: makes the value of each of its variables in each of them."""
    cotangents: dict[int, Tensor] = field(default_factory=dict)
    """The derivatives of the targets' entries by each node's: (K, cases, *shape)."""
    sensitivities: dict[int, Tensor] = field(default_factory=dict)
    """The same, by each separate site's variables: (K, cases, *rows, variables)."""
    skewness: dict[int, Tensor] = field(default_factory=dict)
    """Of the outputs that have been read and have one: that of each row's margin, in the output's axes."""
    shifts: dict[int, Tensor] = field(default_factory=dict)
    """What fitted constants have added to a rule's mean."""
    states: dict[int | None, Tensor] = field(default_factory=dict)
    """Of the nodes that have a fitted context."""
    cases: Joint = field(init=False)
    """As the sweeps left it, before any conditioning made one `joint` of it."""
    joint: Joint = field(init=False)

    def estimates(self) -> dict[int, Estimate]:
        """For each output of the graph."""
        for estimator in self.design.estimators:
            estimator.start(self)
        self.advance(self.design.body)
        for estimator in self.design.estimators:
            estimator.finish(self)
        return {n: self._read(n) for n in self.design.graph.outputs}

    def _read(self, n: int) -> Estimate:
        offered = (estimator.read(self, n) for estimator in self.design.estimators)
        if (estimate := next(filter(None, offered), None)) is None:
            measure_columns(self, n, estimate := self.from_columns(n))
        return estimate

    def advance(self, numbers: Iterable[int]) -> None:
        for n in numbers:
            self.linear[n] = self.conditioning.applied(n, self.linearized(n, self.beliefs), self.rows(n))
            for estimator in self.design.estimators:
                self.linear[n] = estimator.adapted(n, self.linear[n])
            operands = [self.beliefs[x] for x in self.design.graph.nodes[n].operands]
            carried = operands if n in self.design.demand.carriers else [x.without_parts() for x in operands]
            belief = Belief(self.linear[n].mean)
            # The diagonal is last in a design, and the others build on it.
            for estimator in reversed(self.design.estimators):
                belief = estimator.carry(self, n, carried, belief)
            belief = self._with_own_sources(n, operands, belief)
            belief = with_lean(belief, self.design.graph, n, self.linear[n], operands)
            if not self.design.rough:
                belief = with_heaviest_jump(belief, self.design.graph.nodes[n], self.linear[n], operands)
            self.beliefs[n] = belief

    def _with_own_sources(self, n: int, operands: list[Belief], belief: Belief) -> Belief:
        node, linear, rows = self.design.graph.nodes[n], self.linear[n], self.rows(n)
        fresh, belief = plus(linear.fresh, belief.pending), replace(belief, pending=None)
        if linear.noise is not None and n in self.design.demand.separate:
            site = Source(linear.noise.square(), rows, linear.noise[None], node.shared)
            belief = self._admitted(SourceKey(n, True), site, belief)
        elif linear.noise is not None:
            fresh = linear.noise.square() if fresh is None else fresh.addcmul(linear.noise, linear.noise)
        if n in self.design.demand.certain:
            return belief
        if fresh is None or n in self.design.demand.postponed:
            return replace(belief, pending=fresh)
        source, columns = Source(fresh, rows), operands[0].columns() if node.masks_correlated else None
        if columns is not None and linear.gain is not None:
            source = Source(fresh, rows, columns * linear.gain, node.shared)
        return self._admitted(SourceKey(n, False), source, belief)

    def _admitted(self, key: SourceKey, source: Source, belief: Belief) -> Belief:
        self.sources[key] = source
        return self.design.trackers.get(key, Estimator()).admit(self, key, belief)

    def pulled(self, n: int, cotangent: Tensor, lead: tuple[int, ...] = ()) -> tuple[Tensor, ...]:
        """The transpose of node `n`'s `push`, for a cotangent with these leading sizes."""
        means = [self.beliefs[x].mean for x in self.design.graph.nodes[n].operands]
        if means and isinstance(push := self.linear[n].push, Transposable):
            return (parts,) if isinstance(parts := push.pull(cotangent), Tensor) else parts
        # Nothing reads the forward half of this, so it is pruned from the traced graph.
        origins = [mean.new_empty(*lead, *mean.shape) for mean in means]
        return torch.func.vjp(self.linear[n].push, *origins)[1](cotangent) if origins else ()

    def target_means(self, beliefs: Mapping[int, Belief]) -> Tensor:
        return torch.cat([self.rows(n).gather(beliefs[n].mean) for n in self.design.targets], -1)

    def from_columns(self, n: int) -> Estimate:
        belief, correlation = self.beliefs[n], None
        if (columns := belief.columns()) is not None:
            # Columns that share their variance with the diagonal give only the correlation.
            exact = all(part.variance(lambda d: d) is not None for part in belief.parts.values())
            axes = self.design.graph.nodes[n].independent
            correlation = Correlation(columns[:, 0], kind="factor" if exact else "sketch", independent=axes)
        return belief.mean[0], belief.var[0], correlation
