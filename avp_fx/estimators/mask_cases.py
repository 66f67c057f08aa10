"""Conditions on a few masks, which one Gaussian describes badly.

The graph is propagated once for each of their likely values, stacked on a leading axis, and the
results are combined with their exact weights by the law of total covariance.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import combinations

import torch

from avp_fx.estimators.demand import SourceKey
from avp_fx.estimators.heuristics import FEW_MASKS_ERROR, MOST_CASES
from avp_fx.estimators.interface import Design, Estimator
from avp_fx.estimators.linearization import Conditioning
from avp_fx.estimators.run import Run


@dataclass(frozen=True, eq=False)
class MaskCases(Estimator):
    name = "mask cases"
    depth: int
    """How many drops are placed exactly."""

    @classmethod
    def obstacle(cls, design: Design) -> str:
        if not design.targets_suffice:
            return "it needs swept outputs"
        few = any(design.graph.nodes[n].variables < MOST_CASES for n in _masks(design, design.targets))
        return "" if few else "no small set of masks feeds a nonlinearity"

    @classmethod
    def offers(cls, design: Design) -> Iterator[Design]:
        nodes, masks = design.graph.nodes, 0
        sites = sorted(_masks(design, design.targets), key=lambda n: nodes[n].variables)
        sites = [n for n in sites if nodes[n].variables < MOST_CASES]
        for count, n in enumerate(sites, 1):
            masks += int(nodes[n].variables)
            for depth in range(1, masks + 1) if count.bit_count() == 1 or count == len(sites) else ():
                if (cases := sum(math.comb(masks, drops) for drops in range(depth + 1))) > MOST_CASES:
                    break
                yield design.plus(cls(depth), conditioned=tuple(sorted(sites[:count])), cases=cases)

    @classmethod
    def error_without(cls, design: Design) -> float:
        return sum(_errors(design).values())

    def work(self, design: Design) -> float:
        # The other estimators count the cases.
        return sum(design.graph.nodes[n].passes(16, design.cases / 2) for n in design.conditioned)

    def error(self, design: Design) -> float:
        errors = _errors(design)
        # The chances of 0, 1, … drops among the masks so far. After `depth` of them, the rest stay random.
        chances = [1.0] + [0.0] * self.depth
        for n in design.conditioned:
            rate, count, left = (
                design.graph.nodes[n].drop_rate or 0,
                int(design.graph.nodes[n].variables),
                0.0,
            )
            for _ in range(count):
                left += chances[-1] / count
                moved = [chance * rate for chance in chances[:-1]]
                chances = [
                    c - out + into for c, out, into in zip(chances, [*moved, 0], [0, *moved], strict=True)
                ]
            errors[n] *= left
        return sum(errors.values())

    def is_exact(self, design: Design) -> bool:
        return self.depth == sum(design.graph.nodes[n].variables for n in design.conditioned)

    def reason(self, design: Design) -> str:
        return f"the {design.cases} likeliest patterns of a few masks are propagated apart"

    def start(self, run: Run) -> None:
        sites = run.design.conditioned
        # Only the sites' rates and shapes are read, so the rest of this pass is pruned.
        scout = Run(run.design, run.linearized, run.rows)
        scout.advance(n for n in run.design.body if n <= max(sites))
        sources = [scout.sources[SourceKey(n, True)] for n in sites]
        sizes, like = [math.prod(source.block) for source in sources], sources[0].var
        patterns = like.new_tensor(_patterns(sum(sizes), self.depth)).split(sizes, 1)
        weights, shifts, spreads = like.new_ones(()), {}, {}
        for n, source, pattern in zip(sites, sources, patterns, strict=True):
            gain = scout.linear[n].gain
            assert gain is not None
            keep = 1 / (1 + gain.square())
            weights = weights * torch.where(pattern > 0, keep, torch.where(pattern < 0, 1 - keep, 1)).prod(1)
            shifts[n] = source.variables.tile(
                torch.where(pattern > 0, gain, torch.where(pattern < 0, -1 / gain, 0))
            )
            spreads[n] = source.variables.tile(1 - pattern.abs())
        run.conditioning = Conditioning(shifts, spreads, weights)

    def finish(self, run: Run) -> None:
        assert run.conditioning.weights is not None
        run.joint = run.joint.mixed(run.conditioning.weights)


def _masks(design: Design, ends: Iterable[int]) -> list[int]:
    """The masks that some Gaussian is fitted to on the way to `ends`."""
    before = design.graph.before_nonlinearity(ends) if design.matches_moments else ()
    return sorted(n for n in before if design.graph.nodes[n].drop_rate)


def _errors(design: Design) -> dict[int, float]:
    """By site, taking each to cause an equal share of the variance."""
    nodes, errors = design.graph.nodes, {}
    sites = len(design.graph.of_kind("noise", design.graph.before_nonlinearity(design.graph.outputs)))
    for n in _masks(design, design.graph.outputs):
        rate = nodes[n].drop_rate or 0
        errors[n] = FEW_MASKS_ERROR / (sites**2 * max(1, nodes[n].variables) * rate * (1 - rate))
    return errors


def _patterns(masks: int, depth: int) -> list[list[int]]:
    """Disjoint events that cover all outcomes: -1 is dropped, 1 is kept, 0 is left random.

    Every outcome with fewer than `depth` drops is an event; the others are grouped by where their
    first `depth` drops fall.
    """
    patterns = []
    for count in range(depth + 1):
        for dropped in combinations(range(masks), count):
            known = dropped[-1] if count == depth else masks
            patterns.append([-1 if mask in dropped else int(mask < known) for mask in range(masks)])
    return patterns
