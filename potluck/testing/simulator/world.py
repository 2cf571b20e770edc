"""The virtual clock, and the links between machines."""

import heapq
import itertools
import math
from collections.abc import Callable
from random import Random
from typing import TYPE_CHECKING, Any

from potluck.peer.config.arguments import CollaborativeArguments
from potluck.peer.protocol import spans
from potluck.peer.protocol.history import Member, Record, Step
from potluck.peer.protocol.manifest import PROTOCOL_VERSION, Manifest, ModelSpec, OptimizerSpec, Run, TensorSpec
from potluck.peer.protocol.signing import Key, digest
from potluck.testing.simulator.links import Links
from potluck.testing.simulator.replica import Checkpoint
from potluck.testing.simulator.rules import Rules

if TYPE_CHECKING:
    from potluck.testing.simulator.machine import Machine

UNIX_START = 1.8e9
FOUNDER_KEY = Key.from_seed(bytes(32))
_NOTHING = digest(b"")


def key_for(name: str) -> Key:
    return Key.from_seed(bytes.fromhex(digest(name.encode())))


class World:
    """Runs jobs in the order of their times. Links delay and reorder messages, and a partition loses them."""

    def __init__(
        self, seed: int, founder: str, settings: dict[str, Any], *, parameters: int = 0, trace: bool = False
    ) -> None:
        self.random = Random(seed)
        self.now = 0.0
        self.traces = trace
        self.delay = (0.01, 0.01)  # the least and the most that a message takes
        self.machines: dict[str, Machine] = {}
        self.saved: dict[str, Checkpoint] = {}  # by a script's labels
        self.log: list[str] = []
        self.links = Links(self)
        self.parts = min(max(parameters // 2**16, 8), 256) + 1
        self.snapshot_bytes = 4 * parameters
        self.names: dict[str, str] = {}  # by id. Of two machines with one, the first has it
        self._jobs: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()
        self.args = CollaborativeArguments.pick(settings).resolved()
        model = ModelSpec((TensorSpec("weights", (parameters,), "float32"),), (), _NOTHING)
        optimizer = OptimizerSpec("SGD", ())
        manifest = Manifest(PROTOCOL_VERSION, b"nonce", 0, settings | self.args.shared(), model, optimizer, {})
        self.run = Run.open(FOUNDER_KEY.sign_value(manifest))
        key = key_for(founder)
        members = (Member(key.peer_id, trains=True, dialable=True),)
        record = Record(0, self.run.id, key.peer_id, members, _NOTHING, 0, 0, spans.EVERYTHING)
        self.founding = Step.open(key.sign_value(record))
        self.rules = Rules(self.founding)

    def at(self, time: float, job: Callable[[], object]) -> None:
        heapq.heappush(self._jobs, (time, next(self._order), job))

    def latency(self) -> float:
        least, most = self.delay
        return least + (most - least) * self.random.random() ** 4

    def run_until(self, condition: Callable[[], object], seconds: float) -> bool:
        """Whether the condition came true within so many seconds."""
        deadline, instant = self.now + seconds, 0
        while not condition():
            if (self._jobs[0][0] if self._jobs else math.inf) > deadline:
                self.now = deadline
                return False
            time, _, job = heapq.heappop(self._jobs)
            instant = 0 if time > self.now else instant + 1
            assert instant < 100_000, "a node is spinning"
            self.now = max(self.now, time)
            job()
        return True

    def wait(self, seconds: float) -> None:
        self.run_until(lambda: False, seconds)

    def with_names(self, text: str) -> str:
        """Puts the machines' names for their ids."""
        for id, name in self.names.items():
            text = text.replace(id, name)
        return text.replace(FOUNDER_KEY.peer_id, "the command")

    def running(self) -> list["Machine"]:
        return [machine for machine in self.machines.values() if machine.node]

    def agreed(self) -> bool:
        """Whether all running machines hold the same step, weights and manifest."""
        disks = [machine.disk for machine in self.running()]
        views = {d.state and d.run and (d.state.history.head.id, d.state.weights, d.run.version) for d in disks}
        return len(views) == 1 and None not in views
