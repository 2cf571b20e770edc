"""The stand-in accelerator refuses and counts what it claims to. It cannot be removed, so each test has a process."""

import copy
import functools
import io
import os
import sys
import threading
from pathlib import Path

import pytest
import torch

from potluck.testing.swarm import Swarm, read_lines

from support import ROOT
from support.accelerator import on_device

DEVICE, BODIES = "standin", {}


def in_process(warm=True, **options):
    def decorate(body):
        def test(tmp_path):
            swarm = Swarm(tmp_path, warm)
            try:
                env = on_device(**options)
                env["PYTHONPATH"] += os.pathsep + str(ROOT / "tests")
                swarm.start("peer", [sys.executable, __file__, body.__name__], env).finish()
            finally:
                swarm.close()

        BODIES[body.__name__] = body
        return test

    return decorate


def logged(action):
    """What an action adds to the log, as a word or a tuple for each entry."""
    path = Path(os.environ["FAULT_FOLDER"]) / "device.jsonl"
    before = len(read_lines(path))
    action()
    entries = read_lines(path)[before:]
    return [e.get("why") or e.get("during") or (e["direction"], e["bytes"], e["pinned"]) for e in entries]


@in_process(warm=False)
def test_it_refuses_what_cuda_refuses():
    assert torch.accelerator.current_accelerator(check_available=True).type == DEVICE
    here, host = torch.ones(4, device=DEVICE), torch.ones(4)
    weight = torch.nn.Parameter(here.clone())
    weight.grad = here
    optimizer = torch.optim.AdamW([weight], fused=True)
    optimizer.step()
    optimizer.state[weight]["step"] = torch.tensor(1.0)
    for mixed in (
        lambda: here + host,
        lambda: torch.cat([host, here]),
        lambda: host.sum().add_(here.sum()),
        lambda: host[here.long()],
        lambda: here.index_select(0, host.long()),
        lambda: torch._foreach_add_([here], [host]),
        lambda: here.normal_(generator=torch.Generator()),
        optimizer.step,
    ):
        with pytest.raises(RuntimeError, match="device"):
            mixed()
    with pytest.raises(TypeError, match="numpy"):
        here.numpy()
    assert (here * host.sum()).tolist() == [4] * 4


@in_process()
def test_it_computes_what_the_cpu_does():
    def compute(device):
        values = torch.arange(12.0, device=device).sin()
        top, out = values.abs().topk(3).indices.sort().values, torch.empty(0, device=device)
        values.view(3, 4)[:, 1].mul_(2)
        values.index_copy_(0, top, values.gather(0, top) + 1).scatter_(0, top[:1], 5.0)
        torch.cat([values, values.index_select(0, top)], out=out)
        out[out < 0] = 0.5
        weight, saved = torch.nn.Parameter(torch.zeros(1)), io.BytesIO()
        weight.data = copy.deepcopy(out)
        optimizer, scaler = torch.optim.AdamW([weight], fused=True), torch.amp.GradScaler(device)
        scaler.scale(weight.square().sum()).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grads_with_norm_([weight], 1.0, torch.nn.utils.get_total_norm([weight.grad]))
        scaler.step(optimizer)
        scaler.update()
        torch.save(weight.detach(), saved)
        views = [values.view(dtype) for dtype in (torch.uint8, torch.int32, torch.int64)]
        views += [views[1] & 0xFF00 | 1, views[1] >> 3, views[0] % 7, 2**values]
        return [out, weight.grad, torch.load(io.BytesIO(saved.getvalue())), *views]

    results = compute(DEVICE)
    assert {result.device.type for result in results} == {DEVICE}
    torch.testing.assert_close(results, compute("cpu"), check_device=False)
    with torch.autocast(DEVICE, torch.bfloat16):
        product = torch.nn.Linear(15, 2, device=DEVICE)(results[0])
        assert (product.dtype, product.softmax(0).dtype) == (torch.bfloat16, torch.float32)


