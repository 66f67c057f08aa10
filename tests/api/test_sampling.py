import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import avp_fx
from avp_fx.results.result import concatenated
from tests.oracles import Function, assert_agrees, mlp, tiled


@pytest.mark.parametrize("stratified", [False, True])
def test_it_agrees_with_plain_sampling(stratified):
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3),
        nn.Dropout2d(0.3),
        nn.BatchNorm2d(4),
        nn.MaxPool2d(2),
        nn.Flatten(),
        *mlp(16, 8, 3),
    ).eval()
    x = torch.randn(3, 1, 6, 6)
    result, samples = avp_fx.monte_carlo(model, samples=20000, stratified=stratified)(x), tiled(model, x)
    assert_agrees(result, samples, slack=0.02)
    torch.testing.assert_close(
        result.covariance()[0], samples[:, 0].T.cov(), atol=0.05 * float(result.var[0].max()), rtol=0
    )
    torch.testing.assert_close(result.probs(), samples.softmax(-1).mean(0), atol=0.005, rtol=0)


def test_stratified_masks_drop_each_entry_in_its_share_of_the_samples():
    x = torch.ones(50, 40)
    result = avp_fx.monte_carlo(nn.Dropout(0.25), samples=16)(x)
    torch.testing.assert_close((result.mean, result.var), (x, x / 3))


def test_stratified_masks_of_different_entries_are_independent():
    covariance = avp_fx.monte_carlo(nn.Dropout(0.5), samples=400)(torch.ones(300)).covariance()
    assert float(covariance.fill_diagonal_(0).square().mean() * 400) == pytest.approx(1, abs=0.1)


def test_recurrent_dropout_is_sampled():
    model = Function(
        lambda self, x: self.rnn(x)[0], rnn=nn.LSTM(3, 4, 2, batch_first=True, dropout=0.5)
    ).eval()
    x = torch.randn(2, 3, 3)
    assert_agrees(avp_fx.monte_carlo(model, 5000)(x), tiled(model, x, count=5000), slack=0.02)


def test_compiled_sampling_is_stratified_too():
    x = torch.randn(4, 5)
    with torch.no_grad():
        result = avp_fx.monte_carlo(nn.Sequential(nn.Tanh(), nn.Dropout(0.5)), 8, compile=True)(x)
    torch.testing.assert_close(result.var, x.tanh().square())


def test_no_noise_raises():
    with pytest.raises(avp_fx.NoNoiseError):
        avp_fx.monte_carlo(nn.Linear(2, 2))(torch.ones(1, 2))


def test_check_passes_an_exact_plan():
    report = avp_fx.check(avp_fx.transform(mlp(4, 32, 8)), torch.randn(32, 4), progress=False)
    assert report.worth > 500 and report.bias == pytest.approx(1, abs=0.02) and report.rank_correlation > 0.95
    assert "worth" in str(report) and "<table>" in report._repr_html_()


@pytest.mark.filterwarnings("ignore::avp_fx.DroppedCorrelationWarning")
def test_check_measures_a_known_error():
    # Four copies of each dropped value are summed, and the diagonal gives half the true deviation.
    model = Function(lambda self, x: self.drop(x).expand(4, -1, -1).sum(0), drop=nn.Dropout(0.5))
    report = avp_fx.check(avp_fx.transform(model, cov="diag"), torch.randn(20, 20), progress=False)
    assert (report.mean_err, report.std_err, report.bias, report.low) == pytest.approx(
        (0, 0.5, 0.5, 0.5), abs=0.02
    )
    assert report.worth == pytest.approx(4, rel=0.1)


def test_threads_leave_pytorch_as_it_was():
    original, sampler, x = (
        torch._C._select_conv_backend,
        avp_fx.monte_carlo(mlp(32, 64, 8), 64),
        torch.ones(8, 32),
    )
    with ThreadPoolExecutor(4) as pool:
        assert all(result.var.all() for result in pool.map(sampler, [x] * 200))
    assert torch._C._select_conv_backend is original


