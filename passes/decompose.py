"""Reduces the random part of the graph to operators that have a rule. The rest is left untouched."""

import operator
from collections.abc import Container
from typing import Any

from torch import fx

from avp_fx import private
from avp_fx.passes.editing import is_random, mark, substitute, tidy
from avp_fx.rules.registry import DECOMPOSITIONS, RULES, is_pointwise


def decompose(graph: fx.Graph, keep: Container[Any] = ()) -> None:
    """Operators in `keep` stay whole, for the rewrites that look for them."""
    node = next(iter(graph.nodes))
    while node.op != "output":
        mark(node)
        before = node.prev
        if is_random(node) and node.target not in keep and not node.meta.get("reduced") and _expanded(node):
            node = before
        node = node.next
    tidy(graph)


def _expanded(node: fx.Node) -> bool:
    op = node.target
    if op in DECOMPOSITIONS and substitute(node, DECOMPOSITIONS[op]):
        return True
    node.meta["reduced"] = True
    if op in RULES or op is operator.getitem or not isinstance(op, private.OpOverload):
        return False
    if private.is_composite(op):
        return substitute(node, op.decompose)
    if op in private.core_decompositions() and not _is_curve(node):
        return substitute(node, private.core_decompositions()[op])
    return False


def _is_curve(node: fx.Node) -> bool:
    """A pointwise function of one random tensor is integrated as it stands."""
    return is_pointwise(node.target) and sum(map(is_random, node.all_input_nodes)) == 1
