"""What a rule says about its operator, in the terms that every covariance form understands.

Each random tensor is its mean plus a linear function of independent sources. Means and variances
have one leading axis, for the cases of `cases.py`; deviations may have more. So the maps below
must count axes from the right.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

Map = Callable[..., Tensor]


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
