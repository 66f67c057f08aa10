"""`transform` as a module: what it promises about its model, its state and its results."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import avp_fx
from tests.oracles import Function, assert_agrees, assert_close_on_average, mlp, tiled, trained


def same(first, second, **tolerances):
    torch.testing.assert_close((first.mean, first.var), (second.mean, second.var), **tolerances)


@pytest.fixture
def model():
    return mlp(4, 24, 24, 3)


@pytest.fixture
def x():
    return torch.randn(6, 4)


def test_the_result_depends_on_neither_seed_nor_mode_nor_other_rows(model, x):
    state = torch.get_rng_state()
    first = avp_fx.transform(model.eval(), rank=2)(x)
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(1)
    net = avp_fx.transform(model.train(), rank=2).train()
    same(first, net(x), atol=0, rtol=0)
    same(first[2:4], net(torch.cat([x[2:4], 100 * x]))[:2])
    same(first[5:], net(x[5:]))


def test_one_capture_serves_all_batch_sizes(x):
    net = avp_fx.transform(
        nn.Sequential(nn.Unflatten(1, (1, 2, 2)), nn.Dropout(), nn.Conv2d(1, 2, 1), nn.ReLU()),
        example_inputs=x,
    )
    plan = net.plan
    net(torch.randn(40, 4))
    assert net.plan is plan


def test_a_large_batch_runs_in_pieces_with_the_same_result():
    model, x = mlp(4, 96, 96, 96, 2), torch.randn(6000, 4)
    net = avp_fx.transform(model)
    with torch.no_grad():
        whole, part = net(x), net(x[-5:])
    same(whole[-5:], part, atol=1e-6, rtol=1e-3)
    torch.testing.assert_close(whole.covariance()[-5:], part.covariance(), atol=1e-6, rtol=1e-3)


def test_a_wide_network_agrees_with_sampling_in_any_precision():
    model, x = mlp(8, 300, 300, 300, 2), torch.randn(16, 8)
    narrow = avp_fx.transform(model)(x)
    assert_close_on_average(narrow, tiled(model, x, count=3000), error=0.08, bias=0.05)
    same(narrow.to(torch.float64), avp_fx.transform(model.double())(x.double()), atol=1e-3, rtol=2e-2)


def step(model):
    model(torch.randn(3, 4)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.5).step()


CHANGES = {
    "load_state_dict": lambda model: model.load_state_dict(mlp(4, 24, 24, 3).state_dict()),
    "assigning load": lambda model: model.load_state_dict(mlp(4, 24, 24, 3).state_dict(), assign=True),
    "an optimiser step": step,
    "through data": lambda model: model[3].weight.data.mul_(2),
    "assignment": lambda model: setattr(model[3], "weight", nn.Parameter(torch.randn(24, 24))),
    "a removed bias": lambda model: setattr(model[3], "bias", None),
    "a rate": lambda model: setattr(model[2], "p", 0.6),
    "a submodule": lambda model: model.__setitem__(4, nn.Tanh()),
    "double": lambda model: model.double(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_changes_to_the_model_are_followed(name, model, x):
    net = avp_fx.transform(model)
    before = net(x)
    CHANGES[name](model)
    x = x.to(model[0].weight.dtype)
    same(net(x), avp_fx.transform(copy.deepcopy(model))(x))
    assert not torch.equal(net(x).var.double(), before.var.double())


def test_freeze_keeps_a_snapshot_until_told_otherwise(model, x):
    net = avp_fx.transform(model)
    before = net(x)
    assert net.freeze() is net
    model[3].weight.data.mul_(2)
    same(net(x), before)
    same(net(x[:1]), before[:1])
    net.load_state_dict(net.state_dict())
    same(net(x), avp_fx.transform(model)(x))
    assert net.double()(x.double()).var.dtype == torch.float64
    model[3].weight.data.mul_(2)
    same(net.unfreeze()(x.double()), avp_fx.transform(model)(x.double()))


def test_state_is_the_models(model):
    net = avp_fx.transform(model)
    assert net.model is model
    assert list(net.state_dict()) == [f"model.{key}" for key in model.state_dict()]
    assert net.eval() is net and model.training


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_has_weights_of_its_own(duplicate, frozen, model, x):
    net = avp_fx.transform(model)
    before = (net.freeze() if frozen else net)(x)
    twin = duplicate(net)
    model[0].weight.data.zero_()
    same(twin(x), before)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_a_first_call_in_any_context_serves_later_ones(context, model, x):
    net = avp_fx.transform(model)
    with context():
        inside = net(x.clone())
    outside = net(x)
    outside.var.sum().backward()
    same(inside, outside)


def test_threads_share_one_module(model):
    net, batches = avp_fx.transform(model), [torch.randn(1 + n % 3, 4) for n in range(12)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(net, batches))
    for batch, result in zip(batches, results, strict=True):
        same(result, net(batch))


def test_results_outlive_a_reused_input_buffer(x):
    for model in (nn.Dropout(0.5), nn.Sequential(nn.Dropout(0.5), nn.Linear(4, 200))):
        buffer, net = x.clone(), avp_fx.transform(model)
        result = net(buffer)
        expected = result.mean.clone(), result.var.clone(), result.covariance()
        net(buffer.normal_())
        torch.testing.assert_close((result.mean, result.var, result.covariance()), expected)


def test_rates_override_and_switch_off(model, x):
    other = copy.deepcopy(model)
    other[2].p, other[5].p = 0.0, 0.5
    same(avp_fx.transform(model, rates={"*": 0.5, "2": 0})(x), avp_fx.transform(other)(x))


def test_a_wildcard_rate_leaves_an_uncertain_input_on():
    model, x = Function(lambda _, x: F.dropout(2 * x, 0.5)), avp_fx.Moments(torch.ones(2, 3), 0.25)
    for rates, var in (({"*": 0}, 1.0), ({"model": 0}, 1.0), ({"input": 0}, 4.0)):
        torch.testing.assert_close(avp_fx.transform(model, rates=rates)(x).var, torch.full((2, 3), var))


def test_select_keeps_correlations():
    model = nn.Sequential(
        nn.Dropout2d(0.3), nn.Conv2d(4, 4, 3), nn.ReLU(), nn.Upsample(scale_factor=2, mode="bilinear")
    )
    x, area = torch.randn(2, 4, 12, 12), lambda y: y[:, 0].sum((1, 2))
    net = avp_fx.transform(model, select=area)
    assert_agrees(net(x), tiled(model, x, count=4000, pick=area), slack=0.03)


def test_an_uncertain_input_adds_to_dropout():
    model, mean, var = nn.Sequential(nn.Dropout(0.5), nn.Linear(3, 2)), torch.randn(4, 3), torch.rand(4, 3)
    result = avp_fx.transform(model)(avp_fx.Moments(mean, var))
    torch.testing.assert_close(result.var, (mean.square() + 2 * var) @ model[1].weight.square().T)


def test_attribute_shares_the_variance_among_sites():
    model = Function(lambda self, x, y: self.a(x) + 2 * self.b(x) + y, a=nn.Dropout(0.5), b=nn.Dropout(0.5))
    shares = avp_fx.transform(model).attribute(torch.ones(2, 3), avp_fx.Moments(torch.ones(2, 3), 5.0))
    assert shares == pytest.approx({"a": 0.1, "b": 0.4, "input": 0.5})


@pytest.mark.parametrize("options", [{}, {"rank": 2}, {"cov": "full"}])
def test_gradients_are_right(options):
    net, x = (
        avp_fx.transform(mlp(2, 18, 4, 2).double(), **options),
        torch.randn(2, 2, dtype=torch.float64, requires_grad=True),
    )
    assert torch.autograd.gradcheck(lambda x: (net(x).mean, net(x).var), x, atol=1e-4)


def convolutional(outputs):
    layers = [nn.Conv1d(2, 6, 3), nn.Dropout(0.2), nn.Conv1d(6, 6, 3), nn.GELU(), nn.Dropout1d(0.2)]
    return nn.Sequential(*layers, nn.Conv1d(6, outputs, 3)), torch.randn(2, 2, 7)


def weight_slopes(model, x, **options):
    """Along a random direction of each parameter: by autograd, and by finite differences."""
    net, x, weights = (
        avp_fx.transform(model.double(), **options),
        x.double(),
        torch.randn(2, *model(x.double()).shape),
    )

    def loss():
        result = net(x)
        return (torch.stack([result.mean, result.std]) * weights).sum()

    found, wanted = [], []
    for parameter, gradient in zip(
        model.parameters(), torch.autograd.grad(loss(), list(model.parameters())), strict=False
    ):
        direction, ends = torch.randn_like(parameter), []
        for distance in (1e-6, -2e-6, 1e-6):
            parameter.data += distance * direction
            ends.append(loss().detach())
        found.append((gradient * direction).sum())
        wanted.append((ends[0] - ends[1]) / 2e-6)
    return torch.stack(found), torch.stack(wanted)


@pytest.mark.parametrize(
    ("outputs", "options"), [(1, {}), (8, {"rank": 2}), (200, {"rank": 4}), (2, {"cov": "full"})]
)
def test_gradients_by_the_weights_are_right(outputs, options):
    torch.testing.assert_close(*weight_slopes(*convolutional(outputs), **options), rtol=1e-4, atol=1e-5)


def test_gradients_by_a_dense_stacks_weights_are_close_although_its_directions_are_held_fixed():
    x = torch.randn(48, 6)
    found, wanted = weight_slopes(trained(mlp(6, 192, 192, 192, 2), [x]), x[:4], rank=8)
    assert (found - wanted).norm() < 0.01 * wanted.norm()


def test_gradients_are_finite_at_zero_variance():
    model = nn.Sequential(
        nn.Dropout(),
        nn.Linear(30, 8),
        nn.ReLU(),
        nn.Linear(8, 8),
        nn.Tanh(),
        nn.LayerNorm(8),
        nn.Linear(8, 2),
    )
    x = torch.zeros(2, 30, requires_grad=True)
    result = avp_fx.transform(model)(x)
    (result.mean.sum() + result.std.sum() + result.var.sum()).backward()
    assert all(t.grad.isfinite().all() for t in (x, *model.parameters()))


def test_compiled_and_eager_agree_with_no_recompilation():
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.Dropout(0.2), nn.Conv2d(4, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16, 5)
    )
    eager, compiled = avp_fx.transform(model), avp_fx.transform(model, compile=True)
    with torch.no_grad():
        for rows, stance in ((3, "default"), (20, "fail_on_recompile")):
            x = torch.randn(rows, 2, 6, 6)
            with torch.compiler.set_stance(stance):
                result = compiled(x)
            same(result, eager(x), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "wrap", [nn.DataParallel, lambda model: torch.compile(model, backend="eager"), avp_fx.stochastic]
)
def test_wrapped_models_work(wrap, model, x):
    same(avp_fx.transform(wrap(model))(x), avp_fx.transform(model)(x))


def test_a_head_with_3000_classes():
    model, x = mlp(4, 16, 3000), torch.randn(2, 4)
    result = avp_fx.transform(model)(x)
    assert_agrees(result, tiled(model, x, count=2000), slack=0.03)
    assert (result.probs() - F.softmax(tiled(model, x, count=2000), -1).mean(0)).abs().sum(-1).max() < 0.03
