"""Picks, among all that the estimators offer, the design that reaches a given error soonest."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from avp_fx.core.options import Options
from avp_fx.estimators import ESTIMATORS, heuristics
from avp_fx.estimators.graph import NoiseGraph
from avp_fx.estimators.interface import Design, Estimator


class Decision(NamedTuple):
    design: Design
    left_out: dict[str, str]
    """For each estimator that is not in the design: why."""
    notes: tuple[str, ...] = ()

    def replaced(
        self, design: Design, note: str, why: str = "the stronger plan does without it"
    ) -> "Decision":
        reasons = dict.fromkeys((e.name for e in self.design.estimators), why)
        unused = {kind.name for kind in ESTIMATORS if not design.uses(kind)}
        return Decision(
            design,
            {k: why for k, why in (self.left_out | reasons).items() if k in unused},
            (note,) * bool(note),
        )


def candidates(design: Design, kinds: Sequence[type[Estimator]]) -> Iterator[Design]:
    """Every way to complete `design` with at most one offer of each kind."""
    if not kinds:
        yield design
        return
    kind, *later = kinds
    if (error := kind.error_without(design)) < math.inf:
        yield from candidates(replace(design, error_left=design.error_left + error), later)
    for offer in () if kind.obstacle(design) else kind.offers(design):
        yield from candidates(offer, later)


def choose(designs: Sequence[Design]) -> Design:
    """Sampling's squared error falls as 1 / cost, so the least product gains most over it."""
    budget = max(heuristics.BUDGET, heuristics.LEEWAY * min(design.own_cost for design in designs))
    fits = sum(node.kind == "nonlinear" for node in designs[0].graph.nodes)
    floor = heuristics.LEAST_ERROR + fits * heuristics.ERROR_OF_A_FIT
    designs = [design for design in designs if design.own_cost <= heuristics.LEEWAY * budget]
    # What none of them can remove would only hide the differences between them.
    common = min(design.error_left for design in designs)
    sound = [design for design in designs if design.error - common <= heuristics.TOLERATED_ERROR]
    pool = [d for d in sound if d.own_cost <= budget] or sound or [d for d in designs if d.own_cost <= budget]
    return min(pool, key=lambda design: design.own_cost * (floor + design.error - common))


def plan(graph: NoiseGraph, options: Options) -> Decision:
    start = Design(graph, options)
    kinds = ESTIMATORS[-1:] if start.diagonal_only else ESTIMATORS
    designs = list(candidates(start, kinds))
    best, left_out = choose(designs), {}
    for kind in (kind for kind in kinds if not best.uses(kind)):
        if costs := [design.cost for design in designs if design.uses(kind)]:
            verdict = "is over the budget" if min(costs) > max(heuristics.BUDGET, best.cost) else "gains less"
            left_out[kind.name] = f"a plan with it, of {min(costs):,.0f} passes or more, {verdict}"
        else:
            earlier = (e for e in best.estimators if kinds.index(type(e)) < kinds.index(kind))
            left_out[kind.name] = kind.obstacle(replace(best, estimators=tuple(earlier)))
    return Decision(best, left_out)


def stronger(design: Design, rows: int) -> list[Design]:
    """Others to try on some rows where `design` has failed, cheapest first: the best of each kind."""
    kinds: dict[Any, Design] = {}
    for other in sorted(_within_reach(design, rows), key=lambda other: (other.error, other.cost)):
        kinds.setdefault(_kind(other), other)
    others = [x for x in kinds.values() if _kind(x) != _kind(design) or x.cost > design.cost]
    return sorted(others[: heuristics.MOST_STRONGER_PLANS], key=lambda other: other.cost)


def forward_only(design: Design, rows: int) -> Design | None:
    """One that carries every node's covariance forward in one case, if any is within reach."""
    plain = [x for x in _within_reach(design, rows) if not x.targets and x.cases == 1]
    return min(plain, key=lambda other: other.error * other.cost**0.5, default=None)


def _kind(design: Design) -> Any:
    return tuple(map(type, design.estimators)), design.fixed, design.cases


def _within_reach(design: Design, rows: int) -> list[Design]:
    start = Design(design.graph, design.options)
    every = candidates(start, ESTIMATORS[-1:] if start.diagonal_only else ESTIMATORS)
    return [other for other in every if _fits(other, design, rows)]


def _fits(other: Design, design: Design, rows: int) -> bool:
    """Whether its cost is bearable, and the columns of all its nodes fit in memory at once."""
    small = other.cost * other.graph.forward_work <= heuristics.SMALL_WORK
    nodes = other.graph.nodes
    # Beside its columns and sweeps, a node keeps a mean, a variance, a slope and a source.
    tensors = 4 + other.width + sum(nodes[n].entries for n in other.targets)
    entries = rows * other.cases * tensors * sum(node.size for node in nodes)
    cheap = small or other.cost <= heuristics.STRONGER_COST * max(design.cost, heuristics.BUDGET)
    return cheap and entries <= heuristics.MOST_ENTRIES_TO_TRY
