"""Reads variances and correlations off a few probe columns.

A sketch is unbiased but noisy. The diagonal is smooth but misses correlations, mostly by a factor
that similar entries share. So the sketch sets that factor, pooled over such entries, and counts
for more on its own as the rank grows.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.covariance.layout import batched
from avp_fx.covariance.numerics import TINY, root
from avp_fx.covariance.precision import coarsely

# The ranks at which an entry's own sketch counts for half. Positions and hidden features are much
# alike; the features of an output, such as its classes, are not.
_HALF_TRUST_IF_ALIKE, _HALF_TRUST_IF_DISTINCT = 12, 2
_SQUARED_STANDARD_ERRORS = 4
_MOST_UNSCALED_COLUMNS = 4
NEIGHBOURHOOD = 8
_RESAMPLERS = {
    1: (F.avg_pool1d, torch.ops.aten.upsample_linear1d.default),
    2: (F.avg_pool2d, torch.ops.aten.upsample_bilinear2d.default),
    3: (F.avg_pool3d, torch.ops.aten.upsample_trilinear3d.default),
}


@dataclass(frozen=True)
class Pooling:
    """The axes, counted from the right, along which entries are alike. None of them indexes rows."""

    positions: tuple[int, ...] = ()
    features: tuple[int, ...] = ()
    local: bool = False
    """Whether the positions are the last axes, and wide enough to have neighbourhoods."""
    distinct: bool = False
    """Whether the features differ too much for their pool to say a lot about each."""

    @property
    def axes(self) -> tuple[int, ...]:
        return self.positions or self.features


def rescaled(diagonal: Tensor, sketch: Tensor, pooling: Pooling) -> Tensor:
    """The variance of the sketched sources, given what it would be with no correlation."""
    seen = _seen(sketch)
    if not pooling.axes:
        return seen
    ratio = seen.sum(pooling.axes, keepdim=True) / (diagonal.sum(pooling.axes, keepdim=True) + TINY)
    if pooling.local:
        rank = sketch.shape[0]
        ratio = ratio + (_nearby_ratio(seen, diagonal, len(pooling.positions)) - ratio) * (rank / (rank + 2))
    return (diagonal * ratio).lerp(seen, _trust(sketch, pooling))


def refitted(sketch: Tensor, var: Tensor, pooling: Pooling) -> Tensor:
    """The sketch with each entry scaled toward a better estimate of its variance.

    Later steps then inherit the noise in its correlations alone. That estimate is only good enough
    where positions are pooled, and scaling a few columns would weaken their correlations.
    """
    if not pooling.positions or sketch.shape[0] <= _MOST_UNSCALED_COLUMNS:
        return sketch
    gain = ((var + TINY) / (_seen(sketch).lerp(var, 1 / sketch.shape[0]) + TINY)).sqrt()
    return coarsely(lambda columns: columns * gain, sketch)


def _seen(sketch: Tensor) -> Tensor:
    return coarsely(lambda columns: columns.square().sum(0), sketch)


def _nearby_ratio(seen: Tensor, diagonal: Tensor, space: int) -> Tensor:
    pool, resize = _RESAMPLERS[space]
    window = [min(NEIGHBOURHOOD, size) for size in seen.shape[-space:]]
    pooled = batched(lambda t: pool(t, window, ceil_mode=True), space + 1)
    ratio = pooled(seen) / (pooled(diagonal.expand_as(seen)) + TINY)
    return batched(lambda t: resize(t, seen.shape[-space:], False), space + 1)(ratio)


def correlation(first: Tensor, second: Tensor, pooling: Pooling) -> Tensor:
    """The correlation, entry by entry, of two tensors sketched with the same probes."""
    sums = [(a * b).sum(0) for a, b in ((first, second), (first, first), (second, second))]
    own = sums[0] / (root(sums[1]) * root(sums[2]))
    if not (axes := pooling.axes):
        return own
    pooled = sums[0].sum(axes, keepdim=True) / ((root(sums[1]) * root(sums[2])).sum(axes, keepdim=True))
    return pooled + (own - pooled) * _trust(first, pooling)


def significant_sum(terms: Tensor) -> Tensor:
    """The sum over the columns, shrunk to zero where their own scatter could explain it."""
    rank, total = terms.shape[0], terms.sum(0)
    if rank == 1:
        return total
    noise = (rank * terms.square().sum(0) - total.square()) / (rank - 1)
    return total * (1 - _SQUARED_STANDARD_ERRORS * noise / (total.square() + TINY)).clamp(0, 1)


def _trust(sketch: Tensor, pooling: Pooling) -> float:
    rank = sketch.shape[0]
    return rank / (rank + (_HALF_TRUST_IF_DISTINCT if pooling.distinct else _HALF_TRUST_IF_ALIKE))
