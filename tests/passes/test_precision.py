"""A model in half precision: which operators really run, and that no variance suffers for it."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import avp_fx
from avp_fx.core import precision
from tests.oracles import Function, assert_close_on_average, jacobian_covariance, mlp, tiled

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
slow = pytest.mark.slow


class Operators(TorchDispatchMode):
    """The multiply-adds of the products by type, their second operands, and what is cast to float32."""

    def __init__(self):
        super().__init__()
        self.work, self.factors, self.widened = Counter(), [], set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        if name in ("mm", "bmm", "addmm", "baddbmm", "convolution"):
            x, factor = args[1:3] if "add" in name else args[:2]
            self.work[x.dtype] += result.numel() * (factor[0].numel() if factor.ndim > 3 else x.shape[-1])
            self.factors.append(factor)
        elif name == "_to_copy" and result.dtype == F32:
            self.widened.add((args[0].data_ptr(), result.numel()))
        return result


@torch.no_grad()
def watched(net, *inputs):
    net(*inputs)
    with Operators() as seen:
        return net(*inputs), seen


def convolutional(*ending):
    block = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.2)
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Dropout(0.2), *block, nn.Conv2d(8, 6, 3)
    return nn.Sequential(*layers, *ending), torch.randn(3, 3, 12, 12)


def transformer(outputs, pools):
    def forward(self, tokens):
        hidden = self.norm(self.layers(self.table(tokens)))
        return self.head(hidden[:, 0] if pools else hidden)

    layers = [nn.TransformerEncoderLayer(48, 2, 64, batch_first=True) for _ in range(2)]
    parts = {"table": nn.Embedding(50, 48), "norm": nn.LayerNorm(48), "head": nn.Linear(48, outputs)}
    return Function(forward, layers=nn.Sequential(*layers), **parts), torch.randint(50, (2, 20))


MODELS = {
    "dense": lambda: (mlp(8, 96, 96, 96, 2), torch.randn(16, 8)),
    "swept": lambda: convolutional(nn.AdaptiveAvgPool2d(1)),
    "map": convolutional,
    "encoder": lambda: transformer(3, pools=True),
    "language": lambda: transformer(4000, pools=False),
}
QUICK = {("dense", "float16"), ("swept", "bfloat16"), ("map", "autocast"), ("encoder", "bfloat16")}
WAYS = [(kind, way) for kind in MODELS for way in ("bfloat16", "float16", "autocast")]


@pytest.mark.parametrize(("kind", "way"), [x if x in QUICK else pytest.param(*x, marks=slow) for x in WAYS])
def test_no_large_product_is_left_in_float32_on_any_processor(kind, way, monkeypatch):
    monkeypatch.setattr(precision, "has_bfloat16", lambda _: False)
    dtype, (model, x) = F16 if way == "float16" else BF16, MODELS[kind]()
    samples = tiled(model, x, count=200)
    if way != "autocast":
        model, x = model.to(dtype), x.to(dtype) if x.is_floating_point() else x
    net = avp_fx.transform(model)
    with torch.autocast("cpu", enabled=way == "autocast"):
        result, seen = watched(net, x)
    # Float16 leaves the means of attention scores in float32.
    assert seen.work[dtype] and seen.work[F32] < (0.02 if dtype == F16 else 0.01) * seen.work.total()
    layers = (x for x in model.modules() if isinstance(x, nn.Linear | nn.Conv2d))
    assert not seen.widened & {(layer.weight.data_ptr(), layer.weight.numel()) for layer in layers}
    assert (result.mean.dtype, result.var.dtype) == (dtype, F32)
    assert f"runs in {str(dtype).removeprefix('torch.')}" in str(net.plan)
    assert_close_on_average(result, samples, error=0.1)


@pytest.mark.parametrize("outputs", [pytest.param(2, marks=slow), 100])
def test_float16_holds_tiny_and_huge_variances(outputs):
    """Without biases, the moments of a ReLU network scale with its input."""
    model, x = mlp(8, 48, 48, outputs), torch.randn(4, 8).half()
    for layer in model[::3]:
        layer.bias = None
    samples, net = tiled(model, x.float(), count=2000), avp_fx.transform(model.half())
    assert_close_on_average(usual := net(x), samples, error=0.15)
    for scale in (2**-10, 2**10):
        assert (net(x * scale).std / scale - usual.std).norm() < 0.01 * usual.std.norm()


def test_a_float32_head_is_not_rounded():
    def forward(self, x):
        with torch.autocast("cpu"):
            hidden = self.body(x)
            with torch.autocast("cpu", enabled=False):
                return self.head(F.dropout(hidden.float(), 0.1))

    model = Function(forward, body=mlp(8, 160, 160, 40), head=nn.Linear(40, 3))
    result, seen = watched(avp_fx.transform(model), torch.randn(5, 8))
    assert {x.dtype for x in seen.factors if sorted(x.shape) == [3, 40]} == {F32}
    assert {x.dtype for x in seen.factors if x.shape == (160, 160)} == {BF16}
    assert result.mean.dtype == F32


def test_noise_below_the_rounding_of_the_means_keeps_its_variance():
    """The quadrature moves means by such amounts. The samples of the model itself show only rounding."""
    layers = mlp(24, 32, 32, 1, p=0.0, activation=nn.Tanh).bfloat16()
    x, exact = torch.randn(1, 24).bfloat16(), copy.deepcopy(layers).double()
    net = avp_fx.transform(Function(lambda self, x: self.layers(x).float(), layers=layers))
    found = net(avp_fx.Moments(x, 1e-8))
    wanted = jacobian_covariance(exact, x.double(), torch.full((24,), 1e-8).double())
    assert "the mean is run again" in str(net.plan) and "stronger" not in str(net.plan)
    assert abs(found.std.item() / wanted.sqrt().item() - 1) < 0.1


def test_a_margin_survives_what_the_outputs_have_in_common():
    first, second = nn.Linear(64, 40, bias=False), nn.Linear(40, 6, bias=False)
    second.weight.data = second.weight.data[:1] + second.weight.data / 32
    model, x = nn.Sequential(nn.Dropout(0.5), first, second).bfloat16(), torch.randn(1, 64).bfloat16()
    matrix, contrasts = second.weight.double() @ first.weight.double(), torch.eye(6).double().diff(dim=0)
    wanted = (contrasts @ matrix * x.double()).square().sum(1)
    found = contrasts @ avp_fx.transform(model)(x).covariance()[0].double() @ contrasts.T
    torch.testing.assert_close(found.diagonal(), wanted, rtol=0.1, atol=0)


@pytest.mark.parametrize("dtype", [F32, pytest.param(BF16, marks=slow)])
def test_a_mean_and_its_columns_share_a_product_while_the_rows_are_few(dtype):
    def forward(self, x):
        return self.layers(x * F.dropout(torch.ones_like(x), 0.5)).tanh()

    layers = nn.Sequential(nn.Linear(3, 256), nn.Linear(256, 256), nn.Linear(256, 256)).to(dtype)
    model, x = Function(forward, layers=layers), torch.randn(200, 3).to(dtype)
    nets = [avp_fx.transform(model, method="taylor", example_inputs=x[:rows]) for rows in (2, 200)]
    (stacked, few), (apart, many) = (watched(net, x[:7]) for net in nets)
    reads = [sum(x.data_ptr() == layers[1].weight.data_ptr() for x in seen.factors) for seen in (few, many)]
    assert reads == [1, 2]
    torch.testing.assert_close((stacked.mean, stacked.std), (apart.mean, apart.std), rtol=0.01, atol=1e-3)
