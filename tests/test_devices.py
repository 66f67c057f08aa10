"""What a GPU needs, as far as it can be shown without one."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from avp_fx.core import constants, devices
from avp_fx.core.free_memory import free_memory
from avp_fx.passes.capture import fused
from avp_fx.results.result import Link
from tests.fake_gpu import Watched, faults, lowered, on_the_gpu
from tests.oracles import Function, mlp
from tests.results.test_reads import RESULTS, reads

with_fake_cuda = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build")


def dropped(function, **layers):
    return Function(function, drop=nn.Dropout(), **layers)


def cells():
    def forward(self, x):
        return self.gru(self.drop(self.lstm(x)[0] + self.gru(x)))

    return dropped(forward, lstm=nn.LSTMCell(4, 4), gru=nn.GRUCell(4, 4))


def warped(self, x):
    grid = F.affine_grid(x[:, 0, :2, :3], x.shape, align_corners=True)
    return F.grid_sample(self.drop(F.grid_sample(x, grid, align_corners=True)), grid, align_corners=True)


def recurrent(kind):
    return dropped(lambda self, x: self.rnn(x)[0][:, -1], rnn=kind(4, 4, 2, dropout=0.1, batch_first=True))


def norms():
    layers = nn.BatchNorm2d(2), nn.InstanceNorm2d(2, affine=True), nn.GroupNorm(1, 2), nn.RMSNorm(4)
    return nn.Sequential(*layers, nn.Dropout2d(), nn.Conv2d(2, 2, 3, padding=1), *layers)


MODELS = {
    "cells": (cells, (3, 4)),
    "grid_sample": (lambda: dropped(warped), (2, 2, 4, 4)),
    "softmax": (lambda: nn.Sequential(mlp(4, 8, 3), nn.Softmax(-1)), (3, 4)),
    "lstm": (lambda: recurrent(nn.LSTM), (2, 3, 4)),
    "gru": (lambda: recurrent(nn.GRU), (2, 3, 4)),
    "norms": (norms, (2, 2, 4, 4)),
    "encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (2, 3, 8)),
    "wide head": (lambda: mlp(4, 64, 64, 5000), (2, 3, 4)),
}


@with_fake_cuda
@pytest.mark.cpu
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (place > 2)) for place, name in enumerate(MODELS)]
)
def test_a_model_is_lowered_for_a_gpu(name):
    build, shape = MODELS[name]
    with on_the_gpu():
        model, x = build().eval(), torch.randn(shape)
    assert not faults(lowered(model, x))


def test_what_is_spelled_out_is_what_pytorch_computes():
    x, image, grid = torch.randn(3, 4), torch.randn(2, 2, 4, 4), torch.randn(2, 3, 3, 2)
    for function, *args in (
        (torch.gru_cell, x, x.cos(), *nn.GRUCell(4, 4).parameters()),
        (torch.lstm_cell, x, (x.cos(), x.sin()), *nn.LSTMCell(4, 4, bias=False).parameters()),
        (F.grid_sample, image, grid, "bicubic", "border", True),
        (F.grid_sample, image, grid, "nearest", "reflection", False),
        (torch.grid_sampler, image[:, None], torch.randn(2, 1, 3, 3, 3), 0, 0, True),
    ):
        spelled = fused.unfused(function, [args[0].to("meta")], {})
        assert spelled is not function
        torch.testing.assert_close(spelled(*args), function(*args))


@pytest.mark.parametrize(("build", "dim"), RESULTS.values(), ids=RESULTS)
def test_a_read_neither_waits_nor_copies_from_the_host(build, dim, monkeypatch):
    result = build().to("meta")
    # As for a tensor on a real device, but nothing is remembered of the result.
    monkeypatch.setattr(constants, "has_values", lambda _: True)
    monkeypatch.setattr(torch.Tensor, "new_tensor", None)
    reads(result, dim)
    with Watched() as watched:
        reads(result, dim)
        result.marked(Link("sigmoid")).interval()
    assert not watched.faults


def test_float64_is_made_only_on_the_cpu():
    """Apple's GPUs have none. These files work on tensors that they have moved to the CPU, or made there."""
    on_the_cpu = {"devices.py", "constants.py", "probes.py", "masks.py", "discrepancy.py", "trial.py"}
    on_the_cpu.add("leading.py")  # which has another way for Apple's GPU
    root = Path(__file__).parents[1]
    for path in (*root.glob("avp_fx/*/**/*.py"), *root.glob("passes/**/*.py")):
        lines = [] if path.name in on_the_cpu else path.read_text("utf-8").splitlines()
        made = [x for x in lines if re.search(r"\.double\(|(dtype=|to\()torch\.(float64|double)", x)]
        assert not [x for x in made if "cpu" not in x], path
    with pytest.raises(NotImplementedError, match="meta"):
        devices.precise(torch.ones(1, device="meta"))


def test_apples_gpu_has_its_recommended_memory(monkeypatch):
    for name, value in {"recommended_max_memory": 80, "current_allocated_memory": 30}.items():
        monkeypatch.setattr(torch.mps, name, lambda value=value: value)
    assert free_memory(torch.device("mps"))[0] == 50
