"""Maxima, and what is built from them: pooling, and unpooling to a winner that is itself random.

The maximum of two Gaussians has closed-form moments (Clark 1961). Wider maxima are trees of it.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.core import gaussian
from avp_fx.core.numerics import TINY, root
from avp_fx.estimators.linearization import Linearization
from avp_fx.rules.activations import step
from avp_fx.rules.affine import broadcast_shape, reduced_axes, weighted_along
from avp_fx.rules.movement import without
from avp_fx.rules.noise import odds
from avp_fx.rules.pointwise import matched
from avp_fx.rules.product import on_lifted, two_slopes
from avp_fx.rules.registry import aten, decomposition, rule
from avp_fx.rules.resampling import per_axis
from avp_fx.rules.step import Random, Refusal, Step, aligned, lifted, randoms, with_defaults

MAX_POOLS: dict[Any, int] = {getattr(aten, f"max_pool{space}d").default: space for space in (1, 2, 3)}


def _variance_of_difference(a: Random, b: Random, covariance: Tensor | None) -> Tensor:
    return a.var + b.var if covariance is None else (a.var + b.var - 2 * covariance).clamp_min(0)


@rule(aten.maximum.default)
def _maximum(first: Any, second: Any) -> Step:
    if not isinstance(first, Random) or not isinstance(second, Random):
        x, floor = (first, second) if isinstance(first, Random) else (second, first)

        def match(mean: Tensor, var: Tensor) -> gaussian.Matched:
            gap = (mean - floor).nan_to_num(math.nan)
            above, slope, fresh = gaussian.rectified(gap, var)
            return torch.maximum(mean, floor) + (above - gap.relu()), slope, fresh

        return matched(x, match, floor)
    ndim = len(broadcast_shape(first, second))

    def linearize() -> Linearization:
        a, b = (x.moved(lifted(x, ndim)) for x in (first, second))
        covariance = a.covariance(b)
        gap = torch.where(a.mean == b.mean, 0, a.mean - b.mean).nan_to_num(math.nan)
        above, wins, fresh = gaussian.rectified(gap, _variance_of_difference(a, b, covariance))
        mean = torch.maximum(a.mean, b.mean) + (above - gap.relu())
        slopes = two_slopes(a, b, (wins, 1 - wins), covariance)
        return on_lifted(Linearization(mean, *slopes, fresh), [first, second], ndim)

    return Step("nonlinear", [aligned(first), aligned(second)], linearize, adds_operands=first.first_order)


decomposition(aten.minimum.default)(lambda a, b: -torch.maximum(-a, -b))
decomposition(aten.clamp_min.Tensor)(torch.maximum)
decomposition(aten.clamp_max.Tensor)(torch.minimum)


@decomposition(aten.clamp.Tensor)
def _clamp(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    floored = x if min is None else torch.maximum(x, min)
    return floored if max is None else torch.minimum(floored, max)


def _tournament(entrants: Sequence[Tensor]) -> Tensor:
    half = len(entrants) // 2
    return torch.maximum(_tournament(entrants[:half]), _tournament(entrants[half:])) if half else entrants[0]


def paired(x: Tensor, axis: int) -> Tensor:
    """One round of a tournament. Neighbours meet first: they are the most alike."""
    if (size := int(x.shape[axis])) == 1:
        return x
    pairs = torch.maximum(*(aten.slice.Tensor(x, axis, odd, size - size % 2, 2) for odd in (0, 1)))
    return torch.cat([pairs, aten.slice.Tensor(x, axis, size - 1, size)], axis) if size % 2 else pairs


@decomposition(aten.amax.default, aten.max.default)
def _amax(x: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Tensor:
    axes = reduced_axes(x, dim)
    for axis in axes:
        while x.shape[axis] > 1:
            x = paired(x, axis)
    return x.clone() if keepdim else x.squeeze(axes)


decomposition(aten.amin.default, aten.min.default)(lambda x, dim=(), keepdim=False: -(-x).amax(dim, keepdim))
decomposition(aten.max.dim)(lambda x, dim, keepdim=False: (x.amax(dim, keepdim), x.argmax(dim, keepdim)))
decomposition(aten.min.dim)(lambda x, dim, keepdim=False: (x.amin(dim, keepdim), x.argmin(dim, keepdim)))


def _window(space: int, kernel: Any, *settings: Any) -> list[Any]:
    """A pool's kernel, stride, padding and dilation for each axis, and its `ceil_mode`."""
    stride, padding, dilation, ceil_mode = with_defaults(settings, (), 0, 1, False)
    return [*(per_axis(sizes, space) for sizes in (kernel, stride or kernel, padding, dilation)), ceil_mode]


