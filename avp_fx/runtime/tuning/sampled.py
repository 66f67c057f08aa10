"""What samples of the captured graph show of its nodes. A fit learns from that, and is judged by it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from avp_fx.core import private
from avp_fx.passes.editing import copied, value
from avp_fx.passes.lower import kernels
from avp_fx.passes.lower.batches import axis_of, batch_of
from avp_fx.passes.pipeline import Compilation
from avp_fx.results.classification import as_probabilities, entropy, information
from avp_fx.runtime.tuning.examples import Example, Examples

# An enlarged batch has up to this many multiply-adds, and this many entries in its largest node.
_WORK_AT_ONCE, _ENTRIES_AT_ONCE = 2**35, 2**21
_PILOT_SAMPLES = 8


class Sampled(NamedTuple):
    """Of one output. The last three are None unless it has an axis of features, which count as classes."""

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


class Teacher:
    def __init__(self, state: Compilation, examples: Examples) -> None:
        self._state, self._examples = state, examples
        self._outputs = self._returning(state.facts.outputs)
        batch = batch_of(state.module)
        self._axes = [batch and axis_of(batch, value(state.facts.nodes[n])) for n in state.facts.outputs]

    def _returning(self, numbers: Sequence[int]) -> Any:
        module = copied(self._state.simplified)
        twins = dict(zip(self._state.simplified.graph.nodes, module.graph.nodes, strict=True))
        module.graph.output_node().args = ([twins[self._state.facts.nodes[n]] for n in numbers],)
        kernels.use_channels_last(module.graph, [])
        kernels.free_layouts(module.graph)
        return private.forward_of(module)

    def nodes(self, numbers: Sequence[int], example: Example, count: int) -> Iterator[dict[int, Tensor]]:
        """One sample at a time."""
        run, weights = self._returning(numbers), self._state.captured.weights()
        return (dict(zip(numbers, run(*weights, *example), strict=True)) for _ in range(count))

    def _stacks(self, example: Example, count: int) -> Iterator[list[Tensor]]:
        graph, rows = self._state.untuned.design.graph, self._examples.rows(example)
        most = min(_WORK_AT_ONCE / graph.forward_work, _ENTRIES_AT_ONCE / max(x.size for x in graph.nodes))
        at_once = 2 ** int(math.log2(max(1, min(most / rows, count))))
        tiled = self._examples.joined([example] * at_once)
        if None in self._axes or not self._examples.takes(tiled):
            at_once, tiled = 1, example
        for _ in range(count // at_once):
            pairs = zip(self._outputs(*self._state.captured.weights(), *tiled), self._axes, strict=True)
            yield [x[None] if at_once == 1 else x.unflatten(a, (at_once, -1)).movedim(a, 0) for x, a in pairs]

    def outputs(self, example: Example, count: int, informs: bool) -> list[Sampled]:
        """`count` is a power of two. Either the `information` is measured, or the `contrast`."""
        tallies = [_Output(class_axis(self._state, n), informs) for n in self._state.facts.outputs]
        for stacks in self._stacks(example, count):
            for tally, stack in zip(tallies, stacks, strict=True):
                tally.add(stack)
        return [tally.sampled() for tally in tallies]


class _Output:
    def __init__(self, axis: int | None, informs: bool) -> None:
        self._axis, self._informs, self._own, self._averages = axis, informs, Sums(), Sums()
        self._probs: Any = 0
        self._entropy: Any = 0
        self._waiting: list[Tensor] = []

    def add(self, samples: Tensor) -> None:
        is_pilot, apart, axis = self._own.count < _PILOT_SAMPLES, self._own.add(samples), self._axis
        if axis is None:
            return
        if is_pilot or self._informs:
            probs = as_probabilities(samples, axis, None).nan_to_num_(0)
            self._probs = probs.sum(0).add_(self._probs)
            self._entropy = self._entropy + (entropy(probs, axis, 1).sum(0) if self._informs else 0)
        if not self._informs:
            self._waiting.append(apart)
            self._weigh(self._waiting if self._own.count >= _PILOT_SAMPLES else ())

    def _weigh(self, stacks: Iterable[Tensor]) -> None:
        assert self._axis is not None
        for apart in stacks:
            self._averages.add((apart * self._probs).sum(self._axis + 1, keepdim=True))
            self._waiting = []

    def sampled(self) -> Sampled:
        plain, axis, count = Sampled(self._own.mean, self._own.var.sqrt()), self._axis, self._own.count
        if axis is None:
            return plain
        if self._informs:
            return plain._replace(information=information(self._probs / count, self._entropy / count, axis))
        total = self._probs.sum(axis, keepdim=True).clamp_min(1)
        probs = self._probs / total
        var = (probs * self._own.var).sum(axis, keepdim=True) - self._averages.var / total.square()
        return plain._replace(probs=probs, contrast=var.clamp_min(0).sqrt())
