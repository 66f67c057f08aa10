"""Ways in which noise hides, or train mode does more than add it."""

import random
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import avp_fx
from tests.oracles import Function, assert_agrees, assert_close_on_average, mlp, noisy, repeated, tiled


class AlwaysOn(nn.Dropout):
    def forward(self, x):
        return F.dropout(x, self.p, True)


def under_no_grad(self, x):
    with torch.no_grad():
        return self.drop(x)


HIDDEN = {
    "a subclass of Dropout": AlwaysOn(0.5),
    "a Dropout built in forward": Function(lambda _, x: nn.Dropout(0.5)(x)),
    "training=True": Function(lambda _, x: F.dropout(x, 0.5, training=True)),
    "training=self.training": Function(lambda self, x: F.dropout(x, 0.5, self.training)),
    "under if self.training": Function(lambda self, x: torch.dropout(x, 0.5, True) if self.training else x),
    "under no_grad": Function(under_no_grad, drop=nn.Dropout(0.5)),
    "in place after an in-place ReLU": nn.Sequential(
        nn.Identity(), nn.ReLU(inplace=True), nn.Dropout(0.5, inplace=True)
    ),
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", HIDDEN)
def test_dropout_is_found(name, training):
    x = torch.rand(3, 4)
    before = x.clone()
    result = avp_fx.transform(HIDDEN[name].train(training))(x)
    torch.testing.assert_close((result.mean, result.var, x), (before, before.square(), before))


def test_a_fused_encoder_layer_keeps_all_its_dropout():
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, 0.1, batch_first=True).eval(), torch.randn(2, 5, 16)
    net = avp_fx.transform(layer)
    with torch.no_grad():
        result = net(x)
    assert len(net.plan.sites) == 4
    assert_close_on_average(result, tiled(layer, x, count=2000), error=0.15, bias=0.06)


def test_batch_norm_uses_and_keeps_its_running_statistics():
    model = nn.Sequential(
        nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3), nn.Dropout(0.3), nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3)
    )
    x = torch.randn(4, 2, 4, 4) + 2
    model(x)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert_agrees(avp_fx.transform(model)(x), tiled(model, x, count=5000))
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert all(module.training for module in model.modules())


def test_a_train_only_head_stays_off_and_its_dropout_on():
    def forward(self, x):
        y = F.dropout(x, 0.5, self.training)
        return (y, 2 * y) if self.training else y

    net, x = avp_fx.transform(Function(forward).eval()), torch.randn(2, 3)
    torch.testing.assert_close(net(x).var, x.square())
    assert "Function stays in eval mode" in str(net.plan)


def test_ambiguous_train_mode_is_refused_and_can_be_settled():
    model = Function(lambda self, x: (x + torch.randn_like(x), x) if self.training else x).eval()
    with pytest.raises(avp_fx.CaptureError, match="modes="):
        avp_fx.transform(model)(torch.zeros(2, 3))
    result, _ = avp_fx.transform(avp_fx.stochastic(model, modes={Function: True}))(torch.zeros(2, 3))
    torch.testing.assert_close(result.var, torch.ones(2, 3))


def test_noise_from_python_is_refused():
    model = Function(lambda _, x: F.dropout(x, 0.5) * random.random())
    with pytest.raises(avp_fx.CaptureError, match="Python's or NumPy's"):
        avp_fx.transform(model)(torch.ones(2, 3))


def test_a_branch_on_the_batch_size_is_followed():
    net = avp_fx.transform(
        Function(lambda _, x: F.dropout(x, 0.5) * (2 if x.shape[0] == 1 else 3 if x.shape[0] > 4 else 1))
    )
    assert [float(net(torch.ones(n, 3)).var[0, 0]) for n in (2, 1, 3, 7, 2)] == pytest.approx([1, 4, 1, 9, 1])


@dataclass
class Pair:
    score: torch.Tensor
    label: torch.Tensor


def test_structures_and_keywords_are_kept():
    def forward(self, inputs, *, scale=1.0, mask=None):
        y = self.body(inputs["a"] + inputs["b"][0]) * scale
        return {"pair": Pair(y * mask, mask.long()), "fixed": [inputs["a"] * 2, None], "name": "x"}

    model, x, mask = Function(forward, body=mlp(3, 8, 2)), torch.randn(4, 3), torch.tensor([True, False])
    out = avp_fx.transform(model)({"a": x, "b": (x,)}, mask=mask, scale=2.0)
    sampler = noisy(model)
    assert_agrees(
        out["pair"].score, repeated(lambda: sampler({"a": x, "b": (x,)}, mask=mask, scale=2.0)["pair"].score)
    )
    assert torch.equal(out["pair"].label, mask.long())
    assert not out["fixed"][0].var.any() and out["fixed"][1] is None and out["name"] == "x"


def test_hooks_run():
    model, x = nn.Sequential(nn.Dropout(0.5), nn.Identity()), torch.ones(2, 3)
    net = avp_fx.transform(model)
    assert float(net(x).var[0, 0]) == pytest.approx(1)
    handle = model[1].register_forward_hook(lambda module, args, output: 3 * output)
    assert float(net(x).var[0, 0]) == pytest.approx(9)
    handle.remove()
    assert float(net(x).var[0, 0]) == pytest.approx(1)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "normed", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm, nn.utils.spectral_norm]
)
def test_reparametrised_weights_are_followed(normed):
    model, x = nn.Sequential(nn.Dropout(0.5), normed(nn.Linear(4, 3, bias=False))).eval(), torch.randn(2, 4)
    net = avp_fx.transform(model)
    for _ in range(2):
        weight = model[1](torch.eye(4))
        torch.testing.assert_close(net(x).var, x.square() @ weight.square())
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(0.3)


def test_stochastic_draws_one_sample_a_call():
    model, x = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.5)).eval(), torch.ones(4, 3)
    view = avp_fx.stochastic(model).eval()
    samples = repeated(lambda: view(x), 200)
    assert samples.unique().tolist() == pytest.approx([0, 2], abs=1e-4)
    assert not model[1].training


@pytest.mark.skipif(torch.__version__ < "2.14", reason="export refuses it")
def test_a_slice_whose_ends_are_in_a_buffer():
    def forward(self, x):
        dropped = F.dropout(x, 0.3)
        return dropped + dropped[:, self.start : self.start + 1]

    model, x = Function(forward), torch.randn(4, 6)
    model.register_buffer("start", torch.tensor(1))
    torch.testing.assert_close(avp_fx.transform(model, cov="diag")(x).mean, x + x[:, 1:2])


def test_a_capture_while_anomalies_are_detected():
    model, x = nn.Sequential(nn.Dropout(0.2), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(3, 4)
    with torch.autograd.set_detect_anomaly(True):
        found = avp_fx.transform(model)(x)
        assert torch.is_anomaly_enabled()
    torch.testing.assert_close(found.var, avp_fx.transform(model)(x).var)