@pytest.mark.parametrize("progress", [False, True])
def test_progress_is_a_bar_that_redraws_its_line(progress, capsys):
    avp_fx.monte_carlo(mlp(3, 4, 2), 8, progress=progress)(torch.ones(2, 3))
    assert ("\rSampling:   0%|" in capsys.readouterr().err) == progress


class Replay(nn.Module):
    """Its samples are two known tensors, each with a chance of one half."""

    def __init__(self, ending):
        super().__init__()
        self.ending = ending

    def forward(self, first, second):
        kept = F.dropout(torch.ones_like(first[:1, :1, :1, :1]), 0.5, self.training) / 2
        return self.ending(first * kept + second * (1 - kept))


def information(probs, dim):
    return torch.special.entr(probs.mean(0)).sum(dim) - torch.special.entr(probs).mean(0).sum(dim)


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1)])
@torch.no_grad()
def test_all_samples_count_where_they_cannot_be_kept(ending, monkeypatch):
    # Stratified, exactly half of all samples are of each kind. Half of the first 17 cannot be.
    both = 2 * torch.randn(2, 3, 4, 5, 40)
    monkeypatch.setattr("avp_fx.runtime.sampler._MOST_KEPT_ENTRIES", 17 * both[0].numel())
    sampler, inputs = avp_fx.monte_carlo(Replay(ending), 48), both.clone()
    result = sampler(*inputs)
    inputs.zero_()
    joined = concatenated([sampler(*both[:, :2]), sampler(*both[:, 2:])])
    apart = (ending(both[0]) - ending(both[1])).movedim(1, -1) / 2
    probs = both.softmax(2)
    for same in (result, pickle.loads(pickle.dumps(result)), result.to(both.device), joined):
        torch.testing.assert_close(same.probs(1), probs.mean(0))
        torch.testing.assert_close(same.entropy(1), torch.special.entr(probs.mean(0)).sum(1))
        torch.testing.assert_close(same.mutual_information(1), information(probs, 1))
        torch.testing.assert_close(
            same.covariance(1), apart[..., None] * apart[..., None, :], atol=1e-4, rtol=1e-4
        )
    torch.testing.assert_close(result[1, :, 2:].mutual_information(0), information(probs, 1)[1, 2:])
    with pytest.raises(avp_fx.AvpError, match="select"):
        result.covariance(-1)
    chance = probs[:, :, 0] if result.is_probability else both[:, :, 0].sigmoid()
    binary = information(torch.stack([chance, 1 - chance], -1), -1)
    torch.testing.assert_close(result[:, 0].mutual_information(None), binary)
    if not result.is_probability:
        for dim in (0, 2, 3):
            torch.testing.assert_close(
                result.mutual_information(dim), information(both.softmax(dim + 1), dim)
            )
        for changed in (result[:, :2], result.with_aleatoric(1.0), result.scaled(2, 2)):
            with pytest.raises(avp_fx.AvpError, match="select"):
                changed.probs(1)


def test_binary_logits_are_read_from_the_samples_themselves():
    result = avp_fx.monte_carlo(nn.Dropout(0.5), 8)(torch.full((3,), 4.0))
    torch.testing.assert_close(result.probs(None), torch.tensor([0.0, 8.0]).sigmoid().mean().expand(3))


def test_a_tally_holds_no_activations_and_refuses_a_gradient(monkeypatch):
    monkeypatch.setattr("avp_fx.runtime.sampler._MOST_KEPT_ENTRIES", 1)
    result = avp_fx.monte_carlo(mlp(3, 8, 4), 32)(torch.randn(2, 3))
    result.var.sum().backward(retain_graph=True)
    with pytest.raises(avp_fx.AvpError, match="gradient"):
        (result.mean.sum() + result.mutual_information().sum()).backward()
