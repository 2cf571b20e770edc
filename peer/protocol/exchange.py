"""The leader's view of one exchange, which needs the reducers and the leader, and no other member.

    uploading --the leader selects those that have arrived--> merging and fetching --most have it--> agreed

Senders upload to a few reducers, which keep what arrives. The leader then selects the contributions, the reducers merge
them, and everyone fetches the result. Where a server reduces, its uplink would be idle during the uploads, so all
contributions are selected at once, and the two run side by side.

A fault changes the selection or one reducer, in a new revision of the assignments. Nothing that has arrived at the
other reducers is sent again. The attempt fails only if too little is left for a step, or the leader has no result.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from potluck.peer.protocol import stalls, stragglers, validation
from potluck.peer.protocol.assignments import WHOLE, Measured, Outcome
from potluck.peer.protocol.dispatch import Dispatch
from potluck.peer.protocol.history import Limit, Member
from potluck.peer.protocol.messages import Heartbeat
from potluck.peer.protocol.offers import LONGEST_HOLD
from potluck.peer.protocol.quorum import Quorum
from potluck.peer.protocol.reputation import Reputation
from potluck.peer.protocol.stalls import Failure
from potluck.peer.protocol.stragglers import Deadline
from potluck.peer.protocol.uploads import Uploads, laggards

_SLOWEST = 10  # times as long as the leader has taken, on top of the longest hold
_WORTH_OF_A_DOWNLOAD = 0.2  # without overlap, where one that comes late still has time for some batches
_COMPLAINTS = 1 / 8  # of the senders must fail to reach a reducer, before it is the one that is left out


class Agreed(NamedTuple):
    senders: list[Member]  # with each contribution's agreement
    outcome: Outcome
    holders: set[str]  # that have reported it
    limits: list[Limit | None]
    leader_was_late: bool


@dataclass(frozen=True)
class Setting:
    """What an exchange takes from its round."""

    leader: str
    quorum: Quorum
    reputation: Reputation
    label: Callable[[str], str]
    min_trainers: int
    least_samples: float
    step_began: float
    free_until: float  # with overlap, nobody loses anything by an exchange that ends by then
    stall_timeout: float
    overlap: bool
    is_last: bool  # the peers leave after it, so all must have its result

    def suffice(self, senders: Collection[Member]) -> bool:
        """Whether a step can be made of what is left of a group. Outliers need something to be scaled against."""
        enough = sum(member.work.samples for member in senders if member.work) >= self.least_samples
        return enough and len(senders) >= self.min_trainers and not all(member.outlier for member in senders)


class Exchange:
    """Takes the members' reports. It ends in a result that the leader holds, or in a failure with someone to blame."""

    def __init__(self, setting: Setting, senders: Sequence[Member], dispatch: Dispatch, now: float) -> None:
        self._setting = setting
        self._quorum = setting.quorum
        self._slots = setting.quorum.slots
        self._reputation = setting.reputation
        self._leader = setting.leader
        self.dispatch = dispatch
        self.began = now
        self.senders = {member.peer: member for member in senders}
        self.uploads = Uploads(self._quorum, Deadline(setting.step_began, (now + setting.free_until) / 2), now)
        self._excluded: dict[str, Failure] = {}  # senders, from the next revision on
        self._unfit: dict[str, Failure] = {}  # as reducers
        self._complaints: defaultdict[str, set[str]] = defaultdict(set)  # by reducer
        self._replacements = 0
        self.awaited: list[str] = []
        self._revise(now, fixed=dispatch.is_eager(senders, self._slots))

    def _revise(self, now: float, *, fixed: bool) -> None:
        self.dispatch.revise(list(self.senders.values()), self._quorum.heartbeats(), fixed=fixed)
        self.uploads.expect(list(self.senders), self.dispatch.loads, now)
        self._revised_at = now
        self._results = Deadline(self._setting.step_began, self._setting.free_until)
        self._outcomes: dict[str, Outcome] = {}
        self._unheeded: list[str] = []  # whose failures are still to be weighed
        self._measured: dict[str, Measured] = {}
        self._fetched: dict[str, tuple[int, float]] = {}  # by the leader from each reducer, and since when
        self.own_result_at = math.inf

    def hear(self, peer: str, heartbeat: Heartbeat, now: float) -> None:
        """Only a heartbeat of this attempt."""
        if heartbeat.revision != self.dispatch.revision:
            return
        self.uploads.hear(peer, heartbeat.arrived, now)
        if heartbeat.measured and peer in self.dispatch.loads:
            self._measured[peer] = heartbeat.measured
        if (outcome := heartbeat.outcome) and outcome != self._outcomes.get(peer):
            if not outcome.result and peer not in self._outcomes:
                self._unheeded.append(peer)
            self._outcomes[peer] = outcome
        if peer == self._leader:
            for reducer, share in self.dispatch.by_reducer(heartbeat.fetched).items():
                if share > self._fetched.get(reducer, (-1,))[0]:
                    self._fetched[reducer] = share, now
            if outcome and outcome.result:
                self.own_result_at = min(self.own_result_at, now)

    def judge(self, now: float) -> Agreed | Failure | None:
        """Returns None while the exchange goes on."""
        self.uploads.take_stock(now)
        self._check_norms()
        while self._unheeded:
            peer = self._unheeded.pop(0)
            if not self._outcomes[peer].result and (failure := self._weigh(peer, self._outcomes[peer])):
                return failure
        self._find_unfit(now)
        if lost := self._unfit.keys() & self.dispatch.loads.keys():
            if not self.dispatch.replace(lost, self._unfit):
                return self._unfit[min(lost)]
            self._replacements += 1
        selection = self._select(now, hasty=bool(lost))
        if isinstance(selection, Failure):
            return selection
        is_open = selection is None
        kept = self._remaining() if selection is None else selection
        if lost or (len(kept) < len(self.senders) and (self.dispatch.is_fixed or not is_open)):
            self.senders = {member.peer: member for member in kept}
            self._revise(now, fixed=self.dispatch.is_eager(kept, self._slots) if lost else True)
        elif not (is_open or self.dispatch.is_fixed):
            self._revise(now, fixed=True)
        elif self.dispatch.is_fixed:
            return self._conclude(now)
        return None

    def _is_there(self, peer: str) -> bool:
        """One that has begun the round again has forgotten the exchange."""
        slot = self._slots.get(peer)
        return bool(slot and slot.heartbeat and slot.heartbeat.phase is not None)

    def _gone(self, peer: str) -> Failure:
        deed = f"{'began again' if peer in self._slots else 'was lost'} during the exchange"
        return Failure(f"{self._setting.label(peer)} {deed}", stalls.EXCHANGE, [peer])

    def _remaining(self) -> list[Member]:
        return [member for peer, member in self.senders.items() if peer not in self._excluded]

    def _select(self, now: float, *, hasty: bool) -> list[Member] | Failure | None:
        """The contributions to merge, or None while some are waited for."""
        uploads, suffice = self.uploads, self._setting.suffice
        for peer in self.senders:
            # A lost reducer takes its own part of its contribution with it.
            if (hasty or not uploads.is_whole(peer)) and not self._is_there(peer):
                self._excluded.setdefault(peer, self._gone(peer))
            elif hasty and peer in self._unfit and self._slots[peer].cause == "silence":
                self._excluded.setdefault(peer, self._unfit[peer])
        remaining = self._remaining()
        if not suffice(remaining):
            failures = (self._excluded[peer] for peer in self.senders if peer in self._excluded)
            failure = next(failures, Failure("only outliers were offered", stalls.REFUSED, list(self.senders)))
            if failure.kind == stalls.EXCHANGE and not self._outcomes:
                for peer in failure.peers:
                    self._reputation.strike(peer, failure.text)
            return failure
        if hasty:
            return None
        whole = [member for member in remaining if uploads.is_whole(member.peer)]
        pending = [member.peer for member in remaining if not uploads.is_whole(member.peer)]
        if self.dispatch.is_fixed and len(self._measured) == len(self.dispatch.loads):
            return remaining
        can_do_without = suffice(whole)
        self.awaited = uploads.worth_waiting_for(pending, now, are_needed=not can_do_without)
        if self.awaited and now - max(uploads.moved_at, self._quorum.awake_since) < self._setting.stall_timeout:
            return None
        text = f"{', '.join(map(self._setting.label, self.awaited))} did not send all of its contribution"
        for peer in self.awaited:
            self._reputation.strike(peer, text)
        return whole if can_do_without else Failure(text, stalls.EXCHANGE, self.awaited)

    def _find_unfit(self, now: float) -> None:
        loads, label = self.dispatch.loads, self._setting.label
        fetched = {reducer: share for reducer, (share, _) in self._fetched.items()}
        is_merging = self.dispatch.is_fixed and all(map(self.uploads.is_whole, self.senders))
        idle_from = max(self._revised_at, self.uploads.moved_at, self._quorum.awake_since)
        for reducer in loads:
            if reducer in self._measured and (fetched.get(reducer) == WHOLE or self.own_result_at <= now):
                continue  # the leader can serve its parts
            since = max(self._revised_at, self.uploads.last_moved(reducer))
            if not self._is_there(reducer):
                self._unfit[reducer] = self._gone(reducer)
            elif self._quorum.is_silent(reducer, since, now, busy=True, patience=2.0**self._replacements):
                self._slots[reducer].cause = "silence"
                self._unfit[reducer] = Failure(f"{label(reducer)} fell silent", stalls.EXCHANGE, [reducer])
            elif is_merging and now - self._setting.stall_timeout > max(
                idle_from, self._fetched.get(reducer, (0, 0))[1]
            ):
                self._reputation.expel(reducer, "it never finished the exchange")
                self._unfit[reducer] = Failure(f"{label(reducer)} has stopped reducing", stalls.EXCHANGE, [reducer])
        # One that has taken a stripe over is behind through no fault of its own.
        slow = [] if self._replacements else self.uploads.slow_reducers(now - self.began, now)
        if is_merging:
            remote = {peer: (share / WHOLE, loads[peer]) for peer, share in fetched.items() if peer != self._leader}
            seconds = now - max(self._revised_at, self.uploads.moved_at)
            slow = laggards(remote, seconds, now - self.began) if seconds > self.dispatch.spreading_seconds else []
        for reducer in slow:
            if reducer not in self._unfit and self.dispatch.has_other_than({reducer, *self._unfit}):
                self._slots[reducer].cause = "reducing"
                self._unfit[reducer] = Failure(f"{label(reducer)} reduces too slowly", stalls.EXCHANGE, [reducer])

    def _weigh(self, reporter: str, outcome: Outcome) -> Failure | None:
        """Leaves out whoever a failure is laid to. Returns it if the exchange cannot go on."""
        reputation, other, fault = self._reputation, outcome.other, outcome.fault
        text = f"{self._setting.label(reporter)} reports: {outcome.failure}"
        if other not in (self.senders if fault == "contribution" else self.dispatch.loads):
            other = None
        if reporter in reputation.barred and reporter not in self.senders and reporter not in self.dispatch.loads:
            return None
        failure = Failure(text, stalls.EXCHANGE, {reporter, other or reporter} - {self._leader} or {reporter})
        if other and fault in ("dialling", "stream") and reporter != self._leader:
            self._complaints[other].add(reporter)
            if other == self._leader:  # which all have reached
                other = None
            elif len(self._complaints[other]) < _COMPLAINTS * len(self.senders):
                return None  # if no more complain, this upload is merely late
        if fault == "contribution" and reporter not in self.dispatch.loads:
            other = None
        blamed = reputation.weigh_failure(reporter, replace(outcome, other=other))
        if other and blamed == other and fault == "contribution":
            self._excluded[other] = Failure(text, stalls.MALFORMED, [other])
            if other in self._slots and (work := self.senders[other].work):
                self._slots[other].refused = work.number
            return None
        self._unfit[blamed] = failure
        if blamed == reporter and (reporter in reputation.barred or not self.uploads.is_whole(reporter)):
            self._excluded[reporter] = failure
        return failure if blamed == reporter == self._leader else None

    def _check_norms(self) -> None:
        """Each reducer has checked its own parts, but only their sum shows a contribution that is a little larger."""
        if len(self._measured) < len(self.dispatch.loads) or self._leader not in self._outcomes:
            return
        for index, (sender, member) in enumerate(self.senders.items()):
            found = {peer: abs(m.squares[index]) for peer, m in self._measured.items() if index < len(m.squares)}
            if member.work and validation.exceeds(sum(found.values()), member.work.norm):
                text = f"the contribution of {self._setting.label(sender)} is larger than it declared"
                self._weigh(
                    max(found, key=found.__getitem__), Outcome(failure=text, other=sender, fault="contribution")
                )
                return

    def _conclude(self, now: float) -> Agreed | Failure | None:
        quorum, results = self._quorum, {peer: each.result for peer, each in self._outcomes.items() if each.result}
        unreported = [
            peer
            for peer in self.dispatch.receivers
            if peer not in self._outcomes and self._is_there(peer) and peer not in self._reputation.barred
        ]
        # The report of one whose upload was given up waits behind what it has queued.
        waiting = [
            peer
            for peer in unreported
            if self._setting.is_last
            or (self._slots[peer].cause != "uplink" and not stragglers.is_chronic(self._slots[peer].delay, "downlink"))
        ]
        share = 1.0 if self._setting.overlap else _WORTH_OF_A_DOWNLOAD
        sets_pace = not self._setting.is_last and any(map(self.dispatch.must_fetch, results))
        self._results.update(
            list(map(quorum.worth, results)), {p: share * quorum.worth(p) for p in waiting}, now, sets_pace=sets_pace
        )
        self.awaited = [peer for peer in waiting if quorum.has_time(peer, "downlink", self._results, now, busy=True)]
        if self._leader not in results:
            self.awaited = self.awaited or [self._leader]
        elif now > self.own_result_at + LONGEST_HOLD + _SLOWEST * (self.own_result_at - self.began):
            for peer in self.awaited:
                self._reputation.expel(peer, "it never finished the exchange")
            self.awaited = []
        self._results.note_waiting(self.awaited, now)
        if self.awaited or len(self._measured) < len(self.dispatch.loads):
            return None
        if self._leader in (odd := self._reputation.weigh_results(results)):
            return Failure("the members received different results", stalls.EXCHANGE, odd)
        for peer in unreported:
            self._slots[peer].cause = self._slots[peer].cause or "downlink"
        senders = with_agreement(list(self.senders.values()), [each.products for each in self._measured.values()])
        limits = [self.uploads.deadline.limit("uplink"), self._results.limit("downlink")]
        was_late = self.own_result_at > self._results.at + stragglers.ALLOWANCE
        return Agreed(senders, self._outcomes[self._leader], results.keys() - odd, limits, was_late)


def with_agreement(group: Sequence[Member], products: Sequence[Sequence[float]]) -> list[Member]:
    """`products` has a row from each reducer, which is empty if it has measured nothing."""
    senders = [member for member in group if member.work]
    ordinary, measured = sum(not member.outlier for member in senders), {}
    for index, member in enumerate(senders):
        own = [row[index] for row in products if index < len(row)]
        if own and member.work and (others := ordinary - (not member.outlier)):
            cosine = min(max(sum(own) / max(member.work.norm * others, 1e-30), -1.0), 1.0)
            measured[member.peer] = replace(member, agreement=round(cosine, 6))
    return [measured.get(member.peer, member) for member in group]
