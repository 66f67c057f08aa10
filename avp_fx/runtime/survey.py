"""Everything that a run of the user's code could have read, found by following the names in that code."""

import ctypes
import gc
import inspect
import os
import re
import sys
import threading
import weakref
from collections import UserDict, defaultdict, deque
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial, partialmethod
from importlib.util import resolve_name
from operator import attrgetter, is_, methodcaller
from types import CodeType, FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from avp_fx.core import bytecode, private
from avp_fx.core.cloning import unwrapped
from avp_fx.core.rebinding import contents, home_of
from avp_fx.core.structure import PLAIN
from avp_fx.passes.capture.observing import memory_of
from avp_fx.runtime.reads import Reads
from avp_fx.runtime.tripwire import LAYOUT, LAYOUT_AND_FLAG, Tripwire

TENSORS = "the tensors in the graph"
_IMMUTABLE = 1 << 8  # the flag of a class whose attributes cannot be set
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    **dict.fromkeys((partial, partialmethod), ("func", "args", "keywords")),
    **dict.fromkeys((staticmethod, classmethod), ("__func__",)),
    property: ("fget",),
    cached_property: ("func",),
    slice: ("start", "stop", "step"),
    range: ("start", "stop", "step"),
}
_VIEWS: tuple[type, ...] = (MappingProxyType, type({}.values()), type({}.items()))
# A tensor that is larger, or on a GPU, is compared by its count of writes.
_MOST_COMPARED_BYTES = 2**16
# How many objects deep to go; and how deep and wide below an attribute that no code names.
_DEPTH, _UNNAMED_DEPTH, _UNNAMED_LENGTH = 24, 3, 256


@dataclass(frozen=True, slots=True)
class _Place:
    path: str
    """The attribute or variable. All the items of a container share its path."""
    depth: int = _DEPTH
    is_named: bool = True

    def at(self, name: str, is_named: bool = True) -> "_Place":
        depth = self.depth - 1 if is_named else min(self.depth - 1, _UNNAMED_DEPTH)
        return _Place(f"{self.path}.{name}", depth, self.is_named and is_named)


