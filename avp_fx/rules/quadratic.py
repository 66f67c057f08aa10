"""Sums of products of random entries: squared distances, dot products and cosines.

For close vectors nearly all the variance is of second order, and it depends on every correlation:

    Var Σ δaᵢ δbᵢ = tr(Σa Σb) + tr(Σab²) = Σₖₗ Gₖₗ (Gₖₗ + Gₗₖ),

where Gₖₗ is the dot product of a's column k with b's column l. Variables that share one of a sketch's r
columns add 2 (tr G)² / r to that.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from avp_fx.core import gaussian
from avp_fx.core.layout import Map
from avp_fx.core.numerics import diagonal_of, root
from avp_fx.estimators.linearization import Linearization
from avp_fx.rules.affine import broadcast_shape, scaled, weighted_along
from avp_fx.rules.product import on_lifted
from avp_fx.rules.registry import RULES, aten, decomposition, rule
from avp_fx.rules.standardising import normalise
from avp_fx.rules.step import Random, Step, aligned, lifted, with_defaults

# Where noise leaves less of a unit vector's mean than this, its length is no longer a small correction.
_LEAST_SQUARED_LENGTH = 0.5
# Of a Gaussian's variance of |δ|², what no estimate of the masks' cumulants may take away.
# Nor may one add more than its inverse.
_LEAST_SHARE = 0.05
# A larger floor under a norm shows in the result.
LARGEST_IDLE_FLOOR = 1e-6


@torch.library.custom_op("avp_fx::inner", mutates_args=())
def inner(a: Tensor, b: Tensor, axes: Sequence[int]) -> Tensor:
    return (a * b).sum(list(axes), keepdim=True)


@torch.library.custom_op("avp_fx::squared_length", mutates_args=())
def squared_length(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.square().sum(list(axes), keepdim=True)


@torch.library.custom_op("avp_fx::taxicab_length", mutates_args=())
def taxicab_length(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.abs().sum(list(axes), keepdim=True)


@torch.library.custom_op("avp_fx::cosines", mutates_args=())
def cosines(a: Tensor, b: Tensor) -> Tensor:
    """The matrix product of unit vectors."""
    return a @ b


@torch.library.custom_op("avp_fx::radial_factor", mutates_args=())
def radial_factor(unit: Tensor, axes: Sequence[int]) -> Tensor:
    """1. It stands for what a unit vector gains or loses along its mean, as its noise varies in size."""
    return torch.ones_like(unit.sum(list(axes), keepdim=True))


inner.register_fake(lambda a, b, axes: (a * b).sum(list(axes), keepdim=True))
cosines.register_fake(torch.matmul)
for _op in (squared_length, taxicab_length, radial_factor):
    _op.register_fake(lambda x, axes: x.sum(list(axes), keepdim=True))
RADIAL_FACTOR = torch.ops.avp_fx.radial_factor.default


def _fourth_order(a: Random, b: Random, gram: Map, own_terms: Tensor) -> Tensor:
    """`gram` gives G (..., k, l) from the two stacks of columns. Few columns can miss even `own_terms`."""
    paired = a.known.paired_columns(b.known) if a.related and not a.first_order else None
    if paired is None:
        return own_terms
    products = gram(*paired[:2])
    by_chance = (paired[2] * diagonal_of(products)).sum(-1).square()
    return torch.maximum((products * (products + products.mT)).sum((-2, -1)) - 2 * by_chance, own_terms)


def _second_order_variance(a: Random, b: Random, axes: list[int], covariance: Any, scale: Any = 1) -> Tensor:
    """Of Σ scale δa δb along `axes`."""

    def gram(first: Tensor, second: Tensor) -> Tensor:
        ends = list(range(-len(axes), 0))
        first, second = (x.movedim(axes, ends).flatten(ends[0]) for x in (scaled(first, scale), second))
        products = first.movedim(0, -2) @ second.movedim(0, -1)
        for axis in reversed(axes):
            products = products.unsqueeze(axis - 2)
        return products

    own = a.var * b.var if covariance is None else a.var * b.var + covariance.square()
    return _fourth_order(a, b, gram, scaled(own, scale * scale).sum(axes, keepdim=True))


@rule(inner)
def _inner(first: Random, second: Random, axes: Sequence[int]) -> Step:
    ndim, summed = len(broadcast_shape(first, second)), list(axes)

    def total(t: Tensor) -> Tensor:
        return t.sum(summed, keepdim=True)

    def linearize() -> Linearization:
        a, b = (x.moved(lifted(x, ndim)) for x in (first, second))
        covariance = a.covariance(b)
        linear = Linearization(
            total(a.mean * b.mean if covariance is None else a.mean * b.mean + covariance),
            lambda da, db: total(da * b.mean + a.mean * db),
            lambda va, vb: total(va * b.mean.square() + a.mean.square() * vb),
            _second_order_variance(a, b, summed, covariance),
        )
        return on_lifted(linear, [first, second], ndim)

    reads = [aligned(x, summed) for x in (first, second)]
    return Step("nonlinear", reads, linearize, bilinear=True, second_order=True)


def _squared_noise(x: Random, axes: list[int]) -> tuple[Tensor, Tensor]:
    """The regression of |δ|² on the mean · δ, which skewed masks cause, and the variance that it leaves."""

    def total(t: Tensor) -> Tensor:
        return t.sum(axes, keepdim=True)

    var, lean = _second_order_variance(x, x, axes, x.var), x.known.lean
    if lean is None or axes != [-1] or x.first_order:
        return torch.zeros_like(var), var
    # Where the operand's terms cancel, as in a vector's distance from itself, their cumulants do too.
    var = (var + total(lean.fourth)).clamp(var * _LEAST_SHARE, var / _LEAST_SHARE)
    along = root(x.mapped_var(lambda d: total(x.mean * d), lambda v: total(x.mean.square() * v)))
    most = root(var * (1 - _LEAST_SHARE))
    explained = (total(lean.third * x.mean) / along).clamp(-most, most)
    return explained / along, var - explained.square()


@rule(squared_length)
def _squared_length(x: Random, axes: Sequence[int]) -> Step:
    def linearize() -> Linearization:
        regression, fresh = _squared_noise(x, list(axes))
        mean = (x.mean.square() + x.var).sum(list(axes), keepdim=True)
        return Linearization(mean, *weighted_along((2 + regression) * x.mean, list(axes), True), fresh)

    return Step("nonlinear", [aligned(x, axes)], linearize, second_order=True)


@rule(taxicab_length)
def _taxicab_length(x: Random, axes: Sequence[int]) -> Step:
    """Near zero, |x| bends like a square, and the bends of correlated entries add up."""

    def total(t: Tensor) -> Tensor:
        return t.sum(list(axes), keepdim=True)

    def linearize() -> Linearization:
        mean, slope, fresh = gaussian.hinged(x.mean, x.var, -1, 1)
        std = root(x.var)
        bend = gaussian.density(gaussian.standardised(x.mean, std)) / std
        together = _second_order_variance(x, x, list(axes), x.var, bend) - total(2 * (bend * x.var).square())
        fresh = total(fresh) + together.clamp_min(0)
        return Linearization(total(mean), *weighted_along(slope, list(axes), True), fresh)

    return Step("nonlinear", [aligned(x, axes)], linearize, second_order=True)


@rule(cosines)
def _cosines(a: Random, b: Random) -> Step:
    step = RULES[aten.matmul.default](a, b)

    def gram(first: Tensor, second: Tensor) -> Tensor:
        return torch.einsum("k...nd,l...dm->...nmkl", first, second)

    def linearize() -> Linearization:
        plain: Any = step.linearize()
        return replace(plain, fresh=_fourth_order(a, b, gram, plain.fresh))

    return replace(step, linearize=linearize, second_order=True)


@rule(radial_factor)
def _radial_factor(unit: Random, axes: Sequence[int]) -> Step:
    """R² + |δ|² = 1, for the part R along the mean. So δR / R = −δ(|δ|²) / 2R²."""

    def linearize() -> Linearization:
        length = unit.mean.square().sum(list(axes), keepdim=True).clamp_min(_LEAST_SQUARED_LENGTH)
        regression, fresh = _squared_noise(unit, list(axes))
        maps = weighted_along(unit.mean * (regression / length / -2), list(axes), True)
        return Linearization(torch.ones_like(length), *maps, fresh / (2 * length).square())

    return Step("nonlinear", [aligned(unit, axes)], linearize, second_order=True)


def unit_vector(x: Tensor, axes: Sequence[int], floor: float) -> Tensor:
    """x over its length, or over a tiny `floor` where that is more."""
    count = math.prod(int(x.shape[axis]) for axis in axes)
    unit = normalise(x, axes, max(floor**2 / count, 1e-30), False) * count**-0.5
    return unit * radial_factor(unit, axes)


@decomposition(aten.cdist.default)
def _distances(a: Tensor, b: Tensor, *settings: Any) -> Tensor:
    order, *_ = with_defaults(settings, 2.0)
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), order, -1)


@decomposition(aten.pdist.default)
def _distances_within(x: Tensor, p: float = 2.0) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1, device=x.device).unbind()
    return torch.linalg.vector_norm(x.index_select(0, first) - x.index_select(0, second), p, -1)


def cosine(a: Tensor, b: Tensor, dim: int = 1, eps: float = 1e-8) -> Any:
    axis = dim % max(a.ndim, b.ndim, 1) - max(a.ndim, b.ndim)
    if eps > LARGEST_IDLE_FLOOR or -axis > min(a.ndim, b.ndim) or not axis or a.shape[axis] != b.shape[axis]:
        return NotImplemented
    first, second = (x / torch.linalg.vector_norm(x, 2, axis, True).clamp_min(eps) for x in (a, b))
    return (first * second).sum(axis)
