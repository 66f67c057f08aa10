"""One capture, taken through the passes, and ready to run."""

import copy
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx

from avp_fx.core import private
from avp_fx.core.errors import AccuracyError, DroppedCorrelationWarning
from avp_fx.core.leading import ORTHONORMAL, gram_schmidt
from avp_fx.core.numerics import TINY
from avp_fx.core.private import pytree
from avp_fx.core.probes import COLUMNS, signed_columns
from avp_fx.core.progress import stage
from avp_fx.estimators.fitted import Fitted
from avp_fx.passes.analysis.cost import total_work
from avp_fx.passes.capture.export import Call, Captured
from avp_fx.passes.capture.modes import Modes
from avp_fx.passes.editing import copied, is_random, origin_name, site_name, whereabouts
from avp_fx.passes.pipeline import Compilation, run_passes
from avp_fx.passes.plan.explain import explain
from avp_fx.passes.precisions import described_precision
from avp_fx.results.plan import Plan
from avp_fx.results.result import Moments
from avp_fx.results.tuning import Tuning
from avp_fx.runtime.capturing_module import capturing
from avp_fx.runtime.runner import Runner
from avp_fx.runtime.verification.trial import Sample
from avp_fx.runtime.verification.verdict import verified

_SPELLED_OUT: dict[Any, Any] = {COLUMNS: signed_columns, ORTHONORMAL: gram_schmidt}


# Inputs on which nothing varies, such as zeros or NaN, leave verification to so many later calls.
_MOST_IDLE_TRIALS = 4
Run = Callable[[Sequence[Tensor]], Any]


