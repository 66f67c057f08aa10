"""Gal and Ghahramani's UCI protocol, with all splits and settings trained as one batched model."""

import math

import torch
from torch import nn
from tqdm import trange

from benchmarks.training import cached

BATCH = 128
MOST_GRID_STEPS, MOST_FINAL_STEPS = 4000, 30_000


def sampled(weights, rates, x, masks):
    """One dropout sample (splits, settings, rows). `masks` is the number of rows, or 1 to share one."""
    first, first_bias, second, second_bias = weights
    rates = rates[..., None, None]

    def dropped(t):
        return t * ((torch.rand(len(x), 1, masks, t.shape[-1]) >= rates) / (1 - rates))

    return (dropped((dropped(x[:, None]) @ first + first_bias).relu()) * second).sum(-1) + second_bias


def mixture_log_likelihood(samples, y, noise_var):
    """Of each row, for samples on the first axis."""
    densities = -0.5 * ((samples - y).square() / noise_var + (2 * math.pi * noise_var).log())
    return densities.logsumexp(0) - math.log(len(samples))


@torch.enable_grad()
def _fit(label, x, y, hidden, rates, precisions, steps):
    """`rates` and `precisions` are (splits, settings)."""
    rows, features = x.shape[1:]

    def glorot(*shape, fans):
        return (torch.rand(*rates.shape, *shape) * 2 - 1) * (6 / fans) ** 0.5

    first, second = glorot(features, hidden, fans=features + hidden), glorot(1, hidden, fans=hidden + 1)
    weights = [first, torch.zeros_like(second), second, torch.zeros(*rates.shape, 1)]
    optimiser = torch.optim.Adam([w.requires_grad_() for w in weights], fused=True)
    decay = (1e-4 * (1 - rates) / (2 * rows * precisions))[..., None, None]
    waiting = []
    for _ in trange(steps, desc=label, leave=False):
        batch = (waiting := waiting or list(torch.randperm(rows).split(BATCH))).pop()
        error = sampled(weights, rates, x[:, batch], len(batch)) - y[:, None, batch]
        optimiser.zero_grad()
        (error.square().mean(-1).sum() + sum((decay * w.square()).sum() for w in (first, second))).backward()
        optimiser.step()
    return [w.detach() for w in weights]


def _chosen(data, epochs):
    """Each split's rate and precision: the best on the last fifth of its training rows."""
    fit, held = data.train.tensor_split([int(0.8 * data.train.shape[1])], 1)
    grid = torch.cartesian_prod(data.rates, data.precisions)
    rates, precisions = grid.T[:, None].expand(2, len(fit), -1)
    steps = min(MOST_GRID_STEPS, epochs * math.ceil(fit.shape[1] / BATCH))
    x, y, _ = data.standardised(fit, fit)
    weights = _fit(f"{data.name}: grid", x, y, data.hidden, rates, precisions, steps)
    x, y, unit = data.standardised(held[:, :1000], fit)
    samples = torch.stack([sampled(weights, rates, x, 1) for _ in range(100)])
    scores = mixture_log_likelihood(samples, y[:, None], (1 / precisions / unit.square())[..., None]).mean(-1)
    return grid[scores.argmax(1)].T[..., None]


def trained_splits(data, epochs):
    """For each split: an ordinary module, and the variance 1/τ of its noise in the target's own units."""

    def train():
        torch.manual_seed(0)
        rates, precisions = _chosen(data, epochs)
        x, y, _ = data.standardised(data.train, data.train)
        steps = min(MOST_FINAL_STEPS, epochs * math.ceil(x.shape[1] / BATCH))
        return rates, precisions, *_fit(data.name, x, y, data.hidden, rates, precisions, steps)

    found = []
    for rate, precision, *weights in zip(
        *cached(f"{data.name}-{len(data.train)}-{epochs}", train), strict=True
    ):
        first, first_bias, second, second_bias = (w[0] for w in weights)
        drop = round(float(rate), 6)
        layers = (
            nn.Dropout(drop),
            nn.Linear(*first.shape),
            nn.ReLU(),
            nn.Dropout(drop),
            nn.Linear(data.hidden, 1),
        )
        model = nn.Sequential(*layers)
        model.load_state_dict(
            {"1.weight": first.T, "1.bias": first_bias[0], "4.weight": second, "4.bias": second_bias}
        )
        found.append((model.eval(), 1 / precision))
    return found
