"""Outputs that are a softmax or a sigmoid of logits, whose moments come from the logits' Gaussian."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.core import gaussian
from avp_fx.core.correlation import Correlation, Estimate, from_gram
from avp_fx.core.private import hint
from avp_fx.core.rows import Rows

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


def logit_points(
    mean: Tensor, var: Tensor, correlation: Correlation, dim: int
) -> tuple[int, Iterator[Tensor]]:
    """Fixed cubature points, of equal weight, for the Gaussian along `dim`: their number, and batches."""
    # The count must not depend on the batch size, or a row's result would.
    count = 64 if mean.shape[dim] > 256 else 256 if mean.ndim <= 2 else 32 if correlation.is_thin else 64
    count = len(correlation.columns) if correlation.kind == "samples" else count
    return count, (mean + deviation for deviation in correlation.deviations(var, dim, count))


def through_sigmoid(kind: LinkKind, _: Any, mean: Tensor, var: Tensor, correlation: Correlation) -> Estimate:
    value, slope, fresh = gaussian.integrated(lambda x: FUNCTIONS[kind](x, None), mean, var, 32, False)
    return value, slope.square() * var + fresh, correlation.times(slope)


def through_softmax(kind: LinkKind, dim: Any, mean: Tensor, var: Tensor, given: Correlation) -> Estimate:
    function = FUNCTIONS[kind]
    independent = tuple(axis for axis in given.independent if axis != dim)
    dense = len(independent) == mean.ndim - 1 and mean.shape[dim] <= _MOST_CLASSES_FOR_GRAM
    centre = function(mean, dim)
    count, batches = logit_points(mean, var, given, dim)
    shift = power = gram = mean.new_zeros(())
    columns: list[Tensor] = []
    for points in batches:
        # A masked class has log-probability −∞ at every point, and so no variance.
        change = (function(points, dim + 1) - centre).masked_fill(centre.isneginf(), 0)
        shift, power = shift + change.sum(0) / count, power + change.square().sum(0) / count
        if dense:
            stacked = change.movedim(0, -1).movedim(dim, -2)
            gram = gram + stacked @ stacked.mT / count
        else:
            columns += change[: _SKETCH_COLUMNS - len(columns)].unbind()
    if dense:
        along = shift.movedim(dim, -1)
        rows = Rows(tuple((size,) for size in mean.shape), independent)
        kept = from_gram(gram - along[..., None] * along[..., None, :], rows)
    else:
        untracked = tuple(axis for axis in range(mean.ndim) if axis != dim and axis not in independent)
        sketch = torch.stack(columns) - shift
        kept = Correlation(sketch, kind="sketch", independent=independent, untracked=untracked)
    return centre + shift, (power - shift.square()).clamp_min(0), kept
