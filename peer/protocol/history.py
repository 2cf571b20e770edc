"""Step records, and the chain that they form."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Self

from msgspec import Meta, Struct

from potluck.peer.errors import DamagedError
from potluck.peer.protocol.signing import Signed, digest, peer_id_of
from potluck.peer.protocol.spans import Spans

Count = Annotated[int, Meta(ge=0, le=2**62)]
Amount = Annotated[float, Meta(ge=0, le=1e30)]  # bounds also keep NaN and infinity out
Finite = Annotated[float, Meta(ge=-1e300, le=1e300)]
Hash = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
PeerId = Annotated[str, Meta(pattern=r"^[1-9A-HJ-NP-Za-km-z]{32,64}\Z")]

RECENT_RECORDS = 64
_ID_BYTES = 32


class Work(Struct, frozen=True):
    """What one contribution holds. Its number is never used twice by its peer."""

    number: Count
    samples: Annotated[int, Meta(ge=1, le=2**48)]
    weight: Annotated[float, Meta(gt=0, le=1e30)]
    loss: Finite | None
    positions: Spans


class Member(Struct, frozen=True, omit_defaults=True):
    peer: PeerId
    trains: bool
    dialable: bool
    work: Work | None = None
    rate: Amount = 0.0  # samples a second
    share: Amount = 0.0  # of the all-reduce
    lease: Spans = ()  # the positions that it alone may read next
    late: bool = False  # kept a round waiting in vain, and has not caught up since
    demoted: bool = False  # claims to be dialable, but another member failed to dial it


class Record(Struct, frozen=True):
    step: Count
    parent: Hash
    leader: PeerId
    members: Annotated[tuple[Member, ...], Meta(max_length=1024)]
    result: Hash
    lr_factor: Amount  # recorded, so that a step replays the same after the schedule is amended
    total_samples: Count
    unread: Spans

    @property
    def works(self) -> dict[str, Work]:
        return {member.peer: member.work for member in self.members if member.work}

    @property
    def samples(self) -> int:
        return sum(work.samples for work in self.works.values())

    @property
    def loss(self) -> float | None:
        scored = [(work.weight, work.loss) for work in self.works.values() if work.loss is not None]
        return sum(weight * loss for weight, loss in scored) / sum(weight for weight, _ in scored) if scored else None

    def member(self, peer: str) -> Member | None:
        return next((member for member in self.members if member.peer == peer), None)


@dataclass(frozen=True)
class Step:
    """A record whose signature has been checked."""

    id: str
    record: Record
    signed: Signed

    @classmethod
    def open(cls, signed: Signed) -> Self:
        record = signed.open(Record)
        if peer_id_of(signed.key) != record.leader:
            raise DamagedError(f"the record of step {record.step} is not signed by its leader")
        return cls(digest(signed.payload.encode()), record, signed)


class SavedHistory(Struct, frozen=True):
    ids: bytes
    recent: tuple[Signed, ...]
    last_worked: dict[PeerId, Count]


@dataclass(frozen=True, order=True)
class Branch:
    """One side of a fork. The greater one wins, so a fast peer on its own cannot erase a majority's work."""

    trainers: int
    total_samples: int  # both sides count the samples before the fork, so these cancel
    id: str


class History:
    """The id of every step since the founding, the records of the latest ones, and each trainer's last step."""

    def __init__(self, ids: bytes, recent: Iterable[Step], last_worked: Mapping[str, int]) -> None:
        self._last_worked = dict(last_worked)
        self._ids = bytearray(ids)
        self._recent = deque(recent, maxlen=RECENT_RECORDS)

    @classmethod
    def starting_with(cls, founding: Step) -> Self:
        return cls(bytes.fromhex(founding.id), [founding], {})

    @classmethod
    def restore(cls, saved: SavedHistory) -> Self:
        steps: Sequence[Step] = [Step.open(signed) for signed in saved.recent]
        history = cls(saved.ids, steps, saved.last_worked)
        whole = bool(steps) and len(saved.ids) == (history.step + 1) * _ID_BYTES
        for number, step in enumerate(steps, start=len(saved.ids) // _ID_BYTES - len(steps)):
            linked = number == 0 or history.id_at(number - 1) == step.record.parent
            whole = whole and linked and step.record.step == number and history.id_at(number) == step.id
        if not whole:
            raise DamagedError("its step records do not form a chain")
        return history

    def save(self) -> SavedHistory:
        return SavedHistory(bytes(self._ids), tuple(step.signed for step in self._recent), dict(self._last_worked))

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

    def append(self, step: Step) -> None:
        if (step.record.parent, step.record.step) != (self.head.id, self.step + 1):
            raise DamagedError(f"the record of step {step.record.step} does not follow step {self.step}")
        self._ids += bytes.fromhex(step.id)
        self._recent.append(step)
        self._last_worked |= dict.fromkeys(step.record.works, step.record.step)

    def branch_since(self, fork: int) -> Branch:
        trainers = sum(step > fork for step in self._last_worked.values())
        return Branch(trainers, self.head.record.total_samples, self.head.id)
