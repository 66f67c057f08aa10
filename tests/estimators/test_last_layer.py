"""One dropout before the last layer, against the covariance that autograd gives of plain PyTorch."""

import io
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import avp_fx
from avp_fx.results.result import concatenated
from tests.oracles import Function

RATE = 0.3
SELU = -1.7580993408473766


def masked(*axes):
    """The library's form of a dropout whose mask is shared along `axes`, and its form in a given mask."""

    def shape(x):
        return [1 if axis in axes else size for axis, size in enumerate(x.shape)]

    def drawn(x):
        if not axes:
            return F.dropout(x, RATE)
        if axes == (2, 3) and x.ndim == 4:
            return F.dropout2d(x, RATE)
        return x * x.new_empty(shape(x)).bernoulli_(1 - RATE) / (1 - RATE)

    return drawn, shape, lambda x, mask: x * mask / (1 - RATE)


def alpha(*axes):
    def given(x, mask):
        return (x * mask + SELU * (1 - mask) - SELU * RATE) / ((1 - RATE) * (1 + RATE * SELU**2)) ** 0.5

    function = F.feature_alpha_dropout if axes else F.alpha_dropout
    return lambda x: function(x, RATE, True), masked(*axes)[1], given


def norm(kind, width):
    layer = kind(width).eval()
    nn.init.normal_(layer.weight), nn.init.normal_(layer.bias), nn.init.uniform_(layer.running_var, 0.5, 2)
    return layer


def step(function):
    return Function(lambda _, x: function(x))


MAP, SIGNAL, VOLUME = (2, 6, 7, 8), (2, 6, 40), (2, 4, 4, 5, 4)
CHANNELS, bilinear = masked(2, 3), nn.Upsample(scale_factor=2, mode="bilinear")
# The input's shape, the dropout, the layers after it, and whether every pair of entries must be tracked.
CASES = {
    "3x3": lambda: (MAP, masked(), [nn.Conv2d(6, 5, 3)], True),
    "channels": lambda: (MAP, CHANNELS, [nn.Conv2d(6, 5, 3, padding=1)], True),
    "channels, grouped": lambda: (MAP, CHANNELS, [nn.Conv2d(6, 9, (3, 2), (2, 1), 2, 2, groups=3)], True),
    "transposed, then a norm": lambda: (
        MAP,
        masked(),
        [nn.ConvTranspose2d(6, 4, 3, 2, 1, 1, groups=2), norm(nn.BatchNorm2d, 4)],
        True,
    ),
    "channels, upsampled": lambda: (MAP, CHANNELS, [nn.Conv2d(6, 3, 1), bilinear], True),
    "channels, flattened": lambda: (MAP, CHANNELS, [nn.Flatten(), nn.Linear(336, 140)], True),
}
MORE_CASES = {
    "strided": lambda: (MAP, masked(), [nn.Conv2d(6, 8, 3, (2, 1), 2, (1, 2), groups=2)], True),
    "1d": lambda: (SIGNAL, masked(), [nn.Conv1d(6, 5, 4, 2, 3, 3)], True),
    "1d, channels": lambda: (SIGNAL, masked(2), [nn.Conv1d(6, 5, 4, padding="same")], True),
    "3d": lambda: (VOLUME, masked(), [nn.Conv3d(4, 3, 3, padding=1)], True),
    "3d, channels": lambda: (VOLUME, masked(2, 3, 4), [nn.ConvTranspose3d(4, 2, 2)], True),
    "depthwise": lambda: (MAP, CHANNELS, [nn.Conv2d(6, 12, 3, groups=6)], True),
    "strided 1x1": lambda: (MAP, CHANNELS, [nn.Conv2d(6, 12, 1, 2, 1)], True),
    "many classes": lambda: ((2, 6, 4, 4), masked(), [nn.Conv2d(6, 40, 3)], True),
    "transposed, channels": lambda: (
        MAP,
        CHANNELS,
        [nn.ConvTranspose2d(6, 4, 3, 2, 2, 1, 2, dilation=2)],
        True,
    ),
    "alpha": lambda: (MAP, alpha(), [nn.Conv2d(6, 5, 3)], True),
    "alpha, channels": lambda: (MAP, alpha(2, 3), [nn.Conv2d(6, 5, 3, padding=1)], True),
    "pixels": lambda: (MAP, masked(1), [nn.Conv2d(6, 6, 3, groups=2)], False),
    "columns": lambda: (MAP, masked(2), [nn.Conv2d(6, 5, 3)], False),
    "rows": lambda: (MAP, masked(1, 2, 3), [nn.Conv2d(6, 5, 3)], True),
    "one mask for the batch": lambda: (MAP, masked(0, 2, 3), [nn.Conv2d(6, 5, 3)], True),
    "the same, upsampled": lambda: (MAP, masked(0, 2, 3), [nn.Conv2d(6, 3, 1), bilinear], True),
    "reflected": lambda: (MAP, CHANNELS, [nn.Conv2d(6, 5, 3, padding=1, padding_mode="reflect")], True),
    "between": lambda: (MAP, CHANNELS, [norm(nn.BatchNorm2d, 6), bilinear, nn.Conv2d(6, 2, 3)], True),
    "pooled before": lambda: (MAP, masked(), [nn.AvgPool2d(2), nn.Conv2d(6, 12, 3, padding=1)], True),
    "averaged": lambda: (MAP, CHANNELS, [step(lambda x: x.mean((2, 3))), nn.Linear(6, 140)], True),
    "permuted": lambda: (
        MAP,
        CHANNELS,
        [step(lambda x: x.permute(0, 2, 3, 1).flatten(1)), nn.Linear(336, 140)],
        True,
    ),
    "tokens": lambda: ((2, 5, 6), masked(2), [nn.Linear(6, 140)], True),
    "tokens, flattened": lambda: ((2, 5, 6), masked(2), [nn.Flatten(), nn.Linear(30, 140)], True),
    "locked": lambda: ((2, 5, 6), masked(1), [nn.Linear(6, 30), step(lambda x: x.mT)], True),
    "dense, then a norm": lambda: ((2, 9), masked(), [nn.Linear(9, 140), norm(nn.BatchNorm1d, 140)], True),
    "dense, reshaped": lambda: ((2, 9), masked(), [nn.Linear(9, 140), nn.Unflatten(1, (10, 14))], True),
    "channels last": lambda: (MAP, masked(), [nn.Conv2d(6, 5, 3), step(lambda x: x.flatten(2).mT)], True),
    "shuffled": lambda: (MAP, masked(), [nn.Conv2d(6, 8, 3), nn.PixelShuffle(2)], True),
    "upsampled": lambda: (MAP, masked(), [nn.Conv2d(6, 3, 3), bilinear], False),
    "1x1, upsampled": lambda: (MAP, masked(), [nn.Conv2d(6, 3, 1), nn.Upsample((9, 11))], False),
    "bicubic": lambda: (
        MAP,
        CHANNELS,
        [nn.Conv2d(6, 3, 3), nn.Upsample((9, 8), mode="bicubic", align_corners=True)],
        True,
    ),
    "transposed 2x2": lambda: (
        MAP,
        CHANNELS,
        [nn.ConvTranspose2d(6, 3, 2, 2), nn.Upsample(scale_factor=2)],
        True,
    ),
    "widely pooled": lambda: (MAP, CHANNELS, [nn.Conv2d(6, 40, 1), nn.AvgPool2d(5, 1)], True),
    "averaged after": lambda: (MAP, masked(), [nn.Conv2d(6, 130, 3), step(lambda x: x.mean((2, 3)))], True),
    "channels, averaged after": lambda: (
        MAP,
        CHANNELS,
        [nn.Conv2d(6, 130, 3, groups=2), nn.AdaptiveAvgPool2d(1), nn.Flatten()],
        True,
    ),
    "pooled after": lambda: (MAP, masked(), [nn.Conv2d(6, 12, 3, padding=1), nn.AvgPool2d(3, 2, 1)], False),
}
ALL = [*CASES, *(pytest.param(name, marks=pytest.mark.slow) for name in MORE_CASES)]
each_case = pytest.mark.parametrize("name", ALL)


