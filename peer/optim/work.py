"""The account of this peer's work that is not yet in a step, and of the samples that it may read."""

import time
from collections import deque
from dataclasses import dataclass

import msgspec

from potluck.peer.optim.encoding import Encoded
from potluck.peer.protocol import spans
from potluck.peer.protocol.history import Work
from potluck.peer.protocol.spans import Spans

_CONTRIBUTIONS_KEPT = 2  # the record of the attempt before the last can still turn up
_REFUSALS_KEPT = 8


class Tally(msgspec.Struct, frozen=True):
    """The sums over some batches that a contribution declares."""

    samples: int = 0
    batches: int = 0
    weight: float = 0.0
    loss_sum: float = 0.0
    loss_weight: float = 0.0
    positions: Spans = ()  # those of dropped batches too, or a sample that gives NaN would come round for ever

    def plus(self, other: "Tally") -> "Tally":
        return self._combined(other, 1, spans.union(self.positions, other.positions))

    def minus(self, other: "Tally") -> "Tally":
        positions = spans.without(self.positions, other.positions)
        return self._combined(other, -1, positions) if self.samples > other.samples else Tally(positions=positions)

    def _combined(self, other: "Tally", sign: int, positions: Spans) -> "Tally":
        return Tally(
            self.samples + sign * other.samples,
            self.batches + sign * other.batches,
            self.weight + sign * other.weight,
            self.loss_sum + sign * other.loss_sum,
            self.loss_weight + sign * other.loss_weight,
            positions,
        )


@dataclass(frozen=True)
class Contribution:
    number: int
    tally: Tally
    encoded: Encoded

    @property
    def work(self) -> Work:
        tally = self.tally
        loss = tally.loss_sum / tally.loss_weight if tally.loss_weight > 0 else None
        return Work(
            self.number,
            tally.samples,
            tally.weight * self.encoded.portion,  # or its empty parts would water the others' down
            loss,
            tally.positions,
            tally.batches,
            min(self.encoded.norm, 1e30),
            self.encoded.carried,
        )


class Workbook:
    """Keeps a trainer's work until a step names it, and hands out each leased position once.

    The positions of its last few refused contributions stay in its lease unread, and are dealt again when it leaves.
    """

    def __init__(self) -> None:
        self.unsent = Tally()
        # Each covers all the work before it.
        self.contributions: deque[Contribution] = deque(maxlen=_CONTRIBUTIONS_KEPT)
        self.steps_missed = 0
        self.lease: Spans = ()
        self.gaps: Spans = ()  # unread positions that hold no sample
        self.shunned: deque[Spans] = deque(maxlen=_REFUSALS_KEPT)  # or one odd sample would get it refused again
        self._in_hand: deque[int] = deque()
        self._number = time.time_ns() // 1000  # rises across restarts too

    def add_contribution(self, encoded: Encoded) -> Contribution:
        self._number += 1
        self.contributions.append(Contribution(self._number, self.unsent, encoded))
        return self.contributions[-1]

    def clear(self) -> None:
        self.unsent = Tally()
        self.steps_missed = 0
        self.contributions.clear()

    @property
    def positions_held(self) -> int:
        return spans.size(spans.union(self.unsent.positions, *self.shunned)) + len(self._in_hand)

    def available(self, unread: Spans) -> Spans:
        taken = spans.union(self.unsent.positions, spans.of(self._in_hand), self.gaps, *self.shunned)
        return spans.without(spans.common(self.lease, unread), taken)

    def skip(self, start: int, stop: int) -> None:
        self.gaps = spans.union(self.gaps, [(start, stop)])
        self._in_hand = deque(position for position in self._in_hand if not start <= position < stop)

    def hand_out(self, positions: Spans) -> list[int]:
        listed = list(spans.positions(positions))
        self._in_hand.extend(listed)
        return listed

    def hand_back(self, count: int) -> Spans:
        """The positions of the batch that has just been computed: the oldest handed out."""
        return spans.of(self._in_hand.popleft() for _ in range(min(count, len(self._in_hand))))
