"""A founder that is restored, has lost sight of its run, or wants a branch back."""

import json
import shutil
import socket

import pytest

from potluck.peer.checkpoint.archive import Archive
from potluck.peer.protocol.branches import total_credit
from potluck.peer.protocol.signing import Key
from potluck.testing.swarm import wait_until

from support.commands import as_founder

pytestmark = [pytest.mark.swarm, pytest.mark.slow]


def made(peer):
    """The steps of every process that has run in its folder."""
    return [event for event in peer.all_events() if event["event"] == "step"]


def test_a_restored_founder_loses_no_change_and_finds_its_run_past_departed_peers(swarm):
    options = {"rounds": {"target_batch_size": 8}, "seconds": 0.2}
    founder = swarm.script("founder", update={"total_steps": 10**5}, **options)
    stable = swarm.command("stable", "aux", **founder.address)
    stable.wait_for("step")
    token = as_founder(founder, "invite", "ada").split()[-1]
    shutil.copytree(founder.stop_script().folder, swarm.root / "restored")

    with socket.socket() as departed:  # bound, so that the port is nobody else's, but not listening
        departed.bind(("127.0.0.1", 0))
        book, address = founder.folder / "addresses.json", f"/ip4/127.0.0.1/tcp/{departed.getsockname()[1]}"
        saved = json.loads(book.read_text())
        saved["peers"] |= {Key.from_seed(bytes([number]) * 32).peer_id: [address] for number in range(100)}
        book.write_text(json.dumps(saved))
        assert "Delivered to 1 peer" in as_founder(founder, "revoke", "ada")
        assert "of 100000" in as_founder(founder, "status")

    restored = swarm.script("restored", update={"total_steps": 10**6}, **options)
    stable.wait_for("amended", lambda event: "total_steps to at least 1000000" in event["message"])
    restored.wait_for("amended", lambda event: "revoked ada" in event["message"])
    assert "Delivered to 2 peers" in as_founder(restored, "amend", "--learning_rate", 1e-3)
    entrance = stable.address["initial_peers"]
    assert "revoked" in swarm.command("ada", "aux", initial_peers=entrance, invite=token).finish(2).output

    assert "Add --force" in as_founder(restored, "revoke", "eve", status=2)
    assert "Delivered to 2 peers" in as_founder(restored, "revoke", "eve", "--force")
    token = as_founder(restored, "invite", "bob").split()[-1]
    bob = swarm.command("bob", "aux", initial_peers=restored.address["initial_peers"], invite=token)
    bob.wait_for("step")

    restored.stop_script()
    run = Archive.open(stable.stop().folder / "state.zip").run
    assert (run.total_steps, list(run.manifest.revoked), run.signed.beside) == (10**6, ["ada", "eve"], ())
    assert "No peer has taken the change" in as_founder(restored, "revoke", "bob", status=3), "only bob has heard"


@pytest.mark.parametrize(("sync", "repeats"), [("gradients", 1), ("local", 3)])
def test_a_branch_that_was_given_up_is_restored_from_forks_or_from_a_volunteers_file(swarm, sync, repeats):
    rounds = {"target_batch_size": 8, "sync": sync}
    founder = swarm.script("founder", rounds=rounds, seconds=0.05)
    volunteer = swarm.script("volunteer", peer=founder.address, seconds=0.05)
    volunteer.wait_for("step", lambda event: event["own_samples"])
    left_at = max(founder.stop_script().steps)
    volunteer.wait_for_step(left_at + 10)
    volunteer.stop_script()
    as_founder(founder, "rollback", 0, "--force", status=3)

    founder, volunteer = swarm.again(founder), swarm.again(volunteer)
    own, sent = founder.wait_for("fork"), volunteer.wait_for("fork")
    assert "potluck rollback FILE" in sent["message"]
    name = own["message"].partition("potluck rollback ")[2].split()[0]
    assert name in as_founder(founder, "rollback", status=2)

    # Only a step that is made while a rollback is on its way may go without credit.
    credited = {event["id"] for event in made(volunteer) if event["time"] < sent["time"]}

    def steps_since_loading():
        return {e["id"] for e in founder.events("step") if e["time"] > founder.events("downloaded")[-1]["time"]}

    def roll_back(choice, checkpoint):
        credited.update(wait_until(steps_since_loading, "a step"))
        loaded = len(volunteer.events("downloaded"))
        as_founder(founder, "rollback", choice, "--force")
        event = wait_until(lambda: volunteer.events("downloaded")[loaded:], "the rollback")[0]
        step = volunteer.wait_for("step", lambda step: step["time"] > event["time"])
        founder.wait_for("step", lambda same: (same["id"], same["digest"]) == (step["id"], step["digest"]))
        assert founder.events("downloaded")[-1]["digest"] == checkpoint.index.digest

    checkpoints = [Archive.open(event["path"]) for event in (own, sent)]
    shutil.copy(sent["path"], swarm.root / "sent.zip")
    roll_back(name, checkpoints[0])
    for _ in range(repeats):
        roll_back("sent.zip", checkpoints[1])
    for peer in (volunteer, founder):
        assert 1 <= len(list((peer.stop_script().folder / "forks").iterdir())) <= 3
    backup = Archive.open(founder.folder / "state.zip")
    assert backup.history.holds(sent["step"], checkpoints[1].history.head.id)

    samples = {event["id"]: event["samples"] for peer in (founder, volunteer) for event in made(peer)}
    least = sum(samples[id] for id in credited | steps_since_loading())
    assert least <= total_credit(backup.run, backup.history).total() <= sum(samples.values())
