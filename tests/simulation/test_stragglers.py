"""Real nodes on limited links: nobody waits for a member that is slow, frozen or gone."""

from statistics import mean

import pytest

from potluck.peer.protocol.bottleneck import delay_of, limit_of
from potluck.peer.protocol.messages import Profile
from potluck.peer.telemetry.hints import Hints
from potluck.testing.simulator import founder
from potluck.testing.simulator.crowds import Crowd
from potluck.testing.simulator.replica import Habits

HOME = {"speed": 4.0, "uplink": 20, "downlink": 100}
MODES = {"gradients": (4_000_000, 160), "local": (60_000_000, 96)}  # parameters, and samples in a step


def swarm_of(sync, trainers=4, *, server=False, odd=None, figure=None, dialable=True, **settings):
    parameters, samples = MODES[sync]
    crowd = Crowd({"sync": sync, "target_batch_size": samples} | settings, parameters, server=server)
    for _ in range(trainers):
        crowd.add(Habits(**HOME))
    last = crowd.add(Habits(**HOME | odd), figure=figure, dialable=dialable) if odd is not None else None
    crowd.gather()
    crowd.play(2)
    return crowd, last


def others_pace(figures, odd):
    samples = sum(work.samples for record in figures.records for peer, work in record.works.items() if peer != odd)
    return samples / sum(record.seconds for record in figures.records)


def said(machine, event):
    return [notice.text for notice in machine.notices if notice.event == event]


def hint_for(machine, records):
    return Hints(machine.id, is_founder=False).own_delay(records[-8:], machine.disk.run.rules, 0)


@pytest.mark.slow
@pytest.mark.parametrize("server", [False, True])
@pytest.mark.parametrize("sync", MODES)
@pytest.mark.parametrize(
    ("odd", "figure"),
    [
        ({"uplink": 20 / 30}, None),
        ({"uplink": 20 / 30}, 20),  # it has overstated that
        ({"downlink": 100 / 30}, None),
        ({"uplink": 20 / 30, "downlink": 100 / 30}, None),
        ({"speed": 4 / 30}, None),
    ],
    ids=["uplink", "overstated", "downlink", "link", "device"],
)
def test_a_member_thirty_times_slower_leaves_the_others_their_pace(sync, server, odd, figure):
    alone = others_pace(swarm_of(sync, server=server)[0].measure(8), None)
    crowd, slow = swarm_of(sync, server=server, odd=odd, figure=figure)
    figures = crowd.measure(20)
    assert others_pace(figures, slow.id) > 0.95 * alone
    assert figures.failed_attempts == figures.forks == 0
    member, used = figures.records[-1].member(slow.id), mean(slow.id in each.works for each in figures.records)
    if "downlink" in odd:
        assert said(slow, "outpaced") or used > 0.7
    elif "uplink" in odd:
        assert (used > 0.7) == (sync == "local")
        assert delay_of(member).startswith("uplink too slow")
        assert ("later steps" if sync == "local" else "is not used") in hint_for(slow, figures.records)


def test_a_member_that_cannot_fetch_the_steps_says_so_with_the_figures_and_leaves_the_donors_alone():
    crowd, _ = swarm_of("gradients")
    slow = crowd.add(Habits(**HOME | {"downlink": 2}))
    crowd.world.snapshot_bytes = 10**6
    assert crowd.world.run_until(lambda: said(slow, "outpaced"), 120)
    assert "it fetches 2 Mbit/s, and a step of 8.1 MB every 1" in said(slow, "outpaced")[0]
    crowd.world.wait(2)
    received = slow.received_bytes
    crowd.world.wait(280)
    assert slow.received_bytes == received
    slow.habits.downlink = 100
    assert crowd.world.run_until(lambda: slow.id in crowd.head.works, 120)


def test_a_joiner_whose_link_just_allows_it_catches_up():
    crowd, _ = swarm_of("gradients")
    slow = crowd.add(Habits(**HOME | {"downlink": 7}), dialable=False)
    assert crowd.world.run_until(lambda: crowd.head.member(slow.id), 600)
    assert not said(slow, "outpaced")


