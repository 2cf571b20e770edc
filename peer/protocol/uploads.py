"""The leader's view of the uploads to the reducers: which have arrived whole, and which are still worth a wait."""

import math
from collections.abc import Collection, Mapping, Sequence
from operator import mul
from statistics import median_low

from potluck.peer.protocol import stragglers
from potluck.peer.protocol.assignments import WHOLE
from potluck.peer.protocol.history import Cause
from potluck.peer.protocol.pacing import SMALL_SWARM
from potluck.peer.protocol.quorum import Quorum
from potluck.peer.protocol.stragglers import Deadline

_THIN = 4  # times fewer bytes, or less uplink, than the others have
_BEHIND = (1.25, 1.0)  # times the usual reducer's time, and seconds
_REPLACING_PAYS = 2  # times the exchange so far, and seconds, that a slow reducer would have to take yet


def laggards(progress: Mapping[str, tuple[float, int]], seconds: float, whole_seconds: float) -> list[str]:
    """The reducers to replace, from the share of its bytes that each has moved in so many seconds, and its parts."""
    done = [parts for share, parts in progress.values() if share == 1]
    if 2 * len(done) < len(progress) or seconds < stragglers.ALLOWANCE:
        return []
    return [
        reducer
        for reducer, (share, parts) in progress.items()
        if _THIN * share * parts < max(done) and seconds * (1 - share) > share * _REPLACING_PAYS * (whole_seconds + 1)
    ]


