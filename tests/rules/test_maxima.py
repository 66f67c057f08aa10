"""Maxima over groups and long axes, and order statistics, against plain sampling and closed forms."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import avp_fx
from tests.oracles import Function, assert_agrees, repeated, score


def pooled(h, group, how="amax", include_self=False):
    index = group[:, None].expand_as(h)
    return h.new_zeros(7, h.shape[1]).scatter_reduce(0, index, h, how, include_self=include_self)


def graph():
    """Unsorted groups of unequal sizes, one of them a single node and one empty, and a layer within them."""
    group = torch.cat([torch.tensor([5]), torch.randint(5, (47,))])
    links = ((group[:, None] == group) & (torch.rand(48, 48) < 0.5)) + torch.eye(48)
    return torch.randn(6, 8)[group] + 0.3 * torch.randn(48, 8), group, links / links.sum(1, keepdim=True)


def noisy(x):
    return x + 0.5 * torch.randn_like(x)


def assert_all_close(model, *inputs, error=0.12, count=1000):
    results = avp_fx.transform(model)(*inputs)
    samples = [model(*inputs) for _ in range(count)]
    for name, result in results.items():
        found = score(result, torch.stack([sample[name] for sample in samples]).detach())
        assert max(found.mean_err, found.std_err) <= error + 3 / count**0.5 / 2, (name, found)


def test_groups():
    def forward(_, x, group, links):
        return {
            "plain": pooled(noisy(x), group),
            "minimum": pooled(noisy(x), group, "amin"),
            "with self": pooled(noisy(x), group, include_self=True),
            "dropped": pooled(F.dropout(x, 0.2), group),
            "rectified and dropped": pooled(F.dropout(noisy(x).relu(), 0.5), group),
            "bounded": pooled((3 * noisy(x)).tanh(), group),
            "shared noise": pooled((links @ noisy(x)).relu(), group),
            "shared noise, dropped": pooled(F.dropout((links @ noisy(x)).relu(), 0.1), group),
        }

    assert_all_close(Function(forward), *graph())


@pytest.mark.slow
def test_long_axes_and_ranks():
    def forward(_, x, padding):
        return {
            "near ties": noisy(x / 100).amax(1),
            "dropped": F.dropout(x.relu(), 0.3).transpose(1, 2).max(2).values,
            "padded": F.dropout(noisy(x).relu(), 0.3).masked_fill(padding, -torch.inf).amax(1),
            "chosen": torch.where(padding, -9, F.dropout(noisy(x), 0.3)).amax(1),
            "channels": F.dropout1d(noisy(x).mT, 0.3).amax(2),
            "pooled": F.max_pool1d(F.dropout(noisy(x), 0.3).mT, 50, 40, 10, ceil_mode=True),
            "top k": noisy(x).topk(4, 1).values.mean(1),
            "median": noisy(x).relu().median(1).values,
            "sorted": F.dropout(noisy(x[:, :8]), 0.3).sort(1).values,
        }

    assert_all_close(Function(forward), torch.randn(2, 150, 6), torch.rand(2, 150, 1) < 0.3, count=600)


def test_a_few_masks_bound_a_maximum():
    x = (1 + torch.randn(40, 6) / 2).double()
    group, weight = torch.arange(40) % 4, torch.randn(6, 6).double()
    model = Function(lambda _, x: {"pooled": pooled(F.linear(F.dropout(x, 0.3), weight), group, "amin")})
    assert_all_close(model, x, error=0.1)


def test_the_maximum_of_many_alike_is_narrow():
    result = avp_fx.transform(Function(lambda _, x: x.amax(1)))(avp_fx.Moments(torch.zeros(2, 500), 1.0))
    assert_agrees(result, torch.randn(4000, 2, 500).amax(2), slack=0.03)


def test_the_maximum_of_dropped_values_is_geometric():
    x, keep = torch.rand(3, 40, dtype=torch.float64) + 0.1, 0.6
    result = avp_fx.transform(Function(lambda _, x: F.dropout(x, 1 - keep).amax(1)))(x)
    values, chances = x.sort(descending=True).values / keep, keep * (1 - keep) ** torch.arange(40)
    mean = (chances * values).sum(1)
    std = ((chances * values**2).sum(1) - mean**2).sqrt()
    assert ((result.mean - mean).abs() < 0.05 * std).all() and ((result.std / std - 1).abs() < 0.05).all()


@pytest.mark.slow
def test_new_groups_need_no_new_capture_and_gradients_are_finite():
    def forward(self, x, group):
        return self.head(pooled(F.dropout(self.body(F.dropout(x, 0.1)).relu(), 0.3), group))

    model = Function(forward, body=nn.Linear(8, 8), head=nn.Linear(8, 2))
    net = avp_fx.transform(model)
    net(*graph()[:2])
    x, group, _ = graph()
    result = net(x, group)
    found = score(result, repeated(lambda: model(x, group), 1000))
    assert max(found.mean_err, found.std_err) < 0.25
    (result.mean.sum() + result.var.sum()).backward()
    assert model.body.weight.grad.isfinite().all() and model.body.weight.grad.any()


@pytest.mark.slow
def test_masks_that_are_enumerated_stay_exact():
    x = torch.tensor([[1.0, 2.0, 3.0], [-1.0, -2.0, -3.0]])
    result = avp_fx.transform(Function(lambda _, x: F.dropout(x, 0.5).amax(1)))(x)
    masks = torch.cartesian_prod(*[torch.tensor([0.0, 2.0])] * 3)
    values = (masks[:, None] * x).amax(2)
    torch.testing.assert_close(result.mean, values.mean(0), atol=0.01, rtol=0)
    torch.testing.assert_close(result.std, values.std(0, correction=0), atol=0.01, rtol=0)


@pytest.mark.parametrize("indices", [lambda x: x.topk(2).indices, lambda x: x.cummax(1).indices])
def test_random_indices_are_refused(indices):
    with pytest.raises(avp_fx.UnsupportedOpError, match="int64"):
        avp_fx.transform(Function(lambda _, x: x.gather(1, indices(noisy(x)))))(torch.randn(2, 4))
