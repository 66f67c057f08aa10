"""The columns of a wide linear layer's output, kept as those of its input and the weight."""

import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.core.constants import has_values
from avp_fx.core.entries import is_basic, numbered, picked

_snapshots: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


class Picks(NamedTuple):
    """Where each entry that an index picks came from. Both broadcast to the picked shape."""

    positions: Tensor
    words: Tensor


class WideHead(NamedTuple):
    """A position is a place on all axes but the last, and a word is one of the layer's outputs."""

    hidden: Tensor
    """(count, *positions, inputs)."""
    weight: Tensor
    """(words, inputs)."""

    @property
    def shape(self) -> Sequence[int]:
        return *self.hidden.shape[1:-1], self.weight.shape[0]

    def columns(self) -> Tensor:
        # A strided operand would read the whole weight once for each column.
        return F.linear(self.hidden.contiguous(), self.weight)

    def picks(self, index: Any) -> Picks:
        shape, last = self.shape, len(self.shape) - 1
        numbers = (numbered(shape, axes, self.weight.device)[None] for axes in (range(last), [last]))
        return Picks(*(picked(x, shape, index)[0] for x in numbers))

    def at(self, positions: Tensor) -> Tensor:
        """The hidden columns (count, *positions.shape, inputs)."""
        count, *sizes, inputs = self.hidden.shape
        return self.hidden.reshape(count, math.prod(sizes), inputs)[:, positions]

    def weight_for(self, index: Any, picks: Picks) -> Tensor | None:
        """That of the picked entries, if they too are some positions times a run of words."""
        positions, words = picks
        if not words.ndim or positions.shape[-1] != 1 or not 1 < words.shape[-1] == words.numel():
            return None
        words, is_whole = words.flatten(), words.numel() == self.weight.shape[0]
        if is_basic(index):
            return self.weight if is_whole else self.weight[words]
        in_order = is_whole and not torch.compiler.is_compiling() and bool((words.diff() == 1).all())
        return self.weight if in_order else None

    def columns_for(self, index: Any, picks: Picks) -> Tensor:
        """Of the picked entries alone, unless they are so many that all columns take less memory."""
        count, inputs = self.hidden.shape[0], self.hidden.shape[-1]
        gathered = (count * picks.positions.numel() + picks.words.numel()) * inputs
        if torch.compiler.is_compiling() or gathered > 2 * count * math.prod(self.shape):
            return picked(self.columns(), self.shape, index)
        return torch.einsum("r...d,...d->r...", self.at(picks.positions), self.weight[picks.words])


def snapshot(weight: Tensor) -> Tensor:
    """A copy that no write to `weight` reaches. Results that are alive share one, while it is still equal.

    The values are compared, since a write through `.data` leaves no other trace.
    """
    if not _is_comparable(weight):
        return weight.clone(memory_format=torch.contiguous_format)
    for kept in list(_snapshots.values()):
        alike = (kept.shape, kept.dtype) == (weight.shape, weight.dtype) and not kept.requires_grad
        if alike and kept.is_inference() == torch.is_inference_mode_enabled() and torch.equal(kept, weight):
            return kept
    kept = weight.clone(memory_format=torch.contiguous_format)
    return _snapshots.setdefault(id(kept), kept)


def _is_comparable(weight: Tensor) -> bool:
    """On a GPU a comparison would wait for the device; and a gradient must pass through a copy of its own."""
    return has_values(weight) and weight.is_cpu and not (weight.requires_grad and torch.is_grad_enabled())
