"""The two places where a transformer's mean goes wrong: a token's query with its own key, and a wide head."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import avp_fx
from tests.oracles import Function, tiled


@torch.no_grad()
def test_few_columns_keep_the_covariance_of_a_query_with_its_own_key():
    rate, heads, width = 0.2, 4, 16
    query = torch.randn(64, 64) / 8
    key = 0.3 * query + torch.randn(64, 64) / 8

    def forward(self, x):
        x = self.drop(x)
        q, k = (F.linear(x, weight) for weight in (query, key))
        by_head = [t.unflatten(-1, (heads, width)).transpose(1, 2) for t in (q, k)]
        return by_head[0] @ by_head[1].mT, q[0, :, :width] @ k[0, :, :width].T

    model, x = Function(forward, drop=nn.Dropout(rate)).eval(), torch.randn(4, 96, 64)
    found = avp_fx.transform(model, rank=4, verify=False)(x)
    # Cov(q, k) = Σ Var(x) Wq Wk, over the inputs and the head's features.
    exact = (x.square() * rate / (1 - rate) @ (query * key).T).unflatten(-1, (heads, width)).sum(-1).mT
    for result, plain, expected in zip(found, model(x), (exact, exact[0, 0]), strict=True):
        shift = result.mean - plain
        assert 0.8 < shift.diagonal(0, -2, -1).mean() / expected.mean() < 1.2
        assert shift.triu(1).abs().mean() < 0.2 * expected.mean()


def language_model(forward, words):
    """As in a trained one: a few words lead, the rest are far behind, and much noise moves all alike."""
    head = nn.Linear(48, words)
    with torch.no_grad():
        head.weight.normal_(0, 0.25)[:6] *= 0.6
        head.weight += 1.5 * torch.randn(48)
        head.bias.fill_(-14)[:6] = torch.tensor([4.0, 2, 1, 0, 0, -1])
    return Function(forward, body=nn.Sequential(nn.Dropout(0.2), head)).eval()


@torch.no_grad()
def test_the_likelihood_of_a_sentence_over_a_wide_vocabulary():
    def forward(self, x, labels):
        logits, index = self.body(x), labels[..., None]
        return {
            "log_softmax": logits.log_softmax(-1).gather(-1, index).sum((1, 2)),
            "softmax": logits.softmax(-1).gather(-1, index).sum((1, 2)),
        }

    model, x, labels = language_model(forward, 1500), torch.randn(3, 5, 48), torch.zeros(3, 5).long()
    found = avp_fx.transform(model, verify=False)(x, labels)
    samples = tiled(model, x, labels, count=1000, pick=lambda out: torch.stack([*out.values()], 1))
    for (name, result), truth in zip(found.items(), samples.unbind(-1), strict=True):
        scale = truth.std(0).norm()
        assert (result.mean - truth.mean(0)).norm() < 0.2 * scale, name
        assert 0.85 * scale < result.std.norm() < 1.15 * scale, name


PICKS = {
    "gather": lambda z, y: z.log_softmax(-1).gather(-1, y[..., None]).sum((1, 2)),
    "cross_entropy": lambda z, y: -F.cross_entropy(z.mT, y, reduction="none").sum(1),
    "flat": lambda z, y: -F.cross_entropy(z.flatten(0, 1), y.flatten(), reduction="none").view_as(y).sum(1),
}


@pytest.mark.parametrize("pick", PICKS)
@torch.no_grad()
def test_labels_that_come_with_the_call_leave_the_rows_apart(pick):
    model = language_model(lambda self, x: self.body(x), 200)
    x, labels = torch.randn(3, 5, 48), torch.randint(3, (3, 5))
    net = avp_fx.transform(model, select=lambda z, *, labels: PICKS[pick](z, labels), verify=False)
    forward, backward = net(x, labels=labels), net(x.flip(0), labels=labels.flip(0))
    torch.testing.assert_close(forward.mean, backward.mean.flip(0), rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(forward.std, backward.std.flip(0), rtol=1e-2, atol=1e-3)
    assert net(x[:2, :4], labels=labels[:2, :4]).mean.shape == (2,)


@torch.no_grad()
def test_an_index_may_have_fewer_rows_than_its_source():
    model = Function(lambda self, x, index: self.drop(x).gather(1, index), drop=nn.Dropout(0.5))
    net, x = avp_fx.transform(model, verify=False), torch.randn(4, 6)
    for rows in (4, 2, 3):
        index = torch.randint(6, (rows, 5))
        result = net(x, index)
        torch.testing.assert_close((result.mean, result.std), (x.gather(1, index), x.gather(1, index).abs()))


@torch.no_grad()
def test_losses_of_class_indices_are_those_of_pytorch():
    weight = torch.rand(5) + 0.5

    def losses(z, y):
        return [
            F.nll_loss(z, y, reduction="none"),
            F.nll_loss(z[..., 0], y[:, 0], weight, reduction="sum"),
            F.cross_entropy(z, y),
            F.cross_entropy(z[..., 0], y[:, 0], reduction="none"),
            F.cross_entropy(z[0, :, 1], y[0, 1], weight),
            nn.CrossEntropyLoss(weight, ignore_index=2, label_smoothing=0.2)(z, y.clamp_min(0)),
        ]

    model = Function(lambda self, z, y: losses(self.drop(z), y), drop=nn.Dropout(1e-7)).eval()
    z, y = torch.randn(4, 5, 3), torch.randint(5, (4, 3)).index_fill(0, torch.tensor(2), -100)
    found = avp_fx.transform(model, cov="diag", verify=False)(z, y)
    torch.testing.assert_close([result.mean for result in found], losses(z, y), rtol=1e-3, atol=1e-3)
