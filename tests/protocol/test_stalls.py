"""No one member can keep a round from its step, and a round that makes none says why."""

import msgspec
import pytest
from protocol.table import TRAINER, Table

from potluck.peer.protocol import spans
from potluck.peer.protocol.assignments import Measured, Outcome
from potluck.peer.protocol.history import Record, Step
from potluck.peer.protocol.messages import Profile, RoundState
from potluck.testing.runs import KEYS, A, B, C, D

PAIR, FOUR = dict.fromkeys((A, B), TRAINER), dict.fromkeys((A, B, C, D), TRAINER)
BOB, CY = f"bob ({B[-6:]})", f"cy ({C[-6:]})"


def exchange_until_a_step(table, outcomes, most=12):
    """`outcomes` gives, for the senders, what some report in place of the result. Returns the record, if any."""
    for _ in range(most):
        if table.round.phase != "exchanging":
            table.wait(15)
            table.start_exchange(10)
        if table.round.phase == "exchanging":
            news, odd = table.upload().round.news, outcomes(table.senders)
            for peer in sorted(table.round.members, key=lambda peer: peer not in odd):
                if table.round.news == news and not table.round.record:
                    table.finish([peer], **odd.get(peer, {}))
        if table.round.record:
            break
    return table.round.record


def test_too_few_trainers_are_reported_after_three_seconds():
    table = Table({A: TRAINER}, min_trainers=2)
    table.say(A, samples=10)
    assert table.state.waiting is None
    table.wait(3)
    assert "1 present, and min_trainers is 2. The founder can lower it with potluck amend" in table.state.waiting
    table.say(B)
    assert table.state.waiting is None


def test_a_round_that_is_full_of_members_that_do_not_train_says_so():
    table = Table(dict.fromkeys((A, B), Profile(False, True, True, 100)), target_group_size=2)
    table.say(A)
    table.say(B)
    table.wait(3)
    assert "target_group_size" in table.state.waiting


def test_computing_is_no_reason_for_waiting_but_a_needed_trainer_without_samples_is():
    table = Table(PAIR, min_trainers=2)
    table.say(B)
    for samples in range(1, 10):
        table.wait(50)
        table.say(A, samples=samples)
        table.say(B, beats=samples)
        assert (table.state.waiting is None) == (samples == 1)
    assert f"samples from {BOB}" in table.state.waiting
    assert "potluck amend" in table.state.waiting


def test_a_hold_a_divergence_and_a_silence_are_reported():
    table = Table({A: TRAINER})
    table.wait(3)
    table.round.joiners.hear(D, -3, table.now)
    table.say(D, ready=False)
    assert f"dee ({D[-6:]}) to catch up" in table.state.waiting
    table.round.lose(D, table.now)
    table.say(A, diverged=True)
    assert "potluck rollback" in table.state.waiting
    table.say(A)
    table.wait(61)
    assert "samples from ada" in table.state.waiting


@pytest.mark.parametrize("offers", [True, False])
def test_samples_that_are_claimed_and_never_offered_are_not_counted_on(offers):
    table = Table(PAIR)
    for beats in range(2):
        table.say(B, samples=10, beats=beats)
        table.offer(A, 1)
        table.offer(B, 0) if offers else table.wait(15)
    table.say(B, samples=10, beats=2)
    assert (table.round.phase, table.round.attempt) == ("collecting", "r-2")


def test_an_excused_trainer_that_has_stopped_with_a_whole_step_is_called_again():
    table = Table({A: TRAINER})
    table.say(A, samples=10)
    table.wait(16)
    assert "samples from ada" in table.state.waiting
    table.wait(61)
    assert table.round.phase == "preparing"


@pytest.mark.parametrize("barred", [False, True])
def test_a_suspect_or_barred_trainer_is_counted_once_the_other_makes_no_progress(barred):
    table = Table(PAIR)
    table.step({A: 1, B: 1})
    if barred:
        table.start_exchange().say(A, outcome=Outcome(failure="no", other=B, fault="contribution"))
        table.history.append(Step.open(KEYS[0].sign_value(table.upload().finish())))
        table.open(A)
    else:
        table.step({A: 1, B: 1000})
    table.say(A, samples=2)
    table.say(B, samples=10)
    for samples in (1, 2) * 3:  # a count that only goes up and down is no progress
        assert table.round.phase == "collecting"
        table.say(A, samples=samples)
        table.wait(10.5, talking=[B])
    assert table.round.phase == "preparing"


