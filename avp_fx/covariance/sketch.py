"""Reads variances and correlations off a few probe columns.

A sketch is unbiased but noisy. The diagonal is smooth but misses correlations, mostly by a factor
that similar entries share. So the sketch sets that factor, pooled over such entries, and counts
for more on its own as the rank grows.
"""

import os
from dataclasses import dataclass

from torch import Tensor

from avp_fx.covariance.numerics import TINY, root
from avp_fx.covariance.precision import coarsely


@dataclass(frozen=True)
class Pooling:
    """The axes, counted from the right, along which entries are alike. None of them indexes rows."""

    positions: tuple[int, ...] = ()
    features: tuple[int, ...] = ()


def rescaled(diagonal: Tensor, sketch: Tensor, pooling: Pooling) -> Tensor:
    """The variance of the sketched sources, given what it would be with no correlation."""
    seen = coarsely(lambda columns: columns.square().sum(0), sketch)
    pooled = diagonal
    for axes in (pooling.positions, pooling.features):
        if axes:
            pooled = pooled * (seen.sum(axes, keepdim=True) / (pooled.sum(axes, keepdim=True) + TINY))
    return pooled.lerp(seen, _trust(sketch, pooling))


def correlation(first: Tensor, second: Tensor, pooling: Pooling) -> Tensor:
    """The correlation, entry by entry, of two tensors sketched with the same probes."""
    sums = [(a * b).sum(0) for a, b in ((first, second), (first, first), (second, second))]
    own = sums[0] / (root(sums[1]) * root(sums[2]))
    axes = pooling.positions or pooling.features
    if not axes:
        return own
    pooled = sums[0].sum(axes, keepdim=True) / ((root(sums[1]) * root(sums[2])).sum(axes, keepdim=True))
    return pooled + (own - pooled) * _trust(first, pooling)


def _trust(sketch: Tensor, pooling: Pooling) -> float:
    rank = sketch.shape[0]
    return rank / (rank + float(os.environ.get("R0", 8))) if pooling.positions or pooling.features else 1.0
