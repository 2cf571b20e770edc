import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from potluck.testing.swarm import Swarm

from support.hub_stand_in import Hub

# Libraries read these when they are imported. No test can reach the real Hub, or use the developer's token.
_hub, _home = Hub(), tempfile.TemporaryDirectory()
os.environ.update(HF_ENDPOINT=_hub.url, HF_HOME=_home.name, HF_HUB_DISABLE_XET="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false")
for name in ("POTLUCK_INVITE", "POTLUCK_IDENTITY", "POTLUCK_FOUNDER_KEY", "HF_TOKEN", "WANDB_API_KEY"):
    os.environ.pop(name, None)
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture
def hub():
    _hub.reset()
    return _hub


@pytest.fixture
def swarm(tmp_path):
    swarm = Swarm(tmp_path, warm=True)
    yield swarm
    swarm.close()
    print(swarm.outputs())  # pytest shows this for a failed test
