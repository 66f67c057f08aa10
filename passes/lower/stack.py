"""Takes a layer's mean and its columns through the weight in one product, where the two have one type.

That trades a second read of the weight for a copy of the rows, so it pays only where the rows are few.
"""

from typing import Any

from torch import Tensor, fx

from avp_fx.core.private import expression, hint
from avp_fx.passes.analysis.cost import entries
from avp_fx.passes.editing import aten, value

# With more rows, the arithmetic hides the read.
_MOST_ROWS, _LEAST_OUTPUTS_FOR_A_ROW = 128, 4
# A smaller weight stays in the cache.
_LEAST_WEIGHT_ENTRIES = 2**16
# The casts and reshapes that lead to the later product, and that move ahead of the earlier one.
_MOST_MOVED = 8


def stack_products(graph: fx.Graph, weights: int) -> None:
    """The first inputs are the `weights`. What follows from them alone stays apart, to be folded."""
    varying = set(graph.find_nodes(op="placeholder")[weights:])
    waiting: dict[Any, fx.Node] = {}
    examples: dict[Any, Tensor] = {}
    for node in list(graph.nodes):
        if isinstance(node.meta.get("val"), Tensor | tuple | list) and varying.intersection(
            node.all_input_nodes
        ):
            varying.add(node)
        if node.target != aten.mm.default or node.args[0] not in varying or node.args[1] in varying:
            continue
        first = waiting.pop(node.args[1], None)
        moved = _between(first, node) if first is not None and _pays(first, node) else None
        if first is None or moved is None:
            waiting[node.args[1]] = node
            continue
        for x in moved:
            first.prepend(x)
        for product, part in zip((first, node), _stacked(first, node, examples), strict=True):
            varying.add(part)
            product.replace_all_uses_with(part)
            graph.erase_node(product)


def _pays(first: fx.Node, second: fx.Node) -> bool:
    weight, rows = value(first.args[1]), hint(value(first).shape[0]) + hint(value(second).shape[0])
    most = min(_MOST_ROWS, hint(weight.shape[1]) / _LEAST_OUTPUTS_FOR_A_ROW)
    return rows <= most and entries(weight) >= _LEAST_WEIGHT_ENTRIES


def _between(first: fx.Node, second: fx.Node) -> list[fx.Node] | None:
    """What `second` needs from after `first`, in order. None if that is much, or needs `first` itself."""
    found: set[fx.Node] = set()
    pending = list(second.all_input_nodes)
    while pending:
        if (x := pending.pop()) is first or len(found) > _MOST_MOVED:
            return None
        if x > first and x not in found:
            found.add(x)
            pending += x.all_input_nodes
    return sorted(found)


def _stacked(first: fx.Node, second: fx.Node, examples: dict[Any, Tensor]) -> tuple[fx.Node, fx.Node]:
    def call(like: Any, example: Any, op: Any, *args: Any) -> fx.Node:
        node = first.graph.call_function(op, args)
        node.meta = {**like.meta, "val": example}
        return node

    def joined(upper: Any, lower: Any) -> Tensor:
        (rows, width), more = value(upper).shape, value(lower).shape[0]
        if (key := (*map(expression, (rows, more, width)), value(upper).dtype)) not in examples:
            examples[key] = value(upper).new_empty(rows + more, width)
        return examples[key]

    (upper, weight), lower, rows = first.args, second.args[0], value(first).shape[0]
    with first.graph.inserting_before(first):
        stack = call(second, joined(upper, lower), aten.cat.default, [upper, lower])
        both = call(second, joined(first, second), aten.mm.default, stack, weight)
        border = rows if isinstance(rows, int) else call(first, rows, aten.sym_size.int, upper, 0)
        return (
            call(first, value(first), aten.slice.Tensor, both, 0, 0, border),
            call(second, value(second), aten.slice.Tensor, both, 0, border),
        )
