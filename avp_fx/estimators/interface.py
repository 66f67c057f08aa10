"""What an estimator says to the planner and does in a run; and the design that estimators add up to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from avp_fx.core.correlation import Estimate
from avp_fx.core.numerics import plus
from avp_fx.core.options import Options
from avp_fx.estimators.belief import Belief
from avp_fx.estimators.demand import Demand, SourceKey
from avp_fx.estimators.graph import NoiseGraph
from avp_fx.estimators.heuristics import MOST_RANK
from avp_fx.estimators.linearization import Linearization
from avp_fx.estimators.third_cumulant import skew_work

if TYPE_CHECKING:
    from avp_fx.estimators.run import Run


@dataclass(frozen=True, eq=False, kw_only=True)
class Estimator:
    """The class says whether it applies, and makes offers. An instance is one offer, and carries it out."""

    name: ClassVar[str]
    sources: frozenset[SourceKey] = frozenset()
    """Those whose correlations it carries forward."""

    @classmethod
    def obstacle(cls, design: "Design") -> str:
        """Why it does not apply to what `design` leaves to do. Empty if it applies."""
        return ""

    @classmethod
    def offers(cls, design: "Design") -> Iterator["Design"]:
        """`design` with an instance added, for each setting that is worth comparing."""
        yield design.plus(cls())

    @classmethod
    def error_without(cls, design: "Design") -> float:
        """The error that only it can remove. Infinite where a design cannot do without it."""
        return 0.0

    def work(self, design: "Design") -> float:
        """Its part of a call, for one row, in multiply-adds."""
        raise NotImplementedError

    def width(self, design: "Design") -> float:
        """How many columns it adds to a belief."""
        return 0

    def error(self, design: "Design") -> float:
        """A rough figure for the squared error that it leaves, in true variances."""
        return 0.0

    def is_exact(self, design: "Design") -> bool:
        """Whether its own part adds no approximation to that of the rules."""
        return self.error(design) == 0

    def reason(self, design: "Design") -> str:
        """What it does for this graph, for the printed plan."""
        raise NotImplementedError

    def form(self, design: "Design", n: int) -> tuple[str, str] | None:
        """The form of node `n`'s covariance and the reason for it, if this estimator decides that."""
        return None

    def start(self, run: "Run") -> None:
        """Before the forward pass."""

    def adapted(self, n: int, linear: Linearization) -> Linearization:
        """Node `n`'s linearisation, with any cheaper map in place of its rule's."""
        return linear

    def carry(self, run: "Run", n: int, operands: Sequence[Belief], belief: Belief) -> Belief:
        """Node `n`'s belief, with this estimator's part of what its operands cause."""
        return belief

    def admit(self, run: "Run", key: SourceKey, belief: Belief) -> Belief:
        """A node's belief with `run.sources[key]` added."""
        return replace(belief, diagonal=plus(belief.diagonal, run.sources[key].var))

    def finish(self, run: "Run") -> None:
        """After the forward pass."""

    def read(self, run: "Run", n: int) -> Estimate | None:
        """The result for output `n`, if this estimator gives it."""
        return None


@dataclass(frozen=True, eq=False)
class Design:
    """Some estimators for a graph, and what they have settled for each other."""

    graph: NoiseGraph
    options: Options
    estimators: tuple[Estimator, ...] = ()
    targets: tuple[int, ...] = ()
    """The nodes whose joint covariance is worked out whole, and not carried to them."""
    tail: tuple[int, ...] = ()
    """The nodes between the targets and the outputs."""
    conditioned: tuple[int, ...] = ()
    """The noise sites whose variables a later pass shifts."""
    fixed: tuple[int, ...] = ()
    """The noise sites that the forward pass holds at given values."""
    cases: int = 1
    """How many such values it takes at once."""
    rough: bool = False
    """Whether rules take their cheapest form, and no belief keeps a `Jump`."""
    error_left: float = 0.0
    """The sum of `error_without` over the estimators that were left out."""
    _demands: dict[Any, Demand] = field(default_factory=dict)

    def plus(self, estimator: Estimator, **settled: Any) -> "Design":
        return replace(self, estimators=(*self.estimators, estimator), **settled)

    def uses(self, kind: type[Estimator]) -> bool:
        return kind in map(type, self.estimators)

    def ranks(self, least: int) -> list[int]:
        """Those worth offering: the user's, or doublings of the least that is sound."""
        given = self.options.rank
        return [given] if given else [least << n for n in range((MOST_RANK // least).bit_length())]

    @property
    def matches_moments(self) -> bool:
        return self.options.method == "moments"

    @property
    def diagonal_only(self) -> bool:
        return self.options.cov == "diag" or not any(self.graph.nodes[n].size for n in self.graph.outputs)

    @property
    def targets_suffice(self) -> bool:
        """Whether every output follows from the targets' covariance."""
        return set(self.graph.outputs) <= {*self.targets, *self.tail}

    @property
    def body(self) -> list[int]:
        """The nodes of the forward pass."""
        return [n for n in range(len(self.graph.nodes)) if n not in self.tail]

    @property
    def demand(self) -> Demand:
        key = self.targets, self.tail, self.conditioned, self.fixed
        if key not in self._demands:
            self._demands[key] = Demand(self)
        return self._demands[key]

    @cached_property
    def trackers(self) -> dict[SourceKey, Estimator]:
        return {key: estimator for estimator in self.estimators for key in estimator.sources}

    @property
    def untracked(self) -> dict[SourceKey, float]:
        """The sources that still need an estimator."""
        return {key: count for key, count in self.demand.wanted.items() if key not in self.trackers}

    @cached_property
    def arriving(self) -> list[set[Estimator | None]]:
        """For each node, what tracks the sources in its operands. None: only their variances get there."""
        found: list[set[Estimator | None]] = []
        for n, node in enumerate(self.graph.nodes):
            held = set().union(*(found[x] | self.entering(x) for x in node.operands))
            reads = n in self.demand.carriers or node.masks_correlated
            found.append(set() if n in self.tail else held if reads else held and {None})
        return found

    def entering(self, n: int) -> set[Estimator | None]:
        """The same, for the node's own sources."""
        return set(map(self.trackers.get, self.demand.sources.keys() & {(n, False), (n, True)}))

    def present(self, n: int) -> set[Estimator]:
        """The estimators that hold some of the node's covariance."""
        return {estimator for estimator in self.arriving[n] | self.entering(n) if estimator is not None}

    @cached_property
    def cost(self) -> float:
        """In forward passes."""
        return self.own_cost + skew_work(self) / self.graph.forward_work

    @cached_property
    def own_cost(self) -> float:
        """Less the outputs' skew, which every design measures, and which must not price a better one out."""
        work = self.graph.fixed_work + sum(estimator.work(self) for estimator in self.estimators)
        return work / self.graph.forward_work

    @cached_property
    def width(self) -> float:
        return sum(estimator.width(self) for estimator in self.estimators)

    @cached_property
    def error(self) -> float:
        """Of its estimators, and for want of the others."""
        return self.error_left + sum(estimator.error(self) for estimator in self.estimators)
