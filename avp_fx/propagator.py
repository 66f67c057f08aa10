"""One capture, taken through the passes, and ready to run."""

import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx

from avp_fx import private
from avp_fx.covariance.probes import COLUMNS, signed_columns
from avp_fx.covariance.subspace import gram_schmidt
from avp_fx.errors import DroppedCorrelationWarning
from avp_fx.modes import Modes
from avp_fx.options import Options
from avp_fx.passes.batches import whole
from avp_fx.passes.capture import Captured
from avp_fx.passes.cost import largest_fixed, work
from avp_fx.passes.dependence import Dependence
from avp_fx.passes.editing import is_random, origin_name, site_name, value, whereabouts
from avp_fx.passes.explain import Plan, exactness, explain
from avp_fx.passes.fold import fold_constants
from avp_fx.passes.narrow import narrow
from avp_fx.passes.outputs import Output, find_endings
from avp_fx.passes.plan import plan
from avp_fx.passes.prefix import fixed_part
from avp_fx.passes.propagate import Analysis, Propagation
from avp_fx.passes.rewrite import rewrite
from avp_fx.passes.simplify import simplify
from avp_fx.passes.steps import bind_rules
from avp_fx.private import pytree
from avp_fx.result import Moments
from avp_fx.runner import Runner, require_memory

_SPELLED_OUT: dict[Any, Any] = {COLUMNS: signed_columns, torch.ops.aten.linalg_qr.default: gram_schmidt}
_ADVICE = {
    "full": 'cov="lowrank" never stores a dense covariance.',
    "other": "Lower the rank, pass smaller inputs, or use select= to ask for fewer outputs.",
}


def analyse(module: fx.GraphModule, options: Options) -> Analysis:
    """Changes `module`."""
    graph = module.graph
    dtypes = [example.dtype for example in value(graph.output_node().args[0])]
    endings = find_endings(graph, detach=options.method == "moments")
    simplify(graph, options.method)
    results: Any = graph.output_node().args[0]
    facts = Dependence(bind_rules(graph, options.method), list(filter(is_random, results)))
    outputs = [Output(*parts) for parts in zip(results, dtypes, endings, strict=True)]
    return Analysis(fixed_part(module), facts, plan(graph, facts, options), options, outputs)


class Propagator:
    def __init__(
        self, captured: Captured, modes: Modes, options: Options, compiles: bool, frozen: bool
    ) -> None:
        """`frozen`: the weights never change, so what derives from them is worked out now."""
        self._captured, self._modes, self._compiles, self._frozen = captured, modes, compiles, frozen
        self._forward_work = max(1, sum(map(work, captured.module.graph.nodes)))
        self._analysis = analysis = analyse(captured.module, options)
        self._device = value(analysis.facts.nodes[0]).device
        self._advice = _ADVICE.get(options.cov, _ADVICE["other"])
        self._rewritten = rewrite(analysis)
        self._narrowed = (
            analysis.schedule.coarse and private.has_bfloat16(self._device) and not self._is_exact()
        )
        self.random = [is_random(output.node) for output in analysis.outputs]
        self.accepts = private.shape_guard(captured.inputs)

    def _is_exact(self) -> bool:
        exact = exactness(self._analysis)
        return all(exact[n] for n in self._analysis.facts.outputs)

    @cached_property
    def plan(self) -> Plan:
        cost = sum(map(work, narrow(self._rewritten.module, False).graph.nodes)) / self._forward_work
        return explain(self._analysis, cost, self._modes.rejected, self._narrowed)

    def warn_of_dropped_correlations(self) -> bool:
        facts, breaks = self._analysis.facts, self._analysis.schedule.breaks
        if self._analysis.options.cov != "diag" or not any(breaks):
            return False
        node = facts.nodes[breaks.index(True)]
        message = (
            f'cov="diag" drops correlations, first at {origin_name(node)} {whereabouts(node)}. '
            'The deviations may be several times too small; the default, cov="auto", keeps them.'
        )
        warnings.warn(message, DroppedCorrelationWarning, stacklevel=2)
        return True

    def _lowered(self, narrowed: bool) -> fx.GraphModule:
        module = narrow(self._rewritten.module, narrowed)
        return fold_constants(module, dict(enumerate(self._captured.weights())) if self._frozen else None)

    @cached_property
    def _runner(self) -> Runner:
        return Runner(self._lowered(self._narrowed), self._device, self._compiles, self._advice)

    def for_shapes(self, tensors: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], Any]:
        symbols = self._captured.symbols(tensors)
        if "_runner" not in vars(self):
            # Folding builds constants such as an identity matrix, whose size no batch changes.
            require_memory(largest_fixed(self._rewritten.module.graph), self._device, self._advice)
        return self._wrapped(self._runner.for_sizes(symbols))

    @cached_property
    def portable(self) -> Callable[[Sequence[Tensor]], Any]:
        """For an outer export or compile: one graph, in the model's own precision."""
        module = self._lowered(narrowed=False)
        for node in module.graph.nodes:
            node.target = _SPELLED_OUT.get(node.target, node.target)
        return self._wrapped(private.forward_of(whole(module)))

    def _wrapped(self, run: Callable[..., Sequence[Tensor]]) -> Callable[[Sequence[Tensor]], Any]:
        weights = (lambda: ()) if self._frozen else self._captured.weights
        results, output = self._rewritten.results, self._captured.output
        return lambda tensors: output.filled(pytree.tree_unflatten(run(*weights(), *tensors), results))

    def attribute(self, tensors: Sequence[Tensor]) -> dict[str, float]:
        facts = self._analysis.facts
        names = {n: site_name(facts.nodes[n]) for n, step in enumerate(facts.steps) if step.kind == "noise"}
        alone = dict.fromkeys(names.values(), 0.0)
        with torch.no_grad():
            fixed = self._analysis.prefix.module(*self._captured.weights(), *tensors)
            for name in alone:
                results = Propagation(self._analysis, fixed, {n for n in names if names[n] != name}).results()
                alone[name] = sum(
                    float(result.var.sum()) for result in results if isinstance(result, Moments)
                )
        total = sum(alone.values())
        return {name: var / total if total else 0.0 for name, var in alone.items()}
