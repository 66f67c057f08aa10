"""Rewrites a captured graph for sampling: what is fixed runs once, and the rest once for each sample."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from avp_fx.core.numerics import widened
from avp_fx.passes.editing import aten, entry, is_random, substitute, tidy, value
from avp_fx.passes.lower import kernels
from avp_fx.passes.lower.batches import split_at_entries
from avp_fx.passes.simplify.endings import Ending, find_endings
from avp_fx.passes.simplify.layers import BATCH_NORM
from avp_fx.passes.simplify.prune import prune
from avp_fx.rules.attention import ATTENTION
from avp_fx.rules.movement import unpooled
from avp_fx.rules.noise import DROP, GAUSSIAN, NOISE, dropped, mask_shape
from avp_fx.rules.recurrent import RECURRENT
from avp_fx.rules.registry import DECOMPOSITIONS


def _batch_norm(x: Tensor, *settings: Any) -> Any:
    """In float32, as PyTorch's kernel: a scale may overflow half precision, or cancel against its shift."""
    wide = [widened(t) if isinstance(t, Tensor) else t for t in (x, *settings)]
    result, *statistics = DECOMPOSITIONS[BATCH_NORM](*wide)
    return result if result.dtype == x.dtype else result.to(x.dtype), *statistics


# vmap has no rule for these.
_DECOMPOSED = (*RECURRENT, ATTENTION, BATCH_NORM, aten.adaptive_avg_pool2d.default)
_FOR_VMAP: dict[Any, Any] = {op: DECOMPOSITIONS[op] for op in _DECOMPOSED}
_FOR_VMAP[BATCH_NORM] = _batch_norm
_FOR_VMAP |= dict.fromkeys((aten.max_unpool2d.default, aten.max_unpool3d.default), unpooled)


class Sampled(NamedTuple):
    once: fx.GraphModule
    each: fx.GraphModule
    sites: Sequence[int | None]
    """Which of the values that `once` returns for `each` stand for a site's uniform tensor."""
    masks: Sequence[Sequence[Any]]
    """The symbolic shapes of those tensors, by site."""
    random: Sequence[bool]
    endings: Sequence[Ending | None]


def for_sampling(module: fx.GraphModule) -> Sampled:
    """Changes `module`."""
    graph = module.graph
    prune(graph)
    for node in list(graph.nodes):
        if node.target in _FOR_VMAP and is_random(node):
            substitute(node, _FOR_VMAP[node.target])
    tidy(graph)
    endings = find_endings(graph, detach=False)
    results: Any = graph.output_node().args[0]
    random = list(map(is_random, results))
    masks: list[Sequence[Any]] = []
    for node in [node for node in graph.nodes if node.target in NOISE]:
        with graph.inserting_before(node):
            uniform = graph.call_function(entry, (None, len(masks)))
        masks.append(mask_shape(value(node), node.args[2] if node.target == DROP else ()))
        if node.target == DROP:
            node.target, node.args = dropped, (*node.args[:2], uniform)
        else:
            node.target, node.args = _noise, (uniform, node.target == GAUSSIAN, value(node).dtype)
    for node in graph.find_nodes(op="call_function", target=aten.sym_size.int):
        node.op, node.target = "call_method", "size"
    kernels.use_channels_last(graph, [])
    kernels.free_layouts(graph)
    return Sampled(*split_at_entries(module), masks, random, endings)


def _noise(uniform: Tensor, gaussian: bool, dtype: torch.dtype) -> Tensor:
    return (torch.special.ndtri(uniform.clamp(1e-7, 1 - 1e-7)) if gaussian else uniform).to(dtype)
