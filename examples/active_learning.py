"""Asks for the labels of the digits with the most mutual information (BALD), beside random ones."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import avp_fx

images, labels = load_digits(return_X_y=True)
x, y = torch.tensor(images, dtype=torch.float32) / 16, torch.tensor(labels)
POOL = 1300


def accuracies(score):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 10))
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    # One transform serves every round: it follows the weights as they are trained.
    net, known = avp_fx.transform(model), torch.arange(20)
    for _ in range(12):
        for _ in range(60):
            optimiser.zero_grad()
            F.cross_entropy(model(x[known]), y[known]).backward()
            optimiser.step()
        with torch.no_grad():
            yield len(known), (net(x[POOL:]).mean.argmax(1) == y[POOL:]).float().mean()
            known = torch.cat([known, score(net(x[:POOL])).index_fill(0, known, -1).topk(10).indices])


informed = list(accuracies(lambda out: out.mutual_information()))
blind = list(accuracies(lambda out: torch.rand(len(out))))
print("labels   BALD  random")
for (count, first), (_, second) in zip(informed, blind, strict=True):
    print(f"{count:6}  {first:.3f}   {second:.3f}")
