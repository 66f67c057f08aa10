"""`rates` on hand-written masks. The oracle is the same code, written with the new rate."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import avp_fx
from tests.oracles import Function, assert_agrees


def coins(x, chance):
    return torch.bernoulli(torch.full_like(x, chance))


MASKS = {
    "masked_fill": lambda x, p: x.masked_fill(torch.rand_like(x) < p, 0),
    "masked_fill rescaled": lambda x, p: x.masked_fill(coins(x, p).bool(), 0) / (1 - p),
    "masked_fill of the rest": lambda x, p: x.masked_fill(~(torch.rand_like(x) >= p), 1.5),
    "above": lambda x, p: x * (torch.rand_like(x) > p) / (1 - p),
    "below keep": lambda x, p: x * (torch.rand_like(x) < 1 - p).float(),
    "one minus": lambda x, p: x * (1 - coins(x, p)) * (1 / (1 - p)),
    "in place": lambda x, p: x * x.new_empty(x.shape[0], 1).bernoulli_(1 - p).div_(1 - p).expand_as(x),
    "where": lambda x, p: torch.where(torch.rand_like(x) < p, 0.0, x / (1 - p)),
    "where kept": lambda x, p: torch.where(coins(x, 1 - p) == 1, x, torch.zeros_like(x)),
    "where as a mask": lambda x, p: x * torch.where(torch.rand_like(x) < p, 0.0, 1 / (1 - p)),
    "floor": lambda x, p: x.div(1 - p) * (1 - p + torch.rand(x.shape[0], 1)).floor_(),
    "floor unscaled": lambda x, p: x * torch.floor(torch.rand_like(x) + (1 - p)),
    "a tensor rate": lambda x, p: x * torch.bernoulli((keep := torch.tensor(1 - p)).expand_as(x)) / keep,
    "another gain too": lambda x, p: 3 * x * coins(x, 1 - p) / (1 - p),
    "taken away": lambda x, p: x - x * coins(x, p),
    "a residual branch": lambda x, p: x + x.square() * coins(x, 1 - p) / (1 - p),
    "added": lambda x, p: x + (torch.rand_like(x) < p) * -5.0,
    "used twice": lambda x, p: x * (mask := coins(x, 1 - p) / (1 - p)) + x.square() * mask,
    "a filler": lambda x, p: x * (mask := coins(x, 1 - p)) + (1 - mask) * 2,
    "a weight": lambda x, p: x @ (torch.tensor([[1.0, 2.0], [3.0, 4.0]]) * coins(x[:2], 1 - p) / (1 - p)),
    "native": lambda x, p: torch.native_dropout(x, p, True)[0],
}


def together(masks, p):
    sites = nn.ModuleList(Function(lambda _, x, mask=mask: mask(x, p)) for mask in masks)
    return Function(lambda self, x: [*(site(x) for site in self.sites), F.dropout(x)], sites=sites)


@pytest.mark.parametrize(("written", "rate"), [(0.6, 0.0), (0.1, 0.35)])
def test_a_rate_gives_what_the_code_would_with_that_rate(written, rate):
    x = torch.tensor([[1.0, -2.0], [0.5, 3.0], [1.5, 2.0]])
    results = avp_fx.transform(together(MASKS.values(), written), rates={"sites": rate})(x)
    for (name, mask), result in zip(MASKS.items(), results, strict=False):
        if not rate:
            torch.testing.assert_close((result.mean, result.var), (mask(x, 0.0), 0 * x), msg=name)
        else:
            assert_agrees(
                result,
                torch.func.vmap(lambda x, f=mask: f(x, rate), randomness="different")(x.expand(8000, 3, 2)),
            )


UNCLEAR = {
    "signs": lambda x, p: x * (2 * coins(x, p) - 1),
    "a swap": lambda x, p: torch.where(torch.rand_like(x) < p, x.flip(1), x),
    "blocks": lambda x, p: x * (1 - F.max_pool1d(coins(x, p), 3, 1, 1)),
    "rescaled later": lambda x, p: (x * coins(x, 1 - p)).sum(1) / (1 - p),
    "a merged gain": lambda x, p: x * coins(x, 1 - p) * (3 / (1 - p)),
    "alpha": lambda x, p: (x * (mask := coins(x, 1 - p)) - 1.7 * (1 - mask)) * (1 + 3 * p) ** -0.5,
    "concrete": lambda x, p: x * (torch.rand_like(x).logit() + 2).div(0.1).sigmoid() / (1 - p),
    "by the input": lambda x, p: x * torch.bernoulli(x.sigmoid()),
}


@pytest.mark.parametrize("name", UNCLEAR)
def test_a_mask_that_cannot_be_read_is_refused(name):
    with pytest.raises(
        avp_fx.OptionError, match=r"rates cannot set the mask in module 'sites.0'.*test_masks"
    ):
        avp_fx.transform(together([UNCLEAR[name]], 0.2), rates={"sites": 0.0})(torch.ones(2, 4))


def test_gaussian_noise_has_no_rate():
    with pytest.raises(avp_fx.OptionError, match="takes only 0"):
        avp_fx.transform(together([lambda x, p: x + torch.randn_like(x)], 0), rates={"sites": 0.3})(
            torch.ones(2)
        )
