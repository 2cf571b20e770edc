"""A transformers.Trainer script as a peer."""

import difflib
import json
import re
import sys

import pytest
import torch
from transformers import Trainer, TrainingArguments

from potluck import CollaborativeTrainer, TrainingPeerArguments, UsageError
from potluck.testing.swarm import LOOPBACK, assert_one_history, positions, wait_until

from support import ROOT

pytestmark = [pytest.mark.swarm, pytest.mark.slow]

MANUAL = ROOT / "docs" / "trainer.md"
EXAMPLE = re.search(r"```diff\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1].splitlines()
PLAIN, IN_SWARM = ([line[1:] for line in EXAMPLE if not line.startswith(other)] for other in "+-")


def start_example(swarm, name, peer_args="", **edits):
    script = "\n".join(IN_SWARM).replace("Arguments()", f"Arguments(host_maddrs={LOOPBACK}, {peer_args})")
    for setting, value in edits.items():
        script, count = re.subn(rf"\b{setting}=\d+", f"{setting}={value}", script)
        assert count == 1
    folder = swarm.root / name
    folder.mkdir(exist_ok=True)
    (folder / "train.py").write_text(script)
    return swarm.start(f"{name}/out/peer", [sys.executable, "train.py"], cwd=folder)


def evaluation_loss(output):
    return float(re.search(r"Evaluation loss: (\S+)", output)[1])


def saved(swarm, name, path):
    return (swarm.root / name / "out" / path).read_bytes()


def test_the_manuals_script_works_alone_and_joins_by_changing_three_lines(tmp_path, monkeypatch, capsys):
    changes = difflib.SequenceMatcher(a=PLAIN, b=IN_SWARM).get_opcodes()
    assert 0 < sum(max(i2 - i1, j2 - j1) for kind, i1, i2, j1, j2 in changes if kind != "equal") <= 3
    monkeypatch.chdir(tmp_path)
    exec("\n".join(PLAIN), {})
    assert evaluation_loss(capsys.readouterr().out) < 2


def test_two_copies_of_the_script_train_one_model_and_resume(swarm):
    founder = start_example(swarm, "founder", "wait_for_trainers=2")
    founder.wait_for("ready")
    printed = wait_until(lambda: re.search(r"  TrainingPeerArguments\((.*)\)\n", founder.output), "the invitation")
    joiner = start_example(swarm, "joiner", printed[1], per_device_train_batch_size=4)
    assert_one_history(founder.finish(), joiner.finish())

    assert list(founder.steps) == list(range(1, 21))
    assert min(step["samples"] for step in founder.steps.values()) >= 8
    read = [[position for step in peer.steps for position in positions(peer, step)] for peer in (founder, joiner)]
    assert all(read) and len({*read[0], *read[1]}) == len(read[0]) + len(read[1])
    assert evaluation_loss(founder.output) == evaluation_loss(joiner.output) < founder.steps[1]["loss"] / 2
    assert saved(swarm, "founder", "model.safetensors") == saved(swarm, "joiner", "model.safetensors")

    again = start_example(swarm, "founder", max_steps=22).finish()
    assert again.events("resumed")[0]["digest"] == founder.steps[20]["digest"]
    assert list(again.steps) == [21, 22]


@pytest.mark.parametrize(("kind", "sync"), [("language", "gradients"), ("classifier", "local")])
def test_the_result_is_that_of_a_plain_loop(swarm, kind, sync):
    script = ROOT / "tests/support/trainer_peer.py"
    swarm.start("peer", [sys.executable, str(script), kind, sync]).finish()
    result = json.loads((swarm.root / "result.json").read_text())

    assert result["to_plain_loop"] < 1e-5 and result["to_untrained"] > 1e-2
    assert result["to_last_checkpoint"] == 0
    logs = [[log["loss"], log["learning_rate"]] for log in result["logs"] if "loss" in log]
    torch.testing.assert_close(torch.tensor(logs), torch.tensor(result["plain_logs"]), atol=1e-5, rtol=0)
    assert result["training_loss"] == pytest.approx(sum(loss for loss, _ in logs) / 7)
    assert [log["step"] for log in result["logs"] if "eval_loss" in log] == [4, 7]
    assert sorted(path.name for path in (swarm.root / "out").iterdir()) == ["checkpoint-4", "checkpoint-7", "peer"]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield {"input": [1.0]}


class OwnSampler(CollaborativeTrainer):
    def get_train_dataloader(self):
        return Trainer.get_train_dataloader(self)


def build(folder, trainer=CollaborativeTrainer, settings=None, **named):
    args = TrainingArguments(folder, use_cpu=True, max_steps=1)
    vars(args).update(settings or {})  # some cannot be constructed on a machine that lacks their library
    peer_args = TrainingPeerArguments(host_maddrs=LOOPBACK)
    defaults = {"model": torch.nn.Linear(1, 1), "train_dataset": [{"input": [1.0]}], "peer_args": peer_args}
    return trainer(args=args, **defaults | named)


@pytest.mark.parametrize(
    "settings",
    [
        {"lr_scheduler_type": "polynomial"},
        {"lr_scheduler_kwargs": {"num_cycles": 2}},
        {"warmup_steps": 5, "lr_scheduler_type": "constant"},
        {"deepspeed": "zero.json"},
        {"fsdp": True},
        {"fp16": True},
        {"optim": "lomo"},
        {"optim": "schedule_free_adamw"},
        {"resume_from_checkpoint": "checkpoint-1"},
        {"load_best_model_at_end": True},
        {"auto_find_batch_size": True},
        {"dataloader_num_workers": 2},
        {"train_sampling_strategy": "group_by_length"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(tmp_path, settings):
    with pytest.raises(UsageError, match=f"support {next(iter(settings))}"):
        build(tmp_path, settings=settings).train()
    assert not (tmp_path / "peer").exists()


def test_parts_that_cannot_be_honoured_are_refused_by_name(tmp_path, monkeypatch):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    for name, parts in {
        "IterableDataset": {"train_dataset": Stream()},
        "train_dataset": {"train_dataset": []},
        "lr_scheduler": {"model": model, "optimizers": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))},
        "get_train_dataloader": {"trainer": OwnSampler},
        "tokenizer_path": {"peer_args": TrainingPeerArguments(tokenizer_path="words", host_maddrs=LOOPBACK)},
    }.items():
        with pytest.raises(UsageError, match=name):
            build(tmp_path, **parts).train()
    with pytest.raises(UsageError, match="resume_from_checkpoint"):
        build(tmp_path).train(resume_from_checkpoint=True)
    monkeypatch.setattr(TrainingArguments, "world_size", 2)
    with pytest.raises(UsageError, match="world_size"):
        build(tmp_path)
    assert not (tmp_path / "peer").exists()