def _windows(space: int, kernel: Any, *window: Any) -> list[Callable[[Tensor], list[Tensor]]]:
    """For each pooled axis, a function that lists the slices that meet in a window."""

    def taps(axis: int, size: int, jump: int, pad: int, gap: int, x: Tensor) -> list[Tensor]:
        length, reach = x.shape[axis], gap * (size - 1) + 1
        count = (length + 2 * pad - reach + (jump - 1) * ceil_mode) // jump + 1
        if ceil_mode and (count - 1) * jump >= length + pad:
            count -= 1
        if pad or ceil_mode:
            x = F.pad(x, [0, 0] * (-1 - axis) + [pad, pad + jump], value=torch.finfo(x.dtype).min / 4)
        span = (count - 1) * jump + 1
        return [aten.slice.Tensor(x, axis, tap * gap, tap * gap + span, jump) for tap in range(size)]

    *sizes, ceil_mode = _window(space, kernel, *window)
    settings = zip(*sizes, strict=True)
    return [partial(taps, axis, *setting) for axis, setting in enumerate(settings, -space)]


def _entrants(x: Tensor, space: int, *window: Any) -> list[Tensor]:
    """One tensor for each position in the window, in reading order."""
    entrants = [x]
    for taps in _windows(space, *window):
        entrants = [tap for entrant in entrants for tap in taps(entrant)]
    return entrants


def _max_pool(space: int, x: Tensor, *window: Any) -> Tensor:
    for taps in reversed(_windows(space, *window)):
        x = _tournament(taps(x))
    return x


@torch.library.custom_op("avp_fx::winners", mutates_args=())
def winners(x: Tensor, pooled: Tensor, kernel: Sequence[int], tiles: bool) -> Tensor:
    """Stands for a max-pool's random indices until an unpooling takes them. `tiles`: no overlap or gap."""
    raise NotImplementedError("only the passes read this operator")


winners.register_fake(lambda x, pooled, *_: pooled.new_empty(pooled.shape, dtype=torch.long))
WINNERS = torch.ops.avp_fx.winners.default


def _with_indices(pool: Any, x: Tensor, *window: Any) -> Any:
    kernel, stride, padding, dilation, ceil_mode = _window(MAX_POOLS[pool], *window)
    pooled = pool(x, kernel, stride, padding, dilation, ceil_mode)
    tiles = kernel == stride and not any(padding) and set(dilation) == {1} and not ceil_mode
    return pooled, winners(x, pooled, kernel, tiles)


