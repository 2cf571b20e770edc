"""The round protocol's rules hold in real swarms when peers die, freeze, drift or fork."""

import signal

from swarm import assert_one_history

from potluck.peer.storage.archive import Archive


def last_step(peer):
    return max(peer.steps, default=0)


def test_survivors_agree_and_a_returning_peer_catches_up(swarm):
    rounds = {"target_batch_size": 32, "averaging_expiration": 2}
    leader = swarm.script("leader", rounds=rounds, seconds=0.03)
    second, third = (swarm.script(name, peer=leader.address, seconds=0.03) for name in ("second", "third"))
    second.wait_for("step", lambda event: event["trainers"] == 3)

    third.signal_tree(signal.SIGSTOP)
    frozen_at = last_step(second)
    second.wait_for_step(frozen_at + 5)
    assert second.steps[frozen_at + 5]["trainers"] == 2
    third.signal_tree(signal.SIGCONT)
    third.wait_for("step", lambda event: event["step"] > frozen_at + 5 and event["trainers"] == 3)

    (third.folder / "nudge").touch()
    repaired = third.wait_for("repair")["step"]
    third.wait_for("step", lambda event: event["step"] > repaired + 2 and event["own_samples"])

    leader.signal_tree(signal.SIGKILL)
    killed_at = last_step(second)
    third.wait_for_step(killed_at + 5)
    back = swarm.again(leader)
    assert back.wait_for("ready")["maddrs"] == leader.wait_for("ready")["maddrs"]
    assert back.wait_for("resumed")["step"] >= last_step(leader), "a kill lost steps"
    together = back.wait_for("step", lambda event: event["trainers"] == 3 and event["own_samples"])
    third.wait_for_step(together["step"])
    second.wait_for_step(together["step"])

    assert_one_history(leader, second)
    assert together["digest"] == second.steps[together["step"]]["digest"] == third.steps[together["step"]]["digest"]
    assert not second.events("fork")
    assert not second.events("repair")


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
