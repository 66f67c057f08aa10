"""Has Inductor store a slope before it is broadcast over the columns.

It would otherwise work out that slope's roots and error functions again for each column, which on a CPU takes
several times as long as reading it.
"""

import torch
from torch import Tensor, fx

from avp_fx.core import private
from avp_fx.passes.analysis.cost import entries
from avp_fx.passes.editing import aten, families, family

_DEAR = families("div erf erfc reciprocal rsqrt sqrt")
_FUSED = families("_to_copy contiguous rsub")
_LEAST_COPIES, _LEAST_ENTRIES = 4, 2**10


def store_before_broadcasts(graph: fx.Graph) -> None:
    dear: set[fx.Node] = set()
    for node in list(graph.nodes):
        is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) or family(node) in _FUSED
        if not (is_pointwise or getattr(node.target, "is_view", False)) or not _entries(node):
            continue
        for x in filter(dear.__contains__, node.all_input_nodes):
            is_broadcast = _entries(node) >= _LEAST_COPIES * _entries(x) >= _LEAST_COPIES * _LEAST_ENTRIES
            if is_broadcast and (is_pointwise or family(node) == aten.expand):
                with graph.inserting_before(node):
                    node.replace_input_with(x, graph.call_function(private.realize, (x,)))
        if family(node) in _DEAR or not dear.isdisjoint(node.all_input_nodes):
            dear.add(node)


def _entries(node: fx.Node) -> int:
    example = node.meta.get("val")
    return entries(example) if isinstance(example, Tensor) and example.is_cpu else 0
