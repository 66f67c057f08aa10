"""Each approximate form on a model that is built to need it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import avp_fx
from avp_fx.core.leading import gram_schmidt
from avp_fx.estimators.sketch import _significant_sum
from tests.oracles import Function, assert_agrees, assert_close_on_average, mlp, score, tiled


def aligned_stack(outputs):
    """Each layer reads the few directions that the one before it writes, as trained layers do."""
    model = mlp(6, 192, 192, 192, 192, outputs, p=0.2)
    directions = torch.randn(192, 3) / 192**0.5
    for layer in model[3:-1:3]:
        layer.weight.data += 1.8 * directions @ directions.T
    model[-1].weight.data += directions[:, 0]
    return model


@pytest.mark.parametrize("outputs", [1, 6])
def test_a_dense_stack_keeps_the_correlations_that_the_diagonal_drops(outputs):
    model, x = aligned_stack(outputs), torch.randn(8, 6)
    net, samples = avp_fx.transform(model), tiled(model, x, count=4000)
    assert_close_on_average(net(x), samples, error=0.05, bias=0.05)
    assert "leading directions" in str(net.plan)
    with pytest.warns(avp_fx.DroppedCorrelationWarning):
        assert score(avp_fx.transform(model, cov="diag")(x), samples).bias < 0.8


def test_two_dense_branches_keep_their_covariance_in_a_product():
    def forward(self, x):
        hidden = F.dropout(self.first(x), 0.5)
        return (self.left(hidden) * self.right(hidden)).sum(1, keepdim=True)

    model = Function(forward, first=nn.Linear(6, 192), left=nn.Linear(192, 192), right=nn.Linear(192, 192))
    model.right.weight.data += model.left.weight.data
    x = torch.randn(8, 6)
    found, samples = avp_fx.transform(model, rank=32)(x), tiled(model, x, count=4000)
    torch.testing.assert_close(found.mean, samples.mean(0), rtol=0.1, atol=0)


def test_the_subspace_follows_new_weights():
    model, x = mlp(6, 192, 192, 192, 192, 1), torch.randn(8, 6)
    net = avp_fx.transform(model, example_inputs=x)
    model.load_state_dict(aligned_stack(1).state_dict())
    assert_close_on_average(net(x), tiled(model, x, count=4000), error=0.05, bias=0.05)


@pytest.mark.parametrize("scale", [0.0, 1e-6, 1e3])
def test_degenerate_weights_leave_values_and_gradients_finite(scale):
    model = mlp(6, 192, 192, 192, 1)
    model[3].weight.data.fill_(scale)
    result = avp_fx.transform(model)(torch.randn(4, 6))
    gradients = torch.autograd.grad((result.mean + result.var).sum(), list(model.parameters()))
    assert all(x.isfinite().all() for x in (result.mean, result.var, *gradients))


def test_gram_schmidt_spans_what_qr_does():
    matrix = torch.randn(30, 5) * torch.logspace(0, 3, 5)
    found, wanted = gram_schmidt(matrix.T).T, torch.linalg.qr(matrix)[0]
    torch.testing.assert_close(found @ found.T, wanted @ wanted.T)


@pytest.mark.parametrize("options", [{}, {"cov": "full"}, {"rank": 32}])
def test_a_network_that_saturates_in_many_small_steps(options):
    def forward(self, x):
        x = F.dropout(x, 0.3)
        for _ in range(3):
            x = (1.5 * x.mean(1, keepdim=True) + 0.3 * x + self.offsets).tanh()
        return x.mean(1, keepdim=True)

    model = Function(forward, offsets=0.1 * torch.randn(48))
    x = 2 * torch.randn(12, 48)
    net = avp_fx.transform(model, **options)
    assert_close_on_average(net(x), tiled(model, x, count=4000), error=0.12, bias=0.08)
    assert "both sides" in str(net.plan)


def test_a_gram_matrix_gains_its_variance_in_the_mean():
    def forward(self, x):
        y = self.layer(F.dropout(x, 0.5))
        return y @ y.mT

    model, x = Function(forward, layer=nn.Linear(200, 200)), torch.randn(2, 24, 200)
    found, samples = avp_fx.transform(model, rank=8)(x).mean, tiled(model, x, count=400)
    ratio = found.diagonal(dim1=1, dim2=2).sum() / samples.mean(0).diagonal(dim1=1, dim2=2).sum()
    assert abs(ratio - 1) < 0.03


def test_a_smooth_decoder_improves_with_rank():
    layers = [nn.Dropout(0.3), nn.Upsample(scale_factor=4, mode="bilinear")]
    layers += [m for _ in range(2) for m in (nn.Conv2d(6, 6, 3, padding=1), nn.ReLU())]
    model, x = nn.Sequential(*layers, nn.Conv2d(6, 4, 3)), torch.randn(1, 6, 8, 8)
    samples = tiled(model, x, count=2000, at_once=200)
    scores = [score(avp_fx.transform(model, rank=rank)(x), samples) for rank in (1, 9, 64)]
    assert scores[0].std_err > scores[1].std_err > scores[2].std_err
    assert all(0.85 < found.bias < 1.15 for found in scores)


def test_a_channel_mask_on_correlated_entries_is_swept_exactly():
    layers = [nn.Dropout1d(0.3), nn.Conv1d(3, 4, 3), nn.Dropout1d(0.4), nn.Flatten(), nn.Linear(20, 2)]
    model, x = nn.Sequential(*layers), torch.randn(3, 3, 7) + 1
    net = avp_fx.transform(model)
    assert_agrees(net(x), tiled(model, x, count=40000))
    assert net.plan.exact and net.plan.estimators[0].name == "sweeps"


def test_a_sketched_sum_that_cancels_exactly_has_a_gradient():
    terms = torch.tensor([[0.5, 1.0], [-0.5, 1.0]], requires_grad=True)
    (gradient,) = torch.autograd.grad(_significant_sum(terms).sum(), terms)
    torch.testing.assert_close(gradient, torch.tensor([[0.0, 1.0], [0.0, 1.0]]), atol=1e-4, rtol=0)
