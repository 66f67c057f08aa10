"""Follows the skew and kurtosis of a layer's masks to a squared length, whose variance depends on them.

For δ = W ε, with independent εⱼ of cumulants κ₃ and κ₄, and nⱼ the squared length of W's column j:

    E δ |δ|² = W (κ₃ n),    Var |δ|² = 2 tr Σ² + Σⱼ κ₄ nⱼ².

Later steps that keep the last axis pass these on to first order.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.estimators.belief import Belief, Lean, alone
from avp_fx.estimators.graph import NoiseGraph
from avp_fx.estimators.linearization import Linearization


def with_lean(
    own: Belief, graph: NoiseGraph, n: int, linear: Linearization, operands: Sequence[Belief]
) -> Belief:
    node = graph.nodes[n]
    if n not in graph.before_a_quadratic_form or node.kind == "noise":
        return own
    if (
        linear.matrix is not None
        and node.matrix_axis == -1
        and (jump := operands[0].jump)
        and not jump.shared
    ):
        squares, skew = linear.matrix.square(), jump.gain - 1 / jump.gain
        third = jump.loading * (skew * jump.loading.square() + 3 * jump.gain * jump.masked)
        fourth = (skew * jump.loading.square()).square() - 2 * jump.loading**4
        lengths = squares.sum(0)
        return replace(
            own, lean=Lean(F.linear(third * lengths, linear.matrix), F.linear(fourth * lengths, squares))
        )
    leans = []
    for place, x in enumerate(operands):
        keeps = node.size >= graph.nodes[node.operands[place]].size and own.mean.shape[-1] == x.mean.shape[-1]
        if x.lean is not None and keeps and not node.is_product:
            gain = linear.spread(*alone(operands, place, x.zeros() + 1))
            third = linear.push(*alone(operands, place, x.lean.third))
            # A variance's map may clamp what is negative, so the two signs go apart.
            more, less = (linear.spread(*alone(operands, place, part)) for part in _by_sign(x.lean.fourth))
            leans.append(Lean(third * gain, (more - less) * gain))
    return replace(own, lean=reduce(lambda a, b: Lean(*map(torch.add, a, b)), leans)) if leans else own


def _by_sign(t: Tensor) -> tuple[Tensor, Tensor]:
    return t.clamp_min(0), (-t).clamp_min(0)
