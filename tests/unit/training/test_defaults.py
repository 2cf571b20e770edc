"""The rate, batch and length that a fine-tuning run takes where none is stated."""

from types import SimpleNamespace

import pytest
import torch

from potluck import CollaborativeArguments, HFTrainerArguments
from potluck.peer.models import lora
from potluck.peer.training import defaults

from support import tiny
from support.alone import command


def base_in(tmp_path, **more):
    return tiny.pretrained(tmp_path / "base", tiny.model(tiny.task(), "llama", **more))


def planned(tmp_path, capsys, rows, **settings):
    path = tiny.write_rows(
        tmp_path / "a.jsonl", ({"input_ids": [6, n % 40, n // 40 % 40, n // 1600]} for n in range(rows))
    )
    held_out = tiny.write_rows(tmp_path / "b.jsonl", [{"input_ids": [7, 7]}])
    command("plan", dataset=path, eval_dataset=held_out, **settings)
    words = capsys.readouterr().out.splitlines()[0].replace(",", "").split()
    return int(words[2]), "auto" if words[3] == "samples" else int(words[-2])


@pytest.mark.parametrize(
    ("rows", "stated", "length", "batch"),
    [
        (100, {}, 300, "auto"),
        (100, {"num_train_epochs": 40, "warmup_steps": 0.2}, 4000, "auto"),
        (100, {"warmup_steps": 5}, 75, 4),
        (100, {"optim": "lamb"}, 75, 4),
        (100, {"compression": "int8"}, 75, 4),
        (4000, {"sync": "gradients"}, 375, 32),
        (4000, {"sync": "local"}, 20, 600),
        (100, {"min_trainers": 6, "sync": "gradients"}, 50, 6),
        (100, {"target_batch_size": 30}, 10, 30),
        (100, {"total_steps": 9}, 9, 4),
        (100, {"num_train_epochs": 40, "overlap": True}, 250, 16),
    ],
)
def test_batch_and_length_follow_the_data(tmp_path, capsys, rows, stated, length, batch):
    assert planned(tmp_path, capsys, rows, model_name_or_path=base_in(tmp_path), **stated) == (length, batch)


def test_a_derived_length_stays_in_samples_with_auto():
    samples = SimpleNamespace(count=lambda: 100, dataset=SimpleNamespace(knows_its_size=True))
    samples.task = SimpleNamespace(group_size=None)
    rules = CollaborativeArguments(sync="local", target_batch_size="auto")
    derived = defaults.batch_and_length(HFTrainerArguments(model_name_or_path="base"), rules, samples)
    assert derived == {"total_samples": 300, "per_device_train_batch_size": "auto"}


def test_training_from_scratch_keeps_its_defaults(tmp_path, capsys):
    model = tiny.from_scratch(tmp_path / "base", "llama")
    assert planned(tmp_path, capsys, 100, **model) == (31250 * 16384, "auto")
    assert planned(tmp_path, capsys, 100, **model, sync="gradients") == (31250, 16384)
    assert defaults.learning_rate(HFTrainerArguments(), torch.nn.Linear(2, 2)) == {}


@pytest.mark.parametrize(
    ("size", "stated", "rate"),
    [
        (0.02, {}, 2e-5),
        (0.12, {}, 1.2e-4),
        (0.02, {"lora_r": 2}, 2e-4),
        (0.5, {"lora_r": 2}, 1e-3),
        (0.02, {"optim": "lamb"}, 1e-3),
    ],
)
def test_the_rate_follows_the_size_of_the_weights(size, stated, rate):
    task = tiny.task(model_name_or_path="a/b", **stated)
    model = tiny.model(task, "llama", initializer_range=size)
    model = lora.adapted(model, task, []) if task.args.lora_r else model
    assert defaults.learning_rate(task.args, model) == {"learning_rate": pytest.approx(rate, rel=0.06)}
    assert defaults.learning_rate(task.args.changed(learning_rate=0.0025), model) == {}
