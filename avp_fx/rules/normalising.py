"""Operators that divide by a statistic of their own input: the norms, and softmax."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from avp_fx.core import gaussian
from avp_fx.core.layout import Map
from avp_fx.core.numerics import TINY
from avp_fx.estimators.linearization import Linearization
from avp_fx.rules.affine import reduced_axes, weighted_along
from avp_fx.rules.registry import aten, decomposition, rule
from avp_fx.rules.step import Random, Step, aligned, with_defaults

_GAP_POINTS = 10


@torch.library.custom_op("avp_fx::normalise", mutates_args=())
def normalise(x: Tensor, axes: Sequence[int], eps: float, centre: bool) -> Tensor:
    x = x - x.mean(list(axes), keepdim=True) if centre else x
    return x * (x.square().mean(list(axes), keepdim=True) + eps).rsqrt()


normalise.register_fake(lambda x, *_: x.new_empty(x.shape))


@rule(normalise)
def _normalise(x: Random, axes: Sequence[int], eps: float, centre: bool) -> Step:
    def average(t: Tensor) -> Tensor:
        return t.mean(list(axes), keepdim=True)

    def linearize() -> Linearization:
        count = math.prod(x.mean.shape[axis] for axis in axes)
        centred = x.mean - average(x.mean) if centre else x.mean
        # The denominator sees the noise too, less the part that all entries share.
        noise = average(x.var)
        if centre:
            common = x.expected(lambda a, b: average(a) * average(b), x)
            noise = (noise - (noise / count if common is None else common)).clamp_min(0)
        scale = (average(centred.square()) + noise + eps).rsqrt()
        y = centred * scale

        def push(d: Tensor) -> Tensor:
            return scale * ((d - average(d) if centre else d) - y * average(y * d))

        def spread(v: Tensor) -> Tensor:
            own, others = y.square(), y.square() * average(y.square() * v)
            if centre:
                own, others = own + 1, others + average(v) + 2 * y * average(y * v)
            return scale.square() * (v * (1 - 2 * own / count) + others / count).clamp_min(0)

        # An entry is correlated with the denominator, which matters when few sources move the group.
        radial = x.expected(lambda a, b: a * average(y * b), x)
        radial = scale.square() * (x.var * y / count if radial is None else radial)
        mean = y * (1 + 1.5 * average(y * radial)) - (radial - average(radial) if centre else radial)
        return Linearization(mean, push, spread)

    return Step("nonlinear", [aligned(x, axes)], linearize)


def _affine(y: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    for parameter, apply in ((weight, torch.mul), (bias, torch.add)):
        if parameter is not None:
            y = apply(y, parameter.reshape(*parameter.shape, *[1] * trailing) if trailing else parameter)
    return y


@decomposition(aten.layer_norm.default)
def _layer_norm(x: Tensor, shape: Sequence[int], *settings: Any) -> Tensor:
    weight, bias, eps, *_ = with_defaults(settings, None, None, 1e-5)
    return _affine(normalise(x, list(range(-len(shape), 0)), eps, True), weight, bias)


@decomposition(aten.rms_norm.default)
def _rms_norm(x: Tensor, shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Tensor:
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    return _affine(normalise(x, list(range(-len(shape), 0)), eps, False), weight, None)


@decomposition(aten.group_norm.default)
def _group_norm(x: Tensor, groups: int, *settings: Any) -> Tensor:
    weight, bias, eps, *_ = with_defaults(settings, None, None, 1e-5)
    grouped = x.reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
    normalised = normalise(grouped, list(range(1 - x.ndim, 0)), eps, True)
    return _affine(normalised.reshape(x.shape), weight, bias, x.ndim - 2)


def batch_norm_as_affine(weight: Any, bias: Any, mean: Tensor, var: Tensor, eps: float) -> tuple[Any, Any]:
    scale = _affine((var + eps).rsqrt(), weight, None)
    return scale, _affine(-mean * scale, None, bias)


def _by_statistics(x: Tensor, axes: Any, eps: float, weight: Any, bias: Any, mean: Any, var: Any) -> Tensor:
    """Normalises over `axes`, or with None by the running statistics."""
    if axes is None:
        scale, shift = batch_norm_as_affine(weight, bias, mean, var, eps)
        return _affine(x, scale.to(x.dtype), shift.to(x.dtype), x.ndim - 2)
    return _affine(normalise(x, axes, eps, True), weight, bias, x.ndim - 2)


def _channel_norm(over_batch: bool, x: Tensor, *settings: Any) -> Tensor:
    *parameters, own, _, eps, _ = settings
    axes = [-x.ndim] * over_batch + list(range(2 - x.ndim, 0))
    return _by_statistics(x, axes if own else None, eps, *parameters)


decomposition(aten.instance_norm.default)(partial(_channel_norm, False))
decomposition(aten.batch_norm.default)(partial(_channel_norm, True))


@decomposition(aten._native_batch_norm_legit_no_training.default)
def _batch_norm_in_eval(x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, _: float, eps: float) -> Any:
    return _by_statistics(x, None, eps, weight, bias, mean, var), mean, var


@decomposition(aten._native_batch_norm_legit.no_stats)
def _batch_norm_by_batch(x: Tensor, weight: Any, bias: Any, _: bool, momentum: float, eps: float) -> Any:
    normalised = _channel_norm(True, x, weight, bias, None, None, True, momentum, eps, False)
    return normalised, x.new_empty(0), x.new_empty(0)


class _Softmax(NamedTuple):
    """Class i has probability sigmoid(xᵢ − logsumexp of the others), and that gap is close to Gaussian."""

    mean: Tensor
    slope: Tensor
    """The mean Jacobian is diag(slope) − slope·slopeᵀ / Σ slope."""
    fresh: Tensor
    apart: Tensor
    """The variance of each logit about the weighted average of them all."""


def _centring(weights: Tensor, axis: int) -> tuple[Map, Map]:
    """`push` and `spread` for subtracting a weighted average."""

    def spread(v: Tensor) -> Tensor:
        own = weights.square() * v
        return v * (1 - weights).square() + (own.sum(axis, keepdim=True) - own).clamp_min(0)

    return lambda d: d - (weights * d).sum(axis, keepdim=True), spread


def _softmax_moments(x: Random, axis: int, strength: float = 1.0) -> _Softmax:
    log_p = x.mean.log_softmax(axis)
    # A row that is all masked has a mean of NaN, which the model may yet hide, and no slope.
    p = log_p.exp().nan_to_num(0)
    if x.first_order:
        return _Softmax(log_p.exp(), p, x.var, x.var)
    apart = x.mapped_var(*_centring(p, axis))
    rest = (1 - p).clamp_min(1e-3)
    gap_var = strength * apart / rest.square()
    lift = strength * ((p * apart).sum(axis, keepdim=True) - p * apart) / rest - p.square() * gap_var
    others = ((1 - p) + 1e-30).log()
    gap = log_p.clamp_min(-60) - others - (lift.clamp_min(0) / 2).log1p()
    chance, slope, fresh = gaussian.integrated(torch.sigmoid, gap, gap_var, _GAP_POINTS, False)
    possible = log_p > -60
    total = (chance * possible).sum(axis, keepdim=True)
    mean = chance * possible / total
    damping = ((slope + 1e-6) / (chance * (1 - chance) + 1e-6)).clamp(0, 1)
    return _Softmax(mean, (mean * damping).nan_to_num(0), (fresh / total.square()).where(possible, 0), apart)


@rule(aten.softmax.int, aten._softmax.default, aten._safe_softmax.default)
def _softmax(x: Random, dim: int, *_: Any, **__: Any) -> Step:
    axis = x.axis(dim)

    def linearize() -> Linearization:
        moments = _softmax_moments(x, axis)
        push, spread = _centring(moments.slope / (moments.slope.sum(axis, keepdim=True) + TINY), axis)
        slope = moments.slope
        mean, fresh = moments.mean, moments.fresh
        return Linearization(mean, lambda d: slope * push(d), lambda v: slope.square() * spread(v), fresh)

    return Step("nonlinear", [aligned(x, [axis])], linearize, grid_points=_GAP_POINTS)


def _logsumexp_moments(x: Random, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    # The mean gains half the Hessian's trace against the noise, integrated as the noise is turned up.
    partway = _softmax_moments(x, axis, strength=0.35)
    gains = partway.slope * partway.apart / 2
    mean = x.mean.logsumexp(axis, keepdim=True) + gains.sum(axis, keepdim=True)
    return mean, _softmax_moments(x, axis).mean, 2 * gains.square().sum(axis, keepdim=True)


@rule(aten.log_softmax.int, aten._log_softmax.default)
def _log_softmax(x: Random, dim: int, *_: Any, **__: Any) -> Step:
    axis = x.axis(dim)

    def linearize() -> Linearization:
        total, weights, fresh = _logsumexp_moments(x, axis)
        return Linearization(x.mean - total, *_centring(weights, axis), fresh.expand_as(weights))

    return Step("nonlinear", [aligned(x, [axis])], linearize, grid_points=_GAP_POINTS)


@decomposition(aten.logsumexp.default)
def _logsumexp_by_axis(x: Tensor, dim: Sequence[int], keepdim: bool = False) -> Any:
    axes = reduced_axes(x, dim)
    if keepdim and len(axes) == 1:
        return NotImplemented
    for axis in axes:
        x = x.logsumexp([axis], True)
    return x if keepdim else x.squeeze(axes)


@rule(aten.logsumexp.default)
def _logsumexp(x: Random, dim: Sequence[int], keepdim: bool) -> Step:
    axis = x.axis(dim[0])

    def linearize() -> Linearization:
        mean, weights, fresh = _logsumexp_moments(x, axis)
        return Linearization(mean, *weighted_along(weights, axis, True), fresh)

    return Step("nonlinear", [aligned(x, [axis])], linearize, grid_points=_GAP_POINTS)
