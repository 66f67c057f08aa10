"""A few rows of one call, and samples of the user's model on them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from avp_fx.core import private
from avp_fx.core.private import sizes_of
from avp_fx.passes.editing import value
from avp_fx.passes.lower.batches import axis_of, batch_of
from avp_fx.passes.pipeline import Compilation
from avp_fx.passes.precisions import half_types
from avp_fx.results.result import Moments
from avp_fx.runtime.verification.discrepancy import Discrepancy, discrepancy, thinned

Sample = Callable[[Sequence[Tensor]], Sequence[Tensor]]

# The work of one enlarged batch, in multiply-adds: for each operator, and the least and most for all.
# More would gain no speed, and take more memory.
_WORK_FOR_A_KERNEL, _LEAST_WORK, _MOST_WORK = 2**26, 2**29, 2**33
_MOST_ENTRIES = 2**22
# The variance of a confident probability comes from events that are too rare for a short run.
_UNSEEN_PROBABILITY = 0.02**2
# A site that is expected to drop fewer times than this may hold variance that no sample shows.
_LEAST_DROPS = 3
LEAST_SAMPLES_TO_REFUSE = 128


@contextmanager
def own_generator(device: torch.device, seed: int) -> Iterator[None]:
    """The same numbers on each run, while the user's streams go on as if there had been none."""
    others = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(others, device_type=device.type if others else "cuda"):
        torch.default_generator.manual_seed(seed)
        for other in others:
            state = torch.Generator(other).manual_seed(seed).get_state()
            torch.get_device_module(other).set_rng_state(state, other)
        yield


def row_axes(state: Compilation, tensors: Sequence[Tensor]) -> list[int | None]:
    """Of each input that has one. All are None if the rows cannot be taken apart."""
    batch, examples = batch_of(state.module), state.captured.inputs
    axes = [None if batch is None else axis_of(batch, x) for x in examples]
    size = next((x.shape[a] for x, a in zip(tensors, axes, strict=True) if a is not None), 0)
    for place, (x, example) in enumerate(zip(tensors, examples, strict=True)):
        # A model may only index an input by row, as with a padding mask, which ties no sizes together.
        if axes[place] is None and x.shape[:1] == (size,) and not sizes_of(example)[0].is_number:
            axes[place] = 0
    return axes


class Trial:
    """With `rows`, it takes that many, and draws many samples at once from copies of them."""

    def __init__(
        self, state: Compilation, sample: Sample, tensors: Sequence[Tensor], rows: int | None
    ) -> None:
        self._state, self._sample, self.count = state, sample, 0
        self._accepts = private.shape_guard(state.captured.inputs)
        batch = batch_of(state.module)
        self._inputs = row_axes(state, tensors)
        self._outputs = [None if batch is None else axis_of(batch, x) for x in value(state.prefix.outputs)]
        size = next((x.shape[a] for x, a in zip(tensors, self._inputs, strict=True) if a is not None), 0)
        self._stride = max(1, size // rows) if rows else 1
        self.tensors = [self._picked(x.detach(), axis) for x, axis in zip(tensors, self._inputs, strict=True)]
        self.is_whole = not (rows and size) or None in self._outputs or not self.takes(1)
        if self.is_whole:
            self._inputs, self._outputs = [None] * len(self._inputs), [None] * len(self._outputs)
            self.tensors = [x.detach() for x in tensors]
        self.share = 1.0 if self.is_whole else len(range(0, size, self._stride)) / size
        """Of the call's rows."""
        self._samples: list[list[Tensor]] = [[] for _ in self._outputs]

    def takes(self, count: int) -> bool:
        """Whether the capture holds for so many copies. The model may branch on its batch size."""
        return self._accepts(
            self._repeated([torch.empty(x.shape, device="meta") for x in self.tensors], count)
        )

    def _repeated(self, tensors: Sequence[Tensor], count: int) -> list[Tensor]:
        pairs = zip(tensors, self._inputs, strict=True)
        return [x.clone() if axis is None else torch.cat([x] * count, axis).contiguous() for x, axis in pairs]

    @property
    def rows(self) -> int:
        return max(1, round(self.share * self._state.facts.row_count))

    def _picked(self, x: Tensor, axis: int | None) -> Tensor:
        return x if axis is None else x[(slice(None),) * axis + (slice(None, None, self._stride),)]

    def copies(self, count: int) -> list[Tensor]:
        """The rows, `count` times over, in memory that the model may write to."""
        return self._repeated(self.tensors, count)

    def moments(self, results: Sequence[Any], of_call: bool = False, copies: int = 1) -> list[Any]:
        """Thinned means and variances, from the results of the whole call or of `copies` of the rows."""

        def own(x: Tensor, axis: int | None) -> Tensor:
            if of_call or axis is None:
                return thinned(self._picked(x, axis))
            return thinned(x.chunk(copies, axis)[-1])

        pairs = zip(results, self._outputs, strict=True)
        return [(own(x.mean, a), own(x.var, a)) if isinstance(x, Moments) else None for x, a in pairs]

    def draw(self, count: int) -> None:
        """Until there are `count` samples."""
        forward = self._state.forward
        work = min(max(_LEAST_WORK, forward.kernels * _WORK_FOR_A_KERNEL), _MOST_WORK)
        by_memory = (
            _MOST_ENTRIES / self.rows / max(1, *(x.size for x in self._state.decision.design.graph.nodes))
        )
        at_once = 1 if self.is_whole else max(1, int(min(by_memory, work / self.share / forward.per_row(1))))
        with own_generator(self._state.device, self.count):
            while (copies := min(at_once, count - self.count)) > 0:
                copies = copies if copies == 1 or self.takes(copies) else 1
                outputs = self._sample(self.copies(copies))
                for kept, x, axis in zip(self._samples, outputs, self._outputs, strict=True):
                    stack = x[None] if axis is None else x.unflatten(axis, (copies, -1)).movedim(axis, 0)
                    kept.append(thinned(stack, 1))
                self.count += copies

    @property
    def has_varied(self) -> bool:
        """Whether the samples so far have shown any variance."""
        stacks = (torch.cat(kept).double().nan_to_num(0, 0, 0) for kept in self._samples)
        return any(bool((x != x[0]).any()) for x in stacks)

    def discrepancies(self, moments: Sequence[Any]) -> list[Discrepancy]:
        """For each output."""
        state, found = self._state, []
        nodes = (node for node in state.decision.design.graph.nodes if 0 < node.drop_rate < 1)
        drops = (min(x.drop_rate, 1 - x.drop_rate) * min(x.variables, x.size) * self.rows for x in nodes)
        rare = self.count >= LEAST_SAMPLES_TO_REFUSE and min(drops, default=1) * self.count < _LEAST_DROPS
        eps = max((torch.finfo(dtype).eps for dtype in half_types(state.facts.nodes)), default=0.0)
        for ours, kept, ending in zip(moments, self._samples, state.endings, strict=True):
            unseen = self.rows * _UNSEEN_PROBABILITY if ending else 0.0
            one = (
                Discrepancy() if ours is None else discrepancy(ours[0], ours[1], torch.cat(kept), unseen, eps)
            )
            found.append(one._replace(ratio=min(one.ratio, 1.0)) if rare else one)
        return found
