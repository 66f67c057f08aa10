"""Fixed directions along which a covariance is read. They are constants: no generator is touched."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from avp_fx.core.constants import resident
from avp_fx.core.layout import Map
from avp_fx.core.precision import coarse

_PRIME = 2**31 - 1
_SLAB = 2**18
_MOST_REMEMBERED, _MOST_REMEMBERED_BYTES = 2048, 2**28


def probes(block: Sequence[int], rank: int, salt: int, like: Tensor) -> Tensor:
    """(rank, block size): each entry has one column to itself, with a sign of ±1.

    The outer products of the columns sum to the identity on the diagonal. Off it they cancel on
    average, and exactly for near neighbours, which never share a column. An entry's column and
    sign depend on its indices alone, so a longer sequence extends a shorter one's probes.
    """
    signs, is_own = _signs_and_places(block, rank, salt, like, lambda signed: signed)
    return signs * is_own


def arranged_probes(block: Sequence[int], rank: int, salt: int, like: Tensor, arrange: Map) -> Tensor:
    """`coarse(arrange(probes(...)))`, for a map that only moves entries, which are moved just once."""
    signs, is_own = _signs_and_places(block, rank, salt, like, arrange)
    return coarse(signs) * is_own


def _signs_and_places(
    block: Sequence[int], rank: int, salt: int, like: Tensor, arrange: Map
) -> tuple[Tensor, Tensor]:
    sizes = [size for size in block if not (isinstance(size, int) and size == 1)]
    signed = arrange(COLUMNS(sizes, rank, salt, like.device)[None])
    column = torch.arange(1, rank + 1, dtype=signed.dtype, device=like.device)
    return signed.sign().to(like.dtype), signed.abs() == column.reshape(rank, *[1] * (signed.ndim - 1))


def signed_columns(
    sizes: Sequence[int], rank: int, salt: int, device: torch.device, first: int = 0
) -> Tensor:
    """Each entry's column, counted from 1, with its sign. The outermost index starts at `first`."""
    strides = [0] * len(sizes) + [max(1, round(math.sqrt(rank))), 1]
    code = colour = _scrambled(torch.full((1,), 7919 * salt + 104729, device=device))
    for size, stride in zip(sizes, strides[2:], strict=True):
        index, first = torch.arange(first, first + size, device=device), 0
        code = _scrambled(code[..., None] + index)
        colour = colour[..., None] + stride * index if stride else code
    return ((colour % rank + 1) * (_scrambled(code) // 1024 % 2 * 2 - 1)).to(torch.int16).reshape(-1)


def _scrambled(code: Tensor) -> Tensor:
    code = (code * 1103515245 + 12345) % _PRIME
    return (code * code + code // 65536) % _PRIME


@torch.inference_mode(False)
def _in_slabs(sizes: Sequence[int], rank: int, salt: int, device: torch.device) -> Tensor:
    """The codes take many times the memory of the result."""
    if math.prod(sizes) <= _SLAB:
        return signed_columns(sizes, rank, salt, device)
    count, *inner = sizes
    step = max(1, _SLAB // math.prod(inner))
    slabs = range(0, count, step)
    return torch.cat(
        [signed_columns([min(step, count - at), *inner], rank, salt, device, at) for at in slabs]
    )


_remembered: dict[tuple[Any, ...], Tensor] = {}
_held: ContextVar[dict[tuple[Any, ...], Tensor] | None] = ContextVar("held", default=None)


@contextmanager
def held_columns() -> Iterator[dict[tuple[Any, ...], Tensor]]:
    """Gathers the remembered tensors that are read here, for a replay that will read their memory again."""
    held: dict[tuple[Any, ...], Tensor] = {}
    token = _held.set(held)
    try:
        yield held
    finally:
        _held.reset(token)


@torch.library.custom_op("avp_fx::signed_columns", mutates_args=())
def _columns(sizes: Sequence[int], rank: int, salt: int, device: torch.device) -> Tensor:
    """One node to trace, and worked out once for each sequence length or size of image."""
    key = tuple(sizes), rank, salt, device
    if (held := _held.get()) is not None:
        if key not in held:
            held[key] = _remembered_columns(key)
        return held[key].clone()
    # Someone else's CUDA graph would outlive what is remembered, and its kernels have not run yet.
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return _in_slabs(*key)
    return _remembered_columns(key).clone()


def _remembered_columns(key: tuple[Any, ...]) -> Tensor:
    if (signed := _remembered.get(key)) is None:
        signed = _in_slabs(*key)
        kept = [signed, *_remembered.values()]
        if len(kept) > _MOST_REMEMBERED or sum(x.nbytes for x in kept) > _MOST_REMEMBERED_BYTES:
            _remembered.clear()
        if signed.nbytes <= _MOST_REMEMBERED_BYTES:
            _remembered[key] = signed
    return signed


_columns.register_fake(lambda sizes, _, __, on: torch.empty(math.prod(sizes), dtype=torch.int16, device=on))
COLUMNS = torch.ops.avp_fx.signed_columns.default


def normal_points(count: int, dimensions: int, like: Tensor) -> Tensor:
    """(count, dimensions) cubature points of a standard normal, in ± pairs of equal weight."""
    return _constant_points(count, int(dimensions), like.device, like.dtype)


def are_uncorrelated(count: int, dimensions: int) -> bool:
    """Whether the covariance of so many `normal_points` is exactly the identity."""
    return 2 * dimensions <= count


@torch.compiler.assume_constant_result
def _constant_points(count: int, dimensions: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    return resident(_normal_points, (count, dimensions), device, dtype)


def _normal_points(count: int, dimensions: int) -> Tensor:
    # Sobol's later dimensions are poorly spread at these counts, and run out: start afresh instead.
    widths = [min(1024, dimensions - start) for start in range(0, dimensions, 1024)]
    engines = [SobolEngine(width, scramble=True, seed=seed) for seed, width in enumerate(widths)]
    shuffle = torch.Generator().manual_seed(0)
    drawn = [engine.draw(count // 2, dtype=torch.float64) for engine in engines]
    # The first block keeps its order, in which each half or quarter of the points is evenly spread too.
    blocks = [drawn[0], *(block[torch.randperm(count // 2, generator=shuffle)] for block in drawn[1:])]
    half = torch.special.ndtri(torch.cat(blocks, 1).clamp(1e-6, 1 - 1e-6))
    if are_uncorrelated(count, dimensions):
        values, vectors = torch.linalg.eigh(half.T @ half / len(half))
        half = half @ (vectors / values.sqrt()) @ vectors.T
    else:
        half = half / half.square().mean(0).sqrt()
    return torch.stack([half, -half], 1).flatten(0, 1)
