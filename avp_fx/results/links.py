"""Outputs that are a softmax or a sigmoid of logits, whose moments come from the logits' distribution."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from statistics import NormalDist
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.core import gaussian
from avp_fx.core.correlation import Correlation, Estimate, from_gram
from avp_fx.core.numerics import TINY, root
from avp_fx.core.private import hint
from avp_fx.core.rows import Rows
from avp_fx.core.skew import bend_for, bent
from avp_fx.results.logits import Logits

LinkKind = Literal["softmax", "log_softmax", "sigmoid", "log_sigmoid"]
_LEAST_FAST_LAST_AXIS = 16


def _along_classes(function: Callable[[Tensor, int], Tensor], x: Tensor, dim: int) -> Tensor:
    """PyTorch's kernels are several times slower along a short last axis than across a long one."""
    if x.ndim < 3 or dim < x.ndim - 1 or hint(x.shape[dim]) >= _LEAST_FAST_LAST_AXIS:
        return function(x, dim)
    return function(x.mT, dim - 1).mT


FUNCTIONS: dict[LinkKind, Callable[[Tensor, Any], Tensor]] = {
    "softmax": partial(_along_classes, torch.softmax),
    "log_softmax": partial(_along_classes, torch.log_softmax),
    "sigmoid": lambda x, _: x.sigmoid(),
    "log_sigmoid": lambda x, _: F.logsigmoid(x),
}
_SKETCH_COLUMNS = 16
_MOST_CLASSES_FOR_GRAM = 128
_POINTS_FOR_QUANTILES = 2048
_NEAR_CERTAINTY = math.log(0.95)


def through_sigmoid(kind: LinkKind, _: Any, logits: Logits) -> Estimate:
    each = logits.marginal()
    parts = gaussian.integrated(
        lambda x: FUNCTIONS[kind](each.logit(x), None), each.mean, each.var, 32, False
    )
    values, slopes, fresh = parts
    mean = values[0] + each.mixed((values - values[0]).nan_to_num(0))
    var = each.mixed(slopes.square() * each.var + fresh + (values - mean).nan_to_num(0).square())
    return mean, var, logits.correlation.times(each.mixed(slopes))


def through_softmax(kind: LinkKind, dim: Any, logits: Logits) -> Estimate:
    shape = logits.mean.shape
    single = {axis for axis, size in enumerate(shape) if isinstance(size, int) and size == 1}
    independent = tuple(sorted(single.union(logits.correlation.independent) - {dim}))
    dense = len(independent) == len(shape) - 1 and shape[dim] <= _MOST_CLASSES_FOR_GRAM
    mean, var, spread = _integrated(kind, dim, logits, dense, tails=kind == "softmax")
    if kind == "log_softmax":
        # Rare events matter only to a class near certainty. The others are nearly linear in the logits,
        # which points of equal weight integrate exactly.
        sure = mean > _NEAR_CERTAINTY
        sure_mean, sure_var, _ = _integrated(kind, dim, logits, False, tails=True)
        gain = torch.where(sure, root(sure_var) / root(var), 1).movedim(dim, -1)
        spread = spread * gain[..., None] * gain[..., None, :] if dense else spread
        mean, var = torch.where(sure, sure_mean, mean), torch.where(sure, sure_var, var)
    if dense:
        return mean, var, from_gram(spread, Rows(tuple((size,) for size in shape), independent))
    untracked = tuple(axis for axis in range(len(shape)) if axis != dim and axis not in independent)
    return mean, var, Correlation(spread, kind="sketch", independent=independent, untracked=untracked)


def _integrated(kind: LinkKind, dim: int, logits: Logits, dense: bool, tails: bool) -> tuple[Tensor, ...]:
    """The mean and the variance; and the covariance matrix if `dense`, or else a few centred points."""
    function = FUNCTIONS[kind]
    centre = function(logits.mean, dim)
    total = shift = power = gram = centre.new_zeros(())
    columns: list[Tensor] = []
    for values, weights in logits.points(dim, tails):
        # A masked class has log-probability −∞ at every point, and so no variance.
        change = (function(values, dim + 1) - centre).masked_fill(centre.isneginf(), 0)
        weights = values.new_ones(values.shape[0], *[1] * centre.ndim) if weights is None else weights
        weighted = change * weights
        total, shift = total + weights.sum(0), shift + weighted.sum(0)
        power = power + (weighted * change).sum(0)
        if dense:
            left, right = (x.movedim(0, -1).movedim(dim, -2) for x in (weighted, change))
            gram = gram + left @ right.mT
        else:
            columns += change[: _SKETCH_COLUMNS - len(columns)].unbind()
    shift = shift / total
    if dense:
        along = shift.movedim(dim, -1)
        spread = gram / total.movedim(dim, -1)[..., None] - along[..., None] * along[..., None, :]
    else:
        spread = torch.stack(columns) - shift
    return centre + shift, (power / total - shift.square()).clamp_min(0), spread


def interval(kind: LinkKind, dim: int | None, logits: Logits, level: float) -> tuple[Tensor, Tensor]:
    """That of each probability's log-odds, which are nearly linear in the logits, through a sigmoid."""
    quantiles = NormalDist().inv_cdf(0.5 + level / 2) * logits.var.new_tensor([-1, 1])
    quantiles = quantiles.reshape(2, *[1] * logits.var.ndim)
    if dim is None:
        offsets = quantiles if logits.skew is None else bent(quantiles, logits.skew.own_bend)
        edges = logits.mean + root(logits.var) * offsets
    else:
        edges = _quantiles_of_odds(replace(logits, points_in_a_row=_POINTS_FOR_QUANTILES), dim, quantiles)
    low, high = FUNCTIONS["log_sigmoid" if kind.startswith("log") else "sigmoid"](edges, None)
    return low, high


def _quantiles_of_odds(logits: Logits, dim: int, normal: Tensor) -> Tensor:
    """At these quantiles of a standard normal. Three moments give them, and a count corrects them."""
    centre, count = _log_odds(logits.mean, dim), logits.count(dim)

    def changes() -> Iterator[Tensor]:
        for values, _ in logits.points(dim):
            yield (_log_odds(values, dim + 1) - centre).masked_fill(centre.isinf(), 0)

    sums: Any = sum(torch.stack([change.pow(k).sum(0) for k in (1, 2, 3)]) for change in changes())
    first, second, third = sums / count
    var = (second - first.square()).clamp_min(0)
    bend = bend_for((third - first * (3 * var + first.square())) / (var**1.5 + TINY))
    wanted, tail = normal, gaussian.upper_tail(normal.abs())
    for _ in range(2 if count >= _POINTS_FOR_QUANTILES else 0):
        edges = first + root(var) * bent(normal, bend)
        beyond = sum(((change[:, None] - edges) * wanted > 0).sum(0) for change in changes())
        # As if two more points lay beyond: where the level leaves too few to count, the moments stand.
        share = (beyond + 2) / (count + 2 / tail)
        normal = normal + (wanted + torch.special.ndtri(share) * wanted.sign())
    return centre + first + root(var) * bent(normal, bend)


def _log_odds(logits: Tensor, dim: int) -> Tensor:
    """log(p / (1 − p)) for each class. For the top one, 1 − p would be lost to rounding."""
    top = logits.argmax(dim, keepdim=True)
    lead = logits.gather(dim, top) - logits.scatter(dim, top, -torch.inf).logsumexp(dim, keepdim=True)
    logs = logits.log_softmax(dim).scatter(dim, top, -1.0)
    return (logs - (-logs.exp()).log1p()).scatter(dim, top, lead)
