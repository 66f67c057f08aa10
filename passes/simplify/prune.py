"""Leaves out positions that no output reads, such as all but the first token of a classifier's last layer."""

import sys
from typing import Any

from torch import Tensor, fx

from avp_fx.core.private import expression
from avp_fx.passes.editing import aten, emit, is_random, random_nodes, replace, tidy, value, value_users
from avp_fx.passes.simplify.fuse import is_elementwise
from avp_fx.rules.noise import DROP

_Place = tuple[int, int]


def prune(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.slice.Tensor):
        if node.args[2:] == (0, sys.maxsize):
            replace(node, node.args[0])
    tidy(graph)
    # For a node whose users all read one place: its axis, from the right, and its index.
    places: dict[fx.Node, _Place] = {}
    for node in reversed(random_nodes(graph)):
        wanted = {_place_read(user, node, places) for user in value_users(node)}
        if len(wanted) == 1 and (place := wanted.pop()) and _keeps_apart(node, place[0]):
            places[node] = place
    narrowed: dict[fx.Node, fx.Node] = {}
    for node, (axis, index) in reversed(places.items()):

        def operand(x: fx.Node, node: fx.Node = node, axis: int = axis, index: int = index) -> fx.Node:
            if x in narrowed or not _spans(node, x, axis):
                return narrowed.get(x, x)
            return emit(node, lambda t: t.select(axis, index).unsqueeze(axis), x)

        args, kwargs = fx.node.map_arg((node.args, node.kwargs), operand)
        narrowed[node] = emit(node, node.target, *args, **kwargs)
        for user in value_users(node):
            if user.target == aten.select.int:
                replace(user, emit(user, aten.select.int, narrowed[node], axis, 0))
    tidy(graph)


def _place_read(user: fx.Node, node: fx.Node, places: dict[fx.Node, _Place]) -> _Place | None:
    if user.target == aten.select.int and isinstance(user.args[2], int):
        dim: Any = user.args[1]
        return dim % value(node).ndim - value(node).ndim, user.args[2]
    return places[user] if user in places and _spans(user, node, places[user][0]) else None


def _keeps_apart(node: fx.Node, axis: int) -> bool:
    """Whether each place along `axis` is computed from the same place in the operands."""
    if not isinstance(value(node), Tensor) or expression(value(node).shape[axis]) == 1:
        return False
    if node.target in (aten.linear.default, aten.layer_norm.default):
        _, second, *rest = value(node.args)
        if node.target == aten.linear.default and (second.ndim != 2 or any(map(_has_rows, rest))):
            return False
        mixed = 1 if node.target == aten.linear.default else len(second)
        return axis < -mixed and not any(map(is_random, node.args[1:]))
    return node.target == DROP or is_elementwise(node)


def _has_rows(bias: Tensor | None) -> bool:
    return bias is not None and bias.ndim > 1


def _spans(node: fx.Node, x: fx.Node, axis: int) -> bool:
    """Whether the operand `x` has the axis too, and is not broadcast along it."""
    if node.target in (aten.linear.default, aten.layer_norm.default) and x is not node.args[0]:
        return False
    example = value(x)
    return isinstance(example, Tensor) and example.ndim >= -axis and expression(example.shape[axis]) != 1
