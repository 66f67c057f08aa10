"""Each entry's variance alone. It is exact until a step sums correlated entries, and it always runs."""

import math
from collections.abc import Sequence
from dataclasses import replace

from avp_fx.core.correlation import Estimate, from_matrix
from avp_fx.core.precision import coarsely
from avp_fx.estimators.heuristics import UNTRACKED_AXIS_ERROR
from avp_fx.estimators.interface import Belief, Design, Estimator
from avp_fx.estimators.run import Run


class Diagonal(Estimator):
    name = "diagonal"

    @classmethod
    def error_without(cls, design: Design) -> float:
        return math.inf

    def work(self, design: Design) -> float:
        """With the means, and each rule's own formulas."""
        work = 0.0
        for n, node in enumerate(design.graph.nodes):
            varies = n not in design.demand.certain
            work += (1 + varies) * node.pushes(design.cases)
            work += node.moments(design.cases) * (1 if varies else 0 if node.pointwise else 1 / 2)
        return work

    def error(self, design: Design) -> float:
        nodes = [design.graph.nodes[n] for n in design.demand.matrix_outputs]
        return UNTRACKED_AXIS_ERROR * any(node.correlated_axes > 1 for node in nodes)

    def is_exact(self, design: Design) -> bool:
        return not any(node.breaks_diagonal for node in design.graph.nodes)

    def reason(self, design: Design) -> str:
        if self.is_exact(design):
            return "no step sums correlated entries"
        return 'cov="diag" drops correlations' if design.diagonal_only else "each entry's mean and variance"

    def form(self, design: Design, n: int) -> tuple[str, str]:
        if n in design.demand.matrix_outputs:
            return "diagonal", "W D Wᵀ is worked out on request"
        drops = design.graph.nodes[n].breaks_diagonal and design.diagonal_only
        return "diagonal", 'cov="diag" drops its correlations' if drops else "it sums no correlated entries"

    def carry(self, run: Run, n: int, operands: Sequence[Belief], belief: Belief) -> Belief:
        linear = run.linear[n]
        if operands and operands[0].pending is not None:
            belief = replace(belief, pending=linear.spread(operands[0].pending))
        if all(x.diagonal is None for x in operands):
            return belief
        variances = [x.zeros() if x.diagonal is None else x.diagonal for x in operands]
        if run.design.graph.nodes[n].is_product:
            return replace(belief, diagonal=coarsely(linear.spread, *variances))
        return replace(belief, diagonal=linear.spread(*variances))

    def read(self, run: Run, n: int) -> Estimate | None:
        if n in run.design.demand.column_outputs:
            return None
        node, belief, correlation = run.design.graph.nodes[n], run.beliefs[n], None
        if n in run.design.demand.matrix_outputs:
            matrix, var = run.linear[n].matrix, run.beliefs[node.operands[0]].var[0]
            assert matrix is not None and node.matrix_axis is not None
            correlation = from_matrix(matrix, var, node.ndim + node.matrix_axis, node.independent)
        return belief.mean[0], belief.var[0], correlation