@cache
def case(name):
    """The module, its input, the true mean, the true factor (*shape, masks), and whether all is tracked."""
    torch.manual_seed(0)
    shape, (drawn, mask_shape, given), layers, whole = (CASES | MORE_CASES)[name]()
    rest, x = nn.Sequential(*layers).double().eval().requires_grad_(False), torch.randn(shape).double()
    keep = torch.full(mask_shape(x), 1 - RATE).double()

    def of_mask(mask):
        return rest(given(x.relu(), mask))

    factor = torch.func.jacfwd(of_mask)(keep).flatten(-keep.ndim) * (RATE * (1 - RATE)) ** 0.5
    net = avp_fx.transform(Function(lambda self, x: self.rest(drawn(x.relu())), rest=rest))
    return net, x, of_mask(keep), factor, whole


def along(factor, dim):
    return factor.movedim(dim, -2) @ factor.movedim(dim, -2).mT


def assert_exact_or_refused(result, factor, whole):
    for dim in range(factor.ndim - 1):
        try:
            torch.testing.assert_close(result.covariance(dim), along(factor, dim), atol=1e-6, rtol=1e-5)
        except avp_fx.UntrackedAxisError:
            assert not whole


@each_case
def test_moments_and_covariance_are_exact(name):
    net, x, mean, factor, whole = case(name)
    result = net(x)
    assert net.plan.exact
    torch.testing.assert_close(
        (result.mean, result.var), (mean, factor.square().sum(-1)), atol=1e-6, rtol=1e-5
    )
    torch.testing.assert_close(result.covariance(1), along(factor, 1), atol=1e-6, rtol=1e-5)
    assert_exact_or_refused(result, factor, whole)
    for index in (1, (slice(None), [1, 0, 1]), [1, 1, 0], (0, slice(0, 0)), torch.rand(mean.shape) < 0.3):
        assert_exact_or_refused(result[index], factor[index], whole)
    assert_exact_or_refused(result[1:].scaled(std=2.0)[0, 1:], 2 * factor[1, 1:], whole)


