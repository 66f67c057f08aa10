"""Where the independent rows of a computation lie in one of its tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from avp_fx.core.layout import expanded, permuted, reshaped, restored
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
        split = reshaped(expanded(tensor, [*lead, *self.shape]), [*lead, *self._split])
        order, front = self._order(len(lead)), len(lead) + len(self.positions)
        if any_order:
            order[front:] = sorted(order[front:], key=lambda axis: -hint(split.stride(axis)))
        ordered = permuted(split, order)
        return reshaped(ordered, [*ordered.shape[:front], math.prod(self.block)])

    def scatter(self, tensor: Tensor) -> Tensor:
        """The inverse of `gather`. The rows, or the block, may have size 1: the result then broadcasts."""
        *front, entries = tensor.shape
        lead = front[: len(front) - len(self.positions)]
        block = [1] * len(self.block) if isinstance(entries, int) and entries == 1 else self.block
        split = restored(reshaped(tensor, [*front, *block]), self._order(len(lead)))
        if len(self._split) == len(self.parts):
            return split
        return expanded(split, [*lead, *self._split]).reshape(*lead, *self.shape)

    def tile(self, columns: Tensor) -> Tensor:
        """Columns (*lead, block size) as deviations that are the same in each row."""
        *lead, entries = columns.shape
        return self.scatter(reshaped(columns, [*lead, *[1] * len(self.positions), entries]))

    def _order(self, lead: int) -> list[int]:
        """The permutation that brings the row indices in front of the block, after `lead` axes."""
        block = (place for place in range(len(self._split)) if place not in self.positions)
        return [*range(lead), *(lead + place for place in (*self.positions, *block))]
