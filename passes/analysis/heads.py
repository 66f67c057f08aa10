"""Finds the outputs that are one fixed layer of one noise site, whose covariance has a closed form."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import sympy

from avp_fx.core.layer_output import Arrangement
from avp_fx.estimators.graph import Head, Node
from avp_fx.passes.analysis.dependence import Dependence, Index, Shape, layout_of, quotient, reshaped
from avp_fx.passes.editing import aten

_ONE = sympy.Integer(1)
# A resampling takes a convolution for each offset between two entries that it reads.
_MOST_OFFSETS = 49


def heads(facts: Dependence, nodes: Sequence[Node]) -> dict[int, Head]:
    found = {n: _head(facts, nodes, n) for n in facts.outputs if nodes[n].correlated_axes}
    return {n: head for n, head in found.items() if head is not None}


def picks_positions(facts: Dependence, n: int) -> bool:
    if facts.nodes[n].target not in (aten.select.int, aten.slice.Tensor):
        return False
    (reads,) = facts.steps[n].reads
    return reads.carried.get(-1) == -1 and -1 not in reads.renumbered


def _head(facts: Dependence, nodes: Sequence[Node], output: int) -> Head | None:
    path = [output]
    while nodes[path[0]].kind == "linear" and len(nodes[path[0]].operands) == 1:
        path[:0] = nodes[path[0]].operands
    layers = [n for n in path[1:] if facts.steps[n].has_kernel or facts.steps[n].has_matrix]
    if not layers:
        return None
    layer, taps = layers[-1], facts.steps[layers[-1]].taps
    before, after = path[: path.index(layer)], path[path.index(layer) + 1 :]
    shape, space = facts.shapes[before[-1]], len(taps)
    if not shape[-space - 1].is_number or not facts.shapes[layer][-space - 1].is_number:
        return None

    earlier = map(nodes.__getitem__, facts.upstream(before[-1:]))
    if nodes[before[-1]].correlated_axes or any(x.breaks_diagonal or x.reads_correlations for x in earlier):
        variables = _variables(facts, before)
    else:
        variables, before = _whole_axes(shape), []
    if variables is None or (sharing := _sharing(shape, variables, is_dense=not space)) is None:
        return None
    shared, parts = sharing

    resampling, reach = _resampling(facts, after, space)
    start = facts.shapes[after[0] if resampling == "local" else layer]
    if resampling != "none":
        positions = range(-space, 0)
        if shared and not all(axis in shared or shape[axis] == 1 for axis in positions):
            return None
        shared = tuple(sorted({*shared, *positions})) if shared else ()
        # Outputs that are further apart than that share no entry's own variable.
        reach = reach if shared else min(facts.steps[layer].span, math.inf if reach is None else reach)
        if reach is not None and (2 * reach + 1) ** space > _MOST_OFFSETS:
            if not shared:
                return None
            reach = None
    if resampling == "mean":
        start = (*start[:-space], *[_ONE] * space)
    arrangement = _arrangement(facts, start, after[resampling == "local" :], space, resampling == "mean")
    return arrangement and Head(
        tuple(before), layer, tuple(after), shared, parts, taps, resampling, reach, arrangement
    )


def _sharing(shape: Shape, variables: Sequence[Index], is_dense: bool) -> tuple[Any, Any] | None:
    """A head's `shared` and `parts`. Only the axis that a dense layer sums may be shared in part."""
    layout = layout_of(shape, variables)
    starts = accumulate(map(len, layout.parts), initial=0)
    parts = [
        [(size, place not in layout.positions and size != 1) for place, size in enumerate(sizes, start)]
        for sizes, start in zip(layout.parts, starts, strict=False)
    ]
    last = parts.pop() if is_dense else []
    if any(len({common for _, common in axis}) > 1 for axis in parts) or not all(
        n.is_number for n, _ in last
    ):
        return None
    shared = tuple(axis for axis, own in enumerate(parts, -len(shape)) if own[0][1])
    return shared, tuple((int(size), common) for size, common in last)


def _resampling(facts: Dependence, after: Sequence[int], space: int) -> tuple[Any, Any]:
    """What the step after the layer does over space, and how far apart two entries can be that it reads."""
    if not after or not space:
        return "none", 0
    step = facts.steps[n := after[0]]
    if facts.nodes[n].target == aten.mean.dim and step.reads[0].summed == set(range(-space, 0)):
        return "mean", None
    # A matrix for one long axis would be too large.
    if len(step.taps) == space > 1 and all(isinstance(size, int) for size in step.taps):
        return "local", max(step.taps) - 1
    return "none", 0


def _whole_axes(shape: Shape) -> list[Index]:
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


def _arrangement(
    facts: Dependence, shape: Shape, moves: Sequence[int], space: int, averaged: bool
) -> Arrangement | None:
    """The steps as one permutation, if they only reshape, permute and scale. `shape` is after any mean."""
    class_axis = len(shape) - space - 1
    # A piece is an axis of `shape`, or a part of its classes: (axis, inner, size).
    axes = [[Index(axis, _ONE, size)] if size != 1 else [] for axis, size in enumerate(shape)]
    for n in moves:
        step, (reads,) = facts.steps[n], facts.steps[n].reads
        # A `select` is a reshape where its axis has size 1, and `_regrouped` refuses any other.
        if reads.reshaped or facts.nodes[n].target == aten.select.int or (averaged and n == moves[0]):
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


def _regrouped(axes: list[list[Index]], shape: Shape, splits: int) -> list[list[Index]] | None:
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
