"""One simulated peer: a real node, and a driver for it on the world's clock."""

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from msgspec import msgpack
from msgspec.structs import replace

from potluck.peer.errors import MissingError, OutpacedError, SilentError, UnreachableError, UsageError
from potluck.peer.network.allreduce import share_out
from potluck.peer.protocol import effects, events, notes
from potluck.peer.protocol.history import History
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.messages import Heartbeat, Located, NotLeading, Presence, Profile, Question, Status
from potluck.peer.protocol.node import Node
from potluck.peer.protocol.pacing import HEARTBEAT_INTERVAL, crowd, failure_timeout
from potluck.peer.protocol.scheduler import Scheduler
from potluck.peer.protocol.signing import MALFORMED, Key, digest
from potluck.peer.protocol.state import Config, NodeState
from potluck.testing import forgery
from potluck.testing.simulator.exchange import Exchange
from potluck.testing.simulator.links import Flow
from potluck.testing.simulator.replica import Checkpoint, Disk, Habits, Replica
from potluck.testing.simulator.world import UNIX_START, World, key_for

_SNAPSHOT_SECONDS = 0.5
_LISTING_SECONDS = 10.0
CALL_BYTES = 450  # each way, beside the message: a stream of its own, encryption, headers and acknowledgements
_REPLAYED_STEPS = 16  # more cost as much as a snapshot


