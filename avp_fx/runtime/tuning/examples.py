"""The inputs of a fit: groups of a few rows, and distorted copies that stand for what was not foreseen."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from avp_fx.core.private import hint
from avp_fx.passes.lower.batches import sizes_of
from avp_fx.passes.pipeline import Compilation
from avp_fx.runtime.verification.trial import row_axes

Example = list[Tensor]
"""The tensors of one call."""
_LEAST_LENGTH_TO_VARY = 8


class Examples:
    """Cuts, joins and distorts calls. `runs` says whether the capture takes such tensors, longer ones too."""

    def __init__(
        self, state: Compilation, like: Sequence[Tensor], runs: Callable[[Example, bool], bool]
    ) -> None:
        self._state, self.axes, self._runs = state, row_axes(state, like), runs
        self._verdicts: dict[Any, bool] = {}
        self.are_rows_apart = any(axis is not None for axis in self.axes)
        self.captured_rows = hint(self.rows(state.captured.inputs))

    def rows(self, example: Sequence[Tensor]) -> int:
        """A call whose rows cannot be taken apart counts as one."""
        return next((x.shape[a] for x, a in zip(example, self.axes, strict=True) if a is not None), 1)

    def takes(self, example: Example, is_longer: bool = False) -> bool:
        if (key := tuple(x.shape for x in example)) not in self._verdicts:
            self._verdicts[key] = self._runs(example, is_longer)
        return self._verdicts[key]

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

    def distorted(self, example: Example, peers: Example, strength: float) -> Example:
        """`peers` has more rows of the same shape, whose range each entry stays within."""
        triples = zip(example, peers, self.axes, strict=True)
        changed = [
            x if axis is None and self.are_rows_apart else _distorted(x, like, axis, strength)
            for x, like, axis in triples
        ]
        resized = self._resized(changed)
        return resized if self.takes(resized, is_longer=True) else changed

    def _resized(self, example: Example) -> Example:
        """Each length that may vary is halved, kept, or doubled by another row. A repeat is not like text."""
        choice, found = int(torch.randint(4, (), device="cpu")), []
        for x, traced, rows in zip(example, self._state.captured.inputs, self.axes, strict=True):
            for axis, size in enumerate(sizes_of(traced)):
                if size.is_symbol and rows not in (None, axis) and x.shape[axis] >= _LEAST_LENGTH_TO_VARY:
                    # The first and the last token mark the ends, so they stay there.
                    inner, last = x.narrow(axis, 1, x.shape[axis] - 1), x.narrow(axis, -1, 1)
                    if choice == 0:
                        x = torch.cat([x.narrow(axis, 0, x.shape[axis] // 2), last], axis)
                    elif choice == 1 and x.shape[rows] > 1:
                        x = torch.cat([x.narrow(axis, 0, x.shape[axis] - 1), inner.roll(1, rows)], axis)
            found.append(x)
        return found


def _distorted(x: Tensor, peers: Tensor, rows: int | None, strength: float) -> Tensor:
    if x.layout != torch.strided or x.is_complex() or not x.numel() or len(peers.unique()) <= 2:
        return x  # such as a mask
    if x.is_floating_point() and not torch.equal(peers, peers.round()):
        return _distorted_values(x, peers, rows, strength)
    if rows is None:
        return x  # such as a graph's edges
    low, high = peers.amin(rows, keepdim=True), peers.amax(rows, keepdim=True)
    drawn = low + (torch.rand(x.shape, device=x.device) * (high - low)).to(torch.int64).to(x.dtype)
    return torch.where(torch.rand(x.shape, device=x.device) < strength, drawn, x)


def _distorted_values(x: Tensor, peers: Tensor, rows: int | None, strength: float) -> Tensor:
    """Flips, shifts, another contrast and noise. An image keeps its texture, and loses its layout."""
    moved, chances = x, torch.rand(x.ndim + 2, 3, device="cpu").tolist()
    for axis, (flip, roll, share) in zip(range(x.ndim), chances, strict=False):
        # A table's columns may have units of their own.
        if axis != rows and x.ndim > 2:
            moved = moved.flip(axis) if flip < strength / 2 else moved
            moved = moved.roll(int(share * x.shape[axis]), axis) if roll < strength / 2 else moved
    over = [axis for axis in range(x.ndim) if x.ndim > 2 or axis == (rows or 0)]
    centre, std = peers.mean(over, keepdim=True), peers.std(over, correction=0, keepdim=True)
    (contrast, noise, _), sizes = chances[-1], [n if axis < 2 else 1 for axis, n in enumerate(x.shape)]
    moved = centre + (moved - centre) * 2 ** (strength * (1.5 * contrast - 0.5))
    moved = moved + strength * std * (x.new_empty(sizes).normal_() / 2 + torch.randn_like(x) * noise**2 / 3)
    return moved.clamp(peers.amin(over, keepdim=True), peers.amax(over, keepdim=True))
