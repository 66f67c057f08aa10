"""Rough work per node, in multiply-adds at the example's shapes."""

import math

import torch
from torch import Tensor, fx

from avp_fx.passes.editing import value
from avp_fx.private import hint, pytree

aten = torch.ops.aten
_CONVOLUTIONS = {aten.convolution, aten.conv1d, aten.conv2d, aten.conv3d}
_TRANSPOSED = {aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d}
_PRODUCTS = {aten.linear, aten.matmul, aten.mm, aten.bmm}
# A pass over memory costs about as much as this many multiply-adds in a matrix product.
_PER_ENTRY = 8


def entries(tensor: Tensor) -> int:
    return math.prod(map(hint, tensor.shape))


def work(node: fx.Node) -> int:
    results = [x for x in pytree.tree_leaves(node.meta.get("val")) if isinstance(x, Tensor)]
    if node.op != "call_function" or not results or getattr(node.target, "is_view", False):
        return 0
    family, size = getattr(node.target, "overloadpacket", None), entries(results[0])
    if family in _CONVOLUTIONS | _TRANSPOSED:
        x, kernel = value(node.args[:2])
        transposed = family in _TRANSPOSED or (family == aten.convolution and node.args[6])
        return (entries(x) if transposed else size) * entries(kernel) // hint(kernel.shape[0]) + size * _PER_ENTRY
    if family in _PRODUCTS or family == aten.addmm:
        return size * (hint(value(node.args[family == aten.addmm]).shape[-1]) + _PER_ENTRY)
    return size * _PER_ENTRY
