"""Finds the rule for each random node, and reports every node that has none at once."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from avp_fx.core import private
from avp_fx.core.errors import UnsupportedOpError
from avp_fx.core.options import Method
from avp_fx.core.private import pytree
from avp_fx.passes import editing
from avp_fx.passes.editing import family, is_random, origin_name, random_operands, value
from avp_fx.rules.fallback import by_autodiff
from avp_fx.rules.grouped import GROUP_MAX
from avp_fx.rules.noise import DROP
from avp_fx.rules.ranked import RANKED
from avp_fx.rules.registry import RULES, Rule, is_pointwise
from avp_fx.rules.selecting import DROPPED_MAX, WINNERS
from avp_fx.rules.step import Random, Refusal, Step

MASK_READERS = DROPPED_MAX, GROUP_MAX, RANKED
"""They take a dropout's result, its input and its keep probability, or None for no dropout."""
_KEEP_ARGUMENT: dict[Any, int] = {DROP: 1} | dict.fromkeys(MASK_READERS, 2)
_PIECEWISE_CONSTANT = editing.families("floor ceil round trunc floor_divide heaviside div")
# Their `dim` names the axis that they leave apart, and not the one that they work along.
_KEEP_THEIR_DIM = editing.families("renorm _weight_norm_interface")


class Bound(NamedTuple):
    """A node, its rule, and what the rule says about it given shapes alone."""

    rule: Rule
    call: fx.Node
    """The node whose arguments the rule takes: itself, or the operator that it is one output of."""
    step: Step

    @property
    def operands(self) -> list[fx.Node]:
        return random_operands(self.call)


def applied(rule: Any, call: fx.Node, load: Callable[[fx.Node], Any], silenced: bool = False) -> Any:
    """`silenced`: as if the step's dropout kept everything."""
    args: Any = fx.node.map_arg(call.args, load)
    if silenced and call.target in _KEEP_ARGUMENT:
        place = _KEEP_ARGUMENT[call.target]
        args = [*args[:place], torch.ones_like(args[place]), *args[place + 1 :]]
    return rule(*args, **fx.node.map_arg(call.kwargs, load))


def bind_rules(graph: fx.Graph, method: Method) -> dict[fx.Node, Bound]:
    bound: dict[fx.Node, Bound] = {}
    failures: dict[str, None] = {}
    discrete: set[fx.Node] = set()

    def shape_only(node: fx.Node, call: fx.Node) -> Any:
        is_operand = is_random(node) and node in random_operands(call)
        return Random(value(node).shape, first_order=method == "taylor") if is_operand else value(node)

    for node in editing.random_nodes(graph):
        if isinstance(value(node), tuple | list):
            continue
        call: Any = node.args[0] if node.target is operator.getitem else node
        # What follows from a discrete random value would only repeat its cause.
        follows = not discrete.isdisjoint(call.all_input_nodes)
        if not (isinstance(value(node), Tensor) and value(node).is_floating_point()):
            discrete.add(node)
        if follows:
            continue
        try:
            rule = _rule(node, call)
            bound[node] = Bound(rule, call, applied(rule, call, partial(shape_only, call=call)))
        except Refusal as refusal:
            own = str(getattr(call.target, "__name__", "")).split(".")[0]
            name = origin_name(call)
            name += f" (by way of {own})" if own not in name and call.target != WINNERS else ""
            failures[f"  - {name} {editing.whereabouts(call)}\n    {refusal}"] = None
    if failures:
        raise UnsupportedOpError(
            "Noise reaches operators that avp_fx cannot propagate it through:\n" + "\n".join(failures) + "\n"
            "Apply them to the result instead, add a rule with avp_fx.register_rule, "
            "or use avp_fx.monte_carlo."
        )
    return bound


def _rule(node: fx.Node, call: fx.Node) -> Rule:
    result = value(node)
    if call.target == WINNERS:
        raise Refusal(
            "its indices are random; only max_unpool can take them, and only if the windows tile the input"
        )
    if not isinstance(result, Tensor) or not result.is_floating_point():
        raise Refusal(
            f"it turns a random value into {getattr(result, 'dtype', 'a number')}, which cannot be linearised"
        )
    if call.target in RULES:
        return RULES[call.target]
    if editing.draws(call):
        raise Refusal("it draws noise that is neither Bernoulli, Gaussian nor uniform")
    if family(call) in _PIECEWISE_CONSTANT:
        raise Refusal("it is piecewise constant, so it cannot be linearised")

    def function(*args: Any, **kwargs: Any) -> Tensor:
        results = call.target(*args, **kwargs)  # type: ignore[operator]
        return results if call is node else results[node.args[1]]

    _require_derivative(function, call)
    carried = [_untouched_axes(call, value(x), result) for x in random_operands(call)]
    return partial(by_autodiff, function, carried)


def _require_derivative(function: Callable[..., Tensor], call: fx.Node) -> None:
    def blank(node: fx.Node) -> Any:
        return value(node).detach().requires_grad_() if is_random(node) else value(node)

    args, kwargs = fx.node.map_arg((call.args, call.kwargs), blank)
    inputs = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x.requires_grad]
    try:
        with torch.enable_grad(), private.fake_mode(inputs):
            if not isinstance(call.target, private.OpOverload) or not private.has_autograd(call.target):
                raise NotImplementedError
            result = function(*args, **kwargs)
            torch.autograd.grad(result, inputs, torch.ones_like(result), create_graph=True)
    except (RuntimeError, NotImplementedError) as error:
        raise Refusal("it has no rule, and no derivative to fall back on") from error


def _untouched_axes(call: fx.Node, operand: Tensor, result: Tensor) -> dict[int, int]:
    """The axes that an operator without a rule leaves apart, as far as its signature tells."""
    axes = range(-operand.ndim, 0)
    if is_pointwise(call.target):
        return {axis: axis for axis in axes}
    dim = editing.arguments(call).get("dim")
    plain = family(call) not in _KEEP_THEIR_DIM and operand.ndim > 0 and operand.ndim - result.ndim in (0, 1)
    if not (plain and isinstance(dim, int)):
        return {}
    along = dim % operand.ndim - operand.ndim
    return {axis + (axis < along) * (operand.ndim - result.ndim): axis for axis in axes if axis != along}
