"""Captures and lowers a model for a GPU that is not there. It needs a CUDA build of PyTorch."""

from contextlib import contextmanager
from graphlib import TopologicalSorter
from unittest.mock import patch

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import avp_fx
from avp_fx.core import probes
from avp_fx.passes import pipeline
from avp_fx.passes.capture.eager import EagerRun

_FAKES = FakeTensorMode(allow_non_fake_inputs=True)
_WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@contextmanager
def on_the_gpu():
    with _FAKES, torch.device("cuda"), torch.no_grad():
        yield


def _backward(outputs, gradients, _retain, _create, inputs, *_, **__):
    """In place of autograd's engine, which asks the driver for its streams."""
    readers = {x.grad_fn: [] for x in outputs if x.grad_fn}
    sums, unseen = {}, list(readers)
    while unseen:
        for earlier, _ in (node := unseen.pop()).next_functions:
            unseen += [earlier] * (earlier is not None and earlier not in readers)
            readers.setdefault(earlier, []).append(node)

    def add(node, place, gradient):
        if node is not None and gradient is not None:
            wanted = node._input_metadata[place]
            gradient = gradient.sum_to_size(wanted.shape).to(wanted.dtype)
            sums[node, place] = sums[node, place] + gradient if (node, place) in sums else gradient

    for x, gradient in zip(outputs, gradients, strict=True):
        add(x.grad_fn, x.output_nr, gradient)
    found = {id(x): gradient for x, gradient in zip(outputs, gradients, strict=True)}
    with torch.no_grad():
        for node in filter(None, TopologicalSorter(readers).static_order()):
            given = [sums.get((node, place)) for place in range(len(node._input_metadata))]
            if hasattr(node, "variable"):
                found[id(node.variable)] = given[0]
                continue
            results = node(*given)
            results = results if isinstance(results, tuple) else (results,)
            for edge, gradient in zip(node.next_functions, results, strict=True):
                add(*edge, gradient)
    return tuple(found.get(id(x)) for x in inputs)


def _with_fakes(function):
    def faked(*args, **kwargs):
        # The Python dispatcher keeps a recurrent layer from cuDNN.
        with _FAKES, enable_python_dispatcher():
            return function(*args, **kwargs)

    return faked


def lowered(model, x, **options):
    """The graph that would run. Only what would reach the driver is replaced."""
    with (
        patch("torch.cuda.get_device_capability", lambda *_: (9, 0)),
        patch("torch.autograd._engine_run_backward", _backward),
        patch.object(EagerRun, "run", _with_fakes(EagerRun.run)),
        patch.object(pipeline, "fold_constants", _with_fakes(pipeline.fold_constants)),
        patch.object(
            probes, "_constant_points", lambda n, d, on, dtype: torch.empty(n, d, device=on, dtype=dtype)
        ),
        torch.no_grad(),
    ):
        net = avp_fx.transform(model, compile=False, example_inputs=x, **options)
    return net.cache.latest.state.module.graph


def _faults(op, values):
    """What would make the device wait, or could not run on every GPU."""
    tensors = [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]
    found = {f"{op} has {x.dtype} on {x.device}" for x in tensors if x.is_cpu or x.dtype == torch.float64}
    if _WAITS & set(getattr(op, "tags", ())) and op != torch.ops.aten.index.Tensor:
        found.add(f"{op} waits")
    if "cudnn" in str(op) or "_thnn_fused" in str(op):
        found.add(f"{op} is one device's own")
    return found


def faults(graph):
    return {fault for node in graph.nodes for fault in _faults(node.target, node.meta.get("val"))}


class Watched(TorchDispatchMode):
    """The same, of the operators that run."""

    def __init__(self):
        super().__init__()
        self.faults = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.faults |= _faults(op, (args, result))
        return result
