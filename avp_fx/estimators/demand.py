"""Works out where correlations must be carried forward, and which sources they come from."""

from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from avp_fx.estimators.interface import Design


class SourceKey(NamedTuple):
    node: int
    is_site: bool
    """Whether it is a noise site's own variables, and not the variance that the node adds entry by entry."""


class Demand:
    def __init__(self, design: "Design") -> None:
        graph, nodes, targets, tail = design.graph, design.graph.nodes, design.targets, design.tail
        self._graph, self._matches_moments, self._fixed = graph, design.matches_moments, design.fixed
        self.certain: set[int] = set()
        """The nodes that have no variance within a case."""
        for n in design.body:
            if (nodes[n].kind != "noise" or n in design.fixed) and self.certain.issuperset(nodes[n].operands):
                self.certain.add(n)
        self.separate = {n for n, node in enumerate(nodes) if node.shared or n in design.conditioned}
        """The sites whose own variables are a source apart."""
        self.postponed = {n for n in range(len(nodes)) if n not in targets and self._can_postpone(n)}
        """The nodes whose added variance joins the next node's, so that a pointwise run makes one source."""
        self.column_outputs: set[int] = set()
        """The outputs whose covariance is read off columns."""
        self.layer_outputs: set[int] = set()
        """The outputs that are read off their `Head`."""
        self.matrix_outputs: set[int] = set()
        """The outputs W x of independent x, whose covariance is W D Wᵀ."""
        self.corrected: set[int] = set()
        """The nodes whose variance is read, and which the diagonal alone would get wrong."""
        self.needed: set[int] = set()
        """The nodes whose columns a later step, or an output, needs."""
        if not design.diagonal_only:
            lazy = graph.diagonal_outputs - (graph.partial_outputs if design.options.cov == "full" else set())
            self.column_outputs = set(graph.outputs) - ({*targets, *lazy} - set(tail))
            lazy -= {*targets, *tail}
            # A matrix is the cheaper to read, but it tracks one axis only.
            thin = {
                n for n in graph.plain_outputs if design.options.cov != "full" or nodes[n].correlated_axes < 2
            }
            self.layer_outputs = lazy - thin
            self.matrix_outputs = {n for n in lazy & thin if nodes[n].correlated_axes}
            self._find_corrected(targets, tail)
            self._find_needed(tail)
        self.carriers = self.needed | self.corrected
        """The nodes that take their operands' columns."""
        self.sources = self._sources()
        ends = (n for n in graph.outputs if not graph.users[n] and not nodes[n].masks_correlated)
        self.last = {SourceKey(n, False) for n in ends}
        """What an output adds last is independent, and a result keeps that without columns."""
        body = self.needed - set(tail)
        self.wanted = {k: count for k, count in self.sources.items() if k.node in body and k not in self.last}
        """The sources that some estimator must track, with their numbers of variables."""

    def _can_postpone(self, n: int) -> bool:
        graph, users = self._graph, self._graph.users[n]
        if len(users) != 1 or n in graph.outputs or graph.nodes[n].masks_correlated:
            return False
        return graph.nodes[users[0]].pointwise and not graph.nodes[users[0]].masks_correlated

    def _reads_variance(self, n: int) -> bool:
        kind = self._graph.nodes[n].kind
        return n not in self._fixed and (kind == "noise" or (kind == "nonlinear" and self._matches_moments))

    def _find_corrected(self, targets: Collection[int], tail: Collection[int]) -> None:
        read = {n for n in self._graph.outputs if n not in targets} - self.layer_outputs
        for n in filter(self._reads_variance, range(len(self._graph.nodes))):
            read.update(x for x in self._graph.nodes[n].operands if n not in tail or x in tail)
        doubtful: set[int] = set()
        for n, node in enumerate(self._graph.nodes):
            if node.breaks_diagonal or any(x in doubtful and x not in read for x in node.operands):
                doubtful.add(n)
        self.corrected = doubtful & read - self.certain

    def _find_needed(self, tail: Collection[int]) -> None:
        self.needed = set(self.column_outputs)
        for n, node in reversed(list(enumerate(self._graph.nodes))):
            asks = node.reads_correlations and self._matches_moments
            asks = asks or (node.masks_correlated and n not in self._fixed)
            if asks or n in self.needed or n in self.corrected:
                # The tail starts afresh from its target's covariance.
                self.needed |= {x for x in node.operands if n not in tail or x in tail} - self.certain

    def _sources(self) -> dict[SourceKey, float]:
        counts: dict[SourceKey, float] = {}
        earlier = 0.0
        for n, node in enumerate(self._graph.nodes):
            if n in self.certain:
                continue
            adds = self._reads_variance(n) and (bool(node.operands) or n not in self.separate)
            own = {SourceKey(n, True): node.variables} if n in self.separate and n not in self._fixed else {}
            if (adds or not self.postponed.isdisjoint(node.operands)) and n not in self.postponed:
                # Such a mask's product with each earlier column is a variable of its own.
                products = earlier and earlier * node.variables
                multiplies = node.masks_correlated and n not in self._fixed
                own[SourceKey(n, False)] = products if multiplies else node.entries
            counts |= own
            earlier += sum(own.values()) if n in self.needed else 0
        return counts
