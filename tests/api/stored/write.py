"""Writes the sample of a new format: `python tests/api/stored/write.py 3`. Never write an old one again."""

import sys
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

import avp_fx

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
results = {name: net(x[:3]) for name, net in modules.items()}
results |= {"indexed": results["plain"][[0, 0, 2]], "sampled": avp_fx.monte_carlo(body, 8)(x[:3])}
deep = nn.Sequential(nn.Dropout(0.3), nn.Linear(3, 8), nn.ReLU(), *body[3:], nn.Softmax(-1))
results |= {"skewed": avp_fx.transform(deep)(x[:3])}
plan = modules["plain"].plan
stored = {
    "x": x[:3].clone(),
    "modules": modules,
    "results": results,
    "figures": {name: (out.mean, out.covariance(), *out.interval(0.8)) for name, out in results.items()},
    "samplers": [avp_fx.monte_carlo(body, 8), avp_fx.stochastic(body), avp_fx.stochastic(varying)],
    "report": avp_fx.check(modules["frozen"], x[:3], samples=64, progress=False),
    "plan": replace(plan, sites=tuple(replace(site, source="") for site in plan.sites)),
    "functions": [getattr(avp_fx, name) for name in avp_fx.__all__ if name.islower()],
    "error": avp_fx.OptionError("a message"),
}
torch.save(stored, Path(__file__).parent / f"format_{sys.argv[1]}.pt")
