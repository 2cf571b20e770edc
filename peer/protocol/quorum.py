"""Which members a round counts on and waits for."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from potluck.peer.protocol import stragglers
from potluck.peer.protocol.history import Cause, Delay, Record
from potluck.peer.protocol.messages import Heartbeat
from potluck.peer.protocol.pacing import HEARTBEAT_INTERVAL, crowd, short_delay
from potluck.peer.protocol.reputation import Reputation
from potluck.peer.protocol.stragglers import Deadline

_SILENCE = (1.5, 60.0)  # seconds after which a member is taken to be frozen: the least and the most
_QUEUED_MBITS = 8.0  # behind which a call can wait on a busy link


@dataclass
class Slot:
    """What the leader knows of one member."""

    heard: float
    progressed: float  # when its samples last rose above `most_samples`, or it was last given a fresh chance
    due: float  # when it should call next
    heartbeat: Heartbeat | None = None  # None for a member of the last step that has not called yet
    most_samples: int = 0  # in this attempt
    trains: bool = False
    rate: float = 0.0
    new: bool = False  # it was not in the last step
    delay: Delay | None = None  # in the last step
    cause: Cause | None = None  # of a delay in this one
    portion: float = 1.0
    excused: bool = False  # neither counted nor waited for, until it shows life
    idle: bool = False  # has long added no samples, although the step needs more
    repair_from: str | None = None
    refused: int = 0  # the number of its last contribution that was left out
    worked: float = -math.inf  # when its encoding last moved on


class Quorum:
    """Holds a round's members, and counts the samples that a step can be planned on.

    It prefers trainers in good repute, but only while those make progress: a suspect is counted, and a bar is lifted,
    as soon as no step could be made otherwise.
    """

    def __init__(
        self,
        recent: Sequence[Record],
        leader: str,
        reputation: Reputation,
        streamed_at: Callable[[str], float],
        now: float,
    ) -> None:
        self._reputation = reputation
        self._leader = leader
        self._streamed_at = streamed_at
        self._recent = recent
        parent = recent[-1]
        self._size = len(parent.members)
        due = now + crowd(self._size)
        self.slots = {
            m.peer: Slot(now, now, due, trains=m.trains, rate=m.rate, delay=m.delay, portion=m.portion)
            for m in parent.members
        }
        self.slots.setdefault(leader, Slot(now, now, due))
        self.awake_since = now  # the leader itself
        self._attempts = 0

    def hear(self, peer: str, heartbeat: Heartbeat, now: float) -> bool:
        """Returns whether the heartbeat is newer than the member's last."""
        if not (slot := self.slots.get(peer)):
            slot = self.slots[peer] = Slot(now, now, now, new=True)
            # One that was too slow may have missed some steps for that very reason.
            if last := next(filter(None, (record.member(peer) for record in reversed(self._recent))), None):
                slot.delay, slot.portion = last.delay, last.portion
        before = slot.heartbeat
        if before and before.process == heartbeat.process and before.serial >= heartbeat.serial:
            return False
        slot.heard, slot.due = now, now + heartbeat.hold
        slot.heartbeat, slot.trains, slot.rate = heartbeat, heartbeat.profile.trains, heartbeat.rate
        if before and heartbeat.ticks != before.ticks:
            slot.worked = now
        if not before or heartbeat.samples > slot.most_samples:
            slot.progressed, slot.most_samples = now, heartbeat.samples
        if not before or heartbeat.offer or (heartbeat.beats, heartbeat.ready) != (before.beats, before.ready):
            slot.excused = False
        if heartbeat.phase is None:  # it has come anew, as it does after a repair
            slot.repair_from = None
        return True

    def answer(self, peer: str, now: float) -> None:
        """A member calls again as soon as it has been answered."""
        self.slots[peer].due = min(self.slots[peer].due, now + short_delay(self._size))

    def unheard_for(self, seconds: float, now: float) -> list[str]:
        """A call that the leader holds counts as heard, but for its last second."""
        quiet = (
            peer for peer, slot in self.slots.items() if now - seconds > max(slot.heard, slot.due - HEARTBEAT_INTERVAL)
        )
        return [peer for peer in quiet if peer != self._leader]

    def worth(self, peer: str) -> float:
        """The samples a second that a step loses without this member."""
        slot = self.slots.get(peer)
        return max(slot.rate, 1e-9) * slot.portion if slot and slot.trains else 0.0

    def is_silent(self, peer: str, since: float, now: float, *, busy: bool, patience: float = 1.0) -> bool:
        """Whether it has shown no life since then. While the links are `busy`, the thinner ones get longer."""
        seconds, slot = _SILENCE[0], self.slots[peer]
        if busy:
            heartbeats = slot.heartbeat, self.slots[self._leader].heartbeat
            uplink = min((each.profile.bandwidth or 0.5 for each in heartbeats if each), default=0.5)
            seconds = min(max(_QUEUED_MBITS / uplink, seconds), _SILENCE[1])
        quiet_from = max(slot.due, since, self.awake_since)
        return peer != self._leader and now - patience * seconds > max(quiet_from, self._streamed_at(peer))

    def has_time(self, peer: str, cause: Cause, deadline: Deadline, now: float, *, busy: bool) -> bool:
        """Whether a phase that could do without this member still waits for it. It notes the member's delay."""
        slot = self.slots[peer]
        if self.is_silent(peer, -math.inf if slot.cause == "silence" else deadline.half_at, now, busy=busy):
            slot.cause = slot.cause or "silence"
            return False
        if now > deadline.at:
            slot.cause = slot.cause or cause
        spare = stragglers.allowance(slot.delay) if cause == "device" else 0.0  # one that is still fetching goes on
        return now <= max(deadline.at, self.awake_since) + spare

    def find_idle(self, since: float, target: int) -> None:
        """Marks the trainers that have made no progress since then."""
        for slot in self.slots.values():
            stuck = slot.progressed < since
            full = bool(slot.heartbeat and slot.heartbeat.ready and slot.heartbeat.samples >= target)
            # One that holds a whole step's samples has stopped computing, so it would never show life.
            slot.excused &= not (stuck and full)
            slot.idle = slot.trains and stuck and not full

    def start_over(self, now: float) -> None:
        self._attempts += 1
        for slot in self.slots.values():
            slot.progressed, slot.most_samples, slot.idle = now, 0, False
            slot.cause = slot.cause if slot.excused else None

    def heartbeats(self) -> dict[str, Heartbeat]:
        return {peer: slot.heartbeat for peer, slot in self.slots.items() if slot.heartbeat}

    def trainers(self) -> set[str]:
        return {peer for peer, slot in self.slots.items() if slot.trains}

    def at_work(self) -> set[str]:
        return {peer for peer, slot in self.slots.items() if slot.trains and not (slot.excused or slot.idle)}

    def barred(self, min_trainers: int) -> set[str]:
        """A bar lasts for a number of steps, so as many are lifted as a step needs: others in each attempt."""
        barred = set(self._reputation.barred)
        if not barred:
            return barred
        at_work = self.at_work()
        candidates = sorted(barred & at_work)
        needed = min(min_trainers - len(at_work - barred), len(candidates))
        return barred - {candidates[(self._attempts + turn) % len(candidates)] for turn in range(needed)}

    def sitting_out(self, min_trainers: int) -> set[str]:
        """Those whose gradients would come too late, unless a step needs them."""
        slow = {peer for peer, slot in self.slots.items() if slot.portion < 1}
        return slow if slow and len(self.at_work() - slow - self.barred(min_trainers)) >= min_trainers else set()

    def counted(self, left_out: Collection[str], min_trainers: int, now: float) -> dict[str, int]:
        counts = {
            peer: slot.heartbeat.samples
            for peer, slot in self.slots.items()
            if slot.heartbeat and slot.heartbeat.ready and not (slot.excused or slot.repair_from or peer in left_out)
            if not self.is_silent(peer, -math.inf, now, busy=True)
        }
        # A step is not planned around samples that will probably be left out again.
        late = {peer for peer in counts if stragglers.is_chronic(self.slots[peer].delay, "device")}
        if late and len((self.at_work() - late).difference(left_out)) >= min_trainers:
            counts = {peer: count for peer, count in counts.items() if peer not in late}
        suspects = self._reputation.suspects
        doubtful = suspects if suspects and (self.at_work() - suspects).difference(left_out) else ()
        return {peer: min(count, 1) if peer in doubtful else count for peer, count in counts.items()}

    def awaited(self, attempt: str, left_out: Collection[str]) -> list[str]:
        """Those whose offer is still to come. A newcomer, or one that was late, must first show that it is there."""
        return [
            peer
            for peer, slot in self.slots.items()
            if not (slot.excused or slot.repair_from or peer in left_out)
            and (slot.heartbeat.ready or not slot.new if slot.heartbeat else not slot.delay)
            and not (slot.heartbeat and slot.heartbeat.offer and slot.heartbeat.attempt == attempt)
        ]
