"""The analysis and the planner's choices, with no tensor arithmetic."""

import dataclasses
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import avp_fx
from avp_fx.passes.pipeline import PASSES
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


def used(plan):
    return {estimator.name for estimator in plan.estimators if estimator.cost is not None}


@pytest.mark.parametrize("p", [0.05, 0.2])
def test_the_cost_of_input_dropout_has_no_cliff(p):
    costs = [plan_of(nn.Sequential(nn.Dropout(p), *mlp(n, 50, 1, p=p)), 32, n).cost for n in (6, 16, 17, 40)]
    assert max(costs) <= 40 and costs[2] == pytest.approx(costs[1], rel=0.1)


def test_many_channel_masks_are_not_taken_case_by_case():
    stages = [
        (nn.Conv2d(a, b, 5), nn.Dropout2d(0.5), nn.MaxPool2d(2), nn.ReLU()) for a, b in ((1, 12), (12, 24))
    ]
    plan = plan_of(nn.Sequential(*stages[0], *stages[1], nn.Flatten(), *mlp(384, 64, 10)), 8, 1, 28, 28)
    assert "sweeps" in used(plan) and "mask cases" not in used(plan) and plan.cost <= 40


@pytest.mark.parametrize("depth", [2, 8, pytest.param(20, marks=pytest.mark.slow)])
def test_stochastic_depth_stays_within_the_budget(depth):
    def forward(self, x):
        for block in self.blocks:
            x = x + block(x) * x.new_empty(x.shape[0], 1).bernoulli_(0.9)
        return x[:, :10]

    blocks = nn.ModuleList(mlp(512, 512, 512, p=0.0) for _ in range(depth))
    assert plan_of(Function(forward, blocks=blocks), 64, 512).cost <= 30


@pytest.mark.parametrize("kind", [nn.LSTM, pytest.param(nn.GRU, marks=pytest.mark.slow)])
def test_a_recurrent_models_own_work_is_counted(kind):
    model = Function(
        lambda self, x: F.dropout(self.rnn(x)[0][:, -1], 0.2), rnn=kind(64, 64, batch_first=True)
    )
    assert 1 <= plan_of(model, 8, 20, 64).cost < 1.1
    stacked = Function(lambda self, x: self.rnn(x)[0][:, -1, :3], rnn=kind(8, 64, 2, True, True, 0.3))
    assert 4 < plan_of(stacked, 32, 5, 8).cost <= 40


def test_the_cost_follows_the_multiplications_that_run():
    model, x = mlp(1024, 1024, 1024, 1024, 200).requires_grad_(False), torch.randn(256, 1024)
    counts, net = [], avp_fx.transform(model, example_inputs=x)
    for run in (net, model):
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            run(x)
        counts.append(counter.get_total_flops())
    assert net.plan.cost == pytest.approx(counts[0] / counts[1], rel=0.15)


@pytest.mark.parametrize("rank", [64, 200])
def test_a_given_rank_is_kept(rank):
    plan = plan_of(mlp(8, 256, 256, 256, 256, 1), 4, 8, rank=rank)
    assert {node.form for node in plan.nodes} == {f"low-rank {rank}", "diagonal", "full"}


def test_the_plan_does_not_depend_on_the_batch():
    model = nn.Sequential(nn.Dropout(0.1), *mlp(12, 40, 40, 3))
    assert len({plan_of(model, rows, 12).estimators for rows in (1, 2, 256)}) == 1


@pytest.mark.slow
def test_a_deep_models_plan_fits_on_a_screen():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    plan = plan_of(nn.TransformerEncoder(layer, 3, enable_nested_tensor=False), 2, 5, 16)
    lines = str(plan).splitlines()
    assert len(plan.nodes) > 100 and len(lines) <= 45 and max(map(len, lines)) <= 120
    assert any(line.split()[:2] == ["layers.*.self_attn", "3"] for line in lines)
    assert all(estimator.reason for estimator in plan.estimators)


def test_debug_logging_prints_the_graph_after_each_pass(caplog):
    with caplog.at_level(logging.DEBUG, "avp_fx"):
        avp_fx.transform(mlp(3, 4, 2), example_inputs=torch.ones(2, 3))
    dumps = [record.getMessage() for record in caplog.records if record.name == "avp_fx.passes"]
    assert [dump.splitlines()[0] for dump in dumps] == [f"After {name}:" for name, _ in PASSES]
    assert "avp_fx.drop" in dumps[0] and "avp_fx.drop" not in dumps[-1]


@pytest.mark.parametrize("outputs", [8, 16, 32])
def test_a_few_masks_stretch_the_budget_by_half_at_most(outputs):
    plan = plan_of(nn.Sequential(nn.Dropout(0.1), *mlp(6, 64, 64, outputs, p=0.1)), 128, 6)
    assert sum(estimator.cost or 0 for estimator in plan.estimators) < 60


@pytest.mark.parametrize(("inputs", "p"), [(13, 0.2), (30, 0.1)])
def test_single_drops_are_not_used_where_several_are_expected(inputs, p):
    assert "mask cases" not in used(
        plan_of(nn.Sequential(nn.Dropout(p), *mlp(inputs, 50, 1, p=0.0)), 8, inputs)
    )


def test_a_rate_that_is_a_tensor_is_not_taken_to_be_small():
    def forward(self, x):
        return self.body(x * torch.empty_like(x).bernoulli_(self.keep))

    model = Function(forward, body=mlp(12, 50, 1, p=0.0), keep=nn.Parameter(torch.tensor(0.4)))
    assert "mask cases" not in used(plan_of(model, 8, 12))
