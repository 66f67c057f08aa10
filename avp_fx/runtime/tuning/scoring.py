"""Judges a plan on rows that were kept back.

Two independent halves a and b of the samples give the error of an estimate x without their own noise, as
Σ (x − a)(x − b), and the error of n samples as Σ (a − b)² / 2. The worth follows from the ratio.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from avp_fx.core.devices import precise
from avp_fx.results.result import Moments
from avp_fx.results.tuning import Measured
from avp_fx.runtime.tuning.examples import Example
from avp_fx.runtime.tuning.sampled import Sampled
from avp_fx.runtime.verification.discrepancy import thinned

Predict = Callable[[Example], list[Moments]]


class _Bars(NamedTuple):
    """A tuned plan must reach these worths, or else this `share` of the untuned plan's."""

    worth: float
    info_worth: float
    share: float
    bias: float


_FAMILIAR, _UNLIKE = _Bars(25, 10, 0.8, 0.12), _Bars(15, 8, 0.6, 0.2)
# However cheap it is, it keeps this share of each worth. And a count of work is only so good a guide to time.
_LEAST_SHARE, _LEAST_GAIN = 1 / 3, 1.2
_ENTRIES_FOR_A_BIAS = 128


class KeptBack(NamedTuple):
    example: Example
    halves: Sequence[Sequence[Sampled]]
    """Each with an item for every output."""
    samples: int
    """In each half."""


class Error(NamedTuple):
    """Squared, in units of one sample's. NaN where nothing varied."""

    value: float
    doubt: float
    """Its standard error."""

    def worth(self, doubts: float = 0) -> float:
        """With so many standard errors held against it. Samples cannot show an error below their doubt."""
        error = max(self.value + doubts * self.doubt, self.doubt / 2, 1e-6)
        return math.nan if math.isnan(self.value) else 1 / error


class Score(NamedTuple):
    """Of the worst output."""

    moments: Error
    information: Error
    bias: float


class Judged(NamedTuple):
    cost: float
    familiar: Score
    unlike: Score

    def worth_for_cost(self, doubts: float = 0) -> float:
        return self.familiar.moments.worth(doubts) / self.cost

    def replaces(self, untuned: "Judged") -> bool:
        """Whether it surely gains, and gives up no more than a user who asked for speed would expect."""
        gains = self.worth_for_cost(doubts=1) > _LEAST_GAIN * untuned.worth_for_cost(doubts=-1)
        loses = self.unlike.moments.worth() / self.cost < untuned.unlike.moments.worth() / untuned.cost
        holds = map(_holds, self[1:], untuned[1:], (_FAMILIAR, _UNLIKE))
        return gains and not loses and all(holds)

    def measured(self) -> Measured:
        both = ((x.moments.worth(), x.bias, x.information.worth()) for x in (self.familiar, self.unlike))
        return Measured(self.cost, *(figure for own in both for figure in own))


def _holds(ours: Score, untuned: Score, bars: _Bars) -> bool:
    """A comparison with NaN is false, so what could not be measured is no obstacle."""

    def is_short(own: Error, theirs: Error, least: float) -> bool:
        return own.worth() < min(bars.share * theirs.worth(), max(least, _LEAST_SHARE * theirs.worth()))

    is_biased = abs(ours.bias - 1) > max(bars.bias, abs(untuned.bias - 1))
    pairs = (
        (ours.moments, untuned.moments, bars.worth),
        (ours.information, untuned.information, bars.info_worth),
    )
    return not is_biased and not any(is_short(*pair) for pair in pairs)


def _sum(x: Tensor) -> float:
    return float(x.sum())


def _error(parts: Iterable[tuple[Tensor, Tensor, Tensor, int]]) -> Error:
    """From each example's estimate, halves and count."""
    errors, noises, units, sizes = [], [], [], 0.0
    for ours, first, second, count in parts:
        known = first.isfinite() & second.isfinite()
        # Where the samples are finite, an estimate that is not counts as far off.
        a, b = ((ours - x).where(known, 0).nan_to_num(1e15, 1e15, 1e15) for x in (first, second))
        apart = (first - second).where(known, 0)
        errors.append(_sum(a * b))
        noises.append(_sum(apart.square()) / 2)
        units.append(noises[-1] * count)
        sizes += _sum(apart.square().square())
    if not sum(units):
        return Error(math.nan, 0.0)
    value = sum(errors) / sum(units)
    scatter = sum((error - value * unit) ** 2 for error, unit in zip(errors, units, strict=True))
    # With few examples their scatter may be small by chance, and the entries' own noise is a floor.
    return Error(value, math.sqrt(max(scatter, sizes / 12)) / sum(units))


def _worst(errors: Iterable[Error]) -> Error:
    return max((x for x in errors if not math.isnan(x.value)), default=Error(math.nan, 0.0))


@torch.no_grad()
def score(
    predict: Predict, kept: Sequence[KeptBack], axes: Sequence[int | None], informs: bool = True
) -> Score:
    """`axes` has the class axis of each output."""
    moments: list[list[tuple[Tensor, Tensor, Tensor, int]]] = [[] for _ in axes]
    information: list[list[tuple[Tensor, Tensor, Tensor, int]]] = [[] for _ in axes]
    ratios: dict[Any, list[Tensor]] = defaultdict(list)
    for example, halves, count in kept:
        for place, (ours, a, b) in enumerate(zip(predict(example), *halves, strict=True)):
            flat = [precise(torch.stack(x)) for x in ([thinned(ours.mean), thinned(ours.std)], a[:2], b[:2])]
            moments[place].append((flat[0], flat[1], flat[2], count))
            true = ((flat[1][1].square() + flat[2][1].square()) / 2).sqrt()
            # One length's bias must not hide behind another's, where there are entries enough to show it.
            shapes = tuple(x.shape[1:] for x in example) if len(true) >= _ENTRIES_FOR_A_BIAS else ()
            ratios[place, shapes].append((flat[0][1] / true)[true > 1e-4 * true.mean()])
            if informs and a.information is not None and b.information is not None:
                own = precise(ours.mutual_information(axes[place]))
                information[place].append((own, precise(a.information), precise(b.information), count))
    biases = [float(torch.cat(own).nanmedian()) for own in ratios.values() if sum(map(len, own))]
    bias = max(biases, key=lambda x: abs(x - 1), default=math.nan)
    return Score(_worst(map(_error, moments)), _worst(map(_error, information)), bias)
