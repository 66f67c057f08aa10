"""`net.tune`, against plain sampling on rows that it never saw."""

import copy
import pickle
import warnings
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import avp_fx
from avp_fx.estimators.fitted import Recipe
from avp_fx.runtime.tuning import effort, search, tiles
from tests.oracles import Function, mlp, score, tiled, trained


def pictures(count, size=(16, 16)):
    return F.interpolate(torch.randn(count, 3, size[0] // 4, size[1] // 4), size, mode="bilinear")


def segmenter(p=0.3):
    layers = [nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Dropout(p), nn.Conv2d(16, 16, 3, padding=1), nn.ReLU()]
    layers += [nn.Dropout(p), nn.Upsample(scale_factor=2), nn.Conv2d(16, 12, 3, padding=1), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(12, 4, 1))


@cache
def fitted_map():
    torch.manual_seed(0)
    model, x = segmenter(), pictures(64)
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    with torch.enable_grad():
        for rows in torch.randint(64, (100, 8)):
            optimiser.zero_grad()
            labels = (x[rows, 0] > 0) + 2 * (x[rows, 1] > x[rows, 2])
            F.cross_entropy(model(x[rows]), labels).backward()
            optimiser.step()
    model.zero_grad()
    weights, seed = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with pytest.MonkeyPatch.context() as patch, torch.inference_mode():
        patch.setattr(effort, "_MOST_STEPS", 240)
        net = avp_fx.transform(model).tune(x[:32], progress=False)
    assert torch.equal(torch.get_rng_state(), seed) and model.training
    assert all(p.grad is None for p in model.parameters())
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    return net


@pytest.fixture
def net():
    with torch.no_grad():
        yield fitted_map()


def is_tuned(net):
    return {e.name: e.cost for e in net.plan.estimators}["fitted"] is not None


def information(samples):
    probs = samples.softmax(2)
    return torch.special.entr(probs.mean(0)).sum(1) - torch.special.entr(probs).sum(2).mean(0)


@pytest.mark.filterwarnings("ignore::avp_fx.DroppedCorrelationWarning")
def test_a_tuned_map_is_right_at_a_fraction_of_the_cost(net):
    untuned = avp_fx.transform(net.model, verify=False)
    for x in (pictures(4), pictures(1, (24, 40)), 1.5 * pictures(2).mT.roll(1, 1)):
        samples, result = tiled(net.model, x, count=1000, at_once=250), net(x)
        found, true = score(result, samples), information(samples)
        assert is_tuned(net) and found.mean_err**2 + found.std_err**2 < 1.5 / 30, found
        assert abs(found.bias - 1) < 0.1
        few = (information(samples[:10]) - true).norm()
        assert (result.mutual_information(1) - true).norm() < few
        apart = (samples - samples.mean(0)).movedim(2, -1)
        covariance = torch.einsum("s...i,s...j->...ij", apart, apart) / len(apart)
        between = covariance - samples.var(0).movedim(1, -1).diag_embed()
        assert (result.covariance(1) - covariance).norm() < between.norm() / 2
    assert score(avp_fx.transform(net.model, cov="diag")(x), samples).std_err > 0.4
    assert untuned(x) is not None and net.plan.cost < 0.7 * untuned.plan.cost
    assert "net.tune chose gains, context" in str(net.plan) and "untuned: " in str(net.plan)


def test_it_is_deterministic_row_by_row_and_differentiable(net):
    x, seed = pictures(3), torch.get_rng_state()
    result, among_others = net(x), net(torch.cat([50 * x[1:], x[:1]]))[2]
    assert torch.equal(net(x).var, result.var) and torch.equal(torch.get_rng_state(), seed)
    torch.testing.assert_close((among_others.mean, among_others.std), (result.mean[0], result.std[0]))
    covariance = result.covariance(1)
    torch.testing.assert_close(covariance.diagonal(dim1=-2, dim2=-1), result.var.movedim(1, -1))
    assert torch.linalg.eigvalsh(covariance).min() > -1e-5 * result.var.max()
    with pytest.raises(avp_fx.UntrackedAxisError, match="unfreeze"):
        result.covariance(-1)
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad(net(x.requires_grad_()).std.sum(), x)
    assert gradient.isfinite().all() and gradient.any()


def test_it_exports_and_predicts(net):
    x = pictures(5)
    result = net(x)
    program = torch.export.export(net, (x[:2],), dynamic_shapes=(({0: torch.export.Dim.AUTO},),))
    for other in (program.module()(x), avp_fx.predict(net, x.split([3, 2]), progress=False)):
        torch.testing.assert_close(other.covariance(1), result.covariance(1), rtol=0.05, atol=0.02)


@pytest.mark.slow
def test_it_compiles(net):
    x, compiled = pictures(3), avp_fx.transform(segmenter(), compile=True)
    compiled.load_state_dict(net.state_dict())
    torch.testing.assert_close(compiled(x).std, net(x).std, rtol=0.03, atol=0.01)
    assert is_tuned(compiled)


def test_the_fit_travels_with_its_weights(net):
    x, state = pictures(2), net.state_dict()
    assert int(state["tuning.format"]) == 1 and "tuning.constants.7.0.gain" in state
    loaded = avp_fx.transform(segmenter())
    loaded.load_state_dict(state)
    for other in (loaded, pickle.loads(pickle.dumps(net))):
        assert torch.equal(other(x).var, net(x).var) and is_tuned(other)
    torch.testing.assert_close(loaded.double()(x.double()).std.float(), net(x).std, rtol=0.03, atol=0.01)
    assert is_tuned(loaded)
    with pytest.raises(avp_fx.AvpError, match="Upgrade"):
        loaded.load_state_dict(state | {"tuning.format": torch.tensor(2)})


def nudged(net):
    net.model[3].weight.view(-1)[7] += 1e-6


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net.unfreeze(),
        lambda net: (net.model.register_buffer("scale", torch.ones(2), persistent=False), net.freeze()),
        lambda net: (nudged(net), net.freeze()),
        lambda net: (nudged(net), net.double()),
        lambda net: (nudged(net), net.load_state_dict(net.state_dict())),
        lambda net: net.load_state_dict({k: x for k, x in net.state_dict().items() if "tuning" not in k}),
        lambda net: (net.model[3].weight.copy_(net.model[3].weight.flip(0)), net.freeze()),
    ],
)
def test_the_fit_never_meets_other_weights(net, change):
    own = copy.deepcopy(net).freeze().float()
    assert own.tuning is not None
    with warnings.catch_warnings(action="ignore"):
        change(own)
    assert own.tuning is None and not any("tuning" in key for key in own.state_dict())


