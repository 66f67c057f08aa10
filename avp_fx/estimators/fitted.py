"""The diagonal, corrected by constants that `net.tune` has fitted to samples.

Most of what a sketch measures is the same for every input: how far each feature's true variance is from
the diagonal's d. So wherever a variance is read after a sum of correlated entries,

    v = d exp(g + A h),    mean = μ + √(d exp g) (b + B h),

with g and b for each feature, and h from a small `context` network that sees which units are on. Where a
step sums over positions, d first gains the square of its response to a mode: a deviation of the whole
operand in one direction. That term follows the length, or the size of the image, as correlated noise does.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from avp_fx.core.correlation import Estimate
from avp_fx.core.numerics import TINY, root
from avp_fx.core.precision import coarsely
from avp_fx.estimators import context, heuristics
from avp_fx.estimators.context import Constants, Shapes
from avp_fx.estimators.interface import Belief, Design, Estimator
from avp_fx.estimators.linearization import Linearization
from avp_fx.estimators.run import Run


class Recipe(NamedTuple):
    """What a tuned plan holds besides gains and shifts."""

    context: bool = False
    modes: bool = False
    """At convolutions. A plain sum over positions always has one."""
    sweeps: bool = False
    quadrature: bool = False
    rank: int = 0
    """Of a sketch, if it has one."""

    def __str__(self) -> str:
        named = [name for name in self._fields[:-1] if getattr(self, name)]
        return ", ".join(["gains", *named, *[f"{self.rank} columns"] * bool(self.rank)])


@dataclass(frozen=True, eq=False)
class Fitted(Estimator):
    name = "fitted"
    recipe: Recipe
    design: Design
    """As the estimators before it left it."""
    constants: dict[int, Constants] = field(default_factory=dict)
    """By node, in the `shapes` that it asks for."""

    @classmethod
    def obstacle(cls, design: Design) -> str:
        return "net.tune fits its constants"

    @classmethod
    def offers(cls, design: Design, recipe: Recipe = Recipe()) -> Iterator[Design]:  # noqa: B008
        own = cls(recipe, design, sources=frozenset(design.untracked))
        # The rules' finer points take as long as all the rest, and the constants learn most of them.
        yield design.plus(own, rough=not recipe.rank)

    @cached_property
    def outputs(self) -> set[int]:
        """Those whose correlation it gives."""
        return set() if self.recipe.rank else self.design.demand.column_outputs - set(self.design.tail)

    @cached_property
    def corrected(self) -> set[int]:
        return (self.design.demand.corrected | self.with_modes) - set(self.design.tail)

    @cached_property
    def with_modes(self) -> set[int]:
        design, found = self.design, set()
        for n in set() if self.recipe.rank else design.demand.carriers:
            node = design.graph.nodes[n]
            if node.kind == "linear" and len(node.operands) == 1 and node.combines_correlated:
                found |= {n} if node.pools or (self.recipe.modes and node.convolves) else set()
        return found

    @cached_property
    def pools(self) -> set[int]:
        return {n for n in self.with_modes if self.design.graph.nodes[n].pools}

    @cached_property
    def contexts(self) -> dict[int, int | None]:
        """The nodes that have a context, each with the earlier one whose state it reads."""
        nodes, found = self.design.graph.nodes, dict[int, int | None]()
        latest: list[int | None] = []
        after_a_layer: set[int] = set()
        for n, node in enumerate(nodes if self.recipe.context else ()):
            earlier = max((x for x in map(latest.__getitem__, node.operands) if x is not None), default=None)
            inherits = node.kind == "linear" and any(x in after_a_layer for x in node.operands)
            if inherits or (node.kind == "linear" and node.is_product):
                after_a_layer.add(n)
            wanted = n in self.outputs or (n in after_a_layer and n in self.design.demand.corrected)
            if wanted and len(node.features) == 1 and n not in self.design.tail:
                found[n] = earlier if earlier is not None and nodes[earlier].places == node.places else None
                after_a_layer.discard(n)
            latest.append(n if n in found else earlier)
        return found

    @cached_property
    def shapes(self) -> dict[int, Shapes]:
        nodes, found = self.design.graph.nodes, dict[int, Shapes]()
        for n in sorted(self.corrected | self.outputs):
            node, own = nodes[n], found.setdefault(n, {})
            each = node.along(node.features)
            if n in self.corrected:
                own |= {"gain": each, "shift": each}
            if n in self.with_modes:
                own |= {"mode gain": each}
                own |= {"mode": nodes[node.operands[0]].along(node.features)} if node.convolves else {}
            if n in self.contexts:
                own |= context.shapes(math.prod(each), self.contexts[n] is not None, n in self.corrected)
            if n in self.outputs and (size := math.prod(each)) > 1:
                rank = min(size, heuristics.factors(size))
                own |= {"factors": (rank, size), "rest": (size,)}
                own |= {"factor weights": (rank, heuristics.CONTEXT_UNITS)} if n in self.contexts else {}
        return found

    def work(self, design: Design) -> float:
        work = 0.0
        for n, shapes in self.shapes.items():
            node = design.graph.nodes[n]
            products = sum(math.prod(shape) for name, shape in shapes.items() if name in context.MATRICES)
            work += node.passes(4 + 12 * (n in self.contexts) + 4 * (n in self.with_modes), 1)
            work += node.pushes(n in self.with_modes)
            work += products * node.size / math.prod(node.along(node.features))
        return work

    def error(self, design: Design) -> float:
        return heuristics.FITTED_ERROR

    def reason(self, design: Design) -> str:
        return f"net.tune has fitted {self.recipe}"

    def form(self, design: Design, n: int) -> tuple[str, str] | None:
        if n in self.shapes:
            return "fitted", "fitted constants correct the diagonal"
        return ("diagonal", "a later node corrects it") if design.graph.nodes[n].breaks_diagonal else None

    def adapted(self, n: int, linear: Linearization) -> Linearization:
        """A wide dense layer's squared weights are all but of rank one, which spares a product."""
        matrix, node = linear.matrix, self.design.graph.nodes[n]
        if matrix is None or node.matrix_axis != -1 or not node.breaks_diagonal or n in self.design.tail:
            return linear
        if matrix.shape[1] < heuristics.LEAST_INPUTS_TO_AVERAGE:
            return linear
        squares = matrix.square()
        shares, totals = squares.sum(0) / (squares.sum() + TINY), squares.sum(1)
        return replace(linear, spread=lambda var: (var * shares).sum(-1, keepdim=True) * totals)

    def carry(self, run: Run, n: int, operands: Sequence[Belief], belief: Belief) -> Belief:
        if n not in self.shapes or belief.diagonal is None:
            return belief
        own, mean, var = self.constants[n], belief.mean, belief.diagonal
        if n in self.with_modes:
            var = var + self.mode_var(run, n, operands[0]) * own["mode gain"].exp()
        if n in self.corrected:
            var = var * own["gain"].exp()
        std, shift = root(var), own.get("shift")
        if n in self.contexts:
            (axis,), earlier = run.design.graph.nodes[n].features, self.contexts[n]
            means, variances = (x.expand_as(mean).movedim(axis, -1) for x in (mean, var))
            state = run.states[n] = context.state(own, means, variances, run.states.get(earlier))
            if shift is not None:
                gain, added = (x.movedim(-1, axis) for x in context.corrections(own, state))
                var, shift = var * gain.exp(), shift + added
        if shift is None:
            return belief
        run.shifts[n] = std * shift
        return replace(belief, mean=mean + run.shifts[n], diagonal=var)

    def mode_var(self, run: Run, n: int, operand: Belief) -> Tensor:
        std = root(operand.var).expand_as(operand.mean)
        if "mode" in self.shapes[n]:
            return coarsely(run.linear[n].push, std * self.constants[n]["mode"]).square()
        return run.linear[n].push(std).square()

    def read(self, run: Run, n: int) -> Estimate | None:
        if n not in self.outputs:
            return None
        node, belief = run.design.graph.nodes[n], run.beliefs[n]
        state = run.states[n][0] if n in self.contexts else None
        var = belief.var[0].expand(belief.mean.shape[1:])
        return belief.mean[0], var, context.correlation(self.constants[n], var, state, node)
