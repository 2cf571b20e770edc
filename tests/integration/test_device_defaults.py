"""What a real peer does on a device when no flag says anything about it."""

import pytest

from support.accelerator import ON_DEVICE, by_batch, on_device
from support.commands import run_of

pytestmark = pytest.mark.swarm


@pytest.mark.parametrize(
    ("kind", "env", "precision"), [("llama", ON_DEVICE, "bf16"), ("gpt2", on_device(bf16=False), "fp16")]
)
def test_a_batch_waits_for_the_device_once_and_goes_up_pinned(swarm, tmp_path, kind, env, precision):
    peer = swarm.command("peer", "peer", env=env, **run_of(tmp_path, kind, gradient_accumulation_steps=2)).finish()
    assert [(event["device"], event["precision"]) for event in peer.events("device")] == [("standin:0", precision)]
    assert f"Computing on standin:0 (Stand-in) in {precision}" in peer.output

    syncs = by_batch(peer, "sync")
    assert len(syncs) >= 6
    assert {len(batch) for batch in syncs} == {1}, syncs
    uploads = [entry for batch in by_batch(peer, "transfer") for entry in batch if entry["direction"] == "to_device"]
    assert uploads
    assert all(entry["pinned"] for entry in uploads)


def test_an_unsupported_card_is_told_plainly_by_a_peer_and_by_the_doctor(swarm, tmp_path):
    broken = on_device(broken=True)
    peer = swarm.command("peer", "peer", env=broken, **run_of(tmp_path))
    doctor = swarm.command("doctor", "doctor", env=broken)
    for process, status in ((peer, 2), (doctor, 1)):
        assert "has no code for that card" in process.finish(status).output
        assert "or pass --device cpu" in process.output
    assert not peer.events("ready")


def test_local_mode_accumulates_for_muon_unless_the_founder_has_stated_otherwise(swarm, tmp_path):
    run = run_of(tmp_path, sync="local", optim="muon", target_batch_size=360, total_steps=1)
    chosen = swarm.command("chosen", "peer", **run)
    stated = swarm.command("stated", "aux", gradient_accumulation_steps=2, dashboard=False, **run)
    joiner = swarm.command("joiner", "peer", dataset=run["dataset"], **stated.address)
    assert chosen.finish().events("accumulation")[0]["passes"] == 3  # 60 local steps, of 3 passes of 2 samples
    assert "gradient_accumulation_steps is 3 here" in chosen.output
    assert not joiner.finish().events("accumulation")
