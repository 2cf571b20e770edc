"""A trainer's time: when it answers the leader's call in gradients mode, and how much of it goes on waiting."""

import math
from collections import deque
from dataclasses import dataclass, field


@dataclass
class CutTiming:
    """A batch that is under way at the cut is worthless after the step, so the cut waits for it if it is short.

    The leader is told of that batch in advance, which keeps a step from overshooting by a batch for every trainer.
    """

    averaging_expiration: float
    batch_size: int = 0  # of the last batch
    _batch_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=2))  # one alone may hold a freeze
    _wanted: int = 0
    _deadline: float = math.inf

    @property
    def _batch_is_short(self) -> bool:
        return min(self._batch_seconds, default=0) < self.averaging_expiration / 2

    @property
    def promise(self) -> int:
        return self.batch_size if self._batch_is_short else 0

    def count_batch(self, size: int, seconds: float) -> None:
        self.batch_size = size
        self._batch_seconds.append(seconds)

    def begin(self, counted_on: int, now: float) -> None:
        self._wanted = counted_on
        self._deadline = now + 0.75 * self.averaging_expiration if self._batch_is_short else now

    def seconds_left(self, now: float) -> float | None:
        return self._deadline - now if now < self._deadline < math.inf else None

    def is_due(self, samples: int, now: float, *, between_batches: bool) -> bool:
        if now >= self._deadline and samples < self._wanted:
            self.batch_size = 0  # the loop has paused: promise no more until it goes on
        # Never before the first batch, or a slow trainer might never contribute.
        return samples > 0 and ((between_batches and samples >= self._wanted) or now >= self._deadline)


class Occupancy:
    """The share of the last few steps that was not spent on batches."""

    def __init__(self, now: float) -> None:
        self._latest = (now, 0.0)  # when the last batch ended, and the seconds in all batches
        self._marks = deque([self._latest], maxlen=8)

    def add_batch(self, seconds: float, now: float) -> None:
        self._latest = (now, self._latest[1] + seconds)

    def waiting_share(self) -> float:
        """Called once a step."""
        (began, before), (now, computed) = self._marks[0], self._latest
        if self._latest != self._marks[-1]:
            self._marks.append(self._latest)
        return min(max(1 - (computed - before) / (now - began), 0.0), 1.0) if now > began else 1.0
