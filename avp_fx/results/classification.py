"""Mean probabilities and their entropies, by cubature over the logits."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from statistics import NormalDist
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.core import gaussian
from avp_fx.core.numerics import FAR, plus
from avp_fx.results.links import FUNCTIONS, LinkKind
from avp_fx.results.logits import Logits, Points

_BINARY_POINTS = 32


class Averaged(NamedTuple):
    """Means over the noise. The classes lie along `axis`, or each entry is binary."""

    probs: Tensor
    entropy: Any
    """With size 1 along `axis`. None where it was not asked for."""
    axis: int | None

    def mutual_information(self) -> Tensor:
        return information(self.probs, self.entropy, self.axis)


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


def integrated(given: Logits, axis: int | None, kind: LinkKind | None, informs: bool) -> Averaged:
    """With a `kind`, `given` holds probabilities whose logits are unknown, or their logarithms.

    The mean entropy is left out unless it `informs`.
    """
    mean = given.mean
    if not mean.numel():
        return Averaged(mean * 0, mean * 0 if axis is None else mean.sum(axis, keepdim=True), axis)
    if axis is None and kind is None and (given.correlation.kind != "samples" or given.noise is not None):
        return _of_binary_logits(given, informs)
    if axis is None or kind is not None:
        return _of_probabilities(probability_points(given, axis, kind), axis, informs)
    # A masked class then has the probability 0 and a finite logarithm, whose product is 0.
    given = replace(given, mean=(mean - mean.detach().amax(axis, keepdim=True)).clamp_min(-FAR))
    is_head = given.correlation.kind == "head" and not torch.compiler.is_compiling()
    if not (is_head and axis and axis == mean.ndim - 1):
        return _in_pieces(given, axis, informs)
    probs, expected, _ = _joined([_in_pieces(part, axis, informs) for part in given.by_positions()], -2)
    return Averaged(
        probs.reshape(mean.shape), expected.reshape(*mean.shape[:-1], 1) if informs else None, axis
    )


def _in_pieces(given: Logits, axis: int, informs: bool) -> Averaged:
    if (cut := given.cut(axis)) is None:
        return _of_logits(_points_of_classes(given, axis, None), axis, informs)
    along, pieces = cut
    return _joined([_in_pieces(piece, axis, informs) for piece in pieces], along)


def _joined(parts: list[Averaged], along: int) -> Averaged:
    probs, entropies, axes = zip(*parts, strict=True)
    if len(parts) == 1:
        return parts[0]
    return Averaged(
        torch.cat(probs, along), None if entropies[0] is None else torch.cat(entropies, along), axes[0]
    )


def _of_logits(batches: Iterable[Points], axis: int, informs: bool) -> Averaged:
    """The entropy is log Σ eᶻ − Σ p z, which takes one logarithm for each point.

    It counts in bits, since on a CPU `exp2` is several times as fast as `exp`, and as `softmax`.
    """
    probs: Any = None
    bits: Any = None
    for logits, weights in batches:
        z = logits.sub_(logits.detach().amax(axis + 1, keepdim=True)).mul_(1 / math.log(2))
        odds = z.exp2()
        total = odds.sum(axis + 1, keepdim=True)
        weighted = odds / total if weights is None else odds * (weights / total)
        probs = plus(probs, weighted.sum(0))
        if informs:
            own = total.log2() if weights is None else total.log2() * weights
            bits = plus(bits, own.sum(0) - weighted.mul_(z).sum(0).sum(axis, keepdim=True))
    weight = probs.sum(axis, keepdim=True)
    return Averaged(probs / weight, bits * math.log(2) / weight if informs else None, axis)


def _of_probabilities(batches: Iterable[Points], axis: int | None, informs: bool) -> Averaged:
    """At points of equal weight."""
    count, probs, expected = 0, None, None
    for values, _ in batches:
        count, probs = count + values.shape[0], plus(probs, values.sum(0))
        expected = plus(expected, entropy(values, axis, 1).sum(0)) if informs else None
    assert probs is not None
    return Averaged(probs / count, None if expected is None else expected / count, axis)


def _of_binary_logits(given: Logits, informs: bool) -> Averaged:
    each = given.marginal()
    probs: Any = None
    expected: Any = None
    for values, weights in gaussian.weighted_points(each.mean, each.var, _BINARY_POINTS):
        logits = each.logit(values)
        probs = plus(probs, (logits.sigmoid() * weights).sum(0))
        if informs:
            behind = -logits.abs().clamp_max(FAR)
            own = F.softplus(behind).addcmul(behind, behind.sigmoid(), value=-1)
            expected = plus(expected, (own * weights).sum(0))
    return Averaged(each.mixed(probs), each.mixed(expected) if informs else None, None)


def _points_of_classes(given: Logits, axis: int, kind: LinkKind | None) -> Iterator[Points]:
    # A map has too few points to spare any, and only a confident row's tiny figures would gain.
    return given.points(axis, tails=kind is None and given.mean.ndim <= 2)


def probability_points(given: Logits, axis: int | None, kind: LinkKind | None) -> Iterator[Points]:
    points = given.separate_points() if axis is None else _points_of_classes(given, axis, kind)
    return (Points(as_probabilities(values, axis, kind), weights) for values, weights in points)


def probability_interval(mean: Tensor, var: Tensor, level: float) -> tuple[Tensor, Tensor]:
    """From the probit-normal with this mean and variance: skewed away from 0 and 1, as a probability is."""
    mean = mean.to(var.dtype)
    centre = torch.special.ndtri(torch.minimum(mean, 1 - mean).clamp_min(1e-12)) * (1 - 2 * (mean > 0.5))
    # Var Φ(z) is an integral over the angle whose sine is s² / (1 + s²). Newton's method finds that angle.
    nodes = [(place + 0.5) / 16 for place in range(16)]

    def density(angle: Tensor) -> Tensor:
        return (-centre.square() / (1 + angle.sin())).exp() / (2 * torch.pi)

    angle = torch.full_like(centre, 1.55)
    for _ in range(24):
        reached = sum(density(angle * node) for node in nodes) * angle / len(nodes)
        angle = (angle - (reached - var) / density(angle)).clamp(0, 1.55)
    share, reach = angle.sin(), NormalDist().inv_cdf(0.5 + level / 2)
    width, scale = reach * share.sqrt(), (1 - share).rsqrt()
    return gaussian.upper_tail((width - centre) * scale), gaussian.upper_tail(-(centre + width) * scale)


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
