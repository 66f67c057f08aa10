"""Gathers and scatters by fixed indices. An index may repeat, so the indexed axes count as mixed."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.rules.movement import merges, moves, overwritten
from avp_fx.rules.registry import aten, decomposition, rule
from avp_fx.rules.step import Random, Reads, Refusal, Step, aligned, lead, randoms, require_fixed

_MASK_TYPES = torch.bool, torch.uint8
_SEGMENT_REDUCTIONS = {"max": ("amax", -math.inf), "min": ("amin", math.inf), "prod": ("prod", 1)}
_SEGMENT_REDUCTIONS |= dict.fromkeys(("sum", "mean"), ("sum", 0))


@rule(aten.index_select.default)
def _index_select(x: Random, dim: int, index: Tensor) -> Step:
    require_fixed(index=index)
    axis = x.axis(dim)
    return moves(x, aligned(x, [axis], summed=()), lambda t: t.index_select(axis, index))


@decomposition(aten.embedding.default)
def _embedding(weight: Tensor, index: Tensor, *_: Any, **__: Any) -> Tensor:
    return weight.index_select(0, index.reshape(-1)).reshape(*index.shape, weight.shape[1])


def _placed(x: Random | Tensor, indices: Sequence[Tensor | None]) -> tuple[list[int], int, int]:
    """The axes of `x` that `indices` leave alone, the indexed ones' place among them, and their new count."""
    if any(index is not None and index.dtype in _MASK_TYPES for index in indices):
        raise Refusal("a boolean mask as an index makes the shape depend on the data; use torch.where")
    used = [dim for dim, index in enumerate(indices) if index is not None]
    place = used[0] if used[-1] - used[0] + 1 == len(used) else 0
    width = max(index.ndim for index in indices if index is not None)
    return [dim for dim in range(x.ndim) if dim not in used], place, width


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(x: Random, indices: Sequence[Tensor | None]) -> Step:
    require_fixed(index=next(iter(randoms(*indices)), None))
    kept, place, width = _placed(x, indices)
    ndim = len(kept) + width
    carried = {at + width * (at >= place) - ndim: dim - x.ndim for at, dim in enumerate(kept)}

    def move(t: Tensor) -> Tensor:
        # With the leading axes last, the indices mean what they meant for the plain tensor.
        front = list(range(t.ndim - x.ndim))
        back = [axis - len(front) for axis in front]
        return aten.index.Tensor(t.movedim(front, back), indices).movedim(back, front)

    return moves(x, Reads(carried), move)


