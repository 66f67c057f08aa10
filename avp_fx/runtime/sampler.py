"""Draws samples of one capture, in pieces, and streams them into moments."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from avp_fx.core import private
from avp_fx.core.correlation import Correlation
from avp_fx.core.errors import AvpError
from avp_fx.core.numerics import widened
from avp_fx.passes.analysis.memory import Footprint, require_memory
from avp_fx.passes.capture.export import Captured
from avp_fx.passes.lower.sampling import for_sampling
from avp_fx.passes.simplify.endings import Ending
from avp_fx.results.result import Link, Moments
from avp_fx.results.tally import Tallying
from avp_fx.runtime.compiling import executable
from avp_fx.runtime.runner import chunk_bytes

# All samples of an output are kept up to this many entries. Beyond that they are tallied, and a few stay
# to give `sample` its correlations.
_MOST_KEPT_ENTRIES = 2**25
_FEW_SAMPLES = 16
_TABLE_ENTRIES = 2**14


class _Stream:
    """Streams samples of one output into their moments."""

    def __init__(self, first: Tensor, samples: int, ending: Ending | None) -> None:
        if not first.is_floating_point():
            first = first.float()
        self.dtype, self.centre = first.dtype, widened(first.detach()).nan_to_num(0, 0, 0)
        self.count = 0
        self.first, self.second = torch.zeros_like(self.centre), torch.zeros_like(self.centre)
        self.kept: list[Tensor] = []
        self.link = None if ending is None else Link(ending.kind, ending.dim)
        self.room, self.tallying = samples, None
        if samples > _FEW_SAMPLES and samples * first.numel() > _MOST_KEPT_ENTRIES:
            kind, dim = (None, None) if ending is None else ending[:2]
            self.room = max(_FEW_SAMPLES, _MOST_KEPT_ENTRIES // first.numel())
            self.tallying = Tallying(first.shape, kind, dim)

    def add(self, samples: Tensor) -> None:
        apart = samples - self.centre
        if len(apart) == 1:  # a large output, whose temporaries are dear
            self.first.add_(apart[0])
            self.second.addcmul_(apart[0], apart[0])
        else:
            self.first.add_(apart.sum(0))
            self.second.add_(apart.square().sum(0))
        if self.count < self.room:
            self.kept.append(apart[: self.room - self.count])
        if self.tallying is not None:
            self.tallying.add(samples.to(apart.dtype), apart)
        self.count += len(samples)

    def moments(self, freedom: int) -> Moments:
        shift = self.first / self.count
        var = ((self.second - shift * self.first) / freedom).clamp_min(0).masked_fill(shift.isinf(), 0)
        kept = Correlation(torch.cat(self.kept).sub_(shift).nan_to_num_(0), kind="samples")
        tally = None if self.tallying is None else self.tallying.tally(shift, freedom)
        return Moments.trusted((self.centre + shift).to(self.dtype), var, kept, self.link, tally=tally)


class Sampler:
    def __init__(self, captured: Captured, samples: int, stratified: bool, compiles: bool, bar: bool) -> None:
        self._captured, self._samples, self._stratified, self._bar = captured, samples, stratified, bar
        self._whole = Footprint(captured.module.graph.nodes)
        self._graph = for_sampling(captured.module)
        self._device = captured.examples[-1].device if captured.examples else torch.get_default_device()
        self._footprint = Footprint(self._graph.each.graph.nodes)
        self._once = executable(self._graph.once, compiles)
        self._each = private.forward_of(self._graph.each)
        self._draw = torch.compile(self._chunk, fullgraph=True) if compiles else self._chunk
        self.accepts = private.shape_guard(captured.inputs)

    @property
    def portable(self) -> Callable[[Sequence[Tensor]], Any]:
        raise AvpError("monte_carlo cannot be exported, or compiled from outside. Pass it compile=True.")

    def for_shapes(self, tensors: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], Any]:
        symbols = self._captured.symbols(tensors)
        require_memory(self._whole.at(symbols)[0], self._device)
        masks = [[private.evaluate(private.expression(n), symbols) for n in x] for x in self._graph.masks]
        at_once = max(1, chunk_bytes(self._device) // max(1, self._footprint.at(symbols)[1]))
        return lambda inputs: self._sampled(inputs, masks, -(-self._samples // at_once))

    def _chunk(self, numbers: Tensor, table: Tensor | None, keys: Sequence[Any], fixed: Sequence[Any]) -> Any:
        def sample(number: Tensor) -> Any:
            drawn = [torch.rand(k, device=self._device) if table is None else table[k + number] for k in keys]
            sites = zip(fixed, self._graph.sites, strict=True)
            return self._each(*(x if site is None else drawn[site] for x, site in sites))

        return torch.func.vmap(sample, randomness="different")(numbers)

    def _sampled(self, tensors: Sequence[Tensor], masks: Sequence[Sequence[int]], pieces: int) -> Any:
        fixed = self._once(*self._captured.weights(), *tensors)
        table, keys = _strata(self._samples, masks, self._device) if self._stratified else (None, masks)
        chunks = torch.arange(self._samples, dtype=torch.int32, device=self._device).tensor_split(pieces)
        totals: list[Any] = []
        for numbers in tqdm(chunks, "Sampling", leave=False, disable=not self._bar):
            with private.any_batch_size():
                results = self._draw(numbers, table, keys, fixed)
            if not totals:
                for x, noisy, ending in zip(results, self._graph.random, self._graph.endings, strict=True):
                    totals.append(_Stream(x[0], self._samples, ending) if noisy else x[0].clone())
            for total, result in zip(totals, results, strict=True):
                if isinstance(total, _Stream):
                    total.add(result)
        # A stratified mean is nearly exact, so estimating it costs the variance no degree of freedom.
        freedom = self._samples - (not self._stratified)
        found = (x.moments(freedom) if isinstance(x, _Stream) else Moments.of(x) for x in totals)
        return self._captured.output.filled(found)


def _strata(samples: int, masks: Sequence[Any], device: torch.device) -> tuple[Tensor, list[Tensor]]:
    """A Latin hypercube too large to store: entry e of a mask takes `table[key[e] + t]` in sample t.

    The table holds many random orders of the strata, each twice over, and a key starts anywhere in one.
    """
    count = max(16, _TABLE_ENTRIES // samples)
    jitter = (torch.arange(count, device=device)[:, None] + torch.rand((), device=device)) / count
    orders = (torch.rand(count, samples, device=device).argsort(1) + jitter) / samples
    starts = (torch.randint(count * samples, shape, dtype=torch.int32, device=device) for shape in masks)
    return orders.repeat(1, 2).flatten(), [2 * start - start % samples for start in starts]
