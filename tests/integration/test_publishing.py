"""The real Hub client against a stand-in server, and the real W&B client offline."""

import json
import shutil
import signal
import socket
import struct

import pytest
import torch
from msgspec.structs import replace
from transformers import AutoModelForCausalLM, AutoTokenizer
from wandb.proto.wandb_internal_pb2 import Record

from potluck import UsageError
from potluck.aux.hub.card import card
from potluck.aux.hub.repository import repo_id_of
from potluck.aux.metrics_store import opened
from potluck.peer.protocol.forks import supersedes
from potluck.peer.protocol.history import History
from potluck.peer.protocol.manifest import Rollback, Run
from potluck.testing.runs import KEYS, A, B, make_run, make_step, member
from potluck.testing.swarm import wait_until

from support.commands import QUICK, as_founder, tensors_in
from support.released import unpack

pytestmark = pytest.mark.swarm

OWNER = {"HF_TOKEN": "owner"}


def logged_by_wandb(folder):
    """The id and the rows of each offline run. Its file is LevelDB's log format, in blocks of 32 KiB."""
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        data, offset, pending, rows = path.read_bytes(), 7, b"", []
        while offset + 7 <= len(data):
            _, length, kind = struct.unpack_from("<IHB", data, offset)
            pending, offset = pending + data[offset + 7 : offset + 7 + length], offset + 7 + length
            if kind in (1, 4):
                items, pending = Record.FromString(pending).history.item, b""
                rows += [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}] * bool(items)
            offset += -offset % 2**15 if -offset % 2**15 < 7 else 0
        yield path.stem, rows


