"""`probs`, `entropy` and `mutual_information`: one shared pass, in pieces, that is never stale."""

import pickle
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from avp_fx.core.correlation import Correlation, from_gram, from_matrix
from avp_fx.core.rows import Rows
from avp_fx.results import last_read
from avp_fx.results.result import Link, Moments


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen += [] if op.is_view else [op]
        return op(*args, **kwargs or {})


def operators(run):
    with Operators() as mode:
        run()
    return len(mode.seen)


def reads(result, dim=-1):
    return result.probs(dim), result.entropy(dim), result.mutual_information(dim)


def table(rows=5, classes=4, skew=True):
    factor = torch.randn(rows, classes, classes)
    gram = factor @ factor.mT
    correlation = from_gram(gram, Rows(((rows,), (classes,)), (0,)))
    var, skew = gram.diagonal(0, 1, 2).clone(), torch.rand(rows, 1) if skew else None
    return Moments.trusted(2 * torch.randn(rows, classes), var, correlation, skew=skew)


def sketched(*shape, rank=8, kind="sketch"):
    columns = torch.randn(rank, *shape) / rank**0.5
    columns = columns - columns.mean(0) if kind == "samples" else columns
    correlation = Correlation(columns, kind=kind, independent=(0,))
    return Moments.trusted(2 * torch.randn(shape), columns.square().sum(0), correlation)


def one_layer():
    weight, noise = torch.randn(3, 6), torch.rand(2, 6, 5, 7)
    var = torch.einsum("kc,bchw->bkhw", weight.square(), noise)
    return Moments.trusted(torch.randn(var.shape), var, from_matrix(weight, noise, 1, (0, 2, 3)))


def wide_head(rank=32):
    hidden, weight = torch.randn(rank, 2, 3, 6) / rank**0.5, torch.randn(300, 6) / 3
    var = (hidden @ weight.T).square().sum(0)
    correlation = Correlation(hidden, weight, kind="head", independent=(0,))
    return Moments.trusted(2 * torch.randn(var.shape), var, correlation)


RESULTS = {
    "table": (table, -1),
    "table without skew": (lambda: table(skew=False), -1),
    "many classes": (lambda: sketched(5, 300, rank=32), -1),
    "map": (lambda: sketched(2, 3, 5, 7), 1),
    "map with a gain and noise": (lambda: one_layer().scaled(0.7, 0.7).with_aleatoric(0.2), 1),
    "samples": (lambda: sketched(2, 3, 5, 7, rank=20, kind="samples"), 1),
    "tokens": (lambda: sketched(2, 5, 4, rank=24), -1),
    "wide head": (wide_head, -1),
    "thin wide head": (lambda: wide_head(8), -1),
    "binary": (table, None),
}
each_result = pytest.mark.parametrize(("build", "dim"), RESULTS.values(), ids=RESULTS)


@each_result
def test_the_later_reads_cost_next_to_nothing(build, dim):
    result = build()
    assert operators(lambda: result.probs(dim)) > 20
    assert operators(lambda: (result.entropy(dim), result.mutual_information(dim))) <= 40
    assert operators(lambda: result.probs(dim)) <= 5


