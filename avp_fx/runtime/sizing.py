"""Rehearses the first call on large inputs with fake tensors, so that a refusal comes before they are used.

A capture runs the model several times before there is a plan whose memory could be counted.
"""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from avp_fx.core import private
from avp_fx.core.errors import PlanTooLargeError
from avp_fx.core.free_memory import free_memory
from avp_fx.core.options import Options
from avp_fx.core.private import pytree
from avp_fx.passes.analysis.memory import SMALL, require_memory
from avp_fx.passes.capture.export import Call, Captured
from avp_fx.passes.capture.modes import Modes
from avp_fx.passes.lower.batches import axis_of, batch_of
from avp_fx.passes.pipeline import PASSES, Compilation
from avp_fx.results.tuning import Tuning
from avp_fx.runtime.plain_run import on_a_clone
from avp_fx.runtime.runner import Runner

# Planning takes as long as a capture, so it is left out where a plan this many times the size of a forward
# pass would fit. Each column of a given rank adds a few.
_MOST_GROWTH, _GROWTH_BY_RANK = 64, 4
# The trials keep a few outputs, and kernels take memory of their own.
_TRIAL_MARGIN = 3
# A rehearsal takes as long as an export, so it is left out where so many times the guess would fit.
_DOUBT_OF_A_GUESS = 16
_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def affordable(
    model: nn.Module,
    call: Call,
    options: Options | None,
    tuning: Tuning | None,
    capture: Callable[[Modes, Call], Captured],
) -> Call:
    """The call to run the model's trials on: `call`, or a few of its rows. Raises if `call` will not fit."""
    if not _may_be_large(model, call):
        return call
    mode = private.FakeTensorMode(allow_non_fake_inputs=True)
    with mode:
        blanks = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in call.tensors]
    blank, device = call._replace(tensors=blanks), call.tensors[0].device
    peak, training = on_a_clone(model, lambda clone: _dry_run(clone, blank, mode))
    free = free_memory(device)[0]
    growth = max(_MOST_GROWTH, _GROWTH_BY_RANK * ((options and options.rank) or 0))
    if peak <= SMALL or (peak * growth <= free and (options is None or options.cov != "full")):
        return call
    # Export copies the inputs.
    require_memory(sum(x.nbytes for x in blanks), device, options)
    axes = None
    if options is not None:
        try:
            axes = _planned(capture(Modes(training, forced=True), blank), blank, options, tuning)
        except PlanTooLargeError:
            raise
        except Exception:
            pass  # With the right modes the capture may succeed. If not, it says why.
    if axes is None or peak * _TRIAL_MARGIN <= free:
        require_memory(peak, device, options)
        return call
    rows = (x if axis is None else x.narrow(axis, 0, 2) for x, axis in zip(call.tensors, axes, strict=True))
    few = call._replace(tensors=list(rows))
    share = min(part.numel() / max(1, x.numel()) for part, x in zip(few.tensors, call.tensors, strict=True))
    require_memory(int(peak * share), device, options)
    return few


def _may_be_large(model: nn.Module, call: Call) -> bool:
    """By a generous guess: each entry of the input grows to the widest weight, or attends to all others."""
    if not call.tensors or any(x.layout != torch.strided for x in call.tensors):
        return False
    weights = [weight for weight in model.parameters() if not nn.parameter.is_lazy(weight)]
    widest = max((size for x in (*weights, *call.tensors) for size in x.shape), default=1)
    guess = 16 * widest * sum(x.numel() for x in call.tensors)
    return guess > SMALL and guess * _DOUBT_OF_A_GUESS > free_memory(call.tensors[0].device)[0]


def _planned(
    captured: Captured, call: Call, options: Options, tuning: Tuning | None
) -> list[int | None] | None:
    """Raises if the plan will not fit. Returns the row axis of each input, if the rows can be taken apart."""
    state = Compilation(captured, captured.module, options, frozen=False, tuning=tuning)
    for name, run in PASSES:
        if name != "fold":  # which computes real constants
            with private.no_autocast():
                run(state)
    state.module.graph.eliminate_dead_code()
    Runner(state, compiles=False).for_sizes(captured.symbols(call.tensors))
    batch = batch_of(state.module)
    return None if batch is None else [axis_of(batch, x) for x in captured.inputs]


def _dry_run(clone: nn.Module, blank: Call, mode: Any) -> tuple[int, frozenset[type]]:
    """The most bytes that a forward pass holds at once, and the classes that are in train mode."""
    # A model that reads a value stops there, and what it took until then is a lower bound.
    with suppress(Exception), private.quiet_fakes(), (meter := _Meter(mode)):
        args, kwargs = blank.arguments([x.clone() for x in blank.tensors], lambda mean, _: mean)
        clone(*args, **kwargs)
    return meter.peak, frozenset(type(module) for module in clone.modules() if module.training)


class _Meter(private.TorchDispatchMode):
    """Counts the fake tensors that are alive.

    Small tensors that no input reaches stay real: the model may keep them, as in a cache of masks.
    """

    def __init__(self, mode: Any) -> None:
        super().__init__()
        self._mode, self._alive, self.peak = mode, dict[int, int](), 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        is_real = not any(map(private.is_fake, given))
        if is_real and (op.is_view or private.schema(op).is_mutable or _READS.intersection(op.tags)):
            return op(*args, **kwargs or {})
        with self._mode:
            result = op(*args, **kwargs or {})
        made = [x for x in pytree.tree_leaves(result) if isinstance(x, Tensor)]
        if is_real and sum(x.nbytes for x in made) <= SMALL:
            return op(*args, **kwargs or {})
        for storage in () if op.is_view else (x.untyped_storage() for x in made):
            if id(storage) not in self._alive:
                self._alive[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._alive.pop, id(storage))
        self.peak = max(self.peak, sum(self._alive.values()))
        return result
