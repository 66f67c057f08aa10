"""One run of the user's model that leaves no trace, to learn what it takes and what it returns."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from avp_fx.core.cloning import Clone
from avp_fx.core.private import TorchDispatchMode, pytree
from avp_fx.passes.capture.modes import find_modes


class _Finished(BaseException):
    pass


def on_a_clone(model: nn.Module, function: Callable[[nn.Module], Any]) -> Any:
    """The function of a clone with buffers of its own, with dropout at its mean and the generators kept."""

    def first_trial(clone: Clone) -> None:
        raise _Finished(function(clone.root))

    try:
        find_modes(model, first_trial, {})
    except _Finished as finished:
        return finished.args[0]


class _IndexOnHost(TorchDispatchMode):
    """An index out of range raises on a CPU. On a GPU, it would spoil the device for the whole process."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(word in op.__name__ for word in ("index", "embedding", "gather", "scatter", "nll_loss")):
            copies, options = pytree.tree_map_only(Tensor, lambda x: x.to("cpu", copy=True), (args, kwargs))
            op(*copies, **options or {})
        return op(*args, **kwargs or {})


def indices_checked(*devices: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if all(device.type == "cpu" for device in devices) else _IndexOnHost()


def plain_outputs(model: nn.Module, args: Any, kwargs: Any) -> list[Tensor]:
    """The floating-point outputs without noise. The arguments may be wrong, and then the model raises."""
    args, kwargs = pytree.tree_map_only(Tensor, Tensor.clone, (args, kwargs))

    def run(clone: nn.Module) -> Any:
        with indices_checked(*(weight.device for weight in clone.parameters())):
            return clone(*args, **kwargs)

    found = (x for x in pytree.tree_leaves(on_a_clone(model, run)) if isinstance(x, Tensor))
    return [x for x in found if x.is_floating_point()]
