"""Evaluates, once, the parts of a graph that no call can change."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from avp_fx.core import private
from avp_fx.passes.analysis.cost import entries
from avp_fx.passes.editing import copied

# A larger value is cheaper to rebuild than to keep, unless it is no larger than what it came from.
_MOST_BYTES = 2**23


def fold_constants(module: fx.GraphModule, frozen: Sequence[Tensor]) -> fx.GraphModule:
    """`frozen` gives the values of the first inputs; the result no longer takes those."""
    folded = copied(module)
    graph = folded.graph
    known: dict[fx.Node, Any] = dict(zip(graph.find_nodes(op="placeholder"), frozen, strict=False))
    given, constant = set(known), set(known)
    for node in graph.nodes:
        is_learnt = node.op == "get_attr" and getattr(node.meta.get("val"), "requires_grad", False)
        if (
            node.op in ("call_function", "get_attr")
            and not is_learnt
            and constant.issuperset(node.all_input_nodes)
        ):
            constant.add(node)
    # A caller may write to what is returned, so that is never a stored tensor itself.
    stored = given | set(filter(_worth_storing, constant - set(graph.output_node().all_input_nodes)))
    run, evaluated, kept = {graph.output_node()}, set(), []
    for node in reversed(graph.nodes):
        if node in run and node in stored:
            kept.append(node)
            evaluated.add(node)
        elif node in run:
            run.update(node.all_input_nodes)
        evaluated.update(node.all_input_nodes if node in evaluated else ())
    interpreter = fx.Interpreter(folded)
    interpreter.env = known
    steps = [node for node in graph.nodes if node in evaluated and node not in given]
    last_use = {x: node for node in steps for x in node.all_input_nodes if x not in run}
    with torch.no_grad():
        for node in steps:
            known[node] = interpreter.run_node(node)
            known.update((x, None) for x in node.all_input_nodes if last_use.get(x) is node)
    for node in kept:
        name = f"constant_{node.name}"
        folded.register_buffer(name, known[node], persistent=False)
        with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
            node.replace_all_uses_with(graph.get_attr(name), propagate_meta=True)
    graph.eliminate_dead_code()
    for node in given:
        graph.erase_node(node)
    return private.graph_module(folded, graph)


def _worth_storing(node: fx.Node) -> bool:
    def size(of: fx.Node) -> int:
        result = of.meta.get("val")
        return entries(result) * result.element_size() if isinstance(result, Tensor) else 0

    is_computed = node.op != "get_attr" and node.target != torch.ops.aten.expand.default
    is_small = size(node) <= max(_MOST_BYTES, *map(size, node.all_input_nodes), 0)
    return is_computed and is_small and isinstance(node.meta.get("val"), Tensor)
