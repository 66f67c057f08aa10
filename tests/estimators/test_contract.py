"""What every estimator in `ESTIMATORS` must do. A new one needs a row of `MODELS` on which it applies."""

from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import avp_fx
from avp_fx.estimators import ESTIMATORS
from avp_fx.estimators.fitted import Fitted
from avp_fx.estimators.interface import Design
from avp_fx.passes.plan import planner
from tests.oracles import assert_agrees, mlp, score, tiled, trained


def maps():
    layers = [nn.Dropout(0.3), nn.Upsample(scale_factor=4, mode="bilinear"), nn.Conv2d(3, 6, 3), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(6, 2, 3)), (3, 4, 4)


def head():
    layers = [nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Dropout2d(0.3), nn.Conv2d(16, 4, 3)]
    return nn.Sequential(*layers), (3, 12, 12)


def tagger():
    encoder = nn.TransformerEncoderLayer(16, 2, 32, 0.1, batch_first=True)
    embedding = nn.Linear(4, 128), nn.Tanh(), nn.Linear(128, 16), nn.Dropout(0.2)
    return nn.Sequential(*embedding, encoder, nn.Linear(16, 3)), (10, 4)


# Each with the shape of a row, and the error that any design may leave on it.
MODELS = {
    "linear": (lambda: (nn.Sequential(nn.Dropout(0.3), nn.Linear(40, 40), nn.Linear(40, 3)), (40,)), 0.15),
    "dense": (lambda: (mlp(6, 96, 96, 96, 2), (6,)), 0.12),
    "few masks": (lambda: (nn.Sequential(nn.Dropout(0.1), *mlp(5, 64, 2)), (5,)), 0.1),
    "maps": (maps, 0.2),
    "head": (head, 0.15),
    "tagger": (tagger, 0.15),
}


@cache
def case(name):
    torch.manual_seed(0)
    model, shape = MODELS[name][0]()
    model, x = trained(model, [torch.randn(48, *shape)]), torch.randn(4, *shape)
    designs = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planner, "choose", lambda offered: designs.extend(offered) or offered[0])
        avp_fx.transform(model, example_inputs=x)
    return model, x, tiled(model, x, count=8000, at_once=1000), designs


def best_with(kind, designs):
    """The design in which the estimator has the fewest others to cover for it."""
    using = [design for design in designs if design.uses(kind) and design.cost < 50]
    return min(
        using, key=lambda design: (design.error > 0.03, len(design.estimators), design.error), default=None
    )


# The planner never offers fitted constants. tests/api/test_tuning.py holds those to the same contract.
@pytest.fixture(params=[kind for kind in ESTIMATORS if kind is not Fitted], ids=lambda kind: kind.name)
def kind(request):
    return request.param


@cache
def runs(kind):
    """On each model where it applies: a module that was made to use it."""
    found = {}
    for name in MODELS:
        model, x, _, designs = case(name)
        if best_with(kind, designs) is not None:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(planner, "choose", lambda offered: best_with(kind, offered))
                # A full batch, which shares the work on the weights as the planner expects.
                found[name] = avp_fx.transform(model, example_inputs=torch.cat([x] * 32))
    assert found, f"{kind.name} applies to none of the models"
    return found


def test_it_offers_something_exactly_when_it_names_no_obstacle(kind):
    for name in MODELS:
        start = case(name)[3][0]
        for design in planner.candidates(
            Design(start.graph, start.options), ESTIMATORS[: ESTIMATORS.index(kind)]
        ):
            if kind.obstacle(design):
                assert kind.error_without(design) < float("inf")
                continue
            offers = list(kind.offers(design))
            assert offers
            for offer in offers:
                *earlier, own = offer.estimators
                assert type(own) is kind and tuple(earlier) == design.estimators
                assert own.work(offer) > 0 and own.error(offer) >= 0 and own.reason(offer)
                assert own.sources.isdisjoint(design.trackers)


def test_it_carries_out_what_it_offered(kind):
    for name, net in runs(kind).items():
        _, x, samples, designs = case(name)
        result, listed = net(x), {estimator.name: estimator for estimator in net.plan.estimators}
        found = score(result, samples)
        assert max(found.mean_err, found.std_err) < MODELS[name][1], (name, found)
        assert set(listed) == {other.name for other in ESTIMATORS} and listed[kind.name].cost > 0
        assert 2 / 3 < best_with(kind, designs).cost / net.plan.cost < 3 / 2, name
        if name == "linear" and listed[kind.name].exact:
            assert net.plan.exact
        if net.plan.exact:
            assert_agrees(result, samples)

        assert torch.equal(net(x).var, result.var)
        among_others = net(torch.cat([50 * x[:3], x[:1]]))[3]
        torch.testing.assert_close(among_others.std, result.std[0], atol=1e-5, rtol=1e-3)
        covariance = result.covariance(1)
        torch.testing.assert_close(covariance.diagonal(dim1=-2, dim2=-1), result.var.movedim(1, -1))
        assert torch.linalg.eigvalsh(covariance).min() > -1e-5 * result.var.max()
        gradients = torch.autograd.grad(result.std.sum(), [p for p in net.parameters() if p.ndim > 1])
        assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)


@pytest.mark.filterwarnings("ignore::avp_fx.DroppedCorrelationWarning")
@pytest.mark.parametrize("name", MODELS)
def test_the_diagonal_alone_misses_each_models_bar(name):
    model, x, samples, _ = case(name)
    assert score(avp_fx.transform(model, cov="diag")(x), samples).std_err > MODELS[name][1]


def test_single_drops_are_exact_where_their_effects_add():
    """Each input has hidden units of its own, so the output is a sum of functions of one mask each."""
    model = nn.Sequential(nn.Dropout(0.1), nn.Linear(12, 36), nn.Tanh(), nn.Linear(36, 2)).double()
    model[1].weight.data *= 5 * torch.eye(12).repeat_interleave(3, 0)
    x = torch.randn(3, 12, dtype=torch.float64)
    masks = torch.cartesian_prod(*[torch.tensor([0.0, 1.0], dtype=torch.float64)] * 12)
    weights, outputs = (0.9 * masks + 0.1 * (1 - masks)).prod(1), model[1:](x * masks[:, None] / 0.9)
    mean, net = torch.einsum("c,crk->rk", weights, outputs), avp_fx.transform(model)
    covariance = torch.einsum("c,crj,crk->rjk", weights, outputs - mean, outputs - mean)
    torch.testing.assert_close((net(x).mean, net(x).covariance()), (mean, covariance))
    assert "13 cases" in str(net.plan) and not net.plan.exact


def test_each_output_is_read_by_its_own_estimator():
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.small = nn.Linear(30, 200), nn.Linear(200, 200), nn.Linear(200, 2)

        def forward(self, x):
            x = F.dropout(x, 0.3)
            hidden = self.first(x)
            return x, hidden, self.second(hidden), self.small(hidden)

    model, x = Heads(), torch.randn(3, 30)
    maps = [torch.eye(30), model.first.weight]
    maps += [layer.weight @ model.first.weight for layer in (model.second, model.small)]
    for result, matrix in zip(avp_fx.transform(model)(x), maps, strict=True):
        torch.testing.assert_close(result.covariance(), matrix * (x.square() * 3 / 7)[:, None] @ matrix.T)
