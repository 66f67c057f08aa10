"""The "avp" backend of `torch.compile`. Dynamo's graph goes through the same pipeline as any model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from avp_fx.api.transformed import Transformed
from avp_fx.core import private
from avp_fx.core.errors import AvpError, CaptureError, OptionError
from avp_fx.core.options import Options
from avp_fx.core.structure import split
from avp_fx.passes.capture.export import Call
from avp_fx.passes.capture.modes import Modes, is_switched_off
from avp_fx.passes.editing import copied, source_line
from avp_fx.results.result import Moments
from avp_fx.runtime.noisy_view import all_noise_is_on

_USAGE = 'torch.compile(avp_fx.stochastic(model), backend="avp")'


class Uncertain(Tensor):
    """Carries `Moments` where Dynamo needs a tensor. Every operator raises, as it would lose the variance."""

    moments: Moments

    @staticmethod
    def __new__(cls, moments: Moments) -> "Uncertain":
        self = private.wrapper_tensor(cls, moments.mean)
        self.moments = moments
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        raise AvpError(
            f'{func} was applied to an output of the "avp" backend, which would lose its variance. '
            "Read the output with avp_fx.moments(output). If this is inside the model, remove the graph "
            "break before it."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Uncertain({self.moments!r})"


def moments(output: Any) -> Any:
    """What a model compiled with `backend="avp"` returned, with a `Moments` for each floating tensor."""
    tensors, template = split(output, "output")
    if not any(isinstance(x, Uncertain | Moments) for x in tensors):
        raise AvpError(
            f"This output carries no variance. Either it is not from {_USAGE}, or Dynamo reached its limit "
            "of recompilations and ran the model eagerly. avp_fx.transform(model) has no such limit."
        )
    return template.filled(x.moments if isinstance(x, Uncertain) else Moments.of(x) for x in tensors)


class _Graph(nn.Module):
    """Dynamo's graph, made to read its sizes off its tensors, and to take its floats as floats."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__()
        self.graph_module = copied(module)
        graph = self.graph_module.graph
        inputs = graph.find_nodes(op="placeholder")
        examples = {node: node.meta["example_value"] for node in inputs}
        tensors = {node: x for node, x in examples.items() if isinstance(x, Tensor)}
        sizes = {private.expression(n): (t, a) for t, x in tensors.items() for a, n in enumerate(x.shape)}
        self.taken, self.floats, self.state = [], set(), set()
        for place, (node, x) in enumerate(examples.items()):
            if isinstance(x, torch.SymInt) and private.expression(x) in sizes:
                with graph.inserting_after(inputs[-1]):
                    node.replace_all_uses_with(graph.call_method("size", sizes[private.expression(x)]))
                continue
            self.taken.append(place)
            if private.is_wrapped_float(module.graph.find_nodes(op="placeholder")[place]):
                self.floats.add(place)
                for user in list(node.users):
                    user.replace_all_uses_with(node)
                    graph.erase_node(user)
        for place, node in enumerate(inputs):
            if place not in self.taken:
                graph.erase_node(node)
        kept = (inputs[place] for place in self.taken if place not in self.floats)
        fixed = [private.is_module_state(node) for node in kept if node in tensors]
        self.state = {place for place, is_state in enumerate(fixed) if is_state}
        self.graph_module.recompile()

    def forward(self, *values: Any) -> Any:
        # A trace of this run then keeps each node's source line.
        with fx.traceback.preserve_node_meta():
            return fx.Interpreter(self.graph_module).run(*values)


class _FromDynamo(Transformed):
    model: _Graph

    def modes(self, call: Call) -> Modes:
        return Modes(frozenset())

    def varying(self, call: Call, seen: Sequence[Sequence[torch.Size]]) -> list[set[int]]:
        varying = super().varying(call, seen)
        return [set() if place in self.model.state else axes for place, axes in enumerate(varying)]


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Sequence[Any]]:
    """`options` are `cov`, `rank`, `method`, `verify` and `compile`, which here defaults to True."""
    try:
        inductor = _inductor_settings(mode)
        settings = dict(options or {})
        compiles = settings.pop("compile", True)
        if unknown := set(settings) - {field.name for field in fields(Options)}:
            raise OptionError(
                f'The "avp" backend has no option {sorted(unknown)}. '
                "It takes cov, rank, method, verify and compile."
            )
        _require_whole_and_noisy(module)
        net = _FromDynamo(_Graph(module), Options(**settings), compiles, None, None)
    except AvpError as error:
        # Dynamo would wrap what is raised here, so the call raises it.
        return partial(_raise, error)
    graph = net.model

    def run(*values: Any) -> list[Any]:
        results = net(*(values[at].item() if at in graph.floats else values[at] for at in graph.taken))
        varying = iter(net.cache.latest.random)
        return [_carrier(x, next(varying)) if isinstance(x, Tensor | Moments) else x for x in results]

    return private.with_inductor_settings(inductor, run) if inductor else run


def _inductor_settings(mode: str | None) -> dict[str, Any]:
    """Those of the mode, but for Inductor's own CUDA graphs: on CUDA, every mode has our replay."""
    modes = private.inductor_modes()
    if (settings := modes.get(mode or "default")) is None:
        raise OptionError(f"mode={mode!r} is unknown. Choose one of {tuple(modes)}.")
    return {name: setting for name, setting in settings.items() if name != "triton.cudagraphs"}


def _carrier(result: Any, varies: bool) -> Tensor:
    # A fixed result may be one that the model keeps for itself, so it stays a plain tensor.
    return result if isinstance(result, Tensor) else Uncertain(result) if varies else result.mean


def _raise(error: AvpError, *_: Any) -> NoReturn:
    raise error


def _require_whole_and_noisy(module: fx.GraphModule) -> None:
    if (reason := private.graph_break(module)) is not None:
        raise CaptureError(
            f"The model has a graph break ({source_line(reason)}), and variance cannot cross one. Remove the "
            "break, or use avp_fx.transform(model), which traces more Python than Dynamo does."
        )
    if any(node.target is all_noise_is_on for node in module.graph.nodes):
        return
    for node in module.graph.nodes:
        line = source_line(node.meta.get("stack_trace") or "")
        if is_switched_off(node.target, node.args, node.kwargs):
            raise CaptureError(
                f"Dropout is switched off ({line}), and the backend sees only noise that is on. Use {_USAGE}."
            )
        has_statistics = node.target is F.batch_norm and node.args[1] is not None
        if has_statistics and (*node.args[5:], node.kwargs.get("training"))[0]:
            raise CaptureError(
                f"BatchNorm is in train mode ({line}), so the rows of a batch affect each other. "
                f"Use {_USAGE}."
            )
