"""Follows masks through sums, so that a rule can tell a jump between two values from Gaussian noise.

A residual stream adds many dropped terms, and each entry keeps its heaviest. Only norms and pointwise
functions read the result, so all else of this is pruned from a traced graph.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from avp_fx.core.numerics import TINY
from avp_fx.estimators.belief import Belief, Jump, alone
from avp_fx.estimators.graph import Node
from avp_fx.estimators.linearization import Linearization


def with_heaviest_jump(own: Belief, node: Node, linear: Linearization, operands: Sequence[Belief]) -> Belief:
    return replace(own, jump=_heaviest(own, node, linear, operands))


def _heaviest(own: Belief, node: Node, linear: Linearization, operands: Sequence[Belief]) -> Jump | None:
    if linear.gain is not None and linear.noise is not None:
        masked = operands[0].var * (1 + linear.gain.square()) if operands else torch.zeros_like(linear.noise)
        return Jump(linear.noise, linear.gain, masked, node.shared)
    if node.kind != "linear" or not node.keeps_entries:
        return linear.jump
    found = None
    for place in sorted(range(len(operands)), key=node.operands.__getitem__):
        if (jump := _through(own, node, linear, operands, place)) is not None:
            found = jump if found is None or found.shared or jump.shared else _heavier(found, jump)
    return found


def _through(
    own: Belief, node: Node, linear: Linearization, operands: Sequence[Belief], place: int
) -> Jump | None:
    if (jump := operands[place].jump) is None:
        return None
    # The shared axes and a gain for each entry must stay where they are.
    last = min((*jump.shared, -jump.gain.ndim))
    if last and str(jump.loading.shape[last:]) != str(linear.mean.shape[last:]):
        return None

    loading, masked = (
        linear.push(*alone(operands, place, jump.loading)),
        linear.spread(*alone(operands, place, jump.masked)),
    )
    if node.combines_correlated:
        # A later branch may undo the jump, so it keeps only its term's regression coefficient.
        term = linear.spread(*alone(operands, place, operands[place].var))
        excess = own.var - linear.spread(*(x.var for x in operands))
        loading = loading * torch.rsub(excess / (term + TINY), 1, alpha=-0.5).clamp(0, 1)
    return replace(jump, loading=loading, masked=masked, is_whole=jump.is_whole and len(operands) == 1)


def _heavier(first: Jump, second: Jump) -> Jump:
    wins = first.loading.abs() > second.loading.abs()
    pairs = (first.loading, second.loading), (first.gain, second.gain), (first.masked, second.masked)
    loading, gain, masked = (torch.where(wins, own, other) for own, other in pairs)
    return Jump(loading, gain, masked, (), is_whole=False)
