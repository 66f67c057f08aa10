"""Fixes a few masks, which one Gaussian describes badly, at each of several values.

The graph is propagated once for each case, stacked on a leading axis. With all 2ⁿ cases and their
exact weights, the law of total covariance is exact. With the n + 1 that drop at most one mask, the
drops' effects Δᵢ are taken to add, which leaves an error of second order in their rates pᵢ:

    mean = f₀ + Σ pᵢ Δᵢ,    covariance = Σ pᵢ (1 − pᵢ) Δᵢ Δᵢᵀ + the cases' own
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from avp_fx.core.correlation import Correlation, Estimate
from avp_fx.core.numerics import root
from avp_fx.estimators import heuristics
from avp_fx.estimators.interface import Design, Estimator, SourceKey
from avp_fx.estimators.linearization import Conditioning
from avp_fx.estimators.run import Joint, Run


@dataclass(frozen=True, eq=False)
class MaskCases(Estimator):
    name = "mask cases"
    exhaustive: bool

    @classmethod
    def obstacle(cls, design: Design) -> str:
        if design.targets and not design.targets_suffice:
            return "only some outputs are swept"
        if not design.targets and not all(_masks(design, [n]) for n in design.graph.outputs):
            return "no mask feeds a nonlinearity before some output"
        return "" if any(cls.offers(design)) else "no small set of masks feeds a nonlinearity"

    @classmethod
    def offers(cls, design: Design) -> Iterator[Design]:
        nodes = design.graph.nodes
        sites = sorted(
            _masks(design, design.targets or design.graph.outputs), key=lambda n: nodes[n].variables
        )
        for fixed in heuristics.doubling_prefixes(sites):
            masks = sum(nodes[n].variables for n in fixed)
            sources = frozenset(SourceKey(n, True) for n in fixed)
            rare = masks > 1 and _expected_drops(design, fixed) <= heuristics.MOST_EXPECTED_DROPS
            for cases in [masks + 1] * rare + [2**masks] if 0 < masks < heuristics.MOST_CASES else ():
                if cases <= heuristics.MOST_CASES:
                    offer = cls(cases == 2**masks, sources=sources)
                    yield design.plus(offer, fixed=tuple(sorted(fixed)), cases=int(cases))

    @classmethod
    def error_without(cls, design: Design) -> float:
        return sum(_errors(design).values())

    def work(self, design: Design) -> float:
        # The other estimators count the cases.
        return sum(design.graph.nodes[n].passes(16, design.cases / 4) for n in design.fixed)

    def error(self, design: Design) -> float:
        rate = max(design.graph.nodes[n].drop_rate for n in design.fixed)
        others = sum(error for n, error in _errors(design).items() if n not in design.fixed)
        joint_drops = heuristics.JOINT_DROPS_ERROR * rate * _expected_drops(design, design.fixed) ** 2
        return others + (0 if self.exhaustive else joint_drops)

    def is_exact(self, design: Design) -> bool:
        return self.exhaustive

    def reason(self, design: Design) -> str:
        which = "every value" if self.exhaustive else "each single drop"
        return f"{design.cases} cases propagate {which} of a few masks apart"

    def form(self, design: Design, n: int) -> tuple[str, str] | None:
        return (f"{design.cases} cases", "each case fixes its noise") if n in design.demand.certain else None

    def start(self, run: Run) -> None:
        sites = run.design.fixed
        # Only the sites' rates are read, so the rest of this pass is pruned.
        scout = Run(run.design, run.linearized, run.rows)
        scout.advance(n for n in run.design.body if n <= max(sites))
        variables = [run.rows(n).collapsed(run.design.graph.nodes[n].shared) for n in sites]
        sizes, like = [math.prod(rows.block) for rows in variables], scout.linear[sites[0]].mean
        masks = range(sum(sizes))
        single = [[int(mask == one) for mask in masks] for one in (None, *masks)]
        dropped = like.new_tensor(list(product((0, 1), repeat=len(masks))) if self.exhaustive else single) > 0
        shifts, rates = {}, []
        for n, rows, drops in zip(sites, variables, dropped.split(sizes, 1), strict=True):
            gain = scout.linear[n].gain
            assert gain is not None
            shifts[n] = rows.tile(torch.where(drops, -1 / gain, gain))
            rates.append((gain.square() / (1 + gain.square())).expand(drops.shape[1]))
        rate = torch.cat(rates)
        weights = torch.where(dropped, rate, 1 - rate).prod(1) if self.exhaustive else rate
        run.conditioning = Conditioning(shifts, weights)

    def read(self, run: Run, n: int) -> Estimate | None:
        """Without sweeps: a column for each case, beside the cases' own."""
        if run.design.targets or (weights := run.conditioning.weights) is None:
            return None
        belief = run.beliefs[n]
        weights = weights.reshape(-1, *[1] * (belief.mean.ndim - 1))
        means = belief.mean.expand(run.design.cases, *belief.mean.shape[1:])
        if self.exhaustive:
            mean, shares = (weights * means).sum(0), weights
            between = root(weights) * (means - mean)
        else:
            mean, shares = means[0] + (weights * (means[1:] - means[0])).sum(0), _shares(weights)
            between = root(weights * (1 - weights)) * (means[1:] - means[0])
        var, columns = (shares * belief.var).sum(0) + between.square().sum(0), belief.columns()
        is_factor = all(part.variance(lambda d: d) is not None for part in belief.parts.values())
        if columns is not None:
            # Every case has the same probes, so one case's sketch shows what all of them do.
            own = (columns * root(shares)).flatten(0, 1) if is_factor else columns[:, 0]
            between = torch.cat([between, own.expand(-1, *mean.shape)])
        axes = run.design.graph.nodes[n].independent
        return mean, var, Correlation(between, kind="factor" if is_factor else "sketch", independent=axes)

    def finish(self, run: Run) -> None:
        if not run.design.targets:
            return
        joint, weights = run.joint, run.conditioning.weights
        assert weights is not None
        if self.exhaustive:
            run.joint = joint.mixed(weights)
            return
        rate, effects = weights.reshape(-1, *[1] * (joint.mean.ndim - 1)), joint.mean[1:] - joint.mean[:1]
        between = (rate * (1 - rate) * effects)[..., :, None] * effects[..., None, :]
        covariance = between.sum(0, True) + (_shares(rate)[..., None] * joint.covariance).sum(0, True)
        run.joint = Joint(joint.mean[:1] + (rate * effects).sum(0, True), covariance)


