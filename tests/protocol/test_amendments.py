"""Schedules, and what an amendment shows and needs --force for."""

import pytest
import torch
from transformers import TrainingArguments, get_scheduler

from potluck import CollaborativeArguments, HFTrainerArguments, UpdateArguments, UsageError
from potluck.peer.config.schedule import check_decay, with_length
from potluck.peer.protocol.changes import Change
from potluck.peer.protocol.learning_rate import lr_factor
from potluck.peer.training import hf_arguments

from support.amending import amended, founded, history_of

START = history_of()


def change(run, now=41, **settings):
    return Change(run, amended(run, **settings), now, START)


@pytest.mark.parametrize(
    ("kind", "kwargs"),
    [
        ("cosine_with_min_lr", {"min_lr_rate": 0.1}),
        ("cosine_with_min_lr", {"min_lr": 0.05}),
        ("warmup_stable_decay", {"num_decay_steps": 7}),
        ("warmup_stable_decay", {"num_decay_steps": 7, "decay_type": "linear", "min_lr_ratio": 0.1}),
        ("warmup_stable_decay", {"num_decay_steps": 26, "decay_type": "1-sqrt", "min_lr_ratio": 0.3}),
    ],
)
def test_schedules_are_those_of_transformers(tmp_path, kind, kwargs):
    args = TrainingArguments(tmp_path, lr_scheduler_type=kind, lr_scheduler_kwargs=kwargs, max_steps=30, warmup_steps=4)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.25)
    hf_arguments.check_arguments(args)
    update = hf_arguments.update_arguments(args, 100, 10, None, optimizer.defaults)
    check_decay(update)
    theirs = get_scheduler(kind, optimizer, 4, 30, kwargs).lr_lambdas[0]
    expected = [*map(theirs, range(1, 5)), *map(theirs, range(4, 30))]  # our warm-up wastes no step on a rate of 0
    assert [lr_factor(update, step) for step in range(1, 31)] == pytest.approx(expected)


def test_a_floor_holds_for_a_linear_decay_too():
    update = UpdateArguments(lr_scheduler_type="linear", total_steps=4, min_lr_ratio=0.2)
    assert [lr_factor(update, step) for step in range(1, 7)] == pytest.approx([1, 0.8, 0.6, 0.4, 0.2, 0.2])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_decay_steps": 5}, "num_decay_steps has no effect"),
        ({"decay_type": "1-sqrt"}, "decay_type has no effect"),
        ({"lr_scheduler_type": "constant", "min_lr_ratio": 0.1}, "min_lr_ratio has no effect"),
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "give its floor"),
    ],
)
def test_a_setting_that_the_schedule_would_ignore_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        with_length(HFTrainerArguments(**settings), CollaborativeArguments(), lambda: 100)


def test_an_unstated_decay_follows_the_length():
    run = founded(lr_scheduler_type="warmup_stable_decay")
    for each, last_stable in ((run, 161), (amended(run, total_steps=1000), 801)):
        assert each.lr_factor(last_stable, START) == 1 > each.lr_factor(last_stable + 1, START)
    stated = amended(run, total_steps=1000, num_decay_steps=40)
    assert stated.lr_factor(961, START) == 1 > stated.lr_factor(962, START)


def test_a_default_warm_up_follows_the_length_and_a_stated_one_does_not():
    def warmup(run):
        return run.at(1).update.warmup_steps

    run = founded(total_steps=31250, warmup_steps=3125, default_warmup=True)
    assert [warmup(amended(run, total_steps=steps)) for steps in (100, 10**6)] == [10, 3125]
    assert warmup(amended(amended(run, warmup_steps=7), total_steps=100)) == 7
    assert warmup(amended(founded(), total_steps=1000)) == 10
    ratio = amended(founded(), warmup_steps=14, warmup_ratio=0.07)
    assert warmup(amended(ratio, total_steps=100)) == 7
    assert warmup(amended(ratio, total_steps=100, warmup_steps=3, warmup_ratio=None)) == 3
    assert amended(run, total_steps=100).complete(UpdateArguments(warmup_steps=10)).warmup_steps == 3125

    assert change(founded(warmup_steps=20, default_warmup=True), total_steps=2000).lines() == [
        "total_steps: 200 -> 2000",
        "warmup_steps: 20 -> 200 (it follows total_steps, unless you state it in steps)",
        "the rate at step 42: 0.0053 -> 0.00126",
    ]


