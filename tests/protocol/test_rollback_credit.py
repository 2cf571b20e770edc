"""Work is credited once, whichever branches the founder's rollbacks move between."""

from hypothesis import given, settings
from hypothesis import strategies as st

from potluck.peer.protocol.branches import ForkPoint, rollback_to, total_credit
from potluck.peer.protocol.manifest import Rollback
from potluck.testing.runs import KEYS, make_run

from support.branching import FOUNDING, grown


def rolled(run, rollback):
    return run.revised(KEYS[0], rollbacks=(*run.manifest.rollbacks, rollback))


def work_in(history):
    return {step.id: step.record.samples for step in history.latest()}


@settings(max_examples=40, deadline=None)
@given(st.data())
def test_every_step_that_the_run_has_stood_on_counts_once(data):
    run, history, checkpoints, credited = make_run(), FOUNDING, [FOUNDING], {}
    for samples in range(1, 6):
        checkpoints.append(grown(history, 2, 100 * samples, epoch=run.epoch))  # loses a fork
        checkpoints.append(history := grown(history, data.draw(st.integers(0, 2)), samples, epoch=run.epoch))
        credited |= work_in(history)
        chosen = data.draw(st.sampled_from(checkpoints))
        run = rolled(run, rollback_to(chosen, run, history))
        if chosen is not history:  # until the rollback is carried out
            assert total_credit(run, history).total() == sum(credited.values())
        credited |= work_in(history := chosen)
        assert total_credit(run, history).total() == sum(credited.values())


def test_credit_is_exact_when_both_branches_have_outgrown_their_records():
    run, trunk = make_run(), grown(FOUNDING, 5)
    lost, winner = grown(trunk, 70, 2), grown(trunk, 3, 3)
    noted, winner = ForkPoint.of(lost, winner), grown(winner, 70, 3)
    assert total_credit(rolled(run, rollback_to(lost, run, winner, noted)), lost) == {"guest": 5 + 140 + 219}
    apart = grown(trunk, 70, 2, name="ada")
    assert total_credit(rolled(run, rollback_to(apart, run, winner)), apart) == {"guest": 5 + 219, "ada": 140}


def test_a_branch_that_a_released_rollback_undid_is_not_credited_again():
    trunk = grown(FOUNDING, 5)
    undone, since = grown(trunk, 4, 2), grown(trunk, 3, 3, epoch=1)
    run = rolled(make_run(), Rollback(5, trunk.head.id, {"guest": 8}))
    assert total_credit(run, since) == total_credit(rolled(run, rollback_to(undone, run, since)), undone)
    assert total_credit(run, since) == {"guest": 22}
