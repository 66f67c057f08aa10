"""Accepts a plan, replaces it by a stronger one, or raises."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from avp_fx.core.errors import AccuracyError
from avp_fx.core.private import pytree
from avp_fx.estimators.fitted import Fitted
from avp_fx.estimators.interface import Design
from avp_fx.passes.pipeline import Compilation, run_passes
from avp_fx.passes.plan.planner import Decision, forward_only, stronger
from avp_fx.runtime.runner import Runner
from avp_fx.runtime.verification.departure import first_departure
from avp_fx.runtime.verification.discrepancy import Discrepancy, Limits
from avp_fx.runtime.verification.trial import LEAST_SAMPLES_TO_REFUSE, Sample, Trial

# Beyond the first, a stronger plan is looked for. Beyond the second, a plan is refused. That leaves room for
# the samples' own error below what is promised: a factor of 1.5, and 0.75 deviations.
GOOD, TOLERABLE = Limits(1.3, 0.5), Limits(1.42, 0.7)
# One row's error scatters about the model's, so the limits grow by this over the squared number of rows.
_LONE_ROW_SLACK = 0.9
_MOST_ROWS, _USUAL_SAMPLES = 32, 32
_LEAST_SAMPLES, _MOST_SAMPLES = 4, 2048
# Sampling may take this many multiply-adds for each random node, and this share of the first call's own work.
_WORK_FOR_A_NODE, _SHARE_OF_THE_CALL = 2**26, 1 / 8
# So many multiply-adds go unnoticed beside a capture.
_CHEAP_WORK = 2**32
# The Python around an operator, in multiply-adds. Rows that are sampled together share it.
_OPERATOR_WORK = 2**19
# A plan that looks wrong is worth this many times the usual effort.
_SUSPECT_EFFORT = 32


@torch.no_grad()
def verified(
    state: Compilation, sample: Sample, tensors: Sequence[Tensor], results: Any
) -> Compilation | None:
    """The plan to use; None if these inputs show nothing. `results` are the present plan's, if at hand."""
    row_work = state.forward.per_row(state.facts.row_count)
    rows = int(_allowance(state) / (row_work * _USUAL_SAMPLES))
    with suppress(RuntimeError, IndexError, ValueError, AssertionError):
        # A few rows alone may be no valid input, as where another input holds their numbers.
        trial = Trial(state, sample, tensors, min(max(2, rows), _MOST_ROWS))
        ours = _propagated(state, trial) if results is None else trial.moments(results, of_call=True)
        trial.draw(_first_samples(state, trial))
        looks_right = all(one.share(_limits(GOOD, trial), 0.5) <= 1 for one in trial.discrepancies(ours))
        if looks_right and _passes(state, trial, ours):
            return state if trial.has_varied else None
        if not trial.is_whole and _rows_are_apart(state, trial, ours):
            return _judged(state, trial, ours)
    trial = Trial(state, sample, tensors, None)
    return _judged(state, trial, _propagated(state, trial) if results is None else trial.moments(results))


def _judged(state: Compilation, trial: Trial, ours: Sequence[Any]) -> Compilation | None:
    if not _passes(state, trial, ours):
        return _replacement(state, trial, ours)
    return state if trial.has_varied else None


def _first_samples(state: Compilation, trial: Trial) -> int:
    """More follow while the answer is in doubt."""
    cheap = min(max(_USUAL_SAMPLES / 2, _CHEAP_WORK / _sample_work(state, trial)), 2 * _USUAL_SAMPLES)
    return int(max(_LEAST_SAMPLES, min(cheap, _affordable_samples(state, trial))))


def _allowance(state: Compilation) -> float:
    call = state.decision.design.cost * state.forward.per_row(1)
    return len(state.facts.nodes) * _WORK_FOR_A_NODE + _SHARE_OF_THE_CALL * call


def _sample_work(state: Compilation, trial: Trial) -> float:
    forward = state.forward
    return max(1, trial.share * forward.arithmetic + trial.is_whole * forward.kernels * _OPERATOR_WORK)


def _affordable_samples(state: Compilation, trial: Trial) -> float:
    return _allowance(state) / _sample_work(state, trial)


def _limits(limits: Limits, trial: Trial) -> Limits:
    return limits.widened(1 + _LONE_ROW_SLACK / trial.rows**2)