class Uploads:
    """Follows the reducers' reports. A contribution is whole once it is so at every reducer."""

    def __init__(self, quorum: Quorum, deadline: Deadline, now: float) -> None:
        self._quorum = quorum
        self.deadline = deadline
        self.began = self.moved_at = now
        self._loads: Mapping[str, int] = {}  # each reducer's parts
        self._senders: Sequence[str] = ()
        self._rows: dict[str, bytes] = {}
        self._reported_at: dict[str, float] = {}
        self._done_at: dict[str, float] = {}  # when each reducer first had an upload whole
        self._sums: dict[str, int] = {}
        self._moved: dict[str, float] = {}
        self._shares: dict[str, float] = {}
        self._is_stale = False
        self.seconds: dict[str, float] = {}  # that each upload has taken, or would have if it was given up

    def expect(self, senders: Sequence[str], loads: Mapping[str, int], now: float) -> None:
        """For a new revision. If that has another reducer, everyone has something to upload again."""
        if self._loads and loads != self._loads:
            self.deadline, self.began, self.moved_at = self.deadline.anew(), now, now
            self._shares, self.seconds = {}, {}
        self._senders, self._loads, self._rows = senders, loads, {}

    def hear(self, reducer: str, arrived: bytes, now: float) -> None:
        if reducer in self._loads and len(arrived) == len(self._senders):
            self._is_stale |= arrived != self._rows.get(reducer)
            self._rows[reducer], self._reported_at[reducer] = arrived, now

    def take_stock(self, now: float) -> None:
        if not self._is_stale:
            return
        self._is_stale = False
        for sender, column in zip(self._senders, zip(*self._rows.values(), strict=True), strict=False):
            if sum(column) > self._sums.get(sender, 0):
                self._moved[sender] = self.moved_at = now
            self._sums[sender] = sum(column)
            if len(column) == len(self._loads):
                parts = [self._loads[reducer] for reducer in self._rows]
                self._shares[sender] = sum(map(mul, column, parts)) / (WHOLE * sum(parts))
                if min(column) == WHOLE:
                    self.seconds.setdefault(sender, now - self.began)

    def is_whole(self, sender: str) -> bool:
        return self._shares.get(sender) == 1

    def last_moved(self, sender: str) -> float:
        return self._moved.get(sender, -math.inf)

    def slow_reducers(self, whole_seconds: float, now: float) -> list[str]:
        """Each is judged by its fastest sender, so that a slow sender is not taken for a slow reducer."""
        slots, progress = self._quorum.slots, {}
        full = [(index, peer) for index, peer in enumerate(self._senders) if peer in slots and slots[peer].portion == 1]
        for reducer, row in self._rows.items():
            if len(remote := [row[index] for index, peer in full if peer != reducer]) > 1:
                progress[reducer] = max(remote) / WHOLE, self._loads[reducer]
        done = {
            reducer: self._done_at.setdefault(reducer, now) for reducer, (share, _) in progress.items() if share == 1
        }
        # A slower one is not chosen again. A large swarm's reports are too far apart to tell.
        if done and 2 * len(done) >= len(progress) and len(self._senders) <= SMALL_SWARM:
            usual, parts = median_low(done.values()) - self.began, median_low(self._loads[each] for each in done)
            for reducer in (progress.keys() - done.keys()) & slots.keys():
                if now - self.began > _BEHIND[0] * usual * max(self._loads[reducer] / parts, 1) + _BEHIND[1]:
                    slots[reducer].cause = "reducing"
        return laggards(progress, now - self.began, whole_seconds)

    def worth_waiting_for(self, pending: Collection[str], now: float, *, are_needed: bool) -> list[str]:
        """Of those that are still uploading. One that will not be in time is given up as soon as that is clear."""
        quorum, whole = self._quorum, [peer for peer in self._senders if self.is_whole(peer)]
        remote = any(2 * self._loads.get(peer, 0) <= sum(self._loads.values()) for peer in whole)
        waiting = {peer: quorum.worth(peer) for peer in pending}
        sets_pace = remote or self._are_thin(pending, whole)
        self.deadline.update(list(map(quorum.worth, whole)), waiting, now, sets_pace=sets_pace, are_needed=are_needed)
        lacking = (self._reported_at[reducer] for reducer, row in self._rows.items() if min(row) < WHOLE)
        seen_for = min(lacking, default=self.began) - self.began
        causes: dict[str, Cause] = {}
        seconds: dict[str, float] = {}

        def has_time(peer: str) -> bool:
            slot, share, window = quorum.slots[peer], self._shares.get(peer), self.deadline.at - self.began
            takes = seen_for / share if share else 0.0
            since = max(self.deadline.half_at, self.last_moved(peer))
            if quorum.is_silent(peer, since, now, busy=True):
                causes[peer] = "silence"
                return False
            end = self.deadline.at + (stragglers.allowance(slot.delay) if slot.portion == 1 else 0.0)
            # The first moments show how fast the streams have opened, and not how fast the link is.
            is_hopeless = seen_for >= stragglers.ALLOWANCE and self.began + takes > end + stragglers.JITTER
            if now > end or is_hopeless:
                seen = takes if seen_for >= stragglers.ALLOWANCE else 0.0
                causes[peer], seconds[peer] = "uplink", max(seen, min(now - self.began, stragglers.BY_CHANCE * window))
                return False
            return True

        awaited = list(pending if are_needed else filter(has_time, pending))
        self.deadline.note_waiting(awaited, now)
        if not awaited:
            self.seconds |= seconds
            for peer, cause in causes.items():
                quorum.slots[peer].cause = cause
        return awaited

    def _are_thin(self, pending: Collection[str], whole: Collection[str]) -> bool:
        """Beside a trainer that reduces its own contribution, only the figures tell a thin link from an equal one."""
        heartbeats = self._quorum.heartbeats()
        figures = [
            [heartbeats[peer].profile.bandwidth or default for peer in peers if peer in heartbeats]
            for peers, default in ((pending, math.inf), (whole, 0.0))
        ]
        return all(figures) and _THIN * max(figures[0]) < median_low(figures[1])

    def lateness(self, sender: str) -> float | None:
        """Its upload's time, over the time that it had."""
        return self.seconds[sender] / (self.deadline.at - self.began) if sender in self.seconds else None
