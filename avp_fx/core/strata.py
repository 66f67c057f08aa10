"""A Latin hypercube too large to store: each entry of a mask draws a key, and reads its samples off a table.

The table has many orders of the strata side by side, each twice over. A key picks an order and a place to
start in it, so over all the samples it meets each stratum once. In any one sample, each of the table's ranks
is as likely as any other, and entries are independent because their keys are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_RANKS, _LEAST_ORDERS = 2**14, 16
# The relative error in a mask's variance up to which its rate is rounded to a whole number of ranks.
_ROUNDING = 1e-3
# More keys than this are stored in half the memory, and widened where they are read.
_MOST_WIDE_KEYS = 2**22


class Mask(NamedTuple):
    kept: int
    """How many of the ranks."""
    dtype: torch.dtype


class Strata:
    def __init__(self, samples: int, device: torch.device) -> None:
        self._orders = orders = max(_LEAST_ORDERS, _RANKS // samples)
        self._size, self._device = samples * orders, device
        shuffle = torch.Generator().manual_seed(0)
        strata = torch.rand(samples, orders, generator=shuffle, dtype=torch.float32, device="cpu").argsort(0)
        self._ranks = (strata * orders + torch.arange(orders, device="cpu")).flatten().repeat(2).to(device)
        self._masks: dict[Mask, Tensor] = {}

    def mask(self, keep: float, dtype: torch.dtype) -> Mask | None:
        """A table of m / keep, made once. None if the rate is too close to 0 or 1 for that."""
        mask = Mask(round(keep * self._size), dtype)
        if abs(mask.kept / self._size - keep) > _ROUNDING * keep * (1 - keep):
            return None
        if mask not in self._masks:
            self._masks[mask] = self._windows((self._ranks < mask.kept).to(dtype) * (self._size / mask.kept))
        return mask

    def table(self, mask: Mask | None) -> Tensor:
        """(samples, keys). Without a mask, of uniform numbers, for one call."""
        if mask is not None:
            return self._masks[mask]
        jitter = torch.rand((), dtype=torch.float32, device=self._device)
        return self._windows((self._ranks + jitter) / self._size)

    def keys(self, counts: Sequence[int]) -> Sequence[Tensor]:
        """For each site of one call."""
        dtype = torch.int64 if (total := sum(counts)) <= _MOST_WIDE_KEYS else torch.int32
        return torch.randint(self._size, (total,), dtype=dtype, device=self._device).split_with_sizes(counts)

    def _windows(self, table: Tensor) -> Tensor:
        return table[:-1].unfold(0, self._size, self._orders)
