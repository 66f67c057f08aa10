"""A random tensor on its way through the graph."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any

import torch
from torch import Tensor

from avp_fx.core.layout import Map
from avp_fx.core.numerics import plus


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

    def given(self, whole: "Belief", side: "Belief", along: Callable[..., Tensor], seen: Tensor) -> "Belief":
        """`side` with one variable t taken out of this part of `whole`.

        `seen` is each column's own value of t, and `along` turns such values into deviations.
        """
        return side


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
        return self.mean.new_zeros(()).expand(*lead, *self.mean.shape)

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

    def _shared_with(self, other: "Belief") -> list[tuple[Part, Part]]:
        return [(part, other.parts[name]) for name, part in self.parts.items() if name in other.parts]


def _total(terms: Iterable[Tensor | None]) -> Tensor | None:
    return reduce(plus, terms, None)
