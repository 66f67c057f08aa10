"""Moments of f(x) for a Gaussian x.

Each function returns the mean E f(x), the slope E f′(x), and the fresh variance Var f(x) − slope²·v
that the slope leaves unexplained. At v = 0 these are f(μ), f′(μ) and 0.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from avp_fx.core.layout import Map
from avp_fx.core.numerics import TINY, finite, root

Matched = tuple[Tensor, Tensor, Tensor]
Polynomial = Sequence[float]
"""Coefficients, constant term first."""
PERIODIC_POINTS = 128


def standardised(offset: Tensor, std: Tensor) -> Tensor:
    """offset / std, cut off where the tail is below the precision, which keeps denormals and NaN out."""
    limit = 12.0 if offset.dtype == torch.float64 else 6.0
    return (offset / std).clamp(-limit, limit)


def density(z: Tensor) -> Tensor:
    return (z * z * -0.5).exp() * (2 * math.pi) ** -0.5


def cumulative(z: Tensor) -> Tensor:
    """Four times as fast as `upper_tail`, but it rounds the far tail to zero."""
    return torch.rsub(torch.erf(z * 0.5**0.5), 0.5, alpha=-0.5)


def upper_tail(z: Tensor) -> Tensor:
    return 0.5 * torch.erfc(z * 0.5**0.5)


def rectified(mean: Tensor, var: Tensor) -> Matched:
    """max(x, 0). What cancels in the fresh variance is small beside slope²·v wherever it does."""
    std = root(var)
    z = standardised(mean, std)
    slope = cumulative(z)
    expected = torch.addcmul(density(z), z, slope)
    fresh = torch.addcmul(torch.addcmul(slope, slope, slope, value=-1), expected, z - expected)
    return torch.maximum(std * expected.clamp_min(0), mean), slope, var * fresh.clamp_min(0)


def hinged(mean: Tensor, var: Tensor, left: Any, right: Any) -> Matched:
    """Slope `left` below zero and `right` above."""
    hinge, slope, fresh = rectified(mean, var)
    if isinstance(left, float | int) and (left, right) == (0, 1):
        return hinge, slope, fresh
    bend = right - left
    return left * mean + bend * hinge, left + bend * slope, bend * bend * fresh


def piecewise(mean: Tensor, var: Tensor, knots: Sequence[float], pieces: Sequence[Polynomial]) -> Matched:
    """A polynomial on each interval between the knots, in closed form."""
    std = root(var)
    expansions = [_shifted(piece, mean) for piece in pieces]
    value, slope = expansions[0][:2]
    for knot, expansion in zip(knots, expansions[1:], strict=True):
        above = mean > knot
        value, slope = torch.where(above, expansion[0], value), torch.where(above, expansion[1], slope)
    # Integrate what the tangent at the mean leaves over: it is small wherever the mass is.
    edges = [standardised(knot - mean, std) for knot in knots]
    first = moment = second = torch.zeros_like(mean)
    for (low, high), expansion in zip(pairwise([None, *edges, None]), expansions, strict=True):
        # A piece that is infinitely far away has no mass.
        residual = [finite((expansion[0] - value).nan_to_num(0)), expansion[1] - slope, *expansion[2:]]
        terms = [coefficient * std**power for power, coefficient in enumerate(residual)]
        mass = _partial_moments(low, high, 2 * len(terms) - 1, mean)
        first = first + sum(term * mass[i] for i, term in enumerate(terms))
        moment = moment + sum(term * mass[i + 1] for i, term in enumerate(terms))
        second = second + sum(a * b * mass[i + j] for i, a in enumerate(terms) for j, b in enumerate(terms))
    fresh = (second - first.square() - moment.square()).clamp_min(0)
    return value + first, slope + moment / std, fresh


def _shifted(piece: Polynomial, at: Tensor) -> list[Tensor]:
    """The coefficients of the same polynomial in x − at; at least two."""
    shifted = []
    for order in range(max(2, len(piece))):
        powers = [power for power in range(order, len(piece)) if piece[power]]
        terms = (piece[power] * math.comb(power, order) * at ** (power - order) for power in powers)
        shifted.append(sum(terms, torch.zeros_like(at)))
    return shifted


def _partial_moments(low: Tensor | None, high: Tensor | None, count: int, like: Tensor) -> list[Tensor]:
    """∫ zᵏ φ(z) dz from `low` to `high`, for k below `count`. None is an infinite edge."""
    zero = torch.zeros_like(like)

    def beyond(edge: Tensor | None, sign: int) -> tuple[Tensor, list[Tensor]]:
        """The signed mass past a finite edge, away from zero, and zᵏ φ there. Nothing past the cut-off."""
        if edge is None:
            return zero, [zero] * count
        inside = edge.abs() < standardised(zero + math.inf, zero + 1)
        tail = upper_tail(edge.abs()) * inside
        at_edge = [edge**k * density(edge) * inside for k in range(count)]
        return torch.where(edge >= 0, tail, -tail) * sign, at_edge

    (from_low, at_low), (from_high, at_high) = beyond(low, 1), beyond(high, -1)
    holds_mean = (zero == 0 if low is None else low < 0) & (zero == 0 if high is None else high >= 0)
    moments = [holds_mean + (from_low + from_high), at_low[0] - at_high[0]]
    for k in range(2, count):
        moments.append((k - 1) * moments[k - 2] + at_low[k - 1] - at_high[k - 1])
    return moments


def exponential(mean: Tensor, var: Tensor) -> Matched:
    expected = (mean + var / 2).exp()
    return expected, expected, expected.square() * (var.expm1() - var).clamp_min(0)


def wave(value: Tensor, slope: Tensor, var: Tensor) -> Matched:
    """sin x or cos x, from its value and its slope at the mean."""
    fade, lost = (var * -0.5).exp(), -(-var).expm1()
    fresh = lost.square() / 2 + (fade * slope).square() * (lost - var)
    return fade * value, fade * slope, fresh.clamp_min(0)


def gelu(mean: Tensor, var: Tensor) -> Matched:
    """x Φ(x). The fresh variance is Σₖ vᵏ (E f⁽ᵏ⁾)² / k!, whose terms have closed forms."""
    inverse = (1 + var).rsqrt()
    z = (mean * inverse).clamp(-12, 12)
    cdf, square, narrow = cumulative(z), z * z, inverse * inverse
    pdf, share = (square * -0.5).exp() * (2 * math.pi) ** -0.5, var * narrow
    # Up to sign and a common factor, these are E f″, E f‴ and E f⁗.
    second = (1 + narrow).addcmul(narrow, square, value=-1)
    third = z * second.add(narrow, alpha=2)
    fourth = torch.rsub(narrow, -1, alpha=3).addcmul(square, second.add(narrow, alpha=5))
    series = second.square().addcmul(
        share, third.square().addcmul(share, fourth.square(), value=1 / 4), value=1 / 3
    )
    # The terms left out matter only as f nears a ReLU, where they come to about a twentieth.
    lift = var * inverse * pdf
    fresh = lift.square() * series * torch.rsub(share**3, 0.5, alpha=-0.03)
    return lift.addcmul(mean, cdf), cdf.addcmul(z * narrow, pdf), fresh


def logistic(mean: Tensor, var: Tensor) -> Matched:
    """The sigmoid σ, without a grid. Its mean and deviation are out by about 2 % of the deviation.

    Noise moves the logit of E σ toward zero by (v / 2) tanh(a μ). That is exact far out, where σ is an
    exponential. At μ = 0, a gives the true slope: to first order for small v, and a probit's for large v.
    Then E σ′ is the derivative of that by μ, and Var σ = E σ (1 − E σ) − E σ′.
    """
    rate = (var + 2.04).add((var + 1.5).sqrt(), alpha=1.6).reciprocal()
    turn = (2 * rate * mean).tanh()
    chance = mean.addcmul(var, turn, value=-0.5).sigmoid()
    most, lost = chance.addcmul(chance, chance, value=-1), rate * var * (1 - turn.square())
    slope = most.addcmul(most, lost, value=-1)
    # No part of σ bends more than an exponential does. That bound also keeps a small variance exact.
    square, capped = slope.square(), var.clamp_max(30)
    bound = capped.expm1() - capped
    return (
        chance,
        slope,
        torch.minimum((most * lost).addcmul(square, var, value=-1), square * bound).clamp_min(0),
    )


def stepped(mean: Tensor, var: Tensor) -> Matched:
    """1 where x > 0, and 0 elsewhere."""
    std = root(var)
    z = standardised(mean, std)
    pdf, tail = density(z), upper_tail(z.abs())
    varies = var > TINY
    chance = torch.where(mean > 0, 1 - tail, tail * varies)
    return chance, pdf / std * varies, (tail * (1 - tail) - pdf.square()).clamp_min(0) * varies


def derivative(function: Map, at: Tensor) -> Tensor:
    value, pull = torch.func.vjp(function, at)[:2]
    return pull(torch.ones_like(value))[0]


def _grid(points: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Nodes and weights of a standard normal, on a new leading axis."""
    reach = 4.0 + 0.25 * math.log2(points / 8)
    steps = [2 * index / (points - 1) - 1 for index in range(points)]
    # A periodic function could fall in step with an even grid, so the one for those widens outward.
    warp = 0.5 * (points >= PERIODIC_POINTS)
    nodes = [reach * step * (1 - warp + warp * step * step) for step in steps]
    widths = [1 - warp + 3 * warp * step * step for step in steps]
    heights = [width * math.exp(-node * node / 2) for node, width in zip(nodes, widths, strict=True)]
    total = sum(heights)
    scale = math.sqrt(total / sum(height * node * node for height, node in zip(heights, nodes, strict=True)))
    table = like.new_tensor([[n * scale for n in nodes], [h / total for h in heights]])
    z, weights = table.reshape(2, -1, *[1] * like.ndim)
    return z, weights


