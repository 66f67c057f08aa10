"""Operators on which a Gaussian fit of each step fails. Unverified: the rules alone must be right."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import avp_fx
from tests.oracles import Function, mlp, noisy, repeated, tiled, trained


@torch.no_grad()
def assert_all_agree(model, *inputs, within=1.12, shift=0.15, count=4000, rows_apart=True):
    """`model` returns a dict, so that one capture serves many cases."""
    found = avp_fx.transform(model, verify=False)(*inputs)

    def joined(output):
        return torch.cat([x.reshape(len(x) if rows_apart else 1, -1) for x in output.values()], 1)

    if rows_apart:
        samples = tiled(model, *inputs, count=count, pick=joined)
    else:
        sampler = noisy(model)
        samples = repeated(lambda: joined(sampler(*inputs)), count)
    widths = [x.mean.numel() // samples.shape[1] for x in found.values()]
    off = {}
    for (name, result), truth in zip(found.items(), samples.split(widths, -1), strict=True):
        scale = truth.std(0).norm()
        ratio, error = (
            result.std.norm() / scale,
            (result.mean.flatten() - truth.mean(0).flatten()).norm() / scale,
        )
        if not (1 / within < ratio < within and error < shift):
            off[name] = f"deviation x {ratio:.2f}, mean off by {error:.2f}"
    assert off == {}


def test_softmaxes_that_are_spelled_out():
    def forward(self, x, mask):
        z = 4 * self.score(x)
        e, shifted = z.exp(), (z - z.max(1, keepdim=True).values).exp()
        return {
            "plain": e / e.sum(1, keepdim=True),
            "shifted": shifted / shifted.sum(1).unsqueeze(1),
            "masked": e * mask / ((e * mask).sum(1, keepdim=True) + 1e-8),
            "pooled": (e * x).sum(1) / e.sum(1),
            "by a product": e.mT @ x / e.sum(1, keepdim=True),
            "by a reciprocal": e * (1 / e.sum(1, keepdim=True)),
            "over the mean": e / e.mean(1, keepdim=True),
            "of two": (first := z[:, 0].exp()) / (first + z[:, 1].exp()),
            "logarithm": z - e.sum(1, keepdim=True).log(),
        }

    mask = (torch.rand(4, 6, 1) > 0.3).float().index_fill(0, torch.tensor(0), 0)
    model = Function(forward, score=nn.Sequential(nn.Dropout(0.3), nn.Linear(8, 1)))
    assert_all_agree(model, torch.randn(4, 6, 8), mask, shift=0.25)


def test_a_softmax_of_logits_so_wide_that_it_is_an_argmax():
    def forward(_, x):
        logits = 1000 * (x + torch.randn_like(x))
        return {"shares": logits.softmax(-1) * 2, "total": logits.logsumexp(-1)}

    assert_all_agree(Function(forward), torch.randn(8, 4), within=1.2, shift=0.2)


def test_a_ratio_that_only_looks_like_a_softmax_is_not_rewritten():
    def forward(_, x):
        e = (x + 0.1 * torch.randn_like(x)).exp()
        low = (x - 7 + 0.1 * torch.randn_like(x)).exp()
        z = x + 0.1 * torch.randn_like(x) - 16 * torch.arange(4.0)[:, None]
        shifted = (z - z.amax((1, 2), keepdim=True)).exp()
        return {
            "across": e / e.sum(1).unsqueeze(2),
            "floored": e / (e.sum(2, keepdim=True) + 3.0),
            "clamped": low / low.sum(2, keepdim=True).clamp(min=1e-1),
            "one shift for all": shifted / (shifted.sum(2, keepdim=True) + 1e-6),
        }

    assert_all_agree(Function(forward), torch.randn(2, 4, 4))


def test_attention_over_the_edges_of_a_graph():
    def forward(self, x, edges):
        z = 4 * self.score(x)[edges[0]]
        top = z.new_zeros(5, 2).scatter_reduce(0, edges[1, :, None].expand_as(z), z.detach(), "amax")
        e = (z - top.index_select(0, edges[1])).exp()
        total = z.new_zeros(5, 2).scatter_add(0, edges[1].view(-1, 1).expand_as(e), e) + 1e-16
        each = z.exp()
        mixed = z.new_zeros(5, 2).index_add(0, edges[1], each * x[edges[0], :2])
        return {
            "weights": e / total[edges[1]],
            "mixed": mixed / z.new_zeros(5, 2).index_add(0, edges[1], each),
        }

    edges = torch.stack([torch.randperm(18), torch.arange(18) * 7 % 5])
    model = Function(forward, score=nn.Sequential(nn.Dropout(0.3), nn.Linear(8, 2)))
    assert_all_agree(model, torch.randn(18, 8), edges, count=1000, rows_apart=False, within=1.15, shift=0.2)


def test_weighted_averages():
    def forward(self, x):
        z = 3 * self.score(x)
        weights = {"elu": F.elu(z) + 1, "softplus": F.softplus(z), "dropped": F.dropout(x.abs(), 0.3)}
        return {name: (w * (x + 3)).sum(1) / (w.sum(1) + 1e-3) for name, w in weights.items()}

    model = Function(forward, score=nn.Sequential(nn.Dropout(0.3), nn.Linear(8, 1)))
    assert_all_agree(model, torch.randn(4, 16, 8), within=1.2)


def test_norms_after_dropout_of_a_few_large_features():
    def forward(_, x):
        one, two = x + 30 * (torch.arange(48) == 5), x + 20 * (torch.arange(48) % 24 == 1)
        stream = F.dropout(one, 0.1) + F.dropout(x, 0.1) + F.dropout(x.flip(1), 0.1)
        return {
            "one": F.layer_norm(F.dropout(one, 0.2), (48,))[:, 6:],
            "two": F.rms_norm(F.dropout(two, 0.3), (48,))[:, 2:24],
            "in a stream": F.layer_norm(stream, (48,))[:, 6:],
            "noisy itself": F.layer_norm(F.dropout(one * (1 + 0.2 * torch.randn_like(x)), 0.1), (48,))[:, 6:],
        }

    assert_all_agree(Function(forward), torch.randn(4, 48))


def test_norms_after_channel_dropout():
    def forward(_, x):
        grouped = {groups: F.group_norm(F.dropout2d(x, 0.3), groups) for groups in (2, 4, 8)}
        return {**grouped, "instance": F.instance_norm(F.dropout2d(x, 0.3)).add(0.2).relu().mean((2, 3))}

    assert_all_agree(Function(forward), torch.randn(2, 8, 3, 3) + torch.randn(8, 1, 1))


def test_a_curve_after_a_sum_that_one_mask_dominates():
    def forward(_, x):
        stream = F.dropout(3 * x, 0.2) + 0.2 * torch.randn_like(x) - x
        return {"tanh": stream.tanh(), "abs": stream.abs()}

    assert_all_agree(Function(forward), torch.randn(4, 16), within=1.04, shift=0.05)


def test_cosines_and_distances_of_close_embeddings():
    def forward(self, a, b):
        u, v = self.embed(a), self.embed(b)
        return {
            "cosine": F.cosine_similarity(u, v),
            "unit vectors": (F.normalize(u) * (v / v.norm(dim=1, keepdim=True))).sum(1),
            "distance": F.pairwise_distance(u, v),
            "squared": ((u - v) * (u - v)).mean(1),
            "taxicab": (u - v).abs().sum(1),
        }

    a = torch.randn(256, 8)
    model = Function(forward, embed=trained(mlp(8, 64, 24), [a], steps=20))
    assert_all_agree(model, a[:8], a[:8] + 0.05 * torch.randn(8, 8), within=1.2, shift=0.25)


@pytest.mark.slow
def test_all_pairs_of_embeddings():
    def forward(self, a):
        u, v = self.embed(a), self.embed(a)
        return {"distances": torch.cdist(u, v), "cosines": (F.normalize(u) @ F.normalize(v).T).diagonal()}

    model = Function(forward, embed=mlp(8, 64, 24))
    assert_all_agree(model, torch.randn(4, 8), within=1.25, shift=0.25, count=1000, rows_apart=False)


@pytest.mark.parametrize("width", [0.2, 40.0])
def test_a_wave_has_its_closed_form(width):
    x = torch.linspace(-3, 3, 7, dtype=torch.float64)
    found = avp_fx.transform(Function(lambda _, x: x.cos()))(avp_fx.Moments(x, width**2))
    mean, square = x.cos() * math.exp(-(width**2) / 2), (1 + (2 * x).cos() * math.exp(-2 * width**2)) / 2
    assert torch.allclose(found.mean, mean) and torch.allclose(found.var, square - mean.square())


def test_periodic_chains_of_any_width():
    def forward(_, x):
        wide = {width: x + width * torch.randn_like(x) for width in (0.3, 5.5, 11, 24, 60)}
        squares = {f"square {width}": t.sin().square() for width, t in wide.items()}
        return squares | {f"remainder {width}": t % 1.5 for width, t in wide.items()}

    assert_all_agree(Function(forward), torch.randn(4, 8), within=1.08, shift=0.2)


def test_noise_made_from_a_uniform_draw():
    def forward(_, x):
        def concrete(rate):
            u = torch.rand_like(x)
            logit = (u + 1e-7).log() - (1 - u + 1e-7).log() + math.log(rate / (1 - rate))
            return x * (1 - (logit / 0.1).sigmoid())

        centred = torch.rand_like(x) - 0.5
        return {
            "rare": concrete(0.01),
            "common": concrete(0.4),
            "Laplace": x - centred.sign() * (1 - 2 * centred.abs() + 1e-7).log(),
            "Gumbel": x - (-torch.rand_like(x).clamp_min(1e-9).log()).log(),
            "power": x * torch.rand_like(x) ** 8,
        }

    assert_all_agree(Function(forward), torch.randn(4, 8), within=1.04, shift=0.04, count=20000)


def test_unpooling_to_a_survivor_of_dropout():
    def forward(_, x, marks):
        kinds = {"rectified": F.dropout(x.relu(), 0.3), "signed": F.dropout(x - 0.5, 0.3)}
        kinds["channels"] = F.dropout2d(x.relu(), 0.3)
        winners = {name: F.max_pool2d(t, 2, return_indices=True)[1] for name, t in kinds.items()}
        return {name: F.max_unpool2d(marks, indices, 2) for name, indices in winners.items()}

    assert_all_agree(Function(forward), torch.randn(2, 3, 4, 4), torch.rand(2, 3, 2, 2), shift=0.1)


def test_the_quiet_parts_of_a_map_are_not_given_the_busy_parts_correlations():
    widths = [(1, 12), (12, 12), (12, 12)]
    layers = [x for n, m in widths for x in (nn.Conv2d(n, m, 3, padding=1), nn.ReLU(), nn.Dropout(0.3))]
    model = nn.Sequential(*layers[:-1], nn.Conv2d(12, 1, 3, padding=1))
    clean = (F.avg_pool2d(torch.randn(256, 1, 16, 16), 5, 1) > 0.17).float()
    x, optimiser = clean + 0.15 * torch.randn_like(clean), torch.optim.Adam(model.parameters(), 5e-3)
    for rows in torch.randint(256, (250, 8)):
        optimiser.zero_grad()
        F.mse_loss(model(x[rows]), clean[rows]).backward()
        optimiser.step()
    ratios = avp_fx.transform(model, verify=False)(x[:4]).std / tiled(model, x[:4], count=500).std(0)
    assert 0.8 < ratios.median() < 1.25


def test_gradients_stay_finite_where_there_is_no_variance():
    def forward(self, x):
        h = self.first(x)
        embedded = self.embed(x.flatten(1) + 1)
        grouped = self.last(F.silu(F.group_norm(F.dropout2d(h, 0.3), 2)))
        return grouped, F.instance_norm(F.dropout2d(h, 0.3)), torch.cdist(embedded, embedded)

    layers = {"first": nn.Conv2d(1, 4, 3, bias=False), "last": nn.Conv2d(4, 2, 3), "embed": mlp(100, 8, 3)}
    model, x = Function(forward, **layers), torch.cat([torch.zeros(1, 1, 10, 10), torch.randn(1, 1, 10, 10)])
    results = avp_fx.transform(model, verify=False)(x)
    assert results[2].var.diagonal().max() < 1e-6
    sum(result.mean.sum() + result.var.sum() for result in results).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
