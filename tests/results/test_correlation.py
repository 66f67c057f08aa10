"""What is read from a correlation: a joint density where it is sketched, and its memory where it is large."""

from functools import cache

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import avp_fx
from avp_fx.results.result import concatenated
from tests.oracles import Function


@cache
def wide(strength):
    """Two dense layers, whose 200 outputs share one direction this much; their input; and its covariance."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(600, 600), nn.Linear(600, 200)).requires_grad_(False)
    model[2].weight += strength * torch.randn(200, 1) * model[2].weight[0]
    x = torch.randn(1, 600)
    factor = model[2].weight @ model[1].weight * x
    return model, x, factor @ factor.T


ESTIMATES = {"sketch": avp_fx.transform, "40 samples": lambda model: avp_fx.monte_carlo(model, 40)}


@pytest.mark.parametrize("strength", [0, 2])
@pytest.mark.parametrize("name", ESTIMATES)
def test_few_columns_give_a_sane_joint_density(name, strength):
    model, x, covariance = wide(strength)
    result = ESTIMATES[name](model)(x)
    found = result.covariance()[0]
    torch.testing.assert_close(found.diagonal(), result.var[0])
    draws = torch.distributions.MultivariateNormal(model.eval()(x), covariance).sample([200])
    gain = result.to_distribution(-1).log_prob(draws) - result.to_distribution().log_prob(draws).sum(-1)
    assert gain.mean() > (50 if strength else -5)

    # A strong direction keeps its variance, and the library's own draws have the covariance that it reports.
    values, vectors = torch.linalg.eigh(covariance)
    assert not strength or 0.5 < vectors[:, -1] @ found @ vectors[:, -1] / values[-1] < 2
    own = (result.sample(4000) - result.mean)[:, 0]
    white = torch.linalg.solve_triangular(torch.linalg.cholesky(found), own.T, upper=False)
    spectrum = torch.linalg.eigvalsh(white.cov())
    assert spectrum[0] > 0.5 and spectrum[-1] < 1.6


def test_samples_of_a_low_rank_keep_it():
    model = nn.Sequential(nn.Dropout(), nn.Linear(50, 2), nn.Linear(2, 100))
    values = torch.linalg.eigvalsh(avp_fx.monte_carlo(model, 30)(torch.randn(3, 50)).covariance())
    assert (values[:, -2:].sum(1) > 0.99 * values.sum(1)).all()


class LargestAllocation(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not op.is_view:
            self.entries = max(self.entries, result.numel())
        return result


HIDDEN, CLASSES = 96, 3000
HEADS = {
    "matrix": lambda: [nn.Dropout(0.1), nn.Linear(HIDDEN, CLASSES)],
    "layer": lambda: [nn.Dropout(0.1), nn.Linear(HIDDEN, CLASSES), Function(lambda _, x: x / 2)],
    "sketch": lambda: [nn.Dropout(0.1), nn.Linear(HIDDEN, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, CLASSES)],
}


@pytest.mark.parametrize("name", HEADS)
@torch.no_grad()
def test_part_of_a_large_vocabulary_takes_little_memory(name):
    rows, net = 12, avp_fx.transform(nn.Sequential(*HEADS[name]()), rank=8)
    out, shorter = net(torch.randn(rows, 3, HIDDEN)), net(torch.randn(rows, 2, HIDDEN))
    lengths = torch.arange(rows) % 3
    with LargestAllocation() as largest:
        parts = out[:, -1], out[torch.arange(rows), lengths], out[lengths[:, None] == torch.arange(3)]
        for part in (*parts, concatenated([out[:, -1], shorter[:, -1]])):
            part.probs(), part.mutual_information(), part.sample(2), part[:, :5].covariance()
    # A few million entries at a time are always allowed, so the bound is just under the weight for each row.
    assert largest.entries < rows * HIDDEN * CLASSES * 0.8


def test_a_covariance_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr("avp_fx.core.correlation.free_memory", lambda _: (2**28, "here"))
    result = avp_fx.Moments(torch.zeros(1, 10000), 1.0)
    with pytest.raises(avp_fx.PlanTooLargeError, match="Index the result"):
        result.covariance()
    assert result[:, [4, 2]].covariance().shape == (1, 2, 2)
