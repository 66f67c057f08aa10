"""Operators that only rearrange entries: means, deviations and variances all move the same way."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.core.layout import Map, batched
from avp_fx.estimators.linearization import Transposable
from avp_fx.rules import step
from avp_fx.rules.registry import aten, decomposition, rule
from avp_fx.rules.step import Random, Reads, Step, aligned, lead, linear, randoms


def moves(x: Random, reads: Reads, move: Map, mean: Map | None = None) -> Step:
    return linear([x], [reads], move, move, mean)


def _reshapes(x: Random, move: Map, ndim: int) -> Step:
    """Into `ndim` axes."""
    push = Transposable(move, lambda c: c.reshape([*c.shape[: c.ndim - ndim], *x.shape]))
    return moves(x, Reads(reshaped=True), push)


def merges(tensors: Sequence[Any], reads: Sequence[Reads], merge: Map) -> Step:
    """Several tensors moved into one. The fixed ones have no deviation."""
    operands = randoms(*tensors)

    def merged(fixed: Map) -> Map:
        def apply(*values: Tensor) -> Tensor:
            front, queue = lead(values[0], operands[0]), iter(values)
            parts = (
                next(queue) if isinstance(x, Random) else fixed(x).expand(*front, *x.shape) for x in tensors
            )
            return merge(*parts)

        return apply

    move = merged(lambda x: x.new_zeros(()))
    return linear(operands, reads, move, move, merged(lambda x: x), adds_operands=False)


@rule(aten.clone.default, aten.alias, aten.lift_fresh_copy, aten.contiguous, aten.positive, pointwise=True)
def _identity(x: Random, **_: Any) -> Step:
    return moves(x, aligned(x), lambda t: t)


@rule(aten.detach)
def _detach(x: Random) -> Step:
    return moves(x, aligned(x), lambda t: t, Tensor.detach)


@rule(aten._to_copy.default, pointwise=True)
def _convert(x: Random, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Step:
    return moves(x, aligned(x), lambda t: t.to(device=device, dtype=dtype))


@rule(aten.view.default, aten.reshape, aten._unsafe_view.default)
def _reshape(x: Random, shape: Sequence[int]) -> Step:
    return _reshapes(x, lambda t: t.reshape(*lead(t, x), *shape), len(shape))


@rule(aten.unsqueeze)
def _unsqueeze(x: Random, dim: int) -> Step:
    return _reshapes(x, lambda t: t.unsqueeze(dim % (x.ndim + 1) - x.ndim - 1), x.ndim + 1)


@rule(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def _squeeze(x: Random, dims: int | Sequence[int] | None = None) -> Step:
    chosen = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    axes = tuple(x.axis(dim) for dim in chosen if x.ndim)
    return moves(x, Reads(reshaped=True), lambda t: t.squeeze(axes))


@rule(aten.permute)
def _permute(x: Random, dims: Sequence[int]) -> Step:
    carried = {place - x.ndim: x.axis(dim) for place, dim in enumerate(dims)}

    def by(axes: Iterable[int]) -> Map:
        return lambda t: t.permute([*range(t.ndim - x.ndim), *axes])

    return moves(
        x, Reads(carried), Transposable(by(carried.values()), by(sorted(carried, key=carried.__getitem__)))
    )


@rule(aten.transpose.int)
def _transpose(x: Random, first: int, second: int) -> Step:
    swap = {x.axis(first): x.axis(second), x.axis(second): x.axis(first)}
    return _permute(x, [swap.get(axis, axis) for axis in range(-x.ndim, 0)])


rule(aten.t)(lambda x: _transpose(x, 0, -1))


@rule(aten.expand)
def _expand(x: Random, size: Sequence[int], implicit: bool = False) -> Step:
    return moves(x, aligned(x), lambda t: step.lifted(x, len(size))(t).expand(*lead(t, x), *size))


@rule(aten.repeat)
def _repeat(x: Random, repeats: Sequence[int]) -> Step:
    reads = aligned(x, [axis for axis in range(-x.ndim, 0) if repeats[axis] != 1], summed=())
    return moves(x, reads, lambda t: step.lifted(x, len(repeats))(t).repeat(*[1] * len(lead(t, x)), *repeats))


def without(x: Random, axes: Sequence[int], summed: Sequence[int] = ()) -> Reads:
    """The output has the axes of `x`, less `axes`."""
    kept = [axis for axis in range(-x.ndim, 0) if axis not in axes]
    return Reads({place - len(kept): axis for place, axis in enumerate(kept)}, summed=frozenset(summed))


@rule(aten.select.int)
def _select(x: Random, dim: int, index: int) -> Step:
    return moves(x, without(x, [x.axis(dim)]), lambda t: t.select(x.axis(dim), index))


@rule(aten.slice.Tensor)
def _slice(x: Random, dim: int = 0, start: int | None = None, end: int | None = None, jump: int = 1) -> Step:
    axis = x.axis(dim)
    whole = all(isinstance(n, int | None) for n in (start, end)) and not start and (end or 2**62) >= 2**62
    reads = aligned(x, renumbered=[] if whole and jump == 1 and end != 0 else [axis])
    return moves(x, reads, lambda t: aten.slice.Tensor(t, axis, start, end, jump))


@rule(aten.flip)
def _flip(x: Random, dims: Sequence[int]) -> Step:
    axes = [x.axis(dim) for dim in dims]
    return moves(x, aligned(x, renumbered=axes), lambda t: t.flip(axes))


@decomposition(aten.roll)
def _roll_flat(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    return NotImplemented if dims else x.reshape(-1).roll(shifts, [0]).reshape(x.shape)


@rule(aten.roll)
def _roll(x: Random, shifts: Sequence[int], dims: Sequence[int]) -> Step:
    axes = [x.axis(dim) for dim in dims]
    return moves(x, aligned(x, renumbered=axes), lambda t: t.roll(shifts, axes))


@rule(aten.diagonal.default)
def _diagonal(x: Random, offset: int = 0, first: int = 0, second: int = 1) -> Step:
    axes = x.axis(first), x.axis(second)
    carried = {place - 1: axis for place, axis in without(x, axes).carried.items()} | {-1: axes[0]}
    return moves(x, Reads(carried, frozenset([-1])), lambda t: t.diagonal(offset, *axes))


@rule(aten.unfold)
def _unfold(x: Random, dim: int, size: int, jump: int) -> Step:
    axis = x.axis(dim)
    carried = {other - 1: other for other in range(-x.ndim, 0) if other != axis}
    if jump >= size:
        carried |= {axis - 1: axis, -1: axis}
    return moves(x, Reads(carried, frozenset([axis - 1, -1])), lambda t: t.unfold(axis, size, jump))


for _triangle in (aten.tril.default, aten.triu.default):
    rule(_triangle)(lambda x, diagonal=0, op=_triangle: moves(x, aligned(x), lambda t: op(t, diagonal)))


def _padded_axes(pad: Sequence[int]) -> list[int]:
    return [-1 - pair for pair in range(len(pad) // 2) if pad[2 * pair] != 0 or pad[2 * pair + 1] != 0]


@rule(aten.constant_pad_nd)
def _pad_constant(x: Random, pad: Sequence[int], value: float = 0) -> Step:
    reads = aligned(x, renumbered=_padded_axes(pad))
    return moves(x, reads, lambda t: F.pad(t, list(pad)), lambda t: F.pad(t, list(pad), value=value))


@decomposition(aten.pad)
def _pad_circular(x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Any:
    if mode != "circular" or min(pad) < 0:
        return NotImplemented
    for pair in range(len(pad) // 2):
        axis, before, after = -1 - pair, pad[2 * pair], pad[2 * pair + 1]
        x = torch.cat([x.narrow(axis, x.shape[axis] - before, before), x, x.narrow(axis, 0, after)], axis)
    return x


@rule(aten.pad)
def _pad(x: Random, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Step:
    if mode == "constant":
        return _pad_constant(x, pad, value or 0)
    move = batched(lambda t: F.pad(t, list(pad), mode), len(pad) // 2)
    return moves(x, aligned(x, _padded_axes(pad), summed=()), move)


for _mode, _name in (("reflect", "reflection"), ("replicate", "replication")):
    rule(*(getattr(aten, f"{_name}_pad{n}d") for n in (1, 2, 3)))(partial(_pad, mode=_mode))


@rule(aten.cat.default)
def _cat(tensors: Sequence[Random | Tensor], dim: int = 0) -> Step:
    axis = randoms(*tensors)[0].axis(dim)
    present = [x for x in tensors if isinstance(x, Random) or x.ndim != 1 or x.shape[0] != 0]
    reads = [aligned(x, renumbered=[axis]) for x in randoms(*present)]
    return merges(present, reads, lambda *parts: torch.cat(parts, axis))


@rule(aten.slice_scatter)
def _slice_scatter(base: Any, part: Any, dim: int = 0, *window: Any) -> Step:
    axis = randoms(base, part)[0].axis(dim)
    reads = [aligned(x) for x in randoms(base)] + [aligned(x, renumbered=[axis]) for x in randoms(part)]
    return merges([base, part], reads, lambda a, b: aten.slice_scatter(a, b, axis, *window))


@decomposition(aten.slice_scatter)
def _overwrite(base: Tensor, part: Tensor, dim: int = 0, *_: Any) -> Any:
    return part.clone() if part.shape[dim] == base.shape[dim] else NotImplemented


@decomposition(aten.select_scatter)
def _select_scatter(base: Tensor, part: Tensor, dim: int, index: int) -> Tensor:
    start = index if index >= 0 else index + base.shape[dim]
    return base.slice_scatter(part.unsqueeze(dim % base.ndim), dim, start, start + 1)


@decomposition(aten.stack.default)
def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([x.unsqueeze(dim) for x in tensors], dim)


@decomposition(aten.split_with_sizes.default)
def _split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    return [aten.slice.Tensor(x, dim, *ends) for ends in pairwise(accumulate(sizes, initial=0))]


@decomposition(aten.split.Tensor, aten.unsafe_split.Tensor)
def _split(x: Tensor, size: int, dim: int = 0) -> list[Tensor]:
    count = max(1, int((x.shape[dim] + size - 1) // max(1, size)))
    return [aten.slice.Tensor(x, dim, part * size, (part + 1) * size) for part in range(count)]


decomposition(aten.unbind.int)(lambda x, dim=0: [x.select(dim, index) for index in range(x.shape[dim])])
decomposition(aten.copy.default)(lambda old, new, non_blocking=False: new.to(old).expand(old.shape))


@decomposition(aten.pixel_shuffle)
def _pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    *front, channels, height, width = x.shape
    cells = x.reshape(*front, channels // factor**2, factor, factor, height, width)
    cells = cells.movedim((-4, -3), (-3, -1))
    return cells.reshape(*front, channels // factor**2, height * factor, width * factor)


@decomposition(aten.pixel_unshuffle)
def _pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    *front, channels, height, width = x.shape
    cells = x.reshape(*front, channels, height // factor, factor, width // factor, factor)
    return cells.movedim((-3, -1), (-4, -3)).reshape(*front, -1, height // factor, width // factor)


@rule(aten.im2col)
def _im2col(x: Random, *window: Sequence[int]) -> Step:
    carried = {axis + 1: axis for axis in range(-x.ndim, -3)}
    return moves(x, Reads(carried), batched(lambda t: aten.im2col(t, *window), 3))


@rule(aten.col2im)
def _col2im(x: Random, *window: Sequence[int]) -> Step:
    carried = {axis - 1: axis for axis in range(-x.ndim, -2)}
    return moves(x, Reads(carried, summed=frozenset([-2, -1])), batched(lambda t: aten.col2im(t, *window), 2))


def overwritten(base: Tensor, axis: int, index: Tensor, values: Tensor) -> Tensor:
    """`scatter`, whose own transpose would also credit the values that a repeated index overwrites."""
    if values.requires_grad:
        places = torch.arange(index.shape[axis], device=index.device).reshape(-1, *[1] * (-1 - axis))
        writers = index.new_zeros(base.shape[-index.ndim :]).scatter(axis, index, places.expand_as(index))
        values = values.where(writers.gather(axis, index) == places, values.detach())
    return base.scatter(axis, index.expand(values.shape), values)


def unpooled(x: Tensor, indices: Tensor, size: Sequence[int], *_: Any) -> Tensor:
    flat = x.flatten(-len(size))
    canvas = flat.new_zeros(*flat.shape[:-1], math.prod(size))
    return overwritten(canvas, -1, indices.flatten(-len(size)), flat).unflatten(-1, size)


@rule(aten.max_unpool2d.default, aten.max_unpool3d.default)
def _unpool(x: Random, indices: Tensor, size: Sequence[int], *_: Any) -> Step:
    step.require_fixed(index=indices)
    return moves(x, aligned(x, range(-len(size), 0), summed=()), lambda t: unpooled(t, indices, size))
