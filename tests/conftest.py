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


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
