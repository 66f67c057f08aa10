"""What a rule says about its operator, in the terms that every covariance form understands.

Each random tensor is its mean plus a linear function of independent sources. Means and variances
have one leading axis, for the cases of a `Conditioning`; deviations may have more. So the maps below
must count axes from the right.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from avp_fx.core.layout import Map, expanded
from avp_fx.core.masked_layer import Window
from avp_fx.core.numerics import unless_rounding
from avp_fx.core.rows import Rows
from avp_fx.estimators.belief import Jump


@dataclass(frozen=True)
class Transposable:
    """A `push` that knows its transpose. Autograd finds any other's, at twice the operators."""

    push: Map
    pull: Callable[[Tensor], Tensor | tuple[Tensor, ...]]
    """From a cotangent of the output to one for each operand, in that operand's shape."""

    def __call__(self, *deviations: Tensor) -> Tensor:
        return self.push(*deviations)


def symmetric(push: Map) -> Transposable:
    return Transposable(push, push)


@dataclass(frozen=True)
class Linearization:
    mean: Tensor
    push: Map
    """Linear: from a deviation of each random operand to the deviation of the output."""
    spread: Map
    """From the operands' variances to the output's, were all of their entries independent."""
    fresh: Tensor | None = None
    """Variance that the operator adds, uncorrelated with its operands."""
    noise: Tensor | None = None
    """At a noise site: the output's response to the site's standardised noise ε."""
    gain: Tensor | None = None
    """At a site that multiplies its operand by 1 + gain·ε."""
    matrix: Tensor | None = None
    """Where `push` is a product with one (outputs, inputs) matrix along the summed axis."""
    jump: Jump | None = None
    """At a nonlinear step: what becomes of its operand's."""
    kernel: tuple[Tensor, Window] | None = None
    """Where `push` is a convolution with one weight."""
    resampling: Callable[[], tuple[Tensor, ...]] | None = None
    """Where `push` treats each axis of space apart: makes the (after, before) matrix of each."""
    homogeneous: bool = False
    """Whether it is pointwise, with f(c x) = c f(x) for c ≥ 0."""
    rounded: bool = False
    """Whether it is a product in half precision, which does not see a small change in its operands' means."""


@dataclass(frozen=True)
class Conditioning:
    """Values at which some sites' noise is held, stacked as cases. With no arguments: one case, and none."""

    shifts: Mapping[int, Tensor] = field(default_factory=dict)
    """By node: the mean of the site's standardised noise in each case."""
    weights: Tensor | None = None
    """Given where each case fixes those sites' noise wholly."""

    def applied(self, n: int, linear: Linearization, rows: Rows) -> Linearization:
        """A node's linearisation, given each case."""
        if linear.noise is None:
            return linear
        count = next((shift.shape[0] for shift in self.shifts.values()), 1)
        mean, noise = (expanded(part, [count, *rows.shape]) for part in (linear.mean, linear.noise))
        if n not in self.shifts:
            return replace(linear, mean=mean, noise=noise)
        if linear.gain is None:
            return replace(linear, mean=mean.addcmul(noise, self.shifts[n]), noise=noise)
        slope = torch.ones_like(linear.gain).addcmul(linear.gain, self.shifts[n])
        if self.weights is not None:
            slope = unless_rounding(slope, 1.0)
        push = symmetric(lambda d: d * slope)
        given = replace(
            linear, mean=mean * slope, noise=noise, push=push, spread=lambda v: v * slope.square()
        )
        return given if self.weights is None else replace(given, noise=None, fresh=None)
