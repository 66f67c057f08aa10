"""A quick test that many things are still as they were. It runs in every call, so its loops are all in C."""

from collections.abc import Callable, Mapping, Sized
from itertools import chain
from operator import attrgetter, call, getitem, is_
from typing import Any

LAYOUT = attrgetter("dtype", "shape", "device")
LAYOUT_AND_FLAG = attrgetter("dtype", "shape", "device", "requires_grad")


class Tripwire:
    """Each method notes one thing, and returns it. Objects are compared by identity."""

    def __init__(self, layout: Callable[[Any], Any] = LAYOUT) -> None:
        self.layout = layout
        self._entries: tuple[list[Any], list[str]] = [], []
        self._attributes: tuple[list[Any], list[str]] = [], []
        self._readings: tuple[list[Any], list[Any]] = [], []
        self._weights: tuple[list[Any], list[str]] = [], []
        self._sized: list[Sized] = []
        self._collections: list[Any] = []
        self._noted: set[Any] = set()

    def entry(self, table: Mapping[str, Any], name: str) -> Any:
        if (key := (id(table), name)) not in self._noted:
            self._noted.add(key)
            _append(self._entries, table, name)
        return table[name]

    def attribute(self, owner: Any, name: str) -> Any:
        if not _is_set(owner, name):
            self.reading(owner, lambda owner: _is_set(owner, name))
            return None
        _append(self._attributes, owner, name)
        return getattr(owner, name)

    def size(self, container: Sized) -> None:
        self._sized.append(container)

    def items(self, container: Any) -> list[Any]:
        """A dictionary's keys, and then its values."""
        parts: list[Any] = (
            [container.keys(), container.values()] if isinstance(container, dict) else [container]
        )
        if not isinstance(container, tuple | frozenset):
            self.size(container)
            self._collections += parts if container else []
        return list(chain.from_iterable(parts))

    def reading(self, owner: Any, read: Callable[[Any], Any]) -> Any:
        """Compared by value."""
        _append(self._readings, read, owner)
        return read(owner)

    def weights(self, table: dict[str, Any]) -> None:
        """Any tensors will do here that have the same layouts, and are tied alike."""
        self.size(table)
        for name, tensor in table.items():
            self.entry(table, name) if tensor is None else _append(self._weights, table, name)

    def set(self) -> None:
        self._objects, self._values = list(self._current_objects()), self._current_values()

    def is_still(self) -> bool:
        try:
            return self._current_values() == self._values and all(
                map(is_, self._current_objects(), self._objects)
            )
        except (LookupError, AttributeError, ValueError, RuntimeError):  # something was removed, or is moving
            return False

    @property
    def layouts(self) -> Any:
        """Of the weights, as they were when it was set."""
        return self._values[2:]

    def _current_objects(self) -> Any:
        return chain(map(getitem, *self._entries), map(getattr, *self._attributes), *self._collections)

    def _current_values(self) -> tuple[Any, ...]:
        weights = list(map(getitem, *self._weights))
        sizes, readings = list(map(len, self._sized)), list(map(call, *self._readings))
        return sizes, readings, list(map(self.layout, weights)), _ties(weights)


def _ties(weights: list[Any]) -> list[int]:
    """For each, the last place that holds the same tensor. Empty if none are tied."""
    if len(set(map(id, weights))) == len(weights):
        return []
    last = dict(zip(map(id, weights), range(len(weights)), strict=True))
    return list(map(last.__getitem__, map(id, weights)))


def _append(columns: tuple[list[Any], list[Any]], first: Any, second: Any) -> None:
    columns[0].append(first)
    columns[1].append(second)


def _is_set(owner: Any, name: str) -> bool:
    try:
        return hasattr(owner, name)
    except ValueError:  # an empty cell
        return False
