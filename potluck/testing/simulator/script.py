"""Plays a history that is written as text, in the manner of etcd raft's data-driven tests.

Blank lines part a script into blocks. A block is commands, one to a line, and may end with `----` and the trace that
those commands give. `#` begins a comment. The commands are the methods of `Script`.

`until` and `expect` take machines and facts, as in `until a b step>=3 role=follower`. Without a machine, the facts must
hold of all that are running. `facts_of` lists them. Of a fact with several values, `=` asks for one and `!=` for none.
"""

import operator
import re
from collections.abc import Callable, Iterable
from typing import Any

import yaml

from potluck.peer.protocol import events, notes
from potluck.peer.protocol.messages import Profile
from potluck.peer.protocol.roles.leader import Leader
from potluck.peer.protocol.signing import digest
from potluck.testing.simulator import founder
from potluck.testing.simulator.machine import Machine
from potluck.testing.simulator.replica import Checkpoint, Habits
from potluck.testing.simulator.world import World

_TRACE = "----"
_FACT = re.compile(r"(\w+)(>=|<=|!=|=)(.+)")
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {">=": operator.ge, "<=": operator.le, "=": operator.eq}


def facts_of(machine: Machine) -> dict[str, Any]:
    node, state, run = machine.node, machine.disk.state, machine.disk.run or machine.world.run
    record = state.history.head.record if state else machine.world.founding.record
    role = node.role if node else None
    return {
        **run.at(record.step + 1).settings,
        "role": role.name if role else "failed" if machine.failure else "down",
        "leader": machine.name_of(node.state.leader) if node and node.state.leader else None,
        "phase": role.round.phase if isinstance(role, Leader) else None,
        "step": record.step,
        "trainers": len(record.works),
        "worked": {machine.name_of(peer) for peer in record.works},
        "in_full": {machine.name_of(each.peer) for each in record.members if each.work and not each.outlier},
        "agreed": machine.world.agreed(),
        "revoked": set(run.manifest.revoked),
        "event": {notice.event for notice in machine.notices},
        "elections": machine.elections,
        "waiting": bool(node and node.state.obstacle),
        "holds": {name for name, saved in machine.world.saved.items() if state and _holds(state, saved)},
    }


def _holds(state: Checkpoint, saved: Checkpoint) -> bool:
    return state.history.holds(saved.history.step, saved.history.head.id)


def _is_true(facts: dict[str, Any], fact: tuple[str, str, Any]) -> bool:
    name, comparison, value = fact
    if comparison == "!=":
        return not _is_true(facts, (name, "=", value))
    return value in facts[name] if isinstance(facts[name], set) else _COMPARISONS[comparison](facts[name], value)


