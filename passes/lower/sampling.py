"""Rewrites a captured graph for sampling: what is fixed runs once, and the rest on a stack of samples."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from avp_fx.core import private
from avp_fx.core.strata import Mask, Strata
from avp_fx.passes.analysis.memory import Footprint
from avp_fx.passes.editing import aten, drop_rate, entry, is_random, tidy, value
from avp_fx.passes.lower import kernels
from avp_fx.passes.lower.batches import split_at_entries
from avp_fx.passes.lower.stacking import Stacker
from avp_fx.passes.simplify.endings import Ending, find_endings
from avp_fx.passes.simplify.prune import prune
from avp_fx.rules.noise import DROP, GAUSSIAN, NOISE, dropped, mask_shape


class Sampled(NamedTuple):
    once: fx.GraphModule
    each: fx.GraphModule
    """Takes the number of samples, a window for each of the `tables`, and what `once` returns."""
    sites: Sequence[int | None]
    """Which of the values that `once` returns stand for a site's keys."""
    entries: Sequence[Any]
    """The symbolic number of each site's keys."""
    tables: Sequence[Mask | None]
    """None stands for uniform numbers."""
    random: Sequence[bool]
    endings: Sequence[Ending | None]
    footprint: Footprint
    """Of one sample."""


class _Site(NamedTuple):
    op: Any
    shape: Sequence[Any]
    keep: float | None
    """Of a mask whose rate is a plain number."""
    table: Mask | None


def for_sampling(module: fx.GraphModule, strata: Strata | None) -> Sampled:
    """Changes `module`. Without `strata`, the samples are independent."""
    graph = module.graph
    prune(graph)
    tidy(graph)
    endings = find_endings(graph, detach=False)
    results: Any = graph.output_node().args[0]
    random = list(map(is_random, results))
    nodes = [node for node in graph.nodes if node.target in NOISE]
    sites = [_site(node, strata) for node in nodes]
    for place, (node, site) in enumerate(zip(nodes, sites, strict=True)):
        with graph.inserting_before(node):
            keys = graph.call_function(entry, (None, place))
        if strata is not None:
            keys.meta["val"] = value(node).new_empty(math.prod(site.shape), dtype=torch.int32)
        chance = node.args[1] if node.target == DROP and site.keep is None else None
        node.target, node.args = _drawn, (node.args[0], chance, keys, place)
    for node in graph.find_nodes(op="call_function", target=aten.sym_size.int):
        node.op, node.target = "call_method", "size"
    graph.eliminate_dead_code()
    kernels.use_channels_last(graph, [])
    kernels.free_layouts(graph)
    once, each, marks = split_at_entries(module)
    tables = [] if strata is None else list(dict.fromkeys(site.table for site in sites))
    entries = [private.expression(math.prod(site.shape)) for site in sites]
    footprint = Footprint(each.graph.nodes)
    return Sampled(once, _stacked(each, sites, tables), marks, entries, tables, random, endings, footprint)


def _site(node: fx.Node, strata: Strata | None) -> _Site:
    shape = mask_shape(value(node), node.args[2] if node.target == DROP else ())  # type: ignore[arg-type]
    rate = drop_rate(node)
    if rate is None or not 0 < rate < 1 or not value(node).is_floating_point():
        return _Site(node.target, shape, None, None)
    if strata is None:
        return _Site(DROP, shape, 1 - rate, None)
    table = strata.mask(1 - rate, value(node).dtype)
    return _Site(DROP, shape, None if table is None else 1 - rate, table)


def _drawn(like: Tensor, keep: Tensor | None, keys: Tensor | None, site: int) -> Tensor:
    """Stands for a site until the graph is stacked."""
    raise NotImplementedError


def _stacked(each: fx.GraphModule, sites: Sequence[_Site], tables: Sequence[Mask | None]) -> fx.GraphModule:
    to = Stacker()
    windows = {table: to.input(f"window_{place}") for place, table in enumerate(tables)}
    for node in each.graph.nodes:
        if node.target is _drawn:
            site = sites[node.args[3]]
            to.values[node] = _noisy(to, node, site, windows.get(site.table))
        elif node.op == "output":
            to.graph.output([x.node for x in to.of(node.args[0])])
        else:
            to.add(node)
    to.graph.eliminate_dead_code()
    return private.graph_module(each, to.graph)


def _noisy(to: Stacker, node: fx.Node, site: _Site, window: Any) -> Any:
    arguments: Sequence[Any] = node.args
    source, keep, keys, _ = arguments
    x, example, ndim = to.of(source), value(node), len(site.shape)
    is_whole = [*map(private.expression, site.shape)] == [*map(private.expression, example.shape)]
    if window is None and site.keep is not None and is_whole and example.is_cuda:
        # One kernel there. On a CPU it takes twice as long as what follows.
        return to.call(torch.dropout, to.stack(source), 1 - site.keep, True)
    sizes = [n if isinstance(n, int) else x.size(axis - ndim) for axis, n in enumerate(site.shape)]
    if window is None:
        numbers = to.call(torch.rand, [to.count, *sizes], dtype=torch.float32, device=example.device)
    else:
        numbers = window.gather(1, to.of(keys).long().expand(to.count, -1))
    if is_whole and ndim in (4, 5):
        numbers = to.call(_laid_out, numbers, sizes, x)
    elif window is not None:
        numbers = numbers.view(to.count, *sizes)
    if site.op != DROP:
        return to.call(_noise, numbers, site.op == GAUSSIAN, example.dtype)
    if site.keep is None:
        return to.call(dropped, x, to.aligned(keep, ndim), numbers)
    return x * numbers if window is not None else to.call(_masked, x, site.keep, numbers)


def _laid_out(numbers: Tensor, sizes: Sequence[int], like: Tensor) -> Tensor:
    """Any entry may take any number, so they take them in the order in which `like` is stored."""
    if like.stride(1 - len(sizes)) != 1:
        return numbers.view(numbers.shape[0], *sizes)
    return numbers.view(numbers.shape[0], sizes[0], *sizes[2:], sizes[1]).movedim(-1, 2)


def _masked(x: Tensor, keep: float, uniform: Tensor) -> Tensor:
    return x * uniform.lt_(keep).mul_(1 / keep).to(x.dtype)


def _noise(uniform: Tensor, gaussian: bool, dtype: torch.dtype) -> Tensor:
    return (torch.special.ndtri(uniform.clamp(1e-7, 1 - 1e-7)) if gaussian else uniform).to(dtype)
