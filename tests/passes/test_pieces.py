"""A graph in pieces is held against the function that it was traced from, and against itself run whole."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import avp_fx
from avp_fx.core import probes
from avp_fx.passes.analysis import memory
from avp_fx.passes.lower.kernels import free_layouts
from avp_fx.passes.lower.pieces import in_pieces
from avp_fx.runtime import runner
from benchmarks.measuring import peak_bytes


def resized(x, **how):
    image = x.reshape(1, 21, 10, 3).permute(0, 3, 1, 2).exp().sin()
    return F.interpolate(image, mode="bilinear", **how).cos()


CHAINS = {
    "three times the size": lambda x, w: resized(x, scale_factor=3.0),
    "twice the height": lambda x, w: resized(x, size=(42, 13)),
    "an uneven size": lambda x, w: resized(x, size=(50, 20)),
    "nearly twice the size": lambda x, w: resized(x, scale_factor=2.04),
    "aligned corners": lambda x, w: resized(x, scale_factor=2.0, align_corners=True),
    "sum": lambda x, w: (x * x[:1]).square().sum(0),
    "mean": lambda x, w: (x.exp() - x.exp().mean((0, 2), keepdim=True)).tanh(),
    "inner sum": lambda x, w: (x.exp().sum(1) * 2).select(2, -1).t().contiguous(),
    "count": lambda x, w: (x.exp() > 1).sum(0),
    "merged axes": lambda x, w: (x.exp().reshape(21, 30).sin().reshape(-1, 5) @ w).reshape(7, -1).cos(),
    "split axis": lambda x, w: x.view(14, 45).exp().sin().view(7, 2, 45).squeeze(0)[None] * 2,
    "cat along": lambda x, w: torch.cat([x.exp()[2:], x[:2], x.sin()[:3]]).cos(),
    "cat across": lambda x, w: torch.cat([x.exp(), x], -1).cos()[..., 1::2].sin(),
    "pad": lambda x, w: F.pad(F.pad(x.exp(), [0, 0, 0, 0, 0, 0, 0, 4]) + 1, [1, 2]).sin(),
    "pad in front": lambda x, w: F.pad(x.exp() * 2, [0, 0, 0, 0, 0, 0, 2, 1], value=3.0).sin(),
    "maps": lambda x, w: F.avg_pool2d(F.conv2d(x.exp(), x[:4, :, :2, :2]), 2).sin(),
    "another layout": lambda x, w: x.exp().permute(2, 0, 3, 1).sin() + x.transpose(0, 2)[:, :1, :1, :3],
    "across pieces": lambda x, w: x.exp().sin().cumsum(0).cos().exp().flip(0) * x.sin().new_zeros(()).exp(),
    "with itself": lambda x, w: ((y := x.exp().sin().flatten(1)) @ y.t()).sin(),
    "gather": lambda x, w: x.exp().gather(2, x.argsort(2)).gather(0, x.argsort(0)).sin(),
}


@pytest.mark.parametrize("name", CHAINS)
def test_pieces_of_any_size_give_the_function(name):
    inputs = torch.randn(7, 3, 6, 5, dtype=torch.float64), torch.randn(5, 5, dtype=torch.float64)
    module = make_fx(CHAINS[name], tracing_mode="fake")(*inputs)
    free_layouts(module.graph)
    found = [cut for chunk in (1, 600, 2200, 4400) if (cut := in_pieces(module, {}, chunk))]
    assert found
    for cut in found:
        torch.testing.assert_close(cut(*inputs), CHAINS[name](*inputs))


def test_a_sum_of_many_short_floats_is_rounded_once():
    x = torch.ones(1024, 2, dtype=torch.bfloat16)
    cut = in_pieces(make_fx(lambda x: (x * 1).sum(0), tracing_mode="fake")(x), {}, 1)
    torch.testing.assert_close(cut(x), torch.full((2,), 1024, dtype=torch.bfloat16))


class UNet(nn.Module):
    def __init__(self, drop, pools=False):
        super().__init__()
        self.first, self.down, self.up, self.head = (
            nn.Conv2d(*widths, 3, padding=1) for widths in ((2, 8), (8, 8), (16, 8), (8, 3))
        )
        self.drop, self.pools = drop, pools

    def forward(self, x):
        skip = self.drop(self.first(x).relu())
        x = F.interpolate(self.down(F.avg_pool2d(skip, 2)).relu(), scale_factor=2, mode="bilinear")
        x = self.head(self.up(torch.cat([x, skip], 1)).relu())
        return x.mean((2, 3)) if self.pools else x


@pytest.fixture
def cuts(monkeypatch):
    """The graphs that calls are rewritten to, once `chunk_bytes` is small."""
    made = []
    monkeypatch.setattr(runner, "in_pieces", lambda *args: made.append(in_pieces(*args)) or made[-1])
    return made


def run_of(net, x, compiles=False):
    state = net.cache.latest.state
    run = runner.Runner(state, compiles).for_sizes(state.captured.symbols([x]))
    return lambda: run(*state.captured.weights(), x)


@pytest.mark.parametrize(
    ("estimator", "drop", "rows"),
    [("sketch", nn.Dropout, 1), ("exact columns", nn.Dropout2d, 1), ("sweeps", nn.Dropout, 2)],
)
def test_a_large_row_gives_the_same_in_pieces(estimator, drop, rows, cuts, monkeypatch):
    model, x = (
        UNet(drop(0.3), pools=estimator == "sweeps").double().eval(),
        torch.randn(rows, 2, 44, 36).double(),
    )
    net = avp_fx.transform(model, verify=False, example_inputs=x)
    assert estimator in {used.name for used in net.cache.latest.state.decision.design.estimators}
    whole = run_of(net, x)
    assert not cuts
    monkeypatch.setattr(runner, "chunk_bytes", lambda _: 2**16)
    lean = run_of(net, x)
    assert cuts[0] is not None
    with torch.no_grad():
        torch.testing.assert_close(lean(), whole())
        assert all(result.is_contiguous() for result in lean())
        assert peak_bytes(lean) < peak_bytes(whole)
    gradients = [torch.autograd.grad(run()[1].sum(), model.down.weight) for run in (lean, whole)]
    torch.testing.assert_close(*gradients)


@pytest.mark.cpu
def test_what_fits_only_in_pieces_is_not_refused(cuts, monkeypatch):
    model, x = UNet(nn.Dropout(0.3)).eval(), torch.randn(1, 2, 64, 64)
    monkeypatch.setattr(probes, "_remembered", {})
    monkeypatch.setattr("avp_fx.passes.lower.fold._MOST_PROBE_BYTES", 0)
    net = avp_fx.transform(model, rank=32, verify=False, example_inputs=x)
    with torch.no_grad():
        free = 0.95 * memory.Footprint(net.cache.latest.state.module.graph.nodes).at({})[0]
        expected = run_of(net, x)()
    monkeypatch.setattr(runner, "chunk_bytes", lambda _: 2**17)
    for module in (runner, memory):
        monkeypatch.setattr(module, "SMALL", 0)
        monkeypatch.setattr(module, "free_memory", lambda _: (free, "here"))
    run = run_of(net, x, compiles=True)
    with torch.no_grad():
        torch.testing.assert_close(run()[:2], expected[:2], rtol=0.03, atol=1e-3)
        assert peak_bytes(run) < free
    with pytest.raises(avp_fx.PlanTooLargeError, match="no_grad"):
        run()


def test_large_probes_are_the_same_in_slabs_and_few_are_remembered(monkeypatch):
    monkeypatch.setattr(probes, "_SLAB", 70)
    monkeypatch.setattr(probes, "_MOST_REMEMBERED_BYTES", 1000)
    monkeypatch.setattr(probes, "_remembered", {})
    for sizes in ([7, 5, 6], [301], [9, 31], [3, 200], [7, 5, 6]):
        settings = sizes, 8, 3, torch.device("cpu")
        assert torch.equal(probes.COLUMNS(*settings), probes.signed_columns(*settings))
        assert sum(x.nbytes for x in probes._remembered.values()) <= 1000
