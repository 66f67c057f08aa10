"""A module that captures its model at the first call, and again whenever a capture stops applying."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from avp_fx.core import private, structure
from avp_fx.core.autocast import current_autocast, under_autocast
from avp_fx.core.collecting import no_collection
from avp_fx.core.errors import CaptureError, OptionError
from avp_fx.core.keywords import parted, select_keywords
from avp_fx.core.options import Select, require_fraction
from avp_fx.core.progress import stage
from avp_fx.core.storage import Stored
from avp_fx.passes.capture.export import Call, Captured, capture
from avp_fx.passes.capture.modes import Modes
from avp_fx.passes.capture.sites import Rates
from avp_fx.results.result import Moments
from avp_fx.runtime.noisy_view import modes_for, plain, require_module
from avp_fx.runtime.sizing import affordable
from avp_fx.runtime.watching import Watch

# Export and tracing keep global state.
_CAPTURING = threading.RLock()
_MOST_REMEMBERED_SHAPES = 1024
Run = Callable[[Sequence[Tensor]], Any]


@dataclass
class _Entry:
    program: Any
    watch: Watch
    shapes: list[torch.Size]
    portable: Any = None

    def is_stale(self) -> bool:
        return self.watch.changed()


@dataclass(slots=True)
class _Cache:
    by_signature: dict[Any, list[_Entry]] = field(default_factory=dict)
    by_shapes: dict[Any, tuple[_Entry, Run]] = field(default_factory=dict)
    traced: list[_Entry] = field(default_factory=list)
    """Those that an outer `torch.compile` has used."""
    latest: Any = None
    warned: bool = False

    def with_only(self, program: Any) -> "_Cache":
        """Without the other captures, or how this one ran."""
        kept = {key: [x for x in own if x.program is program] for key, own in self.by_signature.items()}
        return _Cache(kept, latest=program)


class CapturingModule(Stored, private.Findable):
    select: Select
    snapshot: nn.Module | None
    """A copy that stands in for the model, and never changes."""
    cache: _Cache

    def __init__(
        self, model: nn.Module, compile: bool | None, select: Select, rates: Mapping[str, float] | None
    ) -> None:
        super().__init__()
        require_module(model)
        if not isinstance(compile, bool | None):
            raise OptionError(f"compile={compile!r} must be True, False or None.")
        if select is not None and not callable(select):
            raise OptionError("select must be a function of the model's output.")
        if not isinstance(rates, Mapping | None):
            raise OptionError('rates must map patterns of module names to rates, as in {"encoder.*": 0.2}.')
        for pattern, rate in (rates or {}).items():
            require_fraction(f"rates[{pattern!r}]", rate)
        self.model = model
        self.compiles, self.rates = compile, dict(rates or {})
        # Not a child, even if it is a module: the state is the model's alone.
        vars(self)["select"] = select
        self.use(None)

    def use(self, snapshot: nn.Module | None) -> None:
        vars(self).update(snapshot=snapshot, cache=_Cache())

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("model", "select", "rates") and "cache" in vars(self):
            self.use(self.snapshot)

    def __getstate__(self) -> dict[str, Any]:
        """Captures cannot be copied or pickled, so a copy makes its own."""
        return super().__getstate__() | {"cache": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"cache": _Cache()})

    def build(self, captured: Captured, call: Call, modes: Modes, compiles: bool | None) -> Any:
        """A program with `accepts(tensors)`, a `Run` `for_shapes(tensors)`, and a `portable` one to trace."""
        raise NotImplementedError

    # Not inherited: while one thread captures, export replaces nn.Module's for every thread.
    __call__ = nn.Module.__call__

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._compiled_from_outside(args, kwargs)
        call = as_call(args, kwargs)
        if torch.compiler.is_exporting() and any(map(private.is_fake, call.tensors)):
            return self._exported(call)
        if not call.autocast:
            return self._answer(call)
        # The capture holds the model's casts. Any more would round variances to float16.
        with private.no_autocast():
            return self._answer(call)

    def _answer(self, call: Call) -> Any:
        if (run := self._ready(call)) is not None:
            return run(call.tensors)
        with stage("running the first call"):
            return self._made_ready(call)(call.tensors)

    def _compiled_from_outside(self, args: Any, kwargs: Any) -> Any:
        entry = self.cache.traced[_traced_entry(id(self), *structure.as_constants((args, kwargs)))]
        inputs = structure.leaves((args, dict(sorted(kwargs.items()))))
        tensors = [part for x in inputs for part in ((x.mean, x.var) if isinstance(x, Moments) else (x,))]
        with torch.autocast(tensors[0].device.type, enabled=False):
            return entry.portable(tensors)

    def _exported(self, call: Call) -> Any:
        def find() -> Run:
            blanks = [torch.empty([*map(private.hint, x.shape)], device="meta") for x in call.tensors]
            for entry in entries:
                if entry.program.accepts(blanks) and not entry.is_stale():
                    return entry.program.portable
            raise CaptureError(
                "A model cannot be captured during an export. Call the module once on such inputs first, or "
                "give transform example_inputs."
            )

        entries = self._entries(call)
        with ExitStack() as regions:
            for kind, _ in call.autocast:
                regions.enter_context(torch.autocast(kind, enabled=False))
            return _untraced(find)(call.tensors)

    def prepared(self, call: Call) -> Run:
        return self._ready(call) or self._made_ready(call)

    def _ready(self, call: Call) -> Run | None:
        cache = self.cache
        if (found := cache.by_shapes.get(_with_shapes(call))) is None or found[0].is_stale():
            return None
        cache.latest = found[0].program
        return found[1]

    def _made_ready(self, call: Call) -> Run:
        cache = self.cache
        with stage("capturing the model"), capturing():
            entry = self._entry(call)
            cache.latest = entry.program
            if len(cache.by_shapes) >= _MOST_REMEMBERED_SHAPES:
                cache.by_shapes.clear()
            run = entry.program.for_shapes(call.tensors)
            cache.by_shapes[_with_shapes(call)] = entry, run
        return run

    def _entries(self, call: Call) -> list[_Entry]:
        return self.cache.by_signature.setdefault(signature(call), [])

    def _entry(self, call: Call) -> _Entry:
        entries = self._entries(call)
        entries[:] = [entry for entry in entries if not entry.is_stale()]
        found = next((entry for entry in entries if entry.program.accepts(call.tensors)), None)
        if found is None:
            found = self._captured(call, self.varying(call, [entry.shapes for entry in entries]))
            entries.append(found)
        return found

    def _captured(self, call: Call, varying: list[set[int]]) -> _Entry:
        model = plain(self.source)
        require_module(model)

        def captured_with(modes: Modes, call: Call, few_rows: Call | None = None) -> Captured:
            return capture(model, modes, call, varying, self.select, Rates(self.rates), few_rows)

        options, tuning = getattr(self, "options", None), getattr(self, "tuning", None)
        with under_autocast(call.autocast):
            tried = affordable(model, call, options, tuning, captured_with)
            modes = self.modes(tried)
        captured = captured_with(modes, call, None if tried is call else tried)
        frozen = self.snapshot is not None
        if frozen:
            # What derives from the weights is cached, so it can carry no gradient.
            for table, name in captured.slots:
                table[name] = table[name].detach() if table[name].requires_grad else table[name]
        # Inductor takes no sparse tensors.
        dense = all(x.layout == torch.strided for x in captured.examples)
        compiles = dense and self.compiles
        program = self.build(captured, call, modes, compiles)
        settings = self.select, self.rates
        watch = Watch(captured.rehearsal, captured.observation, settings, captured.constants, frozen)
        return _Entry(program, watch, [x.shape for x in call.tensors])

    @property
    def source(self) -> nn.Module:
        return self.model if self.snapshot is None else self.snapshot

    def modes(self, call: Call) -> Modes:
        args, kwargs = call.arguments(call.tensors, lambda mean, _: mean)
        return modes_for(self.source, args, parted(select_keywords(self.select), kwargs)[0])

    def varying(self, call: Call, seen: Sequence[Sequence[torch.Size]]) -> list[set[int]]:
        """The batch and the sequence length. Fixed sizes plan better, so others vary only once `seen` to."""

        def varies(place: int, x: Tensor, axis: int) -> bool:
            is_length = axis == 0 or (x.ndim <= 3 and (axis < x.ndim - 1 or not x.is_floating_point()))
            return is_length or any(shapes[place][axis] != x.shape[axis] for shapes in seen)

        return [{a for a in range(x.ndim) if varies(place, x, a)} for place, x in enumerate(call.tensors)]

    def train(self, mode: bool = True) -> Self:
        """Changes nothing: the noise is always on, and all else is in eval mode."""
        return self


@torch.compiler.assume_constant_result
def _traced_entry(identity: int, *arguments: Any) -> int:
    net: CapturingModule = private.found_by_id(identity)
    # Each thread has its own. Dynamo guards on it.
    autocast = current_autocast()

    def find() -> int:
        with stage("capturing the model"), capturing():
            entry = net._entry(as_call(*structure.from_constants(*arguments))._replace(autocast=autocast))
            entry.portable, net.cache.latest = entry.program.portable, entry.program
        net.cache.traced.append(entry)
        return len(net.cache.traced) - 1

    place = _untraced(find)
    watch = net.cache.traced[place].watch
    private.guard_this_trace(lambda: watch.is_still() or not _untraced(watch.changed), "the capture applies")
    return place


def _untraced(function: Callable[[], Any]) -> Any:
    """Runs it in another thread, where the outer trace neither sees it nor gets in its way."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@contextmanager
