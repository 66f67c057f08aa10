"""Noise inside `torch.cond` and the other operators that take functions."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from avp_fx.core import private
from avp_fx.core.errors import CaptureError
from avp_fx.passes import editing


def _bodies(node: fx.Node) -> list[fx.GraphModule]:
    if not isinstance(node.target, private.HigherOrderOperator):
        return []
    names = (str(x.target) for x in node.all_input_nodes if x.op == "get_attr")
    found = (getattr(node.graph.owning_module, name) for name in names)
    return [x for x in found if isinstance(x, fx.GraphModule)]


def _draws_inside(node: fx.Node) -> Iterator[fx.Node]:
    for inner in (x for body in _bodies(node) for x in body.graph.nodes):
        yield from [inner] if editing.draws(inner) else _draws_inside(inner)


def name_bodies(module: fx.GraphModule) -> None:
    """Export does not say in which module a body's nodes are, so they take that of the operator."""
    for node in module.graph.nodes:
        for body in _bodies(node):
            for inner in (x for x in body.graph.nodes if not x.meta.get("nn_module_stack")):
                inner.meta["nn_module_stack"] = node.meta.get("nn_module_stack", {})
                inner.meta["custom"] = {"in a body": True}
            name_bodies(body)


def is_in_a_body(node: fx.Node) -> bool:
    return "in a body" in node.meta.get("custom", {})


def expose_branches(module: fx.GraphModule) -> None:
    """Takes each `cond` that holds or meets noise apart, and refuses noise inside any other body."""
    graph = module.graph
    name_bodies(module)
    while node := next(filter(_is_open_branch, graph.nodes), None):
        predicate, bodies = editing.value(node.args[0]), _bodies(node)
        if isinstance(predicate, Tensor):
            sides = zip(*(_inlined(body, node) for body in bodies), strict=True)
            editing.replace(node, [editing.emit(node, _chosen, node.args[0], *side) for side in sides])
        else:
            # A condition on sizes, which the capture assumes from here on.
            editing.replace(node, _inlined(bodies[not predicate], node))
        editing.tidy(graph)
    for node in graph.nodes:
        if any(_draws_inside(node)):
            raise CaptureError(
                f"Noise is drawn inside {editing.origin_name(node)} {editing.whereabouts(node)}, where it "
                "cannot be followed. Write that part as a Python loop or with torch.where. "
                "avp_fx.stochastic(model) samples the model as it is."
            )
        if node.op == "get_attr":
            node.meta.setdefault("val", None)


def _is_open_branch(node: fx.Node) -> bool:
    is_noisy = node.target is torch.ops.higher_order.cond and (
        editing.is_random(node) or any(_draws_inside(node))
    )
    return is_noisy and (not isinstance(editing.value(node.args[0]), Tensor) or _has_like_sides(node))


def _has_like_sides(node: fx.Node) -> bool:
    def shapes(body: fx.GraphModule) -> list[Any]:
        results = editing.value(private.pytree.tree_leaves(body.graph.output_node().args))
        return [[*map(private.expression, x.shape)] if isinstance(x, Tensor) else x for x in results]

    first, second = map(shapes, _bodies(node))
    return first == second


def _inlined(body: fx.GraphModule, node: fx.Node) -> list[fx.Node]:
    graph, operands = node.graph, node.args[3]
    copies: dict[fx.Node, Any] = dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))  # type: ignore[arg-type]
    with graph.inserting_before(node):
        results = graph.graph_copy(body.graph, copies)
    for inner in body.graph.nodes:
        if inner.op not in ("placeholder", "output"):
            copy = copies[inner]
            copy.meta = editing.provenance(node) | {"origin": editing.origin_name(inner)} | copy.meta
            if inner.op == "get_attr":
                copy.target = copy.name
                setattr(graph.owning_module, copy.name, getattr(body, str(inner.target)))
    return private.pytree.tree_leaves(results)


def _chosen(predicate: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return torch.where(predicate.reshape(()).bool(), first, second)
