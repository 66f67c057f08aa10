"""One recorded call, and the bounded room that all the recordings on a device share."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from avp_fx.core import private
from avp_fx.core.free_memory import free_memory
from avp_fx.core.private import pytree
from avp_fx.runtime.cuda_graphs import CudaGraphs, Recording, total_bytes

_MOST_REPLAYS = 64
# Of the device's memory, for all the replays together; and of what is free, for a new one.
_SHARE_OF_TOTAL, _SHARE_OF_FREE = 1 / 4, 1 / 2


class Replay:
    """Reads the weights where they were, and the inputs from its own `buffers`."""

    def __init__(self, recording: Recording, buffers: Sequence[Tensor], reads: Any) -> None:
        """`reads` is whatever else must stay alive for it."""
        self._replay, self._buffers, self._reads = recording.replay, buffers, reads
        outputs, self._spec = pytree.tree_flatten(recording.results)
        self._copiers = list(map(_copier, outputs))

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        private.copy_each(self._buffers, inputs)
        self._replay()
        return pytree.tree_unflatten([copy() for copy in self._copiers], self._spec)


def _copier(x: Any) -> Callable[[], Any]:
    if not isinstance(x, Tensor):
        return lambda: x
    if 0 not in x.stride():
        return x.clone
    # What is broadcast stays so: it may be large.
    stored = x[tuple(slice(None if stride else 1) for stride in x.stride())]
    return lambda: stored.clone().expand(x.shape)


def copied_out(results: Any) -> Any:
    return pytree.tree_map(lambda x: _copier(x)(), results)


@dataclass(eq=False)
class Slot:
    """Calls that one recording can serve. Times are ticks of the room's clock."""

    size: int
    """In bytes: an estimate, until it has been recorded."""
    since: int
    """When it began to count its `calls`."""
    used: int = 0
    calls: int = 0
    patience: int = 16
    """How many calls it takes before it may ask for the place of those that had none meanwhile."""
    replay: Replay | None = None
    seconds: float | None = None
    timings: int = 0

    def use(self, replay: Replay | None) -> None:
        self.replay, self.calls, self.seconds, self.timings = replay, 0, None, 0


class Room:
    """The replays of one device. It does not keep them alive, and is used under its `lock`.

    Evicting the least recently used would record on every call when more shapes cycle than there is room
    for. So a replay gives way only to a shape that has been called many times since its own last call.
    """

    def __init__(self, device: torch.device, total: int) -> None:
        self.graphs, self.lock, self.clock = CudaGraphs(device), threading.RLock(), count()
        self._device, self._limit, self._slots = device, total * _SHARE_OF_TOTAL, WeakSet[Slot]()

    def makes_way_for(self, slot: Slot) -> bool:
        """Whether it may be recorded now."""
        is_due = slot.calls >= slot.patience
        # Asking how much is free takes longer than a small call.
        if slot.calls != 2 and not is_due:
            return False
        idle = sorted((x for x in self._slots if is_due and x.used < slot.since), key=lambda x: x.used)
        slot.calls = 0 if is_due else slot.calls
        free = free_memory(self._device)[0]
        for number in range(len(idle) + 1):
            if self._fits(slot, idle[:number]) and slot.size <= _SHARE_OF_FREE * free:
                for other in idle[:number]:
                    other.patience *= 2
                self.evict(idle[:number])
                return True
        return False

    def admit(self, slot: Slot, replay: Replay, size: int) -> None:
        """It may have turned out larger than its estimate."""
        slot.size = size
        if self._fits(slot, ()):
            slot.use(replay)
            self._slots.add(slot)

    def evict(self, slots: Sequence[Slot] | None = None) -> bool:
        """These, or all. Returns whether there were any."""
        held = [slot for slot in (self._slots if slots is None else slots) if slot.replay is not None]
        if held:
            self.graphs.wait()
        for slot in held:
            slot.use(None)
            self._slots.discard(slot)
        return bool(held)

    def _fits(self, slot: Slot, without: Sequence[Slot]) -> bool:
        sizes = [slot.size, *(x.size for x in self._slots if x not in without)]
        return len(sizes) <= _MOST_REPLAYS and sum(sizes) <= self._limit


@cache
def room_of(device: torch.device) -> Room | None:
    """None where calls cannot be recorded."""
    return Room(device, total) if (total := total_bytes(device)) else None
