"""Along which axes an operator can be evaluated a slice at a time, and what a slice reads of its operands."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import fx

from avp_fx.passes.editing import aten, families, family

Shape = Callable[[fx.Node], Sequence[int]]
"""Empty for what is not a tensor."""

RESHAPES = families("reshape view squeeze unsqueeze alias")
TOTALS = {aten.sum.dim_IntList, aten.mean.dim}
_BROADCASTS = families("_to_copy clone contiguous expand rsub lerp masked_fill where")
_BATCHED = families(
    "convolution mm avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d upsample_linear1d "
    "upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d upsample_nearest1d upsample_nearest2d "
    "upsample_nearest3d"
)
_REDUCTIONS = TOTALS | {aten.prod.dim_int, aten.amax.default, aten.amin.default}
_INTERPOLATIONS = {
    op.default for op in families("upsample_linear1d upsample_bilinear2d upsample_trilinear3d")
}
_INDEXED = {aten.gather.default, aten.scatter.src, aten.scatter_add.default}
SHAPE_ARGUMENT = {aten.expand.default: 1, aten.new_zeros.default: 1, aten.zeros.default: 0}
"""Operators that are told the shape of their result, and in which place."""


class Read(NamedTuple):
    """Index i of the result's axis reads index `i * scale + offset` of this axis of the operand."""

    operand: fx.Node
    axis: int
    scale: Fraction = Fraction(1)
    offset: int = 0
    halo: int = 0
    """How many neighbours on each side it reads as well."""

    def span(self, start: int, stop: int, extent: int) -> tuple[int, int]:
        ends = math.floor(start * self.scale) - self.halo, math.ceil(stop * self.scale) + self.halo
        first, last = (min(max(end + self.offset, 0), extent) for end in ends)
        return first, last


def reads(node: fx.Node, axis: int, shape: Shape) -> list[Read] | None:
    """Operands that are left out are read whole. None if the operator cannot be split along `axis`."""
    args: Any = node.args
    kind, own = family(node), shape(node)
    if node.target in (aten.new_zeros.default, aten.zeros.default):
        return []
    if kind in _BROADCASTS or torch.Tag.pointwise in getattr(node.target, "tags", ()):
        aligned = ((x, axis - len(own) + len(shape(x))) for x in node.all_input_nodes)
        return [Read(x, a) for x, a in aligned if a >= 0 and shape(x)[a] == own[axis]]
    if node.target in _INTERPOLATIONS and axis >= 2:
        # Only a whole factor, without aligned corners, treats every stretch of the axis alike.
        factor = Fraction(own[axis], shape(args[0])[axis])
        is_even = factor.denominator == 1 and not args[2] and _argument(node, axis + 1, factor) == factor
        return [Read(args[0], axis, 1 / factor, halo=1)] if is_even and not node.kwargs else None
    if kind in _BATCHED:
        is_batch = axis == 0 and (kind in (aten.mm, aten.convolution) or len(own) >= 3)
        return [Read(args[0], 0)] if is_batch and args[0] not in args[1:] else None
    if kind in (aten.bmm, aten.baddbmm):
        return [Read(x, 0) for x in node.all_input_nodes] if axis == 0 else None
    if node.target in _INDEXED:
        alike = axis != args[1] % len(own) and all(shape(x)[axis] == own[axis] for x in node.all_input_nodes)
        return [Read(x, axis) for x in node.all_input_nodes] if alike else None
    if (joined := joined_along(node, axis, shape)) is not None:
        return joined
    if kind == aten.cat:
        is_across = axis != _argument(node, 1, 0) % len(own)
        fits = is_across and all(len(shape(x)) == len(own) for x in args[0])
        return [Read(x, axis) for x in args[0]] if fits else None
    if kind in RESHAPES:
        before = shape(args[0])
        outer = [math.prod(before[:a]) if size > 1 else 0 for a, size in enumerate(before)]
        source = outer.index(count) if (count := math.prod(own[:axis])) in outer else None
        return None if source is None else [Read(args[0], source, Fraction(before[source], own[axis]))]
    source = _same_axis(node, axis, shape)
    return None if source is None else [Read(args[0], source)]


def joined_along(node: fx.Node, axis: int, shape: Shape) -> list[Read] | None:
    """Where the result is only stretches of its operands along `axis`, and zeros after them."""
    args: Any = node.args
    ndim = len(shape(node))
    if node.target == aten.cat.default and _argument(node, 1, 0) % ndim == axis:
        types = {x.meta.get("dtype") or x.meta["val"].dtype for x in args[0]}
        if len(types) == 1 and all(len(shape(x)) == ndim for x in args[0]):
            starts = accumulate((shape(x)[axis] for x in args[0]), initial=0)
            return [Read(x, axis, offset=-start) for x, start in zip(args[0], starts, strict=False)]
    elif node.target == aten.slice.Tensor and _argument(node, 1, 0) % ndim == axis:
        if isinstance(start := _argument(node, 2, 0), int) and start >= 0 and _argument(node, 4, 1) == 1:
            return [Read(args[0], axis, offset=start)]
    elif node.target == aten.constant_pad_nd.default and _argument(node, 2, 0) == 0:
        after = 2 * (ndim - axis) - 1
        if all(n == 0 for place, n in enumerate(args[1]) if place != after):
            return [Read(args[0], axis)]
    return None


def reduced_axes(node: fx.Node, shape: Shape) -> list[int]:
    args: Any = node.args
    ndim = len(shape(args[0]))
    given = _argument(node, 1, [])
    return [axis % ndim for axis in ([given] if isinstance(given, int) else given or range(ndim))]


def _same_axis(node: fx.Node, axis: int, shape: Shape) -> int | None:
    """The axis of the only operand that becomes `axis`, unchanged."""
    args: Any = node.args
    ndim = len(shape(node))
    if node.target == aten.permute.default:
        return args[1][axis] % ndim
    if node.target in (aten.transpose.int, aten.t.default):
        first, second = (a % ndim for a in args[1:] or (0, 1))
        return {first: second, second: first}.get(axis, axis)
    if node.target == aten.select.int:
        return axis + (args[1] % (ndim + 1) <= axis)
    if node.target == aten.slice.Tensor:
        return axis if _argument(node, 1, 0) % ndim != axis else None
    if node.target == aten.constant_pad_nd.default:
        return None if any(args[1][2 * (ndim - 1 - axis) :][:2]) else axis
    if node.target in _REDUCTIONS:
        before, summed = len(shape(args[0])), reduced_axes(node, shape)
        return axis if before == ndim else [a for a in range(before) if a not in summed][axis]
    return None


def _argument(node: fx.Node, place: int, default: Any) -> Any:
    return default if len(node.args) <= place or node.args[place] is None else node.args[place]
