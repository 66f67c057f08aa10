"""Inside a larger compiled model, and exported."""

import subprocess
import sys

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import avp_fx
from tests.oracles import Function, mlp


def cnn():
    layers = [
        nn.Conv2d(2, 6, 3),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Conv2d(6, 6, 3, 2),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.AvgPool2d(2),
    ]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(6, 5))


def unet():
    def forward(self, x):
        skip = self.down(x).relu()
        low = F.interpolate(
            self.middle(F.dropout(F.max_pool2d(skip, 2), 0.2)).relu(), scale_factor=2, mode="bilinear"
        )
        return self.up(torch.cat([low, skip], 1))

    return Function(
        forward,
        down=nn.Conv2d(2, 4, 1),
        middle=nn.Conv2d(4, 4, 3, padding=1),
        up=nn.Conv2d(8, 3, 3, padding=1),
    )


def transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, activation="gelu")
    return Function(lambda self, x: self.head(self.layer(x).mean(1)), layer=layer, head=nn.Linear(16, 2))


MODELS = {
    "mlp": (lambda: mlp(4, 160, 160, 160, 1), (4,)),
    "few masks": (lambda: nn.Sequential(nn.Dropout(0.1), *mlp(9, 40, 2)), (9,)),
    "cnn": (cnn, (2, 12, 12)),
    "unet": (unet, (2, 16, 16)),
    "transformer": (transformer, (5, 16)),
}
each_model = pytest.mark.parametrize("name", MODELS)


def exported(name):
    """The program, an input with another batch size, and the eager result for that."""
    build, shape = MODELS[name]
    example, x = torch.randn(3, *shape), torch.randn(7, *shape)
    net = avp_fx.transform(build(), example_inputs=example)
    result = net(x).detach()
    return (
        torch.export.export(net, (example,), dynamic_shapes={"args": ({0: Dim.DYNAMIC},)}),
        x,
        (result.mean, result.var),
    )


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name != "unet")) for name in MODELS],
)
@pytest.mark.cpu
def test_export_and_onnx_give_the_eager_result(name, tmp_path):
    program, x, expected = exported(name)
    torch.export.save(program, tmp_path / "net.pt2")
    loaded = torch.export.load(tmp_path / "net.pt2").module()(x)
    torch.testing.assert_close((loaded["mean"], loaded["var"]), expected)
    torch.onnx.export(program, f=tmp_path / "net.onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    mean, var, *_ = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close((torch.tensor(mean), torch.tensor(var)), expected, atol=1e-5, rtol=1e-3)


@pytest.mark.slow
@each_model
def test_saved_files_run_without_the_library(name, tmp_path):
    program, x, expected = exported(name)
    torch.export.save(program, tmp_path / "net.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "aoti.pt2"))
    torch.save((x, expected), tmp_path / "data.pt")
    script = """
import sys; sys.modules["avp_fx"] = None
import torch
x, expected = torch.load("data.pt")
for run in (torch.export.load("net.pt2").module(), torch._inductor.aoti_load_package("aoti.pt2")):
    out = run(x)
    torch.testing.assert_close((out["mean"], out["var"]), expected, atol=1e-5, rtol=1e-3)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_export_needs_an_earlier_capture():
    with pytest.raises(avp_fx.CaptureError, match="example_inputs"):
        torch.export.export(avp_fx.transform(mlp(4, 8, 2)), (torch.randn(3, 4),))


@pytest.mark.slow
def test_inside_a_larger_compiled_model():
    def forward(self, x):
        result = self.net(x * 2)
        return result.mean + result.std, result.probs()

    torch.compiler.reset()
    model = mlp(4, 30, 30, 3, p=0.0)
    model[5].p = 0.2
    outer = Function(forward, net=avp_fx.transform(model))
    compiled = torch.compile(outer, fullgraph=True, backend="aot_eager")
    changes = [
        lambda: None,
        lambda: model[0].weight.data.mul_(2),
        lambda: setattr(model[5], "p", 0.5),
        lambda: model.__setitem__(4, nn.Tanh()),
    ]
    for rows, change in enumerate(changes, 3):
        change()
        x = torch.randn(min(rows, 4), 4)
        torch.testing.assert_close(compiled(x), outer(x))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert len(compiled(torch.randn(9, 4))[1]) == 9


@each_model
def test_no_tensor_is_made_on_the_wrong_device(name):
    build, shape = MODELS[name]
    net, x = avp_fx.transform(build()), torch.randn(2, *shape)
    with torch.device("meta"):
        result = net(x)
        assert result.probs().device == result.covariance().device == result.sample(2).device == x.device
