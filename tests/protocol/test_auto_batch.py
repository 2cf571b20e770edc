"""Runs whose leaders choose the size of each step."""

import msgspec
import pytest
from msgspec.structs import replace
from protocol.table import TRAINER, Table

from potluck import CollaborativeArguments, HFTrainerArguments, UsageError
from potluck.peer.config.schedule import Extent, Schedule, with_length
from potluck.peer.protocol.changes import Change, length_for_auto, lengthening
from potluck.peer.protocol.divergence import spike_length
from potluck.peer.protocol.history import Plan, Step
from potluck.testing.runs import KEYS, A, B, make_run, make_step, member

from support.amending import amended, founded, history_of

AUTO = {"sync": "local", "target_batch_size": "auto"}
BY_SAMPLES = AUTO | {"total_steps": None, "total_samples": 1000, "warmup_steps": 0.1}


def test_auto_is_for_local_mode_only():
    with pytest.raises(UsageError, match="auto needs sync: local"):
        make_run(target_batch_size="auto")
    with pytest.raises(UsageError, match="auto needs sync: local"):
        amended(founded(), target_batch_size="auto")


@pytest.mark.parametrize("samples", [0, 10**12 + 1])
def test_a_plan_is_bounded(samples):
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert({"samples": samples}, Plan)


def test_a_step_needs_the_stated_samples_or_else_the_planned_ones():
    first = make_step(member(A))
    record = make_step(member(A, 30), after=first).record
    auto, stated = founded(**AUTO, min_trainers=2), founded(sync="local", target_batch_size=72)
    assert auto.target_after(first.record) == 2
    assert auto.target_after(replace(record, plan=Plan(50))) == 50
    assert amended(auto, target_batch_size=9).target_after(replace(record, plan=Plan(50))) == 9
    assert stated.target_after(replace(record, plan=Plan(50))) == 72
    assert amended(stated, target_batch_size="auto").target_after(record) == 30


@pytest.mark.parametrize("batch", ["auto", 10])
def test_a_leader_records_a_plan_only_with_auto(batch):
    table = Table({A: TRAINER, B: TRAINER}, sync="local", target_batch_size=batch)
    for _ in range(3):
        target = table.run.target_after(table.history.head.record)
        table.say(A, samples=target - 1)
        assert table.round.phase == "collecting"
        table.step({A: 1.0, B: 1.0})
        assert (table.history.head.record.plan is not None) == (batch == "auto")


def rates(run, history):
    return [run.lr_factor(step, history) for step in range(1, history.step + 1)]


def test_the_rate_follows_samples_whatever_the_sizes_of_the_steps():
    history = history_of(10, 40, 50, 450, 225, 225)
    assert rates(founded(**BY_SAMPLES), history) == pytest.approx([0.1, 0.5, 1, 1, 0.5, 0.25])
    in_steps = founded(**BY_SAMPLES | {"warmup_steps": 4})
    assert rates(in_steps, history) == pytest.approx([0.25, 0.5, 0.75, 1, 1, 0.5])
    stable = founded(**BY_SAMPLES, lr_scheduler_type="warmup_stable_decay", num_decay_steps=0.45, decay_type="linear")
    assert rates(stable, history)[2:] == pytest.approx([1, 1, 1, 0.5])
    assert rates(founded(**AUTO), history) == rates(founded(), history)


def test_a_run_ends_with_the_step_that_reaches_its_samples_and_plans_no_more_than_those():
    run = founded(**BY_SAMPLES)
    assert [run.ends_by(history_of(400, last)) for last in (599, 600, 700)] == [False, True, True]
    assert [run.latest.last_step(history_of(400, last)) for last in (100, 599, 700)] == [7, 3, 2]
    targets = [run.target_after(replace(history_of(done).head.record, plan=Plan(100))) for done in (800, 880, 970)]
    assert targets == [100, 120, 30]


