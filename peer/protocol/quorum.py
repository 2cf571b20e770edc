"""Which members a round counts on and waits for."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from potluck.peer.protocol.history import Record
from potluck.peer.protocol.messages import Heartbeat
from potluck.peer.protocol.reputation import Reputation


@dataclass
class Slot:
    """What the leader knows of one member."""

    heard: float
    progressed: float  # when its samples last rose above `most_samples`, or it was last given a fresh chance
    heartbeat: Heartbeat | None = None  # None for a member of the last step that has not called yet
    most_samples: int = 0  # in this attempt
    trains: bool = False
    rate: float = 0.0
    late: bool = False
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

    def __init__(self, parent: Record, leader: str, reputation: Reputation, now: float) -> None:
        self._reputation = reputation
        self.slots = {m.peer: Slot(now, now, trains=m.trains, rate=m.rate, late=m.late) for m in parent.members}
        self.slots.setdefault(leader, Slot(now, now))
        self._attempts = 0

    def hear(self, peer: str, heartbeat: Heartbeat, now: float) -> bool:
        """Returns whether the heartbeat is newer than the member's last."""
        slot = self.slots.setdefault(peer, Slot(now, now, late=True))
        before = slot.heartbeat
        if before and before.process == heartbeat.process and before.serial >= heartbeat.serial:
            return False
        slot.heard = now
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

    def counted(self, min_trainers: int) -> dict[str, int]:
        barred, suspects = self.barred(min_trainers), self._reputation.suspects
        counts = {
            peer: heartbeat.samples
            for peer, heartbeat in self.heartbeats().items()
            if heartbeat.ready and not (self.slots[peer].excused or self.slots[peer].repair_from or peer in barred)
        }
        # A step is not planned around samples that will probably be left out again.
        doubtful = suspects if suspects and (self.at_work() - barred - suspects) else ()
        return {peer: min(count, 1) if peer in doubtful else count for peer, count in counts.items()}

    def awaited(self, attempt: str, barred: Collection[str]) -> list[str]:
        """Those whose offer is still to come."""
        return [
            peer
            for peer, slot in self.slots.items()
            if not (slot.excused or slot.repair_from or peer in barred)
            and (not slot.late or (slot.heartbeat and slot.heartbeat.ready))
            and not (slot.heartbeat and slot.heartbeat.offer and slot.heartbeat.attempt == attempt)
        ]
