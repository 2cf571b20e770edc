"""What release 81e965c stored resumes whole. released/README.md says how it was written.

The expected values are the release's own. Formats, digests and internals may change, so none is looked at here.
"""

import json
import re
import shutil
import sys
import urllib.request
import zipfile

import pytest
import torch
from safetensors.torch import load, load_file

from potluck.peer.checkpoint.archive import Archive
from potluck.testing.swarm import LOOPBACK, POTLUCK, positions, wait_until

from support.alone import command
from support.released import RELEASED, STORED, unpack

pytestmark = pytest.mark.swarm

OWNER = {"HF_TOKEN": "owner"}


def weights_in(backup):
    """Of a backup in format 1."""
    with zipfile.ZipFile(backup) as archive:
        shards = [load(archive.read(name)) for name in archive.namelist() if name.startswith("weights/")]
    return {name: tensor for shard in shards for name, tensor in shard.items()}


def weights_of(folder):
    (path,) = folder.glob("*model.safetensors")
    return load_file(path)


def read_before(folder):
    events = map(json.loads, (folder / "events.jsonl").read_text().splitlines())
    return {p for event in events for span in event.get("own_positions", ()) for p in range(*span)}


def steer(swarm, *words, status=0):
    return swarm.start("admin", [*POTLUCK, *map(str, words), "--output_dir", "founder"]).finish(status)


def assert_went_on(peer, expected):
    """From the same step of the same history, with the schedule, the losses and the credit that the release had."""
    assert peer.wait_for("ready")["step"] == expected["step"]
    for event, theirs in zip(peer.events("step"), expected["next"], strict=True):
        approximate = {name: pytest.approx(theirs[name], rel=1e-4) for name in ("learning_rate", "loss")}
        assert {name: event[name] for name in theirs} == theirs | approximate
    history = Archive.open(peer.folder / "state.zip").history
    assert history.id_at(expected["step"]) == expected["id"]
    assert history.credit == expected["credit"]
    assert not [event for name in ("damaged", "refounded", "restored", "repair") for event in peer.events(name)]


def assert_same_change(before, after, expected, int8=False):
    """Rounding can move a gradient to a codec's next level. Losing the optimizer's state is well past these bounds.

    The release rounded a lone trainer's gradient to int8 twice, and its step has that noise.
    """
    assert after.keys() == expected.keys()
    for name, theirs in expected.items():
        assert (after[name] - theirs).norm() <= (0.1 if int8 else 0.02) * (theirs - before[name]).norm(), name


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("gradients", 0),
        ("gradients-killed", 1e-6),
        ("gradients-int8-killed", 1e-6),
        ("local", 0),
        ("local-killed", 0),
        ("local-five-killed", 0),
        ("local-dense-killed", 0),
    ],
)
def test_a_scripts_folder_resumes(swarm, name, tolerance):
    expected = unpack(swarm, name)
    read, rounds = read_before(swarm.root / "peer"), expected["options"]["rounds"]
    options = expected["options"] | {"peer": {"output_dir": "peer", "host_maddrs": LOOPBACK}}
    peer = swarm.start("peer", [sys.executable, str(RELEASED / "loop.py"), json.dumps(options)]).finish()
    assert peer.wait_for("ready")["peer_id"] == expected["peer_id"]
    assert_went_on(peer, expected)  # in "local", the step's samples include those that were unsent
    assert not read.intersection(positions(peer, expected["step"] + 1))

    seen, theirs = load_file(peer.folder / "seen.safetensors"), load_file(swarm.root / "expected.safetensors")

    def compare(prefix, **tolerances):
        parts = ({key: value for key, value in found.items() if key.startswith(prefix)} for found in (seen, theirs))
        torch.testing.assert_close(*parts, **tolerances)

    compare("shared/", rtol=0, atol=tolerance)
    compare("own/", rtol=0, atol=1e-6)  # with the unsent progress
    compare("optimizer/", rtol=100 * tolerance, atol=tolerance / 1000)
    if rounds.get("sync") != "local" or "compression" in rounds:  # the sparse codec may choose otherwise among equals
        compare("next/", rtol=0, atol=1e-4 if "int8" in name else 1e-5)  # see assert_same_change


