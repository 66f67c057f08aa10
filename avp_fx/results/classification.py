"""Mean probabilities and their entropies, by cubature over the logits."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.core import gaussian
from avp_fx.core.layout import Map
from avp_fx.results.links import FUNCTIONS, LinkKind
from avp_fx.results.logits import Logits, Points

_BINARY_POINTS = 32


@dataclass(frozen=True)
class Cubature:
    """Probabilities at weighted points. The classes lie along `axis`, or each entry is binary."""

    batches: Iterable[Points]
    axis: int | None

    def probs(self) -> Tensor:
        total: Any = 0
        probs: Any = 0
        for values, weights in self.batches:
            total, probs = total + weights.sum(0), probs + (values * weights).sum(0)
        return probs / total

    def mutual_information(self) -> Tensor:
        total: Any = 0
        probs: Any = 0
        expected: Any = 0
        for values, weights in self.batches:
            total, probs = total + weights.sum(0), probs + (values * weights).sum(0)
            expected = expected + (entropy(values, self.axis, 1) * weights).sum(0)
        return information(probs / total, expected / total, self.axis)


@dataclass(frozen=True)
class Averaged:
    """The same, from means that are known."""

    mean_probs: Tensor
    mean_entropy: Tensor
    """With size 1 along `axis`."""
    axis: int | None

    def probs(self) -> Tensor:
        return self.mean_probs

    def mutual_information(self) -> Tensor:
        return information(self.mean_probs, self.mean_entropy, self.axis)


@dataclass(frozen=True)
class BinaryLogits:
    logits: Logits

    def probs(self) -> Tensor:
        return self._mean(torch.sigmoid)

    def mutual_information(self) -> Tensor:
        def of_logit(logit: Tensor) -> Tensor:
            return F.softplus(-logit.abs()) + logit.abs() * torch.sigmoid(-logit.abs())

        return information(self.probs(), self._mean(of_logit), None)

    def _mean(self, function: Map) -> Tensor:
        each = self.logits.marginal()
        means = gaussian.expectation(lambda x: function(each.logit(x)), each.mean, each.var, _BINARY_POINTS)
        return each.mixed(means)


@dataclass(frozen=True)
class ByPositions:
    """The classes are the words of a wide head, whose columns are made for a few positions at a time."""

    logits: Logits

    def probs(self) -> Tensor:
        return torch.cat([part.probs() for part in self._parts()], -2).reshape(self.logits.mean.shape)

    def mutual_information(self) -> Tensor:
        found = torch.cat([part.mutual_information() for part in self._parts()], -1)
        return found.reshape(self.logits.mean.shape[:-1])

    def _parts(self) -> Iterator[Cubature]:
        axis = self.logits.mean.ndim - 1
        return (Cubature(probability_points(part, axis, None), axis) for part in self.logits.by_positions())


Classes: TypeAlias = Cubature | Averaged | BinaryLogits | ByPositions


def information(probs: Tensor, expected_entropy: Tensor, axis: int | None) -> Tensor:
    found = (entropy(probs, axis) - expected_entropy).clamp_min(0)
    return found if axis is None else found.squeeze(axis)


def entropy(probs: Tensor, axis: int | None, lead: int = 0) -> Tensor:
    """With size 1 along `axis`, which is counted after `lead` axes."""

    def term(p: Tensor) -> Tensor:
        return p * p.clamp_min(1e-30).log()

    return -(term(probs) + term(1 - probs) if axis is None else term(probs).sum(axis + lead, keepdim=True))


def as_probabilities(values: Tensor, axis: int | None, kind: LinkKind | None) -> Tensor:
    """From values (points, *shape) of logits, or of the `kind` of function of them, moved back into range."""
    if kind is None:
        return values.sigmoid() if axis is None else FUNCTIONS["softmax"](values, axis + 1)
    probs = (values.exp() if kind.startswith("log") else values).clamp(0, 1)
    return probs if axis is None else probs / probs.sum(axis + 1, keepdim=True)


def integrated(given: Logits, axis: int | None, kind: LinkKind | None) -> Classes:
    """With a `kind`, `given` holds probabilities whose logits are unknown, or their logarithms."""
    if axis is None and kind is None and (given.correlation.kind != "samples" or given.noise is not None):
        return BinaryLogits(given)
    is_head = given.correlation.kind == "head" and kind is None and not torch.compiler.is_compiling()
    if is_head and axis and axis == given.mean.ndim - 1 and given.mean.numel():
        return ByPositions(given)
    return Cubature(probability_points(given, axis, kind), axis)


def probability_points(given: Logits, axis: int | None, kind: LinkKind | None) -> Iterator[Points]:
    if axis is None:
        points = given.separate_points()
    else:
        # A map has too few points to spare any, and only a confident row's tiny figures would gain.
        points = given.points(axis, tails=kind is None and given.mean.ndim <= 2)
    return (Points(as_probabilities(values, axis, kind), weights) for values, weights in points)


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
