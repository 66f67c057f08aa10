"""Writes the sample of a new format: `python -m tests.api.stored.write 4`. Never write an old one again."""

import sys
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

import avp_fx
from avp_fx.core.correlation import Correlation
from avp_fx.estimators.fitted import Recipe
from avp_fx.runtime.tuning import scoring, search
from tests.api.test_migration import figures

torch.manual_seed(0)
torch.set_grad_enabled(False)
x = torch.randn(48, 3)
body = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 2)).eval()
varying = avp_fx.add_batchnorm_noise(body, x.split(8), progress=False)
modules = {
    "plain": avp_fx.transform(body, cov="full", method="taylor", rates={"3": 0.5}),
    "frozen": avp_fx.transform(body).freeze(),
    "conformal": avp_fx.calibrate(avp_fx.transform(body), [(x, x[:, :2])], conformal=True, progress=False),
    "added": avp_fx.transform(avp_fx.add_dropout(body, 0.2, before="4")),
    "statistics": avp_fx.transform(varying, cov="full", method="taylor"),
    "sigmoid": avp_fx.transform(nn.Sequential(body, nn.Sigmoid())),
}
layers = [nn.Linear(3, 64), nn.Unflatten(1, (4, 4, 4)), nn.Dropout(0.2), nn.Upsample(scale_factor=2)]
maps = nn.Sequential(*layers, nn.Conv2d(4, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3))
# The sample must hold every kind of constant, whether or not they pay on so small a model.
search._RECIPES[:], scoring.Judged.replaces = [Recipe(context=True, modes=True)], lambda *_: True
modules["tuned"] = avp_fx.transform(maps).tune(torch.randn(128, 3), progress=False)
assert modules["tuned"].tuning.recipe.context
results = {name: net(x[:3]) for name, net in modules.items()}
results |= {"indexed": results["plain"][[0, 0, 2]], "sampled": avp_fx.monte_carlo(body, 8)(x[:3])}
deep = nn.Sequential(nn.Dropout(0.3), nn.Linear(3, 8), nn.ReLU(), *body[3:], nn.Softmax(-1))
results |= {"skewed": avp_fx.transform(deep)(x[:3])}
# By hand, as a head that is wide enough to stay factored would fill a megabyte.
hidden, weight = torch.randn(2, 3, 4), torch.randn(6, 4)
head = Correlation(hidden, weight, kind="head", independent=(0,))
results |= {"words": avp_fx.Moments.trusted(torch.randn(3, 6), (hidden @ weight.T).square().sum(0), head)}
plan = modules["plain"].plan
stored = {
    "x": x[:3].clone(),
    "modules": modules,
    "results": results,
    "figures": {name: figures(out) for name, out in results.items()},
    "samplers": [avp_fx.monte_carlo(body, 8), avp_fx.stochastic(body), avp_fx.stochastic(varying)],
    "report": avp_fx.check(modules["frozen"], x[:3], samples=64, progress=False),
    "plan": replace(plan, sites=tuple(replace(site, source="") for site in plan.sites)),
    "functions": [getattr(avp_fx, name) for name in avp_fx.__all__ if name.islower()],
    "error": avp_fx.OptionError("a message"),
}
torch.save(stored, Path(__file__).parent / f"format_{sys.argv[1]}.pt")
