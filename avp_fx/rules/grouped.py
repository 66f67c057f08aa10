"""The maximum of a group of any size, by quadrature over a threshold t.

For independent entries, P(max ≤ t) = Π Fᵢ(t). An entry that is kept with probability k has
Fᵢ(t) = (1 − k)·[t ≥ 0] + k Φ((t − mᵢ/k) / (sᵢ/k)), so no Gaussian is fitted to a dropped value. The mass
between two thresholds goes to the entries in proportion to Δ log Fᵢ, and an entry's chance of winning is its
slope. Noise that a group shares moves its maximum and decides no winner, so s leaves that noise out.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.core import gaussian
from avp_fx.core.layout import Map
from avp_fx.core.numerics import FAR, TINY, finite, root
from avp_fx.estimators.linearization import Linearization
from avp_fx.rules.noise import odds
from avp_fx.rules.registry import rule
from avp_fx.rules.step import Random, Step, aligned, randoms, require_fixed

_CELLS, _CELLS_WITH_MASKS = 12, 20
REACH = 5.0
"""In deviations: no entry strays further."""


@dataclass(frozen=True)
class Groups:
    """Entries along `axis` belong to the one of `count` groups that `index` names; without it, to one."""

    axis: int
    index: Tensor | None = None
    count: int = 1

    def _blank(self, t: Tensor, fill: float) -> Tensor:
        shape = list(t.shape)
        shape[self.axis] = self.count
        return t.new_full(shape, fill)

    def total(self, t: Tensor) -> Tensor:
        if self.index is None:
            return t.sum(self.axis, keepdim=True)
        return self._blank(t, 0).scatter_add(self.axis, self.index.expand(t.shape), t)

    def top(self, t: Tensor) -> Tensor:
        if self.index is None:
            return t.amax(self.axis, keepdim=True)
        return self._blank(t, -math.inf).scatter_reduce(self.axis, self.index.expand(t.shape), t, "amax")

    def each(self, t: Tensor) -> Tensor:
        """Each entry's copy of its group's value."""
        if self.index is None:
            return t
        return t.gather(self.axis, self.index.expand(*t.shape[: -self.index.ndim], *self.index.shape))

    def with_one_more_in_each(self) -> "Groups":
        if self.index is None:
            return self
        numbers = torch.arange(self.count, device=self.index.device).reshape(-1, *[1] * (-1 - self.axis))
        added = numbers.expand(self._blank(self.index, 0).shape)
        return Groups(self.axis, torch.cat([self.index, added], self.axis), self.count)

    def unshared_var(self, x: Random, weights: Tensor) -> Tensor:
        """The variances that independent entries would need, to vary as `x` does about a weighted average."""

        def spread(v: Tensor) -> Tensor:
            own = weights.square() * v
            return v * (1 - weights).square() + (self.each(self.total(own)) - own).clamp_min(0)

        if x.first_order or not x.related:
            return x.var
        apart = x.mapped_var(lambda d: d - self.each(self.total(weights * d)), spread)
        # One ratio for a group: a maximum would pick out the entries that a sketch has overrated.
        rounding = (1e-6 * x.var).clamp_min(TINY)
        found, if_independent = (self.total(weights * (v + rounding)) for v in (apart, spread(x.var)))
        return x.var * self.each(found / if_independent.clamp_min(TINY))


class _Grid(NamedTuple):
    """Thresholds scale·sinh(u) for evenly spaced u: dense at zero, and ever sparser away from it."""

    scale: Tensor
    first: Tensor
    last: Tensor
    cells: int

    def at(self, place: Tensor) -> Tensor:
        u = torch.lerp(self.first, self.last, place / self.cells)
        return self.scale * u.sinh()

    def cell_of(self, t: Tensor) -> Tensor:
        share = ((t / self.scale).asinh() - self.first) / (self.last - self.first).clamp_min(TINY)
        return (share * self.cells).floor().clamp(0, self.cells - 1)

    def powers(self, cell: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The t and t² that a smooth density's mass in a cell counts for (Sheppard), and the cell's width."""
        low, middle, high = (self.at(cell + step) for step in (0, 0.5, 1))
        return (8 * middle - low - high) / 6, (8 * middle**2 - low**2 - high**2) / 6, high - low