def test_the_warm_up_follows_an_amended_length_into_either_unit():
    run = founded(**BY_SAMPLES, default_warmup=True)
    assert amended(run, total_samples=5000).latest.warmup == Extent(500, "samples")
    assert amended(run, total_samples=None, total_steps=70).latest.warmup == Extent(7)
    assert amended(founded(warmup_ratio=0.05), total_steps=None, total_samples=900).latest.warmup.count == 45
    assert amended(founded(), total_steps=None, total_samples=900).latest.warmup == Extent(10)
    assert amended(run, target_batch_size=8).latest.length == Extent(1000, "samples")


def test_amending_to_auto_keeps_the_samples_that_are_left_unless_steps_were_stated():
    run, history, auto = founded(sync="local", derived_steps=True), history_of(100, 100), {"target_batch_size": "auto"}
    assert length_for_auto(run, history, auto) == {"total_steps": None, "total_samples": 200 + 198 * 72}
    assert not length_for_auto(run, history, auto | {"total_steps": 300})
    assert not length_for_auto(run, history, {"target_batch_size": 9})
    assert not length_for_auto(amended(run, total_steps=300), history, auto)
    assert not length_for_auto(founded(sync="local"), history, auto)


def test_a_founder_lengthens_a_run_only_in_its_unit_and_never_shortens_it():
    run = founded(**BY_SAMPLES)
    longer = lengthening(run, {"total_samples": 2000})
    assert not lengthening(run, {"total_samples": 900}) and not lengthening(run, {"total_steps": 2000})
    for before, end in ((run, 2000), (amended(run, total_samples=3000), 3000)):
        assert before.revised(KEYS[0], amendments=(*before.manifest.amendments, longer)).latest.length.count == end


@pytest.mark.parametrize(("total", "risk"), [(300, "end the run at once"), (500, "give up 5 of the 6"), (1200, None)])
def test_a_length_in_samples_that_could_wreck_the_run_is_named(total, risk):
    run = founded(**BY_SAMPLES)
    change = Change(run, amended(run, total_samples=total), 4, history_of(100, 100, 100, 100))
    assert change.lines()[0] == f"total_samples: 1000 -> {total}"
    assert [risk in each for each in change.risks(trainers=1)] == [True] * bool(risk)


def test_growing_steps_in_a_warm_up_are_not_taken_for_an_amended_rate():
    run, history = founded(**BY_SAMPLES | {"warmup_steps": 0.9}, task="causal-lm"), history_of()
    for samples, loss in ((2, 2.0), (8, 2.0), (32, 2.0), (128, 7.0)):
        work = replace(member(A, samples).work, loss=loss)
        record = make_step(member(A, work=work), after=history.head).record
        record = replace(record, lr_factor=run.lr_factor(record.step, history), plan=Plan(4 * samples))
        history.append(Step.open(KEYS[0].sign_value(record)))
    assert spike_length(run, history) == 0


def test_only_unstated_intervals_go_by_the_clock():
    rules = CollaborativeArguments(**AUTO)
    args = with_length(HFTrainerArguments(num_train_epochs=2.5, save_steps=0.5, eval_steps=3), rules, lambda: 101)
    schedule = Schedule.of(args, rules)
    assert schedule == Schedule(Extent(253, "samples"), Extent(3), Extent(60, "seconds"), Extent(127, "samples"))
    history = history_of()
    for number in range(1, 201):
        history.append(make_step(member(A, 1), after=history.head), seen_at=6000 + number / 2)
    assert [step for step in range(1, 201) if schedule.logging_steps.ends_with(step, history)] == [120]
    assert [step for step in range(1, 201) if schedule.save_steps.ends_with(step, history)] == [127]


def test_a_decay_in_whole_steps_is_refused_where_the_last_step_is_unknown():
    args = HFTrainerArguments(lr_scheduler_type="warmup_stable_decay", num_decay_steps=5)
    with pytest.raises(UsageError, match="ends by samples"):
        with_length(args, CollaborativeArguments(**AUTO), lambda: 1)
