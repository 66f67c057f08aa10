"""Random small models from the blocks that people use, each briefly trained. Nothing here uses avp_fx."""

import random

import torch
import torch.nn.functional as F
from torch import nn

from tests.oracles import Function

ACTIVATIONS = nn.ReLU, nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.ELU, nn.LeakyReLU
ROWS, TRAINING_ROWS, TOKENS, SIDE = 8, 512, 5, 8


class Block(Function):
    def __init__(self, name, function, **attributes):
        super().__init__(function, **attributes)
        self.name = name

    def _get_name(self):
        return self.name


def stochastic_depth(self, x):
    keep = x.new_empty(x.shape[0], *[1] * (x.ndim - 1)).bernoulli_(1 - self.p)
    return x * keep / (1 - self.p)


def concrete(self, x):
    u = torch.rand_like(x).clamp(1e-6, 1 - 1e-6)
    return x * (1 - ((u.log() - (1 - u).log() + self.odds) / 0.1).sigmoid()) / (1 - self.p)


def gaussian(self, x):
    return x * (1 + torch.randn_like(x) * (self.p / (1 - self.p)) ** 0.5)


def attention_pool(self, x):
    scores = self.score(x)
    weights = (scores - scores.amax(1, keepdim=True)).exp()
    return (weights * x).sum(1) / weights.sum(1)


class Recipe:
    def __init__(self, seed):
        self.pick = random.Random(seed).choice

    def rate(self):
        return self.pick([0.1, 0.2, 0.3, 0.4, 0.5])

    def dropout(self, *shared):
        p = self.rate()
        by_hand = [
            lambda p: Block("Gaussian", gaussian, p=p),
            lambda p: Block("Concrete", concrete, p=p, odds=float(torch.tensor(p).logit())),
        ]
        return self.pick([nn.Dropout] * 5 + [nn.AlphaDropout, *by_hand, *shared * 4])(p)

    def layer(self, linear, norms, *shared):
        norm, act, drop = self.pick(norms)(), self.pick(ACTIVATIONS)(), self.dropout(*shared)
        orders = [(norm, act, drop)] * 3 + [(drop, norm, act), (act, drop, norm)]
        return nn.Sequential(linear, *self.pick(orders))

    def residual(self, branch):
        depth = self.pick([nn.Identity(), Block("StochasticDepth", stochastic_depth, p=self.rate())])
        return Block("Residual", lambda m, x: x + m.depth(m.branch(x)), branch=branch, depth=depth)

    def dense(self, before, width):
        norms = [nn.Identity] * 2 + [lambda n=n: n(width) for n in (nn.LayerNorm, nn.RMSNorm)]
        return self.layer(nn.Linear(before, width), norms)

    def dense_block(self, width):
        def swiglu(m, x):
            return m.drop(F.silu(m.gate(x)) * m.value(x))

        def highway(m, x):
            gate = m.gate(x).sigmoid()
            return gate * m.drop(m.value(x).relu()) + (1 - gate) * x

        def gated(function):
            gate, value = nn.Linear(width, width), nn.Linear(width, width)
            return Block(function.__name__, function, gate=gate, value=value, drop=self.dropout())

        return self.pick(
            [
                lambda: self.dense(width, width),
                lambda: self.residual(nn.Sequential(self.dense(width, width), nn.Linear(width, width))),
                lambda: gated(swiglu),
                lambda: gated(highway),
                lambda: nn.Sequential(nn.Linear(width, 2 * width), nn.GLU(), self.dropout()),
            ]
        )()

    def conv(self, before, width):
        norms = [nn.Identity, lambda: nn.BatchNorm2d(width), lambda: nn.InstanceNorm2d(width, affine=True)]
        norms.append(lambda: nn.GroupNorm(self.pick([1, 2, 4]), width))
        return self.layer(nn.Conv2d(before, width, 3, padding=1), norms, nn.Dropout2d)

    def conv_block(self, width, pools):
        def excitation():
            gate = nn.Sequential(nn.Conv2d(width, 4, 1), nn.ReLU(), nn.Conv2d(4, width, 1), nn.Sigmoid())
            return Block("Excitation", lambda m, x: x * m.gate(x.mean((2, 3), keepdim=True)), gate=gate)

        plain = [lambda: self.conv(width, width), lambda: self.residual(self.conv(width, width)), excitation]
        kinds = (nn.MaxPool2d, nn.AvgPool2d) if pools else ()
        pooled = [lambda kind=kind: nn.Sequential(kind(2), self.conv(width, width)) for kind in kinds]
        return self.pick(plain + pooled)()

    def token_block(self, width):
        def encoder():
            first, act = self.pick([False, True]), self.pick(["relu", "gelu"])
            return nn.TransformerEncoderLayer(
                width, 2, 32, self.rate(), act, batch_first=True, norm_first=first
            )

        def temporal():
            norms = [nn.Identity, lambda: nn.BatchNorm1d(width), lambda: nn.GroupNorm(2, width)]
            layer = self.layer(nn.Conv1d(width, width, 3, padding=1), norms, nn.Dropout1d)
            return Block("Temporal", lambda m, x: m.layer(x.mT).mT, layer=layer)

        return self.pick([encoder, encoder, temporal, lambda: self.dense_block(width)])()

    def head(self, width):
        """A module, and its number of outputs."""

        def compared(name, function):
            embed, centres = nn.Linear(width, 16), nn.Parameter(torch.randn(3, 16) / 4)
            return Block(name, lambda m, x: function(m.embed(x), m.centres), embed=embed, centres=centres), 3

        return self.pick(
            [
                *(lambda n=n: (nn.Linear(width, n), n) for n in (1, 1, 3, 10, 150)),
                lambda: compared("Cosine", lambda x, c: 3 * F.cosine_similarity(x[:, None], c, -1)),
                lambda: compared("Distance", lambda x, c: 2 - torch.cdist(x, c)),
                lambda: compared("Squared", lambda x, c: 2 - (x[:, None] - c).square().sum(-1)),
            ]
        )()

    def table(self):
        features, width = self.pick([4, 8, 16]), self.pick([16, 32, 64])
        start = [nn.Dropout(self.rate())] * self.pick([0, 0, 0, 1])
        blocks = [self.dense_block(width) for _ in range(self.pick([0, 1, 2]))]
        return (features,), [*start, self.dense(features, width), *blocks], width

    def image(self, pools=True):
        width = self.pick([8, 16])
        blocks = [self.conv(2, width), *(self.conv_block(width, pools) for _ in range(self.pick([1, 2])))]
        pool = self.pick([nn.AdaptiveAvgPool2d(1), nn.AdaptiveMaxPool2d(1), nn.AdaptiveAvgPool2d(2)])
        return (2, SIDE, SIDE), blocks + [pool, nn.Flatten()] * pools, width * (pool.output_size**2) ** pools

    def sequence(self):
        blocks = [nn.Linear(4, 16), *(self.token_block(16) for _ in range(self.pick([1, 2])))]
        pools = [
            Block("Mean", lambda _, x: x.mean(1)),
            Block("Max", lambda _, x: x.amax(1)),
            Block("First", lambda _, x: x[:, 0]),
            Block("AttentionPool", attention_pool, score=nn.Linear(16, 1)),
        ]
        return (TOKENS, 4), [*blocks, self.pick(pools)], 16


