"""Works out what labels mean for an output: targets, class numbers, or the probabilities of classes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from avp_fx.core.devices import moved
from avp_fx.core.errors import OptionError
from avp_fx.results.calibration import softmax_axis
from avp_fx.results.result import Moments

Task = Literal["regression", "classification"]
IGNORED = -100
_VOID = 255  # of segmentation maps
_SUM_TOLERANCE = 0.02  # soft labels may have been rounded


class Labelled(NamedTuple):
    result: Moments
    labels: Tensor
    """From `as_labels`."""
    is_per_token: bool = False
    """Whether the output's second axis is known to be that of the tokens."""


def as_labels(labels: Any, device: torch.device) -> Tensor:
    try:
        return moved(labels if isinstance(labels, Tensor) else torch.as_tensor(labels, device="cpu"), device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise OptionError(
            f"The labels are a {type(labels).__name__} that is no array of numbers. Give one tensor of them, "
            "for the model's first floating-point output."
        ) from error


def as_real(labels: Tensor) -> Tensor:
    """In a type that has NaN, and that holds any class number exactly."""
    return labels if labels.dtype == torch.float64 else labels.float()


@dataclass(frozen=True)
class Reading:
    """One meaning for the labels of every batch."""

    task: Task
    axis: int | None = None
    """That of the classes. With None, each entry is a target or a binary label of its own."""
    is_index: bool = False
    """Whether the labels are class numbers, and not one probability for each entry."""
    is_signed: bool = False
    """Whether two classes are written -1 and 1."""
    skips_ignored: bool = True
    """Whether a target of -100 marks a gap, as it does where no other target comes near."""

    def cleaned(self, pair: Labelled) -> Tensor:
        """The labels in the output's shape, with NaN for each that is to be ignored.

        Class numbers have size 1 along the class axis.
        """
        shape, labels = pair.result.shape, as_real(pair.labels)
        if not (self.axis in _class_axes(labels, shape) if self.is_index else _is_alike(labels, shape)):
            raise _misfit(pair)
        if self.task == "regression":
            gaps = labels.isinf() | ((labels == IGNORED) & self.skips_ignored)
            return labels.masked_fill(gaps, torch.nan).reshape(shape)
        labels = labels.masked_fill((labels == -1) & self.is_signed, 0)
        if self.is_index:
            assert self.axis is not None
            return _class_numbers(labels, shape[self.axis]).reshape(_without(shape, self.axis, keep=True))
        return _probabilities(labels.reshape(shape), self.axis)


def _class_numbers(labels: Tensor, classes: int) -> Tensor:
    labels = labels.masked_fill(_is_mark(labels, classes), torch.nan)
    if len(wrong := labels[(labels >= classes) | (labels.frac() > 0)]):
        raise OptionError(
            f"A label is {float(wrong.max()):g}, and the output's {classes} classes are numbered 0 to "
            f"{classes - 1}. If the labels count from 1, subtract 1. Set those to be ignored to {IGNORED}."
        )
    return labels


def _probabilities(labels: Tensor, axis: int | None) -> Tensor:
    labels = labels.masked_fill(_is_mark(labels, 2), torch.nan)
    if len(wrong := labels[(labels < 0) | (labels > 1 + _SUM_TOLERANCE)]):
        raise OptionError(
            f"A label is {float(wrong[0]):g}, and a classifier's label for one output lies from 0 to 1. "
            f'Set labels to be ignored to {IGNORED}, or pass task="regression".'
        )
    if axis is None:
        return labels.clamp_max(1)
    total = labels.sum(axis, keepdim=True)
    if bool((((total - 1).abs() > _SUM_TOLERANCE) & (total != 0)).any()):
        raise OptionError(
            f"The classes lie along axis {axis}, and some labels do not sum to 1 along it. For labels that "
            "are each a yes or a no, end the model in a sigmoid."
        )
    # A row of zeros, as padding has, becomes NaN.
    return labels / total


def _is_mark(labels: Tensor, classes: int) -> Tensor:
    """Whether each is one of the usual marks for a label to be ignored."""
    return ((labels < 0) & (labels == labels.floor())) | ((labels == _VOID) & (classes <= _VOID))


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _without(shape: Sequence[int], axis: int, keep: bool = False) -> list[int]:
    return [*shape[:axis], *[1] * keep, *shape[axis + 1 :]]


def _is_alike(labels: Tensor, shape: Sequence[int]) -> bool:
    return _squeezed(labels.shape) == _squeezed(shape)


def _class_axes(labels: Tensor, shape: Sequence[int]) -> set[int]:
    """The axes of the output that the labels could lack."""
    axes = {axis for axis, size in enumerate(shape) if size > 1 and _is_alike(labels, _without(shape, axis))}
    is_flattened = len(shape) == 2 and labels.numel() == shape[0] and shape[1] > 1
    return axes | {1} if is_flattened else axes


def could_label(labels: Tensor, shape: Sequence[int]) -> bool:
    """Whether some reading makes these the labels of an output of that shape."""
    if _is_alike(labels, shape):
        return True
    values = as_real(labels).nan_to_num(0)
    in_range = ((values <= shape[axis]) | (values == _VOID) for axis in _class_axes(labels, shape) - {0})
    return any(bool((fits & (values.frac() == 0)).all()) for fits in in_range)


def _misfit(pair: Labelled) -> OptionError:
    return OptionError(
        f"The labels have shape {tuple(pair.labels.shape)}, and the model's first floating-point output "
        f"{tuple(pair.result.shape)}. Targets need the output's shape, and class numbers lack its class "
        "axis. To choose another output, give transform a select."
    )


def read_labels(pairs: Sequence[Labelled], task: Task | None, dim: int | None) -> Reading:
    """The reading that suits all of `pairs`. `task` and `dim` are the user's, if given."""
    first = pairs[0].result
    if dim is not None and not -len(first.shape) <= dim < max(1, len(first.shape)):
        raise OptionError(f"dim={dim} is out of range for shape {tuple(first.shape)}.")
    dim = None if dim is None else dim % max(1, len(first.shape))
    if first.is_probability and task == "regression":
        raise OptionError('The model returns probabilities, which take task="classification".')
    values = torch.cat([as_real(pair.labels).unique() for pair in pairs])
    values = values[values.isfinite()].unique()
    regression = Reading("regression", skips_ignored=bool((values[values < IGNORED / 2] == IGNORED).all()))
    if task == "regression":
        return regression
    if not all(_is_alike(pair.labels, pair.result.shape) for pair in pairs):
        lacked = _index_axis(pairs, dim)
        return Reading("classification", lacked, True, _is_signed(values, first.shape[lacked]))
    axis = _simplex_axis(pairs, dim)
    is_said = task is not None or first.is_probability
    if not (is_said or _are_classes(pairs, values, axis)):
        return regression
    return Reading("classification", axis, is_signed=_is_signed(values, 2))


def _is_signed(values: Tensor, classes: int) -> bool:
    seen = set(values[values != IGNORED][:3].tolist())
    if seen == {0, _VOID} and classes <= _VOID:
        raise OptionError(
            f"The labels are all 0 or {_VOID}, which marks those to be ignored. If {_VOID} means the class, "
            f"divide the labels by {_VOID}."
        )
    return classes == 2 and seen == {-1, 1}


def _index_axis(pairs: Sequence[Labelled], dim: int | None) -> int:
    first = pairs[0].result
    dim = softmax_axis(first) if dim is None else dim
    axes = set(range(1, len(first.shape))) if dim is None else {dim}
    for pair in pairs:
        axes &= _class_axes(pair.labels, pair.result.shape)
        if not axes or bool((as_real(pair.labels).frac().abs() > 0).any()):
            raise _misfit(pair)
    axes = axes - {1} if len(axes) > 1 and pairs[0].is_per_token else axes
    if len(axes) > 1:
        raise OptionError(
            f"Labels of shape {tuple(pairs[0].labels.shape)} do not say which axis of {tuple(first.shape)} "
            "holds the classes. Pass dim."
        )
    (axis,) = axes
    if first.is_probability and softmax_axis(first) is None:
        raise OptionError(
            "The model ends in a sigmoid, so each output needs a label of its own. Pass "
            "torch.nn.functional.one_hot(labels), or have the model return its logits."
        )
    return axis


def _simplex_axis(pairs: Sequence[Labelled], dim: int | None) -> int | None:
    """The axis along which one-hot or soft labels sum to one, if there is one."""
    first = pairs[0].result
    if first.is_probability:
        return softmax_axis(first)

    def sums_to_one(axis: int) -> bool:
        labels = (as_real(pair.labels).reshape(pair.result.shape) for pair in pairs)
        totals = torch.cat([x.masked_fill(x < 0, torch.nan).sum(axis).flatten() for x in labels])
        # A token of padding may have no class. In a table, a row of zeros says that labels are separate.
        totals = totals[totals.isfinite() & ((totals != 0) | (not pairs[0].is_per_token))]
        return len(totals) > 0 and bool(((totals - 1).abs() <= _SUM_TOLERANCE).all())

    axes = [a for a, size in enumerate(first.shape) if (a > 0 or a == dim) and size > 1 and sums_to_one(a)]
    if len(axes) > 1 and dim not in axes:
        raise OptionError(f"The labels sum to 1 along each of the axes {axes}. Pass the classes' as dim.")
    return dim if dim in axes else next(iter(axes), None)


def _are_classes(pairs: Sequence[Labelled], values: Tensor, axis: int | None) -> bool:
    """For labels of the output's shape: whether the output is their logit, and not an estimate of them."""
    is_whole = not pairs[0].labels.is_floating_point()
    marks = torch.isin(values, values.new_tensor([-1, IGNORED, _VOID]))
    if not bool(((values >= 0) & (values <= 1) | marks).all()):
        if is_whole and values[~marks].tolist() == [1, 2]:
            raise OptionError(
                'The labels are all 1 or 2. For two classes, subtract 1; for targets, pass task="regression".'
            )
        return False
    if is_whole:
        return True
    is_signed = values.tolist() == [-1, 1]
    means = torch.cat([pair.result.mean.flatten() for pair in pairs]).float()
    labels = torch.cat([pair.labels.flatten() for pair in pairs]).float()
    known = means.isfinite() & (((labels >= 0) & (labels <= 1)) | (is_signed & (labels == -1)))
    means, labels = means[known], labels[known]
    spread = labels.var(correction=0) if len(labels) else math.inf
    # A model that was trained to return the labels themselves comes nearer to them than their average does.
    if not is_signed and bool((means - labels).square().mean() < spread):
        if axis is None:
            return False
        totals = torch.cat([pair.result.mean.sum(axis).flatten() for pair in pairs])
        return bool((totals - 1).square().nanmean() > 0.1)
    if axis is not None or bool((labels.frac() == 0).all()):
        return True
    # Fractions are soft labels only if the output's sigmoid, at some temperature, explains them.
    errors = ((torch.sigmoid(means * 2.0**power) - labels).square().mean() for power in range(-6, 4))
    return len(labels) >= 32 and bool(min(errors) < 0.5 * spread)