class Script:
    """The commands. A word is an argument, and `name=value` a keyword whose value is YAML."""

    world: World

    def __init__(self, sync: str) -> None:
        self._sync = sync

    def found(self, name: str, speed: float = 4, trains: bool = True, **settings: Any) -> None:
        settings = {"sync": self._sync, "target_batch_size": 8, "averaging_expiration": 5, **settings}
        self.world = World(0, name, settings, trace=True)
        Machine(self.world, name, Profile(trains, True, True, 100), Habits(speed * trains), None).start()

    def join(self, *names: str, via: str = "", trains: bool = True, dialable: bool = True, **habits: Any) -> None:
        for name in names:
            profile, own = Profile(trains, dialable, True, 100), Habits(**habits if trains else {"speed": 0})
            Machine(self.world, name, profile, own, via or next(iter(self.world.machines))).start()

    def copy(self, name: str, new_name: str) -> None:
        """Puts a copy of a machine's folder on a new machine, which is not started yet."""
        old = self.world.machines[name]
        Machine(self.world, new_name, old.profile, Habits(old.habits.speed), old.via, copy_of=old)

    def start(self, *names: str) -> None:
        for machine in self._machines(names):
            machine.start()

    def kill(self, *names: str) -> None:
        for machine in self._machines(names):
            machine.kill()

    def leave(self, *names: str) -> None:
        for machine in self._machines(names):
            machine.dispatch(events.Leave(3))

    def freeze(self, name: str, seconds: float) -> None:
        self.world.machines[name].frozen_until = self.world.now + seconds

    def cut_off(self, *names: str) -> None:
        """Parts these machines from the others. Without a name, it heals the network."""
        for machine in self.world.machines.values():
            machine.side = machine.name in names

    def heal(self) -> None:
        self.cut_off()

    def set(self, name: str, clock_error: float = 0, **habits: Any) -> None:
        machine = self.world.machines[name]
        machine.clock_error += clock_error
        assert habits.keys() <= vars(machine.habits).keys(), f"no such habit: {habits}"
        vars(machine.habits).update(habits)
        machine.replica.report()

    def drift(self, name: str) -> None:
        state = self._state(name)
        state.weights = digest(state.weights.encode())

    def reopen(self, name: str) -> None:
        """Has a leader give its round up, as one does that has heard of a rival who is then gone."""
        node = self.world.machines[name].node
        assert node and isinstance(node.role, Leader)
        node.role.discovery.forks.outranked = True

    def lose_weights(self, name: str) -> None:
        self.world.machines[name].dispatch(notes.NeedState())

    def save(self, name: str, label: str) -> None:
        """Keeps a machine's present state, for `rollback` and for the fact `holds`."""
        self.world.saved[label] = self._state(name).copy()

    def amend(self, name: str, **settings: Any) -> None:
        founder.amend(self.world.machines[name], settings)

    def revoke(self, name: str, invite: str) -> None:
        founder.revoke(self.world.machines[name], invite)

    def rollback(self, name: str, label: str) -> None:
        founder.roll_back(self.world.machines[name], self.world.saved[label])

    def wait(self, seconds: str) -> None:
        self.world.wait(float(seconds))

    def _machines(self, names: Iterable[str]) -> list[Machine]:
        return [self.world.machines[name] for name in names]

    def _state(self, name: str) -> Checkpoint:
        state = self.world.machines[name].disk.state
        assert state is not None, f"{name} has no state"
        return state

    def _until(self, words: list[str], seconds: float) -> None:
        names = [word for word in words if not _FACT.fullmatch(word)]
        facts = [(found[1], found[2], yaml.safe_load(found[3])) for found in map(_FACT.fullmatch, words) if found]
        seconds = next((value for name, _, value in facts if name == "within"), seconds)
        facts = [fact for fact in facts if fact[0] != "within"]

        def known() -> list[dict[str, Any]]:
            return list(map(facts_of, self._machines(names) or self.world.running()))

        def hold() -> bool:
            return all(_is_true(each, fact) for each in known() for fact in facts)

        assert known() and facts, "that would be true of anything"
        if not (self.world.run_until(hold, seconds) if seconds else hold()):
            raise AssertionError(f"found {[{name: each[name] for name, *_ in facts} for each in known()]}")

    def _obey(self, line: str) -> None:
        command, *words = line.split()
        if command in ("until", "expect"):
            return self._until(words, 60 if command == "until" else 0)
        named = dict(word.split("=") for word in words if "=" in word)
        values = {name: yaml.safe_load(value) for name, value in named.items()}
        getattr(self, command)(*(word for word in words if "=" not in word), **values)

    def play(self, text: str) -> str:
        """Returns the script, with the traces that it has given in place of those in it."""
        blocks = []
        for block in text.strip().split("\n\n"):
            commands, traced, _ = block.partition(f"\n{_TRACE}")
            for line in filter(None, (line.partition("#")[0].strip() for line in commands.splitlines())):
                try:
                    self._obey(line)
                except AssertionError as error:
                    error.add_note("\n".join([f"at `{line}`, after:", *self.world.log[-40:]]))
                    raise
            log = self.world.log if hasattr(self, "world") else []
            blocks.append("\n".join([commands, _TRACE, *log]) if traced else commands)
            log.clear()
        return "\n\n".join(blocks) + "\n"
