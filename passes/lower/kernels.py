"""Faster spellings of the same arithmetic, chosen while the rewritten graph is traced and just after."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from avp_fx.core.layout import memory_order, restored, stored_axes
from avp_fx.core.private import hint
from avp_fx.passes.editing import aten, family, is_random, value
from avp_fx.rules.resampling import INTERPOLATIONS, per_axis

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_CONVOLUTIONS = {aten.conv2d, aten.conv3d, aten.conv_transpose2d, aten.conv_transpose3d, aten.convolution}
_SAME_LAYOUT = None, torch.preserve_format
_STRIDED = {aten.as_strided.default, aten.as_strided_scatter.default}
_STRIDED |= {aten.view.dtype, aten.view_as_complex.default}


def use_channels_last(graph: fx.Graph, results: Sequence[fx.Node]) -> list[Any]:
    """For a graph's fixed convolutions. Returns examples of `results` in their likely layouts."""
    convolved: dict[fx.Node, int] = {}
    for node in [] if any(node.target in _STRIDED for node in graph.nodes) else list(graph.nodes):
        if family(node) in _CONVOLUTIONS and not is_random(node):
            x: Any = node.args[0]
            if value(x).ndim == value(node.args[1]).ndim and (layout := _CHANNELS_LAST.get(value(x).ndim)):
                with graph.inserting_before(node):
                    arranged = graph.call_function(aten.contiguous.default, (x,), {"memory_format": layout})
                arranged.meta["val"] = value(x)
                node.update_arg(0, arranged)
                convolved[node] = value(x).ndim
        elif found := [convolved[x] for x in node.all_input_nodes if x in convolved]:
            convolved[node] = found[0]

    def example(node: fx.Node) -> Any:
        if not isinstance(x := value(node), Tensor):
            return x
        if node not in convolved or x.ndim < convolved[node]:
            return x.detach()
        channels = 1 - convolved[node]
        return x.new_empty(x.movedim(channels, -1).shape).movedim(-1, channels)

    return [example(node) for node in results]


def free_layouts(graph: fx.Graph) -> None:
    """Strides at run time need not be those traced: a view may have to copy, and a copy may not."""
    for node in graph.nodes:
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
        elif node.target == aten.clone.default and node.kwargs.get("memory_format") not in _SAME_LAYOUT:
            node.target = aten.contiguous.default


def as_one_product(product: Callable[..., Tensor], x: Tensor, weight: Tensor, *bias: Any) -> Tensor:
    """Of a stack of matrices that is out of order in memory, PyTorch would copy the weight for each."""
    if x.ndim < 3 or weight.ndim != 2 or hint(x.shape[-2]) >= min(map(hint, weight.shape)):
        return product(x, weight, *bias)
    return product(x.contiguous(), weight, *bias)


def _channels_last(x: Tensor, weight: Tensor, *settings: Any) -> Any:
    if (layout := _CHANNELS_LAST.get(x.ndim)) is None or hint(x.stride(1)) == 1 or hint(x.shape[1]) == 1:
        return NotImplemented
    return aten.convolution.default(x.clone(memory_format=layout), weight, *settings)


def _transposed_convolution(cotangent: Tensor, x: Tensor, weight: Tensor, _: Any, *settings: Any) -> Any:
    """The gradient by the input alone, as a convolution that does not keep that input alive."""
    stride, padding, dilation, transposed, extra, groups, wanted = settings
    if list(wanted) != [True, False, False]:
        return NotImplemented
    reach = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]
    margins = [r - p for r, p in zip(reach, padding, strict=True)]
    zeros = [0] * len(stride)
    if transposed:
        pulled = aten.convolution(cotangent, weight, None, stride, padding, dilation, False, zeros, groups)
        pulled = pulled[(..., *(slice(n) for n in x.shape[2:]))] if any(extra) else pulled
    elif set(stride) == {1} and list(padding) == margins:
        swapped = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
        mirrored = swapped.flip(list(range(2, weight.ndim)))
        pulled = aten.convolution(cotangent, mirrored, None, stride, margins, dilation, False, zeros, groups)
    else:
        sizes = zip(x.shape[2:], cotangent.shape[2:], stride, padding, reach, strict=True)
        spare = [n - ((m - 1) * s - 2 * p + r + 1) for n, m, s, p, r in sizes]
        pulled = aten.convolution(cotangent, weight, None, stride, padding, dilation, True, spare, groups)
    return pulled, None, None


