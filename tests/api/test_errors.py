import pytest
import torch
import torch.nn.functional as F
from torch import nn

import avp_fx
from tests.oracles import Function, mlp

X = torch.ones(2, 3)


@pytest.mark.parametrize(
    "model", [nn.Linear(3, 2), mlp(3, 4, 2, p=0.0), Function(lambda _, x: x + torch.zeros_like(F.dropout(x)))]
)
def test_no_noise_raises(model):
    with pytest.raises(avp_fx.NoNoiseError, match="add_dropout"):
        avp_fx.transform(model)(X)


class Ranks(nn.Module):
    def forward(self, x):
        best = x.argmax(-1)
        return best, x.topk(2).indices, x.round()


def test_unsupported_operators_are_listed_at_once_with_module_and_line():
    with pytest.raises(avp_fx.UnsupportedOpError) as caught:
        avp_fx.transform(Function(lambda self, x: self.ranks(F.dropout(x)), ranks=Ranks()))(X)
    for part in (
        "argmax",
        "topk",
        "round",
        "'ranks'",
        "test_errors.py",
        "best = x.argmax(-1)",
        "monte_carlo",
    ):
        assert part in str(caught.value)


def test_a_branch_on_data_names_its_line():
    def forward(_, x):
        return F.dropout(x) if x.sum() > 0 else x

    with pytest.raises(avp_fx.CaptureError, match=r"(?s)branches.*x\.sum\(\) > 0"):
        avp_fx.transform(Function(forward))(X)


@pytest.mark.parametrize(
    "options",
    [
        {"cov": "dense"},
        {"rank": 0},
        {"rank": 1.5},
        {"cov": "full", "rank": 2},
        {"method": "exact"},
        {"rates": {"*": 2}},
        {"compile": "yes"},
    ],
)
def test_bad_options_raise_at_once(options):
    with pytest.raises(avp_fx.OptionError):
        avp_fx.transform(mlp(3, 4, 2), **options)


def test_a_rate_for_no_site_raises():
    with pytest.raises(avp_fx.OptionError, match="match no noise site"):
        avp_fx.transform(mlp(3, 4, 2), rates={"encoder.*": 0.1})(X)


@pytest.mark.parametrize("var", [-1.0, torch.ones(4), float("nan")])
def test_a_bad_input_variance_raises(var):
    with pytest.raises(avp_fx.OptionError):
        avp_fx.Moments(X, var)


def test_a_wrong_shape_raises_the_models_own_error_and_leaves_the_module_working():
    net = avp_fx.transform(mlp(3, 4, 2))
    before = net(X)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        net(torch.ones(2, 5))
    torch.testing.assert_close(net(X).var, before.var)


@pytest.mark.filterwarnings("ignore")
def test_scripted_and_quantised_models_are_refused():
    with pytest.raises(avp_fx.CaptureError, match="TorchScript"):
        avp_fx.transform(torch.jit.script(mlp(3, 4, 2)))
    with pytest.raises(avp_fx.CaptureError, match="quantised"):
        avp_fx.transform(torch.ao.quantization.quantize_dynamic(mlp(3, 4, 2)))


def test_a_plan_that_cannot_fit_is_refused_with_its_size():
    model = nn.Sequential(nn.Dropout(), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3))
    with pytest.raises(avp_fx.PlanTooLargeError, match=r"GiB.*lowrank"):
        avp_fx.transform(model, cov="full")(torch.ones(1, 8, 512, 512))


def test_there_is_no_plan_before_a_call():
    with pytest.raises(avp_fx.AvpError, match="example_inputs"):
        print(avp_fx.transform(mlp(3, 4, 2)).plan)
