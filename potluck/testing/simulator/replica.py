"""A stand-in for a peer's main process. Its weights are a hash of the results that it has applied."""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from potluck.peer.protocol import events, notes, spans
from potluck.peer.protocol.history import History, Step, Work
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.messages import SKETCH_SIZE, Fingerprint, Offer
from potluck.peer.protocol.signing import digest
from potluck.peer.protocol.spans import Spans
from potluck.testing.simulator.exchange import Payload

_STEPS_OF_GRACE = {"gradients": 0, "local": 16}
_RESERVE = 3  # positions to keep leased beyond those held
_JOURNAL_STEPS = 32
_numbers = itertools.count(1)

Sample = tuple[int, int]  # a number that no other computation has, and a position


@dataclass
class Checkpoint:
    history: History
    weights: str

    def copy(self) -> "Checkpoint":
        return Checkpoint(self.history.copy(), self.weights)


@dataclass
class Disk:
    """What outlives a kill."""

    run: Run | None = None
    state: Checkpoint | None = None
    journal: dict[str, Step] = field(default_factory=dict)  # by parent
    book: dict[str, tuple[str, ...]] = field(default_factory=dict)
    backups: list[Checkpoint] = field(default_factory=list)  # the last ones are those of branches that were given up
    rollback: Checkpoint | None = None

    def copy(self) -> "Disk":
        return Disk(self.run, self.state and self.state.copy(), dict(self.journal), dict(self.book), list(self.backups))

    def store(self, step: Step) -> None:
        self.journal[step.record.parent] = step
        if len(self.journal) > _JOURNAL_STEPS:
            del self.journal[next(iter(self.journal))]


@dataclass
class Habits:
    """How a machine trains. A script can change these at any time."""

    speed: float = 4.0  # samples a second; at 0 the training loop hangs
    batch: int = 1  # samples
    uplink: float = 1e6  # Mbit/s
    downlink: float = 1e6
    norm: float = 1.0  # of its contributions
    encoding_seconds: float = 0.0
    hangs_reducing: bool = False
    lies: bool = False  # about its history
    declines: bool = False  # to lead, whenever it is elected
    follows_a_ghost: bool = False  # it names a leader that does not exist


class Replica:
    """Keeps the books as the real one does: work is done with only when an adopted record names it."""

    def __init__(self, me: str, disk: Disk, habits: Habits, send: Callable[[events.Event], None]) -> None:
        self._me = me
        self._disk = disk
        self._habits = habits
        self._send = send
        self.unsent: list[Sample] = []
        self.offers: dict[int, list[Sample]] = {}
        self._shunned: deque[Spans] = deque(maxlen=8)
        self._lease: Spans = ()
        self._beats = self._steps_missed = 0
        self._offered = False
        while disk.run and disk.state and (step := disk.journal.get(disk.state.history.head.id)):
            if not disk.run.accepts(step):
                break
            self._apply(step)

    @property
    def _run(self) -> Run:
        assert self._disk.run is not None
        return self._disk.run

    @property
    def _state(self) -> Checkpoint:
        assert self._disk.state is not None
        return self._disk.state

    def _held(self) -> Spans:
        return spans.union(spans.of(position for _, position in self.unsent), *self._shunned)

    def compute(self) -> None:
        if self._disk.state is None or (self._offered and not self._run.rules.overlap):
            return
        head = self._state.history.head.record
        free = spans.first(spans.without(spans.common(self._lease, head.unread), self._held()), self._habits.batch)
        on_their_way = len(self.offers[max(self.offers)]) if self._offered and self.offers else 0
        if free and len(self.unsent) - on_their_way < self._run.target_after(head):
            self.unsent += [(next(_numbers), position) for position in spans.positions(free)]
            self._beats += 1
            self.report()

    def report(self) -> None:
        if state := self._disk.state:
            speed, batch, head = self._habits.speed, self._habits.batch, state.history.head
            need = spans.size(self._held()) + _RESERVE * batch + int(speed) if speed else 0
            figures = len(self.unsent), speed, need, self._beats
            self._send(notes.Progress(head.record.step, head.id, *figures, batch_seconds=batch / speed if speed else 0))

    def handle(self, note: notes.Note) -> None:
        match note:
            case notes.Joined():
                self._lease = note.lease
                return
            case notes.Prepare():
                self._offered = True
                return self._send(events.Offered(note.attempt, self._offer(note.portion), Payload(note.portion)))
            case notes.Resume():
                self._offered = False
                self._beats += 1
            case notes.Reject() if note.number in self.offers:
                self._shunned.append(spans.of(position for _, position in self.unsent))
                self.drop_work()
            case notes.Apply():
                self._apply(self._disk.journal[self._state.history.head.id], note.seen_at)
            case _:
                return
        self.report()

    def _offer(self, portion: float) -> Offer:
        weights, count = self._state.weights, len(self.unsent)
        fingerprint = Fingerprint(weights, tuple(map(float, bytes.fromhex(weights)[:SKETCH_SIZE])), 1.0)
        if not (count and portion):
            return Offer(fingerprint, None)
        self.offers[number := next(_numbers)] = list(self.unsent)
        positions = spans.of(position for _, position in self.unsent)
        return Offer(fingerprint, Work(number, count, count, None, positions, count, self._habits.norm))

    def _apply(self, step: Step, seen_at: float | None = None) -> None:
        state, named = self._state, step.record.works.get(self._me)
        state.history.append(step, seen_at)
        state.weights = digest(f"{state.weights} {step.record.result}".encode())
        if named:
            counted = set(self.offers.get(named.number, self.unsent))
            self.unsent, self._steps_missed = [sample for sample in self.unsent if sample not in counted], 0
        elif self.unsent:
            self._steps_missed += 1
            if self._steps_missed > _STEPS_OF_GRACE[self._run.rules.sync]:
                self.drop_work()
        self.offers, self._offered = {}, False

    def drop_work(self) -> None:
        self.unsent, self.offers, self._steps_missed = [], {}, 0

    def load(self, checkpoint: Checkpoint, *, abandons_branch: bool) -> None:
        if abandons_branch:
            self._disk.backups.append(self._state)
        self._disk.state, self._disk.journal, self._offered = checkpoint.copy(), {}, False
        self.drop_work()
        self.report()
