"""Each row of `edges.py`, against finite differences of its own function in float64."""

import pytest
import torch

import avp_fx
from tests.oracles import Function
from tests.rules.edges import EDGES, point

STD = 2**-9
ROWS = {name: row for rows in EDGES.values() for name, row in rows.items()}


def linearised(function):
    """The value at the point, and the deviation that small independent noise causes."""
    x, steps = point(), torch.eye(24, dtype=torch.float64).view(24, 2, 3, 4) * 1e-6
    slopes = torch.stack([(function(x + step) - function(x - step)) / 2e-6 for step in steps])
    return function(x), slopes.square().sum(0).sqrt() * STD


def assert_right(name, result, dtype):
    mean, std = linearised(ROWS[name])
    assert result.mean.dtype == ROWS[name](point().to(dtype)).dtype, name
    rounding = max(3e-3, 2 * torch.finfo(dtype).eps)
    assert (result.mean - mean).abs().max() <= rounding * mean.abs().max(), name
    assert (result.std - std).abs().max() <= 0.03 * std.max(), name


def all_of(names):
    return Function(lambda _, x: {name: ROWS[name](x) for name in names})


@pytest.mark.parametrize(
    ("group", "dtype"),
    [
        ("types", torch.float16),
        ("infinities", torch.float32),
        ("scatters", torch.float32),
        pytest.param("types", torch.bfloat16, marks=pytest.mark.slow),
        pytest.param("arguments", torch.float32, marks=pytest.mark.slow),
    ],
)
@pytest.mark.filterwarnings("ignore:index_reduce")
def test_rows_together(group, dtype):
    results = avp_fx.transform(all_of(EDGES[group]), cov="full")(avp_fx.Moments(point().to(dtype), STD**2))
    for name, result in results.items():
        assert_right(name, result, dtype)


SWEPT = "repeated index", "masked division by zero", "masked maximum"


@pytest.mark.parametrize(
    "name", [name if name in SWEPT else pytest.param(name, marks=pytest.mark.slow) for name in ROWS]
)
def test_a_row_alone_is_swept(name):
    """The sum looks correlated to the planner, which then uses the rules' transposes."""
    model = Function(lambda _, x: ROWS[name](x + x.flip(0) * 0))
    assert_right(name, avp_fx.transform(model)(avp_fx.Moments(point().float(), STD**2)), torch.float32)


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
def test_the_sampler_is_as_precise_as_the_fused_kernels(dtype):
    names = "tiny running variance", "large scores", "small gates"
    results = avp_fx.monte_carlo(all_of(names), 4)(avp_fx.Moments(point().to(dtype), 1e-20))
    for name, result in results.items():
        wanted = ROWS[name](point())
        assert (result.mean - wanted).abs().max() <= 3 * torch.finfo(dtype).eps * wanted.abs().max(), name
