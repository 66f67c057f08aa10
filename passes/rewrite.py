"""Rewrites the graph into one of plain ATen operators that returns moments."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from avp_fx import private
from avp_fx.options import Options
from avp_fx.passes.dependence import Dependence
from avp_fx.passes.editing import value
from avp_fx.passes.fold import fold_constants
from avp_fx.passes.outputs import Ending
from avp_fx.passes.propagate import Propagation
from avp_fx.passes.schedule import Schedule
from avp_fx.private import pytree
from avp_fx.result import Link, Moments

aten = torch.ops.aten


@dataclass(frozen=True)
class Rewritten:
    module: fx.GraphModule
    results: Any
    """The pytree spec that turns the module's tensors into one result for each output."""


def rewrite(
    module: fx.GraphModule, facts: Dependence, schedule: Schedule, options: Options, endings: Sequence[Ending | None]
) -> Rewritten:
    specs = []
    outputs = value(module.graph.output_node().args[0])

    def run(*inputs: Tensor) -> list[Tensor]:
        results = Propagation(module, facts, schedule, options).moments(inputs)
        tensors, spec = pytree.tree_flatten([ended(*parts) for parts in zip(results, outputs, endings, strict=True)])
        specs.append(spec)
        return tensors

    with torch.no_grad():
        traced = private.trace(run, value(module.graph.find_nodes(op="placeholder")), decomposition_table=_LOWERINGS)
    for node in traced.graph.nodes:
        # Strides at run time need not be those seen while tracing.
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
    traced.graph.eliminate_dead_code()
    return Rewritten(fold_constants(traced), specs[0])


def ended(result: Any, example: Tensor, ending: Ending | None) -> Any:
    if not isinstance(result, Moments):
        return result
    if ending is not None:
        result = result.linked(ending.kind, ending.dim) if ending.detached else result.marked(Link(ending.kind, ending.dim))
    return result.to(example.dtype)


_LOWERINGS: dict[Any, Any] = {}