def test_the_old_values_are_those_at_the_step_of_the_change():
    run = amended(founded(lr_scheduler_type="constant"), from_step=100, learning_rate=2e-3)
    assert change(run, learning_rate=3e-3).lines()[0] == "learning_rate: 0.006 -> 0.003"
    assert change(run, from_step=150, learning_rate=3e-3, min_trainers=2).lines() == [
        "learning_rate: 0.002 -> 0.003",
        "min_trainers: 1 -> 2",
        "the rate at step 150: 0.002 -> 0.003",
    ]


@pytest.mark.parametrize(
    ("run", "settings", "risk"),
    [
        ({}, {"total_steps": 3}, "end the run at once"),
        ({}, {"total_steps": 41}, "end the run at once"),
        ({}, {"total_steps": 50}, "give up 150 of the 159 steps"),
        ({}, {"total_steps": 3, "from_step": 60}, "give up 141 of"),
        ({}, {"learning_rate": 3e3}, "raise the rate 500,000-fold"),
        ({}, {"learning_rate": 6e-2, "from_step": 190}, "raise the rate 10-fold"),
        ({}, {"learning_rate": 3e-30}, "cut the rate"),
        ({}, {"warmup_steps": 1000}, "before its warm-up"),
        ({"total_steps": 10**6}, {"warmup_steps": 10**5}, "all but stop learning"),
        ({"total_steps": 31250, "warmup_steps": 3125}, {"warmup_steps": 0}, "raise the rate 74-fold"),
        ({"total_steps": 43}, {"lr_scheduler_type": "constant"}, "raise the rate"),
        ({"total_steps": 43}, {"total_steps": 4300}, "raise the rate"),
        ({"total_steps": 43}, {"min_lr_ratio": 0.9}, "raise the rate"),
        ({}, {"target_batch_size": 7200}, "100 times larger"),
        ({}, {"target_batch_size": 1}, "72 times smaller"),
        ({}, {"min_trainers": 3}, "stall the run, which has 2 trainers"),
    ],
)
def test_a_change_that_could_wreck_the_run_is_named(run, settings, risk):
    assert risk in change(founded(**run), **settings).risks(trainers=2)[0]


@pytest.mark.parametrize(
    ("run", "settings"),
    [
        (founded(), {"learning_rate": 3e-3}),
        (founded(), {"learning_rate": 1e-4}),
        (founded(), {"learning_rate": 1e-2, "lr_scheduler_type": "cosine", "min_lr_ratio": 0.1}),
        (founded(), {"total_steps": 150}),
        (founded(), {"total_steps": 50000}),
        (founded(), {"target_batch_size": 580, "min_trainers": 2}),
        (founded(total_steps=41), {"total_steps": 100}),
        (founded(total_steps=41), {"learning_rate": 3e-3}),
        (founded(min_trainers=5), {"min_trainers": 4}),
        (founded(rate=3e3), {"learning_rate": 3e-3}),
        (founded(rate=2e5), {"learning_rate": 2e-5}),
        (founded(rate=0.05), {"learning_rate": 5e-5}),
        (founded(rate=0.0025), {"learning_rate": 1e-6}),
        (amended(founded(rate=1e-5), learning_rate=3e3), {"learning_rate": 5e-6}),
    ],
)
def test_an_ordinary_change_needs_no_force(run, settings):
    assert change(run, **settings).risks(trainers=2) == []


def test_a_diverged_run_may_have_its_rate_cut_at_will_but_not_raised():
    assert change(founded(), learning_rate=1e-8).risks(trainers=2)
    assert change(founded(), learning_rate=1e-8).risks(trainers=2, diverged=True) == []
    assert change(founded(), learning_rate=1.0).risks(trainers=2, diverged=True)


def test_a_run_that_predates_a_setting_has_its_default():
    run = founded()
    for settings in (HFTrainerArguments(adam_beta2=0.95), UpdateArguments(min_lr_ratio=0.1)):
        with pytest.raises(UsageError, match=r"is 0\.\d+ here but (0\.999|not set) in this run"):
            run.complete(settings)
    assert run.complete(HFTrainerArguments(adam_beta2=0.999, ignore_labels=[])).adam_beta2 == 0.999
    later = amended(run, min_lr_ratio=0.1, min_trainers=2)
    assert later.complete(UpdateArguments(min_lr_ratio=0.1)).min_lr_ratio == 0
    assert later.complete(CollaborativeArguments(min_trainers=2)).min_trainers == 1
