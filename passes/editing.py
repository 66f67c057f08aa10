"""What every pass needs: which nodes are random, where a node came from, and a way to replace one."""

import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from avp_fx.core import private
from avp_fx.core.private import pytree
from avp_fx.core.structure import PLAIN
from avp_fx.rules.attention import ATTENTION
from avp_fx.rules.noise import DROP, GAUSSIAN, NOISE, UNIFORM
from avp_fx.rules.recurrent import RECURRENT

aten = torch.ops.aten


def families(names: str) -> set[Any]:
    """ATen operators, each with all its overloads."""
    return {getattr(aten, name) for name in names.split()}


def family(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


_SHAPE_ONLY = families("sym_size sym_numel sym_stride sym_storage_offset empty_like zeros_like ones_like")
_SHAPE_ONLY |= families("full_like new_empty new_zeros new_ones new_full new_empty_strided")


def value(argument: Any) -> Any:
    """The fake values of the nodes in a (nested) argument."""
    return fx.node.map_arg(argument, lambda node: node.meta["val"])


def reads_values(node: fx.Node) -> bool:
    """False for an operator such as `zeros_like`, which looks only at its argument's shape."""
    return family(node) not in _SHAPE_ONLY and node.target not in (GAUSSIAN, UNIFORM)


def draws(node: fx.Node) -> bool:
    # The fused operators carry the tag for their dropout, which capture has moved out of them.
    seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return node.target in NOISE or (seeded and node.target != ATTENTION and node.target not in RECURRENT)


def is_random(node: Any) -> bool:
    return isinstance(node, fx.Node) and node.meta.get("random", False)


def mark(node: fx.Node) -> None:
    """Works out whether `node` is random, from its inputs."""
    follows = reads_values(node) and any(map(is_random, node.all_input_nodes))
    node.meta["random"] = node.op == "call_function" and (draws(node) or follows)


def drop_unused(graph: fx.Graph) -> None:
    """No operator of these graphs has an effect but its result."""
    for node in reversed(graph.nodes):
        if not node.users and node.op not in ("placeholder", "output"):
            graph.erase_node(node)


def tidy(graph: fx.Graph) -> None:
    drop_unused(graph)
    for node in graph.nodes:
        mark(node)
    for node in reversed(graph.nodes):
        node.meta["shape only"] = is_random(node) and not value_users(node)


def random_operands(node: fx.Node) -> list[fx.Node]:
    """In the order of the arguments, repeats included."""
    leaves = pytree.tree_leaves((node.args, node.kwargs)) if reads_values(node) else []
    return [leaf for leaf in leaves if is_random(leaf)]


def value_users(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if reads_values(user) and not user.meta.get("shape only")]


def only_user(node: fx.Node) -> fx.Node | None:
    users = value_users(node)
    return users[0] if len(users) == 1 and random_operands(users[0]).count(node) == 1 else None


def random_nodes(graph: fx.Graph) -> list[fx.Node]:
    """Those whose value matters. Others may linger, because something reads their shape."""
    return [node for node in graph.nodes if is_random(node) and not node.meta.get("shape only")]


def arguments(node: fx.Node) -> dict[str, Any]:
    """An ATen call's arguments by name, with the defaults filled in."""
    named: Any = node.normalized_arguments(torch.nn.Module(), normalize_to_only_use_kwargs=True)
    return named.kwargs


def drop_rate(node: fx.Node) -> float | None:
    """Of a mask whose rate is a plain number."""
    keep: Any = node.args[1] if node.target == DROP else None
    is_number = keep is not None and keep.target == aten.full.default and isinstance(keep.args[1], float)
    return round(1 - keep.args[1], 12) if is_number else None


class TracedThrough(NamedTuple):
    """A function whose composite operators are to be traced through."""

    function: Callable[..., Any]


def emit(origin: fx.Node, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Traces `function` into the graph just before `origin`, and returns its result as nodes.

    Returns `NotImplemented`, and adds nothing, if the function does. Composite operators stay
    whole, unless the function is `TracedThrough`.
    """
    leaves, spec = pytree.tree_flatten((args, kwargs))
    inputs = list(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, fx.Node)))
    # Each layer of a network asks for the same traces.
    known = vars(origin.graph).setdefault("avp_traces", {})
    key = function, *(_described(leaf, inputs) for leaf in leaves), repr(spec)
    if key not in known:
        known[key] = _traced(function, args, kwargs, inputs, value(origin))
    if (traced := known[key]) is None:
        return NotImplemented
    graph, copies = origin.graph, dict(zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=False))
    with graph.inserting_before(origin):
        for node in traced.graph.nodes:
            if node.op in ("placeholder", "output"):
                continue
            copy = copies[node] = graph.node_copy(node, copies.__getitem__)
            copy.meta = {"val": node.meta.get("val"), "lineage": origin.meta.get("lineage", ())}
            copy.meta |= provenance(origin)
            if node.op == "get_attr":
                copy.target = copy.name
                setattr(graph.owning_module, copy.name, getattr(traced, str(node.target)))
            mark(copy)
    return fx.node.map_arg(traced.graph.output_node().args[0], copies.__getitem__)


def _described(argument: Any, inputs: list[fx.Node]) -> Any:
    if not isinstance(argument, fx.Node):
        return (type(argument), repr(argument)) if isinstance(argument, PLAIN) else object()
    example = value(argument)
    if private.is_fake(example) and example.layout == torch.strided and example.constant is None:
        return inputs.index(argument), private.layout_of(example)
    return argument


def _traced(function: Any, args: Any, kwargs: Any, inputs: list[fx.Node], like: Any) -> fx.GraphModule | None:
    declined, whole = [], not isinstance(function, TracedThrough)
    function = function if whole else torch.func.functionalize(function.function)

    def on_values(*values: Any) -> Any:
        known = dict(zip(inputs, values, strict=False))
        given, named = fx.node.map_arg((args, kwargs), known.__getitem__)
        result = function(*given, **named)
        declined.append(result is NotImplemented)
        return None if declined[0] else result

    # Fresh tensors, since two nodes may share one.
    examples = pytree.tree_map_only(Tensor, Tensor.detach, [value(node) for node in inputs])
    traced = private.trace(on_values, examples, like=like, pre_dispatch=whole)
    return None if declined[0] else traced


def replace(node: fx.Node, result: Any) -> None:
    """Hands the users of `node` to `result`: a node, or a sequence for an operator with several outputs."""
    if isinstance(result, fx.Node):
        node.replace_all_uses_with(result)
    else:
        for user in list(node.users):
            assert user.target is operator.getitem
            replace(user, result[user.args[1]])
    node.graph.erase_node(node)


def substitute(node: fx.Node, function: Callable[..., Any] | TracedThrough) -> bool:
    """Replaces `node` by `function` of its own arguments, unless the function declines."""
    result = emit(node, function, *node.args, **node.kwargs)
    if result is not NotImplemented:
        replace(node, result)
    return result is not NotImplemented


def share_repeats(graph: fx.Graph, among: Callable[[fx.Node], bool] = lambda _: True) -> None:
    """Computes once what several nodes compute alike. Two draws of noise are never alike."""
    seen: dict[Any, fx.Node] = {}
    for node in graph.nodes:
        if node.op == "call_function" and among(node) and not draws(node):
            first = seen.setdefault((node.target, repr((node.args, dict(node.kwargs)))), node)
            if first is not node:
                node.replace_all_uses_with(first)
    graph.eliminate_dead_code()


def copied(module: fx.GraphModule) -> fx.GraphModule:
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    return private.graph_module(module, graph)


def storage_of(node: Any) -> fx.Node:
    """The node whose memory `node` may be a view of."""
    while getattr(node.target, "is_view", False) or node.target in (entry, operator.getitem):
        node = node.args[0]
    return node


def entry(x: Any, mark: int) -> Any:
    """Marks a value that differs between the pieces of a call: rows along that axis, or that site's noise."""
    return x


def provenance(node: fx.Node) -> dict[str, Any]:
    kept = {key: x for key, x in node.meta.items() if key in ("nn_module_stack", "stack_trace", "custom")}
    return {**kept, "origin": origin_name(node)}


def origin_name(node: fx.Node) -> str:
    """The operator that the user's code called, which `node` may be one part of."""
    return node.meta.get("origin") or getattr(node.target, "__name__", str(node.target)).split(".")[0]


def module_path(node: fx.Node) -> str:
    """Within the user's model, which capture holds as `model`."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return paths[-1].removeprefix("model").removeprefix(".") if paths else ""


def site_name(node: fx.Node) -> str:
    """A noise site's module; "model" for the model's own forward, and "input" for an uncertain input."""
    inside = any(path.startswith("model") for path, _ in node.meta.get("nn_module_stack", {}).values())
    return module_path(node) or ("model" if inside else "input")


def source_line(trace: str) -> str:
    """The innermost frame of a stack trace that is the user's."""
    frames = re.findall(r'File "([^"]+)", line (\d+), in [^\n]*(?:\n(?! *File ) +([^\n]*))?', trace)
    own = [frame for frame in frames if not frame[0].startswith(private.LIBRARIES)]
    return f"{own[-1][0]}:{own[-1][1]}: {own[-1][2]}".rstrip(": ") if own else ""


def whereabouts(node: fx.Node) -> str:
    path, line = module_path(node), source_line(node.meta.get("stack_trace") or "")
    return (f"in module {path!r}" if path else "in the model's forward") + (f" ({line})" if line else "")
