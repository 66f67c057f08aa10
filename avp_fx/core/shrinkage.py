"""Keeps what a few columns can show of a correlation matrix, and leaves the rest to its diagonal.

r columns Z give a matrix Z Zᵀ of rank r, under which any other direction is impossible. How much variance
lies in those directions shows when each column is left out in turn: it is the λ for which
(1 − λ) Z Zᵀ + λ I best predicts that column (Hoffbeck and Landgrebe's leave-one-out covariance). That
much is then taken equally from each eigenvalue, as the columns' noise is spread, so a strong direction stays.
"""

import math

import torch
from torch import Tensor

from avp_fx.core.devices import precise
from avp_fx.core.numerics import TINY

# With so many columns for each entry, no eigenvalue is far off.
_AMPLE_COLUMNS = 10
_SHARES = [2 ** (-step / 2) for step in (0, 0.25, 0.5, 1, 1.5, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24)]
_ELEMENTS_AT_ONCE = 2**20


def trusted(factor: Tensor) -> Tensor:
    """A factor (..., entries, columns) less its noise. No entry's variance grows."""
    size, rank = factor.shape[-2:]
    # Noisy correlations cost a density about n (n − 1) / 4 (r − n − 1) nats. Half of one is harmless.
    harmless = size == 1 or size * (size - 1) <= 2 * (rank - size - 1)
    if harmless or rank >= _AMPLE_COLUMNS * size or not factor.numel():
        return factor
    if rank == 1:
        return factor * 0
    std = (factor.detach().square().sum(-1, keepdim=True) + TINY).sqrt()
    unit = (factor.detach() / std).nan_to_num(0, 0, 0).reshape(-1, size, rank)
    pieces = [unit] if torch.compiler.is_compiling() else unit.split(_ELEMENTS_AT_ONCE // (size * rank) + 1)
    filters = torch.cat([_filter(precise(piece)).to(factor.dtype).to(factor.device) for piece in pieces])
    filters = filters.reshape(*factor.shape[:-2], *filters.shape[1:])
    return factor @ filters if size > rank else filters @ (factor / std) * std


def contrasts(centred: Tensor) -> Tensor:
    """For columns (count, …) that sum to zero: one fewer, uncorrelated, with the same outer products."""
    return centred[1:] - centred[:1] / (math.sqrt(len(centred)) + 1) if len(centred) > 1 else centred


def _filter(unit: Tensor) -> Tensor:
    """A symmetric matrix that shrinks `unit`, from its shorter side."""
    size, rank = unit.shape[-2:]
    values, vectors = torch.linalg.eigh(unit.mT @ unit if size > rank else unit @ unit.mT)
    values = values.clamp_min(0)
    # Each column's squared length along each eigenvector.
    lengths = vectors.square() * values[:, None] if size > rank else (unit.mT @ vectors).square()
    # An entry without variance counts for nothing.
    live, shares = values.sum(-1, keepdim=True), unit.new_tensor(_SHARES)

    weight = (1 - shares) * rank / (rank - 1)
    spectrum = values[..., None] * weight + shares
    distance = lengths @ spectrum.reciprocal()
    left = (1 - weight * distance).clamp_min(1e-12)
    volume = (spectrum / shares).log().sum(1) + live * shares.log()
    misfit = rank * volume + (left.log() + rank * distance / left).sum(1)
    residual = live * ((-misfit / 2).softmax(-1) * shares).sum(-1, keepdim=True)

    # The level at which min(value, level) sums to the residual.
    above = torch.arange(values.shape[-1], 0, -1, device=unit.device)
    level = ((residual - values.cumsum(-1) + values) / above).amax(-1, keepdim=True)
    kept = (1 - level / (values + TINY)).clamp(0, 1).sqrt()
    return vectors * kept[:, None] @ vectors.mT
