"""Rendered scenes: shaded spheres on a chequered floor, in haze. They need no download."""

import torch
import torch.nn.functional as F

CLASSES = 5


def render(count, height=64, width=96, seed=0):
    """Images in [-1, 1], labels (sky, floor, three colours of sphere) and inverse depths."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(low, high, *shape):
        return low + (high - low) * torch.rand(count, *shape, generator=generator)

    up, right = torch.meshgrid(
        torch.linspace(0.3, -0.6, height), torch.linspace(-0.7, 0.7, width), indexing="ij"
    )
    rays = F.normalize(torch.stack([right, up, torch.ones_like(up)]), dim=0)
    depth = (uniform(1, 2, 1, 1) / (-rays[1]).clamp_min(1e-3)).clamp_max(30)
    floor, ground = depth < 30, -depth[:, -1, :1] * -rays[1, -1, 0]
    squares = ((depth * rays[0]).floor() + (depth * rays[2]).floor()) % 2
    image = torch.where(
        floor[:, None], (0.35 + 0.2 * squares)[:, None] * uniform(0.7, 1.3, 3, 1, 1), uniform(0.5, 1, 3, 1, 1)
    )
    labels = floor.long()
    for _ in range(6):
        radius, kind = uniform(0.3, 1, 1), uniform(0, 3).long()
        centre = torch.cat([uniform(-4, 4, 1), ground + radius, uniform(3, 10, 1)], 1)[..., None, None]
        along = (rays * centre).sum(1)
        inside = radius[..., None] ** 2 - centre.square().sum(1) + along.square()
        distance = along - inside.clamp_min(0).sqrt()
        hit = (inside > 0) & (distance < depth)
        light = (0.6 + 0.4 * (distance * rays[1] - centre[:, 1]) / radius[..., None])[:, None]
        colour = 0.35 * F.one_hot(kind, 3)[..., None, None] + uniform(0.1, 0.6, 3, 1, 1)
        image = torch.where(hit[:, None], colour * light, image)
        depth, labels = torch.where(hit, distance, depth), torch.where(hit, 2 + kind[:, None, None], labels)
    haze = (-depth[:, None] / 25).exp()
    image = image * haze + 0.7 * (1 - haze) + 0.03 * torch.randn(image.shape, generator=generator)
    return image.clamp(0, 1) * 2 - 1, labels, 3 / depth[:, None]
