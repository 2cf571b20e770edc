"""The leader's decisions, on a clock that the test turns."""

import pytest
from protocol.table import CLIENT, TRAINER, Table

from potluck.peer.protocol import spans
from potluck.peer.protocol.assignments import Outcome
from potluck.peer.protocol.messages import Profile
from potluck.testing.runs import A, B, C, D


def test_a_round_closes_when_all_are_in_and_commits_on_one_result():
    table = Table()
    table.say(A, samples=5)
    table.say(B, samples=4)
    assert table.round.phase == "collecting"
    table.say(C, samples=1)
    for peer in (A, B, C):
        assert table.round.phase == "preparing"
        table.offer(peer, 5)
    table.upload()
    for peer in (A, B, C):
        assert table.round.record is None
        table.finish([peer])
    assert (table.round.record.step, table.round.record.samples, table.now) == (1, 15, 0)


def test_a_straggler_that_min_trainers_needs_is_waited_for_until_averaging_expiration():
    table = Table(min_trainers=3)
    for peer in (A, B, C):
        table.say(peer, samples=10)
    table.offer(A, 10)
    table.offer(B, 10)
    table.wait(14.9)
    assert table.round.phase == "preparing"
    table.wait(0.2)
    assert table.round.phase == "collecting"


def test_a_straggler_counts_again_once_its_loop_shows_life():
    table = Table({A: TRAINER})
    table.say(A, samples=10)
    table.wait(16)
    table.say(A, samples=10)
    assert table.round.phase == "collecting"
    table.say(A, samples=10, beats=1)
    assert table.round.phase == "preparing"


def test_a_repaired_member_counts_again():
    table = Table({A: TRAINER, B: TRAINER})
    table.say(B, samples=10)
    table.offer(A, 0)
    table.offer(B, 10, offset=1)
    assert (table.round.phase, table.round.round_state_for(B, 0).repair_from) == ("collecting", A)
    table.say(B, samples=10, attempt="", phase=None)
    assert (table.round.phase, table.round.round_state_for(B, 0).repair_from) == ("preparing", None)


def test_a_new_leader_hears_every_claim_before_it_deals():
    table = Table({B: TRAINER, C: TRAINER}, leader=B)
    table.say(B, need=4)
    table.say(C, need=4, lease=((0, 4),))
    table.say(B, need=4)
    assert [table.round.round_state_for(peer, 0).lease for peer in (B, C)] == [((4, 8),), ((0, 4),)]


def test_a_member_that_leaves_is_not_waited_for():
    table = Table()
    table.say(A, samples=10)
    table.offer(A, 10)
    table.offer(B, 1)
    table.say(C, leaving=True)
    assert table.senders.keys() == {A, B}


def test_no_step_is_short_of_samples_or_trainers():
    table = Table(min_trainers=2)
    table.say(A, samples=50)
    assert table.round.phase == "collecting"
    table.say(B, samples=1)
    table.offer(A, 50)
    table.offer(C, 0)
    table.round.lose(B, 0)
    assert (table.round.phase, table.round.attempt) == ("collecting", "r-1")


@pytest.mark.parametrize(("trainer", "assists", "share"), [(TRAINER, False, 0), (TRAINER, True, 1), (CLIENT, False, 1)])
def test_an_auxiliary_peers_share(trainer, assists, share):
    table = Table({A: Profile(False, True, assists, 1000), B: trainer, C: trainer, D: trainer}).start_exchange()
    assert table.shares.get(A, 0) == pytest.approx(share, abs=1e-3)


@pytest.mark.parametrize(
    ("sync", "offset", "repaired"), [("gradients", 1e-5, False), ("gradients", 1e-2, True), ("local", 1e-8, True)]
)
def test_a_replica_that_has_drifted_is_left_out_even_if_it_leads(sync, offset, repaired):
    table = Table(sync=sync)
    table.say(A, samples=10)
    for peer in (A, B, C):
        table.offer(peer, 10, offset if peer == A else 0)
    assert (A not in table.senders) == repaired
    assert table.round.round_state_for(A, 0).repair_from == (B if repaired else None)


