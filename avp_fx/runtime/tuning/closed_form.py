"""Fits one node after another, so that each sees the corrections before it, and undoes what they left."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from avp_fx.core.numerics import TINY, root
from avp_fx.estimators.belief import Belief
from avp_fx.estimators.context import Constants
from avp_fx.estimators.fitted import Fitted
from avp_fx.estimators.graph import Node
from avp_fx.estimators.interface import Design
from avp_fx.estimators.run import Run
from avp_fx.passes.pipeline import Compilation
from avp_fx.passes.plan.tuned import fitted
from avp_fx.runtime.tuning.examples import Example
from avp_fx.runtime.tuning.sampled import Sums, Teacher

# A feature that hardly varies on these rows is given this share of the others' evidence.
_PRIOR_SHARE = 0.02
# A convolution's mode starts with this share of the variance, and in a direction that is yet to be learnt.
_MODE_SHARE = 0.2
_LEAST_MODE_GAIN, _MOST_MODE_GAIN = 1e-5, 100.0
_MOST_KEPT_ENTRIES, _MOST_KEPT_POSITIONS = 2**24, 2**13


class Targets(NamedTuple):
    example: Example
    sums: Mapping[int, Sums]
    deviations: Mapping[int, Tensor]
    """For each output: (count, features), from some positions of each sample."""


def targets(
    state: Compilation, teacher: Teacher, numbers: Sequence[int], example: Example, count: int
) -> Targets:
    sums = {n: Sums() for n in numbers}
    kept: dict[int, list[Tensor]] = {n: [] for n in state.facts.outputs if n in sums}
    places: dict[int, Tensor] = {}
    for sample in teacher.nodes(numbers, example, count):
        for n, x in zip(numbers, sample, strict=True):
            apart = sums[n].add(x[None])
            if n in kept:
                flat = _by_position(apart, state.untuned.design.graph.nodes[n])
                most = max(8, min(_MOST_KEPT_POSITIONS, _MOST_KEPT_ENTRIES // flat.shape[1]) // 8)
                places.setdefault(n, torch.randperm(len(flat), device=flat.device)[:most])
                kept[n] += [flat[places[n]]] * (len(kept[n]) < 9)
    return Targets(example, sums, {n: _standardised(torch.stack(own)) for n, own in kept.items()})


def _standardised(stack: Tensor) -> Tensor:
    """So that each position counts alike."""
    centred = stack - stack.mean(0)
    return (centred / root(centred.square().mean((0, 2), keepdim=True))).flatten(0, 1)


def _by_position(x: Tensor, node: Node) -> Tensor:
    """(positions, features)."""
    ends = list(range(-len(node.features), 0))
    return x.movedim(list(node.features), ends).reshape(-1, math.prod(node.along(node.features)))


def solve(state: Compilation, design: Design, given: Targets, longer: Targets | None) -> None:
    """Fills in the design's constants. `longer` has the sums over positions, on longer inputs."""
    own = fitted(design)

    def totals(targets: Targets, solves: bool, mode_gains: Mapping[int, float]) -> dict[int, list[float]]:
        solver = _Solver(
            own.recipe,
            own.design,
            own.constants,
            sources=own.sources,
            given=targets,
            solves=solves,
            mode_gains=mode_gains,
        )
        solving = replace(design, estimators=tuple(solver if x is own else x for x in design.estimators))
        fixed = state.prefix.module(*state.captured.weights(), *targets.example)
        _advance(state.propagation._replace(design=solving).run(fixed))
        return solver.totals

    short = totals(given, True, {})
    if longer is not None and short:
        totals(given, True, {n: _mode_gain(short[n], long) for n, long in totals(longer, False, {}).items()})


def _advance(run: Run) -> None:
    """Nothing is read afterwards, so each node's columns go once its last user has run."""
    graph = run.design.graph
    for n in run.design.body:
        run.advance([n])
        for kept in (run.linear, run.sources, run.directions, run.shifts):
            kept.clear()
        for x in set(graph.nodes[n].operands):
            if graph.users[x][-1] == n:
                del run.beliefs[x]


def _mode_gain(short: Sequence[float], long: Sequence[float]) -> float:
    """The h for which diagonal + h · mode grows with the length as the true variance does."""
    growth = long[0] / short[0]
    excess, room = growth * short[1] - long[1], long[2] - growth * short[2]
    return min(max(excess / room, _LEAST_MODE_GAIN), _MOST_MODE_GAIN) if room > 0 else _MOST_MODE_GAIN


