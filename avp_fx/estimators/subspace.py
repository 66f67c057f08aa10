"""The correlations in a stack of dense layers, within each weight's leading singular directions.

Training aligns a layer with the directions that the layer before it amplifies, and that alignment is
what the diagonal misses. With W ≈ L Rᵀ of rank k, a row's correlations are a k × k matrix, which
costs less to carry than one column of a sketch, and has none of a sketch's noise.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.core.numerics import TINY, root
from avp_fx.core.precision import coarsely
from avp_fx.core.probes import probes
from avp_fx.estimators.belief import Belief, Part
from avp_fx.estimators.graph import Node
from avp_fx.estimators.heuristics import SUBSPACE_ERROR, SUBSPACE_RANK, error_left
from avp_fx.estimators.interface import Design, Estimator
from avp_fx.estimators.run import Run


@dataclass(frozen=True, eq=False)
class Subspace(Estimator):
    name = "subspace"
    rank: int

    @classmethod
    def obstacle(cls, design: Design) -> str:
        if not design.untracked or design.width:
            return "other estimators hold the correlations"
        if not design.targets_suffice:
            return "it serves hidden layers only"
        nodes = design.graph.nodes
        asking = (n for n in design.body if nodes[n].masks_correlated or nodes[n].reads_correlations)
        involved = (nodes[n] for n in design.demand.carriers.union(asking) - set(design.tail))
        return "" if all(map(_fits, involved)) else "more than dense layers correlate the entries"

    @classmethod
    def offers(cls, design: Design) -> Iterator[Design]:
        for rank in design.ranks(SUBSPACE_RANK):
            yield design.plus(cls(rank, sources=frozenset(design.untracked)))

    def work(self, design: Design) -> float:
        nodes, work = design.graph.nodes, 0.0
        for node in (nodes[n] for n in design.demand.carriers if nodes[n].matrix_axis):
            inputs = nodes[node.operands[0]].size
            rank = min(self.rank, inputs, node.size)
            work += design.cases * rank**2 * (2 * inputs + node.size + 2 * rank) + node.passes(30, 1 / 4)
        return work

    def error(self, design: Design) -> float:
        return SUBSPACE_ERROR * error_left(self.rank, SUBSPACE_RANK)

    def reason(self, design: Design) -> str:
        return f"up to {self.rank} leading directions of each weight carry the correlations"

    def form(self, design: Design, n: int) -> tuple[str, str] | None:
        if self not in design.arriving[n] or not design.graph.nodes[n].correlated_axes:
            return None
        return f"low-rank {self.rank}", "a weight's leading directions carry it"

    def carry(self, run: Run, n: int, operands: Sequence[Belief], belief: Belief) -> Belief:
        if n not in run.design.demand.carriers or not operands:
            return belief
        known: Any = operands[0].parts.get(self.name)
        linear = run.linear[n]
        if linear.matrix is not None:
            var, found = _through(linear.matrix, operands[0].var, known, self.rank)
            return belief.with_part(self.name, found, diagonal=var)
        if known is None or not run.design.graph.nodes[n].pointwise:
            return belief
        return belief.with_part(self.name, replace(known, gain=linear.push(known.gain)))


def _fits(node: Node) -> bool:
    if node.matrix_axis is not None:
        return node.matrix_axis == -1
    return not node.shared and (node.pointwise or (not node.correlated_axes and not node.combines_correlated))


@dataclass(frozen=True)
class _Factored(Part):
    """The covariance G L C Lᵀ G along the last axis, with G diagonal."""

    basis: Tensor
    """Lᵀ."""
    core: Tensor
    """C, for each row."""
    var: Tensor
    """The diagonal of L C Lᵀ."""
    gain: Tensor


def _through(matrix: Tensor, var: Tensor, known: _Factored | None, rank: int) -> tuple[Tensor, _Factored]:
    """The variance and correlations of W x. For independent entries of x, that variance is exact."""
    right = _leading_directions(matrix.detach(), min(rank, *matrix.shape))
    left = right @ matrix.T
    if known is None:
        core = _projected(var, right, right)
    else:
        link = _projected(known.gain, right, known.basis)
        independent = (var - known.gain.square() * known.var).clamp_min(0)
        core = _projected(independent, right, right) + link @ known.core @ link.mT
    within = core.flatten(-2) @ _pairs(left, left)
    beyond = coarsely(lambda v: F.linear(v, matrix.square() - (left.T @ right).square()), var)
    gain = within.new_ones(()).expand_as(within)
    return (within + beyond).clamp_min(0), _Factored(left, core, within, gain)


def _pairs(first: Tensor, second: Tensor) -> Tensor:
    return (first[:, None] * second).flatten(0, 1)


def _projected(diagonal: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """first diag(diagonal) secondᵀ for each row, as one matrix product."""
    return F.linear(diagonal, _pairs(first, second)).unflatten(-1, (len(first), len(second)))


def _leading_directions(matrix: Tensor, rank: int) -> Tensor:
    """As rows, by subspace iteration from a fixed start. It is in the graph, and so follows the weights."""
    right = probes(matrix.shape[:1], rank, 0, matrix) @ matrix
    for _ in range(2):
        right = torch.linalg.qr((right @ matrix.T @ matrix).T)[0].T
    return right


def gram_schmidt(matrix: Tensor, *_: Any) -> tuple[Tensor, None]:
    """The first factor of `torch.linalg.qr`, up to signs, in operators that every export format has."""
    found: list[Tensor] = []
    for column in (matrix / (matrix.abs().amax((0, 1)) + TINY)).split(1, 1):
        for basis in [torch.cat(found, 1)] * 2 if found else []:
            column = column - basis @ (basis.T @ column)
        # A column that the others span comes out as zero, and not as their rounding.
        found.append(column / root(column.square().sum() + 1e-16))
    return torch.cat(found, 1), None