def leader_of(crowd):
    return crowd.world.machines[crowd.world.names[crowd.head.next_leader]]


def strike_during_exchange(crowd, victim, fate, after):
    world, leader = crowd.world, leader_of(crowd)
    for phase in ("collecting", "exchanging"):
        assert world.run_until(lambda phase=phase: leader.node.role.round.phase == phase, 60)
    world.wait(after)
    if fate == "freeze":
        victim.frozen_until = world.now + 40
    else:
        victim.kill()
    sent = {machine: machine.sent_bytes for machine in world.running()}
    crowd.play(1)
    return crowd.head, {machine: machine.sent_bytes - before for machine, before in sent.items()}


@pytest.mark.parametrize("server", [False, True])
@pytest.mark.parametrize("sync", MODES)
@pytest.mark.parametrize("fate", ["kill", "freeze"])
@pytest.mark.parametrize("when", [0.1, 0.5, 0.85])
def test_losing_a_plain_member_costs_an_exchange_no_restart_and_under_three_seconds(sync, server, fate, when):
    crowd, victim = swarm_of(sync, server=server, odd={}, dialable=False)
    usual = crowd.head
    record, _ = strike_during_exchange(crowd, victim, fate, when * usual.exchange_seconds)
    assert record.exchange_seconds < usual.exchange_seconds + 3
    assert len(record.works) >= 4
    crowd.play(1)
    assert crowd.head.offer_seconds + crowd.head.exchange_seconds < usual.exchange_seconds + 1
    assert not crowd.world.rules.attempts


@pytest.mark.parametrize("fate", ["kill", "freeze"])
def test_only_the_parts_of_a_lost_reducer_are_sent_again(fate):
    crowd, client = swarm_of("gradients", odd={}, dialable=False)
    victim = next(m for m in crowd.world.running() if m not in (client, leader_of(crowd)))
    share, before = crowd.head.member(victim.id).share, client.sent_bytes
    record, _ = strike_during_exchange(crowd, victim, fate, 2.5)
    whole = MODES["gradients"][0] * 16.125 / 8
    assert 0.15 < share < 0.35
    assert whole < client.sent_bytes - before <= 1.01 * (1 + share) * whole
    assert record.works.keys() == {machine.id for machine in crowd.world.machines.values()} - {victim.id}
    assert not crowd.world.rules.attempts


def test_a_reducers_death_costs_no_other_sender_of_many_its_work():
    crowd, _ = swarm_of("local", 12, server=True, target_batch_size=300)
    crowd.world.machines["server"].kill()
    crowd.play(3)
    victim = next(m for m in crowd.world.running() if m is not leader_of(crowd) and crowd.head.member(m.id).share)
    record, _ = strike_during_exchange(crowd, victim, "kill", 0.3)
    assert (len(record.works), record.offences) == (11, {})


@pytest.mark.parametrize("fault", ["hangs", "freezes"])
def test_a_server_that_stops_reducing_is_replaced_and_comes_back(fault):
    crowd, _ = swarm_of("gradients")
    server = crowd._start("aux", Profile(False, True, True, 55), Habits(0, uplink=55, downlink=1000))
    assert crowd.world.run_until(lambda: (member := crowd.head.member(server.id)) and member.share, 120)
    if fault == "hangs":
        server.habits.hangs_reducing = True
        crowd.play(1)
        server.habits.hangs_reducing = False
    else:
        strike_during_exchange(crowd, server, "freeze", 0.5)
    assert not crowd.head.member(server.id) or not crowd.head.member(server.id).share
    crowd.play(4)
    assert server.disk.state.history.step >= crowd.head.step - 1


