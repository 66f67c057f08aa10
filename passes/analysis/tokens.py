"""Finds the nodes, from the last attention's queries on, whose noise reaches one token's outputs only."""

import math
from collections.abc import Mapping

import sympy

from avp_fx.estimators.graph import TokenTail
from avp_fx.passes.analysis.dependence import Dependence, Index, Layout, Trail, pulled
from avp_fx.passes.editing import families, family

_SOFTMAXES = families("softmax _softmax _safe_softmax")


def token_tail(facts: Dependence) -> TokenTail | None:
    """The tokens are an axis that all outputs have, and that an attention has for queries and for keys."""
    for size in _free_axes(facts, facts.outputs[0]):
        axes = {n: _free_axes(facts, n).get(size) for n in facts.outputs}
        starts = {n: Index(axis, sympy.Integer(1), size) for n, axis in axes.items() if axis is not None}
        places = _places(facts, starts)
        attentions = [n for n in places if _is_attention(facts, n, size)]
        classes = sum(facts.layouts[n].block() for n in facts.outputs) / size
        if attentions and places.keys() >= set(facts.outputs) and classes.is_number:
            return TokenTail(places, min(attentions), int(classes))
    return None


def _free_axes(facts: Dependence, n: int) -> dict[sympy.Expr, int]:
    """The first axis of each size, among those that index no row."""
    shape, rows = facts.shapes[n], facts.layouts[n].row_axes
    return {shape[a]: a for a in range(-1, -len(shape) - 1, -1) if a not in rows and shape[a] not in (0, 1)}


def _places(facts: Dependence, starts: Mapping[int, Index]) -> dict[int, int]:
    """Of the token, in each node that all of its users read token by token."""
    asked: dict[int, set[Trail | None]] = {n: set() for n in range(len(facts.nodes))}
    for n in facts.outputs:
        asked[n].add(Trail((starts[n],)) if n in starts else None)
    places = {}
    for n in reversed(asked):
        trail = next(iter(asked[n])) if len(asked[n]) == 1 else None
        if trail is not None and (place := _place(trail, facts.layouts[n])) is not None:
            places[n] = place
        own = trail if n in places else None
        for edge, (x, reads) in enumerate(zip(facts.operands[n], facts.steps[n].reads, strict=True)):
            asked[x].add(own and pulled(own, reads, facts.shapes[n], facts.shapes[x], (n, edge)))
    return places


def _place(trail: Trail, layout: Layout) -> int | None:
    """Among the parts of the node's axes, if the trail is one of them."""
    axes = enumerate(layout.parts, -len(layout.parts))
    parts = [(Index(a, math.prod(own[i + 1 :]), size),) for a, own in axes for i, size in enumerate(own)]
    return parts.index(trail.indices) if trail.indices in parts and not trail.renumbered else None


def _is_attention(facts: Dependence, n: int, tokens: sympy.Expr) -> bool:
    is_softmax = family(facts.bound[n].call) in _SOFTMAXES
    return is_softmax and facts.steps[n].reads[0].summed == {-1} and facts.shapes[n][-1] == tokens
