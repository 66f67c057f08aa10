"""Rewrites every way of drawing noise as `drop`, `gaussian` or `uniform`, and applies `rates`."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, fx

from avp_fx.core.errors import NoNoiseError, OptionError
from avp_fx.passes import editing
from avp_fx.passes.capture.control_flow import is_in_a_body, name_bodies
from avp_fx.passes.capture.masks import Masks
from avp_fx.passes.editing import arguments, aten, emit, family, is_random, replace, substitute, tidy
from avp_fx.rules.attention import ATTENTION, attention
from avp_fx.rules.noise import DROP, NOISE, UNIFORM
from avp_fx.rules.recurrent import RECURRENT, by_layer
from avp_fx.rules.sources import DRAWS, DROPOUTS, coin


class Rates:
    """Patterns of module names. One covers the modules inside those it matches, and the last one wins."""

    def __init__(self, rates: Mapping[str, float]) -> None:
        self._rates, self._unused = rates, set(rates)
        self._seen: dict[str, None] = {}

    def __bool__(self) -> bool:
        return bool(self._rates)

    def of(self, node: fx.Node, has_rate: bool = True) -> float | None:
        path = editing.site_name(node)
        names = list(accumulate(path.split("."), "{}.{}".format))
        matches = [pattern for pattern in self._rates if any(fnmatchcase(name, pattern) for name in names)]
        if path == "input" and not editing.module_path(node):
            # A wildcard is meant for the model's own sites.
            matches = [pattern for pattern in matches if pattern == path]
        deeper = [
            x
            for x in self._rates
            if x not in matches and ("*" in x or x.startswith(f"{path}.") or path == "model")
        ]
        if is_in_a_body(node) and deeper:
            raise OptionError(
                f"rates cannot tell whether {deeper[0]!r} matches the noise in the torch.cond of {path!r}. "
                "Change the rate in the model, or name each site in full, as the plan does."
            )
        self._unused -= {pattern for pattern in matches if has_rate or not self._rates[pattern]}
        self._seen[path] = None
        return self._rates[matches[-1]] if matches else None

    def require_all_used(self) -> None:
        if self._unused:
            raise OptionError(
                f"The rates for {sorted(self._unused)} match no noise site. The sites are {list(self._seen)}."
                " Noise that is not a mask has no rate, and takes only 0, which turns it off."
            )


def expose_dropout(root: fx.GraphModule, rates: Rates) -> None:
    """Runs before functionalisation, which would lose the dropout inside fused operators."""
    name_bodies(root)
    for module in root.modules():
        if not isinstance(module, fx.GraphModule):
            continue
        for node in list(module.graph.nodes):
            if node.target == ATTENTION and arguments(node)["dropout_p"]:
                substitute(node, attention)
            elif node.target in RECURRENT and arguments(node)["num_layers"] > 1:
                substitute(node, partial(by_layer, node.target))
        for node in list(module.graph.nodes):
            if node.target in DROPOUTS:
                x, p, train = arguments(node).values()
                rate = rates.of(node) if train is not False else None
                replace(node, emit(node, DROPOUTS[node.target], x, p if rate is None else rate, train))
        module.recompile()


def expose_draws(module: fx.GraphModule, rates: Rates, weights: Mapping[fx.Node, Tensor]) -> None:
    graph = module.graph
    for node in list(graph.nodes):
        if str(node.target).startswith(("aten._assert", "aten.sym_constrain")):
            graph.erase_node(node)
    dropouts = {node for node in graph.nodes if node.target == DROP}
    for node in list(graph.nodes):
        if node.target in DRAWS:
            substitute(node, DRAWS[node.target])
    tidy(graph)
    for node in graph.find_nodes(op="call_function", target=UNIFORM):
        _as_coin(node)
    tidy(graph)
    _apply_rates(
        [node for node in graph.nodes if node.target in NOISE and node not in dropouts], rates, weights
    )
    tidy(graph)
    rates.require_all_used()
    if not any(map(is_random, graph.output_node().all_input_nodes)):
        raise NoNoiseError(
            "No noise reaches the model's output: it has no dropout, or every rate is 0 or 1. Add some with "
            "avp_fx.add_dropout(model, p, before=...), or pass an avp_fx.Moments as an uncertain input."
        )


def _apply_rates(draws: list[fx.Node], rates: Rates, weights: Mapping[fx.Node, Tensor]) -> None:
    """To what is drawn by hand. Only a mask has a rate, but 0 turns any noise off."""
    found = {node: rates.of(node, has_rate=node.target == DROP) for node in draws}
    wanted, masks = {node: rate for node, rate in found.items() if rate is not None}, Masks(weights)
    continuous = [node for node in wanted if node.target != DROP]
    for node in continuous:
        masks.require_continuous(node)
    masks.set_rates({node: rate for node, rate in wanted.items() if node.target == DROP})
    for node in (node for node in continuous if not wanted[node]):
        substitute(node, partial(torch.full_like, fill_value=0.5 if node.target == UNIFORM else 0.0))


def _as_coin(node: fx.Node) -> None:
    """Recognises `rand < p`, `rand > p` and `floor(rand + p)` as the Bernoulli masks that they are."""
    like = node.args[0]
    shift: Any = 0
    while len(users := editing.value_users(node)) == 1:
        user, name = users[0], family(users[0])
        others = [argument for argument in user.args if argument is not node]
        if any(map(is_random, others)) or user.meta["val"].shape != node.meta["val"].shape:
            return None
        if name == aten.floor and shift is not None and not isinstance(shift, int):
            heads = emit(user, lambda x, p, dtype=user.meta["val"].dtype: coin(x.to(dtype), p), like, shift)
            return replace(user, heads)
        if name in (aten.lt, aten.le, aten.gt, aten.ge) and isinstance(shift, int):
            below = (name in (aten.lt, aten.le)) == (user.args[0] is node)
            heads = emit(user, lambda x, p, below=below: coin(x, p if below else 1 - p) != 0, like, others[0])
            return replace(user, heads)
        adds = name == aten.add and isinstance(shift, int) and not user.kwargs
        if adds and isinstance(others[0], float) and 0 <= others[0] <= 1:
            shift = others[0]
        elif name not in (aten._to_copy, aten.clone, aten.detach, aten.alias):
            return None
        node = user
    return None
