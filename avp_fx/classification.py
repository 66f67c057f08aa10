"""Mean probabilities and their entropies, by cubature over Gaussian logits."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.rules import gaussian

_BINARY_POINTS = 32


@dataclass(frozen=True)
class Summary:
    probs: Tensor
    entropy: Tensor
    expected_entropy: Tensor

    @property
    def mutual_information(self) -> Tensor:
        return (self.entropy - self.expected_entropy).clamp_min(0)

    def squeezed(self, dim: int) -> "Summary":
        return Summary(self.probs, self.entropy.squeeze(dim), self.expected_entropy.squeeze(dim))


def _entropy(probs: Tensor, axis: int | None) -> Tensor:
    def term(p: Tensor) -> Tensor:
        return -p * p.clamp_min(1e-30).log()

    return term(probs) + term(1 - probs) if axis is None else term(probs).sum(axis)


def _averaged(count: int, batches: Iterable[Tensor], axis: int | None) -> Summary:
    probs: Any = 0
    expected: Any = 0
    for batch in batches:
        probs = probs + batch.sum(0) / count
        expected = expected + _entropy(batch, None if axis is None else axis + 1).sum(0) / count
    return Summary(probs, _entropy(probs, axis), expected)


def of_logits(count: int, points: Iterable[Tensor], axis: int) -> Summary:
    return _averaged(count, (batch.softmax(axis + 1) for batch in points), axis)


def of_probabilities(count: int, points: Iterable[Tensor], axis: int | None, logarithms: bool) -> Summary:
    """For probabilities whose logits are unknown: points of their own Gaussian, moved back into range."""

    def valid(batch: Tensor) -> Tensor:
        probs = (batch.exp() if logarithms else batch).clamp(0, 1)
        return probs if axis is None else probs / probs.sum(axis + 1, keepdim=True)

    return _averaged(count, map(valid, points), axis)


def of_binary_logits(mean: Tensor, var: Tensor) -> Summary:
    def entropy(logit: Tensor) -> Tensor:
        return F.softplus(-logit.abs()) + logit.abs() * torch.sigmoid(-logit.abs())

    probs, expected = (gaussian.expectation(f, mean, var, _BINARY_POINTS) for f in (torch.sigmoid, entropy))
    return Summary(probs, _entropy(probs, None), expected)


def probability_interval(mean: Tensor, var: Tensor, level: float) -> tuple[Tensor, Tensor]:
    """From the probit-normal with this mean and variance: skewed away from 0 and 1, as a probability is."""
    centre = torch.special.ndtri(mean.double().clamp(1e-12, 1 - 1e-12))
    # Var Φ(z) is an integral over the angle whose sine is s² / (1 + s²). Newton's method finds that angle.
    nodes = (torch.arange(16, device=mean.device, dtype=torch.float64) + 0.5) / 16

    def density(angle: Tensor) -> Tensor:
        return (-centre.square() / (1 + angle.sin())).exp() / (2 * torch.pi)

    angle = torch.full_like(centre, 1.55)
    for _ in range(24):
        reached = sum(density(angle * node) for node in nodes) * angle / len(nodes)
        angle = (angle - (reached - var) / density(angle).clamp_min(1e-300)).clamp(0, 1.55)
    share, reach = angle.sin(), NormalDist().inv_cdf(0.5 + level / 2)
    low, high = (
        torch.special.ndtr((centre + side * reach * share.sqrt()) / (1 - share).sqrt()) for side in (-1, 1)
    )
    return low.to(var.dtype), high.to(var.dtype)


def surviving_axis(like: Tensor, dim: int, index: Any) -> int | None:
    """Where axis `dim` lies after indexing, if all of it is still there, in order."""
    places = torch.arange(like.numel(), device=like.device).reshape(like.shape)
    picked, stride, size = places[index], places.stride(dim), like.shape[dim]
    for axis in range(picked.ndim):
        along = picked.movedim(axis, -1)
        if along.shape[-1] != size or bool((along[..., 0] // stride % size).any()):
            continue
        if bool((along.diff() == stride).all()):
            return axis
    return None
