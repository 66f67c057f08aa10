"""`cross_entropy` and `nll_loss` of class indices, spelled out as a gather.

Exported with a varying batch, PyTorch's own lose the shape of an unreduced loss, and those over sequences
and maps have no rule.
"""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor


def _nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    of_logits: bool = False,
) -> Any:
    if target.is_floating_point() or input.ndim != target.ndim + 1:
        return NotImplemented
    if size_average is not None or reduce is not None:
        reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
    axis = min(1, target.ndim)
    log_p = input.log_softmax(axis) if of_logits else input
    ignored = target.long() == ignore_index
    index = target.long().masked_fill(ignored, 0)
    if weight is not None:
        log_p = log_p * weight.reshape(-1, *[1] * (log_p.ndim - axis - 1))
    picked = log_p.gather(axis, index.unsqueeze(axis)).squeeze(axis)
    if label_smoothing:
        picked = (1 - label_smoothing) * picked + label_smoothing * log_p.mean(axis)
    losses = (-picked).masked_fill(ignored, 0)
    if reduction in ("none", "sum"):
        return losses if reduction == "none" else losses.sum()
    counted = ~ignored if weight is None else weight.take(index).masked_fill(ignored, 0)
    return losses.sum() / counted.sum()


LIKELIHOODS: dict[Any, Callable[..., Any]] = {
    F.nll_loss: _nll_loss,
    F.cross_entropy: lambda *args, **kwargs: _nll_loss(*args, **kwargs, of_logits=True),
}
"""Each returns `NotImplemented` for a call that it leaves to PyTorch."""
