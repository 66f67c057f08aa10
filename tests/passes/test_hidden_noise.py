"""Noise behind hooks, wrappers and higher-order operators; and draws that are no noise."""

import copy
import functools
import random
from types import MethodType

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.checkpoint import checkpoint

import avp_fx
from tests.oracles import Function, assert_agrees, repeated

X = torch.tensor([[1.0, -2.0], [0.5, 3.0], [1.5, -1.0]])


class Each(nn.ModuleList):
    def forward(self, x):
        return torch.stack([site(x) for site in self])


class Gated(nn.Module):
    def forward(self, x):
        return torch.dropout(x, 0.5, True) if self.training else x


def assert_moments(model, mean, var):
    """By all three entry points."""
    result = avp_fx.transform(model)(X)
    torch.testing.assert_close(
        (result.mean, result.var), (mean.expand_as(result.mean), var.expand_as(result.var))
    )
    view = avp_fx.stochastic(model)
    assert_agrees(result, repeated(lambda: view(X), 200))
    sampled = avp_fx.monte_carlo(model, 400)(X)
    torch.testing.assert_close((sampled.mean, sampled.var), (result.mean, result.var), atol=0.05, rtol=0.1)


class Owner:
    def __init__(self, model):
        self.model = model

    def hook(self, module, args, y):
        return F.dropout(y, 0.5, self.model.training)


def in_a_hook_that_reads_a_global(module, args, y):
    return F.dropout(y, 0.5) if WATCHED.training else y  # noqa: F821


def test_noise_in_hooks_and_wrapped_forwards(monkeypatch):
    model = Each([nn.Identity(), nn.Flatten(), *(nn.Identity() for _ in range(4)), Gated(), Gated(), Gated()])
    model.append(Function(lambda self, x: F.dropout(x, 0.5, self.child.training), child=nn.Tanh()))
    model.append(Function(lambda self, x: self.steps[0](x), gated=(gated := Gated()), steps=[gated]))
    model[0].register_forward_hook(lambda module, _, y: F.dropout(y, 0.5, module.training))
    model[1].register_forward_pre_hook(lambda module, args: F.dropout(args[0], 0.5 * module.training))
    model[2].register_forward_hook(lambda _, __, y: F.dropout(y, 0.5) if model[2].training else y)
    model[3].register_forward_hook(Owner(model).hook)
    monkeypatch.setitem(globals(), "WATCHED", model)
    model[4].register_forward_hook(in_a_hook_that_reads_a_global)
    model[5].forward = MethodType(Gated.forward, model[5])
    model[6]._old_forward = model[6].forward
    model[6].forward = functools.partial(lambda module, *args: module._old_forward(*args), model[6])
    old = model[7].forward
    model[7].forward = lambda x: old(x)
    model[8].forward = torch.no_grad()(model[8].forward)
    assert_moments(model.eval(), X, X.square())
    assert not any(module.training for module in model.modules())
    torch.testing.assert_close(avp_fx.transform(model).freeze()(X).var, X.square().expand(11, 3, 2))


def test_noise_in_a_global_hook():
    model = Each([nn.Identity(), nn.Identity()]).eval()

    def hook(module, _, y):
        return F.dropout(y, 0.5, module.training) if module is model[0] else None

    with register_module_forward_hook(hook):
        assert_moments(model, X, torch.stack([X.square(), 0 * X]))
        assert torch.equal(model(X)[0], X)


def test_a_hook_on_batch_norm_leaves_its_statistics_alone():
    model = nn.BatchNorm1d(2, eps=1e-12).eval()
    model.register_forward_hook(lambda module, _, y: F.dropout(y, 0.5, module.training))
    assert_moments(model, X, X.square())


def test_dropout_that_is_off_in_any_mode_is_not_forced_on():
    def forward(self, x):
        y = F.dropout(x, 0.5, self.training)
        y = F.dropout(y, 0.3, training=False)
        return (y, y) if self.training else y

    assert_moments(Function(forward).eval(), X, X.square())


def keeps_in_a_global(module, args, y):
    global KEPT
    KEPT = F.dropout(y, 0.5, WATCHED.training)  # noqa: F821


def test_select_reads_what_hooks_keep(monkeypatch):
    class Recorder(Owner):
        def hook(self, module, args, y):
            self.kept = super().hook(module, args, y)

    model = nn.Sequential(nn.Identity(), nn.Dropout(0.1)).eval()
    monkeypatch.setitem(globals(), "WATCHED", model)
    model[0].register_forward_hook((recorder := Recorder(model)).hook)
    model[0].register_forward_hook(keeps_in_a_global)
    avp_fx.stochastic(model)(X)
    assert recorder.kept.shape == X.shape
    torch.testing.assert_close(
        avp_fx.transform(model, select=lambda _: recorder.kept + KEPT)(X).var, 2 * X.square()
    )


