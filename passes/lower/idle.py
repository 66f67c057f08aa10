"""Removes the operators of a traced graph that change nothing, and joins views that follow each other.

`matmul` and autograd emit many such. Each takes time to call, and to compile.
"""

from typing import Any

from torch import Tensor, fx

from avp_fx.core.layout import same_sizes
from avp_fx.core.private import has_unbacked_sizes
from avp_fx.passes.editing import aten, value

_RESHAPES = {aten.view.default, aten._unsafe_view.default, aten.reshape.default}
_SAME_ORDER = _RESHAPES | {aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.alias.default}
_PRODUCTS = {aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar}


def unless_idle(node: fx.Node) -> fx.Node:
    """The node, which may now read an earlier view; or the operand that it would only pass on."""
    if not isinstance(value(node), Tensor):
        return node
    args: Any = node.args
    if node.target == aten.sum.dim_IntList and _is_sum_of_one_term(node):
        node.target, node.args = aten.squeeze.dims, args[:2]
    elif node.target in _RESHAPES:
        node.update_arg(0, _before_reshapes(node))
        node.target = aten.reshape.default
    elif node.target == aten.permute.default and args[0].target == aten.permute.default:
        source, order = args[0].args
        node.args = source, [order[axis] for axis in args[1]]
    source = _passed_on(node)
    return source if source is not None and _is_alike(node, source) else node


def _before_reshapes(reshape: fx.Node) -> fx.Node:
    """A reshape that must copy is traced as a copy and an `_unsafe_view`, and can make that copy itself."""
    source: Any = reshape.args[0]
    if reshape.target == aten._unsafe_view.default and source.target == aten.clone.default:
        source = source.args[0]
    while source.target in _SAME_ORDER:
        source = source.args[0]
    return source


def _passed_on(node: fx.Node) -> Any:
    """The operand that `node` returns, if that has its shape and type already."""
    args: Any = node.args
    if node.target in _SAME_ORDER or node.target == aten.expand.default:
        return args[0]
    if node.target == aten.slice.Tensor:
        # Export may only assume the length of a slice whose ends are read from a tensor.
        return None if has_unbacked_sizes(value(args[1:])) else args[0]
    if node.target == aten.permute.default:
        return args[0] if [axis % len(args[1]) for axis in args[1]] == list(range(len(args[1]))) else None
    if node.target == aten.sum.dim_IntList:
        return args[0]
    if node.target == aten.cat.default:
        return args[0][0] if len(args[0]) == 1 else None
    if node.target in _PRODUCTS:
        return args[0] if _is_number(args[1], 1, aten.new_ones.default) else None
    if node.target == aten.add.Tensor and not node.kwargs:
        return next((a for a, b in (args, args[::-1]) if _is_number(b, 0, aten.new_zeros.default)), None)
    return None


def _is_sum_of_one_term(node: fx.Node) -> bool:
    """Along axes that it then drops."""
    x, axes, *keepdim = value(node.args)
    is_plain = bool(axes) and not any(keepdim) and not node.kwargs and x.ndim > 0 and x.is_floating_point()
    return is_plain and same_sizes([x.shape[axis] for axis in axes], [1] * len(axes))


def _is_number(x: Any, number: int, maker: Any) -> bool:
    """Or a tensor that `maker` has filled with it."""
    while getattr(x, "target", None) == aten.expand.default:
        x = x.args[0]
    return x.target == maker if isinstance(x, fx.Node) else x == number


def _is_alike(node: fx.Node, source: Any) -> bool:
    own, other = value((node, source))
    return isinstance(other, Tensor) and own.dtype == other.dtype and same_sizes(own.shape, other.shape)
