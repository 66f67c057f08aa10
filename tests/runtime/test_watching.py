"""Whatever a capture read is followed, and what it did not read costs no new capture."""

import functools
import operator
import os
import sys
import threading
from collections import OrderedDict, UserDict
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType, ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import avp_fx
from avp_fx.core.keywords import select_keywords
from avp_fx.passes.capture.eager import on_copies
from avp_fx.passes.capture.observing import Rehearsal
from avp_fx.runtime.watching import Watch
from tests.oracles import Function

X = torch.tensor([[1.0, -2.0], [0.5, 3.0], [1.5, -1.0]])
GAIN = 1.0


def helper():
    return GAIN


@dataclass(slots=True)
class Slotted:
    gain: float = 1.0


class Attributes(dict):
    __getattr__ = dict.__getitem__


def scaled(gain, **attributes):
    return Function(lambda self, x: x * gain(self), **attributes)


def attribute(value, read, change):
    model = scaled(lambda self: read(self.held), held=value)
    return model, lambda _: change(value)


def replaced(value, read, new):
    model = scaled(lambda self: read(self.held), held=value)
    return model, lambda _: setattr(model, "held", new)


def closure():
    gain = 1.0

    def change(_):
        nonlocal gain
        gain = 2.0

    model = nn.Identity()
    model.register_forward_hook(lambda _, __, y: y * gain)
    return model, change


def default():
    def gain(_, value=1.0):
        return value

    return scaled(gain), lambda _: setattr(gain, "__defaults__", (2.0,))


def function_attribute():
    def gain(_):
        return gain.value

    gain.value = 1.0
    return scaled(gain), lambda _: setattr(gain, "value", 2.0)


def of_a_class(name, value):
    class Base(nn.Module):
        gain = 1.0

        def forward(self, x):
            return self.step(x)

        @torch.no_grad()
        def step(self, x):
            return x * self.gain

    class Model(Base):
        pass

    return Model(), lambda _: setattr(Base if name == "step" else Model, name, value)


def computed_name():
    model = Function(lambda self, x: x * getattr(self, f"stage{x.ndim}").gain, stage2=Slotted())
    return model, lambda _: setattr(model.stage2, "gain", 2.0)


def hooks_replaced():
    model = nn.Identity()
    model.register_forward_hook(lambda _, __, y: 2 * y)
    return model, lambda _: setattr(model, "_forward_hooks", OrderedDict())


def outside_module():
    outside = nn.Sequential(nn.LeakyReLU(0.1))
    return Function(lambda _, x: outside(x)), lambda _: setattr(outside[0], "negative_slope", 0.5)


def matched(by_position):
    def gain(self):
        match self.held:
            case Slotted(value) if by_position:
                return value

    def by_keyword(self):
        match self.held:
            case SimpleNamespace(factor=value):
                return value

    held = Slotted() if by_position else SimpleNamespace(factor=1.0)
    model = scaled(gain if by_position else by_keyword, held=held)
    return model, lambda _: setattr(held, "gain" if by_position else "factor", 2.0)


def imported():
    settings = sys.modules["watched_settings"] = ModuleType("watched_settings")
    settings.FACTOR = 1.0

    def gain(_):
        from watched_settings import FACTOR

        return FACTOR

    return scaled(gain), lambda _: setattr(settings, "FACTOR", 2.0)


def viewed(view, read):
    table = {"a": 1.0}
    return attribute(view(table), read, lambda _: table.update(a=2.0))


def by_getter():
    held, get = SimpleNamespace(factor=1.0), operator.attrgetter("factor")
    return scaled(lambda _: get(held)), lambda _: setattr(held, "factor", 2.0)


def environment(key="watched_gain"):
    return scaled(lambda _: float(os.getenv(key, "1"))), lambda patch: patch.setenv(key, "2")


def changed_by(model, change):
    return model, lambda _: change(model)


def counted_choice():
    def forward(self, x):
        self.calls += 1
        return self.heads[self.calls > 5](x)

    model = Function(forward, calls=0, heads=nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)]))
    return model, lambda _: [model(X) for _ in range(6)]


def tied_anew():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
    spare, model[1].weight = model[1].weight, model[0].weight

    def change(_):
        model[1].weight, model[2].weight = spare, model[0].weight

    return model, change


