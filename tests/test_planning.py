"""`potluck plan`, and the advice of a peer that waits. `make bench` checks the first against measurements."""

import json

import pytest

from potluck import CollaborativeArguments, UsageError
from potluck.cli import read_command
from potluck.peer.optimizer.advice import Adviser, RoundTimes
from potluck.peer.optimizer.timing import Occupancy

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


def test_a_plan_reads_the_configs_model_and_extends_to_a_large_swarm(plan):
    assert "357,120 parameters" in (output := plan("home-internet --samples_per_second 30"))
    assert "local, sparse, overlap *" in output
    few, many = (
        rows(plan(f"--parameters 1e9 --samples_per_second 1 --peers {peers} --clients {peers} --json"))["sparse", True]
        for peers in (4, 256)
    )
    assert many["received_bytes"] < 2 * few["received_bytes"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tiny-lm", "samples_per_second is not set"),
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


def advice(rounds, **rules):
    adviser, rules = Adviser(), CollaborativeArguments(**rules).settled()
    said = (adviser.consider(RoundTimes(20.0 * n, 20.0, *times), rules, 100) for n, times in enumerate(rounds))
    return list(filter(None, said))


@pytest.mark.parametrize(
    ("times", "rules", "words"),
    [
        ((15, 0, 14), {}, ["75%", "the exchange takes 14 s", "sync: local", "int8", "--target_batch_size 800"]),
        ((10, 0, 14), {"sync": "local", "compression": "fp16"}, ["compression: sparse"]),
        ((10, 0, 9), {"sync": "local", "overlap": False}, ["overlap: true"]),
        ((8, 7, 1), {}, ["slowest trainer", "per_device_train_batch_size"]),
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
