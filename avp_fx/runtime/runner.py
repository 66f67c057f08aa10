"""Runs a rewritten graph: compiled or not, and a few rows at a time where the batch is large."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from avp_fx.core import private
from avp_fx.passes.analysis.memory import SMALL, Footprint, require_memory
from avp_fx.passes.editing import value
from avp_fx.passes.lower.batches import after_entries, axis_of, batch_of, sizes_of, split_at_entries
from avp_fx.passes.pipeline import Compilation

Run = Callable[..., Sequence[Tensor]]

# With a symbolic batch, Inductor would move the columns out of channels-last for each convolution.
_INDUCTOR: dict[str, Any] = {"force_layout_optimization": True, "conv_1x1_as_mm": True}


def chunk_bytes(device: torch.device) -> int:
    """The largest tensor of a chunk. On a CPU it should stay in the cache; a GPU only needs a bound."""
    return 12 * 2**20 if device.type == "cpu" else 2**29


class Runner:
    def __init__(self, state: Compilation, compiles: bool) -> None:
        self._module, self._device, self._options = state.module, state.device, state.options
        # Once it has freed a block this large, glibc keeps a chunk's memory, which saves a page fault a page.
        torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
        self._batch, self._compiles, graph = batch_of(state.module), compiles, state.module.graph
        self._whole, later = Footprint(graph.nodes), dict.fromkeys(after_entries(graph))
        self._once, self._each = (
            Footprint(node for node in graph.nodes if node not in later),
            Footprint(later),
        )
        self._executable, self._split = cache(partial(executable, compiles=compiles)), cache(split_at_entries)

    def for_sizes(self, symbols: dict[sympy.Symbol, int]) -> Run:
        """Refuses, before anything is allocated, sizes that will not fit."""
        pieces = self._pieces(symbols)
        peak, run = self._peak(symbols, pieces), self._run(pieces)
        require_memory(peak, self._device, self._options)
        # The compiler chooses for itself what to save.
        saved = 0 if self._compiles else self._whole.saved(symbols)
        if max(peak, saved) <= 4 * SMALL or self._device.type != "cpu":
            return run

        # Memory may have been taken since. A GPU raises when it is full, but a host kills the process.
        def checked(*inputs: Tensor) -> Sequence[Tensor]:
            require_memory(peak, self._device, self._options)
            if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
                advice = "Gradients take most of that. If you need none, call it under torch.no_grad()."
                require_memory(saved, self._device, self._options, advice)
            return run(*inputs)

        return checked

    def _pieces(self, symbols: dict[sympy.Symbol, int]) -> int:
        if self._batch is None:
            return 1
        rows = symbols[self._batch]
        one, two, largest = (self._each.at({**symbols, self._batch: count})[1] for count in (1, 2, rows))
        budget = max(one, chunk_bytes(self._device))
        # A chunk of one row is a special case for the compiler, so either all chunks are such or none.
        return max(1, rows if two > budget else min(-(-largest // budget), rows // 2))

    def _peak(self, symbols: dict[sympy.Symbol, int], pieces: int) -> int:
        if self._batch is None or pieces == 1:
            return self._whole.at(symbols)[0]
        piece = {**symbols, self._batch: -(-symbols[self._batch] // pieces)}
        results = self._each.left(symbols)
        # The last piece runs beside the results of the others, and then all are copied into one.
        later = max(self._each.at(piece)[0] + results - self._each.left(piece), 2 * results)
        return max(self._once.at(symbols)[0], self._once.left(symbols) + later)

    def _run(self, pieces: int) -> Run:
        batch = self._batch
        if batch is None or (pieces == 1 and not self._compiles):
            return self._executable(self._module)
        *parts, marks = self._split(self._module)
        once, each = map(self._executable, parts)
        axes = [axis_of(batch, example) for example in value(self._module.graph.output_node().args[0])]

        def in_pieces(*inputs: Tensor) -> Sequence[Tensor]:
            values = zip(once(*inputs), marks, strict=True)
            chunks = [[x] * pieces if axis is None else x.tensor_split(pieces, axis) for x, axis in values]
            results = zip(zip(*map(each, *chunks), strict=True), axes, strict=True)
            return [found[0] if axis is None else torch.cat(found, axis) for found, axis in results]

        return in_pieces if pieces > 1 else lambda *inputs: each(*once(*inputs))


def executable(module: fx.GraphModule, compiles: bool) -> Run:
    if not compiles:
        return private.forward_of(module)
    examples = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    symbolic = ([a for a, n in enumerate(sizes_of(x)) if not n.is_number] for x in examples)
    varying = {place: axes for place, axes in enumerate(symbolic) if axes}
    compiled = torch.compile(private.forward_of(module), fullgraph=True, options=_INDUCTOR)
    seen: set[Any] = set()

    def run(*inputs: Any) -> Sequence[Tensor]:
        values = list(inputs)
        for place in varying:
            # A tensor of our own, as the mark would otherwise stay on the caller's.
            values[place] = values[place].clone() if values[place].requires_grad else values[place].detach()
            private.maybe_mark_dynamic(values[place], varying[place])
        if (key := (torch.is_grad_enabled(), *(values[place].shape for place in varying))) in seen:
            return compiled(*values)
        seen.add(key)
        with private.any_batch_size():
            return compiled(*values)

    return run
