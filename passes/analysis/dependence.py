"""Works out what each random node depends on, and which of its entries are independent.

Entries with different values of some index are independent if that index can be followed back,
through every path, to an index of each source, without any operator mixing it on the way.
"""

import heapq
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from itertools import combinations
from typing import NamedTuple

import networkx as nx
import sympy
from torch import fx

from avp_fx.core import private
from avp_fx.passes.analysis.binding import MASK_READERS, Bound
from avp_fx.passes.editing import value
from avp_fx.rules.step import Reads

Shape = tuple[sympy.Expr, ...]
_ONE = sympy.Integer(1)


class Index(NamedTuple):
    """Part of an axis, since reshapes merge and split them: position // inner % size."""

    axis: int
    inner: sympy.Expr
    size: sympy.Expr


class Trail(NamedTuple):
    """Where a followed index lies in one node, and the steps that renumbered it on the way there."""

    indices: tuple[Index, ...]
    renumbered: tuple[tuple[int, int], ...] = ()


_Strait = tuple[int, tuple[Index, ...]]
"""A node that all the remaining paths go through, and where the index lies there."""


class Layout(NamedTuple):
    """`Rows`, in symbolic sizes."""

    parts: tuple[Shape, ...]
    positions: tuple[int, ...]

    def block(self, without: Iterable[int] = ()) -> sympy.Expr:
        """How many entries one row has, not counting along some axes."""
        axes = [axis - len(self.parts) for axis, parts in enumerate(self.parts) for _ in parts]
        sizes = [size for parts in self.parts for size in parts]
        skipped = set(without)
        kept = (n for i, n in enumerate(sizes) if i not in self.positions and axes[i] not in skipped)
        return math.prod(kept, start=_ONE)

    @property
    def row_axes(self) -> set[int]:
        axes = [axis - len(self.parts) for axis, parts in enumerate(self.parts) for _ in parts]
        return {axes[place] for place in self.positions}


def shape_of(node: fx.Node) -> Shape:
    return private.sizes_of(value(node))


class Dependence:
    """Facts about the random nodes, which are numbered in the order of the graph."""

    def __init__(self, bound: Mapping[fx.Node, Bound], outputs: Sequence[fx.Node]) -> None:
        self.nodes = list(bound)
        self.number = {node: number for number, node in enumerate(self.nodes)}
        self.bound = [bound[node] for node in self.nodes]
        self.steps = [entry.step for entry in self.bound]
        self.operands = [tuple(self.number[x] for x in entry.operands) for entry in self.bound]
        self.shapes = [shape_of(node) for node in self.nodes]
        self.outputs = list(dict.fromkeys(self.number[node] for node in outputs))
        self.graph: nx.DiGraph[int] = nx.DiGraph()
        self.graph.add_nodes_from(range(len(self.nodes)))
        self.graph.add_edges_from((x, n) for n, operands in enumerate(self.operands) for x in operands)
        self.sources: list[frozenset[int]] = []
        for number, step in enumerate(self.steps):
            own = frozenset([number] if step.kind == "noise" else [])
            self.sources.append(own.union(*(self.sources[x] for x in self.operands[number])))
        self._beyond: dict[_Strait, bool] = {}
        self.is_independent = cache(self._is_independent)

    def upstream(self, numbers: Iterable[int]) -> set[int]:
        return {found for n in numbers for found in (n, *nx.ancestors(self.graph, n))}

    def site_of(self, number: int) -> int | None:
        """The noise site whose masks the step reads: itself, or the one before a pool of dropped values."""
        if self.steps[number].kind == "noise":
            return number
        node = self.nodes[number]
        reads_masks = node.target in MASK_READERS and node.args[0] is not None
        return max(self.sources[number]) if reads_masks else None

    def _is_independent(self, number: int, axis: int) -> bool:
        """Whether entries at different places along `axis` are independent."""
        if self.shapes[number][axis] == 1:
            return True
        passed: list[_Strait] = []
        is_followed = bool(self._followed({number: self._whole(number, axis)}, passed))
        self._beyond.update(dict.fromkeys(passed, is_followed))
        return is_followed

    def independent_axes(self, number: int) -> tuple[int, ...]:
        ndim = len(self.shapes[number])
        return tuple(axis for axis in range(ndim) if self.is_independent(number, axis - ndim))

    def sums_correlated(self, number: int) -> bool:
        """Whether the step adds up entries of one operand that may be correlated."""
        pairs = zip(self.operands[number], self.steps[number].reads, strict=True)
        return any(not self.is_independent(x, axis) for x, reads in pairs for axis in reads.summed)

    def operands_share_noise(self, number: int) -> bool:
        return any(self.sources[a] & self.sources[b] for a, b in combinations(self.operands[number], 2))

    def is_pointwise(self, number: int) -> bool:
        """Whether each entry comes from the same entry of one operand."""
        reads = self.steps[number].reads
        return len(reads) == 1 and not reads[0].reshaped and self.keeps_entries(number)

    def keeps_entries(self, number: int) -> bool:
        step, shape = self.steps[number], self.shapes[number]
        in_place = Reads({axis: axis for axis in range(-len(shape), 0)})
        pairs = zip(self.operands[number], step.reads, strict=True)
        alike = (reads.reshaped or (reads == in_place and self.shapes[x] == shape) for x, reads in pairs)
        return all(alike) and not step.rough_spread

    @cached_property
    def row_count(self) -> int:
        """In the example."""
        shape = value(self.nodes[self.outputs[0]]).shape
        return max(1, math.prod(private.hint(shape[axis]) for axis in self.layouts[self.outputs[0]].row_axes))

    @cached_property
    def layouts(self) -> list[Layout]:
        """Where the rows lie in each node: the indices along which all the outputs are independent."""
        rows: list[dict[int, Trail]] = []
        for axis in range(len(self.shapes[self.outputs[0]])):
            for starts in self._row_candidates(axis):
                trails = self._followed(starts)
                if trails and all(len(t.indices) == 1 and not t.renumbered for t in trails.values()):
                    rows.append(trails)
                    break
        return [layout_of(shape, [row[n].indices[0] for row in rows]) for n, shape in enumerate(self.shapes)]

    def _row_candidates(self, axis: int) -> list[dict[int, Trail]]:
        """The axis of the first output, and in each other output the first or last axis of that size."""
        first, *others = self.outputs
        size = self.shapes[first][axis]
        matches = [[a for a, n in enumerate(self.shapes[other]) if n == size] for other in others]
        if size in (0, 1) or not all(matches):
            return []
        choices = {tuple(axis if axis in axes else axes[pick] for axes in matches) for pick in (0, -1)}
        placed = (zip(self.outputs, (axis, *choice), strict=True) for choice in sorted(choices))
        return [{n: self._whole(n, a - len(self.shapes[n])) for n, a in pairs} for pairs in placed]

    def _whole(self, number: int, axis: int) -> Trail:
        return Trail((Index(axis, _ONE, self.shapes[number][axis]),))

    def _followed(
        self, starts: Mapping[int, Trail], passed: list[_Strait] | None = None
    ) -> dict[int, Trail] | None:
        """The index in every node upstream, or None if it is mixed, shared, or found in two places.

        Given a list, it notes the straits that it has `passed`, and stops at one whose outcome is known.
        """
        trails, waiting = dict(starts), [-number for number in starts]
        heapq.heapify(waiting)
        while waiting:
            number = -heapq.heappop(waiting)
            trail, step = trails[number], self.steps[number]
            if passed is not None and not waiting:
                passed.append(strait := (number, trail.indices))
                if strait in self._beyond:
                    return trails if self._beyond[strait] else None
            if any(index.axis in step.shared for index in trail.indices):
                return None
            for place, (operand, reads) in enumerate(zip(self.operands[number], step.reads, strict=True)):
                before = pulled(trail, reads, self.shapes[number], self.shapes[operand], (number, place))
                if before is None or trails.get(operand, before) != before:
                    return None
                if operand not in trails:
                    trails[operand] = before
                    heapq.heappush(waiting, -operand)
        return trails


