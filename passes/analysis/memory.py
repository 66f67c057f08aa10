"""The memory that a graph takes, so that a plan that will not fit is refused before anything is allocated."""

import ctypes
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cache

import sympy
import torch
from torch import Tensor, fx

from avp_fx.core.errors import PlanTooLargeError
from avp_fx.core.free_memory import free_memory
from avp_fx.core.options import Options
from avp_fx.core.private import expression
from avp_fx.core.probes import COLUMNS
from avp_fx.passes.analysis.cost import allocated, is_product
from avp_fx.passes.editing import aten, family, storage_of

SMALL = 2**26
"""In bytes: not worth asking the system about."""

_Size = tuple[int, sympy.Expr]


class Footprint:
    """The memory that running some nodes of a graph takes, for any values of its symbolic sizes."""

    def __init__(self, nodes: Iterable[fx.Node]) -> None:
        sizes = {node: [_bytes(node, x) for x in allocated(node)] for node in nodes}
        every = next(iter(sizes)).graph.nodes if sizes else ()
        reads = [(storage_of(x), user) for user in every for x in user.all_input_nodes]
        # What is returned, or read by the rest of the graph, stays to the end.
        stays = {node for node, user in reads if user.op == "output" or user not in sizes}
        freed: dict[fx.Node, list[_Size]] = {node: [] for node in sizes}
        for node, user in dict(reads).items():
            if node not in stays:
                freed[user] += sizes.get(node, [])
        self._events = [(sizes[x], _copies(x), freed[x]) for x in sizes if sizes[x] or freed[x]]
        self._left = [size for node in stays for size in sizes.get(node, [])]
        saved = {node for node, user in reads if _saves_operands(user)}
        self._saved = [size for node in saved for size in sizes.get(node, [])]

    def at(self, symbols: Mapping[sympy.Symbol, int]) -> tuple[int, int]:
        """In bytes: the most alive at once, and the largest tensor. A data-dependent size counts as 1."""
        total, alive, peak, largest = _adder(symbols), 0, 0, 0
        for made, copies, freed in self._events:
            new = total(made)
            peak, largest = max(peak, alive + copies * new), max(largest, new)
            alive += new - total(freed)
        return peak, largest

    def in_tensors_over(self, size: float, symbols: Mapping[sympy.Symbol, int]) -> int:
        """The bytes of all the results that are each larger than `size`."""
        made = map(_adder(symbols), (made for made, _, _ in self._events))
        return sum(count for count in made if count > size)

    def left(self, symbols: Mapping[sympy.Symbol, int]) -> int:
        """The bytes of the nodes' results."""
        return _adder(symbols)(self._left)

    def saved(self, symbols: Mapping[sympy.Symbol, int]) -> int:
        """Roughly, and from below, the bytes that autograd keeps for a backward pass."""
        return _adder(symbols)(self._saved)


def _adder(symbols: Mapping[sympy.Symbol, int]) -> Callable[[Iterable[_Size]], int]:
    @cache
    def evaluated(size: sympy.Expr) -> int:
        return int(size.xreplace({x: sympy.Integer(symbols.get(x, 1)) for x in size.free_symbols}))

    return lambda sizes: sum(count * evaluated(size) for count, size in sizes)


def _copies(node: fx.Node) -> int:
    """The memory that an operator takes while it runs, over that of its result."""
    if node.target is COLUMNS:
        return 4  # the copy that is remembered, and the 64-bit codes of a slab
    # On a CPU, a convolution computes its result in a layout of its own, and then copies it.
    results = allocated(node) if "conv" in str(family(node)) and is_product(node) else []
    return 2 if results and results[0].device.type == "cpu" else 1


def _saves_operands(node: fx.Node) -> bool:
    is_bilinear = family(node) in (aten.mul, aten.div) and all(isinstance(x, fx.Node) for x in node.args)
    return is_bilinear or is_product(node) or family(node) in (aten.pow, aten.square)


def _bytes(node: fx.Node, tensor: Tensor) -> _Size:
    """As a number times a symbolic factor, of which a graph has few."""
    itemsize = (node.meta.get("dtype") or tensor.dtype).itemsize
    fixed = math.prod(size for size in tensor.shape if isinstance(size, int))
    return fixed * itemsize, sympy.Mul(*(expression(n) for n in tensor.shape if not isinstance(n, int)))


def _release_heap() -> bool:
    """glibc keeps what an earlier call has freed, and the system counts that as taken."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    return trim is not None and bool(trim(0))


def require_memory(
    needed: int, device: torch.device, options: Options | None = None, advice: str = ""
) -> None:
    if needed <= SMALL:
        return
    free, where = free_memory(device)
    if needed > free and device.type == "cpu" and _release_heap():
        free, where = free_memory(device)
    if needed <= free:
        return
    if not advice and options is not None:
        advice = "Pass smaller inputs, lower the rank, or use select= to ask for fewer outputs."
        advice = 'cov="lowrank" never stores a dense covariance.' if options.cov == "full" else advice
    raise PlanTooLargeError(
        f"This call needs about {needed / 2**30:,.2f} GiB, and {free / 2**30:,.2f} GiB are free {where}. "
        f"{advice or 'Pass smaller inputs.'}"
    )
