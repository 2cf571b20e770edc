"""Who leads a round."""

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache

from potluck.peer.protocol.history import Member, Record, Step
from potluck.peer.protocol.messages import Status

_FASTER = 3  # times the leader's uplink, which is beyond the noise of a measurement
_AMPLE_MBITS = 1000.0
PROVEN_STEPS = 4


def _uplink(member: Member | None) -> float:
    return min(member.bandwidth, _AMPLE_MBITS) if member else 0.0


def rank(head: Step, peer: str, trains: bool) -> tuple[bool, bool, float, bool, str]:
    """Lower is better: the last record's choice, then proven members by uplink, auxiliary peers first. All agree."""
    member = head.record.member(peer)
    unproven = member is None or member.demoted or member.delay is not None
    return (peer != head.record.next_leader, unproven, -_uplink(member), trains, peer)


@lru_cache(maxsize=4)  # every status names them
def ranked(head: Step) -> tuple[str, ...]:
    """The members that can be dialled, the best first."""
    members = sorted((m for m in head.record.members if m.dialable), key=lambda m: rank(head, m.peer, m.trains))
    return tuple(member.peer for member in members)


def successor(record: Record, recent: Sequence[Record], able: Collection[str], *, is_slow: bool) -> str | None:
    """Who should take over from the record's leader: one of those `able` to that has far more uplink, or keeps up."""

    def is_proven(member: Member) -> bool:
        past = [each.member(member.peer) for each in recent]
        punctual = not any(each and each.delay for each in (*past, member))
        return punctual and not member.demoted and len(past) >= PROVEN_STEPS and all(past[-PROVEN_STEPS:])

    own = _uplink(record.member(record.leader))
    least = 0.0 if is_slow else _FASTER * own or _AMPLE_MBITS + 1
    choices = [m for m in record.members if m.peer in able and m.peer != record.leader and _uplink(m) >= least]
    best = min(filter(is_proven, choices), key=lambda m: (-_uplink(m), m.trains, m.peer), default=None)
    return best.peer if best else None


def elect(head: Step, me: str, statuses: Mapping[str, Status], *, patient: bool = True) -> str | None:
    """The leader for the round after `head`, given everyone who answered, this peer included. None means wait.

    Once it is no longer `patient`, a minority that follows an unknown leader does not keep it waiting.
    """
    here = {peer: status for peer, status in statuses.items() if status.current and status.head == head.id}
    able = {peer: status for peer, status in here.items() if status.profile.dialable}
    leading = {peer: status for peer, status in able.items() if status.leader == peer}
    elsewhere = sum(status.leader not in (None, *statuses) for status in here.values())
    if not leading and elsewhere and (patient or 2 * elsewhere >= len(here)):
        return None  # others follow a leader that we cannot reach, and a second one would fork the run
    if able:
        choices = leading or able
        return min(choices, key=lambda peer: rank(head, peer, choices[peer].profile.trains))
    if any(status.profile.dialable and not status.profile.relays for status in statuses.values()):
        return None  # it is catching up, and will lead
    # Clients cannot find each other, so one is known to be alone only if it was the only client.
    others = any(member.trains and not member.dialable and member.peer != me for member in head.record.members)
    return None if others else me
