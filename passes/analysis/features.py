"""Finds each node's features: the axes that a weight made, whose sizes no input can change."""

import sympy

from avp_fx.passes.analysis.cost import is_product
from avp_fx.passes.analysis.dependence import Dependence, Index, reshaped


def feature_axes(facts: Dependence) -> list[tuple[int, ...]]:
    """For each node, counted from the right."""
    found: list[tuple[int, ...]] = []
    for n, step in enumerate(facts.steps):
        if step.kind == "linear" and is_product(facts.nodes[n]) and (step.has_matrix or step.positions):
            axes = {-1 - len(step.positions)}
        else:
            axes = {a for place, x in enumerate(facts.operands[n]) for a in _kept(facts, n, place, found[x])}
        found.append(tuple(sorted(axis for axis in axes if facts.shapes[n][axis].is_number)))
    return found


def _kept(facts: Dependence, n: int, place: int, features: tuple[int, ...]) -> list[int]:
    """The axes of node `n` that those features of one operand become."""
    reads, shape = facts.steps[n].reads[place], facts.shapes[n]
    source = facts.shapes[facts.operands[n][place]]
    if reads.reshaped:
        long = (axis for axis in range(-len(shape), 0) if shape[axis] != 1)
        parts = {axis: reshaped(Index(axis, sympy.Integer(1), shape[axis]), shape, source) for axis in long}
        return [axis for axis, own in parts.items() if own and all(x.axis in features for x in own)]
    # A norm, a slice or a concatenation leaves its axis where it was, and does not list it as carried.
    in_place = [] if len(shape) != len(source) else [a for a in features if a not in reads.carried.values()]
    if facts.steps[n].bilinear and reads.summed:
        in_place = []
    moved = [axis for axis, old in reads.carried.items() if old in features]
    return [*moved, *(axis for axis in in_place if axis not in reads.carried and shape[axis] != 1)]