CHANGES = {
    "a pattern by position": lambda: matched(True),
    "a pattern by keyword": lambda: matched(False),
    "an import": imported,
    "a proxy": lambda: viewed(MappingProxyType, lambda x: x["a"]),
    "a view": lambda: viewed(dict.values, sum),
    "an attrgetter": by_getter,
    "a thread's own": lambda: attribute(
        threading.local(), lambda x: getattr(x, "gain", 1.0), lambda x: setattr(x, "gain", 2.0)
    ),
    "the environment": environment,
    "globals()": lambda: (scaled(lambda _: globals()["GAIN"]), lambda x: x.setitem(globals(), "GAIN", 2.0)),
    "a new class": lambda: changed_by(nn.Tanh(), lambda x: setattr(x, "__class__", nn.Sigmoid)),
    "requires_grad": lambda: changed_by(
        scaled(lambda self: 1 + self.w.requires_grad, w=nn.Parameter(X)), lambda x: x.requires_grad_(False)
    ),
    "a counter that chooses a head": counted_choice,
    "other ties": tied_anew,
    "nested containers": lambda: attribute(
        [{"a": [1.0]}], lambda x: x[0]["a"][0], lambda x: x[0]["a"].insert(0, 2)
    ),
    "a new key": lambda: attribute({}, lambda x: x.get("gain", 1.0), lambda x: x.update(gain=2.0)),
    "a UserDict": lambda: attribute(UserDict(a=1.0), lambda x: x["a"], lambda x: x.update(a=2.0)),
    "a dict of attributes": lambda: attribute(Attributes(a=1.0), lambda x: x.a, lambda x: x.update(a=2.0)),
    "slots": lambda: attribute(Slotted(), lambda x: x.gain, lambda x: setattr(x, "gain", 2.0)),
    "a new attribute": lambda: attribute(
        SimpleNamespace(), lambda x: getattr(x, "gain", 1.0), lambda x: setattr(x, "gain", 2.0)
    ),
    "an array in place": lambda: attribute(np.ones(2), lambda x: x[0], lambda x: x.fill(2)),
    "a number in a tensor": lambda: attribute(
        [torch.ones(())], lambda x: x[0].item(), lambda x: x[0].data.add_(1)
    ),
    "a partial": lambda: attribute(
        functools.partial(round, 1.25, ndigits=0), lambda x: x(), lambda x: x.keywords.update(ndigits=1)
    ),
    "a config replaced": lambda: replaced(SimpleNamespace(a=1.0), lambda x: x.a, SimpleNamespace(a=2.0)),
    "None replaced": lambda: replaced(None, lambda x: 1.0 if x is None else x, torch.full((2,), 2.0)),
    "a closure": closure,
    "a default": default,
    "a function's attribute": function_attribute,
    "a helper's global": lambda: (
        scaled(lambda _: helper()),
        lambda patch: patch.setitem(globals(), "GAIN", 2.0),
    ),
    "a helper": lambda: (
        scaled(lambda _: helper()),
        lambda patch: patch.setitem(globals(), "helper", lambda: 2),
    ),
    "a class attribute": lambda: of_a_class("gain", 2.0),
    "a method": lambda: of_a_class("step", lambda self, x: 2 * x),
    "an override": lambda: of_a_class("forward", lambda self, x: 2 * x),
    "a layer's class": lambda: (nn.Tanh(), lambda patch: patch.setattr(nn.Tanh, "forward", lambda _, x: x)),
    "a patched function": lambda: (nn.ReLU(), lambda patch: patch.setattr(F, "relu", lambda x, inplace: x)),
    "a computed name": computed_name,
    "the table of hooks": hooks_replaced,
    "a module outside": outside_module,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_noticed(name, monkeypatch):
    model, change = CHANGES[name]()
    rehearsal = Rehearsal(model, (), on_copies((X,), {}))
    watch, before = Watch(rehearsal, rehearsal.observed()), model(X)
    assert not watch.changed()
    change(monkeypatch)
    assert not torch.equal(model(X), before)
    assert watch.changed()


@pytest.mark.parametrize("frozen", [False, True])
def test_a_tensor_that_select_reads_is_followed(frozen):
    weights = torch.ones(2)
    net = avp_fx.transform(nn.Dropout(0.5), select=lambda y: y @ weights)
    net = net.freeze() if frozen else net
    net(X)
    plan = net.plan
    weights.mul_(2)
    torch.testing.assert_close(net(X).mean, X @ weights)
    assert frozen or net.plan is plan
    weights = torch.tensor([1.0, 0.0])
    torch.testing.assert_close(net(X).var, X[:, 0].square())


def test_a_module_whose_file_is_a_path(monkeypatch):
    monkeypatch.setitem(globals(), "__file__", Path(__file__))
    this = sys.modules[__name__]
    rehearsal = Rehearsal(
        scaled(lambda self: self.held.gain * this.GAIN, held=Slotted()), (), on_copies((X,), {})
    )
    assert not Watch(rehearsal, rehearsal.observed()).changed()


def test_rates_that_change_in_place():
    net = avp_fx.transform(nn.Sequential(nn.Dropout(0.1)), rates={"0": 0.2}, example_inputs=X)
    net.rates["0"] = 0.5
    torch.testing.assert_close(net(X).var, X.square())


def test_a_trainable_tensor_outside_the_model_gets_its_gradient():
    weights = nn.Parameter(torch.tensor([2.0, -1.0]))
    net = avp_fx.transform(nn.Dropout(0.5), select=lambda y: y @ weights)
    net(X).var.sum().backward()
    torch.testing.assert_close(weights.grad, 2 * weights.detach() * X.square().sum(0))
    assert not net.freeze()(X).var.requires_grad


@pytest.mark.parametrize("draw", [torch.randn_like, F.dropout])
def test_a_draw_that_the_model_keeps_is_no_noise(draw):
    def forward(self, x):
        self.kept = draw(torch.ones(2)) if self.kept is None else self.kept
        return F.dropout(x + self.kept)

    model = Function(forward, kept=None)
    with pytest.raises(avp_fx.CaptureError, match="first call only"):
        avp_fx.transform(model)(X)
    model(X)
    torch.testing.assert_close(avp_fx.transform(model)(X).var, (X + model.kept).square())


def test_a_number_from_a_tensor_that_the_graph_holds_too():
    gains = torch.ones(2)
    net = avp_fx.transform(nn.Dropout(0.5), select=lambda y: y * gains * gains[0].item(), example_inputs=X)
    gains.mul_(2)
    torch.testing.assert_close(net(X).mean, 4 * X)


def test_a_frozen_module_has_settings_of_its_own():
    model = Function(lambda self, x: F.dropout(x, self.config.rates[0]), config=SimpleNamespace(rates=[0.5]))
    net = avp_fx.transform(model).freeze()
    model.config.rates[0] = 0.1
    torch.testing.assert_close(net(X).var, X.square())


def test_what_the_model_writes_costs_no_capture_until_it_matters():
    log, seen = [], {}

    def forward(self, x):
        self.calls = self.calls + 1
        self.last = self.inner(x)
        self.total = self.total + self.last.detach().sum()
        self.history.setdefault("sizes", []).append(len(log) * 0)
        return self.last * (1 if self.calls < 5 else 2)

    model = Function(forward, inner=nn.Dropout(0.5), calls=0, total=torch.zeros(()), history={}, rates=[0.5])
    model.inner.register_forward_hook(lambda _, __, y: (log.append(y), seen.update(last=y), None)[-1])
    model(X)
    net = avp_fx.transform(model, example_inputs=X)
    plan = net.plan
    for epoch in range(2):
        model.train(bool(epoch))(X)
        model.epoch, model.rates = epoch, [0.5]
        torch.testing.assert_close(net(X).mean, X)
        assert net.plan is plan
    model(X)
    torch.testing.assert_close(net(X).mean, 2 * X)


def test_stochastic_finds_noise_that_is_switched_on_later():
    settings = {"noisy": False}
    view = avp_fx.stochastic(
        Function(lambda self, x: F.dropout(x) if self.training and settings["noisy"] else x)
    )
    assert torch.equal(view(X), X)
    settings["noisy"] = True
    assert not torch.equal(view(X), X)


def of_label(y, *, labels, sign=1):
    return sign * y.gather(1, labels[:, None])[:, 0]


def test_select_takes_keywords_from_each_call():
    model, labels = nn.Dropout(0.5), torch.tensor([0, 1, 0])
    net = avp_fx.transform(model, select=of_label, example_inputs=(X, {"labels": labels}))
    plan, sampler = net.plan, avp_fx.monte_carlo(model, 200, select=of_label)
    for x, y in ((X, labels), (X, 1 - labels), (X[1:], labels[:2])):
        wanted = x[range(len(x)), y]
        torch.testing.assert_close((net(x, labels=y).mean, net(x, labels=y).var), (wanted, wanted.square()))
        torch.testing.assert_close(sampler(x, labels=y).mean, wanted, atol=0.05, rtol=0)
    assert net.plan is plan
    assert sum(net.attribute(X, labels=labels).values()) == pytest.approx(1)
    assert avp_fx.check(net, X, labels=labels, samples=64, progress=False).bias == pytest.approx(1, abs=0.1)
    program = torch.export.export(net, (X,), {"labels": labels}).module()
    torch.testing.assert_close(program(X, labels=1 - labels).mean, of_label(X, labels=1 - labels))
    with pytest.raises(avp_fx.OptionError, match=r"net\(x, labels="):
        net(X)


def test_only_declared_keywords_are_selects():
    assert select_keywords(of_label) == {"labels": True, "sign": False}
    assert select_keywords(functools.partial(F.softmax, dim=1)) == select_keywords(torch.sum) == {}


def test_an_outer_compile_follows_select_and_its_keywords():
    torch.compiler.reset()
    config, labels = SimpleNamespace(gains=[1.0]), torch.tensor([0, 1, 0])
    net = avp_fx.transform(
        nn.Dropout(0.5), select=lambda y, *, labels: config.gains[0] * of_label(y, labels=labels)
    )
    compiled = torch.compile(lambda x, y: net(x, labels=y).mean, fullgraph=True, backend="eager")
    compiled(X, labels)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(X, 1 - labels), of_label(X, labels=1 - labels))
    config.gains[0] = 3.0
    torch.testing.assert_close(compiled(X, labels), 3 * of_label(X, labels=labels))
