"""One capture, taken through the passes, and ready to run."""

import copy
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx

from avp_fx.core import private
from avp_fx.core.errors import DroppedCorrelationWarning
from avp_fx.core.private import pytree
from avp_fx.core.probes import COLUMNS, signed_columns
from avp_fx.estimators.subspace import gram_schmidt
from avp_fx.passes.analysis.cost import total_work
from avp_fx.passes.capture.modes import Modes
from avp_fx.passes.editing import is_random, origin_name, site_name, whereabouts
from avp_fx.passes.pipeline import Compilation, run_passes
from avp_fx.passes.plan.explain import explain
from avp_fx.results.plan import Plan
from avp_fx.results.result import Moments
from avp_fx.runtime.runner import Runner

_SPELLED_OUT: dict[Any, Any] = {COLUMNS: signed_columns, torch.ops.aten.linalg_qr.default: gram_schmidt}


class Propagator:
    def __init__(self, state: Compilation, modes: Modes, compiles: bool) -> None:
        self.state, self._modes = run_passes(state), modes
        self._runner = Runner(state, compiles)
        self.random = list(map(is_random, state.prefix.outputs))
        self.accepts = private.shape_guard(state.captured.inputs)

    @cached_property
    def plan(self) -> Plan:
        state, rows = self.state, self.state.facts.row_count
        rejected = self._modes.rejected.items()
        notes = [f"{name} stays in eval mode, because in train mode {why}." for name, why in rejected]
        if state.bfloat16:
            notes.append("Sketches, sweeps and the variances of large products are computed in bfloat16.")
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

    def for_shapes(self, tensors: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], Any]:
        return self._wrapped(self._runner.for_sizes(self.state.captured.symbols(tensors)))

    @cached_property
    def portable(self) -> Callable[[Sequence[Tensor]], Any]:
        """For an outer export or compile: one graph, in the model's own precision."""
        module = self._unrounded()
        for node in module.graph.nodes:
            node.target = _SPELLED_OUT.get(node.target, node.target)
        return self._wrapped(private.forward_of(module))

    def _unrounded(self) -> fx.GraphModule:
        state = copy.copy(self.state)
        state.bfloat16 = False
        return run_passes(state, start="narrow").module

    def _wrapped(self, run: Callable[..., Sequence[Tensor]]) -> Callable[[Sequence[Tensor]], Any]:
        weights = (lambda: ()) if self.state.frozen else self.state.captured.weights
        results, output = self.state.results, self.state.captured.output
        return lambda tensors: output.filled(pytree.tree_unflatten(run(*weights(), *tensors), results))

    @torch.no_grad()
    def attribute(self, tensors: Sequence[Tensor]) -> dict[str, float]:
        facts, propagation = self.state.facts, self.state.propagation
        names = {n: site_name(facts.nodes[n]) for n, step in enumerate(facts.steps) if step.kind == "noise"}
        fixed, alone = propagation.prefix.module(*self.state.captured.weights(), *tensors), {}
        for name in dict.fromkeys(names.values()):
            results = propagation.results(fixed, muted={n for n in names if names[n] != name})
            alone[name] = sum(float(result.var.sum()) for result in results if isinstance(result, Moments))
        total = sum(alone.values())
        return {name: var / total if total else 0.0 for name, var in alone.items()}
