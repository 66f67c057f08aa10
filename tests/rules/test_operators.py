import pytest
import torch

import avp_fx
from avp_fx.rules.registry import DECOMPOSITIONS, RULES
from tests.oracles import Function, assert_agrees, jacobian_covariance, repeated, whole_covariance
from tests.rules.cases import CASES, ELSEWHERE

each_case = pytest.mark.parametrize("case", CASES, ids=[f"{n}-{case.covers}" for n, case in enumerate(CASES)])


def name_of(target):
    return target.__name__.split(".")[0]


def input_for(case):
    mean = torch.randn(case.shape, dtype=torch.float64)
    var = torch.rand_like(mean) * 0.04 + 0.01
    return (mean.abs() + 1.5 if case.positive else mean), var


@pytest.fixture
def reached(monkeypatch):
    names = set()

    def spy(target, function):
        def call(*args, **kwargs):
            names.add(name_of(target))
            return function(*args, **kwargs)

        return call

    for table in (RULES, DECOMPOSITIONS):
        for target, function in list(table.items()):
            monkeypatch.setitem(table, target, spy(target, function))
    return names


def test_every_registered_operator_has_a_row():
    covered = {name for case in CASES for name in case.covers.split()} | set(ELSEWHERE.split())
    # Other tests register operators of their own.
    built_in = [
        op for op in (*RULES, *DECOMPOSITIONS) if getattr(op, "namespace", "aten") in ("aten", "avp_fx")
    ]
    assert set(map(name_of, built_in)) == covered


@each_case
def test_first_order_covariance_is_the_jacobians(case):
    mean, var = input_for(case)
    net = avp_fx.transform(Function(lambda _, x: case.function(x)), method="taylor", cov="full")
    result = net(avp_fx.Moments(mean, var))
    torch.testing.assert_close(result.mean, case.function(mean), atol=1e-6, rtol=1e-6)
    torch.testing.assert_close(
        whole_covariance(result),
        jacobian_covariance(case.oracle or case.function, mean, var),
        atol=1e-6,
        rtol=1e-5,
    )


@each_case
def test_moments_of_correlated_input_agree_with_sampling(case, reached):
    def function(x, operator=case.oracle or case.function):
        return operator(0.7 * x + 0.3 * x.roll(1, -1))

    mean, var = input_for(case)
    net = avp_fx.transform(Function(lambda _, x: function(x, case.function)))
    result = net(avp_fx.Moments(mean, var))
    assert set(case.covers.split()) <= reached
    if net.plan.exact:
        torch.testing.assert_close(result.mean, function(mean), atol=1e-6, rtol=1e-6)
        torch.testing.assert_close(
            result.var.flatten(), jacobian_covariance(function, mean, var).diag(), atol=1e-6, rtol=1e-5
        )
    else:
        assert_agrees(
            result, repeated(lambda: function(mean + var.sqrt() * torch.randn_like(mean))), case.slack
        )