@in_process()
def test_it_counts_syncs_and_transfers():
    here, host, pinned = torch.ones(4, device=DEVICE), torch.ones(4), torch.empty(8, pin_memory=True)[4:]
    assert pinned.is_pinned() and host.pin_memory().is_pinned() and not host.is_pinned()
    assert logged(lambda: (here * 2).topk(2).values.half().clone()) == []
    assert logged(lambda: (here.sum().item(), here.nonzero(), here.equal(here))) == ["item", "nonzero", "equal"]
    assert logged(lambda: here[here > 0]) == ["mask"]
    assert logged(here.tolist) == [("to_host", 16, False), "to_host"]
    assert logged(lambda: torch.tensor(1.0, device=DEVICE)) == [("to_device", 4, False), "to_device"]
    assert logged(lambda: host.to(DEVICE, non_blocking=True)) == [("to_device", 16, False), "to_device"]
    assert logged(lambda: pinned.copy_(here)) == [("to_host", 16, True), "to_host"]
    assert logged(lambda: here.copy_(pinned, non_blocking=True)) == [("to_device", 16, True)]
    assert logged(lambda: here.to("cpu", non_blocking=True)) == [("to_host", 16, True)]

    side = torch.Stream(here.device, priority=-1)
    side.wait_stream(torch.accelerator.current_stream(here.device))
    with side:
        assert logged(side.synchronize) == ["stream"]
    assert logged(torch.accelerator.synchronize) == ["device"]
    inside, outside = read_lines(Path("peer/device.jsonl"))[-2:]
    assert (inside["side_stream"], outside["side_stream"], outside["thread"]) == (True, False, "MainThread")
    assert outside["caller"].startswith("test_stand_in_device.py:")


@in_process(memory=1000, bf16=False)
def test_its_memory_runs_out():
    module, allocate = torch.get_device_module(DEVICE), functools.partial(torch.empty, dtype=torch.uint8, device=DEVICE)
    view = allocate(600)[:1]
    assert module.mem_get_info() == torch.accelerator.get_memory_info() == (400, 1000)
    with pytest.raises(torch.OutOfMemoryError):
        allocate(600)
    del view
    assert (torch.accelerator.memory_allocated(), torch.accelerator.max_memory_allocated()) == (0, 600)
    module.set_per_process_memory_fraction(0.5)
    with pytest.raises(torch.OutOfMemoryError):
        allocate(600)
    assert module.is_bf16_supported() and not module.is_bf16_supported(including_emulation=False)


@in_process()
def test_a_forked_network_process_does_not_have_it():
    if not (child := os.fork()):
        os._exit(torch.accelerator.is_available())
    assert os.waitpid(child, 0)[1] == 0


@in_process()
def test_it_logs_a_wish_for_kernels_from_the_hub():
    import kernels

    kernels.kernelize(torch.nn.Linear(1, 1), mode=kernels.Mode.TRAINING, device=DEVICE)
    assert [entry["kind"] for entry in read_lines(Path("peer/device.jsonl"))] == ["hub_kernels"]


@in_process(broken=True)
def test_a_broken_one_is_present_and_runs_no_kernel():
    assert torch.accelerator.is_available()
    with pytest.raises(RuntimeError, match="no kernel image"):
        torch.ones(1, device=DEVICE)


@in_process(one_thread=True)
def test_with_one_thread_a_second_may_come_only_between_batches():
    def intrude():
        thread = threading.Thread(target=model.weight.clone)
        thread.start()
        thread.join()

    assert not {"Stream", "mem_get_info"} & {*dir(torch.get_device_module(DEVICE))}
    with pytest.raises(TypeError, match="float64"):
        torch.ones(1, device=DEVICE).double()
    model = torch.nn.Linear(1, 1, device=DEVICE)
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.step()
    assert logged(intrude) == []
    model(torch.ones(1, device=DEVICE)).backward()
    assert logged(intrude) == ["batch"]
    optimizer.step()
    assert logged(intrude) == []


if __name__ == "__main__":
    BODIES[sys.argv[1]]()