class _Contest(NamedTuple):
    mean: Tensor
    var: Tensor
    wins: Tensor
    """The chance that an entry is kept, and is the largest."""
    stake: Tensor
    """How much the maximum gains, on average, if the entry is kept and not dropped."""


def masked_sum_shape(product: Map, x: Tensor, keep: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The skewness and the excess kurtosis of `product(dropout(x), weight)`."""
    spread, lean = keep * (1 - keep), 1 - 2 * keep
    unit = x / keep.clamp_min(1e-12)
    factors = spread, spread * lean, spread * (1 - 6 * spread)
    var, third, fourth = (product(unit**n * factor, weight**n) for n, factor in enumerate(factors, 2))
    var = var.clamp_min(TINY**0.5)
    return (third / var**1.5).nan_to_num(0, 0, 0), (fourth / var**2).nan_to_num(0, 0, 0)


def _two_humps(skew: Tensor, excess: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A Gaussian plus one coin, of this shape: the two centres, the weight of the upper, and their width.

    The coin's share r of the variance solves 2r³ + excess·r = skew².
    """
    share = torch.ones_like(skew)
    for _ in range(6):
        share = (4 * share**3 + skew.square()) / (6 * share.square() + excess).clamp_min(1e-3)
    share = share.clamp(1e-3, 0.9)
    lean = (skew / share**1.5).clamp(-3, 3) / 2
    reach = (lean.square() + 1).sqrt()
    return (
        (lean - reach) * share.sqrt(),
        (lean + reach) * share.sqrt(),
        (1 - lean / reach) / 2,
        (1 - share).sqrt(),
    )


def _contest(
    mean: Tensor, var: Tensor, shape: Sequence[Tensor], keep: Tensor | None, groups: Groups, zeros_count: bool
) -> _Contest:
    """`mean` and `var` are those of the kept values. Unless `zeros_count`, a dropped entry is absent."""
    std, likely = root(var), mean
    if keep is not None and zeros_count:
        likely = torch.where(keep < 1, mean.clamp_min(0), mean)
    anchor = groups.top(likely)
    # From here on, values are measured from the anchor.
    origin = groups.each(anchor)
    gap, zero = finite(torch.where(mean == origin, 0, mean - origin)), finite(-anchor)
    least, most = gap - REACH * std, gap + REACH * std
    if keep is not None:
        least = least.where(keep == 1, least.minimum(groups.each(zero)) if zeros_count else -FAR)
    # With a margin, since rounding can swallow a deviation that is small beside its gap.
    low, high = groups.top(least) * 1.001, groups.top(most).clamp_min(0)

    centres, steepness = [gap], 0.5**0.5 / std
    if shape:
        *humps, upper, narrowing = _two_humps(*shape)
        centres, steepness = [gap + std * hump for hump in humps], steepness / narrowing

    def below(t: Tensor, if_dropped: Any) -> Tensor:
        """Fᵢ(t), given whether a dropped entry counts as below t."""
        sides = [torch.erf(((groups.each(t) - x) * steepness).clamp(-4, 4)) for x in centres]
        under = (sides[0].lerp(sides[1], upper) if shape else sides[0]) + 1
        if keep is None:
            return (under / 2).clamp_min(TINY)
        return torch.addcmul(((1 - keep) * if_dropped).clamp_min(TINY), under, keep / 2)

    def together(logs: Tensor) -> Tensor:
        return logs.clamp_min(-80).exp()

    # In a large group, some entry is sure to pass the anchor.
    low = low * (groups.total(below(torch.zeros_like(low), 1).log()) > -16)
    scale = (high / 2).maximum(low / -100).clamp_min(TINY**0.5)
    count = _CELLS if keep is None and not shape else _CELLS_WITH_MASKS
    grid = _Grid(scale, (low / scale).asinh(), (high / scale).asinh(), count)
    places = torch.arange(count + 1, dtype=mean.dtype, device=mean.device).reshape(-1, *[1] * mean.ndim)
    edges = grid.at(places)
    passed = (edges > zero).to(mean.dtype)
    if_dropped = groups.each(passed) if zeros_count else 1
    own = below(edges, if_dropped)
    logs = own.log()
    totals = groups.total(logs)
    whole, at_zero = together(totals), torch.zeros_like(zero)
    if zeros_count:
        # The dropped entries' step at zero is no entry's to claim.
        after, before = below(zero, 1).log(), below(zero, 0).log()
        at_zero = together(groups.total(after)) - together(groups.total(before))
        logs, totals = logs - (after - before) * if_dropped, totals - groups.total(after - before) * passed
    mass = (whole - at_zero * passed).diff(dim=0)
    # Σ share · Δ log Fᵢ, by parts.
    share = (mass / totals.diff(dim=0).clamp_min(1e-12)).clamp(0, 1)
    by_edge = -F.pad(share, [0, 0] * mean.ndim + [1, 1]).diff(dim=0)
    wins = (logs * groups.each(by_edge)).sum(0).clamp_min(0)

    # An entry that is narrow beside its cell lies where its mean is, and not in the cell's middle.
    cells = _Grid(groups.each(scale), groups.each(grid.first), groups.each(grid.last), count)
    gap = gap.maximum(groups.each(low))
    counted, counted_square, width = cells.powers(cells.cell_of(gap))
    narrow = wins * (std / width.clamp_min(TINY**0.5)).clamp_max(2).square().mul(-2 * math.pi**2).exp()
    values, squares, widths = grid.powers(places[:-1])
    first = (mass * values).sum(0) + at_zero * zero + groups.total(narrow * (gap - counted))
    second = (mass * squares).sum(0) + at_zero * zero.square()
    second = second + groups.total(narrow * (gap.square() + var - counted_square))

    stake = torch.zeros_like(wins)
    if keep is not None:
        spans = torch.cat([widths[:1], widths[1:] + widths[:-1], widths[-1:]]) / 2
        weights = whole * spans
        without_it = (groups.each(weights * passed if zeros_count else weights) / own).sum(0)
        stake = (without_it - groups.each(weights.sum(0))) / keep
    return _Contest(anchor + first, (second - first.square()).clamp_min(0), wins, stake)


@torch.library.custom_op("avp_fx::group_max", mutates_args=())
def group_max(
    dropped: Tensor | None,
    x: Tensor,
    keep: Tensor | None,
    index: Tensor | None,
    floor: Tensor,
    axis: int,
    side: int,
    shape: Sequence[Tensor],
) -> Tensor:
    """The larger of `floor` and each group's maximum of `x`, or of `x` after dropout at the rate 1 − `keep`.

    `dropped` holds the masks: it is that dropout of `x`, or of side·relu(side·x) if `side` is ±1. With a
    `side` of 1, `floor` is at least zero. `shape` is empty, or holds the skewness and excess kurtosis of `x`.
    """
    groups = Groups(axis, index, floor.shape[axis])
    return groups.top(x if dropped is None else dropped).maximum(floor).contiguous()


group_max.register_fake(lambda dropped, x, keep, index, floor, *_: floor.new_empty(floor.shape))
GROUP_MAX = torch.ops.avp_fx.group_max.default


@rule(group_max)
def _group_max(dropped: Any, x: Any, keep: Any, index: Any, floor: Tensor, axis: int, *facts: Any) -> Step:
    require_fixed(probability=keep, index=index)
    groups, operands = Groups(axis, index, floor.shape[axis]), randoms(dropped, x)

    def linearize() -> Linearization:
        if operands[0].known.is_certain:
            top = groups.top(operands[0].mean).maximum(floor)
            return Linearization(top, *_of_winners(groups, operands, top))
        rate = None if keep is None else keep.to(floor.dtype).clamp_min(1e-12)
        return _linearized(dropped, x, rate, groups, floor, *facts)

    reads = [aligned(operand, [axis]) for operand in operands]
    return Step("nonlinear", reads, linearize, adds_operands=False, grid_points=2 * _CELLS)


def _of_winners(groups: Groups, operands: list[Random], top: Tensor) -> tuple[Map, Map]:
    wins = (operands[0].mean == groups.each(top)).to(top.dtype)
    wins = wins / groups.each(groups.total(wins)).clamp_min(1)
    return lambda d, *_: groups.total(wins * d), lambda v, *_: groups.total(wins.square() * v)


def _rivals(x: Any, groups: Groups) -> tuple[Tensor, Tensor, Tensor]:
    """The entries' means, their variances without the noise that a group shares, and that noise's."""
    if not isinstance(x, Random):
        return x[None], torch.zeros_like(x[None]), torch.zeros_like(x[None])
    mean = finite(x.mean)
    behind = (groups.each(groups.top(mean)) - mean) / groups.each(root(2 * groups.top(x.var).clamp_min(0)))
    weights = behind.clamp_max(8).square().mul(-0.5).exp()
    weights = weights / groups.each(groups.total(weights))
    own = groups.unshared_var(x, weights)
    return x.mean, own, weights * (x.var - own)


def _linearized(
    dropped: Any, x: Any, keep: Any, groups: Groups, floor: Tensor, side: int, shape: Sequence[Tensor]
) -> Linearization:
    mean, var, shared = _rivals(x, groups)
    cases, axis = (dropped or x).mean.shape[0], groups.axis
    scale = 1 if keep is None else keep.reciprocal()

    def joined(entries: Tensor, last: Tensor) -> Tensor:
        return torch.cat([entries.expand(cases, *x.shape), last.expand(cases, *floor.shape)], axis)

    # The floor is one more entry. Seen from the group, it moves by the noise that the group shares.
    floor_var = groups.total(shared * scale**2).clamp_min(0)
    variances = joined(var * scale**2, floor_var)
    keeps = None if keep is None else joined(keep, torch.ones_like(floor))
    shape = [joined(cumulant, torch.zeros_like(floor)) for cumulant in shape]
    everyone = groups.with_one_more_in_each()
    contest = _contest(
        joined(mean * scale, floor), variances, shape, keeps, everyone, keep is not None and side != 1
    )
    linear = everyone.total(contest.wins.square() * variances)
    fresh = (contest.var - linear).clamp_min(0)
    slope = contest.wins.narrow(axis, 0, x.shape[axis]) * scale
    if shape:
        # An entry that is bounded above varies less while it wins than it does overall.
        slope = slope * groups.each(root(contest.var.clamp_min(TINY) / linear.clamp_min(TINY)).clamp_max(1))
    if dropped is None:
        maps = lambda d: groups.total(slope * d), lambda v: groups.total(slope.square() * v)
        return Linearization(contest.mean, *maps, fresh)

    # The regression on what dropout adds keeps the correlation with other readers of the same masks.
    value, whole = finite(mean), x.var if isinstance(x, Random) else var
    passes: Any = 1
    added: Any = 0
    if side:
        value, passes, added = gaussian.rectified(side * value, whole)
        value = side * value
    added = added + odds(keep) * (value.square() + passes**2 * whole + added)
    response = (1 - keep) * value * contest.stake.narrow(axis, 0, x.shape[axis]) / added.clamp_min(TINY)
    explained = groups.total(response.square() * added)
    response = response * groups.each(root(fresh.minimum(explained) / explained.clamp_min(TINY)))
    expected = contest.mean + groups.total(response * (finite(dropped.mean) - value))
    fresh = (fresh - explained).clamp_min(0)
    if not isinstance(x, Random):
        maps = lambda d: groups.total(response * d), lambda v: groups.total(response.square() * v)
        return Linearization(expected, *maps, fresh)
    direct = slope - response * passes

    def spread(of_dropped: Tensor, of_x: Tensor) -> Tensor:
        return groups.total(response**2 * (of_dropped - passes**2 * of_x).clamp_min(0) + slope**2 * of_x)

    return Linearization(expected, lambda dd, dx: groups.total(response * dd + direct * dx), spread, fresh)
