"""Rewrites a graph, for one set of sizes, so that its large tensors are made and used a piece at a time.

A chain of operators runs on one piece before the next, so its temporaries are small and stay in the cache,
and each piece is freed as its successor is made. A sum over the pieces accumulates. A tensor is put
together only if an operator cannot do without the whole of it.

The result writes to its own tensors, so it has no gradient.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from avp_fx.core import private
from avp_fx.core.layout import restored
from avp_fx.core.numerics import wide_type
from avp_fx.passes.editing import aten, families, family
from avp_fx.passes.lower import axes
from avp_fx.passes.lower.axes import Read
from avp_fx.passes.lower.cuts import Cut, Sizes, choose_cuts, in_step, is_view, type_of

_READS_STRIDES = families("as_strided as_strided_scatter view_as_complex sym_stride")
_READS_TYPE = families("new_zeros new_ones new_full new_empty")


def in_pieces(
    module: fx.GraphModule, symbols: Mapping[sympy.Symbol, int], chunk: int
) -> fx.GraphModule | None:
    """With tensors of over `chunk` bytes in pieces. None if there is none that can be."""
    nodes, sizes = module.graph.nodes, Sizes(symbols)
    if any(family(x) in _READS_STRIDES or x.target == aten.view.dtype or not sizes.known(x) for x in nodes):
        return None
    cuts = choose_cuts(module.graph, sizes, chunk)
    return private.graph_module(module, _Unroller(cuts, sizes).unrolled(module.graph)) if cuts else None


class _Unroller:
    """Puts off each cut node until something needs it whole, and then runs its chain piece by piece."""

    def __init__(self, cuts: Mapping[fx.Node, Cut], sizes: Sizes) -> None:
        self._cuts, self._sizes, self._graph = cuts, sizes, fx.Graph()
        self._wholes: dict[fx.Node, Any] = {}
        self._pieces: dict[tuple[fx.Node, int], fx.Node] = {}
        self._waiting: dict[fx.Node, int] = {}
        self._assembled: set[fx.Node] = set()
        self._example = cache(lambda shape, dtype, on: torch.empty((), dtype=dtype, device=on).expand(shape))

    def unrolled(self, graph: fx.Graph) -> fx.Graph:
        for node in reversed(graph.nodes):
            is_passed_on = node in self._assembled and is_view(node)
            self._assembled.update(node.all_input_nodes if is_passed_on else self._read_whole(node))
        for place, node in enumerate(graph.nodes):
            for x in self._read_whole(node):
                self._whole(x)
            if node in self._cuts:
                self._waiting[node] = place
            elif _is_size(node):
                self._wholes[node] = self._sizes.number(node.meta["val"])
            else:
                self._wholes[node] = self._graph.node_copy(node, partial(self._operand, node))
        return self._graph

    def _read_whole(self, node: fx.Node) -> list[fx.Node]:
        if _is_size(node) or family(node) in _READS_TYPE:
            return []
        reads = in_step(self._cuts[node].reads, self._cuts) if node in self._cuts else []
        return [x for x in node.all_input_nodes if all(read.operand is not x for read in reads)]

    def _operand(self, node: fx.Node, x: fx.Node) -> Any:
        if x in self._cuts and family(node) in _READS_TYPE:
            return self._call(aten.empty.memory_format, [], dtype=type_of(x), device=x.meta["val"].device)
        return self._whole(x)

    def _whole(self, node: fx.Node) -> Any:
        if node in self._cuts and is_view(node) and node not in self._wholes:
            self._wholes[node] = self._graph.node_copy(node, self._whole)
        elif node in self._waiting and not is_view(node):
            self._run_chain(node)
        return self._wholes[node]

    def _run_chain(self, node: fx.Node) -> None:
        """Runs `node`, and all the waiting nodes that are linked to it."""
        chain, found = {}, [node]
        while found:
            if (x := found.pop()) in self._waiting:
                chain[x] = self._waiting.pop(x)
                found += [*x.all_input_nodes, *x.users]
        wanted = [(x, start) for x in chain if not is_view(x) for start in self._cuts[x].starts()]
        wanted.sort(key=lambda key: (key[1] / self._cuts[key[0]].extent, chain[key[0]]), reverse=True)
        while wanted:
            if missing := [key for key in self._needs(*wanted[-1]) if key not in self._pieces]:
                wanted += reversed(missing)
            elif (key := wanted.pop()) not in self._pieces:
                self._pieces[key] = self._piece(*key)
        for x in chain:
            if self._cuts[x].is_total:
                self._wholes[x] = self._sized(self._call(aten.to.dtype, self._wholes[x], type_of(x)), x)

    def _needs(self, node: fx.Node, start: int) -> Iterator[tuple[fx.Node, int]]:
        cut = self._cuts[node]
        for read in in_step(cut.reads, self._cuts):
            theirs = self._cuts[read.operand]
            span = read.span(start, min(start + cut.step, cut.extent), theirs.extent)
            yield from ((read.operand, first) for first in theirs.starts(*span))

    def _piece(self, node: fx.Node, start: int) -> fx.Node:
        cut = self._cuts[node]
        stop = min(start + cut.step, cut.extent)
        parts = [(read.operand, self._slices(read, start, stop)) for read in cut.reads]
        if cut.is_total:
            return self._add(node, parts[0][1][0], (stop - start) / cut.extent)
        if axes.joined_along(node, cut.axis, self._sizes.shape) is not None:
            piece = self._stretch(node, parts, stop - start)
        elif cut.reads and cut.reads[0].halo:
            piece = self._interpolated(node, parts[0][1], start, stop)
        else:
            axis = {read.operand: read.axis for read in cut.reads}
            sliced = {x: self._joined(x, axis[x], slices) for x, slices in parts}
            piece = self._applied(node, lambda x: sliced.get(x) or self._operand(node, x), stop - start)
        if is_view(node) or node not in self._assembled:
            return piece
        if node not in self._wholes:
            self._wholes[node] = self._sized(self._call(_room_for, piece, cut.axis, cut.extent), node)
        place = self._narrowed(self._wholes[node], node, cut.axis, start, stop)
        self._call(aten.copy_.default, place, piece)
        return place

    def _applied(self, node: fx.Node, operand: Callable[[fx.Node], Any], length: int) -> fx.Node:
        axis, shape = self._cuts[node].axis, list(self._sizes.shape(node))
        shape[axis] = length
        args: Any = list(fx.node.map_arg(node.args, operand))
        target, kwargs = node.target, fx.node.map_arg(node.kwargs, operand)
        if family(node) in axes.RESHAPES:
            target, args = aten.reshape.default, [args[0], shape]
        elif target in axes.SHAPE_ARGUMENT:
            args[axes.SHAPE_ARGUMENT[target]] = shape
        return self._sized(self._call(target, *args, **kwargs), node, axis, length)

    def _interpolated(self, node: fx.Node, slices: list[fx.Node], start: int, stop: int) -> fx.Node:
        """With the halo, which is then cut off."""
        (read,), sizes = self._cuts[node].reads, list(self._sizes.shape(node))
        span = read.span(start, stop, self._sizes.shape(read.operand)[read.axis])
        first, last = (int(end / read.scale) for end in span)
        sizes[read.axis] = last - first
        settings = fx.node.map_arg(node.args[2:], self._whole)
        wide = self._call(node.target, self._joined(read.operand, read.axis, slices), sizes[2:], *settings)
        self._sized(wide, node, read.axis, last - first)
        return self._narrowed(wide, node, read.axis, start - first, stop - first)

    def _stretch(self, node: fx.Node, parts: Sequence[tuple[fx.Node, list[fx.Node]]], length: int) -> fx.Node:
        axis, slices = self._cuts[node].axis, [x for _, found in parts for x in found]
        if missing := length - self._length(slices, axis):
            shape = [missing if a == axis else size for a, size in enumerate(self._sizes.shape(node))]
            zeros = self._call(aten.zeros.default, shape, dtype=type_of(node), device=node.meta["val"].device)
            slices.append(self._sized(zeros, node, axis, missing))
        return self._joined(node, axis, slices)

    def _add(self, node: fx.Node, piece: fx.Node, share: float) -> fx.Node:
        """In single precision at least, as the operator itself would."""
        weight, wide = share if family(node) == aten.mean else 1, wide_type(type_of(node))
        if piece.meta["val"].shape != self._sizes.shape(node) or node.kwargs:
            piece = self._sized(self._call(node.target, piece, *node.args[1:], **node.kwargs), node)
        if node in self._wholes:
            return self._call(aten.add_.Tensor, self._wholes[node], piece, alpha=weight)
        total = self._wholes[node] = self._sized(self._call(aten._to_copy.default, piece, dtype=wide), node)
        total.meta["dtype"] = wide
        return total if weight == 1 else self._call(aten.mul_.Tensor, total, weight)

    def _slices(self, read: Read, start: int, stop: int) -> list[fx.Node]:
        """That make up what a span of the result reads."""
        x, axis = read.operand, read.axis
        start, stop = read.span(start, stop, self._sizes.shape(x)[axis])
        if not in_step([read], self._cuts):
            return [self._narrowed(self._whole(x), x, axis, start, stop)] if start < stop else []
        pieces = ((first, self._pieces[x, first]) for first in self._cuts[x].starts(start, stop))
        return [self._narrowed(piece, x, axis, max(start - at, 0), stop - at) for at, piece in pieces]

    def _narrowed(self, x: fx.Node, like: fx.Node, axis: int, start: int, stop: int) -> fx.Node:
        extent = self._sizes.shape(x)[axis]
        if (length := min(stop, extent) - start) == extent:
            return x
        return self._sized(self._call(aten.narrow.default, x, axis, start, length), like, axis, length)

    def _joined(self, like: fx.Node, axis: int, slices: list[fx.Node]) -> fx.Node:
        if len(slices) == 1:
            return slices[0]
        return self._sized(self._call(aten.cat.default, slices, axis), like, axis, self._length(slices, axis))

    def _length(self, slices: Sequence[fx.Node], axis: int) -> int:
        return sum(self._sizes.shape(x)[axis] for x in slices)

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return self._graph.create_node("call_function", target, args, kwargs, name="piece")

    def _sized(self, made: fx.Node, like: fx.Node, axis: int | None = None, length: int = 0) -> fx.Node:
        """Notes its shape, for `Footprint`: that of `like`, with `length` along `axis`."""
        shape = tuple(length if a == axis else size for a, size in enumerate(self._sizes.shape(like)))
        made.meta["val"] = self._example(shape, type_of(like), "cpu" if like.meta["val"].is_cpu else "meta")
        return made


def _is_size(node: fx.Node) -> bool:
    return node.op == "call_function" and isinstance(node.meta.get("val"), torch.SymInt | int)


def _room_for(piece: Tensor, axis: int, extent: int) -> Tensor:
    """For all the pieces, one after another, each in the layout of this one."""
    inner = sorted((a for a in range(piece.ndim) if a != axis), key=piece.stride().__getitem__, reverse=True)
    return restored(piece.new_empty(extent, *(piece.shape[a] for a in inner)), [axis, *inner])
