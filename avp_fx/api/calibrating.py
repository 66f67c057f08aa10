"""`calibrate`: fits the size of the uncertainty to labels."""

from collections.abc import Iterable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.api.predicting import batches
from avp_fx.api.transformed import Transformed
from avp_fx.core.errors import OptionError
from avp_fx.core.structure import leaves
from avp_fx.results.calibration import Calibration
from avp_fx.results.result import Moments
from avp_fx.runtime.capturing_module import as_call

Task = Literal["regression", "classification"]
_TEMPERATURES = torch.linspace(-3, 3, 17).exp()


@torch.no_grad()
def calibrate(
    net: Transformed,
    loader: Iterable[Any],
    *,
    task: Task | None = None,
    conformal: bool = False,
    dim: int | None = None,
    progress: bool = True,
) -> Transformed:
    """Fits the first floating-point output of `net` to held-out labels, in place, and returns `net`.

    For regression, it finds the scale of the deviation and the observation noise of greatest
    likelihood; for classification, the temperature of the logits. The fit replaces any earlier
    one, and is saved in the module's `state_dict`.

    Args:
        net: From `transform`.
        loader: Batches as for `predict`, with labels.
        task: By default "classification" for integer labels or an output of probabilities.
        conformal: For regression, makes `interval` split-conformal. Its coverage then holds whatever
            the errors' distribution.
        dim: The class axis. By default it is the one that the labels lack.
        progress: Whether to show a progress bar.
    """
    if not isinstance(net, Transformed):
        raise OptionError(f"calibrate takes the result of avp_fx.transform, not a {type(net).__name__}.")
    if task not in (None, "regression", "classification"):
        raise OptionError(f'task={task!r} is unknown. Choose "regression" or "classification".')
    parts = []
    for args, kwargs, labels in batches(net, loader, "Calibrating", progress):
        if not isinstance(labels, Tensor):
            raise OptionError(
                'calibrate needs labels: batches of (inputs…, labels), or mappings with a "labels" key.'
            )
        call = as_call(args, kwargs)
        result = next(x for x in leaves(net.prepared(call)(call.tensors)) if isinstance(x, Moments))
        is_real = labels.is_floating_point() and not result.is_probability
        task = task or ("regression" if is_real else "classification")
        if conformal and task == "classification":
            raise OptionError(
                "Conformal intervals are for regression. Leave conformal out to fit a temperature."
            )
        parts.append(_errors(result, labels) if task == "regression" else _losses(result, labels, dim))
    fitted = _noise(torch.cat(parts, 1), conformal) if task == "regression" else _temperature(sum(parts))
    net.calibration = Calibration({name: x.to(result.var) for name, x in fitted.items()})
    return net


def _errors(result: Moments, labels: Tensor) -> Tensor:
    """(2, labels, outputs): squared errors and variances. A table's outputs stay apart; others are pooled."""
    if result.is_probability:
        raise OptionError('The model returns probabilities, which take task="classification".')
    if labels.squeeze().shape != result.mean.squeeze().shape:
        raise OptionError(
            f"The labels have shape {tuple(labels.shape)}, and the output {tuple(result.shape)}."
        )
    pairs = torch.stack([(labels.reshape(result.shape) - result.mean).square(), result.var]).double().cpu()
    return pairs if result.mean.ndim == 2 else pairs.reshape(2, -1, 1)


def _noise(pairs: Tensor, conformal: bool) -> dict[str, Tensor]:
    pairs = pairs[:, pairs[0].isfinite().all(-1)]
    # Scores must come from labels that the fit has not seen. Two parameters need few.
    unseen = (torch.arange(pairs.shape[1]) % 4 != 0) & conformal
    error, var = pairs[:, ~unseen]
    unit = var.mean(0) + 1e-300

    def shape(share: Tensor) -> Tensor:
        return share * var / unit + (1 - share)

    # Given the variance's share, the best overall size has a closed form.
    shares = torch.linspace(0.005, 0.995, 100, dtype=var.dtype)
    losses = torch.stack([(error / var).mean(0).log() + var.log().mean(0) for var in map(shape, shares)])
    share = shares[losses.argmin(0)]
    size = (error / shape(share)).mean(0)
    fitted = {"scale": (size * share / unit).sqrt().squeeze(0), "noise_var": (size * (1 - share)).squeeze(0)}
    if conformal:
        error, var = pairs[:, unseen]
        scores = (error / (fitted["scale"].square() * var + fitted["noise_var"])).sqrt()
        fitted["scores"] = scores.flatten().sort().values
    return fitted


def _losses(result: Moments, labels: Tensor, dim: int | None) -> Tensor:
    """The batch's negative log-likelihood at each of the temperatures. Negative labels are ignored."""
    axis = None if labels.numel() == result.mean.numel() else _class_axis(result, labels, dim)
    labels = labels.reshape(result.shape) if axis is None else labels

    def loss(probs: Tensor) -> Tensor:
        if axis is None:
            known = labels >= 0
            return F.binary_cross_entropy(probs[known].clamp(0, 1), labels[known].float(), reduction="sum")
        known = (labels >= 0) & (labels < probs.shape[axis])
        chance = probs.movedim(axis, -1)[known].gather(-1, labels[known, None].long())
        return -chance.clamp_min(1e-30).log().sum()

    scaled = (result.scaled(1 / t, 1 / t).probs(axis) for t in _TEMPERATURES.tolist())
    return torch.stack([loss(probs.float()) for probs in scaled]).double().cpu()


def _class_axis(result: Moments, labels: Tensor, dim: int | None) -> int:
    shape = result.shape
    axes = [axis for axis in range(len(shape)) if (*shape[:axis], *shape[axis + 1 :]) == labels.shape]
    axes = [axis for axis in axes if (axis > 0 if dim is None else axis == dim % len(shape))]
    if len(axes) != 1:
        raise OptionError(
            f"Labels of shape {tuple(labels.shape)} do not say which axis of {tuple(shape)} "
            "holds the classes. Pass dim."
        )
    return axes[0]


def _temperature(losses: Any) -> dict[str, Tensor]:
    """The lowest point of the parabola through the best temperature and its neighbours, on a log scale."""
    place = int(losses.argmin().clamp(1, len(losses) - 2))
    before, here, after = losses[place - 1 : place + 2]
    offset = ((before - after) / (2 * (before - 2 * here + after).clamp_min(1e-12))).clamp(-1, 1)
    return {"temperature": _TEMPERATURES[place] * (_TEMPERATURES[1] / _TEMPERATURES[0]) ** offset}
