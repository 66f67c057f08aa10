"""The work of a graph, from its shapes."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from avp_fx.core.private import TorchDispatchMode, hint, pytree
from avp_fx.estimators.heuristics import ENTRY_WORK, LAUNCH_WORK
from avp_fx.passes.editing import aten, family, is_random, reads_values, storage_of, value
from avp_fx.rules.attention import ATTENTION
from avp_fx.rules.recurrent import RECURRENT
from avp_fx.rules.selecting import MAX_POOLS

_TRANSPOSED = {aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d}
_PRODUCTS = {aten.linear, aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.baddbmm}
CONVOLUTIONS = {aten.convolution, aten.conv1d, aten.conv2d, aten.conv3d} | _TRANSPOSED
_ALL_PRODUCTS = CONVOLUTIONS | _PRODUCTS
_REDUCTIONS = {aten.sum, aten.mean, aten.amax, aten.logsumexp, aten.adaptive_avg_pool2d, aten.avg_pool2d}
_REDUCTIONS |= {op.overloadpacket for op in MAX_POOLS}
# One node of these holds many products.
_FUSED = {op.overloadpacket for op in (*RECURRENT, ATTENTION)} | {aten.einsum, aten.tensordot, aten.bilinear}
_FUSED |= {aten.lstm_cell, aten.gru_cell, aten.rnn_tanh_cell, aten.rnn_relu_cell}


class Work(NamedTuple):
    """At the example's shapes."""

    arithmetic: int = 0
    """In multiply-adds."""
    kernels: int = 0

    def per_row(self, rows: int) -> float:
        return self.arithmetic / rows + self.kernels * LAUNCH_WORK


def entries(tensor: Tensor) -> int:
    return math.prod(map(hint, tensor.shape))


def is_product(node: fx.Node) -> bool:
    return family(node) in _ALL_PRODUCTS


def allocated(node: fx.Node) -> list[Tensor]:
    if node.op != "call_function" or storage_of(node) is not node:
        return []
    result = node.meta.get("val")
    return [x for x in (result if isinstance(result, list | tuple) else [result]) if isinstance(x, Tensor)]


def work(node: fx.Node) -> Work:
    if not (results := allocated(node)):
        return Work()
    if family(node) not in _FUSED:
        args = fx.node.map_arg(node.args, lambda x: x.meta.get("val"))
        return Work(_arithmetic(node.target, args, results[0]), 1)

    def blank(x: Any) -> Any:
        return torch.empty([*map(hint, x.shape)], dtype=x.dtype, device="meta")

    args, kwargs = pytree.tree_map_only(Tensor, blank, value((node.args, node.kwargs)))
    with _Counting() as counted:
        node.target(*args, **kwargs)  # type: ignore[operator]
    return counted.work


class _Counting(TorchDispatchMode):
    work = Work()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if isinstance(result, Tensor) and not op.is_view:
            self.work = Work(self.work.arithmetic + _arithmetic(op, args, result), self.work.kernels + 1)
        return result


def _arithmetic(op: Any, args: Any, result: Tensor) -> int:
    kind, size = getattr(op, "overloadpacket", None), entries(result)
    if kind in CONVOLUTIONS:
        read = entries(args[0]) if kind in _TRANSPOSED or (kind == aten.convolution and args[6]) else size
        return read * entries(args[1]) // hint(args[1].shape[0]) + size * ENTRY_WORK
    if kind in _PRODUCTS:
        return size * (hint(args[kind in (aten.addmm, aten.baddbmm)].shape[-1]) + ENTRY_WORK)
    if kind == aten._trilinear:
        return size * entries(args[1][0])
    return (entries(args[0]) if kind in _REDUCTIONS else size) * ENTRY_WORK


def total_work(nodes: Iterable[fx.Node]) -> Work:
    return Work(*map(sum, zip(*map(work, nodes), strict=True)))


def forward_work(graph: fx.Graph, weights: int, fixed_only: bool = False) -> Work:
    """Of what follows from the inputs, which come after the `weights`. Only that grows with a batch."""
    reached = set(graph.find_nodes(op="placeholder")[weights:])
    for node in graph.nodes:
        if is_random(node) or (reads_values(node) and not reached.isdisjoint(node.all_input_nodes)):
            reached.add(node)
    return total_work(node for node in reached if not (fixed_only and is_random(node)))
