"""Real nodes measure simulated uplinks, and the rules by which probes become a figure."""

import itertools
from functools import partial

import pytest
from msgspec import ValidationError, msgpack

from potluck.peer.protocol.effects import Call, Reply
from potluck.peer.protocol.messages import MOST_PADDING, Padding, Profile, Question
from potluck.peer.protocol.reducers import candidates
from potluck.peer.protocol.uplink import MOST_BURST, Estimate, burst_rate
from potluck.testing.runs import A, B, C
from potluck.testing.simulator.machine import Machine
from potluck.testing.simulator.replica import Habits
from potluck.testing.simulator.script import Script


class Limited(Machine):
    """Its padding queues for its uplink."""

    def __init__(self, world, name, mbits, *, stated=None, dialable=True):
        super().__init__(world, name, Profile(True, dialable, True, stated), Habits(4), "a")
        self.mbits, self.padding, self._free_at = mbits, 0, 0.0
        self.start()

    def _perform(self, operation, state):
        if not (isinstance(operation, Call) and isinstance(operation.question, Padding)):
            return super()._perform(operation, state)
        self.padding += (size := len(operation.question.data))
        self._free_at = max(self._free_at, self.world.now) + 8e-6 * size / self.mbits
        return self.later(self._free_at - self.world.now, partial(super()._perform, operation, state))


def founded(sync="gradients", **settings):
    script = Script(sync)
    script.found("a", **{"averaging_expiration": 15} | settings)
    return script


def recorded(machine):
    return machine.world.machines["a"].disk.state.history.head.record.member(machine.id).bandwidth


def failures(script):
    return [notice for notice in script.world.machines["a"].notices if notice.event == "round_failed"]


@pytest.mark.parametrize("sync", ["gradients", "local"])
@pytest.mark.parametrize("mbits", [0.1, 2, 20, 1000])
def test_the_record_has_the_uplink_even_if_rounds_leave_no_gap(sync, mbits):
    script = founded(sync, target_batch_size=1)
    client = Limited(script.world, "b", mbits, dialable=False)
    script.play("until step>=20 within=60")
    assert recorded(client) == pytest.approx(mbits, rel=0.1)
    assert client.padding < 2 * min(4 * MOST_BURST, 2e4 + 1.0 * mbits * 1e6 / 8)  # two probes, of a second each
    assert not failures(script)


def test_probes_that_overlap_never_hold_an_offer_past_its_deadline():
    script = founded(target_batch_size=12, min_trainers=5, averaging_expiration=5)
    script.world.delay = (0.1, 0.1)
    machines = [Limited(script.world, name, mbits) for name, mbits in zip("bcde", (1, 5, 20, 100), strict=True)]
    for turn, machine in itertools.product(range(1, 20), machines):  # so that each is always in doubt
        script.world.at(4 * turn, partial(setattr, machine, "mbits", machine.mbits * 3 ** (turn % 3)))
    script.play("until step>=12 within=120")
    assert not failures(script)


@pytest.mark.parametrize("stated", [0, 7])
def test_a_stated_bandwidth_is_kept_and_costs_nothing(stated):
    script = founded()
    machine = Limited(script.world, "b", 20, stated=stated)
    script.play("until step>=5")
    assert (recorded(machine), machine.padding) == (stated, 0)


@pytest.mark.parametrize("later", [2, 200])
def test_a_change_is_found_even_if_no_exchange_shows_it(later):
    script = founded(target_batch_size=160)
    machine = Limited(script.world, "b", 20)
    script.play("until step>=1 within=60")
    machine.mbits = later
    script.play("until step>=18 within=400")
    assert [notice.details["mbits"] for notice in machine.notices if notice.event == "bandwidth"] == [20, later]


def test_a_receivers_false_clock_neither_floods_a_link_nor_inflates_it_much(monkeypatch):
    script, clock = founded(), itertools.count(0, -1000)
    founder = script.world.machines["a"]
    carry_out = founder._carry_out

    def falsely(effect, state):
        is_arrival = isinstance(effect, Reply) and isinstance(effect.request.question, Padding)
        carry_out(Reply(effect.request, next(clock)) if is_arrival else effect, state)

    monkeypatch.setattr(founder, "_carry_out", falsely)
    machine = Limited(script.world, "b", 2)
    script.play("until step>=12 within=60")
    assert 2 <= recorded(machine) <= 8
    assert machine.padding < 8 * 2e6 / 8
    assert not failures(script)


def test_oversized_padding_is_refused():
    with pytest.raises(ValidationError):
        msgpack.decode(msgpack.encode(Padding(bytes(MOST_PADDING + 1))), type=Question)


def test_neither_the_first_nor_the_last_arrival_sets_a_bursts_rate():
    steady = [(0.1 * number, 25_000) for number in range(2, 10)]
    assert burst_rate([(0.001, 25_000), *steady, (5.0, 25_000)]) == pytest.approx(2)


def figures(rates):
    estimate = Estimate()
    return [estimate.add(rate, 0, 4) or estimate.figure for rate in rates]


def test_noise_and_one_disturbed_probe_leave_the_figure_alone():
    assert set(figures([20.3, 18, 24, 17, 3, 22, None, 19])) == {20}


def test_a_rise_counts_at_once_and_a_fall_when_it_is_confirmed():
    assert figures([None, 20, 203, 2.04, 1.9]) == [None, 20, 200, 200, 2]


@pytest.mark.parametrize(("seconds", "is_soon"), [(2, True), (3, False), (5, False), (7, True)])
def test_an_exchange_of_another_length_brings_the_next_probe_forward(seconds, is_soon):
    estimate = Estimate()
    for now in (0, 2):
        estimate.add(20, now, 4)
    estimate.hear_exchange(4)
    estimate.hear_exchange(seconds)
    assert estimate.due_at(4) == (4 if is_soon else 302)


@pytest.mark.parametrize(("members", "most"), [(4, 45), (100, 12)])
def test_a_link_that_never_holds_still_is_probed_a_few_times_an_hour(members, most):
    estimate, now = Estimate(), 0.0
    for rate in itertools.islice(itertools.cycle([1, 10, 100]), most):
        estimate.add(rate, now, members)
        now = estimate.due_at(members)
    assert now > 3600


def test_a_member_without_a_figure_counts_as_the_slowest():
    def shares(*links):
        group = {peer: Profile(True, True, False, link) for peer, link in zip((A, B, C), links, strict=True)}
        return candidates(group, ())

    assert shares(None, 20, 30) == shares(20, 20, 30)
    assert shares(None, None, 0) == {A: 0.1, B: 0.1}
