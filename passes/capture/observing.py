"""Runs the user's code eagerly, and notes the code, tensors and generators that a capture depends on."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from avp_fx.core import bytecode, private
from avp_fx.core.cloning import Clone
from avp_fx.core.private import pytree
from avp_fx.core.rebinding import original_globals
from avp_fx.core.structure import PLAIN
from avp_fx.passes.capture.eager import (
    SEED,
    EagerRun,
    calling_line,
    default_generators,
    generators_kept,
    has_drawn_since,
    is_draw,
    name_of,
    stream_state,
)
from avp_fx.passes.capture.modes import is_switched_on

_VALUE_READS = {"tolist", "numpy", "__array", "__dlpack", "equal", "allclose", "item"}
_VALUE_READS |= {"__bool", "__float", "__int", "__index", "__format"}
# Any other operator may take a tensor of one entry where it wants a number, which export then keeps.
_ARITHMETIC = {"add", "sub", "mul", "div", "__rsub", "__rdiv", "__get", "detach", "to", "clone", "copy"}
_READS_ENVIRONMENT = type(os.environ).__getitem__.__code__


class Draw(NamedTuple):
    state: bytes
    """Of its generator, just before."""
    run: int
    is_dropout: bool
    line: str


@dataclass
class Span:
    """One call of a module: the places of its calls of PyTorch, and of the first span after its own."""

    module: Any
    """None for one that is no part of the model."""
    start: int
    stop: int = 0
    next_span: int = 0


class Observation(EagerRun):
    def __init__(self, clone: Clone, function: Callable[[Clone], Any], runs: int = 1) -> None:
        self.code: dict[CodeType, dict[str, Any]] = {}
        """The code that ran, and its globals."""
        self.tensors: dict[int, Tensor] = {}
        """By id, those that it read and did not make."""
        self.numbers: set[int] = set()
        """The ids of those whose values it may have read in Python."""
        self.used: set[int] = set()
        """The ids of those that went into more than plain arithmetic, which export always traces."""
        self.calls: list[Any] = []
        """Two runs with equal calls give the same graph, though perhaps of other tensors."""
        self.origins: list[tuple[int, Any]] = []
        """For each read of one of `tensors`: its id, and what tells it from others of its shape."""
        self.draws: list[Draw] = []
        """Those that do not just continue PyTorch's own stream."""
        self.opaque_draws: dict[str, str] = {}
        """The custom operators that drew noise inside, and the lines that called them."""
        self.noisy_lines: list[Counter[str]] = [Counter() for _ in range(runs)]
        """For each run, how often each line drew."""
        self.environment: set[str] = set()
        """The environment variables that the user's own code read."""
        self.spans: list[Span] = []
        self._modules, self._open = clone.originals, list[Span]()
        self._run = 0
        self._slots = {
            id(weight): (id(module), name)
            for module in clone.originals.values()
            for table in private.tables(module)[:2]
            for name, weight in table.items()
        }
        self._draws_by_hand = False
        self._places: dict[int, int] = {}
        self._owners: dict[int, list[Tensor]] = {}
        # Held until the run ends, so that their ids stay their own.
        copies = [(table[name], original) for table, name, original in clone.copies]
        self._originals = {id(copy): original for copy, original in copies}

        def repeated() -> Any:
            for run in range(runs):
                self._run = run
                output = function(clone)
            return output

        with generators_kept(), _profiled(self._entered):
            self.output = self.run(repeated)
        tables = (x for module in clone.originals for x in (private.tables(module)[1], vars(module)))
        kept = {id(x) for table in tables for x in table.values() if isinstance(x, Tensor)}
        self.may_keep_a_draw = self._draws_by_hand or not kept.isdisjoint(
            self._places.keys() - self._originals
        )
        self.calls.append([self._described(x, "__get") for x in pytree.tree_leaves(self.output)])
        self._originals, self._places, self._owners, self._modules = {}, {}, {}, {}

    def _entered(self, frame: FrameType, event: str, _: Any) -> None:
        code = frame.f_code
        if code is private.MODULE_CALL and event == "call":
            self._open.append(Span(self._modules.get(frame.f_locals["self"]), len(self.calls)))
            self.spans.append(self._open[-1])
        elif code is private.MODULE_CALL and event == "return":
            span = self._open.pop()
            span.stop, span.next_span = len(self.calls), len(self.spans)
        elif event == "call" and bytecode.defines_model(code.co_filename) and code.co_name != "<module>":
            self.code[code] = original_globals(frame.f_globals)
        elif event == "call" and code is _READS_ENVIRONMENT and _is_called_by_user(frame):
            self.environment.add(frame.f_locals["key"])

    def seen(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # What PyTorch does inside is not the model's code, and is slow to profile.
        with _profiled(None):
            name = name_of(func)
            self.calls.append((name, *kwargs, self._described((*args, *kwargs.values()), name)))
            if is_draw(func) or is_switched_on(func, args, kwargs):
                self._note_draw(kwargs.get("generator"), not is_draw(func))
        before = stream_state() if _is_custom(func) else None
        result = func(*args, **kwargs)
        if before and has_drawn_since(before):
            self.opaque_draws[str(getattr(func, "overloadpacket", func))] = calling_line()
        for x in result if isinstance(result, tuple | list) else (result,):
            if isinstance(x, Tensor) and id(self._originals.get(id(x), x)) not in self.tensors:
                self._places[id(x)] = len(self.calls)
        return result

    def _described(self, value: Any, name: str) -> Any:
        if isinstance(value, Tensor):
            return self._tensor(self._originals.get(id(value), value), name)
        if isinstance(value, tuple | list | slice):
            parts = (value.start, value.stop, value.step) if isinstance(value, slice) else value
            return [self._described(x, name) for x in parts]
        if type(value).__module__ == "numpy" and hasattr(value, "tobytes"):
            return hash(value.tobytes())
        return repr(value) if isinstance(value, PLAIN) else type(value)

    def _tensor(self, tensor: Tensor, name: str) -> Any:
        is_made = id(tensor) in self._places
        if not is_made:
            self.tensors[id(tensor)] = tensor
            self.origins.append((id(tensor), self._origin(tensor)))
            self._owners.setdefault(memory_of(tensor), []).append(tensor)
            self.used |= set() if name in _ARITHMETIC else {id(tensor)}
        if name in _VALUE_READS or (name not in _ARITHMETIC and tensor.numel() == 1):
            # Export reads through a view, too.
            owners = self._owners.get(memory_of(tensor), ())
            self.numbers.update(id(x) for x in owners if name in _VALUE_READS or not x.requires_grad)
        return (Tensor, self._places[id(tensor)]) if is_made else (Tensor, str(tensor.shape), tensor.dtype)

    def _origin(self, tensor: Tensor) -> Any:
        """A weight is known by its place, as a graph knows it."""
        if id(tensor) in self._slots:
            return self._slots[id(tensor)]
        return (memory, tensor.storage_offset()) if (memory := memory_of(tensor)) else id(tensor)

    def _note_draw(self, generator: torch.Generator | None, is_dropout: bool) -> None:
        self._draws_by_hand |= not is_dropout
        self.noisy_lines[self._run][calling_line()] += 1
        if (generator := generator or reseeded_default()) is not None:
            self.draws.append(Draw(state_of(generator), self._run, is_dropout, calling_line()))


def memory_of(tensor: Tensor) -> int:
    """The address of its storage, which its views share; 0 if it has none."""
    is_plain = tensor.layout == torch.strided and type(tensor) in (Tensor, nn.Parameter)
    try:
        return tensor.untyped_storage().data_ptr() if is_plain else 0
    except (RuntimeError, NotImplementedError):  # inside vmap
        return 0


def _is_called_by_user(frame: FrameType) -> bool:
    """Directly, or through functions such as `os.getenv`."""
    while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
        frame = frame.f_back
    return not bytecode.is_installed(frame.f_code.co_filename)


def _is_custom(func: Any) -> bool:
    if not isinstance(func, private.Operator) or torch.Tag.nondeterministic_seeded in getattr(
        func, "tags", ()
    ):
        return False
    return not str(func).startswith(("aten.", "avp_fx."))


def reseeded_default() -> torch.Generator | None:
    """One of PyTorch's own generators, if the model has seeded it during this run."""
    return next((generator for generator in default_generators() if generator.initial_seed() != SEED), None)


def state_of(generator: torch.Generator) -> bytes:
    return bytes(generator.get_state().tolist())


@contextmanager
def _profiled(function: Any) -> Iterator[None]:
    before: Any = sys.getprofile()
    sys.setprofile(function)
    try:
        yield
    finally:
        # cProfile leaves an object that only it can put back.
        # Any other profiler that is written in C cannot be put back at all.
        before.enable() if hasattr(before, "enable") else sys.setprofile(before if callable(before) else None)


class Rehearsal(NamedTuple):
    """One call of the user's code, which can be made again on the model as it is by then."""

    model: nn.Module
    training: Container[type]
    function: Callable[[Clone], Any]

    def clone(self) -> Clone:
        return Clone(self.model, self.training).with_own_state()

    def observed(self, clone: Clone | None = None) -> Observation:
        return Observation(clone or self.clone(), self.function)
