"""Trains through the propagation, on the Gaussian likelihood of epistemic plus aleatoric variance."""

import torch
from torch import nn

import avp_fx


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(1, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1))
        self.mean, self.log_var = nn.Linear(64, 1), nn.Linear(64, 1)

    def forward(self, x):
        features = self.body(x)
        return self.mean(features), self.log_var(features)


torch.manual_seed(0)
x = 6 * torch.rand(300, 1) - 3
y = (2 * x).sin() + 0.3 * x.sigmoid() * torch.randn_like(x)

net = avp_fx.transform(TwoHeads())


def predicted(x):
    mean, log_var = net(x)
    return mean.with_aleatoric(log_var=log_var)


optimiser = torch.optim.Adam(net.parameters(), 5e-3)
for step in range(601):
    loss = -predicted(x).log_prob(y).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if step % 200 == 0:
        print(f"step {step:3}: negative log-likelihood {loss:.3f}")

grid = torch.linspace(-3.5, 3.5, 200)[:, None]
avp_fx.plot.band(grid, predicted(grid), data=(x, y)).savefig("band.png")
