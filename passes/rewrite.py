"""Rewrites the graph into one of plain ATen operators that returns moments."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from avp_fx.passes import lower
from avp_fx.passes.batches import mark_entries
from avp_fx.passes.editing import copied, share_repeats, storage_of, value
from avp_fx.passes.propagate import Analysis, Propagation
from avp_fx.passes.record import record
from avp_fx.private import pytree

aten = torch.ops.aten


@dataclass(frozen=True)
class Rewritten:
    module: fx.GraphModule
    results: Any
    """The pytree spec that turns the module's tensors into one result for each output."""


def rewrite(analysis: Analysis) -> Rewritten:
    specs = []

    def run(*values: Any) -> list[Tensor]:
        tensors, spec = pytree.tree_flatten(Propagation(analysis, values).results())
        specs.append(spec)
        return tensors

    module = copied(analysis.prefix.module)
    graph = module.graph
    output = graph.output_node()
    fixed: Any = output.args[0]
    examples = lower.use_channels_last(graph, fixed)
    body = record(run, examples, value(analysis.facts.nodes[0]), lower.LOWERINGS)
    share_repeats(body.graph)

    with graph.inserting_before(output):
        entries = mark_entries(analysis, fixed)
        for node in body.graph.find_nodes(op="get_attr"):
            module.register_buffer(f"body{node.target}", getattr(body, str(node.target)))
            node.target = f"body{node.target}"
        inputs = body.graph.find_nodes(op="placeholder")
        results: Any = graph.graph_copy(body.graph, dict(zip(inputs, entries, strict=True)))
        lower.free_layouts(graph)
        output.args = ([_owned(result) for result in results],)
    graph.eliminate_dead_code()
    module.recompile()
    return Rewritten(module, specs[0])


def _owned(result: fx.Node) -> fx.Node:
    """A result in memory of its own, which no later write to an input or a weight can reach."""
    op = aten.clone.default if storage_of(result).op != "call_function" else aten.contiguous.default
    owned = result.graph.call_function(op, (result,), {"memory_format": torch.contiguous_format})
    owned.meta["val"] = value(result)
    return owned
