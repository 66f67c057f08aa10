"""The rule that every norm reduces to: y = s (x − its average), with s = (the mean square of that + ε)^−½.

The mean square gains the variance of x, and the slope is J = s (I − 1 1ᵀ / n − y yᵀ / n). That fails where
a few masks carry the mean square: dropping one of them scales up all the rest. So each group's heaviest
masks take both of their values, in all 2ᴷ cases with their exact weights. Along each of those masks the
slope is the secant between its two values, and what the slopes leave of the cases' variance is fresh.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from avp_fx.estimators.belief import Jump
from avp_fx.estimators.linearization import Linearization
from avp_fx.rules.registry import rule
from avp_fx.rules.step import Random, Step, aligned

# Each takes two more passes over every column. A group has far fewer channels than entries, and in a sum
# of several terms a second entry gains nothing.
_HEAVY_ENTRIES, _HEAVY_CHANNELS, _HEAVY_IN_A_SUM = 2, 4, 1


def normalised(x: Tensor, axes: Sequence[int], eps: float, centre: bool) -> Tensor:
    x = x - x.mean(list(axes), keepdim=True) if centre else x
    return x * (x.square().mean(list(axes), keepdim=True) + eps).rsqrt()


normalise = torch.library.custom_op("avp_fx::normalise", normalised, mutates_args=())
normalise.register_fake(lambda x, *_: x.new_empty(x.shape))
NORMALISE = torch.ops.avp_fx.normalise.default


class _Group(NamedTuple):
    axes: list[int]
    size: int
    eps: float
    centre: bool

    def average(self, t: Tensor) -> Tensor:
        return t.mean(self.axes, keepdim=True)

    def centred(self, t: Tensor) -> Tensor:
        return t - self.average(t) if self.centre else t

    def standardised(self, mean: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """y and s."""
        centred = self.centred(mean)
        scale = (self.average(centred.square()) + noise + self.eps).rsqrt()
        return centred * scale, scale

    def projected(self, y: Tensor, d: Tensor) -> Tensor:
        """J d / s."""
        return self.centred(d) - y * self.average(y * d)

    def projected_var(self, y: Tensor, v: Tensor) -> Tensor:
        """The variance of that, for independent entries."""
        own, others = y.square(), y.square() * self.average(y.square() * v)
        if self.centre:
            own, others = own + 1, others + self.average(v) + 2 * y * self.average(y * v)
        return (v * (1 - 2 * own / self.size) + others / self.size).clamp_min(0)

    def pulled_in(self, y: Tensor, radial: Tensor) -> Tensor:
        """The mean's shift from the covariance of s x with the statistic, which is `radial`."""
        return 1.5 * y * self.average(y * radial) - self.centred(radial)


@rule(normalise)
def _normalise(x: Random, axes: Sequence[int], eps: float, centre: bool) -> Step:
    def linearize() -> Linearization:
        group = _Group(list(axes), math.prod(x.mean.shape[axis] for axis in axes), eps, centre)
        # The statistic sees the noise too, less the part that all entries share.
        noise = total = group.average(x.var)
        if centre:
            common = x.expected(lambda a, b: group.average(a) * group.average(b), x)
            noise = (total - (total / group.size if common is None else common)).clamp_min(0)
        y, scale = group.standardised(x.mean, noise)
        radial = x.expected(lambda a, b: a * group.average(y * b), x)
        radial = x.var * y / group.size if radial is None else radial
        jump = None if x.first_order else x.known.jump
        if jump is not None and (len(axes) == 1 or not set(axes).isdisjoint(jump.shared)):
            return _by_cases(x, jump, group, (y, scale, radial), noise / (total + _negligible(scale)))
        return Linearization(
            y + group.pulled_in(y, scale.square() * radial),
            lambda d: scale * group.projected(y, d),
            lambda v: scale.square() * group.projected_var(y, v),
        )

    return Step("nonlinear", [aligned(x, axes)], linearize)


def _negligible(scale: Tensor) -> Tensor:
    """A variance that a group does not feel, and that a gradient can still be divided by."""
    return 1e-12 / scale.detach().square()


