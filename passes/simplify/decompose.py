"""Reduces the random part of the graph to operators that have a rule. The rest is left untouched."""

import operator
from collections.abc import Container
from functools import partial
from typing import Any

from torch import Tensor, fx

from avp_fx.core import private
from avp_fx.core.private import pytree
from avp_fx.passes.editing import TracedThrough, families, family, is_random, mark, substitute, tidy, value
from avp_fx.passes.simplify.promote import cast_operands
from avp_fx.rules.registry import DECOMPOSITIONS, RULES, is_pointwise

# These take `dim=0` or `dim=-1` of a tensor that has no axes.
_ALONG_AN_AXIS = families(
    "cumsum cumprod cummax cummin logcumsumexp softmax _softmax _safe_softmax log_softmax _log_softmax flip "
    "logsumexp prod index_select gather scatter scatter_add scatter_reduce index_add index_reduce sort topk "
    "median kthvalue"
)


def decompose(graph: fx.Graph, keep: Container[Any] = ()) -> None:
    """Operators in `keep` stay whole, for the rewrites that look for them."""
    node = next(iter(graph.nodes))
    while node.op != "output":
        mark(node)
        before = node.prev
        # An operator that reappears in its own decomposition has no simpler form.
        lineage = node.meta.get("lineage", ())
        is_open = is_random(node) and node.target not in keep and "reduced" not in node.meta
        if is_open and lineage.count(node.target) < 2:
            node.meta["lineage"] = (*lineage, node.target)
            cast_operands(node)
            if _expanded(node):
                node = before
            else:
                node.meta.update(lineage=(), reduced=True)
        node = node.next
    tidy(graph)


def _expanded(node: fx.Node) -> bool:
    op = node.target
    if family(node) in _ALONG_AN_AXIS and not value(node.args[0]).ndim:
        return substitute(node, partial(_with_an_axis, op, pytree.tree_leaves(value(node))[0].shape))
    if op in DECOMPOSITIONS and substitute(node, DECOMPOSITIONS[op]):
        return True
    if op in RULES or op is operator.getitem or not isinstance(op, private.OpOverload):
        return False
    if private.is_composite(op):
        return substitute(node, TracedThrough(op))
    # A pointwise function of one random tensor is integrated as it stands.
    is_curve = is_pointwise(op) and sum(map(is_random, node.all_input_nodes)) == 1
    if op in private.core_decompositions() and not is_curve:
        return substitute(node, TracedThrough(private.core_decompositions()[op]))
    return False


def _with_an_axis(op: Any, shape: Any, *args: Any, **kwargs: Any) -> Any:
    results = op(*pytree.tree_map_only(Tensor, lambda x: x.reshape(-1), args), **kwargs)
    return pytree.tree_map_only(Tensor, lambda x: x.reshape(shape), results)
