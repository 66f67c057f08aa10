"""Picks, among all that the estimators offer, the design that reaches a given error soonest."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from avp_fx.core.options import Options
from avp_fx.estimators import ESTIMATORS, heuristics
from avp_fx.estimators.graph import NoiseGraph
from avp_fx.estimators.interface import Design, Estimator


class Decision(NamedTuple):
    design: Design
    left_out: dict[str, str]
    """For each estimator that is not in the design: why."""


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
