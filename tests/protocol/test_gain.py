"""The factor on a merged change, and the trainers whose direction costs them their say."""

import itertools
import math
import random

import pytest
from msgspec.structs import replace
from protocol.table import TRAINER, Table

from potluck.peer.compression.scheme import weights_of
from potluck.peer.protocol.dissent import dissent
from potluck.peer.protocol.gain import gain_for, most_gain
from potluck.peer.protocol.history import Member, Record, Work
from potluck.peer.protocol.manifest import OWN_DATA, SHARED_DATA
from potluck.testing.runs import HASH, KEYS, A, B, C, D

FOUR = dict.fromkeys((A, B, C, D), 1.0)


def crowd(*weights):
    return [Member(f"p{n}", True, True, Work(1, 1, weight, None, (), 1, 1.0)) for n, weight in enumerate(weights)]


def length(members, cosine, before=None):
    """Of the step, for contributions of length 1."""
    squares = sum(share**2 for share in weights_of(members).shares)
    norm = math.sqrt(squares + cosine * (1 - squares))
    return norm * gain_for(members, norm, members if before is None else before)


def test_a_lone_trainers_change_is_applied_as_it_is():
    assert gain_for(crowd(5), 1.0, crowd(1, 1, 1, 1)) == 1
    assert length(crowd(1, 1e-4), 0) == pytest.approx(1, abs=1e-3)


def test_the_length_of_a_step_holds_still_as_trainers_come_and_go():
    assert [length(crowd(*[1] * count), 0) for count in (2, 4, 16, 256)] == pytest.approx([1.7, 2.4, 2.4, 2.4])
    assert length(crowd(*[1] * 16), 0, before=crowd(1)) == pytest.approx(1)  # nobody has damped


def test_trainers_that_agree_are_not_followed_as_far():
    assert length(crowd(*[1] * 16), 1) == pytest.approx(1.7)


@pytest.mark.parametrize("norm", [0, 1e-30, 1e-3, 1e30])
def test_the_gain_is_bounded_whatever_the_result(norm):
    members = crowd(1, 1, 1, 1)
    assert 1 <= gain_for(members, norm, members) <= most_gain(members) < 10


def agreeing(among, last):
    """Each one's mean cosine with the others, if three agree so far among themselves and so far with the last."""
    return dict.fromkeys((A, B, C), (2 * among + last) / 3) | {D: last}


@pytest.fixture
def table():
    table = Table(dict.fromkeys(FOUR, TRAINER), sync="local", target_batch_size=100)
    table.losses = dict.fromkeys(FOUR, 2.0)
    return table


@pytest.mark.parametrize(("norm", "cosine", "why"), [(1, -0.01, "opposing"), (3.9, 0, "unrelated")])
def test_a_negated_change_or_noise_is_named_within_ten_steps_and_until_it_ends(table, norm, cosine, why):
    records = [table.step(FOUR | {D: norm}, agreeing(0.01, cosine)) for _ in range(30)]
    for record in records[9:]:
        shares, scales, _ = weights_of(record.members)
        assert record.offences.keys() == {D} and why in record.offences[D].reason
        assert shares[3] * scales[3] * norm < 0.011 * shares[0]
    mended = [table.step(FOUR, agreeing(0.01, 0.01)) for _ in range(8)][-1]
    assert not mended.offences and not mended.member(D).outlier


@pytest.mark.parametrize("cosines", [agreeing(0.05, 0), agreeing(0.05, -0.01), dict.fromkeys(FOUR, -0.02)])
def test_different_data_is_no_offence(table, cosines):
    assert not any(table.step(FOUR, cosines).offences for _ in range(30))


@pytest.mark.parametrize("dataset", [None, OWN_DATA, SHARED_DATA])
def test_a_minority_with_a_loss_of_its_own_may_oppose_unless_all_read_the_same_data(table, dataset):
    settings = table.run.manifest.settings | {"dataset": dataset}
    table.run = table.round.run = table.run.revised(KEYS[0], settings=settings)
    for step in range(20):
        table.losses[D] = 2.5 + step % 3 / 10
        record = table.step(FOUR, agreeing(0.02, -0.02))
    assert bool(record.offences) == (dataset == SHARED_DATA)


def test_a_trainer_without_a_say_makes_no_step_alone(table):
    for _ in range(10):
        table.step(FOUR, agreeing(0.01, -0.01))
    for peer in FOUR:
        table.say(peer, samples=100)
    for peer in FOUR:
        table.offer(peer, 100 * (peer == D))
    assert table.round.phase == "collecting" and "opposing" in table.state.last_failure


@pytest.mark.parametrize(("count", "usual"), [(4, 0), (16, 0.01)])
def test_chance_is_no_offence_although_momentum_makes_it_last(count, usual):
    draw, members, records = random.Random(0), crowd(*[1] * count), []
    pairs = dict.fromkeys(itertools.combinations([member.peer for member in members], 2), 0.0)
    for _ in range(500):
        pairs = {pair: cosine / 2 + draw.gauss(0, 0.1) for pair, cosine in pairs.items()}
        sums = [sum(cosine for pair, cosine in pairs.items() if member.peer in pair) for member in members]
        measured = (replace(m, agreement=usual + total / (count - 1)) for m, total in zip(members, sums, strict=True))
        records = [*records[-9:], Record(1, HASH, A, tuple(measured), HASH, 1.0, 0, ())]
        assert not any(dissent(m.peer, records, lambda _: lambda work: work.norm, own_data=False) for m in members)