@pytest.mark.parametrize("name", ["lora", "lamb", "local-muon"])
def test_a_trainers_model_is_measured_and_its_command_resumes(swarm, capsys, name):
    expected = unpack(swarm, name)
    settings, model = expected["settings"], swarm.root / "peer" / "model"
    moved = {key: swarm.root / settings[key] for key in settings.keys() & {"dataset", "model_name_or_path"}}
    command("eval", model, device="cpu", eval_fraction=settings.get("eval_fraction", 0.05), **moved)
    ours, theirs = (
        re.search(r"loss ([\d.]+),.* on (\d+)", text) for text in (capsys.readouterr().out, expected["eval"])
    )
    assert (float(ours[1]), ours[2]) == (pytest.approx(float(theirs[1]), abs=2e-4), theirs[2])

    before = weights_of(model)
    shutil.rmtree(model)
    idle = swarm.command("peer", "peer", max_steps=expected["step"], **settings).finish()
    assert idle.wait_for("ready")["peer_id"] == expected["peer_id"]
    torch.testing.assert_close(weights_of(model), before, rtol=0, atol=0)
    # From what this code has written in the meantime, so nothing was lost on the way to its formats either.
    assert_went_on(swarm.command("peer", "peer", max_steps=expected["step"] + 1, **settings).finish(), expected)
    assert_same_change(before, weights_of(model), load_file(swarm.root / "next.safetensors"))


def curves_of(aux):
    with urllib.request.urlopen(f"{aux.wait_for('dashboard')['url']}curves.json", timeout=30) as reply:
        return json.load(reply)


def go_on(swarm, aux, expected, case, backup, trainer="newcomer"):
    """Has a trainer make the steps that one made under the release, and returns it."""
    entrance, theirs = {"initial_peers": aux.address["initial_peers"]}, expected[case]
    # The curves are brought up to date just after the ready event.
    wait_until(lambda: curves_of(aux)["training"]["steps"] == theirs["curves"]["training"]["steps"], "the curves", 20)
    curves = curves_of(aux)
    for name, curve in theirs["curves"].items():
        assert curves[name] == curve | {"values": pytest.approx(curve["values"])}

    revoked = swarm.command("revoked", "aux", **entrance, invite=expected["invites"]["bob"])
    assert "the founder has revoked the invite of bob" in revoked.finish(2).output
    invite = {} if (swarm.root / trainer / "invite").exists() else {"invite": expected["invites"]["ada"]}
    last = theirs["next"][-1]["step"]
    trainer = swarm.command(trainer, "peer", **entrance, **invite, device="cpu", max_steps=last).finish()
    aux.wait_for_step(last)
    assert_went_on(aux.stop(), theirs)
    for peer in (aux, trainer):
        after = weights_of(peer.folder / "model")
        assert_same_change(
            weights_in(STORED / "aux" / backup), after, load_file(swarm.root / f"{case}.safetensors"), int8=True
        )
    return trainer


def test_an_auxiliary_founder_and_its_member_resume(swarm):
    expected = unpack(swarm, "aux")
    read = read_before(swarm.root / "member")
    aux = swarm.command("founder", "aux", **expected["settings"])
    member = go_on(swarm, aux, expected, "resumed", "founder/state.zip", trainer="member")
    assert aux.wait_for("ready")["peer_id"] == expected["resumed"]["peer_id"]
    assert member.wait_for("ready")["peer_id"] == expected["member_id"]
    assert not member.events("downloaded")
    assert not read.intersection(p for step in member.steps for p in positions(member, step))
    assert aux.printed_line[-1] == (STORED / "aux/founder/invites/guest").read_text().strip()


def test_a_run_is_rolled_back_to_a_released_backup(swarm):
    expected = unpack(swarm, "aux")
    steer(swarm, "rollback", 3, status=3)  # its member may be running
    aux = swarm.command("founder", "aux", **expected["settings"])
    go_on(swarm, aux, expected, "rolled-back", "founder/state.step-3.zip")


def test_a_lone_backup_gives_its_weights_and_the_runs_files(swarm):
    expected = unpack(swarm, "aux")["resumed"]
    (swarm.root / "new").mkdir()
    shutil.copy(swarm.root / "member" / "state.zip", swarm.root / "new")
    shutil.copy(swarm.root / "founder" / "founder.key", swarm.root / "new")
    aux = swarm.command("new", "aux", max_steps=expected["step"]).finish()
    assert (aux.wait_for("ready")["step"], aux.events("refounded")) == (expected["step"], [])
    torch.testing.assert_close(weights_of(aux.folder / "model"), weights_of(swarm.root / "hub"), rtol=0, atol=0)


def test_a_run_resumes_from_a_released_repository_with_only_its_key(swarm, hub):
    expected = unpack(swarm, "aux")
    root = swarm.root / "hub"
    files = {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()}
    hub.commits, hub.private = [{}, files], True
    (swarm.root / "new").mkdir()
    shutil.copy(swarm.root / "founder" / "founder.key", swarm.root / "new")
    aux = swarm.command("new", "aux", env=OWNER, repo_url="lab/run", dashboard_port=0)
    go_on(swarm, aux, expected, "from-hub", "hub/potluck/state.zip")
    assert aux.events("upload")[-1]["step"] == max(aux.steps)
    uploaded = load(hub.commits[-1]["model.safetensors"])
    torch.testing.assert_close(uploaded, weights_of(aux.folder / "model"), rtol=0, atol=0)
