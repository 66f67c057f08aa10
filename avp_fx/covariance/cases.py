"""Conditions on the part of the noise that one Gaussian describes worst.

The graph is propagated once per case, stacked on a leading axis, and the results are combined by
the law of total covariance. The cases are either quadrature points along the direction of the
noise that moves the output most, or the likely values of a few masks, with their exact weights.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import accumulate, combinations
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.covariance.linearization import Linearization
from avp_fx.covariance.numerics import TINY, gram, root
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
    direction: Mapping[int, Tensor] = field(default_factory=dict)
    """By step: the site's part, by rows, of the unit vector along which the cases lie."""
    remaining: Mapping[int, Tensor] = field(default_factory=dict)
    """By step: the squared length of that vector at this site and the later ones."""

    @property
    def count(self) -> int:
        return 1 if self.weights is None else self.weights.shape[0]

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

    def deflated(self, step: int, directions: Tensor, drift: Tensor | None) -> tuple[Tensor, Tensor]:
        """A site's columns (count, cases, variables), given that the noise along `direction` is fixed.

        `drift` is how far each column has moved along it at earlier sites, which this site and
        the later ones must take back. Returns the columns by rows, and the new drift.
        """
        own, remaining = self.direction[step], self.remaining[step] + 1e-6
        directions = directions.reshape(*directions.shape[:2], *[1] * (own.ndim - 2), directions.shape[2])
        mass = own.square().sum(-1, keepdim=True)
        along = (directions * own).sum(-1, keepdim=True)
        taken = along / (1 + root((1 - mass / remaining).clamp_min(0)))
        if drift is None:
            return directions - own * (taken / remaining), along - mass * taken / remaining
        drift = F.pad(drift, [0, 0] * own.ndim + [0, directions.shape[0] - drift.shape[0]])
        taken = (taken + drift) / remaining
        return directions - own * taken, drift + along - mass * taken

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
    """What a first pass learns about one noise site."""

    source: Source
    gain: Tensor | None
    """Of a mask; None for Gaussian noise."""
    sensitivity: Tensor | None = None


def along_dominant(sites: Mapping[int, Site]) -> Cases:
    """Three points on t = u·ε, where u is the unit direction of the noise that moves the outputs most.

    Masks are skewed, and so is t. The points are its Gauss rule, exact to the fourth moment, and
    each mask's conditional mean is its regression on t and t².
    """
    sensitivities: dict[int, Any] = {step: site.sensitivity for step, site in sites.items()}
    top = _top_eigenvector(_total(map(gram, sensitivities.values()))).movedim(-1, 0)[..., None]
    unit, _ = _normalised({step: (top * sensitivity).sum(0) for step, sensitivity in sensitivities.items()})
    skews: dict[int, Any] = {step: _skew(site) for step, site in sites.items()}
    third = _total((skews[step] * u**3).sum(-1, keepdim=True) for step, u in unit.items())
    excess = {step: 0 if site.gain is None else skews[step] ** 2 - 2 for step, site in sites.items()}
    fourth = 3 + _total((excess[step] * u**4).sum(-1, keepdim=True) for step, u in unit.items())

    span = (fourth - third.square()).clamp_min(1 + 1e-4)
    reach = (third.square() / 4 + span).sqrt()
    nodes = torch.cat([third / 2 - reach, torch.zeros_like(third), third / 2 + reach])
    outer = 1 / (
        2 * reach * (reach + nodes.new_tensor([-0.5, 0, 0.5]).reshape(3, *[1] * (third.ndim - 1)) * third)
    )
    weights = torch.cat([outer[:1], 1 - 1 / span, outer[2:]])
    quadratic = (nodes.square() - third * nodes - 1) / (span - 1)

    shifts, spreads, tilted = {}, {}, {}
    for step, u in unit.items():
        shift = u * nodes + (skews[step] * u - third) * u * quadratic
        shifts[step], tilted[step] = sites[step].source.variables.scatter(shift), u.expand_as(shift)
        if sites[step].gain is not None:
            # A skewed variable's variance moves with its mean.
            var = (1 + shift * skews[step]).clamp_min(0)
            spreads[step], tilted[step] = sites[step].source.variables.scatter(root(var)), u * root(var)
    direction, remaining = _normalised(tilted)
    return Cases(weights, shifts, spreads, direction, remaining)


def _skew(site: Site) -> Tensor | float:
    if site.gain is None:
        return 0.0
    skew = site.gain - 1 / site.gain.clamp_min(1e-3)
    return site.source.variables.gather(skew.expand(1, *site.source.variables.shape)) if skew.ndim else skew


def _total(terms: Iterable[Tensor]) -> Tensor:
    return reduce(torch.add, terms)


def _normalised(parts: Mapping[int, Tensor]) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
    """A unit vector from its parts by step, and its squared length from each step on."""
    order = sorted(parts, reverse=True)
    tails = list(accumulate(parts[step].square().sum(-1, keepdim=True) for step in order))
    scale = 1 / root(tails[-1])
    remaining = {step: tail * scale * scale for step, tail in zip(order, tails, strict=True)}
    return {step: part * scale for step, part in parts.items()}, remaining


def _top_eigenvector(matrix: Tensor) -> Tensor:
    """By repeated squaring. Where the top eigenvalues are close, any mix of their vectors serves."""
    size = matrix.shape[-1]
    for _ in range(4 if size > 1 else 0):
        matrix = matrix / (matrix.abs().amax((-2, -1), keepdim=True) + TINY)
        matrix = (matrix[..., None] * matrix[..., None, :, :]).sum(-2)
    start = torch.arange(1, size + 1, dtype=matrix.dtype, device=matrix.device).sqrt().mul(7).sin()
    vector = (matrix * start).sum(-1)
    return vector / (vector.abs().amax(-1, keepdim=True) + TINY)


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
