"""How much say a contribution gets, over whole histories of steps."""

import pytest
from msgspec.structs import replace
from protocol.table import TRAINER, Table

from potluck.peer.compression.scheme import weights_of
from potluck.peer.protocol import spans
from potluck.peer.protocol.history import Outlier, Work
from potluck.peer.protocol.validation import MOST_REFUSALS, Finding, Validator, largest_result
from potluck.testing.runs import A, B, C, D, make_step, member

THREE = dict.fromkeys((A, B, C), 1.0)
IN_FULL = (Finding(), Finding(outlier=Outlier()))  # the second is also measured


@pytest.fixture(params=["gradients", "local"])
def table_of(request):
    return lambda peers, **rules: Table(
        dict.fromkeys(peers, TRAINER), sync=request.param, target_batch_size=100, **rules
    )


def say(record, peer):
    """The size of its part in the mean, over that of the first trainer's."""
    parts = zip(record.works.items(), *weights_of(record.members)[:2], strict=True)
    sizes = {sender: work.norm * share * scale for (sender, work), share, scale in parts}
    return sizes.get(peer, 0) / sizes[A]


def is_plain(record, trainers):
    shares, scales, _ = weights_of(record.members)
    return set(scales) == {1} and shares == pytest.approx([1 / trainers] * trainers)


def run(table, steps, norms, **more):
    return [table.step(norms, **more) for _ in range(steps)]


def work(norm=1.0, samples=64, batches=8, loss=2.0, weight=None, carried=1.0):
    return Work(1, samples, weight or samples, loss, (), batches, norm, carried)


@pytest.mark.parametrize(
    ("local", "contribution", "offence"),
    [
        (False, work(norm=20), "norm is 20 times"),
        (True, work(norm=20), "norm is 20 times"),
        (False, work(samples=10**6), "samples"),
        (False, work(weight=10**9), "weight"),
        (False, replace(work(), positions=spans.EVERYTHING), "far more samples"),
        (False, replace(work(samples=2**48, batches=1), positions=spans.EVERYTHING), "far more samples"),
        (False, work(samples=9000, batches=1), None),
        (False, work(norm=3), None),
        (False, work(norm=20, samples=1), None),
        (False, work(norm=9, loss=7), None),
        (False, work(samples=2000, norm=0.2), None),
        (True, work(norm=6, carried=5), None),
        (True, work(norm=80, carried=10**6), "norm is 20 times"),
        (True, work(norm=12, samples=2000, batches=250), None),
        (True, work(norm=80, samples=2000, batches=250), "norm is 20 times"),
    ],
)
def test_the_usual_allows_for_honest_differences(local, contribution, offence):
    works = {A: work(), B: work(0.8), C: work(1.2), D: contribution}
    found = Validator([], local=local, target=256).judge(works, {}, 4)
    assert {peer for peer in works if found[peer] not in IN_FULL} == ({D} if offence else set())
    assert (offence or "") in (found[D].offence or "")


def test_recent_history_vouches_for_a_norm_that_the_group_does_not():
    works = {A: work(0.1), B: work(0.1), C: work(1.0)}
    past = [make_step(member(A, 64), member(B, 64)).record]
    assert Validator([], local=False, target=256).judge(works, {}, 3)[C].outlier
    assert Validator(past, local=False, target=256).judge(works, {}, 3)[C] == Finding()


def test_trainers_that_have_missed_a_step_still_outvote_one():
    past = [make_step(member(A, 64), member(B, 64), member(C, 64)).record]
    for records in (past, []):
        found = Validator(records, local=False, target=64).judge({A: work(), D: work(1000)}, {}, 4)
        assert found[D].outlier.scale < 1e-6


@pytest.mark.parametrize("min_trainers", [1, 2])
@pytest.mark.parametrize("times", [5, 50, 1000])
def test_two_trainers_that_differ_give_the_plain_mean(table_of, times, min_trainers):
    records = run(table_of((A, B), min_trainers=min_trainers), 6, {A: 1, B: times}, most_attempts=1)
    assert all(is_plain(record, 2) and not record.offences for record in records)


@pytest.mark.parametrize("times", [5, 1000])
def test_two_against_two_give_the_plain_mean(table_of, times):
    records = run(table_of((A, B, C, D)), 6, {A: 1, B: 1.2, C: times, D: 1.2 * times})
    assert all(is_plain(record, 4) and not record.offences for record in records)


