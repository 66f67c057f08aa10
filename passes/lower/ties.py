"""Tells the compiler which sizes of a graph's inputs are one and the same.

It would otherwise reason about a symbol for each of them, and compile again when a number changes.
"""

from typing import Any

import sympy
import torch
from torch import fx

from avp_fx.core import private
from avp_fx.passes.editing import copied


def with_sizes_tied(module: fx.GraphModule) -> fx.GraphModule:
    module = copied(module)
    graph = module.graph
    inputs, tracer = graph.find_nodes(op="placeholder"), fx.proxy.GraphAppendingTracer(graph)
    axes = [(x, axis, n) for x in inputs for axis, n in enumerate(private.sizes_of(x.meta.get("val")))]
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        sizes = [(n, fx.Proxy(x, tracer).size(axis)) for x, axis, n in axes if not n.is_number]
        symbols: dict[sympy.Symbol, Any] = {n: size for n, size in reversed(sizes) if n.is_symbol}
        for n, size in sizes:
            if n.free_symbols <= symbols.keys() and size is not symbols.get(n):
                graph.call_function(private.assume, ((size == private.evaluate(n, symbols)).node,))
        for x in (x for x in inputs if isinstance(x.meta.get("val"), torch.SymInt)):
            if (n := private.expression(x.meta["val"])).free_symbols <= symbols.keys() and not n.is_number:
                x.replace_all_uses_with(private.evaluate(n, symbols).node)
    return module
