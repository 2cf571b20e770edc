"""Real peers on an accelerator beside peers on the CPU: on the stand-in, which counts, and on CUDA if there is one."""

import pytest
import torch
from safetensors.torch import load_file

from potluck.testing.startup import FAULTY
from potluck.testing.swarm import assert_one_history, positions, wait_until
from potluck.testing.toy import Toy, loss_at

from support import tiny
from support.accelerator import ON_DEVICE, by_batch, bytes_moved, device_log, on_device

pytestmark = pytest.mark.swarm

MODES = ["gradients", "local"]
DEVICES = [pytest.param(ON_DEVICE, id="stand-in"), pytest.param({}, id="cuda", marks=pytest.mark.gpu)]
TROUBLES = ("repair", "round_failed", "work_dropped", "offloaded")
WIDTH = 512  # of a toy whose own weights dwarf its batches
TOY_BYTES = 4 * sum(parameter.numel() for parameter in Toy(width=WIDTH).parameters() if parameter.requires_grad)


def troubles(*peers):
    return [event["message"] for peer in peers for name in TROUBLES for event in peer.events(name)]


def held_out(peer):
    return [event["loss"] for event in peer.events("eval")]


def assert_same_weights(first, second, sync):
    ours, theirs = (load_file(peer.folder / "model" / "model.safetensors") for peer in (first, second))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0 if sync == "local" else 2e-5)
    if sync == "local":
        assert_one_history(first, second)


@pytest.mark.parametrize("sync", MODES)
@pytest.mark.parametrize("env", DEVICES)
def test_tiny_lm_trains_on_a_device_with_an_auxiliary_peer_on_the_cpu(swarm, env, sync):
    """With Muon, whose shared step must come out alike on both. A round is 16 batches."""
    run = {"seq_length": 32, "per_device_train_batch_size": 2, "target_batch_size": 32, "total_steps": 6}
    run |= {"warmup_steps": 1, "max_eval_samples": 32, "sync": sync, "overlap": False}
    aux = swarm.command("aux", "aux", "tiny-lm", device="cpu", **run)
    trainer = swarm.command("trainer", *aux.printed_line[1:], env=env).finish()
    assert trainer.wait_for("device")["precision"] == "bf16"
    assert held_out(aux.finish())[-1] < 0.8 * held_out(aux)[0]
    assert not troubles(aux, trainer)
    assert_same_weights(aux, trainer, sync)
    if not env:
        return
    model_bytes = 4 * sum(map(torch.numel, load_file(aux.folder / "model" / "model.safetensors").values()))
    assert trainer.steps[4]["samples"] == 32
    assert bytes_moved(trainer, steps=(3, 4)) < 1.25 * model_bytes
    assert bytes_moved(trainer, steps=(3, 4), pinned=False) < 1000  # each batch's loss and norm
    assert {len(syncs) for syncs in by_batch(trainer, "sync", steps=(2, 5))} == {1}
    assert max(sum(e["bytes"] for e in batch) for batch in by_batch(trainer, "transfer", (2, 5))) < model_bytes / 100
    assert all(
        entry["side_stream"]
        for entry in device_log(trainer, "transfer", (3, 4), direction="to_host", thread="potluck-engine")
        if entry["bytes"] > model_bytes / 50
    )


@pytest.mark.slow
@pytest.mark.parametrize("sync", MODES)
@pytest.mark.parametrize("env", DEVICES)
def test_a_pretrained_gpt2_is_fine_tuned_on_a_device(swarm, env, sync):
    base = tiny.pretrained(swarm.root / "base", tiny.model(tiny.task(), "gpt2"))
    run = {"model_name_or_path": base, "dataset": tiny.write_rows(swarm.root / "rows.jsonl", tiny.rows(400))}
    run |= {"share_data": True, "seq_length": 16, "target_batch_size": 16, "per_device_train_batch_size": 4}
    aux = swarm.command("aux", "aux", device="cpu", sync=sync, total_steps=12, learning_rate=0.01, **run)
    trainer = swarm.command("trainer", *aux.printed_line[1:], env=env, backup_every_steps=2).finish()
    assert held_out(aux.finish())[-1] < 0.9 * held_out(aux)[0]
    assert not troubles(aux, trainer)
    assert_same_weights(aux, trainer, sync)


def lone_run(swarm, name, sync, env, activation_bytes=0, **rounds):
    rounds = {"target_batch_size": 16, "sync": sync, "overlap": False, "outer_momentum": 0.5} | rounds
    options = {"update": {"total_steps": 6, "max_grad_norm": 1}, "peer": {"backup_every_steps": 2}, "seconds": 0.05}
    return swarm.script(name, env=env, rounds=rounds, width=WIDTH, activation_bytes=activation_bytes, **options)


