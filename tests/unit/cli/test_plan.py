"""`potluck plan`, and the advice of a peer that waits. `make bench` checks the first against measurements."""

import itertools
import json
from pathlib import Path

import pytest

from potluck import CollaborativeArguments, TrainingPeerArguments, UsageError
from potluck.cli import doctor, read_command
from potluck.peer.config.bundled import CONFIGS
from potluck.peer.data.records import Reader
from potluck.peer.optim.timing import Occupancy
from potluck.peer.tasks.datasets import open_dataset
from potluck.peer.tasks.registry import refuse_idle_settings
from potluck.peer.telemetry.hints import Hints, RoundTimes
from potluck.peer.training.peer_config import PeerConfig

from support import tiny

AUTO = "--sync local --target_batch_size auto"
HOME = "--peers 4 --bandwidth 20 --samples_per_second 4 --target_batch_size 80"


@pytest.fixture
def plan(capsys):
    def run(line):
        command, values = read_command(["plan", *line.split()])
        command.run(values, None)
        return capsys.readouterr().out

    return run


def rows(output):
    return {(row["compression"], row["aux"]): row for row in json.loads(output)["forecasts"]}


def test_a_plan_agrees_with_the_arithmetic_of_an_all_reduce(plan):
    found = rows(plan(f"{HOME} --parameters 1e7 --total_steps 8640 --json"))
    alone, helped = found["fp16", False], found["fp16", True]
    assert alone["sent_bytes"] == pytest.approx(30e6, rel=0.1)
    assert alone["round_seconds"] == pytest.approx(5 + 12, rel=0.1)
    assert alone["days"] == pytest.approx(alone["round_seconds"] / 10)
    assert helped["round_seconds"] == pytest.approx(5 + 8, rel=0.1)
    assert helped["aux_monthly_bytes"] == pytest.approx(8 * 20e6 * 30 * 86400 / helped["round_seconds"], rel=0.1)
    assert found["sparse", False]["goodput"] > 0.95


def test_a_step_that_has_swollen_is_not_worth_its_samples(plan):
    line = "--parameters 1e9 --peers 32 --bandwidth 20 --samples_per_second 4 --target_batch_size 4096 --gpus --json"
    found = json.loads(plan(f"{line} --per_device_train_batch_size 8 --total_steps 1000"))["forecasts"]
    swollen, auto = (
        next(r for r in found if r["aux"] and r[key] == to) for key, to in (("compression", "int8"), ("auto", True))
    )
    assert swollen["goodput"] > 0.95 and swollen["samples"] > 10 * 4096
    assert swollen["speed_up"] < 32 / 5 and 1 < auto["speed_up"] < 32
    for row in (swollen, auto):
        assert row["days"] == pytest.approx(1000 * 4096 / (32 * 4 * row["goodput"]) / 86400)


def test_a_plan_counts_the_copies_that_each_mode_keeps(plan):
    small, large = (rows(plan(f"{HOME} --parameters {size} --json")) for size in ("1e9", "2e9"))

    def copies(codec, figure):
        return (large[codec, True][figure] - small[codec, True][figure]) / 4e9

    assert [copies(codec, "trainer_memory_bytes") for codec in ("fp16", "sparse")] == [5, 6.5]
    assert [copies(codec, "aux_memory_bytes") for codec in ("fp16", "sparse")] == [4, 2]
    assert copies("fp16", "disk_bytes") == pytest.approx(3 * 3 + 8 * 0.5 + 3 * 3 + 2, rel=0.01)


def test_a_plan_counts_the_time_in_which_a_device_stands_still(plan):
    line = "--parameters 1e9 --peers 1 --samples_per_second 50 --target_batch_size 3000 --json"
    for flags, local, gradients in (("", 0.92, 0.855), ("--gpus", 0.985, 0.965)):
        found = rows(plan(f"{line} {flags}"))
        assert [found[codec, False]["goodput"] for codec in ("sparse", "fp16")] == pytest.approx(
            [local, gradients], abs=0.005
        )


def test_a_plan_reads_the_configs_model_and_extends_to_a_large_swarm(plan):
    assert "357,120 parameters" in (output := plan("home-internet --samples_per_second 30"))
    assert "local, auto *" in output
    few, many = (
        rows(plan(f"--parameters 1e9 --samples_per_second 1 --peers {peers} --clients {peers} --json"))["sparse", True]
        for peers in (4, 256)
    )
    assert many["received_bytes"] < 2 * few["received_bytes"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--samples_per_second 1", "name a config"),
        (f"tiny-lm {HOME} --clients 5", "clients is above peers"),
        (f"tiny-lm {HOME} --bandwidth 0", "bandwidth is 0"),
        (f"tiny-lm {HOME} --peers 300", "target_group_size"),
        (f"tiny-lm {HOME} --learning_rate 1", "no effect"),
    ],
)
def test_a_plan_that_cannot_be_made_says_why(plan, line, message):
    with pytest.raises(UsageError, match=message):
        plan(line)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--sync gradients", {"total_steps": 31250, "warmup_steps": 3125, "eval_steps": 100, "save_steps": None}),
        ("--total_steps 100 --warmup_steps 0.07 --logging_steps 0.001", {"warmup_steps": 7, "logging_steps": 1}),
        ("--total_steps 50 --save_steps 0.5 --backup_every_steps 1.0", {"warmup_steps": 5, "save_steps": 25}),
        ("tiny-lm --total_samples 73 --save_checkpoint_step_interval 0.5", {"total_steps": 2, "warmup_steps": 10}),
        ("--total_samples 1 --compression fp16", {"total_steps": 1}),
        (AUTO, {"total_samples": 512_000_000, "warmup_samples": 51_200_000, "eval_seconds": 900}),
        (f"{AUTO} --total_samples 1e10", {"warmup_samples": 51_200_000}),
        (f"{AUTO} --total_samples 900 --eval_steps 0.1 --warmup_steps 7", {"eval_samples": 90, "warmup_steps": 7}),
        (f"{AUTO} --total_steps 50 --logging_steps 0.1", {"total_steps": 50, "warmup_steps": 5, "logging_steps": 5}),
        (f"{AUTO} --store_checkpoints --samples_per_second 5", {"save_checkpoint_seconds_interval": 300}),
    ],
)
def test_lengths_and_intervals_resolve_to_global_steps(plan, line, expected):
    assert json.loads(plan(f"{line} --parameters 1 --json"))["schedule"].items() >= expected.items()


