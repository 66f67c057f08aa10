"""What a deep model costs before its first answer, counted in work, and what is shown meanwhile."""

import time

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import avp_fx
from avp_fx.core import private, progress
from avp_fx.passes.lower import regions
from avp_fx.runtime.interpreting import interpreted
from benchmarks.measuring import peak_bytes
from tests.oracles import mlp


def encoder(depth):
    layers = [nn.TransformerEncoderLayer(8, 2, 16, batch_first=True) for _ in range(depth)]
    return nn.Sequential(*layers)


def test_a_further_layer_takes_few_operators_on_fake_tensors(monkeypatch):
    counts, dispatch = [], private.FakeTensorMode.dispatch

    def counted(*args, **kwargs):
        counts[-1] += 1
        return dispatch(*args, **kwargs)

    monkeypatch.setattr(private.FakeTensorMode, "dispatch", counted)
    for depth in (3, 6):
        counts.append(0)
        avp_fx.transform(encoder(depth), example_inputs=torch.randn(2, 5, 8), verify=False)
    assert counts[1] < 1.25 * counts[0]


@pytest.fixture
def traced(monkeypatch):
    """The size of each graph that Dynamo hands to the compiler, which is left out."""
    sizes, real = [], torch.compile

    def backend(module, _):
        sizes.append(len(module.graph.nodes))
        return module

    monkeypatch.setattr(torch, "compile", lambda f, **given: real(f, fullgraph=True, backend=backend))
    monkeypatch.setattr(regions, "_MOST_WHOLE", 100)
    monkeypatch.setattr(regions, "_BUDGET_ON_A_CPU", (100, 0.7))
    monkeypatch.setattr(regions, "_REGION_COST", 10)
    return sizes


@pytest.mark.cpu
def test_a_repeated_layer_is_compiled_once_for_all_sizes(traced):
    blocks = [x for _ in range(12) for x in (nn.Linear(6, 6), nn.ReLU(), nn.Dropout(0.1))]
    model = nn.Sequential(*blocks)
    eager, compiled = (avp_fx.transform(model, rank=2, compile=x, verify=False) for x in (False, True))
    for shape, stance in (((3, 4, 6), "default"), ((7, 5, 6), "fail_on_recompile")):
        x = torch.randn(shape)
        with torch.compiler.set_stance(stance):
            result = compiled(x)
        found, wanted = (
            (r.mean, r.var, torch.autograd.grad(r.var.sum(), model[3].weight)) for r in (result, eager(x))
        )
        torch.testing.assert_close(found, wanted)
    assert 0 < sum(traced) < len(eager.cache.latest.state.module.graph.nodes) / 2


@pytest.mark.cpu
@torch.no_grad()
def test_memory_grows_slowly_with_depth():
    x, peaks = torch.randn(2048, 10), []
    for depth in (3, 30):
        net = avp_fx.transform(mlp(10, *[128] * depth, 1, p=0.1), verify=False)
        whole = net(x)
        peaks.append(peak_bytes(lambda net=net: net(x)))
    assert peaks[1] < 3 * peaks[0]
    torch.testing.assert_close(whole.std[-8:], net(x[-8:]).std, rtol=0.02, atol=0)


def test_only_a_long_wait_is_shown(monkeypatch, capsys):
    def waits(*_):
        time.sleep(0.02)

    model, x = mlp(4, 8, 2), torch.randn(3, 4)
    model.register_forward_hook(waits)
    monkeypatch.setattr(progress, "_PATIENCE", 600)
    avp_fx.transform(model)(x)
    monkeypatch.setattr(progress, "_PATIENCE", 0)
    monkeypatch.setattr(progress, "_TICK", 0.002)
    avp_fx.predict(avp_fx.transform(model), [x], progress=False)
    assert not capsys.readouterr().err
    (net := avp_fx.transform(model))(x)
    shown = capsys.readouterr().err
    assert "capturing the model" in shown and "checking the plan" in shown and "\n" not in shown
    net(x)
    assert not capsys.readouterr().err


@pytest.mark.cpu
def test_a_step_list_frees_what_nothing_reads():
    def function(x):
        for _ in range(8):
            (room := x.new_empty(x.shape))[:1].zero_()
            x = room.copy_(x) + 1
        return [x]

    x = torch.zeros(2**16)
    run = interpreted(make_fx(function)(x))
    assert torch.equal(run(x)[0], x + 8) and peak_bytes(lambda: run(x)) <= 3 * x.nbytes
