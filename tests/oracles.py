"""What the tests compare with. Nothing here uses avp_fx."""

import copy
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import nn


class Function(nn.Module):
    """A model from a function of the module itself and its inputs. Keywords become its attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def mlp(*sizes, p=0.2, activation=nn.ReLU):
    layers = []
    for before, after in pairwise(sizes[:-1]):
        layers += [nn.Linear(before, after), activation(), nn.Dropout(p)]
    return nn.Sequential(*layers, nn.Linear(*sizes[-2:]))


def trained(model, inputs, pick=lambda output: output, steps=80):
    """Fits the model, with its noise on, to the two main directions of its own output.

    That aligns each layer with the next, as any training does. Random weights hide wrong correlations.
    """
    with torch.no_grad():
        output = pick(model.eval()(*inputs))
    left, _, right = torch.linalg.svd((output - output.mean(0)).flatten(1), full_matrices=False)
    target = (left[:, :2] @ right[:2]).view_as(output)
    optimiser = torch.optim.Adam(model.train().parameters(), 3e-3)
    for rows in torch.randint(len(target), (steps, 16)):
        optimiser.zero_grad()
        (pick(model(*(x[rows] for x in inputs))) - target[rows] / target.std()).square().mean().backward()
        optimiser.step()
    with torch.no_grad():
        model.eval()(*inputs)  # `weight_norm` holds on to its last graph, which cannot be copied
    return model


def noisy(model):
    """A copy in train mode, but for BatchNorm."""
    model = copy.deepcopy(model).train()
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.eval()
    return model


@torch.no_grad()
def repeated(draw, count=3000):
    return torch.stack([draw() for _ in range(count)])


@torch.no_grad()
def tiled(model, *inputs, count=20000, pick=lambda output: output, at_once=20000):
    """Samples from an enlarged batch, for a model whose rows are independent."""
    model, size = noisy(model), min(count, at_once)
    batches = [pick(model(*(torch.cat([x] * size) for x in inputs))) for _ in range(count // size)]
    return torch.cat(batches).unflatten(0, (-1, len(inputs[0])))


def assert_agrees(result, samples, slack=0.0):
    """Each entry is within five standard errors of the samples', plus `slack` times the typical deviation."""
    samples, count = samples.double(), len(samples)
    mean, var = samples.mean(0), samples.var(0)
    std = var.sqrt()
    allowed = slack * var.mean().sqrt() + 1e-6 * (1 + mean.abs())
    std_error = (((samples - mean).pow(4).mean(0) - var.square()).clamp_min(0) / count).sqrt() / (
        2 * std + 1e-30
    )
    assert result.mean.shape == mean.shape
    for name, found, wanted, error in (
        ("mean", result.mean, mean, std / count**0.5),
        ("std", result.std, std, std_error + std / count),
    ):
        excess = (found.detach() - wanted).abs() / (5 * error + allowed)
        assert excess.max() <= 1, f"the {name} is off by {excess.max():.2f} times what is allowed"


@dataclass
class Score:
    mean_err: float
    std_err: float
    bias: float


def score(result, samples):
    """Root-mean-square errors over the true deviation, and the median ratio of deviations."""
    mean, std = samples.mean(0), samples.std(0)
    scale = std.square().mean().sqrt()
    errors = [
        float((a.detach() - b).square().mean().sqrt() / scale)
        for a, b in ((result.mean, mean), (result.std, std))
    ]
    varies = std > 1e-3 * scale
    return Score(*errors, float((result.std.detach()[varies] / std[varies]).median()))


def assert_close_on_average(result, samples, error=0.25, bias=0.12):
    found = score(result, samples)
    noise = 3 / len(samples) ** 0.5
    assert max(found.mean_err, found.std_err) <= error + noise and abs(found.bias - 1) <= bias + noise / 3, (
        found
    )


def jacobian_covariance(function, mean, var):
    """J Σ Jᵀ between all the entries of the output."""
    jacobian = torch.autograd.functional.jacobian(lambda x: function(x).flatten(), mean).reshape(
        -1, mean.numel()
    )
    return jacobian * var.flatten() @ jacobian.T


def whole_covariance(result):
    return result[torch.ones(result.shape, dtype=torch.bool)].covariance()
