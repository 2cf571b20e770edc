"""Simulated swarms on limited links, with members that come and go, and what is measured of them."""

from dataclasses import dataclass, replace
from statistics import mean
from typing import Any

from potluck.peer.protocol.history import Record
from potluck.peer.protocol.messages import Profile
from potluck.testing.simulator.machine import Machine
from potluck.testing.simulator.replica import Habits
from potluck.testing.simulator.world import World

HOME_UPLINKS = {10: 0.25, 20: 0.45, 50: 0.2, 100: 0.1}  # Mbit/s, with their shares. A downlink has five times as much
_SERVER = Habits(0, uplink=1000, downlink=1000)
_LONGEST_STEP = 900.0


@dataclass(frozen=True)
class Figures:
    """Bytes and seconds are those of one step."""

    goodput: float  # the samples in steps or on their way there, over those that the machines could have computed
    samples_per_second: float
    step_seconds: float
    control_bytes: tuple[float, float]  # sent and received, by the peer that has the most
    leader_cores: float
    server_copies: float  # of the result, that the server sends
    failed_attempts: int
    forks: int
    changes: int  # of members
    records: list[Record]


class Crowd:
    """A swarm that has gathered on unlimited links, which are then limited. The first machine is the founder."""

    def __init__(self, settings: dict[str, Any], parameters: int, *, server: bool, seed: int = 0) -> None:
        self.world = World(seed, "server" if server else "p0", settings, parameters=parameters)
        self.world.delay = (0.02, 0.1)
        self._count = 0
        self._computable = 0.0  # samples, of the machines that have stopped
        self._started: dict[Machine, float] = {}
        self._changes = 0
        if server:
            self._start("server", Profile(False, True, True, _SERVER.uplink), replace(_SERVER))

    def _start(self, name: str, profile: Profile, habits: Habits) -> Machine:
        machine = Machine(self.world, name, profile, habits, next(iter(self.world.machines), None))
        self._started[machine] = self.world.now
        machine.start()
        return machine

    def add(self, habits: Habits, *, dialable: bool = True, figure: float | None = None) -> Machine:
        """It knows its uplink, unless it is given another `figure`."""
        self._count += 1
        return self._start(f"p{self._count - 1}", Profile(True, dialable, False, figure or habits.uplink), habits)

    def add_volunteer(self) -> Machine:
        """On a home link, with a batch of 1 to 4 s. Three in four cannot be dialled."""
        random = self.world.random
        (uplink,) = random.choices(list(HOME_UPLINKS), list(HOME_UPLINKS.values()))
        habits = Habits(random.uniform(0.25, 1.0), uplink=uplink, downlink=5 * uplink)
        return self.add(habits, dialable=self._count % 4 == 0)

    def gather(self) -> None:
        """Returns once all are in a step."""
        world = self.world
        world.links.are_limited = False
        assert world.run_until(lambda: len(self.head.members) == len(world.machines), _LONGEST_STEP), "some stay away"
        world.links.are_limited = True

    def churn(self, stay_seconds: float) -> None:
        """From now on volunteers stay so long on average, and new ones take their places. Half leave without a word."""
        world = self.world

        def change() -> None:
            machine = world.random.choice([each for each in world.running() if each.habits.speed])
            if world.random.random() < 0.5:
                machine.side = -1  # its packets vanish
            self.stop(machine)
            self.add_volunteer()
            self._changes += 1
            world.at(world.now + world.random.expovariate(len(self._started) / stay_seconds), change)

        world.at(world.now + world.random.expovariate(len(self._started) / stay_seconds), change)

    def stop(self, machine: Machine) -> None:
        self._computable += machine.habits.speed * (self.world.now - self._started.pop(machine))
        machine.kill()

    @property
    def head(self) -> Record:
        return next(reversed(self.world.rules.steps.values())).record

    def play(self, steps: int) -> None:
        last = self.head.step + steps
        assert self.world.run_until(lambda: self.head.step >= last, steps * _LONGEST_STEP), "the run has stalled"

    def _totals(self) -> tuple[float, int, dict[Machine, tuple[float, ...]]]:
        machines, now = self.world.machines.values(), self.world.now
        computable = self._computable + sum(m.habits.speed * (now - since) for m, since in self._started.items())
        counted = self.world.rules.counted[next(reversed(self.world.rules.steps))]
        in_hand = sum(sample not in counted for machine in self._started for sample in machine.replica.unsent)
        counts = {each: (*each.control_bytes, each.cpu_seconds, each.sent_bytes) for each in machines}
        return computable, in_hand, counts

    def measure(self, steps: int) -> Figures:
        """From the end of one step to that of another."""
        world = self.world
        self.play(1)
        first, began, changes, (computable, in_hand, counts) = self.head, world.now, self._changes, self._totals()
        self.play(steps)
        seconds, (computable_now, in_hand_now, counts_now) = world.now - began, self._totals()
        records = [step.record for step in world.rules.steps.values() if step.record.step > first.step]
        used = {m: [a - b for a, b in zip(now, counts.get(m, (0,) * 4), strict=True)] for m, now in counts_now.items()}
        sent, received, *_ = max(used.values(), key=lambda each: each[0] + each[1])
        samples, server = self.head.total_samples - first.total_samples, world.machines.get("server")
        leaders = {world.machines[world.names[record.leader]] for record in records}
        return Figures(
            goodput=(samples + in_hand_now - in_hand) / (computable_now - computable),
            samples_per_second=samples / seconds,
            step_seconds=seconds / steps,
            control_bytes=(sent / steps, received / steps),
            leader_cores=max(used[leader][2] for leader in leaders) / seconds,
            server_copies=used[server][3] / steps / mean(each.result_bytes for each in records) if server else 0.0,
            failed_attempts=sum(world.rules.attempts.get(record.parent, 0) for record in records),
            forks=len(records) - steps,
            changes=self._changes - changes,
            records=records,
        )
