"""Runs whose leaders choose the size of each step."""

import msgspec
import pytest
from msgspec.structs import replace
from protocol.table import TRAINER, Table

from potluck import UsageError
from potluck.peer.protocol.history import Plan
from potluck.testing.runs import A, B, make_run, make_step, member

from support.amending import amended, founded

AUTO = {"sync": "local", "target_batch_size": "auto"}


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