@decomposition(aten.gather.default)
def _gather_from_all(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Any:
    """An index may be smaller than `x`. Comparing their sizes shows that its rows are those of `x`."""
    if index.ndim != x.ndim or not x.ndim:
        return NotImplemented
    cut = _cut_to(x, index, but=dim % x.ndim)
    return NotImplemented if cut is x else cut.gather(dim, index)


@rule(aten.gather.default)
def _gather(x: Random, dim: int, index: Tensor, sparse_grad: bool = False) -> Step:
    require_fixed(index=index)
    axis = x.axis(dim)
    reads = aligned(x, [axis], summed=())
    return moves(x, reads, lambda t: t.gather(axis, index.expand(*lead(t, x), *index.shape)))


def _scatters(base: Any, dim: int, source: Any, scatter: Any, adds: bool) -> Step:
    axis = randoms(base, source)[0].axis(dim)
    reads = [aligned(x) for x in randoms(base)]
    reads += [aligned(x, [axis], summed=[axis] if adds else ()) for x in randoms(source)]
    return replace(merges([base, source], reads, lambda a, b: scatter(a, axis, b)), adds_operands=adds)


def _cut_to(source: Tensor, index: Tensor, but: int | None = None) -> Tensor:
    """A scatter or a gather reads only as much of its source as its index covers."""
    for dim, size in enumerate(index.shape):
        source = source if dim == but or source.shape[dim] == size else source.narrow(dim, 0, size)
    return source


def _scatter_all(op: Any, base: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    if index.ndim != source.ndim:  # an empty index may have any number of axes
        return base.clone()
    return NotImplemented if (cut := _cut_to(source, index)) is source else op(base, dim, index, cut)


for _op in (aten.scatter.src, aten.scatter_add.default):
    decomposition(_op)(partial(_scatter_all, _op))


@rule(aten.scatter.src)
def _scatter(base: Any, dim: int, index: Tensor, source: Any) -> Step:
    require_fixed(index=index)
    return _scatters(base, dim, source, lambda into, axis, new: overwritten(into, axis, index, new), False)


@rule(aten.scatter_add.default)
def _scatter_add(base: Any, dim: int, index: Tensor, source: Any) -> Step:
    require_fixed(index=index)

    def add(into: Tensor, axis: int, values: Tensor) -> Tensor:
        return into.scatter_add(axis, index.expand(values.shape), values)

    return _scatters(base, dim, source, add, True)


@decomposition(aten.scatter.value, aten.scatter.value_reduce, aten.scatter.reduce)
def _scatter_value(base: Tensor, dim: int, index: Tensor, value: Any, *, reduce: str | None = None) -> Tensor:
    source = value if isinstance(value, Tensor) else base.new_full(index.shape, value)
    if reduce is None:
        return base.scatter(dim, index, source)
    return base.scatter_reduce(dim, index, source, "sum" if reduce == "add" else "prod")


def hits(base: Tensor, dim: int, index: Tensor) -> Tensor:
    """How many entries a scatter sends to each of `base`."""
    return base.new_zeros(base.shape).scatter_add(dim, index, base.new_ones(index.shape))


@decomposition(aten.scatter_reduce.two)
def _scatter_reduce(
    base: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Any:
    if reduce == "amin":
        return -(-base).scatter_reduce(dim, index, -source, "amax", include_self=include_self)
    if reduce not in ("sum", "mean"):
        op = partial(torch.scatter_reduce, reduce=reduce, include_self=include_self)
        return _scatter_all(op, base, dim, index, source)
    counts = hits(base, dim, index)
    total = (base if include_self else base.masked_fill(counts > 0, 0)).scatter_add(dim, index, source)
    return total if reduce == "sum" else total / (counts + 1 if include_self else counts.clamp_min(1))


def _along(index: Tensor, dim: int, source: Tensor) -> Tensor:
    return index.long().reshape(-1, *[1] * (source.ndim - 1 - dim % source.ndim)).expand(source.shape)


@decomposition(aten.index_reduce.default)
def _index_reduce(base: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **own: bool) -> Tensor:
    return base.scatter_reduce(dim, _along(index, dim, source), source, reduce, **own)


@decomposition(aten.segment_reduce.default)
def _segment_reduce(
    data: Tensor, reduce: str, *, lengths: Any = None, offsets: Any = None, axis: int = 0, **rest: Any
) -> Any:
    edges = F.pad(lengths.cumsum(-1), [1, 0]) if offsets is None else offsets
    count, dim, initial = edges.shape[-1] - 1, axis % data.ndim, rest.get("initial")
    # What lies before the first segment or after the last goes to a spare one.
    places = torch.arange(data.shape[dim], device=data.device).expand(*edges.shape[:-1], -1)
    index = torch.searchsorted(edges.long().contiguous(), places.contiguous(), right=True)
    index = index.reshape(*index.shape, *[1] * (data.ndim - 1 - dim)).expand(data.shape)
    name, neutral = _SEGMENT_REDUCTIONS[reduce]
    shape = [*data.shape[:dim], count + 2, *data.shape[dim + 1 :]]
    base = data.new_full(shape, neutral if initial is None else initial)
    total = base.scatter_reduce(dim, index, data, name)
    if reduce == "mean":
        counts = hits(base, dim, index)
        total = total / (counts if initial is None else counts.clamp_min(1))
    return total.narrow(dim, 1, count)


@decomposition(aten.index_add.default)
def _index_add_scaled(base: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Any:
    return NotImplemented if alpha == 1 else base.index_add(dim, index, source * alpha)


@rule(aten.index_add.default)
def _index_add(base: Any, dim: int, index: Tensor, source: Any, alpha: float = 1) -> Step:
    require_fixed(index=index)
    return _scatters(base, dim, source, lambda into, axis, values: into.index_add(axis, index, values), True)


@decomposition(aten.index_put.default)
def _index_put(base: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False) -> Any:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype in _MASK_TYPES for index in given.values()):
        (dim, mask), *others = given.items()
        trailing = base.ndim - dim - mask.ndim
        if others or (values.ndim > trailing and values.numel() != 1):
            return NotImplemented
        values = values.reshape(()) if values.ndim > trailing else values
        mask = mask.bool().reshape(*mask.shape, *[1] * trailing)
        return torch.where(mask, base + values if accumulate else values, base)
    kept, place, _ = _placed(base, indices)
    used = [dim for dim in range(base.ndim) if dim not in kept]
    flat = base.new_zeros((), dtype=torch.long)
    for dim in used:
        flat = flat * base.shape[dim] + indices[dim].long() % base.shape[dim]
    sizes = [base.shape[dim] for dim in kept]
    before, after = sizes[:place], sizes[place:]
    source = values.expand(*before, *flat.shape, *after).reshape(*before, flat.numel(), *after)
    order = [*kept[:place], *used, *kept[place:]]
    moved = base.permute(order)
    into = moved.flatten(place, place + len(used) - 1)
    index = flat.reshape(*[1] * place, -1, *[1] * (len(kept) - place)).expand(source.shape)
    written = into.scatter_add(place, index, source) if accumulate else into.scatter(place, index, source)
    return written.reshape(moved.shape).permute([order.index(dim) for dim in range(base.ndim)])
