"""A trainer's time: when it answers the leader's call in gradients mode, and how much of it goes on waiting."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from potluck.peer.protocol.stragglers import ALLOWANCE
from potluck.peer.telemetry.hints import RoundTimes

_TICK_SECONDS = 0.25


@dataclass
class PrepareTiming:
    """Says when to prepare. A batch that is under way then is worthless after the step, so a short one is waited for.

    The leader is told of that batch in advance, which keeps a step from overshooting by a batch for every trainer.
    """

    patience: float  # seconds, which the leader sets by the other trainers' batches
    batch_size: int = 0  # of the last batch
    _batch_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=2))  # one alone may hold a freeze
    wanted: int = 0  # the samples that the leader counts on
    _deadline: float = math.inf

    @property
    def batch_seconds(self) -> float:
        return min(self._batch_seconds, default=0.0)

    @property
    def _batch_is_short(self) -> bool:
        return self.batch_seconds <= self.patience

    @property
    def promise(self) -> int:
        return self.batch_size if self._batch_is_short else 0

    def count_batch(self, size: int, seconds: float) -> None:
        self.batch_size = size
        self._batch_seconds.append(seconds)

    def begin(self, counted_on: int, now: float) -> None:
        self.wanted = counted_on
        self._deadline = now + self.patience + ALLOWANCE / 2 if self._batch_is_short else now

    def seconds_left(self, now: float) -> float | None:
        return self._deadline - now if now < self._deadline < math.inf else None

    def is_due(self, samples: int, now: float, *, between_batches: bool) -> bool:
        if now >= self._deadline and samples < self.wanted:
            self.batch_size = 0  # the loop has paused: promise no more until it goes on
        return (between_batches and samples >= max(self.wanted, 1)) or now >= self._deadline


class Ticker:
    """Shows the leader that long work is moving, so that it is not taken for silence."""

    def __init__(self, tell: Callable[[], None]) -> None:
        self._tell = tell
        self._told_at = 0.0

    def reset(self) -> None:
        self._told_at = time.monotonic()

    def tick(self) -> None:
        if time.monotonic() - self._told_at > _TICK_SECONDS:
            self.reset()
            self._tell()


class Occupancy:
    """How long the training loop has waited for the swarm, or for the engine, in each of the last few rounds."""

    def __init__(self, now: float) -> None:
        self._began, self._waited = now, 0.0
        self._parked_at: float | None = None
        self._rounds: deque[RoundTimes] = deque(maxlen=8)

    def add_wait(self, seconds: float) -> None:
        self._waited += seconds

    def park(self, now: float) -> None:
        self._parked_at = now

    def go_on(self, now: float) -> None:
        if self._parked_at is not None:
            self._waited, self._parked_at = self._waited + now - self._parked_at, None

    def end_round(self, now: float, for_stragglers: float, exchanging: float) -> RoundTimes:
        if self._parked_at is not None:
            self.go_on(now)
            self.park(now)
        whole = max(now - self._began, 1e-9)
        self._rounds.append(RoundTimes(now, whole, min(self._waited, whole), for_stragglers, exchanging))
        self._began, self._waited = now, 0.0
        return self._rounds[-1]

    @property
    def waiting_share(self) -> float:
        return sum(each.waiting for each in self._rounds) / sum(each.whole for each in self._rounds)
