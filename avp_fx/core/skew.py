"""A distribution with a result's mean and covariance that leans along one direction in each row.

A network's confidence scales with the units that survive. So its logits have a short tail toward the decision
boundary, and vary less there. Split a row's standardised Gaussian into ρ t, for one normal variable t, and
the rest R, which is independent of t. Then bend t by Wilson and Hilferty's cube, which makes nearly a gamma
variable of it, and stretch the rest by the slope of that bend:

    (y − μ) / σ = ρ T / sd(T) + R T′ / rms(T′),    T = ((1 + c t)³ − 1) / 3c − c,    T′ = (1 + c t)²

The mean and the covariance are as before. To first order in c, T has skewness 6c, and an entry 6c ρ (2 − ρ²).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from avp_fx.core.correlation import Correlation, from_gram, uncorrelated
from avp_fx.core.joining import joined
from avp_fx.core.numerics import diagonal_of, root
from avp_fx.core.private import register_container
from avp_fx.core.rows import Rows

# The cube is flat at t = −1 / c, which this keeps four deviations away.
_MOST_BEND = 0.25
# An entry so many deviations behind the largest counts as masked.
_MASKED_DEVIATIONS = 300
# Small beside any variance that matters, with a power of −3/2 that float32 still holds.
_LEAST_VARIANCE = 1e-24


def bend_for(skewness: Tensor) -> Tensor:
    return (skewness / 6).nan_to_num(0, 0, 0).clamp(-_MOST_BEND, _MOST_BEND)


def bent(t: Tensor | float, bend: Tensor) -> Tensor:
    """T / sd(T). It rises with t, so it also maps a normal quantile to its own."""
    square = bend.square()
    return (t - bend + bend * t * t * (1 + bend * t / 3)) * (1 + square * (4 + square * 5 / 3)).rsqrt()


def stretch(t: Tensor, bend: Tensor) -> Tensor:
    """T′ / rms(T′)."""
    square = bend.square()
    return (1 + bend * t).square() * (1 + square * (6 + 3 * square)).rsqrt()


def margin_weights(mean: Tensor, covariance: Tensor) -> Tensor:
    """The weights (*rows, K) that make t of a row's entries: the leading ones against the others."""
    if mean.shape[-1] == 1:
        return (covariance[..., 0].clamp_min(0) + _LEAST_VARIANCE).rsqrt().expand_as(mean)
    scale = (diagonal_of(covariance).mean(-1, keepdim=True).clamp_min(0) + _LEAST_VARIANCE).rsqrt()
    scores = mean.clamp_min(-1e15) * scale
    # The second softmax is nearly uniform, but leaves out the classes that are masked.
    weights = scores.softmax(-1) - (scores / _MASKED_DEVIATIONS).softmax(-1)
    return weights * (variance_along(weights, covariance).clamp_min(0) + _LEAST_VARIANCE).rsqrt()


def variance_along(weights: Tensor, covariance: Tensor) -> Tensor:
    return ((covariance * weights[..., None, :]).sum(-1) * weights).sum(-1, keepdim=True)


def row_covariance(var: Tensor, correlation: Correlation, rows: Rows) -> Tensor:
    """(*rows, K, K), of a result whose correlation is a gram or plain columns."""
    if correlation.kind == "gram":
        return rows.gather(correlation.columns).movedim(0, -1)
    factor = rows.gather(correlation.as_factor(var).columns).movedim(0, -1)
    between = factor @ factor.mT
    eye = torch.eye(between.shape[-1], dtype=var.dtype, device=var.device)
    return between + eye * (rows.gather(var) - diagonal_of(between))[..., None]


