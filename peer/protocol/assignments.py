"""What a leader tells a member to do in an exchange, and what the member reports of it."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from potluck.peer.errors import DamagedError
from potluck.peer.protocol.history import Amount, Count, Finite, Hash, Member, Outlier, PeerId, Record, Text

WHOLE = 255  # progress is reported in a byte
Fault = Literal["dialling", "stream", "contribution", "result"]
Place = Count | PeerId  # among the members of the last step, where that is shorter than an id
_PerSender = Annotated[tuple[Finite, ...], Meta(max_length=1024)]


def place_of(peer: str, parent: Record) -> int | str:
    return parent.places.get(peer, peer)


def peer_at(place: int | str, parent: Record) -> str:
    if isinstance(place, str):
        return place
    if place >= len(parent.members):
        raise DamagedError("it names a member that the last step does not have")
    return parent.members[place].peer


class Sender(Struct, frozen=True, array_like=True):
    """As much of a contribution as a merge needs to know."""

    place: Place
    weight: Annotated[float, Meta(gt=0, le=1e30)]
    norm: Amount
    outlier: Outlier | None = None


def senders_of(members: Iterable[Member]) -> list[Sender]:
    return [Sender(m.peer, m.work.weight, m.work.norm, m.outlier) for m in members if m.work]


class Stripe(Struct, frozen=True, array_like=True):
    """Consecutive parts, which one member reduces. It begins where the one before it stops."""

    stop: Count
    reducer: Place
    relays: Annotated[tuple[Place, ...], Meta(max_length=4)] = ()  # to be asked for its result before the reducer


def ranges_of(stripes: Sequence[Stripe]) -> list[range]:
    return [range(start, each.stop) for start, each in zip([0, *(s.stop for s in stripes)], stripes, strict=False)]


class Assignment(Struct, frozen=True, array_like=True):
    """One member's part in an exchange. Each revision has a result of its own, and keeps what has been uploaded."""

    revision: Count
    stripes: Annotated[tuple[Stripe, ...], Meta(min_length=1, max_length=256)]
    work: Count  # the number of the contribution to upload, or 0
    selected: Annotated[int, Meta(ge=0, le=1024)] = 0  # contributions in the result; 0 while the leader has to choose
    rank: Count | None = None  # of its own among those
    senders: Annotated[tuple[Sender, ...], Meta(max_length=1024)] = ()  # for a reducer, and for all if they are few
    largest: Amount = 0.0  # the norm that no honest merge can pass
    relay_seconds: Amount = 0.0  # after which a relay is passed over
    herald: Place | None = None  # who will have the record, if not the leader


class Measured(Struct, frozen=True, array_like=True):
    """What a reducer has found of each contribution, over the parts that it has reduced."""

    squares: _PerSender = ()
    products: _PerSender = ()  # as in Reduced


class Outcome(Struct, frozen=True, omit_defaults=True):
    """How a revision has ended for one member: with a result's hash, or with a failure."""

    result: Hash | None = None
    norm: Amount = 0.0  # of the result
    size: Count = 0  # in bytes
    failure: Text | None = None
    other: PeerId | None = None  # the member with which it failed
    fault: Fault = "stream"
