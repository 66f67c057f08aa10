"""Rough work and memory of a graph, from its shapes."""

import math
from collections.abc import Mapping
from functools import cache

import sympy
import torch
from torch import Tensor, fx

from avp_fx.passes.editing import storage_of, value
from avp_fx.private import expression, hint, pytree

aten = torch.ops.aten
_CONVOLUTIONS = {aten.convolution, aten.conv1d, aten.conv2d, aten.conv3d}
_TRANSPOSED = {aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d}
_PRODUCTS = {aten.linear, aten.matmul, aten.mm, aten.bmm, aten.addmm}
# A pass over memory costs about as much as this many multiply-adds in a matrix product.
_PER_ENTRY = 8


def entries(tensor: Tensor) -> int:
    return math.prod(map(hint, tensor.shape))


def is_product(node: fx.Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in _CONVOLUTIONS | _TRANSPOSED | _PRODUCTS


def _allocated(node: fx.Node) -> list[Tensor]:
    if node.op != "call_function" or storage_of(node) is not node:
        return []
    return [x for x in pytree.tree_leaves(node.meta.get("val")) if isinstance(x, Tensor)]


def work(node: fx.Node) -> int:
    """In multiply-adds, at the example's shapes."""
    if not (results := _allocated(node)):
        return 0
    family, size = getattr(node.target, "overloadpacket", None), entries(results[0])
    if family in _CONVOLUTIONS | _TRANSPOSED:
        x, kernel = value(node.args[:2])
        transposed = family in _TRANSPOSED or (family == aten.convolution and node.args[6])
        return (entries(x) if transposed else size) * entries(kernel) // hint(
            kernel.shape[0]
        ) + size * _PER_ENTRY
    if family in _PRODUCTS:
        return size * (hint(value(node.args[family == aten.addmm]).shape[-1]) + _PER_ENTRY)
    return size * _PER_ENTRY


def largest_fixed(graph: fx.Graph) -> int:
    """The bytes of the largest tensor, not counting its symbolic sizes."""
    return max(_fixed_bytes(node, x) for node in graph.nodes for x in _allocated(node))


class Footprint:
    """The memory that running a graph takes, for any values of its symbolic sizes."""

    def __init__(self, graph: fx.Graph) -> None:
        last_use = {storage_of(x): node for node in graph.nodes for x in node.all_input_nodes}
        sizes = {node: [_bytes(node, x) for x in _allocated(node)] for node in graph.nodes}
        freed: dict[fx.Node, list[tuple[int, sympy.Expr]]] = {node: [] for node in graph.nodes}
        for node, user in last_use.items():
            freed[user] += sizes[node]
        self._events = [(sizes[node], freed[node]) for node in graph.nodes if sizes[node] or freed[node]]

    def at(self, symbols: Mapping[sympy.Symbol, int]) -> tuple[int, int]:
        """In bytes: the most alive at once, and the largest tensor. A data-dependent size counts as 1."""

        @cache
        def evaluated(size: sympy.Expr) -> int:
            return int(
                size.xreplace({symbol: sympy.Integer(symbols.get(symbol, 1)) for symbol in size.free_symbols})
            )

        alive = peak = largest = 0
        for made, freed in self._events:
            new = sum(count * evaluated(size) for count, size in made)
            peak, largest = max(peak, alive + new), max(largest, new)
            alive += new - sum(count * evaluated(size) for count, size in freed)
        return peak, largest


def _fixed_bytes(node: fx.Node, tensor: Tensor) -> int:
    return (
        math.prod(size for size in tensor.shape if isinstance(size, int))
        * (node.meta.get("dtype") or tensor.dtype).itemsize
    )


def _bytes(node: fx.Node, tensor: Tensor) -> tuple[int, sympy.Expr]:
    """As a number times a symbolic factor, of which a graph has few."""
    return _fixed_bytes(node, tensor), sympy.Mul(
        *(expression(size) for size in tensor.shape if not isinstance(size, int))
    )
