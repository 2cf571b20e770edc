"""What a node asks of its driver. Its notes to the replica, in notes.py, are effects too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from potluck.peer.protocol.assignments import Assignment
from potluck.peer.protocol.events import Request
from potluck.peer.protocol.history import History, Step
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.messages import Question
from potluck.peer.protocol.notes import Note


class Operation:
    """An effect that takes time. It comes back as one Completed event, unless it is cancelled first."""


@dataclass(eq=False)
class Call(Operation):
    """Asks a peer, which may be this one. The result is its answer."""

    peer: str
    question: Question
    answer_type: Any
    timeout: float


@dataclass(eq=False)
class CheckReachability(Operation):
    """Has `peer` dial us back. The result is our Profile, as it has turned out to be."""

    peer: str


@dataclass(eq=False)
class FetchFiles(Operation):
    """Downloads those of the run's files that this peer lacks."""

    run: Run
    donor: str


@dataclass(eq=False)
class SaveManifest(Operation):
    run: Run


@dataclass(frozen=True)
class Assigned:
    """A revision of an exchange begins. The next four operations belong to it, but an upload can outlast it."""

    attempt: str
    assignment: Assignment
    senders: Sequence[str]  # the ids of the assignment's
    reduces: Sequence[int]  # the parts that this peer does
    parts: Sequence[bytes] | None  # of its contribution


@dataclass(eq=False)
class Upload(Operation):
    """Sends these parts of this peer's contribution, and ends when the reducer has them all."""

    reducer: str
    parts: Sequence[int]


class Reduce(Operation):
    """Merges this peer's parts as they arrive. The result is what it has Measured, or the Outcome of a bad sender."""


@dataclass(eq=False)
class FetchParts(Operation):
    """Downloads and checks those of these parts of the result that are missing, unless the source falls silent."""

    source: str
    parts: Sequence[int]
    timeout: float


class Conclude(Operation):
    """All parts are there. The result is an Outcome, and the parts."""


@dataclass(eq=False)
class StoreStep(Operation):
    """Puts a step into the journal, with the parts that an exchange has given."""

    step: Step
    parts: Sequence[bytes]


@dataclass(eq=False)
class FetchStep(Operation):
    """Downloads the step after `parent` into the journal. The result is the checked Step."""

    donor: str
    parent: Step


@dataclass(eq=False)
class Prefetch(Operation):
    """Downloads weights for a replica that is not built yet. A later LoadSnapshot goes on from what has come."""

    donor: str


class FindCheckpoint(Operation):
    """The result says whether `potluck rollback` has left its checkpoint with this peer."""


@dataclass(eq=False)
class LoadSnapshot(Operation):
    """Replaces the replica's state with a donor's or, without one, with the checkpoint of a rollback.

    The result is its History, and the Steps after it that have come into the journal meanwhile.
    """

    donor: str | None
    abandons_branch: bool
    repair: bool
    least_step: int  # that the snapshot should have, if the donor can write one
    accepts: Callable[[History], bool]  # is asked before any weights are fetched


class DiscardDownload(Operation):
    """Deletes what an earlier state transfer has left."""


@dataclass(frozen=True)
class Cancel:
    operation: Operation


@dataclass(frozen=True)
class Reply:
    request: Request
    answer: object


@dataclass(frozen=True)
class EndExchange:
    """The attempt is over. A result that a record names is served on, since others may still be fetching it."""

    committed: bool


class Connected:
    """The node has reached its swarm, or is the first of one, and waits for Begin."""


class Left:
    """The node has said goodbye, and its process can end."""


Effect = Operation | Cancel | Reply | Assigned | EndExchange | Connected | Left | Note
