"""The round protocol's rules hold in real swarms when peers die, freeze, drift or fork."""

import signal
import time

import pytest
from swarm import FAULTY, assert_one_history, wait_until

from potluck.peer.storage.archive import Archive


def last_step(peer):
    return max(peer.steps, default=0)


def together(witness, count, since):
    return witness.wait_for("step", lambda event: event["time"] > since and event["trainers"] == count)


@pytest.mark.parametrize(
    ("sync", "faults"),
    [
        (
            "gradients",
            [("member", "kill", "reducing"), ("leader", "freeze", "cutting"), ("leader", "kill", "committed")],
        ),
        ("local", [("aux", "freeze", "exchanging"), ("leader", "kill", "exchanged")]),
    ],
)
def test_survivors_agree_and_keep_their_work(swarm, sync, faults):
    rounds = {"target_batch_size": 32, "sync": sync, "averaging_expiration": 5}
    first = swarm.script("first", rounds=rounds, seconds=0.03, env=FAULTY)
    peers = [first, *(swarm.script(name, peer=first.address, seconds=0.03, env=FAULTY) for name in ("second", "third"))]
    if sync == "local":
        aux = swarm.command("aux", "aux", **first.address, assist_in_averaging=True, env=FAULTY)
        aux.wait_for("step", lambda event: event["share"])
    for role, kind, phase in faults:
        leader = together(peers[0], 3, time.time())["leader"]
        chosen = (peer for peer in peers if (peer.wait_for("ready")["peer_id"] == leader) == (role == "leader"))
        victim = aux if role == "aux" else next(chosen)
        survivors = [peer for peer in peers if peer is not victim]
        victim.arm(kind, phase=phase)
        struck = wait_until(victim.fired, "the fault")[0]
        step = together(survivors[0], len(survivors), struck)["step"] + 2
        assert survivors[0].wait_for_step(step)["digest"] == survivors[1].wait_for_step(step)["digest"]
        assert survivors[0].steps[step]["time"] - struck < 5 + 5 * (kind == "freeze")
        assert not [event for peer in survivors for event in peer.events("work_dropped") if event["time"] > struck]
        if kind == "freeze":
            victim.signal_tree(signal.SIGCONT)
        else:
            peers[peers.index(victim)] = back = swarm.again(victim)
            assert back.wait_for("ready")["maddrs"] == victim.wait_for("ready")["maddrs"]
            assert back.wait_for("resumed")["step"] >= last_step(victim), "a kill lost steps"
    step = together(peers[0], 3, time.time())["step"]
    assert len({peer.wait_for_step(step)["digest"] for peer in peers}) == 1


@pytest.mark.parametrize("fate", ["kill", "freeze"])
def test_a_peer_mends_its_own_download_and_weights(swarm, fate):
    rounds = {"target_batch_size": 32, "averaging_expiration": 5}
    first = swarm.script("first", rounds=rounds, seconds=0.03, env=FAULTY)
    second = swarm.script("second", peer=first.address, seconds=0.03, env=FAULTY | {"FAULT_CLOCK_SKEW": "600"})
    together(first, 2, 0)

    first.arm(fate, phase="serving")
    third = swarm.script("third", peer=first.address, seconds=0.03)
    struck = wait_until(first.fired, "the donor's fate")[0]
    assert third.wait_for("downloaded")["time"] - struck < 5 + 5 * (fate == "freeze")
    joined = third.wait_for("step", lambda event: event["own_samples"])
    assert second.wait_for_step(joined["step"])["digest"] == joined["digest"]
    assert "s from its peers" in second.wait_for("clock")["message"]

    (third.folder / "nudge").touch()
    repaired = third.wait_for("repair")["step"]
    event = third.wait_for("step", lambda event: event["step"] > repaired + 2 and event["own_samples"])
    assert second.wait_for_step(event["step"])["digest"] == event["digest"]

    # Its initial peer is gone for good.
    third.stop_script()
    swarm.again(third).wait_for("step", lambda event: event["trainers"] == 2)


def test_a_fast_peer_on_its_own_yields_to_the_majority(swarm):
    rounds = {"target_batch_size": 32, "sync": "local", "averaging_expiration": 2, "max_refresh_period": 1}
    fast = swarm.script("fast", rounds=rounds, seconds=0.005)
    others = [swarm.script(name, peer=fast.address, seconds=0.1) for name in ("second", "third")]
    fast.wait_for("step", lambda event: event["trainers"] == 3)

    # Freezing each side in turn parts them as a partition would.
    fast.signal_tree(signal.SIGSTOP)
    parted_at = last_step(fast)
    for peer in others:
        peer.wait_for_step(parted_at + 5)
    for peer in others:
        peer.signal_tree(signal.SIGSTOP)
    majority = dict(others[0].steps)
    fast.signal_tree(signal.SIGKILL)
    fast = swarm.again(fast)
    fast.wait_for_step(max(majority) + 20)
    assert fast.events("alone")
    for peer in others:
        peer.signal_tree(signal.SIGCONT)

    fork = fast.wait_for("fork")
    assert Archive.open(fast.folder / fork["path"]).verified().history.step == fork["step"] > max(majority)
    healed = fast.wait_for("step", lambda event: event["time"] > fork["time"] and event["trainers"] == 3)
    others[0].wait_for_step(healed["step"])
    assert others[0].steps[healed["step"]]["digest"] == healed["digest"]
    assert_one_history(*others)
    assert not [event for peer in others for event in peer.events("fork")]
