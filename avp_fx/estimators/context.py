"""The small networks through which fitted constants follow the input. Each sees one position at a time.

A state h of a few units reads each feature's z = μ / √(μ² + 9v), which tells whether it is on; its level
v / (v + its usual variance); and the state before it. All three are bounded, and so is h: no input, however
unlike those of the fit, can move a correction far.

An output's features have the correlation of Σₖ exp(Cₖ h) uₖ uₖᵀ + diag(ψ), for fixed factors uₖ.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.core.correlation import Correlation, uncorrelated
from avp_fx.core.numerics import TINY, finite, root
from avp_fx.core.precision import coarsely
from avp_fx.estimators.graph import Node
from avp_fx.estimators.heuristics import CONTEXT_UNITS

Constants = dict[str, Tensor]
Shapes = dict[str, tuple[int, ...]]
MATRICES = "on weights", "level weights", "state weights", "gain weights", "shift weights", "factor weights"


def shapes(features: int, has_earlier: bool, corrects: bool) -> Shapes:
    found: Shapes = {"bias": (CONTEXT_UNITS,), "usual": (features,)}
    found |= dict.fromkeys(("on weights", "level weights"), (CONTEXT_UNITS, features))
    found |= {"state weights": (CONTEXT_UNITS, CONTEXT_UNITS)} if has_earlier else {}
    return found | dict.fromkeys(("gain weights", "shift weights") * corrects, (features, CONTEXT_UNITS))


def _product(x: Tensor, weights: Tensor) -> Tensor:
    return coarsely(lambda rounded: F.linear(rounded, weights), x)


def state(own: Constants, mean: Tensor, var: Tensor, earlier: Tensor | None) -> Tensor:
    """The features come last, here and in the result."""
    mean, usual = finite(mean), own["usual"]
    total = own["bias"] + _product(mean * (mean.square() + 9 * var + 1e-20).rsqrt(), own["on weights"])
    total = total + _product((var - usual) / (var + usual), own["level weights"])
    if earlier is not None:
        total = total + _product(earlier, own["state weights"])
    return total * (1 + total.square()).rsqrt()


def corrections(own: Constants, state: Tensor) -> tuple[Tensor, Tensor]:
    """The logarithm of a gain on the variance, and a shift of the mean in deviations."""
    return _product(state, own["gain weights"]), _product(state, own["shift weights"])


def correlation(own: Constants, var: Tensor, state: Tensor | None, node: Node) -> Correlation:
    """Of an output's features at each position. That between positions is not tracked."""
    axes = [var.ndim + axis for axis in node.features]
    others = tuple(axis for axis in range(var.ndim) if axis not in (*axes, *node.independent))
    if "factors" not in own:
        return replace(uncorrelated(var), independent=node.independent, untracked=others)
    factors, shape = own["factors"], [size if axis in axes else 1 for axis, size in enumerate(var.shape)]
    if state is None:
        scales, total = None, (factors.square().sum(0) + own["rest"].exp()).reshape(shape)
    else:
        scales = F.linear(state, own["factor weights"]).exp()
        total = F.linear(scales, factors.square().T, own["rest"].exp()).movedim(-1, axes[0])
        scales = scales.movedim(-1, 0).unsqueeze(axes[0] + 1)
    gain = root(var) * torch.rsqrt(total + TINY)
    columns = factors.reshape(-1, *shape)
    return Correlation(columns, scales, gain, independent=node.independent, untracked=others)
