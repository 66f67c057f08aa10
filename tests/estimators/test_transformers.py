"""A transformer's residual stream at a low rank, and a vocabulary that stays a product."""

import copy
import io
import math
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import avp_fx
from avp_fx.core.correlation import Correlation
from avp_fx.results.result import concatenated
from tests.oracles import Function, score, tiled, trained, whole_covariance

WIDTH, WORDS, RANK = 64, 2500, 32


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mixed, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.wide = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, WIDTH))
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(0.1)

    def forward(self, x, allowed):
        x = x + self.drop(self.out(F.scaled_dot_product_attention(*self.mixed(x).chunk(3, -1), allowed)))
        return self.norm(x + self.drop(self.wide(x)))


class Decoder(nn.Module):
    """Token 0 is padding."""

    def __init__(self, depth, head=None):
        super().__init__()
        self.embed = nn.Sequential(nn.Embedding(50, WIDTH), nn.Dropout(0.1))
        self.blocks, self.head = nn.ModuleList(Block() for _ in range(depth)), head or nn.Identity()

    def forward(self, ids):
        places = torch.arange(ids.shape[1])
        x, allowed = self.embed(ids), (ids != 0)[:, None] & (places[:, None] >= places)
        for block in self.blocks:
            x = block(x, allowed)
        return self.head(x)


def tokens(rows, length):
    return torch.randint(
        1, 50, (rows, length), generator=torch.Generator(torch.get_default_device()).manual_seed(length)
    )


@cache
def encoder():
    torch.manual_seed(0)
    model = trained(Decoder(2), [tokens(64, 8)], steps=5)
    return model, avp_fx.transform(model, verify=False)


@cache
def language_model():
    """The words share a direction, as trained ones do. The first has no weights."""
    torch.manual_seed(0)
    model = Decoder(1, nn.Linear(WIDTH, WORDS)).eval().requires_grad_(False)
    model.head.weight.mul_(3 * torch.rand(WORDS, 1) + 2).add_(torch.randn(WIDTH) / 4)[0] = 0
    return model, avp_fx.transform(model, verify=False)


def written_out(result):
    """The same result with plain columns, which the other tests hold against sampling."""
    hidden, weight = result._correlation.columns, result._correlation.scales
    columns = Correlation(hidden @ weight.T, kind="sketch", independent=(0,))
    return avp_fx.Moments.trusted(result.mean, result.var, columns)


