"""Evaluates, once, the parts of a graph that no call can change."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from avp_fx.core.probes import COLUMNS
from avp_fx.passes.analysis.cost import entries
from avp_fx.passes.analysis.memory import Footprint
from avp_fx.passes.editing import drop_unused
from avp_fx.passes.lower.cuts import type_of

# A larger value is cheaper to rebuild than to keep, unless it is no larger than what it came from.
_MOST_BYTES = 2**23
# Probes take the rank times the memory of an activation. Those of a large row are rebuilt in pieces.
_MOST_PROBE_BYTES = 2**26


def fold_constants(
    module: fx.GraphModule, frozen: Sequence[Tensor], require: Callable[[int], None] = lambda _: None
) -> None:
    """`frozen` gives the values of the first inputs; `module` then no longer takes those.

    `require` is told the bytes that this will take, before they are taken.
    """
    graph = module.graph
    known: dict[fx.Node, Any] = dict(zip(graph.find_nodes(op="placeholder"), frozen, strict=False))
    given, constant = set(known), set(known)
    for node in graph.nodes:
        is_learnt = node.op == "get_attr" and getattr(node.meta.get("val"), "requires_grad", False)
        is_foldable = node.op in ("call_function", "get_attr") and not (is_learnt or _are_large_probes(node))
        if is_foldable and constant.issuperset(node.all_input_nodes):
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
    interpreter = fx.Interpreter(module)
    interpreter.env = known
    steps = [node for node in graph.nodes if node in evaluated and node not in given]
    require(Footprint(steps).at({})[0])
    last_use = {x: node for node in steps for x in node.all_input_nodes if x not in run}
    with torch.no_grad():
        for node in steps:
            known[node] = interpreter.run_node(node)
            known.update((x, None) for x in node.all_input_nodes if last_use.get(x) is node)
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for node in kept:
        name = f"constant_{node.name}"
        module.register_buffer(name, known[node], persistent=False)
        with graph.inserting_before(first):
            node.replace_all_uses_with(graph.get_attr(name), propagate_meta=True)
    drop_unused(graph)
    for node in given:
        graph.erase_node(node)


def _worth_storing(node: fx.Node) -> bool:
    def size(of: fx.Node) -> int:
        result = of.meta.get("val")
        return entries(result) * type_of(of).itemsize if isinstance(result, Tensor) else 0

    is_computed = node.op != "get_attr" and node.target != torch.ops.aten.expand.default
    is_small = size(node) <= max(_MOST_BYTES, *map(size, node.all_input_nodes), 0)
    return is_computed and is_small and isinstance(node.meta.get("val"), Tensor)


def _are_large_probes(node: fx.Node) -> bool:
    if node.target is not COLUMNS:
        return False
    rank: Any = node.args[1]
    return 4 * rank * entries(node.meta["val"]) > _MOST_PROBE_BYTES
