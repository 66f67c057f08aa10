"""Splits the rewritten graph into a part that runs once, and a part that takes a few rows at a time.

Columns multiply the size of every activation. A few rows at a time, they stay in the cache, and
memory stays bounded whatever the batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from avp_fx.core import private
from avp_fx.passes.editing import copied, entry, value
from avp_fx.passes.lower.propagate import Propagation

aten = torch.ops.aten
_TAKE_SHAPES = {aten.view.default, aten.reshape.default, aten._unsafe_view.default, aten.expand.default}


def mark_entries(propagation: Propagation, fixed: Sequence[fx.Node]) -> list[fx.Node]:
    """The prefix's results, with those that have a row axis marked, if the rows can be taken apart."""
    batch = _batch_symbol(propagation)
    marked, first = list(fixed), None
    for place, node in enumerate(fixed):
        if batch is not None and (axis := _axis_of(batch, value(node))) is not None:
            marked[place] = node.graph.call_function(entry, (node, axis))
            marked[place].meta["val"] = value(node)
            first = first or marked[place]
    if first is not None:
        place = len(propagation.prefix.nodes) + propagation.prefix.symbols.index(batch)
        marked[place] = first.graph.call_function(aten.sym_size.int, (first, first.args[1]))
        marked[place].meta["val"] = value(fixed[place])
    return marked


def _sizes(example: Any) -> list[sympy.Expr]:
    return [private.expression(size) for size in example.shape] if isinstance(example, Tensor) else []


def _axis_of(batch: sympy.Symbol, example: Any) -> int | None:
    return next((axis for axis, size in enumerate(_sizes(example)) if size == batch), None)


def _batch_symbol(propagation: Propagation) -> sympy.Symbol | None:
    """The size of a row index that nothing else in the random part of the graph depends on."""
    facts = propagation.facts
    first = facts.layouts[facts.outputs[0]]
    batch = first.parts[0][0] if 0 in first.positions else None
    if batch is None or not batch.is_symbol:
        return None
    if any(sum(size.has(batch) for parts in layout.parts for size in parts) != 1 for layout in facts.layouts):
        return None
    for node in (*propagation.prefix.nodes, *propagation.prefix.outputs):
        if not isinstance(value(node), Tensor) or [n for n in _sizes(value(node)) if n.has(batch)] not in (
            [],
            [batch],
        ):
            return None
    numbers = (value(x) for n in facts.nodes if n.target not in _TAKE_SHAPES for x in n.all_input_nodes)
    return (
        None
        if any(isinstance(n, torch.SymInt) and private.expression(n).has(batch) for n in numbers)
        else batch
    )


@dataclass(frozen=True)
class Batched:
    once: fx.GraphModule
    """Takes the graph's inputs, and returns those of `each`."""
    each: fx.GraphModule
    inputs: Sequence[int | None]
    """The row axis of each of them, where it has one."""
    outputs: Sequence[int | None]
    batch: sympy.Symbol


def whole(module: fx.GraphModule) -> fx.GraphModule:
    """The graph without its marks, for all rows at once."""
    plain = copied(module)
    for node in plain.graph.find_nodes(op="call_function", target=entry):
        node.replace_all_uses_with(node.args[0])
        plain.graph.erase_node(node)
    plain.recompile()
    return plain


def batched(module: fx.GraphModule) -> Batched | None:
    entries = module.graph.find_nodes(op="call_function", target=entry)
    batch = _sizes(value(entries[0]))[entries[0].args[1]] if entries else None
    if batch is None or not batch.is_symbol:
        return None
    once, each = cut(module, entries, sources=[marked.args[0] for marked in entries])
    count = len(each.graph.find_nodes(op="placeholder"))
    inputs: list[Any] = [*(marked.args[1] for marked in entries), *[None] * (count - len(entries))]
    outputs = [_axis_of(batch, example) for example in value(module.graph.output_node().args[0])]
    return Batched(once, each, inputs, outputs, batch)


def cut(
    module: fx.GraphModule, starts: Sequence[fx.Node], sources: Sequence[Any] = ()
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """What does not depend on `starts`, and what does.

    The first graph returns `sources`, then what the second reads of it. The second takes `starts`, then that.
    """
    later = set(starts)
    for node in module.graph.nodes:
        if node.op == "output" or not later.isdisjoint(node.all_input_nodes):
            later.add(node)
    steps = list(filter((later - set(starts)).__contains__, module.graph.nodes))
    shared = [x for x in dict.fromkeys(x for node in steps for x in node.all_input_nodes) if x not in later]

    once, each = fx.Graph(), fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in module.graph.nodes:
        if node not in later:
            copies[node] = once.node_copy(node, copies.__getitem__)
    once.output([copies[node] for node in (*sources, *shared)])
    for place, node in enumerate((*starts, *shared)):
        copies[node] = each.placeholder(f"input_{place}")
        copies[node].meta["val"] = node.meta.get("val")
    for node in steps:
        copies[node] = each.node_copy(node, copies.__getitem__)
    return private.graph_module(module, once), private.graph_module(module, each)
