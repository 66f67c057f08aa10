"""Notes of operators, which are much cheaper to make than nodes. Only those that matter become nodes."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import fx

from avp_fx.core import private
from avp_fx.passes.lower.idle import unless_idle


class Note:
    """A call of an operator or of a `Routine`. Without a target, it is a value that is given."""

    __slots__ = ("args", "inputs", "is_aliased", "kwargs", "target", "value")

    def __init__(self, target: Any, args: Any, kwargs: Any, inputs: Sequence["Note"], value: Any) -> None:
        self.target, self.args, self.kwargs, self.inputs, self.value = target, args, kwargs, inputs, value
        self.is_aliased = target is None
        """Whether a write to it could show in another tensor."""


class Routine(NamedTuple):
    """The operators that one function of PyTorch comes to, for one layout of its arguments."""

    parameters: Sequence[Note]
    notes: Sequence[Note]
    results: Sequence[Note]

    def is_closed(self) -> bool:
        """Whether it reads no traced tensor but through its parameters."""
        read = {*self.results, *(x for note in self.notes for x in note.inputs)}
        return not any(
            x.target or private.is_fake(x.value) for x in read.difference(self.parameters, self.notes)
        )


def needed(notes: Sequence[Note], results: Sequence[Note]) -> list[Note]:
    wanted, found = set(results), []
    for note in reversed(notes):
        if note in wanted:
            wanted.update(note.inputs)
            found.append(note)
    return found[::-1]


class Writer:
    """Adds notes to a graph. If it `shares`, a value that is there already is not computed again."""

    def __init__(self, graph: fx.Graph, given: Callable[[Note], Any], shares: bool) -> None:
        self._graph, self._given, self._shares = graph, given, shares
        self._written: dict[Any, fx.Node] = {}

    def written(self, routine: Routine, arguments: Sequence[fx.Node]) -> list[Any]:
        nodes: dict[Note, Any] = dict(zip(routine.parameters, arguments, strict=True))
        for note in routine.notes:
            if type(note.target) is Routine:
                found = self.written(note.target, [nodes.get(x) or self._given(x) for x in note.inputs])
                nodes[note] = found[0] if len(found) == 1 else found
            elif note.target is operator.getitem and type(nodes[note.args[0]]) is list:
                nodes[note] = nodes[note.args[0]][note.args[1]]
            else:
                nodes[note] = self._node(note, nodes)
        return [nodes.get(x) or self._given(x) for x in routine.results]

    def _node(self, note: Note, nodes: Mapping[Note, Any]) -> fx.Node:
        def filled(x: Any) -> Any:
            kind = type(x)
            if kind is Note:
                return nodes.get(x) or self._given(x)
            return kind(map(filled, x)) if kind is list or kind is tuple else x

        args, kwargs = filled(note.args), note.kwargs and {name: filled(x) for name, x in note.kwargs.items()}
        key = (note.target, repr((args, kwargs))) if self._shares else object()
        if (node := self._written.get(key)) is None:
            node = private.add_node(self._graph, note.target, args, kwargs)
            node.meta["val"] = note.value
            node = self._written[key] = unless_idle(node) if self._shares else node
        return node
