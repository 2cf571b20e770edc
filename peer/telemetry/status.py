"""What a peer knows about how its run is going."""

import time
from typing import Protocol

from potluck.peer.config.arguments import CollaborativeArguments
from potluck.peer.protocol import bottleneck, stalls, summary
from potluck.peer.protocol.divergence import Divergence
from potluck.peer.protocol.history import History
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.messages import Metrics, Roster
from potluck.peer.protocol.summary import Condition, HeldOut, Incident, Summary
from potluck.peer.telemetry.step_log import duration

STALL_SECONDS = 300  # where nothing is known of the run's pace
_LATE_STEPS, _LATE_WAITS = 3, 4


class ReplicaView(Protocol):
    """As much of a replica as is read in order to report on it."""

    @property
    def run(self) -> Run: ...

    @property
    def history(self) -> History: ...

    @property
    def rules(self) -> CollaborativeArguments: ...

    @property
    def target(self) -> int: ...

    @property
    def divergence(self) -> Divergence | None: ...


class StatusTracker:
    """Works out the state of a run, and why it makes no step. It is used only under the engine's lock.

    A run is training while it moves on: it makes a step, or has more of the next step's samples than it has had
    before. So samples that are collected and thrown away count once. It has stalled if it has trainers enough, and has
    not moved on for several times as long as a step should take.
    """

    def __init__(self, replica: ReplicaView, straggler_seconds: float) -> None:
        self._replica = replica
        self._straggler_seconds = straggler_seconds
        self.held_out: HeldOut | None = None
        self._roster: Roster | None = {}  # None if no leader answers
        self._metrics: dict[str, Metrics] = {}
        self._waiting: str | None = None
        self._stepped = False  # since the last gathering, which is then out of date
        self._most_collected = 0  # towards the next step
        self._trainers = 0
        self._moved_at = self._gathered_at = time.monotonic()

    def take_step(self) -> None:
        self._stepped = True
        self.start_clock()

    def start_clock(self) -> None:
        self._most_collected = 0
        self._moved_at = time.monotonic()

    def take_held_out(self, held_out: HeldOut | None) -> None:
        self.held_out = held_out

    def take_trainers(self, count: int) -> None:
        """Time spent waiting for trainers does not count towards a stall."""
        if self._trainers < self._replica.rules.min_trainers <= count:
            self.start_clock()
        self._trainers = count

    def take_gathering(self, roster: Roster | None, metrics: dict[str, Metrics], waiting: str | None) -> None:
        self._roster = roster
        self._metrics = metrics
        self._waiting = waiting
        self._stepped = False
        if roster is not None:
            self.take_trainers(sum(entry.profile.trains for entry in roster.values()))
        if self._collected() > self._most_collected:
            self._most_collected = self._collected()
            # A trainer gathers only when it is asked, so the rise may be as old as the gathering before.
            self._moved_at = max(self._moved_at, self._gathered_at)
        self._gathered_at = time.monotonic()

    def _collected(self) -> int:
        samples = sum(entry.samples for entry in (self._roster or {}).values())
        return min(samples, self._replica.target)

    def _stall_seconds(self) -> float:
        rate = sum(entry.rate for entry in (self._roster or {}).values() if entry.profile.trains)
        computing = self._replica.target / rate if rate else 0.0
        pace = summary.pace(self._replica.history)
        late = _LATE_STEPS * max(computing, pace[0] if pace else 0.0) + _LATE_WAITS * self._straggler_seconds
        return late if pace else max(late, STALL_SECONDS)  # the first batch may be compiled, and its exchange slow

    def state(self) -> tuple[Condition, str | None]:
        """Gives the reason too, unless the run is training or is over."""
        replica, idle = self._replica, time.monotonic() - self._moved_at
        if replica.divergence:
            return "diverged", None
        if replica.run.ends_by(replica.history):
            return "complete", None
        reason, needed = None if self._stepped else self._waiting, replica.rules.min_trainers
        if not self._stepped and self._roster is None:
            reason = reason or "No leader answers"
        elif not self._stepped and self._trainers < needed:
            full = len(self._roster or ()) >= replica.rules.target_group_size
            return "waiting", stalls.too_few_trainers(self._trainers, needed, full=full)
        elif not self._stepped and self._roster and not any(each.rate for each in self._roster.values()):
            reason = reason or "No trainer has finished a batch"
        if idle <= self._stall_seconds():
            return "waiting" if reason else "training", reason
        cause = "samples are computed, but no step takes them" if self._most_collected else "no sample is computed"
        return "stalled", reason or f"For {duration(idle)}, {cause}"

    def summary(self, incidents: list[Incident], join: str) -> Summary:
        run, history = self._replica.run, self._replica.history
        state, reason = self.state()
        head, terms = history.head.record, run.at(history.step + 1)
        step_seconds, speed = (state == "training" and summary.pace(history)) or (None, None)
        share = 0.0 if self._stepped else self._collected() / self._replica.target
        records, left = history.last_records(bottleneck.JUDGED_STEPS), None
        if (length := terms.length) and step_seconds and speed:
            under_way, each = (
                (share, step_seconds) if length.unit == "steps" else (share * self._replica.target, 1 / speed)
            )
            left = each * max(length.count - length.position(head.step, history) - under_way, 0)
        return Summary(
            name=str(run.manifest.settings.get("experiment_prefix")),
            state=state,
            step=head.step,
            **summary.totals(terms.length),
            next_step_share=share,
            samples=head.total_samples,
            loss=head.loss,
            held_out=self.held_out,
            samples_per_second=speed,
            seconds_left=left,
            peers=[
                summary.describe_peer(peer, entry, self._metrics.get(peer), history)
                for peer, entry in sorted((self._roster or {}).items())
            ],
            leaderboard=summary.leaderboard(run, history),
            incidents=incidents,
            join=join,
            divergence=str(self._replica.divergence) if self._replica.divergence else None,
            reason=reason and reason[: summary.MOST_CHARACTERS],
            limit=bottleneck.limit_of(records, overlap=bool(run.rules.overlap)) if state == "training" else None,
        )
