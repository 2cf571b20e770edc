"""Seeded random histories, which must keep the rules, go on making steps, and end in agreement."""

from collections import Counter

from potluck.peer.protocol import events
from potluck.peer.protocol.messages import Profile
from potluck.peer.protocol.signing import digest
from potluck.testing.simulator import founder
from potluck.testing.simulator.machine import Machine
from potluck.testing.simulator.replica import Habits
from potluck.testing.simulator.world import World

FAILURE_TIMEOUT = 5
# A partition can cost a wait for the leader, one for its members, and one for a donor, each with a survey after it.
STEP_SECONDS = 60
_TROUBLES = ["kill"] * 4 + ["freeze", "partition"] * 2 + ["mend", "drift", "amend", "rollback", "outlier"]
_TROUBLES += ["leave", "lengthy absence"]


def make_world(seed: int, size: int, *, trace: bool = False) -> World:
    """A swarm that has made a step together. The seed picks its settings, and who trains and can be dialled."""
    settings = {"sync": ("gradients", "local")[seed % 2], "min_trainers": 2 if size > 3 and seed % 5 == 0 else 1}
    settings |= {"target_batch_size": 2 * size, "averaging_expiration": FAILURE_TIMEOUT}
    if seed % 6 == 1:
        settings |= {"target_batch_size": "auto", "total_samples": 10**6, "lr_scheduler_type": "linear"}
    world = World(seed, "p0", settings, trace=trace)
    world.delay = (0.005, world.random.choice([0.05, 0.5]))
    for number in range(size):
        trains, dialable = number > 0 or seed % 3 > 0, number < 2 or world.random.random() < 0.6
        hangs = number == 3 and seed % 7 == 0
        habits = Habits(world.random.uniform(0.5, 1.5) if trains and not hangs else 0)
        machine = Machine(world, f"p{number}", Profile(trains, dialable, True, 100), habits, "p0" if number else None)
        machine.clock_error = world.random.choice([0, 0, -3600, 300])
        machine.start()
    agree_on_a_new_step(world)
    return world


def play(world: World, troubles: int) -> Counter[str]:
    """Returns how often each kind of trouble came."""
    kinds = Counter[str]()
    for _ in range(troubles):
        kinds[kind := world.random.choice(_TROUBLES)] += 1
        _make_trouble(world, kind)
        if world.random.random() < 0.5:  # otherwise the next trouble comes on top of it
            _check_progress(world)
        world.wait(world.random.expovariate(1 / 4))
    _mend(world)
    agree_on_a_new_step(world)
    failures = [machine.failure for machine in world.machines.values() if machine.failure]
    assert not failures or kinds["drift"] > 3, f"an honest peer has stopped: {failures}"
    return kinds


def agree_on_a_new_step(world: World) -> None:
    old, first = set(world.rules.steps), next(iter(world.machines.values()))

    def done() -> bool:
        return first.disk.state is not None and first.disk.state.history.head.id not in old and world.agreed()

    assert world.run_until(done, 2 * STEP_SECONDS), f"no agreement: {_describe(world)}"


def _make_trouble(world: World, kind: str) -> None:
    machines, random = list(world.machines.values()), world.random
    leaders = [machine for machine in machines if machine.node and machine.node.role.name == "leader"]
    victim = random.choice(leaders if leaders and random.random() < 0.5 else machines)
    world.log.append(f"-- {world.now:.2f}: {kind} {victim.name}")
    if kind == "kill":
        victim.kill() if victim.node else victim.start()
    elif kind == "freeze" and victim.node:
        victim.frozen_until = world.now + random.uniform(2, 15)
    elif kind == "partition":
        for machine in machines:
            machine.side = random.randint(0, 1)
    elif kind == "mend":
        _mend(world)
    elif kind == "drift" and victim.disk.state:
        victim.disk.state.weights = digest(random.randbytes(8))
    elif kind == "leave" and victim.awake:
        victim.dispatch(events.Leave(3))
        world.run_until(lambda: not victim.node, 10)
    elif kind == "lengthy absence":
        _swap_those_at_work(world)
    elif kind == "outlier":
        victim.habits.norm = random.choice([5, 1000])
    elif kind == "amend":
        size = random.randint(1, 3)
        auto = size == 3 and world.run.rules.sync == "local"
        founder.amend(machines[0], {"target_batch_size": "auto" if auto else size * len(machines)})
    elif kind == "rollback" and (disk := machines[0].disk).state:
        founder.roll_back(machines[0], random.choice([disk.state, *disk.backups]).copy())


def _swap_those_at_work(world: World) -> None:
    """Some go on alone for a while and stop, and then the others return."""
    absent = world.random.sample(list(world.machines.values()), len(world.machines) // 2)
    for machine in absent:
        machine.kill()
    world.wait(40)
    for machine in world.machines.values():
        machine.start() if machine in absent else machine.kill()


def _mend(world: World) -> None:
    for machine in world.machines.values():
        machine.side = 0
        if not (machine.node or machine.failure):
            machine.start()


def _check_progress(world: World) -> None:
    """Each side of the network that has enough sound trainers, and a peer that they can dial, must make a step."""
    for side in (0, 1):
        present = [machine for machine in world.running() if machine.side == side]
        if _can_work(world, present):
            old = set(world.rules.steps)

            def stepped(present: list[Machine] = present, old: set[str] = old) -> bool:
                return any(each.disk.state and each.disk.state.history.head.id not in old for each in present)

            # News of a rollback may have been on its way.
            assert world.run_until(stepped, STEP_SECONDS) or not _can_work(world, present), (
                f"side {side} made no step: {_describe(world)}"
            )


def _can_work(world: World, present: list[Machine]) -> bool:
    # A machine that restarts waits until it has reached some peer, and after a rollback until it has the checkpoint.
    runs = [machine.disk.run for machine in present if machine.disk.run]
    hubs = [
        machine
        for machine in present
        if machine.profile.dialable
        and (state := machine.disk.state)
        and all(r.accepts(state.history.head) for r in runs)
    ]
    sound = [machine for machine in present if machine.habits.speed and machine.habits.norm == 1]
    entered = any(machine.node and machine.node.role.name != "joining" for machine in hubs)
    return entered and len(sound) >= world.run.rules.min_trainers


def _describe(world: World) -> str:
    text = "; ".join(
        f"{machine.name} on side {machine.side} is {machine.node.role if machine.node else machine.failure or 'down'}"
        for machine in world.machines.values()
    )
    return world.with_names(text)
