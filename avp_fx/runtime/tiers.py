"""On a GPU, a graph answers at once and gets faster with use.

It starts eagerly. A shape that recurs is recorded, and then replayed. Once Inductor would have saved as much
time as it takes, the graph is compiled, and that is replayed in turn. If the calls then stop, they have cost
at most about twice what was needed, as in the problem of renting or buying skis.
"""

import logging
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, cached_property, partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from avp_fx.core import private
from avp_fx.core.probes import held_columns
from avp_fx.passes.analysis.recordable import is_recordable
from avp_fx.runtime.compiling import Run, compile_seconds
from avp_fx.runtime.cuda_graphs import Action, Reading
from avp_fx.runtime.replay import Replay, Room, Slot, copied_out, room_of

log = logging.getLogger("avp_fx.runtime")

# The share of a call's time that Inductor saves, beyond the seconds that the Python around it takes anyway.
_GAIN, _HOST_SECONDS = 0.5, 1e-4
# A slot's later calls are counted at the least of so many timings.
_TIMINGS = 3
_MOST_SLOTS = 1024
_PLAIN = {Tensor, nn.Parameter}
_requires_grad = attrgetter("requires_grad")


class Way(NamedTuple):
    run: Run
    peak: int
    """In bytes."""


Ways = Callable[[bool], Way]
"""For one set of sizes: the eager way, or the compiled one."""


def tiered(
    module: fx.GraphModule,
    weights: int,
    device: torch.device | None,
    compiles: bool | None,
    draws: bool = False,
    replays: bool = True,
) -> Callable[[Ways], Run]:
    """For a graph whose first arguments are so many `weights`. Without a GPU, it has only one tier."""
    if device is None or (room := room_of(device)) is None:
        return lambda ways: ways(bool(compiles)).run
    return _Tiers(module, weights, room, compiles, draws, replays and is_recordable(module, device)).serving


