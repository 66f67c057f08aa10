"""The random part of a model as estimators see it: facts about each node, with no operator and no tensor."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from avp_fx.core.layer_output import Arrangement
from avp_fx.estimators.heuristics import ENTRY_WORK, LAUNCH_WORK


@dataclass(frozen=True)
class Pooling:
    """The axes, counted from the right, along which entries are alike. None of them indexes rows."""

    positions: tuple[int, ...] = ()
    features: tuple[int, ...] = ()
    local: bool = False
    """Whether the positions are the last axes, and wide enough to have neighbourhoods."""
    distinct: bool = False
    """Whether the features differ too much for their pool to say a lot about each."""
    width: int = 0
    """How many features there are, where they are the last axis and their number is fixed."""
    attended: bool = False
    """Whether it comes after a matrix product of two random tensors, as in a transformer."""
    reads_stream: bool = False
    """Whether an operand is a residual stream, in which every feature has noise."""
    in_stream: bool = False
    """Whether it is a transformer's residual sum, or such a sum normalised, scaled or picked from."""
    uneven: bool = False
    """Whether a few of the features may be so unlike the rest that the pool must allow for them."""

    @property
    def axes(self) -> tuple[int, ...]:
        return self.positions or self.features


@dataclass(frozen=True)
class Node:
    """A size that depends on the input's shape counts as infinite, so that one plan serves all shapes."""

    kind: Literal["linear", "nonlinear", "noise"]
    operands: tuple[int, ...]
    shape: tuple[int | str, ...]
    """A size that varies is its expression."""
    features: tuple[int, ...]
    """The axes that a weight made, from the right."""
    pools: bool
    """Whether it sums over whole axes that are no features, as a mean over the tokens does."""
    convolves: bool
    """Whether it is a convolution with a fixed kernel that spans several positions."""
    independent: tuple[int, ...]
    """The axes along which its entries are independent."""
    entries: float
    """In one row."""
    variables: float
    """The same, counting once along the `shared` axes."""
    shared: tuple[int, ...]
    """At a noise site: the axes along which its noise is one variable."""
    drop_rate: float
    """At a mask that has one rate for all its entries, and otherwise 0."""
    combines_correlated: bool
    """Whether entries that it combines, of one operand or of two, may be correlated."""
    breaks_diagonal: bool
    """Whether variances alone give a wrong variance here."""
    masks_correlated: bool
    """Whether one variable of its noise multiplies entries that are correlated."""
    pointwise: bool
    keeps_entries: bool
    """Whether each entry comes from the same entry of every operand, in the same order."""
    bilinear: bool
    second_order: bool
    matrix_axis: int | None
    """Where it is a product with one fixed matrix: the axis of that product, from the right."""
    is_product: bool
    pooling: Pooling
    size: float
    """The entries of one row in the captured example, which costs are counted on."""
    push_work: float
    push_kernels: int
    grid_points: int
    picks_positions: bool = False
    """Whether it selects or slices along an axis other than the last, whatever the size of that."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def places(self) -> tuple[int | str, ...]:
        """Its shape without the features."""
        return tuple(size for axis, size in enumerate(self.shape, -self.ndim) if axis not in self.features)

    def along(self, axes: Sequence[int]) -> tuple[int, ...]:
        """The shape of a tensor that varies along these axes alone, and broadcasts to the node's."""
        return tuple(int(self.shape[a]) if a in axes else 1 for a in range(min(axes, default=0), 0))

    @property
    def correlated_axes(self) -> int:
        return self.ndim - len(self.independent)

    @property
    def reads_correlations(self) -> bool:
        return self.combines_correlated and self.kind == "nonlinear"

    def pushes(self, count: float) -> float:
        """The work of carrying `count` deviations through it, either way."""
        return count * self.push_work + bool(count) * self.push_kernels * LAUNCH_WORK

    def moments(self, count: float) -> float:
        """The work of its rule's own formulas, for `count` means."""
        kernels = {"linear": 0, "noise": 5, "nonlinear": 8 if self.bilinear else 20}[self.kind]
        on_grid = self.passes(20, count) + self.passes(7, count * self.grid_points)
        return self.passes(kernels, count) + on_grid * bool(self.grid_points)

    def passes(self, kernels: float, count: float) -> float:
        """The work of some elementwise kernels, each over `count` tensors of its shape."""
        return kernels * (count * self.size * ENTRY_WORK + bool(count) * LAUNCH_WORK)


