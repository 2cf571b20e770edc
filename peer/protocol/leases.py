"""Which member of a round may read which samples."""

from potluck.peer.protocol import spans
from potluck.peer.protocol.history import Record
from potluck.peer.protocol.messages import Heartbeat
from potluck.peer.protocol.spans import Spans

_MOST_LEASED = 2**42  # positions. The largest group can then hold only half of the order
_MOST_SPANS = 4096  # half of what a message or a record can hold
_MOST_SPANS_DEALT = 256  # at once


class Leases:
    """Deals the unread positions out. No position is leased to two members, and no member can use the order up."""

    def __init__(self, parent: Record) -> None:
        self._unread = parent.unread
        self._leases = {member.peer: member.lease for member in parent.members}
        self._gaps: dict[str, Spans] = {}  # positions at which each member has found no sample
        self._free: Spans | None = None  # until it is needed again

    def of(self, peer: str) -> Spans:
        return self._leases.get(peer, ())

    def release(self, peer: str) -> None:
        self._leases.pop(peer, None)
        self._gaps.pop(peer, None)
        self._free = None

    def holders(self) -> list[str]:
        return list(self._leases)

    def renew(self, peer: str, heartbeat: Heartbeat, *, may_deal: bool, ahead: int = 0) -> None:
        """Confirms what the member says it holds, if that is free, and adds what it needs, or will in a while."""
        gaps = spans.first(spans.union(heartbeat.gaps), spans.MOST_SKIPPED)
        if gaps != self._gaps.get(peer, ()):
            self._gaps[peer], self._free = gaps, None
        lease = spans.without(self.of(peer), gaps)
        if heartbeat.lease == lease == self.of(peer) and spans.size(lease) >= heartbeat.need + ahead // 2:
            return
        if self._free is None:
            self._free = spans.without(self._unread, spans.union(*self._leases.values(), *self._gaps.values()))
        # An earlier leader of this round may have dealt it more than the last record shows.
        claimed = spans.common(heartbeat.lease, self._free)
        lease = spans.union(lease, claimed)
        if spans.size(lease) < heartbeat.need + ahead // 2 and may_deal:
            lease = spans.union(lease, _deal(spans.without(self._free, claimed), heartbeat.need + ahead))
        self._leases[peer] = kept = spans.first(lease[-_MOST_SPANS:], _MOST_LEASED)
        self._free = spans.without(self._free, kept) if kept == lease else None

    def unread_after(self, read: dict[str, Spans]) -> Spans:
        """What is left once these members' positions, and the gaps that they have found, are in a step."""
        gaps = (self._gaps.get(peer, ()) for peer in read)
        # Nobody could decode a record with too many spans, so the oldest are given up.
        return spans.without(self._unread, spans.union(*read.values(), *gaps))[-_MOST_SPANS:]


def _deal(free: Spans, count: int) -> Spans:
    """The first positions, unless another member has split those into crumbs."""
    first = spans.first(free, count)
    if len(first) <= _MOST_SPANS_DEALT:
        return first
    return spans.first((max(free, key=lambda span: span[1] - span[0]),), count)
