"""Step records, and the chain that they form."""

import struct
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from statistics import median_high
from typing import Annotated, ClassVar, Literal, Self

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from potluck.peer.config.arguments import MAX_COUNT
from potluck.peer.errors import DamagedError
from potluck.peer.protocol.layouts import Layout
from potluck.peer.protocol.signing import Key, Signed, digest, peer_id_of, verify
from potluck.peer.protocol.spans import Spans

Count = Annotated[int, Meta(ge=0, le=2**62)]
Amount = Annotated[float, Meta(ge=0, le=1e30)]  # bounds also keep NaN and infinity out
Finite = Annotated[float, Meta(ge=-1e300, le=1e300)]
Fraction = Annotated[float, Meta(ge=1e-60, le=1)]
Hash = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
PeerId = Annotated[str, Meta(pattern=r"^[1-9A-HJ-NP-Za-km-z]{32,64}\Z")]

Text = Annotated[str, Meta(max_length=400)]

RECENT_RECORDS = 64
_ID_BYTES = 32
MOST_PROOFS = 2048
_MARK = struct.Struct("<Qd")  # a step's total_samples and time
_SPEEDS_KEPT = 5


class Work(Struct, frozen=True, omit_defaults=True):
    """What one contribution holds. Its number is never used twice by its peer."""

    number: Count
    samples: Annotated[int, Meta(ge=1, le=2**48)]
    weight: Annotated[float, Meta(gt=0, le=1e30)]
    loss: Finite | None
    positions: Spans
    batches: Annotated[int, Meta(ge=1, le=2**48)]
    norm: Amount  # of the contribution as it is sent
    carried: Amount = 1.0  # how many times larger error feedback has made it


class Proof(Struct, frozen=True, array_like=True):
    """A trainer's own word that it worked on top of a step. A leader cannot invent its members."""

    step: Count
    parent: Hash
    key: Annotated[bytes, Meta(max_length=2048)]
    signature: Annotated[bytes, Meta(max_length=2048)]
    # Protocol 1 had neither. They keep a proof from being shown for a branch that its trainer has left.
    epoch: Count = 0
    time: Count = 0  # Unix milliseconds, by the trainer's clock

    @classmethod
    def by(cls, key: Key, step: int, parent: str, epoch: int = 0, time: int = 0) -> Self:
        unsigned = cls(step, parent, key.public, b"", epoch, time)
        return replace(unsigned, signature=key.sign("work", unsigned._statement))

    def is_by(self, peer: str) -> bool:
        return peer_id_of(self.key) == peer and verify(self.key, "work", self._statement, self.signature)

    @property
    def _statement(self) -> bytes:
        return f"{self.step} {self.parent}{f' {self.epoch} {self.time}' if self.epoch or self.time else ''}".encode()


class Outlier(Struct, frozen=True):
    """How a contribution that is far larger than the others enters a step."""

    scale: Fraction = 1.0  # the factor on its values
    trust: Fraction = 1.0  # the factor on its weight


# What keeps a member from being on time. `batch` is a batch too long to be waited for, and `device` a late offer.
Cause = Literal["batch", "device", "uplink", "downlink", "reducing", "silence"]


class Delay(Struct, frozen=True, array_like=True):
    """A member was later than the others can be expected to wait."""

    cause: Cause
    steps: Count = 1  # in a row


class Limit(Struct, frozen=True, array_like=True):
    """The longest wait of a step for one member, from when half of the others were done."""

    peer: PeerId
    cause: Cause
    seconds: Amount


class Member(Struct, frozen=True, omit_defaults=True):
    peer: PeerId
    trains: bool
    dialable: bool
    work: Work | None = None
    rate: Amount = 0.0  # samples a second
    share: Amount = 0.0  # of the all-reduce
    lease: Spans = ()  # the positions that it alone may read next
    delay: Delay | None = None
    portion: Fraction = (
        1.0  # of a contribution, that its uplink carries in time. Gradients are sent whole or not at all
    )
    demoted: bool = False  # claims to be dialable, but failed another member as a reducer
    proof: Proof | None = None
    name: Text | None = None  # on its invite
    outlier: Outlier | None = None
    agreement: Finite | None = None  # its mean cosine with the other ordinary contributions, if the reducers took it
    bandwidth: Amount = 0.0  # its uplink in Mbit/s, as it has stated or measured it; 0 if that is unknown


class Offence(Struct, frozen=True):
    name: Text | None
    reason: Text


class Plan(Struct, frozen=True):
    """What a leader has chosen for the next step."""

    samples: Annotated[int, Meta(ge=1, le=MAX_COUNT)]
    seconds: Amount = 0.0  # that it should take
    layout: Layout | None = None


