import pytest
import torch
import torch.nn.functional as F
from torch import nn

import avp_fx
from tests.oracles import Function, mlp


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="avp", dynamic=dynamic, options={"compile": False, **options})


def assert_same_as_transform(output, model, *inputs, **options):
    found, wanted = avp_fx.moments(output), avp_fx.transform(model, **options)(*inputs)
    torch.testing.assert_close(
        (found.mean, found.covariance()), (wanted.mean, wanted.covariance()), atol=1e-5, rtol=1e-4
    )


def test_through_inductor():
    model, x = mlp(4, 8, 8, 5).eval(), torch.randn(3, 4)
    with torch.no_grad():
        output = torch.compile(avp_fx.stochastic(model), backend="avp", options={"cov": "lowrank"})(x)
    assert_same_as_transform(output, model, x, cov="lowrank")
    assert not any(module.training for module in model.modules())


@pytest.mark.parametrize("dynamic", [None, True])
def test_new_shapes_rates_and_weights_are_followed(dynamic):
    model = nn.Sequential(nn.BatchNorm1d(4), *mlp(4, 8, 8, 5)).eval()
    net = compiled(avp_fx.stochastic(model), dynamic)
    for rows, p in ((3, 0.2), (5, 0.2), (7, 0.4), (2, 0.6)):
        model[3].p, x = p, torch.randn(rows, 4)
        model[0].running_mean.normal_()
        assert_same_as_transform(net(x), model, x)


def test_attention_dropout_is_kept():
    model, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 3, 8)
    assert_same_as_transform(compiled(avp_fx.stochastic(model), True)(x), model, x)


@pytest.mark.slow
def test_a_recurrent_network():
    model = Function(
        lambda self, x: self.rnn(x)[0][:, -1], rnn=nn.GRU(3, 4, 2, batch_first=True, dropout=0.3)
    ).eval()
    x = torch.randn(2, 3, 3)
    assert_same_as_transform(compiled(avp_fx.stochastic(model))(x), model, x)


def test_a_plain_model_in_train_mode_and_structured_outputs():
    model, x = (
        Function(lambda _, x: {"noisy": F.dropout(x, 0.5), "fixed": x * 2, "rank": x.argmax(1)}),
        torch.randn(2, 3),
    )
    out = avp_fx.moments(compiled(model)(x))
    torch.testing.assert_close(
        (out["noisy"].var, out["fixed"].var, out["rank"]), (x.square(), 0 * x, x.argmax(1))
    )


def test_noise_that_is_off_raises():
    with pytest.raises(avp_fx.CaptureError, match="stochastic"):
        compiled(mlp(4, 8, 2).eval())(torch.randn(2, 4))
    with pytest.raises(avp_fx.CaptureError, match="BatchNorm"):
        compiled(nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()))(torch.randn(2, 4))


@pytest.mark.parametrize(
    ("view", "error"), [(lambda model: model, avp_fx.CaptureError), (avp_fx.stochastic, RuntimeError)]
)
def test_a_graph_break_raises(view, error):
    def forward(_, x):
        x = F.dropout(x, 0.5)
        print(end="")
        return F.dropout(x, 0.5)

    with pytest.raises(error, match=r"(?s)graph break.*print"):
        compiled(view(Function(forward)))(torch.ones(2, 3))


def test_variance_cannot_be_dropped_by_accident():
    output = compiled(nn.Dropout(0.5))(torch.ones(2, 3))
    with pytest.raises(avp_fx.AvpError, match="moments"):
        output + 1
    with pytest.raises(avp_fx.AvpError, match="no variance"):
        avp_fx.moments(torch.ones(2))


def test_an_unknown_option_raises():
    with pytest.raises(avp_fx.OptionError, match="covariance"):
        compiled(nn.Dropout(0.5), covariance="full")(torch.ones(2, 3))


def test_dynamos_settings_are_left_as_they_were():
    def forward(self, x, breaks):
        y = self.rnn(x)[0]
        if breaks:
            print(end="")
        return y

    model, x = Function(forward, rnn=nn.RNN(3, 4, 2, dropout=0.3)).eval(), torch.randn(2, 2, 3)
    assert (avp_fx.moments(compiled(avp_fx.stochastic(model))(x, False)).var > 0).any()
    assert not torch._dynamo.config.allow_rnn
    with pytest.raises(RuntimeError, match="graph break"):
        compiled(avp_fx.stochastic(model))(x, True)
    assert not torch._dynamo.config.allow_rnn


@pytest.mark.parametrize(("mode", "tunes"), [("reduce-overhead", False), ("max-autotune", True)])
def test_a_mode_reaches_inductor_without_its_cuda_graphs(mode, tunes, monkeypatch):
    seen, config = set(), torch._inductor.config

    def executable(module, compiles):
        def run(*inputs):
            seen.add((config.max_autotune, config.triton.cudagraphs) if compiles else None)
            return module(*inputs)

        return run

    monkeypatch.setattr("avp_fx.runtime.runner.executable", executable)
    x = torch.randn(3, 4)
    output = torch.compile(avp_fx.stochastic(nn.Dropout(0.5)), backend="avp", mode=mode)(x)
    torch.testing.assert_close(avp_fx.moments(output).var, x.square())
    assert seen - {None} == {(tunes, False)}


def test_an_unknown_mode_is_refused():
    with pytest.raises(avp_fx.OptionError, match="reduce-overhead"):
        torch.compile(avp_fx.stochastic(nn.Dropout(0.5)), backend="avp", mode="fastest")(torch.ones(2))
