"""Runs a rewritten graph: compiled or not, and a few rows at a time where the batch is large."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from avp_fx.core import private
from avp_fx.core.memory import require_memory
from avp_fx.core.options import Options
from avp_fx.passes.analysis.cost import Footprint
from avp_fx.passes.lower.batches import Batched, batched, whole

Run = Callable[..., Sequence[Tensor]]

# With a symbolic batch, Inductor would move the columns out of channels-last for each convolution.
_INDUCTOR: dict[str, Any] = {"force_layout_optimization": True, "conv_1x1_as_mm": True}


def chunk_bytes(device: torch.device) -> int:
    """The largest tensor of a chunk. On a CPU it should stay in the cache; a GPU only needs a bound."""
    return 12 * 2**20 if device.type == "cpu" else 2**29


class Runner:
    def __init__(
        self, module: fx.GraphModule, device: torch.device, compiles: bool, options: Options
    ) -> None:
        self._module, self._device, self._compiles, self._options = module, device, compiles, options
        # Once it has freed a block this large, glibc keeps a chunk's memory, which saves a page fault a page.
        torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
        self._parts = batched(module)
        self._footprint = Footprint((self._parts.each if self._parts else module).graph)

    def for_sizes(self, symbols: dict[sympy.Symbol, int]) -> Run:
        """Refuses, before anything is allocated, sizes that will not fit."""
        parts, pieces = self._parts, 1
        peak, largest = self._footprint.at(symbols)
        if parts is not None:
            rows = symbols[parts.batch]
            one, two = (self._footprint.at({**symbols, parts.batch: count})[1] for count in (1, 2))
            budget = max(one, chunk_bytes(self._device))
            # A chunk of one row is a special case for the compiler, so either all chunks are such or none.
            pieces = max(1, rows if two > budget else min(-(-largest // budget), rows // 2))
            peak = self._footprint.at({**symbols, parts.batch: -(-rows // pieces)})[0]
        require_memory(peak, self._device, self._options)
        if parts is None or (pieces == 1 and not self._compiles):
            return self._whole
        return lambda *inputs: self._in_pieces(parts, pieces, inputs)

    @cached_property
    def _whole(self) -> Run:
        return executable(whole(self._module), self._compiles)

    @cached_property
    def _stages(self) -> tuple[Run, Run]:
        assert self._parts is not None
        return executable(self._parts.once, self._compiles), executable(self._parts.each, self._compiles)

    def _in_pieces(self, parts: Batched, pieces: int, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        once, each = self._stages
        values = once(*inputs)
        if pieces == 1:
            return each(*values)
        chunks = [
            [x] * pieces if axis is None else x.tensor_split(pieces, axis)
            for x, axis in zip(values, parts.inputs, strict=True)
        ]
        results = zip(*(each(*chunk) for chunk in zip(*chunks, strict=True)), strict=True)
        return [
            found[0] if axis is None else torch.cat(found, axis)
            for found, axis in zip(results, parts.outputs, strict=True)
        ]


def executable(module: fx.GraphModule, compiles: bool) -> Run:
    if not compiles:
        return private.forward_of(module)
    examples = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    varying = {
        place: axes
        for place, x in enumerate(examples)
        if isinstance(x, Tensor)
        and (axes := [a for a, n in enumerate(x.shape) if not private.expression(n).is_number])
    }
    compiled = torch.compile(private.forward_of(module), fullgraph=True, options=_INDUCTOR)
    seen: set[Any] = set()

    def run(*inputs: Any) -> Sequence[Tensor]:
        values = list(inputs)
        for place in varying:
            # A tensor of our own, as the mark would otherwise stay on the caller's.
            values[place] = (
                values[place].detach() if not values[place].requires_grad else values[place].clone()
            )
            private.maybe_mark_dynamic(values[place], varying[place])
        if (key := (torch.is_grad_enabled(), *(values[place].shape for place in varying))) in seen:
            return compiled(*values)
        seen.add(key)
        with private.any_batch_size():
            return compiled(*values)

    return run
