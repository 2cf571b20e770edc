"""What all roles have in common, and the ways in which one can end."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from potluck.peer.errors import DamagedError, UnreachableError
from potluck.peer.protocol import notes, spans
from potluck.peer.protocol.discovery import Discovery
from potluck.peer.protocol.effects import Call
from potluck.peer.protocol.events import Event
from potluck.peer.protocol.forks import Claim
from potluck.peer.protocol.history import RECENT_RECORDS, Step
from potluck.peer.protocol.messages import CatchUpProgress, RunPace, Status
from potluck.peer.protocol.pacing import HEARTBEAT_INTERVAL, short_delay
from potluck.peer.protocol.scheduler import Procedure
from potluck.peer.protocol.state import NodeState


@dataclass(frozen=True)
class Elect:
    """Nobody is known to lead the next round."""

    why: str
    pause: float = 0.0


@dataclass(frozen=True)
class Follow:
    """This peer, which may be the node itself, leads the next round."""

    why: str
    leader: str


@dataclass(frozen=True)
class Sync:
    """The node needs another's state. Without a donor, that is the checkpoint of a rollback in its own folder."""

    why: str
    donor: str | None
    leader: str | None = None  # that the donor follows
    claim: Claim | None = None  # the donor's, if that is why
    abandons_branch: bool = False
    repair: bool = False


Transition = Elect | Follow | Sync


class Role:
    """One stay of a node in one role. It may let another peer's fault escape, which is then held against `donor`."""

    name: str
    donor: str | None = None
    in_exchange = False  # others may be counting on its parts

    def __init__(self, state: NodeState, discovery: Discovery) -> None:
        self.state = state
        self.scheduler = state.scheduler
        self.discovery = discovery
        self.fetched_through: int | None = None  # the step before the one that it is fetching

    def __str__(self) -> str:
        return self.name

    def run(self) -> Procedure[Transition]:
        raise NotImplementedError

    def handle(self, event: Event) -> None:
        """Takes an event that concerns only some roles."""

    def reason_to_resync(self) -> str | None:
        state = self.state
        if state.rolled_back:
            return "the run is rolled back"
        if state.needs_state:
            return "its replica has lost its weights"
        return f"{claim.peer} has the better history" if (claim := self.discovery.forks.winner) else None

    def best_donor(self, statuses: dict[str, Status]) -> str | None:
        state, failures, initial = self.state, self.discovery.failures, self.state.env.initial_peers()
        able = [peer for peer, s in statuses.items() if s.current and s.epoch == state.run.epoch and peer != state.me]
        # An initial peer is the only one that the user has vouched for.
        return max(able, key=lambda p: (-failures.failed_downloads(p), p in initial, statuses[p].step), default=None)

    def append(self, step: Step, *, seen_made: bool = False, waits: tuple[float, float] = (0, 0)) -> Procedure[None]:
        """Moves the history on by a step that is in the journal, and has the replica apply it."""
        state = self.state
        if not state.run.accepts(step):
            raise DamagedError(f"step {step.record.step} has been rolled back")
        seen_at = state.unix_time if seen_made else None
        state.history.append(step, seen_at)
        self.discovery.failures.forget_refusals()
        state.held = state.obstacle = None
        state.lease = spans.common(state.lease, step.record.unread)
        state.tell(notes.Apply(0, 0, *waits, seen_at))

        def keeping_up() -> bool:
            return state.needs_state or state.history.step - state.progress.step < RECENT_RECORDS

        if not keeping_up():  # the training loop has stopped calling us, and the journal must not fill the disk
            state.trace("waits for its replica")
            state.current = False
            state.leader = self.fetched_through = None  # nor may anyone wait for us
            yield from self.scheduler.until(keeping_up)

    @contextlib.contextmanager
    def in_sight_of(self, leader: str) -> Iterator[None]:
        """Meanwhile tells the leader how far we have come in catching up. It may wait for us, or tell us its pace."""
        state = self.state

        def tell(step: int) -> Procedure[None]:
            with contextlib.suppress(UnreachableError):
                pace = yield Call(leader, CatchUpProgress(step), RunPace | None, state.args.averaging_timeout)
                state.pursuit.hear(pace, self.fetched_through or step)
                self.scheduler.notify()

        def keep_telling() -> Procedure[None]:
            while True:
                before, began = state.env.downloaded_bytes(), state.now
                try:
                    yield from self.scheduler.sleep(HEARTBEAT_INTERVAL / 2 + short_delay(state.swarm_size))
                finally:
                    state.pursuit.count(state.env.downloaded_bytes() - before, state.now - began)
                if self.fetched_through is not None:
                    self.scheduler.spawn(tell(self.fetched_through))  # its answer queues behind the download

        telling = self.scheduler.spawn(keep_telling())
        try:
            yield
        finally:
            self.scheduler.cancel(telling)
