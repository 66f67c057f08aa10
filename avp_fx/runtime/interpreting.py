"""Runs a graph as a list of steps, which is as fast as its Python code and far quicker to prepare."""

from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter
from typing import Any

from torch import fx

from avp_fx.core import private


def interpreted(module: fx.GraphModule) -> Callable[..., Any]:
    inputs = module.graph.find_nodes(op="placeholder")
    places = {node: place for place, node in enumerate(inputs)}
    start: list[Any] = [None] * len(inputs)
    steps: list[tuple[Any, Any, Any, int, list[int]]] = []
    last_reads: dict[int, list[int]] = {}

    def held(constant: Any) -> int:
        start.append(constant)
        return len(start) - 1

    def place_of(x: Any) -> int:
        if isinstance(x, fx.Node):
            return places[x]
        if not _has_nodes([x]):
            return held(x)
        return step(
            slice if isinstance(x, slice) else _tupled if isinstance(x, tuple) else _listed, _parts(x), {}
        )

    def step(function: Any, args: Sequence[Any], kwargs: Any) -> int:
        if kwargs and _has_nodes(kwargs.values()):
            return step(_by_name, (function, list(kwargs), args, list(kwargs.values())), {})
        read, freed = list(map(place_of, args)), list[int]()
        last_reads.update((place, freed) for place in read if start[place] is None)
        # With one index or none, `itemgetter` would not return a sequence.
        getter = itemgetter(*read) if len(read) > 1 else itemgetter(slice(sum(read), sum(read) + len(read)))
        steps.append((function, getter, dict(kwargs), held(None), freed))
        # Until something reads it. An operator that writes returns a view, which would keep its memory alive.
        last_reads[len(start) - 1] = freed
        return len(start) - 1

    for node in module.graph.nodes:
        if node.op == "get_attr":
            places[node] = held(attrgetter(str(node.target))(module))
        elif node.op == "call_function":
            places[node] = step(private.unwrapped_operator(node.target), node.args, node.kwargs)
        elif node.op == "call_method":
            places[node] = step(_method, (node.target, *node.args), node.kwargs)
    result = step(_listed, module.graph.output_node().args[0], {})  # type: ignore[arg-type]
    del last_reads[result]
    for place, freed in last_reads.items():
        freed.append(place)

    def run(*given: Any) -> Any:
        values = start.copy()
        values[: len(inputs)] = given
        for function, read, kwargs, place, freed in steps:
            values[place] = function(*read(values), **kwargs)
            for unused in freed:
                values[unused] = None
        return values[result]

    return run


def _parts(x: Any) -> Sequence[Any]:
    return x if isinstance(x, list | tuple) else (x.start, x.stop, x.step) if isinstance(x, slice) else ()


def _has_nodes(parts: Any) -> bool:
    return any(isinstance(x, fx.Node) or ((inner := _parts(x)) and _has_nodes(inner)) for x in parts)


def _tupled(*parts: Any) -> tuple[Any, ...]:
    return parts


def _listed(*parts: Any) -> list[Any]:
    return list(parts)


def _by_name(function: Any, names: Sequence[str], args: Sequence[Any], values: Sequence[Any]) -> Any:
    return function(*args, **dict(zip(names, values, strict=True)))


def _method(name: str, owner: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)
