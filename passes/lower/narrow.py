"""Runs the arithmetic that `core.precision` marked in bfloat16, which is several times faster."""

from typing import Any

import torch
from torch import Tensor, fx

from avp_fx.core import private
from avp_fx.core.precision import coarse, fine
from avp_fx.passes.editing import aten, families, family

_NARROWABLE = families(
    "mm bmm addmm convolution mul div add sub neg pow sum mean where cat clone constant_pad_nd reshape view "
    "expand permute transpose t unsqueeze squeeze select slice alias slice_backward select_backward flip "
    "addcmul contiguous roll upsample_bilinear2d upsample_nearest2d avg_pool2d"
)
_VIEWS = families("expand t transpose permute unsqueeze")


def narrow(module: fx.GraphModule, enabled: bool) -> fx.GraphModule:
    """A copy without the marks. Unless `enabled`, it has no other change."""
    graph = fx.Graph()
    forms: dict[tuple[fx.Node, torch.dtype | None], fx.Node] = {}
    stored: dict[fx.Node, torch.dtype | None] = {}
    origin: dict[fx.Node, fx.Node] = {}
    marked: set[fx.Node] = set()

    def copied(node: fx.Node, dtype: torch.dtype | None) -> fx.Node:
        forms[node, dtype] = copy = graph.node_copy(node, lambda x: fetched(x, dtype))
        copy.meta["dtype"] = dtype if _is_float32(node) else None
        return copy

    def fetched(node: fx.Node, dtype: torch.dtype | None) -> fx.Node:
        """The node's value in `dtype`; None is the type that it was traced in."""
        node, dtype = origin.get(node, node), dtype if _is_float32(node) else None
        if (node, dtype) in forms:
            return forms[node, dtype]
        if family(node) in _VIEWS and (node.target == aten.expand.default or dtype is not None):
            # Casting a broadcast would write out every copy; and a weight's transposes can share one cast.
            return copied(node, dtype)
        source = forms[node, stored[node]]
        cast = graph.call_function(aten._to_copy.default, (source,), {"dtype": dtype or torch.float32})
        cast.meta = {**node.meta, "dtype": dtype}
        return forms.setdefault((node, dtype), cast)

    for node in module.graph.nodes:
        if node.target in (coarse, fine):
            (x,) = node.all_input_nodes
            origin[node] = origin.get(x, x)
            marked.update([node] if enabled and node.target == coarse else [])
            continue
        read = marked.intersection(node.all_input_nodes)
        reached = any(isinstance(x.meta.get("val"), Tensor | tuple | list) for x in read)
        marked.update([node] if reached else [])
        narrowable = family(node) in _NARROWABLE and _is_float32(node) and node.kwargs.get("dtype") is None
        stored[node] = torch.bfloat16 if reached and narrowable else None
        copied(node, stored[node])
    graph.eliminate_dead_code()
    return private.graph_module(module, graph)


def _is_float32(node: Any) -> bool:
    return isinstance(result := node.meta.get("val"), Tensor) and result.dtype == torch.float32
