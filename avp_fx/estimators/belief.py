"""A random tensor on its way through the graph."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from avp_fx.core.layout import Map
from avp_fx.core.numerics import plus, with_columns


class Part:
    """What one estimator keeps of a tensor's covariance. The defaults are for one that rules cannot use."""

    columns: Any = None
    """(count, cases, *shape), if it has any. A column is the same variable in every tensor of a row."""

    def moved(self: Any, move: Map) -> "Part":
        return self if self.columns is None else replace(self, columns=move(self.columns))

    def variance(self, push: Map) -> Tensor | None:
        """Of a linear function of the tensor: what this part holds and the diagonal does not."""
        return None

    def corrected(self, diagonal: Tensor, push: Map) -> Tensor:
        """The diagonal of that function, given what it would be for independent entries."""
        return diagonal

    def covariance(self, other: Any, own: "Belief", others: "Belief") -> Tensor | None:
        """With the same estimator's part of another tensor, entry by entry."""
        return None

    def expected(self, bilinear: Map, other: Any, mostly_cancels: bool) -> Tensor | None:
        return None

    @property
    def collisions(self) -> float:
        """The chance that two of its variables share a column."""
        return 0.0

    def given(self, whole: "Belief", side: "Belief", along: Callable[..., Tensor], seen: Tensor) -> "Belief":
        """`side` with one variable t taken out of this part of `whole`.

        `seen` is each column's own value of t, and `along` turns such values into deviations.
        """
        return side


@dataclass(frozen=True)
class Jump:
    """The part of a tensor's noise that is `loading` times a variable of two values: `gain`, −1 / `gain`."""

    loading: Tensor
    gain: Tensor
    masked: Tensor
    """The variance of the other noise that the mask multiplies."""
    shared: tuple[int, ...]
    is_whole: bool = True
    """Whether no other random term has been added since."""

    def rest_given(self, values: Tensor, rest: Tensor) -> Tensor:
        """The other noise's variance at these values of the mask. A dropped entry loses its noise too."""
        return rest.addcmul(torch.minimum(self.masked, rest), (values * self.gain).clamp_min(-1))


class Lean(NamedTuple):
    """How a tensor's last axis departs from a Gaussian, as its squared length |δ|² feels it."""

    third: Tensor
    """E δ |δ|²."""
    fourth: Tensor
    """Sums to the variance of |δ|² beyond a Gaussian's."""


@dataclass(frozen=True)
class Belief:
    """A mean (cases, *shape), and a covariance in pieces that add. A missing piece is zero."""

    mean: Tensor
    diagonal: Tensor | None = None
    """The variance that no part holds by itself."""
    pending: Tensor | None = None
    """Independent variance that has not yet become a source."""
    parts: Mapping[str, Part] = field(default_factory=dict)
    """By the name of their estimators."""
    jump: Jump | None = None
    """Counted in the pieces above, which do not tell its shape."""
    lean: Lean | None = None
    for_mean_only: bool = False
    """Whether the steps that read it are asked for nothing but their means."""

    @cached_property
    def var(self) -> Tensor:
        total = _total([self.diagonal, self.pending, self.held()])
        return self.zeros() if total is None else total

    @property
    def is_certain(self) -> bool:
        return self.diagonal is None and self.pending is None and not self.parts

    def held(self, push: Map = lambda deviation: deviation) -> Tensor | None:
        return _total(part.variance(push) for part in self.parts.values())

    def zeros(self, *lead: int) -> Tensor:
        return self._zero.expand(*lead, *self.mean.shape)

    @cached_property
    def _zero(self) -> Tensor:
        return self.mean.new_zeros(())

    def with_part(self, name: str, part: Part, **changes: Any) -> "Belief":
        return replace(self, parts={**self.parts, name: part}, **changes)

    def without_parts(self) -> "Belief":
        return Belief(self.mean, plus(self.diagonal, self.held()), self.pending)

    def moved(self, move: Map) -> "Belief":
        """The same entries in another arrangement."""
        diagonal, pending = (None if var is None else move(var) for var in (self.diagonal, self.pending))
        parts = {name: part.moved(move) for name, part in self.parts.items()}
        return Belief(move(self.mean), diagonal, pending, parts)

    def columns(self) -> Tensor | None:
        present = [part.columns for part in self.parts.values() if part.columns is not None]
        return None if not present else present[0] if len(present) == 1 else torch.cat(present)

    def covariance(self, other: "Belief") -> Tensor | None:
        """With another tensor, entry by entry. None where no column links the two."""
        return _total(own.covariance(theirs, self, other) for own, theirs in self._shared_with(other))

    def mapped_var(self, push: Map, spread: Map) -> Tensor:
        diagonal = spread(self.zeros() if self.diagonal is None else self.diagonal)
        for part in self.parts.values():
            diagonal = part.corrected(diagonal, push)
        return diagonal if (held := self.held(push)) is None else diagonal + held

    def expected(self, bilinear: Map, other: "Belief", mostly_cancels: bool) -> Tensor | None:
        """The mean of a bilinear function of the two tensors' deviations.

        Of a sum of products that `mostly_cancels`, a sketch sees mainly its own noise.
        """
        pairs = self._shared_with(other)
        return _total(own.expected(bilinear, theirs, mostly_cancels) for own, theirs in pairs)

    def paired_columns(self, other: "Belief") -> tuple[Tensor, Tensor, Tensor] | None:
        """The columns of the two tensors, for the same variables; and the root of each one's `collisions`."""
        stacks = []
        for name, part in {**self.parts, **other.parts}.items():
            if part.columns is not None:
                own = [x.parts[name].columns if name in x.parts else x.zeros(1) for x in (self, other)]
                count: Any = torch.sym_max(own[0].shape[0], own[1].shape[0])
                padded = zip((self, other), (with_columns(x, count) for x in own), strict=True)
                stacks.append([x.expand(count, *belief.mean.shape) for belief, x in padded])
                stacks[-1].append(self.mean.new_full((count,), part.collisions**0.5))
        if not stacks:
            return None
        first, second, chances = (torch.cat(parts) for parts in zip(*stacks, strict=True))
        return first, second, chances

    def _shared_with(self, other: "Belief") -> list[tuple[Part, Part]]:
        return [(part, other.parts[name]) for name, part in self.parts.items() if name in other.parts]


def alone(operands: Sequence[Belief], place: int, part: Tensor) -> list[Tensor]:
    """Arguments for a step's maps: `part` for one operand, and nothing for the others."""
    return [part if other == place else x.zeros() for other, x in enumerate(operands)]


def _total(terms: Iterable[Tensor | None]) -> Tensor | None:
    return reduce(plus, terms, None)
