"""Fuses pointwise operators on one random tensor into one function.

`x * sigmoid(x)`, or a spelled-out GELU, is then integrated as a whole, with no Gaussian fitted in
between and no correlation between its branches to track.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from avp_fx.core.gaussian import PERIODIC_POINTS
from avp_fx.passes import editing
from avp_fx.passes.editing import aten, family, is_random, random_nodes, random_operands, value_users
from avp_fx.rules.activations import ONE_SIGNED, SMOOTH, has_edge
from avp_fx.rules.noise import UNIFORM
from avp_fx.rules.pointwise import ROUGH_POINTS, SMOOTH_POINTS, curve, line
from avp_fx.rules.registry import RULES, is_pointwise

_AFFINE = {aten.add, aten.sub, aten.rsub, aten.neg, aten.clone, aten.alias, aten._to_copy, aten.mul}
_JUMPS = {aten.floor, aten.ceil, aten.round, aten.trunc}
_GELU_CURVES, _ARITHMETIC = editing.families("tanh erf"), editing.families("add mul div pow")
_PERIODIC = editing.families("sin cos tan sinc frac remainder fmod")


def is_elementwise(node: fx.Node) -> bool:
    result = node.meta.get("val")
    is_plain = isinstance(result, Tensor) and not editing.draws(node) and family(node) not in _JUMPS
    return is_pointwise(node.target) and is_plain


def is_affine(node: fx.Node) -> bool:
    """In its random operands."""
    if not all(map(_is_float, (node, *random_operands(node)))):
        return False
    if family(node) == aten.mul:
        return len(random_operands(node)) == 1
    return node.target is line or family(node) in _AFFINE | {aten.where, aten.masked_fill}


def _is_float(node: fx.Node) -> bool:
    return node.meta["val"].is_floating_point()


def fuse(graph: fx.Graph) -> None:
    roots = _roots(graph)
    order = {node: place for place, node in enumerate(graph.nodes)}
    for end in [x for x in roots if any(roots.get(user) is not roots[x] for user in value_users(x))]:
        members, waiting = {end}, [end]
        while waiting:
            found = {x for x in random_operands(waiting.pop()) if roots.get(x) is roots[end]} - members
            members |= found
            waiting += found
        _fuse(sorted(members, key=order.__getitem__))
    editing.tidy(graph)


def _roots(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """For each node that is a pointwise function of one random node: that node."""
    cuts: set[fx.Node] = set()
    roots = _chains(graph, cuts)
    # A comparison has no moments, so its chain stays whole up to the step that chooses by it.
    whole = {node for node in roots if not all(map(_is_float, random_operands(node)))}
    inside: set[fx.Node] = set()
    for node in reversed(roots):
        if node in whole:
            whole.update(found := [x for x in random_operands(node) if x in roots])
            inside.update(found)
    while True:
        # A value that is also used elsewhere starts a new chain, so that both users share its noise.
        escaping = {x for x in roots if len({roots.get(user) for user in value_users(x)}) > 1}
        new = (escaping | {x for x in roots if _forks(x, roots)}) - cuts - inside
        if not new:
            return roots
        cuts |= new
        roots = _chains(graph, cuts)


def _chains(graph: fx.Graph, cuts: set[fx.Node]) -> dict[fx.Node, fx.Node]:
    roots: dict[fx.Node, fx.Node] = {}
    for node in random_nodes(graph):
        if is_elementwise(node):
            found = {x if x in cuts else roots.get(x, x) for x in random_operands(node)}
            if len(found) == 1:
                roots[node] = found.pop()
    return roots


def _forks(node: fx.Node, roots: dict[fx.Node, fx.Node]) -> bool:
    """Whether `node` feeds two different ends of its chain."""
    if len(value_users(node)) < 2:
        return False
    ends, seen, waiting = set(), set(), [node]
    while waiting:
        current = waiting.pop()
        for user in value_users(current):
            if roots.get(user) is not roots[node]:
                ends.add(current)
            elif user not in seen:
                seen.add(user)
                waiting.append(user)
    return len(ends) > 1


def _fuse(members: list[fx.Node]) -> None:
    def is_plain(node: fx.Node) -> bool:
        return is_affine(node) and len(random_operands(node)) == 1

    # Affine steps at either end are exact on their own, and may leave an operator with a closed form.
    while members and is_plain(members[-1]):
        members.pop()
    # A uniform draw is far from Gaussian, so its whole chain is integrated over the draw itself.
    uniform = bool(members) and random_operands(members[0])[0].target == UNIFORM
    while (
        len(members) > 1
        and not uniform
        and is_plain(members[0])
        and all(random_operands(members[0])[0] not in random_operands(node) for node in members[1:])
    ):
        members.pop(0)
    if not members or not _is_float(members[-1]):
        return
    start, end = random_operands(members[0])[0], members[-1]
    if not _is_float(start):
        return
    has_rule = end.target in RULES and (end.target is curve or not uniform)
    if len(members) == 1 and has_rule and len(random_operands(end)) == 1:
        return
    fixed = list(dict.fromkeys(x for node in members for x in node.all_input_nodes if not is_random(x)))
    function = _Chain([start, *fixed], members)
    with end.graph.inserting_before(end):
        if not (fixed or uniform) and (form := _as_gelu(function, members)):
            fused = end.graph.call_function(aten.gelu.default, (start,), {"approximate": form})
        elif all(map(is_affine, members)):
            fused = end.graph.call_function(line, (function, start, *fixed))  # type: ignore[arg-type]
        else:
            one_signed = any(start in node.args[:2] and _has_edge(node) for node in members)
            facts = {"points": max(map(_points, members)), "one_signed": one_signed, "uniform": uniform}
            fused = end.graph.call_function(curve, (function, start, *fixed), facts)  # type: ignore[arg-type]
    names = dict.fromkeys(editing.provenance(node)["origin"] for node in members)
    fused.meta = {
        "val": end.meta["val"],
        "random": True,
        **editing.provenance(end),
        "origin": "+".join(names),
    }
    end.replace_all_uses_with(fused)


def _as_gelu(function: "_Chain", members: Sequence[fx.Node]) -> str | None:
    """Which form of GELU the chain spells out, if any. Its rule is many times cheaper than a grid."""
    used = set(map(family, members))
    if used.isdisjoint(_GELU_CURVES) or not used <= _GELU_CURVES | _ARITHMETIC:
        return None
    x = torch.linspace(-6, 6, 97, dtype=torch.float64, device="cpu").sinh()
    forms = (
        form
        for form in ("none", "tanh")
        if torch.allclose(function(x), F.gelu(x, approximate=form), 1e-6, 1e-6)
    )
    return next(forms, None)


def _has_edge(node: fx.Node) -> bool:
    if node.target is curve:
        return bool(node.kwargs["one_signed"])
    return node.target in ONE_SIGNED or (node.target == aten.pow.Tensor_Scalar and has_edge(node.args[1]))  # type: ignore[arg-type]


def _points(node: fx.Node) -> Any:
    """How fine a grid the operator needs."""
    if node.target is curve:
        return node.kwargs["points"]
    if family(node) in _PERIODIC:
        return PERIODIC_POINTS
    known = node.target in SMOOTH | ONE_SIGNED or family(node) in (aten.mul, aten.pow, aten.exp, aten.gelu)
    return SMOOTH_POINTS if known or is_affine(node) else ROUGH_POINTS


class _Chain:
    """Some pointwise nodes, as a function of the nodes that they read."""

    def __init__(self, inputs: Sequence[fx.Node], members: Sequence[fx.Node]) -> None:
        self._inputs = list(inputs)
        self._calls = [(node, node.target, node.args, dict(node.kwargs)) for node in members]

    def __call__(self, *values: Any) -> Tensor:
        known = dict(zip(self._inputs, values, strict=True))
        for node, op, args, kwargs in self._calls:
            args, kwargs = fx.node.map_arg((args, kwargs), known.__getitem__)
            known[node] = op(*args, **kwargs)  # type: ignore[operator]
        return known[self._calls[-1][0]]