@each_result
def test_pieces_change_nothing(build, dim, monkeypatch):
    result = build()
    whole = reads(result, dim)
    for elements in (150, 1500):
        monkeypatch.setattr("avp_fx.core.entries._ELEMENTS_AT_ONCE", elements)
        monkeypatch.setattr("avp_fx.results.logits._MOST_COLUMN_ENTRIES", 16 * elements)
        torch.testing.assert_close(reads(result.detach(), dim), whole, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("bfloat16", [False, True])
def test_a_wide_head_agrees_with_its_gaussian(bfloat16, monkeypatch):
    monkeypatch.setattr("avp_fx.results.logits._LEAST_WEIGHTS_FOR_BFLOAT16", 0)
    monkeypatch.setattr("avp_fx.core.precision.has_bfloat16", lambda _: bfloat16)
    result = wide_head()
    hidden, weight = result._correlation.head
    probs = (result.mean + torch.einsum("sr,r...->s...", torch.randn(4000, 32), hidden) @ weight.T).softmax(
        -1
    )
    information = torch.special.entr(probs.mean(0)).sum(-1) - torch.special.entr(probs).sum(-1).mean(0)
    # 64 independent samples miss by an eighth of the deviation.
    assert (result.probs() - probs.mean(0)).norm() < probs.std(0).norm() / 8
    assert (result.mutual_information() - information).norm() < 0.06 * information.norm()


WRITES = {
    "mean": lambda x: x.mean[:, 0].add_(1),
    "data": lambda x: x.mean.data.mul_(0.5),
    "var": lambda x: x.epistemic_var.mul_(4),
    "noise": lambda x: x.aleatoric_var[:, 0].add_(1),
    "a new mean": lambda x: setattr(x, "mean", -x.mean),
    "what was returned": lambda x: [found.zero_() for found in reads(x)],
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_no_read_is_stale_after_a_write(write, mode):
    with mode():
        result = sketched(3, 4).with_aleatoric(torch.rand(3, 4))
        reads(result)
        WRITES[write](result)
        torch.testing.assert_close(reads(result), reads(result.detach()), atol=0, rtol=0)


def test_a_write_to_a_covariance_or_another_axis_is_seen():
    result = table()
    reads(result)
    result.covariance().mul_(torch.eye(4))
    for dim in (-1, None, 0):
        torch.testing.assert_close(reads(result, dim), reads(result.detach(), dim), atol=0, rtol=0)
        reads(result, dim)


def test_nothing_is_pickled_or_outlives_the_result():
    result = table()
    before = len(pickle.dumps(result))
    reads(result)
    assert len(pickle.dumps(result)) == pytest.approx(before, abs=20)
    kept = weakref.ref(last_read._notes[0].found.probs)
    del result
    assert kept() is None


def test_what_inference_mode_found_serves_outside_it_and_autocast_changes_nothing():
    result = sketched(3, 4)
    with torch.inference_mode(), torch.autocast(result.mean.device.type):
        result.probs()
    assert not result.probs().is_inference()
    torch.testing.assert_close(reads(result), reads(result.detach()), atol=0, rtol=0)


@pytest.mark.parametrize("dim", [-1, None])
def test_each_read_has_a_gradient_of_its_own(dim):
    mean, var = torch.randn(2, 3, 4).double().requires_grad_(), torch.rand(2, 3, 4).double().requires_grad_()
    assert torch.autograd.gradcheck(
        lambda *x: reads(Moments(*x), dim), (mean, var), fast_mode=True, check_forward_ad=True
    )
    result = Moments(mean, var)
    with torch.no_grad():
        reads(result, dim)
    for found in reads(result, dim):
        assert torch.autograd.grad(found.square().sum(), mean)[0].any()


@pytest.mark.parametrize("dim", [-1, None])
def test_masked_and_certain_classes(dim):
    mean = torch.tensor([[30.0, 0.0, -torch.inf], [1.0, 0.0, torch.finfo().min]], requires_grad=True)
    probs, entropy, information = reads(Moments(mean, 1.0), dim)
    assert not probs[:, 2].any() and torch.autograd.grad(information.sum(), mean)[0].isfinite().all()
    assert entropy.flatten()[0] < 1e-10 and information.flatten()[0] < 1e-10


@each_result
def test_no_rows_and_no_draws(build, dim):
    result = build()
    assert result[:0].sample(3).shape == (3, 0, *result.shape[1:])
    assert result.sample(0).shape == (0, *result.shape)
    assert [x.shape for x in reads(result[:0], dim)] == [x[:0].shape for x in reads(result, dim)]


def test_the_interval_of_a_probability_keeps_its_digits_in_float32():
    mean = torch.tensor([1e-9, 1e-4, 0.3, 0.5, 0.999])
    var = mean * (1 - mean) * torch.tensor([0, 1e-9, 1e-4, 0.3])[:, None]
    result = Moments(mean.expand_as(var), var).marked(Link("sigmoid"))
    wanted = [x.float() for x in result.to(torch.float64).interval(0.9)]
    torch.testing.assert_close(list(result.interval(0.9)), wanted, atol=0, rtol=2e-3)


def test_reads_export_and_compile():
    class Reads(torch.nn.Module):
        def forward(self, mean, var):
            result = Moments.trusted(mean, var)
            return *reads(result), result.probs(None)

    inputs = [(torch.randn(rows, 3), torch.rand(rows, 3)) for rows in (4, 6)]
    shapes = [{0: torch.export.Dim.DYNAMIC}] * 2
    program = torch.export.export(Reads(), inputs[0], dynamic_shapes=shapes).module()
    for run in (program, torch.compile(Reads(), fullgraph=True, backend="eager")):
        torch.testing.assert_close(run(*inputs[1]), Reads()(*inputs[1]))
