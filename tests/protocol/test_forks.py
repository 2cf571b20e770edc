"""The fork rule, on histories built by hand. Each step takes a second, and a whole step is 10 samples."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from potluck.peer.protocol import forks
from potluck.peer.protocol.history import History, Proof, Step
from potluck.peer.protocol.manifest import Rollback
from potluck.testing.forgery import forge
from potluck.testing.runs import KEYS, A, B, C, D, E, make_run, make_step, member

RUN, SHARED = make_run(), 3


def grown(history, steps, *members, after_pause=0, seconds=1):
    history = history.copy()
    for number in range(steps):
        time = (history.time_at(history.step) or 1000) + 1 + after_pause * (number == 0)
        record = replace(make_step(*members, after=history.head).record, time=time, seconds=seconds)
        history.append(Step.open(KEYS[0].sign_value(record)))
    return history


TRUNK = grown(History.starting_with(make_step(member(A))), SHARED, member(A, 4), member(B, 4), member(C, 4))


def follows(ours, theirs, *, active=0, shared=SHARED, now=None, alter=lambda evidence: evidence):
    now = now or max(history.time_at(history.step) for history in (ours, theirs))
    evidence = alter(forks.Witness(theirs, now).evidence(shared, ours.proofs_after(shared + 1), E))
    return forks.Claim.examine(RUN, forks.Witness(ours, now), E, theirs.step, shared, evidence).beats(
        RUN, ours.step, active
    )


def test_clearly_more_work_wins_then_more_trainers_and_then_more_samples():
    long = grown(TRUNK, 101, member(A, 10))
    three = grown(TRUNK, 3, member(A, 4), member(B, 4), member(C, 4))
    two = grown(TRUNK, 4, member(B, 5), member(C, 5))
    more, fewer = grown(TRUNK, 6, member(C, 10)), grown(TRUNK, 5, member(B, 10))
    for winner, loser in itertools.combinations([long, three, two, more, fewer], 2):
        assert follows(loser, winner)
        assert not follows(winner, loser)
        assert forks.supersedes((RUN, winner), (RUN, loser))
        assert not forks.supersedes((RUN, loser), (RUN, winner))


SIDES = st.tuples(st.sets(st.sampled_from([A, B, C, D]), min_size=1), st.integers(1, 12), st.integers(1, 200))


@given(SIDES, SIDES, st.integers(0, 100))
def test_exactly_one_side_yields_whatever_each_believes(first, second, pause):
    ours = grown(TRUNK, first[1], *(member(peer, first[2]) for peer in sorted(first[0])))
    theirs = grown(TRUNK, second[1], *(member(peer, second[2]) for peer in sorted(second[0])), after_pause=pause + 1)
    assert follows(ours, theirs) != follows(theirs, ours)


def test_a_claim_is_believed_only_as_far_as_witnessed_speeds_allow():
    ours = grown(TRUNK, 20, member(B, 5), member(C, 5))
    assert not follows(ours, grown(TRUNK, 20, member(A, 10**6))), "A has put in 4 samples a second"
    assert not follows(ours, grown(TRUNK, 20, member(D, 10**6)), now=10**6), "nobody has seen D work"
    assert follows(ours, grown(TRUNK, 100, member(A, 10)))


def test_a_trainer_cannot_have_worked_elsewhere_while_it_worked_with_us():
    ours = grown(TRUNK, 3, member(A, 4), member(B, 4), member(C, 4), after_pause=10**5)
    assert not follows(ours, grown(TRUNK, 100, member(A, 10)))


def test_a_leader_cannot_make_itself_seem_fast():
    trunk = grown(TRUNK, 5, member(A, 4), member(B, 4), seconds=1e-9)
    assert trunk.speed_of(A) == 4


@pytest.mark.parametrize("steps", [0, 2, 30])
def test_a_forged_history_does_not_move_two_trainers_that_are_at_work(steps):
    ours = grown(TRUNK, steps, member(A, 4), member(B, 4), member(C, 4))
    assert not follows(ours, forge(TRUNK, KEYS[0]), active=3, now=ours.time_at(ours.step) + 1)


def test_proofs_that_are_copied_from_our_branch_or_invented_do_not_count():
    ours, alone = grown(TRUNK, 2, member(B, 5), member(C, 5)), grown(TRUNK, 4, member(A, 10))
    copied = ours.proofs_after(SHARED)
    invented = {peer: replace(proof, step=50, parent="f" * 64) for peer, proof in copied.items()}
    for proofs in (copied, invented):
        assert not follows(ours, alone, alter=lambda shown, more=proofs: replace(shown, proofs=shown.proofs | more))


def test_an_idle_trainer_does_not_keep_a_fork_open():
    assert not follows(TRUNK, grown(TRUNK, 2, member(A, 10)), active=2)
    assert follows(grown(TRUNK, 5, member(B, 10), member(C)), grown(TRUNK, 6, member(A, 10)), active=2)


def test_a_history_of_format_1_gets_estimates_of_its_samples_and_speeds():
    history = grown(TRUNK, 200, member(A, 12))
    opened = History.restore(replace(history.save(), marks=b"", speeds={}))
    assert [opened.samples_at(step) for step in range(204)] == [12 * step for step in range(204)]
    assert opened.speed_of(A) == 12


def test_a_proof_counts_neither_after_a_rollback_nor_for_a_branch_that_its_trainer_has_left():
    def trainers(shown, own, run=RUN):
        proofs = [{key.peer_id: Proof.by(key, 9, "f" * 64, *each) for key in KEYS[:2]} for each in (shown, own)]
        return forks._trainers(run, *proofs, SHARED)

    assert trainers((0, 2), (0, 1)) == {A, B}
    assert trainers((0, 1), (0, 2)) == set()
    rolled_back = RUN.revised(KEYS[0], 77, rollbacks=(Rollback(SHARED, TRUNK.head.id, {}),))
    assert trainers((0, 2), (77, 1), rolled_back) == set()
    assert trainers((77, 2), (77, 1), rolled_back) == {A, B}


def test_a_false_proof_in_our_own_history_counts_for_nobody():
    ours, theirs = grown(TRUNK, 3, member(A, 10)), grown(TRUNK, 4, member(B, 10))
    saved = ours.save()
    ours = History.restore(replace(saved, last_worked=saved.last_worked | {C: Proof(6, "0" * 64, b"x", b"y")}))
    assert follows(ours, theirs) != follows(theirs, ours)


def test_a_step_without_a_date_earns_time_only_just_after_the_upgrade():
    undated = History.restore(replace(TRUNK.save(), marks=b"", speeds={}))
    for steps, is_believed in ((3, True), (100, False)):
        ours = grown(undated, steps, member(B, 5), member(C, 5))
        believed = forks.Witness(ours, ours.time_at(ours.step)).possible_samples(SHARED, [A], A)
        assert (believed > 1.5 * 10 * (steps + 2)) == is_believed
