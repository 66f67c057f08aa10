"""Which modules are exported once for all their repeats, and the copies that then stand in for those."""

import re
from collections import Counter, defaultdict
from typing import Any

from torch import fx, nn

from avp_fx.core import private
from avp_fx.passes import editing
from avp_fx.passes.capture.blocks import AGAIN, INPUT, OUTPUT, Unlike
from avp_fx.passes.capture.observing import Observation, Span

# In calls of PyTorch: a smaller block takes as long to mark as to export, and fewer are not worth a risk.
_SMALLEST_BLOCK, _LEAST_SAVED = 6, 24
_PLACE = re.compile(r"Tensor'>, \d+\)")


def repeated_modules(model: nn.Module, observation: Observation) -> dict[nn.Module, int]:
    """The outermost ones that made the same calls as others in an eager run, each with its kind."""
    paths = {module: path for path, module in model.named_modules()}
    calls = [_PLACE.sub("", repr(call)) for call in observation.calls]
    spans = [span for span in observation.spans if span.module in paths]
    kinds: dict[Any, int] = {}
    seen: dict[nn.Module, list[int]] = defaultdict(list)

    def kind_of(place: int, span: Span) -> int:
        inner = (paths.get(x.module, "") for x in observation.spans[place + 1 : span.next_span])
        names = (path.removeprefix(f"{paths[span.module]}.") for path in inner)
        return kinds.setdefault((type(span.module), *names, *calls[span.start : span.stop]), len(kinds))

    for place, span in enumerate(observation.spans):
        if span.module in paths and span.stop - span.start >= _SMALLEST_BLOCK:
            seen[span.module].append(kind_of(place, span))
    steady = {module: own[0] for module, own in seen.items() if len(set(own)) == 1}
    counts, chosen, end = Counter(steady.get(span.module) for span in spans), {}, 0
    for span in spans:
        kind = steady.get(span.module)
        if (
            kind is not None
            and span.start >= end
            and (counts[kind] - 1) * (span.stop - span.start) >= _LEAST_SAVED
        ):
            chosen[span.module], end = kind, span.stop
    return chosen


def splice(graph: fx.Graph) -> None:
    """Puts a copy of a block's nodes in the place of each of its repeats, and takes the marks out."""
    # A size that the data decide is no block's to share; and a mark does not keep a place in memory.
    if any(x.meta.get("unbacked_bindings") or "as_strided" in str(x.target) for x in graph.nodes):
        raise Unlike
    order = {node: place for place, node in enumerate(graph.nodes)}
    for use in graph.find_nodes(op="call_function", target=AGAIN):
        inputs, marks = use.args  # type: Any, Any
        copies: dict[fx.Node, fx.Node] = {}
        with graph.inserting_before(use):
            for node in sorted(_body([mark.args[0] for mark in marks]), key=order.__getitem__):
                if node.target == INPUT:
                    copies[node] = inputs[node.args[1]]
                else:
                    copies[node] = graph.node_copy(node, lambda x: copies.get(x, x))  # noqa: B023
                    copies[node].meta["nn_module_stack"] = _moved_stack(node, marks[0], use)
        editing.replace(use, [copies.get(mark.args[0], mark.args[0]) for mark in marks])
    for mark in (x for op in (OUTPUT, INPUT) for x in graph.find_nodes(op="call_function", target=op)):
        editing.replace(mark, mark.args[0])


def _body(results: list[fx.Node]) -> set[fx.Node]:
    """With the marks of its inputs. Sizes and constants are the same in every use."""
    found, waiting = set(), list(results)
    while waiting:
        node = waiting.pop()
        is_size = isinstance(node.meta.get("val"), (int, float, *private.SYMBOLIC))
        if node not in found and node.op == "call_function" and not is_size:
            found.add(node)
            waiting += node.all_input_nodes if node.target != INPUT else []
    return found


def _moved_stack(node: fx.Node, first: fx.Node, use: fx.Node) -> dict[str, Any]:
    """The modules that `node` is in, were its block that of `use`."""
    old, new = (x.meta["nn_module_stack"] for x in (first, use))
    before, after = (f"{list(stack.values())[-1][0]}." for stack in (old, new))
    inner = list(node.meta.get("nn_module_stack", {}).values())[len(old) :]
    moved = ((after + path[len(before) :] if path.startswith(before) else path, cls) for path, cls in inner)
    return new | {f"inner {depth}": entry for depth, entry in enumerate(moved)}
