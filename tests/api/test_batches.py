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
        (Masked, (X.numpy(), Y.numpy()), [X], Y),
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
    for loader in (X, X.numpy(), (X, Y), {"x": X}, TensorDataset(X, Y)):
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
