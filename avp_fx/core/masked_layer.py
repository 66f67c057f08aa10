"""The exact covariance of a linear layer's output, where each of its inputs follows one noise variable.

With a the inputs' response to their variables, output k at position p deviates by

    Σ_c Σ_t W[k, c, t] · a[c, p + t] · ε(c, p + t)

If each input has a variable of its own, a covariance is a convolution of a² with a product of two kernels.
If a mask is shared, the terms of one variable are summed first: they make a column.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.core.layout import batched
from avp_fx.core.numerics import root

Offset = tuple[int, ...]
# Columns are made a few at a time, so that they take about as much memory as the layer's input. The loop
# is unrolled in the graph, so it has a limit.
_MOST_CONVOLUTIONS, _MOST_MATRIX_PRODUCTS = 256, 8


class Window(NamedTuple):
    """The settings of `aten.convolution`."""

    stride: Offset
    padding: Offset
    dilation: Offset
    transposed: bool
    output_padding: Offset
    groups: int

    def span(self, kernel: Sequence[int]) -> int:
        """No two outputs that are further apart along an axis read the same input."""
        sizes = zip(kernel, self.stride, self.dilation, strict=True)
        return max(d * (k - 1) // (1 if self.transposed else s) for k, s, d in sizes)


@dataclass(frozen=True)
class MaskedLayer:
    """A dense layer counts as a convolution whose kernel covers one axis of space, and has no `window`."""

    weight: Tensor
    """(classes, channels in a group, *kernel), also where the convolution is transposed."""
    noise: Tensor
    """(*lead, channels, *space): a; or a², if no axis is `shared`."""
    window: Window | None
    shared: tuple[int, ...]
    """The axes of `noise`, from the right, along which it follows one variable."""
    resampling: tuple[Tensor, ...] = ()
    """An (after, before) matrix for each axis of space, applied to the layer's output."""
    reach: int | None = 0
    """How far apart two correlated positions can be that one row of such a matrix reads. None: far."""

    @property
    def space(self) -> int:
        return self.weight.ndim - 2

    @property
    def class_axis(self) -> int:
        return self.noise.ndim - self.space - 1

    @property
    def shape(self) -> list[int]:
        sizes = [matrix.shape[0] for matrix in self.resampling] or ([] if self.window else [1])
        if not sizes and (window := self.window):
            kernels = self.weight.shape[2:]
            for n, k, s, p, d, extra in zip(self._sizes, kernels, *window[:3], window[4], strict=True):
                span = d * (k - 1) + 1 - 2 * p
                sizes.append((n - 1) * s + span + extra if window.transposed else (n - span) // s + 1)
        return [*self.noise.shape[: self.class_axis], self.weight.shape[0], *sizes]

    @property
    def blocks(self) -> int:
        """Into how many independent runs the classes fall."""
        return self._groups if self._by_channel else 1

    @property
    def independent_axes(self) -> list[int]:
        """Of the output, besides `blocks`."""
        own = (a for a in range(self.noise.ndim) if a - self.noise.ndim not in self.shared)
        return [a for a in own if a != self.class_axis and a not in self.sliding_axes]

    @property
    def sliding_axes(self) -> list[int]:
        """Those along which neighbours share some of their variables. Columns hold at one position only."""
        first, kernel = self.class_axis + 1, self.weight.shape[2:]
        own = (a for a in range(self.space) if a - self.space not in self.shared)
        return [first + a for a in own if kernel[a] > 1 or self.resampling]

    @property
    def has_fields(self) -> bool:
        """Whether `field` takes one convolution for each offset."""
        if self.window is None or not self.shared:
            return self.window is not None
        stride, padding, dilation, transposed, extra, _ = self.window
        sizes = zip(self.weight.shape[2:], stride, dilation, strict=True)
        one_tap = all(d * (k - 1) < (s if transposed else 1) for k, s, d in sizes)
        in_place = set(stride) == {1} and not any((*padding, *extra))
        return self._by_channel and one_tap and self.reach is not None and (in_place or not self.reach)

    @property
    def width(self) -> int:
        """How many `columns` there are."""
        taps = [k for axis, k in enumerate(self.weight.shape[2:], -self.space) if axis not in self.shared]
        return math.prod(taps) * (self.weight.shape[1] if self._by_channel else 1)

    @property
    def _sizes(self) -> Sequence[int]:
        return self.noise.shape[-self.space :]

    @property
    def _groups(self) -> int:
        return self.window.groups if self.window else 1

    @property
    def _by_channel(self) -> bool:
        return -self.space - 1 not in self.shared

    @property
    def _loading(self) -> Tensor:
        return self.noise if self.shared else root(self.noise)

    def response(self, variables: Tensor) -> Tensor:
        """The output's deviations, for values of the variables that broadcast to (count, *noise.shape)."""
        return self._resampled(self._convolved(self._loading * variables, self.weight, self._groups))

    def variance(self) -> Tensor:
        # An offset and its opposite give the same sum.
        offsets = self._offsets()[len(self._offsets()) // 2 :]
        found = self._fields(self.weight, offsets) if self.has_fields else self._fields_of_columns(offsets)
        if self.reach is None:
            return found[offsets[0]]
        total = self._combined({at: 2 * x if any(at) else x for at, x in found.items()})
        return total.clamp_min(0) if self.resampling else total

    def field(self, partner: int, offset: Offset = ()) -> Tensor | None:
        """Each entry's covariance with the class `partner` of its block, at its position plus `offset`."""
        offsets = [offset] if any(offset) else self._offsets()
        found = self._fields(self.weight[partner : partner + 1], offsets)
        return self._combined(found) if found else None

    def gram(self) -> Tensor:
        """(classes, *shape): each entry's covariance with each class at its position."""
        count, axis = self.weight.shape[0], self.class_axis
        if self.has_fields:
            fields: list[Any] = [self.field(partner) for partner in range(count)]
            gram = torch.stack(fields)
        else:
            factors = (columns.movedim(0, -1).movedim(axis, -2) for columns in self.columns())
            gram = reduce(torch.add, (x @ x.mT for x in factors)).movedim(-2, axis).movedim(-1, 0)
        if self.blocks == 1:
            return gram
        block = torch.arange(count, device=gram.device) // (count // self.blocks)
        return gram * (block[:, None] == block).reshape(count, *[1] * axis, count, *[1] * self.space)

    def columns(self) -> Iterator[Tensor]:
        """A few (count, *shape) at a time. Their outer products sum to the covariance within a block."""
        classes, channels = self.weight.shape[:2]
        inputs = self._groups * channels * (1 if self.window else self.weight.shape[2])
        at_once = max(16, inputs // classes) if self._by_channel else channels
        loading = self._loading
        for kernel, start in product(self._taps(), range(0, channels, at_once)):
            part = slice(start, start + at_once)
            inside = loading.unflatten(self.class_axis, (self._groups, -1))
            inside = inside[(..., part, *[slice(None)] * self.space)]
            yield self._resampled(
                self._columns(inside.flatten(-self.space - 2, -self.space - 1), kernel[:, part])
            )

    def _taps(self) -> Iterator[Tensor]:
        """The weight, cut into the parts that meet one variable of each channel."""
        kernel = self.weight.shape[2:]
        own = [a for a in range(self.space) if a - self.space not in self.shared and kernel[a] > 1]
        for places in product(*(range(kernel[a]) for a in own)):
            weight = self.weight
            for a, place in zip(own, places, strict=True):
                chosen = torch.arange(kernel[a], device=weight.device) == place
                weight = weight * chosen.reshape(-1, *[1] * (self.space - a - 1))
            yield weight

    def _columns(self, loading: Tensor, weight: Tensor) -> Tensor:
        if not self._by_channel:
            return self._convolved(loading, weight, self._groups)[None]
        if self.window is None:
            return torch.einsum("...cs,kcs->c...k", loading, weight)[..., None]
        groups, channels, axis = self._groups, weight.shape[1], self.class_axis
        apart = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 2)[:, None]
        columns = self._convolved(loading, apart, groups * channels).unflatten(axis, (groups, channels, -1))
        return columns.movedim(axis + 1, 0).flatten(axis + 1, axis + 2)

    def _fields(self, partner: Tensor, offsets: Sequence[Offset]) -> dict[Offset, Tensor]:
        """Before any resampling. An offset at which no variable is shared is left out."""
        assert self.window is not None
        found = {}
        for offset in offsets:
            if self.shared:
                pairs = self.noise * _rolled(self.noise, offset)
                found[offset] = self._convolved(pairs, self.weight * partner, self._groups)
                continue
            # The partner meets an input with another tap, if with any.
            window = self.window
            steps = [-1] * self.space if window.transposed else window.stride
            moves = [divmod(-n * s, d) for n, s, d in zip(offset, steps, window.dilation, strict=True)]
            if all(abs(n) < k and not left for (n, left), k in zip(moves, partner.shape[2:], strict=True)):
                other = _shifted(partner, [n for n, _ in moves])
                found[offset] = self._convolved(self.noise, self.weight * other, self._groups)
        return found

    def _fields_of_columns(self, offsets: Sequence[Offset]) -> dict[Offset, Tensor]:
        """Of each class with itself. One class of each group at a time is a depthwise convolution."""
        groups, axis, loading = self._groups, self.class_axis, self._loading
        classes = self.weight.shape[0] // groups
        at_once = -(-classes // (_MOST_CONVOLUTIONS if self.window else _MOST_MATRIX_PRODUCTS))
        at_once = max(at_once, 1 if self.window else self.weight.shape[2]) if self._by_channel else classes
        found: dict[Offset, Tensor] = {}
        for kernel in self._taps():
            parts: dict[Offset, list[Tensor]] = {offset: [] for offset in offsets}
            for weight in kernel.unflatten(0, (groups, -1)).split(at_once, 1):
                columns = self._columns(loading, weight.flatten(0, 1))
                columns = self._resampled(columns) if self.reach is None else columns
                for offset in offsets:
                    summed = (columns * _rolled(columns, offset)).sum(0)
                    parts[offset].append(summed.unflatten(axis, (groups, -1)))
            whole = {at: torch.cat(x, axis + 1).flatten(axis, axis + 1) for at, x in parts.items()}
            found = {at: x + found[at] if found else x for at, x in whole.items()}
        return found

    def _convolved(self, x: Tensor, weight: Tensor, groups: int) -> Tensor:
        if self.window is None:
            return F.linear(x.flatten(-2), weight.flatten(1))[..., None]
        settings = self.window[:-1]
        kernel = regrouped(weight, groups) if self.window.transposed else weight
        return batched(lambda t: torch.convolution(t, kernel, None, *settings, groups), self.space + 1)(x)

    def _offsets(self) -> list[Offset]:
        reach = self.reach or 0
        return list(product(range(-reach, reach + 1), repeat=self.space))

    def _resampled(self, x: Tensor) -> Tensor:
        for axis, matrix in enumerate(self.resampling, -self.space):
            x = _along(matrix, x, axis)
        return x

    def _combined(self, fields: Mapping[Offset, Tensor]) -> Tensor:
        """A resampled entry's covariance sums that of each pair which it reads, times both their weights."""
        for axis, matrix in reversed(list(enumerate(self.resampling, -self.space))):
            sums: dict[Offset, Tensor] = {}
            for offset, field in fields.items():
                term = _along(matrix * _shifted(matrix, offset[-1:]), field, axis)
                sums[offset[:-1]] = sums[offset[:-1]] + term if offset[:-1] in sums else term
            fields = sums
        (whole,) = fields.values()
        return whole


def regrouped(weight: Tensor, groups: int) -> Tensor:
    """Between the layouts of a convolution's weight and a transposed one's, either way."""
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)


def _along(matrix: Tensor, x: Tensor, axis: int) -> Tensor:
    return F.linear(x.movedim(axis, -1), matrix).movedim(-1, axis)


def _rolled(x: Tensor, offset: Offset) -> Tensor:
    """Each entry's neighbour at `offset`. What wraps around is never given any weight."""
    axes = [axis for axis, n in enumerate(offset, -len(offset)) if n]
    return x.roll([-offset[axis] for axis in axes], axes) if axes else x


def _shifted(x: Tensor, offset: Sequence[int]) -> Tensor:
    """The same, with zeros beyond the edge."""
    if not any(offset):
        return x
    padded = F.pad(x, [side for n in reversed(offset) for side in (max(-n, 0), max(n, 0))])
    return padded[(..., *(slice(n, None) if n >= 0 else slice(n) for n in offset))]
