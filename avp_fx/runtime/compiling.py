"""Makes a function of a graph: its own Python code, or that through Inductor."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx

from avp_fx.core import private
from avp_fx.core.private import sizes_of
from avp_fx.passes.lower.regions import with_regions
from avp_fx.runtime.interpreting import interpreted

Run = Callable[..., Sequence[Tensor]]

# With a symbolic batch, Inductor would move the columns out of channels-last for each convolution.
_INDUCTOR: dict[str, Any] = {"force_layout_optimization": True, "conv_1x1_as_mm": True}


def compile_seconds(module: fx.GraphModule) -> float:
    """Roughly how long Inductor takes over this graph, for a GPU."""
    return 20 + 0.03 * len(module.graph.nodes)


def executable(module: fx.GraphModule, compiles: bool) -> Run:
    if not compiles:
        return interpreted(module)
    examples = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    symbolic = ([a for a, n in enumerate(sizes_of(x)) if not n.is_number] for x in examples)
    varying = {place: axes for place, axes in enumerate(symbolic) if axes}
    module = with_regions(module, _region)
    compiled = torch.compile(private.forward_of(module), fullgraph=True, options=_INDUCTOR)
    seen: set[Any] = set()

    def run(*inputs: Any) -> Sequence[Tensor]:
        values = list(inputs)
        for place in varying:
            # A tensor of our own, as the mark would otherwise stay on the caller's.
            values[place] = values[place].clone() if values[place].requires_grad else values[place].detach()
            private.maybe_mark_dynamic(values[place], varying[place])
        if (key := (torch.is_grad_enabled(), *(values[place].shape for place in varying))) in seen:
            with suppress(private.FailOnRecompileLimitHit):
                return compiled(*values)
        seen.add(key)
        with private.any_batch_size(), private.any_number_of_recompiles():
            return compiled(*values)

    return run


def _region(module: fx.GraphModule) -> Run:
    forward = private.forward_of(module)
    marked = torch.compiler.nested_compile_region(lambda *inputs: forward(*inputs))

    # Generated code would look for PyTorch's own wrapper by its name.
    def region(*inputs: Any) -> Any:
        return marked(*inputs)

    return region
