"""Peers that are catching up: the leader's view of them, and their own judgement of whether they ever will."""

from collections.abc import Sequence
from statistics import median_low

from potluck.peer.protocol.history import Record
from potluck.peer.protocol.messages import RunPace
from potluck.peer.protocol.offers import LONGEST_HOLD
from potluck.peer.protocol.quorum import Quorum

_MOST_LAG = 3  # steps, which every journal keeps
PACE_STEPS = 8
_TRIAL_SECONDS, _TRIAL_STEPS, _LONGEST_TRIAL = 20.0, 4, 300.0  # of downloading
_REST_SECONDS = (300.0, 3600.0)  # the first and the longest


class Joiners:
    """No link sets the pace of a lone trainer, so its steps can come faster than anyone can fetch them. It waits."""

    def __init__(self, parent: Record, quorum: Quorum, failure_timeout: float, now: float) -> None:
        self._step = parent.step
        self._quorum = quorum
        self._failure_timeout = failure_timeout
        self._opened = now
        self._heard: dict[str, float] = {}

    def __len__(self) -> int:
        return len(self._heard)

    def hear(self, peer: str, step: int, now: float) -> None:
        """The peer has the steps up to `step`."""
        if peer in self._heard or self._step - step >= _MOST_LAG:
            self._heard[peer] = now

    def forget(self, peer: str) -> None:
        self._heard.pop(peer, None)

    def would_wait_for(self, peer: str) -> bool:
        return len(self._quorum.trainers() - {peer, *self._heard}) <= 1

    def waited_for(self, now: float) -> list[str]:
        if not self._heard or now > self._opened + LONGEST_HOLD or not self.would_wait_for(""):
            return []
        ready = {peer for peer, heartbeat in self._quorum.heartbeats().items() if heartbeat.ready}
        return [
            peer for peer, heard in self._heard.items() if heard > now - self._failure_timeout and peer not in ready
        ]


def pace_of(records: Sequence[Record]) -> RunPace:
    """Medians, since one round can span a night without trainers."""
    sizes, seconds = zip(*((record.result_bytes, record.seconds) for record in records), strict=True)
    return RunPace(records[-1].step, median_low(sizes), median_low(seconds))


class Pursuit:
    """Finds out that a peer fetches less than the run makes, so that no snapshot would let it catch up."""

    def __init__(self) -> None:
        self._rest = 0.0
        self.verdict: str | None = None
        self._begin_trial(None)

    def _begin_trial(self, lag: int | None) -> None:
        self._lag, self._bytes, self._seconds = lag, 0, 0.0

    def count(self, received: int, seconds: float) -> None:
        """Time in which nothing comes is spent on a disk or a replica, and says nothing about a link."""
        if received:
            self._bytes, self._seconds = self._bytes + received, self._seconds + seconds

    def hear(self, pace: RunPace | None, fetched_through: int) -> None:
        """None if the run would wait for this peer."""
        lag = pace.step - fetched_through if pace else None
        if pace is None or lag is None or self._lag is None:
            return self._begin_trial(lag)
        if self._seconds < min(max(_TRIAL_SECONDS, _TRIAL_STEPS * pace.step_seconds), _LONGEST_TRIAL):
            return
        has, needs = 8e-6 * self._bytes / self._seconds, 8e-6 * pace.step_bytes / max(pace.step_seconds, 1e-3)
        if has < needs and lag > self._lag:
            self._rest = min(max(2 * self._rest, _REST_SECONDS[0]), _REST_SECONDS[1])
            self.verdict = (
                f"This peer cannot keep up with the run: it fetches {has:.2g} Mbit/s, and a step of "
                f"{pace.step_bytes / 1e6:.2g} MB every {pace.step_seconds:.2g} s takes {needs:.2g}. It needs a faster "
                f"downlink, or the founder can make the steps rarer. It tries again in {self._rest / 60:.0f} minutes"
            )
        self._begin_trial(lag)

    def rest(self) -> float:
        """Takes note of the verdict, and returns the seconds for which to leave the donors alone."""
        self.verdict = None
        self._begin_trial(None)
        return self._rest

    def keep_up(self) -> None:
        """The peer has had a step's result in time."""
        self._rest = 0.0
        self.rest()
