"""Labels of every usual form. They are drawn at a known temperature or noise, which the fit must recover."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical

import avp_fx
from avp_fx.api import calibrating
from tests.oracles import Function

TRUE = 2.5


@pytest.fixture(scope="module")
def net():
    """Returns its input, with almost no noise."""
    return avp_fx.transform(nn.Dropout(1e-4))


def fitted(net, *loader, **options):
    return avp_fx.calibrate(net, loader, progress=False, **options).calibration


def drawn(*shape):
    logits = 2 * torch.randn(shape)
    return TRUE * logits, Categorical(logits=logits).sample()


def with_gaps(labels, mark):
    return labels.masked_fill(torch.rand(labels.shape) < 0.3, mark)


FORMS = {
    "float": lambda y: y.float(),
    "column": lambda y: y[:, None],
    "numpy": lambda y: y.cpu().numpy(),
    "list": lambda y: y.tolist(),
    "one-hot": F.one_hot,
    "float one-hot": lambda y: F.one_hot(y).double(),
    "-100": lambda y: with_gaps(y, -100),
    "255": lambda y: with_gaps(y.byte(), 255),
    "NaN": lambda y: with_gaps(y.float(), torch.nan),
}


@pytest.mark.parametrize("form", FORMS)
def test_class_labels(net, form):
    x, y = drawn(1500, 4)
    x[3] = torch.nan
    assert float(fitted(net, (x, FORMS[form](y))).temperature) == pytest.approx(TRUE, rel=0.15)


@pytest.mark.parametrize(
    "form", [torch.Tensor.bool, torch.Tensor.float, lambda y: y[:, 0].long(), lambda y: 2 * y - 1]
)
def test_binary_labels(net, form):
    logits = 2 * torch.randn(3000, 1)
    found = fitted(net, (TRUE * logits, form(logits.sigmoid().bernoulli())))
    assert float(found.temperature) == pytest.approx(TRUE, rel=0.15)


@pytest.mark.parametrize("temperature", [0.02, 0.2, 2.5, 200])
def test_soft_labels_at_any_temperature(net, temperature):
    logits = 2 * torch.randn(300, 3)
    found = fitted(net, (temperature * logits, logits.softmax(1)))
    assert float(found.temperature) == pytest.approx(temperature, rel=0.04)
    found = fitted(
        net, (temperature * logits, logits.sigmoid()), task=None if temperature == 2.5 else "classification"
    )
    assert float(found.temperature) == pytest.approx(temperature, rel=0.04)


def test_maps_and_batches_that_stream(net, monkeypatch):
    x, y = drawn(4, 20, 20, 3)
    loader = list(zip(x.movedim(-1, 1).split(2), with_gaps(y, 255)[:, None].split(2), strict=True))
    held = fitted(net, *loader).temperature
    monkeypatch.setattr(calibrating, "_MOST_HELD_BYTES", 0)
    assert (
        float(fitted(net, *loader).temperature) == pytest.approx(float(held)) == pytest.approx(TRUE, rel=0.15)
    )


def test_a_few_labels_that_are_all_predicted_do_not_make_it_certain(net):
    x = torch.tensor([[1.0, -1], [-1, 1]]).repeat(5, 1)
    fitted(net, (x, x.argmax(1)))
    assert 0.9 < float(net(x).probs()[0, 0]) < 0.999


@pytest.mark.parametrize("kind", ["counts", "fractions", "zeros and ones", "gaps", "no variance"])
def test_regression_targets(net, kind):
    x = torch.rand(4000, 2) * {"counts": 9, "no variance": 0}.get(kind, 1)
    y = x + 0.2 * torch.randn_like(x)
    y = {"counts": y.round().long(), "fractions": y.clamp(0, 1), "zeros and ones": x.frac().bernoulli()}.get(
        kind, y
    )
    wanted = (y - x).square().mean(0)
    if kind == "gaps":
        y[::2, 0], y[1::2, 1], y[::7] = torch.nan, torch.nan, -100
    fitted(net, (x, y))
    torch.testing.assert_close(net(x).var.mean(0), wanted, rtol=0.12, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: (x, y + 1), "count from 1"),
        (lambda x, y: (x, (y + 1) % 4), "better than guessing"),
        (lambda x, y: (x, y[:-1]), "shape"),
        (lambda x, y: (x, y * 0 - 100), "found 0"),
        (lambda x, y: (x * torch.nan, y), "found 0"),
        (lambda x, y: (x[:2], x[:2]), "found 2"),
        (lambda x, y: (x, (y > 1) * 255), "divide"),
        (lambda x, y: (x[:, :1], y % 2 + 1), "1 or 2"),
        (lambda x, y: (x, ["cat"] * len(x)), "no array of numbers"),
    ],
)
def test_labels_that_cannot_be_right_are_refused_and_change_nothing(net, change, message):
    x, y = drawn(300, 4)
    before = fitted(net, (x, y))
    with pytest.raises(avp_fx.OptionError, match=message):
        fitted(net, change(x, y))
    assert net.calibration is before


def coverage(net, x, y):
    low, high = net(x).interval(0.9)
    return float(((low <= y) & (y <= high)).float().mean())


@pytest.mark.parametrize("noisy", [(..., 0), slice(None, None, 4)], ids=["channel", "every fourth row"])
def test_conformal_intervals_cover_whatever_the_layout(net, noisy):
    x, noise = torch.randn(2, 3000, 3, 4)
    noise[noisy] *= 5
    fitted(net, (x[:1500], (x + noise)[:1500]), conformal=True)
    assert coverage(net, x[1500:], (x + noise)[1500:]) == pytest.approx(0.9, abs=0.02)


def test_conformal_intervals_cover_when_few_rows_each_err_as_one(net):
    x, found = torch.randn(214, 3, 4), []
    for _ in range(150):
        y = x + torch.randn(214, 1, 1) + 0.01 * torch.randn_like(x)
        fitted(net, (x[:14], y[:14]), conformal=True)
        found.append(coverage(net, x[14:], y[14:]))
    # The guarantee is 10/11, with a standard error of 0.007. Counting entries would give 0.86.
    assert sum(found) / len(found) > 0.885


def test_sequences_of_unlike_lengths(net):
    parts = [torch.randn(100, length) for length in (5, 8)]
    found = fitted(net, *[(x, x + 0.5 * torch.randn_like(x)) for x in parts], conformal=True)
    assert found.scale.ndim == 0 and float(net(parts[0]).std.mean()) == pytest.approx(0.5, rel=0.2)
    found = fitted(net, *[drawn(200, length, 3) for length in (3, 6)])
    assert float(found.temperature) == pytest.approx(TRUE, rel=0.15)


def test_next_token_labels_are_shifted_once_and_padding_is_left_out():
    logits, ids = 2 * torch.randn(6, 6), [torch.randint(6, (500,))]
    for _ in range(6):
        ids.append(Categorical(logits=logits[ids[-1]]).sample())
    mask = (torch.arange(6) >= torch.randint(4, (500, 1))).long()
    ids, following = torch.stack(ids[:-1], 1) * mask, torch.stack(ids[1:], 1)
    table = nn.Sequential(nn.Embedding.from_pretrained(TRUE * logits), nn.Dropout(1e-4))
    net = avp_fx.transform(
        Function(lambda self, input_ids, attention_mask: self.table(input_ids), table=table)
    )
    for labels in (ids, following):
        found = fitted(net, {"input_ids": ids, "attention_mask": mask, "labels": labels})
        assert float(found.temperature) == pytest.approx(TRUE, rel=0.15)


def test_a_model_that_sees_later_tokens_keeps_its_labels():
    def forward(self, ids):
        return F.dropout(self.table(ids) + 0.1 * self.table(ids).mean(1, keepdim=True), 1e-4)

    net = avp_fx.transform(Function(forward, table=nn.Embedding.from_pretrained(torch.eye(5))))
    ids = torch.randint(5, (50, 6))
    assert float(fitted(net, (ids, ids)).temperature) < 0.5
