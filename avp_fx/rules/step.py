"""What a rule is given, and what it returns.

A rule has its operator's ATen signature, with a `Random` in place of each random tensor. It is
called twice: by the analysis, which knows shapes alone and reads `Step.reads`, and by the
rewrite, which calls `Step.linearize`. So a rule does its tensor arithmetic inside `linearize`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torch import Tensor

from avp_fx.core.layout import Map
from avp_fx.estimators.belief import Belief
from avp_fx.estimators.linearization import Linearization


class Refusal(Exception):
    """Raised by a rule for arguments that it cannot honour. The text completes "cannot propagate: …"."""


@dataclass(frozen=True)
class Random:
    """A random operand. `mean` and `var` have a leading axis that `shape` leaves out."""

    shape: Sequence[int]
    belief: Belief | None = None
    related: bool = False
    """Whether entries that the step combines, of this operand or of two, may be correlated."""
    first_order: bool = False
    """Under `method="taylor"`, rules see no variance, and so reduce to their Jacobians."""
    rough: bool = False
    """Whether fitted constants follow, so that a cheaper formula will do."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def known(self) -> Belief:
        assert self.belief is not None, "a rule may read moments only inside linearize"
        return self.belief

    @property
    def mean(self) -> Tensor:
        return self.known.mean

    @property
    def var(self) -> Tensor:
        return self.known.zeros() if self.first_order else self.known.var

    @property
    def for_mean_only(self) -> bool:
        """Whether nothing but the step's mean will be read."""
        return self.known.for_mean_only

    def axis(self, dim: int) -> int:
        """`dim` counted from the right, which leading axes do not disturb."""
        return dim % max(self.ndim, 1) - self.ndim

    def moved(self, move: Map) -> "Random":
        belief = self.known.moved(move)
        return replace(self, shape=belief.mean.shape[1:], belief=belief)

    def covariance(self, other: "Random") -> Tensor | None:
        """With another operand, entry by entry. None if they are independent."""
        return self.known.covariance(other.known) if self.related and not self.first_order else None

    def mapped_var(self, push: Map, spread: Map) -> Tensor:
        """The variance of a linear function of the operand."""
        return self.known.mapped_var(push, spread) if self.related else spread(self.var)

    def expected(self, bilinear: Map, other: "Random", mostly_cancels: bool = False) -> Tensor | None:
        """The mean of a bilinear function of the two operands' deviations. None if it is zero."""
        if self.first_order or not self.related:
            return None
        return self.known.expected(bilinear, other.known, mostly_cancels)


@dataclass(frozen=True)
class Reads:
    """Which entries of one operand an output entry depends on. Axes count from the right."""

    carried: Mapping[int, int] = field(default_factory=dict)
    """Output axis → operand axis, where different output indices read different operand indices."""
    renumbered: frozenset[int] = frozenset()
    """The carried output axes on which the two indices need not be equal."""
    summed: frozenset[int] = frozenset()
    """The operand axes along which one output entry reads several."""
    reshaped: bool = False
    """Entries keep their flat order; the other fields do not apply."""


@dataclass(frozen=True)
class Step:
    kind: Literal["linear", "nonlinear", "noise"]
    reads: Sequence[Reads]
    """One for each random operand, in the order of the arguments."""
    linearize: Callable[[], Linearization]
    adds_operands: bool = True
    """Whether `spread` is wrong when the operands are correlated with each other."""
    rough_spread: bool = False
    """Whether `spread` is only a guide, which columns must correct."""
    bilinear: bool = False
    second_order: bool = False
    """Whether its mean and variance rest on sums over its operands' covariances, which need many columns."""
    shared: tuple[int, ...] = ()
    """At a noise site: the output axes along which the noise is one variable."""
    positions: tuple[int, ...] = ()
    """The output axes that the operator treats as space or time."""
    has_matrix: bool = False
    taps: tuple[int, ...] = ()
    """The size of its `Linearization.kernel`; or, with a `resampling`, how many neighbours that reads."""
    has_kernel: bool = False
    span: int = 0
    """With a kernel: see `Window.span`."""
    grid_points: int = 0
    """How often `linearize` evaluates each entry, if it integrates on a grid. For the cost model."""
    note: str = ""


def aligned(
    x: Random, mixed: Iterable[int] = (), summed: Iterable[int] | None = None, renumbered: Iterable[int] = ()
) -> Reads:
    """Each output axis reads the same axis of `x`, except the `mixed` ones, which by default it sums."""
    mixed = frozenset(mixed)
    carried = {axis: axis for axis in range(-x.ndim, 0) if axis not in mixed}
    return Reads(carried, frozenset(renumbered), mixed if summed is None else frozenset(summed))


def linear(
    operands: Sequence[Random], reads: Sequence[Reads], push: Map, spread: Map, mean: Any = None, **facts: Any
) -> Step:
    """An affine step. `mean` is the whole operator, where that is more than `push`."""

    def linearize() -> Linearization:
        return Linearization((mean or push)(*(x.mean for x in operands)), push, spread)

    return Step("linear", reads, linearize, **facts)


def lead(tensor: Tensor, x: Random) -> Sequence[int]:
    """The leading sizes of a mean, variance or deviation of `x`."""
    return tensor.shape[: tensor.ndim - x.ndim]


def lifted(x: Random, ndim: int) -> Map:
    """Pads the shape of `x` with ones up to `ndim` axes, so that broadcasting spares the leading axes."""
    if x.ndim >= ndim:
        return lambda tensor: tensor
    return lambda tensor: tensor.reshape(*lead(tensor, x), *[1] * (ndim - x.ndim), *x.shape)


def randoms(*arguments: Any) -> list[Random]:
    return [argument for argument in arguments if isinstance(argument, Random)]


def require_fixed(**arguments: Any) -> None:
    for name, argument in arguments.items():
        if isinstance(argument, Random):
            raise Refusal(f"its {name} is random")


def with_defaults(given: Sequence[Any], *defaults: Any) -> tuple[Any, ...]:
    """A graph passes an operator's settings by position, and leaves out the last where they are defaults."""
    return (*given, *defaults[len(given) :])
