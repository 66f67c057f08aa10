"""Chooses the parts of a large graph that are worth compiling, and finds those that repeat.

The graph is read as a word, with a letter for each stretch from one product to the next, since nothing
fuses across a product. A stack of like layers is then a syllable that comes several times in a row: once
for the forward pass, once for the sweeps, and so on. Each syllable is compiled once. What is left over,
such as a first or last layer, is compiled if it does enough work for its number of nodes.
"""

import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise, takewhile
from typing import Any, NamedTuple

from torch import Tensor, fx

from avp_fx.core import private
from avp_fx.core.private import sizes_of
from avp_fx.core.probes import COLUMNS
from avp_fx.passes.analysis.cost import allocated, entries, is_product
from avp_fx.passes.lower.axes import TOTALS
from avp_fx.passes.lower.cuts import type_of
from avp_fx.passes.lower.parts import part_of, read_from_outside

# Each call of the compiler takes as long as so many nodes do.
_REGION_COST = 60
# In nodes, which take about a minute.
_MOST_WHOLE = 1500
# So many nodes are compiled, or more to reach this share of a call's time. A GPU gains more by it.
_BUDGET_ON_A_CPU, _BUDGET_ON_A_GPU = (1000, 0.6), (1500, 0.8)
# Of a call's time: what the part before the rows must take, to be compiled beside regions.
_LEAST_SHARE = 0.15
# Starting an operator takes as long as a pass over so many entries.
_LAUNCH_ENTRIES = 2**14
_TAKEN = chr(0)


class Use(NamedTuple):
    """One place where a region stands."""

    nodes: Sequence[fx.Node]
    body: Sequence[fx.Node]
    """The same, with the views and the numbers that they read. A region takes and returns whole tensors."""
    inputs: Sequence[fx.Node]


Region = Sequence[Use]
"""Its uses' bodies differ only in their inputs."""


def chosen_regions(graph: fx.Graph) -> list[Region]:
    """None at all, if the graph is best compiled whole."""
    stretches = _stretches(graph)
    if sum(map(len, stretches)) <= _MOST_WHOLE:
        return []
    letters: dict[Any, str] = {}
    word = "".join(letters.setdefault(tuple(map(_outline, x)), chr(1 + len(letters))) for x in stretches)
    borders = {0, len(word), *(at for span in _syllables(word, [*map(len, stretches)]) for at in span)}
    alike: dict[Any, list[Use]] = defaultdict(list)
    for start, stop in pairwise(sorted(borders)):
        use = _use([node for stretch in stretches[start:stop] for node in stretch])
        alike[_wiring(use)].append(use)
    offers = [(sum(_time(use.nodes) for use in uses), _effort(uses), uses) for uses in alike.values()]
    is_on_a_cpu = all(x.is_cpu for node in stretches[-1] for x in allocated(node))
    budget, share = _BUDGET_ON_A_CPU if is_on_a_cpu else _BUDGET_ON_A_GPU
    chosen, wanted, spent = list[Region](), share * sum(time for time, _, _ in offers), 0
    for time, effort, uses in sorted(offers, key=lambda offer: -offer[0] / offer[1]):
        if wanted > 0 or (spent + effort <= budget and len(uses) * len(uses[0].nodes) > _REGION_COST):
            chosen.append(uses)
            wanted, spent = wanted - time, spent + effort
    order = {node: place for place, node in enumerate(graph.nodes)}
    return sorted(chosen, key=lambda uses: order[uses[0].nodes[0]])


def compiling_effort(graph: fx.Graph) -> int:
    """In nodes."""
    return sum(map(_effort, chosen_regions(graph))) or sum(map(len, _stretches(graph)))


def is_worth_compiling(part: fx.Graph, beside: fx.Graph) -> bool:
    """Whether a graph that runs before another one adds enough to their time, or little to the wait."""
    own, other = ([node for stretch in _stretches(x) for node in stretch] for x in (part, beside))
    return len(own) + len(other) <= _MOST_WHOLE or _time(own) > _LEAST_SHARE * _time(other)