class _Tiers:
    def __init__(
        self, module: fx.GraphModule, weights: int, room: Room, asked: bool | None, draws: bool, replays: bool
    ) -> None:
        self._module, self._weights, self._room, self._asked = module, weights, room, bool(asked)
        self._compiled, self._is_deciding = self._asked, asked is None
        self._is_recordable, self._unrecordable = replays, set[bool]()
        # While one thread records, PyTorch lets no other draw random numbers.
        self._drawing: Any = room.lock if draws else nullcontext()
        self._slots: dict[Any, Slot] = {}
        self._readings: deque[tuple[Slot | None, Reading]] = deque()
        self._saved, self._is_warm = 0.0, False

    def serving(self, ways: Ways) -> Run:
        ways = cache(ways)
        ways(self._asked)  # which refuses sizes that will not fit
        return partial(self._call, ways)

    def _call(self, ways: Ways, *tensors: Tensor) -> Any:
        if self._needs_each_operator(tensors):
            return ways(self._asked).run(*tensors)
        if self._is_deciding:
            self._decide()
        compiled = self._compiled
        try:
            return self._with_any_memory(ways, compiled, tensors)
        except Exception as error:
            if self._asked or not compiled:
                raise
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
        # If the call itself is at fault, this raises too.
        results = self._with_any_memory(ways, False, tensors)
        self._switch(compiled=False)
        warnings.warn(f"Compiling failed, so avp_fx goes on without Inductor. {reason}", stacklevel=2)
        return results

    def _needs_each_operator(self, tensors: Sequence[Tensor]) -> bool:
        return (
            (torch.is_grad_enabled() and any(map(_requires_grad, tensors)))
            or not _PLAIN.issuperset(map(type, tensors))
            or private.is_intercepted()
            or self._room.graphs.is_capturing()
        )

    def _with_any_memory(self, ways: Ways, compiled: bool, tensors: Sequence[Tensor]) -> Any:
        try:
            return self._answer(ways(compiled), compiled, tensors)
        except torch.OutOfMemoryError:
            with self._room.lock:
                if not self._room.evict():
                    raise
        return self._directly(ways(compiled).run, tensors)

    def _answer(self, way: Way, compiled: bool, tensors: Sequence[Tensor]) -> Any:
        slot, room = None, self._room
        if self._is_recordable and compiled not in self._unrecordable:
            inputs = [x for x in tensors[self._weights :] if type(x) is Tensor]
            key = self._key(compiled, tensors)
            with room.lock:
                slot = self._slot(key, way.peak)
                if slot.replay is not None:
                    return self._counted(slot, partial(room.graphs.in_turn, partial(slot.replay, inputs)))
                if room.makes_way_for(slot):
                    self._forget_other_weights(key, slot.since)
                    return self._recording(slot, way.run, compiled, tensors)
        return self._counted(slot, partial(self._directly, way.run, tensors))

    def _key(self, compiled: bool, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        """All that a recording fixes. The weights' types and shapes are those of the capture."""
        inputs = tensors[self._weights :]
        # The backend passes the weights as inputs.
        weights = [*tensors[: self._weights], *(x for x in inputs if type(x) is not Tensor)]
        places = (*map(Tensor.data_ptr, weights), *map(Tensor.stride, weights))
        return places, compiled, private.kernel_settings(), *[(type(x), x.shape, x.stride()) for x in inputs]

    def _slot(self, key: Any, size: int) -> Slot:
        now = next(self._room.clock)
        if (slot := self._slots.get(key)) is None:
            if len(self._slots) >= _MOST_SLOTS:
                self._slots = {key: x for key, x in self._slots.items() if x.replay is not None}
            slot = self._slots[key] = Slot(size, now)
        slot.since = slot.since if slot.calls else now
        slot.used, slot.calls = now, slot.calls + 1
        return slot

    def _forget_other_weights(self, key: tuple[Any, ...], since: int) -> None:
        """Unless they are still in use, they have been replaced."""
        self._room.evict([x for other, x in self._slots.items() if other[0] != key[0] and x.used < since])

    def _own_copies(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Every tier sees the same kind of input, so it picks the same kernels, and is compiled only once."""
        inputs = (x.clone() if type(x) is Tensor else x for x in tensors[self._weights :])
        return [*tensors[: self._weights], *inputs]

    def _directly(self, run: Run, tensors: Sequence[Tensor]) -> Any:
        with self._drawing, torch.inference_mode(False), torch.no_grad():
            return run(*(self._own_copies(tensors) if self._is_recordable else tensors))

    @torch.inference_mode(False)
    @torch.no_grad()
    def _recording(self, slot: Slot, run: Run, compiled: bool, tensors: Sequence[Tensor]) -> Any:
        """Answers with the warm-up, so that a seed gives the same samples whether or not a call records."""
        given, graphs = self._own_copies(tensors), self._room.graphs
        with held_columns() as columns:
            results = copied_out(graphs.warmed_up(partial(run, *given)))
            try:
                recording = graphs.recorded(partial(run, *given))
            except torch.OutOfMemoryError:
                slot.patience *= 2
                return results
            except Exception as error:
                log.info("This graph will not be replayed, as recording it failed: %s", error)
                self._unrecordable.add(compiled)
                return results
        buffers = [x for x in given[self._weights :] if type(x) is Tensor]
        size = recording.size + sum(x.nbytes for x in (*buffers, *columns.values()))
        self._room.admit(slot, Replay(recording, buffers, (run, columns)), size)
        return results

    def _counted(self, slot: Slot | None, action: Action) -> Any:
        """Notes what Inductor would have saved. Replays count at their own time, which has no launches."""
        if not self._is_deciding:
            return action()
        if slot is not None and slot.timings >= _TIMINGS and slot.seconds is not None:
            self._saved += _saving(slot.seconds)
            return action()
        results, reading = self._room.graphs.timed(action)
        # The very first call also loads the kernels.
        if self._is_warm:
            self._readings.append((slot, reading))
        self._is_warm = True
        return results

    def _decide(self) -> None:
        if self._readings:
            with self._room.lock:
                while self._readings and (seconds := self._readings[0][1]()) is not None:
                    self._saved += _saving(seconds)
                    if (slot := self._readings.popleft()[0]) is not None:
                        slot.seconds, slot.timings = min(seconds, slot.seconds or seconds), slot.timings + 1
        if self._saved >= self._price:
            self._switch(compiled=self._room.graphs.can_compile())

    @cached_property
    def _price(self) -> float:
        return compile_seconds(self._module)

    def _switch(self, compiled: bool) -> None:
        """For good."""
        with self._room.lock:
            if compiled != self._compiled:
                self._room.evict(list(self._slots.values()))
                self._slots = {}
            self._compiled, self._is_deciding = compiled, False
            self._readings.clear()


def _saving(seconds: float) -> float:
    return _GAIN * max(0.0, seconds - _HOST_SECONDS)
