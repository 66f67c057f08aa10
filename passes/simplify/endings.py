"""Takes a final softmax or sigmoid off the graph. Its moments come from the Gaussian of its logits."""

from typing import Any, NamedTuple

from torch import fx

from avp_fx.passes.editing import aten, emit, families, family, is_random, tidy, value
from avp_fx.results.links import LinkKind

_LINKS: dict[Any, LinkKind] = {aten.sigmoid.default: "sigmoid", aten.log_sigmoid.default: "log_sigmoid"}
_LINKS |= {aten.softmax.int: "softmax", aten._softmax.default: "softmax"}
_LINKS |= {aten.log_softmax.int: "log_softmax", aten._log_softmax.default: "log_softmax"}
_LOGARITHMS: dict[Any, LinkKind] = {"softmax": "log_softmax", "sigmoid": "log_sigmoid"}
_OTHER_SCALE: dict[Any, Any] = {(aten.log.default, plain): log for plain, log in _LOGARITHMS.items()}
_OTHER_SCALE |= {(aten.exp.default, log): plain for plain, log in _LOGARITHMS.items()}
_MOVES = families("view reshape _unsafe_view squeeze unsqueeze select slice permute transpose t")
_MOVES |= families("clone alias detach _to_copy contiguous")


class Ending(NamedTuple):
    """How one output of the graph relates to probabilities."""

    kind: LinkKind
    dim: int | None
    detached: bool
    """Whether the graph now returns the logits."""


def find_endings(graph: fx.Graph, detach: bool) -> list[Ending | None]:
    output = graph.output_node()
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    endings: list[Ending | None] = []
    for place, result in enumerate(results):
        ending, results[place] = _ending(result, detach) if is_random(result) else (None, result)
        endings.append(ending)
    output.args = (results,)
    tidy(graph)
    return endings


def _ending(result: fx.Node, detach: bool) -> tuple[Ending | None, fx.Node]:
    node: Any = result
    moves = []
    while family(node) in _MOVES:
        moves.append(node)
        node = node.args[0]
    kind = _LINKS.get(node.target)
    if kind is None and node.target in (aten.log.default, aten.exp.default) and node.args[0].target in _LINKS:
        kind, node = _OTHER_SCALE.get((node.target, _LINKS[node.args[0].target])), node.args[0]
    if kind is None or not value(result).is_floating_point():
        return None, result
    dim = node.args[1] % max(1, value(node).ndim) if kind.endswith("softmax") else None
    for move in reversed(moves):
        if dim is not None and (dim := _moved_axis(move, dim)) is None:
            # Part of a softmax: each entry is the probability of an event of its own.
            return Ending("sigmoid" if kind == "softmax" else "log_sigmoid", None, False), result
    if not detach:
        return Ending(kind, dim, False), result
    logits = emit(result, lambda x: x.to(value(node).dtype).contiguous(), node.args[0])
    for move in reversed(moves):
        is_view = move.target in (aten.view.default, aten._unsafe_view.default)
        target = aten.reshape.default if is_view else move.target
        logits = emit(result, target, logits, *move.args[1:], **move.kwargs)
    return Ending(kind, dim, True), logits


def _moved_axis(move: fx.Node, dim: int) -> int | None:
    """Where the class axis lies after `move`, if it is still whole: the axis with its size and its stride."""
    before = value(move.args[0])
    if move.target in (aten.clone.default, aten._to_copy.default, aten.contiguous.default):
        return dim
    original = before.new_empty(before.shape)
    after = move.target(original, *value(move.args[1:]), **move.kwargs)  # type: ignore[operator]
    wanted = str((original.shape[dim], original.stride(dim)))
    return next((a for a in range(after.ndim) if str((after.shape[a], after.stride(a))) == wanted), None)
