"""`transform`: runs the passes in order, and wraps the result as a module."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from avp_fx import private
from avp_fx.modes import Modes
from avp_fx.options import Cov, Method, Options
from avp_fx.passes.capture import Captured
from avp_fx.passes.dependence import Dependence
from avp_fx.passes.editing import is_random
from avp_fx.passes.outputs import find_endings
from avp_fx.passes.plan import plan
from avp_fx.passes.rewrite import rewrite
from avp_fx.passes.simplify import simplify
from avp_fx.passes.steps import bind_rules
from avp_fx.private import pytree
from avp_fx.specialize import Specializing


class Propagator:
    """One capture, rewritten to return moments."""

    def __init__(self, captured: Captured, modes: Modes, options: Options, compiles: bool) -> None:
        graph = captured.module.graph
        endings = find_endings(graph, detach=options.method == "moments")
        simplify(graph, options.method)
        facts = Dependence(bind_rules(graph, options.method), [x for x in graph.output_node().args[0] if is_random(x)])
        self.schedule = schedule = plan(graph, facts, options)
        self.facts = facts
        rewritten = rewrite(captured.module, facts, schedule, options, endings)
        self.module, self._results, self._output = rewritten.module, rewritten.results, captured.output
        self._tables, self._names = [table for table, _ in captured.slots], [name for _, name in captured.slots]
        inputs = captured.examples[len(captured.slots) :]
        self.accepts = private.shape_guard(inputs)
        self._dynamic = [[a for a, n in enumerate(x.shape) if not private.expression(n).is_number] for x in inputs]
        self._compiles = compiles
        self._run = torch.compile(self.module.forward) if compiles else self.module.forward

    def prepare(self, tensors: Sequence[Tensor]) -> None:
        pass

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        if self._compiles:
            tensors = [x.contiguous().view(x.shape) for x in tensors]
            for x, axes in zip(tensors, self._dynamic):
                private.maybe_mark_dynamic(x, axes)
        flat = self._run(*map(dict.__getitem__, self._tables, self._names), *tensors)
        return self._output.filled(pytree.tree_unflatten(flat, self._results))


class Transformed(Specializing):
    def __init__(self, model: nn.Module, options: Options, *settings: Any) -> None:
        super().__init__(model, *settings)
        self.options = options

    def build(self, captured: Captured, modes: Modes, compiles: bool) -> Propagator:
        return Propagator(captured, modes, self.options, compiles)


def transform(model, *, cov="auto", rank=None, method="moments", compile=None, example_inputs=None, select=None, rates=None):
    return Transformed(model, Options(cov, rank, method), compile, select, rates)
