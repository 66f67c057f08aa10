"""The rule that every norm reduces to: y = s (x − its average), with s = (the mean square of that + ε)^−½.

The mean square gains the variance of x, and the slope is J = s (I − 1 1ᵀ / n − y yᵀ / n). That fails where
a few masks carry the mean square: dropping one of them scales up all the rest. So each group's heaviest
masks take both of their values, in all 2ᴷ cases with their exact weights. Along each of those masks the
slope is the secant between its two values, and what the slopes leave of the cases' variance is fresh.
"""

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from avp_fx.core.layout import permuted, reshaped, restored
from avp_fx.estimators.belief import Jump
from avp_fx.estimators.linearization import Linearization, Transposable, symmetric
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
        return self.centred(d).addcmul(y, self.average(y * d), value=-1)

    def projected_var(self, y: Tensor, v: Tensor) -> Tensor:
        """The variance of that, for independent entries."""
        first = y * v
        second = y * first
        if self.centre:
            others = (y * self.average(second)).add(self.average(first), alpha=2)
            change = self.average(v).addcmul(y, others).sub(second + v, alpha=2)
        else:
            change = (y.square() * self.average(second)).sub(second, alpha=2)
        return (v + change / self.size).clamp_min(0)

    def pulled_in(self, mean: Tensor, y: Tensor, scale: Tensor, radial: Tensor) -> Tensor:
        """`mean`, shifted by the covariance of x with the statistic, which is `radial`."""
        shift = self.centred(radial).addcmul(y, self.average(y * radial), value=-1.5)
        return mean.addcmul(scale.square(), shift, value=-1)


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
            least = _negligible(scale)
            return _by_cases(x, jump, group, (y, scale, radial, least), noise / (total + least))
        return Linearization(
            group.pulled_in(y, y, scale, radial),
            symmetric(lambda d: scale * group.projected(y, d)),
            lambda v: scale.square() * group.projected_var(y, v),
        )

    return Step("nonlinear", [aligned(x, axes)], linearize)


def _negligible(scale: Tensor) -> Tensor:
    """A variance that a group does not feel, and that a gradient can still be divided by."""
    return (1e6 * scale.detach()).pow(-2)


def _heaviest(jump: Jump, group: _Group, energy: Tensor) -> list[Tensor]:
    """For each of a group's heaviest masks: 1 at its entries. `energy` is the squared loading."""
    shared = [axis for axis in group.axes if axis in jump.shared]
    energy = energy.detach().sum(shared, keepdim=True) if shared else energy.detach()
    ends = [axis + energy.ndim for axis in group.axes]
    order = [*(axis for axis in range(energy.ndim) if axis not in ends), *ends]
    energy = permuted(energy, order)
    flat = energy.flatten(-len(ends))
    most = _HEAVY_CHANNELS if shared else _HEAVY_ENTRIES if jump.is_whole else _HEAVY_IN_A_SUM
    count = min(most, flat.shape[-1] if isinstance(flat.shape[-1], int) else 2)
    # A compiler fuses `argmax`, and not `topk`.
    places = flat.topk(count).indices.split(1, -1) if count > 1 else [flat.argmax(-1, keepdim=True)]
    entries = torch.arange(flat.shape[-1], device=flat.device)
    return [restored(reshaped(place == entries, energy.shape), order).to(flat.dtype) for place in places]


def _total(terms: Iterable[Tensor]) -> Tensor:
    return reduce(torch.add, terms)


def _cases(gains: Sequence[Tensor], like: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The weights of all cases of some masks, and each mask's standardised values, along a new first axis."""
    table = torch.tensor(list(product((False, True), repeat=len(gains))), device=like.device)
    weights, values = [], []
    for kept, gain in zip(table.T.reshape(len(gains), -1, *[1] * like.ndim), gains, strict=True):
        odds = gain.square()
        weights.append(odds.where(~kept, 1) / (1 + odds))
        values.append(gain.where(kept, -gain.reciprocal()))
    return reduce(torch.mul, weights), values


def _by_cases(x: Random, jump: Jump, group: _Group, fitted: Sequence[Tensor], apart: Tensor) -> Linearization:
    """`fitted` holds the Gaussian's y, s, radial covariance and negligible variance.

    `apart` is the noise's share that s sees.
    """
    (y, scale, radial, least), average, squares = fitted, group.average, jump.loading.square()
    chosen = _heaviest(jump, group, squares)
    heavy, loadings = _total(chosen), [mask * jump.loading for mask in chosen]
    gains = [average(mask * jump.gain) / average(mask) if jump.gain.ndim else jump.gain for mask in chosen]
    weights, values = _cases(gains, y)
    moves = _total(map(torch.mul, values, chosen))
    rest = x.var.addcmul(heavy, squares, value=-1).clamp_min(0)
    variances = jump.rest_given(moves, rest)
    outputs, scales = group.standardised(x.mean.addcmul(moves, jump.loading), average(variances) * apart)
    average_output = (weights * outputs).sum(0)
    for loading in loadings:
        radial = radial.addcmul(loading, average(y * loading), value=-1)
    mean = group.pulled_in(average_output, y, scale, radial)
    if x.for_mean_only:
        return Linearization(mean, lambda d: d, lambda v: v)

    deviations, scaled = outputs - average_output, scales * variances
    slope = (weights * scaled).sum(0).addcmul(scale, least) / (rest + least)
    secants = [(weights * value * deviations).sum(0) for value in values]
    # A reader gives the best estimate of a mask's standardised value, from a deviation of its entries.
    readers, bends = [], []
    for loading, secant in zip(loadings, secants, strict=True):
        energy = average(own := loading.square())
        blur = average(own * rest) / (group.size * energy + least)
        readers.append(loading / (energy + blur + least))
        bends.append(secant - group.projected(y, slope * loading))

    def push(d: Tensor) -> Tensor:
        pushed = group.projected(y, slope * d)
        for reader, bend in zip(readers, bends, strict=True):
            pushed = pushed.addcmul(bend, average(reader * d))
        return pushed

    def pull(cotangent: Tensor) -> Tensor:
        pulled = slope * group.projected(y, cotangent)
        for reader, bend in zip(readers, bends, strict=True):
            pulled = pulled.addcmul(reader, average(bend * cotangent))
        return pulled

    def spread(v: Tensor) -> Tensor:
        total = group.projected_var(y, slope.square() * v)
        for reader, bend in zip(readers, bends, strict=True):
            read = reader * v
            crossed = group.projected(y, slope * read).addcmul(bend, average(reader * read), value=0.5)
            total = total.addcmul(bend, crossed / group.size, value=2)
        return total.clamp_min(0)

    var = (weights * group.projected_var(outputs, scales * scaled).addcmul(deviations, deviations)).sum(0)
    onward, of_operand = None, None
    if jump.shared or len(chosen) > 1:
        explained = _total([spread(rest), *(push(loading).square() for loading in loadings)])
    else:
        # One entry's mask is independent noise like the rest, so the diagonal can share this.
        explained = of_operand = spread(x.var)
    # Behind a sum of many terms a mask is a trifle, and following it would only cost time.
    if jump.is_whole:
        own = _total([(1 - heavy) * slope * jump.loading, *map(torch.mul, chosen, secants)])
        onward = Jump(own, jump.gain, slope.square() * jump.masked, jump.shared)

    def spread_once(v: Tensor) -> Tensor:
        return of_operand if of_operand is not None and v is x.var else spread(v)

    return Linearization(
        mean, Transposable(push, pull), spread_once, (var - explained).clamp_min(0), jump=onward
    )
