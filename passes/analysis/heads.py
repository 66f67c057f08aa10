"""Finds the outputs that are one fixed layer of one noise site, whose covariance has a closed form."""

import math
from collections.abc import Sequence
from itertools import accumulate

import sympy

from avp_fx.core.layer_output import Arrangement
from avp_fx.estimators.graph import Head, Node
from avp_fx.passes.analysis.dependence import Dependence, Index, layout_of, quotient, reshaped

_ONE = sympy.Integer(1)
# A resampling takes a convolution for each offset between two entries that it reads.
_MOST_OFFSETS = 49


def heads(facts: Dependence, nodes: Sequence[Node]) -> dict[int, Head]:
    found = {n: _head(facts, nodes, n) for n in facts.outputs if nodes[n].correlated_axes}
    return {n: head for n, head in found.items() if head is not None}


def _head(facts: Dependence, nodes: Sequence[Node], output: int) -> Head | None:
    path = [output]
    while nodes[path[0]].kind == "linear" and len(nodes[path[0]].operands) == 1:
        path[:0] = nodes[path[0]].operands
    layers = [n for n in path[1:] if facts.steps[n].has_kernel or facts.steps[n].has_matrix]
    if not layers:
        return None
    layer, step = layers[-1], facts.steps[layers[-1]]
    before, after = path[: path.index(layer)], path[path.index(layer) + 1 :]
    shape, space = facts.shapes[before[-1]], len(step.taps)
    if not shape[-space - 1].is_number or not facts.shapes[layer][-space - 1].is_number:
        return None

    earlier = map(nodes.__getitem__, facts.upstream(before[-1:]))
    if nodes[before[-1]].correlated_axes or any(x.breaks_diagonal or x.reads_correlations for x in earlier):
        variables = _variables(facts, before)
    else:
        variables, before = _whole_axes(shape), []
    if variables is None:
        return None
    layout = layout_of(shape, variables)
    places = accumulate(map(len, layout.parts), initial=0)
    parts = [
        [(size, start + i not in layout.positions and size != 1) for i, size in enumerate(sizes)]
        for sizes, start in zip(layout.parts, places, strict=False)
    ]
    last = [] if space else parts.pop()
    if any(len({common for _, common in axis}) > 1 for axis in parts):
        return None
    if not all(size.is_number for size, _ in last):
        return None
    shared = tuple(axis for axis, own in enumerate(parts, -len(shape)) if own[0][1])

    taps = facts.steps[after[0]].taps if after else ()
    reach = max(taps) - 1 if taps and all(isinstance(n, int) for n in taps) else None
    if reach is not None:
        # A matrix for one long axis would be too large.
        fits = len(taps) == space > 1 and (2 * reach + 1) ** space <= _MOST_OFFSETS
        if not fits or (shared and not all(a in shared or shape[a] == 1 for a in range(-space, 0))):
            return None
        shared = tuple(sorted({*shared, *range(-space, 0)})) if shared else ()
    moves = after[reach is not None :]
    arrangement = _arrangement(facts, nodes[moves[0]].operands[0] if moves else output, moves, space)
    if arrangement is None:
        return None
    split = tuple((int(size), common) for size, common in last)
    return Head(tuple(before), layer, tuple(after), shared, split, step.taps, reach, arrangement)


def _whole_axes(shape: Sequence[sympy.Expr]) -> list[Index]:
    return [Index(axis, _ONE, size) for axis, size in enumerate(shape, -len(shape)) if size != 1]


def _variables(facts: Dependence, path: Sequence[int]) -> list[Index] | None:
    """The indices of the path's last node that tell which one of the site's variables an entry follows."""
    site = path[0]
    if facts.steps[site].kind != "noise" or facts.operands[site]:
        return None
    indices = [
        index for index in _whole_axes(facts.shapes[site]) if index.axis not in facts.steps[site].shared
    ]
    for n in path[1:]:
        (reads,), source, shape = facts.steps[n].reads, facts.shapes[facts.operands[n][0]], facts.shapes[n]
        onward, moved = {axis: out for out, axis in reads.carried.items()}, list[Index]()
        if len(onward) < len(reads.carried):
            return None
        for index in indices:
            if reads.reshaped:
                if (pieces := reshaped(index, source, shape)) is None:
                    return None
                moved += pieces
            elif index.axis in reads.summed or (axis := onward.get(index.axis)) is None:
                return None
            elif axis not in reads.renumbered and shape[axis] == source[index.axis]:
                moved.append(index._replace(axis=axis))
            elif index.size == source[index.axis]:
                moved += [Index(axis, _ONE, shape[axis])] if shape[axis] != 1 else []
            else:
                return None
        indices = moved
    return indices


def _arrangement(facts: Dependence, start: int, moves: Sequence[int], space: int) -> Arrangement | None:
    """The steps after `start` as one permutation, if they only reshape, permute and scale."""
    shape = facts.shapes[start]
    class_axis = len(shape) - space - 1
    # A piece is an axis of `start`, or a part of its classes: (axis, inner, size).
    axes = [[Index(axis, _ONE, size)] if size != 1 else [] for axis, size in enumerate(shape)]
    for n in moves:
        step, (reads,) = facts.steps[n], facts.steps[n].reads
        if reads.reshaped:
            if (regrouped := _regrouped(axes, facts.shapes[n], class_axis)) is None:
                return None
            axes = regrouped
            continue
        source, target = facts.shapes[facts.operands[n][0]], facts.shapes[n]
        if reads.summed or reads.renumbered or step.rough_spread:
            return None
        if not len(source) == len(target) == len(reads.carried):
            return None
        if any(target[out] != source[axis] for out, axis in reads.carried.items()):
            return None
        axes = [axes[reads.carried[out]] for out in range(-len(target), 0)]

    flat = [piece for axis in axes for piece in axis]
    classes = sorted((x for x in flat if x.axis == class_axis), key=lambda x: -x.inner)
    classes = classes or [Index(class_axis, _ONE, _ONE)]
    # A dense layer's output has one axis of space too.
    whole = [Index(axis, _ONE, size) for axis, size in enumerate((*shape, *[_ONE] * (not space)))]
    pieces = [*whole[:class_axis], *classes, *whole[class_axis + 1 :]]
    order = [pieces.index(piece) for piece in flat]
    order += [place for place in range(len(pieces)) if place not in order]
    # With one row in the capture, several calls' rows would be joined along the first axis too.
    order = [0, *(place for place in order if place)] if class_axis and shape[0] == 1 else order
    keeps_rows = bool(class_axis and axes) and axes[0] == ([pieces[0]] if shape[0] != 1 else [])
    along = axes.index(classes) if classes in axes else None
    return Arrangement(tuple(int(x.size) for x in classes), tuple(order), along, keeps_rows)


def _regrouped(axes: list[list[Index]], shape: Sequence[sympy.Expr], splits: int) -> list[list[Index]] | None:
    """The pieces of each axis after a reshape. Only those of the axis `splits` can be cut."""
    waiting, found = [piece for axis in axes for piece in axis], list[list[Index]]()
    for size in shape:
        found.append([])
        while (left := quotient(size, math.prod((x.size for x in found[-1]), start=_ONE))) != 1:
            if left is None or not waiting:
                return None
            piece = waiting.pop(0)
            if quotient(left, piece.size) is None:
                if piece.axis != splits or (rest := quotient(piece.size, left)) is None:
                    return None
                waiting.insert(0, piece._replace(size=rest))
                piece = Index(piece.axis, piece.inner * rest, left)
            found[-1].append(piece)
    return None if waiting else found
