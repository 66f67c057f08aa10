"""The memory that a graph takes, so that a plan that will not fit is refused before anything is allocated."""

import math
import os
from collections.abc import Iterable, Mapping
from functools import cache

import sympy
import torch
from torch import Tensor, fx

from avp_fx.core.errors import PlanTooLargeError
from avp_fx.core.options import Options
from avp_fx.core.private import expression
from avp_fx.passes.analysis.cost import allocated
from avp_fx.passes.editing import storage_of

_SURELY_FITS = 2**30


class Footprint:
    """The memory that running a graph takes, for any values of its symbolic sizes."""

    def __init__(self, nodes: Iterable[fx.Node]) -> None:
        last_use = {storage_of(x): node for node in nodes for x in node.all_input_nodes}
        sizes = {node: [_bytes(node, x) for x in allocated(node)] for node in nodes}
        freed: dict[fx.Node, list[tuple[int, sympy.Expr]]] = {node: [] for node in nodes}
        for node, user in last_use.items():
            freed[user] += sizes.get(node, [])
        self._events = [(sizes[node], freed[node]) for node in nodes if sizes[node] or freed[node]]

    def at(self, symbols: Mapping[sympy.Symbol, int]) -> tuple[int, int]:
        """In bytes: the most alive at once, and the largest tensor. A data-dependent size counts as 1."""

        @cache
        def evaluated(size: sympy.Expr) -> int:
            return int(size.xreplace({x: sympy.Integer(symbols.get(x, 1)) for x in size.free_symbols}))

        alive = peak = largest = 0
        for made, freed in self._events:
            new = sum(count * evaluated(size) for count, size in made)
            peak, largest = max(peak, alive + new), max(largest, new)
            alive += new - sum(count * evaluated(size) for count, size in freed)
        return peak, largest


def _bytes(node: fx.Node, tensor: Tensor) -> tuple[int, sympy.Expr]:
    """As a number times a symbolic factor, of which a graph has few."""
    itemsize = (node.meta.get("dtype") or tensor.dtype).itemsize
    fixed = math.prod(size for size in tensor.shape if isinstance(size, int))
    return fixed * itemsize, sympy.Mul(*(expression(n) for n in tensor.shape if not isinstance(n, int)))


def require_memory(needed: int, device: torch.device, options: Options) -> None:
    if needed <= _SURELY_FITS or not (device.type == "cuda" or hasattr(os, "sysconf")):
        return
    if device.type == "cuda":
        available = torch.cuda.mem_get_info(device)[1]
    else:
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > 0.8 * available:
        advice = "Lower the rank, pass smaller inputs, or use select= to ask for fewer outputs."
        advice = 'cov="lowrank" never stores a dense covariance.' if options.cov == "full" else advice
        raise PlanTooLargeError(
            f"This plan needs about {needed / 2**30:,.1f} GiB, and the {device.type} has "
            f"{available / 2**30:,.1f} GiB. {advice}"
        )
