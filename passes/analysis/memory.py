"""The memory that a graph takes, so that a plan that will not fit is refused before anything is allocated."""

import ctypes
import math
import sys
from collections.abc import Iterable, Mapping
from functools import cache, cached_property
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from avp_fx.core.errors import PlanTooLargeError
from avp_fx.core.free_memory import free_memory
from avp_fx.core.options import Options
from avp_fx.core.private import sizes_of
from avp_fx.core.probes import COLUMNS
from avp_fx.passes.analysis.cost import CONVOLUTIONS, allocated, is_product
from avp_fx.passes.editing import families, family, storage_of

SMALL = 2**26
"""In bytes: not worth asking the system about."""
_BILINEAR, _POWERS = families("mul div"), families("pow square")

Symbols = Mapping[sympy.Symbol, int]


class Footprint:
    """The memory that running some nodes of a graph takes, for any values of its symbolic sizes."""

    def __init__(self, nodes: Iterable[fx.Node], beside: "Footprint | None" = None) -> None:
        """`beside` is that of the whole graph, whose work it then shares."""
        own = dict.fromkeys(nodes)
        readers = () if beside else (user for node in own for user in node.users if user not in own)
        self._ledger: _Ledger = beside._ledger if beside else _Ledger([*own, *readers])
        sizes, reads = {node: self._ledger.size(node) for node in own}, self._ledger.reads
        # What is returned, or read by the rest of the graph, stays to the end.
        stays = {node for node, user in reads if user.op == "output" or user not in own}
        freed: dict[fx.Node, list[int]] = {node: [] for node in own}
        for node, user in dict(reads).items():
            if node not in stays and sizes.get(node):
                freed[user].append(sizes[node])
        self._events = [(sizes[x], _copies(x), freed[x]) for x in own if sizes[x] or freed[x]]
        self._left = [sizes[node] for node in stays if node in own]
        self._own = own

    def at(self, symbols: Symbols) -> tuple[int, int]:
        """In bytes: the most alive at once, and the largest tensor. A data-dependent size counts as 1."""
        sizes, alive, peak, largest = self._ledger.bytes(symbols), 0, 0, 0
        for made, copies, freed in self._events:
            if (during := alive + copies * (new := sizes[made])) > peak:
                peak = during
            if new > largest:
                largest = new
            alive += new
            for size in freed:
                alive -= sizes[size]
        return peak, largest

    def in_tensors_over(self, size: float, symbols: Symbols) -> int:
        """The bytes of all the results that are each larger than `size`."""
        sizes = self._ledger.bytes(symbols)
        return sum(sizes[made] for made, _, _ in self._events if sizes[made] > size)

    def left(self, symbols: Symbols) -> int:
        """The bytes of the nodes' results."""
        return self._total(self._left, symbols)

    def read(self, symbols: Symbols) -> int:
        """The bytes that the nodes read from the rest of the graph, such as weights."""
        outside = {node for node, user in self._ledger.reads if user in self._own and node not in self._own}
        return self._total([self._ledger.size(node, is_stored=True) for node in outside], symbols)

    def saved(self, symbols: Symbols) -> int:
        """Roughly, and from below, the bytes that autograd keeps for a backward pass."""
        return self._total(self._saved, symbols)

    @cached_property
    def _saved(self) -> list[int]:
        saving = set(filter(_saves_operands, self._own))
        saved = {node for node, user in self._ledger.reads if user in saving and node in self._own}
        return list(map(self._ledger.size, saved))

    def _total(self, numbers: Iterable[int], symbols: Symbols) -> int:
        return sum(map(self._ledger.bytes(symbols).__getitem__, numbers))


class _Ledger:
    """Which node reads which memory. A graph has few different sizes, so each has a number. 0 is none."""

    def __init__(self, nodes: Iterable[fx.Node]) -> None:
        storage = cache(storage_of)
        self.reads = [(storage(x), user) for user in nodes for x in user.all_input_nodes]
        self._numbers: dict[Any, int] = {(): 0}
        self._sizes: dict[fx.Node, int] = {}

    def size(self, node: fx.Node, is_stored: bool = False) -> int:
        """Of what it allocates; or, if it `is_stored`, of the tensor that it stands for."""
        if is_stored and node.op != "call_function" and isinstance(x := node.meta.get("val"), Tensor):
            return self._numbered(node, [x])
        if node not in self._sizes:
            self._sizes[node] = self._numbered(node, allocated(node))
        return self._sizes[node]

    def _numbered(self, node: fx.Node, tensors: Iterable[Tensor]) -> int:
        key = tuple(((node.meta.get("dtype") or x.dtype).itemsize, sizes_of(x)) for x in tensors)
        return self._numbers.setdefault(key, len(self._numbers))

    def bytes(self, symbols: Symbols) -> list[int]:
        """For each number."""

        @cache
        def evaluated(size: sympy.Expr) -> int:
            return int(size.xreplace({x: sympy.Integer(symbols.get(x, 1)) for x in size.free_symbols}))

        return [sum(item * math.prod(map(evaluated, shape)) for item, shape in key) for key in self._numbers]


def _copies(node: fx.Node) -> int:
    """The memory that an operator takes while it runs, over that of its result."""
    if node.target is COLUMNS:
        return 4  # the copy that is remembered, and the 64-bit codes of a slab
    # On a CPU, a convolution computes its result in a layout of its own, and then copies it.
    results = allocated(node) if family(node) in CONVOLUTIONS else []
    return 2 if results and results[0].device.type == "cpu" else 1


def _saves_operands(node: fx.Node) -> bool:
    if (kind := family(node)) in _BILINEAR:
        return all(isinstance(x, fx.Node) for x in node.args)
    return kind in _POWERS or is_product(node)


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
