"""Real peers in runs whose leaders choose the size of each step, and whose schedules follow samples."""

import itertools
import json
import sys

import pytest

from potluck.testing.swarm import LOOPBACK, assert_one_history

from support.commands import as_founder, run_of

pytestmark = [pytest.mark.swarm, pytest.mark.slow]

TRAINER = f"""
import json
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments
from potluck import CollaborativeArguments, CollaborativeTrainer, TrainingPeerArguments

config = LlamaConfig(vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
trainer = CollaborativeTrainer(
    LlamaForCausalLM(config),
    TrainingArguments("out", per_device_train_batch_size=2, num_train_epochs=2, warmup_steps=0.1, logging_steps=0.5),
    train_dataset=[dict(input_ids=[1, 2, 3], labels=[1, 2, 3])] * 100,
    peer_args=TrainingPeerArguments(host_maddrs={LOOPBACK}),
    collab_args=CollaborativeArguments(sync="local", target_batch_size="auto", overlap=False),
)
trainer.train()
trainer.state.save_to_json("state.json")
"""


def totals_of(peer, before=0):
    return list(itertools.accumulate((step["samples"] for step in peer.steps.values()), initial=before))


def test_a_run_ends_at_its_samples_and_can_be_lengthened_and_amended(swarm, tmp_path):
    run = run_of(tmp_path, sync="local", target_batch_size="auto", total_samples=300, learning_rate=0.01, device="cpu")
    del run["total_steps"]
    founder = swarm.command("founder", "peer", **run, share_data=True, wait_for_trainers=2, backup_every_steps=0.5)
    joiner = swarm.command("joiner", "peer", **founder.address, device="cpu")
    assert_one_history(founder.finish(), joiner.finish())

    totals = totals_of(founder)
    assert totals[-2] < 300 <= totals[-1]
    rates = {before: step["learning_rate"] for before, step in zip(totals, founder.steps.values(), strict=False)}
    decaying = {before: 0.01 * (300 - before) / 270 for before in rates if before >= 30}
    assert decaying and {before: rates[before] for before in decaying} == pytest.approx(decaying)
    assert founder.events("backup")[0]["step"] == next(step for step, total in enumerate(totals) if total >= 150)
    assert f"step {len(rates)} (100% of 300 samples)" in founder.output
    assert f"complete, at step {len(rates)} (100% of 300 samples)" in as_founder(founder, "status")

    shown = as_founder(founder, "amend", "--total_samples", 400, "--target_batch_size", 20)
    assert "target_batch_size: auto -> 20\ntotal_samples: 300 -> 400" in shown
    end = totals[-1] + 400
    again = swarm.command("founder", "peer", **run | {"total_samples": end}).finish()
    assert f"total_samples: 400 -> {end}" in again.output
    assert min(step["samples"] for step in again.steps.values()) >= 20
    totals = totals_of(again, totals[-1])
    assert totals[-2] < end <= totals[-1]


def test_a_trainers_epochs_and_ratios_count_samples(swarm):
    (swarm.root / "train.py").write_text(TRAINER)
    peer = swarm.start("out/peer", [sys.executable, "train.py"], cwd=swarm.root).finish()
    totals, state = totals_of(peer), json.loads((swarm.root / "state.json").read_text())
    assert totals[-2] < 200 <= totals[-1]
    assert state["global_step"] == state["max_steps"] == len(peer.steps)
    assert [int(log["epoch"]) for log in state["log_history"] if "loss" in log] == [1, 2]
