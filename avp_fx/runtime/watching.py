"""Notices when a model changes in a way that a captured graph would not follow."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from avp_fx.core import private
from avp_fx.core.structure import PLAIN


class Watch:
    """A snapshot of a model's settings, children and hooks, and of its tensors' types and shapes.

    The tensors' values are not part of it: a graph reads them afresh on each call.
    """

    def __init__(self, model: nn.Module, constants: Collection[Tensor] = ()) -> None:
        modules = list(model.modules())
        holders = {id(v): vars(v) for m in modules for v in vars(m).values() if _holds_settings(v)}
        tables = (*map(vars, modules), *holders.values())
        attributes = [(table, name, x) for table in tables for name, x in table.items() if name != "training"]
        settings: Any = [entry for entry in attributes if _is_setting(entry[2])]
        self._tables, self._names, self._values = ([x[i] for x in settings] for i in range(3))
        self._readable = [(m, [k for k, x in vars(m).items() if _is_guardable(k, x)]) for m in modules]
        baked = {id(constant) for constant in constants}
        self._constants = [entry for entry in attributes if id(entry[2]) in baked]
        self._containers: list[Any] = [x for m in modules for x in (private.tables(m)[2], *private.hooks(m))]
        self._containers += [value for _, _, value in attributes if _is_plain_container(value)]
        self._contents = [container.copy() for container in self._containers]
        slots = [(table, name) for m in modules for table in private.tables(m)[:2] for name in table]
        self._state_tables, self._state_names = [table for table, _ in slots], [name for _, name in slots]
        self._layout = self._current_layout()

    def changed(self) -> bool:
        return (
            list(map(dict.get, self._tables, self._names)) != self._values
            or self._containers != self._contents
            or any(table.get(name) is not tensor for table, name, tensor in self._constants)
            or self._current_layout() != self._layout
        )

    def guard(self) -> None:
        """Reads what `changed` compares, so that Dynamo, which traces this, compiles again after a change."""
        for module, names in self._readable:
            for name in names:
                if getattr(module, name) == name:
                    pass
            for child in module.children():
                type(child)

    def _current_layout(self) -> tuple[list[Any], int]:
        state = list(map(dict.get, self._state_tables, self._state_names))
        # The count of distinct tensors changes when weights are tied or untied.
        return [t if t is None else (t.dtype, t.shape, t.device) for t in state], len(set(map(id, state)))


def _is_guardable(name: str, value: Any) -> bool:
    return isinstance(value, bool | int | float | str) and name != "training"


def _is_setting(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_setting, value))
    is_function = callable(value) and not isinstance(value, Tensor)
    return is_function or (isinstance(value, PLAIN) and value == value)


def _is_plain_container(value: Any) -> bool:
    items = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []
    return bool(items) and all(isinstance(item, PLAIN) and item is not None for item in items)


def _holds_settings(value: Any) -> bool:
    """A configuration object, as opposed to a module, a tensor or a function."""
    return hasattr(value, "__dict__") and not (callable(value) or isinstance(value, (Tensor, dict, *PLAIN)))