@dataclass(frozen=True, eq=False, kw_only=True)
class _Solver(Fitted):
    given: Targets
    solves: bool
    """If not, it only notes the `totals`."""
    mode_gains: Mapping[int, float]
    totals: dict[int, list[float]] = field(default_factory=dict)
    """At each sum over positions: the mean of the true variance, of the diagonal and of the mode's."""

    def carry(self, run: Run, n: int, operands: Sequence[Belief], belief: Belief) -> Belief:
        if self.solves and n in self.shapes:
            self.constants[n] = own = _started(self.shapes[n], belief.mean)
            own |= _factors(self.given.deviations[n], len(own["factors"])) if "factors" in own else {}
            if belief.diagonal is not None:
                own |= self._solved(run, n, operands, belief)
        if n in self.pools and belief.diagonal is not None:
            parts = self.given.sums[n].var, belief.diagonal, self.mode_var(run, n, operands[0])
            self.totals[n] = [float(x.nanmean()) + TINY for x in parts]
        return super().carry(run, n, operands, belief)

    def _solved(self, run: Run, n: int, operands: Sequence[Belief], belief: Belief) -> Constants:
        node, sums, shapes = run.design.graph.nodes[n], self.given.sums[n], self.shapes[n]

        def flat(x: Tensor) -> Tensor:
            return _by_position(x.expand_as(belief.mean), node).nan_to_num(0, 0, 0)

        ours, true, found = flat(belief.diagonal), flat(sums.var), Constants()  # type: ignore[arg-type]
        added = sum(flat(x) for x in (belief.pending, run.linear[n].fresh) if x is not None)
        # Halfway between a plain sum, which a few loud positions would decide, and one that counts all alike.
        level = true.mean(1, keepdim=True)
        weights = 1 / (level + level.mean() / 4 + TINY)

        def total(x: Tensor) -> Tensor:
            each = (x * weights).sum(0)
            return each + _PRIOR_SHARE * each.mean() + TINY

        if "usual" in shapes:
            found["usual"] = total(true) / weights.sum() + 1e-20
        if n not in self.corrected:
            return found
        wanted = torch.maximum(total(true - added), total(true) / 10)
        if n in self.with_modes:
            mode = flat(self.mode_var(run, n, operands[0]))
            # For a plain sum, this share of the mode is the mean correlation of the entries.
            rho = (wanted - total(ours)) / (total(mode) - total(ours)).clamp_min(TINY)
            gain = (rho / (1 - rho).clamp_min(TINY)).clamp(_LEAST_MODE_GAIN, _MOST_MODE_GAIN)
            if node.convolves:
                gain = _MODE_SHARE * total(ours) / total(mode)
            elif n in self.mode_gains:
                gain = torch.full_like(gain, self.mode_gains[n])
            ours, found["mode gain"] = ours + mode * gain, gain.log()
        gain = (wanted / total(ours)).clamp(1e-6, 1e6)
        var = ours * gain
        moved = (flat(sums.mean - belief.mean) * var.sqrt() * weights).sum(0)
        # A shift that the samples' own error could explain is shrunk.
        error = (true * var * weights.square()).sum(0) / sums.count
        shift = moved / total(var) * (1 - error.mean() / (moved.square().mean() + TINY)).clamp_min(0)
        found |= {"gain": gain.log(), "shift": shift}
        return {role: x.reshape(shapes[role]) for role, x in found.items()}


def _started(shapes: Mapping[str, Sequence[int]], like: Tensor) -> Constants:
    """A context that changes nothing yet."""
    found = {role: like.new_zeros(shape) for role, shape in shapes.items()}
    for role, x in found.items():
        if role in ("on weights", "level weights", "state weights"):
            x.normal_(0, x.shape[1] ** -0.5)
        elif role in ("mode", "usual"):
            x.fill_(1)
    return found


def _factors(deviations: Tensor, rank: int) -> Constants:
    """The leading principal components, and what they leave of each feature's variance."""
    count, size = deviations.shape
    scaled = deviations / math.sqrt(count)
    if count < size:
        values, vectors = torch.linalg.eigh(scaled @ scaled.T)
        factors = vectors[:, -rank:].T @ scaled
    else:
        values, vectors = torch.linalg.eigh(scaled.T @ scaled)
        factors = (vectors * values.clamp_min(0).sqrt()).T[-rank:]
    factors = torch.nn.functional.pad(factors, [0, 0, rank - len(factors), 0])
    var = scaled.square().sum(0)
    rest = (var - factors.square().sum(0)).clamp_min(0)
    return {"factors": factors.contiguous(), "rest": (rest + 1e-3 * rest.mean() + 1e-4 * var + 1e-12).log()}
