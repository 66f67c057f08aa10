"""The logic of replaying and of compiling unasked, on a CPU that stands in for a GPU."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import fx, nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import avp_fx
from avp_fx.core import private, probes
from avp_fx.passes.analysis.recordable import is_recordable
from avp_fx.runtime import compiling, cuda_graphs, replay, runner, tiers
from tests.fake_cuda import FakeCuda
from tests.oracles import mlp

CPU = torch.device("cpu")


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "cuda", fake := FakeCuda())
    monkeypatch.setattr(private, "has_triton", lambda: True)
    monkeypatch.setattr(private, "end_allocating_to", lambda *_: None)
    room = replay.Room(CPU, total=4 * 10**6)
    monkeypatch.setattr(tiers, "room_of", lambda _: room)
    monkeypatch.setattr(tiers, "compile_seconds", lambda _: 10)
    with torch.no_grad():
        yield fake


def layer(weight, x):
    return [torch.addmm(weight[0], x, weight), x, x.sum().expand(5, 5)]


def served(compiles=False, eager=layer, compiled=layer, peak=1000):
    """`layer` behind the tiers. Its first argument is a weight."""
    serving = tiers.tiered(SimpleNamespace(graph=fx.Graph()), 1, CPU, compiles)
    return serving(lambda compiles: tiers.Way(compiled if compiles else eager, peak))


def holds(run, weight, x, times=3):
    for _ in range(times):
        torch.testing.assert_close(run(weight, x), layer(weight, x), rtol=0, atol=1e-5)


def test_a_shape_that_recurs_is_replayed_and_its_results_are_the_callers_own(cuda):
    run, weight, inputs = served(), torch.randn(4, 4), torch.randn(5, 3, 4)
    results = [run(weight, x) for x in inputs]
    assert (cuda.recordings, cuda.replays, cuda.waits) == (1, 3, 0)
    torch.testing.assert_close(results, [layer(weight, x) for x in inputs], rtol=0, atol=0)
    assert results[-1][2].stride() == (0, 0)


def test_a_replay_follows_the_weights_and_any_layout(cuda):
    run, weight, x = served(), torch.randn(4, 4), torch.randn(4, 4)
    holds(run, weight, x)
    weight.data.mul_(2)
    holds(run, weight, x)
    assert cuda.recordings == 1
    holds(run, weight.t_(), x)
    weight.data = torch.randn(4, 4)
    for other in (x, x.T, torch.randn(4, 8)[:, ::2], x[0].expand(4, 4), weight):
        holds(run, weight, other)
    with torch.inference_mode():
        holds(run, weight, torch.randn(2, 4))
    holds(run, weight, torch.randn(2, 4))
    # Those of the first two weights are gone.
    assert len(tiers.room_of(CPU)._slots) == cuda.recordings - 2 == 5


def test_weights_that_never_recur_are_not_recorded(cuda):
    run, x = served(), torch.randn(3, 4)
    for weight in torch.randn(10, 4, 4):
        holds(run, weight, x, times=1)
    assert not cuda.recordings


def test_a_parameter_among_the_inputs_is_read_in_place(cuda):
    run, weight = served(), torch.randn(4, 4)
    for _ in range(2):
        holds(run, weight, x := nn.Parameter(torch.randn(3, 4)))
        holds(run, weight, x.add_(1))
    assert cuda.recordings == 2


def test_other_kernel_settings_have_their_own_replay(cuda):
    run, weight, x = served(), torch.randn(4, 4), torch.randn(3, 4)
    holds(run, weight, x)
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        holds(run, weight, x)
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
    holds(run, weight, x)
    assert cuda.recordings == 2


def test_what_must_see_each_operator_gets_no_replay(cuda):
    run, weight, x = served(), torch.randn(4, 4), torch.randn(3, 4)
    with torch.device("cpu"):
        holds(run, weight, x)
    assert cuda.replays == 1
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad(
            run(weight, tracked := x.clone().requires_grad_())[0].sum(), tracked
        )
    torch.testing.assert_close(gradient, weight.sum(1).expand(3, 4))
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(run(weight, forward_ad.make_dual(x, x))[0]).tangent
    torch.testing.assert_close(tangent, x @ weight)
    torch.testing.assert_close(torch.vmap(lambda x: run(weight, x)[0])(x[None])[0], layer(weight, x)[0])
    with FlopCounterMode(display=False) as counter:
        run(weight, x)
    assert counter.get_total_flops() == 2 * 3 * 4 * 4
    cuda.capturing = "the user's"
    holds(run, weight, x)
    assert cuda.replays == 1


def test_threads_get_their_own_results(cuda):
    cuda.is_current_stream_capturing = lambda: False
    run, weight, inputs = served(), torch.randn(64, 64), torch.randn(200, 64, 64)
    with ThreadPoolExecutor(4) as pool:
        found = torch.stack([results[0] for results in pool.map(lambda x: run(weight, x), inputs)])
    torch.testing.assert_close(found, inputs @ weight + weight[0], rtol=0, atol=1e-4)
    assert cuda.replays == 198


@pytest.mark.parametrize("bound", ["count", "memory"])
def test_cycling_shapes_do_not_thrash_and_idle_replays_give_way(bound, cuda, monkeypatch):
    if bound == "count":
        monkeypatch.setattr(replay, "_MOST_REPLAYS", 3)
    else:
        cuda.bytes_a_graph = 300_000
    run, weight = served(peak=cuda.bytes_a_graph), torch.randn(4, 4)
    for rows in [*range(1, 6)] * 40 + torch.randint(1, 6, (200,)).tolist():
        run(weight, torch.ones(rows, 4))
    assert cuda.recordings == 3
    holds(run, weight, torch.randn(9, 4), times=20)
    assert cuda.recordings == 4 and len(tiers.room_of(CPU)._slots) == 3
    del run
    gc.collect()
    assert not tiers.room_of(CPU)._slots


@pytest.mark.parametrize(("estimate", "recordings"), [(2 * 10**6, 0), (1000, 1)])
def test_what_is_over_the_memory_limit_is_not_kept(estimate, recordings, cuda):
    cuda.bytes_a_graph = 2 * 10**6
    holds(served(peak=estimate), torch.randn(4, 4), torch.randn(3, 4), times=40)
    assert (cuda.recordings, cuda.replays) == (recordings, 0)


def test_replays_give_their_memory_to_a_call_that_runs_out(cuda):
    def greedy(weight, x):
        if len(x) > 3 and tiers.room_of(CPU)._slots:
            raise torch.OutOfMemoryError
        return layer(weight, x)

    run, weight = served(eager=greedy), torch.randn(4, 4)
    holds(run, weight, torch.randn(3, 4))
    holds(run, weight, torch.randn(9, 4), times=1)


@pytest.mark.parametrize("error", [RuntimeError("not capturable"), torch.OutOfMemoryError()])
def test_a_failed_recording_is_survived(error, cuda):
    run, weight, x, cuda.failure = served(), torch.randn(4, 4), torch.randn(3, 4), error
    holds(run, weight, x)
    cuda.failure = None
    holds(run, weight, x, times=40)
    assert bool(cuda.replays) == isinstance(error, torch.OutOfMemoryError) and gc.isenabled()


def test_probes_outlive_their_cache_and_are_not_made_in_a_recording(cuda, monkeypatch):
    monkeypatch.setattr(probes, "_remembered", {})
    made, real = [], probes._in_slabs
    monkeypatch.setattr(probes, "_in_slabs", lambda *key: made.append(weakref.ref(x := real(*key))) or x)

    def probed(weight, x):
        probes._remembered.clear()
        return [x * probes.COLUMNS([4], 2, 0, CPU)]

    run, weight = served(eager=probed), torch.ones(1)
    run(weight, torch.ones(4)), run(weight, torch.ones(4))
    assert cuda.recordings == 1 and [x() is None for x in made] == [True, False]


def calls_until_compiled(run, compiled, most=300):
    weight, x = torch.randn(4, 4), torch.randn(3, 4)
    return next((count for count in range(most) if holds(run, weight, x, times=1) or compiled), None)


def noting(calls):
    return lambda *tensors: calls.append(1) or layer(*tensors)


def test_it_compiles_once_that_would_have_paid_and_replays_that_too(cuda):
    cuda.eager_seconds = cuda.replay_seconds = 1.0
    run = served(None, compiled=noting(calls := []))
    assert 20 <= calls_until_compiled(run, calls) <= 24
    holds(run, torch.randn(4, 4), torch.randn(3, 4), times=10)
    assert (cuda.recordings, len(tiers.room_of(CPU)._slots), len(calls)) == (2, 1, 4)


def test_shapes_that_never_recur_count_too(cuda):
    cuda.eager_seconds = 1.0
    run = served(None, compiled=noting(calls := []))
    for rows in range(1, 25):
        run(torch.ones(4, 4), torch.ones(rows, 4))
    assert calls and not cuda.recordings


@pytest.mark.parametrize("why", ["launch-bound", "busy", "no triton", "old", "told not to"])
def test_it_does_not_compile(why, cuda, monkeypatch):
    cuda.eager_seconds, cuda.replay_seconds = 1.0, 1e-3 if why == "launch-bound" else 1.0
    cuda.is_busy, cuda.capability = why == "busy", (6 if why == "old" else 9, 0)
    monkeypatch.setattr(private, "has_triton", lambda: why != "no triton")
    run = served(False if why == "told not to" else None, compiled=noting(calls := []))
    assert calls_until_compiled(run, calls, most=50) is None
    assert (cuda.recordings, cuda.replays, cuda.waits) == (1, 48, 0)


def test_a_failed_compile_raises_only_if_it_was_asked_for(cuda):
    def broken(*_):
        raise RuntimeError("no C compiler")

    cuda.eager_seconds = cuda.replay_seconds = 1.0
    with pytest.warns(UserWarning, match="no C compiler") as caught:
        calls_until_compiled(served(None, compiled=broken), [], most=80)
    assert len(caught) == 1 and cuda.replays > 70
    with pytest.raises(RuntimeError, match="no C compiler"):
        served(True, compiled=broken)(torch.ones(4, 4), torch.ones(3, 4))


@torch.library.custom_op("tiers_test::foreign", mutates_args=())
def foreign(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


foreign.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("function", "recordable"),
    [
        (lambda x, at: torch.linalg.qr(x[at] * torch.ones((), device="cpu"))[0], True),
        (lambda x, at: x[at > 0], False),
        (lambda x, at: x.index_put((at > 0,), x[0]), False),
        (lambda x, at: x * at[0].item(), False),
        (lambda x, at: x * torch.rand((), device="cpu"), False),
        (lambda x, at: x + torch.ones(3, device="cpu").to(x.device), False),
        (lambda x, at: torch.linalg.eigh(x)[0], False),
        (lambda x, at: foreign(x), False),
    ],
)
def test_what_cannot_be_recorded_is_known_from_the_graph(function, recordable):
    inputs = torch.ones(3, 3, device="meta"), torch.ones(3, dtype=torch.long, device="meta")
    module = make_fx(function, tracing_mode="symbolic")(*inputs)
    assert is_recordable(module, torch.device("meta")) == recordable


def test_a_transformed_model_in_pieces_is_one_replay(cuda, monkeypatch):
    monkeypatch.setattr(runner, "chunk_bytes", lambda _: 2**11)
    model, inputs = mlp(4, 8, 8, 3).eval(), torch.randn(3, 12, 4)
    net, built = avp_fx.transform(model), []
    eager = compiling.executable
    monkeypatch.setattr(runner, "executable", lambda x, compiles: built.append(compiles) or eager(x, False))

    def follows():
        found = [net(x) for x in inputs]
        with torch.enable_grad():
            wanted = [net(x) for x in inputs]
        for ours, theirs in zip(found, wanted, strict=True):
            assert torch.equal(ours.mean, theirs.mean) and torch.equal(ours.covariance(), theirs.covariance())

    follows()
    assert (cuda.recordings, cuda.replays) == (1, 1)
    model[0].weight.mul_(2)
    follows()
    model.load_state_dict(copy.deepcopy(mlp(4, 8, 8, 3).state_dict()), assign=True)
    follows()
    assert (cuda.recordings, cuda.replays) == (2, 5) and not any(built)
    cuda.eager_seconds = 100.0
    for rows in (5, 6):
        net(inputs[0, :rows])
    assert any(built)
    net.freeze()
    before = cuda.replays
    follows()
    assert cuda.replays > before


@pytest.mark.parametrize("stratified", [True, False])
def test_a_replayed_sampler_draws_afresh_and_as_the_eager_one_would(stratified, cuda):
    sampler, x = avp_fx.monte_carlo(mlp(4, 8, 8, 3), 8, stratified=stratified), torch.randn(3, 4)
    torch.manual_seed(0)
    with torch.enable_grad():
        wanted = [sampler(x) for _ in range(4)]
    torch.manual_seed(0)
    found = [sampler(x) for _ in range(4)]
    assert cuda.replays == 2 and not torch.equal(found[2].mean, found[3].mean)
    for ours, theirs in zip(found, wanted, strict=True):
        torch.testing.assert_close((ours.mean, ours.covariance()), (theirs.mean, theirs.covariance()))


def test_a_chunk_follows_the_size_of_the_gpu(monkeypatch):
    sizes = []
    for total in (0, 2**32, 2**34, 2**38):
        monkeypatch.setattr(runner, "total_bytes", lambda _, total=total: total)
        sizes.append(runner.chunk_bytes(torch.device("cuda")))
    assert sizes == [2**29, 2**28, 2**30, 2**32 - 1]


def test_dynamos_limit_on_recompiles_does_not_apply(monkeypatch):
    real = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **_: real(function, backend="eager", fullgraph=True)
    )
    model, x = nn.Sequential(nn.Tanh(), nn.Dropout(0.5)), torch.randn(6, 4)
    nets = [avp_fx.monte_carlo(model, 8, compile=True) for _ in range(2)]
    with torch._dynamo.config.patch(recompile_limit=1):
        for net in (*nets, avp_fx.transform(model, compile=True, verify=False)):
            for y in (x, x.T.contiguous().T, x[:3].clone().requires_grad_()):
                torch.testing.assert_close(net(y).var, y.tanh().square(), rtol=1e-4, atol=1e-5)
