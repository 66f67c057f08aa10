"""An uncertainty map for a small U-Net that finds discs, and the uncertainty of their total area."""

import torch
import torch.nn.functional as F
from torch import nn

import avp_fx


def discs(count):
    """Noisy images of three discs each, and their masks."""
    grid = torch.stack(torch.meshgrid(torch.arange(48), torch.arange(48), indexing="ij"))
    centres, radii = 48 * torch.rand(count, 3, 2, 1, 1), 4 + 6 * torch.rand(count, 3, 1, 1)
    masks = ((grid - centres).norm(dim=2) < radii).any(1)
    return masks[:, None] + 0.8 * torch.randn(count, 1, 48, 48), masks.long()


def stage(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up, self.head = stage(1, 8), stage(24, 8), nn.Conv2d(8, 2, 1)
        self.centre = nn.Sequential(nn.MaxPool2d(4), stage(8, 16), nn.Dropout(0.3), stage(16, 16))

    def forward(self, x):
        skip = self.down(x)
        coarse = F.interpolate(self.centre(skip), scale_factor=4, mode="bilinear")
        return self.head(self.up(torch.cat([coarse, skip], 1)))


torch.manual_seed(0)
model = UNet()
optimiser = torch.optim.Adam(model.parameters(), 1e-2)
for _ in range(120):
    images, masks = discs(8)
    optimiser.zero_grad()
    F.cross_entropy(model(images), masks).backward()
    optimiser.step()

torch.set_grad_enabled(False)
images, masks = discs(3)
out = avp_fx.transform(model)(images)
maps = {"mutual information": out.mutual_information(1)[0]}
avp_fx.plot.uncertainty_map(images[0], maps, prediction=out.probs(1)[0].argmax(0)).savefig("segmentation.png")

# Neighbouring pixels err together, so their variances do not add up to the area's. `select` keeps that.
area = avp_fx.transform(model, select=lambda logits: logits.softmax(1)[:, 1].sum((1, 2)))(images)
for mean, std, mask in zip(area.mean, area.std, masks, strict=True):
    print(f"area {mean:.0f} ± {std:.0f} pixels; truly {mask.sum()}")
