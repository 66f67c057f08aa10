"""Order statistics: sorted values, top k, medians and running maxima.

The value of rank k is below t if more than k entries are. That count is a sum of coins, whose first three
cumulants give its distribution. An entry's slope is its chance of holding the rank.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from avp_fx.core import gaussian
from avp_fx.core.numerics import TINY, finite, root
from avp_fx.estimators.linearization import Linearization
from avp_fx.rules.grouped import REACH, Groups
from avp_fx.rules.registry import aten, decomposition, rule
from avp_fx.rules.step import Random, Step, aligned, randoms

_CELLS = 16


def _exceeds(chances: Tensor, count: Tensor) -> Tensor:
    """The probability that more than `count` of some coins come up."""
    var = chances * (1 - chances)
    std, third = var.sum(-1).clamp_min(1e-12).sqrt(), (var * (1 - 2 * chances)).sum(-1)
    z = gaussian.standardised(chances.sum(-1) - count - 0.5, std)
    skew = third / (6 * std.clamp_min(0.8) ** 3)
    return gaussian.cumulative(z + skew * (z.square().clamp_max(9) - 1))


def _rank_moments(mean: Tensor, var: Tensor, keep: Tensor | None, ranks: Tensor) -> tuple[Tensor, ...]:
    """For independent entries along the last axis: each rank's mean and variance, and who holds it."""
    centre = mean.sort().values[..., ranks]
    mean, std, origin = finite(mean), root(var), finite(centre)
    reach = REACH * std + 4 * torch.finfo(mean.dtype).eps * mean.abs()
    least, most = mean - reach, mean + reach
    if keep is not None:
        least, most = least.where(keep == 1, least.clamp_max(0)), most.where(keep == 1, most.clamp_min(0))
    low, high = (bound.sort().values[..., ranks] - origin for bound in (least, most))
    gap = mean[..., None, :] - origin[..., None]
    places = torch.arange(_CELLS + 1, dtype=mean.dtype, device=mean.device).reshape(-1, *[1] * low.ndim)
    # The earlier rounds find where the mass is.
    for _ in range(2 if keep is None else 3):
        edges = torch.lerp(low, high, places / _CELLS)
        passed = (edges >= -origin).to(mean.dtype)
        below = kept = gaussian.cumulative(gaussian.standardised(edges[..., None] - gap, std[..., None, :]))
        if keep is not None:
            kept = keep[..., None, :] * kept
            below = kept + (1 - keep[..., None, :]) * passed[..., None]
        # Where few coins are in doubt, these two bounds are better than the cumulants.
        at_most, at_least = (below * (gap >= 0)).sum(-1), 1 - ((1 - below) * (gap <= 0)).sum(-1)
        reached = _exceeds(below, ranks).minimum(at_most).maximum(at_least)
        # What lies beyond the grid counts as on its ends.
        mass = torch.cat([reached[:1], reached[1:] - reached[:-1], 1 - reached[-1:]]).clamp_min(0)
        mass = mass / mass.sum(0)
        points = torch.cat([edges[:1], (edges[1:] + edges[:-1]) / 2, edges[-1:]])
        shift, width = (mass * points).sum(0), (high - low) / _CELLS
        scatter = (mass * (points - shift).square()).sum(0)
        span = 4.5 * root(scatter) + width / 2
        low, high = low.maximum(shift - span), high.minimum(shift + span)
    claims = kept.diff(dim=0)
    # The dropped entries' step at zero takes its part of the mass, and gives no slope.
    at_zero = 0 if keep is None else (1 - keep).sum(-1, True) * passed.diff(dim=0)
    wins = (claims * (mass[1:-1] / (claims.abs().sum(-1) + at_zero).clamp_min(1e-12))[..., None]).sum(0)
    return centre + shift, scatter - width.square() / 12, wins


@torch.library.custom_op("avp_fx::common_part", mutates_args=())
def common_part(x: Tensor) -> Tensor:
    """A standard variable, uncorrelated with `x`, for what its top values along the last axis share."""
    return torch.randn_like(x[..., :1])


common_part.register_fake(lambda x: x.new_empty(*x.shape[:-1], 1))


@rule(common_part)
def _common_part(x: Random) -> Step:
    def nothing(t: Tensor) -> Tensor:
        return t[..., :1] * 0

    def linearize() -> Linearization:
        zeros = torch.zeros_like(x.mean[..., :1])
        return Linearization(zeros, nothing, nothing, zeros + 1)

    return Step("nonlinear", [aligned(x, [-1], summed=())], linearize)


