"""Random models for Hypothesis: programs over a pool of tensors of one shape."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn


def written_in_place(a, b, _):
    result = a.clone()
    result[:, 0] = b[:, -1]
    result.transpose(1, 2)[:, 1].mul_(2)
    return result.add_(b)


# Each takes two (batch, channels, width) tensors and a weight for each of the last two axes.
LINEAR = {
    "dense": lambda a, b, w: F.linear(a, w[1], w[1][0]),
    "channels": lambda a, b, w: F.conv1d(a, w[0][..., None]),
    "window": lambda a, b, w: F.conv1d(a, torch.stack([w[0], w[0].T, -w[0]], -1) / 2, padding=1),
    "merged": lambda a, b, w: (a.reshape(-1, a.shape[-1]) @ w[1]).view(a.shape),
    "add": lambda a, b, w: a + b,
    "subtract": lambda a, b, w: a - 0.5 * b,
    "broadcast": lambda a, b, w: a + b.mean(1, keepdim=True),
    "roll": lambda a, b, w: a.roll(1, 2) + b.flip(1),
    "splice": lambda a, b, w: torch.cat([a[..., 1:], b[..., 1:2]], -1),
    "scramble": lambda a, b, w: a.transpose(1, 2).reshape(a.shape),
    "cumsum": lambda a, b, w: a.cumsum(-1) / 2,
    "pick": lambda a, b, w: F.linear(a + b, w[1])[:, -1, None] + b[..., 0, None].expand_as(a),
    "in place": written_in_place,
}
ACROSS_ROWS = {
    "centre": lambda a, b, w: a - b.mean(0),
    "shift rows": lambda a, b, w: a + b.roll(1, 0),
    "scramble rows": lambda a, b, w: a.transpose(0, 2).reshape(a.shape),
    "first row": lambda a, b, w: a + b[:1],
}
NONLINEAR = {
    "relu": lambda a, b, w: a.relu(),
    "tanh": lambda a, b, w: a.tanh(),
    "gelu": lambda a, b, w: F.gelu(a),
    "gate": lambda a, b, w: a * b.sigmoid(),
    "maximum": lambda a, b, w: torch.maximum(a, b),
    "softmax": lambda a, b, w: a.softmax(-1) * 2,
    "norm": lambda a, b, w: F.layer_norm(a, a.shape[1:]),
}
NOISE = {
    "dropout": lambda x, p: F.dropout(x, p),
    "channel dropout": lambda x, p: F.dropout1d(x, p),
    "alpha dropout": lambda x, p: F.alpha_dropout(x, p, True),
    "additive": lambda x, p: x + p * torch.randn_like(x),
    "multiplicative": lambda x, p: x * (1 + p * torch.randn_like(x)),
    "locked": lambda x, p: x * x.new_empty(x.shape[0], 1, x.shape[2]).bernoulli_(1 - p) / (1 - p),
}
OPERATORS = LINEAR | ACROSS_ROWS | NONLINEAR


@dataclass(frozen=True)
class Program:
    shape: tuple
    steps: tuple
    """Each is an operator or a noise, the places in the pool of its operands, and a rate."""

    def build(self):
        torch.manual_seed(0)
        return Interpreted(self).double(), torch.randn(self.shape, dtype=torch.float64)


class Interpreted(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.steps = program.steps
        # Fewer weights than steps, so that some are shared.
        self.weights = nn.ModuleList(
            nn.ParameterList(torch.randn(n, n) / n**0.5 for n in program.shape[1:]) for _ in range(2)
        )

    def forward(self, x):
        pool = [x]
        for number, (name, first, second, rate) in enumerate(self.steps):
            a, b = pool[-1 - first % len(pool)], pool[-1 - second % len(pool)]
            pool.append(
                NOISE[name](a, rate) if name in NOISE else OPERATORS[name](a, b, self.weights[number % 2])
            )
        return pool[-1] + 0.5 * pool[1]


def programs(operators, noises=NOISE, rates=(0.05, 0.6), most_sites=3, most_steps=6):
    def steps(names):
        return st.tuples(
            st.sampled_from(sorted(names)),
            st.sampled_from([0, 0, 0, 1, 2]),
            st.integers(0, 3),
            st.floats(*rates),
        )

    @st.composite
    def program(draw):
        later = draw(st.lists(steps(operators), min_size=2, max_size=most_steps))
        later += draw(st.lists(steps(noises), max_size=most_sites - 1))
        shape = draw(st.tuples(st.integers(1, 3), st.integers(2, 4), st.integers(3, 5)))
        return Program(shape, (draw(steps(noises)), *draw(st.permutations(later))))

    return program()
