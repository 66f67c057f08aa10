"""Runs a rewritten graph: compiled or not, a few rows at a time, and a large row in pieces."""

import math
from collections.abc import Sequence
from functools import cache, cached_property, partial

import sympy
import torch
from torch import Tensor

from avp_fx.core.free_memory import free_memory
from avp_fx.passes.analysis.memory import SMALL, Footprint, require_memory
from avp_fx.passes.editing import value
from avp_fx.passes.lower.batches import after_entries, axis_of, batch_of, split_at_entries
from avp_fx.passes.lower.pieces import in_pieces
from avp_fx.passes.lower.regions import is_worth_compiling
from avp_fx.passes.pipeline import Compilation
from avp_fx.runtime.compiling import Run, executable
from avp_fx.runtime.cuda_graphs import total_bytes
from avp_fx.runtime.interpreting import interpreted
from avp_fx.runtime.tiers import Way, tiered

# In chunks: glibc maps a larger tensor afresh each time, at a page fault a page.
_LARGE = 2.5
# In chunks: the faults of this much memory take as long as it does to rewrite a node for pieces.
_NODE_COST = 1 / 12
# A piece holds at most so many chunks at once, or so many times its weights.
_MOST_HELD, _HELD_FOR_WEIGHTS = 3, 4
# A call that holds so many of its largest tensor is deep, and gives up some speed for memory.
_DEEP = 32
# Of a GPU's memory. A call holds several such tensors at once, and some kernels index with 32 bits.
_CHUNK_SHARE, _MOST_CHUNK_BYTES, _USUAL_CHUNK_BYTES = 1 / 16, 2**32 - 1, 2**29
# Of a GPU's free memory: the allocator loses some between its blocks.
_USABLE = 0.7


def chunk_bytes(device: torch.device) -> int:
    """The largest tensor of a chunk. On a CPU it should stay in the cache; a GPU only needs a bound."""
    if device.type == "cpu":
        return 12 * 2**20
    return min(int(total_bytes(device) * _CHUNK_SHARE), _MOST_CHUNK_BYTES) or _USUAL_CHUNK_BYTES


