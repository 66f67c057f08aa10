"""Finds, for each node, the entries that are alike enough to pool what a sketch shows of them."""

from avp_fx.core.private import hint
from avp_fx.estimators.graph import Pooling
from avp_fx.estimators.heuristics import NEIGHBOURHOOD
from avp_fx.passes.analysis.dependence import Dependence
from avp_fx.passes.editing import value


def poolings(facts: Dependence) -> list[Pooling]:
    hidden = facts.upstream([n for n, step in enumerate(facts.steps) if step.kind == "nonlinear"])
    return [_pooling(facts, n, spatial, n in hidden) for n, spatial in enumerate(_positions(facts))]


def _positions(facts: Dependence) -> list[set[int]]:
    """The axes that this step, or one before it, treated as space or time."""
    found: list[set[int]] = []
    for n, step in enumerate(facts.steps):
        spatial = set(step.positions)
        for x, reads in zip(facts.operands[n], step.reads, strict=True):
            if reads.reshaped:
                spatial |= {a for a in found[x] if facts.shapes[n][a:] == facts.shapes[x][a:]}
            spatial |= {out for out, axis in reads.carried.items() if axis in found[x]}
        found.append(spatial)
    return found


def _pooling(facts: Dependence, number: int, spatial: set[int], hidden: bool) -> Pooling:
    if facts.steps[number].rough_spread:
        return Pooling()
    shape, example = facts.shapes[number], value(facts.nodes[number])
    # A leading axis of varying size is a batch, even where the rows could not be proved independent.
    rows = facts.layouts[number].row_axes | ({-len(shape)} if shape and not shape[0].is_number else set())
    free = [a for a in range(-len(shape), 0) if shape[a] != 1 and a not in rows]
    space, features = tuple(a for a in free if a in spatial), tuple(a for a in free if a not in spatial)
    last = space == tuple(range(-len(space), 0)) and 0 < len(space) <= min(3, len(shape) - 2)
    wide = last and max(hint(example.shape[a]) for a in space) > NEIGHBOURHOOD
    return Pooling(space, features[-1:], wide, distinct=not space and not hidden)
