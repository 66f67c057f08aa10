"""Which of a graph's tensors are taken in pieces, along which axis, and in what steps.

A tensor is cut along its outermost axis in memory: that of the columns if it has any, and else the height
of a map. Any choice gives the same result.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from avp_fx.core import private
from avp_fx.passes.analysis.cost import is_product
from avp_fx.passes.editing import aten, family
from avp_fx.passes.lower import axes
from avp_fx.passes.lower.axes import Read

# A chain keeps several pieces alive, and together they should be no larger than a chunk.
_PIECES_IN_A_CHUNK = 3


class Cut(NamedTuple):
    axis: int
    """Of the result; or of the operand, for a total."""
    extent: int
    step: int
    reads: list[Read]
    is_total: bool = False
    """Whether the pieces are added up, and not laid side by side."""

    def starts(self, start: int = 0, stop: int | None = None) -> range:
        """Of the pieces that overlap a span."""
        stop = self.extent if stop is None else stop
        return range(start - start % self.step, stop if start < stop else 0, self.step)


class Sizes:
    def __init__(self, symbols: Mapping[sympy.Symbol, int]) -> None:
        known = {symbol: sympy.Integer(size) for symbol, size in symbols.items()}
        self._value = cache(lambda size: size.xreplace(known))
        self.shape = cache(lambda node: tuple(map(self.number, self._symbolic(node))))

    def known(self, node: fx.Node) -> bool:
        """False for a size that depends on the data."""
        example = node.meta.get("val")
        sizes = [example] if isinstance(example, torch.SymInt) else self._symbolic(node)
        is_dense = getattr(example, "layout", torch.strided) == torch.strided
        return is_dense and all(
            isinstance(n, int) or self._value(private.expression(n)).is_number for n in sizes
        )

    def number(self, size: Any) -> int:
        return size if isinstance(size, int) else int(self._value(private.expression(size)))

    def bytes(self, node: fx.Node) -> int:
        return math.prod(self.shape(node)) * type_of(node).itemsize if self.shape(node) else 0

    @staticmethod
    def _symbolic(node: fx.Node) -> Sequence[Any]:
        return example.shape if isinstance(example := node.meta.get("val"), Tensor) else ()


def type_of(node: fx.Node) -> torch.dtype:
    return node.meta.get("dtype") or node.meta["val"].dtype


def is_view(node: fx.Node) -> bool:
    return getattr(node.target, "is_view", False) and family(node) != aten.contiguous


def choose_cuts(graph: fx.Graph, sizes: Sizes, chunk: int) -> dict[fx.Node, Cut]:
    cuts: dict[fx.Node, Cut] = {}
    for node in graph.nodes:
        # The model's own operators, which are marked so, were traced in another layout than they run in.
        if node.op == "call_function" and "random" not in node.meta and sizes.bytes(node):
            cut = _cut_view(node, cuts, sizes) if is_view(node) else _cut(node, cuts, sizes, chunk)
            cuts.update({node: cut} if cut else {})
    # Nothing is gained by cutting a lone operator, whose operands and result are whole.
    linked: set[fx.Node] = set()
    for node in reversed(cuts):
        if (operands := in_step(cuts[node].reads, cuts)) and (node in linked or not is_view(node)):
            linked.update([node, *(read.operand for read in operands)])
    return {node: cut for node, cut in cuts.items() if node in linked}


def in_step(reads: Sequence[Read], cuts: Mapping[fx.Node, Cut]) -> list[Read]:
    """Those whose operands come in pieces along the axis that is read."""
    return [x for x in reads if (cut := cuts.get(x.operand)) and cut.axis == x.axis and not cut.is_total]


def _cut_view(node: fx.Node, cuts: Mapping[fx.Node, Cut], sizes: Sizes) -> Cut | None:
    for axis, extent in enumerate(sizes.shape(node) if node.args[0] in cuts else ()):
        for read in in_step((axes.reads(node, axis, sizes.shape) or []) if extent > 1 else [], cuts):
            if (step := cuts[read.operand].step / read.scale).denominator == 1:
                return Cut(axis, extent, int(step), [read])
    return None


def _cut(node: fx.Node, cuts: Mapping[fx.Node, Cut], sizes: Sizes, chunk: int) -> Cut | None:
    shape, size = sizes.shape(node), sizes.bytes(node)
    if size <= chunk and not any(x in cuts and sizes.bytes(x) > chunk for x in node.all_input_nodes):
        return None
    first: Any = node.args[0]
    cut = cuts.get(first) if node.target in axes.TOTALS else None
    if cut and not cut.is_total and cut.axis in axes.reduced_axes(node, sizes.shape):
        return cut._replace(reads=[Read(first, cut.axis)], is_total=True)
    if not (long := [axis for axis, extent in enumerate(shape) if extent > 1]):
        return None
    axis = max(long, key=lambda a: private.hint(node.meta["val"].stride(a)))
    if (layout := node.kwargs.get("memory_format")) not in (None, torch.preserve_format):
        axis = long[0] if layout == torch.contiguous_format else 0
    if axis not in long or (reads := axes.reads(node, axis, sizes.shape)) is None:
        return None
    each = size // shape[axis]
    # Powers of two, so that the pieces of one tensor nest in those of the next.
    step = 1 << max(0, (chunk // _PIECES_IN_A_CHUNK // each).bit_length() - 1)
    step = min([step, *(int(cuts[read.operand].step / read.scale) for read in in_step(reads, cuts))])
    if is_product(node):  # It reads all its weights for each piece.
        weights = set(node.all_input_nodes) - {read.operand for read in reads}
        step *= max(1, -(-sum(map(sizes.bytes, weights)) // (step * each)))
        # On a batch of one small volume, PyTorch takes a slow kernel that unfolds it.
        step = max(step, 2 if 2 * each <= chunk else 1)
    return Cut(axis, shape[axis], step, reads) if step < shape[axis] else None
