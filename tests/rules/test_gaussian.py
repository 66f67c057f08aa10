"""Closed forms and quadratures against brute-force integration."""

import pytest
import sympy
import torch
import torch.nn.functional as F

import avp_fx
from tests.oracles import Function

FUNCTIONS = {
    "relu": (F.relu, 1e-6),
    "leaky_relu": (F.leaky_relu, 1e-6),
    "hardswish": (F.hardswish, 1e-6),
    "hardtanh": (F.hardtanh, 1e-6),
    "square": (torch.square, 1e-6),
    "gelu": (F.gelu, 1e-2),
    "silu": (F.silu, 5e-3),
    "tanh": (torch.tanh, 3e-2),
    "elu": (F.elu, 1e-2),
}
MEAN, STD = torch.cartesian_prod(torch.linspace(-4, 4, 9), torch.tensor([1e-3, 0.1, 1.0, 2.0])).double().T


def integrated(function):
    z = torch.linspace(-9, 9, 40001, dtype=torch.float64)[:, None]
    # CUDA's hardswish takes its sixth from float32, even in float64.
    weights, values = (-z.square() / 2).softmax(0), function((MEAN + STD * z).cpu()).to(z.device)
    mean = (weights * values).sum(0)
    return mean, (weights * (values - mean).square()).sum(0).sqrt()


def assert_matches(model, function, tolerance):
    result = avp_fx.transform(model, select=lambda y: 2 * y)(avp_fx.Moments(MEAN, STD.square()))
    for found, wanted in zip((result.mean, result.std), integrated(function), strict=True):
        assert ((found / 2 - wanted).abs() <= tolerance * STD).all()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gaussian_moments(name):
    function, tolerance = FUNCTIONS[name]
    assert_matches(Function(lambda _, x: function(x)), function, tolerance)


def opaque(name, function):
    op = torch.library.custom_op(
        f"avp_tests::{name}", lambda x: function(x), mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    op.register_fake(torch.empty_like)
    return op


def test_a_sympy_expression_registers_an_activation():
    def squared_relu(x):
        return x.relu().square()

    op, x = opaque("squared_relu", squared_relu), sympy.Symbol("x")
    model = Function(lambda _, x: op(x))
    with pytest.raises(avp_fx.UnsupportedOpError, match="squared_relu"):
        avp_fx.transform(model)(avp_fx.Moments(MEAN, 1.0))
    avp_fx.register_rule(op, sympy.Max(x, 0) ** 2)
    assert_matches(model, squared_relu, 1e-6)
    with pytest.raises(avp_fx.OptionError, match="replace=True"):
        avp_fx.register_rule(op, x)


def test_a_torch_function_registers_an_activation():
    def snake(x):
        return x + (x / 2).sin().square()

    op = opaque("snake", snake)
    avp_fx.register_rule(op, snake)
    assert_matches(Function(lambda _, x: op(x)), snake, 1e-3)


def test_only_operators_take_rules():
    with pytest.raises(avp_fx.OptionError, match="not an operator"):
        avp_fx.register_rule(torch.relu, torch.relu)
