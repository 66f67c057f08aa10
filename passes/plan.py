"""Chooses, for each random node, the cheapest form of covariance that keeps the correlations that matter."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import networkx as nx
from torch import fx

from avp_fx import private
from avp_fx.covariance.forward import Tracking, Treatment
from avp_fx.covariance.sketch import Pooling
from avp_fx.options import Options
from avp_fx.passes.cost import is_product, work
from avp_fx.passes.dependence import Dependence
from avp_fx.passes.editing import value
from avp_fx.passes.pooling import poolings
from avp_fx.passes.schedule import Conditioning, Readout, Schedule
from avp_fx.private import hint
from avp_fx.rules.noise import DROP

# Sketch columns. Neighbouring positions pool their evidence; the features of a token or a row cannot.
SPATIAL_RANK, FEATURE_RANK, MOST_SKETCH_RANK = 8, 32, 128
# Where the sweeps give the covariance, the sketch only tells each nonlinearity how wide its input is.
HIDDEN_RANK, MOST_HIDDEN_RANK = 4, 32
SUBSPACE_RANK, MOST_SUBSPACE_RANK = 8, 64
ALWAYS_SWEPT = 32
MOST_SWEPT = 128
# Multiply-adds a row, below which exact columns cost less than the call around them.
NEGLIGIBLE_WORK = 2**17
MOST_LOW_RANK_COLUMNS = 64
MOST_TAIL_COLUMNS = 256
TINY_BLOCK = 64
FEW_MASKS = 16
MOST_MASK_CASES = 40
MOST_OUTPUTS_FOR_QUADRATURE = 4


@dataclass(frozen=True)
class _Needs:
    """What later steps ask of each node."""

    rescaled: set[int]
    """Its variance is read, and the diagonal alone would get that wrong."""
    feeding: set[int]
    """A later step needs its columns."""


def plan(graph: fx.Graph, facts: Dependence, options: Options) -> Schedule:
    return _Planner(graph, facts, options).schedule()


class _Planner:
    def __init__(self, graph: fx.Graph, facts: Dependence, options: Options) -> None:
        self.facts, self.options = facts, options
        self.numbers = range(len(facts.nodes))
        self.work = [work(node) for node in facts.nodes]
        self.forward_work = max(1, sum(map(work, graph.nodes)))
        self.matches_moments = options.method == "moments"
        sums, shares = (
            [test(n) for n in self.numbers] for test in (facts.sums_correlated, facts.operands_share_noise)
        )
        self.related = [a or b for a, b in zip(sums, shares, strict=True)]
        self.breaks = [
            sums[n] or (shares[n] and step.adds_operands) or step.rough_spread
            for n, step in enumerate(facts.steps)
        ]
        like = value(facts.nodes[0])
        self.is_small = any(self.breaks) and (
            all(step.kind != "nonlinear" for step in facts.steps)
            or all(
                private.hint_of(size, like) <= TINY_BLOCK
                for size in {layout.block() for layout in facts.layouts}
            )
        )
        self.poolings = poolings(facts)
        self.echoing = {
            n
            for n, step in enumerate(facts.steps)
            if any(not facts.is_independent(x, axis) for x in facts.operands[n] for axis in step.shared)
        }

    def schedule(self) -> Schedule:
        facts = self.facts
        if self.options.cov == "diag" or all(0 in facts.shapes[n] for n in facts.outputs):
            readouts = {n: Readout("diagonal", tuple(range(len(facts.shapes[n])))) for n in facts.outputs}
            treatments = [
                self._treatment(n, _Needs(set(), set()), {}, Conditioning(), ()) for n in self.numbers
            ]
            return self._finished(treatments, readouts, (), (), Conditioning(), 0)
        readouts = {n: self._readout(n) for n in facts.outputs}
        tails = {n: self._tail(n) for n, readout in readouts.items() if readout.form == "sweeps"}
        anchors = tuple(dict.fromkeys(tail[0] for tail in tails.values()))
        tail = tuple(sorted(n for path in tails.values() for n in path[1:]))
        readouts |= {n: replace(readouts[n], form="columns") for n, path in tails.items() if len(path) > 1}
        conditioning = self._conditioning(anchors) if len(tails) == len(readouts) else Conditioning()
        needs = self._needs(readouts, anchors, tail)
        rank = self.options.rank or self._default_rank(readouts, needs, tail)
        tracking = self._tracking(needs, conditioning, anchors, tail, rank)
        treatments = [self._treatment(n, needs, tracking, conditioning, anchors) for n in self.numbers]
        if (
            "sketch" in tracking.values()
            and len(tails) == len(readouts)
            and self._is_dense_stack(needs, tail)
        ):
            rank = min(self.options.rank or max(rank // 2, SUBSPACE_RANK), MOST_SUBSPACE_RANK)
            treatments = [how if n in tail else self._in_subspace(n, how) for n, how in enumerate(treatments)]
        return self._finished(treatments, readouts, anchors, tail, conditioning, rank)

    def _finished(
        self,
        treatments: Sequence[Treatment],
        readouts: Mapping[int, Readout],
        anchors: tuple[int, ...],
        tail: tuple[int, ...],
        conditioning: Conditioning,
        rank: int,
    ) -> Schedule:
        large = sum(self.work) > NEGLIGIBLE_WORK * self._row_count
        coarse = large and self.matches_moments and self.options.cov != "full"
        return Schedule(
            tuple(treatments),
            tuple(self.related),
            tuple(self.breaks),
            readouts,
            anchors,
            tail,
            conditioning,
            rank,
            coarse,
        )

    def _block(self, number: int, without: Sequence[int] = ()) -> float:
        """A size that depends on the input's shape counts as unbounded, so that one plan serves all shapes.

        But a tiny graph, or a small linear one, can do without a sketch: that is worth a plan for each shape.
        """
        size, example = self.facts.layouts[number].block(without), value(self.facts.nodes[number])
        if not size.is_number and self.is_small and private.hint_of(size, example) <= MOST_SWEPT:
            size = private.fixed_at_hint(size, example)
        return float(size) if size.is_number else math.inf

    def _readout(self, number: int) -> Readout:
        facts = self.facts
        independent, upstream = facts.independent_axes(number), facts.upstream([number])
        sound = not any(
            self.breaks[n] or (self.related[n] and facts.steps[n].kind == "nonlinear") for n in upstream
        )
        ndim = len(facts.shapes[number])
        if sound and len(independent) == ndim:
            return Readout("diagonal", independent)
        sweep_work = self._block(self._tail(number)[0]) * sum(self.work[n] for n in upstream)
        small = self._block(self._tail(number)[0]) <= MOST_SWEPT and sweep_work <= max(
            ALWAYS_SWEPT * self.forward_work, NEGLIGIBLE_WORK * self._row_count
        )
        if sound and facts.steps[number].has_matrix and (len(independent) == ndim - 1 or not small):
            return Readout("matrix", independent)
        return Readout("sweeps" if small else "columns", independent)

    @cached_property
    def _row_count(self) -> float:
        number = self.facts.outputs[0]
        shape = value(self.facts.nodes[number]).shape
        return math.prod(hint(shape[axis]) for axis in self.facts.layouts[number].row_axes)

    def _tail(self, output: int) -> list[int]:
        """The path to `output` from the narrowest node above it, where the sweeps start."""
        facts, path, best, columns = self.facts, [output], 1, 0.0
        while len(facts.operands[path[0]]) == 1 and facts.steps[path[0]].kind != "noise":
            if facts.graph.out_degree(path[0]) > (path[0] != output) or path[0] in set(facts.outputs) - {
                output
            }:
                break
            columns += (
                self._block(path[0]) if path[0] != output and facts.steps[path[0]].kind == "nonlinear" else 0
            )
            if columns > MOST_TAIL_COLUMNS:
                break
            path.insert(0, facts.operands[path[0]][0])
            here, so_far = self._block(path[0]), self._block(path[-best])
            # Ahead of a nonlinearity, an accurate variance improves the mean as well.
            if here < so_far or (here == so_far and facts.steps[path[1]].kind == "nonlinear"):
                best = len(path)
        return path[-best:]

    def _conditioning(self, anchors: Sequence[int]) -> Conditioning:
        facts = self.facts
        upstream = facts.upstream(anchors)
        bends = {n for n in upstream if facts.steps[n].kind == "nonlinear"}
        if not self.matches_moments or not bends:
            return Conditioning()
        sites = [n for n in sorted(upstream) if facts.steps[n].kind == "noise"]
        bent = frozenset().union(*(facts.sources[n] for n in bends))
        few, masks = [], 0
        for n in sites:
            count, node = self._block(n, facts.steps[n].shared), facts.nodes[n]
            if (
                n in bent
                and node.target == DROP
                and not value(node.args[1]).ndim
                and masks + count <= FEW_MASKS
            ):
                few.append(n)
                masks += int(count)
        if few:
            counts = [
                sum(math.comb(masks, drops) for drops in range(depth + 1)) for depth in range(masks + 1)
            ]
            # From depth 2 on, every single drop is a case with no mask left random.
            most = max(MOST_MASK_CASES, counts[:3][-1] if self._affordable >= counts[:3][-1] else 0)
            depth = max(depth for depth, count in enumerate(counts) if count <= most)
            return Conditioning("masks", tuple(few), counts[depth], depth)
        deep = any(self.breaks[n] for n in facts.upstream(bends))
        if deep and sum(map(self._block, anchors)) <= MOST_OUTPUTS_FOR_QUADRATURE:
            return Conditioning("quadrature", tuple(sites))
        return Conditioning()

    def _reads_variance(self, number: int) -> bool:
        kind = self.facts.steps[number].kind
        return kind == "noise" or (kind == "nonlinear" and self.matches_moments)

    def _needs(self, readouts: Mapping[int, Readout], anchors: Sequence[int], tail: Sequence[int]) -> _Needs:
        facts = self.facts
        read = {n for n, readout in readouts.items() if readout.form != "sweeps"}
        read |= {
            x for n in self.numbers if self._reads_variance(n) and n not in tail for x in facts.operands[n]
        }
        read |= {n for n in tail if any(self._reads_variance(user) for user in facts.graph.successors(n))}
        doubtful: set[int] = set()
        for n in self.numbers:
            if self.breaks[n] or any(x in doubtful and x not in read for x in facts.operands[n]):
                doubtful.add(n)
        rescaled = doubtful & read
        feeding = {n for n, readout in readouts.items() if readout.form == "columns"}
        for n in reversed(self.numbers):
            asks = self.related[n] and facts.steps[n].kind == "nonlinear" and self.matches_moments
            if asks or n in self.echoing or n in feeding or n in rescaled:
                # The tail starts afresh from the sweeps' covariance.
                feeding.update(x for x in facts.operands[n] if n not in tail or x in tail)
        return _Needs(rescaled, feeding)

    def _default_rank(self, readouts: Mapping[int, Readout], needs: _Needs, tail: Sequence[int]) -> int:
        sketched = [n for n, readout in readouts.items() if readout.form == "columns" and n not in tail]
        if not sketched:
            spatial = any(self.poolings[n].positions for n in needs.rescaled)
            usual, most = SPATIAL_RANK if spatial else HIDDEN_RANK, MOST_HIDDEN_RANK
        else:
            spatial = any(self.poolings[n].positions for n in sketched)
            usual, most = SPATIAL_RANK if spatial else FEATURE_RANK, MOST_SKETCH_RANK
        return max(usual, 2 ** int(math.log2(max(1, min(self._affordable, most)))))

    @property
    def _affordable(self) -> float:
        """How many passes over the random nodes cost little beside the call around them."""
        return 4 * NEGLIGIBLE_WORK * self._row_count / max(1, sum(self.work))

    def _is_dense_stack(self, needs: _Needs, tail: Sequence[int]) -> bool:
        """Whether only dense layers correlate entries, and only pointwise steps read their variances."""

        def fits(n: int) -> bool:
            step = self.facts.steps[n]
            if step.has_matrix:
                return step.reads[0].summed == {-1}
            uncorrelated = len(self.facts.independent_axes(n)) == len(self.facts.shapes[n])
            return not step.shared and (self._is_pointwise(n) or (uncorrelated and not self.related[n]))

        bends = {n for n in self.numbers if self.related[n] and self.facts.steps[n].kind == "nonlinear"}
        return all(map(fits, (needs.feeding | needs.rescaled | bends | self.echoing) - set(tail)))

    def _in_subspace(self, number: int, how: Treatment) -> Treatment:
        carries = how.columns and (self.facts.steps[number].has_matrix or self._is_pointwise(number))
        return replace(
            how, subspace=carries, columns=False, rescales=False, noise="diagonal", fresh="diagonal"
        )

    def _is_pointwise(self, number: int) -> bool:
        facts, step = self.facts, self.facts.steps[number]
        if len(step.reads) != 1 or facts.shapes[number] != facts.shapes[facts.operands[number][0]]:
            return False
        (reads,) = step.reads
        in_place = dict(reads.carried) == {axis: axis for axis in range(-len(facts.shapes[number]), 0)}
        return in_place and not (reads.summed or reads.renumbered or step.rough_spread)

    def _is_separate(self, number: int, conditioning: Conditioning) -> bool:
        return bool(self.facts.steps[number].shared) or number in conditioning.sites

    def _defers(self, number: int, anchors: Sequence[int]) -> bool:
        facts = self.facts
        users = list(facts.graph.successors(number))
        if len(users) != 1 or number in facts.outputs or number in anchors or number in self.echoing:
            return False
        return self._is_pointwise(users[0]) and users[0] not in self.echoing

    def _tracking(
        self,
        needs: _Needs,
        conditioning: Conditioning,
        anchors: Sequence[int],
        tail: Sequence[int],
        rank: int,
    ) -> dict[tuple[int, bool], Tracking]:
        """For each source whose columns are needed, keyed by (node, whether it is the site's own noise)."""
        facts, counts = self.facts, {}
        inherits: set[int] = set()
        for n, step in enumerate(facts.steps):
            separate = step.kind == "noise" and self._is_separate(n, conditioning)
            own = (step.kind == "nonlinear" and self.matches_moments) or (
                step.kind == "noise" and (bool(facts.operands[n]) or not separate)
            )
            if (own or n in inherits) and self._defers(n, anchors):
                inherits.update(facts.graph.successors(n))
            elif (own or n in inherits) and n in needs.feeding:
                counts[n, False] = self._block(n)
            if separate and n in needs.feeding:
                counts[n, True] = self._block(n, step.shared)
        for n in sorted(self.echoing & needs.feeding):
            earlier = sum(count for (m, _), count in counts.items() if m < n)
            counts[n, False] = earlier * self._block(n, facts.steps[n].shared)
        # What an output adds last is independent, and `Moments` keeps that without columns.
        last = {(n, False) for n in facts.outputs if not facts.graph.out_degree(n) and n not in self.echoing}
        exact = self._exact_sources(
            {key: count for key, count in counts.items() if key not in last}, needs, tail, rank
        )
        tracking: dict[tuple[int, bool], Tracking] = {
            key: "exact" if key in exact else "sketch" for key in counts
        }
        for key in last & set(counts):
            sketched = any(
                tracking.get((n, own)) == "sketch"
                for n in nx.ancestors(facts.graph, key[0])
                for own in (False, True)
            )
            tracking[key] = "sketch" if sketched and key[0] not in tail else "diagonal"
        return tracking

    def _exact_sources(
        self, counts: Mapping[tuple[int, bool], float], needs: _Needs, tail: Sequence[int], rank: int
    ) -> set[tuple[int, bool]]:
        exact = {key for key in counts if key[0] in tail or self.options.cov == "full"}
        counts = {key: count for key, count in counts.items() if key not in exact}
        carriers = sorted(needs.feeding | needs.rescaled)
        later = {n: sum(self.work[m] for m in carriers if m >= n) for n in {key[0] for key in counts}}
        # Exact columns may cost what the sketch would on a whole forward pass, and then they save its noise.
        budget = float(self.forward_work * rank)
        most = float(self.options.rank or MOST_LOW_RANK_COLUMNS)
        if self.options.rank is None:
            budget = max(budget, NEGLIGIBLE_WORK * self._row_count)
        everything = sum(count * later[n] for (n, _), count in counts.items())
        if everything <= budget and (
            sum(counts.values()) <= most or (self.options.cov, self.options.rank) == ("auto", None)
        ):
            return exact | set(counts)
        for (n, own), count in sorted(counts.items(), key=lambda item: item[1]):
            if own and count <= most and count * later[n] <= budget:
                exact.add((n, own))
                most, budget = most - count, budget - count * later[n]
        return exact

    def _treatment(
        self,
        number: int,
        needs: _Needs,
        tracking: Mapping[tuple[int, bool], Tracking],
        conditioning: Conditioning,
        anchors: Sequence[int],
    ) -> Treatment:
        step = self.facts.steps[number]
        return Treatment(
            columns=number in needs.feeding or number in needs.rescaled,
            rescales=number in needs.rescaled,
            defers=self._defers(number, anchors),
            noise=tracking.get((number, True), "diagonal"),
            fresh=tracking.get((number, False), "diagonal"),
            separate=self._is_separate(number, conditioning),
            shared=step.shared,
            echoes=number in self.echoing and self.options.cov != "diag",
            heavy=is_product(self.facts.nodes[number]),
            pooling=Pooling() if step.rough_spread else self.poolings[number],
        )
