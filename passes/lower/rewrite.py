"""Rewrites the graph into one of plain ATen operators that returns moments."""

from typing import Any

import torch
from torch import Tensor, fx

from avp_fx.core.private import pytree
from avp_fx.passes.editing import copied, share_repeats, storage_of, value
from avp_fx.passes.lower import kernels
from avp_fx.passes.lower.batches import mark_entries
from avp_fx.passes.lower.propagate import Propagation
from avp_fx.passes.lower.record import record

aten = torch.ops.aten


def rewrite(propagation: Propagation) -> tuple[fx.GraphModule, Any]:
    """The graph, and the pytree spec of its results."""
    specs = []

    def run(*values: Any) -> list[Tensor]:
        tensors, spec = pytree.tree_flatten(propagation.results(values))
        specs.append(spec)
        return tensors

    module = copied(propagation.prefix.module)
    graph = module.graph
    output = graph.output_node()
    fixed: Any = output.args[0]
    examples = kernels.use_channels_last(graph, fixed)
    body = record(run, examples, value(propagation.facts.nodes[0]), kernels.LOWERINGS)
    share_repeats(body.graph)

    with graph.inserting_before(output):
        entries = mark_entries(propagation, fixed)
        for node in body.graph.find_nodes(op="get_attr"):
            module.register_buffer(f"body{node.target}", getattr(body, str(node.target)))
            node.target = f"body{node.target}"
        inputs = body.graph.find_nodes(op="placeholder")
        results: Any = graph.graph_copy(body.graph, dict(zip(inputs, entries, strict=True)))
        kernels.free_layouts(graph)
        output.args = ([_owned(result) for result in results],)
    graph.eliminate_dead_code()
    module.recompile()
    return module, specs[0]


def _owned(result: fx.Node) -> fx.Node:
    """A result in memory of its own, which no later write to an input or a weight can reach."""
    op = aten.clone.default if storage_of(result).op != "call_function" else aten.contiguous.default
    owned = result.graph.call_function(op, (result,), {"memory_format": torch.contiguous_format})
    owned.meta["val"] = value(result)
    return owned
