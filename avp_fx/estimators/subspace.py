"""The correlations in a stack of dense layers, within each weight's leading singular directions.

Training aligns a layer with the directions that the layer before it amplifies, and that alignment is
what the diagonal misses. With W ≈ L Rᵀ of rank k, a row's correlations are a k × k matrix, which
costs less to carry than one column of a sketch, and has none of a sketch's noise.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.core.leading import Truncated, pairs, truncated
from avp_fx.core.precision import coarsely
from avp_fx.estimators.belief import Belief, Part
from avp_fx.estimators.graph import Node
from avp_fx.estimators.heuristics import SUBSPACE_ERROR, SUBSPACE_RANK, error_left, most_entries_to_stack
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
            if n not in run.truncated:
                _truncate_alike(run, n, self.rank)
            var, found = _through(run.truncated.pop(n), operands[0].var, known)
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


def _truncate_alike(run: Run, n: int, rank: int) -> None:
    """Node `n`'s weight. Small ones of its shape go with it, since their time is all in starting kernels."""
    design, matrix = run.design, _matrix(run, n)
    later, most = {}, most_entries_to_stack(matrix.device.type)
    if isinstance(size := matrix.numel(), int) and 0 < size <= most:
        layers = (x for x in design.body if x > n and design.graph.nodes[x].matrix_axis)
        shaped = (x for x in layers if x in design.demand.carriers and _widths(run, x) == _widths(run, n))
        later = {x: _matrix(run, x) for x in islice(shaped, most // size)}
    if not later:
        run.truncated[n] = truncated(matrix, rank)
        return
    stacked = truncated(torch.stack([matrix, *later.values()]), rank)
    for place, x in enumerate((n, *later)):
        run.truncated[x] = Truncated(*(part[place] for part in stacked))


def _widths(run: Run, n: int) -> list[int | str]:
    nodes = run.design.graph.nodes
    return [nodes[x].shape[-1] for x in (n, *nodes[n].operands)]


def _matrix(run: Run, n: int) -> Tensor:
    """Of a node that the pass may not have reached. A weight is the same whatever its operand."""
    if (linear := run.linear.get(n)) is None:
        (x,), like = run.design.graph.nodes[n].operands, next(reversed(run.linear.values())).mean
        linear = run.linearized(n, {x: Belief(like.new_zeros(0, *run.rows(x).shape))})
    assert linear.matrix is not None
    return linear.matrix


def _through(weight: Truncated, var: Tensor, known: _Factored | None) -> tuple[Tensor, _Factored]:
    """The variance and correlations of W x. For independent entries of x, that variance is exact."""
    rank = len(weight.right)
    if known is None:
        core = _projected(var, weight.right_pairs, rank)
    else:
        link = _projected(known.gain, pairs(weight.right, known.basis), rank)
        independent = var.addcmul(known.gain.square(), known.var, value=-1).clamp_min(0)
        core = _projected(independent, weight.right_pairs, rank) + link @ known.core @ link.mT
    within = coarsely(lambda flat: flat @ weight.left_pairs, core.flatten(-2))
    beyond = coarsely(lambda v: F.linear(v, weight.rest), var)
    gain = within.new_ones(()).expand_as(within)
    return (within + beyond).clamp_min(0), _Factored(weight.left, core, within, gain)


def _projected(diagonal: Tensor, paired: Tensor, rank: int) -> Tensor:
    """A diag(diagonal) Bᵀ for each row, as one product with the `pairs` of A (`rank` rows) and B."""
    return coarsely(lambda entries: F.linear(entries, paired), diagonal).unflatten(-1, (rank, -1))
