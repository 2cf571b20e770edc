"""Gradients are the same whatever the precision, the passes and the memory. CUDA's tests skip without a GPU."""

import resource
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest
import tiny
import torch

from potluck import UsageError
from potluck.peer.training.hardware import Hardware
from potluck.peer.training.learner import Learner, prepare

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
GIB = 2**30


class Bench:
    def __init__(self, ballast=0, **settings):
        """Each sample in a pass takes `ballast` bytes more."""
        self.task, self.told = tiny.task(task="instruction", **{"per_device_train_batch_size": 8} | settings), []
        self.hardware = Hardware(self.task.args)
        self.model = prepare(tiny.model(self.task, "llama"), self.task, self.hardware)
        records = [self.task.clean({"prompt": "red " * n, "completion": "cat " * (9 - n)}) for n in range(1, 9)]
        self.samples = list(self.task.samples(records, np.random.RandomState(0)))
        self.learner = Learner(
            self.task, self.model, self.hardware, lambda event, *_, **more: self.told.append((event, more.get("size")))
        )
        self.model.lm_head.register_forward_pre_hook(lambda _, inputs: self._weigh_down(len(inputs[0]) * ballast))

    def _weigh_down(self, count):
        torch.empty(count, dtype=torch.uint8, device=self.hardware.device)

    def gradient(self):
        assert self.learner.learn(self.samples).weight == 36 + 8
        return torch.cat([parameter.grad.flatten().cpu() for parameter in self.model.parameters()])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"per_device_train_batch_size": 3}, 1e-5),
        ({"gradient_checkpointing": True}, 1e-5),
        ({"fp16": True}, 0.005),
        ({"bf16": True}, 0.02),
    ],
    ids=str,
)
def test_a_machines_settings_do_not_change_the_gradient(device, settings, tolerance):
    expected, bench = Bench().gradient(), Bench(device=device, **settings)
    assert (bench.gradient() - expected).norm() < tolerance * expected.norm()
    assert bench.model.is_activation_checkpointing == ("gradient_checkpointing" in settings)


@pytest.mark.parametrize("device", DEVICES)
def test_a_batch_that_overflows_is_computed_again_with_a_lower_scale(device):
    expected, bench = Bench().gradient(), Bench(device=device, fp16=True)
    bench.hardware.loss_scale = 2.0**30
    assert (bench.gradient() - expected).norm() < 0.005 * expected.norm()
    assert 1 < bench.hardware.loss_scale < 2**30


@pytest.fixture
def three_gib_left():
    limits = resource.getrlimit(resource.RLIMIT_AS)
    Bench().gradient()  # its threads and libraries take their room first
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 3 * GIB, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="limits the address space")
def test_running_out_of_memory_shrinks_the_passes_and_auto_stops_short_of_it(three_gib_left):
    bench = Bench(ballast=GIB)
    torch.testing.assert_close(bench.gradient(), Bench().gradient())
    assert bench.told == [("batch_resized", 4), ("batch_resized", 2)]
    for ballast, most, size in ((GIB, 64, 2), (0, 20, 16)):
        bench = Bench(ballast, per_device_train_batch_size="auto")
        bench.learner.find_size(bench.samples, most)
        assert bench.learner.size == size
    with pytest.raises(UsageError, match="too little memory for one sample"):
        Bench(ballast=4 * GIB).gradient()


@needs_gpu
def test_auto_stays_under_the_threshold():
    total = torch.cuda.mem_get_info()[1]
    bench = Bench(total // 50, device="cuda", per_device_train_batch_size="auto", gpu_memory_threshold=0.5)
    bench.learner.find_size(bench.samples, 1024)
    assert bench.learner.size == 16


@needs_gpu
def test_a_peer_makes_room_for_its_owners_work_and_takes_it_back():
    total = torch.cuda.mem_get_info()[1]
    bench, expected = Bench(total // 20, device="cuda", gpu_check_interval=1), Bench().gradient()
    program = "import sys, torch\nfor n in sys.stdin: x = None; torch.cuda.empty_cache(); x = torch.empty(int(n), dtype=torch.uint8, device='cuda'); print(flush=True)"  # noqa: E501
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:

        def owner_takes(share):
            owner.stdin.write(b"%d\n" % (share * total))
            owner.stdin.flush()
            assert owner.stdout.readline()

        bench.gradient()
        owner_takes(0.52)
        torch.testing.assert_close(bench.gradient(), expected)
        assert bench.told == [("batch_resized", 4)]
        assert 1 - torch.cuda.mem_get_info()[0] / total < 0.85
        torch.cuda.empty_cache()
        owner_takes(0.83)
        (leaving := threading.Timer(3, owner_takes, [0])).start()
        torch.testing.assert_close(bench.gradient(), expected)
        leaving.join()
        bench.gradient()
    assert bench.told[-2:] == [("paused", None), ("batch_resized", 8)]