@pytest.mark.parametrize("change", [{"min_trainers": 5}, {"target_batch_size": 10_000}])
def test_an_amendment_does_not_reach_into_an_exchange(change):
    crowd, _ = swarm_of("gradients")
    leader = leader_of(crowd)
    for phase in ("collecting", "exchanging"):
        assert crowd.world.run_until(lambda phase=phase: leader.node.role.round.phase == phase, 60)
    founder.amend(leader, change)
    crowd.play(1)
    assert len(crowd.head.works) == 4


def test_a_member_that_min_trainers_needs_is_waited_for_and_named():
    crowd, slow = swarm_of("gradients", 2, odd={"uplink": 2}, min_trainers=3)
    records = crowd.measure(8).records
    assert all(slow.id in record.works for record in records)
    assert limit_of(records, overlap=False).startswith(f"p2 ({slow.id[-6:]}) limits the run")
    assert "wait for its uplink" in limit_of(records, overlap=False)
    assert "The others wait for this peer" in hint_for(slow, records)


def test_a_member_whose_downlink_keeps_up_but_is_slow_adds_to_the_pace():
    alone = swarm_of("gradients")[0].measure(4).samples_per_second
    crowd, slow = swarm_of("gradients", odd={"downlink": 10})
    figures = crowd.measure(8)
    assert figures.samples_per_second > alone
    assert all(slow.id in record.works for record in figures.records)


def test_between_two_members_time_blames_neither():
    crowd, _ = swarm_of("gradients", 1, odd={"uplink": 100, "downlink": 500}, dialable=False)
    assert not any(record.limit for record in crowd.measure(6).records)


def test_the_last_step_waits_until_a_slow_member_has_its_result():
    crowd, slow = swarm_of("gradients", odd={"downlink": 8}, dialable=False, total_steps=6)
    crowd.play(6 - crowd.head.step)
    crowd.world.wait(1)
    assert slow.disk.state.history.step == 6


def test_a_slow_encoder_counts_now_and_then_and_its_work_is_kept():
    crowd, slow = swarm_of("local", odd={"speed": 2, "encoding_seconds": 4})
    crowd.play(2)
    figures = crowd.measure(30)
    assert 2 < sum(slow.id in record.works for record in figures.records) < 20
    assert figures.goodput > 0.95


def test_equal_members_on_thin_links_all_count():
    crowd = Crowd({"sync": "gradients", "target_batch_size": 16}, 1_000_000, server=False)
    for number in range(3):
        crowd.add(Habits(4, uplink=0.6, downlink=3), dialable=number == 0)
    crowd.gather()
    records = crowd.measure(5).records
    assert [len(record.works) for record in records] == [3] * 5
    assert "p0" in limit_of(records, overlap=False)


def test_an_uplink_that_recovers_sends_whole_contributions_again():
    crowd, slow = swarm_of("local", odd={"uplink": 20 / 30})
    crowd.play(4)
    assert crowd.head.member(slow.id).portion < 0.5
    slow.habits.uplink = 20
    crowd.play(8)
    assert crowd.head.member(slow.id).portion == 1


@pytest.mark.parametrize("link", [{"uplink": 2, "downlink": 100}, {"uplink": 20, "downlink": 4}])
def test_a_leader_on_a_poor_link_hands_over(link):
    crowd = Crowd({"sync": "gradients", "target_batch_size": 160}, 4_000_000, server=False)
    first = crowd.add(Habits(4, **link))
    for _ in range(3):
        crowd.add(Habits(**HOME))
    crowd.gather()
    figures = crowd.measure(8)
    assert figures.records[-1].leader != first.id
    assert figures.forks == 0


def test_a_crowd_keeps_its_work_and_spares_its_server():
    crowd = Crowd({"sync": "local", "target_batch_size": 600}, 60_000_000, server=True)
    for _ in range(63):
        crowd.add_volunteer()
    crowd.gather()
    crowd.churn(1200)
    figures = crowd.measure(5)
    assert figures.goodput > 0.9
    assert figures.changes > 1
    assert figures.failed_attempts == figures.forks == 0
    assert figures.server_copies < 45
    assert max(figures.control_bytes) < 64 * 12_000
