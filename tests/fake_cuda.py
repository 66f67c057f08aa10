"""Stands in for `torch.cuda` on a CPU, with graphs that behave as CUDA's do.

A capture notes each operator with the very tensors that it read and wrote, and leaves rubbish in them. A
replay runs those operators on that memory again, and no Python besides.
"""

from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Graph(TorchDispatchMode):
    def __init__(self, cuda):
        super().__init__()
        self.cuda, self.steps = cuda, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if self.cuda.failure is not None and op == torch.ops.aten.addmm.default:
            raise self.cuda.failure
        if op == torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = op(*args, **kwargs or {})
        read = {x.untyped_storage().data_ptr() for x in tensors(args)}
        fresh = [x.untyped_storage().data_ptr() not in read for x in tensors(result)]
        if any(fresh) or op._schema.is_mutable:
            # Addresses and strides, whatever becomes of the tensor objects.
            step = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, tensors(result)))
            self.steps.append((op, *step, fresh))
        return result

    def made(self):
        return [x for *_, results, fresh in self.steps for x, new in zip(results, fresh, strict=True) if new]

    def replay(self):
        self.cuda.replays += 1
        for op, args, kwargs, results, fresh in self.steps:
            for old, new, is_own in zip(results, tensors(op(*args, **kwargs)), fresh, strict=True):
                if is_own:
                    old.copy_(new)


def tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


class Stream:
    def wait_stream(self, other):
        pass

    def wait_event(self, event):
        pass


class Event:
    def __init__(self, cuda):
        self.cuda = cuda

    def record(self, stream):
        self.replays = self.cuda.replays

    def synchronize(self):
        self.cuda.waits += 1

    def query(self):
        return not self.cuda.is_busy

    def elapsed_time(self, end):
        assert not self.cuda.is_busy
        return 1000 * (self.cuda.replay_seconds if end.replays > self.replays else self.cuda.eager_seconds)


class FakeCuda:
    def __init__(self):
        self.recordings = self.replays = self.waits = 0
        self.eager_seconds = self.replay_seconds = 0.0
        self.bytes_a_graph, self.capability = 1000, (9, 0)
        self.is_busy, self.failure, self.capturing = False, None, None

    def Stream(self, device):
        return Stream()

    def Event(self, enable_timing=False):
        return Event(self)

    def CUDAGraph(self):
        return Graph(self)

    current_stream = Stream

    def device(self, device):
        return nullcontext()

    stream = device

    def graph_pool_handle(self):
        return 0, 0

    def get_device_capability(self, device):
        return self.capability

    def is_current_stream_capturing(self):
        return self.capturing is not None

    def memory_reserved(self, device):
        return self.bytes_a_graph * bool(self.capturing.steps)

    @contextmanager
    def graph(self, graph, pool=None, stream=None, capture_error_mode="global"):
        assert self.capturing is None
        self.capturing = graph
        try:
            with torch.random.fork_rng(devices=[]), graph:
                yield
        finally:
            self.capturing = None
        self.recordings += len(graph.steps) > 1
        for x in graph.made():
            x.fill_(torch.nan if x.is_floating_point() else 0)
