"""Copies some of a graph's nodes into a module of their own."""

from collections.abc import Collection, Iterable, Sequence

from torch import fx

from avp_fx.core import private


def read_from_outside(nodes: Collection[fx.Node]) -> list[fx.Node]:
    """In the order in which they are first read."""
    return list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in nodes))


def part_of(
    module: fx.GraphModule, inputs: Sequence[fx.Node], nodes: Iterable[fx.Node], results: Sequence[object]
) -> fx.GraphModule:
    """It takes the values of `inputs`, runs `nodes`, and returns a list."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for place, node in enumerate(inputs):
        copies[node] = graph.placeholder(f"input_{place}")
        copies[node].meta = node.meta.copy()
    for node in nodes:
        copies[node] = private.copy_node(graph, node, copies.__getitem__)
    graph.output([copies[x] if isinstance(x, fx.Node) else x for x in results])  # type: ignore[misc]
    return private.graph_module(module, graph)
