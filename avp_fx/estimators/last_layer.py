"""One noise site before the last layer. The result keeps the weight and the site's effect on its input.

That is exact at any size, and a covariance costs nothing until it is asked for. `MaskedLayer` has the
formulas.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from avp_fx.core.correlation import Estimate, from_layer
from avp_fx.core.layer_output import LayerOutput
from avp_fx.core.masked_layer import MaskedLayer, regrouped
from avp_fx.estimators.graph import Head
from avp_fx.estimators.heuristics import UNTRACKED_AXIS_ERROR
from avp_fx.estimators.interface import Design, Estimator
from avp_fx.estimators.run import Run


class LastLayer(Estimator):
    name = "last layer"

    @classmethod
    def obstacle(cls, design: Design) -> str:
        if design.demand.layer_outputs:
            return ""
        return (
            "another estimator is exact" if design.graph.heads else "no output is one layer of one noise site"
        )

    @classmethod
    def error_without(cls, design: Design) -> float:
        return math.inf if design.demand.layer_outputs else 0.0

    def work(self, design: Design) -> float:
        nodes, work = design.graph.nodes, 0.0
        for n in design.demand.layer_outputs:
            head = design.graph.heads[n]
            layer = nodes[head.layer]
            inputs = nodes[layer.operands[0]]
            work += inputs.passes(1, 1)
            if not _diagonal_suffices(design, head):
                offsets = ((2 * (head.reach or 0) + 1) ** len(head.taps) + 1) // 2
                # A column for each channel has an entry for each of the layer's products with a kernel.
                columns = layer.push_work / max(1, layer.size * math.prod(head.taps))
                by_columns = bool(head.shared) and math.prod(head.taps) > 1 and head.tap_columns == 1
                work += layer.pushes(head.tap_columns if head.shared else offsets)
                work += layer.passes(3 * offsets, columns if by_columns else 1)
        return work

    def error(self, design: Design) -> float:
        return UNTRACKED_AXIS_ERROR * bool(design.demand.layer_outputs & design.graph.partial_outputs)

    def is_exact(self, design: Design) -> bool:
        return True

    def reason(self, design: Design) -> str:
        return "the layer's weight and the noise on its input give the covariance"

    def form(self, design: Design, n: int) -> tuple[str, str] | None:
        heads = (design.graph.heads[output] for output in design.demand.layer_outputs)
        if any(n in (head.layer, *head.after) for head in heads):
            return "factored", "its covariance is worked out on request"
        return None

    def read(self, run: Run, n: int) -> Estimate | None:
        if n not in run.design.demand.layer_outputs:
            return None
        head, belief = run.design.graph.heads[n], run.beliefs[n]
        output = LayerOutput(_layer(run, head), head.arrangement, belief.mean.shape[1:])
        gain = _gain(run, head)
        if _diagonal_suffices(run.design, head):
            var = belief.var[0]
        else:
            var = output.arranged(output.layer.variance()[None])[0]
            var = var if gain is None else var * gain.square()
        return belief.mean[0], var, from_layer(output, gain, run.design.graph.nodes[n].independent)


def _diagonal_suffices(design: Design, head: Head) -> bool:
    return not any(design.graph.nodes[n].breaks_diagonal for n in (*head.before, head.layer, *head.after))


def _layer(run: Run, head: Head) -> MaskedLayer:
    linear, is_shared = run.linear[head.layer], head.shared or any(common for _, common in head.parts)
    operand = run.beliefs[run.design.graph.nodes[head.layer].operands[0]]
    noise = operand.var[0]
    if head.before:
        response = run.linear[head.before[0]].noise
        assert response is not None
        for n in head.before[1:]:
            response = run.linear[n].push(response)
        noise = response.expand_as(operand.mean)[0] if is_shared else response[0].square()

    if linear.kernel is None:
        assert linear.matrix is not None
        weight, noise = (_by_variable(x, head) for x in (linear.matrix, noise))
        lead = tuple(axis - 1 for axis in head.shared)
        return MaskedLayer(weight, noise, None, (*lead, -1) if is_shared else ())
    weight, window = linear.kernel
    layer = MaskedLayer(
        regrouped(weight, window.groups) if window.transposed else weight, noise, window, head.shared
    )
    if head.resampling == "none":
        return layer
    if head.resampling == "mean":
        sizes = linear.mean.shape[-layer.space :]
        return replace(layer, resampling=tuple(noise.new_ones(1, n) / n for n in sizes), reach=head.reach)
    matrices = run.linear[head.after[0]].resampling
    assert matrices is not None
    return replace(layer, resampling=matrices(), reach=head.reach)


def _by_variable(x: Tensor, head: Head) -> Tensor:
    """With its last axis as (variables, the entries that follow each)."""
    split, first = x.unflatten(-1, [size for size, _ in head.parts]), x.ndim - 1
    order = sorted(range(len(head.parts)), key=lambda place: head.parts[place][1])
    entries = math.prod(size for size, common in head.parts if common)
    ordered = split.permute(*range(first), *(first + place for place in order))
    return ordered.reshape(*x.shape[:-1], x.shape[-1] // entries, entries)


def _gain(run: Run, head: Head) -> Tensor | None:
    """The factor that the steps after the layer and its resampling put on each entry."""
    steps = head.after[head.resampling != "none" :]
    # What only moves entries moves their variances alike.
    if all(run.linear[n].push is run.linear[n].spread for n in steps):
        return None
    like = run.beliefs[run.design.graph.nodes[steps[0]].operands[0]].mean
    gain = torch.ones_like(like)
    for n in steps:
        gain = run.linear[n].push(gain)
    return gain[0]
