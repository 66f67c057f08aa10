"""A view of a model with all of its noise on, and everything else in eval mode."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from avp_fx.core import private
from avp_fx.core.cloning import Clone, cloned, unwrapped
from avp_fx.core.errors import CaptureError, OptionError
from avp_fx.core.private import pytree
from avp_fx.core.storage import Stored
from avp_fx.core.structure import as_constants, from_constants
from avp_fx.passes.capture.eager import on_copies
from avp_fx.passes.capture.modes import ForcedDropout, Modes, find_modes
from avp_fx.passes.capture.observing import Rehearsal
from avp_fx.runtime.watching import Watch


class Stochastic(Stored, private.Findable):
    """Shares the weights of `model`, and leaves its flags alone. One call is one sample."""

    def __init__(self, model: nn.Module, modes: Mapping[type, bool]) -> None:
        super().__init__()
        self.model, self.overrides = model, dict(modes)
        self._found: dict[Any, tuple[Watch, Modes]] = {}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._traced(args, kwargs)
        modes = self._modes(args, kwargs)
        with modes.forcing():
            return Clone(self.model, modes.training)(*args, **kwargs)

    def _traced(self, args: Any, kwargs: Any) -> Any:
        # Dynamo only simulates these writes, and guards on the model itself, so the graph is never stale.
        with private.error_on_graph_break(True):
            forced, *flags = _flags(id(self), *as_constants((args, kwargs)))
            modules = list(self.model.modules())
            before = [module.training for module in modules]
            all_noise_is_on()
            for module, flag in zip(modules, flags, strict=True):
                module.training = flag
            with ForcedDropout() if forced else nullcontext():
                output = self.model(*args, **kwargs)
            for module, flag in zip(modules, before, strict=True):
                module.training = flag
        return output

    def _modes(self, args: Any, kwargs: Any) -> Modes:
        leaves, spec = pytree.tree_flatten((args, kwargs))
        kinds = (
            Tensor if isinstance(x, Tensor) else x if isinstance(x, bool | str | None) else type(x)
            for x in leaves
        )
        key = spec, tuple(kinds)
        if any(map(private.is_fake, leaves)):
            return self._found[key][1] if key in self._found else self._modes_in_a_trace(args, kwargs)
        if key not in self._found or self._found[key][0].changed():
            modes = modes_for(self, args, kwargs)
            inputs = pytree.tree_map_only(Tensor, lambda x: x.detach().clone(), (args, kwargs))
            rehearsal = Rehearsal(plain(self), modes.training, on_copies(*inputs))
            self._found[key] = Watch(rehearsal, rehearsal.observed()), modes
        return self._found[key][1]

    def _modes_in_a_trace(self, args: Any, kwargs: Any) -> Modes:
        modes = modes_for(self, args, kwargs)
        if modes.rejected:
            raise CaptureError(
                f"The noise of {', '.join(modes.rejected)} cannot be found during a trace. Give transform "
                "the model without the stochastic view inside it, or call the view before you export it."
            )
        return modes

    def train(self, mode: bool = True) -> "Stochastic":
        return self

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_found": {}}


@torch.compiler.allow_in_graph
def all_noise_is_on() -> Tensor:
    """Marks Dynamo's graph for the backend."""
    return torch.empty(0)


@torch.compiler.assume_constant_result
def _flags(identity: int, *call: Any) -> tuple[bool, ...]:
    view = private.found_by_id(identity)
    if any(isinstance(module, nn.RNNBase) for module in view.modules()):
        private.allow_rnn_in_this_trace()
    modes = modes_for(view, *from_constants(*call))
    return modes.forced, *(type(module) in modes.training for module in view.model.modules())


def modes_for(model: nn.Module, args: Any, kwargs: Any) -> Modes:
    overrides = model.overrides if isinstance(model, Stochastic) else {}
    return find_modes(plain(model), on_copies(args, kwargs), overrides)


def plain(model: nn.Module) -> nn.Module:
    model = unwrapped(model)
    return plain(model.model) if isinstance(model, Stochastic) else model


def require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise OptionError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    for name, module in model.named_modules():
        where = f"The submodule {name!r}" if name else "The model"
        if isinstance(module, torch.jit.ScriptModule):
            raise CaptureError(
                f"{where} is TorchScript, which hides its dropout. Pass the original Python module."
            )
        if ".quantized" in type(module).__module__:
            raise CaptureError(f"{where} is quantised, and has no derivative. Pass the floating-point model.")


def sharing_view(model: nn.Module) -> nn.Module:
    """A tree with modules, flags and hooks of its own, and the model's own tables of weights."""
    require_module(model)
    view, originals = cloned(plain(model))
    for clone, original in originals.items():
        private.share_weights(clone, original)
        clone.training = original.training
    return view
