"""Each way of drawing noise, followed by a linear map: the result must be exact."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import avp_fx
from tests.oracles import Function, assert_agrees, assert_close_on_average, noisy, repeated


def module(layer):
    return Function(lambda self, x: self.layer(x.clone()), layer=layer)


def function(draw):
    return Function(lambda self, x: draw(x.clone()) if self.training else x)


SITES = {
    "Dropout": (module(nn.Dropout(0.3)), (2, 3, 4)),
    "Dropout in place": (module(nn.Dropout(0.3, inplace=True)), (2, 3, 4)),
    "Dropout1d": (module(nn.Dropout1d(0.3)), (2, 3, 4)),
    "Dropout1d unbatched": (module(nn.Dropout1d(0.3)), (3, 4)),
    "Dropout2d": (module(nn.Dropout2d(0.4, inplace=True)), (2, 3, 2, 4)),
    "Dropout3d": (module(nn.Dropout3d(0.4)), (2, 2, 2, 1, 4)),
    "AlphaDropout": (module(nn.AlphaDropout(0.2)), (2, 3, 4)),
    "FeatureAlphaDropout": (module(nn.FeatureAlphaDropout(0.2)), (2, 3, 4)),
    "RReLU": (module(nn.RReLU(0.1, 0.6)), (2, 3, 4)),
    "functional": (function(lambda x: F.dropout(x, 0.5)), (2, 4)),
    "functional in place": (function(lambda x: F.alpha_dropout(x, 0.5, True, True)), (2, 4)),
    "native": (function(lambda x: torch.native_dropout(x, 0.25, True)[0]), (2, 4)),
    "bernoulli": (function(lambda x: x * torch.bernoulli(torch.full_like(x, 0.7))), (2, 4)),
    "bernoulli of the input": (function(lambda x: torch.bernoulli(x.sigmoid())), (2, 4)),
    "mask shared over time": (
        function(lambda x: x * x.new_empty(x.shape[0], 1, 4).bernoulli_(0.6).div_(0.6)),
        (2, 3, 4),
    ),
    "rand compared": (function(lambda x: x * (torch.rand_like(x) > 0.2).float()), (2, 4)),
    "masked_fill": (function(lambda x: x.masked_fill(torch.rand(x.shape) < 0.2, 1.5)), (2, 4)),
    "floored": (function(lambda x: x / 0.8 * (0.8 + torch.rand(x.shape[0], 1, 1)).floor_()), (2, 3, 4)),
    "additive": (function(lambda x: x + 0.3 * torch.randn_like(x)), (2, 4)),
    "multiplicative": (function(lambda x: x * torch.empty_like(x).normal_(1, 0.3)), (2, 4)),
    "normal": (
        function(lambda x: torch.normal(x, x.abs()) + torch.normal(0.0, 0.5, (4,), device=x.device)),
        (2, 4),
    ),
    "uniform": (function(lambda x: x + torch.empty_like(x).uniform_(-1, 2)), (2, 4)),
    "distribution": (
        function(lambda x: torch.distributions.Normal(x, 0.5, validate_args=False).rsample()),
        (2, 4),
    ),
}


@pytest.mark.parametrize("name", SITES)
def test_noise_is_found_in_eval_mode_and_exact(name):
    site, shape = SITES[name]
    model = Function(lambda self, x: self.head(self.site(x)).sum(0), site=site, head=nn.Linear(4, 2)).eval()
    x, net, sampler = torch.randn(shape), avp_fx.transform(model), noisy(model)
    samples = repeated(lambda: sampler(x), 6000)
    assert_agrees(net(x), samples)
    assert net.plan.exact
    assert_agrees(avp_fx.monte_carlo(model, 6000)(x), samples, slack=0.02)


class MeanField(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.mu, self.rho = (
            nn.Parameter(torch.randn(outputs, inputs) / inputs**0.5),
            nn.Parameter(torch.full((outputs, inputs), -2.0)),
        )
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.register_buffer("eps", torch.zeros(outputs, inputs))

    def forward(self, x):
        weight = self.mu + F.softplus(self.rho) * self.eps.data.normal_()
        return F.linear(x, weight, self.bias + 0.1 * torch.randn_like(self.bias))


def test_one_mean_field_layer_is_exact():
    model, x = MeanField(6, 3), torch.randn(4, 6)
    expected = x.square() @ F.softplus(model.rho).square().T + 0.01
    torch.testing.assert_close(avp_fx.transform(model)(x).var, expected)


def test_a_mean_field_network_agrees_with_sampling():
    model, x = (
        nn.Sequential(MeanField(6, 32), nn.ReLU(), MeanField(32, 32), nn.ReLU(), MeanField(32, 2)),
        torch.randn(40, 6),
    )
    assert_close_on_average(avp_fx.transform(model)(x), repeated(lambda: model(x)), error=0.12, bias=0.08)


@pytest.mark.parametrize("signed", [False, True])
def test_max_pool_of_dropped_values_has_exact_moments(signed):
    model, x = nn.Sequential(nn.Dropout(0.4), nn.MaxPool2d(2)), torch.randn(2, 2, 4, 4)
    x = x if signed else x.abs()
    assert_agrees(avp_fx.transform(model)(x), repeated(lambda: model(x), 10000))


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.Tanh(), nn.GELU(), nn.Softplus()])
def test_an_activation_right_after_dropout_is_exact(activation):
    model, x = nn.Sequential(nn.Dropout(0.4), activation, nn.Linear(5, 2)), torch.randn(3, 5)
    net = avp_fx.transform(model)
    assert_agrees(net(x), repeated(lambda: model(x), 10000))
    assert net.plan.exact


def test_a_few_input_masks_are_enumerated():
    model = nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1)).double()
    x = 3 * torch.randn(5, 4, dtype=torch.float64)
    masks = torch.cartesian_prod(*[torch.tensor([0.0, 1.0], dtype=torch.float64)] * 4)
    weights = (0.9 * masks + 0.1 * (1 - masks)).prod(1)[:, None, None]
    outputs = model[1:](x * masks[:, None] / 0.9)
    mean, result = (weights * outputs).sum(0), avp_fx.transform(model)(x)
    torch.testing.assert_close(result.mean, mean)
    torch.testing.assert_close(result.var, (weights * (outputs - mean).square()).sum(0))
