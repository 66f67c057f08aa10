"""Draws samples of one capture, in pieces, and streams them into moments."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any

import sympy
import torch
from torch import Tensor

from avp_fx.core import private
from avp_fx.core.correlation import Correlation
from avp_fx.core.errors import AvpError
from avp_fx.core.free_memory import free_memory
from avp_fx.core.numerics import widened
from avp_fx.core.progress import counted
from avp_fx.core.strata import Strata
from avp_fx.passes.analysis.memory import SMALL, Footprint, require_memory
from avp_fx.passes.capture.export import Captured
from avp_fx.passes.editing import is_random, value
from avp_fx.passes.lower.sampling import for_sampling
from avp_fx.passes.simplify.endings import Ending
from avp_fx.results.result import Link, Moments
from avp_fx.results.tally import Tallying
from avp_fx.runtime.compiling import Run, executable
from avp_fx.runtime.cuda_graphs import total_bytes
from avp_fx.runtime.runner import chunk_bytes
from avp_fx.runtime.tiers import Way, tiered

# All samples of an output are kept up to this many entries. Beyond that they are tallied, and a few stay
# to give `sample` its correlations.
_MOST_KEPT_ENTRIES = 2**25
_FEW_SAMPLES = 16
# On a CPU, `var` is slow beyond this.
_FEW_ENTRIES = 2**12


def _link(ending: Ending | None) -> Link | None:
    return None if ending is None else Link(ending.kind, ending.dim)


def _at_once(samples: Tensor, freedom: int, ending: Ending | None) -> Moments:
    """The moments of all the samples of one output, in half the operators of a `_Stream`."""
    is_slow = samples.is_cpu and samples.numel() > _FEW_ENTRIES
    if is_slow or not samples.is_floating_point() or not 0 < samples.numel() <= _MOST_KEPT_ENTRIES:
        stream = _Stream(samples[0], len(samples), ending)
        stream.add(samples)
        return stream.moments(freedom)
    wide = widened(samples)
    mean = wide.mean(0)
    var = wide.var(0, correction=samples.shape[0] - freedom).masked_fill(mean.isinf(), 0)
    kept = Correlation((wide - mean).nan_to_num_(0, 0, 0), kind="samples")
    return Moments.trusted(mean if wide is samples else mean.to(samples.dtype), var, kept, _link(ending))


class _Stream:
    """Streams samples of one output into their moments."""

    def __init__(self, first: Tensor, samples: int, ending: Ending | None) -> None:
        first = first if first.is_floating_point() else first.float()
        self.dtype, self.centre = first.dtype, widened(first.detach()).nan_to_num(0, 0, 0)
        self.count = 0
        self.kept: list[Tensor] = []
        self.link = _link(ending)
        self.room, self.tallying = samples, None
        if samples > _FEW_SAMPLES and samples * first.numel() > _MOST_KEPT_ENTRIES:
            kind, dim = (None, None) if ending is None else ending[:2]
            self.room = max(_FEW_SAMPLES, _MOST_KEPT_ENTRIES // first.numel())
            self.tallying = Tallying(first.shape, kind, dim)

    def add(self, samples: Tensor) -> None:
        apart = samples - self.centre
        if not self.count:
            self.first, self.second = apart.sum(0), (apart * apart).sum(0)
        elif len(apart) == 1:  # a large output, whose temporaries are dear
            self.first.add_(apart[0])
            self.second.addcmul_(apart[0], apart[0])
        else:
            self.first.add_(apart.sum(0))
            self.second.add_((apart * apart).sum(0))
        if self.count < self.room:
            self.kept.append(apart if self.tallying is None else apart[: self.room - self.count])
        if self.tallying is not None:
            self.tallying.add(samples.to(apart.dtype), apart)
        self.count += len(samples)

    def moments(self, freedom: int) -> Moments:
        shift = self.first / self.count
        var = self.second.addcmul(shift, self.first, value=-1).div_(freedom).clamp_min_(0)
        var = var.masked_fill(shift.isinf(), 0)
        apart = self.kept[0] - shift if len(self.kept) == 1 else torch.cat(self.kept).sub_(shift)
        kept = Correlation(apart.nan_to_num_(0), kind="samples")
        tally = None if self.tallying is None else self.tallying.tally(shift, freedom)
        return Moments.trusted((self.centre + shift).to(self.dtype), var, kept, self.link, tally=tally)


class Sampler:
    def __init__(
        self, captured: Captured, samples: int, stratified: bool, compiles: bool | None, bar: bool
    ) -> None:
        self._captured, self._samples, self._bar = captured, samples, bar
        self._whole = Footprint(captured.module.graph.nodes)
        self._device = value(next(filter(is_random, captured.module.graph.nodes))).device
        self._strata = Strata(samples, self._device) if stratified else None
        self._graph = for_sampling(captured.module, self._strata)
        self._executable = cache(executable)
        weights = len(captured.slots)
        self._tiered = tiered(captured.module, weights, self._device, compiles, draws=True, replays=not bar)
        self.accepts = private.shape_guard(captured.inputs)

    @property
    def portable(self) -> Callable[[Sequence[Tensor]], Any]:
        raise AvpError("monte_carlo cannot be exported, or compiled from outside. Pass it compile=True.")

    def for_shapes(self, tensors: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], Any]:
        symbols = self._captured.symbols(tensors)
        require_memory(self._whole.at(symbols)[0], self._device)
        run = self._tiered(partial(self._way, symbols))
        weights, output = self._captured.weights, self._captured.output
        return lambda inputs: output.filled(run(*weights(), *inputs))

    def _way(self, symbols: dict[sympy.Symbol, int], compiles: bool) -> Way:
        peak, largest = self._graph.footprint.at(symbols)
        at_once = min(self._samples, chunk_bytes(self._device) // max(1, largest))
        # A site's numbers and its mask are alive beside its result.
        peak += 2 * largest
        if total_bytes(self._device) and at_once * peak > SMALL:
            at_once = int(min(at_once, free_memory(self._device)[0] / (2 * peak)))
        pieces = -(-self._samples // max(1, at_once))
        chunks = list(pairwise(self._samples * piece // pieces for piece in range(pieces + 1)))
        entries = [private.evaluate(n, symbols) for n in self._graph.entries] if self._strata else []
        once, each = (self._executable(x, compiles) for x in (self._graph.once, self._graph.each))
        run = partial(self._sampled, once, each, entries, chunks)
        return Way(run, max(self._whole.at(symbols)[0], at_once * peak) + 4 * sum(entries))

    def _sampled(
        self, once: Run, each: Run, entries: Sequence[int], chunks: Sequence[tuple[int, int]], *inputs: Tensor
    ) -> list[Any]:
        graph, fixed, tables = self._graph, once(*inputs), []
        if self._strata is not None:
            keys, tables = self._strata.keys(entries), list(map(self._strata.table, graph.tables))
            fixed = [x if site is None else keys[site] for x, site in zip(fixed, graph.sites, strict=True)]
        # A stratified mean is nearly exact, so estimating it costs the variance no degree of freedom.
        freedom = self._samples - (self._strata is None)
        if len(chunks) == 1 and not self._bar:
            outputs = zip(each(self._samples, *tables, *fixed), graph.random, graph.endings, strict=True)
            return [
                _at_once(x, freedom, end) if noisy else Moments.of(x.clone()) for x, noisy, end in outputs
            ]
        totals: list[Any] = []
        for start, stop in counted(chunks, "Sampling", self._bar):
            results = each(stop - start, *[table[start:stop] for table in tables], *fixed)
            if not totals:
                for x, noisy, ending in zip(results, graph.random, graph.endings, strict=True):
                    totals.append(_Stream(x[0], self._samples, ending) if noisy else x.clone())
            for total, result in zip(totals, results, strict=True):
                if isinstance(total, _Stream):
                    total.add(result)
        return [x.moments(freedom) if isinstance(x, _Stream) else Moments.of(x) for x in totals]