class Propagator:
    def __init__(
        self, state: Compilation, call: Call, modes: Modes, compiles: bool | None, has_rates: bool
    ) -> None:
        self._modes, self._compiles = modes, compiles
        # The user's own code knows nothing of `rates`.
        self._sample = _graph_sampler(state.captured) if has_rates else state.captured.sample
        self._adopt(run_passes(state))
        self.random = list(map(is_random, state.prefix.outputs))
        has_values = not any(
            x.is_meta or private.is_fake(x) for x in (*call.tensors, *state.captured.weights())
        )
        self._unverified = call.tensors if state.options.verifies and has_values else None
        self._refusal, self._idle_trials = "", 0

    def _adopt(self, state: Compilation) -> None:
        self.state, self._runner = state, Runner(state, self._compiles, recurs=True)
        self.accepts = private.shape_guard(state.captured.inputs)
        vars(self).pop("plan", None)

    def retune(self, tuning: Tuning, tensors: Sequence[Tensor]) -> None:
        """For a capture that `tuning` was fitted on, such as with these tensors."""
        state = copy.copy(self.state)
        state.tuning = tuning
        if tuning.recipe is None:
            self.state = state
            vars(self).pop("plan", None)
            return
        state.bfloat16 = True
        with capturing():
            self._adopt(run_passes(state, start="apply the tuning"))
        self._unverified = tensors if state.options.verifies else None

    def verify(self, tensors: Sequence[Tensor] | None = None, results: Any = None) -> None:
        """Once: on a call and its results, or else on the call that was captured."""
        with capturing():
            if self._unverified is not None:
                self._settle(self._unverified if tensors is None else tensors, results)
        if self._refusal:
            raise AccuracyError(self._refusal)

    def _settle(self, tensors: Sequence[Tensor], results: Any) -> None:
        state: Compilation | None = self.state
        try:
            with stage("checking the plan against samples"), private.no_autocast():
                state = verified(self.state, self._sample, tensors, results)
        except AccuracyError as error:
            self._refusal = str(error)
        if state is not None and state is not self.state:
            self._adopt(state)
            if state.decision.design is state.untuned.design:
                self._settle(tensors, None)
                return
        self._idle_trials += state is None
        if state is not None or self._idle_trials == _MOST_IDLE_TRIALS:
            self._unverified = None

    @cached_property
    def plan(self) -> Plan:
        state, rows = self.state, self.state.facts.row_count
        rejected = self._modes.rejected.items()
        notes = [*(state.tuning.described() if state.tuning else ()), *state.decision.notes]
        notes += [f"{name} stays in eval mode, because in train mode {why}." for name, why in rejected]
        notes += described_precision(state.facts.nodes, state.module.graph, state.bfloat16)
        endings = dict.fromkeys(ending.kind for ending in state.endings if ending and ending.detached)
        notes += [f"The final {kind} is integrated over its logits' Gaussian." for kind in endings]
        cost = total_work(self._unrounded().graph.nodes).per_row(rows) / state.forward.per_row(rows)
        return explain(state.facts, state.decision, cost, state.is_exact and not endings, notes)

    def warn_of_dropped_correlations(self) -> bool:
        nodes = zip(self.state.facts.nodes, self.state.decision.design.graph.nodes, strict=True)
        node = next((node for node, facts in nodes if facts.breaks_diagonal), None)
        if self.state.options.cov != "diag" or node is None:
            return False
        message = (
            f'cov="diag" drops correlations, first at {origin_name(node)} {whereabouts(node)}. '
            'The deviations may be several times too small; the default, cov="auto", keeps them.'
        )
        warnings.warn(message, DroppedCorrelationWarning, stacklevel=2)
        return True

    def for_shapes(self, tensors: Sequence[Tensor]) -> Run:
        state, symbols = self.state, self.state.captured.symbols(tensors)
        results_of = self._wrapped(self._runner.for_sizes(symbols))
        if self._unverified is None and not self._refusal:
            return lambda tensors: state.captured.output.filled(results_of(tensors))
        settled: list[Run] = []

        def first(tensors: Sequence[Tensor]) -> Any:
            if settled:
                return settled[0](tensors)
            results = results_of(tensors)
            self.verify(tensors, results)
            if self._unverified is None:
                settled.append(self.for_shapes(tensors))
            return state.captured.output.filled(results) if state is self.state else settled[0](tensors)

        return first

    @cached_property
    def portable(self) -> Run:
        """For an outer export or compile: one graph, in the model's own precision."""
        self.verify()
        module, output = self._unrounded(), self.state.captured.output
        for node in module.graph.nodes:
            node.target = _SPELLED_OUT.get(node.target, node.target)
            if node.target == torch.ops.aten.add.Tensor and node.args[1] == TINY:
                node.target = _off_zero
        results_of = self._wrapped(private.forward_of(module))
        return lambda tensors: output.filled(results_of(tensors))

    def _unrounded(self) -> fx.GraphModule:
        state = copy.copy(self.state)
        state.bfloat16 = False
        return run_passes(state, start="narrow").module

    def _wrapped(self, run: Callable[..., Sequence[Tensor]]) -> Run:
        weights = (lambda: ()) if self.state.frozen else self.state.captured.weights
        results = self.state.results
        return lambda tensors: pytree.tree_unflatten(run(*weights(), *tensors), results)

    @torch.no_grad()
    def attribute(self, tensors: Sequence[Tensor]) -> dict[str, float]:
        self.verify(tensors)
        facts, propagation = self.state.facts, self.state.propagation
        if propagation.design.uses(Fitted):  # whose constants hold for all the noise together
            propagation = propagation._replace(design=self.state.untuned.design)
        names = {n: site_name(facts.nodes[n]) for n, step in enumerate(facts.steps) if step.kind == "noise"}
        fixed, alone = propagation.prefix.module(*self.state.captured.weights(), *tensors), {}
        for name in dict.fromkeys(names.values()):
            results = propagation.results(fixed, muted={n for n in names if names[n] != name})
            alone[name] = sum(float(result.var.sum()) for result in results if isinstance(result, Moments))
        total = sum(alone.values())
        return {name: var / total if total else 0.0 for name, var in alone.items()}


def _off_zero(x: Tensor, tiny: float) -> Tensor:
    """x + tiny, which ONNX's optimiser would take for x."""
    return x.masked_fill(x == 0, tiny)


def _graph_sampler(captured: Captured) -> Sample:
    """Of the graph as it is before the passes change it."""
    module = copied(captured.module)
    return lambda tensors: private.forward_of(module)(*captured.weights(), *tensors)
