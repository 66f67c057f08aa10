"""Spells out what depends on types and strides, so that no rule or decomposition has to think of it.

The random part of the graph works in one type, float32 or float64, and the fixed values that it reads are
cast to that. So no square, reciprocal or negation is taken in a type that cannot hold it. The fixed part
stays in the model's own types. Each product notes the type that it had, for `lower/narrow.py`.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from avp_fx.core import private
from avp_fx.core.numerics import wide_type
from avp_fx.core.precision import HALF_TYPES, Precision
from avp_fx.core.private import hint, pytree
from avp_fx.passes import editing
from avp_fx.passes.editing import arguments, aten, emit, family, is_random, reads_values, value
from avp_fx.passes.precisions import PRODUCTS, note_precision, precision_of
from avp_fx.rules.attention import ATTENTION
from avp_fx.rules.noise import DROP
from avp_fx.rules.registry import is_pointwise

_JOINS = editing.families("cat stack slice_scatter select_scatter")
_SELECTORS = ("condition", "mask")


def promote(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.as_strided.default):
        if is_random(node):
            _read_by_index(node)
    editing.tidy(graph)
    # A cast that only an output reads is made again at the end.
    computed = (x for x in editing.random_nodes(graph) if x.target != aten._to_copy.default)
    dtype = torch.float64 if torch.float64 in map(_float_type, computed) else torch.float32
    if dtype == torch.float32:
        _note_precisions(graph)

    def retyped(x: Any) -> Any:
        if isinstance(x, Tensor) and x.is_floating_point():
            return x.to(dtype)
        return dtype if isinstance(x, torch.dtype) and x.is_floating_point else x

    for node in list(graph.nodes):
        if is_random(node):
            _pin_defaults(node)
            node.meta["val"] = pytree.tree_map(retyped, node.meta.get("val"))
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), retyped)
            cast_operands(node, dtype)
        elif not reads_values(node) and isinstance(value(node), Tensor) and is_random(node.args[0]):
            # `zeros_like` of a random tensor is fixed, and so keeps the model's type.
            node.update_kwarg("dtype", value(node).dtype)


def _note_precisions(graph: fx.Graph) -> None:
    """Nothing, unless noise goes through a product in half precision."""
    found: dict[fx.Node, Precision | None] = {}
    for node in editing.random_nodes(graph):
        if family(node) in PRODUCTS:
            dtype = _float_type(node) or torch.float32
            is_half = dtype in HALF_TYPES
            found[node] = Precision(dtype, node.target == ATTENTION) if is_half else precision_of(node)
    if not any(found.values()):
        return
    for node in list(graph.nodes):
        if is_random(node):
            note_precision(node, found.get(node) or Precision(torch.float32))
        elif node.target == aten.matmul.default and precision_of(node) == Precision(torch.bfloat16, True):
            # Fixed scores, as the plain product whose sums can be kept.
            editing.substitute(node, editing.TracedThrough(torch.matmul))


def _read_by_index(node: fx.Node) -> None:
    """Strides refer to the model's own layout in memory, which means and deviations do not keep."""
    x, size, stride, offset = arguments(node).values()
    base = editing.storage_of(x)
    order = sorted(range(value(base).ndim), key=lambda axis: -hint(value(base).stride(axis)))
    start = int(value(x).storage_offset()) if offset is None else offset

    def read(base: Tensor, size: Any, stride: Any, start: int) -> Tensor:
        places = torch.arange(base.numel(), device=base.device).as_strided(size, stride, start)
        return base.permute(order).reshape(-1)[places]

    editing.replace(node, emit(node, read, base, size, stride, start))


def _pin_defaults(node: fx.Node) -> None:
    """Those that PyTorch takes from the type."""
    if node.target == aten.rms_norm.default and (named := arguments(node))["eps"] is None:
        named["eps"] = torch.finfo(wide_type(value(node).dtype)).eps
        node.args, node.kwargs = tuple(named.values()), {}
    elif node.target == aten.nan_to_num.default:
        x, nan, high, low = arguments(node).values()
        most = torch.finfo(value(node).dtype).max
        node.args, node.kwargs = (x, nan, most if high is None else high, -most if low is None else low), {}


def _float_type(node: fx.Node) -> torch.dtype | None:
    first = next(iter(pytree.tree_leaves(node.meta.get("val"))), None)
    return first.dtype if isinstance(first, Tensor) and first.is_floating_point() else None


def cast_operands(node: fx.Node, dtype: torch.dtype | None = None) -> None:
    """To `dtype`, or to that of the node's result."""
    op, dtype = node.target, dtype or _float_type(node)
    if dtype is None or not isinstance(op, private.OpOverload) or op == aten._to_copy.default:
        return
    is_aten = op.namespace == "aten"
    takes_integers = is_aten and _float_type(node) and (is_pointwise(op) or family(node) in _JOINS)

    def cast(name: str, x: fx.Node) -> fx.Node:
        if not isinstance(example := value(x), Tensor) or (op, name) == (DROP, "keep"):
            return x
        if example.is_floating_point():
            return _as_type(x, dtype if is_aten else torch.promote_types(dtype, example.dtype), node)
        return (
            _as_type(x, dtype, node) if takes_integers and name not in _SELECTORS and not is_random(x) else x
        )

    named = zip((argument.name for argument in private.schema(op).arguments), node.args, strict=False)
    node.args = tuple(fx.node.map_arg(x, partial(cast, name)) for name, x in named)
    node.kwargs = {name: fx.node.map_arg(x, partial(cast, name)) for name, x in node.kwargs.items()}


def _as_type(x: fx.Node, dtype: torch.dtype, user: fx.Node) -> fx.Node:
    if value(x).dtype == dtype:
        return x
    for cast in x.users:
        if cast.target == aten._to_copy.default and cast.kwargs == {"dtype": dtype} and cast < user:
            return cast
    with x.graph.inserting_before(user):
        cast = x.graph.call_function(aten._to_copy.default, (x,), {"dtype": dtype})
    cast.meta = {"val": value(x).to(dtype), **editing.provenance(user)}
    editing.mark(cast)
    return cast
