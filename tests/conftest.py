import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

settings.register_profile(
    "quick",
    max_examples=8,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],  # shrinking captures hundreds of graphs
)
settings.register_profile("fuzz", settings.get_profile("quick"), max_examples=150, derandomize=False)
settings.load_profile("quick")

# The tests run in parallel processes.
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tests make their tensors, such as cuda")


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu: assumes the CPU, and is skipped with another --device")
    if (device := config.getoption("device")) == "cpu":
        return
    try:
        torch.zeros(1, device=device)
    except (AssertionError, RuntimeError) as error:
        raise pytest.UsageError(f"--device {device} cannot be used: {error}") from error
    # Before the tests are collected, since their tables hold tensors.
    torch.set_default_device(device)
    # The tolerances are those of float32.
    torch.backends.cudnn.allow_tf32 = False


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu") and item.config.getoption("device") != "cpu":
        pytest.skip("assumes the CPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
