"""Makes a function of a graph: a list of its steps, or what Inductor makes of it or of its regions."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import torch
from torch import Tensor, fx

from avp_fx.core import private
from avp_fx.core.private import sizes_of
from avp_fx.core.progress import stage
from avp_fx.passes.lower.broadcasts import store_before_broadcasts
from avp_fx.passes.lower.regions import chosen_regions, compiling_effort, with_regions
from avp_fx.passes.lower.ties import as_tensor, is_size, with_sizes_tied
from avp_fx.runtime.interpreting import interpreted

Run = Callable[..., Sequence[Tensor]]

# With a symbolic batch, Inductor would move the columns out of channels-last for each convolution.
_INDUCTOR: dict[str, Any] = {"force_layout_optimization": True, "conv_1x1_as_mm": True}
# As measured on a CPU.
_SECONDS_TO_START, _SECONDS_FOR_A_NODE = 10, 0.05


def compile_seconds(module: fx.GraphModule) -> float:
    """Roughly how long Inductor takes over this graph."""
    return _SECONDS_TO_START + _SECONDS_FOR_A_NODE * compiling_effort(module.graph)


def executable(module: fx.GraphModule, compiles: bool) -> Run:
    if not compiles:
        return interpreted(module)
    if not (regions := chosen_regions(module.graph)):
        return _compiled(module, "compiling")
    names = (f"compiling part {place} of {len(regions)}" for place in count(1))
    return interpreted(with_regions(module, regions, lambda region: _compiled(region, next(names))))


def _compiled(module: fx.GraphModule, task: str) -> Run:
    examples = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    symbolic = ([a for a, n in enumerate(sizes_of(x)) if not n.is_number] for x in examples)
    sizes = [place for place, x in enumerate(examples) if is_size(x)]
    varying = {place: axes for place, axes in enumerate(symbolic) if axes} | {place: [0] for place in sizes}
    module = with_sizes_tied(module)
    store_before_broadcasts(module.graph)
    compiled = torch.compile(private.forward_of(module), fullgraph=True, options=_INDUCTOR)
    seen: set[Any] = set()

    def run(*inputs: Any) -> Sequence[Tensor]:
        values = list(inputs)
        for place in sizes:
            values[place] = as_tensor(values[place])
        for place in varying:
            # A tensor of our own, as the mark would otherwise stay on the caller's.
            values[place] = values[place].clone() if values[place].requires_grad else values[place].detach()
            private.maybe_mark_dynamic(values[place], varying[place])
        if (key := (torch.is_grad_enabled(), *(values[place].shape for place in varying))) in seen:
            with suppress(private.FailOnRecompileLimitHit):
                return compiled(*values)
        seen.add(key)
        with stage(task), private.any_batch_size(), private.any_number_of_recompiles():
            return compiled(*values)

    return run
