"""Per-token heads: the noise after the last attention, and the leading directions of the rest."""

from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import avp_fx
from avp_fx.estimators.deflation import Deflation
from avp_fx.passes.plan import planner

# So low that the first order is all there is.
RATE = 1e-5


class Reader(nn.Module):
    """Two masks for a whole row, one attention, and then masks for each token."""

    def __init__(self):
        super().__init__()
        self.context, self.qkv = nn.Linear(2, 8), nn.Linear(8, 24)
        self.hidden, self.head = nn.Linear(8, 8), nn.Linear(8, 4)

    def forward(self, x, context, real, drop=lambda x: F.dropout(x, RATE)):
        x = x + self.context(drop(context))[:, None]
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        pairs = real[:, None, None] & real[:, None, :, None]
        weights = drop((q @ k.mT).masked_fill(~pairs, -1e30).softmax(-1))
        x = x + drop((weights @ v).transpose(1, 2).flatten(2))
        logits = self.head(drop(self.hidden(x.flatten(0, 1)).tanh())).unflatten(0, x.shape[:2])
        return logits[..., 0], logits[..., 1:].mT


class NoisyTokens(Reader):
    def forward(self, x, context, real):
        return super().forward(F.dropout(x, RATE), context, real)[1].mT


def inputs(length):
    generator = torch.Generator(torch.get_default_device()).manual_seed(length)
    x, context = (torch.randn(3, *shape, generator=generator).double() for shape in ((length, 8), (2,)))
    return x, 3 * context.sign() + context, torch.ones(3, length, dtype=torch.bool)


@cache
def deflated(kind):
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planner, "choose", lambda offered: next(x for x in offered if x.uses(Deflation)))
        return avp_fx.transform(kind().double(), method="taylor", example_inputs=inputs(11), verify=False)


def first_order_std(model, given):
    """From autograd's Jacobian by each mask."""
    masks = []
    model(*given, drop=lambda x: masks.append(torch.ones_like(x)) or x)

    def masked(*masks):
        each = iter(masks)
        return model(*given, drop=lambda x: x * next(each))

    jacobians = torch.func.jacrev(masked, tuple(range(len(masks))))(*masks)
    squares = [
        sum(j.flatten(-m.ndim).square().sum(-1) for j, m in zip(own, masks, strict=True)) for own in jacobians
    ]
    return [(x * RATE / (1 - RATE)).sqrt() for x in squares]


@pytest.mark.parametrize("length", [11, 5])
def test_it_is_exact_where_the_earlier_noise_has_two_directions(length):
    net, given = deflated(Reader), inputs(length)
    for result, std in zip(net(*given), first_order_std(net.model, given), strict=True):
        torch.testing.assert_close(result.std, std, rtol=2e-3, atol=0)


def test_padding_changes_nothing():
    net, short, long = deflated(NoisyTokens), inputs(7), inputs(12)
    x = torch.cat([short[0], 30 * long[0][:, 7:]], 1)
    alone, padded = net(*short), net(x, short[1], long[2] & (torch.arange(12) < 7))[:, :7]
    torch.testing.assert_close(
        padded.covariance(), alone.covariance(), rtol=0, atol=1e-3 * alone.var.min().item()
    )


def test_a_row_without_earlier_noise_or_real_tokens_has_finite_gradients():
    net, (x, context, real) = deflated(Reader), inputs(11)
    context[0], real[1] = 0, False
    results = net(x, context, real)
    gradients = torch.autograd.grad(sum(result.var.sum() for result in results), net.model.qkv.weight)
    assert gradients[0].isfinite().all()
    wanted = first_order_std(net.model, (x, context, real))[0]
    torch.testing.assert_close(results[0].std[0], wanted[0], rtol=1e-3, atol=0)


@pytest.mark.slow
def test_it_exports_with_a_free_length():
    net, length = deflated(NoisyTokens), torch.export.Dim.DYNAMIC
    shapes = torch.export.ShapesCollection()
    given = inputs(11)
    shapes[given[0]] = shapes[given[2]] = {1: length}
    exported = torch.export.export(net, given, dynamic_shapes=shapes).module()
    torch.testing.assert_close(exported(*inputs(6)).var, net(*inputs(6)).var, rtol=1e-6, atol=0)
