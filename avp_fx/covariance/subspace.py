"""The correlations in a stack of dense layers, within each weight's leading singular directions.

Training aligns a layer with the directions that the layer before it amplifies, and that alignment is
what the diagonal misses. With W ≈ L Rᵀ of rank k, a row's correlations are a k × k matrix, which
costs less to carry than one column of a sketch, and has none of a sketch's noise.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.covariance.linearization import Map
from avp_fx.covariance.numerics import TINY, root
from avp_fx.covariance.precision import coarsely
from avp_fx.covariance.probes import probes


@dataclass(frozen=True)
class Subspace:
    """The covariance G L C Lᵀ G along the last axis, with G diagonal."""

    basis: Tensor
    """Lᵀ."""
    core: Tensor
    """C, for each row."""
    var: Tensor
    """The diagonal of L C Lᵀ."""
    gain: Tensor

    def scaled(self, push: Map) -> "Subspace":
        """After a step that treats each entry on its own."""
        return replace(self, gain=push(self.gain))


def through(matrix: Tensor, var: Tensor, known: Subspace | None, rank: int) -> tuple[Tensor, Subspace]:
    """The variance and correlations of W x. For independent entries of x, that variance is exact."""
    right = _leading_directions(matrix.detach(), min(rank, *matrix.shape))
    left = right @ matrix.T
    if known is None:
        core = _projected(var, right, right)
    else:
        link = _projected(known.gain, right, known.basis)
        independent = (var - known.gain.square() * known.var).clamp_min(0)
        core = _projected(independent, right, right) + link @ known.core @ link.mT
    within = core.flatten(-2) @ _pairs(left, left)
    beyond = coarsely(lambda v: F.linear(v, matrix.square() - (left.T @ right).square()), var)
    return (within + beyond).clamp_min(0), Subspace(left, core, within, within.new_ones(()).expand_as(within))


def _pairs(first: Tensor, second: Tensor) -> Tensor:
    return (first[:, None] * second).flatten(0, 1)


def _projected(diagonal: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """first diag(diagonal) secondᵀ for each row, as one matrix product."""
    return F.linear(diagonal, _pairs(first, second)).unflatten(-1, (len(first), len(second)))


def _leading_directions(matrix: Tensor, rank: int) -> Tensor:
    """As rows, by subspace iteration from a fixed start. It is in the graph, and so follows the weights."""
    right = probes(matrix.shape[:1], rank, 0, matrix) @ matrix
    for _ in range(2):
        right = torch.linalg.qr((right @ matrix.T @ matrix).T)[0].T
    return right


def gram_schmidt(matrix: Tensor, *_: Any) -> tuple[Tensor, None]:
    """The first factor of `torch.linalg.qr`, up to signs, in operators that every export format has."""
    found: list[Tensor] = []
    for column in (matrix / (matrix.abs().amax((0, 1)) + TINY)).split(1, 1):
        for basis in [torch.cat(found, 1)] * 2 if found else []:
            column = column - basis @ (basis.T @ column)
        # A column that the others span comes out as zero, and not as their rounding.
        found.append(column / root(column.square().sum() + 1e-16))
    return torch.cat(found, 1), None
