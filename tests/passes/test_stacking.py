"""One coin decides between two inputs, so the exact moments come from two runs of plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import avp_fx
from avp_fx.passes.analysis.recordable import is_recordable
from avp_fx.runtime.capturing_module import as_call
from tests.oracles import mlp


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.up, self.norm = nn.Conv2d(4, 4, 3), nn.ConvTranspose2d(4, 2, 2), nn.BatchNorm2d(4)
        self.lstm, self.gru = nn.LSTM(6, 3, batch_first=True, bidirectional=True), nn.GRU(6, 3)
        self.linear = nn.Linear(6, 6)
        self.norm.running_mean.normal_()

    def images(self, x, fixed):
        pooled, places = F.max_pool2d(x, 2, return_indices=True)
        return [
            self.up(self.norm(self.conv(x)).relu()),
            F.conv2d(fixed, x[:1, :, :3, :3]),
            F.max_unpool2d(pooled, places, 2),
            F.interpolate(F.group_norm(x, 2), scale_factor=2, mode="bilinear"),
            F.adaptive_avg_pool2d(F.pad(x, (1, 1, 1, 1), "reflect"), 3),
            F.avg_pool2d(x[0], 2),
            torch.cat([fixed, x], 1).contiguous(memory_format=torch.channels_last).flatten(1),
            F.scaled_dot_product_attention(x, fixed, x, is_causal=True),
            F.scaled_dot_product_attention(fixed, x, x, x[:, :1, :, :4]),
            F.scaled_dot_product_attention(x[0], x[0], fixed[0]),
            F.scaled_dot_product_attention(fixed[0], fixed[0], fixed[0], x[0, 0, :, :4]),
        ]

    def sequences(self, x, fixed):
        sequence, (hidden, memory) = self.lstm(x)
        return [
            *(sequence, hidden, memory, *self.gru(fixed[:1], x[:1, :, :3]), *self.gru(x[:1])),
            F.layer_norm(self.linear(x), [6]).softmax(1).cumsum(0),
            torch.addmm(self.linear.bias, x[0], self.linear.weight),
            *(x @ fixed.mT, fixed @ x[0].T, x @ fixed[0, 0], F.linear(fixed, x[0])),
            *(x[0, 0] * fixed, x.sum() * fixed, x.var(), x.amax((0, -1)), x.sort()[0], x.chunk(2, 2)[1]),
            *(x.permute(2, 0, -2), x[0].expand(2, -1, -1), torch.stack([x, fixed], -1), x[:, [2, 0]]),
            *(fixed.select_scatter(x[0], 0, 1), x.slice_scatter(x[:, :2] * 2, 1, 0, 2)),
            *torch.lstm_cell(x[0], [x[0, :, :3]] * 2, self.lstm.weight_ih_l0, self.lstm.weight_hh_l0),
            F.bilinear(fixed, x, torch.stack([self.linear.weight, self.linear.weight.T])),
            torch.where(x > 0, fixed, x) + torch.ones_like(x),
        ]

    def both(self, x, fixed):
        return [*self.images(x, fixed), *self.sequences(x[:, 0], fixed[:, 0])]

    def forward(self, first, second):
        kept = F.dropout(torch.ones(1), 0.5, self.training) / 2
        return self.both(first * kept + second * (1 - kept), second)


@torch.no_grad()
def test_each_sample_is_what_the_model_gives(monkeypatch):
    model = Layers().double().eval()
    sampler = avp_fx.monte_carlo(model, 6)
    for rows, chunk in ((3, 2**24), (2, 1)):
        monkeypatch.setattr("avp_fx.runtime.sampler.chunk_bytes", lambda _, chunk=chunk: chunk)
        first, second = torch.randn(2, rows, 4, 4, 6).double()
        outcomes = zip(model.both(first, second), model.both(second, second), strict=True)
        for found, (a, b) in zip(sampler(first, second), outcomes, strict=True):
            torch.testing.assert_close((found.mean, found.std), ((a + b) / 2, (a - b).abs() / 2))


@pytest.mark.parametrize("rate", [0.1, 2e-5])
def test_a_rate_is_kept_however_small(rate):
    sampler, x = avp_fx.monte_carlo(nn.Dropout(rate), 50), torch.ones(2000)
    found = torch.stack([sampler(x).var.mean() for _ in range(100)])
    assert abs(found.mean() - rate / (1 - rate)) < 4 * found.std() / 10 + 1e-3 * rate


def test_a_mask_is_stratified_across_chunks_and_layouts(monkeypatch):
    monkeypatch.setattr("avp_fx.runtime.sampler.chunk_bytes", lambda _: 3 * 4 * 120)
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    result = avp_fx.monte_carlo(nn.Dropout(0.25), 16)(x)
    torch.testing.assert_close((result.mean, result.var), (x, x.square() / 3))


class Kernels(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += not op.is_view and "view" not in str(op)
        return op(*args, **kwargs or {})


@torch.no_grad()
def test_a_mask_takes_two_kernels_and_the_moments_a_few():
    sampler, x = avp_fx.monte_carlo(mlp(4, 8, 8, 8, 2), 32), torch.randn(5, 4)
    sampler(x)
    with Kernels() as kernels:
        sampler(x)
    assert kernels.count <= 4 + 3 + 2 * 3 + 9


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="fake CUDA tensors need a CUDA build")
def test_independent_masks_on_cuda_take_the_fused_kernel():
    with FakeTensorMode(allow_non_fake_inputs=True):
        x = torch.empty(3, 4, device="cuda")
    sampler = avp_fx.monte_carlo(nn.Sequential(nn.Dropout(0.2), nn.Tanh()), 8, stratified=False)
    sampler.prepared(as_call((x,), {}))
    program = sampler.cache.latest
    assert program._graph.each.graph.find_nodes(op="call_function", target=torch.dropout)
    assert is_recordable(program._captured.module, x.device)
    (samples,) = program._graph.each(8, *program._graph.once(x))
    assert samples.is_cuda and samples.shape == (8, 3, 4)