@pytest.mark.parametrize(("times", "plain"), [(5, True), (50, True), (1000, False)])
@pytest.mark.parametrize(("first", "joiners"), [((A,), (C,)), ((A, B), (C, D))])
def test_without_a_majority_a_joiner_is_never_evicted(table_of, times, plain, first, joiners):
    table, norms = table_of(first), dict.fromkeys(first, 1) | dict.fromkeys(joiners, times)
    run(table, 3, dict.fromkeys(first, 1))
    assert all(say(record, C) >= 0.24 for record in run(table, 8, norms, most_attempts=1))
    last = run(table, 8, norms, cosines=dict.fromkeys(joiners, 0.2))[-1]
    assert say(last, C) == pytest.approx(times if plain else 1)
    assert not last.offences


@pytest.mark.parametrize("others", [(A, B), (A, B, C)])
@pytest.mark.parametrize("steps_before", [0, 5])
def test_an_honest_trainer_five_times_the_others_counts_at_once_and_soon_in_full_if_safe(
    table_of, others, steps_before
):
    table, norms = table_of(others), dict.fromkeys(others, 1)
    run(table, steps_before, norms)
    records = run(table, 6, norms | {D: 5}, cosines={D: 0.1})
    in_full = table.run.rules.sync == "gradients"
    assert [say(record, D) for record in records] == pytest.approx([1] * 3 + [5 if in_full else 1] * 3)
    assert is_plain(records[-1], len(others) + 1) == in_full
    assert not any(record.offences for record in records)


@pytest.mark.parametrize("norms", [THREE | {D: 1}, {A: 1, B: 50}, {A: 1}])
@pytest.mark.parametrize("factor", [100, 0.01])
def test_every_norm_may_jump_at_once(table_of, norms, factor):
    table = table_of(norms)
    run(table, 4, norms)
    records = run(table, 4, {peer: norm * factor for peer, norm in norms.items()}, most_attempts=1)
    assert all(is_plain(record, len(norms)) and not record.offences for record in records)


@pytest.mark.parametrize("min_trainers", [1, 4])
@pytest.mark.parametrize("good_steps", [0, 4])
@pytest.mark.parametrize(
    ("norm", "cosine", "most"), [(10, -0.2, 0.07), (10, 0, 0.07), (100, 0, 1e-4), (1000, -0.2, 1e-8), (1000, 0.2, 1.01)]
)
def test_a_bad_trainer_in_four_earns_nothing_by_persisting(table_of, norm, cosine, most, good_steps, min_trainers):
    table = table_of((A, B, C, D), min_trainers=min_trainers)
    run(table, good_steps, THREE | {D: 1})
    records = run(table, 22, THREE | {D: norm}, cosines={D: cosine})
    assert max(say(record, D) for record in records) <= most
    named = [record.offences for record in records if record.offences]
    assert bool(named) == bool(good_steps or cosine < 0 or norm > 16)
    assert all(set(offences) == {D} and f"{norm} times" in offences[D].reason for offences in named)
    assert sum(D not in record.works for record in records) == (good_steps and min_trainers == 1) * MOST_REFUSALS


def test_an_offender_gains_nothing_when_its_excess_falls_a_little(table_of):
    table = table_of((A, B, C, D))
    run(table, 3, THREE | {D: 10}, cosines={D: -0.1})
    assert all(say(record, D) < 0.03 for record in run(table, 6, THREE | {D: 6.5}, cosines={D: -0.1}))


@pytest.mark.parametrize("norm", [2.5, 4.5, 10])
def test_one_that_opposes_a_majority_is_muted_and_named_while_it_is_large(table_of, norm):
    table = table_of((A, B, C, D))
    run(table, 3, THREE | {D: 4.5}, cosines={D: -0.8})
    assert is_plain(table.step(THREE | {D: 1}), 4)
    records = run(table, 20, THREE | {D: norm}, cosines={D: -0.8})
    assert all(say(record, D) < 0.011 and "opposes" in record.offences[D].reason for record in records)
    last = run(table, 8, THREE | {D: 2.5}, cosines={D: 0.3})[-1]
    assert is_plain(last, 4)
    assert not last.offences


@pytest.mark.parametrize(("sync", "first", "later"), [("local", 17, 10), ("local", 25, 25), ("gradients", 3.5, 1.5)])
def test_the_fastest_trainer_cannot_hide_negated_updates(sync, first, later):
    table = Table(dict.fromkeys((A, B, C, D), TRAINER), sync=sync, target_batch_size=100)
    unmeasured = run(table, 3, THREE | {D: first}, cosines={D: -0.07}, speeds={D: 8})
    assert first < 4 or all(say(record, D) < 1 for record in unmeasured)
    records = run(table, 20, THREE | {D: later}, cosines={D: -0.07}, speeds={D: 8})
    assert all(say(record, D) < 0.011 and D in record.offences for record in records)