class Machine:
    """It is also its node's Environment. Its name is its address, and two machines can have one identity."""

    def __init__(
        self,
        world: World,
        name: str,
        profile: Profile,
        habits: Habits,
        via: str | None,
        copy_of: "Machine | None" = None,
    ) -> None:
        self.world = world
        self.name = name
        self.profile = profile
        self.habits = habits
        self.key: Key = copy_of.key if copy_of else key_for(name)
        self.id: str = self.key.peer_id
        self.disk: Disk = copy_of.disk.copy() if copy_of else Disk()
        self.via = via
        if not (via or copy_of):
            self.disk = Disk(world.run, Checkpoint(History.starting_with(world.founding), world.founding.record.result))
        self.side = 0  # of a partition
        self.frozen_until = self.clock_error = 0.0
        self.node: Node | None = None
        self.notices: list[notes.Notice] = []
        self.elections = 0
        self.failure: str | None = None
        self._connections: dict[str, Machine] = {}
        self._pending: set[effects.Operation] = set()
        self._callers: dict[events.Request, tuple[Machine, effects.Call]] = {}
        self._forged: History | None = None
        self.exchange = Exchange(self)
        self.sent_bytes = self.received_bytes = 0.0  # of bulk data
        self.control_bytes = [0, 0]  # sent and received
        self.cpu_seconds = 0.0  # in its node
        self.streamed: dict[str, float] = {}
        self.last_streamed = -math.inf
        world.machines[name] = self
        world.names.setdefault(self.id, name)

    # Its life.

    def start(self) -> None:
        self.failure, self.replica = None, Replica(self.id, self.disk, self.habits, self._from_replica)
        self._started_at = UNIX_START + self.world.now + self.clock_error
        self._start_node(reach=True)

    def _start_node(self, *, reach: bool) -> None:
        world = self.world
        process = int(1000 * self._started_at) << 20 | world.random.getrandbits(20)
        config = Config(self.key, process, HEARTBEAT_INTERVAL, None, world.traces)
        self.node = Node(NodeState(config, self, Scheduler(world.now), world.args, self.profile, self.disk.run))
        self._wake_at, self.exchange = math.inf, Exchange(self)
        self.tick()
        self.dispatch(events.Start(reach))
        self.later(0, self._train)
        self.later(_LISTING_SECONDS, self._look_in_dht)

    def kill(self) -> None:
        self.node, self.frozen_until, self._pending = None, 0.0, set()
        for caller, operation in self._callers.values():
            self._send(caller, partial(caller.complete, operation, error=UnreachableError("the connection closed")))
        for other in self.world.machines.values():
            if other._connections.get(self.id) is self:
                del other._connections[self.id]
        self._callers, self._connections = {}, {}

    @property
    def awake(self) -> bool:
        return self.node is not None and self.frozen_until <= self.world.now

    def later(self, seconds: float, job: Callable[[], object]) -> None:
        """A job of the present process, which waits while that is frozen."""
        node = self.node

        def run() -> None:
            if node and self.node is node:
                self.world.at(self.frozen_until, run) if self.frozen_until > self.world.now else job()

        self.world.at(self.world.now + seconds, run)

    def _send(self, receiver: "Machine", job: Callable[[], object]) -> None:
        if receiver.side == self.side:
            receiver.later(0 if receiver is self else self.world.latency(), job)

    def _count_message(self, receiver: "Machine", message: bytes) -> None:
        if receiver is not self:
            self.control_bytes[0] += len(message) + CALL_BYTES
            receiver.control_bytes[1] += len(message) + CALL_BYTES

    def tick(self) -> None:
        if self._wake_at <= self.world.now:
            self._wake_at = math.inf
        self.dispatch(events.Tick(UNIX_START + self.world.now + self.clock_error))

    def _train(self) -> None:
        if speed := self.habits.speed:
            self.replica.compute()
        self.later(self.habits.batch / (speed or 1), self._train)

    def _look_in_dht(self) -> None:
        listed = [
            m
            for m in self.world.running()
            if m.side == self.side and m.disk.run and self._connections and m.profile.dialable
        ]
        present = {m.id: Presence(m.addresses_of(m.id), m.disk.run.version) for m in listed if m.disk.run}
        self._learn({peer: entry.addresses for peer, entry in present.items()})
        self.dispatch(events.Listed(present))
        state = self.node.state if self.node else None
        spacing = crowd(state.swarm_size) ** 2 if state and state.leader != self.id else 1
        self.later(_LISTING_SECONDS * spacing, self._look_in_dht)

    def _from_replica(self, event: events.Event) -> None:
        if isinstance(event, events.Offered) and event.offer.work and self.disk.state:
            self.world.rules.offers.update(self.replica.offers)
            self.world.rules.offered.setdefault(self.disk.state.history.head.id, set()).add(self.id)
        self.later(self.habits.encoding_seconds * isinstance(event, events.Offered), partial(self.dispatch, event))

    def say(self, text: str) -> None:
        self.world.log.append(f"{self.name}: {self.world.with_names(text)}")

    # The driver.

    def dispatch(self, event: events.Event) -> None:
        if not (node := self.node):
            return
        role, began = node.role, time.process_time()
        try:
            due = node.handle(event, self.world.now)
            self.cpu_seconds += time.process_time() - began
        except UsageError as error:
            self.failure = str(error)
            self.say(f"stops: {error}")
            return self.kill()
        self.elections += node.role is not role and node.role.name == "electing"
        for effect in due:
            if self.node is node:
                self._carry_out(effect, node.state)
        if self.node is node and node.wake_at < self._wake_at:
            self._wake_at = node.wake_at
            self.world.at(node.wake_at, partial(self.later, 0, self.tick))

    def complete(
        self, operation: effects.Operation, result: object = None, error: UnreachableError | None = None
    ) -> None:
        if operation in self._pending:
            self._pending.remove(operation)
            if isinstance(result, Status | Located):
                self._learn(result.addresses)
            self.dispatch(events.Completed(operation, result, error))

    def is_pending(self, operation: effects.Operation) -> bool:
        return operation in self._pending

    def _take_answer(self, call: effects.Call, answer: bytes) -> None:
        try:
            decoded = msgpack.decode(answer, type=call.answer_type)
        except MALFORMED as error:
            return self.complete(call, error=UnreachableError(str(error)))
        self.complete(call, decoded)

    def _carry_out(self, effect: effects.Effect, state: NodeState) -> None:
        match effect:
            case effects.Operation():
                self._pending.add(effect)
                self._perform(effect, state)
            case effects.Cancel(operation):
                self._pending.remove(operation)
            case effects.Reply(request, answer) if request in self._callers:
                if self.habits.lies and isinstance(request.question, forgery.QUESTIONS):
                    self._forged = self._forged or forgery.forge(state.history, self.key)
                    answer = forgery.lie(self._forged, request.question, answer)
                elif self.habits.declines and isinstance(request.question, Heartbeat):
                    answer = NotLeading()
                elif self.habits.follows_a_ghost and isinstance(answer, Status):
                    answer = replace(answer, leader=key_for("a ghost").peer_id)
                caller, call = self._callers.pop(request)
                encoded = msgpack.encode(answer)
                self._count_message(caller, encoded)
                self._send(caller, partial(caller._take_answer, call, encoded))
            case effects.Assigned():
                self.exchange.assign(effect, state)
                self.later(0, self.tick)
            case effects.EndExchange(committed):
                self.exchange.end(committed=committed)
            case effects.Connected():
                self.disk.run, history = state.run, self.disk.state.history.copy() if self.disk.state else None
                self.later(0, partial(self.dispatch, events.Begin(state.run, history, self.world.args)))
                self.replica.handle(notes.Resume())
            case effects.Left():
                self.kill()
            case notes.Trace(text):
                self.say(text)
            case notes.Notice():
                self.notices.append(effect)
                if effect.event == "round_failed" and state.leader == self.id:
                    attempts = self.world.rules.attempts
                    attempts[state.history.head.id] = attempts.get(state.history.head.id, 0) + 1
                if effect.text and self.world.traces:
                    self.say(f'says "{effect.text}"')
            case notes.Lost():
                self.kill()
                self._start_node(reach=False)
            case notes.Note():
                self.replica.handle(effect)

    def _perform(self, operation: effects.Operation, state: NodeState) -> None:
        result: object = None
        match operation:
            case effects.Call(peer, question, _, timeout):
                encoded = msgpack.encode(question)

                def ask(other: Machine) -> None:
                    self._count_message(other, encoded)
                    request = events.Request(self.id, msgpack.decode(encoded, type=Question))
                    other._callers[request] = self, operation
                    other.dispatch(request)

                return self.visit(operation, peer, timeout, ask)
            case effects.FetchStep(donor):
                fetch = partial(self._fetch_step, operation)
                return self.visit(operation, donor, state.failure_timeout, fetch, opens_stream=True)
            case effects.LoadSnapshot(donor) if donor:
                fetch = partial(self._fetch_snapshot, operation)
                return self.visit(operation, donor, state.failure_timeout, fetch, opens_stream=True)
            case effects.LoadSnapshot():
                assert self.disk.rollback is not None
                return self.later(0, partial(self._load, operation, self.disk.rollback))
            case effects.Upload() | effects.Reduce() | effects.FetchParts() | effects.Conclude():
                return self.exchange.perform(operation)
            case effects.StoreStep(step):
                self.world.rules.check_commit(state.run, step, state.config.process)
                self.disk.store(step)
                for other in self._connections.values() if self.habits.lies else ():
                    boast = forgery.boast(state)
                    self._send(other, partial(other.dispatch, events.Request(self.id, boast)))
            case effects.SaveManifest(run):
                self.keep(run)
            case effects.CheckReachability():
                result = self.profile
            case effects.FindCheckpoint():
                result = self.disk.rollback is not None and state.run.accepts(self.disk.rollback.history.head)
        self.later(0, partial(self.complete, operation, result))

    def keep(self, run: Run) -> None:
        self.disk.run = self.disk.run.merged(run) if self.disk.run else run

    def visit(
        self,
        operation: effects.Operation,
        peer: str,
        timeout: float | None,
        job: Callable[["Machine"], None],
        *,
        opens_stream: bool = False,
    ) -> None:
        """Has `job` run at the peer, over the newest connection to it, or fails the operation as a transport would."""
        addresses = self.addresses_of(peer)
        other = self if peer == self.id else self._connections.get(peer)
        other = other or (self.world.machines[addresses[0]] if addresses else None)
        if other is None or (other.node is None and other.side == self.side):
            failure = UnreachableError("nothing listens on that port" if other else "no address of it is known")
            return self.later(self.world.latency(), partial(self.complete, operation, error=failure))

        arrived: list[bool] = []

        def give_up() -> None:
            if timeout and not (opens_stream and arrived):  # a stream has its own deadline
                self.complete(operation, error=SilentError(peer, timeout))

        def arrive() -> None:
            arrived.append(True)
            if other is not self and self.node and self._connections.get(peer) is not other:
                for first, second in ((self, other), (other, self)):
                    first._connections[second.id] = second
                    first._learn({second.id: second.addresses_of(second.id)})
            job(other)

        self._send(other, arrive)
        if other is not self and timeout:
            self.later(timeout, give_up)

    def _download(
        self, operation: effects.Operation, donor: "Machine", size: float, then: Callable[[], object]
    ) -> None:
        def is_wanted() -> bool:
            if self.node and (verdict := self.node.state.pursuit.verdict):
                self.later(0, partial(self.complete, operation, error=OutpacedError(verdict)))
                return False
            return self.is_pending(operation)

        def on_end(failure: str | None) -> None:
            error = SilentError(donor.id, timeout) if failure and donor.node else UnreachableError(failure)
            self.later(0, partial(self.complete, operation, error=error) if failure else then)

        is_snapshot = isinstance(operation, effects.LoadSnapshot)
        timeout = failure_timeout(self.world.args.averaging_expiration)
        self.world.links.start(
            Flow(donor, self, max(size, 1), is_wanted, on_end, timeout=timeout, is_snapshot=is_snapshot)
        )

    def _fetch_step(self, operation: effects.FetchStep, donor: "Machine") -> None:
        def take() -> None:
            if step and operation in self._pending:
                self.disk.store(step)
            self.complete(operation, step, None if step else MissingError("it does not have that"))

        step = donor.disk.journal.get(operation.parent.id)
        self._download(operation, donor, step.record.result_bytes if step else 0, take)

    def _fetch_snapshot(self, operation: effects.LoadSnapshot, donor: "Machine") -> None:
        if donor.node and donor.node.state.current and donor.disk.state:
            state = Checkpoint(donor._forged, digest(b"forged")) if donor._forged else donor.disk.state
            load = partial(self._load, operation, state.copy())
            size = self.world.snapshot_bytes
            self.later(_SNAPSHOT_SECONDS, partial(self._download, operation, donor, size, load))
            if size:
                self.later(0, partial(self.dispatch, events.Fetching(state.history.step)))
        else:
            self.later(0, partial(self.complete, operation, error=MissingError("it is not up to date itself")))

    def _load(self, operation: effects.LoadSnapshot, checkpoint: Checkpoint) -> None:
        if not (self.node and operation in self._pending):
            return
        state = self.node.state
        if not state.run.accepts(checkpoint.history.head):
            return self.complete(operation, error=MissingError("its snapshot has been rolled back"))
        if not operation.accepts(checkpoint.history):
            return self.complete(operation, error=MissingError("its snapshot is not what it has claimed"))
        if operation.abandons_branch and not state.rolled_back:
            self.world.rules.check_switch(state.run, state.history, checkpoint.history)
            self.notices.append(notes.Notice("fork", None, True, {}))
        self.replica.load(checkpoint, abandons_branch=operation.abandons_branch)
        self.later(0, partial(self.complete, operation, (checkpoint.history.copy(), [])))

    def _learn(self, addresses: Mapping[str, tuple[str, ...]]) -> None:
        self.disk.book.update({peer: found for peer, found in addresses.items() if found and peer != self.id})

    # The node's Environment.

    def initial_peers(self) -> Mapping[str, Sequence[str]]:
        return {self.world.machines[self.via].id: (self.via,)} if self.via else {}

    def known_peers(self) -> Sequence[str]:
        return list(dict.fromkeys([*self.initial_peers(), *reversed(self.disk.book)]))

    def connected_peers(self) -> Collection[str]:
        return self._connections.keys()

    def addresses_of(self, peer: str) -> tuple[str, ...]:
        if peer == self.id:
            return (self.name,) if self.profile.dialable else ()
        return self.disk.book.get(peer) or tuple(self.initial_peers().get(peer, ()))

    def name_of(self, peer: str) -> str:
        return self.world.names[peer]

    def nickname_of(self, peer: str) -> str | None:
        return None

    def streamed_at(self) -> float:
        return self.last_streamed

    def streamed_with(self, peer: str) -> float:
        return self.streamed.get(peer, -math.inf)

    def downloaded_bytes(self) -> int:
        return int(self.received_bytes)

    def share_out(self, parts: int, bandwidths: tuple[float, ...]) -> list[int]:
        return share_out(parts, bandwidths)

    def part_count(self) -> int:
        return self.world.parts

    def arrived(self, revision: int) -> bytes:
        return self.exchange.arrived() if self.exchange.is_at(revision) else b""

    def fetched(self, revision: int, parts: Sequence[int]) -> int:
        return self.exchange.fetched(parts) if self.exchange.is_at(revision) else 0

    def replay_is_cheaper(self, steps: int) -> bool:
        return steps <= _REPLAYED_STEPS

    def snapshot_is_small(self) -> bool:
        return True
