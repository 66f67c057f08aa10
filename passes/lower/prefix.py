"""Takes out the part of the graph that no noise reaches. It runs once, with the model's own operators."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from avp_fx.core import private
from avp_fx.passes.editing import aten, is_random, random_nodes, value


class Prefix(NamedTuple):
    module: fx.GraphModule
    """Takes the captured graph's inputs, and returns the values of `nodes`, then those of `symbols`."""
    nodes: Sequence[fx.Node]
    """The fixed nodes that the random ones, or the output, read."""
    symbols: Sequence[sympy.Symbol]
    outputs: Sequence[fx.Node]
    """Of the whole graph."""


def fixed_part(module: fx.GraphModule) -> Prefix:
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    copies: dict[fx.Node, Any] = {}
    symbols: dict[sympy.Symbol, fx.Proxy] = {}

    def size_of(size: Any) -> Any:
        found = private.evaluate(private.expression(size), symbols)
        return found.node if isinstance(found, fx.Proxy) else found

    def fetched(node: fx.Node) -> Any:
        if node not in copies:
            # A random node, of which only the shape is read.
            like = value(node)
            settings = {"dtype": like.dtype, "device": like.device}
            shape = [*map(size_of, like.shape)]
            copies[node] = graph.call_function(aten.empty.memory_format, (shape,), settings)
        return copies[node]

    def define(size: Any, origin: fx.Node, axis: int | None) -> None:
        if (symbol := private.expression(size)).is_symbol and symbol not in symbols:
            node = origin if axis is None else graph.call_function(aten.sym_size.int, (origin, axis))
            node.meta["val"] = size
            symbols[symbol] = fx.Proxy(node, tracer)

    for node in module.graph.find_nodes(op="placeholder"):
        copies[node] = graph.node_copy(node)
    for node in module.graph.nodes:
        if node.op == "output" or is_random(node):
            continue
        result = node.meta.get("val")
        if node.target == aten.sym_size.int and private.expression(result).free_symbols <= set(symbols):
            copies[node] = size_of(result)
        elif node not in copies:
            copies[node] = graph.node_copy(node, fetched)
        if isinstance(result, torch.SymInt):
            define(result, copies[node], None)
        for axis, size in enumerate(result.shape if isinstance(result, Tensor) else ()):
            define(size, copies[node], axis)

    readers = (*random_nodes(module.graph), module.graph.output_node())
    read = dict.fromkeys(x for user in readers for x in user.all_input_nodes)
    nodes = [x for x in read if not is_random(x) and not isinstance(value(x), int | torch.SymInt)]
    graph.output([*map(copies.__getitem__, nodes), *(proxy.node for proxy in symbols.values())])
    graph.eliminate_dead_code()
    outputs: Any = module.graph.output_node().args[0]
    return Prefix(private.graph_module(module, graph), nodes, list(symbols), outputs)