@pytest.mark.parametrize(("norm", "cosine"), [(1.7, -0.3), (3, 0), (8, 0), (16, 0.2)])
def test_the_fastest_trainer_counts_in_full_if_it_is_honest(norm, cosine):
    table = Table(dict.fromkeys((A, B, C, D), TRAINER), sync="local", target_batch_size=100)
    records = run(table, 20, THREE | {D: norm}, cosines=dict.fromkeys(THREE, cosine / 3) | {D: cosine}, speeds={D: 8})
    assert [say(record, D) for record in records[3:]] == pytest.approx([8 * min(norm, 8)] * 17)
    assert not any(record.offences for record in records)


def test_agreement_does_not_cover_a_trainer_that_turns():
    table = Table(dict.fromkeys((A, B, C, D), TRAINER), sync="local", target_batch_size=100)
    run(table, 10, THREE | {D: 5}, cosines={D: 0.2}, speeds={D: 8})
    assert all(say(record, D) < 0.07 for record in run(table, 12, THREE | {D: 50}, cosines={D: -0.2}, speeds={D: 8}))


def test_a_spike_leaves_no_mark_on_a_trainer_that_differs(table_of):
    table = table_of((A, B, C, D))
    records = [table.step(THREE | {D: norm}, cosines={D: 0.01}) for norm in [6] * 4 + [9, 20, 20] + [6] * 4]
    assert [say(record, D) for record in records[-4:]] == pytest.approx([say(records[0], D)] * 4)
    assert [bool(record.offences) for record in records] == [False] * 5 + [True] * 2 + [False] * 4


@pytest.mark.parametrize(("cosine", "in_the_end"), [(0, 1), (0.1, 10)])
def test_the_larger_of_two_counts_and_is_not_named_after_a_long_absence(table_of, cosine, in_the_end):
    table = table_of((A, B))
    run(table, 4, {A: 1, B: 10})
    for _ in range(17):
        table.round.lose(B, table.now)
        table.step({A: 1})
    records = run(table, 20, {A: 1, B: 10}, cosines={B: cosine})
    assert [say(record, B) for record in records] == pytest.approx([1] * 3 + [in_the_end] * 17)
    assert not any(record.offences for record in records)


def test_chance_agreement_earns_nothing(table_of):
    table = table_of((A, B, C, D))
    for cosine in [0.15, -0.1, 0.2, 0.05, -0.15, 0.1] * 2:
        assert say(table.step(THREE | {D: 10}, cosines={D: cosine}), D) < 0.07


@pytest.mark.parametrize("min_trainers", [1, 2])
def test_among_two_its_own_past_speaks_against_a_trainer_but_does_not_evict_it(table_of, min_trainers):
    table = table_of((A, B), min_trainers=min_trainers)
    run(table, 4, {A: 1, B: 1})
    records = run(table, 22, {A: 1, B: 10}, cosines={B: -0.2})
    refused = MOST_REFUSALS * (min_trainers == 1)
    says = [0] * refused + [1] * 3 + [0.25] * (19 - refused)
    assert [say(record, B) for record in records] == pytest.approx(says)
    assert is_plain(table.step({A: 1, B: 1}), 2)


@pytest.mark.parametrize(("others", "growth"), [(THREE, 1.1), (THREE, 3), ({A: 1}, 1.5)])
def test_a_ramp_earns_nothing(table_of, others, growth):
    table = table_of((*others, D))
    run(table, 16, others | {D: 1})
    says = [say(table.step(others | {D: growth**step}, cosines={D: -0.2}), D) for step in range(30)]
    assert max(says) < 4.1
    assert says[-1] <= 0.26


def test_a_weight_that_is_far_too_large_is_cut_to_the_usual(table_of):
    record = table_of((A, B, C), min_trainers=3).step(THREE, weights={C: 10_000}, most_attempts=1)
    assert say(record, C) == pytest.approx(1)
    assert "weight" in record.offences[C].reason


def test_a_heavy_outlier_has_no_more_say_than_a_light_one(table_of):
    assert say(table_of((A, B, C, D)).step(THREE | {D: 5}, weights={D: 50}), D) == pytest.approx(1)


@pytest.mark.parametrize(("norm", "refusals"), [(20, 3), (1000, 8)])
def test_a_trainer_that_is_left_alone_is_believed_in_the_end(norm, refusals):
    table = Table({A: TRAINER}, worked=member(B, 10))
    table.round.lose(B, 0)
    for _ in range(refusals):
        table.attempt({A: norm})
        assert f"the work of ada ({A[-6:]}) was left out, since its norm is {norm} times" in table.state.last_failure
    assert is_plain(table.step({A: norm}, most_attempts=1), 1)


def test_an_outlier_that_is_scaled_down_does_not_widen_what_a_reducer_may_return():
    huge = replace(member(B, 10).work, norm=1000.0)
    members = [member(A, 10), member(B, work=huge, outlier=Outlier(scale=0.001, trust=0.5)), member(C, trains=False)]
    assert largest_result(members) == pytest.approx(1)
