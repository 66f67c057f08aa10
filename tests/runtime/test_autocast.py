"""Calls under `torch.autocast`, and models that use it themselves."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import avp_fx
from avp_fx.core.autocast import under_autocast
from avp_fx.passes import pipeline
from tests.oracles import Function, assert_close_on_average, mlp, repeated

slow = pytest.mark.slow


def head():
    return nn.Sequential(nn.Dropout(0.5), nn.Linear(16, 3)), torch.randn(4, 16)


def covariance(model, x):
    """Of `head`: at a rate of a half, each input's variance is its square."""
    weight = model[1].weight.detach().double()
    return ((weight * x[:, None].double().square()) @ weight.T).float()


def assert_variance(result, model, x, rtol=0.02):
    torch.testing.assert_close(result.var, covariance(model, x).diagonal(0, 1, 2), rtol=rtol, atol=0)


def test_each_state_has_its_own_capture():
    model, x = head()
    net, x = avp_fx.transform(model), x * 1e-4
    for dtype in (torch.float16, None, torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            result = net(x)
            found = result.covariance()
        assert result.mean.dtype == (dtype or torch.float32)
        assert_variance(result, model, x, 0.02 if dtype else 1e-5)
        assert (found - covariance(model, x)).norm() < 0.02 * found.norm()


def test_the_cache_of_weights_is_neither_read_nor_filled():
    model, x = head()
    net = avp_fx.transform(model.eval())
    with torch.autocast("cpu"):
        with torch.no_grad():
            net(x.bfloat16())
        assert model(x).requires_grad and torch.is_autocast_cache_enabled()
        model[1].weight.data.mul_(3)
        result = net(x.bfloat16())
        assert net.attribute(x.bfloat16()) == {"0": 1.0}
    assert_variance(result, model, x)
    result.var.sum().backward()
    wanted = 2 * model[1].weight.detach() * x.square().sum(0)
    torch.testing.assert_close(model[1].weight.grad, wanted, rtol=0.03, atol=0)


def composite(self, x):
    """No operator here takes these types without autocast, and export keeps each of them whole."""
    fixed = self.gru(self.first(x))[0]
    noisy = torch.einsum("tbi,oi->tbo", F.dropout(fixed, 0.2), self.first.weight)
    return noisy, self.cell(noisy[0])


@pytest.mark.parametrize("inside", [False, pytest.param(True, marks=slow)])
def test_composite_operators(inside):
    forward = torch.autocast("cpu")(composite) if inside else composite
    model = Function(forward, first=nn.Linear(24, 24), gru=nn.GRU(24, 24), cell=nn.RNNCell(24, 24))
    x = torch.randn(2, 2, 24) * 4
    with torch.autocast("cpu", enabled=not inside):
        results, draws = avp_fx.transform(model)(x), [model(x) for _ in range(200)]
    for result, samples in zip(results, zip(*draws, strict=True), strict=True):
        assert result.mean.dtype == samples[0].dtype
        assert_close_on_average(result, torch.stack(samples).detach().float(), error=0.05)


@pytest.mark.parametrize("estimate", [avp_fx.transform, lambda model: avp_fx.monte_carlo(model, 256)])
def test_attention_scores_may_be_beyond_float16(estimate):
    model = Function(lambda _, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5))
    x = torch.eye(4)[None, None] * 1000
    with torch.autocast("cpu", torch.float16):
        result = estimate(model)(x)
    torch.testing.assert_close((result.mean.float(), result.std), (x, x), rtol=0.02, atol=1e-3)


@slow
def test_outer_traces_and_the_backend():
    model, x = head()
    net, x = avp_fx.transform(model), (x * 1e-4).half()
    outer = torch.compile(net, backend="aot_eager", fullgraph=True)
    backend = torch.compile(avp_fx.stochastic(model), backend="avp", options={"compile": False})
    with torch.autocast("cpu", torch.float16):
        results = [outer(x), avp_fx.moments(backend(x))]
        exported = torch.export.export(net, (x,)).module()
        results.append(exported(x))
    for result in (*results, exported(x)):
        assert result.mean.dtype == torch.float16
        assert_variance(result, model, x)
    assert_variance(outer(x.float()), model, x, 1e-5)


@slow
def test_tuning():
    model, x = mlp(8, 64, 64, 64, 100), torch.randn(64, 8).bfloat16()
    with torch.autocast("cpu"):
        result = avp_fx.transform(model).tune(x, progress=False)(x[:4])
        assert_close_on_average(result, repeated(lambda: model(x[:4]).float(), 500), error=0.2)


@slow
@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="fake CUDA tensors need a CUDA build")
def test_a_capture_under_cuda_autocast(monkeypatch):
    monkeypatch.setattr(pipeline, "fold_constants", lambda *_: None)  # which computes on the device
    with FakeTensorMode(allow_non_fake_inputs=True), torch.device("cuda"):
        layers = nn.Linear(8, 32), nn.Dropout(0.2), nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 100)
        model, x = nn.Sequential(*layers).requires_grad_(False), torch.randn(4, 8)
    # `torch.autocast` turns itself off where there is no GPU.
    with under_autocast((("cuda", torch.float16),)):
        net = avp_fx.transform(model, compile=False, example_inputs=x)
    assert "runs in float16" in str(net.plan) and "take bfloat16" in str(net.plan)
