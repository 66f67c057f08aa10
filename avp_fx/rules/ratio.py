"""A sum over the total of its own weights, such as a weighted average.

With c = E a / E b, the ratio is a / b = c + (a − c b) / b. That numerator vanishes where a follows b, and its
variance grows with b, as it is a sum of the same terms. So with q = Var b / (E b)²,

    E a / b = c − Cov(a − c b, b) / (E b)² / (1 + q),    Var a / b ≈ (1 + q) Var(a − c b) / (E b)².
"""

import torch
from torch import Tensor

from avp_fx.estimators.linearization import Linearization
from avp_fx.rules.affine import broadcast_shape
from avp_fx.rules.product import on_lifted, two_slopes
from avp_fx.rules.registry import rule
from avp_fx.rules.step import Random, Step, aligned, lifted


@torch.library.custom_op("avp_fx::ratio", mutates_args=())
def ratio(part: Tensor, total: Tensor) -> Tensor:
    return part / total


ratio.register_fake(torch.div)


@rule(ratio)
def _ratio(part: Random, total: Random) -> Step:
    ndim = len(broadcast_shape(part, total))

    def linearize() -> Linearization:
        a, b = (x.moved(lifted(x, ndim)) for x in (part, total))
        covariance, inverse = a.covariance(b), b.mean.reciprocal()
        plain, spread = a.mean * inverse, b.var * inverse.square()
        shared = 0 if covariance is None else covariance * inverse.square()
        mean = plain + (plain * spread - shared) / (1 + spread)
        slope = inverse * (1 + spread).sqrt()
        slopes = two_slopes(a, b, (slope, -mean * slope), covariance)
        return on_lifted(Linearization(mean, *slopes, torch.zeros_like(mean)), [part, total], ndim)

    return Step("nonlinear", [aligned(part), aligned(total)], linearize, second_order=True)
