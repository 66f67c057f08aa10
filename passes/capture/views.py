"""Spares a graph that writes to no tensor its functionalisation, which takes longer than its export.

What is then left is to spell out the operators that may or may not return a view, as `reshape` does.
"""

from typing import Any

import torch
from torch import Tensor, fx

from avp_fx.core import private
from avp_fx.passes.editing import TracedThrough, aten, substitute


def is_functional(graph: fx.Graph) -> bool:
    """And plain: it has no operator that takes a function, and no size that the data decide."""
    return all(_is_plain(node) and not _may_write(node.target) for node in graph.nodes)


def spell_out_views(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        op = node.target
        may_alias = isinstance(op, private.OpOverload) and any(
            x.alias_info for x in private.schema(op).arguments
        )
        if may_alias and private.is_composite(op):
            substitute(node, TracedThrough(op))


def _is_plain(node: fx.Node) -> bool:
    example = node.meta.get("val")
    if isinstance(example, Tensor) and not (private.is_fake(example) and example.layout == torch.strided):
        return False
    if isinstance(node.target, private.OpOverload) and private.is_replaced_for_autograd(node.target):
        return private.is_composite(node.target)
    return not (isinstance(node.target, private.HigherOrderOperator) or node.meta.get("unbacked_bindings"))


def _may_write(op: Any) -> bool:
    if not isinstance(op, private.OpOverload):
        return False
    # Its schema does not say that this one updates the running statistics.
    is_unsure = torch.Tag.maybe_aliasing_or_mutating in op.tags or op == aten.native_batch_norm.default
    return is_unsure or private.schema(op).is_mutable
