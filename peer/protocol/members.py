"""What a record says of each member, and what the recent records say about who should reduce."""

import math
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from potluck.peer.protocol import stragglers
from potluck.peer.protocol.history import Member, Record
from potluck.peer.protocol.quorum import Slot

DOUBTED_STEPS = 16  # for which a member's delays keep it from reducing, relaying and leading
_DELAYS_TO_DOUBT = {"reducing": 1, "uplink": 2, "downlink": 6, "silence": 2}


def member_of(peer: str, slot: Slot, name: str | None) -> Member:
    """As it has described itself."""
    assert slot.heartbeat is not None
    profile = slot.heartbeat.profile
    return Member(peer, profile.trains, profile.dialable, rate=slot.rate, name=name, bandwidth=profile.bandwidth or 0.0)


def with_delay(member: Member, slot: Slot | None, lateness: float | None, *, local: bool) -> Member:
    """With how punctual it has been, and the portion of its next contribution. One without a slot has been lost."""
    if not slot:
        return replace(member, delay=stragglers.next_delay(None, "silence"))
    is_slow = slot.cause != "reducing" and (lateness > 1 if lateness else slot.portion < 1 and not local)
    return replace(
        member,
        delay=stragglers.next_delay(slot.delay, "uplink" if is_slow else slot.cause),
        portion=stragglers.next_portion(slot.portion, slot.delay, lateness, local=local),
    )


def with_doubtful_links(recent: Sequence[Record]) -> set[str]:
    lately = (member for record in recent[-DOUBTED_STEPS:] for member in record.members)
    delays = Counter((member.peer, member.delay.cause) for member in lately if member.delay)
    return {peer for (peer, cause), count in delays.items() if count >= _DELAYS_TO_DOUBT.get(cause, math.inf)}
