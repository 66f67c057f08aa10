"""Conditions on a few masks, which one Gaussian describes badly.

The graph is propagated once for each of their likely values, stacked on a leading axis, and the
results are combined with their exact weights by the law of total covariance.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations

import torch
from torch import Tensor

from avp_fx.covariance.linearization import Linearization
from avp_fx.covariance.rows import Rows
from avp_fx.covariance.source import Source


@dataclass(frozen=True)
class Cases:
    """With no arguments: the single case that conditions on nothing."""

    weights: Tensor | None = None
    shifts: Mapping[int, Tensor] = field(default_factory=dict)
    """By step: the mean of the site's standardised noise in each case."""
    spreads: Mapping[int, Tensor] = field(default_factory=dict)
    """By step: its standard deviation in each case, where that is not 1."""

    @property
    def count(self) -> int:
        return next((shift.shape[0] for shift in self.shifts.values()), 1)

    def conditioned(self, step: int, linear: Linearization, rows: Rows) -> Linearization:
        """A step's linearisation, given each case."""
        if linear.noise is not None:
            mean, noise = (part.expand(self.count, *rows.shape) for part in (linear.mean, linear.noise))
            linear = replace(linear, mean=mean, noise=noise)
        if step not in self.shifts or linear.noise is None:
            return linear
        given = replace(linear, mean=linear.mean + linear.noise * self.shifts[step])
        if linear.gain is not None:
            slope = 1 + linear.gain * self.shifts[step]
            given = replace(given, push=lambda d: d * slope, spread=lambda v: v * slope.square())
        if (spread := self.spreads.get(step)) is None or linear.gain is None:
            return given
        fresh = None if linear.fresh is None else linear.fresh * spread.square()
        return replace(given, noise=linear.noise * spread, gain=linear.gain * spread, fresh=fresh)

    def combined(self, means: Tensor, grams: Tensor) -> tuple[Tensor, Tensor]:
        """The mixture's mean (*rows, K) and covariance (*rows, K, K), from each case's."""
        if self.weights is None:
            return means[0], grams[0]
        weights = self.weights.reshape(*self.weights.shape, *[1] * (means.ndim - self.weights.ndim))
        mean = (weights * means).sum(0)
        apart = means - mean
        return mean, (weights[..., None] * (grams + apart[..., :, None] * apart[..., None, :])).sum(0)


@dataclass(frozen=True)
class Site:
    """What a pass learns about one noise site."""

    source: Source
    gain: Tensor | None
    """Of a mask; None for Gaussian noise."""


def mask_patterns(masks: int, depth: int) -> list[list[int]]:
    """Disjoint events that cover all outcomes: -1 is dropped, 1 is kept, 0 is left random.

    Every outcome with fewer than `depth` drops is an event; the others are grouped by where their
    first `depth` drops fall.
    """
    patterns = []
    for count in range(depth + 1):
        for dropped in combinations(range(masks), count):
            known = dropped[-1] if count == depth else masks
            patterns.append([-1 if mask in dropped else int(mask < known) for mask in range(masks)])
    return patterns


def over_masks(depth: int, sites: Mapping[int, Site]) -> Cases:
    """The likely values of a few masks."""
    sizes: Sequence[int] = [math.prod(site.source.block) for site in sites.values()]
    like = next(iter(sites.values())).source.var
    patterns = like.new_tensor(mask_patterns(sum(sizes), depth)).split(sizes, 1)
    weights, shifts, spreads = like.new_ones(()), {}, {}
    for (step, site), pattern in zip(sites.items(), patterns, strict=True):
        source, gain = site.source, site.gain
        assert gain is not None
        keep = 1 / (1 + gain.square())
        chance = torch.where(pattern > 0, keep, torch.where(pattern < 0, 1 - keep, 1))
        weights = weights * chance.prod(1)
        shift = torch.where(pattern > 0, gain, torch.where(pattern < 0, -1 / gain, 0))
        shifts[step] = source.variables.tile(shift)
        spreads[step] = source.variables.tile(1 - pattern.abs())
    return Cases(weights, shifts, spreads)
