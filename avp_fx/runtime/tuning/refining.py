"""Fits all the constants at once to the outputs' sampled moments, by Adam, for as long as that pays."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from avp_fx.core.numerics import TINY, finite, root
from avp_fx.estimators.heuristics import CONTEXT_UNITS
from avp_fx.estimators.interface import Design
from avp_fx.passes.plan.tuned import fitted
from avp_fx.results.result import Moments
from avp_fx.runtime.tuning.examples import Example
from avp_fx.runtime.tuning.sampled import Sampled
from avp_fx.runtime.tuning.scoring import Predict

# For a node with ample positions in a lesson. With fewer, each step is noisier, and a shift suffers most.
_RATE, _SHARE_FOR_A_SHIFT, _AMPLE_POSITIONS = 0.02, 0.2, 2000
# Beside the squared errors of the mean and the deviation.
_CONTRAST_WEIGHT, _QUIET_WEIGHT = 0.5, 0.03
_CHECKS, _PATIENCE = 10, 3


class Lesson(NamedTuple):
    example: Example
    outputs: Sequence[Sampled]


def learnt(design: Design, rows: int) -> list[tuple[Tensor, float]]:
    """The tensors to learn from lessons of so many rows, each with its rate."""
    found = []
    for n, own in fitted(design).constants.items():
        node = design.graph.nodes[n]
        ease = min(1, rows * node.size / math.prod(node.along(node.features)) / _AMPLE_POSITIONS) ** 0.25
        for role, x in own.items():
            rate = _RATE * ease * (_SHARE_FOR_A_SHIFT * ease**2 if role.startswith("shift") else 1)
            rate *= min(1, CONTEXT_UNITS / x.shape[-1]) ** 0.5 if role.endswith("weights") else 1
            if role != "usual":
                found.append((x, rate))
    return found


def loss(ours: Moments, true: Sampled, axis: int | None, usual: Sequence[float]) -> Tensor:
    """`usual` holds the mean squares of the deviation and of the contrast, over all lessons."""
    mean, var = ours.mean, ours.var
    std, scale = root(var), (true.std.square().mean() + usual[0]) / 2 + TINY
    apart = (finite(mean) - finite(true.mean)).nan_to_num(0)
    error = (std - true.std).square()
    total = (apart.square() + error).mean() / scale
    # The quiet entries are most of a map, and count for little above.
    total = total + _QUIET_WEIGHT * (error / ((std.detach() + true.std).square() / 4 + scale / 100)).mean()
    if axis is None or true.probs is None or true.contrast is None:
        return total
    own = (true.probs * (1 - true.probs) * var).sum(axis, keepdim=True)
    var = own - _between_classes(ours, true.probs, axis)
    scale = (true.contrast.square().mean() + usual[1]) / 2 + TINY
    contrast = (var.clamp_min(0) + 1e-4 * scale).sqrt()
    shift = apart - (true.probs * apart).sum(axis, keepdim=True)
    error = (contrast - true.contrast).square() + (true.probs * shift.square()).sum(axis, keepdim=True) / 4
    return total + _CONTRAST_WEIGHT * error.mean() / scale


def _between_classes(ours: Moments, probs: Tensor, axis: int) -> Tensor:
    """The sum of pᵢ pⱼ Cov(yᵢ, yⱼ) over different classes, for the factors of a fitted output."""
    whole: Any = ours._correlation
    gained, factors = (probs * whole.gain).movedim(axis, -1), whole.columns.flatten(1).T
    between = (gained @ factors).square() - gained.square() @ factors.square()
    scales = 1 if whole.scales is None else whole.scales.squeeze(axis + 1).movedim(0, -1)
    return (between * scales).sum(-1).unsqueeze(axis)


def _usual(outputs: Sequence[Sampled]) -> tuple[float, float]:
    stds = [x.std.square().mean() for x in outputs]
    contrasts = [x.std.new_zeros(()) if x.contrast is None else x.contrast.square().mean() for x in outputs]
    return float(torch.stack(stds).median()), float(torch.stack(contrasts).median())


def refine(
    predict: Predict,
    tensors: Sequence[tuple[Tensor, float]],
    lessons: Sequence[Lesson],
    axes: Sequence[int | None],
    steps: int,
    error: Callable[[], float],
) -> Iterator[None]:
    """Yields after each step. It leaves the tensors as they were when `error`, on other rows, was least."""
    optimiser = torch.optim.Adam(
        [{"params": [x], "lr": rate} for x, rate in tensors], betas=(0.9, 0.99), fused=True
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / 20, 1) * (1.02 - step / steps)
    )
    usual = [_usual(outputs) for outputs in zip(*(lesson.outputs for lesson in lessons), strict=True)]
    values, order = [x for x, _ in tensors], list[int]()
    least, best, stale = error(), [x.detach().clone() for x in values], 0
    for step in range(1, steps + 1):
        order = order or torch.randperm(len(lessons), device="cpu").tolist()
        example, outputs = lessons[order.pop()]
        optimiser.zero_grad()
        with torch.enable_grad():
            torch.stack([*map(loss, predict(example), outputs, axes, usual)]).sum().backward()
        if math.isfinite(torch.nn.utils.clip_grad_norm_(values, 1e-2)):
            optimiser.step()
            schedule.step()
        yield
        if step * _CHECKS % steps < _CHECKS:
            now = error()
            stale = 0 if now < least else stale + 1
            least, best = (least, best) if stale else (now, [x.detach().clone() for x in values])
            if stale == _PATIENCE:
                break
    for x, kept in zip(values, best, strict=True):
        x.requires_grad_(False).copy_(kept).grad = None