def test_functional_rrelu():
    slopes = (F.rrelu, torch.rrelu, lambda x, *rest: F.rrelu_(x.clone(), *rest))
    model = Each(Function(lambda self, x, f=f: f(x, 0.0, 1.0, self.training)) for f in slopes)
    assert_moments(model.eval(), F.leaky_relu(X, 0.5), X.clamp_max(0).square() / 12)


def test_noise_in_regions():
    def region(context):
        def forward(self, x):
            with context():
                return F.dropout(x, 0.5, self.training)

        return Function(forward)

    model = Each([region(torch.no_grad), region(torch.enable_grad), region(lambda: torch.autocast("cpu"))])
    for reentrant in (False, True):
        model.append(Function(lambda self, x, r=reentrant: checkpoint(self.f, x, use_reentrant=r), f=Gated()))
    with pytest.warns(UserWarning, match="requires_grad"):
        assert_moments(model.eval(), X, X.square())


def test_noise_in_the_branch_that_the_first_call_does_not_take():
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: x * 2, lambda x: self.gated(x) * 1, (x,))

    model = Function(forward, gated=Gated()).eval()
    net, sampler = avp_fx.transform(model), avp_fx.monte_carlo(model, 400)
    for x, mean, var in ((X, 2 * X, 0 * X), (-X, -X, X.square())):
        torch.testing.assert_close((net(x).mean, net(x).var), (mean, var))
        torch.testing.assert_close(sampler(x).var, var, atol=0.05, rtol=0.1)


def test_noise_in_a_loop_operator_is_refused():
    def forward(self, x):
        def body(count, x):
            return count + 1, F.dropout(x, 0.5, self.training) * 1

        return torch.while_loop(lambda count, x: count < 2, body, (torch.tensor(0), x))[1] + F.dropout(
            x, 0.01
        )

    with pytest.raises(avp_fx.CaptureError, match=r"inside while_loop.*test_hidden_noise"):
        avp_fx.transform(Function(forward).eval())(X)


def seeded():
    return torch.Generator().manual_seed(1)


@pytest.mark.cpu
def test_a_seeded_draw_is_a_constant_and_an_advancing_generator_is_noise():
    def forward(self, x):
        generator = self.reseeded.manual_seed(2)
        with torch.random.fork_rng():
            torch.manual_seed(3)
            shift = torch.rand(2)
        mixed = x @ torch.randn(2, 2, generator=seeded()) + torch.empty_like(x).normal_(generator=generator)
        mixed = mixed[:, torch.randperm(2, generator=generator)] + shift
        return mixed + self.scale * torch.randn(x.shape, generator=self.advancing)

    model = Function(forward, reseeded=torch.Generator(), advancing=seeded(), scale=0.0)
    mean, fewer, model.scale = model(X), model(X[:2]), 0.5
    state = model.advancing.get_state()
    net = avp_fx.transform(model, example_inputs=X)
    assert not torch.equal(*(net.cache.latest.state.captured.sample([X])[0] for _ in range(2)))
    assert torch.equal(state, model.advancing.get_state())
    assert_moments(model, mean, torch.tensor(0.25))
    torch.testing.assert_close(net(X[:2]).mean, fewer)


REFUSED = {
    "seeds PyTorch's generator": lambda _, x: (torch.manual_seed(0), F.dropout(x))[1],
    "takes a tensor": lambda _, x: F.dropout(x) * torch.bernoulli(x.sigmoid(), generator=seeded()),
    "NumPy's": lambda _, x: F.dropout(x) + torch.from_numpy(np.random.default_rng().normal(size=2)),
    "Python's": lambda _, x, stream=random.Random(0): F.dropout(x) * stream.random(),  # noqa: B008
}


@pytest.mark.parametrize("cause", REFUSED)
@pytest.mark.cpu
def test_generators_that_no_graph_can_hold_are_refused(cause):
    with pytest.raises(avp_fx.CaptureError, match=cause):
        avp_fx.transform(Function(REFUSED[cause]))(X)


def test_a_sample_of_the_users_code_changes_nothing():
    def forward(self, x):
        self.count += 1
        return F.dropout(x.mul_(2))

    model, x = Function(forward), X.clone()
    model.register_buffer("count", torch.zeros(()))
    before = copy.deepcopy((model.count, x))
    avp_fx.transform(model, example_inputs=x).cache.latest.state.captured.sample([x])
    torch.testing.assert_close((model.count, x), before)


@torch.library.custom_op("avp_tests::noisy", mutates_args=())
def noisy_operator(x: torch.Tensor) -> torch.Tensor:
    return F.dropout(x)


noisy_operator.register_fake(torch.empty_like)


def test_noise_inside_a_custom_operator_is_found_and_refused():
    model = Function(lambda self, x: F.dropout(noisy_operator(x) if self.training else x, 1e-9)).eval()
    assert not torch.allclose(avp_fx.stochastic(model)(X), X)
    with pytest.raises(avp_fx.CaptureError, match=r"avp_tests.noisy.*draws noise inside"):
        avp_fx.transform(model)(X)
