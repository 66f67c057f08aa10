"""Joins the correlations of separate calls, keeping once what they share, such as a layer's weight."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.core.correlation import Correlation
from avp_fx.core.entries import numbered
from avp_fx.core.layer_output import LayerOutput
from avp_fx.core.numerics import with_columns


def joined(parts: Sequence[Correlation], variances: Sequence[Tensor]) -> Correlation:
    """Of separate calls, along the first axis."""
    if all(_same_head(parts[0], part) for part in parts):
        return _joined_heads(parts, variances)
    parts = [part.multiplied_out() for part in parts]
    first, shapes = parts[0], [var.shape for var in variances]

    def cat(stacks: Sequence[Any]) -> Tensor:
        return torch.cat([x.expand(len(x), *shape) for x, shape in zip(stacks, shapes, strict=True)], 1)

    if first.kind == "samples":
        count = min(len(part.columns) for part in parts)
        return Correlation(cat([part.columns[:count] for part in parts]), kind="samples")
    pairs, gain = list(zip(parts, variances, strict=True)), _joined_gain(parts, variances)
    if first.kind == "layer" and all(_same_layer(first, part) for part in parts):
        return replace(_joined_layers(first, [part.layer_output(var) for part, var in pairs]), gain=gain)
    alike = len({(p.kind, p.independent, p.untracked, len(p.columns)) for p in parts}) == 1
    if alike and 0 in first.independent and all(part.scales is None for part in parts):
        return replace(first, columns=cat([part.columns for part in parts]), gain=gain)
    if alike and 0 in first.independent and (scales := _joined_scales(parts, shapes)) is not None:
        return replace(first, scales=scales, gain=gain)
    # A sketch stays one, as only then is it known not to be exact.
    if any(part.kind != "sketch" for part in parts):
        parts = [part.as_factor(var) for part, var in pairs]
    labels = _labels_apart(parts, variances)
    if (scales := _joined_scales(parts, shapes)) is not None:
        return Correlation(parts[0].columns, scales, gain, cat(labels))
    count = max(len(part.columns) for part in parts)
    columns = cat([with_columns(part.scaled_columns(), count) for part in parts])
    return Correlation(columns, labels=cat(labels), kind=parts[0].kind)


def _joined_gain(parts: Sequence[Correlation], variances: Sequence[Tensor]) -> Tensor | None:
    if all(part.gain is None for part in parts):
        return None
    pairs = zip(parts, variances, strict=True)
    return torch.cat([torch.ones_like(var) if part.gain is None else part.gain for part, var in pairs])


def _labels_apart(parts: Sequence[Correlation], variances: Sequence[Tensor]) -> list[Tensor]:
    """Each part's labels, renumbered so that no two parts share an entry or a block."""
    labels = [part.entry_labels(var) for part, var in zip(parts, variances, strict=True)]
    starts = accumulate((int(own.max()) + 1 if own.numel() else 0 for own in labels), initial=0)
    return [torch.cat([own[:2] + start, own[2:]]) for own, start in zip(labels, starts, strict=False)]


def _same_head(first: Correlation, other: Correlation) -> bool:
    """Whether the two have one weight, and a first axis that is not its words."""
    if not first.kind == other.kind == "head" or first.columns.ndim < 3:
        return False
    return first.scales is other.scales or torch.equal(first.head.weight, other.head.weight)


def _joined_heads(parts: Sequence[Correlation], variances: Sequence[Tensor]) -> Correlation:
    count = max(len(part.columns) for part in parts)
    hidden = torch.cat([with_columns(part.columns, count) for part in parts], 1)
    labels = torch.cat(_labels_apart(parts, [var[..., :1] for var in variances]), 1)
    return Correlation(hidden, parts[0].scales, _joined_gain(parts, variances), labels, "head")


def _joined_layers(first: Correlation, outputs: Sequence[LayerOutput]) -> Correlation:
    """A smaller input is padded at its ends with entries that have no noise, which changes no output."""
    shapes = {x.layer.noise.shape[1:] for x in outputs}
    largest = [max(sizes) for sizes in zip(*shapes, strict=True)]

    def padded(noise: Tensor) -> Tensor:
        gaps = [wanted - size for wanted, size in zip(largest, noise.shape[1:], strict=True)]
        return F.pad(noise, [n for gap in gaps[::-1] for n in (0, gap)]) if any(gaps) else noise

    noise = torch.cat([padded(x.layer.noise) for x in outputs])
    whole = replace(first, scales=noise)
    if len(shapes) == 1 and outputs[0].arrangement.keeps_rows and all(x.places is None for x in outputs):
        return whole
    shape = replace(outputs[0].layer, noise=noise).shape
    numbers = numbered(shape, range(len(shape)), noise.device).split([len(x.layer.noise) for x in outputs])
    pairs = zip(outputs, numbers, strict=True)
    places = torch.cat([own[tuple(map(slice, x.layer.shape))].flatten()[x.located()] for x, own in pairs])
    return replace(whole, labels=places[None], independent=())


def _same_layer(first: Correlation, other: Correlation) -> bool:
    """Whether the two differ only in their rows, which are independent, and in sizes that can be padded."""
    if first.settings != other.settings or first.scales is None or other.scales is None:
        return False
    has_rows = first.scales.ndim >= first.columns.ndim
    apart = has_rows and -first.scales.ndim not in first.settings[1]
    fixed = zip(*((x.columns, *(x.resampling or ())) for x in (first, other)), strict=False)
    # A dense layer with no shared mask loses nothing as a factor.
    can_pad = any(first.settings[:2]) and not first.resampling and first.scales.ndim == other.scales.ndim
    fits = can_pad or first.scales.shape[1:] == other.scales.shape[1:]
    return apart and fits and all(torch.equal(*x) for x in fixed)


def _joined_scales(parts: Sequence[Correlation], shapes: Sequence[Sequence[int]]) -> Tensor | None:
    """Where the parts share one matrix, which then need not be written out for each row."""
    columns, stacks = parts[0].columns, [part.scales for part in parts if part.scales is not None]
    if len(stacks) < len(parts) or any(part.kind != "factor" for part in parts) or columns.shape[1] != 1:
        return None
    if not all(torch.equal(part.columns, columns) for part in parts):
        return None
    rest = torch.broadcast_shapes(*(x.shape[2:] for x in stacks))
    return torch.cat([x.expand(len(x), shape[0], *rest) for x, shape in zip(stacks, shapes, strict=True)], 1)
