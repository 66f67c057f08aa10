"""Where the independent rows of a computation lie in one of its tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from avp_fx.core.private import hint


@dataclass(frozen=True)
class Rows:
    """A tensor's axes, each split into parts so that every row index is a part of its own.

    The parts that index no row make up the block: the entries that may be correlated.
    """

    parts: tuple[tuple[int, ...], ...]
    positions: tuple[int, ...]
    """For each row index, its place among all the parts."""

    @property
    def shape(self) -> list[int]:
        return [math.prod(parts) for parts in self.parts]

    @property
    def block(self) -> list[int]:
        return [size for place, size in enumerate(self._split) if place not in self.positions]

    @property
    def _split(self) -> list[int]:
        return [size for parts in self.parts for size in parts]

    def collapsed(self, axes: Sequence[int]) -> "Rows":
        """The same rows in a tensor that has size 1 along `axes`."""
        ndim = len(self.parts)
        parts = ((1,) * len(p) if axis - ndim in axes else p for axis, p in enumerate(self.parts))
        return Rows(tuple(parts), self.positions)

    def gather(self, tensor: Tensor, any_order: bool = False) -> Tensor:
        """From (*lead, *shape) to (*lead, *rows, block size). `any_order` leaves the block as in memory."""
        lead = tensor.shape[: tensor.ndim - len(self.parts)]
        split = tensor.expand(*lead, *self.shape).reshape(*lead, *self._split)
        ordered = split.movedim(*self._places(len(lead)))
        front = len(lead) + len(self.positions)
        if any_order:
            by_stride = sorted(range(front, ordered.ndim), key=lambda axis: -hint(ordered.stride(axis)))
            ordered = ordered.permute(*range(front), *by_stride)
        return ordered.reshape(*ordered.shape[:front], math.prod(self.block))

    def scatter(self, tensor: Tensor) -> Tensor:
        """The inverse of `gather`. The rows, or the block, may have size 1: the result then broadcasts."""
        *front, entries = tensor.shape
        lead = front[: len(front) - len(self.positions)]
        block = [1] * len(self.block) if isinstance(entries, int) and entries == 1 else self.block
        split = tensor.reshape([*front, *block]).movedim(*self._places(len(lead))[::-1])
        if len(self._split) == len(self.parts):
            return split
        return split.expand(*lead, *self._split).reshape(*lead, *self.shape)

    def tile(self, columns: Tensor) -> Tensor:
        """Columns (*lead, block size) as deviations that are the same in each row."""
        *lead, entries = columns.shape
        return self.scatter(columns.reshape(*lead, *[1] * len(self.positions), entries))

    def _places(self, lead: int) -> tuple[list[int], list[int]]:
        """Of the row indices, after `lead` axes: among the parts, and once gathered."""
        return [lead + place for place in self.positions], list(range(lead, lead + len(self.positions)))
