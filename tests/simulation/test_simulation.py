"""Seeded random histories of the real node keep the rules, make progress, and end in one history."""

import os
from collections import Counter

import pytest

from potluck.peer.protocol.messages import Profile
from potluck.testing.simulator import chaos, founder
from potluck.testing.simulator.machine import Machine
from potluck.testing.simulator.replica import Habits
from potluck.testing.simulator.world import World

SCALE = int(os.environ.get("POTLUCK_TEST_HISTORIES", 1))  # `make simulate` plays many more


@pytest.mark.parametrize(("sizes", "histories"), [((2, 3, 4, 5), 160), ((8, 16), 6), ((40,), 1)])
def test_troubles_end_in_one_history(sizes, histories):
    seen = Counter()
    for seed in range(SCALE * histories):
        try:
            world = chaos.make_world(seed, sizes[seed // 2 % len(sizes)])
            seen += chaos.play(world, troubles=5)
        except AssertionError as error:
            error.add_note(f"seed {seed}; with trace=True, world.log tells the story")
            raise
        seen.update(notice.event for machine in world.machines.values() for notice in machine.notices)
    if histories > 100:
        assert min(seen[kind] for kind in ("fork", "repair", "round_failed", "amend", "rollback")) > 10, seen


def test_delays_alone_fork_nothing_and_lose_no_work():
    for seed in range(20 * SCALE):
        world = chaos.make_world(2 * seed + 1, 2 + seed % 4)  # in local mode, where late work goes into a later step
        before = set(world.rules.offers)
        for _ in range(4):
            chaos.agree_on_a_new_step(world)
        head = world.machines["p0"].disk.state.history.head
        assert len(world.rules.steps) == head.record.step + 1, f"seed {seed} forked"
        kept = world.rules.counted[head.id].union(*(machine.replica.unsent for machine in world.running()))
        assert kept >= {
            sample for number in world.rules.offers.keys() - before for sample in world.rules.offers[number]
        }
        assert len({position for _, position in kept}) == len(kept), "a sample was read twice"


@pytest.mark.parametrize("seed", range(4))
def test_a_run_of_planned_steps_ends_at_its_samples_and_goes_on_when_it_is_lengthened(seed):
    settings = {"sync": "local", "target_batch_size": "auto", "lr_scheduler_type": "linear", "warmup_steps": 0.2}
    world = World(seed, "p0", settings | {"total_samples": 150})
    machines = [
        Machine(world, f"p{n}", Profile(True, True, False, 100), Habits(1 + n), "p0" if n else None) for n in range(3)
    ]
    for machine in machines:
        machine.start()
    disk = machines[0].disk
    for total in (150, 300):
        assert world.run_until(lambda: disk.run.ends_by(disk.state.history) and world.agreed(), 200)
        world.wait(20)
        *_, before, last = records = disk.state.history.last_records(64)
        assert before.total_samples < total <= last.total_samples < total + 6
        assert 0 < last.lr_factor < 0.2 and max(record.lr_factor for record in records) > 0.9
        founder.amend(machines[0], {"total_samples": 300})


def test_a_seed_gives_one_history():
    logs = []
    for _ in range(2):
        chaos.play(world := chaos.make_world(4, 4, trace=True), troubles=8)
        logs.append(world.log)
    assert logs[0] == logs[1]
    assert len(logs[0]) > 50
