"""Real swarms make the right steps, and all make the same ones."""

import pytest
import torch
from safetensors.torch import load_file

from potluck.testing.swarm import assert_one_history, positions
from potluck.testing.toy import Toy, loss_at

pytestmark = pytest.mark.swarm


def test_three_unequal_trainers_match_one_process(swarm):
    rounds = {"target_batch_size": 96, "compression": "none", "min_trainers": 3}
    update = {"total_steps": 10, "warmup_steps": 3, "lr_scheduler_type": "linear", "max_grad_norm": 0.5}
    first = swarm.script("first", rounds=rounds, update=update, batch_sizes=[4, 28], batch_norm=False)
    peers = [
        first,
        swarm.script("second", peer=first.address, batch_sizes=[1, 7, 2], batch_norm=False),
        swarm.script(
            "third", peer=first.address, rounds={"reuse_grad_buffers": False}, batch_sizes=[13], batch_norm=False
        ),
    ]
    assert_one_history(*[peer.finish() for peer in peers])

    model = Toy()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3, weight_decay=0.1)
    read, norms = [], []
    for step in range(1, 11):
        event, batch = first.steps[step], [position for peer in peers for position in positions(peer, step)]
        assert event["trainers"] == 3
        assert event["samples"] == len(batch) >= 96
        read += batch
        loss, _ = loss_at(model, batch)
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        optimizer.param_groups[0]["lr"] = rate = 3e-3 * (step / 3 if step <= 3 else (11 - step) / 7)
        optimizer.step()
        optimizer.zero_grad()
        assert event["loss"] == pytest.approx(loss.item(), abs=1e-5)
        assert event["learning_rate"] == pytest.approx(rate)
    assert not [event for peer in peers for event in peer.events("work_dropped")]
    assert len(set(read)) == len(read)
    assert max(norms) > 0.5, "the clipping was never tried"
    for peer in peers:
        final = load_file(peer.folder / "final.safetensors")
        torch.testing.assert_close(final, dict(model.state_dict()), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("sync", "compression", "more"),
    [
        ("gradients", "fp16", {}),
        ("gradients", "int8", {"overlap": True}),
        ("local", "none", {"overlap": False}),
        ("local", "fp16", {"outer_momentum": 0.3, "outer_learning_rate": 0.7}),
        ("local", "sparse", {}),
    ],
)
def test_every_peer_logs_the_same_digest(swarm, sync, compression, more):
    local = sync == "local"
    rounds = {"target_batch_size": 48, "sync": sync, "compression": compression, **more}
    first = swarm.script("first", rounds=rounds, seconds=0.02)
    aux = swarm.command("aux", "aux", **first.address, assist_in_averaging=True, refresh_period=0.5)
    unlike = {"threads": 2, "env": {"ATEN_CPU_CAPABILITY": "default", "OMP_NUM_THREADS": "2"}} if local else {}
    late = swarm.script("late", peer=first.address, batch_sizes=[6, 3], seconds=0.05, **unlike)
    joined = max(late.wait_for("ready")["step"], aux.wait_for("ready")["step"])
    aux.wait_for_step(joined + 12)
    metrics = aux.wait_for("metrics", lambda event: event["trainers"] == 2)
    for peer in (late, first):
        peer.stop_script()
    aux.stop()

    assert_one_history(first, late, aux)
    assert late.wait_for("ready")["step"] > 0
    assert sum(event["own_samples"] > 0 for event in late.events("step")) >= 5
    assert len({event["digest"] for event in first.events("step")}) == len(first.steps)
    assert aux.steps[joined + 12]["share"] > 0.2
    assert metrics["peers"].keys() == {peer.wait_for("ready")["peer_id"] for peer in (first, late)}
    assert not [event for peer in (first, late, aux) for event in peer.events("repair") + peer.events("fork")]
    read = [position for peer in (first, late) for step in peer.steps for position in positions(peer, step)]
    assert len(set(read)) == len(read)
    model = Toy(batch_norm=True)
    before, _ = loss_at(model, range(512))
    model.load_state_dict(load_file(first.folder / "final.safetensors"))
    assert model.norm.running_mean.abs().sum() > 0
    assert torch.equal(model.unused, torch.ones(5))
    assert loss_at(model, range(512))[0] < before / 2


@pytest.mark.slow
def test_a_slow_trainer_contributes_without_holding_up_local_rounds(swarm):
    fast = swarm.script("fast", rounds={"target_batch_size": 32, "sync": "local"}, seconds=0.02)
    slow = swarm.script("slow", peer=fast.address, seconds=2.0)
    first = slow.wait_for("step", lambda event: event["own_samples"])
    second = slow.wait_for("step", lambda event: event["own_samples"] and event["step"] > first["step"])
    assert second["step"] - first["step"] >= 3, "the rounds waited for the slow trainer's batch"
    assert (second["own_samples"], second["trainers"]) == (4, 2)
    assert not slow.events("work_dropped")


@pytest.mark.slow
def test_five_trainers_agree_on_what_reducers_merge_and_are_told_why_they_wait(swarm):
    rounds = {"target_batch_size": 40, "sync": "local", "overlap": False, "min_trainers": 5}
    first = swarm.script("first", rounds=rounds, update={"total_steps": 20}, seconds=0, batch_norm=False)
    peers = [first] + [
        swarm.script(f"other{n}", peer=first.address | {"client_mode": n > 0}, seconds=0, batch_norm=False)
        for n in range(4)
    ]
    assert_one_history(*[peer.finish() for peer in peers])
    assert not first.events("round_failed")
    assert first.steps[20]["loss"] < first.steps[1]["loss"] / 2
    assert any("This peer waits" in event["message"] for peer in peers for event in peer.events("advice"))
