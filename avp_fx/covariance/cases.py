"""Conditions on the part of the noise that one Gaussian describes worst.

The graph is propagated once per case, stacked on a leading axis, and the results are combined by
the law of total covariance. The cases are either quadrature points along the direction of the
noise that moves the output most, or the likely values of a few masks, with their exact weights.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, combinations

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.covariance.linearization import Linearization
from avp_fx.covariance.numerics import TINY, gram, root
from avp_fx.covariance.rows import Rows
from avp_fx.covariance.source import Source

# Gauss–Hermite nodes and weights for a standard normal.
_HERMITE = {
    2: ([-1.0, 1.0], [0.5, 0.5]),
    3: ([-math.sqrt(3), 0.0, math.sqrt(3)], [1 / 6, 2 / 3, 1 / 6]),
    5: (
        [sign * math.sqrt(5 + side * math.sqrt(10)) for sign, side in ((-1, 1), (-1, -1), (0, 1), (1, -1), (1, 1))],
        [(7 - 2 * math.sqrt(10)) / 60, (7 + 2 * math.sqrt(10)) / 60, 8 / 15]
        + [(7 + 2 * math.sqrt(10)) / 60, (7 - 2 * math.sqrt(10)) / 60],
    ),
}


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
        """A site's columns (count, variables), given that the noise along `direction` is fixed.

        `drift` is how far each column has moved along it at earlier sites, which this site and
        the later ones must take back. Returns the columns by rows, and the new drift.
        """
        own, remaining = self.direction[step], self.remaining[step] + 1e-6
        directions = directions.reshape(directions.shape[0], *[1] * (own.ndim - 1), directions.shape[1])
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


def along_dominant(points: int, sites: Mapping[int, tuple[Source, Tensor]]) -> Cases:
    """Quadrature points, from each site's source and sensitivity."""
    outputs = torch.stack([gram(sensitivity) for _, sensitivity in sites.values()]).sum(0)
    top = _top_eigenvector(outputs).movedim(-1, 0)[..., None]
    pulls = {step: (top * sensitivity).sum(0) for step, (_, sensitivity) in sites.items()}
    order = sorted(pulls, reverse=True)
    tails = list(accumulate(pulls[step].square().sum(-1, keepdim=True) for step in order))
    length = root(tails[-1])
    direction = {step: pull / length for step, pull in pulls.items()}
    remaining = {step: tail / length.square() for step, tail in zip(order, tails, strict=True)}
    nodes, weights = (outputs.new_tensor(values) for values in _HERMITE[points])
    nodes = nodes.reshape(-1, *[1] * (length.ndim - 1))
    shifts = {step: source.variables.scatter(nodes * direction[step]) for step, (source, _) in sites.items()}
    return Cases(weights, shifts, direction=direction, remaining=remaining)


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


def over_masks(depth: int, sites: Mapping[int, tuple[Source, Tensor]]) -> Cases:
    """The likely values of a few masks, from each site's source and gain."""
    sizes: Sequence[int] = [math.prod(source.block) for source, _ in sites.values()]
    like = next(iter(sites.values()))[1]
    patterns = like.new_tensor(mask_patterns(sum(sizes), depth)).split(sizes, 1)
    weights, shifts, spreads = like.new_ones(()), {}, {}
    for (step, (source, gain)), pattern in zip(sites.items(), patterns, strict=True):
        keep = 1 / (1 + gain.square())
        chance = torch.where(pattern > 0, keep, torch.where(pattern < 0, 1 - keep, 1))
        weights = weights * chance.prod(1)
        shift = torch.where(pattern > 0, gain, torch.where(pattern < 0, -1 / gain, 0))
        shifts[step] = source.variables.tile(shift)[:, 0]
        spreads[step] = source.variables.tile(1 - pattern.abs())[:, 0]
    return Cases(weights, shifts, spreads)
