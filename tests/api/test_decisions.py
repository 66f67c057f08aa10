"""Whole data sets, calibration, added noise and pictures."""

import copy

import matplotlib
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import avp_fx
from tests.oracles import Function, assert_agrees, assert_close_on_average, mlp, repeated, tiled

matplotlib.use("Agg")


def loader(*tensors, size=64):
    return DataLoader(TensorDataset(*tensors), size)


@pytest.mark.parametrize(
    "model",
    [
        mlp(3, 30, 200),
        mlp(3, 30, 30, 4),
        nn.Sequential(*mlp(3, 30, 30, 4), nn.Softmax(-1)),
        mlp(3, 200, 200, 200),
    ],
)
def test_predict_gives_what_one_call_would(model):
    net, x = avp_fx.transform(model), torch.randn(9, 3)
    found, wanted = avp_fx.predict(net, loader(x, x, size=4), progress=False), net(x).detach()
    for read in (lambda r: r.var, lambda r: r.covariance(), lambda r: r.covariance(0), lambda r: r.probs()):
        torch.testing.assert_close(
            read(found), read(wanted), atol=1e-4 if model[0].out_features > 30 else 1e-6, rtol=1e-2
        )


def test_predict_takes_keywords_and_reduces(capsys):
    net, x = (
        avp_fx.transform(Function(lambda self, x: {"y": self.body(x)}, body=mlp(3, 8, 4))),
        torch.randn(6, 3),
    )
    found = avp_fx.predict(
        net,
        [{"x": part, "labels": part} for part in x.split(4)],
        reduce=lambda out: (out["y"].entropy(), out["y"][:, :2]),
    )
    torch.testing.assert_close(
        (found[0], found[1].covariance()), (net(x)["y"].entropy(), net(x)["y"][:, :2].covariance())
    )


def test_predict_takes_a_sampler():
    model, x = mlp(3, 8, 4), torch.randn(5, 3)
    assert_agrees(
        avp_fx.predict(avp_fx.monte_carlo(model, 5000), x.split(2), progress=False),
        tiled(model, x, count=5000),
        slack=0.02,
    )


def test_regression_calibration_recovers_scale_and_noise_and_is_saved():
    model, x = mlp(3, 16, 2), torch.randn(20000, 3) * torch.rand(20000, 1) * 6
    net = avp_fx.transform(model)
    raw, scale, noise = net(x).detach(), torch.tensor([2.0, 0.5]), torch.tensor([0.3, 0.02])
    y = raw.mean + (scale.square() * raw.var + noise).sqrt() * torch.randn_like(raw.mean)
    assert avp_fx.calibrate(net, loader(x, y, size=5000), progress=False) is net
    torch.testing.assert_close(
        (net.calibration.scale, net.calibration.noise_var), (scale, noise), rtol=0.15, atol=0
    )
    fresh = avp_fx.transform(mlp(3, 16, 2))
    fresh.load_state_dict(net.state_dict())
    torch.testing.assert_close((fresh(x).var, fresh(x).aleatoric_var), (net(x).var, net(x).aleatoric_var))
    fresh.load_state_dict(avp_fx.transform(model).state_dict())
    torch.testing.assert_close(fresh(x).var, raw.var)


def test_a_saved_calibration_keeps_its_keys():
    net, x = avp_fx.transform(nn.Dropout(0.5)), torch.ones(1, 1)
    net.load_state_dict(
        {
            "calibration.scale": torch.tensor(2.0),
            "calibration.noise_var": torch.tensor(5.0),
            "calibration.scores": torch.arange(1.0, 10),
        }
    )
    assert float(net(x).interval(0.8)[1]) == pytest.approx(1 + 8 * 3)
    net.load_state_dict({"calibration.temperature": torch.tensor(2.0)})
    assert (float(net(x).mean), float(net(x).std)) == pytest.approx((0.5, 0.5))


def test_conformal_intervals_cover_heavy_tailed_errors():
    net, x = avp_fx.transform(mlp(3, 16, 1)), torch.randn(12000, 3)
    y = net(x).mean.detach()[:, 0] + torch.distributions.StudentT(2).sample((12000,))
    avp_fx.calibrate(net, loader(x[:6000], y[:6000], size=2000), conformal=True, progress=False)
    for level in (0.5, 0.9):
        low, high = net(x[6000:])[:, 0].interval(level)
        assert float(((low <= y[6000:]) & (y[6000:] <= high)).float().mean()) == pytest.approx(
            level, abs=0.03
        )


