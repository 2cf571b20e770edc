"""Gradients are the same whatever the precision, the passes and the memory. CUDA's tests skip without a GPU."""

import resource
import subprocess
import sys
import threading
import warnings

import psutil
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from potluck import UsageError
from potluck.peer.optim import algorithms
from potluck.peer.tasks import losses
from potluck.peer.training import accumulation
from potluck.peer.training.evaluation import evaluate

from support.bench import Bench
from support.marks import DEVICES

GIB = 2**30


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
    bench.forward_backward.scale.scaler = torch.amp.GradScaler(device, init_scale=2.0**30)
    assert (bench.gradient() - expected).norm() < 0.005 * expected.norm()
    assert 1 < bench.forward_backward.scale.value < 2**30
    assert not bench.told


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("auto", [False, True])
def test_what_outgrows_fp16_is_computed_in_float32_and_auto_stays_with_that(device, auto):
    exact, bench = Bench().outgrow_fp16(), Bench(device=device, fp16=True).outgrow_fp16()
    bench.hardware.may_change_precision = auto
    scores = [evaluate(each.task, each.model, each.samples, each.hardware).loss for each in (bench, exact)]
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)
    for _ in range(4):
        assert (bench.gradient() - exact.gradient()).norm() < 1e-4 * exact.gradient().norm()
    assert [event for event, _ in bench.told] == ["overflow", "device"][: 1 + auto]
    assert bench.hardware.precision == (torch.float32 if auto else torch.float16)


@pytest.mark.parametrize("non_finite", ["loss", "gradient"])
def test_a_batch_that_is_finite_in_no_precision_leaves_the_scale_as_it_was(non_finite):
    bench = Bench(fp16=True)
    if non_finite == "loss":
        bench.model.lm_head.weight.data[0, 0] = torch.nan
    else:
        bench.model.lm_head.weight.register_hook(lambda gradient: gradient * torch.nan)
    assert not bench.forward_backward.compute(bench.samples).finite
    assert (bench.forward_backward.scale.value, bench.told) == (2**16, [])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("settings", [{"precision": "auto"}, {"fp16": True}, {"gradient_checkpointing": True}], ids=str)
def test_a_batch_waits_for_a_gpu_once(monkeypatch, kind, settings):
    monkeypatch.setattr(losses, "CHUNK_VALUES", 1000)
    bench = Bench(kind=kind, device="cuda", per_device_train_batch_size=3, **settings)
    bench.gradient()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            bench.forward_backward.compute(bench.samples)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(syncs := [(w.filename, w.lineno) for w in caught if "synchronizing" in str(w.message)]) == 1, syncs


def test_muons_operations_are_counted_rightly_and_made_small_beside_a_batch():
    bench = Bench(optim="muon", layers=2)
    task, model = bench.task, bench.model
    bench.gradient()
    with FlopCounterMode(display=False) as counter:
        algorithms.from_settings(task.args, model)(list(model.parameters())).step()
    assert accumulation.muon_flops(task, model) == counter.get_total_flops()
    passes = accumulation.passes_for_muon(task, model, bench.samples, 2)
    a_pass = 6 * model.num_parameters() * 2 * len(bench.samples[0]["input_ids"])
    assert (passes - 1) * a_pass < 20 * counter.get_total_flops() <= passes * a_pass
    assert accumulation.passes_for_muon(Bench().task, model, bench.samples, 2) == 1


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
        bench.forward_backward.find_size(bench.samples, most, copies=1)
        assert bench.forward_backward.size == size
    with pytest.raises(UsageError, match="too little memory for one sample"):
        Bench(ballast=4 * GIB).gradient()


@pytest.mark.parametrize("helps", [True, False])
def test_the_peers_copies_are_offloaded_before_it_gives_up(helps):
    bench, offloads = Bench(), []

    def fail_while_full(*_):
        if not (helps and offloads):
            raise torch.OutOfMemoryError

    bench.model.lm_head.register_forward_pre_hook(fail_while_full)
    bench.forward_backward.offload = lambda: not offloads.append(len(bench.told))
    if helps:
        torch.testing.assert_close(bench.gradient(), Bench().gradient())
        assert ([size for _, size in bench.told], offloads) == ([4, 2, 1, 8], [3])
    else:
        with pytest.raises(UsageError, match="too little memory for one sample"):
            bench.gradient()


@pytest.mark.parametrize(("spare", "copies", "size"), [(19, 1, 16), (19, 3, 8), (5.5, 3, 2), (6.5, 1, 2), (6, 3, 1)])
def test_auto_leaves_room_for_the_optimizer_and_for_the_copies_if_they_fit_at_all(spare, copies, size):
    """In sizes of the weights, of which a sample takes one too."""
    bench = Bench(per_device_train_batch_size="auto")
    weights, room, rows = 4 * bench.model.num_parameters(), bench.forward_backward._budget, []
    bench.model.lm_head.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    room.is_own_memory, room.spare = True, lambda: spare * weights
    room.used_by = lambda work: work() and rows[-1] * weights
    bench.forward_backward.find_size(bench.samples, 64, copies)
    assert bench.forward_backward.size == size


@pytest.mark.gpu
@pytest.mark.whole_gpu
def test_auto_stays_under_the_threshold():
    total = torch.cuda.mem_get_info()[1]
    bench = Bench(total // 50, device="cuda", per_device_train_batch_size="auto", gpu_memory_threshold=0.5)
    bench.forward_backward.find_size(bench.samples, 1024, copies=1)
    assert bench.forward_backward.size == 16
    assert torch.cuda.max_memory_allocated() < total // 50


@pytest.mark.gpu
@pytest.mark.whole_gpu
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