def test_epochs_take_the_steps_that_a_loop_counts_whatever_the_devices_batch(plan, tmp_path):
    path = tiny.write_rows(tmp_path / "a.jsonl", tiny.rows(110))
    count = tiny.samples(tmp_path, dataset=[path], task="instruction").count()
    steps = len(list(range(0, int(count * 2.5), 16)))
    for size in (1, 7):
        line = f"--task instruction --dataset {path} --per_device_train_batch_size {size} --target_batch_size 16"
        assert f"{steps} steps of at least 16 samples\nAn epoch is {count} " in plan(
            f"tiny-lm {line} --num_train_epochs 2.5"
        )


def test_a_plan_shows_batches_with_what_is_scored(plan, tmp_path):
    path = tiny.write_rows(tmp_path / "a.jsonl", [{"q": f"\x1b[2J {n}", "a": "yes"} for n in range(9)])
    output = plan(f"tiny-lm --task instruction --dataset {path} --columns prompt=q completion=a --show_batches")
    assert "Batch 2: input_ids [12, 32], labels [12, 32], attention_mask [12, 32]; 48 scored" in output
    assert "input  'User:\\n\\x1b[2J " in output
    assert "labels 'yes<|endoftext|>'" in output


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_bundled_config_suits_its_task_and_data(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # with what a recipe's earlier commands leave there
    for folder in ("codeparrot-clean", "codeparrot-model", "outputs/glen-1/model"):
        Path(folder).mkdir(parents=True)
    tiny.write_rows(Path("codeparrot-clean/a.jsonl"), ({"content": n} for n in range(5)))
    Path("documents.tsv").write_text("docid\ttext\n1\tred\n2\tblue\n3\tpink\n")
    Path("queries.tsv").write_text("query\tdocid\ncat\t1\nfox\t2\n")
    values = read_command(["peer", path.stem, "--output_dir", str(tmp_path)])[1]
    founding = PeerConfig.of(values, TrainingPeerArguments)
    refuse_idle_settings(founding.trainer_args)
    reader = Reader(founding.corpus, open_dataset(founding.corpus, founding.trainer_args, tmp_path).cutting)
    assert len(list(itertools.islice(reader.entries(hub_rows=None), 5))) == 5


def test_the_doctor_reads_a_members_own_data_without_knowing_the_task(tmp_path):
    path = tiny.write_rows(tmp_path / "a.jsonl", ({"prompt": n, "completion": "yes"} for n in range(9)))
    for more, verdicts in (({}, ["ok"]), ({"task": "causal-lm", "model_name_or_path": "YOUR_COPY"}, ["FAIL"] * 2)):
        findings = doctor._own_files(tiny.HFTrainerArguments(dataset=[path], **more))
        assert [finding.verdict for finding in findings] == verdicts
    assert not list(doctor._own_files(tiny.HFTrainerArguments(model_name_or_path="distilbert/distilgpt2")))


def advice(rounds, is_founder=True, **rules):
    hints, rules = Hints("me", is_founder=is_founder), CollaborativeArguments(**rules).resolved()
    said = (hints.consider(RoundTimes(20.0 * n, 20.0, *times), rules, 100) for n, times in enumerate(rounds))
    return list(filter(None, said))


@pytest.mark.parametrize(
    ("times", "rules", "words"),
    [
        ((15, 0, 14), {}, ["75%", "the exchange takes 14 s", "sync: local", "int8", "--target_batch_size 800"]),
        ((10, 0, 14), {"sync": "local", "compression": "fp16"}, ["compression: sparse"]),
        ((10, 0, 9), {"sync": "local", "overlap": False}, ["overlap: true"]),
        ((8, 7, 1), {}, ["last trainer", "potluck status"]),
        ((8, 0, 1), {"min_trainers": 3}, ["min_trainers"]),
        ((8, 0, 1), {}, ["encode and apply", "target_batch_size"]),
    ],
)
def test_advice_names_the_cause_and_a_setting_once(times, rules, words):
    (text,) = advice([times] * 20, **rules)
    assert [word for word in words if word not in text] == []


def test_there_is_no_advice_for_a_short_wait_or_one_bad_round():
    assert not advice([(4, 0, 4)] * 10 + [(20, 19, 1)] + [(4, 0, 4)] * 10)


def test_a_wait_that_spans_a_step_is_split_between_its_rounds():
    occupancy = Occupancy(0.0)
    occupancy.park(6.0)
    assert occupancy.end_round(10.0, 0, 0).waiting == 4
    occupancy.go_on(11.0)
    assert occupancy.end_round(20.0, 0, 0).waiting == 1
    assert occupancy.waiting_share == 0.25


def test_only_the_founder_is_told_to_amend_or_to_found_anew():
    (text,) = advice([(15, 0, 14)] * 9, is_founder=False)
    assert text.endswith("the exchange takes 14 s in each step of 20 s. potluck status shows who limits the run")
