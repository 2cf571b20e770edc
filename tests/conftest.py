import os

import pytest
from hypothesis import settings
from swarm import Swarm

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="disabled")
os.environ.pop("POTLUCK_INVITE", None)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def swarm(tmp_path):
    swarm = Swarm(tmp_path)
    yield swarm
    swarm.close()
    print(swarm.outputs())  # pytest shows this for a failed test
