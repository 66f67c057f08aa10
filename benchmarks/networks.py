"""Ordinary dropout networks. They know nothing of avp_fx."""

import torch
import torch.nn.functional as F
from torch import nn


def mlp(inputs, width, depth, outputs, p):
    layers = [
        m
        for size in [inputs] + [width] * (depth - 1)
        for m in (nn.Linear(size, width), nn.ReLU(), nn.Dropout(p))
    ]
    return nn.Sequential(*layers, nn.Linear(width, outputs))


def stage(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )


def cnn(size, rates=(0.1, 0.2, 0.4)):
    """`rates` are those of an early, a central and a last dropout."""
    early, central, last = map(nn.Dropout, rates)
    features = [stage(1, 16), nn.MaxPool2d(2), early, stage(16, 32), nn.MaxPool2d(2), central, nn.Flatten()]
    return nn.Sequential(*features, nn.Linear(32 * (size // 4) ** 2, 96), nn.ReLU(), last, nn.Linear(96, 10))


def plain_mlp():
    return nn.Sequential(*(layer for layer in mlp(64, 256, 3, 10, 0) if not isinstance(layer, nn.Dropout)))


def plain_cnn():
    features = nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*features, nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 10))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = nn.Dropout(0.1), nn.Dropout(0.2)
        self.embed, self.head = nn.Linear(8, 32), nn.Linear(64, 10)
        self.lstm = nn.LSTM(32, 64, 2, batch_first=True, dropout=0.2)

    def forward(self, x):
        return self.head(self.after(self.lstm(self.before(self.embed(x)))[0][:, -1]))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(8, 64), nn.Linear(64, 10)
        self.positions = nn.Parameter(0.1 * torch.randn(8, 64))
        layer = nn.TransformerEncoderLayer(64, 4, 128, 0.1, "gelu", batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)

    def forward(self, x):
        return self.head(self.layers(self.embed(x) + self.positions).mean(1))


class Gated(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.embed, self.head, self.drop = nn.Linear(64, width), nn.Linear(width, 10), nn.Dropout(0.15)
        self.up = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width)) for _ in range(3)
        )
        self.down = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(3))

    def forward(self, x):
        x = self.embed(x)
        for up, down in zip(self.up, self.down, strict=True):
            gate, value = up(x).chunk(2, -1)
            x = x + self.drop(down(self.drop(F.silu(gate) * value)))
        return self.head(x)


class UNet(nn.Module):
    def __init__(self, outputs, central=0.25, last=0.0):
        super().__init__()
        self.down = nn.ModuleList(stage(*widths) for widths in ((3, 16), (16, 32), (32, 48)))
        self.up = nn.ModuleList(stage(*widths) for widths in ((80, 24), (40, 16)))
        self.central, self.last, self.head = (
            nn.Dropout(central),
            nn.Dropout(last),
            nn.Conv2d(16, outputs, 3, padding=1),
        )

    def forward(self, x):
        skips = [self.down[0](x)]
        for down in self.down[1:]:
            skips.append(self.central(down(F.max_pool2d(skips[-1], 2))))
        x = skips.pop()
        for up in self.up:
            x = up(torch.cat([F.interpolate(x, scale_factor=2, mode="bilinear"), skips.pop()], 1))
        return self.head(self.last(x))


class SegNet(nn.Module):
    """A narrow Bayesian SegNet (Kendall et al. 2015), with dropout in the centre or before the classifier."""

    def __init__(self, classes, central=0.0, last=0.0):
        super().__init__()
        widths = [3, 16, 32, 48, 64]
        self.down = nn.ModuleList(map(stage, widths, widths[1:]))
        self.up = nn.ModuleList(map(stage, widths[:0:-1], [48, 32, 16, 16]))
        self.central, self.last, self.head = nn.Dropout(central), nn.Dropout(last), nn.Conv2d(16, classes, 1)

    def forward(self, x):
        indices = []
        for depth, down in enumerate(self.down):
            x, winners = F.max_pool2d(down(x), 2, return_indices=True)
            x = self.central(x) if depth >= 2 else x
            indices.append(winners)
        for depth, up in enumerate(self.up):
            x = up(F.max_unpool2d(x, indices.pop(), 2))
            x = self.central(x) if depth < 2 else x
        return self.head(self.last(x))