def with_regions(
    module: fx.GraphModule, regions: Sequence[Region], as_function: Callable[[fx.GraphModule], Any]
) -> fx.GraphModule:
    """A module in which each use of a region is a call of one function, which is made of its graph."""
    calls: dict[fx.Node, tuple[Any, Use, list[int]]] = {}
    inside = {node for uses in regions for use in uses for node in use.nodes}
    for uses in regions:
        first, places = uses[0], sorted({place for use in uses for place in _read_later(use)})
        function = as_function(part_of(module, first.inputs, first.body, [first.nodes[p] for p in places]))
        calls.update((use.nodes[0], (function, use, places)) for use in uses)
    graph, copies, hoisted = fx.Graph(), dict[fx.Node, fx.Node](), _hoisted(module.graph)

    def copy(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = private.copy_node(graph, node, copy)
        return copies[node]

    for node in module.graph.nodes:
        if node in calls:
            function, use, places = calls[node]
            call = graph.call_function(function, tuple(map(copy, use.inputs)))
            for index, place in enumerate(places):
                copies[use.nodes[place]] = graph.call_function(operator.getitem, (call, index))
        elif node.op == "placeholder" or not (node in inside or node in hoisted or _is_free(node)):
            copy(node)
    return private.graph_module(module, graph)


def _stretches(graph: fx.Graph) -> list[list[fx.Node]]:
    hoisted, stretches = _hoisted(graph), [list[fx.Node]()]
    for node in graph.nodes:
        if node not in hoisted and node.op != "output" and not _is_free(node):
            stretches += [[]] if is_product(node) else []
            stretches[-1].append(node)
            stretches += [[]] if node.target in TOTALS else []
    return list(filter(None, stretches))


def _time(nodes: Iterable[fx.Node]) -> int:
    """In passes over an entry, and without the arithmetic of products, which compiling does not shorten."""
    return sum(_LAUNCH_ENTRIES + sum(map(entries, allocated(node))) for node in nodes)


def _effort(region: Region) -> int:
    return len(region[0].nodes) + _REGION_COST


def _hoisted(graph: fx.Graph) -> set[fx.Node]:
    """What stays outside all regions: the inputs and constants, their sizes, and each layer's own probes."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        is_given = node.op in ("placeholder", "get_attr")
        if is_given or (
            (_is_number(node) or node.target is COLUMNS) and found.issuperset(node.all_input_nodes)
        ):
            found.add(node)
    return found


def _is_free(node: Any) -> bool:
    """A view, or arithmetic on sizes. Each region that needs one has its own."""
    if node.target is operator.getitem:
        return _is_free(node.args[0])
    is_arithmetic = node.op == "call_function" and all(map(_is_number, (node, *node.all_input_nodes)))
    return is_arithmetic or getattr(node.target, "is_view", False)


def _is_number(node: fx.Node) -> bool:
    return not isinstance(node.meta.get("val"), Tensor | list | tuple) and node.op != "output"


def _outline(node: fx.Node) -> Any:
    example = node.meta.get("val")
    return node.target, *((type_of(node), *sizes_of(example)) if isinstance(example, Tensor) else ())


def _saving(count: int, nodes: int) -> int:
    return (count - 1) * nodes - 2 * _REGION_COST


def _syllables(word: str, weights: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The spans of the repeats that are worth a region. No two overlap."""
    before = [0, *accumulate(weights)]
    while True:
        found = ((word.count(x), before[at + len(x)] - before[at], x) for x, at in _repeated(word).items())
        # The most frequent come first, or a longer one would leave their odd uses to be compiled again.
        ranked = ((_saving(count, nodes) / (nodes + _REGION_COST), x) for count, nodes, x in found)
        gain, syllable = max(ranked, default=(0, ""))
        if gain <= 0:
            return
        yield from (match.span() for match in re.finditer(re.escape(syllable), word))
        word = word.replace(syllable, _TAKEN * len(syllable))


def _repeated(word: str) -> dict[str, int]:
    """The syllables that come again, each as long as it can be, with a place where it starts."""
    starts = sorted((at for at in range(len(word)) if word[at] != _TAKEN), key=lambda at: word[at:])
    found = {_common(word, a, b): a for a, b in pairwise(starts)}
    return {syllable: at for syllable, at in found.items() if syllable}


def _common(word: str, first: int, second: int) -> str:
    """The longest syllable that starts at both places, and does not overlap itself."""
    pairs = zip(word[first : first + abs(first - second)], word[second:], strict=False)
    return "".join(x for x, _ in takewhile(lambda pair: pair[0] == pair[1] != _TAKEN, pairs))


def _use(nodes: Sequence[fx.Node]) -> Use:
    body: dict[fx.Node, None] = {}

    def add(node: fx.Node) -> None:
        for x in node.all_input_nodes:
            if x not in body and _is_free(x):
                add(x)
        body[node] = None

    for node in nodes:
        add(node)
    return Use(nodes, list(body), read_from_outside(body))


def _wiring(use: Use) -> Any:
    places = {node: place for place, node in enumerate((*use.inputs, *use.body))}
    calls = (
        (x.target, repr(fx.node.map_arg((x.args, x.kwargs), lambda y: f"%{places[y]}"))) for x in use.body
    )
    return *(_outline(x)[1:] for x in use.inputs), *calls


def _read_later(use: Use) -> Iterator[int]:
    own = set(use.nodes)

    def is_read(node: fx.Node) -> bool:
        return any(is_read(user) if _is_free(user) else user not in own for user in node.users)

    return (place for place, node in enumerate(use.nodes) if is_read(node))
