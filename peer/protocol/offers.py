"""The leader's view of one call for offers: whom it waits for, and for how long."""

import math
from collections.abc import Collection, Mapping

from potluck.peer.protocol import stragglers
from potluck.peer.protocol.pacing import failure_timeout
from potluck.peer.protocol.quorum import Quorum
from potluck.peer.protocol.stragglers import Deadline

LONGEST_HOLD = 1200.0  # seconds for which one member that a step needs can hold it up, while it may be making progress
_BATCHES_WAITED = 2  # of the usual trainer


def usual_batch_seconds(quorum: Quorum) -> float:
    """Of the trainer in the middle, by speed. It is 0 until one has been timed."""
    timed = [(each.batch_seconds, each.rate) for each in quorum.heartbeats().values() if each.batch_seconds]
    left = sum(rate for _, rate in timed) / 2
    for seconds, rate in sorted(timed):
        if (left := left - rate) < 0:
            return seconds
    return 0.0


def patience_for(batch_seconds: float, averaging_expiration: float) -> float:
    """A batch under way is worthless after a step of gradients, so one that is not far longer than usual is awaited."""
    longest = max(_BATCHES_WAITED * batch_seconds, stragglers.JITTER) if batch_seconds else math.inf
    return min(longest, averaging_expiration / 2)


class OfferCall:
    """Waits for a member only while that pays. One that min_trainers needs is waited for while it shows life."""

    def __init__(
        self,
        attempt: str,
        quorum: Quorum,
        counted_on: Mapping[str, int],
        *,
        computing: float,
        patience: float | None,
        expiration: float,
        now: float,
    ) -> None:
        """`computing` is the seconds in which the trainers make a step's samples. Only gradients have a `patience`."""
        self._attempt = attempt
        self._quorum = quorum
        self.counted_on = counted_on
        self.at = now
        self.step_began = now - computing
        self._patience = patience
        self._expiration = expiration
        self.deadline = Deadline(self.step_began, now + (patience or 0.0))
        self.missing: list[str] = []

    def has_long_batch(self, peer: str) -> bool:
        heartbeat = self._quorum.slots[peer].heartbeat
        return bool(self._patience is not None and heartbeat and heartbeat.batch_seconds > self._patience)

    def is_over(self, left_out: Collection[str], needed: Collection[str], min_trainers: int, now: float) -> bool:
        quorum, slots = self._quorum, self._quorum.slots
        # One that is still in the middle of such a batch has not applied the last step, and so has nothing to offer.
        self.missing = [
            peer
            for peer in quorum.awaited(self._attempt, left_out)
            if not self.has_long_batch(peer) or self.counted_on.get(peer)
        ]
        offers = {p: h.offer for p, h in quorum.heartbeats().items() if h.offer and h.attempt == self._attempt}
        can_go_on = sum(offer.work is not None for offer in offers.values()) >= min_trainers
        waiting = {peer: quorum.worth(peer) for peer in self.missing}
        self.deadline.update(list(map(quorum.worth, offers)), waiting, now, sets_pace=True, are_needed=not can_go_on)

        def has_time(peer: str) -> bool:
            slot = slots[peer]
            if not self._shows_life(peer, now):
                return False
            if not can_go_on or peer in needed:
                return True
            if slot.heartbeat and slot.heartbeat.probing and slot.portion == 1:
                return not quorum.is_silent(peer, self.at, now, busy=True)
            if stragglers.is_chronic(slot.delay, "device"):
                return False
            # Local work that has missed many steps is worth as much as all of them, and would soon be dropped.
            is_due = self._patience is None and slot.delay and slot.delay.steps >= stragglers.FIRST_RETRY
            if is_due and now < 2 * self.at - self.step_began + stragglers.ALLOWANCE:
                return not quorum.is_silent(peer, self.at, now, busy=False)
            return quorum.has_time(peer, "device", self.deadline, now, busy=False)

        awaited = list(filter(has_time, self.missing))
        self.deadline.note_waiting(awaited, now)
        return not awaited

    def _shows_life(self, peer: str, now: float) -> bool:
        """averaging_expiration bounds silence. A trainer that is still encoding its samples is not silent."""
        slot = self._quorum.slots[peer]
        encoding = slot.heartbeat and slot.heartbeat.samples and now - slot.worked < failure_timeout(self._expiration)
        return now < self.at + self._expiration + (LONGEST_HOLD if encoding else 0)

    def has_held_too_long(self, now: float) -> bool:
        return now >= self.at + self._expiration + LONGEST_HOLD
