"""Makes inputs that stand for what was not foreseen, out of those at hand."""

import torch
from torch import Tensor

_LEAST_LENGTH_TO_VARY = 8
# As powers of two, at full strength: the usual contrasts, those of a faded input, and a variance's spread.
_CONTRASTS, _FADED, _VARIANCE_SPREAD = (-0.5, 1.0), (-6.0, -1.0), 3.0
_SHARE_FADED = 0.15


def stretched(x: Tensor, rows: int, axis: int, factor: float) -> Tensor:
    """Halved; or lengthened by the next rows, as a repeat is not like text. The marks of both ends stay."""
    if (length := x.shape[axis]) < _LEAST_LENGTH_TO_VARY or factor == 1:
        return x
    inner = x.narrow(axis, 1, length - 2)
    parts = [inner.roll(shift, rows) for shift in range(int(factor))] or [
        inner.narrow(axis, 0, length // 2 - 1)
    ]
    return torch.cat([x.narrow(axis, 0, 1), *parts, x.narrow(axis, -1, 1)], axis)


def rescaled_variance(var: Tensor, strength: float) -> Tensor:
    return var * 2 ** (_VARIANCE_SPREAD * strength * float(torch.randn((), device="cpu")))


def distorted(x: Tensor, peers: Tensor, rows: int | None, strength: float, is_tame: bool) -> Tensor:
    """`peers` has more rows like those of `x`. With `is_tame`, whole numbers take only their values."""
    if x.layout != torch.strided or x.is_complex() or not x.numel() or len(peers.unique()) <= 2:
        return x  # such as a mask
    if x.is_floating_point() and not torch.equal(peers, peers.round()):
        return _distorted_values(x, peers, rows, strength)
    if rows is None:
        return x  # such as a graph's edges
    if is_tame:
        drawn = peers.gather(rows, torch.randint(peers.shape[rows], x.shape, device=x.device))
    else:
        low, high = peers.amin(rows, keepdim=True), peers.amax(rows, keepdim=True)
        drawn = low + (torch.rand(x.shape, device=x.device) * (high - low)).to(torch.int64).to(x.dtype)
    return torch.where(torch.rand(x.shape, device=x.device) < strength, drawn, x)


def _distorted_values(x: Tensor, peers: Tensor, rows: int | None, strength: float) -> Tensor:
    """Flips, shifts, another contrast and noise. An image keeps its texture, and loses its layout."""
    moved, chances = x, torch.rand(x.ndim + 1, 3, device="cpu").tolist()
    for axis, (flip, roll, share) in zip(range(x.ndim), chances, strict=False):
        # A table's columns may have units of their own.
        if axis != rows and x.ndim > 2:
            moved = moved.flip(axis) if flip < strength / 2 else moved
            moved = moved.roll(int(share * x.shape[axis]), axis) if roll < strength / 2 else moved
    over = [axis for axis in range(x.ndim) if x.ndim > 2 or axis == (rows or 0)]
    centre, std = peers.mean(over, keepdim=True), peers.std(over, correction=0, keepdim=True)
    (contrast, noise, fade), sizes = chances[-1], [n if axis < 2 else 1 for axis, n in enumerate(x.shape)]
    low, high = _FADED if fade < _SHARE_FADED else _CONTRASTS
    moved = moved - centre + strength * std * torch.randn_like(x) * noise**2 / 3
    moved = centre + moved * 2 ** (strength * (low + (high - low) * contrast))
    moved = moved + strength * std * x.new_empty(sizes).normal_() / 2
    return moved.clamp(peers.amin(over, keepdim=True), peers.amax(over, keepdim=True))
