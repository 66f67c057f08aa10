"""The rewrites that save work leave an exact answer exact."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import avp_fx
from tests.oracles import Function, assert_agrees, assert_close_on_average, tiled


def tokens(read):
    def forward(self, x):
        mixed = F.dropout(x, 0.3).cumsum(1)
        y = F.dropout(self.layer(mixed) * self.scale, 0.2) + mixed + F.dropout(x.mean(1, keepdim=True), 0.4)
        return read(y, mixed)

    return Function(forward, layer=nn.Linear(4, 4), scale=nn.Parameter(torch.randn(5, 1)))


@pytest.mark.parametrize(
    ("read", "length"),
    [
        (lambda y, _: y[:, 2], 1),
        (lambda y, _: y[:, -1, :], 1),
        (lambda y, mixed: y[:, 1] - mixed[:, 3], 1),
        (lambda y, _: y[:, 1] - y[:, 3], 5),
        (lambda y, _: y[:, 1] + y.sum(1), 5),
        (lambda y, _: y[..., 1], 5),
    ],
)
def test_unread_positions_are_left_out(read, length):
    model, x = tokens(read), torch.randn(3, 5, 4)
    net, samples = avp_fx.transform(model, cov="full"), tiled(model, x)
    assert_agrees(net(x), samples)
    assert [node.shape[1] for node in net.plan.nodes if node.module == "layer"][-1] == length
    assert_close_on_average(avp_fx.monte_carlo(model, 2000)(x), samples, error=0.0, bias=0.03)


@pytest.mark.parametrize("order", ["rf", "fr", "frf", "rfr"])
def test_fixed_channels_are_convolved_apart(order):
    def forward(self, x):
        parts = [
            F.dropout(x, 0.3) if kind == "r" else x[:, :1] * place for place, kind in enumerate(order, 1)
        ]
        return self.conv(torch.cat(parts, 1))

    model = Function(forward, conv=nn.Conv2d(len(order) + order.count("r"), 3, 3, stride=2, padding=1))
    x = torch.randn(2, 2, 5, 5)
    net = avp_fx.transform(model)
    assert_agrees(net(x), tiled(model, x))
    assert all(node.shape[1] <= 4 for node in net.plan.nodes)
