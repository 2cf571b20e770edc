"""The rules of the round protocol hold in thousands of seeded histories. World.commit checks each step."""

import pytest

from simulation.simulation import World


@pytest.mark.parametrize(("sizes", "histories"), [((2, 3, 4), 2000), ((8, 16), 30), ((100,), 2)])
def test_crashes_freezes_and_partitions_end_in_one_history(sizes, histories):
    forks = 0
    for seed in range(histories):
        world = World(seed, sizes[seed % len(sizes)])
        try:
            for _ in range(30):
                if world.random.random() < 0.12:
                    world.make_trouble()
                world.tick()
            world.mend()
            world.run_until_one_new_step(most_seconds=90)
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
        forks += world.switches > 0
    assert forks > histories // 50 or histories < 100, "too few histories forked to show that forks heal"


def test_delays_alone_fork_nothing_and_lose_no_work():
    for seed in range(100):
        world = World(seed, 2 + seed % 4)
        for _ in range(4):
            world.run_until_one_new_step(most_seconds=60)
        head = next(iter(world.peers.values())).history.head
        assert len(world.steps) == head.record.step, f"seed {seed} forked"
        kept = world.counted[head.id] | {batch for peer in world.peers.values() for batch in peer.unsent}
        assert kept >= {batch for batches in world.batches.values() for batch in batches}
        assert len({position for _, position in kept}) == len(kept), "a sample was read twice"
