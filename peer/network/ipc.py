"""What a peer's main process and its network process say to each other. Bulk data goes through files."""

from typing import Literal

import msgspec

from potluck.peer.protocol import notes
from potluck.peer.protocol.history import SavedHistory
from potluck.peer.protocol.messages import Metrics, Offer, Profile, Roster
from potluck.peer.protocol.notes import Note
from potluck.peer.protocol.signing import Signed
from potluck.peer.protocol.summary import Summary

HEADER_BYTES = 8
Purpose = Literal["join", "rejoin", "change", "status", "probe"]


class Start(Note, frozen=True):
    """Listen, and reach the initial peers."""

    peer_settings: dict[str, object]
    collab_settings: dict[str, object]
    profile: Profile
    heartbeat: float
    invite: str | None
    manifest: Signed | None
    purpose: Purpose = "join"
    relay: str | None = None  # the multiaddr of the relay to be dialled through
    trace: bool = False  # whether to send a notes.Trace for every transition


class Begin(Note, frozen=True):
    """The replica is built: bring it up to date, and take part in rounds."""

    manifest: Signed
    invite: str | None
    history: SavedHistory | None
    collab_settings: dict[str, object]  # now with those inherited from the founder


class Offered(Note, frozen=True):
    attempt: str
    offer: Offer
    path: str | None = None  # of the spool that holds the offered work
    places: tuple[tuple[int, int], ...] = ()


class SnapshotSaved(Note, frozen=True):
    step: int


class Loaded(Note, frozen=True):
    failure: str | None = None


class Publish(Note, frozen=True):
    metrics: Metrics
    lifetime: float


class GatherMetrics(Note, frozen=True):
    pass


class Deliver(Note, frozen=True):
    manifest: Signed
    peers: list[str]


class Summarised(Note, frozen=True):
    """From the main process for a caller, and to the main process of `potluck status`."""

    summary: Summary


class Leave(Note, frozen=True):
    linger: float


ToNetwork = (
    Start
    | Begin
    | notes.Progress
    | notes.Working
    | Offered
    | SnapshotSaved
    | Loaded
    | notes.NeedState
    | Publish
    | GatherMetrics
    | Deliver
    | Summarised
    | Leave
)


class Alive(Note, frozen=True):
    """The network process and p2pd both answer."""


class Probe(msgspec.Struct, frozen=True):
    address: str
    failure: str | None = None
    refused: bool = False
    seconds: float = 0.0
    clock_offset: float = 0.0
    dials_back: bool = False
    relays: bool = False


class Probed(Note, frozen=True):
    addresses: list[str]
    probes: list[Probe]


class Surveyed(Note, frozen=True):
    manifest: Signed
    steps: dict[str, int]  # of the peers that answered
    trainers: int = 0  # that are present
    clock_offset: float = 0.0  # by which this machine's clock is ahead of theirs


class Delivered(Note, frozen=True):
    peers: list[str]  # that have taken it, and are still members


class Connected(Note, frozen=True):
    maddrs: list[str]
    entrances: list[str]  # where newcomers should go: here, or to those that this peer depends on
    profile: Profile
    manifest: Signed | None  # the newest known; None for a peer that is founding


class Load(Note, frozen=True):
    """A snapshot has been downloaded."""

    abandons_branch: bool


class SaveSnapshot(Note, frozen=True):
    pass


class KeepSteps(Note, frozen=True):
    """Other peers are fetching a snapshot, and will need the steps after it."""

    after: int | None


class Downloading(Note, frozen=True):
    what: str
    done: int
    total: int


class Gathered(Note, frozen=True):
    metrics: dict[str, Metrics]
    roster: Roster | None  # None if no leader answers
    for_caller: bool = False
    waiting: str | None = None  # why no step is being made, if this peer knows of a reason


class Failed(Note, frozen=True):
    text: str
    usage: bool = False


ToMain = (
    Alive
    | notes.Lost
    | Probed
    | Summarised
    | Surveyed
    | Delivered
    | notes.Reject
    | Connected
    | notes.Joined
    | notes.Ended
    | notes.Prepare
    | notes.Resume
    | notes.Apply
    | Load
    | SaveSnapshot
    | KeepSteps
    | notes.Amended
    | notes.Notice
    | notes.Trace
    | Downloading
    | Gathered
    | Failed
)


def frame(note: Note) -> bytearray:
    data = bytearray(HEADER_BYTES)
    msgspec.msgpack.Encoder().encode_into(note, data, HEADER_BYTES)
    data[:HEADER_BYTES] = (len(data) - HEADER_BYTES).to_bytes(HEADER_BYTES, "little")
    return data
