"""The round protocol's rules hold in real swarms when peers die, freeze, drift or fork."""

import signal
import socket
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
        ("local", [("member", "freeze", "exchanging"), ("leader", "kill", "exchanged")]),
    ],
)
def test_survivors_agree_and_keep_their_work(swarm, sync, faults):
    rounds = {"target_batch_size": 32, "sync": sync, "averaging_expiration": 5}
    first = swarm.script("first", rounds=rounds, seconds=0.03, env=FAULTY)
    peers = [first, *(swarm.script(name, peer=first.address, seconds=0.03, env=FAULTY) for name in ("second", "third"))]
    for role, kind, phase in faults:
        leader = together(peers[0], 3, time.time())["leader"]
        victim = next(peer for peer in peers if (peer.wait_for("ready")["peer_id"] == leader) == (role == "leader"))
        survivors = [peer for peer in peers if peer is not victim]
        victim.arm(kind, phase=phase)
        struck = wait_until(victim.fired, "the fault")[0]
        step = together(survivors[0], 2, struck)["step"] + 2
        assert survivors[0].wait_for_step(step)["digest"] == survivors[1].wait_for_step(step)["digest"]
        assert not [event for peer in survivors for event in peer.events("work_dropped") if event["time"] > struck]
        if kind == "freeze":
            victim.signal_tree(signal.SIGCONT)
        else:
            peers[peers.index(victim)] = back = swarm.again(victim)
            assert back.wait_for("ready")["maddrs"] == victim.wait_for("ready")["maddrs"]
            assert back.wait_for("resumed")["step"] >= last_step(victim), "a kill lost steps"
    step = together(peers[0], 3, time.time())["step"]
    assert len({peer.wait_for_step(step)["digest"] for peer in peers}) == 1


def test_a_peer_mends_its_own_network_side_weights_and_download(swarm):
    first = swarm.script("first", rounds={"target_batch_size": 32}, seconds=0.03, env=FAULTY)
    second = swarm.script("second", peer=first.address, seconds=0.03, env=FAULTY | {"FAULT_CLOCK_SKEW": "600"})
    together(first, 2, 0)

    for name in ("p2pd", "python"):
        since = time.time()
        next(process for process in second.tree()[1:] if process.name().startswith(name)).kill()
        restarted = second.wait_for("network_restarted", lambda event, since=since: event["time"] > since)
        second.wait_for("step", lambda event, after=restarted["time"]: event["time"] > after and event["own_samples"])
    assert len(second.tree()) == 3

    first.arm("kill", phase="serving")
    third = swarm.script("third", peer=first.address, seconds=0.03)
    wait_until(first.fired, "the donor's death")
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


def test_a_peer_that_cannot_go_on_says_why_and_loses_nothing(swarm):
    def limited(peer, limit):
        return swarm.start("peer", ["bash", "-c", f'ulimit {limit} && exec "$@"', "-", *peer.command])

    peer = swarm.script("peer", rounds={"target_batch_size": 8}, peer={"backup_every_steps": 2})
    peer.wait_for_step(3)
    port, backup = int(peer.stop_script().address["initial_peers"][0].split("/")[4]), peer.folder / "state.zip"
    saved = backup.read_bytes()

    def failure(run):
        assert run.process.wait(120) == 1
        return run.output.splitlines()[-1]

    assert "raise ulimit -n" in failure(limited(peer, "-n 64"))
    assert "free some space" in failure(limited(peer, f"-f {len(saved) // 1024 - 20}"))
    assert backup.read_bytes() == saved
    assert not list(peer.folder.rglob("*.partial"))
    with socket.create_server(("127.0.0.1", port)):
        taken = swarm.command("other", "aux", "tiny-lm", host_maddrs=f"/ip4/127.0.0.1/tcp/{port}")
        assert "Address already in use" in taken.finish(2).output
    (peer.folder / "identity.key").write_bytes(b"\x08\x01")
    assert "identity.key is damaged" in swarm.command("peer", "aux").finish(2).output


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
