"""Sums of entries with fixed weights: a variance takes the squares of those weights."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from avp_fx.core.layout import Map, expanded, same_sizes
from avp_fx.estimators.linearization import Transposable, symmetric
from avp_fx.rules.movement import without
from avp_fx.rules.registry import aten, decomposition, rule
from avp_fx.rules.step import Random, Step, aligned, lead, lifted, linear, randoms, require_fixed


def broadcast_shape(*arguments: Any) -> Sequence[int]:
    return torch.broadcast_shapes(*(x.shape for x in arguments if isinstance(x, Random | Tensor)))


def broadcaster(x: Random, shape: Sequence[int]) -> Map:
    lift = lifted(x, len(shape))
    return lambda t: expanded(lift(t), [*lead(t, x), *shape])


def by_slope(x: Random, shape: Sequence[int], slope: Tensor) -> tuple[Map, Map]:
    """`push` and `spread` for a slope at each entry of a result of this `shape`."""
    fit = broadcaster(x, shape)

    def push(d: Tensor) -> Tensor:
        return slope * fit(d)

    return symmetric(push) if same_sizes(x.shape, shape) else push, lambda v: slope.square() * fit(v)


def scaled(t: Any, factor: Any) -> Any:
    return t if isinstance(factor, int | float) and factor == 1 else t * factor


def weighted_sum(*terms: tuple[Any, Any]) -> Step:
    """Σ weight × term, for fixed weights that broadcast."""
    shape = broadcast_shape(*(part for term in terms for part in term))
    varying = [(weight, x, broadcaster(x, shape)) for weight, x in terms if isinstance(x, Random)]

    def weighted(factor: Map) -> Map:
        def apply(*values: Tensor) -> Tensor:
            parts = [scaled(fit(t), factor(w)) for (w, _, fit), t in zip(varying, values, strict=True)]
            return sum(parts[1:], parts[0])

        return apply

    def mean(*means: Tensor) -> Tensor:
        fixed = (scaled(x, w) for w, x in terms if not isinstance(x, Random))
        return sum(fixed, weighted(lambda w: w)(*means))

    operands = [x for _, x, _ in varying]
    push, spread = weighted(_slope), weighted(lambda w: _slope(w) * _slope(w))
    if all(same_sizes(x.shape, shape) for x in operands):
        push = Transposable(push, lambda c: tuple(scaled(c, _slope(w)) for w, _, _ in varying))
    return linear(operands, [aligned(x) for x in operands], push, spread, mean)


def _slope(weight: Any) -> Any:
    """An infinite weight shows in the mean. In a deviation it would reach past a mask that hides it."""
    if isinstance(weight, Tensor):
        return weight.nan_to_num(0, 0, 0)
    return float(weight) if isinstance(weight, int) else weight


rule(aten.add.Tensor, aten.add.Scalar)(lambda a, b, alpha=1: weighted_sum((1, a), (alpha, b)))
rule(aten.sub.Tensor, aten.sub.Scalar)(lambda a, b, alpha=1: weighted_sum((1, a), (-alpha, b)))
rule(aten.rsub.Tensor, aten.rsub.Scalar)(lambda a, b, alpha=1: weighted_sum((-alpha, a), (1, b)))
rule(aten.neg.default)(lambda x: weighted_sum((-1, x)))


@decomposition(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _unrounded(a: Tensor, b: Any, *, rounding_mode: str | None) -> Any:
    return a / b if rounding_mode is None else NotImplemented


@decomposition(aten.addbmm.default)
def _addbmm(offset: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
    return torch.addmm(offset, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)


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
    push = chosen(False)
    if len(operands) == 1 and same_sizes(operands[0].shape, shape):
        push = symmetric(push)
    return linear(operands, reads, push, push, chosen(True), adds_operands=False)


rule(aten.masked_fill.Scalar, pointwise=True)(lambda x, mask, value: _where(mask, value, x))
decomposition(aten.masked_fill.Tensor, pointwise=True)(lambda x, mask, value: value.to(x).where(mask, x))


def weighted_along(weights: Tensor, axis: int | list[int], keepdim: bool = False) -> tuple[Map, Map]:
    return lambda d: (weights * d).sum(axis, keepdim), lambda v: (weights.square() * v).sum(axis, keepdim)


def reduced_axes(x: Random | Tensor, dims: int | Sequence[int] | None) -> list[int]:
    chosen = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return sorted(dim % x.ndim - x.ndim for dim in chosen) if x.ndim else []


def _sum(average: bool, x: Random, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Step:
    axes = reduced_axes(x, dim)

    def push(t: Tensor) -> Tensor:
        return (t.mean if average else t.sum)(axes, keepdim) if axes else t

    def spread(v: Tensor) -> Tensor:
        return push(v) / math.prod(v.shape[axis] for axis in axes) if average else push(v)

    return linear([x], [aligned(x, axes) if keepdim else without(x, axes, axes)], push, spread)


rule(aten.sum.default, aten.sum.dim_IntList)(partial(_sum, False))
rule(aten.mean.default, aten.mean.dim)(partial(_sum, True))


@rule(aten.cumsum.default)
def _cumsum(x: Random, dim: int, dtype: torch.dtype | None = None) -> Step:
    def accumulate(t: Tensor) -> Tensor:
        return t.cumsum(x.axis(dim))

    return linear([x], [aligned(x, [x.axis(dim)])], accumulate, accumulate)


@decomposition(aten.var_mean.correction)
def _var_mean(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    axes = reduced_axes(x, dim)
    freedom = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    squares = (x - x.mean(axes, keepdim=True)).pow(2).sum(axes, keepdim)
    return squares / freedom if freedom > 0 else squares * math.inf, x.mean(axes, keepdim)


@decomposition(aten.std_mean.correction)
def _std_mean(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    var, mean = _var_mean(*args, **kwargs)
    return var.sqrt(), mean


decomposition(aten.var.correction)(lambda *args, **kwargs: _var_mean(*args, **kwargs)[0])
decomposition(aten.std.correction)(lambda *args, **kwargs: _var_mean(*args, **kwargs)[0].sqrt())


@decomposition(aten.linalg_vector_norm.default)
def _norm(x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    axes = reduced_axes(x, dim)
    if math.isinf(ord):
        return (torch.amax if ord > 0 else torch.amin)(x.abs(), axes, keepdim)
    if ord == 0:
        return (x != 0).to(x.dtype).sum(axes, keepdim)
    total = (x if ord == 2 else x.abs()).pow(ord).sum(axes, keepdim)
    return total if ord == 1 else total.pow(1 / ord)


@decomposition(aten.prod.default, aten.prod.dim_int)
def _prod(x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    if not x.numel():
        return x.sum(dim, keepdim) + 1
    factors = x.reshape(-1).unbind() if dim is None else x.unbind(dim)
    product = math.prod(factors[1:], start=factors[0]).clone()
    return product.unsqueeze(dim % x.ndim) if keepdim and dim is not None else product
