"""The leading singular directions of weights. They are found in the graph, and so follow the weights."""

from typing import NamedTuple

import torch
from torch import Tensor

from avp_fx.core.numerics import TINY, root
from avp_fx.core.probes import probes


class Truncated(NamedTuple):
    """W ≈ L Rᵀ, where R is orthonormal. Each tensor may have a leading axis for several W."""

    left: Tensor
    """Lᵀ."""
    right: Tensor
    """Rᵀ."""
    left_pairs: Tensor
    right_pairs: Tensor
    """The `pairs` of each with itself."""
    rest: Tensor
    """W² − (L Rᵀ)², entry by entry."""


def truncated(matrices: Tensor, rank: int) -> Truncated:
    """By subspace iteration from a fixed start."""
    fixed = matrices.detach()
    right = probes(fixed.shape[-2:-1], min(rank, *fixed.shape[-2:]), 0, fixed) @ fixed
    for _ in range(2):
        right = ORTHONORMAL(right @ fixed.mT @ fixed)
    left = right @ matrices.mT
    kept = left.mT @ right
    rest = matrices.square().addcmul(kept, kept, value=-1)
    return Truncated(left, right, pairs(left, left), pairs(right, right), rest)


def pairs(first: Tensor, second: Tensor) -> Tensor:
    """The product of each row of one with each row of the other."""
    return (first[..., None, :] * second[..., None, :, :]).flatten(-3, -2)


def gram_schmidt(rows: Tensor) -> Tensor:
    """`ORTHONORMAL`, in operators that every device and every export format has."""
    found: list[Tensor] = []
    for row in (rows / (rows.abs().amax((-2, -1), keepdim=True) + TINY)).split(1, -2):
        for basis in [torch.cat(found, -2)] * 2 if found else []:
            row = row - row @ basis.mT @ basis
        # A row that the others span comes out as zero, and not as their rounding.
        found.append(row / root(row.square().sum(-1, keepdim=True) + 1e-16))
    return torch.cat(found, -2)


def _by_cholesky(rows: Tensor) -> Tensor:
    """A few batched kernels, where QR takes many for each matrix. It squares the condition number."""
    if rows.device.type == "mps":  # which has no float64
        return gram_schmidt(rows)
    wide = rows.double()
    gram = wide @ wide.mT
    gram.diagonal(0, -2, -1).mul_(1 + 1e-13).add_(1e-300)
    factor = torch.linalg.cholesky_ex(gram).L
    solved = torch.linalg.solve_triangular(factor, wide, upper=False)
    return rows.new_empty(rows.shape).copy_(solved)


torch.library.define("avp_fx::orthonormal", "(Tensor rows) -> Tensor")
torch.library.impl("avp_fx::orthonormal", "default", _by_cholesky)
torch.library.register_fake("avp_fx::orthonormal", lambda rows: rows.new_empty(rows.shape))
ORTHONORMAL = torch.ops.avp_fx.orthonormal.default
"""Orthonormal rows, of which the first k span what the first k given ones do."""
