"""Batches as people make them. The oracle is a direct call with the arguments that were meant."""

import pytest
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

import avp_fx
from avp_fx.api.batch_roles import Interface
from avp_fx.api.batching import batches
from tests.oracles import Function, mlp

X, Y = torch.linspace(-2, 2, 48).reshape(6, 8).cos(), torch.tensor([0, 2, 1, 1, 0, 2])
INDEX, MASK = torch.tensor([7, 3, 9, 11, 4, 20]), (X > 0).float()
IDS, LENGTHS = torch.arange(30).reshape(6, 5) % 7, torch.tensor([5, 4, 5, 4, 2, 5])
PADDING = (torch.arange(5) < LENGTHS[:, None]).long()
TAGS, SEGMENTS = (IDS % 3).masked_fill(PADDING == 0, -100), IDS % 2


class Masked(nn.Module):
    def __init__(self, outputs=3):
        super().__init__()
        self.body = mlp(8, 8, outputs)

    def forward(self, x, mask=None):
        return self.body(x if mask is None else x * mask)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.kinds, self.head = nn.Embedding(7, 4), nn.Embedding(2, 4), mlp(4, 8, 3)

    def forward(self, input_ids, attention_mask=None, token_type_ids=None, labels=None):
        assert labels is None
        x = self.words(input_ids) + (0 if token_type_ids is None else self.kinds(token_type_ids))
        return self.head(x if attention_mask is None else x * attention_mask[..., None])


class Decoder(Tagger):
    def forward(self, input_ids, cache=None, attention_mask=None):
        assert cache is None
        return super().forward(input_ids, attention_mask)


class Wrapper(Tagger):
    def forward(self, **inputs):
        return super().forward(**inputs)


class TakesDict(Masked):
    def forward(self, batch):
        return super().forward(batch["image"], batch["keep"])


def read(model, loader, needs_labels=False):
    return list(batches(Interface(model, needs_labels), loader, "", False))


TOKENS = {"input_ids": IDS, "attention_mask": PADDING}
EXTRAS = {"idx": INDEX, "text": ["a"] * 6, "special_tokens_mask": 1 - PADDING}


@pytest.mark.parametrize(
    ("model", "batch", "inputs", "labels"),
    [
        (Masked, (X, Y), [X], Y),
        (Masked, (X, MASK), [X, MASK], None),
        (Masked, (X, MASK, Y), [X, MASK], Y),
        (Masked, (X, Y, INDEX), [X], Y),
        (Masked, (X, INDEX, Y, ["a.png"] * 6), [X], Y),
        (Masked, (X, MASK, Y, torch.arange(6)), [X, MASK], Y),
        (Masked, (X, Y, X[:, 0].abs()), [X], Y),
        (Masked, (X.cpu().numpy(), Y.cpu().numpy()), [X], Y),
        (Masked, {"image": X, "label": Y, "idx": INDEX, "path": ["a"] * 6}, [X], Y),
        (Masked, {"image": X, "mask": MASK, "label": Y}, [MASK, X], Y),
        (TakesDict, {"image": X, "keep": MASK, "label": Y}, [X, MASK, Y], Y),
        (Tagger, (IDS, PADDING), [IDS, PADDING], None),
        (Tagger, (IDS, TAGS), [IDS], TAGS),
        (Tagger, (IDS, PADDING, TAGS), [IDS, PADDING], TAGS),
        (Tagger, (IDS, PADDING, SEGMENTS, TAGS), [IDS, PADDING, SEGMENTS], TAGS),
        (Tagger, (TOKENS, TAGS), [IDS, PADDING], TAGS),
        (Tagger, TOKENS | EXTRAS | {"labels": TAGS}, [IDS, PADDING], TAGS),
        (Wrapper, TOKENS | EXTRAS | {"labels": TAGS}, [IDS, PADDING], TAGS),
        (Decoder, (IDS, PADDING), [IDS, PADDING], None),
        (lambda: Function(lambda self, x: self.f(x), f=mlp(8, 4, 3)), (X, Y, INDEX), [X], Y),
        (lambda: Function(lambda self, x: self.f(x), f=mlp(8, 4, 3)), {"image": X, "label": Y}, [X], Y),
    ],
)
def test_each_item_gets_its_role(model, batch, inputs, labels):
    for needs_labels in {False, labels is not None}:
        (found,) = read(model(), [batch], needs_labels)
        torch.testing.assert_close(found.tensors, inputs)
        assert not needs_labels or torch.equal(found.labels, labels)


@pytest.mark.parametrize(
    ("model", "batch", "needs_labels", "message"),
    [
        (lambda: Masked(8), (X, MASK), False, "could be the labels, or the argument mask"),
        (Masked, (X, Y, Y.flip(0)), True, "Any of the items"),
        (Masked, {"x": X, "attention_mask": MASK}, False, "takes no attention_mask"),
        (Masked, {"left": X, "right": X}, False, "Name each input"),
        (Masked, (X,), True, "needs labels"),
    ],
)
def test_a_batch_with_two_meanings_or_none_is_refused(model, batch, needs_labels, message):
    with pytest.raises(avp_fx.OptionError, match=message):
        read(model(), [batch], needs_labels)


def test_a_first_mask_of_ones_settles_nothing():
    with pytest.raises(avp_fx.OptionError, match="could be the labels"):
        read(Masked(8), [(X, torch.ones_like(X)), (X, MASK)])


def test_a_lone_batch_is_a_loader_and_a_data_set_is_not():
    for loader in (X, X.cpu().numpy(), (X, Y), {"x": X}, TensorDataset(X, Y)):
        (found,) = read(Masked(), loader)
        torch.testing.assert_close(found.tensors, [X])
    assert len(read(Masked(), X.split(3))) == 2
    with pytest.raises(avp_fx.OptionError, match="needs labels"):
        read(Masked(8), X.split(3), needs_labels=True)
    with pytest.raises(avp_fx.OptionError, match="DataLoader"):
        read(Masked(), Subset(TensorDataset(X, Y), [0, 1]))


