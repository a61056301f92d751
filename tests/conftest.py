import os

import pytest
from hypothesis import HealthCheck, Phase, settings

from pipeline.runtime.gpu import find_gpu

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=10,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],
)
settings.register_profile("brief", settings.get_profile("seeded"), max_examples=2)
settings.load_profile("seeded")
os.environ["NO_COLOR"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and isinstance(gpu := find_gpu(), str):
        pytest.skip(gpu)


def pytest_xdist_auto_num_workers():
    """Tests that measure a GPU's memory must have it to themselves, so only a machine with none runs in parallel."""
    return min(len(os.sched_getaffinity(0)), 8) if isinstance(find_gpu(), str) else 0
