"""The analysis and the planner's choices, with no tensor arithmetic."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import avp_fx
from tests.oracles import Function, mlp


def plan_of(model, *shape, **options):
    return avp_fx.transform(model, example_inputs=torch.zeros(shape), **options).plan


def test_a_dropout_head_is_diagonal_exact_and_cheap():
    plan = plan_of(mlp(64, 512, 512, p=0.0)[:2] + mlp(512, 512, 100), 8, 64)
    assert plan.exact and plan.cost < 1.5
    assert [node.form for node in plan.nodes] == ["diagonal", "diagonal"]


def test_sites_are_named_with_their_rates_and_lines():
    model = Function(lambda self, x: F.dropout(self.body(x), 0.5), body=mlp(3, 4, 2))
    first, second = plan_of(model, 2, 3).sites
    assert (first.name, first.rate, second.name, second.rate) == ("body.2", 0.2, "model", 0.5)
    assert "test_plan.py" in second.source


def test_one_graph_mixes_forms():
    plan = plan_of(mlp(8, 256, 256, 256, 256, 10), 4, 8, rank=4)
    assert {node.form for node in plan.nodes} == {"diagonal", "low-rank 4", "full"}
    assert not plan.exact and "sweeps" in plan.nodes[-1].reason


def test_rank_sets_the_sketch_of_a_large_output():
    model = nn.Sequential(nn.Dropout(), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3))
    costs = [plan_of(model, 2, 8, 32, 32, rank=rank).cost for rank in (1, 8)]
    assert plan_of(model, 2, 8, 32, 32, rank=3).nodes[-1].form == "low-rank 3"
    assert costs[1] > 2 * costs[0]


def test_the_fallback_is_named():
    assert "autodiff" in str(plan_of(Function(lambda _, x: F.dropout(x + 1, 0.1).cumprod(1)), 2, 3))


def test_the_plan_is_immutable_and_prints():
    plan = plan_of(mlp(3, 4, 2), 2, 3)
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.exact = False
    assert "exact" in str(plan) and "<table>" in plan._repr_html_()


def test_diag_warns_once_and_only_where_it_drops_correlations(recwarn):
    avp_fx.transform(mlp(3, 8, 2), cov="diag")(torch.randn(2, 3))
    assert not recwarn
    net = avp_fx.transform(mlp(3, 8, 8, 2), cov="diag")
    for rows in (2, 1, 3):
        net(torch.randn(rows, 3))
    assert [warning.category for warning in recwarn] == [avp_fx.DroppedCorrelationWarning]


@pytest.mark.parametrize(("combine", "factor"), [(torch.add, 4), (torch.sub, 0)])
def test_operands_that_share_noise_are_not_independent(combine, factor):
    def forward(_, x):
        y = F.dropout(x, 0.5)
        return combine(y, y.t().clone().t())

    x = torch.randn(2, 3)
    torch.testing.assert_close(avp_fx.transform(Function(forward))(x).var, factor * x.square())


def test_two_draws_on_one_tensor_are_independent():
    x = torch.randn(2, 3)
    result = avp_fx.transform(Function(lambda _, x: F.dropout(x, 0.5) - F.dropout(x, 0.5)))(x)
    torch.testing.assert_close(result.var, 2 * x.square())