def _propagated(state: Compilation, trial: Trial, copies: int = 1) -> list[Any]:
    tensors = trial.copies(copies)
    run = Runner(state, compiles=False).for_sizes(state.captured.symbols(tensors))
    flat = run(*(() if state.frozen else state.captured.weights()), *tensors)
    return trial.moments(pytree.tree_unflatten(flat, state.results), copies=copies)


def _untraced(state: Compilation, trial: Trial, design: Design) -> list[Any]:
    """For one small call, this is many times quicker than lowering the design."""
    fixed = state.prefix.module(*state.captured.weights(), *trial.copies(1))
    return trial.moments(state.propagation._replace(design=design).results(fixed))


def _rows_are_apart(state: Compilation, trial: Trial, ours: Sequence[Any]) -> bool:
    """The part of the model before any noise may mix them, and then copies of a few are no guide."""
    if not trial.takes(2):
        return False
    pairs = [pair for pair in zip(ours, _propagated(state, trial, copies=2), strict=True) if pair[0]]
    apart = (
        ((mean - again).square() > 0.1 * var + 1e-6 * mean.square()) for (mean, var), (again, _) in pairs
    )
    return not any(x.float().mean() > 0.05 for x in apart)


def _passes(state: Compilation, trial: Trial, ours: Sequence[Any]) -> bool:
    """Draws more samples for as long as the answer is in doubt, and worth their cost."""
    limits, usual = _limits(GOOD, trial), _affordable_samples(state, trial)
    most = min(_MOST_SAMPLES, max(LEAST_SAMPLES_TO_REFUSE, _SUSPECT_EFFORT * usual))
    trial.draw(_first_samples(state, trial))
    while True:
        found = trial.discrepancies(ours)

        def exceeds(doubt: float, found: Sequence[Discrepancy] = found) -> bool:
            return any(one.share(limits, doubt) > 1 for one in found)

        if not exceeds(-2) or (2 * trial.count > usual and not exceeds(0.5)):
            return True
        if 2 * trial.count > most:
            return not exceeds(2)
        trial.draw(2 * trial.count)


def _replacement(state: Compilation, trial: Trial, ours: Sequence[Any]) -> Compilation:
    good, tolerable = _limits(GOOD, trial), _limits(TOLERABLE, trial)

    def worst(moments: Sequence[Any]) -> Discrepancy:
        return max(trial.discrepancies(moments), key=lambda one: one.share(tolerable, doubt=1))

    first = state.decision.design
    tried = {first: worst(ours)}
    if first.uses(Fitted):
        why = f"which disagreed with {trial.count:,} samples: {tried[first]}"
        notes = (f"The untuned plan replaces the tuned one, {why}.",)
        return _lowered(state, state.untuned._replace(notes=notes), bfloat16=True)
    for design in stronger(first, trial.rows):
        tried[design] = worst(_untraced(state, trial, design))
        if tried[design].share(good, doubt=-1) < 0.6:
            break
    # A dearer plan must be clearly better than a cheaper one.
    best = min(tried, key=lambda design: max(0.5, tried[design].share(good)) * design.cost**0.1)
    if tried[best].share(tolerable, doubt=2) > 1:
        best = min(tried, key=lambda design: tried[design].share(tolerable, doubt=2))
    chosen = state
    if best is not first and tried[best].share(tolerable, doubt=2) <= 1:
        note = (
            f"A stronger plan replaces the first, which disagreed with {trial.count:,} samples: "
            f"{tried[first]}. With this one, {tried[best]}."
        )
        # So far it has run untraced, and in float32.
        chosen = _lowered(state, state.decision.replaced(best, note), bfloat16=False)
        tried[best] = worst(_propagated(chosen, trial))
    if tried[best].share(tolerable, doubt=2) > 1:
        place = trial.discrepancies(ours).index(tried[first])
        count = min(trial.count, 256)
        raise AccuracyError(
            f"The propagated moments of {f'output {place}' if len(ours) > 1 else 'the output'} disagree with "
            f"{trial.count:,} samples of the model: {tried[first]}. "
            + (f"Of {len(tried) - 1} stronger plans, none agrees. " if len(tried) > 1 else "")
            + first_departure(state, forward_only(first, trial.rows), trial.tensors, count, good)
            + "\nUse avp_fx.monte_carlo(model), which samples. verify=False returns these moments unchecked."
        )
    return chosen


def _lowered(state: Compilation, decision: Decision, bfloat16: bool) -> Compilation:
    state = copy.copy(state)
    state.decision, state.bfloat16 = decision, bfloat16
    return run_passes(state, start="rewrite")
