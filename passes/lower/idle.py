"""Removes the operators of a traced graph that change nothing, and joins views that follow each other.

`matmul` and autograd emit many such. Each takes time to call, and to compile.
"""

from typing import Any

import torch
from torch import Tensor, fx

from avp_fx.core.layout import same_sizes
from avp_fx.passes.editing import aten, value

_RESHAPES = {aten.view.default, aten._unsafe_view.default, aten.reshape.default}
_SAME_ORDER = _RESHAPES | {aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.alias.default}
_PRODUCTS = {aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar}


def unless_idle(node: fx.Node) -> fx.Node:
    """The node, which may now read an earlier view; or the operand that it would only pass on."""
    if not isinstance(value(node), Tensor):
        return node
    args: Any = node.args
    if node.target in _RESHAPES:
        node.target = aten.reshape.default
        node.update_arg(0, _before_reshapes(args[0]))
    elif node.target == aten.permute.default and args[0].target == aten.permute.default:
        source, order = args[0].args
        node.args = source, [order[axis] for axis in args[1]]
    source = _passed_on(node)
    return source if source is not None and _is_alike(node, source) else node


def _before_reshapes(node: Any) -> fx.Node:
    """A reshape copies by itself where it must. A copy that is not `contiguous` is there for its layout."""
    while True:
        is_copy = (
            node.target == aten.clone.default and node.kwargs.get("memory_format") == torch.contiguous_format
        )
        if not (is_copy or node.target in _SAME_ORDER):
            return node
        node = node.args[0]


def _passed_on(node: fx.Node) -> Any:
    """The operand that `node` returns, if that has its shape and type already."""
    args: Any = node.args
    if node.target in _SAME_ORDER or node.target in (aten.expand.default, aten.slice.Tensor):
        return args[0]
    if node.target == aten.permute.default:
        return args[0] if [axis % len(args[1]) for axis in args[1]] == list(range(len(args[1]))) else None
    if node.target in _PRODUCTS:
        return args[0] if isinstance(args[1], int | float) and args[1] == 1 else None
    if node.target == aten.add.Tensor and not node.kwargs:
        return args[0] if _is_zero(args[1]) else args[1] if _is_zero(args[0]) else None
    return None


def _is_zero(x: Any) -> bool:
    while getattr(x, "target", None) == aten.expand.default:
        x = x.args[0]
    return getattr(x, "target", None) == aten.new_zeros.default


def _is_alike(node: fx.Node, source: Any) -> bool:
    own, other = value(node), value(source)
    return isinstance(other, Tensor) and own.dtype == other.dtype and same_sizes(own.shape, other.shape)
