"""Runs a design with the graph's own rules, and traces that run into a graph of plain ATen operators."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from avp_fx.core import private
from avp_fx.core.correlation import Correlation
from avp_fx.core.numerics import widened
from avp_fx.core.private import pytree
from avp_fx.core.rows import Rows
from avp_fx.core.wide_head import snapshot
from avp_fx.estimators.interface import Design
from avp_fx.estimators.linearization import Linearization
from avp_fx.estimators.run import Run
from avp_fx.passes.analysis.binding import Bound, applied
from avp_fx.passes.analysis.dependence import Dependence, shape_of
from avp_fx.passes.editing import aten, copied, drop_unused, is_random, storage_of, value
from avp_fx.passes.lower import kernels
from avp_fx.passes.lower.batches import mark_entries
from avp_fx.passes.lower.operands import is_rounded, marking
from avp_fx.passes.lower.prefix import Prefix
from avp_fx.passes.lower.record import record
from avp_fx.passes.simplify.endings import Ending
from avp_fx.results.result import Link, Moments
from avp_fx.rules.activations import HOMOGENEOUS
from avp_fx.rules.registry import is_pointwise
from avp_fx.rules.step import Random


class Propagation(NamedTuple):
    prefix: Prefix
    facts: Dependence
    design: Design
    endings: Sequence[Ending | None]
    dtypes: Sequence[torch.dtype]

    def run(self, fixed: Sequence[Any], muted: Container[int] = ()) -> Run:
        """From what the prefix returned. `muted` sites are replaced by their means."""
        known = dict(zip((*self.prefix.nodes, *self.prefix.symbols), fixed, strict=True))
        symbols = {symbol: known[symbol] for symbol in self.prefix.symbols}

        @cache
        def rows(n: int) -> Rows:
            layout = self.facts.layouts[n]
            parts = tuple(tuple(private.evaluate(size, symbols) for size in sizes) for sizes in layout.parts)
            return Rows(parts, layout.positions)

        return Run(self.design, partial(self._linearized, partial(_fixed, known, symbols), muted), rows)

    def results(self, fixed: Sequence[Any], muted: Container[int] = ()) -> list[Moments | Tensor]:
        """One for each output."""
        run, known = self.run(fixed, muted), dict(zip(self.prefix.nodes, fixed, strict=False))
        estimates = run.estimates().items()
        found = {self.facts.nodes[n]: Moments.trusted(*x, skew=run.skewness.get(n)) for n, x in estimates}
        outputs = zip(self.prefix.outputs, self.endings, self.dtypes, strict=True)
        return [_ended(found[x], *how) if is_random(x) else Moments.of(known[x]) for x, *how in outputs]

    def _linearized(self, fixed: Any, muted: Container[int], n: int, beliefs: Any) -> Linearization:
        bound, first_order = self.facts.bound[n], not self.design.matches_moments
        related = self.design.graph.nodes[n].combines_correlated and not self.design.diagonal_only

        def load(node: fx.Node) -> Any:
            if node not in bound.operands:
                return fixed(node)
            belief = beliefs[self.facts.number[node]]
            return Random(belief.mean.shape[1:], belief, related, first_order, self.design.rough)

        step = applied(bound.rule, bound.call, marking(bound, load), silenced=self.facts.site_of(n) in muted)
        linear = replace(
            step.linearize(), homogeneous=bound.call.target in HOMOGENEOUS, rounded=is_rounded(bound)
        )
        if n in self.design.demand.certain and step.kind == "nonlinear" and _is_aten_curve(bound):
            # With no variance to integrate over, the operator itself is many times cheaper than its rule.
            mean = applied(bound.call.target, bound.call, lambda x: load(x).mean if is_random(x) else load(x))
            return replace(linear, mean=mean)
        if n in muted and linear.noise is not None:
            return replace(linear, noise=linear.noise * 0)
        return replace(linear, fresh=None) if first_order and step.kind == "nonlinear" else linear


def _fixed(known: Mapping[Any, Any], symbols: Mapping[Any, Any], node: fx.Node) -> Any:
    if node in known:
        return widened(known[node]) if isinstance(known[node], Tensor) else known[node]
    if not isinstance(example := value(node), Tensor):
        return private.evaluate(private.expression(example), symbols)
    # A random node, of which only the shape is read.
    shape = [private.evaluate(size, symbols) for size in shape_of(node)]
    return torch.empty((), dtype=example.dtype, device=example.device).expand(shape)


def _is_aten_curve(bound: Bound) -> bool:
    op = bound.call.target
    return len(bound.operands) == 1 and is_pointwise(op) and getattr(op, "namespace", "aten") == "aten"


def _ended(result: Moments, end: Any, dtype: Any) -> Moments:
    if end is not None:
        result = result.linked(end.kind, end.dim) if end.detached else result.marked(Link(end.kind, end.dim))
    return result.to(dtype)


def rewrite(propagation: Propagation) -> tuple[fx.GraphModule, Any]:
    """The graph, and the pytree spec of its results."""
    specs, is_weight = [], list[bool]()

    def run(*values: Any) -> list[Tensor]:
        results = propagation.results(values)
        tensors, spec = pytree.tree_flatten(results)
        parts = pytree.tree_leaves(results, is_leaf=lambda x: isinstance(x, Correlation))
        weights = {id(x.scales) for x in parts if isinstance(x, Correlation) and x.kind == "head"}
        specs.append(spec)
        is_weight.extend(id(x) in weights for x in tensors)
        return tensors

    module = copied(propagation.prefix.module)
    graph, output = module.graph, module.graph.output_node()
    fixed: Any = output.args[0]
    examples = kernels.use_channels_last(graph, fixed)
    with graph.inserting_before(output):
        entries = mark_entries(propagation.prefix, propagation.facts, fixed)
        results = record(run, examples, entries, value(propagation.facts.nodes[0]), kernels.LOWERINGS)
        kernels.free_layouts(graph)
        pairs = zip(results, is_weight, strict=True)
        output.args = ([_owned(_applied(snapshot, x) if shared else x) for x, shared in pairs],)
    drop_unused(graph)
    return module, specs[0]


def _owned(result: fx.Node) -> fx.Node:
    """A result in memory of its own, which no later write to an input or a weight can reach."""
    op = aten.clone.default if storage_of(result).op != "call_function" else aten.contiguous.default
    return _applied(op, result, memory_format=torch.contiguous_format)


def _applied(copy: Any, x: fx.Node, **settings: Any) -> fx.Node:
    node = x.graph.call_function(copy, (x,), settings)
    node.meta["val"] = value(x)
    return node
