"""Only a trainer's own flag lets transformers fetch code from the Hub. The processes here start as a user's do."""

import json
import subprocess
import sys

import pytest

from potluck import UsageError
from potluck.cli import read_command
from potluck.peer.models import loading
from potluck.testing.swarm import POTLUCK, Swarm

from support import tiny
from support.commands import run_of

# RWKV fetches its kernel whenever it is built beside a GPU, whatever USE_HUB_KERNELS says. This tells it of one.
BESIDE_A_GPU = """
import transformers.models.rwkv.modeling_rwkv as rwkv
from potluck.tasks import CausalLM

rwkv.is_ninja_available = rwkv.is_torch_cuda_available = lambda: True

class BesideAGpu(CausalLM):
    name = "beside-a-gpu"
"""


@pytest.fixture
def cold(tmp_path):
    swarm = Swarm(tmp_path)
    yield swarm
    swarm.close()
    print(swarm.outputs())


@pytest.fixture
def rwkv_run(tmp_path):
    (task := tmp_path / "task.py").write_text(BESIDE_A_GPU)
    run = run_of(tmp_path, task="beside-a-gpu", task_file=task, device="cpu", total_steps=1)
    config = {"model_type": "rwkv", "vocab_size": len(tiny.WORDS), "hidden_size": 16, "num_hidden_layers": 2}
    (tmp_path / "rwkv.json").write_text(json.dumps(config))
    return run | {"model_config_path": tmp_path / "rwkv.json"}


def kernel_requests(hub):
    return [path for path, _ in hub.requests if "kernels" in path]


def test_no_command_and_no_worker_asks_for_the_kernel_of_a_runs_model(cold, hub, rwkv_run):
    eager, own = {"USE_HUB_KERNELS": "1"}, {name: rwkv_run[name] for name in ("task_file", "dataset", "device")}
    aux = cold.command("aux", "aux", env=eager, dashboard=False, eval_steps=1, **rwkv_run | {"total_steps": 2})
    cold.command("trainer", "peer", env=eager, max_steps=1, **own, **aux.address).finish()
    aux.wait_for("eval", lambda event: event["step"] == 1)  # by its worker
    words = ["eval", str(cold.root / "trainer" / "model"), "--task_file", str(own["task_file"]), "--device", "cpu"]
    assert "held-out loss" in cold.start("eval", [*POTLUCK, *words], eager).finish().output
    assert not kernel_requests(hub)


def test_the_peers_own_flag_lets_it(cold, hub, rwkv_run):
    cold.command("peer", "peer", use_kernels=True, **rwkv_run).finish()
    assert kernel_requests(hub)


@pytest.mark.gpu
@pytest.mark.parametrize("asked", [False, True])
def test_a_pretrained_llama_on_a_gpu_asks_for_kernels_only_with_the_flag(cold, hub, tmp_path, asked):
    run = {name: value for name, value in run_of(tmp_path).items() if not name.endswith("_path")}
    model = tiny.pretrained(tmp_path / "pretrained", tiny.model(tiny.task(), "llama"))
    peer = cold.command("peer", "peer", model_name_or_path=model, use_kernels=asked, **run)
    assert peer.process.wait(120) in ((0, 2) if asked else (0,))  # this Hub has no kernels to give
    assert "Traceback" not in peer.output
    assert bool(kernel_requests(hub)) == asked


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation", "_attn_implementation_internal"])
def test_a_config_cannot_name_a_kernel(hub, tmp_path, key):
    config = json.dumps(tiny.config("llama").to_dict() | {key: "kernels-community/flash-attn2"})
    (tmp_path / "config.json").write_text(config)
    hub.public["lab/model"] = {"config.json": config.encode()}
    for source in (str(tmp_path), "lab/model"):
        assert loading.new_model(tiny.task(), loading.load_config(source)).config._attn_implementation == "sdpa"
    assert not kernel_requests(hub)


def test_only_a_trainer_takes_the_flag_and_the_library_changes_nothing():
    for command in ("aux", "eval"):
        with pytest.raises(UsageError, match="--use_kernels has no effect"):
            read_command([command, "--use_kernels"])
    script = """
import os
os.environ.pop("USE_HUB_KERNELS", None)
import potluck, potluck.commands, potluck.tasks, transformers
potluck.CollaborativeOptimizer, potluck.CollaborativeTrainer
print(os.environ.get("USE_HUB_KERNELS"), transformers.utils.is_kernels_available())
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "None True\n"
