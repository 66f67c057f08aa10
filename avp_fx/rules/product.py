"""Bilinear operators: products, matrix products and convolutions.

With one random operand they are affine. With two, δ(ab) = a·δb + δa·b + δa·δb: the last term
shifts the mean by the operands' covariance, and adds the product of their variances.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.core.layout import Map, batched, reshaped, same_sizes
from avp_fx.core.masked_layer import Window
from avp_fx.core.numerics import root
from avp_fx.estimators.linearization import Linearization, Transposable
from avp_fx.rules.affine import broadcast_shape, weighted_sum
from avp_fx.rules.registry import aten, decomposition, rule
from avp_fx.rules.resampling import per_axis
from avp_fx.rules.step import (
    Random,
    Reads,
    Step,
    aligned,
    lifted,
    linear,
    randoms,
    require_fixed,
    with_defaults,
)


def two_slopes(a: Random, b: Random, slopes: Sequence[Tensor], covariance: Tensor | None) -> tuple[Map, Map]:
    """`push` and `spread` for slope·δa + slope·δb, entry by entry, where a and b may be correlated."""

    def spread(var_a: Tensor, var_b: Tensor) -> Tensor:
        total = slopes[0].square() * var_a + slopes[1].square() * var_b
        if covariance is None:
            return total
        rho = (covariance / (root(a.var) * root(b.var))).clamp(-1, 1)
        return (total + 2 * slopes[0] * slopes[1] * rho * root(var_a) * root(var_b)).clamp_min(0)

    return lambda da, db: slopes[0] * da + slopes[1] * db, spread


def on_lifted(step: Linearization, operands: Sequence[Random], ndim: int) -> Linearization:
    """A linearisation written for operands with `ndim` axes each, made to take them as they are."""

    def wrap(apply: Map) -> Map:
        return lambda *values: apply(*(lifted(x, ndim)(t) for x, t in zip(operands, values, strict=True)))

    return replace(step, push=wrap(step.push), spread=wrap(step.spread))


@rule(aten.mul.Tensor, aten.mul.Scalar)
def _mul(first: Any, second: Any) -> Step:
    if not isinstance(first, Random) or not isinstance(second, Random):
        return weighted_sum((second, first) if isinstance(first, Random) else (first, second))
    ndim = len(broadcast_shape(first, second))

    def linearize() -> Linearization:
        a, b = (x.moved(lifted(x, ndim)) for x in (first, second))
        mean, fresh, covariance = a.mean * b.mean, a.var * b.var, a.covariance(b)
        if covariance is not None:
            mean, fresh = mean + covariance, fresh + covariance.square()
        slopes = two_slopes(a, b, (b.mean, a.mean), covariance)
        return on_lifted(Linearization(mean, *slopes, fresh), [first, second], ndim)

    reads = [aligned(first), aligned(second)]
    return Step("nonlinear", reads, linearize, adds_operands=first.first_order, bilinear=True)


@decomposition(aten.div.Tensor, aten.div.Scalar)
def _div(a: Tensor, b: Any) -> Tensor:
    return a * (b.reciprocal() if isinstance(b, Tensor) else 1 / b)


def _mean_shift(a: Random, b: Random, product: Map, is_matrix: bool) -> Tensor | None:
    """E δa·δb. Most entries of that are near zero, and a sketch shows only its own noise there.

    On a matrix's diagonal a token meets itself, as its query does its key. Those covariances are too small
    for a few columns to prove, but they lean one way: noise turns each token's attention to or from itself.
    """
    shift = a.expected(product, b, mostly_cancels=True)
    if shift is None or not is_matrix or (whole := a.expected(product, b)) is None:
        return shift
    rows, columns = (torch.arange(size, device=shift.device) for size in shift.shape[-2:])
    return torch.where(rows[:, None] == columns, whole, shift)


def _bilinear(
    a: Any, b: Any, product: Map, reads: tuple[Reads, Reads], is_matrix: bool = False, **facts: Any
) -> Step:
    """`product` must take leading axes on either side, and broadcast them."""
    if not isinstance(b, Random):
        return linear([a], reads[:1], lambda t: product(t, b), lambda v: product(v, b * b), **facts)
    if not isinstance(a, Random):
        return linear([b], reads[1:], lambda t: product(a, t), lambda v: product(a * a, v), **facts)

    def linearize() -> Linearization:
        mean, shift = product(a.mean, b.mean), _mean_shift(a, b, product, is_matrix)
        return Linearization(
            mean if shift is None else mean + shift,
            lambda da, db: product(da, b.mean) + product(a.mean, db),
            lambda va, vb: product(va, b.mean.square()) + product(a.mean.square(), vb),
            product(a.var, b.var),
        )

    return Step("nonlinear", reads, linearize, bilinear=True, **facts)


@decomposition(aten.matmul.default)
def _matmul_of_equal_rank(a: Tensor, b: Tensor) -> Any:
    if b.ndim == 1:
        return (a * b).sum(-1)
    if b.ndim == 2:
        return F.linear(a, b.t())
    if a.ndim == 1:
        return (a.unsqueeze(-1) * b).sum(-2)
    if a.ndim == b.ndim:
        return NotImplemented
    ndim = max(a.ndim, b.ndim)
    return torch.matmul(*(x.reshape(*[1] * (ndim - x.ndim), *x.shape) for x in (a, b)))


decomposition(aten.mm.default)(lambda a, b: F.linear(a, b.t()))


@rule(aten.matmul.default, aten.bmm.default)
def _matmul(a: Any, b: Any) -> Step:
    step = _bilinear(a, b, torch.matmul, (aligned(a, [-1]), aligned(b, [-2])), is_matrix=True)
    if len(randoms(a, b)) < 2 or not same_sizes(a.shape[:-2], b.shape[:-2]):
        return step
    return _with_pull(step, lambda c: (c @ b.mean.mT, a.mean.mT @ c))


def _with_pull(step: Step, pull: Any) -> Step:
    def linearize() -> Linearization:
        plain = step.linearize()
        return replace(plain, push=Transposable(plain.push, pull))

    return replace(step, linearize=linearize)


@decomposition(aten.addmm.default, aten.baddbmm.default)
def _addmm(offset: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    product = a @ b if alpha == 1 else (a @ b) * alpha
    return product if beta == 0 else product + (offset if beta == 1 else offset * beta)


def _with_bias(step: Step, bias: Tensor | None, trailing: int = 0) -> Step:
    def linearize() -> Linearization:
        plain = step.linearize()
        if bias is None:
            return plain
        return replace(plain, mean=plain.mean + reshaped(bias, [bias.numel(), *[1] * trailing]))

    return replace(step, linearize=linearize)


def _with_matrix(step: Step, w: Tensor) -> Step:
    return replace(step, linearize=lambda: replace(step.linearize(), matrix=w.flatten(1)), has_matrix=True)


@rule(aten.linear.default)
def _linear(x: Any, weight: Any, bias: Tensor | None = None) -> Step:
    require_fixed(bias=bias)
    if not isinstance(weight, Random):
        step = _bilinear(x, weight, F.linear, (aligned(x, [-1]), Reads()))
        return _with_bias(_with_matrix(_with_pull(step, lambda c: c @ weight), weight), bias)

    def product(a: Tensor, w: Tensor) -> Tensor:
        rows = a.reshape(*a.shape[: a.ndim - x.ndim], -1, a.shape[-1]) @ w.mT
        return rows.reshape(*rows.shape[:-2], *x.shape[:-1], rows.shape[-1])

    reads = aligned(x, [-1]), Reads({-1: -2}, summed=frozenset([-1]))
    return _with_bias(_bilinear(x, weight, product, reads, is_matrix=x.ndim == 2), bias)


@decomposition(aten.linear.default)
def _linear_on_vector(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight.ndim == 2 and (bias is None or bias.ndim == 1):
        return NotImplemented
    return x @ weight.t() if bias is None else x @ weight.t() + bias


@rule(aten.convolution.default)
def _convolution(x: Any, weight: Any, bias: Tensor | None, *settings: Any) -> Step:
    stride, padding, _, transposed, _, groups = settings
    require_fixed(bias=bias)
    space = weight.ndim - 2
    positions = tuple(range(-space, 0))

    def convolve(a: Tensor, w: Tensor, copies: int = 1) -> Tensor:
        return aten.convolution(a, w, None, *settings[:-1], groups * copies)

    def product(a: Tensor, w: Tensor) -> Tensor:
        if w.ndim == weight.ndim:
            return batched(lambda t: convolve(t, w), space + 1)(a)
        # One kernel for each leading index: they become groups.
        front = torch.broadcast_shapes(a.shape[: -space - 2], w.shape[: -space - 2])
        kernels = w.expand(*front, *weight.shape).flatten(0, len(front) - 1)
        images = a.expand(*front, *x.shape).flatten(0, len(front) - 1).transpose(0, 1).flatten(1, 2)
        result = convolve(images, kernels.flatten(0, 1), kernels.shape[0])
        return result.unflatten(1, (*front, -1)).movedim(0, len(front))

    unit = all(size == 1 for size in weight.shape[2:])
    pointwise = unit and not transposed and not any(padding)
    per_channel = groups > 1 and groups == x.shape[1] and weight.shape[:2] == (groups, 1)
    mixed = [*([] if per_channel else [-space - 1]), *(() if pointwise else positions)]
    strided = positions if any(step != 1 for step in stride) else ()
    over_weight = Reads(summed=frozenset(range(-weight.ndim, 0)) - {transposed - weight.ndim})
    reads = aligned(x, mixed, renumbered=strided), over_weight
    step = _bilinear(x, weight, product, reads, positions=positions)
    if pointwise and not strided and groups == 1 and not isinstance(weight, Random):
        step = _with_matrix(step, weight)
    if not isinstance(weight, Random):
        step = _with_kernel(step, weight, settings)
    return _with_bias(step, bias, space)


def _with_kernel(step: Step, weight: Tensor, settings: Sequence[Any]) -> Step:
    *sizes, transposed, extra, groups = settings
    if not all(isinstance(n, int) for part in (*sizes, extra, weight.shape, [groups]) for n in part):
        return step
    stride, padding, dilation, extra = (tuple(per_axis(x, weight.ndim - 2)) for x in (*sizes, extra))
    kernel = weight, Window(stride, padding, dilation, transposed, extra, groups)
    facts: dict[str, Any] = {
        "has_kernel": True,
        "taps": tuple(weight.shape[2:]),
        "span": kernel[1].span(weight.shape[2:]),
    }
    return replace(step, linearize=lambda: replace(step.linearize(), kernel=kernel), **facts)


def _general(x: Tensor, weight: Tensor, bias: Any, sizes: Any, transposed: bool, groups: int) -> Tensor:
    if x.ndim < weight.ndim:
        return _general(x[None], weight, bias, sizes, transposed, groups)[0]
    stride, padding, dilation, extra = (per_axis(size, weight.ndim - 2) for size in sizes)
    return aten.convolution.default(x, weight, bias, stride, padding, dilation, transposed, extra, groups)


@decomposition(aten.conv1d, aten.conv2d, aten.conv3d)
def _conv(x: Tensor, weight: Tensor, *settings: Any) -> Tensor:
    bias, stride, padding, dilation, groups = with_defaults(settings, None, 1, 0, 1, 1)
    if padding == "same":
        gaps = per_axis(dilation, weight.ndim - 2)
        reach = [d * (k - 1) for d, k in zip(gaps, weight.shape[2:], strict=True)]
        if any(total % 2 for total in reach):
            x = F.pad(x, [side for total in reversed(reach) for side in (0, total % 2)])
        padding = [total // 2 for total in reach]
    padding = 0 if padding == "valid" else padding
    return _general(x, weight, bias, (stride, padding, dilation, 0), False, groups)


@decomposition(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
def _conv_transpose(x: Tensor, weight: Tensor, *settings: Any) -> Tensor:
    bias, stride, padding, output_padding, groups, dilation = with_defaults(settings, None, 1, 0, 0, 1, 1)
    return _general(x, weight, bias, (stride, padding, dilation, output_padding), True, groups)
