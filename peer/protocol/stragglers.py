"""How long the last members of a phase are waited for, and what follows for one that comes too late.

Waiting for a member gains its work, and costs everyone's time. A phase therefore ends when, even if all the rest came
at once, the step would hold fewer samples for each second than it would have by ending earlier.
"""

import math
from collections.abc import Collection, Mapping

from potluck.peer.protocol.history import Cause, Delay, Limit

JITTER = 0.25  # seconds, by which nobody is late
ALLOWANCE = 1.5  # seconds more, for one that is not late as a rule
_CHRONIC = 2  # steps in a row
FIRST_RETRY, _RETRY_EVERY = 8, 64  # steps of delay after which a member is waited for once more
BY_CHANCE = 2.0  # times its time, that an upload can take once without a slow link
_LEAST_PORTION = 1 / 256
_AIM = 0.8  # of the time that an upload has
_GROWTH = (1.02, 2.0)  # of a portion that came in time: the least and the most
_GROWTH_WHILE_OUT = 1.1


class Deadline:
    """That of one phase. It is set once half of the members are done, and can then only come closer."""

    def __init__(self, step_began: float, earliest: float = -math.inf) -> None:
        """`step_began` is when the computing of this step would have, at the members' present speeds."""
        self._step_began = step_began
        self._earliest = earliest
        self.half_at = self.at = math.inf
        self._is_comparable = False
        self._last: tuple[str, float] | None = None  # the last that was waited for, and until when

    def anew(self) -> "Deadline":
        return Deadline(self._step_began, self._earliest)

    def update(
        self,
        done: Collection[float],
        waiting: Mapping[str, float],
        now: float,
        *,
        sets_pace: bool,
        are_needed: bool = False,
    ) -> None:
        """Both have each member's worth. Those that are done set no pace if they had nothing to send or fetch."""
        if len(done) < len(waiting):
            return
        self.half_at = min(self.half_at, now)
        self._is_comparable |= sets_pace and bool(waiting)
        if sets_pace and not are_needed and (worth := sum(done)):
            patience = (now - self._step_began) * sum(waiting.values()) / worth
            self.at = min(self.at, max(now + patience, self._earliest) + JITTER)

    def note_waiting(self, peers: Collection[str], now: float) -> None:
        """The phase goes on for the sake of these. If there are none, it ends now."""
        if self.half_at < math.inf and (last := min(peers, default=self._last and self._last[0])):
            self._last = last, now

    def limit(self, cause: Cause) -> Limit | None:
        """None if time cannot tell whose fault a wait was."""
        seconds = self._last[1] - max(self.half_at, self._earliest) if self._last and self._is_comparable else 0.0
        return Limit(self._last[0], cause, seconds) if self._last and seconds > JITTER else None


def allowance(delay: Delay | None) -> float:
    return 0.0 if delay and delay.steps >= _CHRONIC else ALLOWANCE


def is_chronic(delay: Delay | None, cause: Cause) -> bool:
    """Whether this step is made without waiting for the member at all. A full link can look like silence."""
    if not delay or delay.cause not in (cause, "silence") or delay.steps < _CHRONIC:
        return False
    return delay.steps != FIRST_RETRY and delay.steps % _RETRY_EVERY > 0


def next_delay(delay: Delay | None, cause: Cause | None) -> Delay | None:
    return Delay(cause, delay.steps + 1 if delay else 1) if cause else None


def next_portion(portion: float, delay: Delay | None, lateness: float | None, *, local: bool) -> float:
    """`lateness` is the time that its upload took, or would have, over the time that it had. None if it made none."""
    if lateness is None:
        factor = 1.0 if local else _GROWTH_WHILE_OUT
    elif lateness <= 1:
        factor = min(max(_AIM / max(lateness, 1e-9), _GROWTH[0]), _GROWTH[1])
    elif portion < 1 or lateness > BY_CHANCE or (delay and delay.cause == "uplink"):
        factor = _AIM / lateness
    else:
        factor = 1.0
    return round(min(max(portion * factor, _LEAST_PORTION), 1.0), 5)
