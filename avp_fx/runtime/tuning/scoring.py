"""Judges a plan on rows that were kept back.

Two independent halves a and b of the samples give the error of an estimate x without their own noise, as
Σ (x − a)(x − b), and the error of n samples as Σ (a − b)² / 2. The worth follows from the ratio.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from avp_fx.results.result import Moments
from avp_fx.runtime.tuning.examples import Example
from avp_fx.runtime.tuning.sampled import Sampled
from avp_fx.runtime.verification.discrepancy import thinned

Predict = Callable[[Example], list[Moments]]


class KeptBack(NamedTuple):
    example: Example
    halves: Sequence[Sequence[Sampled]]
    """Each with an item for every output."""
    count: int
    """Of the samples in a half."""


class Error(NamedTuple):
    """Squared, in units of one sample's. NaN where nothing varied."""

    value: float
    doubt: float
    """Its standard error."""

    def worth(self, doubts: float = 0) -> float:
        """With so many standard errors held against it. The samples cannot show a worth beyond their doubt."""
        error = max(self.value + doubts * self.doubt, self.doubt / 2, 1e-6)
        return math.nan if math.isnan(self.value) else 1 / error


class Score(NamedTuple):
    """Of the worst output."""

    moments: Error
    information: Error
    bias: float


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
def score(predict: Predict, kept: Sequence[KeptBack], axes: Sequence[int | None], informs: bool = True) -> Score:
    """`axes` has the class axis of each output."""
    moments: list[list[tuple[Tensor, Tensor, Tensor, int]]] = [[] for _ in axes]
    information: list[list[tuple[Tensor, Tensor, Tensor, int]]] = [[] for _ in axes]
    ratios: list[list[Tensor]] = [[] for _ in axes]
    for example, halves, count in kept:
        for place, (ours, a, b) in enumerate(zip(predict(example), *halves, strict=True)):
            flat = [torch.stack([thinned(x.mean), thinned(x.std)]).double() for x in (ours, a, b)]
            moments[place].append((flat[0], flat[1], flat[2], count))
            true = ((flat[1][1].square() + flat[2][1].square()) / 2).sqrt()
            ratios[place].append((flat[0][1] / true)[true > 1e-4 * true.max()] if len(true) else true)
            if informs and a.information is not None and b.information is not None:
                own = ours.mutual_information(axes[place]).double()
                information[place].append((own, a.information.double(), b.information.double(), count))
    biases = [float(x.nanmedian()) for x in map(torch.cat, ratios) if len(x)]
    bias = max(biases, key=lambda x: abs(x - 1), default=math.nan)
    return Score(_worst(map(_error, moments)), _worst(map(_error, information)), bias)
