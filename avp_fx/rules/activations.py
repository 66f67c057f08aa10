"""Functions of one number. Each takes one line: a sympy expression, or the torch function itself."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from sympy import Abs, Max, Min, Piecewise, sign
from torch import Tensor

from avp_fx.core import gaussian
from avp_fx.core.gaussian import Matched
from avp_fx.rules.pointwise import Formula, X, from_formula, from_function, matched
from avp_fx.rules.registry import aten, decomposition, rule
from avp_fx.rules.step import Random, Refusal, Step


def _clamp(min: float | None = None, max: float | None = None) -> Any:
    floored = X if min in (None, -math.inf) else Max(X, min)
    return floored if max in (None, math.inf) else Min(floored, max)


_FORMULAS: dict[Any, Formula] = {
    aten.relu.default: Max(X, 0),
    aten.relu6.default: _clamp(0, 6),
    aten.abs.default: Abs(X),
    aten.sign.default: sign(X),
    aten.leaky_relu.default: lambda negative_slope=0.01: Piecewise((X, X > 0), (negative_slope * X, True)),
    aten.hardtanh.default: lambda min_val=-1, max_val=1: _clamp(min_val, max_val),
    aten.clamp.default: _clamp,
    aten.clamp_min.default: _clamp,
    aten.clamp_max.default: lambda max: _clamp(None, max),
    aten.hardsigmoid.default: _clamp(-3, 3) / 6 + 0.5,
    aten.hardswish.default: X * (_clamp(-3, 3) + 3) / 6,
    aten.threshold.default: lambda threshold, value: Piecewise((X, threshold < X), (value, True)),
}
for _op, _formula in _FORMULAS.items():
    rule(_op, pointwise=True)(from_formula(_formula))

_SMOOTH_NAMES = "sigmoid tanh silu mish softplus log_sigmoid erf erfc atan sinh cosh asinh expm1"
SMOOTH = {getattr(aten, name).default for name in _SMOOTH_NAMES.split()}
ONE_SIGNED = {getattr(aten, name).default for name in ("log", "log2", "log10", "sqrt", "rsqrt", "reciprocal")}
for _op in (*SMOOTH, *ONE_SIGNED, aten.elu.default, aten.celu.default):
    rule(_op, pointwise=True)(from_function(_op, one_signed=_op in ONE_SIGNED))

# f(c·x) = c·f(x) for c ≥ 0, so dropout commutes with these.
HOMOGENEOUS = {aten.relu.default, aten.leaky_relu.default, aten.abs.default, aten._prelu_kernel.default}

rule(aten.sin.default)(lambda x: matched(x, lambda mean, var: gaussian.wave(mean.sin(), mean.cos(), var)))
rule(aten.cos.default)(lambda x: matched(x, lambda mean, var: gaussian.wave(mean.cos(), -mean.sin(), var)))
rule(aten.exp.default)(lambda x: matched(x, gaussian.exponential))
decomposition(aten.exp2.default)(lambda x: (x * math.log(2)).exp())
decomposition(aten.pow.Scalar)(lambda base, x: (x * math.log(base)).exp() if base > 0 else NotImplemented)
decomposition(aten.log_sigmoid_forward.default)(lambda x: (F.logsigmoid(x), x.new_empty(0)))
decomposition(aten.glu.default)(lambda x, dim=-1: (halves := x.chunk(2, dim))[0] * halves[1].sigmoid())
decomposition(aten.addcmul.default)(lambda x, a, b, value=1: x + a * b * value)
decomposition(aten.addcdiv.default)(lambda x, a, b, value=1: x + a / b * value)
decomposition(aten.lerp.Scalar, aten.lerp.Tensor)(lambda a, b, weight: a * (1 - weight) + b * weight)


@rule(aten.pow.Tensor_Scalar)
def _pow(x: Random, exponent: float) -> Step:
    if exponent in (1, 2, 3, 4):
        return from_formula(X ** int(exponent))(x)
    return from_function(aten.pow.Tensor_Scalar, one_signed=has_edge(exponent))(x, exponent)


def has_edge(exponent: float) -> bool:
    return exponent < 0 or exponent != int(exponent)


@rule(aten.gelu.default)
def _gelu(x: Random, approximate: str = "none") -> Step:
    def with_tanh(mean: Tensor, var: Tensor) -> Matched:
        # The two forms differ by less than 5·10⁻⁴, and noise averages that difference away.
        value, slope, fresh = gaussian.gelu(mean, var)
        fade = (1 + var).pow(-3)
        gap = F.gelu(mean, approximate=approximate) - F.gelu(mean)
        faded = aten.gelu_backward(fade, mean, approximate=approximate) - aten.gelu_backward(fade, mean)
        return value.addcmul(gap, fade), slope + faded, fresh

    return matched(x, gaussian.gelu if approximate == "none" else with_tanh)


@decomposition(aten.prelu.default)
def _prelu(x: Tensor, weight: Tensor) -> Tensor:
    return aten._prelu_kernel(x, weight.reshape([-1, *[1] * (x.ndim - 2)] if x.ndim > 1 else []))


@rule(aten._prelu_kernel.default, pointwise=True)
def _prelu_kernel(x: Random, weight: Tensor) -> Step:
    if not isinstance(x, Random):
        raise Refusal("its weight is random")
    return matched(x, lambda mean, var: gaussian.hinged(mean, var, weight, 1), weight)


@torch.library.custom_op("avp_fx::step", mutates_args=())
def step(x: Tensor) -> Tensor:
    return (x > 0).to(x.dtype)


step.register_fake(torch.empty_like)
rule(step)(lambda x: matched(x, gaussian.stepped))
