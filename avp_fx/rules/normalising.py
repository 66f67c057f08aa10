"""Operators that divide by a statistic of their own input: the norms, and softmax."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from avp_fx.core import gaussian
from avp_fx.core.layout import Map
from avp_fx.core.numerics import TINY, finite
from avp_fx.estimators.linearization import Linearization, symmetric
from avp_fx.rules.affine import reduced_axes, scaled, weighted_along
from avp_fx.rules.grouped import Groups
from avp_fx.rules.registry import aten, decomposition, rule
from avp_fx.rules.standardising import normalise
from avp_fx.rules.step import Random, Step, aligned, with_defaults

_GAP_POINTS = 10
# For two classes, the probit approximation gives π / 4. Many classes average more of their noise away.
_FLATTENING = 0.25
# Variances: of a class's gap to the likely ones, beyond which it counts for more in the average that logits
# are measured from; and of a logit, beyond which the grid would step over the sigmoid.
_WIDEST_FOR_WEIGHTS, _WIDEST_FOR_THE_GRID = 8.0, 16.0
# With this many classes, the unlikely ones outweigh the rest unless they are told apart, at one more pass
# over the columns. Attention seldom has so many, and its time counts.
_MANY_CLASSES = 1000
# The weight of an impossible class in a sketch's pool, which its variance can still be divided by.
_LEAST_WEIGHT = 1e-8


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
    temperature: Tensor | float


def _summing(axis: int) -> Map:
    return lambda t: t.sum(axis, keepdim=True)


def _centring(weights: Tensor, total: Map) -> tuple[Map, Map]:
    """`push` and `spread` for subtracting a weighted average."""

    def spread(v: Tensor) -> Tensor:
        own = weights.square() * v
        return (total(own) - own).clamp_min(0).addcmul(v, (1 - weights).square())

    return lambda d: d - total(weights * d), spread


def _apart(x: Random, p: Tensor, total: Map, weighted: bool) -> Tensor:
    """The variance of each logit about their average under `p`.

    A sketch pools its evidence over the classes. The likely ones move together more than the rest do, so
    with `weighted` each counts in that pool by its probability.
    """
    push, spread = _centring(p, total)
    if not (weighted and x.related):
        return x.mapped_var(push, spread)
    weights = p.clamp_min(_LEAST_WEIGHT)
    scale = weights.sqrt()
    return x.mapped_var(lambda d: scale * push(d), lambda v: weights * spread(v)) / weights


def _rivalry(x: Random, log_p: Tensor, log_softmax: Map, total: Map, careful: bool) -> tuple[Tensor, Tensor]:
    """Each class's weight among those that may win, and its variance about their average.

    Noise that all logits share makes no class a rival. Only the `careful` way leaves that out.
    """
    gaps = _apart(x, log_p.exp().nan_to_num(0), total, True) if careful else 2 * x.var
    # Under wide noise, a class that the mean makes unlikely is still a rival.
    p = log_softmax(log_p * (gaps.detach() / _WIDEST_FOR_WEIGHTS).clamp_min(1).rsqrt()).exp().nan_to_num(0)
    return p, _apart(x, p, total, careful)


def _temperature(p: Tensor, var: Tensor, total: Map) -> Tensor:
    """What brings the variances of the logits that may win down to what the grid can take, or 1."""
    shares = p * var
    typical = (total(shares * var) / (total(shares) + TINY)).detach()
    return (typical / _WIDEST_FOR_THE_GRID).clamp_min(1).sqrt()


def _softmax_moments(x: Random, log_softmax: Map, total: Map, careful: bool, strength: float = 1) -> _Softmax:
    """`total` gives each entry the sum over its classes."""
    log_p = log_softmax(x.mean)
    # A row that is all masked has a mean of NaN, which the model may yet hide, and no slope.
    if x.first_order:
        return _Softmax(log_p.exp(), log_p.exp().nan_to_num(0), x.var, x.var, 1.0)
    p, apart = _rivalry(x, log_p, log_softmax, total, careful)
    rest = (1 - p).clamp_min(1e-3)
    # Under very wide noise the softmax is all but an argmax, which no temperature changes.
    temperature = _temperature(p, var := scaled(apart, strength), total)
    log_p, var = log_softmax(log_p / temperature), var / temperature.square()
    gap_var, shares = var / rest.square(), p * var
    lift = ((total(shares) - shares) / rest).addcmul(p.square(), gap_var, value=-1)
    others = (1 - log_p.exp()).clamp_min(1e-30).log()
    gap = log_p.clamp_min(-60) - others - (lift.clamp_min(0) / 2).log1p()
    on_grid = partial(gaussian.integrated, torch.sigmoid, points=_GAP_POINTS, one_signed=False)
    # The closed form is less exact in the far tail, where many classes together have much of the weight.
    chance, slope, fresh = (on_grid if careful else gaussian.logistic)(gap, gap_var)
    possible = log_p > -60
    whole = total(counted := chance * possible)
    mean = counted / whole
    damping = ((slope + 1e-6) / (chance.addcmul(chance, chance, value=-1) + 1e-6)).clamp(0, 1) / temperature
    # A sigmoid's variance is p (1 − p) less its mean slope, so this is what the temperature took.
    fresh = (fresh.addcmul(slope, 1 - temperature.reciprocal()) / whole.square()).where(possible, 0)
    return _Softmax(mean, (mean * damping).nan_to_num(0), fresh, apart, temperature)


def _tempered(x: Random, log_softmax: Map, total: Map) -> Linearization:
    """Noise flattens a softmax much as a temperature does."""
    log_p = log_softmax(x.mean)
    cooling = (1 + _FLATTENING * total(log_p.exp().nan_to_num(0) * x.var)).rsqrt()
    mean = log_softmax(finite(log_p) * cooling).exp()
    push, spread = _centring(weights := mean.nan_to_num(0), total)
    slope = weights * cooling
    return Linearization(mean, lambda d: slope * push(d), lambda v: slope.square() * spread(v))


def _shares(x: Random, axis: int, log_softmax: Map, total: Map) -> Step:
    def linearize() -> Linearization:
        if x.rough:
            return _tempered(x, log_softmax, total)
        many = isinstance(size := x.shape[axis], int) and size >= _MANY_CLASSES
        mean, slope, fresh, *_ = _softmax_moments(x, log_softmax, total, careful=many)
        push, spread = _centring(slope / (total(slope) + TINY), total)
        return Linearization(
            mean, symmetric(lambda d: slope * push(d)), lambda v: slope.square() * spread(v), fresh
        )

    return Step("nonlinear", [aligned(x, [axis])], linearize, grid_points=_GAP_POINTS)


@rule(aten.softmax.int, aten._softmax.default, aten._safe_softmax.default)
def _softmax(x: Random, dim: int, *_: Any, **__: Any) -> Step:
    axis = x.axis(dim)
    return _shares(x, axis, lambda t: t.log_softmax(axis), _summing(axis))


def _within_groups(index: Tensor, axis: int, groups: int) -> tuple[Map, Map]:
    """The log-softmax and the total, over the entries along `axis` that have the same index."""
    within = Groups(axis, index, groups)

    def total(t: Tensor) -> Tensor:
        return within.each(within.total(t))

    def log_softmax(t: Tensor) -> Tensor:
        below = t - within.each(within.top(t.detach()))
        return below - total(below.exp()).log()

    return log_softmax, total


@torch.library.custom_op("avp_fx::group_softmax", mutates_args=())
def group_softmax(x: Tensor, index: Tensor, axis: int, groups: int) -> Tensor:
    return _within_groups(index, axis, groups)[0](x).exp().contiguous()


group_softmax.register_fake(lambda x, *_: x.new_empty(x.shape))
rule(group_softmax)(lambda x, index, axis, groups: _shares(x, axis, *_within_groups(index, axis, groups)))


def _logsumexp_moments(x: Random, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    # The mean gains half the Hessian's trace against the noise, integrated as the noise is turned up.
    classes = partial(torch.log_softmax, dim=axis), _summing(axis)
    partway = _softmax_moments(x, *classes, careful=True, strength=0.35)
    gains = partway.slope * partway.apart / 2
    plain = (x.mean / partway.temperature).logsumexp(axis, keepdim=True) * partway.temperature
    mean = plain + gains.sum(axis, keepdim=True)
    return mean, _softmax_moments(x, *classes, careful=True).mean, 2 * gains.square().sum(axis, keepdim=True)


@rule(aten.log_softmax.int, aten._log_softmax.default)
def _log_softmax(x: Random, dim: int, *_: Any, **__: Any) -> Step:
    axis = x.axis(dim)

    def linearize() -> Linearization:
        total, weights, fresh = _logsumexp_moments(x, axis)
        return Linearization(x.mean - total, *_centring(weights, _summing(axis)), fresh.expand_as(weights))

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
