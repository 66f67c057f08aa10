"""Gathers what the analyses found into the `NoiseGraph` that estimators plan on."""

import math
from dataclasses import replace

import sympy

from avp_fx.core import private
from avp_fx.estimators.graph import Node, NoiseGraph, Pooling
from avp_fx.estimators.heuristics import MOST_SWEEPS, TINY_ROW, UNKNOWN_RATE
from avp_fx.passes.analysis.cost import Work, entries, is_product, work
from avp_fx.passes.analysis.dependence import Dependence
from avp_fx.passes.analysis.features import feature_axes
from avp_fx.passes.analysis.heads import heads, picks_positions
from avp_fx.passes.analysis.pooling import poolings
from avp_fx.passes.analysis.tokens import token_tail
from avp_fx.passes.editing import drop_rate, value
from avp_fx.rules.noise import DROP


def noise_graph(facts: Dependence, forward: Work, fixed: Work) -> NoiseGraph:
    steps, rows, like = facts.steps, facts.row_count, value(facts.nodes[0])
    sums = [facts.sums_correlated(n) for n in range(len(steps))]
    shares = [facts.operands_share_noise(n) for n in range(len(steps))]
    breaks = [sums[n] or (shares[n] and s.adds_operands) or s.rough_spread for n, s in enumerate(steps)]

    features = feature_axes(facts)

    def count(size: sympy.Expr, fixes: bool = False) -> float:
        if not size.is_number and fixes and private.hint_of(size, like) <= MOST_SWEEPS:
            size = private.fixed_at_hint(size, like)
        return float(size) if size.is_number else math.inf

    def described(n: int, pooling: Pooling) -> Node:
        node, step, operands = facts.nodes[n], steps[n], facts.operands[n]
        push = work(node) if step.kind != "noise" else Work()
        # A norm or a softmax takes a few passes, and a product of two random tensors two products.
        passes = 2 if step.bilinear else 5 if any(reads.summed for reads in step.reads) else 1
        repeats = passes if step.kind == "nonlinear" else 1
        has_rate = node.target == DROP and not value(node.args[1]).ndim
        return Node(
            kind=step.kind,
            operands=operands,
            shape=tuple(int(size) if size.is_number else str(size) for size in facts.shapes[n]),
            features=features[n],
            pools=_pools(facts, n, features),
            convolves=step.has_kernel and math.prod(step.taps) > 1,
            independent=facts.independent_axes(n),
            entries=count(facts.layouts[n].block()),
            variables=count(facts.layouts[n].block(step.shared)),
            shared=step.shared,
            drop_rate=(drop_rate(node) or UNKNOWN_RATE) if has_rate else 0,
            combines_correlated=sums[n] or shares[n],
            breaks_diagonal=breaks[n],
            masks_correlated=any(not facts.is_independent(x, axis) for x in operands for axis in step.shared),
            pointwise=facts.is_pointwise(n),
            keeps_entries=facts.keeps_entries(n),
            bilinear=step.bilinear,
            second_order=step.second_order,
            matrix_axis=min(step.reads[0].summed) if step.has_matrix else None,
            is_product=is_product(node),
            pooling=pooling,
            size=entries(value(node)) / rows,
            push_work=repeats * push.arithmetic / rows,
            push_kernels=repeats * push.kernels,
            grid_points=step.grid_points,
            picks_positions=picks_positions(facts, n),
        )

    nodes = [described(n, pooling) for n, pooling in enumerate(poolings(facts))]
    works = forward.per_row(rows), fixed.per_row(rows)
    graph = NoiseGraph(nodes, tuple(facts.outputs), *works, heads(facts, nodes), token_tail(facts))
    if not _gains_from_fixed_sizes(facts, graph):
        return graph
    sized = [
        replace(node, entries=count(layout.block(), True), variables=count(layout.block(node.shared), True))
        for node, layout in zip(nodes, facts.layouts, strict=True)
    ]
    return replace(graph, nodes=sized)


def _pools(facts: Dependence, n: int, features: list[tuple[int, ...]]) -> bool:
    if is_product(facts.nodes[n]) or len(facts.operands[n]) != 1:
        return False
    summed, before = facts.steps[n].reads[0].summed, facts.shapes[facts.operands[n][0]]
    if not summed or not summed.isdisjoint(features[facts.operands[n][0]]):
        return False
    return math.prod(facts.shapes[n]) * math.prod(before[axis] for axis in summed) == math.prod(before)


def _gains_from_fixed_sizes(facts: Dependence, graph: NoiseGraph) -> bool:
    """Whether sweeps or exact columns, which need to know their number, could make an exact plan."""
    breaks = any(node.breaks_diagonal for node in graph.nodes)
    if graph.diagonal_outputs.issuperset(graph.outputs) and not (breaks and graph.partial_outputs):
        return False
    if all(node.kind != "nonlinear" for node in graph.nodes):
        return True
    like = value(facts.nodes[0])
    return breaks and all(private.hint_of(n, like) <= TINY_ROW for n in {x.block() for x in facts.layouts})