def pulled(trail: Trail, reads: Reads, shape: Shape, source: Shape, edge: tuple[int, int]) -> Trail | None:
    indices: list[Index] = []
    renumbered = trail.renumbered
    for index in trail.indices:
        if reads.reshaped:
            if (parts := reshaped(index, shape, source)) is None:
                return None
            indices += parts
            continue
        if (axis := reads.carried.get(index.axis)) is None:
            return None
        if index.axis not in reads.renumbered and source[axis] == shape[index.axis]:
            indices.append(index._replace(axis=axis))
        elif index.axis not in reads.renumbered and source[axis] == 1:
            return None
        else:
            renumbered += (edge,)
            indices += [Index(axis, _ONE, source[axis])] if source[axis] != 1 else []
    return Trail(_merged(indices), renumbered)


@lru_cache(maxsize=4096)
def quotient(whole: sympy.Expr, part: sympy.Expr) -> sympy.Expr | None:
    ratio = whole / part
    if not ratio.is_integer and ratio.has(sympy.Add):
        ratio = sympy.cancel(ratio)
    return ratio if ratio.is_integer else None


@lru_cache(maxsize=4096)
def reshaped(index: Index, shape: Shape, source: Shape) -> tuple[Index, ...] | None:
    """The same index of the flat position, as parts of the axes of `source`, outermost first."""
    low = index.inner * math.prod(shape[len(shape) + index.axis + 1 :])
    high, stride = low * index.size, _ONE
    parts: list[Index] = []
    for axis in range(-1, -len(source) - 1, -1):
        bottom, top = stride, stride * source[axis]
        stride = top
        if source[axis] == 1 or quotient(bottom, high) or quotient(low, top):
            continue
        start = low if quotient(low, bottom) else bottom if quotient(bottom, low) else None
        end = high if quotient(top, high) else top if quotient(high, top) else None
        if start is None or end is None or (size := quotient(end, start)) is None:
            return None
        parts.insert(0, Index(axis, quotient(start, bottom), size))
    return tuple(parts)


def _merged(indices: Sequence[Index]) -> tuple[Index, ...]:
    merged: list[Index] = []
    for index in indices:
        if merged and merged[-1].axis == index.axis and merged[-1].inner == index.inner * index.size:
            index = index._replace(size=index.size * merged.pop().size)
        merged.append(index)
    return tuple(merged)


def layout_of(shape: Shape, rows: Sequence[Index]) -> Layout:
    parts: list[Shape] = []
    places: dict[Index, int] = {}
    for axis, outer in enumerate(shape, -len(shape)):
        own, split = [index for index in rows if index.axis == axis], []
        for index in sorted(own, key=lambda i: sum(bool(quotient(other.inner, i.inner)) for other in own)):
            if (before := quotient(outer, index.inner * index.size)) != 1:
                split.append(before)
            places[index] = sum(map(len, parts)) + len(split)
            split.append(index.size)
            outer = index.inner
        parts.append((*split, outer) if outer != 1 or not split else tuple(split))
    return Layout(tuple(parts), tuple(places[index] for index in rows))