@dataclass(frozen=True)
class Head:
    """An output that is one fixed layer of a tensor in which each entry follows one variable."""

    before: tuple[int, ...]
    """The nodes from the noise site to the layer's operand. Empty if its entries are all independent."""
    layer: int
    after: tuple[int, ...]
    """The nodes from there to the output: a resampling, then moves and factors on each entry."""
    shared: tuple[int, ...]
    """The operand's axes, from the right, along which it follows one variable."""
    parts: tuple[tuple[int, bool], ...]
    """For a dense layer: the sizes that the operand's last axis splits into, and whether each is shared."""
    taps: tuple[int, ...]
    """The size of a convolution's kernel."""
    resampling: Literal["none", "local", "mean"]
    """Of the layer's output, over space."""
    reach: int | None
    """See `MaskedLayer`."""
    arrangement: Arrangement

    @property
    def tap_columns(self) -> int:
        """How many variables of one channel meet in an output."""
        return math.prod(n for axis, n in enumerate(self.taps, -len(self.taps)) if axis not in self.shared)

    @property
    def is_whole(self) -> bool:
        """Whether the covariance of any two entries can be worked out."""
        if self.shared:
            return self.tap_columns == 1
        return self.resampling == "none"


@dataclass(frozen=True)
class TokenTail:
    """The nodes, from the last attention's queries on, whose noise reaches the outputs of one token only."""

    places: Mapping[int, int]
    """For each of them: the token's place among the parts of its `Rows`."""
    attention: int
    """The softmax over the keys."""
    classes: int
    """How many entries a token has, over all outputs."""


@dataclass(frozen=True, eq=False)
class NoiseGraph:
    """Nodes are numbered in the order in which they run."""

    nodes: Sequence[Node]
    outputs: tuple[int, ...]
    forward_work: float
    """Of one row of the user's model."""
    fixed_work: float
    """The part of that which no noise reaches."""
    heads: Mapping[int, Head] = field(default_factory=dict)
    """By output."""
    token_tail: TokenTail | None = None

    @cached_property
    def users(self) -> list[list[int]]:
        found: list[list[int]] = [[] for _ in self.nodes]
        for n, node in enumerate(self.nodes):
            for x in dict.fromkeys(node.operands):
                found[x].append(n)
        return found

    def upstream(self, numbers: Iterable[int]) -> set[int]:
        """These nodes, and all that they depend on."""
        found = set(numbers)
        for n in range(max(found, default=0), 0, -1):
            if n in found:
                found.update(self.nodes[n].operands)
        return found

    def sites(self, among: Iterable[int]) -> list[int]:
        return sorted(n for n in among if self.nodes[n].kind == "noise")

    def before_a_fit(self, numbers: Iterable[int]) -> set[int]:
        """The nodes that reach these through a step that takes its input as Gaussian, and those steps."""
        steps = ((n, self.nodes[n]) for n in self.upstream(numbers) if self.nodes[n].kind == "nonlinear")
        return self.upstream(n for n, node in steps if node.combines_correlated or not node.bilinear)

    @cached_property
    def before_a_quadratic_form(self) -> set[int]:
        return self.upstream(x for node in self.nodes if node.second_order for x in node.operands)

    @cached_property
    def diagonal_outputs(self) -> set[int]:
        """The outputs that need no columns."""
        return self.plain_outputs | set(self.heads)

    @cached_property
    def partial_outputs(self) -> set[int]:
        """Those of them whose covariance is then known along one axis only."""
        whole = {n for n, head in self.heads.items() if head.is_whole}
        return {n for n in self.diagonal_outputs - whole if self.nodes[n].correlated_axes > 1}

    @cached_property
    def plain_outputs(self) -> set[int]:
        """The outputs whose entries, or the inputs of whose matrix, are independent."""
        hard = {n for n, node in enumerate(self.nodes) if node.breaks_diagonal or node.reads_correlations}
        fit = (n for n in self.outputs if not self.nodes[n].correlated_axes or self.nodes[n].matrix_axis)
        return {n for n in fit if hard.isdisjoint(self.upstream([n]))}