class Survey:
    """`found` describes it by value, so an equal replacement is no change. `tripwire` is the quick test."""

    def __init__(self, model: nn.Module, settings: Any, reads: Reads) -> None:
        self.found: dict[str, list[Any]] = defaultdict(list)
        self._tensors: dict[str, list[Tensor]] = defaultdict(list)
        self.unnamed: set[str] = set()
        """The paths that only a computed name could lead to."""
        self.tripwire = Tripwire(LAYOUT_AND_FLAG if reads.reads_requires_grad else LAYOUT)
        self._reads = reads
        self._numpy: Any = sys.modules.get("numpy")
        # Each object is kept, so that its id stays its own.
        self._seen: dict[int, tuple[Any, _Place]] = {}
        self._tree: dict[int, tuple[nn.Module, str]] = {}
        self._classes: set[type] = set()
        self._add_to_tree(model, "model")
        for module, path in self._tree.values():
            self._own_module(module, _Place(path))
        self._visit(settings, _Place("select and rates"))
        for registered in private.GLOBAL_HOOKS:
            self.tripwire.items(registered)
            # Those of PyTorch's own tools, such as its counter of operations, only look on.
            for hook in (x for x in registered.values() if not _is_pytorchs(x)):
                self._visit(hook, _Place("global hooks"))
        for code, table in reads.ran.items():
            self._globals(code, table)
        # Other sizes may read the variables that the code only names.
        named = filter(str.isupper, reads.names) if reads.names & {"environ", "getenv"} else ()
        for name in sorted({*named, *reads.environment}):
            self.found["environment"].append(self.tripwire.reading(name, os.environ.get))
        self.tripwire.set()
        self.found[TENSORS] += self.tripwire.layouts

    def differences(self, other: "Survey") -> set[str]:
        return {path for path in {*self.found, *other.found} if self.found.get(path) != other.found.get(path)}

    def writes_since(self, earlier: "Survey") -> set[str]:
        """The differences, and the paths at which one tensor has only taken the place of another."""
        pairs = ((path, found, earlier._tensors.get(path, ())) for path, found in self._tensors.items())
        return self.differences(earlier) | {path for path, *both in pairs if not all(map(is_, *both))}

    def _add_to_tree(self, module: nn.Module, path: str) -> None:
        if id(module := unwrapped(module)) not in self._tree:
            self._tree[id(module)] = module, path
            for name, child in private.tables(module)[2].items():
                if child is not None:
                    self._add_to_tree(child, f"{path}.{name}")

    def _own_module(self, module: nn.Module, place: _Place) -> None:
        """The graph reads the values of its weights afresh in each call, from these very tables."""
        tables, attributes = private.tables(module), vars(module)
        children = [(name, x if x is None else id(unwrapped(x))) for name, x in tables[2].items()]
        self.found[place.path] += [id(module), *map(id, tables[:2]), *map(tuple, tables[:2]), children]
        self.found[TENSORS] += [id(x) for t in tables[:2] for x in t.values() if self._is_held(x)]
        wires = self.tripwire
        if self._reads.frozen:
            # No one else has a snapshot's modules, though they may have what those refer to.
            self.tripwire = Tripwire()
        self.tripwire.items(tables[2])
        self.tripwire.attribute(module, "__class__")
        for name in private.TABLES + private.HOOKS:
            self.tripwire.entry(attributes, name)
        for table in tables[:2]:
            self.tripwire.weights(table)
            if any(map(self._is_held, table.values())):
                self.tripwire.items(table)
        for registered in private.hooks(module):
            self.tripwire.items(registered)
        values = self._attributes(attributes, attributes.keys() - private.MODULE_INTERNALS, place)
        self.tripwire = wires
        hooks = [hook for table in private.hooks(module) for hook in (*table.values(), None)]
        for value, below in (*values, *((hook, place.at("hooks")) for hook in hooks)):
            self._visit(value, below)
        self._class(type(module), place)

    def _is_held(self, weight: Tensor | None) -> bool:
        """Whether the graph holds this very weight, which the code reached by way of no clone."""
        return weight is not None and not self._reads.frozen and self._reads.is_lifted(weight)

    def _attributes(self, table: Mapping[str, Any], names: Iterable[Any], place: _Place) -> list[Any]:
        """Those that the code may read, each with its place."""
        reads, found = self._reads, []
        self.tripwire.size(table)
        for name in sorted(name for name in names if isinstance(name, str)):
            is_named = name in reads.names
            if is_named or (reads.computes_names and name not in reads.written and name[:2] != "__"):
                found.append((self.tripwire.entry(table, name), place.at(name, is_named)))
        return found

    def _visit(self, value: Any, place: _Place) -> None:
        tokens = self.found[place.path]
        if not place.is_named:
            self.unnamed.add(place.path)
        if isinstance(value, PLAIN) or (self._numpy and isinstance(value, self._numpy.generic)):
            tokens.append((type(value), value if value == value else "nan"))
        elif isinstance(value, Tensor):
            self._tensor(value, place)
        elif id(value) in self._tree:
            tokens.append(self._tree[id(value)][1])
        elif id(value) in self._seen and (self._seen[id(value)][1].is_named or not place.is_named):
            tokens.append(self._seen[id(value)][1].path)
        elif place.depth > 0:
            self._seen[id(value)] = value, place
            tokens.append(type(value))
            self._compound(value, place)

    def _tensor(self, tensor: Tensor, place: _Place) -> None:
        reads = self._reads
        self._tensors[place.path].append(tensor)
        is_lifted, is_baked = reads.is_lifted(tensor), reads.is_baked(tensor)
        is_read = is_lifted or id(tensor) in reads.tensors
        layout = self.tripwire.layout
        self.found[place.path].append(self.tripwire.reading(tensor, layout) if is_read else Tensor)
        if is_lifted or is_baked:
            self.found[TENSORS] += [place.path, id(tensor), self.tripwire.reading(tensor, memory_of)]
        if is_baked:
            self.found[TENSORS].append(self.tripwire.reading(tensor, _values))

    def _compound(self, value: Any, place: _Place) -> None:
        if isinstance(value, type):
            self._class(value, place)
        elif isinstance(value, ModuleType):
            self._python_module(value, place)
        elif isinstance(value, FunctionType):
            self._function(value, place)
        elif isinstance(value, weakref.ref):
            self._visit(value(), place)
        elif isinstance(value, ContextVar):
            self.tripwire.reading(value, lambda variable: id(_current(variable)))
            self._visit(_current(value), place)
        elif isinstance(value, _VIEWS):
            self._visit(gc.get_referents(value)[0], place)
        elif isinstance(value, attrgetter | methodcaller):
            self.found[place.path].append(repr(value))
            self._reads.names.update(re.findall(r"\w+", repr(value).partition("(")[2]))
        elif isinstance(value, threading.local):
            self._thread_local(value, place)
        elif type(value) in _WRAPPERS:
            for name in _WRAPPERS[type(value)]:
                self._visit(getattr(value, name), place.at(name))
        elif self._numpy and isinstance(value, self._numpy.ndarray):
            if place.is_named or value.size <= _UNNAMED_LENGTH:
                self.found[place.path].append(self.tripwire.reading(value, _array))
        elif isinstance(value, dict | list | tuple | Set | deque):
            self._container(value, place)
        else:
            self._object(value, place)

    def _thread_local(self, value: threading.local, place: _Place) -> None:
        """Its table is another in each thread, so its attributes are read afresh."""
        self.tripwire.reading(value, lambda local: len(vars(local)))
        for name in sorted(vars(value).keys() & self._reads.names):
            self._visit(self.tripwire.attribute(value, name), place.at(name))
        self._class(type(value), place)

    def _container(self, value: Any, place: _Place) -> None:
        if place.is_named or len(value) <= _UNNAMED_LENGTH:
            self.found[place.path].append(len(value))
            for item in self.tripwire.items(value):
                self._visit(item, place)
        if hasattr(value, "__dict__") and vars(value):
            self._object(value, place)

    def _object(self, value: Any, place: _Place) -> None:
        cls = type(value)
        if "__match_args__" in self._reads.names:
            self._reads.names.update(getattr(cls, "__match_args__", ()))
        slots = [
            x for base in cls.__mro__[:-1] for x in vars(base).values() if type(x) is MemberDescriptorType
        ]
        slots = slots if hasattr(cls, "__slots__") else []
        if hasattr(cls, "__self__") and isinstance(value.__self__, dict | list):  # as `settings.get`
            self._visit(value.__self__, place)
        elif not cls.__dictoffset__ and not slots:
            self.found[place.path].append(id(value))
        for name in (slot.__name__ for slot in slots):
            if name in self._reads.names or (self._reads.computes_names and name not in self._reads.written):
                self._visit(self.tripwire.attribute(value, name), place.at(name, name in self._reads.names))
        table = object.__getattribute__(value, "__dict__") if cls.__dictoffset__ else {}
        # Library code, whose names are not followed, reads these.
        hidden: tuple[str, ...] = (
            ("training", *private.TABLES, *private.HOOKS) if isinstance(value, nn.Module) else ()
        )
        hidden = (*hidden, *(table if isinstance(value, UserDict | Mapping) else ()), "__wrapped__")
        for name in (name for name in hidden if name in table):
            self._visit(self.tripwire.entry(table, name), place.at(name))
        for item, below in self._attributes(
            table, table.keys() - {*hidden, *private.MODULE_INTERNALS}, place
        ):
            self._visit(item, below)
        self._class(cls, place)

    def _class(self, cls: type, place: _Place) -> None:
        self.found[place.path].append(cls)
        for base in cls.__mro__:
            file = bytecode.file_of(sys.modules.get(base.__module__))
            is_fixed = base.__flags__ & _IMMUTABLE or not bytecode.defines_model(file)
            if is_fixed or base in self._classes:
                continue
            self._classes.add(base)
            here = _Place(f"{base.__module__}.{base.__qualname__}")
            table = vars(base)
            names = [name for name, x in table.items() if self._matters(name, x)]
            for item, below in self._attributes(table, names, here):
                self._visit(item, below)

    def _matters(self, name: str, member: Any) -> bool:
        """Of a class's many functions, those that ran, and the user's own."""
        functions = (getattr(member, part) for part in _WRAPPERS.get(type(member), ())[:1])
        if not isinstance(function := next(functions, member), FunctionType):
            return name in self._reads.names or isinstance(member, PLAIN)
        code = getattr(inspect.unwrap(function), "__code__", function.__code__)
        if code in self._reads.ran:
            self._reads.names.add(name)
        return code in self._reads.ran or (name in self._reads.names and _is_own(code, name))

    def _python_module(self, module: ModuleType, place: _Place) -> None:
        self.found[place.path].append(module.__name__)
        table, here = vars(module), _Place(module.__name__)
        file, package = bytecode.file_of(module), module.__name__.partition(".")[0]
        is_library = (
            bytecode.is_installed(file) if file else package in {*sys.builtin_module_names, "torch", "numpy"}
        )
        is_library = is_library and package != "__main__"
        for name in sorted(self._reads.names & table.keys()):
            value = table[name]
            # A library's state is its own affair, but its functions are sometimes patched.
            if not is_library or isinstance(value, ModuleType | FunctionType | partial):
                self._visit(self.tripwire.entry(table, name), here.at(name))
            elif callable(value):
                self.found[here.at(name).path].append(id(self.tripwire.entry(table, name)))

    def _function(self, function: FunctionType, place: _Place) -> None:
        code = function.__code__
        self.found[place.path].append(code)
        is_followed = self._reads.follows(code)
        read = bytecode.names(code).read if is_followed else ()
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            # A library's decorator leads to the function that it wraps.
            if name != "__class__" and (name in read or (not is_followed and callable(contents(cell)))):
                self._visit(self.tripwire.attribute(cell, "cell_contents"), place.at(name))
        if is_followed and bytecode.is_users(code.co_filename):
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                value = self.tripwire.attribute(function, name)
                self._visit(None if value is code else value, place.at(name))
            for item, below in self._attributes(vars(function), vars(function), place):
                self._visit(item, below)
        if is_followed and code not in self._reads.ran:
            self._globals(code, function.__globals__)

    def _globals(self, code: CodeType, variables: dict[str, Any]) -> None:
        names = bytecode.names(code)
        for name in sorted(names.read if "globals" in names.globals else names.globals):
            table = home_of(name, variables)
            if name in table:
                place = _Place(f"{table.get('__name__')}.{name}")
                self._visit(self.tripwire.entry(table, name), place)
        if not bytecode.is_installed(code.co_filename):
            for name in _imported(code, variables.get("__package__")):
                self._visit(self.tripwire.entry(sys.modules, name), _Place(name))


def _imported(code: CodeType, package: str | None) -> list[str]:
    """The loaded modules that it imports as it runs. `import a.b` gives it `a` too."""
    found = set()
    for name in bytecode.imports(code):
        with suppress(ImportError):  # a relative import outside a package
            found |= {resolve_name(name, package), name.partition(".")[0]}
    return sorted(name for name in found if name in sys.modules)


def _is_pytorchs(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.utils.")


def _is_own(code: CodeType, name: str) -> bool:
    return name == "forward" or not bytecode.is_installed(code.co_filename)


def _current(variable: ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return None


def _values(tensor: Tensor) -> Any:
    version = private.version(tensor)
    if not memory_of(tensor) or not (
        version is None or (tensor.is_cpu and tensor.nbytes <= _MOST_COMPARED_BYTES)
    ):
        return version
    dense = tensor.cpu().contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.nbytes)


def _array(array: Any) -> Any:
    return array.dtype, array.shape, array.tobytes()