@pytest.mark.parametrize(
    ("classes", "ending"), [(4, nn.Identity()), (4, nn.LogSoftmax(-1)), (1, nn.Sigmoid())]
)
def test_calibration_recovers_a_temperature(classes, ending):
    body, x = mlp(3, 32, classes), 20 * torch.randn(4000, 3)
    logits = tiled(body, x, count=1)[0] / 2.5
    labels = (
        torch.distributions.Categorical(logits=logits).sample()
        if classes > 1
        else logits.sigmoid().bernoulli()
    )
    net = avp_fx.calibrate(
        avp_fx.transform(nn.Sequential(body, ending)), loader(x, labels, size=2000), progress=False
    )
    assert float(net.calibration.temperature) == pytest.approx(2.5, rel=0.2)
    assert ((net(x).probs() >= 0) & (net(x).probs() <= 1)).all()


def test_added_dropout_is_a_view_with_the_stated_noise():
    model, x = (
        nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Sequential(nn.Linear(8, 2))).eval(),
        torch.randn(4, 3),
    )
    keys, view = list(model.state_dict()), avp_fx.add_dropout(model, 0.3, before="2")
    model.load_state_dict(copy.deepcopy(model).double().state_dict(), assign=True)
    by_hand, x = nn.Sequential(*model[:2], nn.Dropout(0.3), model[2]), x.double()
    assert_agrees(avp_fx.transform(view)(x), tiled(by_hand, x))
    torch.testing.assert_close(
        avp_fx.transform(avp_fx.add_dropout(model, 0.3))(x).var, avp_fx.transform(view)(x).var
    )
    assert torch.equal(view(x), model(x)) and not torch.equal(view.train()(x), model(x))
    assert list(view.state_dict()) == keys and not model.training
    with pytest.raises(avp_fx.NoNoiseError):
        avp_fx.transform(model)(x)
    with pytest.raises(avp_fx.OptionError, match="matches no submodule"):
        avp_fx.add_dropout(model, 0.3, before="head")


def test_batch_norm_noise_agrees_with_normalising_by_real_batches():
    model = nn.Sequential(
        nn.Conv1d(2, 12, 3),
        nn.BatchNorm1d(12),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(48, 24),
        nn.BatchNorm1d(24),
        nn.ReLU(),
        nn.Linear(24, 3),
    )
    data, x = torch.randn(400, 48, 2, 6) + torch.randn(400, 48, 2, 1), torch.randn(8, 2, 6)
    for batch in data[:40]:
        model(batch)
    view, batches = avp_fx.add_batchnorm_noise(model.eval(), data, progress=False), iter(data)

    def by_one_batch():
        both = torch.cat([next(batches), x])
        for layer in model:
            if isinstance(layer, nn.BatchNorm1d):
                var, mean = torch.var_mean(both[:48], [0, *range(2, both.ndim)], correction=0)
                both = F.batch_norm(both, mean, var, layer.weight, layer.bias)
            else:
                both = layer(both)
        return both[48:]

    samples = repeated(by_one_batch, 400)
    assert_close_on_average(avp_fx.transform(view)(x), samples, error=0.05, bias=0.03)
    assert_close_on_average(avp_fx.monte_carlo(view, 2000)(x), samples, error=0.05, bias=0.03)
    assert torch.equal(view(x), model(x))


def test_pictures_draw_what_they_are_given():
    net, x = avp_fx.transform(mlp(1, 16, 1)), torch.randn(50, 1)
    result = net(x).with_aleatoric(0.1)
    line = avp_fx.plot.band(x, result, data=(x, x)).axes[0].lines[0]
    assert line.get_ydata() == pytest.approx(result.mean.detach()[x[:, 0].argsort(), 0].cpu().numpy())
    report = avp_fx.check(net, x, samples=64, progress=False)
    assert len(avp_fx.plot.agreement(report).axes[0].collections[0].get_offsets()) == 50
    wide = avp_fx.Moments(torch.zeros(20000), 1.0)
    coverage = avp_fx.plot.reliability(wide, torch.randn(20000)).axes[0].lines[1]
    assert coverage.get_ydata() == pytest.approx(coverage.get_xdata(), abs=0.02)
    sure = avp_fx.Moments(torch.tensor([[30.0, 0.0]] * 4), 0.0)
    assert avp_fx.plot.reliability(sure, torch.tensor([0, 0, 0, 1])).axes[0].get_title().endswith("0.250")
    figure = avp_fx.plot.uncertainty_map(
        torch.rand(3, 8, 8), {"entropy": torch.rand(8, 8)}, prediction=torch.zeros(8, 8)
    )
    assert [ax.get_title() for ax in figure.axes] == ["image", "prediction", "entropy"]
