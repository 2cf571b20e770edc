"""A founder's slips, divergence and the best model, with real peers."""

import json
import re

import pytest
import torch
from transformers import AutoModelForCausalLM

from potluck.peer.checkpoint.folder import is_a_peers_file
from potluck.testing.swarm import wait_until

from support.alone import command
from support.commands import as_founder

pytestmark = [pytest.mark.swarm, pytest.mark.slow]

SMALL = {"seq_length": 16, "target_batch_size": 8, "per_device_train_batch_size": 4, "max_eval_samples": 8}
SMALL |= {"optim": "adamw", "learning_rate": 3e-3, "lr_scheduler_type": "constant", "warmup_steps": 0}


@pytest.fixture
def run(tmp_path):
    """The settings of a run that is quick, and leaves its intervals and backups at their defaults."""
    (tmp_path / "text.txt").write_text("the same old text. " * 500)
    model = {"model_config_path": "builtin:tiny-llama", "tokenizer_path": "builtin:bytes", "device": "cpu"}
    return SMALL | model | {"dataset": tmp_path / "text.txt", "share_data": True}


def exported_step(folder):
    return json.loads((folder / "potluck.json").read_text())["step"]


def loss_of(folder, capsys):
    command("eval", folder, device="cpu")
    return float(re.search(r"held-out loss ([\d.]+)", capsys.readouterr().out)[1])


@pytest.mark.parametrize(
    ("sync", "rate", "cause"), [("gradients", 1.0, "the loss"), ("local", 3e3, "the norm|no finite loss")]
)
def test_a_ruined_run_waits_for_a_rollback_and_then_finishes(swarm, run, capsys, sync, rate, cause):
    aux = swarm.command("aux", "aux", **run, sync=sync, total_steps=44, save_steps=4, refresh_period=0.5)
    aux.wait_for("ready")
    assert "add --force" in as_founder(aux, "amend", "--learning_rate", rate, status=2)
    shown = as_founder(aux, "amend", "--learning_rate", rate, "--from_step", 32, "--force")
    assert f"learning_rate: 0.003 -> {rate:g}" in shown
    trainer = swarm.command("trainer", *aux.printed_line[1:], save_steps=4, backup_every_steps=1)
    halted = [peer.wait_for("diverged") for peer in (aux, trainer)]
    assert halted[0]["step"] == halted[1]["step"]
    assert all(re.search(cause, event["message"]) for event in halted)
    assert len(aux.events("amended")) == 1

    status = as_founder(aux, "status")
    assert f"diverged, at step {halted[0]['step']}" in status
    assert "potluck rollback" in status
    if sync == "local":
        assert "has diverged, so" in trainer.stop().output
        (trainer := swarm.again(trainer)).wait_for("diverged")
    for peer in (aux, trainer):
        assert exported_step(peer.folder / "model") <= 32
        assert loss_of(peer.folder / "model", capsys) < 3
    assert (trainer.folder / "state.step-30.zip").exists()

    assert as_founder(aux, "rollback", status=2).split("there are: ")[1].strip() in ("0", "0, 32")
    assert "first lower it" in as_founder(aux, "rollback", 0, status=2)
    as_founder(aux, "amend", "--learning_rate", 2e-3)
    as_founder(aux, "rollback", 0)
    for peer in (aux, trainer):
        assert peer.finish().wait_for("finished")["step"] == exported_step(peer.folder / "model") == 44
        assert peer.events("eval")[-1]["loss"] < 3


def test_a_ruined_last_step_is_not_exported(swarm, run):
    first = swarm.command("peer", "peer", **run, total_steps=12, max_steps=11).finish()
    assert "end the run at once" in as_founder(first, "amend", "--total_steps", 3, status=2)
    as_founder(first, "amend", "--learning_rate", 1.0, "--force")
    assert "the held-out loss is" in swarm.command("peer", "peer", **run, total_steps=12).finish(2).output
    assert exported_step(first.folder / "model") == 11
    assert "diverged, at step 12" in as_founder(first, "status")

    # The founder has the last word.
    waiting = swarm.command("peer", "peer", **run, total_steps=12)
    waiting.wait_for("diverged")
    assert "detect_divergence: true -> false" in as_founder(first, "amend", "--detect_divergence", "false")
    assert exported_step(waiting.finish().folder / "model") == 12


def test_a_stalled_run_goes_on_when_min_trainers_is_lowered(swarm):
    peer = swarm.script("peer", rounds={"target_batch_size": 8, "min_trainers": 2}, update={"total_steps": 3})
    peer.wait_for("ready")
    assert "which has 1 trainer now" in as_founder(peer, "amend", "--min_trainers", 3, status=2)
    assert not peer.steps
    assert "min_trainers: 2 -> 1" in as_founder(peer, "amend", "--min_trainers", 1)
    assert max(peer.finish().steps) == 3


def test_a_loss_that_stops_being_finite_halts_the_auxiliary_peer_too(swarm):
    peer = swarm.script(
        "peer", rounds={"target_batch_size": 8, "averaging_expiration": 1}, seconds=0, not_finite_from=3
    )
    aux = swarm.command("aux", "aux", **peer.address, refresh_period=0.2)
    assert "step 3: the loss is not finite" in peer.wait_for("diverged")["message"]
    assert aux.wait_for("diverged")["step"] == 3
    as_founder(peer, "rollback", 0)
    wait_until(lambda: aux.events("fork") and len(peer.events("step")) == 6, "the steps to be made again")


@pytest.mark.parametrize("role", ["peer", "aux"])
def test_the_best_model_of_a_short_run_is_kept_by_default(swarm, run, capsys, role):
    generator, rows = torch.Generator().manual_seed(0), swarm.root / "noise.jsonl"
    texts = ["".join(map(chr, torch.randint(97, 123, [15], generator=generator).tolist())) for _ in range(24)]
    rows.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    founder = swarm.command("founder", role, **run | {"dataset": rows, "eval_fraction": 0.3, "total_steps": 80})
    if role == "aux":
        (swarm.root / "trainer" / "best").mkdir(parents=True)
        (own := swarm.root / "trainer" / "best" / "config.json").write_text("mine")
        assert "is not this run's" in swarm.command("trainer", *founder.printed_line[1:]).finish().output
        assert (own.read_text(), is_a_peers_file(own)) == ("mine", False)
    losses = {event["step"]: event["loss"] for event in founder.finish().events("eval")}
    step, best = min(losses, key=losses.get), founder.folder / "best"
    assert 0 < step == exported_step(best) < 80
    assert f"{losses[step]:.4f}, at step {step}: that model is in {best}" in founder.wait_for("finished")["message"]
    assert ("worse than before training" in founder.output) == (losses[80] > losses[0])
    assert loss_of(best, capsys) == pytest.approx(losses[step], abs=1e-3)
    assert AutoModelForCausalLM.from_pretrained(best).num_parameters()
    assert is_a_peers_file(best / "config.json")
    if role == "peer":
        assert f"at step {step}: that model" in swarm.again(founder).finish().output
