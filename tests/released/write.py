"""Has a release write output folders, and records what that release itself makes of them.

    PYTHONPATH=CHECKOUT/tests CHECKOUT/.venv/bin/python tests/released/write.py tests/released/COMMIT [CASE ...]

The peers, and the code that starts them, are the checkout's.
"""

import json
import os
import shutil
import signal
import sys
import tarfile
import urllib.request
from pathlib import Path

import tiny
import torch
from hub_stand_in import Hub
from potluck.peer.storage.archive import Archive
from safetensors.torch import load_file
from swarm import LOOPBACK, POTLUCK, Swarm

ROOT = Path("/tmp/potluck-release")  # events and exports hold absolute paths
LOOP = Path(__file__).resolve().with_name("loop.py")
# addresses.json would have the tests dial ports that are not theirs.
LEFT_OUT = shutil.ignore_patterns("*.log", ".lock", "cache", "Repo", "addresses.json", "seen.safetensors")

LOCAL = {"sync": "local", "outer_momentum": 0.5, "outer_learning_rate": 0.7}
SCRIPTS = {  # the model's width, the trainers, the rounds, and whether it is killed
    "gradients": (192, 1, {}, False),
    "gradients-killed": (1250, 2, {}, True),
    "gradients-int8-killed": (192, 2, {"compression": "int8"}, True),
    "local": (1250, 2, LOCAL, False),
    "local-killed": (1250, 2, LOCAL, True),
    "local-five-killed": (192, 5, {"sync": "local"}, True),  # more than four are merged at the reducers
    "local-dense-killed": (192, 2, LOCAL | {"compression": "none"}, True),
}

RUN = {"dataset": "inputs/data.jsonl", "seq_length": 16, "max_eval_samples": 16, "eval_fraction": 0.2, "device": "cpu"}
RUN |= {"target_batch_size": 8, "per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
RUN |= {"learning_rate": 0.01, "warmup_steps": 2, "total_steps": 100}
NEW = RUN | {"model_config_path": "inputs/base", "tokenizer_path": "inputs/base"}
TRAINERS = {
    "lora": RUN | {"model_name_or_path": "inputs/base", "lora_r": 2},
    "lamb": NEW | {"optim": "lamb"},
    "local-muon": NEW | {"optim": "muon", "sync": "local", "compression": "fp16", "overlap": False},
}
AUX = NEW | {"optim": "muon", "compression": "int8", "share_data": True, "eval_steps": 5}
AUX |= {
    "dataset": "inputs/alike.jsonl",
    "store_checkpoints": True,
    "save_checkpoint_step_interval": 3,
    "dashboard_port": 0,
}
OWNER = {"HF_TOKEN": "owner"}


def keep(folder, target):
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(folder, target, ignore=LEFT_OUT)


def record(path, **values):
    path.write_text(json.dumps(values, indent=1) + "\n")


def facts(peer):
    """Of a peer that has resumed, and has left again."""
    ready, history = peer.wait_for("ready"), Archive.open(peer.folder / "state.zip").history
    fields = ("step", "samples", "credit", "learning_rate", "loss")
    return {
        "peer_id": ready["peer_id"],
        "step": ready["step"],
        "id": history.id_at(ready["step"]),
        "next": [{name: event[name] for name in fields} for event in peer.events("step")],
        "credit": dict(history.credit),
    }


def weights_of(peer):
    return next((peer.folder / "model").glob("*model.safetensors"))


def write_script(swarm, target, name):
    width, trainers, rounds, killed = SCRIPTS[name]
    options = {"width": width, "rounds": rounds | {"target_batch_size": 8 * trainers}}

    def start(name, peer, **more):
        peer = peer | {"output_dir": name, "host_maddrs": LOOPBACK}
        return swarm.start(name, [sys.executable, str(LOOP), json.dumps(options | more | {"peer": peer})])

    def train(until, company, **more):
        """The others leave first, so that no step is under way when the founder ends."""
        together = {"wait_for_trainers": trainers}
        founder = start("peer", together, until=until, **more)
        for other in [start(f"{company}-{n}", founder.address | together, until=until - 2) for n in range(1, trainers)]:
            other.finish()
        founder.finish(-signal.SIGKILL if more else 0)
        assert max(event["trainers"] for event in founder.events("step")) == trainers
        return founder

    founder = train(4, "early")
    if killed:
        founder = train(9, "late", killed=True)
    last, live = max(founder.steps), load_file(founder.folder / "seen.safetensors")
    keep(founder.folder, (packed := ROOT / "packed") / "peer")

    unsent = 4 if rounds.get("sync") == "local" and not killed else 0
    options["batches"] = (8 * trainers - unsent) // 4
    (ROOT / "peer").rename(ROOT / "first")
    keep(packed / "peer", ROOT / "peer")
    resumed = start("peer", {}).finish()
    seen = load_file(shutil.copy(resumed.folder / "seen.safetensors", packed / "expected.safetensors"))
    # A kill takes with it what was local mode's own since the backup.
    whole = [key for key in live if key.startswith("shared/") or not (killed and "sync" in rounds)]
    torch.testing.assert_close({key: seen[key] for key in whole}, {key: live[key] for key in whole}, rtol=0, atol=1e-7)
    assert resumed.wait_for("ready")["step"] == last
    record(packed / "expected.json", options=options, **facts(resumed))

    def anonymous(entry):
        entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
        return entry

    with tarfile.open(target / f"{name}.tar.xz", "w:xz") as archive:
        for path in sorted(packed.iterdir()):
            archive.add(path, path.name, filter=anonymous)


def write_inputs(target):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "initializer_range": 0.2, "tie_word_embeddings": True}
    tiny.pretrained(target / "base", tiny.model(tiny.task(), "llama", **sizes))
    tiny.write_rows(target / "data.jsonl", ({"text": row["text"]} for row in tiny.rows(400)))
    # Which samples a joiner is dealt depends on when it comes, so these are all the same 15 tokens.
    text = "the red cat the green dog the blue fox the pink owl 1 2 3"
    tiny.write_rows(target / "alike.jsonl", ({"text": text + " " * n} for n in range(160)))


