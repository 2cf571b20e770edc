"""What a node knows, whatever its role."""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Protocol

from potluck.peer.config.arguments import CollaborativeArguments
from potluck.peer.errors import RefusedError, UsageError
from potluck.peer.protocol import notes
from potluck.peer.protocol.history import History, Step
from potluck.peer.protocol.invites import Invite
from potluck.peer.protocol.joiners import Pursuit
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.messages import Profile
from potluck.peer.protocol.pacing import failure_timeout
from potluck.peer.protocol.scheduler import Scheduler
from potluck.peer.protocol.signing import Key, Signed
from potluck.peer.protocol.spans import Spans

_REMINDER_SECONDS = 60


class Environment(Protocol):
    """What a node can look up in its driver's memory. No look-up waits, or changes anything."""

    def initial_peers(self) -> Mapping[str, Sequence[str]]:
        """Those that the user has named, with their addresses."""

    def known_peers(self) -> Sequence[str]:
        """The address book, with those most likely to answer first."""

    def connected_peers(self) -> Collection[str]: ...

    def addresses_of(self, peer: str) -> tuple[str, ...]: ...

    def name_of(self, peer: str) -> str:
        """The name that its work is credited to."""

    def nickname_of(self, peer: str) -> str | None: ...

    def streamed_at(self) -> float:
        """When bulk data last came, from anyone."""

    def streamed_with(self, peer: str) -> float:
        """When bulk data last came from this peer, or was taken by it."""

    def downloaded_bytes(self) -> int:
        """Of results, steps and snapshots, so far."""

    def share_out(self, parts: int, bandwidths: tuple[float, ...]) -> list[int]:
        """How many parts each member should reduce."""

    def part_count(self) -> int:
        """Of the next step."""

    def arrived(self, revision: int) -> bytes:
        """Of each sender's upload to this peer, in 255ths. It is empty until the driver has that revision."""

    def fetched(self, revision: int, parts: Sequence[int]) -> int:
        """Likewise, of these parts of the result."""

    def replay_is_cheaper(self, steps: int) -> bool:
        """Whether fetching so many steps costs less than fetching a snapshot."""

    def snapshot_is_small(self) -> bool: ...


@dataclass(frozen=True)
class Config:
    """What stays the same for as long as a node's process lives."""

    key: Key
    process: int  # tells this process from others with its key. A later one has a higher number
    heartbeat_interval: float
    invite: Invite | None  # all that it knows of its run, until it has the manifest
    trace: bool = False


@dataclass(frozen=True)
class Held:
    """The result of an exchange, which no adopted record names yet."""

    result: str
    parts: Sequence[bytes]
    leader: str

    def is_named_by(self, step: Step) -> bool:
        return (step.record.result, step.record.leader) == (self.result, self.leader)


@dataclass
class NodeState:
    """Only the node writes this. Its driver reads it, to serve state and to pace the DHT."""

    config: Config
    env: Environment
    scheduler: Scheduler
    args: CollaborativeArguments
    profile: Profile
    known_run: Run | None = None
    known_history: History | None = None

    # Set by the node from its events.
    progress: notes.Progress = field(default_factory=notes.Progress)
    ticks: int = 0  # rises while the replica encodes or applies
    needs_state: bool = False  # the replica has lost its weights
    clock_offset: float = 0.0  # from the node's time to Unix time

    # Set by its roles.
    current: bool = False  # at the head of the run as far as it knows: only then does it lead, or serve weights
    leader: str | None = None
    has_committed: bool = False  # has taken part in a step since it started
    took_part_in: str | None = None  # the id of the last step, if it did
    lease: Spans = ()
    due: float | None = None  # when the next step is expected
    held: Held | None = None
    signed: tuple[Step, float] | None = None  # the last step that it has committed as the leader, and when
    announced: Step | None = None  # the last record that it has heard of, which it may not have adopted yet
    pursuit: Pursuit = field(default_factory=Pursuit)
    obstacle: str | None = None  # why no step is being made
    exchange_seconds: float | None = None  # of the last one, until the uplink's meter has taken note

    # Set by the uplink's meter, which also replaces the profile.
    offer_after: float = -math.inf  # the next exchange should wait for a probe until then

    def __post_init__(self) -> None:
        self.me = self.config.key.peer_id
        self.random = Random(self.config.process)
        self.serials = itertools.count(1)  # for all its messages, so that none starts again with a round
        self._reminded: dict[str, float] = {}

    @property
    def now(self) -> float:
        return self.scheduler.now

    @property
    def unix_time(self) -> float:
        return self.now + self.clock_offset

    @property
    def run(self) -> Run:
        assert self.known_run is not None
        return self.known_run

    @property
    def history(self) -> History:
        assert self.known_history is not None
        return self.known_history

    @property
    def failure_timeout(self) -> float:
        return failure_timeout(self.args.averaging_expiration)

    @property
    def swarm_size(self) -> int:
        return len(self.history.head.record.members) if self.known_history else 1

    @property
    def rolled_back(self) -> bool:
        return self.known_history is not None and not self.run.accepts(self.history.head)

    @property
    def at_end(self) -> bool:
        return self.run.ends_by(self.history)

    def open_manifest(self, signed: Signed) -> Run:
        """Refuses one of another run. Only the founder's are parsed, once it is known who that is."""
        run, invite = self.known_run, self.config.invite
        founder, id = (run.signed.key, run.id) if run else (invite.founder, invite.run_id) if invite else (None, None)
        try:
            if founder in (None, signed.key) and (opened := Run.open(signed)).id == (id or opened.id):
                return opened
        except UsageError as error:
            raise RefusedError(str(error)) from None
        raise RefusedError("it sent the manifest of another run")

    def adopt_run(self, run: Run) -> None:
        self.known_run = run
        self.current &= not self.rolled_back

    def address_book(self, peers: Iterable[str]) -> dict[str, tuple[str, ...]]:
        return {peer: self.env.addresses_of(peer) for peer in peers}

    def tell(self, note: notes.Note) -> None:
        self.scheduler.emit(note)

    def trace(self, text: str) -> None:
        if self.config.trace:
            self.tell(notes.Trace(text))

    def notice(self, event: str, text: str | None, *, warning: bool = False, **details: object) -> None:
        self.tell(notes.Notice(event, text, warning, details))

    def waiting(self, text: str) -> None:
        """Says why nothing is happening."""
        self.obstacle = text
        self.remind("waiting", text)

    def remind(self, event: str, text: str) -> None:
        """Gives a warning at most once a minute."""
        self._reminded = {said: at for said, at in self._reminded.items() if self.now - at < _REMINDER_SECONDS}
        if text not in self._reminded:
            self._reminded[text] = self.now
            self.notice(event, text, warning=True)
