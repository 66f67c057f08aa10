"""A module that captures its model at the first call, and again whenever a capture stops applying."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from avp_fx import structure
from avp_fx.errors import CaptureError, OptionError
from avp_fx.modes import Modes
from avp_fx.options import require_fraction
from avp_fx.passes.capture import Call, Captured, capture
from avp_fx.result import Moments
from avp_fx.views import modes_for, plain, require_module
from avp_fx.watching import Watch

# Export and tracing keep global state.
_CAPTURING = threading.RLock()
_MOST_REMEMBERED_SHAPES = 1024


class Program(Protocol):
    def accepts(self, tensors: Sequence[Tensor]) -> bool:
        """Whether what capture assumed about shapes holds for these inputs."""

    def __call__(self, tensors: Sequence[Tensor]) -> Any: ...


@dataclass
class _Entry:
    program: Any
    watch: Watch
    shapes: list[torch.Size]
    varying: list[set[int]]


@dataclass
class _Cache:
    """Captures cannot be copied or pickled; a copy of the module makes its own."""

    by_signature: dict[Any, list[_Entry]] = field(default_factory=dict)
    by_shapes: dict[Any, _Entry] = field(default_factory=dict)
    latest: Any = None

    def __reduce__(self) -> Any:
        return _Cache, ()


class Specializing(nn.Module):
    def __init__(
        self, model: nn.Module, compile: bool | None, select: Callable[[Any], Any] | None, rates: Mapping[str, float] | None
    ) -> None:
        super().__init__()
        require_module(model)
        if compile not in (None, True, False):
            raise OptionError(f"compile={compile!r} must be True, False or None.")
        if select is not None and not callable(select):
            raise OptionError("select must be a function of the model's output.")
        for pattern, rate in (rates or {}).items():
            require_fraction(f"rates[{pattern!r}]", rate)
        self.model = model
        self.compiles, self.rates = compile, dict(rates or {})
        # Not a child, even if it is a module: the state is the model's alone.
        vars(self)["select"] = select
        self._cache = _Cache()

    def build(self, captured: Captured, modes: Modes, compiles: bool) -> Program:
        raise NotImplementedError

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        call = as_call(args, kwargs)
        device = call.tensors[0].device.type if call.tensors else "cpu"
        with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
            return self.program(call)(call.tensors)

    def program(self, call: Call) -> Any:
        cache = self._cache
        key = call.template, call.uncertain, *[(x.dtype, x.device, x.shape) for x in call.tensors]
        entry = cache.by_shapes.get(key)
        if entry is None or self._is_stale(entry):
            with _CAPTURING:
                entry = self._entry(call)
                if len(cache.by_shapes) >= _MOST_REMEMBERED_SHAPES:
                    cache.by_shapes.clear()
                cache.by_shapes[key] = entry
        cache.latest = entry.program
        return entry.program

    def _is_stale(self, entry: _Entry) -> bool:
        return entry.watch.changed()

    def _entry(self, call: Call) -> _Entry:
        signature = call.template, call.uncertain, *[(x.dtype, x.device, x.ndim) for x in call.tensors]
        entries = self._cache.by_signature.setdefault(signature, [])
        entries[:] = [entry for entry in entries if not self._is_stale(entry)]
        found = next((entry for entry in entries if entry.program.accepts(call.tensors)), None)
        if found is None:
            found = self._captured(call, _varying_axes(call.tensors, entries))
            entries.append(found)
        found.program.prepare(call.tensors)
        return found

    def _captured(self, call: Call, varying: list[set[int]]) -> _Entry:
        model = plain(self.model)
        require_module(model)
        with torch.inference_mode(False):
            modes = modes_for(self.model, *call.arguments(call.tensors, lambda mean, _: mean))
            captured = capture(model, modes, call, varying, self.select, self.rates)
            on_gpu = any(x.is_cuda for x in captured.examples)
            program = self.build(captured, modes, on_gpu if self.compiles is None else self.compiles)
        return _Entry(program, Watch(self, captured.constants), [x.shape for x in call.tensors], varying)

    def train(self, mode: bool = True) -> "Specializing":
        """Changes nothing: the noise is always on, and all else is in eval mode."""
        return self


def as_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    if not kwargs and all(type(x) is Tensor for x in args):
        return Call(structure.positional(len(args)), (False,) * len(args), args)
    inputs, template = structure.split((args, dict(sorted(kwargs.items()))), "input")
    tensors: list[Tensor] = []
    for x in inputs:
        if isinstance(x, Moments) and not x.is_independent:
            raise CaptureError(
                "This input's entries are correlated, and an input is taken as independent. Transform the two "
                "models as one, or pass avp_fx.Moments(x.mean, x.var) to declare the entries independent."
            )
        tensors += [x.mean, x.var] if isinstance(x, Moments) else [x]
    return Call(template, tuple(isinstance(x, Moments) for x in inputs), tensors)


def _varying_axes(tensors: Sequence[Tensor], earlier: Sequence[_Entry]) -> list[set[int]]:
    """Fixed image sizes give faster graphs, so an image's size varies only once it has been seen to."""
    return [
        {axis for axis in range(x.ndim) if x.ndim <= 3 or axis == 0 or any(e.shapes[place][axis] != x.shape[axis] for e in earlier)}
        for place, x in enumerate(tensors)
    ]
