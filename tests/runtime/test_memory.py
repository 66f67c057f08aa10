"""A call that will not fit is refused before it takes the memory, and one that fits is not."""

import pytest
import torch
from torch import nn

import avp_fx
from avp_fx.core import free_memory as system
from tests.oracles import Function, mlp

pytestmark = pytest.mark.cpu
MIB, CPU = 2**20, torch.device("cpu")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Writes the files of a made-up system."""
    monkeypatch.setattr(system, "_PROC", tmp_path)

    def write(available=2**20, **files):
        files["meminfo"] = f"MemTotal: {2**40} kB\nMemFree: 1 kB\nMemAvailable:   {available * 1024} kB\n"
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text).format(root=tmp_path))

    return write


@pytest.fixture
def largest(monkeypatch):
    """The sizes, in MiB, of the real tensors that convolutions and copies make."""
    sizes = [0]

    def watched(function):
        def call(*args, **kwargs):
            result = function(*args, **kwargs)
            if type(result) is torch.Tensor:
                sizes.append(result.nbytes / MIB)
            return result

        return call

    for owner, name in ((nn.Conv2d, "forward"), (nn.Linear, "forward"), (torch.Tensor, "clone")):
        monkeypatch.setattr(owner, name, watched(getattr(owner, name)))
    return sizes


def segmenter():
    layers = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Dropout(0.2), nn.Conv2d(32, 32, 3), nn.ReLU()
    return nn.Sequential(*layers, nn.Conv2d(32, 2, 3))


def test_the_tightest_limit_of_nested_containers_counts_and_the_file_cache_does_not(machine):
    machine(
        **{
            "self/cgroup": "0::/pod/job\n",
            "self/mountinfo": "30 25 0:26 / {root}/v2 rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n",
            "v2/pod/job/memory.max": "max\n",
            "v2/pod/memory.max": 900 * MIB,
            "v2/pod/memory.current": 800 * MIB,
            "v2/pod/memory.stat": f"anon {500 * MIB}\ninactive_file {200 * MIB}\nactive_file {100 * MIB}\n",
        }
    )
    assert system.free_memory(CPU) == (400 * MIB, "under the container's memory limit")
    machine(available=300)
    assert system.free_memory(CPU) == (300 * MIB, "on this machine")


def test_a_version_1_container_whose_mount_is_its_own_group(machine):
    machine(
        **{
            "self/cgroup": "5:cpu:/other\n4:memory:/docker/abc\n0::/\n",
            "self/mountinfo": "40 36 0:36 /docker/abc {root}/v1 ro - cgroup cgroup rw,memory\n",
            "v1/memory.limit_in_bytes": 512 * MIB,
            "v1/memory.usage_in_bytes": 312 * MIB,
            "v1/memory.stat": f"total_inactive_file {50 * MIB}\n",
        }
    )
    assert system.free_memory(CPU)[0] == 250 * MIB


def test_the_limit_on_address_space(machine, monkeypatch):
    resource = pytest.importorskip("resource")
    machine(**{"self/status": "Name:\tpython\nVmSize:\t  716800 kB\n"})
    limits = {resource.RLIMIT_AS: 1000 * MIB}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limits.get(kind, resource.RLIM_INFINITY),) * 2)
    assert system.free_memory(CPU)[0] == 300 * MIB


def test_a_gpu_counts_what_pytorch_holds_unused(monkeypatch):
    for name, value in {"mem_get_info": (3, 80), "memory_reserved": 50, "memory_allocated": 10}.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, value=value: value)
    assert system.free_memory(torch.device("cuda"))[0] == 43


@pytest.mark.parametrize(
    ("make", "side"), [(avp_fx.transform, 1100), (avp_fx.transform, 30000), (avp_fx.monte_carlo, 3000)]
)
def test_a_first_call_is_refused_before_the_model_runs(machine, largest, make, side):
    """At a side of 1100 the model itself would fit, and only the plan does not."""
    machine(available=700)
    with pytest.raises(avp_fx.PlanTooLargeError, match=r"0\.68 GiB are free on this machine"):
        make(segmenter())(torch.zeros(()).expand(1, 3, side, side))
    assert max(largest) < 1


@pytest.mark.parametrize("make", [avp_fx.transform, avp_fx.monte_carlo])
@pytest.mark.parametrize("sizes", [(2, 4096, 2), (2, 4, 4096)], ids=["prefix", "output"])
@torch.no_grad()
def test_a_later_call_counts_the_prefix_and_the_output(machine, make, sizes):
    net = make(mlp(*sizes))
    net(torch.randn(3, 2))
    machine(available=300)
    with pytest.raises(avp_fx.PlanTooLargeError):
        net(torch.randn(30000, 2))
    assert net(torch.randn(5, 2)).shape == (5, sizes[-1])


def test_rows_that_fit_in_pieces_are_not_refused_unless_gradients_keep_them(machine, largest):
    model = nn.Sequential(nn.Dropout(0.2), nn.Linear(2, 512), nn.ReLU(), nn.Linear(512, 1))
    net, x = avp_fx.transform(model, cov="diag"), torch.randn(50000, 2)
    machine(available=150)
    with torch.no_grad(), pytest.warns(avp_fx.DroppedCorrelationWarning):
        torch.testing.assert_close(net(x).var[-3:], net(x[-3:]).var)
    assert max(largest) < 20
    with torch.enable_grad(), pytest.raises(avp_fx.PlanTooLargeError, match="no_grad"):
        net(x)


def test_a_rehearsal_leaves_no_fake_tensor_in_a_cache_of_the_models():
    scales = {}

    def forward(self, x):
        return self.body(x * scales.setdefault(x.shape[1], torch.arange(x.shape[1]).float().sqrt()))

    net = avp_fx.transform(Function(forward, body=mlp(2048, 4, 2)))
    assert net(torch.randn(8, 2048)).var.isfinite().all() and type(scales[2048]) is torch.Tensor
