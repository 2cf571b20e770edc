"""Who does what in an exchange: the leader's choice of reducers and relays, and each member's assignment from that."""

import zlib
from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from potluck.peer.protocol import reducers, validation
from potluck.peer.protocol.assignments import Assignment, Stripe, place_of, senders_of
from potluck.peer.protocol.heralds import heralds_for
from potluck.peer.protocol.history import Member, Record
from potluck.peer.protocol.messages import Heartbeat, Profile
from potluck.peer.protocol.pacing import SMALL_SWARM
from potluck.peer.protocol.quorum import Slot
from potluck.peer.protocol.reducers import ShareOut
from potluck.peer.protocol.spreading import Routes, routes_for

SERVER_SHARE = 0.75  # of the parts, from which on the uploads and the result take different links
_MOST_GATHERED = 8  # a result of up to so many contributions can be checked only with their weights
_RELAY_PATIENCE = 3  # times as long as the result should take, and seconds


class Dispatch:
    """Holds the present revision. A stripe keeps its parts for the whole attempt, and only its reducer can change."""

    def __init__(
        self,
        parent: Record,
        leader: str,
        able: Mapping[str, Profile],
        doubtful: Collection[str],
        *,
        members: int,
        parts: int,
        result_mbits: float,
        share_out: ShareOut,
    ) -> None:
        """Those are `able` that have answered and are not demoted. The `doubtful` serve only for want of others."""
        self._parent = parent
        self._leader = leader
        self._able = able
        self._doubtful = doubtful
        self._result_mbits = result_mbits
        self._is_large = members > SMALL_SWARM
        self._candidates = self._candidates_without(())
        self._stripes = reducers.deal_stripes(self._candidates, members, parts, share_out)
        self.loads = reducers.parts_by_reducer(self._stripes)
        self.deferred: Collection[str] = ()  # they fetch the step after the commit, when the links are idle
        self.revision = 0
        self.is_fixed = False
        self.receivers: list[str] = []

    def _candidates_without(self, unfit: Collection[str]) -> dict[str, float]:
        """Every member has reached the leader, so that is the last resort."""
        able = {peer: profile for peer, profile in self._able.items() if peer not in unfit}
        return reducers.candidates(able, self._doubtful) or ({} if self._leader in unfit else {self._leader: 1.0})

    def has_other_than(self, unfit: Collection[str]) -> bool:
        return bool(reducers.candidates({p: each for p, each in self._able.items() if p not in unfit}, ()))

    def replace(self, lost: Collection[str], unfit: Collection[str]) -> bool:
        """Returns whether anyone is left to take their stripes."""
        self._candidates = self._candidates_without(unfit)
        if self._candidates:
            self._stripes = reducers.taken_over(self._stripes, lost, self._candidates)
            self.loads = reducers.parts_by_reducer(self._stripes)
        return bool(self._candidates)

    @property
    def spreading_seconds(self) -> float:
        """That the relays should need for the result. It is 0 where there are none."""
        return self._routes.seconds_per_mbit * self._result_mbits

    def share_of(self, peer: str) -> float:
        return round(self.loads.get(peer, 0) / self._stripes[-1][0].stop, 4)

    def by_reducer(self, progress: bytes) -> dict[str, int]:
        """The least of each one's stripes."""
        least: dict[str, int] = {}
        for (_, reducer), share in zip(self._stripes, progress, strict=False):
            least[reducer] = min(least.get(reducer, share), share)
        return least

    def must_fetch(self, peer: str) -> bool:
        """Whether most of the result has to cross its downlink."""
        return 2 * self.loads.get(peer, 0) <= self._stripes[-1][0].stop and list(self._ranks) != [peer]

    def is_eager(self, senders: Sequence[Member], slots: Mapping[str, Slot]) -> bool:
        """Whether to merge while the uploads go on. That is wasted if a sender is then left out."""
        if len(senders) == 1:
            return True
        peers = {member.peer for member in senders}
        late = any(peer in slots and (delay := slots[peer].delay) and delay.cause == "uplink" for peer in peers)
        served = sum(self.share_of(reducer) for reducer in self.loads if reducer not in peers) >= SERVER_SHARE
        return served and not late and not (self._is_large and len(self._candidates) > 1)

    def revise(self, senders: Sequence[Member], heartbeats: Mapping[str, Heartbeat], *, fixed: bool) -> None:
        parent = self._parent
        self.revision += 1
        self.is_fixed = fixed
        self.receivers = [peer for peer in heartbeats if not self._is_deferred(peer)]
        self._ranks = {member.peer: rank for rank, member in enumerate(senders)}
        self._numbers = {member.peer: member.work.number for member in senders if member.work}
        self._senders = tuple(replace(each, place=place_of(str(each.place), parent)) for each in senders_of(senders))
        self._largest = min(validation.largest_result(senders), 1e30)
        self._routes, self._heralds = Routes({}, 0.0), dict[str, str]()
        if fixed and self._is_large:
            uplinks = {peer: link for peer, link in self._candidates.items() if peer in heartbeats}
            uplinks |= {peer: uplinks.get(peer, min(self._candidates.values())) for peer in self.loads}
            self._routes = routes_for(self._stripes, uplinks, self.receivers, self._leader)
            able = [peer for peer in uplinks if peer != self._leader]
            others = [peer for peer in self.receivers if peer not in uplinks and peer != self._leader]
            self._heralds = heralds_for(self._leader, able, others)

    def _is_deferred(self, peer: str) -> bool:
        return peer in self.deferred and peer not in self.loads and peer != self._leader

    def assignment_for(self, peer: str) -> Assignment:
        parent, routes = self._parent, self._routes.relays
        # One that has come since goes the way of another.
        like = peer if peer in routes or not routes else self.receivers[zlib.crc32(peer.encode()) % len(routes)]
        stripes = tuple(
            Stripe(parts.stop, place_of(reducer, parent), tuple(place_of(relay, parent) for relay in relays))
            for (parts, reducer), relays in zip(
                self._stripes, routes.get(like) or [()] * len(self._stripes), strict=True
            )
        )
        senders = self._senders if peer in self.loads or len(self._senders) <= _MOST_GATHERED else ()
        assignment = Assignment(self.revision, stripes, self._numbers.get(peer, 0), senders=senders)
        if not self.is_fixed or self._is_deferred(peer):
            return assignment
        herald = self._heralds.get(like, self._leader)
        return replace(
            assignment,
            selected=len(self._senders),
            rank=self._ranks.get(peer),
            largest=self._largest,
            relay_seconds=min(_RELAY_PATIENCE * (self.spreading_seconds + 1), 1e9),
            herald=None if herald == self._leader else place_of(herald, parent),
        )
