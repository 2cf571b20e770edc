"""Trainers whose contributions are far from the others': honest ones with other data, and one that sends rubbish."""

import time

import pytest

from potluck.peer.checkpoint.archive import Archive
from potluck.testing.startup import FAULTY
from potluck.testing.swarm import assert_one_history, wait_until

pytestmark = [pytest.mark.swarm, pytest.mark.slow]

FAULTS = [
    ({"kind": "scale", "by": 1000}, "norm is"),
    ({"kind": "scale", "by": -10}, "norm is"),
    ({"kind": "noise", "by": 100}, "norm is"),
    ({"kind": "claim", "field": "weight"}, "weight"),
    ({"kind": "claim", "field": "samples"}, "samples"),
    ({"kind": "scale", "by": 1000, "hidden": True}, "larger than"),
    ({"kind": "nan"}, "refused"),
    ({"kind": "shape"}, "refused"),
    ({"kind": "oversized"}, ""),
    ({"kind": "reducer"}, "result from"),
]


@pytest.mark.parametrize("sync", ["gradients", "local"])
def test_an_honest_trainer_with_larger_gradients_counts_beside_one_other_and_beside_two(swarm, sync):
    options = {"batch_sizes": [32], "seconds": 0.02, "sgd": True, "update": {"max_grad_norm": 0}}
    first = swarm.script("first", rounds={"target_batch_size": 64, "sync": sync, "min_trainers": 2}, **options)
    large = swarm.script("large", peer=first.address, gradient_scale=6, **options)
    large.wait_for_step(30)
    assert not first.events("offence")
    assert not large.events("work_dropped")

    third = swarm.script("third", peer=first.address, **options)
    joined = third.wait_for("step", lambda event: event["own_samples"])["step"]
    large.wait_for("step", lambda event: event["step"] > joined + 30 and event["own_samples"])
    first.stop_script()
    assert_one_history(first, large, third)
    its_id, records = large.wait_for("ready")["peer_id"], Archive.open(first.folder / "state.zip").history.latest()
    outliers = [
        (m.agreement, m.outlier) for step in records for m in step.record.members if m.peer == its_id and m.outlier
    ]
    assert any(cosine > 0.02 and o.trust == 1 and (o.scale == 1) == (sync == "gradients") for cosine, o in outliers)


@pytest.mark.parametrize("sync", ["gradients", "local"])
def test_an_offender_is_left_out_and_named(swarm, sync):
    """It sends one kind of rubbish after another. The honest three differ twentyfold in speed."""
    # Batch statistics of two samples now and then give an honest gradient that is rightly refused as a jump.
    options = {"batch_sizes": [16], "seconds": 0.02, "batch_norm": False}
    first = swarm.script("first", rounds={"target_batch_size": 192, "sync": sync}, **options)
    fast = swarm.script("fast", peer=first.address, batch_sizes=[32], seconds=0.01, batch_norm=False)
    slow = swarm.script("slow", peer=first.address, batch_sizes=[2, 5], seconds=0.05, batch_norm=False)
    honest = [first, fast, slow]
    offender = swarm.script("offender", peer=first.address, env=FAULTY, **options)
    its_id = offender.wait_for("ready")["peer_id"]
    for fault, reason in FAULTS:
        since = time.time()
        offender.wait_for("step", lambda event, since=since: event["time"] > since and event["own_samples"])
        offender.arm(**fault)
        struck = wait_until(offender.fired, "the fault")[0]
        named = first.wait_for(
            "offence", lambda e, struck=struck, reason=reason: e["time"] > struck and reason in e["reason"]
        )
        offender.arm()
        assert (named["peer"], named["name"]) == (its_id, "founder")

    offender.arm("forge")
    wait_until(lambda: len(offender.fired()) > 20, "the others to look at its claim")
    step = max(first.steps) + 3
    assert all(peer.wait_for_step(step)["step"] == step for peer in honest)
    assert_one_history(*honest)
    assert {event["peer"] for event in first.events("offence")} == {its_id}
    assert max(event["loss"] for event in first.events("step")[-10:]) < first.steps[1]["loss"]