def _separable(cotangent: Tensor, sizes: Sequence[int], along: Callable[[Tensor, Any], Tensor]) -> Tensor:
    """The transpose of an operator that treats each axis of space alike: a matrix for each, read off it.

    PyTorch's own derivatives of these take no symbolic sizes, or have no ONNX form.
    """
    space = len(sizes)
    for axis, size in enumerate(sizes):

        def only(values: Sequence[Any], neutral: Any, axis: int = axis) -> list[Any]:
            # Always on the last axis: antialiasing is wrong on an image that is one pixel wide.
            return [*[neutral] * (space - 1), values[axis]]

        identity = torch.eye(size, dtype=cotangent.dtype, device=cotangent.device)
        matrix = along(identity.reshape(1, size, *only(sizes, 1)), only).reshape(size, -1)
        cotangent = (cotangent.movedim(axis - space, -1) @ matrix.T).movedim(-1, axis - space)
    return cotangent


def _transposed_resampling(op: Any, cotangent: Tensor, size: Any, before: Any, *settings: Any) -> Tensor:
    corners = [setting for setting in settings if isinstance(setting, bool)]
    scales = [*settings[len(corners) :], *[None] * len(size)]
    return _separable(cotangent, before[2:], lambda x, on: op(x, on(size, 1), *corners, *on(scales, None)))


def _transposed_pooling(space: int, op: Any, cotangent: Tensor, x: Tensor, *window: Any) -> Tensor:
    kernel, stride, padding = (per_axis(n, space) for n in (window[0], window[1] or window[0], window[2]))
    *flags, divisor = window[3:]

    def along(identity: Tensor, only: Any) -> Tensor:
        return op(identity, only(kernel, 1), only(stride, 1), only(padding, 0), *flags, divisor and 1)

    return _separable(cotangent, x.shape[-space:], along) / (divisor or 1)


def _transposed_adaptive_pooling(space: int, op: Any, cotangent: Tensor, x: Tensor) -> Tensor:
    return _separable(cotangent, x.shape[-space:], lambda eye, on: op(eye, on(cotangent.shape[-space:], 1)))


def _cat(parts: Sequence[Tensor], dim: int = 0) -> Any:
    """This and the next three would return the default layout, whatever their operands'."""
    like = max(parts, key=lambda part: len(stored_axes(part)))
    if any(part.ndim != like.ndim for part in parts) or not (order := memory_order(like, like.ndim)):
        return NotImplemented
    return restored(torch.cat([part.permute(order) for part in parts], order.index(dim % like.ndim)), order)


def _sum(x: Tensor, dims: Sequence[int] | None, keepdim: bool = False, **settings: Any) -> Any:
    if not dims or not (order := memory_order(x, x.ndim)):
        return NotImplemented
    axes = [order.index(dim % x.ndim) for dim in dims]
    total = restored(x.permute(order).sum(axes, True, **settings), order)
    return total if keepdim else total.squeeze(list(dims))


def _pad(x: Tensor, pad: Sequence[int], fill: float = 0) -> Any:
    if not (order := memory_order(x, x.ndim)):
        return NotImplemented
    sides = [*pad, *[0] * (2 * x.ndim - len(pad))]
    moved = [sides[2 * (x.ndim - 1 - axis) + side] for axis in reversed(order) for side in (0, 1)]
    return restored(aten.constant_pad_nd(x.permute(order), moved, fill), order)


def _scatter(base: Tensor, dim: int, index: Tensor, values: Tensor) -> Any:
    if not (order := memory_order(values, values.ndim)):
        return NotImplemented
    base, index, values = (x.permute(order) for x in (base, index, values))
    return restored(base.scatter(order.index(dim % base.ndim), index, values), order)


def _silu_slope(cotangent: Tensor, x: Tensor) -> Tensor:
    """PyTorch's kernels for this and the next have no derivative, which training needs."""
    gate = x.sigmoid()
    return cotangent * gate * (1 + x * (1 - gate))


def _mish_slope(cotangent: Tensor, x: Tensor) -> Tensor:
    gate = torch.nn.functional.softplus(x).tanh()
    return cotangent * (gate + x * x.sigmoid() * (1 - gate.square()))


LOWERINGS: dict[Any, Callable[..., Any]] = {
    aten.silu_backward.default: _silu_slope,
    aten.mish_backward.default: _mish_slope,
    aten.cat.default: _cat,
    aten.sum.dim_IntList: _sum,
    aten.constant_pad_nd.default: _pad,
    aten.scatter.src: _scatter,
    aten.convolution.default: _channels_last,
    aten.convolution_backward.default: _transposed_convolution,
}
_BACKWARD: dict[str, Any] = {name: _transposed_resampling for name, _, _ in INTERPOLATIONS}
_BACKWARD |= {f"avg_pool{n}d": partial(_transposed_pooling, n) for n in (2, 3)}
_BACKWARD |= {f"_adaptive_avg_pool{n}d": partial(_transposed_adaptive_pooling, n) for n in (2, 3)}
for _name, _lowering in _BACKWARD.items():
    LOWERINGS[getattr(aten, f"{_name}_backward").default] = partial(_lowering, getattr(aten, _name).default)
