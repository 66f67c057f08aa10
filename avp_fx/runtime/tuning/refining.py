"""Fits all the constants at once to the outputs' sampled moments, by Adam, for as long as that pays."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from avp_fx.core.numerics import TINY, finite, root
from avp_fx.estimators.context import Constants
from avp_fx.estimators.heuristics import CONTEXT_UNITS, MOST_FEATURES_IN_A_CONTEXT
from avp_fx.results.result import Moments, variance_of_sum
from avp_fx.runtime.tuning.examples import Example
from avp_fx.runtime.tuning.sampled import Sampled
from avp_fx.runtime.tuning.scoring import Predict
import os
_RATE = float(os.environ.get("LR",0.02))
_RATE_OF_A_SHIFT = float(os.environ.get("LS",0.2))
# Beside the squared errors of the mean and the deviation.
_CONTRAST_WEIGHT, _QUIET_WEIGHT = float(os.environ.get("CW",0.5)), 0.03
_CHECKS, _PATIENCE = 10, 3


class Lesson(NamedTuple):
    example: Example
    outputs: Sequence[Sampled]


def learnt(constants: Sequence[Constants]) -> list[tuple[Tensor, float]]:
    """The tensors to learn, each with its rate. A vocabulary's are too many for so few rows."""

    def rate(role: str, x: Tensor) -> float:
        own = _RATE * (_RATE_OF_A_SHIFT if role.startswith("shift") else 1)
        return own * min(1, CONTEXT_UNITS / x.shape[-1]) ** 0.5 if role.endswith("weights") else own

    def is_learnt(role: str, x: Tensor) -> bool:
        return role != "usual" and max(x.shape, default=1) <= MOST_FEATURES_IN_A_CONTEXT

    return [(x, rate(role, x)) for own in constants for role, x in own.items() if is_learnt(role, x)]


def loss(ours: Moments, true: Sampled, axis: int | None, usual: Sequence[float]) -> Tensor:
    """`usual` holds the mean squares of the deviation and of the contrast, over all lessons."""
    std, scale = root(ours.var), (true.std.square().mean() + usual[0]) / 2 + TINY
    apart = (finite(ours.mean) - finite(true.mean)).nan_to_num(0)
    error = (std - true.std).square()
    total = (apart.square() + error).mean() / scale
    # The quiet entries are most of a map, and count for little above.
    total = total + _QUIET_WEIGHT * (error / ((std.detach() + true.std).square() / 4 + scale / 100)).mean()
    if axis is None or true.probs is None or true.contrast is None:
        return total
    var = (true.probs * ours.var).sum(axis, keepdim=True) - variance_of_sum(ours, true.probs, axis)
    scale = (true.contrast.square().mean() + usual[1]) / 2 + TINY
    contrast = (var.clamp_min(0) + 1e-4 * scale).sqrt()
    shift = apart - (true.probs * apart).sum(axis, keepdim=True)
    error = (contrast - true.contrast).square() + (true.probs * shift.square()).sum(axis, keepdim=True) / 4
    return total + _CONTRAST_WEIGHT * error.mean() / scale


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
    optimiser = torch.optim.Adam([{"params": [x], "lr": rate} for x, rate in tensors], betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min((step + 1) / 20, 1) * (1.02 - step / steps))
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
            print(step, 1/now, flush=True)
            stale = 0 if now < least else stale + 1
            least, best = (least, best) if stale else (now, [x.detach().clone() for x in values])
            if stale == _PATIENCE:
                break
    for x, kept in zip(values, best, strict=True):
        x.requires_grad_(False).copy_(kept).grad = None