@pytest.mark.slow
@pytest.mark.parametrize("sync", MODES)
def test_the_result_is_the_same_on_a_small_device_a_full_one_and_one_without_streams(swarm, sync):
    peers = {
        "roomy": lone_run(swarm, "roomy", sync, ON_DEVICE),
        "small": lone_run(swarm, "small", sync, on_device(memory=32 * TOY_BYTES), 24 * TOY_BYTES),
        "asked": lone_run(swarm, "asked", sync, ON_DEVICE, reuse_grad_buffers=True),
        "full": lone_run(swarm, "full", sync, ON_DEVICE),
        "single": lone_run(swarm, "single", sync, on_device(one_thread=True)),
    }
    peers["full"].arm("out_of_memory", thread="potluck-engine", caller="compression", times=1 + 5 * (sync == "local"))
    expected = [event["digest"] for event in peers["roomy"].finish().events("step")]
    for name, peer in peers.items():
        assert [event["digest"] for event in peer.finish().events("step")] == expected, name
        assert bool(peer.events("offloaded")) == (name == "small"), name
        assert [event["step"] for event in peer.events("backup")] == [2, 4, 6, 6]
    assert peers["full"].fired()
    assert not device_log(peers["single"], "violation")
    assert bytes_moved(peers["asked"], steps=(2, 3)) > 2 * TOY_BYTES


@pytest.mark.slow
@pytest.mark.parametrize("sync", MODES)
def test_a_device_without_streams_is_never_touched_by_two_threads_at_once(swarm, sync):
    rounds = {"target_batch_size": 32, "sync": sync, "overlap": True}
    first = swarm.script("first", rounds=rounds, env=on_device(one_thread=True), peer={"backup_every_steps": 3})
    first.wait_for_step(4)
    second = swarm.script("second", peer=first.address)
    step = second.wait_for("step", lambda event: event["trainers"] == 2)["step"]
    first.wait_for_step(step + 40)
    assert_one_history(first.stop_script(), second.stop_script())
    assert not device_log(first, "violation")
    assert device_log(first, "transfer", thread="potluck-engine")


@pytest.mark.parametrize("env", DEVICES)
def test_a_fused_optimizer_goes_on_from_the_state_of_an_unfused_one_on_the_cpu(swarm, env):
    rounds, update = {"target_batch_size": 16, "compression": "none"}, {"total_steps": 10**4}
    first = swarm.script("first", rounds=rounds, update=update, batch_norm=False)
    first.wait_for_step(4)
    aux = swarm.command("aux", "aux", **first.address)
    aux.wait_for("step")
    first.stop_script()
    more = {} if env else {"device": "cuda"}
    second = swarm.script("second", peer=aux.address, env=env, fused=True, batch_norm=False, **more)
    second.wait_for_step(second.wait_for("downloaded")["step"] + 8)
    assert not second.stop_script().events("repair")

    model = Toy()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3, weight_decay=0.1)
    for step in range(1, max(second.steps) + 1):
        read = [position for peer in (first, second) if step in peer.steps for position in positions(peer, step)]
        loss_at(model, read)[0].backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(load_file(second.folder / "final.safetensors"), model.state_dict(), rtol=0, atol=1e-4)


def test_running_out_of_memory_while_loading_is_said_and_not_taken_for_damage(swarm):
    first = swarm.script("first", rounds={"target_batch_size": 16}, width=WIDTH)
    first.wait_for_step(4)
    joiner = swarm.script("joiner", peer=first.address, width=WIDTH, env=on_device(memory=int(2.5 * TOY_BYTES)))
    assert joiner.process.wait(120) == 1
    assert "has too little memory for the run's weights and optimizer state" in joiner.output.splitlines()[-1]
    assert not joiner.events("waiting")


def test_encoding_may_take_longer_than_a_straggler_is_waited_for(swarm):
    rounds = {"target_batch_size": 8, "averaging_expiration": 1}
    peer = swarm.script("peer", rounds=rounds, update={"total_steps": 2}, encoding_seconds=0.7).finish()
    assert peer.steps[2]["time"] - peer.steps[1]["time"] > 2
    assert not troubles(peer)


def test_a_peer_on_the_stand_in_keeps_step_with_one_on_the_cpu(swarm):
    first = swarm.script("first", rounds={"target_batch_size": 32}, env=FAULTY | ON_DEVICE)
    second = swarm.script("second", peer=first.address)
    step = second.wait_for("step")["step"]
    first.wait_for_step(step + 3)
    assert_one_history(first, second)
    sent = device_log(first, "transfer", (step, step + 3), direction="to_host")
    assert sent and all(entry["caller"].startswith("potluck/peer/") for entry in sent)
    assert 0 < bytes_moved(first, (step, step + 3)) < bytes_moved(first) and device_log(second) == []
    assert {len(batch) >= 2 for batch in by_batch(first, "transfer")} == {True}  # the inputs and the targets

    first.arm("out_of_memory", at_least=30_000, thread="MainThread", caller="script_peer.py")
    wait_until(first.fired, "the failure")
    assert first.process.wait(30) == 1 and "OutOfMemoryError" in first.output