def expectation(function: Map, mean: Tensor, var: Tensor, points: int) -> Tensor:
    """E f(x) alone, a node at a time, so that it suits the largest outputs."""
    std = root(var)
    terms = (weight * function(mean + std * z) for z, weight in zip(*_grid(points, mean), strict=True))
    return sum(terms, torch.zeros_like(mean))


def integrated(function: Map, mean: Tensor, var: Tensor, points: int, one_signed: bool) -> Matched:
    """Any pointwise function, on an even grid, which copes with kinks better than Gauss–Hermite does.

    A function with a pole or an edge at zero (`one_signed`) sees x as log-normal, which stays on its side.
    """
    z, weights = _grid(points, mean)
    if one_signed:
        # No gradient passes at the edge, as none does for a norm.
        mean, var = (x.masked_fill(mean == 0, 0) for x in torch.broadcast_tensors(mean, var))
    std, centre = root(var), function(mean)
    if one_signed:
        width = root((var / (mean.square() + TINY)).log1p())
        offsets = mean * (width * z - width.square() / 2).expm1()
    else:
        offsets = std * z
    change = (function(mean + offsets) - centre).nan_to_num(0.0, 0.0, 0.0)
    shift, power = (weights * change).sum(0), (weights * change.square()).sum(0)
    regression = (weights * change * offsets).sum(0) / (var + TINY)
    # Differences are rounding error when the noise is this small; the derivative is then exact.
    resolution = 1000 * torch.finfo(mean.dtype).eps
    resolved = (std > resolution * mean.abs() + 1e-12) & (power > (resolution * centre).square())
    fresh = (power - shift.square() - regression.square() * var).clamp_min(0)
    # At the edge itself the derivative is infinite, and there is no noise for it to multiply.
    tangent = (
        derivative(function, mean).nan_to_num(math.nan, 0, 0) if one_signed else derivative(function, mean)
    )
    return centre + shift, torch.where(resolved, regression, tangent), fresh * resolved
