"""Every call of CUDA's own that replaying and timing need. What to record, and when, is decided elsewhere."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import cuda

from avp_fx.core import private
from avp_fx.core.collecting import no_collection

Action = Callable[[], Any]
Reading = Callable[[], float | None]
"""The seconds that something took on the device, or None while it is still running. It never waits."""


def total_bytes(device: torch.device) -> int:
    """0 for any other kind of device, and for the device of a fake tensor where there is no GPU."""
    is_real = device.type == "cuda" and cuda.is_available()
    return cuda.get_device_properties(device).total_memory if is_real else 0


class Recording(NamedTuple):
    replay: Action
    results: Any
    """In the memory that each replay writes to."""
    size: int


class CudaGraphs:
    """Of one device. Only one thread at a time may record or replay."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._side, self._capture, self._done = cuda.Stream(device), cuda.Stream(device), cuda.Event()

    def is_capturing(self) -> bool:
        return cuda.is_current_stream_capturing()

    def can_compile(self) -> bool:
        return private.has_triton() and cuda.get_device_capability(self._device)[0] >= 7

    def warmed_up(self, action: Action) -> Any:
        """Runs it for real, so that libraries have set themselves up before a recording."""
        current = cuda.current_stream(self._device)
        self._side.wait_stream(current)
        try:
            with cuda.device(self._device), cuda.stream(self._side):
                return action()
        finally:
            current.wait_stream(self._side)

    def recorded(self, action: Action) -> Recording:
        """None of its kernels run."""
        # The collector might destroy another graph, which a capture does not survive.
        with no_collection():
            self._start_afresh()
            try:
                return self._captured(action)
            except BaseException:
                with suppress(Exception):
                    self._start_afresh()
                raise

    def _start_afresh(self) -> None:
        """Records a trifle, and destroys it.

        Where destroying a graph frees the cuBLAS workspace of its stream, that happens now. The next graph
        then has one in its own pool, and survives the eviction of the others. This also tells the random
        generator that a failed capture is over.
        """
        self._captured(lambda: torch.zeros(1, device=self._device))

    def _captured(self, action: Action) -> Recording:
        # A capture that fails does not put the stream back itself.
        with cuda.device(self._device), cuda.stream(self._capture):
            graph, pool = cuda.CUDAGraph(), cuda.graph_pool_handle()
            try:
                with cuda.graph(graph, pool, self._capture, capture_error_mode="thread_local"):
                    before = cuda.memory_reserved(self._device)
                    results = action()
                    size = cuda.memory_reserved(self._device) - before
            except BaseException:
                private.end_allocating_to(pool, self._device)
                raise
        return Recording(graph.replay, results, max(0, size))

    def in_turn(self, action: Action) -> Any:
        """After the last replay, which may have come from another stream."""
        with cuda.device(self._device):
            stream = cuda.current_stream(self._device)
            stream.wait_event(self._done)
            try:
                return action()
            finally:
                self._done.record(stream)

    def wait(self) -> None:
        """Until no replay is running."""
        self._done.synchronize()

    def timed(self, action: Action) -> tuple[Any, Reading]:
        stream = cuda.current_stream(self._device)
        start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
        start.record(stream)
        results = action()
        end.record(stream)
        return results, lambda: start.elapsed_time(end) / 1000 if end.query() else None