@each_case
def test_draws_and_probabilities_follow_the_covariance(name):
    net, x, mean, factor, _ = case(name)
    result, count = net(x), 2000
    directions = torch.randn(8, *mean.shape).double().flatten(1)
    found = ((result.sample(count) - mean).flatten(1) @ directions.T).square().mean(0)
    wanted = (directions @ factor.flatten(0, -2)).square().sum(1)
    torch.testing.assert_close(found, wanted, rtol=5 * (2 / count) ** 0.5, atol=0)

    probs = (mean[..., None] + factor @ torch.randn(factor.shape[-1], count).double()).softmax(1)
    entropy = torch.special.entr
    information = entropy(probs.mean(-1)).sum(1) - entropy(probs).sum(1).mean(-1)
    # Many classes, or classes that are mixed with positions, share their cubature points.
    error = 0.1 if mean.shape[1] <= 12 and name != "shuffled" else 0.25
    assert (result.mutual_information(1) - information).norm() < error * information.norm()
    assert (result[1].mutual_information(0) - information[1]).norm() < error * information[1].norm()


@pytest.mark.parametrize("name", CASES)
def test_results_are_joined_and_stored(name):
    net, x, _, factor, whole = case(name)
    result, file = net(x), io.BytesIO()
    both = concatenated([result, net(x.flip(0))])
    torch.testing.assert_close(both.covariance(1)[2:], along(factor, 1).flip(0), atol=1e-6, rtol=1e-5)
    picked = concatenated([result[:, 1:], result[1:, 1:]])
    torch.testing.assert_close(picked.covariance(1), along(factor[[0, 1, 1], 1:], 1), atol=1e-6, rtol=1e-5)
    torch.testing.assert_close(picked.covariance(0), picked.var.movedim(0, -1).diag_embed())
    torch.save(result, file), file.seek(0)
    with torch.serialization.safe_globals([avp_fx.Moments]):
        assert_exact_or_refused(torch.load(file), factor, whole)


def test_a_wide_head_is_cheap_and_follows_the_size_of_its_input():
    model = nn.Sequential(nn.Dropout2d(0.2), nn.Conv2d(256, 12, 3))
    net, kernels = avp_fx.transform(model), model[1].weight.transpose(0, 1).reshape(-1, 1, 3, 3)
    for shape in ((2, 256, 24, 24), (3, 256, 9, 14)):
        x = torch.rand(shape)
        each = F.conv2d(x, kernels, groups=256).unflatten(1, (256, 12))
        found, wanted = net(x).var, each.square().sum(1) / 4
        torch.testing.assert_close(found, wanted)
        assert net.plan.exact and net.plan.cost < 6
    gradients = [torch.autograd.grad(var.sum(), model[1].weight)[0] for var in (found, wanted)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("options", [{}, {"cov": "diag"}])
def test_a_plan_whose_correlations_are_not_exact_says_so(options):
    model = nn.Sequential(nn.Dropout(), nn.Conv2d(6, 5, 3), step(lambda x: x.flip(1)))
    plan = avp_fx.transform(model, example_inputs=torch.ones(MAP), **options).plan
    assert not plan.exact and all(node.exact for node in plan.nodes) and "correlations are not" in str(plan)


def test_the_way_out_of_an_untracked_axis_works():
    model, x = nn.Sequential(nn.Dropout2d(), nn.Conv2d(200, 2, 1)), torch.randn(1, 200, 12, 12)
    factor = torch.einsum("kc,bchw->bkhwc", model[1].weight[..., 0, 0], x)
    torch.testing.assert_close(avp_fx.transform(model, cov="full")(x).covariance(-1), along(factor, 3))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_it_exports_and_takes_its_rows_in_pieces(name, monkeypatch):
    monkeypatch.setattr("avp_fx.runtime.runner.chunk_bytes", lambda _: 1)
    known, x, _, factor, _ = case(name)
    net, wanted = avp_fx.transform(known.model), along(factor, 1)
    torch.testing.assert_close(net(torch.cat([x, x, x])).covariance(1)[4:], wanted, atol=1e-6, rtol=1e-5)
    whole = Function(lambda self, x: (self.net(x).covariance(1), self.net(x).probs(1)), net=net)
    found = torch.export.export(whole, (x,)).module()(x)
    torch.testing.assert_close(found, (wanted, net(x).probs(1)), atol=1e-6, rtol=1e-5)
