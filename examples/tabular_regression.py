"""Prediction intervals for scikit-learn's diabetes data, calibrated on held-out rows."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_diabetes
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import avp_fx

torch.manual_seed(0)
features, target = (torch.tensor(part, dtype=torch.float32) for part in load_diabetes(return_X_y=True))
x, y = features / features.std(0), ((target - target.mean()) / target.std())[:, None]
train, held_out, test = torch.randperm(len(x)).split([200, 142, 100])

model = nn.Sequential(
    nn.Linear(10, 64),
    nn.ReLU(),
    nn.Dropout(0.3),
    nn.Linear(64, 64),
    nn.ReLU(),
    nn.Dropout(0.3),
    nn.Linear(64, 1),
)
optimiser = torch.optim.Adam(model.parameters(), 2e-3)
for _ in range(100):
    optimiser.zero_grad()
    F.mse_loss(model(x[train]), y[train]).backward()
    optimiser.step()

net = avp_fx.transform(model)


def describe(title):
    out = avp_fx.predict(net, DataLoader(x[test], batch_size=50))
    low, high = out.interval(0.9)
    covered = ((low <= y[test]) & (y[test] <= high)).float().mean()
    print(
        f"{title}: 90 % intervals hold {covered:.0%} of the test rows. "
        f"Variance: {out.epistemic_var.mean():.3f} epistemic, {out.aleatoric_var.mean():.3f} aleatoric."
    )
    return out


describe("Dropout alone")
avp_fx.calibrate(net, DataLoader(TensorDataset(x[held_out], y[held_out]), batch_size=50), conformal=True)
calibrated = describe("Calibrated")
print("Each dropout's share of the epistemic variance:", net.attribute(x[test]))
avp_fx.plot.reliability(calibrated, y[test]).savefig("reliability.png")
