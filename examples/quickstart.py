"""Trains a small dropout network on scikit-learn's digits, and sets its uncertainty beside Monte-Carlo's."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.benchmark import Timer

import avp_fx

torch.manual_seed(0)
images, labels = load_digits(return_X_y=True)
x, y = torch.tensor(images, dtype=torch.float32) / 16, torch.tensor(labels)

model = nn.Sequential(
    nn.Linear(64, 256),
    nn.ReLU(),
    nn.Dropout(0.3),
    nn.Linear(256, 256),
    nn.ReLU(),
    nn.Dropout(0.3),
    nn.Linear(256, 10),
)
optimiser = torch.optim.Adam(model.parameters(), 2e-3)
for rows in torch.randint(1500, (600, 64)):
    optimiser.zero_grad()
    F.cross_entropy(model(x[rows]), y[rows]).backward()
    optimiser.step()

torch.set_grad_enabled(False)
test = x[1500:]
net = avp_fx.transform(model)
sampler = avp_fx.monte_carlo(model, samples=1000)
out, sampled = net(test), sampler(test)

confidence, guess = out.probs().max(1)
print("The predicted class's logit as mean ± deviation, and its probability\n")
print(f"label  guess  {'avp_fx, one call':23}Monte-Carlo, 1,000 samples")
for row in confidence.argsort()[[0, 5, 15, 40, 100, 250]]:
    at = row, guess[row]
    cells = (f"{r.mean[at]:5.2f} ± {r.std[at]:.2f}  {r.probs()[at]:.3f}" for r in (out, sampled))
    print(f"{y[1500 + row]:5}  {guess[row]:5} ", "    ".join(cells))

ours, theirs = (
    Timer("run(test)", globals={"run": run, "test": test}, num_threads=torch.get_num_threads()).timeit(3).mean
    for run in (net, sampler)
)
print(f"\n{len(test)} digits take {ours * 1e3:.0f} ms in one call, and {theirs * 1e3:.0f} ms by sampling.\n")
print(avp_fx.check(net, test, samples=2048))
