"""The logits' skew, and all that is read from it, against plain sampling."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import avp_fx
from avp_fx.core.correlation import from_gram
from avp_fx.core.rows import Rows
from avp_fx.results.result import concatenated
from tests.oracles import Function, mlp, tiled


def information(logits):
    probs = logits.softmax(-1)
    return torch.special.entr(probs.mean(0)).sum(-1) - torch.special.entr(probs).sum(-1).mean(0)


def skewness(samples):
    return (((samples - samples.mean(0)) / samples.std(0)) ** 3).mean(0)


def margins(logits, samples):
    """The top class against the mean of all."""
    top = F.one_hot(samples.mean(0).argmax(-1), samples.shape[-1])
    return (logits * (top - 1 / samples.shape[-1])).sum(-1)


def relative_error(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


def gaussian_like(samples):
    centre = samples.mean(0)
    covariance = torch.einsum("sra,srb->rab", samples - centre, samples - centre) / len(samples)
    jitter = 1e-4 * torch.eye(samples.shape[-1])
    return torch.distributions.MultivariateNormal(centre, covariance + jitter).sample((len(samples),))


def classified(model, classes):
    """The model, trained on clusters; some rows of them; and samples of its logits."""
    labels = torch.arange(512) % max(2, classes)
    x = torch.randn(max(2, classes), 12)[labels] + torch.randn(512, 12)
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    with torch.enable_grad():
        for rows in torch.randint(512, (120, 64)):
            logits = model(x[rows])
            optimiser.zero_grad()
            F.cross_entropy(F.pad(logits, [int(classes == 1), 0]), labels[rows]).backward()
            optimiser.step()
    return model.eval(), x[:12], tiled(model, x[:12], count=20000, at_once=2000)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def classifier():
    """Half of everything is dropped, so the margins lean away from zero."""
    torch.manual_seed(0)
    model, x, samples = classified(mlp(12, 64, 64, 64, 6, p=0.5), 6)
    net = avp_fx.transform(model)
    with torch.no_grad():
        return net, x, samples, net(x)


def test_probabilities_and_information_beat_the_best_gaussian(classifier):
    _, _, samples, result = classifier
    gaussian, probs = gaussian_like(samples), samples.softmax(-1).mean(0)
    errors = (
        relative_error(x, information(samples)) for x in (result.mutual_information(), information(gaussian))
    )
    assert next(errors) < next(errors) / 2
    assert (result.probs() - probs).norm() < (gaussian.softmax(-1).mean(0) - probs).norm() / 2


def test_draws_keep_the_moments_and_have_the_skew(classifier):
    _, _, samples, result = classifier
    draws = result.sample(40000)
    assert ((draws.mean(0) - result.mean).abs() < 5 * result.std / 200).all()
    found = draws[:, :2].flatten(1).T.cov()
    assert relative_error(found, torch.block_diag(*result.covariance()[:2])) < 0.03
    wanted = skewness(margins(samples, samples))
    assert wanted.min() > 0.3
    torch.testing.assert_close(skewness(margins(draws, samples)), wanted, atol=0.2, rtol=0)


@pytest.mark.parametrize("kind", ["softmax", "log_softmax", "sigmoid"])
def test_an_ending_follows_from_the_same_distribution(classifier, kind):
    result = classifier[3].linked(kind, None if kind == "sigmoid" else 1)
    draws, (low, high) = result.sample(40000), result.interval(0.8)
    assert (result.mean - draws.mean(0)).norm() < 0.04 * draws.std(0).norm()
    assert relative_error(result.std, draws.std(0)) < 0.08
    # Float32 rounds a probability near 1 to a few values.
    resolved = (high - low > 1e-4).expand_as(draws)
    for beyond in (draws < low, draws > high):
        assert float(beyond[resolved].float().mean()) == pytest.approx(0.1, abs=0.01)


def test_the_skew_survives_what_is_done_to_a_result(classifier):
    net, x, _, result = classifier
    wanted, order = result.mutual_information(), [5, 3, 0, 1, 2, 4]
    program = torch.export.export(net, (x,)).module()
    for same in (
        pickle.loads(pickle.dumps(result)),
        result.to(torch.float64),
        result.detach(),
        result[None][0],
        result.scaled(2, 2).scaled(0.5, 0.5),
        concatenated([result[:5], net(x[5:])]),
        program(x),
    ):
        torch.testing.assert_close(same.mutual_information().float(), wanted, atol=1e-4, rtol=1e-3)
    assert relative_error(result[:, order].mutual_information(), wanted) < 0.05
    for changed in (
        result[:, :3],
        result.scaled(0.3, 0.3),
        result.with_aleatoric(4.0),
    ):
        draws = changed.sample(40000)
        assert relative_error(changed.mutual_information(), information(draws)) < 0.05


def test_a_result_without_skew_can_be_joined_to_one_with(classifier):
    result = classifier[3]
    plain = avp_fx.Moments(result.mean, result.var)
    both = concatenated([result, plain])
    wanted = torch.cat([result.mutual_information(), plain.mutual_information()])
    assert relative_error(both.mutual_information(), wanted) < 0.05
    assert relative_error(both.sample(4000).std(0), both.std) < 0.03


@pytest.mark.parametrize(
    ("build", "classes"),
    [
        pytest.param(lambda: mlp(12, 32, 32, 5, p=0.1), 5, id="rare drops"),
        pytest.param(
            lambda: nn.Sequential(*mlp(12, 48, 48, p=0.1), nn.Tanh(), nn.Linear(48, 5)), 5, id="saturation"
        ),
        pytest.param(lambda: mlp(12, 48, 48, 1, p=0.1), 1, id="binary"),
        pytest.param(lambda: mlp(12, 24, 24, 3, p=0.05), 3, id="mask cases"),
        pytest.param(lambda: mlp(12, 64, 12, 16, p=0.2), 16, id="a head wider than its input"),
        pytest.param(lambda: mlp(12, 32, 12, 16, p=0.1), 16, id="exact columns"),
    ],
)
def test_a_margin_that_leans_toward_zero(build, classes):
    model, x, samples = classified(build(), classes)
    draws = avp_fx.transform(model)(x).sample(20000)
    samples, draws = (F.pad(logits, [int(classes == 1), 0]) for logits in (samples, draws))
    wanted = skewness(margins(samples, samples)).clamp_min(-1.5)  # the most that a result takes
    assert wanted.mean() < -0.25
    assert relative_error(skewness(margins(draws, samples)), wanted) < 0.4


def test_gaussian_noise_through_linear_layers_stays_gaussian():
    x = avp_fx.Moments(torch.randn(3, 6), 1.0)
    result = avp_fx.transform(nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 4)))(x)
    assert skewness(result.sample(100000)).abs().max() < 5 * (6 / 100000) ** 0.5


@pytest.mark.parametrize("shape", [(3, 5), (3, 5, 2, 2)], ids=["rows", "map"])
@pytest.mark.parametrize("kind", ["softmax", "log_softmax"])
def test_a_confident_softmax_sees_its_rare_events(kind, shape):
    # One rival, 3.5 to 4.5 deviations behind. Its gap is one normal variable, integrated on a fine grid.
    lead, mean = torch.tensor([21.0, 24.0, 27.0]), torch.full((3, 5), -100.0)
    mean[:, 2], mean[:, 4] = lead, 0
    z = torch.linspace(-9, 9, 4001, dtype=torch.float64)[:, None]
    weights, values = (-z.square() / 2).softmax(0), F.logsigmoid(lead + 6 * z)
    values = values.exp() if kind == "softmax" else values
    wanted = (weights * (values - (weights * values).sum(0)).square()).sum(0).sqrt()
    logits = avp_fx.Moments(mean.view(3, 5, *[1] * (len(shape) - 2)).expand(shape), 18.0)
    ratio = logits.linked(kind, 1).std[:, 2].reshape(3, -1) / wanted[:, None]
    assert ratio.min() > 0.6 and ratio.max() < 1.5


def test_masked_classes_and_silent_rows_stay_finite(classifier):
    net, x, samples, _ = classifier
    mask = torch.tensor([0, 0, 0, 0, 0, -torch.inf])
    model = Function(lambda self, x, gain: (self.body(x) * gain + mask).softmax(-1), body=net.model)
    gain = torch.ones(12, 1).index_fill(0, torch.tensor([0]), 0)
    with torch.enable_grad():
        result = avp_fx.transform(model)(x := x.clone().requires_grad_(), gain)
        found = result.mutual_information()
        assert torch.autograd.grad(found.sum() + result.var.sum(), x)[0].isfinite().all()
    assert relative_error(found, information(samples * gain + mask)) < 0.2
    assert all(edge.isfinite().all() for edge in result.interval(0.9))


def test_check_measures_a_classifiers_information(classifier, monkeypatch):
    # Without its skew the result is poor enough for its worth to be measured.
    monkeypatch.setattr("avp_fx.estimators.third_cumulant._can_lean", lambda *_: False)
    net, x, samples = avp_fx.transform(classifier[0].model), *classifier[1:3]
    report, probs, wanted = (
        avp_fx.check(net, x, samples=4096, progress=False),
        samples.softmax(-1),
        information(samples),
    )
    assert report.info_err == pytest.approx(relative_error(net(x).mutual_information(), wanted), rel=0.15)
    error = (net(x).probs() - probs.mean(0)).norm() / probs.std(0).norm()
    assert report.probs_err == pytest.approx(float(error), rel=0.2)
    groups = samples.split(round(report.info_worth))[:40]
    squares = [relative_error(information(group), wanted) ** 2 for group in groups]
    assert (sum(squares) / len(squares)) ** 0.5 == pytest.approx(report.info_err, rel=0.3)
    assert report.info_worth < report.worth / 3 and "info_worth" in str(report)


@pytest.mark.parametrize("index", [-1, (2, slice(1, 3)), slice(1, 6, 2), (slice(2, 4), [0, 0, 2])])
def test_a_few_rows_are_what_they_would_be_among_all(index):
    factor = torch.randn(6, 4, 4)
    gram, mean = factor @ factor.mT, torch.randn(6, 4)
    correlation = from_gram(gram, Rows(((6,), (4,)), (0,)))
    whole = avp_fx.Moments.trusted(mean, gram.diagonal(0, 1, 2), correlation, skew=torch.rand(6, 1))
    # An index of tensors takes no short cut.
    wanted, found = whole[torch.arange(6)][index], whole[index]
    torch.testing.assert_close(found.covariance(), wanted.covariance())
    torch.testing.assert_close(found.probs(None), wanted.probs(None))
