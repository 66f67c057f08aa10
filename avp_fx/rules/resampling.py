"""Average pooling and interpolation: fixed weights over space, the same for every channel."""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.core.layout import Map, batched
from avp_fx.rules.registry import aten, decomposition, rule
from avp_fx.rules.step import Random, Step, aligned, linear, require_fixed, with_defaults


def per_axis(value: int | Sequence[int], space: int) -> list[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * space if len(values) == 1 else values


def _over_space(x: Random, space: int, push: Map, spread: Map, mixes: bool = True, sums: bool = True) -> Step:
    axes = tuple(range(-space, 0))
    reads = aligned(x, axes if mixes else (), summed=axes if sums else (), renumbered=axes)
    return linear([x], [reads], batched(push, space + 1), batched(spread, space + 1), positions=axes)


def _separable(step: Step, x: Random, taps: Sequence[int], along: Map) -> Step:
    """`along(t, only)` is the operator on the last axis, where `only` cuts its settings down to one axis."""

    def matrix(axis: int) -> Tensor:
        def only(values: Sequence[Any], neutral: Any) -> list[Any]:
            return [*[neutral] * (len(taps) - 1), values[axis]]

        size = x.shape[axis]
        identity = torch.eye(size, dtype=x.mean.dtype, device=x.mean.device)
        return along(identity.reshape(1, size, *only(x.shape, 1)), only).reshape(size, -1).T

    def matrices() -> tuple[Tensor, ...]:
        return tuple(map(matrix, range(-len(taps), 0)))

    return replace(step, linearize=lambda: replace(step.linearize(), resampling=matrices), taps=tuple(taps))


def _avg_pool(op: Any, space: int, x: Random, kernel: Sequence[int], *settings: Any) -> Step:
    stride, padding, ceil_mode, count_include_pad, given = with_defaults(settings, (), 0, False, True, None)

    def pool(t: Tensor, divisor: int | None = given) -> Tensor:
        return op(t, kernel, stride, per_axis(padding, space), ceil_mode, count_include_pad, divisor)

    def spread(v: Tensor) -> Tensor:
        ones = v.new_ones(1, 1, *v.shape[-space:])
        return pool(v) * (pool(ones) / pool(ones, 1))

    overlaps = any(map(operator.lt, per_axis(stride or kernel, space), per_axis(kernel, space)))
    step = _over_space(x, space, pool, spread, overlaps)
    sizes, steps, margins = (per_axis(n, space) for n in (kernel, stride or kernel, padding))

    def along(t: Tensor, only: Any) -> Tensor:
        return op(t, only(sizes, 1), only(steps, 1), only(margins, 0), ceil_mode, count_include_pad)

    return step if given else _separable(step, x, sizes, along)


rule(aten.avg_pool2d.default)(partial(_avg_pool, aten.avg_pool2d.default, 2))
rule(aten.avg_pool3d.default)(partial(_avg_pool, aten.avg_pool3d.default, 3))


def _adaptive_avg_pool(op: Any, x: Random, size: Sequence[int]) -> Step:
    def spread(v: Tensor) -> Tensor:
        pooled = op(v, size)
        for axis in range(-len(size), 0):
            edges = torch.arange(size[axis] + 1, device=v.device) * v.shape[axis]
            counts = (edges[1:] + size[axis] - 1) // size[axis] - edges[:-1] // size[axis]
            pooled = pooled / counts.reshape(-1, *[1] * (-1 - axis))
        return pooled

    return _over_space(x, len(size), lambda t: op(t, size), spread)


def _adaptive_as_plain(x: Tensor, size: Sequence[int]) -> Any:
    if all(wanted == 1 for wanted in size):
        return x.mean(list(range(-len(size), 0)), keepdim=True)
    given = x.shape[-len(size) :]
    if all(isinstance(n, int) for n in (*given, *size)) and not any(map(operator.mod, given, size)):
        kernel = [n // m for n, m in zip(given, size, strict=True)]
        return x.clone() if math.prod(kernel) == 1 else (F.avg_pool2d, F.avg_pool3d)[len(size) - 2](x, kernel)
    return NotImplemented


for _name in ("adaptive_avg_pool2d", "adaptive_avg_pool3d"):
    _public, _kernel = getattr(aten, _name).default, getattr(aten, f"_{_name}").default
    rule(_public, _kernel)(partial(_adaptive_avg_pool, _kernel))
    decomposition(_public, _kernel)(_adaptive_as_plain)


def _squared_weights(resample: Map, periods: Sequence[int]) -> Map:
    """The map with each weight squared, from the map itself.

    No output reads two inputs that are a period apart, so one residue class at a time passes
    through without any cross term.
    """

    def spread(v: Tensor) -> Tensor:
        total = []
        for residues in itertools.product(*map(range, periods)):
            comb = v.new_ones(1, 1, *[1] * len(periods))
            for axis, (residue, period) in enumerate(zip(residues, periods, strict=True), -len(periods)):
                teeth = torch.arange(v.shape[axis], device=v.device) % period == residue
                comb = comb * teeth.reshape(-1, *[1] * (-1 - axis))
            total.append(resample(v * comb) * resample(comb))
        return sum(total[1:], total[0])

    return spread


def _interpolate(op: Any, space: int, taps: int, smooths: bool, x: Random, size: Any, *settings: Any) -> Step:
    def resample(t: Tensor) -> Tensor:
        return op(t, list(size), *settings)

    def along(t: Tensor, only: Any) -> Tensor:
        corners = [setting for setting in settings if isinstance(setting, bool)]
        scales = [*settings[len(corners) :], *[None] * space][:space]
        return op(t, only(size, 1), *corners, *only(scales, None))

    if taps == 1:
        return _separable(_over_space(x, space, resample, resample, sums=False), x, [1] * space, along)
    periods = [taps] * space
    if smooths:
        ratios = [int(n) / max(1, int(m) - 1) for n, m in zip(x.shape[-space:], size, strict=True)]
        pairs = zip(x.shape[-space:], ratios, strict=True)
        periods = [min(int(n), math.ceil(taps * max(1, ratio)) + 2) for n, ratio in pairs]
    step = _over_space(x, space, resample, _squared_weights(resample, periods))
    return step if smooths else _separable(step, x, periods, along)


def _with_size(op: Any, space: int, x: Tensor, size: Any, *settings: Any) -> Tensor:
    """PyTorch's own step from scale factors to a size would fix the batch size."""
    *corners, scales = settings
    scaled = () if size else zip(x.shape[2:], scales, strict=True)
    size = size or [n * int(s) if s == int(s) else torch.sym_int(n * s) for n, s in scaled]
    return op(x, size, *corners, *(scales or [None] * space))


# Each with its number of axes, and of taps along one.
INTERPOLATIONS = [
    *((f"{kind}{n}d", n, 1) for n in (1, 2, 3) for kind in ("upsample_nearest", "_upsample_nearest_exact")),
    ("upsample_linear1d", 1, 2),
    ("upsample_bilinear2d", 2, 2),
    ("upsample_trilinear3d", 3, 2),
    ("upsample_bicubic2d", 2, 4),
    ("_upsample_bilinear2d_aa", 2, 2),
    ("_upsample_bicubic2d_aa", 2, 4),
]
for _name, _space, _taps in INTERPOLATIONS:
    _op = getattr(aten, _name).default
    rule(_op)(partial(_interpolate, _op, _space, _taps, _name.endswith("_aa")))
    decomposition(getattr(aten, _name).vec)(partial(_with_size, _op, _space))


def _grid_sample(op: Any, x: Random, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Step:
    require_fixed(grid=grid)
    space = grid.shape[-1]

    def resample(t: Tensor) -> Tensor:
        # The grid belongs to the batch axis, so everything in front of that joins the channels.
        t = t if t.ndim > space + 2 else t.expand(grid.shape[0], *t.shape[1:])[None]
        front = t.shape[: -space - 2]
        images = t.flatten(0, len(front) - 1).transpose(0, 1).flatten(1, 2)
        sampled = op(images, grid, mode, padding, align_corners)
        return sampled.unflatten(1, (*front, -1)).movedim(0, len(front))

    axes = tuple(range(-space, 0))
    spread = _squared_weights(resample, [4 if mode == 2 else 2] * space)
    return linear([x], [aligned(x, axes)], resample, spread, positions=axes)


def grid_sampler(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    """`aten.grid_sampler` may choose cuDNN's kernel, which cannot be traced."""
    op = aten.grid_sampler_2d if input.ndim == 4 else aten.grid_sampler_3d
    return op.default(input, grid, interpolation_mode, padding_mode, align_corners)


for _op in (aten.grid_sampler.default, aten.grid_sampler_2d.default, aten.grid_sampler_3d.default):
    rule(_op)(partial(_grid_sample, grid_sampler))