class Record(Struct, frozen=True, dict=True):
    """One step, as its leader signs it: whose work is in it, and the hash of the result that all apply."""

    purpose: ClassVar[str] = "record"

    step: Count
    parent: Hash
    leader: PeerId
    members: Annotated[tuple[Member, ...], Meta(max_length=1024)]
    result: Hash
    lr_factor: Amount  # recorded, so that a step replays the same after the schedule is amended
    total_samples: Count
    unread: Spans
    epoch: Count = field(default=0, name="era")  # the `order` of the last rollback before it
    offences: dict[PeerId, Offence] = {}
    barred: dict[PeerId, Count] = {}
    seconds: Amount = 0.0  # that the round took, by its leader's clock
    # Protocol 1 had none of these.
    norm: Amount | None = None  # of the result, so that all clip it alike, and in one pass
    parent_digest: Hash | None = None  # of the weights that most members held before this step
    data: Count = 0  # the changes of data before it
    time: Amount = 0.0  # Unix time, by its leader's clock
    plan: Plan | None = None
    gain: Amount | None = None  # on the result of a sparse run
    offer_seconds: Amount = 0.0  # from the last call for offers until the group was closed
    exchange_seconds: Amount = 0.0  # from then on
    joiners: Count = 0  # peers that were catching up meanwhile
    result_bytes: Count = 0
    limit: Limit | None = None
    successor: PeerId | None = None  # is to lead the next round, in place of the leader

    @property
    def next_leader(self) -> str:
        return self.successor or self.leader

    @property
    def layout(self) -> Layout | None:
        """The one planned for the next step."""
        return self.plan.layout if self.plan else None

    @cached_property
    def works(self) -> dict[str, Work]:
        return {member.peer: member.work for member in self.members if member.work}

    @cached_property
    def samples(self) -> int:
        return sum(work.samples for work in self.works.values())

    @property
    def next_samples(self) -> int:
        """Those planned for the next step, or without a plan as many as in this one."""
        return self.plan.samples if self.plan else max(self.samples, 1)

    @property
    def loss(self) -> float | None:
        scored = [(work.weight, work.loss) for work in self.works.values() if work.loss is not None]
        return sum(weight * loss for weight, loss in scored) / sum(weight for weight, _ in scored) if scored else None

    @cached_property
    def places(self) -> dict[str, int]:
        return {member.peer: place for place, member in enumerate(self.members)}

    def member(self, peer: str) -> Member | None:
        return self.members[self.places[peer]] if peer in self.places else None


@dataclass(frozen=True)
class Step:
    """A record whose signature has been checked."""

    id: str
    record: Record
    signed: Signed

    def __hash__(self) -> int:
        return hash(self.id)

    @classmethod
    @lru_cache(maxsize=RECENT_RECORDS)  # a peer meets a record several times, and that of a large swarm is long
    def open(cls, signed: Signed) -> Self:
        record = signed.open(Record)
        if peer_id_of(signed.key) != record.leader:
            raise DamagedError(f"the record of step {record.step} is not signed by its leader")
        return cls(digest(signed.payload.encode()), record, signed)


class SavedHistory(Struct, frozen=True):
    ids: bytes
    recent: tuple[Signed, ...]
    last_worked: dict[PeerId, Proof]
    credit: dict[str, Count]
    # Format 1 had neither.
    marks: bytes = b""
    speeds: dict[PeerId, Annotated[tuple[Amount, ...], Meta(min_length=1, max_length=_SPEEDS_KEPT)]] = {}


class Evidence(Struct, frozen=True):
    """What a peer shows for its side of a fork."""

    head: Hash
    total_samples: Count
    proofs: Annotated[dict[PeerId, Proof], Meta(max_length=MOST_PROOFS)]
    next: Signed | None  # the record after the last shared step
    believes: Count = 0  # the most samples that it finds possible on the caller's side