def test_positions_without_a_sample_are_not_dealt_and_nobody_can_use_the_order_up():
    table = Table()
    table.say(C)
    table.say(B)
    table.say(A, need=10)
    table.say(A, need=10, lease=((0, 10),), gaps=((6, 100),))
    table.say(B, need=3, gaps=((1000, spans.END),))
    assert [table.round.round_state_for(peer, 0).lease for peer in (A, B)] == [((0, 6), (100, 110)), ((110, 113),)]
    table.start_exchange().upload()
    for peer, gaps in ((A, ((6, 100),)), (B, ((1000, spans.END),)), (C, ())):
        table.finish([peer], gaps=gaps)
    assert table.round.record.unread == ((0, 6), (100, 1000), (1000 + spans.MOST_SKIPPED, spans.END))


def test_leases_are_disjoint_and_a_lost_members_samples_are_dealt_again():
    table = Table()
    table.say(A, need=10)
    table.say(B, need=10, lease=((5, 12),))  # from a leader before this one, and partly dealt again since
    table.say(C, need=4)
    leases = [table.round.round_state_for(peer, 0).lease for peer in (A, B, C)]
    assert leases == [((0, 10),), ((10, 22),), ((22, 26),)]
    table.round.lose(B, 0)
    table.say(D, need=3)
    assert table.round.round_state_for(D, 0).lease == ((10, 13),)

    table.say(A, samples=10)
    for peer, positions in ((A, ((0, 8),)), (C, ((22, 24),)), (D, ())):
        table.offer(peer, spans.size(positions), positions=positions)
    assert table.upload().finish().unread == ((8, 22), (24, spans.END))
    assert table.round.record.member(A).lease == ((8, 10),)


def test_target_group_size_caps_admission():
    table = Table(target_group_size=3)
    assert table.round.has_place_for(C)
    assert not table.round.has_place_for(D)


def test_a_leader_whose_results_are_the_odd_ones_finds_itself_unfit():
    table = Table()
    for _ in range(4):
        assert not table.round.reputation.leader_is_unfit
        table.wait(1)
        table.start_exchange().upload().finish([A], outcome=Outcome("1" * 64))
        table.finish([B, C])
    assert table.round.reputation.leader_is_unfit


def test_a_bar_does_not_stop_a_run_that_needs_the_barred():
    table = Table(min_trainers=3).start_exchange()
    table.say(B, outcome=Outcome(failure="no", other=C, fault="contribution"))
    assert table.round.round_state_for(C, 0).rejected
    assert C in table.start_exchange().senders


@pytest.mark.parametrize(
    ("trainers", "lag", "release", "waits"),
    [
        ([A], 3, "arrives", True),
        ([A], 3, "falls silent", True),
        ([A], 3, "dawdles", True),
        ([A], 2, "", False),
        ([A, B], 9, "", False),
    ],
)
def test_only_a_lone_trainer_waits_for_a_peer_that_falls_behind_and_not_for_ever(trainers, lag, release, waits):
    table = Table(dict.fromkeys(trainers, TRAINER))
    table.round.joiners.hear(D, table.round.parent.record.step - lag, table.now)
    table.say(A, samples=10)
    table.say(D, ready=False)
    assert (table.round.phase == "collecting") == waits
    if release == "arrives":
        table.say(D)
    elif release == "falls silent":
        table.wait(16)
    elif release == "dawdles":
        for _ in range(121):
            table.round.joiners.hear(D, table.round.parent.record.step, table.now)
            table.wait(10)
    assert table.round.phase == "preparing"


def test_the_deadline_bounds_a_needed_trainers_silence_and_not_its_encoding():
    table = Table(dict.fromkeys((A, B), TRAINER), min_trainers=2)
    for peer in (A, B):
        table.say(peer, samples=5)
    table.offer(A, 5)
    for ticks in range(1, 10):
        table.wait(10)
        table.say(B, samples=5, ticks=ticks)
    assert table.round.phase == "preparing"
    table.wait(16)
    round_state = table.round.round_state_for(A, table.now)
    assert round_state.phase == "collecting"
    assert f"5 of 10 samples, from 1 of at least 2 trainers: bob ({B[-6:]}) made no offer" in round_state.last_failure


@pytest.mark.parametrize(("prepared", "counted"), [(10, 10), (6, 14)])
def test_a_kept_contribution_is_counted_on_if_it_is_enough(prepared, counted):
    table = Table({A: TRAINER})
    table.say(A, samples=14, prepared=prepared)
    assert table.round.round_state_for(A, 0).counted == counted
