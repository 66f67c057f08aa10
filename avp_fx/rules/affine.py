"""Sums of entries with fixed weights: a variance takes the squares of those weights."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from avp_fx.core.layout import Map
from avp_fx.rules.movement import without
from avp_fx.rules.registry import aten, decomposition, rule
from avp_fx.rules.step import Random, Refusal, Step, aligned, lead, lifted, linear, randoms, require_fixed


def broadcast_shape(*arguments: Any) -> Sequence[int]:
    return torch.broadcast_shapes(*(x.shape for x in arguments if isinstance(x, Random | Tensor)))


def broadcaster(x: Random, shape: Sequence[int]) -> Map:
    lift = lifted(x, len(shape))
    return lambda t: lift(t).expand(*lead(t, x), *shape)


def scaled(t: Any, factor: Any) -> Any:
    return t if isinstance(factor, int | float) and factor == 1 else t * factor


def weighted_sum(*terms: tuple[Any, Any]) -> Step:
    """Σ weight × term, for fixed weights that broadcast."""
    shape = broadcast_shape(*(part for term in terms for part in term))
    varying = [(weight, x, broadcaster(x, shape)) for weight, x in terms if isinstance(x, Random)]

    def weighted(power: int) -> Map:
        def apply(*values: Tensor) -> Tensor:
            terms = zip(varying, values, strict=True)
            parts = [scaled(fit(t), w if power == 1 else w * w) for (w, _, fit), t in terms]
            return sum(parts[1:], parts[0])

        return apply

    def mean(*means: Tensor) -> Tensor:
        return sum((scaled(x, w) for w, x in terms if not isinstance(x, Random)), weighted(1)(*means))

    operands = [x for _, x, _ in varying]
    return linear(operands, [aligned(x) for x in operands], weighted(1), weighted(2), mean)


rule(aten.add.Tensor, aten.add.Scalar)(lambda a, b, alpha=1: weighted_sum((1, a), (alpha, b)))
rule(aten.sub.Tensor, aten.sub.Scalar)(lambda a, b, alpha=1: weighted_sum((1, a), (-alpha, b)))
rule(aten.rsub.Tensor, aten.rsub.Scalar)(lambda a, b, alpha=1: weighted_sum((-alpha, a), (1, b)))
rule(aten.neg.default)(lambda x: weighted_sum((-1, x)))


@rule(aten.where.self)
def _where(condition: Tensor, a: Any, b: Any) -> Step:
    require_fixed(condition=condition)
    shape, operands = broadcast_shape(condition, a, b), randoms(a, b)

    def chosen(keeps_fixed: bool) -> Map:
        def apply(*values: Tensor) -> Tensor:
            queue = iter(values)
            fixed = (a, b) if keeps_fixed else (0.0, 0.0)
            pairs = zip((a, b), fixed, strict=True)
            sides = [broadcaster(x, shape)(next(queue)) if isinstance(x, Random) else y for x, y in pairs]
            return torch.where(condition, sides[0], sides[1])

        return apply

    reads = [aligned(x) for x in operands]
    return linear(operands, reads, chosen(False), chosen(False), chosen(True), adds_operands=False)


_FILLS = aten.masked_fill.Scalar, aten.masked_fill.Tensor
rule(*_FILLS, pointwise=True)(lambda x, mask, value: _where(mask, value, x))


def weighted_along(weights: Tensor, axis: int | list[int], keepdim: bool = False) -> tuple[Map, Map]:
    return lambda d: (weights * d).sum(axis, keepdim), lambda v: (weights.square() * v).sum(axis, keepdim)


def reduced_axes(x: Random | Tensor, dims: int | Sequence[int] | None) -> list[int]:
    chosen = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return sorted(dim % x.ndim - x.ndim for dim in chosen) if x.ndim else []


def _sum(average: bool, x: Random, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Step:
    if dtype is not None and not dtype.is_floating_point:
        raise Refusal(f"a random value is cast to {dtype}, which has no derivative")
    axes = reduced_axes(x, dim)
    wide = dtype and torch.promote_types(dtype, torch.float32)

    def push(t: Tensor) -> Tensor:
        return (t.mean if average else t.sum)(axes, keepdim, dtype=wide) if axes else t

    def spread(v: Tensor) -> Tensor:
        return push(v) / math.prod(v.shape[axis] for axis in axes) if average else push(v)

    return linear([x], [aligned(x, axes) if keepdim else without(x, axes, axes)], push, spread)


rule(aten.sum.default, aten.sum.dim_IntList)(partial(_sum, False))
rule(aten.mean.default, aten.mean.dim)(partial(_sum, True))


@rule(aten.cumsum.default)
def _cumsum(x: Random, dim: int, dtype: torch.dtype | None = None) -> Step:
    def accumulate(t: Tensor) -> Tensor:
        return t.cumsum(x.axis(dim), dtype=dtype and torch.promote_types(dtype, torch.float32))

    return linear([x], [aligned(x, [x.axis(dim)])], accumulate, accumulate)


@decomposition(aten.var_mean.correction)
def _var_mean(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    axes = reduced_axes(x, dim)
    freedom = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    return (x - x.mean(axes, keepdim=True)).pow(2).sum(axes, keepdim) / freedom, x.mean(axes, keepdim)


decomposition(aten.var.correction)(lambda *args, **kwargs: _var_mean(*args, **kwargs)[0])
decomposition(aten.std.correction)(lambda *args, **kwargs: _var_mean(*args, **kwargs)[0].sqrt())


@decomposition(aten.linalg_vector_norm.default)
def _norm(x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    axes = reduced_axes(x, dim)
    if ord == math.inf:
        return x.abs().amax(axes, keepdim)
    if not 0 < ord < math.inf:
        return NotImplemented
    total = (x if ord == 2 else x.abs()).pow(ord).sum(axes, keepdim, dtype=dtype)
    return total if ord == 1 else total.pow(1 / ord)


@decomposition(aten.prod.default, aten.prod.dim_int)
def _prod(x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    factors = x.reshape(-1).unbind() if dim is None else x.unbind(dim)
    product = math.prod(factors[1:], start=factors[0]).to(dtype)
    return product.unsqueeze(dim % x.ndim) if keepdim and dim is not None else product