def _shares(rates: Tensor) -> Tensor:
    """Of each case's own covariance. They are averaged, as a sum of their differences could be negative."""
    shares = rates / rates.sum().clamp_min(1)
    return torch.cat([(1 - shares.sum(0, True)).clamp_min(0), shares])


def _masks(design: Design, ends: Iterable[int]) -> list[int]:
    """The masks that some Gaussian is fitted to on the way to `ends`."""
    before = design.graph.before_a_fit(ends) if design.matches_moments else ()
    return sorted(n for n in before if 0 < design.graph.nodes[n].drop_rate < 1)


def _expected_drops(design: Design, sites: Iterable[int]) -> float:
    return sum(design.graph.nodes[n].drop_rate * design.graph.nodes[n].variables for n in sites)


def _errors(design: Design) -> dict[int, float]:
    """Of those Gaussians, by site, taking n masks of rate p to cause variance in proportion to p / n."""
    sites = {n: design.graph.nodes[n] for n in _masks(design, design.graph.outputs)}
    variances = {n: site.drop_rate / max(1, site.variables) for n, site in sites.items()}
    total = sum(variances.values()) or 1
    # Each mask's squared share of the variance, summed over the site. n equal masks give 1 / n.
    squares = {n: (variances[n] / total) ** 2 / max(1, site.variables) for n, site in sites.items()}
    errors, overall = {}, sum(squares.values()) ** 2
    for n, site in sites.items():
        scale = heuristics.LONE_MASK_ERROR if site.variables == 1 else heuristics.FEW_MASKS_ERROR
        errors[n] = scale * overall * squares[n] / (site.drop_rate * (1 - site.drop_rate))
    return errors