@pytest.mark.parametrize(("place", "layer"), [(2, nn.Dropout(0.1)), (4, nn.Tanh())])
def test_another_rate_or_layer_runs_untuned(net, place, layer):
    x, other = pictures(2), avp_fx.transform(segmenter(), verify=False)
    other.model[place] = layer
    other.load_state_dict(net.state_dict())
    torch.testing.assert_close(other(x).var, avp_fx.transform(other.model)(x).var)
    assert "other rates or layers" in str(other.plan)


def test_a_fit_that_disagrees_with_samples_gives_way(net):
    x, other, state = pictures(2), avp_fx.transform(segmenter()), net.state_dict()
    other.load_state_dict(state | {"tuning.constants.9.0.gain": state["tuning.constants.9.0.gain"] + 2})
    torch.testing.assert_close(other(x).var, avp_fx.transform(other.model)(x).var)
    assert "The untuned plan replaces the tuned one" in str(other.plan)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (lambda: (pictures(2),), "at least 4 rows, and found 2"),
        (lambda: (pictures(8).index_fill(0, torch.tensor(3), torch.nan),), "holds NaN"),
        (lambda: (pictures(8).index_fill(0, torch.tensor(3), torch.inf),), "holds infinities"),
        (lambda: ([],), "no batches"),
        (lambda: (pictures(2)[:0],), "no rows"),
        (tuple, "needs inputs"),
    ],
)
def test_bad_inputs_change_nothing(net, inputs, message):
    for own in (net, avp_fx.transform(net.model)):
        before = own.tuning, own.snapshot, own.cache
        with pytest.raises(avp_fx.OptionError, match=message):
            own.tune(*inputs(), progress=False)
        assert all(a is b for a, b in zip(before, (own.tuning, own.snapshot, own.cache), strict=True))


