"""Low rank from the output side.

With K outputs in a row, only K directions of the noise can be seen. K transposed sweeps, stacked,
give each source's Jacobian J, and the sum of J Jᵀ is the full covariance of the outputs.

The sweeps start at a target: the narrowest node on the way to an output. From there, a short tail
carries their covariance on as exact columns.
"""

import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from avp_fx.core.correlation import Estimate, from_gram
from avp_fx.core.numerics import cholesky, diagonal_of, gram, plus
from avp_fx.core.precision import coarse, fine
from avp_fx.core.rows import Rows
from avp_fx.estimators.diagonal import Diagonal
from avp_fx.estimators.exact_columns import ExactColumns, Factor
from avp_fx.estimators.graph import NoiseGraph
from avp_fx.estimators.heuristics import ENTRY_WORK, MANY_COLUMNS_ERROR, MOST_SWEEPS, MOST_TAIL_COLUMNS
from avp_fx.estimators.interface import Belief, Design, Estimator
from avp_fx.estimators.run import Joint, Run
from avp_fx.estimators.third_cumulant import measure_swept


class Sweeps(Estimator):
    name = "sweeps"

    @classmethod
    def obstacle(cls, design: Design) -> str:
        if not (paths := paths_to_outputs(design.graph)):
            return "the diagonal gives each output's covariance"
        few = design.graph.nodes[paths[0][0]].entries <= MOST_SWEEPS
        return "" if few else "a row has too many outputs, or a varying number"

    @classmethod
    def offers(cls, design: Design) -> Iterator[Design]:
        """For the smallest output, the two smallest, and so on."""
        targets: dict[int, float] = {}
        tail: list[int] = []
        for target, *below in paths_to_outputs(design.graph):
            targets[target], tail = design.graph.nodes[target].entries, sorted(tail + below)
            if targets[target] <= MOST_SWEEPS:
                yield design.plus(cls(), targets=tuple(targets), tail=tuple(tail))

    @classmethod
    def error_without(cls, design: Design) -> float:
        return 0.0 if cls.obstacle(design) else MANY_COLUMNS_ERROR

    def work(self, design: Design) -> float:
        nodes, users, count = design.graph.nodes, design.graph.users, _count(design)
        swept = design.graph.upstream(design.targets) - design.demand.certain
        sweeps, per_product = count * design.cases, 1 if count > 2 else 2 * ENTRY_WORK  # see `gram`
        work = sum(nodes[n].pushes(sweeps) + nodes[n].passes(len(users[n]) > 1, sweeps) for n in swept)
        for node in (nodes[key.node] for key in design.demand.sources if key.node in swept):
            # A mask on correlated entries has variables for each column that reaches it.
            layers = 1 + node.masks_correlated * design.width / 4
            work += node.passes(4, layers * sweeps / 2) + sweeps * count * node.size * per_product
        return work + sum(nodes[n].pushes(count) + nodes[n].passes(8, count) for n in design.tail)

    def reason(self, design: Design) -> str:
        return f"a transposed pass for each of a row's outputs ({_count(design)}) gives their covariance"

    def form(self, design: Design, n: int) -> tuple[str, str] | None:
        if n in design.targets:
            return "full", "transposed sweeps give its covariance"
        if n in design.tail:
            return "full", "the sweeps' covariance is carried on"
        held = n in design.demand.carriers or n in design.demand.certain
        is_left = design.graph.nodes[n].breaks_diagonal and not held
        return ("diagonal", "the sweeps account for its correlations") if is_left else None

    def finish(self, run: Run) -> None:
        run.cotangents = dict(pulled_back(run, unit_seeds(run, {n: run.rows(n) for n in run.design.targets})))
        total = None
        for key, source in reversed(run.sources.items()):
            if (cotangent := run.cotangents.get(key.node)) is not None and key.is_site:
                run.sensitivities[key.node] = source.sensitivity(cotangent)
                total = plus(total, gram(run.sensitivities[key.node]))
            elif cotangent is not None:
                total = plus(total, source.gram(cotangent))
        means = run.target_means(run.beliefs)
        covariance = means.new_zeros(*means.shape, means.shape[-1]) if total is None else total
        run.cases = run.joint = Joint(means, covariance)

    def read(self, run: Run, n: int) -> Estimate | None:
        design, path = run.design, [n]
        while path[0] in design.tail:
            path[:0] = design.graph.nodes[path[0]].operands
        if (target := path[0]) not in design.targets:
            return None
        rows, earlier = run.rows(target), design.targets[: design.targets.index(target)]
        start = sum(math.prod(run.rows(other).block) for other in earlier)
        own = slice(start, start + math.prod(rows.block))
        mean, covariance = rows.scatter(run.joint.mean[0, ..., own]), run.joint.covariance[0, ..., own, own]
        if n == target:
            estimate = mean, rows.scatter(diagonal_of(covariance)).clamp_min(0), from_gram(covariance, rows)
            measure_swept(run, None, n, own, estimate)
            return estimate
        factor = rows.scatter(cholesky(covariance))[:, None]
        sources = frozenset(key for key in design.demand.sources if key.node in path[1:]) - design.demand.last
        onward = replace(design, estimators=(ExactColumns(factor.shape[0], sources=sources), Diagonal()))
        tail = Run(onward, run.linearized, run.rows)
        tail.beliefs[target] = Belief(mean[None]).with_part(ExactColumns.name, Factor(factor))
        tail.advance(path[1:])
        measure_swept(run, tail, n, own, result := tail.from_columns(n))
        return result


