"""Each new capture is held against samples of the user's own model."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import avp_fx
from avp_fx.passes.lower.narrow import narrow
from avp_fx.rules.step import aligned, linear
from avp_fx.runtime.verification.discrepancy import Limits, discrepancy
from tests.oracles import Function, assert_close_on_average, mlp, score, tiled


@torch.library.custom_op("avp_fx_tests::misdescribed", mutates_args=())
def misdescribed(x: torch.Tensor, gain: float, shift: float) -> torch.Tensor:
    """Its rule takes it for the identity."""
    return x * gain + shift


misdescribed.register_fake(lambda x, *_: torch.empty_like(x))
avp_fx.register_rule(misdescribed, rule=lambda x, *_: linear([x], [aligned(x)], lambda d: d, lambda v: v))


def misled(gain=1.0, shift=0.0):
    def forward(self, x):
        return self.head(misdescribed(self.body(x), gain, shift))

    return Function(forward, body=mlp(8, 16, 4), head=nn.Identity())


@pytest.mark.parametrize(("gain", "shift"), [(1.7, 0.0), (0.6, 0.0), (1.0, 0.2)])
def test_a_wrong_result_is_refused_with_its_figures_its_node_and_a_way_out(gain, shift):
    model, x = misled(gain, shift), torch.randn(16, 8)
    net = avp_fx.transform(model)
    for _ in range(2):
        with pytest.raises(avp_fx.AccuracyError, match=r"(?s)times the samples'.*monte_carlo") as caught:
            net(x)
    assert "first node that departs is misdescribed" in str(caught.value)
    assert "test_verification.py" in str(caught.value)
    assert_close_on_average(avp_fx.monte_carlo(model, 500)(x), tiled(model, x, count=2000), error=0.1)


def test_every_way_to_a_result_is_verified():
    model, x = misled(3.0), torch.randn(4, 8)
    for attempt in (
        lambda: avp_fx.transform(model, example_inputs=x),
        lambda: avp_fx.transform(model, cov="full").attribute(x),
        lambda: avp_fx.transform(model, rates={"*": 0.3}).freeze()(x[:1]),
    ):
        with pytest.raises(avp_fx.AccuracyError):
            attempt()


def test_a_rare_mask_or_a_blank_first_batch_does_not_switch_it_off():
    net = avp_fx.transform(nn.Sequential(misled(0.2), nn.Dropout(0.005)))
    net(torch.full((4, 8), torch.nan))
    with pytest.raises(avp_fx.AccuracyError):
        net(torch.randn(4, 8))


def test_the_backend_verifies():
    from avp_fx.api.backend import compile_graph

    def run(**options):
        torch.compiler.reset()
        settings = {"compile": False, **options}
        view = avp_fx.stochastic(misled(3.0))
        return torch.compile(view, backend=lambda g, x: compile_graph(g, x, settings))(torch.randn(4, 8))

    with pytest.raises(avp_fx.AccuracyError):
        run()
    assert avp_fx.moments(run(verify=False)).shape == (4, 4)


@pytest.mark.parametrize("options", [{"verify": False}, {"method": "taylor"}, {"rank": 2}])
def test_what_the_user_asked_for_is_left_alone(options):
    net = pickle.loads(pickle.dumps(avp_fx.transform(nn.Dropout(), **options)))
    net.model = misled(3.0)
    assert net(torch.randn(4, 8)).shape == (4, 4)


def test_noise_that_only_the_users_own_code_draws_is_noticed():
    def forward(self, x):
        return F.dropout(x, 0.01) if torch.compiler.is_exporting() else F.dropout(x, 0.5)

    with pytest.raises(avp_fx.AccuracyError, match="noise that capture does not see"):
        avp_fx.transform(Function(forward))(torch.randn(4, 8))


def test_a_plan_that_disagrees_is_replaced_by_one_that_agrees():
    # The inputs cancel in the first layer, so that a rare drop saturates it.
    model = nn.Sequential(nn.Dropout(0.01), mlp(16, 128, 128, 1, p=0.001, activation=nn.Tanh))
    first_layer, x = model[1][0].weight.data, 1 + 0.01 * torch.randn(16, 16)
    first_layer.sub_(first_layer.mean(1, keepdim=True)).mul_(40)
    truth, net = tiled(model, x, count=4000), avp_fx.transform(model)
    assert abs(score(avp_fx.transform(model, verify=False)(x), truth).bias - 1) > 0.35
    assert_close_on_average(first := net(x), truth, error=0.3, bias=0.2)
    assert "A stronger plan replaces the first" in str(net.plan)
    assert torch.equal(net(x).var, first.var)
    assert torch.allclose(net(x[:5]).var, first.var[:5], rtol=1e-3)


def test_a_fault_in_lowering_is_not_taken_for_a_weak_plan(monkeypatch):
    def faulty(module, *settings):
        for node in (module := narrow(module, *settings)).graph.nodes:
            node.target = (
                torch.ops.aten.cos.default if node.target == torch.ops.aten.sin.default else node.target
            )
        return module

    monkeypatch.setattr("avp_fx.passes.pipeline.narrow", faulty)
    model = Function(lambda self, x: self.layers(x).sin(), layers=mlp(8, 32, 32, 3, p=0.05))
    with pytest.raises(avp_fx.AccuracyError):
        avp_fx.transform(model)(torch.randn(16, 8))


def test_it_changes_no_result_no_input_and_no_generator():
    model = nn.Sequential(nn.ReLU(inplace=True), mlp(8, 32, 32, 3))
    x = torch.randn(100, 8)
    before, given = torch.get_rng_state(), x.clone()
    checked, unchecked = (avp_fx.transform(model, verify=verify)(x.clone()) for verify in (True, False))
    assert torch.equal(torch.get_rng_state(), before) and torch.equal(x, given)
    assert torch.equal(checked.mean, unchecked.mean) and torch.equal(checked.var, unchecked.var)
    assert checked.var.requires_grad


def centred_by_the_batch(self, x):
    return self.net((x - x.mean(0)) / x.std(0))


def rows_by_number(self, x):
    return self.net(x[x[:, 0].argsort()] * len(x) / 100)


def confident(self, x):
    return (self.net(x) + torch.tensor([30.0, 0, 0])).mul(4).softmax(-1)


def masked(self, x):
    return self.net(x).masked_fill(torch.tensor([True, False, False]), -torch.inf), x.argmax(1), x * 2


@pytest.mark.parametrize(
    ("forward", "x"),
    [
        (centred_by_the_batch, torch.randn(200, 8) * torch.arange(1, 201)[:, None] ** 2),
        (rows_by_number, torch.randn(200, 8)),
        (confident, torch.randn(1, 8)),
        (masked, torch.randn(3, 8).index_fill(0, torch.tensor(1), torch.nan)),
        (lambda _, x: F.dropout(x, 1e-5), torch.randn(1, 2)),
        (lambda _, x: F.dropout(x, 0.2).tanh(), torch.zeros(2, 8)),
        (lambda _, x: F.dropout(x, 0.2) * 1e-3 + 100, torch.randn(2, 8).bfloat16()),
        (lambda _, x: (x + torch.randn_like(x) - 4.5).relu(), torch.zeros(2, 2)),
        (lambda _, x: (x + 3 * torch.randn_like(x)).exp(), torch.randn(1, 1)),
    ],
)
def test_no_false_alarm(forward, x):
    net = avp_fx.transform(Function(forward, net=mlp(8, 32, 3)))
    net(x)
    assert not any("stronger" in note for note in net.plan.notes)


def test_an_input_that_is_only_indexed_by_row_goes_with_its_rows():
    runs = []

    def forward(self, x, shifts):
        runs.append(x.shape[0] if isinstance(x.shape[0], int) else 0)
        return self.net(x + shifts[torch.arange(x.shape[0])])

    avp_fx.transform(Function(forward, net=mlp(8, 32, 3)))(torch.randn(100, 8), 5 * torch.randn(100, 8))
    # Were the rows mismatched, it would have to sample the whole call, many times over.
    assert runs.count(100) < 10


@pytest.mark.parametrize("count", [8, 64])
def test_the_standard_errors_cover_a_right_answer_and_not_a_wrong_one(count):
    # Ten entries that move as one are no better evidence than a single entry.
    draws, exact = torch.randn(200, count, 1).expand(-1, -1, 10), Limits(1 + 1e-9, 1e-9)
    right = [discrepancy(torch.zeros(10), torch.ones(10), x).share(exact, doubt=3) > 1 for x in draws]
    wrong = [
        discrepancy(torch.zeros(10), torch.full((10,), 25.0), x).share(exact, doubt=2) > 1 for x in draws
    ]
    assert sum(right) <= 10 and sum(wrong) >= 190
