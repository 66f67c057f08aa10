"""Tells the compiler which sizes of a graph's inputs are one and the same.

It would otherwise reason about a symbol for each of them, and compile again when a number changes.
"""

from typing import Any

import sympy
import torch
from torch import Tensor, fx

from avp_fx.core import private
from avp_fx.passes.editing import copied


def is_size(example: Any) -> bool:
    size = private.expression(example) if isinstance(example, torch.SymInt) else None
    return size is not None and not size.is_number and bool(size.is_nonnegative)


def as_tensor(size: int) -> Tensor:
    """A size travels as that of an empty tensor, since only those can be marked as varying."""
    return torch.empty(size, 0, device="cpu")


def with_sizes_tied(module: fx.GraphModule) -> fx.GraphModule:
    """A copy, which takes each input that `is_size` `as_tensor`."""
    module = copied(module)
    graph, sizes = module.graph, list[tuple[sympy.Expr, Any]]()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for x in graph.find_nodes(op="placeholder"):
            if is_size(example := x.meta.get("val")):
                size = fx.Proxy(x, tracer).size(0)
                x.replace_all_uses_with(size.node, lambda user: user.target != "size")
                sizes.append((private.expression(example), size))
            axes = enumerate(private.sizes_of(example))
            sizes += [(n, fx.Proxy(x, tracer).size(axis)) for axis, n in axes if not n.is_number]
        first = dict(reversed(sizes))
        symbols = {n: size for n, size in first.items() if n.is_symbol}
        for n, size in sizes:
            known = private.evaluate(n, symbols) if n.free_symbols <= symbols.keys() else first[n]
            if known is not size:
                graph.call_function(private.assume, ((size == known).node,))
    return module
