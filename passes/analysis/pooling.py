"""Finds, for each node, the entries that are alike enough to pool what a sketch shows of them."""

from dataclasses import replace

from avp_fx.core.private import hint
from avp_fx.estimators.graph import Pooling
from avp_fx.estimators.heuristics import NARROWEST_STREAM, NEIGHBOURHOOD
from avp_fx.passes.analysis.cost import is_product
from avp_fx.passes.analysis.dependence import Dependence
from avp_fx.passes.editing import value


def poolings(facts: Dependence) -> list[Pooling]:
    hidden = facts.upstream([n for n, step in enumerate(facts.steps) if step.kind == "nonlinear"])
    found: list[Pooling] = []
    for n, spatial in enumerate(_positions(facts)):
        attends = facts.steps[n].bilinear and is_product(facts.nodes[n])
        attended = attends or any(found[x].attended for x in facts.operands[n])
        reads_stream = any(found[x].in_stream for x in facts.operands[n])
        own = replace(_pooling(facts, n, spatial, n in hidden), attended=attended, reads_stream=reads_stream)
        found.append(replace(own, in_stream=_continues_stream(facts, n, own, found)))
    # Logits turn on a few directions of the stream, which only the columns know: they gain nothing from this.
    if not (widths := [found[n].width for n in facts.outputs if found[n].in_stream]):
        return [replace(own, in_stream=False) for own in found]

    def beside_a_stream(own: Pooling) -> Pooling:
        # Attention's own axes are narrower, and may hold padding.
        uneven = _is_wide(own) and own.width >= min(widths)
        return replace(own, uneven=uneven, distinct=own.distinct and not own.in_stream)

    return list(map(beside_a_stream, found))


def _is_wide(pooling: Pooling) -> bool:
    return pooling.attended and not pooling.positions and pooling.width >= NARROWEST_STREAM


def _continues_stream(facts: Dependence, n: int, own: Pooling, earlier: list[Pooling]) -> bool:
    step, operands = facts.steps[n], facts.operands[n]
    if (
        not _is_wide(own)
        or is_product(facts.nodes[n])
        or any(earlier[x].width != own.width for x in operands)
    ):
        return False
    follows = any(earlier[x].in_stream for x in operands)
    if len(operands) == 1:
        return follows and step.reads[0].summed <= {-1}
    is_sum = len(operands) == 2 and step.kind == "linear" and facts.keeps_entries(n)
    return is_sum and (follows or min(operands) in facts.upstream([max(operands)]))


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
    width = int(shape[-1]) if features[-1:] == (-1,) and shape[-1].is_number else 0
    return Pooling(space, features[-1:], wide, distinct=not space and not hidden, width=width)
