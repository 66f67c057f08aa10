"""The inputs of a fit: groups of a few rows, and distorted copies that stand for what was not foreseen."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from avp_fx.passes.lower.batches import sizes_of
from avp_fx.passes.pipeline import Compilation

Example = list[Tensor]
"""The tensors of one call."""
_LEAST_LENGTH_TO_VARY = 8


class Examples:
    """Cuts, joins and distorts calls. `runs` says whether the capture and the model take such tensors."""

    def __init__(self, state: Compilation, axes: Sequence[int | None], runs: Callable[[Example], bool]) -> None:
        self._state, self.axes, self._runs = state, axes, runs
        self._verdicts: dict[Any, bool] = {}

    def rows(self, example: Example) -> int:
        """A call whose rows cannot be taken apart counts as one."""
        return next((x.shape[a] for x, a in zip(example, self.axes, strict=True) if a is not None), 1)

    def takes(self, example: Example) -> bool:
        if (key := tuple(x.shape for x in example)) not in self._verdicts:
            self._verdicts[key] = self._runs(example)
        return self._verdicts[key]

    def picked(self, example: Example, rows: slice) -> Example:
        pairs = zip(example, self.axes, strict=True)
        return [x if axis is None else x[(*[slice(None)] * axis, rows)].contiguous() for x, axis in pairs]

    def joined(self, examples: Sequence[Example]) -> Example:
        columns = zip(zip(*examples, strict=True), self.axes, strict=True)
        return [parts[0].clone() if axis is None else torch.cat(parts, axis) for parts, axis in columns]

    def are_alike(self, first: Example, second: Example) -> bool:
        """Whether they can be joined."""
        if all(axis is None for axis in self.axes):
            return False
        pairs = zip(self.picked(first, slice(1)), self.picked(second, slice(1)), self.axes, strict=True)
        return all(a.shape == b.shape and (axis is not None or torch.equal(a, b)) for a, b, axis in pairs)

    def distorted(self, example: Example, peers: Example, strength: float) -> Example:
        """`peers` has more rows of the same shape, whose range each entry stays within."""
        triples = zip(example, peers, self.axes, strict=True)
        changed = [x if axis is None and any(a is not None for a in self.axes) else _distorted(x, like, axis, strength) for x, like, axis in triples]
        resized = self._resized(changed)
        return resized if self.takes(resized) else changed

    def _resized(self, example: Example) -> Example:
        """Each length that may vary is halved, kept or doubled."""
        factor = cache(lambda _: (0.5, 1, 1, 2)[int(torch.randint(4, (), device="cpu"))])
        found = []
        for x, traced, rows in zip(example, self._state.captured.inputs, self.axes, strict=True):
            for axis, size in enumerate(sizes_of(traced)):
                if size.is_symbol and rows not in (None, axis) and (old := x.shape[axis]) >= _LEAST_LENGTH_TO_VARY:
                    # The first and the last token stay, since they mark the ends.
                    inner = 1 + torch.arange(int(old * factor(old)) - 2, device=x.device) % (old - 2)
                    x = x.index_select(axis, torch.nn.functional.pad(inner, [1, 1]).index_fill(0, inner.new_tensor(-1), old - 1))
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
    """Flips, shifts, another contrast and noise. The first two keep an image's texture and lose its layout."""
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