def capturing() -> Iterator[None]:
    with _CAPTURING, torch.inference_mode(False), private.any_batch_size(), ExitStack() as after:
        # Tracing makes many objects that all stay alive, and the collector would walk them again and again.
        after.enter_context(no_collection())
        # It would look for NaN in fake tensors.
        after.enter_context(torch.autograd.set_detect_anomaly(False))
        # Only the user's own code runs under it.
        after.enter_context(under_autocast(()))
        yield


def signature(call: Call) -> Any:
    """Calls that differ in this never share a capture."""
    return call.template, call.uncertain, call.autocast, *[(x.dtype, x.device, x.ndim) for x in call.tensors]


def _with_shapes(call: Call) -> Any:
    return call.template, call.uncertain, call.autocast, *[(x.dtype, x.device, x.shape) for x in call.tensors]


def as_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    if not kwargs and all(type(x) is Tensor for x in args):
        return Call(structure.positional(len(args)), (False,) * len(args), args, current_autocast())
    inputs, template = structure.split((args, dict(sorted(kwargs.items()))), "input")
    tensors: list[Tensor] = []
    for x in inputs:
        if isinstance(x, Moments) and not x.is_independent:
            raise CaptureError(
                "This input's entries are correlated, and an input is taken as independent. Transform the "
                "two models as one, or pass avp_fx.Moments(x.mean, x.var) to declare the entries independent."
            )
        tensors += [x.mean, x.var] if isinstance(x, Moments) else [x]
    return Call(template, tuple(isinstance(x, Moments) for x in inputs), tensors, current_autocast())