@pytest.mark.slow
def test_a_run_is_published_through_troubles_and_resumed_with_only_its_key(swarm, hub):
    text = swarm.root / "private.txt"
    text.write_text("a confidential sentence. " * 400)
    settings = QUICK | {
        "dataset": text,
        "share_data": True,
        "total_steps": 10**5,
        "optim": "adamw",
        "eval_steps": 10**5,
    }
    settings |= {"repo_url": f"{hub.url}/lab/run", "averaging_timeout": 3, "save_checkpoint_step_interval": 4}
    refused = swarm.command("refused", "aux", "tiny-lm", env={"HF_TOKEN": "member"}, **settings).finish(2)
    assert "the Hub refuses lab/run (403)" in refused.output

    hub.commits, hub.private = [{}], False
    refused = swarm.command("refused", "aux", "tiny-lm", env=OWNER, **settings).finish(2)
    assert "lab/run is public" in refused.output
    assert not (refused.folder / "founder.key").exists()

    hub.commits, hub.troubles = [], [429, "hang", 503]
    aux = swarm.command("aux", "aux", "tiny-lm", env=OWNER, local_path="stage", keep_all_uploads=True, **settings)
    line = aux.printed_line
    trainer = swarm.command("trainer", *line[1:], max_steps=30)
    assert aux.wait_for("upload")["step"] == 4
    assert aux.steps[30]["time"] < aux.wait_for("upload")["time"], "the rounds waited for the upload"
    assert (hub.troubles, hub.private) == ([], True)
    hub.commits.append(hub.commits[-1] | {"README.md": hub.commits[-1]["README.md"] + b"Our own words."})
    trainer.finish()
    as_founder(aux, "invite", "gone")
    gone = (aux.folder / "invites" / "gone").read_text().strip()
    as_founder(aux, "revoke", "gone")
    last = aux.stop().steps[max(aux.steps)]
    assert [event["step"] for event in aux.events("upload")] == [4, last["step"]]
    assert len(hub.commits) == 4  # with the empty one, and ours above
    assert json.loads(hub.commits[-1]["potluck/uploads.json"]) == {"uploads": [], "objects": {}, "keep": None}
    assert (aux.folder / "stage" / "potluck-upload" / "model.safetensors").exists()

    model, tokenizer = (
        kind.from_pretrained("lab/run", token="member") for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    assert tokenizer.decode(tokenizer("déjà").input_ids) == "déjà"
    for name, tensor in tensors_in(aux.folder / "state.zip", "weights").items():
        assert torch.equal(model.state_dict()[name], tensor)
    readme, samples = hub.commits[-1]["README.md"].decode(), sum(event["samples"] for event in aux.events("step"))
    for part in (f"| {last['step']} of 100000 |", f"{last['loss']:.4f}", f"| guest | {samples:,} |", "Our own words."):
        assert part in readme
    everything = b"".join(data for commit in hub.commits for data in commit.values())
    key = (aux.folder / "founder.key").read_bytes()
    data = max((aux.folder / "run-files").glob("data-*")).read_bytes()
    assert not [secret for secret in (data, key, line[-1].encode(), bytes(swarm.root)) if secret in everything]

    older = shutil.copy(max(aux.folder.glob("state.step-*.zip")), swarm.root / "older.zip")
    for folder in (aux.folder, trainer.folder):
        shutil.rmtree(folder)
    text.unlink()
    assert "put its founder.key in" in swarm.command("aux", "aux", repo_url="lab/run", env=OWNER).finish(2).output
    aux.folder.mkdir(exist_ok=True)
    (aux.folder / "founder.key").write_bytes(key)
    aux = swarm.command("aux", "aux", repo_url="lab/run", env=OWNER)
    assert aux.wait_for("ready")["digest"] == last["digest"]
    old_invite = {"initial_peers": aux.address["initial_peers"], "invite": line[-1]}
    assert "revoked" in swarm.command("gone", "aux", **old_invite | {"invite": gone}).finish(2).output
    trainer = swarm.command("trainer", "peer", **old_invite, max_steps=last["step"] + 1)
    assert trainer.finish().events("step")[0]["step"] == last["step"] + 1
    aux.signal_tree(signal.SIGKILL)
    commits = len(hub.commits)

    (swarm.root / "stale").mkdir()
    shutil.copy(aux.folder / "founder.key", swarm.root / "stale")
    stale = swarm.command("stale", "aux", repo_url="lab/run", env=OWNER, state_path=older, max_steps=1).finish()
    assert (len(stale.events("upload_skipped")), len(hub.commits)) == (1, commits)


@pytest.mark.slow
def test_a_released_repository_keeps_its_checkpoint_and_ours_make_way(swarm, hub):
    expected, root = unpack(swarm, "aux"), swarm.root / "hub"
    released = {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()}
    hub.commits, hub.private = [{}, released], True
    before = hub.stored
    settings = expected["settings"] | {"repo_url": "lab/run", "upload_interval": 0, "save_total_limit": 2}
    aux = swarm.command("founder", "aux", env=OWNER, **settings | {"save_checkpoint_step_interval": 1})
    line, first = aux.printed_line, aux.wait_for("ready")["step"]

    def uploaded(step):
        return aux.wait_for("upload", lambda event: event["step"] == step)

    def snapshots():
        ours = [commit["potluck/state.zip"] for commit in hub.commits[2:]]
        return [snapshot for snapshot in ours if snapshot in hub.stored.values()]

    for step in (first + 1, first + 2):
        swarm.command("trainer", *line[1:], device="cpu", max_steps=step).finish()
        uploaded(step)
    hub.faults["/lfs-files/batch"] = [(500, "Not now")]
    swarm.command("trainer", *line[1:], device="cpu", max_steps=first + 3).finish()
    failed = aux.wait_for("pruning_failed")
    assert '"Not now"' in failed["message"]
    assert len(snapshots()) == len(hub.commits) - 2 >= 3

    # Back to a checkpoint that only the Hub has.
    older = swarm.root / "older.zip"
    older.write_bytes(snapshots()[-2])
    as_founder(aux, "rollback", first + 2, "--state_path", older)
    wait_until(lambda: [event["step"] for event in aux.events("upload")][-1] == first + 2, "the rolled-back step")
    assert before.items() <= hub.stored.items()
    assert len(snapshots()) == 2
    assert snapshots()[-1] == hub.commits[-1]["potluck/state.zip"]

    # The founder's changes are uploaded at once, but not while the Hub has asked to be left alone.
    hub.faults["/commit/"] = [(429, "Too many commits", {"RateLimit": '"api";r=0;t=999'})]
    as_founder(aux, "revoke", "ada")
    assert "try again in 1000 s" in aux.wait_for("upload_failed")["message"]
    hub.requests.clear()
    as_founder(aux, "revoke", "guest")
    aux.process.send_signal(signal.SIGINT)
    wait_until(lambda: "in 301 s, for the Hub's rate limit" in aux.output, "the wait before the last upload")
    assert not hub.requests


@pytest.mark.slow
def test_wandb_has_one_run_across_a_restart_and_a_rollback(swarm):
    settings = QUICK | {
        "total_steps": 10**5,
        "wandb_project": "p",
        "save_checkpoint_step_interval": 2,
        "save_total_limit": 99,
    }
    aux = swarm.command("aux", "aux", "tiny-lm", env={"WANDB_MODE": "online"}, eval_steps=10**5, **settings)
    line = aux.printed_line
    swarm.command("trainer", *line[1:], max_steps=6).finish()
    assert "since it has no key" in aux.wait_for("wandb")["message"]
    first = aux.stop()

    # Now it has a key, but the service does not answer.
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {
            "WANDB_MODE": "online",
            "WANDB_API_KEY": "k" * 40,
            "WANDB_BASE_URL": f"http://127.0.0.1:{silent.getsockname()[1]}",
        }
        cut_off = swarm.start("aux", first.command, env)
        silent.settimeout(60)
        with silent.accept()[0]:
            swarm.command("trainer", *line[1:], max_steps=max(first.steps) + 2).finish()
            cut_off.wait_for("step")
            cut_off.process.send_signal(9)
    first._last, cut_off.env = cut_off._first, {"WANDB_MODE": "offline"}

    aux = swarm.again(cut_off)
    aux.wait_for("wandb")
    wait_until(lambda: cursor(aux) >= max(cut_off.steps), "the missed steps to be logged")
    as_founder(aux, "rollback", 2)
    aux.wait_for("downloaded")
    swarm.command("second", *line[1:], max_steps=4).finish()
    aux.stop()

    (id, before), (same_id, after) = logged_by_wandb(aux.folder)
    assert id == same_id
    expected = [(e["step"], e["loss"], int(peer is aux)) for peer in (first, cut_off, aux) for e in peer.events("step")]
    rows = [row for row in before + after if "train/loss" in row]
    assert [(row["global_step"], row["train/loss"], row["rollbacks"]) for row in rows] == expected
    assert [row["held_out/loss"] for row in before if "held_out/loss" in row] == [first.wait_for("eval")["loss"]]


def cursor(aux):
    with opened(aux.folder / "history.sqlite") as database:
        return database.execute("SELECT MAX(serial) FROM cursors").fetchone()[0]


def history_of(*steps):
    history = History.starting_with(make_step(member(A)))
    for members in steps:
        history.append(make_step(*members, after=history.head))
    return history


def test_only_what_the_fork_rule_prefers_replaces_a_checkpoint():
    both, alone = [member(A, 1), member(B, 1)], [member(A, 100)]
    run, trunk = make_run(), history_of(both)
    amended = Run.open(KEYS[0].sign_value(replace(run.manifest, revision=1)))
    rolled_back = Run.open(
        KEYS[0].sign_value(replace(run.manifest, revision=2, rollbacks=(Rollback(1, trunk.head.id, {}),)))
    )
    order = [(run, trunk), (run, history_of(both, *[alone] * 9)), (run, history_of(both, both, both))]
    order += [(amended, order[-1][1]), (rolled_back, trunk)]
    for place, checkpoint in enumerate(order):
        assert [supersedes(checkpoint, other) for other in order] == [place > other for other in range(len(order))]


def test_names_stay_text_on_the_model_card():
    text = card(make_run(), history_of([member(A, 3, name="<b>|[x](http://y)\n#")]), None, None)
    assert "| &lt;b&gt;&#124;&#91;x&#93;(http&#58;//y) # | 3 |" in text


def test_a_repository_is_an_id_or_a_url_on_the_hub(hub):
    assert {repo_id_of(text) for text in ("a/b.c", f"{hub.url}/a/b.c/", f"{hub.url}/a/b.c.git")} == {"a/b.c"}
    for text in ("b", "https://elsewhere.example/a/b", "elsewhere.example/b", f"{hub.url}/datasets/a/b"):
        with pytest.raises(UsageError, match="expected OWNER/NAME"):
            repo_id_of(text)
