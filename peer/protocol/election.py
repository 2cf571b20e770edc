"""Who leads a round."""

from collections.abc import Mapping

from potluck.peer.protocol.history import Step
from potluck.peer.protocol.messages import Status


def rank(head: Step, peer: str, trains: bool) -> tuple[bool, bool, bool, str]:
    """Lower is better: the last leader, then proven members, auxiliary peers first. The same at every peer."""
    member = head.record.member(peer)
    return (peer != head.record.leader, member is None or member.demoted, trains, peer)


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
