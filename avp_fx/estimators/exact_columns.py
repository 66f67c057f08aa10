"""One column of a factor U for each variable of some sources. Their covariance is U Uᵀ."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.core.layout import Map, stored_like
from avp_fx.core.numerics import root, with_columns
from avp_fx.estimators.belief import Belief, Part
from avp_fx.estimators.heuristics import MOST_LOW_RANK_COLUMNS, doubling_prefixes
from avp_fx.estimators.interface import Design, Estimator, SourceKey
from avp_fx.estimators.run import Run


@dataclass(frozen=True, eq=False)
class ExactColumns(Estimator):
    name = "exact columns"
    taken: int = 0
    """How many columns are in use before its first source."""

    @classmethod
    def obstacle(cls, design: Design) -> str:
        if not design.untracked:
            return "no source needs columns"
        return "" if any(_selections(design)) else "its sources are too large, or vary in size"

    @classmethod
    def offers(cls, design: Design) -> Iterator[Design]:
        return (design.plus(cls(sources=keys)) for keys in _selections(design))

    @classmethod
    def error_without(cls, design: Design) -> float:
        return math.inf if design.untracked and design.options.cov == "full" else 0.0

    def work(self, design: Design) -> float:
        widths: list[float] = []
        work = total = 0.0
        for n, node in enumerate(design.graph.nodes):
            carries = n in design.demand.carriers
            width = max((widths[x] for x in node.operands if carries), default=0)
            work += node.pushes(width) + node.passes(2 * (n in design.demand.corrected), width)
            for key in self.sources & {SourceKey(n, True), SourceKey(n, False)}:
                width = total = total + design.cases * _count(design, key)
                work += node.passes(3, width)
            widths.append(width)
        return work

    def width(self, design: Design) -> float:
        return sum(_count(design, key) for key in self.sources)

    def reason(self, design: Design) -> str:
        whose = "each source" if self.sources == set(design.demand.wanted) else "some noise sites"
        return f"a column for each variable of {whose}"

    def form(self, design: Design, n: int) -> tuple[str, str] | None:
        if design.present(n) != {self}:
            return None
        return "low-rank" if None in design.arriving[n] else "full", "each source has columns of its own"

    def carry(self, run: Run, n: int, operands: Sequence[Belief], belief: Belief) -> Belief:
        widths = [x.parts[self.name].columns.shape[0] for x in operands if self.name in x.parts]
        if not widths:
            return belief
        width: Any = reduce(torch.sym_max, widths)
        return belief.with_part(self.name, Factor(run.linear[n].push(*(_padded(x, width) for x in operands))))

    def admit(self, run: Run, key: SourceKey, belief: Belief) -> Belief:
        source, like = run.sources[key], belief.mean
        earlier = (x().shape[0] for other, x in reversed(run.directions.items()) if other in self.sources)
        identity = torch.eye(math.prod(source.block), dtype=like.dtype, device=like.device)
        directions = F.pad(identity, [0, 0, next(earlier, self.taken), 0])
        run.directions[key] = lambda: directions
        columns = source.response(stored_like(source.arranged(directions), like))
        if self.name in belief.parts:
            columns = _padded(belief, directions.shape[0]) + columns
        return belief.with_part(self.name, Factor(columns))


def _count(design: Design, key: SourceKey) -> float:
    return count if (count := design.demand.sources[key]) < math.inf else design.graph.nodes[key.node].size


def _selections(design: Design) -> Iterator[frozenset[SourceKey]]:
    """Every source; or the smallest or the last sites, whose few variables a sketch serves worst."""
    counts, options = design.untracked, design.options
    sites = [key for key in counts if key.is_site and options.cov != "full"]
    orders = sorted(sites, key=counts.__getitem__), sites[::-1]
    most = options.rank or (MOST_LOW_RANK_COLUMNS if options.cov == "lowrank" else math.inf)
    for keys in dict.fromkeys(map(frozenset, [counts, *(x for o in orders for x in doubling_prefixes(o))])):
        if options.cov == "full" or sum(map(counts.__getitem__, keys)) < most + 1:
            yield keys


def _padded(belief: Belief, width: int) -> Tensor:
    part = belief.parts.get(ExactColumns.name)
    return belief.zeros(width) if part is None else with_columns(part.columns, width)


@dataclass(frozen=True)
class Factor(Part):
    columns: Tensor

    def variance(self, push: Map) -> Tensor:
        return push(self.columns).square().sum(0)

    def covariance(self, other: Any, own: Belief, others: Belief) -> Tensor:
        return self.expected(torch.mul, other, False)

    def expected(self, bilinear: Map, other: Any, mostly_cancels: bool) -> Tensor:
        # Sources take their columns in order, so the older tensor's columns are a prefix of the other's.
        common = torch.sym_min(self.columns.shape[0], other.columns.shape[0])
        return bilinear(self.columns[:common], other.columns[:common]).sum(0)

    def given(self, whole: Belief, side: Belief, along: Callable[..., Tensor], seen: Tensor) -> Belief:
        seen = with_columns(seen, self.columns.shape[0])
        if len(whole.parts) == 1:
            # Later sources hold the rest of t, and this stands for their columns too.
            seen = seen / (1 + root((1 - seen.square().sum(0)).clamp_min(0)))
        return side.with_part(ExactColumns.name, Factor(self.columns - along(seen)))