def _adaptive_max_pool(x: Tensor, size: Sequence[int]) -> Any:
    given = [int(length) for length in x.shape[-len(size) :]]
    if math.prod(size) > 1 and not any(n % m for n, m in zip(given, size, strict=True)):
        kernel = [n // m for n, m in zip(given, size, strict=True)]
        return _with_indices(list(MAX_POOLS)[len(size) - 1], x, kernel)
    pooled = x
    for axis, (n, m) in enumerate(zip(given, size, strict=True), -len(size)):
        parts = (aten.slice.Tensor(pooled, axis, i * n // m, -(-(i + 1) * n // m)) for i in range(m))
        pooled = torch.cat([x.amax(axis, True) for x in parts], axis) if m > 1 else pooled.amax(axis, True)
    return pooled, winners(x, pooled, size, False)


for _pool, _space in MAX_POOLS.items():
    decomposition(_pool)(partial(_max_pool, _space))
    decomposition(getattr(aten, f"max_pool{_space}d_with_indices").default)(partial(_with_indices, _pool))
    decomposition(getattr(aten, f"adaptive_max_pool{_space}d").default)(_adaptive_max_pool)


def unpool_to_winner(value: Tensor, x: Tensor, kernel: Sequence[int], size: Any, rectified: bool) -> Tensor:
    """Puts `value` where `x` has its maximum. `rectified`: the pool saw relu(x), so the first zero wins."""

    def awarded(prize: Tensor, entrants: list[Tensor]) -> list[Tensor]:
        if not (half := len(entrants) // 2):
            return [prize]
        later = step(_tournament(entrants[half:]) - _tournament(entrants[:half]))
        return awarded(prize * (1 - later), entrants[:half]) + awarded(prize * later, entrants[half:])

    first, *others = _entrants(x, len(kernel), kernel)
    return _in_windows(awarded(value, [first.relu() if rectified else first, *others]), kernel, size)


def unpool_to_survivor(
    value: Tensor, dropped: Tensor, x: Tensor, kernel: Sequence[int], size: Any, rectified: bool, shared: bool
) -> Tensor:
    """The same where the pool saw `dropped`, which is `x` after dropout, with one mask a window if `shared`.

    A kept entry wins if all that are larger are dropped. Of several zeros, the first wins.
    """
    entrants, positive = (_entrants(t, len(kernel), kernel) for t in (x, step(dropped)))
    negative = [] if rectified else _entrants(step(-dropped), len(kernel), kernel)
    pairs = list(combinations(range(len(entrants)), 2))
    beats = {(j, i): step(entrants[j] - entrants[i]) for i, j in pairs}
    beats |= {(i, j): 1 - beats[j, i] for i, j in pairs}

    def chance(i: int) -> Any:
        rivals = [j for j in range(len(entrants)) if j != i]
        if shared:
            return math.prod(
                (beats[i, j] for j in rivals), start=positive[i] + (negative[i] if negative else 0)
            )
        above = math.prod((1 - positive[j] * beats[j, i] for j in rivals), start=positive[i])
        if rectified:
            return above
        below = math.prod((negative[j] * beats[i, j] for j in rivals), start=negative[i])
        zero = 1 - positive[i] - negative[i]
        return (
            above + below + math.prod((negative[j] if j < i else 1 - positive[j] for j in rivals), start=zero)
        )

    later = [chance(i) for i in range(1, len(entrants))]
    return _in_windows([value * share for share in (1 - sum(later), *later)], kernel, size)


def _in_windows(shares: list[Tensor], kernel: Sequence[int], size: Any) -> Tensor:
    """The inverse of `_entrants`."""
    space, value = len(kernel), shares[0]
    cells = torch.stack(shares, -1).unflatten(-1, kernel)
    cells = cells.movedim(list(range(-space, 0)), list(range(1 - 2 * space, 0, 2)))
    filled = [n * k for n, k in zip(value.shape[-space:], kernel, strict=True)]
    margins = [side for n, m in zip(reversed(filled), reversed(size), strict=True) for side in (0, m - n)]
    return F.pad(cells.reshape(*value.shape[:-space], *filled), margins)


@torch.library.custom_op("avp_fx::dropped_max", mutates_args=())
def dropped_max(dropped: Tensor, x: Tensor, keep: Tensor) -> Tensor:
    """The maximum along axis 0 of `dropped`, which is `x` after dropout."""
    return dropped.amax(0)


dropped_max.register_fake(lambda dropped, *_: dropped.new_empty(dropped.shape[1:]))
DROPPED_MAX = torch.ops.avp_fx.dropped_max.default


def pool_after_dropout(dropped: Tensor, x: Tensor, keep: Tensor, space: int, *window: Any) -> Tensor:
    return dropped_max(*(torch.stack(_entrants(t, space, *window)) for t in (dropped, x)), keep)


@rule(dropped_max)
def _dropped_max(dropped: Random, x: Any, keep: Tensor) -> Step:
    """A value wins if it is kept and all larger ones are dropped, which is far from a Gaussian maximum.

    The moments are exact for a fixed `x`. For a random one, "larger" becomes a probability.
    """
    if isinstance(keep, Random):
        raise Refusal("the keep probability is random")
    axis = -dropped.ndim

    def linearize() -> Linearization:
        mean = x.mean if isinstance(x, Random) else x[None]
        beaten, closeness = _rivalries(x, mean, axis)
        stays = 1 - keep * beaten
        # A negative value wins only if nothing is dropped, since a dropped entry is a zero.
        all_kept = _product(1 - beaten, axis) * keep ** (mean.shape[axis] - 1)
        wins = torch.where(mean >= 0, _product(stays, axis), all_kept)
        # Keeping an entry brings its own share, and takes theirs from the entries that it beats.
        victim, own = mean.unsqueeze(axis), mean.unsqueeze(axis - 1)
        relative = (victim / own.where(own.abs() > TINY**0.5, 1)).clamp(0, 1)
        taken = torch.where(victim >= 0, keep * beaten / stays, -_distinct(mean, axis).to(mean.dtype))
        response = wins - (taken * relative * wins.unsqueeze(axis)).sum(axis - 1)
        share, worth = wins * mean, response * mean
        expected = share.sum(axis)
        var = (share * mean).sum(axis) / keep - expected.square()
        fresh = var - odds(keep) * worth.square().sum(axis)
        shift = (response * (dropped.mean - mean)).sum(axis)
        if not isinstance(x, Random):
            push, spread = weighted_along(response, axis)
            return Linearization(expected + shift, push, spread, fresh.clamp_min(0))
        fresh = fresh + ((wins / keep - wins.square() - odds(keep) * response.square()) * x.var).sum(axis)
        near_ties = (closeness * wins.unsqueeze(axis) / stays).sum((axis - 1, axis)) * keep / 2
        return Linearization(
            expected + shift + near_ties,
            lambda dd, dx: (response * dd + (wins - response) * dx).sum(axis),
            lambda vd, vx: (response.square() * (vd - vx).clamp_min(0) + wins.square() * vx).sum(axis),
            fresh.clamp_min(0),
        )

    operands = randoms(dropped, x)
    reads = [without(t, [axis], [axis]) for t in operands]
    return Step("nonlinear", reads, linearize, note="maximum of dropped values")


def _product(t: Tensor, axis: int) -> Tensor:
    # torch.prod's gradient needs a wait for the device.
    first, *rest = t.unbind(axis)
    return math.prod(rest, start=first)


def _order(mean: Tensor, axis: int) -> Tensor:
    return torch.arange(mean.shape[axis], device=mean.device).reshape(-1, *[1] * (-1 - axis))


def _distinct(mean: Tensor, axis: int) -> Tensor:
    return _order(mean, axis) != _order(mean, axis)[:, None]


def _rivalries(x: Random | Tensor, mean: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """For entries i and j of a window: P(j beats i), and their difference's deviation × density at 0."""
    order = _order(mean, axis)
    gap = mean.unsqueeze(axis - 1) - mean.unsqueeze(axis)
    if not isinstance(x, Random):
        return torch.where(gap == 0, order < order[:, None], gap > 0).to(mean.dtype), torch.zeros_like(gap)
    own, rival = x.moved(lambda t: t.unsqueeze(axis)), x.moved(lambda t: t.unsqueeze(axis - 1))
    apart = root(_variance_of_difference(own, rival, own.covariance(rival)))
    z, distinct = gaussian.standardised(gap, apart), _distinct(mean, axis)
    return gaussian.upper_tail(-z) * distinct, apart * gaussian.density(z) * distinct