@dataclass(frozen=True)
class Skew:
    """All in units of each entry's deviation, so a gain on the result leaves it as it is."""

    loading: Tensor
    """ρ, in the result's shape."""
    bend: Tensor
    """c, in the result's shape."""
    rest: Correlation
    """Of R."""
    same_row: Correlation | None = None
    """Of each entry's t, once indexing has lost the axes of the rows."""

    @classmethod
    def of(cls, mean: Tensor, var: Tensor, correlation: Correlation, skewness: Tensor) -> "Skew":
        """Of a result as a call gives it, with the `skewness` of each row's t."""
        rows = Rows(tuple((size,) for size in var.shape), correlation.independent)
        covariance, std = row_covariance(var, correlation, rows), root(rows.gather(var))
        weights = margin_weights(rows.gather(mean), covariance)
        loading = ((covariance * weights[..., None, :]).sum(-1) / std).nan_to_num(0, 0, 0).clamp(-1, 1)
        # Were t wholly a function of the entries, rounding could make their joint covariance negative.
        loading = loading * 0.999
        rest = covariance / std[..., None] / std[..., None, :] - loading[..., None] * loading[..., None, :]
        eye = torch.eye(std.shape[-1], dtype=std.dtype, device=std.device)
        rest = rest.add(eye, alpha=100 * torch.finfo(std.dtype).eps)
        return cls(rows.scatter(loading), bend_for(skewness).expand_as(var), from_gram(rest, rows))

    @property
    def own_bend(self) -> Tensor:
        """The bend that gives each entry, on its own, its skewness."""
        return self.bend * self.loading * (2 - self.loading.square())

    def is_one_row(self, dim: int) -> bool:
        """Whether the entries along `dim` share their t, or have no use for one."""
        if self.same_row is None:
            return dim not in self.rest.independent
        is_shared = self.same_row.matrix(torch.ones_like(self.loading), dim) > 0.5
        is_gaussian = (self.bend == 0).all(dim)[..., None, None]
        return bool((is_shared | is_gaussian).all())

    def draws(self, count: int) -> Tensor:
        """(count, *shape) random deviations."""
        t = self._same_row.draws(torch.ones_like(self.loading), count)
        rest = self.rest.draws(self._rest_var, count)
        return self.loading * bent(t, self.bend) + rest * stretch(t, self.bend)

    def indexed(self, index: Any) -> "Skew":
        rest = self.rest.indexed(index, self._rest_var)
        same_row = self._same_row.indexed(index, torch.ones_like(self.loading))
        return Skew(self.loading[index], self.bend[index], rest, same_row)

    @classmethod
    def joined(cls, parts: Sequence["Skew"]) -> "Skew":
        """Of separate calls, along the first axis."""
        loadings = [part.loading for part in parts]
        rest = joined([part.rest for part in parts], [part._rest_var for part in parts])
        same_row = joined([part._same_row for part in parts], list(map(torch.ones_like, loadings)))
        return cls(torch.cat(loadings), torch.cat([part.bend for part in parts]), rest, same_row)

    @classmethod
    def none(cls, var: Tensor, correlation: Correlation) -> "Skew":
        """The Gaussian itself."""
        zeros = torch.zeros_like(var)
        return cls(zeros, zeros, correlation.times(1 / root(var)), uncorrelated(var))

    def state(self) -> dict[str, Any]:
        """In plain containers, for a pickle."""
        return {name: vars(x) if isinstance(x, Correlation) else x for name, x in vars(self).items()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Skew":
        parts: Any = {name: Correlation(**x) if isinstance(x, dict) else x for name, x in state.items()}
        return cls(**parts)

    @property
    def _rest_var(self) -> Tensor:
        return 1 - self.loading.square()

    @property
    def _same_row(self) -> Correlation:
        ones = torch.ones_like(self.loading)[None]
        return self.same_row or Correlation(ones, independent=self.rest.independent)


def _flatten(skew: Skew) -> tuple[list[Any], tuple[Any, ...]]:
    present = {name: part for name, part in vars(skew).items() if part is not None}
    return list(present.values()), (tuple(present),)


register_container(Skew, _flatten, lambda parts, context: Skew(**dict(zip(context[0], parts, strict=True))))
