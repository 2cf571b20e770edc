"""When a trainer in gradients mode answers the leader's call for its contribution."""

import math
from dataclasses import dataclass


@dataclass
class CutTiming:
    """A batch that is under way at the cut is worthless after the step, so the cut waits for it if it is short.

    The leader is told of that batch in advance, which keeps a step from overshooting by a batch for every trainer.
    """

    averaging_expiration: float
    batch_size: int = 0  # of the last batch
    batch_seconds: float = 0.0
    _wanted: int = 0
    _deadline: float = math.inf

    @property
    def _batch_is_short(self) -> bool:
        return self.batch_seconds < self.averaging_expiration / 2

    @property
    def promise(self) -> int:
        return self.batch_size if self._batch_is_short else 0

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