class History:
    """A hash chain of steps: the id, samples and time of each since the founding, and the records of the latest ones.

    It also keeps each trainer's last step and its speed. Only a record that follows the head can be appended.
    """

    def __init__(self, saved: SavedHistory, recent: Iterable[Step]) -> None:
        self._ids = bytearray(saved.ids)
        self._marks = bytearray(saved.marks)
        self._recent = deque(recent, maxlen=RECENT_RECORDS)
        self._last_worked = dict(saved.last_worked)  # in the order of their steps
        self._speeds = dict(saved.speeds)  # samples a second, in each one's last few steps
        self.credit = Counter(saved.credit)  # samples, by the name on the invite

    @classmethod
    def starting_with(cls, founding: Step) -> Self:
        return cls(
            SavedHistory(bytes.fromhex(founding.id), (), {}, {}, _MARK.pack(0, founding.record.time)), [founding]
        )

    @classmethod
    def restore(cls, saved: SavedHistory) -> Self:
        steps: Sequence[Step] = [Step.open(signed) for signed in saved.recent]
        history, count = cls(saved, steps), len(saved.ids) // _ID_BYTES
        whole = bool(steps) and len(saved.ids) == (history.step + 1) * _ID_BYTES
        for number, step in enumerate(steps, start=count - len(steps)):
            linked = number == 0 or history.id_at(number - 1) == step.record.parent
            whole = whole and linked and step.record.step == number and history.id_at(number) == step.id
        if not whole or len(saved.marks) not in (0, count * _MARK.size):
            raise DamagedError("its step records do not form a chain")
        if not saved.marks:
            history._estimate_marks()
        return history

    def _estimate_marks(self) -> None:
        """For a history of format 1, whose older steps are taken to have been of one size."""
        first = self._recent[0].record
        for number in range(first.step + 1):
            self._marks += _MARK.pack(first.total_samples * number // max(first.step, 1), 0.0)
        for step in self.latest()[1:]:
            self._mark(step.record, 0.0)

    def save(self) -> SavedHistory:
        recent, proofs = tuple(step.signed for step in self._recent), dict(self._last_worked)
        return SavedHistory(bytes(self._ids), recent, proofs, dict(self.credit), bytes(self._marks), dict(self._speeds))

    def copy(self) -> Self:
        return type(self)(self.save(), self._recent)

    @property
    def head(self) -> Step:
        return self._recent[-1]

    @property
    def step(self) -> int:
        return self.head.record.step

    def id_at(self, step: int) -> str | None:
        return self._ids[step * _ID_BYTES : (step + 1) * _ID_BYTES].hex() or None

    def holds(self, step: int, id: str) -> bool:
        return self.id_at(step) == id

    def after(self, id: str) -> Step | None:
        return next((step for step in reversed(self._recent) if step.record.parent == id), None)

    def samples_at(self, step: int) -> int:
        return int(_MARK.unpack_from(self._marks, step * _MARK.size)[0])

    def samples_by(self, step: int) -> int:
        """The run's samples after a step. Those to come are taken to be of the size of the next."""
        head = self.head.record
        return (
            self.samples_at(step) if step <= head.step else head.total_samples + (step - head.step) * head.next_samples
        )

    def samples_in(self, step: int) -> int:
        return self.samples_at(step) - self.samples_at(max(step - 1, 0))

    def time_at(self, step: int) -> float:
        """0 for a step of protocol 1, which has no date."""
        return float(_MARK.unpack_from(self._marks, step * _MARK.size)[1])

    def append(self, step: Step, seen_at: float | None = None) -> None:
        """Steps are dated by this peer's own clock: `seen_at` if it saw one being made, or else from the last."""
        if (step.record.parent, step.record.step) != (self.head.id, self.step + 1):
            raise DamagedError(f"the record of step {step.record.step} does not follow step {self.step}")
        self._ids += bytes.fromhex(step.id)
        last, date = self.head.record, self.time_at(self.step)
        since = max(step.record.time - last.time, 0.0)
        self._mark(step.record, seen_at or (date + since if date and last.time else max(step.record.time, date)))
        self._recent.append(step)
        for member in step.record.members:
            if member.work and member.name:
                self.credit[member.name] += member.work.samples
            if member.work and member.proof and member.proof.step == step.record.step:
                self._last_worked.pop(member.peer, None)
                self._last_worked[member.peer] = member.proof
        while len(self._last_worked) > MOST_PROOFS:
            del self._last_worked[oldest := next(iter(self._last_worked))]
            self._speeds.pop(oldest, None)

    def _mark(self, record: Record, time: float) -> None:
        before = self.time_at(record.step - 1)
        seconds = max(record.seconds, time - before if before else 0.0, 1e-3)
        self._marks += _MARK.pack(record.total_samples, time)
        for member in record.members:
            if member.work and member.proof and member.proof.step == record.step:
                speeds = (*self._speeds.get(member.peer, ()), member.work.samples / seconds)
                self._speeds[member.peer] = speeds[-_SPEEDS_KEPT:]

    def speed_of(self, trainer: str) -> float:
        """The samples a second that it has been seen to put into steps. A median, since a round can span a night."""
        return median_high(self._speeds.get(trainer, (0.0,)))

    def last_records(self, count: int) -> list[Record]:
        return [step.record for step in self.latest()[-count:]]

    def latest(self) -> list[Step]:
        return list(self._recent)

    def last_step_of(self, trainer: str) -> int | None:
        return self._last_worked[trainer].step if trainer in self._last_worked else None

    def past_trainers(self) -> list[str]:
        """The most recent first."""
        return list(reversed(self._last_worked))

    def usual_speed(self) -> float:
        return median_high([*map(self.speed_of, self._speeds)] or [0.0])

    def last_seen(self, peer: str) -> int | None:
        """The last step that it is known to have been a member of."""
        recent = (step.record.step for step in reversed(self._recent) if step.record.member(peer))
        return next(recent, self.last_step_of(peer))

    def proofs_after(self, step: int) -> dict[str, Proof]:
        return {peer: proof for peer, proof in self._last_worked.items() if proof.step > step}