def _count(design: Design) -> int:
    return int(sum(design.graph.nodes[n].entries for n in design.targets))


def paths_to_outputs(graph: NoiseGraph) -> list[list[int]]:
    """From a target to each output whose covariance the diagonal cannot give whole, narrowest first."""
    wanting = (n for n in graph.outputs if n in graph.partial_outputs or n not in graph.diagonal_outputs)
    return sorted((_path(graph, n) for n in wanting), key=lambda path: graph.nodes[path[0]].entries)


def _path(graph: NoiseGraph, output: int) -> list[int]:
    path, best, columns = [output], 1, 0.0
    while len((node := graph.nodes[path[0]]).operands) == 1 and node.kind != "noise":
        inner = path[0] != output
        columns += node.entries if inner and node.kind == "nonlinear" else 0
        forks = len(graph.users[path[0]]) > inner or (inner and path[0] in graph.outputs)
        if forks or columns > MOST_TAIL_COLUMNS:
            break
        path.insert(0, node.operands[0])
        here, so_far = graph.nodes[path[0]].entries, graph.nodes[path[-best]].entries
        # Ahead of a nonlinearity, an accurate variance improves the mean as well.
        if here < so_far or (here == so_far and node.kind == "nonlinear"):
            best = len(path)
    return path[-best:]


def unit_seeds(run: Run, rows: Mapping[int, Rows]) -> dict[int, Tensor]:
    """Cotangents of these nodes: one for each entry that they have in a row."""
    sizes, like = [math.prod(own.block) for own in rows.values()], run.linear[next(iter(rows))].mean
    seeds = torch.eye(sum(sizes), dtype=like.dtype, device=like.device).split(sizes, 1)
    tiled = {n: rows[n].tile(seed[:, None]) for n, seed in zip(rows, seeds, strict=True)}
    return {n: seed.expand(sum(sizes), *run.linear[n].mean.shape) for n, seed in tiled.items()}


def pulled_back(
    run: Run, seeds: Mapping[int, Tensor], within: Container[int] | None = None
) -> Iterator[tuple[int, Tensor]]:
    """The cotangents of each node above the seeded ones, last first."""
    waiting = {n: coarse(seed) for n, seed in seeds.items()}
    for n in reversed(run.linear):
        if (cotangent := waiting.pop(n, None)) is None or (within is not None and n not in within):
            continue
        yield n, fine(cotangent)
        operands = run.design.graph.nodes[n].operands
        for x, part in zip(operands, run.pulled(n, cotangent, cotangent.shape[:1]), strict=True):
            waiting[x] = waiting[x] + part if x in waiting else part
