"""Mean probabilities and their entropies, by cubature over Gaussian logits."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.core import gaussian
from avp_fx.results.links import FUNCTIONS

_BINARY_POINTS = 32


@dataclass(frozen=True)
class Cubature:
    """Probabilities at points of equal weight. The classes lie along `axis`, or each entry is binary."""

    count: int
    batches: Iterable[Tensor]
    axis: int | None

    def probs(self) -> Tensor:
        total: Any = sum(batch.sum(0) for batch in self.batches)
        return total / self.count

    def mutual_information(self) -> Tensor:
        probs: Any = 0
        expected: Any = 0
        for batch in self.batches:
            probs = probs + batch.sum(0)
            expected = expected + entropy(batch, None if self.axis is None else self.axis + 1).sum(0)
        return (entropy(probs / self.count, self.axis) - expected / self.count).clamp_min(0)


@dataclass(frozen=True)
class BinaryLogits:
    mean: Tensor
    var: Tensor

    def probs(self) -> Tensor:
        return gaussian.expectation(torch.sigmoid, self.mean, self.var, _BINARY_POINTS)

    def mutual_information(self) -> Tensor:
        def of_logit(logit: Tensor) -> Tensor:
            return F.softplus(-logit.abs()) + logit.abs() * torch.sigmoid(-logit.abs())

        expected = gaussian.expectation(of_logit, self.mean, self.var, _BINARY_POINTS)
        return (entropy(self.probs(), None) - expected).clamp_min(0)


def entropy(probs: Tensor, axis: int | None) -> Tensor:
    def term(p: Tensor) -> Tensor:
        return p * p.clamp_min(1e-30).log()

    return -(term(probs) + term(1 - probs) if axis is None else term(probs).sum(axis))


def of_logits(count: int, points: Iterable[Tensor], axis: int) -> Cubature:
    return Cubature(count, (FUNCTIONS["softmax"](batch, axis + 1) for batch in points), axis)


def of_probabilities(count: int, points: Iterable[Tensor], axis: int | None, logarithms: bool) -> Cubature:
    """For probabilities whose logits are unknown: points of their own Gaussian, moved back into range."""

    def valid(batch: Tensor) -> Tensor:
        probs = (batch.exp() if logarithms else batch).clamp(0, 1)
        return probs if axis is None else probs / probs.sum(axis + 1, keepdim=True)

    return Cubature(count, map(valid, points), axis)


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
    width = reach * share.sqrt()
    low, high = (torch.special.ndtr(edge / (1 - share).sqrt()) for edge in (centre - width, centre + width))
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
