"""`Moments`: covariances, intervals, draws and class probabilities."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import avp_fx
from tests.oracles import Function, assert_agrees, mlp, tiled


def linear_gaussian(outputs, deep=False):
    """A result whose distribution is exactly Gaussian, with its covariance and samples of it."""
    layers = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, outputs)) if deep else nn.Linear(6, outputs)
    mean, var = 2 * torch.randn(3, 6), 4 * torch.rand(3, 6)
    weight = torch.func.jacrev(layers)(mean[0]).detach()
    samples = layers(mean + var.sqrt() * torch.randn(40000, 3, 6)).detach()
    return layers, avp_fx.Moments(mean, var), weight * var[:, None] @ weight.T, samples


FORMS = pytest.mark.parametrize(
    ("outputs", "deep"), [(4, False), (4, True), (150, True)], ids=["matrix", "gram", "factor"]
)


def entropy(probs, dim=-1):
    return torch.special.entr(probs).sum(dim)


@FORMS
def test_covariance_indexing_and_draws(outputs, deep):
    layers, x, covariance, _ = linear_gaussian(outputs, deep)
    result = avp_fx.transform(layers)(x).detach()
    torch.testing.assert_close(result.covariance(), covariance)
    torch.testing.assert_close(result.covariance(0), result.var.T.diag_embed())
    torch.testing.assert_close(result[1, [3, 0, 0]].covariance(), covariance[1][[3, 0, 0]][:, [3, 0, 0]])
    torch.testing.assert_close(
        result.to(torch.float64)[:, :3].covariance(), covariance[:, :3, :3].double(), atol=1e-5, rtol=1e-5
    )
    draws = result.sample(20000)[..., :4]
    found = draws.flatten(1).T.cov()
    torch.testing.assert_close(
        found, torch.block_diag(*covariance[:, :4, :4]), atol=0.05 * float(found.max()), rtol=0
    )
    torch.testing.assert_close(result.to_distribution(-1).covariance_matrix, covariance, atol=1e-3, rtol=1e-3)


@FORMS
@pytest.mark.parametrize("ending", [nn.Identity(), nn.Softmax(-1), nn.LogSoftmax(-1)])
def test_class_probabilities_do_not_depend_on_the_ending(ending, outputs, deep):
    layers, x, _, samples = linear_gaussian(outputs, deep)
    result, probs = avp_fx.transform(nn.Sequential(layers, ending))(x), samples.softmax(-1)
    assert (result.probs() - probs.mean(0)).abs().sum(-1).max() < 0.02
    torch.testing.assert_close(result.entropy(), entropy(probs.mean(0)), atol=0.015, rtol=0)
    torch.testing.assert_close(
        result.mutual_information(), entropy(probs.mean(0)) - entropy(probs).mean(0), atol=0.015, rtol=0
    )
    assert_agrees(result, ending(samples), slack=0.15)


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Sigmoid(), nn.LogSigmoid()])
@pytest.mark.parametrize("labels", [1, 3])
def test_binary_and_multi_label_logits(labels, ending):
    layers, x, _, samples = linear_gaussian(labels)
    result, chance = avp_fx.transform(nn.Sequential(layers, ending))(x), samples.sigmoid()
    both, dim = torch.stack([chance, 1 - chance], -1), None if labels > 1 else -1
    torch.testing.assert_close(result.probs(dim), chance.mean(0), atol=0.005, rtol=0)
    information = entropy(both.mean(0)) - entropy(both).mean(0)
    torch.testing.assert_close(result.mutual_information(dim), information.squeeze(-1), atol=0.005, rtol=0)


@pytest.mark.parametrize("kernel", [1, 3])
def test_classes_on_the_channel_axis(kernel):
    model = nn.Sequential(nn.Conv2d(2, 24, 1), nn.Dropout(0.3), nn.Conv2d(24, 4, kernel))
    x = 3 * torch.randn(2, 2, 12, 12)
    result, probs = avp_fx.transform(model)(x), tiled(model, x, count=4000).softmax(2)
    assert (result.probs(1) - probs.mean(0)).norm() < (probs[:200].mean(0) - probs.mean(0)).norm()
    assert (
        result.mutual_information(1) - entropy(probs.mean(0), 1) + entropy(probs, 2).mean(0)
    ).abs().mean() < 0.015
    torch.testing.assert_close(result[0].entropy(0), result.entropy(1)[0], atol=0.02, rtol=0)


def test_an_untracked_axis_raises():
    result = avp_fx.transform(nn.Sequential(nn.Dropout2d(), nn.Conv2d(200, 2, 1), nn.Identity()), rank=2)(
        torch.randn(1, 200, 16, 16)
    )
    assert result.covariance(1).shape == (1, 16, 16, 2, 2)
    with pytest.raises(avp_fx.UntrackedAxisError, match="select"):
        result.covariance(-1)


@pytest.mark.parametrize("ending", [nn.Softmax(-1), nn.Sigmoid(), Function(lambda _, x: x.softmax(-1)[:, 0])])
def test_the_interval_of_a_probability_stays_in_range_and_covers(ending):
    layers, x, _, samples = linear_gaussian(3)
    low, high = avp_fx.transform(nn.Sequential(layers, ending))(x).interval(0.9)
    probs = torch.func.vmap(ending)(samples)
    assert (low >= 0).all() and (high <= 1).all()
    assert float(((low <= probs) & (probs <= high)).float().mean()) == pytest.approx(0.9, abs=0.04)


def test_gaussian_interval_and_likelihood():
    result, y = avp_fx.Moments(torch.tensor([1.0, 2.0]), torch.tensor([4.0, 1.0])), torch.tensor([0.0, 5.0])
    torch.testing.assert_close(result.interval(0.95)[1], result.mean + 1.959964 * result.std)
    torch.testing.assert_close(
        result.log_prob(y), torch.distributions.Normal(result.mean, result.std).log_prob(y)
    )
    with pytest.raises(avp_fx.OptionError, match="shape"):
        result.log_prob(y[:, None])


def test_aleatoric_variance_is_added_and_named():
    out = avp_fx.transform(mlp(3, 8, 2))(torch.randn(4, 3))
    mean, log_var = out[:, 0], out[:, 1]
    total = mean.with_aleatoric(log_var=log_var)
    torch.testing.assert_close(
        total.aleatoric_var, torch.distributions.LogNormal(log_var.mean, log_var.std).mean
    )
    torch.testing.assert_close((total.epistemic_var, total.var), (mean.var, mean.var + total.aleatoric_var))
    torch.testing.assert_close(out.with_aleatoric(0.5).covariance(), out.covariance() + 0.5 * torch.eye(2))
    torch.testing.assert_close(mean.with_aleatoric(log_var=math.log(2)).var, mean.var + 2)


def test_a_difference_of_logits_keeps_their_correlation():
    layers, x, covariance, _ = linear_gaussian(150, deep=True)
    result = avp_fx.transform(layers, select=lambda y: y[:, 0] - y[:, 1])(x)
    torch.testing.assert_close(
        result.var, covariance[:, 0, 0] + covariance[:, 1, 1] - 2 * covariance[:, 0, 1]
    )


def test_a_regions_area_agrees_with_sampling():
    model = nn.Sequential(
        nn.Conv2d(2, 16, 3), nn.ReLU(), nn.Dropout(0.2), nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Conv2d(16, 3, 3)
    )
    x, area = 5 * torch.randn(2, 2, 16, 16), lambda y: F.softmax(y, 1)[:, 0].sum((1, 2))
    assert_agrees(avp_fx.transform(model, select=area)(x), tiled(model, x, count=3000, pick=area), slack=0.1)


def test_it_prints():
    result = avp_fx.Moments(torch.ones(20), 4.0)
    assert "std=tensor([2." in repr(result) and "<td" in result._repr_html_()


def test_aleatoric_variance_keeps_earlier_noise_and_a_calibration():
    net, x, y = avp_fx.transform(mlp(3, 8, 2)), torch.randn(64, 3), torch.randn(64, 2)
    torch.testing.assert_close(net(x).with_aleatoric(0.5).with_aleatoric(0.25).var, net(x).var + 0.75)
    avp_fx.calibrate(net, [(x, y)], progress=False)
    torch.testing.assert_close(net(x).with_aleatoric(0.5).var, net(x).var + 0.5)
    avp_fx.calibrate(net, [(x, y)], conformal=True, progress=False)
    with pytest.raises(avp_fx.OptionError, match="conformal"):
        net(x)[:, 0].with_aleatoric(0.5)


@FORMS
def test_aleatoric_noise_on_logits_reaches_their_probabilities(outputs, deep):
    layers, x, _, samples = linear_gaussian(outputs, deep)
    probs = (samples + 1.5 * torch.randn_like(samples)).softmax(-1)
    found = avp_fx.transform(layers)(x).with_aleatoric(2.25).mutual_information()
    torch.testing.assert_close(found, entropy(probs.mean(0)) - entropy(probs).mean(0), atol=0, rtol=0.08)
