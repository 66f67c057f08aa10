"""A random tensor on its way through the graph."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from avp_fx.covariance.linearization import Map
from avp_fx.covariance.numerics import plus, root
from avp_fx.covariance.sketch import Pooling, correlation, rescaled, significant_sum
from avp_fx.covariance.subspace import Subspace


@dataclass(frozen=True)
class Belief:
    """A mean (cases, *shape), and a covariance in parts that add. A missing part is zero.

    A column stands for the same standard normal variable in every tensor of a row, which is how
    two branches stay correlated.
    """

    mean: Tensor
    factor: Tensor | None = None
    """(columns, cases, *shape): one column for each entry of each source that is tracked exactly."""
    diagonal: Tensor | None = None
    """The variance due to all other sources."""
    sketch: Tensor | None = None
    """(rank, cases, *shape): the response to fixed probes of those other sources."""
    private: Tensor | None = None
    """Independent variance, held back so that a run of pointwise steps makes one source."""
    subspace: Subspace | None = None
    """Correlations among the entries whose variance is in `diagonal`."""

    @cached_property
    def var(self) -> Tensor:
        total = plus(plus(self.diagonal, self.private), self._factor_var)
        return self.zeros() if total is None else total

    @property
    def _factor_var(self) -> Tensor | None:
        return None if self.factor is None else self.factor.square().sum(0)

    def zeros(self, *lead: int) -> Tensor:
        return self.mean.new_zeros(()).expand(*lead, *self.mean.shape)

    def without_columns(self) -> "Belief":
        return Belief(self.mean, diagonal=plus(self.diagonal, self._factor_var), private=self.private)

    def moved(self, move: Map) -> "Belief":
        """The same entries in another arrangement."""
        parts = (self.factor, self.diagonal, self.sketch, self.private)
        factor, diagonal, sketch, private = (None if part is None else move(part) for part in parts)
        return Belief(move(self.mean), factor, diagonal, sketch, private)

    def columns(self) -> Tensor | None:
        present = [part for part in (self.factor, self.sketch) if part is not None]
        return None if not present else present[0] if len(present) == 1 else torch.cat(present)

    def covariance(self, other: "Belief", pooling: Pooling) -> Tensor | None:
        """With another tensor, entry by entry. None where no column links the two."""
        total = _paired(torch.mul, self.factor, other.factor)
        if self.sketch is None or other.sketch is None or self.diagonal is None or other.diagonal is None:
            return total
        rho = correlation(self.sketch, other.sketch, pooling)
        return plus(total, rho * root(self.diagonal) * root(other.diagonal))

    def mapped_var(self, push: Map, spread: Map, pooling: Pooling) -> Tensor:
        diagonal = spread(self.zeros() if self.diagonal is None else self.diagonal)
        if self.sketch is not None:
            diagonal = rescaled(diagonal, push(self.sketch), pooling)
        return diagonal if self.factor is None else diagonal + push(self.factor).square().sum(0)

    def expected(self, bilinear: Map, other: "Belief", sceptical: bool) -> Tensor | None:
        """The mean of a bilinear function of the two tensors' deviations.

        `sceptical` is for a sum of products that mostly cancel, of which a sketch sees mainly noise.
        """
        exact = _paired(bilinear, self.factor, other.factor)
        if self.sketch is None or other.sketch is None:
            return exact
        terms = bilinear(self.sketch, other.sketch)
        return plus(exact, significant_sum(terms) if sceptical else terms.sum(0))


def _paired(bilinear: Map, first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return None
    # Sources take their columns in order, so the older tensor's columns are a prefix of the other's.
    common = torch.sym_min(first.shape[0], second.shape[0])
    return bilinear(first[:common], second[:common]).sum(0)
