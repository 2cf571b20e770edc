"""What can happen to a node. Its replica's notes, in notes.py, are events too."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from potluck.peer.config.arguments import CollaborativeArguments
from potluck.peer.errors import DamagedError, UnreachableError
from potluck.peer.protocol import notes
from potluck.peer.protocol.history import History
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.messages import Offer, Presence, Question


@dataclass(frozen=True)
class Start:
    """The transport is up. A peer that has only replaced its network process need not `reach` the swarm again."""

    reach: bool


@dataclass(frozen=True)
class Begin:
    """The replica is built, and holds `history` if it has any state."""

    run: Run
    history: History | None
    args: CollaborativeArguments


@dataclass(frozen=True)
class Tick:
    """Time has passed. Deadlines never use `unix_time`: it only dates steps."""

    unix_time: float


@dataclass(frozen=True, eq=False)
class Request:
    """A peer asks something, and gets exactly one Reply."""

    peer: str
    question: Question


@dataclass(frozen=True)
class Completed:
    """An operation that the node asked for has ended, with its result or with another peer's fault."""

    operation: object
    result: Any = None
    error: UnreachableError | DamagedError | None = None


@dataclass(frozen=True)
class Offered:
    """The replica has prepared its contribution. The node hands `parts` on without reading them."""

    attempt: str
    offer: Offer
    parts: Sequence[bytes]


@dataclass(frozen=True)
class Listed:
    """These peers have announced themselves in the DHT."""

    present: Mapping[str, Presence]


@dataclass(frozen=True)
class Fetching:
    """A state transfer has all the steps up to this one."""

    step: int


@dataclass(frozen=True)
class Leave:
    """The peer is stopping, and may stay for `linger` seconds for those that need it."""

    linger: float


Event = (
    Start
    | Begin
    | Tick
    | Request
    | Completed
    | Offered
    | Listed
    | Fetching
    | Leave
    | notes.Progress
    | notes.Working
    | notes.NeedState
)
