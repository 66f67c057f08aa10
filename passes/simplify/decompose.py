"""Reduces the random part of the graph to operators that have a rule. The rest is left untouched."""

import operator
from collections.abc import Container
from typing import Any

from torch import fx

from avp_fx.core import private
from avp_fx.passes.editing import TracedThrough, is_random, mark, substitute, tidy
from avp_fx.rules.registry import DECOMPOSITIONS, RULES, is_pointwise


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
            if _expanded(node):
                node = before
            else:
                node.meta.update(lineage=(), reduced=True)
        node = node.next
    tidy(graph)


def _expanded(node: fx.Node) -> bool:
    op = node.target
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
