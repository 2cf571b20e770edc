"""What peers say to each other. Decoding into these types is the first check on all that is received."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct

from potluck.peer.config.arguments import NAME
from potluck.peer.protocol.assignments import Assignment, Measured, Outcome
from potluck.peer.protocol.history import MOST_PROOFS, Amount, Count, Finite, Hash, PeerId, Proof, Text, Work
from potluck.peer.protocol.invites import Pass
from potluck.peer.protocol.manifest import FileName, Version
from potluck.peer.protocol.signing import Signed
from potluck.peer.protocol.spans import Spans

SKETCH_SIZE = 16
MOST_LISTED = 16
MOST_PADDING = 200_000  # bytes, which fit in the first window of a libp2p stream

Phase = Literal["collecting", "preparing", "exchanging"]
Nickname = Annotated[str, Meta(pattern=rf"^{NAME}\Z")]
Addresses = Annotated[tuple[Text, ...], Meta(max_length=16)]
AddressBook = Annotated[dict[PeerId, Addresses], Meta(max_length=1024)]


class Message(Struct, frozen=True, tag=True, array_like=True, omit_defaults=True):
    """Each kind spells out its tag, so that renaming the class changes no byte."""


class Greeting(Struct, frozen=True):
    """What can be read of a Hello in any version of the protocol."""

    protocol: int
    version: Text
    refusal: Text | None = None


class Hello(Struct, frozen=True):
    """The greeting that each side sends before anything else, and the answer to it."""

    protocol: int
    version: Text
    refusal: Text | None = None
    revoked_in: Signed | None = None  # the manifest, as the founder's own word for that refusal
    time: Finite | None = None
    run: Hash | None = None
    ticket: Pass | None = None
    addresses: Addresses = ()
    nickname: Nickname | None = None


class Profile(Struct, frozen=True, array_like=True):
    trains: bool
    dialable: bool
    assists: bool
    bandwidth: Annotated[float, Meta(ge=0, le=1e7)] | None  # None until it has been measured
    relayed: bool = False  # dialable only through a relay
    relays: bool = False  # and takes no part in rounds


class Fingerprint(Struct, frozen=True):
    """Enough about a replica's weights to tell whether, and roughly how far, it differs from another."""

    digest: Hash
    sketch: Annotated[tuple[Finite, ...], Meta(min_length=SKETCH_SIZE, max_length=SKETCH_SIZE)]
    norm: Finite


class Offer(Struct, frozen=True, array_like=True):
    weights: Fingerprint
    work: Work | None
    proof: Proof | None = None


class Eviction(Struct, frozen=True, array_like=True):
    """A process's signed word that a later one with the same key must stop."""

    process: Count
    signature: Annotated[bytes, Meta(max_length=1024)]


class Twins(Struct, frozen=True, array_like=True):
    """What a peer knows of two processes with one identity. twins.py explains it."""

    newest: Count = 0  # of the last two that it has heard under the receiver's id
    evicted: Eviction | None = None  # by one of those
    evicts: Eviction | None = None  # by the sender, of its own twin


class Heartbeat(Message, frozen=True, tag="Heartbeat"):
    """All that the leader needs to know of a member. Each one replaces the last, so none has to arrive."""

    serial: Count
    step: Count
    parent: Hash
    profile: Profile
    hold: Annotated[float, Meta(ge=0, le=60)]  # how long the leader may keep the answer back, if it has no news
    process: Count = 0  # tells two processes with one identity apart
    ready: bool = False  # its replica has applied `parent`
    samples: Count = 0  # that it would offer if asked now
    beats: Count = 0  # rises whenever its training loop shows life
    ticks: Count = 0  # rises while it encodes or applies
    prepared: Count = 0  # the samples in a contribution that it has kept from an earlier attempt
    rate: Amount = 0.0
    batch_seconds: Amount = 0.0
    probing: bool = False  # its offer waits until it has measured its uplink
    need: Annotated[int, Meta(ge=0, le=2**41)] = 0  # the least lease that keeps it busy
    lease: Spans = ()
    gaps: Spans = ()  # positions at which it has found no sample
    trainers: Count = 0
    attempt: Text = ""
    phase: Phase | None = None
    offer: Offer | None = None
    revision: Count = 0  # of its assignment, which the next four are about
    arrived: Annotated[bytes, Meta(max_length=1024)] = b""  # at a reducer: of each contribution, in 255ths
    fetched: Annotated[bytes, Meta(max_length=256)] = b""  # at the leader: of each stripe of the result, likewise
    measured: Measured | None = None
    outcome: Outcome | None = None
    is_new: bool = False  # it does not come straight from the last round of this leader
    leaving: bool = False
    diverged: bool = False
    twins: Twins | None = None


class RoundState(Message, frozen=True, tag="RoundState"):
    """The state of the round, as its leader tells it to one member."""

    serial: Count
    attempt: Text
    phase: Phase
    lease: Spans
    seconds_left: Amount | None
    trainers: Count
    active_trainers: Count = 0  # trainers that have called lately
    rejected: Count = 0  # the number of a contribution of this member's that was left out
    counted: Count = 0  # the samples of this member's that the call for offers rests on
    patience: Amount | None = None  # seconds for which an offer of gradients may wait for a batch under way
    portion: Annotated[float, Meta(ge=0, le=1)] = 1.0  # of a contribution, that this member is to offer
    assignment: Assignment | None = None  # unless the member has it already
    repair_from: PeerId | None = None
    last_failure: Text | None = None
    waiting: Text | None = None  # why the round cannot go on, if more than computing is missing
    process: Count = 0  # the leader's. Serials rise only within one
    twins: Twins | None = None


