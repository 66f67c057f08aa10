"""Pictures, with matplotlib (the `plot` extra). Each function returns its figure."""

from collections.abc import Mapping
from typing import Any

import matplotlib.pyplot as plt
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from avp_fx.api.checking import Report
from avp_fx.api.labels import Labelled, as_labels, read_labels
from avp_fx.core.errors import OptionError
from avp_fx.results.result import Moments

_MOST_POINTS = 5000
_Where = Axes | None
_Points = tuple[Tensor, Tensor] | None


def _axes(ax: _Where, width: float) -> tuple[Any, Axes]:
    return (ax.figure, ax) if ax is not None else plt.subplots(figsize=(width, 4), layout="constrained")


def _values(tensor: Tensor) -> Any:
    return tensor.detach().float().cpu().numpy()


def band(
    x: Tensor, result: Moments, *, level: float = 0.95, data: _Points = None, ax: _Where = None
) -> Figure:
    """The mean and interval of one output against one input, and the points `data` = (inputs, targets)."""
    if x.numel() != result.mean.numel():
        raise OptionError(
            f"band needs one output for each x, and has {result.mean.numel()} for {x.numel()}. "
            "Index the result."
        )
    figure, ax = _axes(ax, 6)
    order = x.flatten().argsort()

    def along(tensor: Tensor) -> Any:
        return _values(tensor.flatten()[order])

    bands = {f"{level:.0%} interval": result}
    if bool(result.aleatoric_var.any()):
        bands["its epistemic part"] = Moments(result.mean, result.epistemic_var)
    for place, (label, part) in enumerate(bands.items()):
        low, high = map(along, part.interval(level))
        ax.fill_between(along(x), low, high, color="C0", alpha=0.2 + 0.15 * place, linewidth=0, label=label)
    ax.plot(along(x), along(result.mean), color="C0", label="mean")
    if data is not None:
        ax.scatter(_values(data[0]), _values(data[1]), s=6, color="0.2", label="data")
    ax.legend(frameon=False)
    return figure


def uncertainty_map(
    image: Tensor, maps: Tensor | Mapping[str, Tensor], *, prediction: Tensor | None = None
) -> Figure:
    """An image (channels, height, width) beside maps such as `out.entropy(1)[0]`, on one colour scale."""
    maps = {"uncertainty": maps} if isinstance(maps, Tensor) else maps
    if image.ndim not in (2, 3) or any(x.squeeze().ndim != 2 for x in maps.values()):
        raise OptionError("uncertainty_map takes one image and (height, width) maps. Index the batch first.")
    count, aspect = 1 + (prediction is not None) + len(maps), image.shape[-2] / image.shape[-1]
    figure, axes = plt.subplots(1, count, figsize=(3 * count + 0.7, 3 * aspect + 0.5), layout="constrained")
    picture = (image - image.min()) / (image.max() - image.min()).clamp_min(1e-12)
    picture = picture if picture.ndim == 2 else picture.permute(1, 2, 0) if len(picture) == 3 else picture[0]
    axes[0].imshow(_values(picture), cmap="gray")
    axes[0].set_title("image")
    if prediction is not None:
        most = max(19, int(prediction.max()))
        axes[1].imshow(_values(prediction), cmap="tab20", vmin=0, vmax=most, interpolation="nearest")
        axes[1].set_title("prediction")
    top = max(float(x.detach().max()) for x in maps.values())
    for ax, (title, x) in zip(axes[-len(maps) :], maps.items(), strict=True):
        drawn = ax.imshow(_values(x.squeeze()), cmap="magma", vmin=0, vmax=top)
        ax.set_title(title)
    figure.colorbar(drawn, cax=axes[-1].inset_axes((1.03, 0, 0.04, 1)))
    for ax in axes:
        ax.set_axis_off()
    return figure


def agreement(report: Report, *, ax: _Where = None) -> Figure:
    """The propagated deviations against the sampled ones, from `avp_fx.check`."""
    figure, ax = _axes(ax, 4.2)
    every = len(report.std) // _MOST_POINTS + 1
    ax.scatter(_values(report.sampled_std[::every]), _values(report.std[::every]), s=6, alpha=0.5, lw=0)
    top = 1.05 * float(torch.maximum(report.std, report.sampled_std).max())
    ax.axline((0, 0), slope=1, color="0.3", linewidth=1)
    ax.set(xlim=(0, top), xlabel=f"deviation of {report.samples:,} samples")
    ax.set(ylim=(0, top), ylabel="propagated deviation")
    ax.set_title(f"bias {report.bias:.2f}, worth {report.worth:,.0f} samples")
    return figure


def reliability(
    result: Moments, labels: Tensor, *, dim: int = -1, bins: int = 10, ax: _Where = None
) -> Figure:
    """Accuracy against confidence for class labels; for a regression's targets, the coverage of intervals."""
    pair = Labelled(result.detach(), as_labels(labels, result.mean.device))
    reading = read_labels([pair], "regression" if bool(result.aleatoric_var.any()) else None, dim)
    labels = reading.cleaned(pair)
    figure, ax = _axes(ax, 4.2)
    ax.axline((0, 0), slope=1, color="0.3", linewidth=1)
    if reading.task == "regression":
        levels, known = [(place + 0.5) / bins for place in range(bins)], (labels + result.mean).isfinite()
        inside = ((low <= labels) & (labels <= high) for low, high in map(result.interval, levels))
        covered = [float(hits[known].float().mean()) for hits in inside]
        ax.plot(levels, covered, marker="o")
        ax.set(xlim=(0, 1), ylim=(0, 1), xlabel="level of the interval", ylabel="share of labels inside it")
        return figure
    probs = pair.result.probs(reading.axis)
    if reading.axis is None:
        confidence, right = torch.maximum(probs, 1 - probs), torch.where(probs > 0.5, labels, 1 - labels)
    else:
        confidence, guess = probs.max(reading.axis, keepdim=True)
        is_guess = (labels == guess).float().masked_fill(labels.isnan(), torch.nan)
        right = is_guess if reading.is_index else labels.gather(reading.axis, guess)
    known = (confidence + right).isfinite()
    confidence, right = confidence[known].float().cpu(), right[known].float().cpu()
    place = (confidence * bins).long().clamp_max(bins - 1)
    counts, confidence, accuracy = (place.bincount(weights, bins) for weights in (None, confidence, right))
    error = float((confidence - accuracy).abs().sum() / counts.sum())
    points = _values(confidence / counts), _values(accuracy / counts)
    ax.plot(*points)
    ax.scatter(*points, s=_values(10 + 200 * counts / counts.sum()), zorder=3, clip_on=False)
    ax.set(xlim=(0, 1), ylim=(0, 1), xlabel="confidence", ylabel="accuracy")
    ax.set_title(f"expected calibration error {error:.3f}")
    return figure
