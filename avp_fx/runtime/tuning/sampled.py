"""What samples of the captured graph show of its nodes. A fit learns from that, and is judged by it."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from avp_fx.passes.editing import value
from avp_fx.passes.lower.batches import axis_of, batch_of
from avp_fx.passes.pipeline import Compilation
from avp_fx.results.classification import as_probabilities, entropy, information
from avp_fx.runtime.node_sampler import NodeSampler
from avp_fx.runtime.tuning.examples import Example, Examples
from avp_fx.runtime.verification.discrepancy import thinned

# An enlarged batch has up to this many multiply-adds, and this many entries in its largest node.
_WORK_AT_ONCE, _ENTRIES_AT_ONCE = 2**35, 2**21
_PILOT_SAMPLES = 4


class Sampled(NamedTuple):
    """Of one output. The later fields are None unless it has an axis of features, which count as classes."""

    mean: Tensor
    std: Tensor
    probs: Tensor | None = None
    """Rough probabilities of the classes."""
    contrast: Tensor | None = None
    """The deviation of the classes about their average, both weighted by `probs`."""
    information: Tensor | None = None


class Sums:
    """Streams samples into a mean and a variance. Centring on the first keeps masked entries finite."""

    def __init__(self) -> None:
        self.count, self.centre = 0, torch.empty(0)
        self.first: Any = 0
        self.second: Any = 0

    def add(self, samples: Tensor) -> Tensor:
        """Returns them centred."""
        self.centre = self.centre if self.count else samples[0].clone()
        apart = (samples - self.centre).nan_to_num_(0, 0, 0)
        self.first, self.second = apart.sum(0).add_(self.first), apart.square().sum(0).add_(self.second)
        self.count += len(samples)
        return apart

    @property
    def mean(self) -> Tensor:
        return self.centre + self.first / self.count

    @property
    def var(self) -> Tensor:
        return ((self.second - self.first.square() / self.count) / (self.count - 1)).clamp_min(0)


def class_axis(state: Compilation, n: int) -> int | None:
    node = state.untuned.design.graph.nodes[n]
    axes = [axis for axis in node.features if node.shape[axis] != 1]
    return node.ndim + axes[0] if len(axes) == 1 else None


def _may_be_logits(state: Compilation, n: int) -> bool:
    """Those come from a layer, and an embedding most often from a norm or a residual stream."""
    nodes = state.untuned.design.graph.nodes
    while nodes[n].kind == "linear" and not nodes[n].is_product and not nodes[n].pooling.in_stream:
        n = max(nodes[n].operands)
    return nodes[n].is_product or any(state.endings)


class Teacher:
    def __init__(self, state: Compilation, examples: Examples) -> None:
        self._state, self._examples = state, examples
        self._sampler = NodeSampler(state.simplified)
        batch = batch_of(state.module)
        self._axes = [batch and axis_of(batch, value(state.facts.nodes[n])) for n in state.facts.outputs]

    def nodes(self, numbers: Sequence[int], example: Example, count: int) -> Iterator[list[Tensor]]:
        """So many samples of these nodes, one at a time."""
        wanted = [self._state.facts.nodes[n] for n in numbers]
        return self._sampler.samples(wanted, [*self._state.captured.weights(), *example], count)

    def _stacks(self, example: Example, count: int) -> Iterator[list[Tensor]]:
        graph, rows = self._state.untuned.design.graph, self._examples.rows(example)
        most = min(_WORK_AT_ONCE / graph.forward_work, _ENTRIES_AT_ONCE / max(x.size for x in graph.nodes))
        at_once = 2 ** int(math.log2(max(1, min(most / rows, count))))
        tiled = self._examples.joined([example] * at_once)
        if None in self._axes or not self._examples.takes(tiled):
            at_once, tiled = 1, example
        for outputs in self.nodes(self._state.facts.outputs, tiled, count // at_once):
            pairs = zip(outputs, self._axes, strict=True)
            yield [x[None] if at_once == 1 else x.unflatten(a, (at_once, -1)).movedim(a, 0) for x, a in pairs]

    def outputs(self, example: Example, count: int, informs: bool) -> list[Sampled]:
        """`count` is a power of two. Either the `information` is measured, or the `contrast`."""
        axes, stacks = (
            [class_axis(self._state, n) for n in self._state.facts.outputs],
            self._stacks(example, count),
        )
        if informs:
            pairs = zip(axes, self._state.facts.outputs, strict=True)
            axes = [axis if _may_be_logits(self._state, n) else None for axis, n in pairs]
        pilot = [next(stacks)]
        while sum(len(own[0]) for own in pilot) < min(count, _PILOT_SAMPLES):
            pilot.append(next(stacks))
        kinds = (_Informing if informs else _Plain if axis is None else _Contrasting for axis in axes)
        tallies = [
            kind(first, axis) for kind, first, axis in zip(kinds, zip(*pilot, strict=True), axes, strict=True)
        ]
        for own in chain(pilot, stacks):
            for tally, stack in zip(tallies, own, strict=True):
                tally.add(stack)
        return [tally.sampled() for tally in tallies]


class _Plain:
    def __init__(self, pilot: Sequence[Tensor], axis: Any) -> None:
        self._axis, self._own = axis, Sums()

    def add(self, samples: Tensor) -> None:
        self._own.add(samples)

    def sampled(self) -> Sampled:
        return Sampled(self._own.mean, self._own.var.sqrt())


class _Informing(_Plain):
    """Its mean and deviation are thinned."""

    _probs: Any = 0
    _entropy: Any = 0

    def add(self, samples: Tensor) -> None:
        self._own.add(thinned(samples, 1))
        if self._axis is not None:
            probs = as_probabilities(samples, self._axis, None)
            self._probs = probs.sum(0).add_(self._probs)
            self._entropy = entropy(probs, self._axis, 1).sum(0).add_(self._entropy)

    def sampled(self) -> Sampled:
        if self._axis is None:
            return super().sampled()
        count = self._own.count
        return (
            super()
            .sampled()
            ._replace(information=information(self._probs / count, self._entropy / count, self._axis))
        )


class _Contrasting(_Plain):
    def __init__(self, pilot: Sequence[Tensor], axis: Any) -> None:
        super().__init__(pilot, axis)
        probs = (
            torch.cat([as_probabilities(x, axis, None).mean(0, keepdim=True) for x in pilot])
            .mean(0)
            .nan_to_num_(0)
        )
        self._probs, self._averages = probs, Sums()

    def add(self, samples: Tensor) -> None:
        self._averages.add((self._own.add(samples) * self._probs).sum(self._axis + 1, keepdim=True))

    def sampled(self) -> Sampled:
        var = (self._probs * self._own.var).sum(self._axis, keepdim=True) - self._averages.var
        return super().sampled()._replace(probs=self._probs, contrast=var.clamp_min(0).sqrt())