class Committed(Message, frozen=True, tag="Committed"):
    record: bytes | None  # as heralds.py packs it. In a large swarm the member asks its herald


class NotLeading(Message, frozen=True, tag="NotLeading"):
    pass


class NoPlace(Message, frozen=True, tag="NoPlace"):
    pass


Verdict = RoundState | Committed | NotLeading | NoPlace


class Status(Message, frozen=True, tag="Status"):
    """Where a peer stands. It asks for another's by sending its own."""

    profile: Profile
    step: Count = 0
    head: Hash | None = None
    current: bool = False  # not busy catching up, nor leaving
    leader: PeerId | None = None
    version: Version = (0, "")
    epoch: Count = 0
    addresses: AddressBook = {}
    process: Count = 0
    twins: Twins | None = None


class Ping(Message, frozen=True, tag="Ping"):
    """Is answered with a number that changes when the peer restarts."""


class Padding(Message, frozen=True, tag="Padding"):
    """Measures the caller's uplink. It is answered with the time of its arrival, by the receiver's clock."""

    data: Annotated[bytes, Meta(max_length=MOST_PADDING)]


class CatchUpProgress(Message, frozen=True, tag="CatchUpProgress"):
    """Tells a leader how far the caller has come in catching up."""

    step: Count


class RunPace(Struct, frozen=True):
    """The answer to that, unless the leader would wait: what a peer must fetch to keep up."""

    step: Count
    step_bytes: Count
    step_seconds: Amount


class AskRecord(Message, frozen=True, tag="AskRecord"):
    """Is answered with the packed record that follows this step, as soon as the receiver has it."""

    parent: Hash


class AskAddresses(Message, frozen=True, tag="AskAddresses"):
    peers: Annotated[tuple[PeerId, ...], Meta(max_length=256)]


class Located(Struct, frozen=True):
    addresses: AddressBook


class AskRoster(Message, frozen=True, tag="AskRoster"):
    pass


class AskSummary(Message, frozen=True, tag="AskSummary"):
    pass


class DialBack(Message, frozen=True, tag="DialBack"):
    """Asks whether the addresses in the caller's greeting can be dialled."""


class AskManifest(Message, frozen=True, tag="AskManifest"):
    pass


class AskId(Message, frozen=True, tag="AskId"):
    step: Count


class AskEvidence(Message, frozen=True, tag="AskEvidence"):
    shared: Count
    trainers: Annotated[tuple[PeerId, ...], Meta(max_length=MOST_PROOFS)]  # on the caller's side


class AskSnapshots(Message, frozen=True, tag="AskSnapshots"):
    pass


class Announce(Message, frozen=True, tag="Announce"):
    manifest: Signed


Question = (
    Heartbeat
    | Status
    | Ping
    | Padding
    | CatchUpProgress
    | AskRecord
    | AskAddresses
    | DialBack
    | AskManifest
    | AskId
    | AskEvidence
    | Announce
    | AskRoster
    | AskSummary
    | AskSnapshots
)


class WantFile(Message, frozen=True, tag="WantFile"):
    name: FileName


class WantSnapshot(Message, frozen=True, tag="WantSnapshot"):
    """Asks a donor to pin its snapshot of a step from `first` to `last`, and for the listing of that."""

    first: Count = 0
    last: Count | None = None

    def fits(self, step: int) -> bool:
        return self.first <= step and (self.last is None or step <= self.last)


class WantShard(Message, frozen=True, tag="WantShard"):
    """A range of the bytes of one shard, in the pinned snapshot of the step `id`."""

    id: Hash
    hash: Hash
    start: Count
    stop: Count


class WantStep(Message, frozen=True, tag="WantStep"):
    step: Count
    parent: Hash


class WantParts(Message, frozen=True, tag="WantParts"):
    """Parts of the result of an exchange, each as soon as the receiver has it."""

    attempt: Text
    revision: Count
    parts: Annotated[tuple[Count, ...], Meta(max_length=2**16)]
    rank: Count | None  # the caller's among the senders, so that it is not sent its own contribution


Want = WantFile | WantSnapshot | WantShard | WantStep | WantParts


class Parcel(Struct, frozen=True):
    """The first message of a download. While it is pending, another comes every second."""

    size: Count = 0
    state: Literal["follows", "pending", "missing"] = "follows"


class Snapshots(Struct, frozen=True):
    """What a donor can offer."""

    step: Count  # its head
    held: Annotated[list[Count], Meta(max_length=MOST_LISTED)]  # the steps of those that it has, or is writing
    next: Count | None  # a step at which it would write one, far enough ahead for other donors to do the same
    first_step: Count  # in its journal
    others: Annotated[dict[PeerId, Addresses], Meta(max_length=MOST_LISTED)]  # who may be donors too


class Presence(Struct, frozen=True):
    """A peer's entry in the DHT."""

    dht_key: ClassVar[str] = "presence"

    addresses: Addresses
    version: Version


class Metrics(Struct, frozen=True):
    """What a trainer publishes about itself in the DHT."""

    dht_key: ClassVar[str] = "metrics"

    step: Count
    loss: Finite | None
    samples_per_second: Amount
    samples: Count  # that have entered steps since it started
    device: Text
    waiting: Annotated[float, Meta(ge=0, le=1)] = 0.0  # the share of its time in which it did not compute


class RosterEntry(Struct, frozen=True, array_like=True):
    """A peer that is in touch with the leader now."""

    name: Text | None
    nickname: Text | None
    profile: Profile
    rate: Amount
    samples: Count  # towards the next step
    diverged: bool = False


Roster = Annotated[dict[PeerId, RosterEntry], Meta(max_length=1024)]
