"""Whole random graphs against sampling. `--hypothesis-profile fuzz` runs many more."""

import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

import avp_fx
from tests.oracles import (
    assert_agrees,
    assert_close_on_average,
    jacobian_covariance,
    mlp,
    tiled,
    whole_covariance,
)
from tests.strategies import ACROSS_ROWS, LINEAR, NOISE, NONLINEAR, OPERATORS, Program, programs

# One direction of the noise causes most of its last layer's curvature, which must count only once.
NARROW_AND_CURVED = Program(
    (2, 2, 3),
    (
        ("multiplicative", 1, 2, 0.19),
        ("maximum", 0, 0, 0.0),
        ("channels", 1, 3, 0.0),
        ("additive", 0, 1, 0.187),
        ("additive", 0, 0, 0.06),
        ("merged", 0, 1, 0.0),
        ("maximum", 0, 2, 0.0),
        ("pick", 0, 1, 0.0),
    ),
)
forms = st.sampled_from(["auto", "lowrank", "full"])


@torch.no_grad()
def sampled(model, x, count=20000):
    # Unlike an enlarged batch, vmap keeps the samples apart when the model mixes its rows.
    return torch.func.vmap(model, randomness="different")(x.expand(count, *x.shape).clone())


@given(programs(LINEAR | ACROSS_ROWS), forms)
def test_an_exact_plan_matches_sampling(program, cov):
    model, x = program.build()
    net = avp_fx.transform(model, cov=cov)
    result, samples = net(x), sampled(model, x)
    # The plan does not try to prove that a product of two random tensors is exact.
    assert net.plan.exact or cov != "full" or any(step[0] == "multiplicative" for step in program.steps)
    if net.plan.exact:
        assert_agrees(result, samples)
    else:
        assert_close_on_average(result, samples, error=0.15)


@given(programs(LINEAR | ACROSS_ROWS))
def test_full_covariance_of_a_linear_graph_matches_sampling(program):
    model, x = program.build()
    found, samples = whole_covariance(avp_fx.transform(model, cov="full")(x)), sampled(model, x).flatten(1)
    apart = samples - samples.mean(0)
    error = (apart.square().T @ apart.square()).sqrt() / len(samples)
    assert ((found - apart.T.cov()).abs() <= 6 * error + 1e-9).all()


# At these widths a sum of masks is far from Gaussian; `test_models.py` has masks in nonlinear graphs.
@given(programs(OPERATORS, noises=["additive", "multiplicative"], rates=(0.02, 0.2)), forms)
def test_a_nonlinear_graph_is_close_to_sampling(program, cov):
    model, x = program.build()
    assert_close_on_average(avp_fx.transform(model, cov=cov)(x), sampled(model, x), error=0.15, bias=0.1)


@given(
    programs(OPERATORS, noises=["additive", "multiplicative"], rates=(0.02, 0.2)), st.sampled_from([None, 8])
)
@example(NARROW_AND_CURVED, 8)
def test_one_number_from_each_row_is_close_to_sampling(program, rank):
    def readout(y):
        return (y.tanh() * torch.arange(1, y.shape[2] + 1).sin()).sum((1, 2))

    model, x = program.build()
    result = avp_fx.transform(model, rank=rank, select=readout)(x)
    assert_close_on_average(result, torch.func.vmap(readout)(sampled(model, x)), error=0.15, bias=0.1)


@given(programs(OPERATORS, noises=["additive"], most_sites=1))
def test_taylor_with_full_covariance_is_the_jacobian_product(program):
    model, x = program.build()
    rate, model.steps = model.steps[0][3], (("scramble", 0, 0, 0.0), *model.steps[1:])
    # A kink that lies exactly at the mean has no Jacobian.
    model.steps = tuple(step for step in model.steps if step[0] != "maximum")
    var = torch.full_like(x, rate)
    result = avp_fx.transform(model, method="taylor", cov="full")(avp_fx.Moments(x, var))
    torch.testing.assert_close(
        whole_covariance(result), jacobian_covariance(model, x, var), atol=1e-8, rtol=1e-6
    )


@given(st.lists(st.integers(1, 6), min_size=3, max_size=5), st.floats(0.05, 0.7))
def test_taylor_applies_jacobians_between_dropouts(sizes, p):
    model = mlp(*sizes, p=p, activation=nn.Tanh).double()
    mean = x = torch.randn(sizes[0], dtype=torch.float64)
    covariance = x.new_zeros(len(x), len(x))
    for layer in model:
        if isinstance(layer, nn.Dropout):
            covariance = covariance + torch.diag((mean.square() + covariance.diag()) * p / (1 - p))
        else:
            jacobian = torch.func.jacrev(layer)(mean)
            mean, covariance = layer(mean), jacobian @ covariance @ jacobian.T
    result = avp_fx.transform(model, method="taylor", cov="full")(x)
    torch.testing.assert_close(result.mean, mean)
    torch.testing.assert_close(result.covariance(), covariance)


@given(
    programs(LINEAR | NONLINEAR, NOISE),
    st.sampled_from([{}, {"rank": 2}, {"cov": "full"}]),
    st.sampled_from([1, 2]),
)
def test_covariance_is_symmetric_and_positive_semidefinite(program, options, dim):
    model, x = program.build()
    result = avp_fx.transform(model, **options)(x)
    covariance = result.covariance(dim)
    torch.testing.assert_close(covariance, covariance.mT)
    torch.testing.assert_close(covariance.diagonal(dim1=-2, dim2=-1), result.var.movedim(dim, -1))
    assert torch.linalg.eigvalsh(covariance).min() >= -1e-9 * (1 + result.var.max())


@given(st.integers(1, 5), st.integers(1, 40), st.integers(1, 200), st.floats(0.01, 0.95))
def test_dropout_before_the_last_layer_is_exact(batch, width, outputs, p):
    model, x = mlp(3, width, outputs, p=p), torch.randn(batch, 3)
    net = avp_fx.transform(model)
    assert_agrees(net(x), tiled(model, x))
    assert net.plan.exact