class Runner:
    def __init__(self, state: Compilation, compiles: bool | None, recurs: bool = False) -> None:
        """Only a runner that `recurs` records its calls, or compiles unasked."""
        self._module, self._device, self._options = state.module, state.device, state.options
        # Once it has freed a block this large, glibc keeps a chunk's memory, which saves a page fault a page.
        torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
        self._batch, graph = batch_of(state.module), state.module.graph
        self._whole, self._later = Footprint(graph.nodes), dict.fromkeys(after_entries(graph))
        self._each = Footprint(self._later, self._whole)
        self._executable, self._split = cache(executable), cache(split_at_entries)
        self._is_worth_compiling = cache(is_worth_compiling)
        weights = 0 if state.frozen else len(state.captured.slots)
        self._tiered = tiered(state.module, weights, self._device if recurs else None, compiles)

    @cached_property
    def _once(self) -> Footprint:
        return Footprint((node for node in self._module.graph.nodes if node not in self._later), self._whole)

    def for_sizes(self, symbols: dict[sympy.Symbol, int]) -> Run:
        """Refuses, before anything is allocated, sizes that will not fit."""
        return self._tiered(partial(self._checked_way, symbols))

    def _checked_way(self, symbols: dict[sympy.Symbol, int], compiles: bool) -> Way:
        chunk = self._chunk(symbols)
        pieces = self._pieces(symbols, chunk)
        whole = self._way(symbols, pieces, compiles)
        lean = self._lean_way(symbols, chunk, whole.peak, compiles) or whole
        require_memory(lean.peak, self._device, self._options)
        # The compiler chooses for itself what to save.
        saved = max(whole.peak, 0 if compiles else self._whole.saved(symbols))
        # Memory may have been taken since. A GPU raises when it is full, but a host kills the process.
        checks = saved > 4 * SMALL and self._device.type == "cpu"
        if lean is whole and not checks:
            return whole

        def checked(*inputs: Tensor) -> Sequence[Tensor]:
            has_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
            if checks:
                require_memory(lean.peak, self._device, self._options)
            if checks and has_gradient:
                advice = "Gradients take most of that. If you need none, call it under torch.no_grad()."
                require_memory(saved, self._device, self._options, advice)
            return (whole if has_gradient else lean).run(*inputs)

        return Way(checked, lean.peak)

    def _chunk(self, symbols: dict[sympy.Symbol, int]) -> int:
        """Smaller than usual on a GPU that others have filled."""
        chunk = chunk_bytes(self._device)
        while total_bytes(self._device) and chunk > SMALL:
            peak = self._peak_in(symbols, self._pieces(symbols, chunk))
            if peak <= SMALL or peak <= _USABLE * free_memory(self._device)[0]:
                break
            chunk //= 2
        return chunk

    def _lean_way(
        self, symbols: dict[sympy.Symbol, int], chunk: int, peak: int, compiles: bool
    ) -> Way | None:
        """Where a single row is large: with its own tensors in pieces. `peak` is what it takes whole."""
        pieces = self._pieces(symbols, chunk)
        by_rows = pieces > 1
        if peak <= _LARGE * chunk or (by_rows and pieces < symbols[self._batch]):
            return None
        module = self._split(self._module)[1] if by_rows else self._module
        row, footprint = (self._piece(symbols, pieces), self._each) if by_rows else (symbols, self._whole)
        large = pieces * footprint.in_tensors_over(_LARGE * chunk, row)
        # The compiler fuses the same chains, and would take long over each piece.
        has_faults = self._device.type == "cpu" and not compiles
        pays = has_faults and large > len(module.graph.nodes) * _NODE_COST * chunk
        free = free_memory(self._device)[0] if large else math.inf
        if not (pays or peak > free) or (cut := in_pieces(module, row, chunk)) is None:
            return None
        run, lean_peak = interpreted(cut), Footprint(cut.graph.nodes).at(row)[0]
        if self._device.type == "cpu":
            # glibc still holds the pieces' memory when it maps the results.
            lean_peak += footprint.left(row)
        if by_rows:
            run, lean_peak = self._by_rows(pieces, run, compiles), self._peak(symbols, pieces, lean_peak)
        # Where little streams, pieces can take more memory than the whole.
        return Way(run, lean_peak) if lean_peak <= max(peak, free / 2) else None

    def _way(self, symbols: dict[sympy.Symbol, int], pieces: int, compiles: bool) -> Way:
        peak = self._peak_in(symbols, pieces)
        if self._batch is None or (pieces == 1 and not compiles):
            return Way(self._executable(self._module, compiles), peak)
        each = self._executable(self._split(self._module)[1], compiles)
        return Way(self._by_rows(pieces, each, compiles), peak)

    def _peak_in(self, symbols: dict[sympy.Symbol, int], pieces: int) -> int:
        if pieces == 1:
            return self._whole.at(symbols)[0]
        return self._peak(symbols, pieces, self._each.at(self._piece(symbols, pieces))[0])

    def _pieces(self, symbols: dict[sympy.Symbol, int], chunk: int) -> int:
        if self._batch is None:
            return 1
        rows = symbols[self._batch]
        one, two, (peak, largest) = (self._each.at({**symbols, self._batch: count}) for count in (1, 2, rows))
        budget = max(one[1], chunk)
        # A chunk of one row is a special case for the compiler, so either all chunks are such or none.
        if two[1] > budget:
            return max(1, rows)
        # Sweeps keep tensors of every layer. Each piece reads all the weights again, so it may hold as much.
        weights = self._each.read({**symbols, self._batch: 1}) if peak > _MOST_HELD * budget else 0
        held = max(_MOST_HELD * budget, weights * (1 if peak > _DEEP * largest else _HELD_FOR_WEIGHTS))
        return max(1, min(max(-(-largest // budget), -(-peak // held)), rows // 2))

    def _piece(self, symbols: dict[sympy.Symbol, int], pieces: int) -> dict[sympy.Symbol, int]:
        return {**symbols, self._batch: -(-symbols[self._batch] // pieces)}

    def _peak(self, symbols: dict[sympy.Symbol, int], pieces: int, of_a_piece: int) -> int:
        results = self._each.left(symbols)
        # The last piece runs beside the results of the others, and then all are copied into one.
        later = max(of_a_piece + results - self._each.left(self._piece(symbols, pieces)), 2 * results)
        return max(self._once.at(symbols)[0], self._once.left(symbols) + later)

    def _by_rows(self, pieces: int, each: Run, compiles: bool) -> Run:
        first, later, marks = self._split(self._module)
        once = self._executable(first, compiles and self._is_worth_compiling(first.graph, later.graph))
        axes = [axis_of(self._batch, x) for x in value(self._module.graph.output_node().args[0])]

        def by_rows(*inputs: Tensor) -> Sequence[Tensor]:
            values = zip(once(*inputs), marks, strict=True)
            chunks = [[x] * pieces if axis is None else x.tensor_split(pieces, axis) for x, axis in values]
            results = zip(zip(*map(each, *chunks), strict=True), axes, strict=True)
            return [found[0] if axis is None else torch.cat(found, axis) for found, axis in results]

        return by_rows if pieces > 1 else lambda *inputs: each(*once(*inputs))
