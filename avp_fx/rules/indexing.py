"""Gathers and scatters by fixed indices. An index may repeat, so the indexed axes count as mixed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from avp_fx.rules.movement import merges, moves
from avp_fx.rules.registry import aten, decomposition, rule
from avp_fx.rules.step import Random, Reads, Refusal, Step, aligned, lead, randoms, require_fixed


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
    if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices):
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


for _op, _adds in ((aten.scatter.src, False), (aten.scatter_add.default, True)):

    @rule(_op)
    def _scatter(base: Any, dim: int, index: Tensor, source: Any, op: Any = _op, adds: bool = _adds) -> Step:
        require_fixed(index=index)

        def scatter(into: Tensor, axis: int, values: Tensor) -> Tensor:
            return op(into, axis, index.expand(*into.shape[: into.ndim - index.ndim], *index.shape), values)

        return _scatters(base, dim, source, scatter, adds)


@decomposition(aten.scatter.value)
def _scatter_value(base: Tensor, dim: int, index: Tensor, value: float) -> Tensor:
    return base.scatter(dim, index, base.new_full(index.shape, value))


@decomposition(aten.scatter_reduce.two)
def _scatter_reduce(
    base: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Any:
    if reduce not in ("sum", "mean"):
        return NotImplemented
    hits = base.new_zeros(base.shape).scatter_add(dim, index, source.new_ones(source.shape))
    counted = base.new_ones(()) if include_self else (hits == 0).to(base.dtype)
    total = (base * counted).scatter_add(dim, index, source)
    return total if reduce == "sum" else total / (hits + counted)


@decomposition(aten.index_add.default)
def _index_add_scaled(base: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Any:
    return NotImplemented if alpha == 1 else base.index_add(dim, index, source * alpha)


@rule(aten.index_add.default)
def _index_add(base: Any, dim: int, index: Tensor, source: Any, alpha: float = 1) -> Step:
    require_fixed(index=index)
    return _scatters(base, dim, source, lambda into, axis, values: into.index_add(axis, index, values), True)


@decomposition(aten.index_put.default)
def _index_put(base: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False) -> Any:
    masks = [index for index in indices if index is not None and index.dtype == torch.bool]
    if masks and len(indices) == 1 and values.numel() == 1:
        mask = masks[0].reshape(*masks[0].shape, *[1] * (base.ndim - masks[0].ndim))
        return torch.where(mask, base + values.reshape(()) if accumulate else values.reshape(()), base)
    if masks:
        return NotImplemented
    kept, place, _ = _placed(base, indices)
    used = [dim for dim in range(base.ndim) if dim not in kept]
    flat = base.new_zeros((), dtype=torch.long)
    for dim in used:
        flat = flat * base.shape[dim] + indices[dim] % base.shape[dim]
    sizes = [base.shape[dim] for dim in kept]
    before, after = sizes[:place], sizes[place:]
    source = values.expand(*before, *flat.shape, *after).reshape(*before, -1, *after)
    order = [*kept[:place], *used, *kept[place:]]
    moved = base.permute(order)
    into = moved.flatten(place, place + len(used) - 1)
    index = flat.reshape(*[1] * place, -1, *[1] * (len(kept) - place)).expand(source.shape)
    written = into.scatter_add(place, index, source) if accumulate else into.scatter(place, index, source)
    return written.reshape(moved.shape).permute([order.index(dim) for dim in range(base.ndim)])
