"""Splits the rewritten graph into a part that runs once, and a part that takes a few rows at a time.

Columns multiply the size of every activation. A few rows at a time, they stay in the cache, and
memory stays bounded whatever the batch.
"""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from avp_fx.core import private
from avp_fx.core.private import sizes_of
from avp_fx.passes.analysis.dependence import Dependence
from avp_fx.passes.editing import aten, entry, value
from avp_fx.passes.lower.parts import part_of, read_from_outside
from avp_fx.passes.lower.prefix import Prefix

_TAKE_SHAPES = {aten.view.default, aten.reshape.default, aten._unsafe_view.default, aten.expand.default}


def mark_entries(prefix: Prefix, facts: Dependence, fixed: Sequence[fx.Node]) -> list[fx.Node]:
    """The prefix's results, with those that have a row axis marked, if the rows can be taken apart."""
    batch = _batch_symbol(prefix, facts)
    marked, first = list(fixed), None
    for place, node in enumerate(fixed):
        if batch is not None and (axis := axis_of(batch, value(node))) is not None:
            marked[place] = node.graph.call_function(entry, (node, axis))
            marked[place].meta["val"] = value(node)
            first = first or marked[place]
    if first is not None:
        place = len(prefix.nodes) + prefix.symbols.index(batch)
        marked[place] = first.graph.call_function(aten.sym_size.int, (first, first.args[1]))
        marked[place].meta["val"] = value(fixed[place])
    return marked


def axis_of(batch: sympy.Symbol, example: Any) -> int | None:
    return next((axis for axis, size in enumerate(sizes_of(example)) if size == batch), None)


def _batch_symbol(prefix: Prefix, facts: Dependence) -> sympy.Symbol | None:
    """The size of a row index that nothing else in the random part of the graph depends on."""
    first = facts.layouts[facts.outputs[0]]
    sizes = [size for parts in first.parts for size in parts]
    batch = sizes[min(first.positions)] if first.positions else None
    if batch is None or not batch.is_symbol:
        return None
    if any(sum(size.has(batch) for parts in layout.parts for size in parts) != 1 for layout in facts.layouts):
        return None
    for x in value([*prefix.nodes, *prefix.outputs]):
        if not isinstance(x, Tensor) or [n for n in sizes_of(x) if n.has(batch)] not in ([], [batch]):
            return None
    numbers = (value(x) for n in facts.nodes if n.target not in _TAKE_SHAPES for x in n.all_input_nodes)
    reads_batch = any(isinstance(n, torch.SymInt) and private.expression(n).has(batch) for n in numbers)
    return None if reads_batch else batch


def after_entries(graph: fx.Graph) -> list[fx.Node]:
    later: dict[fx.Node, None] = {}
    for node in graph.nodes:
        if node.op == "output" or any(x in later or x.target is entry for x in node.all_input_nodes):
            later[node] = None
    return list(later)


def split_at_entries(module: fx.GraphModule) -> tuple[fx.GraphModule, fx.GraphModule, list[int | None]]:
    """What does not depend on an `entry`; what does; and the marks of the values that pass between them."""
    graph = module.graph
    *later, output = after_entries(graph)
    results: Any = output.args[0]
    passed, inside = read_from_outside(dict.fromkeys([*later, output])), set(later)
    earlier = (
        node for node in graph.nodes if node.op not in ("placeholder", "output") and node not in inside
    )
    once = part_of(module, graph.find_nodes(op="placeholder"), earlier, passed)
    marks: Any = [node.args[1] if node.target is entry else None for node in passed]
    return once, part_of(module, passed, later, results), marks


def batch_of(module: fx.GraphModule) -> sympy.Symbol | None:
    """The size of the row axis, if the rows can be taken apart."""
    entries = module.graph.find_nodes(op="call_function", target=entry)
    batch = sizes_of(value(entries[0]))[entries[0].args[1]] if entries else None
    return batch if batch is not None and batch.is_symbol else None
