"""The inputs of a fit: groups of a few rows, and distorted copies that stand for what was not foreseen."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product

import torch
from torch import Tensor

from avp_fx.core.private import hint, sizes_of
from avp_fx.passes.capture.export import Call
from avp_fx.passes.pipeline import Compilation
from avp_fx.runtime.plain_run import indices_checked
from avp_fx.runtime.tuning import distorting
from avp_fx.runtime.verification.trial import row_axes

Example = list[Tensor]
"""The tensors of one call."""


class Examples:
    """Cuts, joins and distorts the calls of one capture. `takes` says whether it holds for some tensors."""

    def __init__(self, state: Compilation, like: Call, takes: Callable[[Example], bool]) -> None:
        self._state, self.axes, self.takes = state, row_axes(state, like.tensors), takes
        self.are_rows_apart = any(axis is not None for axis in self.axes)
        self.captured_rows = hint(self.rows(state.captured.inputs))
        self._are_variances = [flag for two in like.uncertain for flag in (False, True)[: 1 + two]]

    def rows(self, example: Sequence[Tensor]) -> int:
        """A call whose rows cannot be taken apart counts as one."""
        return next((x.shape[a] for x, a in zip(example, self.axes, strict=True) if a is not None), 1)

    def is_valid(self, example: Example) -> bool:
        """Whether the model runs on it. An index may be out of range, or a text past a table of positions."""
        try:
            with indices_checked(self._state.device):
                outputs = self.takes(example) and self._state.captured.sample([x.clone() for x in example])
        except (IndexError, RuntimeError, ValueError, AssertionError):
            return False
        return bool(outputs) and not any(bool(x.isnan().any()) for x in outputs or ())

    def picked(self, example: Example, rows: slice) -> Example:
        pairs = zip(example, self.axes, strict=True)
        return [x if axis is None else x[(*[slice(None)] * axis, rows)].contiguous() for x, axis in pairs]

    def joined(self, examples: Sequence[Example]) -> Example:
        columns = zip(zip(*examples, strict=True), self.axes, strict=True)
        return [parts[0].clone() if axis is None else torch.cat(parts, axis) for parts, axis in columns]

    def are_alike(self, first: Example, second: Example) -> bool:
        """Whether they can be joined."""
        if not self.are_rows_apart:
            return False
        pairs = zip(self.picked(first, slice(1)), self.picked(second, slice(1)), self.axes, strict=True)
        return all(a.shape == b.shape and (axis is not None or torch.equal(a, b)) for a, b, axis in pairs)

    def stretched(self, example: Example, factor: float) -> Example:
        """Along each length that may vary."""
        found = []
        for x, traced, rows in zip(example, self._state.captured.inputs, self.axes, strict=True):
            for axis, size in enumerate(sizes_of(traced)):
                # A map's size may vary too, but rows that are joined make no picture.
                if rows is not None and axis != rows and size.is_symbol and x.ndim <= 3:
                    x = distorting.stretched(x, rows, axis, min(factor, x.shape[rows]))
            found.append(x)
        return found

    def distorted(self, example: Example, peers: Example, strength: float, factor: float) -> Example:
        """The boldest distortion that the model takes. `peers` has more rows of the same shape."""

        def changed(is_tame: bool) -> Iterator[Tensor]:
            for x, like, axis, is_variance in zip(
                example, peers, self.axes, self._are_variances, strict=True
            ):
                if is_variance:
                    yield distorting.rescaled_variance(x, strength)
                elif axis is None and self.are_rows_apart:
                    yield x
                else:
                    yield distorting.distorted(x, like, axis, strength, is_tame)

        ways = product(dict.fromkeys((factor, 1)), (False, True))
        tries = (self.stretched(list(changed(is_tame)), own) for own, is_tame in ways)
        return next(filter(self.is_valid, tries), example)