class Largest(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        sizes = (
            x.untyped_storage().nbytes() // x.itemsize for x in tree_leaves(result) if torch.is_tensor(x)
        )
        self.entries = max(self.entries, *sizes, 0)
        return result


@torch.no_grad()
def test_a_stream_needs_few_columns():
    with torch.enable_grad():
        model, net = encoder()
    found = score(net(ids := tokens(3, 8)), tiled(model, ids, count=1000, at_once=250))
    assert "8 shared columns" in str(net.plan)
    # Eight columns on their own would be out by 1 / √16.
    assert found.std_err < 0.14 and found.mean_err < 0.1 and abs(found.bias - 1) < 0.06, found


def test_a_token_feels_neither_padding_nor_later_tokens_nor_other_rows():
    net, ids = encoder()[1], tokens(3, 8)
    short = net(ids[:, :5])
    padded, other = F.pad(ids[:2, :5], (0, 6)), torch.cat([ids[:2], tokens(2, 8).flip(1)])
    for longer in (net(padded), net(other)):
        torch.testing.assert_close(longer.std[:2, :5], short.std[:2], rtol=0.03, atol=0)


def test_a_vocabulary_agrees_with_sampling():
    (model, net), ids = language_model(), tokens(2, 3)
    result, samples = net(ids), tiled(model, ids, count=1000, at_once=250)
    found = score(result, samples)
    assert found.std_err < 0.13 and found.mean_err < 0.1 and abs(found.bias - 1) < 0.08, found
    assert not result.var[..., 0].any()
    probs = samples.softmax(-1)
    information = torch.special.entr(probs.mean(0)).sum(-1) - torch.special.entr(probs).sum(-1).mean(0)
    assert float(result.mutual_information().mean() / information.mean()) == pytest.approx(1, abs=0.2)


def test_the_likeliest_words_have_the_variance_of_their_own_columns():
    result = language_model()[1](tokens(2, 3))
    own, words = written_out(result)._correlation.columns.square().sum(0), result.mean.topk(20).indices
    torch.testing.assert_close(result.var.gather(-1, words), own.gather(-1, words), rtol=1e-3, atol=0)


def test_nothing_holds_the_columns_of_every_word(monkeypatch):
    monkeypatch.setattr("avp_fx.results.logits._MOST_COLUMN_ENTRIES", 2 * RANK * WORDS)
    monkeypatch.setattr("avp_fx.core.entries._ELEMENTS_AT_ONCE", 2**17)
    net, ids = language_model()[1], tokens(2, 20)
    net(ids)
    with Largest() as largest:
        result = net(ids)
        result[:, -1].entropy(), result[:, :-1].mutual_information(), result.scaled(2, 2).probs()
        result[torch.arange(2), torch.tensor([3, 5])].entropy()
        result[torch.arange(2)[:, None], torch.arange(20), ids].covariance()
        concatenated([result, result[:1]])
    assert largest.entries <= 6 * result.mean.numel()


ROWS, FEW = torch.tensor([1, 0, 1]), torch.tensor([7, 2400, 7, 3])


@pytest.mark.parametrize(
    "indices",
    [
        [(..., slice(5, 11))],
        [(0, slice(None), 9)],
        [(slice(None), -1), (..., FEW)],
        [(ROWS, ROWS), (..., slice(1, 2500, 400))],
        [(ROWS, ROWS, FEW[:3])],
        [(None, 1, slice(1, None)), (0, ROWS), (..., FEW)],
        [(..., torch.arange(WORDS).flip(0)), (..., FEW)],
        [torch.arange(2 * 3 * WORDS).reshape(2, 3, WORDS) % 1499 == 1],
        [(1, 2), slice(4, 9)],
    ],
)
def test_indexing_commutes_with_the_product(indices):
    result = language_model()[1](tokens(2, 3))
    plain = written_out(result)
    for index in indices:
        result, plain = result[index], plain[index]
    torch.testing.assert_close(whole_covariance(result), whole_covariance(plain), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(result.covariance(0), plain.covariance(0), rtol=1e-3, atol=1e-4)


def test_all_else_is_read_as_from_plain_columns(monkeypatch):
    monkeypatch.setattr("avp_fx.results.logits._MOST_COLUMN_ENTRIES", 4 * RANK * WORDS)
    result = language_model()[1](tokens(2, 3))
    torch.save(result, file := io.BytesIO())
    stored = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for read in (
        lambda x: x.mutual_information(),
        lambda x: x[:, -1].probs(),
        lambda x: x[0, 0].entropy(),
        lambda x: x[:0].entropy(),
        lambda x: x.scaled(0.5, 2).to(torch.float64).entropy(),
        lambda x: x.with_aleatoric(0.3).entropy(),
        lambda x: x.probs(1),
        lambda x: x.covariance(1),
        lambda x: torch.manual_seed(0) and x.sample(2),
        lambda x: concatenated([x, x[1:]])[:, :2, 5].covariance(0),
        lambda x: concatenated([x, written_out(result)]).mutual_information(),
    ):
        torch.testing.assert_close(read(stored), read(written_out(result)), rtol=1e-3, atol=1e-4)


def test_predict_joins_batches_of_two_lengths():
    net, batches = language_model()[1], [tokens(2, 3), tokens(2, 5)]
    joined = avp_fx.predict(net, batches)
    assert sum(x.numel() for x in tree_leaves(joined)) < 10 * joined.mean.numel()
    information = joined.mutual_information()
    torch.testing.assert_close(information[:2, :3], net(batches[0]).mutual_information())
    assert information[:2, 3:].isnan().all() and information[2:].isfinite().all()


def test_results_share_one_copy_of_the_weight_until_it_changes():
    (model, net), ids = language_model(), tokens(2, 3)
    first, second, before = net(ids), net(ids), model.head.weight.clone()
    entropy = first.entropy()
    assert first._correlation.scales is second._correlation.scales
    try:
        model.head.weight.data[5:].mul_(2)
        assert torch.equal(first.entropy(), entropy)
        assert torch.equal(net(ids)._correlation.scales, model.head.weight)
    finally:
        model.head.weight.copy_(before)


def test_a_head_without_attention_keeps_its_signs_and_its_gradient():
    def forward(self, x):
        logits = self.head(self.body(x).flatten(0, 1)).reshape(*x.shape[:2], -1)
        return (logits[:, 1:] * self.signs + 1)[:, -1]

    body = nn.Sequential(*(m for n in (4, 96) for m in (nn.Linear(n, 96), nn.Tanh(), nn.Dropout(0.2))))
    body.append(nn.LayerNorm(96))
    model = Function(
        forward, body=body, head=nn.Linear(96, WORDS), signs=torch.tensor([2.0, -1]).repeat(1250)
    )
    with torch.no_grad():
        model.head.weight[1] = model.head.weight[0]
    net, x = avp_fx.transform(model.eval(), rank=RANK, verify=False), torch.randn(2, 3, 4)
    result = net(x)
    assert result._correlation.kind == "head"
    columns = result._correlation.columns @ model.head.weight.T * model.signs
    torch.testing.assert_close(columns.square().sum(0), result.var, rtol=0.05, atol=0)
    assert abs(score(result, tiled(model, x, count=400)).bias - 1) < 0.1
    pair = result[0, :2].covariance().detach()
    assert float(pair[0, 1] / math.sqrt(pair[0, 0] * pair[1, 1])) == pytest.approx(-1, abs=0.01)
    (result.var.sum() + result.mutual_information().sum()).backward()
    assert model.head.weight.grad.isfinite().all() and model.head.weight.grad.any()


@pytest.mark.slow
def test_a_factored_head_freezes_exports_and_calibrates():
    model, ids = copy.deepcopy(language_model()[0]), tokens(4, 8)
    net = avp_fx.transform(model)
    reader = Function(lambda self, ids: self.net(ids)[:, -1].entropy(), net=net)
    wanted = reader(ids)
    exported = torch.export.export(reader, (ids,)).module()
    torch.testing.assert_close(exported(ids), wanted, rtol=0.01, atol=0)
    net.freeze()
    result = net(ids)
    model.head.weight.data.zero_()
    torch.testing.assert_close(result[:, -1].entropy(), wanted, rtol=0.01, atol=0)

    model, net = language_model()
    labels = torch.distributions.Categorical(logits=model(ids := tokens(8, 8)) / 2).sample()
    calibrated = avp_fx.calibrate(avp_fx.transform(model), [(ids, labels)])
    assert 1.3 < float(model(ids).std() / calibrated(ids).mean.std()) < 3


def test_words_that_read_no_noise_get_none():
    def joined(self, ids):
        return self.head(torch.cat([self.body(ids), self.table(ids)], -1))

    model = Function(joined, body=Decoder(1), table=nn.Embedding(50, 8), head=nn.Linear(WIDTH + 8, WORDS))
    model.head.weight.data[10:, :WIDTH] = 0
    ids = tokens(2, 5)
    result, true = avp_fx.transform(model, verify=False)(ids), tiled(model, ids, count=400).std(0)
    assert result.std[..., 10:].max() < 1e-6
    assert 0.85 < (result.std / true)[..., :10].median() < 1.15
