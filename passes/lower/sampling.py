"""Rewrites a captured graph for sampling: what is fixed runs once, and the rest once for each sample."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from avp_fx.passes.editing import is_random, substitute, tidy, value
from avp_fx.passes.lower import kernels
from avp_fx.passes.lower.batches import cut
from avp_fx.passes.simplify.endings import Ending, find_endings
from avp_fx.passes.simplify.prune import prune
from avp_fx.rules.attention import ATTENTION
from avp_fx.rules.noise import DROP, GAUSSIAN, NOISE, dropped, mask_shape
from avp_fx.rules.recurrent import RECURRENT
from avp_fx.rules.registry import DECOMPOSITIONS

aten = torch.ops.aten


def _unpooled(x: Tensor, indices: Tensor, size: Sequence[int], *_: Any) -> Tensor:
    flat = x.flatten(-len(size))
    canvas = flat.new_zeros(*flat.shape[:-1], math.prod(size))
    return canvas.scatter(-1, indices.flatten(-len(size)), flat).unflatten(-1, size)


# vmap has no rule for these.
_FOR_VMAP: dict[Any, Any] = {
    **{
        op: DECOMPOSITIONS[op]
        for op in (
            *RECURRENT,
            ATTENTION,
            aten._native_batch_norm_legit_no_training.default,
            aten.adaptive_avg_pool2d.default,
        )
    },
    **dict.fromkeys((aten.max_unpool2d.default, aten.max_unpool3d.default), _unpooled),
}


@dataclass(frozen=True)
class Sampled:
    once: fx.GraphModule
    """Takes the captured graph's inputs."""
    each: fx.GraphModule
    """Takes a uniform tensor for each site, then what `once` returned."""
    masks: Sequence[Sequence[Any]]
    """The symbolic shapes of those tensors."""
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
    uniforms, masks = [], []
    for node in [node for node in graph.nodes if node.target in NOISE]:
        with graph.inserting_before(node):
            uniforms.append(graph.call_function(torch.rand))
        masks.append(mask_shape(value(node), node.args[2] if node.target == DROP else ()))
        if node.target == DROP:
            node.target, node.args = dropped, (*node.args[:2], uniforms[-1])
        else:
            node.target, node.args = _noise, (uniforms[-1], node.target == GAUSSIAN, value(node).dtype)
    for node in graph.find_nodes(op="call_function", target=aten.sym_size.int):
        node.op, node.target = "call_method", "size"
    once, each = cut(module, uniforms)
    kernels.use_channels_last(once.graph, [])
    for part in (once, each):
        kernels.free_layouts(part.graph)
        part.recompile()
    return Sampled(once, each, masks, random, endings)


def _noise(uniform: Tensor, gaussian: bool, dtype: torch.dtype) -> Tensor:
    return (torch.special.ndtri(uniform.clamp(1e-7, 1 - 1e-7)) if gaussian else uniform).to(dtype)