@pytest.mark.slow
def test_large_frames_are_fitted_in_tiles(net, monkeypatch):
    monkeypatch.setattr(tiles, "_MOST_ENTRIES", 2**18)
    monkeypatch.setattr(effort, "_MOST_STEPS", 40)
    monkeypatch.setattr(effort, "_MOST_COPIES", 1)
    # Two rows are too few, unless they are cut.
    own, x = (
        avp_fx.transform(net.model).tune(pictures(2, (128, 128)), progress=False),
        pictures(1, (128, 128)),
    )
    found = score(own(x), tiled(net.model, x, count=200, at_once=20))
    assert is_tuned(own) and found.std_err < 0.2 and abs(found.bias - 1) < 0.1


def test_a_plan_that_is_hard_to_beat_stays():
    model, x = trained(mlp(6, 96, 96, 96, 2), [torch.randn(64, 6)]), torch.randn(64, 6)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x[:, 0]), batch_size=16)
    net = avp_fx.transform(model).tune(loader, progress=False)
    torch.testing.assert_close(net(x).var, avp_fx.transform(model)(x).var)
    assert "kept the untuned plan" in str(net.plan) and len(net.tuning.measured) > 1


def encoder():
    layer = nn.TransformerEncoderLayer(64, 4, 256, 0.1, "gelu", batch_first=True)
    layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return Function(_encoded, table=nn.Embedding(50, 64), layers=layers)


def _encoded(self, ids):
    return self.layers(self.table(ids))


@pytest.mark.parametrize("select", [pytest.param(None, marks=pytest.mark.slow), lambda out: out.mean(1)])
def test_a_tuned_encoder_holds_at_other_lengths(monkeypatch, select):
    monkeypatch.setattr(search, "_RECIPES", [Recipe(context=select is None)])
    monkeypatch.setattr(effort, "_MOST_STEPS", 20)
    monkeypatch.setattr(effort, "_MOST_JUDGING_SAMPLES", 64)
    model = trained(encoder(), [torch.randint(50, (48, 12))], steps=40)
    net = avp_fx.transform(model, select=select).tune(ids=torch.randint(50, (32, 12)), progress=False)
    for length in (5, 12, 44, 60):
        ids = torch.randint(50, (2, length))
        samples = tiled(model, ids, count=400, at_once=100, pick=select or (lambda out: out))
        found = score(net(ids=ids), samples)
        # A mean over the tokens is tuned only at the lengths that the fit has spanned.
        assert is_tuned(net) == (select is None or length <= 48)
        assert found.mean_err**2 + found.std_err**2 < 1.5 / 25 and abs(found.bias - 1) < 0.15, (length, found)


def test_a_distortion_that_the_model_refuses_is_not_used(monkeypatch):
    def losses(logits, *, labels, last):
        each = F.cross_entropy(logits.mT, labels, reduction="none")
        return logits.gather(1, last[:, None, None].expand(-1, 1, 20)), each

    monkeypatch.setattr(search, "_RECIPES", [Recipe(rank=2)])
    monkeypatch.setattr(effort, "_MOST_JUDGING_SAMPLES", 64)
    model, ids = nn.Sequential(nn.Embedding(20, 8), *mlp(8, 24, 24, 20)), torch.randint(20, (32, 16))
    given = {"labels": ids.masked_fill(ids > 15, -100), "last": torch.randint(10, 16, (32,))}
    net = avp_fx.transform(model, select=losses).tune(ids, **given, progress=False)
    assert net.tuning.measured["untuned"].unlike_worth > 0


def test_a_spelled_out_gelu_gets_the_closed_form():
    def spelled(self, x):
        x = F.dropout(x, 0.3) @ self.weight
        return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + self.cubic * x**3)))

    def named(self, x):
        return F.gelu(F.dropout(x, 0.3) @ self.weight, approximate="tanh")

    x, weight = torch.randn(3, 40), torch.randn(40, 3) / 4
    gelu = avp_fx.transform(Function(named, weight=weight))(x)
    assert torch.equal(avp_fx.transform(Function(spelled, weight=weight, cubic=0.044715))(x).var, gelu.var)
    other = Function(spelled, weight=weight, cubic=-0.02)
    assert (
        score(avp_fx.transform(other)(x), tiled(other, x)).mean_err
        < 0.1
        < score(gelu, tiled(other, x)).mean_err * 4
    )