def test_select_is_given_the_labels_and_the_keys_that_it_names():
    net = avp_fx.transform(Masked(), select=lambda out, *, labels, weight=None: out)
    torch.testing.assert_close(read(net, [(X, Y, INDEX)])[0].keywords, {"labels": Y})
    assert read(net, [{"x": X, "target": Y, "weight": MASK}])[0].selected == {"labels": Y, "weight": MASK}
    with pytest.raises(avp_fx.OptionError, match="select takes labels"):
        read(net, [X])


class Pair(Masked):
    def forward(self, x, y):
        return self.body(x - y)


class OptionalPair(Masked):
    def forward(self, x, y=None):
        return self.body(x if y is None else x - y)


class Conditioned(Masked):
    def forward(self, x, target_embedding=None):
        return self.body(x if target_embedding is None else x - target_embedding)


def test_an_input_with_a_name_like_the_labels_is_still_an_input():
    for model in (Pair(), OptionalPair()):
        (found,) = read(model, [{"x": X, "y": MASK, "targets": Y}], needs_labels=True)
        torch.testing.assert_close([*found.tensors, found.labels], [X, MASK, Y])
        torch.testing.assert_close(read(model, [{"x": X, "y": MASK}])[0].tensors, [X, MASK])
    for model in (OptionalPair(), Conditioned()):
        torch.testing.assert_close(read(model, [(X, MASK)])[0].tensors, [X, MASK])
    with pytest.raises(avp_fx.OptionError, match="needs labels"):
        read(Pair(8), [{"x": X, "y": MASK}], needs_labels=True)
    with pytest.raises(avp_fx.OptionError, match="could be the labels"):
        read(Conditioned(8), [(X, MASK)])


def test_a_keyword_of_select_with_another_name_is_not_given_the_labels():
    net, scale = avp_fx.transform(mlp(8, 8, 3), select=lambda out, *, scale: out * scale), X[:, :1]
    torch.testing.assert_close(read(net, [(X, scale)])[0].selected, {"scale": scale})
    for batch, needs_labels in (((X, Y, scale), False), ((X, Y, scale), True), ((X, Y), True)):
        with pytest.raises(avp_fx.OptionError, match="select takes scale"):
            read(net, [batch], needs_labels)


def test_a_lone_pair_of_one_dtype_is_not_two_batches():
    for loader in ((X, X[:, :1]), [X, X[:, :1]]):
        (found,) = read(mlp(8, 8, 1), loader)
        torch.testing.assert_close(found.tensors, [X])
    with pytest.raises(avp_fx.OptionError, match="could be one batch"):
        read(mlp(8, 8, 8), (X, MASK))
    assert len(read(mlp(8, 8, 8), [X, MASK])) == len(read(mlp(8, 8, 3), (X, MASK))) == 2


@torch.no_grad()
def test_padded_maps_keep_the_correlations_of_their_positions():
    model = nn.Sequential(nn.Dropout(0.3), nn.Conv1d(4, 4, 3)).train()
    parts = [torch.randn(2, 4, length) for length in (200, 202)]
    joined = avp_fx.predict(avp_fx.transform(model), parts, progress=False)
    assert joined.sample(2)[:, :2, :, 198:].isnan().all()
    for row, x in ((1, parts[0][1]), (2, parts[1][0])):
        slope = torch.func.jacrev(lambda x: model[1](x)[0, 194:198])(x)
        columns = (slope * x * (0.3 / 0.7) ** 0.5).flatten(1)
        wanted, end = columns @ columns.T, joined[row, 0, 194:198]
        torch.testing.assert_close(end.covariance(), wanted)
        assert (end.sample(4000).T.cov() - wanted).abs().max() < 5 * wanted.max() * (2 / 4000) ** 0.5


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Softmax(-1)])
@torch.no_grad()
def test_outputs_of_unlike_lengths_are_padded_and_keep_their_correlations(ending):
    net = avp_fx.transform(nn.Sequential(mlp(4, 8, 3, p=0.4), ending))
    parts = [3 * torch.randn(2, length, 4) for length in (5, 7, 3)]
    joined, guesses = avp_fx.predict(net, parts, reduce=lambda x: (x, x.mean.argmax(-1)), progress=False)
    assert joined.shape == (6, 7, 3) and (guesses[4:, 3:] == -100).all()
    for figure in (lambda x: x.mean, lambda x: x.var, avp_fx.Moments.covariance, avp_fx.Moments.entropy):
        for found, part in zip(figure(joined).split(2), parts, strict=True):
            torch.testing.assert_close(found[:, : part.shape[1]], figure(net(part)), atol=2e-3, rtol=1e-2)
    for blank in (joined.mean, joined.var, joined.probs(), joined.mutual_information()):
        assert blank[4:, 3:].isnan().all() and blank[4:, :3].isfinite().all()


def test_batch_norm_noise_takes_the_usual_size_and_skips_nan():
    model, parts = nn.Sequential(nn.BatchNorm1d(8)).eval(), torch.randn(5, 6, 8).unbind()
    given = [X[:2], *parts, X * torch.nan, X[:1]]
    found = avp_fx.add_batchnorm_noise(model, [{"image": x, "label": x} for x in given], progress=False)
    wanted = avp_fx.add_batchnorm_noise(model, parts, progress=False)
    torch.testing.assert_close(found.state_dict(), wanted.state_dict())
    with pytest.raises(avp_fx.OptionError, match="two batches"):
        avp_fx.add_batchnorm_noise(model, X, progress=False)