def test_a_lone_trainer_names_a_member_that_never_reports_an_exchange_and_then_bars_it():
    table = Table({A: TRAINER, C: Profile(False, False, False, 100)}).start_exchange(10).upload()
    table.finish([A])
    table.say(C)
    table.wait(1199, talking=[A, C])
    assert table.state.waiting == f"Waiting for the result of {CY}"
    table.wait(2, talking=[A, C])
    assert table.round.record.barred.keys() == {C}


def test_a_needed_member_that_never_finishes_encoding_is_named_and_then_barred():
    table = Table(PAIR, min_trainers=2)
    table.say(B, samples=1)
    table.say(A, samples=10)
    table.offer(A, 10)
    for ticks in range(1, 123):
        assert table.state.waiting == (f"Waiting for the offer of {BOB}" if table.now > 15 else None)
        table.wait(10)
        table.say(B, samples=1, ticks=ticks)
    assert (table.round.phase, table.round.reputation.barred.keys()) == ("collecting", {B})


@pytest.mark.parametrize("min_trainers", [1, 3])
@pytest.mark.parametrize(
    "report",
    [
        lambda _: {"phase": None},
        lambda other: {"outcome": Outcome(failure="no", other=other, fault="contribution")},
        lambda other: {"outcome": Outcome(failure="no", other=other, fault="result")},
        lambda _: {"measured": Measured((1e9,) * 4)},
    ],
)
def test_a_member_that_spoils_every_exchange_or_accuses_the_others_does_not_keep_a_step_from_being_made(
    report, min_trainers
):
    table = Table(FOUR, min_trainers=min_trainers)
    record = exchange_until_a_step(table, lambda group: {D: report(sorted({A, *group} - {D})[-1])})
    assert len(record.works) >= min_trainers
    assert record.member(D) is None or not record.member(D).share
    assert not table.round.reputation.leader_is_unfit


def test_a_needed_trainer_that_sends_rubbish_is_named_with_the_remedy():
    def outcomes(group):
        return {A: {"outcome": Outcome(failure="not finite", other=C, fault="contribution")}} if C in group else {}

    table, said = Table(min_trainers=3), set()
    exchange_until_a_step(table, outcomes, 4)
    for _ in range(5):
        assert exchange_until_a_step(table, outcomes, 1) is None
        said.add(table.state.waiting)
    assert len(said) == 1
    assert all(words in table.state.waiting for words in (CY, "not finite", "lower min_trainers with potluck amend"))
    table.round.run = Table(min_trainers=2).run
    assert exchange_until_a_step(table, outcomes, 1).works.keys() == {A, B}


def test_drift_between_two_that_are_both_needed_is_named():
    table = Table(PAIR, min_trainers=2)
    for _ in range(5):
        table.wait(2)
        table.say(A, samples=10)
        table.say(B, samples=10, attempt="", phase=None)
        table.offer(A, 10)
        table.offer(B, 10, offset=1)
    assert f"the weights of {BOB} drift" in table.state.waiting


def test_a_refusal_is_told_even_if_the_attempt_fails_for_another_reason():
    table = Table()
    table.step({A: 1, B: 1, C: 1})
    table.say(A, samples=10)
    for peer, norm in ((A, 1), (B, 1), (C, 1000)):
        table.offer(peer, 10, norm=norm)
    table.say(A, outcome=Outcome(failure="no"))
    assert f"the work of {CY} was left out, since its norm is 1000 times the usual" in table.state.last_failure


CRUMBS = tuple((start, start + 1) for start in range(0, 16384, 2))


@pytest.mark.parametrize("greed", [{"lease": spans.EVERYTHING}, {"need": 2**41}, {"lease": CRUMBS}, {"gaps": CRUMBS}])
def test_no_member_can_take_the_order_or_cut_it_up_until_nothing_decodes(greed):
    table = Table(PAIR)
    table.say(A)
    table.say(B, **greed)
    table.say(A, need=20_000)
    state = msgspec.msgpack.decode(msgspec.msgpack.encode(table.state), type=RoundState)
    assert spans.size(state.lease) == 20_000
    table.start_exchange().upload().finish([A])
    table.finish([B], **greed)
    assert msgspec.json.decode(msgspec.json.encode(table.round.record), type=Record).unread[-1][1] == spans.END
