"""Corrects the sweeps' covariance where the output bends along its most uncertain direction.

Near a decision boundary a network saturates, and a linear model overshoots. So take t = u·ε, where u
is the unit direction of the noise that moves the outputs most, and carry the mean alone through the
graph again with t held on either side. The spread of those means replaces the linear model's along u.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.covariance.belief import Belief
from avp_fx.covariance.cases import Cases, Site
from avp_fx.covariance.forward import Forward, Tracking, Treatment
from avp_fx.covariance.numerics import TINY, root
from avp_fx.covariance.precision import coarse, fine
from avp_fx.covariance.rows import Rows
from avp_fx.covariance.sketch import rescaled
from avp_fx.covariance.source import Source

# A secant can overshoot, and no entry is all due to t.
_LEAST_SHARE_LEFT = 0.1
_WIDEST_NARROW_LAYER = 64


@dataclass(frozen=True)
class Quadrature:
    """The outer two points of t's Gauss rule. Tensors are (cases or columns, *rows, 1 or K)."""

    sides: Cases
    weights: Tensor
    gap: Tensor
    loading: Tensor
    """The outputs' linear response to t."""
    seen: Mapping[Tracking, Tensor]
    """Each column's own value of t."""

    def given(self, belief: Belief, means: Tensor, how: Treatment, rows: Rows) -> Belief:
        """A node's belief on the two sides: their `means`, and the first pass's covariance less t's part."""
        slope = (means[1:] - means[:1]) * rows.scatter(1 / self.gap)
        factor, diagonal, sketch = belief.factor, belief.diagonal, belief.sketch
        if factor is not None and "exact" in self.seen:
            seen = _with_columns(self.seen["exact"], factor.shape[0])
            if sketch is None:
                # Later sources hold the rest of u, and this stands for their columns too.
                seen = seen / (1 + root((1 - seen.square().sum(0)).clamp_min(0)))
            factor = factor - slope * rows.scatter(seen)
        if sketch is not None and "sketch" in self.seen:
            sketch = fine(coarse(sketch) - slope * rows.scatter(self.seen["sketch"]))
        if diagonal is not None and sketch is not None and how.rescales:
            diagonal = rescaled(diagonal, sketch, how.pooling)
        elif diagonal is not None and factor is None:
            diagonal = torch.maximum(diagonal - slope.square(), diagonal * _LEAST_SHARE_LEFT)
        return replace(belief, mean=means, factor=factor, diagonal=diagonal, sketch=sketch)

    def combined(self, mean: Tensor, gram: Tensor, sides: Tensor) -> tuple[Tensor, Tensor]:
        """The mean (*rows, K) and covariance, from the first pass's and from the means on the sides.

        The middle point is not run: it lies where the rule gives the first pass's mean. Where t has
        nearly two values the middle has little weight to do that with, and the sides decide.
        """
        middle = 1 - self.weights.sum(0, keepdim=True)
        inferred = mean - (self.weights * (sides - mean)).sum(0, keepdim=True) / middle.clamp_min(0.5)
        rest = gram - self.loading[..., :, None] * self.loading[..., None, :]
        return Cases(torch.cat([self.weights, middle])).combined(torch.cat([sides, inferred]), rest)


def counted_twice(
    fresh: Tensor, operands: Sequence[tuple[Belief, Belief]], cotangent: Tensor, rows: Rows
) -> Tensor | float:
    """The part of a nonlinearity's fresh variance that t causes, which the sides show again.

    `operands` are the first pass's and the sides'. In a wide layer this is a trifle beside what its
    entries do together.
    """
    size = math.prod(rows.block)
    alike = all(whole.mean.shape == fresh.shape for whole, _ in operands)
    if not isinstance(size, int) or size > _WIDEST_NARROW_LAYER or not alike:
        return 0.0
    shares = [(1 - side.var[:1] / (whole.var + TINY)).clamp(0, 1) for whole, side in operands]
    return Source(fresh * shares[0] * shares[-1], rows).gram(cotangent)


def along_dominant(
    sites: Mapping[int, Site], sensitivities: Mapping[int, Tensor], gram: Tensor, forward: Forward
) -> Quadrature:
    """Masks are skewed, and so is t. The rule is exact to its fourth moment, and each mask's conditional
    mean is its regression on t and t²."""
    top = _top_eigenvector(gram).movedim(-1, 0)[..., None]
    pulls = {step: (top * sensitivities[step]).sum(0) for step in sites}
    scale = 1 / root(_total(pull.square() for pull in pulls.values()))
    unit = {step: pull * scale for step, pull in pulls.items()}
    skews: dict[int, Any] = {step: _skew(site) for step, site in sites.items()}
    third = _total(skews[step] * u**3 for step, u in unit.items())
    excess = {step: 0 if site.gain is None else skews[step] ** 2 - 2 for step, site in sites.items()}
    fourth = 3 + _total(excess[step] * u.square().square() for step, u in unit.items())

    span = (fourth - third.square()).clamp_min(1 + 1e-4)
    reach = (third.square() / 4 + span).sqrt()
    nodes = torch.cat([third / 2 - reach, third / 2 + reach])
    shifts = {
        step: sites[step].source.variables.scatter(u * (nodes + skews[step] * u - third))
        for step, u in unit.items()
    }
    seen: dict[Tracking, Tensor] = {}
    for step, (tracking, directions) in forward.directions.items():
        if step in unit:
            own = (unit[step] @ directions.T).movedim(-1, 0)[..., None]
            seen[tracking] = own + _with_columns(seen[tracking], own.shape[0]) if tracking in seen else own
    loading = _total(sensitivities[step] * u for step, u in unit.items())[..., 0].movedim(0, -1)
    return Quadrature(Cases(shifts=shifts), 1 / (2 * reach * nodes.abs()), 2 * reach, loading, seen)


def _with_columns(stack: Tensor, count: int) -> Tensor:
    """Padded with zeros, or cut."""
    return F.pad(stack, [0, 0] * (stack.ndim - 1) + [0, count - stack.shape[0]])


def _skew(site: Site) -> Tensor | float:
    if site.gain is None:
        return 0.0
    skew = site.gain - 1 / site.gain.clamp_min(1e-3)
    return site.source.variables.gather(skew.expand(1, *site.source.variables.shape)) if skew.ndim else skew


def _total(terms: Iterable[Tensor]) -> Tensor:
    """Over the sites and their variables."""
    return reduce(torch.add, (term.sum(-1, keepdim=True) for term in terms))


def _top_eigenvector(matrix: Tensor) -> Tensor:
    """By repeated squaring. Where the top eigenvalues are close, any mix of their vectors serves."""
    size = matrix.shape[-1]
    for _ in range(4 if size > 1 else 0):
        matrix = matrix / (matrix.abs().amax((-2, -1), keepdim=True) + TINY)
        matrix = (matrix[..., None] * matrix[..., None, :, :]).sum(-2)
    start = torch.arange(1, size + 1, dtype=matrix.dtype, device=matrix.device).sqrt().mul(7).sin()
    vector = (matrix * start).sum(-1)
    return vector / (vector.abs().amax(-1, keepdim=True) + TINY)
