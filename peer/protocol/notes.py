"""What a node and its own replica say to each other. In a peer these cross between its two processes."""

import msgspec

from potluck.peer.protocol.signing import Signed
from potluck.peer.protocol.spans import Spans


class Note(msgspec.Struct, frozen=True, tag=True):
    pass


class Progress(Note, frozen=True):
    """Where the replica stands, and what it has computed. Heartbeat explains the fields."""

    step: int = 0
    head: str | None = None
    samples: int = 0
    rate: float = 0.0
    need: int = 0
    beats: int = 0
    gaps: Spans = ()
    prepared: int = 0
    diverged: bool = False
    batch_seconds: float = 0.0


class Working(Note, frozen=True):
    """Encoding or applying has moved on."""


class NeedState(Note, frozen=True):
    """The replica has lost its weights, and cannot rebuild them from its own disk."""


class Joined(Note, frozen=True):
    """This peer stands at the head of the run, and its leader has answered."""

    trainers: int
    lease: Spans
    patience: float | None = None  # as in RoundState


class Prepare(Note, frozen=True):
    """The leader calls for offers."""

    attempt: str
    samples: int  # that the leader counts on
    portion: float = 1.0  # of a contribution, to offer


class Resume(Note, frozen=True):
    """The last offer will not be exchanged."""


class Reject(Note, frozen=True):
    """The leader has left this contribution out."""

    number: int


class Apply(Note, frozen=True):
    """The step after the replica's own is in the journal."""

    sent_bytes: int  # the driver fills in these two
    received_bytes: int
    straggler_seconds: float  # from this peer's offer to the group's closing
    exchange_seconds: float  # from there to the record; both are 0 for a step that is replayed
    seen_at: float | None = None  # Unix time, if this peer saw it being made


class Amended(Note, frozen=True):
    manifest: Signed


class Ended(Note, frozen=True):
    """This peer stands at the run's last step."""


class Notice(Note, frozen=True):
    event: str
    text: str | None
    warning: bool
    details: dict[str, object]


class Trace(Note, frozen=True):
    """One transition of the protocol, for the log at the level debug."""

    text: str


class Lost(Note, frozen=True):
    """The network process or p2pd has failed, and both should be replaced."""

    cause: str
    relay: str | None = None  # they have asked for it, since p2pd takes a relay only when it starts
