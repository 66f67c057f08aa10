"""Variance stays finite and non-negative, and right, at the edges."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import avp_fx
from avp_fx.core import precision
from avp_fx.core.numerics import cholesky
from tests.oracles import Function, mlp, trained


def assert_sound(result):
    assert result.mean.isfinite().all() and result.var.isfinite().all() and (result.var >= 0).all()


def mixed(outputs):
    convolutional = [
        nn.Conv1d(2, 8, 3),
        nn.Dropout(0.2),
        nn.Conv1d(8, 8, 3),
        nn.ReLU(),
        nn.MaxPool1d(2),
        nn.Flatten(),
    ]
    return nn.Sequential(
        *convolutional,
        nn.LayerNorm(32),
        nn.Linear(32, 16),
        nn.GELU(),
        nn.Dropout(0.2),
        nn.Linear(16, outputs),
    )


@pytest.mark.parametrize("outputs", [2, 200])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_each_precision_keeps_variance_in_at_least_float32(dtype, outputs):
    model, x = mixed(outputs), torch.randn(3, 2, 12)
    wanted, found = avp_fx.transform(model)(x), avp_fx.transform(model.to(dtype))(x.to(dtype))
    assert (found.mean.dtype, found.var.dtype) == (dtype, torch.promote_types(dtype, torch.float32))
    torch.testing.assert_close(found.std.float(), wanted.std, rtol=0.05, atol=0)


class ProductTypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in ("mm", "bmm", "addmm", "convolution"):
            self.seen.add(args[0].dtype)
        return op(*args, **(kwargs or {}))


def wide(kind):
    if kind == "dense":
        return mlp(8, 300, 300, 300, 2), torch.randn(48, 8)
    layers = [
        nn.Conv2d(3, 16, 3),
        nn.ReLU(),
        nn.Dropout(0.3),
        nn.Conv2d(16, 16, 3),
        nn.ReLU(),
        nn.Conv2d(16, 4, 3),
    ]
    ending = [nn.AdaptiveAvgPool2d(1)] if kind == "swept" else []
    return nn.Sequential(*layers, *ending), torch.randn(48, 3, 14, 14) + torch.randn(48, 3, 1, 1)


@pytest.mark.parametrize("kind", ["dense", "swept", "sketched"])
def test_bfloat16_columns_change_little_on_any_processor(kind, monkeypatch):
    model, x = wide(kind)
    model, results = trained(model, [x]), {}
    for enabled in (False, True):
        monkeypatch.setattr(precision, "has_bfloat16", lambda _, enabled=enabled: enabled)
        net = avp_fx.transform(model, example_inputs=x[:4])
        with torch.no_grad(), ProductTypes() as products:
            results[enabled] = net(x[:4])
        assert (torch.bfloat16 in products.seen) == ("bfloat16" in str(net.plan)) == enabled
    wanted, found = results.values()
    assert found.var.dtype == torch.float32
    for error in (found.mean - wanted.mean, found.std - wanted.std):
        assert error.norm() < 0.01 * wanted.std.norm()


@pytest.mark.parametrize("outputs", [2, 10, 200])
def test_extreme_inputs_and_a_nan_in_one_row(outputs):
    net, x = avp_fx.transform(mixed(outputs)), torch.randn(3, 2, 12)
    for scale in (0, 1e-6, 1e6):
        assert_sound(net(x * scale))
    clean = net(x)
    x[0, 0, 0] = torch.nan
    result = net(x)
    assert result.mean[0].isnan().all()
    torch.testing.assert_close(result.var[1:], clean.var[1:])


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_a_homogeneous_network_scales_exactly(scale):
    model, x = mlp(4, 32, 32, 32, 1), torch.randn(5, 4)
    for layer in model[::3]:
        layer.bias = None
    net = avp_fx.transform(model)
    torch.testing.assert_close(net(x * scale).std / scale, net(x).std, rtol=1e-3, atol=0)


@pytest.mark.slow
def test_200_layers():
    def forward(self, x):
        for _ in range(200):
            x = x + 0.1 * self.block(x)
        return x[:, :5]

    result = avp_fx.transform(
        Function(forward, block=nn.Sequential(nn.Linear(20, 20), nn.ReLU(), nn.Dropout(0.1))), rank=2
    )(torch.randn(1, 20))
    assert_sound(result)
    assert (result.var > 0).any()


@pytest.mark.parametrize(
    "ending",
    [
        nn.Identity(),
        nn.Softmax(-1),
        nn.LogSoftmax(-1),
        nn.Sigmoid(),
        nn.Sequential(nn.Softmax(-1), nn.Linear(5, 2)),
    ],
)
def test_logits_of_ten_thousand(ending):
    model = nn.Sequential(*mlp(3, 32, 5), ending)
    model[3].weight.data.mul_(1e4)
    result = avp_fx.transform(model)(torch.randn(4, 3))
    assert_sound(result)
    assert result.entropy().isfinite().all()


def test_dead_units_have_no_variance():
    model = mlp(3, 30, 30, 2)
    model[3].bias.data.fill_(-1e3)
    result = avp_fx.transform(model)(torch.randn(2, 3))
    assert_sound(result)
    assert result.std.max() < 1e-3


def test_infinite_masks_and_fully_padded_rows():
    def forward(self, x, mask):
        x = F.dropout(x, 0.2)
        bias = torch.zeros(mask.shape).masked_fill(~mask, -torch.inf)
        by_hand = (x @ x.mT + bias[:1]).softmax(-1) @ x
        return F.scaled_dot_product_attention(x, x, x, mask, 0.1) + by_hand

    mask = torch.tensor([[[True, True, False]], [[False] * 3]])
    assert_sound(avp_fx.transform(Function(forward))(torch.randn(2, 3, 4), mask))


def test_a_masked_class_has_probability_zero():
    model = Function(
        lambda self, x: self.body(x).masked_fill(torch.arange(4) == 0, -torch.inf), body=mlp(3, 30, 30, 4)
    )
    result = avp_fx.transform(model)(torch.randn(2, 3))
    assert result.mean[:, 0].isneginf().all() and result.var.isfinite().all()
    assert not result.probs()[:, 0].any() and result.mutual_information().isfinite().all()


@pytest.mark.parametrize(
    "activation", [nn.ReLU(), nn.GELU(), nn.SiLU(), nn.Softplus(), nn.Hardswish(), nn.ELU()]
)
def test_a_small_variance_on_a_large_mean_survives(activation):
    result = avp_fx.transform(activation)(avp_fx.Moments(torch.full((2, 2), 10.0), 1e-6))
    torch.testing.assert_close(result.var, torch.full((2, 2), 1e-6), rtol=0.01, atol=0)


@pytest.mark.parametrize(("p", "mean", "var"), [(0.0, 1, 1), (0.999, 1, 1999), (1.0, 0, 0)])
def test_extreme_rates(p, mean, var):
    model = Function(lambda _, x: F.dropout(F.dropout(x, 0.5), p))
    result = avp_fx.transform(model)(torch.ones(2, 2))
    assert (float(result.mean[0, 0]), float(result.var[0, 0])) == pytest.approx((mean, var), rel=1e-3)


@pytest.mark.parametrize("outputs", [1, 10, 200])
def test_empty_and_unbatched_inputs(outputs):
    net, x = avp_fx.transform(mlp(4, 40, 40, outputs)), torch.randn(2, 4)
    assert net(x[:0]).var.shape == (0, outputs)
    torch.testing.assert_close(net(x[0]).var, net(x).var[0], rtol=1e-3, atol=0)


def test_the_factor_of_a_singular_matrix_stays_finite():
    generator = torch.Generator(torch.get_default_device()).manual_seed(0)
    root = torch.randn(50, 61, 32, generator=generator) * torch.logspace(0, -3, 32)
    gram = (root @ root.mT) * (1 + 1e-6 * torch.randn(50, 61, 61, generator=generator))
    columns = cholesky(gram)
    assert (torch.einsum("k...i,k...j->...ij", columns, columns) - gram).norm() < 0.01 * gram.norm()
