"""Finds the first node whose moments depart from sampling, for the text of an `AccuracyError`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from avp_fx.estimators.interface import Design
from avp_fx.passes.editing import origin_name, whereabouts
from avp_fx.passes.pipeline import Compilation
from avp_fx.rules.quadratic import RADIAL_FACTOR
from avp_fx.runtime.node_sampler import NodeSampler
from avp_fx.runtime.verification.discrepancy import Discrepancy, Limits, discrepancy, thinned
from avp_fx.runtime.verification.trial import own_generator


def first_departure(
    state: Compilation, design: Design | None, tensors: Sequence[Tensor], count: int, limits: Limits
) -> str:
    """`design` must carry its covariance forward, in one case, so that each node has a belief."""
    last = state.facts.nodes[state.facts.outputs[0]]
    if design is None:
        return f"The call is too large to search the nodes before {origin_name(last)} {whereabouts(last)}."
    inputs = [*state.captured.weights(), *(x.clone(memory_format=_dense(x)) for x in tensors)]
    run = state.propagation._replace(design=design).run(state.prefix.module(*inputs))
    run.advance(design.body)
    stride, sampler = 1 + len(state.facts.nodes) // 64, NodeSampler(state.simplified)
    with own_generator(state.device, 0):
        drawn = list(
            sampler.samples(state.facts.nodes, inputs, count, lambda x: thinned(x)[::stride].clone())
        )

    # Only a variance that something reads has been corrected for correlations.
    known: list[bool] = []
    found: list[Discrepancy] = []
    for n, (node, samples) in enumerate(zip(design.graph.nodes, zip(*drawn, strict=True), strict=True)):
        follows = not node.breaks_diagonal and all(known[x] for x in node.operands)
        known.append(follows or n in design.demand.corrected)
        belief = run.beliefs[n]
        mean, var = (thinned(x.expand_as(belief.mean))[::stride] for x in (belief.mean, belief.var))
        one = discrepancy(mean, var * known[n], torch.stack(samples))
        # A radial factor stands for variance that its neighbour's samples hold.
        is_judged = known[n] and state.facts.nodes[n].target != RADIAL_FACTOR
        found.append(one if is_judged else one._replace(ratio=1.0))
    for step, one in zip(state.facts.nodes, found, strict=True):
        if one.share(limits, doubt=2) > 1:
            return f"The first node that departs is {origin_name(step)} {whereabouts(step)}: {one}."
    return (
        f"No node departs from samples of the captured graph, up to {origin_name(last)} "
        f"{whereabouts(last)}: the model may draw noise that capture does not see."
    )


def _dense(x: Tensor) -> torch.memory_format:
    return torch.contiguous_format if x.layout == torch.strided else torch.preserve_format
