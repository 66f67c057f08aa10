"""Tunes a segmentation network once, saves the fit, and gives each frame of a stream its uncertainty."""

import time

import torch
import torch.nn.functional as F
from torch import nn

import avp_fx


def frames(centres):
    """Noisy pictures of discs at these (count, discs, 2) places, and their masks."""
    grid = torch.stack(torch.meshgrid(torch.arange(32), torch.arange(32), indexing="ij"))
    masks = ((grid - centres[..., None, None]).norm(dim=2) < 5).any(1)
    return masks[:, None] + 0.8 * torch.randn(len(centres), 1, 32, 32), masks.long()


def network():
    def stage(inputs, outputs, stride=1):
        return nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()

    encoder = [*stage(1, 8, 2), nn.Dropout(0.2), *stage(8, 16, 2), nn.Dropout(0.3), *stage(16, 16)]
    return nn.Sequential(*encoder, nn.Upsample(scale_factor=4), *stage(16, 8), nn.Conv2d(8, 2, 1))


torch.manual_seed(0)
model = network()
optimiser = torch.optim.Adam(model.parameters(), 1e-2)
for _ in range(100):
    images, masks = frames(32 * torch.rand(8, 3, 2))
    optimiser.zero_grad()
    F.cross_entropy(model(images), masks).backward()
    optimiser.step()

torch.set_grad_enabled(False)
unlabelled, _ = frames(32 * torch.rand(32, 3, 2))
torch.save(avp_fx.transform(model).tune(unlabelled).state_dict(), "tuned.pt")

# Where it is deployed, the weights and their fit arrive together.
net = avp_fx.transform(network())
net.load_state_dict(torch.load("tuned.pt"))
start, velocity = 8 + 16 * torch.rand(1, 3, 2), torch.randn(1, 3, 2)
net(frames(start)[0])  # the first call captures the model
print(*net.plan.notes, sep="\n")

for step in range(8):
    frame, _ = frames(start + step * velocity)
    began = time.perf_counter()
    doubtful = net(frame).mutual_information(1) > 0.05
    took = time.perf_counter() - began
    print(f"frame {step}: {int(doubtful.sum())} doubtful pixels, in {1e3 * took:.1f} ms")

print(f"tuned: worth {avp_fx.check(net, frame, samples=512, progress=False).worth:.0f} samples")