def untrained(seed):
    """A model, its inputs, and its targets. The last `ROWS` rows are not trained on."""
    torch.manual_seed(seed)
    recipe, count = Recipe(seed), TRAINING_ROWS + ROWS
    kind = recipe.pick(["table"] * 4 + ["image"] * 2 + ["sequence"] * 2 + ["map", "twin"])
    body = {"image": recipe.image, "map": lambda: recipe.image(False), "sequence": recipe.sequence}
    shape, blocks, width = body.get(kind, recipe.table)()
    # A few causes lie behind all the features, as in real data.
    causes = torch.randn(count, 4)
    x = causes @ torch.randn(4, torch.Size(shape).numel()) / 2
    x = x.reshape(count, *shape) + 0.3 * torch.randn(count, *shape)
    if kind == "map":
        clean = F.avg_pool2d(x, 3, 1, 1).tanh()
        return nn.Sequential(*blocks, nn.Conv2d(width, 2, recipe.pick([1, 3]), padding="same")), x, clean
    if kind == "twin":
        apart = torch.rand(count, 1)
        pairs = torch.stack([x, x + apart * torch.randn_like(x)], 1)
        name, measure = recipe.pick([("Cosine", F.cosine_similarity), ("Distance", F.pairwise_distance)])
        embed = nn.Sequential(*blocks, nn.Linear(width, 16))
        twin = Block(f"Twin{name}", lambda m, x: measure(m.embed(x[:, 0]), m.embed(x[:, 1])), embed=embed)
        return twin, pairs, (1 - apart if name == "Cosine" else 2 * apart)[:, 0]
    head, outputs = recipe.head(width)
    y = (causes @ torch.randn(4, 8)).tanh() @ torch.randn(8, outputs) / 2
    return nn.Sequential(*blocks, head), x, y.argmax(1) if outputs == 10 else y


def drawn(seed):
    """A trained model in eval mode, and some rows that it has not seen."""
    model, x, y = untrained(seed)
    loss = F.mse_loss if y.is_floating_point() else F.cross_entropy
    optimiser = torch.optim.Adam(model.train().parameters(), 5e-3, foreach=True)
    with torch.enable_grad():
        for rows in torch.randint(TRAINING_ROWS, (200, 32)):
            optimiser.zero_grad()
            loss(model(x[rows]), y[rows]).backward()
            optimiser.step()
    return model.eval(), x[-ROWS:]