def run(swarm, *words):
    return swarm.start("command", [*POTLUCK, *map(str, words)]).finish().output


def write_trainer(swarm, target, name):
    target /= name
    keep(swarm.command("peer", "peer", max_steps=4, **TRAINERS[name]).finish().folder, target / "peer")
    score = run(swarm, "eval", "peer/model", "--device", "cpu")
    resumed = swarm.command("peer", "peer", max_steps=5, **TRAINERS[name]).finish()
    shutil.copy(weights_of(resumed), target / "next.safetensors")
    record(target / "expected.json", settings=TRAINERS[name], eval=score.splitlines()[-1], **facts(resumed))


def write_aux(swarm, target, hub):
    def steer(*words):
        return run(swarm, *words, "--output_dir", "founder")

    def train(aux, name, invite, until):
        entrance = aux.address["initial_peers"]
        trainer = swarm.command(name, "peer", initial_peers=entrance, invite=invite, device="cpu", max_steps=until)
        aux.wait_for_step(until)
        return trainer.finish()

    target /= "aux"
    aux = swarm.command("founder", "aux", env=OWNER, repo_url="lab/run", **AUX)
    aux.wait_for("ready")
    invites = {name: steer("invite", name).split()[-1] for name in ("ada", "bob")}
    train(aux, "bob", invites["bob"], 2)
    steer("revoke", "bob")
    steer("amend", "--learning_rate", 0.004, "--from_step", 5)
    member = train(aux, "member", invites["ada"], 6).wait_for("ready")
    aux.wait_for("eval", lambda event: event["step"] == 5)
    aux.stop()
    steer("amend", "--learning_rate", 0.002, "--from_step", 8)  # this one is in manifest.json alone
    for name in ("founder", "member"):
        keep(ROOT / name, target / name)
    shutil.rmtree(target / "hub", ignore_errors=True)
    for name, data in hub.commits[-1].items():
        (path := target / "hub" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)

    cases = {}
    for case, until, settings in (
        ("resumed", 8, AUX),
        ("rolled-back", 4, AUX),
        ("from-hub", 7, {"repo_url": "lab/run"}),
    ):
        keep(target / "founder", ROOT / "founder")
        if case == "rolled-back":
            steer("rollback", 3)
        elif case == "from-hub":
            shutil.rmtree(ROOT / "founder")
            (ROOT / "founder").mkdir()
            shutil.copy(target / "founder" / "founder.key", ROOT / "founder")
        aux = swarm.command("founder", "aux", env=OWNER, **settings)
        aux.wait_for("ready")
        with urllib.request.urlopen(f"{aux.wait_for('dashboard')['url']}curves.json", timeout=30) as reply:
            curves = json.load(reply)
        train(aux, f"{case}-trainer", invites["ada"], until)
        shutil.copy(weights_of(aux.stop()), target / f"{case}.safetensors")
        cases[case] = facts(aux) | {"curves": curves}
    record(target / "expected.json", settings=AUX, invites=invites, member_id=member["peer_id"], **cases)


def main(target, *cases):
    hub, target = Hub(), Path(target).resolve()
    os.environ.update(HF_ENDPOINT=hub.url, HF_HOME=str(ROOT / "home"), HF_HUB_DISABLE_XET="1")
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="disabled")
    if not (target / "inputs").exists():
        write_inputs(target / "inputs")
    for name in cases or [*SCRIPTS, *TRAINERS, "aux"]:
        ROOT.mkdir()
        swarm = Swarm(ROOT, warm=True)
        try:
            shutil.copytree(target / "inputs", ROOT / "inputs")
            if name == "aux":
                write_aux(swarm, target, hub)
            else:
                (write_script if name in SCRIPTS else write_trainer)(swarm, target, name)
        finally:
            swarm.close()
            shutil.rmtree(ROOT)
        print(name, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