def _heaviest(jump: Jump, group: _Group) -> Tensor:
    """(K, cases, *shape), or broadcasts to it: 1 at the entries of each of a group's K heaviest masks."""
    shared = [axis for axis in group.axes if axis in jump.shared]
    energy = jump.loading.detach().square()
    ends = list(range(-len(group.axes), 0))
    energy = (energy.sum(shared, keepdim=True) if shared else energy).movedim(group.axes, ends)
    flat = energy.flatten(ends[0])
    most = _HEAVY_CHANNELS if shared else _HEAVY_ENTRIES if jump.is_whole else _HEAVY_IN_A_SUM
    count = min(most, flat.shape[-1] if isinstance(flat.shape[-1], int) else 2)
    places = flat.topk(count).indices.movedim(-1, 0)[..., None]
    chosen = places == torch.arange(flat.shape[-1], device=flat.device)
    return chosen.reshape(count, *energy.shape).movedim(ends, group.axes).to(flat.dtype)


def _by_cases(x: Random, jump: Jump, group: _Group, fitted: Sequence[Tensor], apart: Tensor) -> Linearization:
    """`fitted` holds the Gaussian's y, s and radial covariance; `apart` is the noise's share that s sees."""
    (y, scale, radial), chosen, average = fitted, _heaviest(jump, group), group.average
    loadings, count = chosen * jump.loading, chosen.shape[0]
    gain = (average(chosen * jump.gain) / average(chosen)) if jump.gain.ndim else jump.gain
    kept = y.new_tensor(list(product((0, 1), repeat=count))).reshape(-1, count, *[1] * y.ndim)
    # Cases lie along the first axis, and masks along the second.
    odds = gain.square()
    weights = math.prod((torch.where(kept > 0, 1.0, odds) / (1 + odds)).unbind(1))
    values = torch.where(kept > 0, gain, -1 / gain)
    moves = sum((value * mask for value, mask in zip(values.unbind(1), chosen, strict=True)), y.new_zeros(()))
    heavy = chosen.sum(0)
    rest = (x.var - heavy * jump.loading.square()).clamp_min(0)
    variances = jump.rest_given(moves, rest)
    outputs, scales = group.standardised(x.mean + moves * jump.loading, average(variances) * apart)

    mean, least = (weights * outputs).sum(0), _negligible(scale)
    deviations, scaled = outputs - mean, scales * variances
    slope = ((weights * scaled).sum(0) + scale * least) / (rest + least)
    secants = torch.stack([(weights * value * deviations).sum(0) for value in values.unbind(1)])
    tangents = group.projected(y, slope * loadings)
    # The best estimate of each mask's standardised value, from a deviation of its entries.
    energy = average(loadings.square())
    blur = average(loadings.square() * rest) / (group.size * energy + least)
    readers, bends = loadings / (energy + blur + least), secants - tangents
    overlaps = group.projected(y, slope * readers * rest)

    def push(d: Tensor) -> Tensor:
        pushed = group.projected(y, slope * d)
        for reader, bend in zip(readers, bends, strict=True):
            pushed = pushed + bend * average(reader * d)
        return pushed

    def spread(v: Tensor, crossed: Tensor | None = None) -> Tensor:
        crossed = group.projected(y, slope * readers * v) if crossed is None else crossed
        added = bends * (2 * crossed + bends * average(readers.square() * v)) / group.size
        return (group.projected_var(y, slope.square() * v) + added.sum(0)).clamp_min(0)

    var = (weights * (deviations.square() + group.projected_var(outputs, scales * scaled))).sum(0)
    explained = (tangents + bends * average(readers * loadings)).square().sum(0) + spread(rest, overlaps)
    radial = radial - (loadings * average(y * loadings)).sum(0)
    mean = mean + group.pulled_in(y, scale.square() * radial)
    own = (chosen * secants).sum(0) + (1 - heavy) * slope * jump.loading
    # Behind a sum of many terms a mask is a trifle, and following it would only cost time.
    onward = Jump(own, jump.gain, slope.square() * jump.masked, jump.shared) if jump.is_whole else None
    return Linearization(mean, push, spread, (var - explained).clamp_min(0), jump=onward)
