"""Points what refers to a model's modules at their clones: hooks, wrapped forwards, closures and lists."""

import weakref
from abc import ABCMeta
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import lru_cache, partial, wraps
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from avp_fx.core import bytecode
from avp_fx.core.structure import PLAIN

# A module is looked for this far from its start. An object counts fourfold, and a longer container is data.
_DEPTH = 12
_LONGEST = 4096
_OPAQUE = (*PLAIN, Tensor, nn.Module, type, ModuleType)


class _Globals(dict[str, Any]):
    """A function's live globals, but for a few."""

    def __init__(self, live: dict[str, Any], replaced: Mapping[str, Any]) -> None:
        super().__init__({name: x for name, x in live.items() if name.startswith("__")}, **replaced)
        self.live = live

    def __missing__(self, name: str) -> Any:
        return self.live[name]

    def writing_through(self, function: FunctionType) -> Any:
        """Python stores a `global` variable in this table, where no other function would find it."""
        names = bytecode.assigned_globals(function.__code__)

        @wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            finally:
                self.live.update({name: self.pop(name) for name in names if name in self})

        return wrapper if names else function


def home_of(name: str, table: dict[str, Any]) -> dict[str, Any]:
    """Where a function with these globals finds that name."""
    while isinstance(table, _Globals) and name not in table:
        table = table.live
    return table


def original_globals(table: dict[str, Any]) -> dict[str, Any]:
    """Those of the function that one with these globals was rebound from."""
    return table.live if isinstance(table, _Globals) else table


def contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is not set
        return None


class Rebinder:
    """Gives a value itself if it leads to no original, and otherwise a copy that leads to the clones."""

    def __init__(self, clones: Mapping[nn.Module, nn.Module]) -> None:
        # Each value is kept beside its result, so that its id stays its own.
        self._done: dict[int, tuple[Any, Any]] = {id(x): (x, clone) for x, clone in clones.items()}

    def __call__(self, value: Any, depth: int = _DEPTH) -> Any:
        if id(value) not in self._done:
            if depth <= 0 or isinstance(value, _OPAQUE):
                return value
            self._done[id(value)] = value, value
            self._done[id(value)] = value, self._copy(value, depth - 1)
        return self._done[id(value)][1]

    def _copy(self, value: Any, depth: int) -> Any:
        def rebuilt(build: Callable[..., Any], *parts: Any, cost: int = 0) -> Any:
            new = [self(part, depth - cost) for part in parts]
            return value if all(a is b for a, b in zip(new, parts, strict=True)) else build(*new)

        cls: Any = type(value)
        if isinstance(value, list | tuple | set | frozenset | dict) and len(value) > _LONGEST:
            return value
        if cls in (list, tuple, set, frozenset):
            return rebuilt(lambda *items: cls(items), *value)
        if cls in (dict, OrderedDict):
            return rebuilt(lambda *x: cls(zip(x, x[len(value) :], strict=False)), *value, *value.values())
        if cls is MethodType:
            return rebuilt(MethodType, value.__func__, value.__self__)
        if cls is CellType:
            return rebuilt(CellType, contents(value))
        if cls is partial:
            return rebuilt(partial(_partial, value), value.func, value.args, value.keywords)
        if cls is FunctionType:
            return self._function(value, rebuilt)
        if cls is weakref.ref:
            return rebuilt(weakref.ref, value()) if isinstance(value(), nn.Module) else value
        if _can_stand_in(cls := vars(cls).get("stands_for_", cls)):
            return rebuilt(partial(_stand_in, cls, value), *_attributes(value).values(), cost=3)
        return value

    @staticmethod
    def _function(function: FunctionType, rebuilt: Callable[..., Any]) -> Any:
        code = function.__code__
        # A library's globals hold no model, and lead to all the rest of the library.
        named = () if bytecode.is_installed(code.co_filename) else bytecode.names(code).globals
        wanted = [name for name in named if name not in bytecode.assigned_globals(code)]
        found = {
            name: table[name] for name in wanted if name in (table := home_of(name, function.__globals__))
        }

        def build(defaults: Any, keywords: Any, closure: Any, *values: Any) -> Any:
            replaced = {name: x for name, x in zip(found, values, strict=True) if x is not found[name]}
            table = _Globals(function.__globals__, replaced) if replaced else function.__globals__
            copy = FunctionType(code, table, function.__name__, defaults, closure)
            copy.__kwdefaults__, copy.__dict__ = keywords, vars(function)
            return table.writing_through(copy) if isinstance(table, _Globals) else copy

        parts = function.__defaults__, function.__kwdefaults__, function.__closure__
        return rebuilt(build, *parts, *found.values())


def _partial(original: Any, function: Any, args: Any, keywords: Any) -> Any:
    copy = partial(function, *args, **keywords)
    vars(copy).update(vars(original))
    return copy


def _can_stand_in(cls: Any) -> bool:
    is_ordinary = type(cls) in (type, ABCMeta) and cls.__new__ is object.__new__ and cls.__dictoffset__
    is_ordinary = is_ordinary and not getattr(cls, "__slots__", ())
    hooks = ("__del__", "__init_subclass__")
    return bool(is_ordinary) and not any(name in vars(base) for base in cls.__mro__[:-1] for name in hooks)


def _attributes(value: Any) -> dict[str, Any]:
    is_stand_in = "stands_for_" in vars(type(value))
    return {name: getattr(value, name) for name in vars(value)} if is_stand_in else vars(value)


def _stand_in(cls: Any, original: Any, *values: Any) -> Any:
    """Shares the original's attributes, so what a hook stores on its owner arrives there."""
    pairs = zip(vars(original).items(), values, strict=True)
    copy: Any = object.__new__(_stand_in_class(cls))
    object.__setattr__(copy, "__dict__", vars(original))
    object.__setattr__(copy, "rebound_", {name: (old, new) for (name, old), new in pairs if old is not new})
    return copy


@lru_cache(256)
def _stand_in_class(cls: Any) -> type:
    def get(self: Any, name: str) -> Any:
        value = cls.__getattribute__(self, name)
        old, new = object.__getattribute__(self, "rebound_").get(name, (None, None))
        return new if value is old else value

    def reduce(self: Any, _: int) -> Any:
        return object.__new__, (cls,), _attributes(self)

    members = {"__slots__": ("rebound_",), "__getattribute__": get, "__reduce_ex__": reduce}
    return type(cls)(cls.__name__, (cls,), members | {"stands_for_": cls})