@torch.library.custom_op("avp_fx::ranked", mutates_args=())
def ranked(
    dropped: Tensor | None, x: Tensor, keep: Tensor | None, common: Tensor | None, first: int, count: int
) -> Tensor:
    """`count` of the values along the last axis, in falling order, from the `first`.

    They are those of `x`, or of `x` after dropout at the rate 1 − `keep`, whose masks `dropped` holds.
    """
    values = (x if dropped is None else dropped).sort(descending=True).values
    return values.narrow(-1, first, count).contiguous()


ranked.register_fake(lambda dropped, x, keep, common, first, count: x.new_empty(*x.shape[:-1], count))
RANKED = torch.ops.avp_fx.ranked.default


@rule(ranked)
def _ranked(dropped: Any, x: Any, keep: Any, common: Any, first: int, count: int) -> Step:
    operands = randoms(dropped, x, common)

    def linearize() -> Linearization:
        like, length = operands[0].mean, x.shape[-1]
        ranks = length - 1 - torch.arange(first, first + count, device=like.device)
        source, rate = (operands[0], None) if operands[0].known.is_certain else (x, keep)
        values: Any = source
        var = like.new_zeros(())
        if isinstance(source, Random):
            values, var = source.mean, Groups(-1).unshared_var(source, like.new_ones(()) / length)
        scale: Any = 1 if rate is None else rate.to(like.dtype).clamp_min(1e-12).reciprocal()
        values, var = (values * scale).expand_as(like), (var * scale**2).expand_as(like)
        mean, total, wins = _rank_moments(values, var, None if rate is None else 1 / scale, ranks)
        fresh = (total - (wins.square() * var[..., None, :]).sum(-1)).clamp_min(0)
        loading = like.new_zeros(())
        if common is not None:
            shared = _shared_fraction(values - mean[..., -1:], var, 1 / scale, -mean[..., -1:], fresh)
            loading, fresh = root(shared * fresh), (1 - shared) * fresh

        def mapped(power: int, *parts: Tensor) -> Tensor:
            total = parts[-1 if common else 0][..., :1] * loading**power
            if not isinstance(source, Random):
                return total.expand(*total.shape[:-1], count)
            part = parts[[operand is source for operand in operands].index(True)]
            return total + _weighted(wins**power, part * scale**power)

        return Linearization(mean, partial(mapped, 1), partial(mapped, 2), fresh)

    reads = [aligned(operand, [-1]) for operand in operands]
    return Step("nonlinear", reads, linearize, adds_operands=False, grid_points=4 * _CELLS)


def _weighted(weights: Tensor, t: Tensor) -> Tensor:
    """The leading axes become the columns of one product, so that the weights are not copied."""
    front, own = t.shape[: 1 - weights.ndim], t.shape[1 - weights.ndim :]
    columns = t.reshape(math.prod(front), *own).movedim(0, -1)
    return (weights @ columns).movedim(-1, 0).reshape(*front, *weights.shape[:-1])


def _shared_fraction(lead: Tensor, var: Tensor, keep: Any, zero: Tensor, fresh: Tensor) -> Tensor:
    """The correlation of the top values' fresh parts. Their sum varies as Σ relu(`lead` over the last)."""
    above, slope, left = gaussian.rectified(finite(lead.nan_to_num(0)), var)
    masks = keep * (1 - keep) * ((above - finite(zero).relu()).square() + slope.square() * var)
    whole, apart = (keep * left + masks).sum(-1, keepdim=True), fresh.sum(-1, keepdim=True)
    return ((whole - apart) / (root(fresh).sum(-1, keepdim=True).square() - apart).clamp_min(TINY)).clamp(
        0, 1
    )


decomposition(aten.median.default)(lambda x: x.reshape(-1).median(0).values)


@decomposition(aten.aminmax.default)
def _aminmax(x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    axes = [] if dim is None else [dim]
    return x.amin(axes, keepdim), x.amax(axes, keepdim)


@decomposition(aten.cummax.default)
def _cummax(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Each round doubles how far back an entry has looked."""
    values, length = x.clone(), int(x.shape[dim])
    for reach in (1 << power for power in range(max(0, length - 1).bit_length())):
        done, later = values.split([reach, length - reach], dim)
        values = torch.cat([done, later.maximum(values.narrow(dim, 0, length - reach))], dim)
    return values, x.cummax(dim).indices


@decomposition(aten.cummin.default)
def _cummin(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    values, indices = (-x).cummax(dim)
    return -values, indices
