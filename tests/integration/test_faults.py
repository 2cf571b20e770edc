"""The round protocol's rules hold in real swarms when peers die, freeze, drift or fork."""

import shutil
import signal
import time

import pytest

from potluck.peer.checkpoint.archive import Archive
from potluck.testing.namespaces import Hosts
from potluck.testing.startup import FAULTY
from potluck.testing.swarm import assert_one_history, wait_until

from support.marks import needs

pytestmark = [pytest.mark.swarm, pytest.mark.slow]


def last_step(peer):
    return max(peer.steps, default=0)


def together(witness, count, since):
    return witness.wait_for("step", lambda event: event["time"] > since and event["trainers"] == count)


@pytest.mark.parametrize(
    ("sync", "faults"),
    [
        (
            "gradients",
            [("member", "kill", "reducing"), ("leader", "freeze", "preparing"), ("leader", "kill", "committed")],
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


@pytest.mark.parametrize("fate", ["kill", "freeze", "refuse"])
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
    if fate != "freeze":
        return

    assert "s from its peers" in second.wait_for("clock")["message"]
    (third.folder / "nudge").touch()
    repaired = third.wait_for("repair")["step"]
    event = third.wait_for("step", lambda event: event["step"] > repaired + 2 and event["own_samples"])
    assert second.wait_for_step(event["step"])["digest"] == event["digest"]

    # Its initial peer is gone for good.
    third.stop_script()
    swarm.again(third).wait_for("step", lambda event: event["trainers"] == 2)


@needs("ip", root=True)
def test_a_partition_heals_and_a_peer_on_its_own_yields_to_the_majority(swarm):
    with Hosts(["alone", "second", "third"]) as hosts:
        swarm.launcher, listen = hosts.launcher, {"host_maddrs": ["/ip4/0.0.0.0/tcp/0"]}
        rounds = {"target_batch_size": 32, "sync": "local", "averaging_expiration": 5}
        alone = swarm.script("alone", rounds=rounds, peer=listen, seconds=0.05)
        address = alone.address | {"initial_peers": alone.address["initial_peers"][:1]}
        others = [swarm.script(name, peer=address | listen, seconds=0.05) for name in ("second", "third")]
        together(alone, 3, 0)

        hosts.split(["alone"])
        parted_at = last_step(alone)
        others[0].wait_for_step(parted_at + 6)
        alone.wait_for_step(parted_at + 3)
        hosts.split(())
        mended = time.time()

        fork = alone.wait_for("fork")
        healed = together(alone, 3, fork["time"])
        assert healed["time"] - mended < 30
        assert others[0].wait_for_step(healed["step"])["digest"] == healed["digest"]
    assert Archive.open(alone.folder / fork["path"]).verified().history.step == fork["step"] > parted_at
    assert_one_history(*others)
    assert not [event for peer in others for event in peer.events("fork")]


def test_volunteers_who_return_first_do_not_undo_the_founders_work(swarm):
    founder = swarm.script("founder", rounds={"target_batch_size": 16, "sync": "local"}, seconds=0.01)
    volunteers = [swarm.script(name, peer=founder.address, seconds=0.1) for name in ("second", "third")]
    founder.wait_for_step(together(founder, 3, 0)["step"] + 5)
    for peer in volunteers:
        peer.stop_script()
    founder.wait_for_step(last_step(founder) + 100)
    kept = founder.stop_script().steps[last_step(founder)]

    volunteers = [swarm.again(peer) for peer in volunteers]
    parted = max(peer.wait_for("resumed")["step"] for peer in volunteers)
    volunteers[0].wait_for("step", lambda event: event["step"] > parted + 2 and event["trainers"] == 2)
    founder = swarm.again(founder)
    healed = together(founder, 3, 0)
    assert not founder.events("fork")
    for peer in volunteers:
        assert peer.wait_for("fork")["step"] < kept["step"]
        assert peer.wait_for_step(healed["step"])["digest"] == healed["digest"]
    history = Archive.open(volunteers[0].stop_script().folder / "state.zip").history
    assert history.holds(kept["step"], kept["id"])


def test_a_copy_of_the_leaders_folder_stops_and_the_run_goes_on(swarm):
    first = swarm.script("first", rounds={"target_batch_size": 32}, seconds=0.03)
    aux = swarm.command("aux", "aux", **first.address, log_level="debug")
    witness = aux.wait_for("ready")["peer_id"]
    wait_until(lambda: witness in (first.folder / "addresses.json").read_text(), "the address book")
    first.signal_tree(signal.SIGSTOP)  # so that the copy is whole
    shutil.copytree(first.folder, swarm.root / "copy", ignore=shutil.ignore_patterns("events.jsonl"))
    first.signal_tree(signal.SIGCONT)
    copy = swarm.script("copy", seconds=0.03)
    copy.process.wait(60)
    assert "another running peer has this identity" in copy.output
    later = first.wait_for_step(max(last_step(aux), last_step(first)) + 20)
    aux.wait_for("step", lambda event: event["id"] == later["id"])
    assert "joining -> electing" in aux.output
    assert "syncing -> follower of " in aux.output
