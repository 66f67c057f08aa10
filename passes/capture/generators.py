"""Tells noise from draws that are the same in every run, because the model seeds their generator."""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from avp_fx.core import bytecode, private
from avp_fx.core.errors import CaptureError
from avp_fx.core.private import pytree
from avp_fx.passes import editing
from avp_fx.passes.capture.eager import (
    advance_foreign,
    default_generators,
    generators_kept,
    is_draw,
    is_same,
    name_of,
)
from avp_fx.passes.capture.observing import Observation, Rehearsal, state_of

_SHAPED = {
    "rand",
    "randn",
    "randint",
    "uniform",
    "exponential",
    "log_normal",
    "cauchy",
    "geometric",
    "random",
}
_FOREIGN = {"random", "default_rng", "standard_normal", "normal", "gauss", "uniform", "binomial", "choice"}
_FOREIGN |= {"rand", "randn", "randint", "integers", "permutation", "shuffle", "laplace", "beta", "rvs"}


def seeded_states(rehearsal: Rehearsal, observation: Observation) -> frozenset[bytes]:
    """The states from which a generator draws a constant. Raises for noise that no graph can hold."""
    _require_torchs_generators(rehearsal, observation)
    _require_fresh_draws(rehearsal, observation)
    if not observation.draws:
        return frozenset()
    # A seed that is set late in one run holds for the start of the next.
    draws = Observation(rehearsal.clone(), rehearsal.function, runs=3).draws
    last = {draw.state for draw in draws if draw.run == 2}
    constant = [draw for draw in draws if draw.run == 1 and draw.state in last]
    if dropout := next((draw for draw in constant if draw.is_dropout), None):
        raise CaptureError(
            f"The model seeds PyTorch's generator before its dropout ({dropout.line}), so every run drops "
            "the same entries. Seed outside the model, or give seeded draws a torch.Generator of their own."
        )
    return frozenset(draw.state for draw in constant)


def _require_fresh_draws(rehearsal: Rehearsal, observation: Observation) -> None:
    """A draw that the model keeps from its first call is a constant, whose value is not yet known."""
    if not observation.may_keep_a_draw:
        return
    first, second = Observation(rehearsal.clone(), rehearsal.function, runs=2).noisy_lines
    if once := first - second:
        raise CaptureError(
            f"The model draws random numbers in its first call only ({next(iter(once))}), so they are no "
            "noise. Call the model once yourself to fix their values, or have it draw them in every call."
        )


def _require_torchs_generators(rehearsal: Rehearsal, observation: Observation) -> None:
    """A number from a generator of Python's or NumPy's would be captured as a constant."""
    own = (code for code in observation.code if bytecode.is_users(code.co_filename))
    code = next((code for code in own if _FOREIGN & bytecode.names(code).read), None)
    if code is None:
        return
    with generators_kept():
        advance_foreign()
        again = rehearsal.observed()
    if again.draws == observation.draws and not all(map(is_same, observation.output, again.output)):
        raise CaptureError(
            f"{code.co_name} ({code.co_filename}:{code.co_firstlineno}) draws noise from Python's or NumPy's "
            "generator, which capture cannot see. Draw it with torch.rand or torch.randn."
        )


def require_open_draws(module: fx.GraphModule, observation: Observation) -> None:
    """A custom operator that draws, and that export keeps whole, would pass for a fixed function."""
    kept = {str(editing.family(node)) for node in module.graph.nodes}
    for name, line in observation.opaque_draws.items():
        if name in kept:
            raise CaptureError(
                f"The operator {name} ({line}) draws noise inside, where capture cannot see it. Draw it "
                "outside and pass it in. avp_fx.stochastic(model) samples the model as it is."
            )


class SeededDraws(TorchFunctionMode):
    """Makes the draws from `seeded` states as constants, and all others from PyTorch's own stream."""

    def __init__(self, seeded: Container[bytes]) -> None:
        super().__init__()
        self._seeded = seeded

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or not is_draw(func):
            return func(*args, **kwargs)
        given = kwargs.get("generator")
        with private.untraced():
            generators = [given] if given else default_generators()
            is_constant = any(state_of(generator) in self._seeded for generator in generators)
        if not is_constant:
            return func(*args, **{name: x for name, x in kwargs.items() if name != "generator"})
        return _constant(func, args, kwargs) if torch.compiler.is_exporting() else func(*args, **kwargs)


def _constant(func: Any, args: Any, kwargs: Any) -> Tensor:
    """The real draw, in the midst of an export. Its sizes are fixed from then on."""
    is_in_place = func.__name__.split(".")[0].endswith("_")
    tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    if len(tensors) > (is_in_place or name_of(func) in _SHAPED):
        raise CaptureError(
            f"{name_of(func)} draws from a generator that the model seeds, so it is no noise, and it takes a "
            "tensor, so it is no constant either. Draw torch.rand or torch.randn from that generator, and "
            "compute the rest from it."
        )

    def real(x: Any) -> Any:
        if isinstance(x, Tensor):
            return torch.empty(real(x.shape), dtype=x.dtype, device=x.device)
        if isinstance(x, tuple | list):
            return tuple(map(real, x))
        return int(x) if isinstance(x, torch.SymInt) else x

    with private.untraced():
        drawn = func(*real(args), **{name: real(x) for name, x in kwargs.items()})
    return tensors[0].copy_(drawn) if is_in_place else drawn.clone()
