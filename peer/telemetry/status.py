"""What a peer knows about how its run is going."""

import dataclasses
import math
import time
from collections import deque
from typing import Any

from potluck.peer.network import ipc
from potluck.peer.optim.replica import Replica
from potluck.peer.protocol import summary
from potluck.peer.protocol.divergence import Divergence
from potluck.peer.protocol.summary import Condition, HeldOut, Incident, Summary
from potluck.peer.runtime.bootstrap import Bootstrap
from potluck.peer.telemetry.incidents import incident_in

STALL_SECONDS = 300


class StatusTracker:
    """Like the replica, it is used only by whoever has the engine's turn."""

    def __init__(self, bootstrap: Bootstrap, replica: Replica) -> None:
        self._bootstrap, self._replica = bootstrap, replica
        self.incidents: deque[Incident] = deque(maxlen=summary.MOST_INCIDENTS)
        self.held_out: HeldOut | None = None
        self.gathered = ipc.Gathered({}, None)
        self._gathered_at_step = 0
        self._stepped = False  # between the last two gatherings, so that the roster may be of another step
        self._active_at = time.monotonic()
        bootstrap.events.listeners.append(self._hear)

    def _hear(self, event: dict[str, Any]) -> None:
        if incident := incident_in(event):
            self.incidents.append(incident)
        if event["event"] == "eval" and math.isfinite(event["loss"]):
            self.held_out = HeldOut(event["step"], event["loss"])
        elif event["event"] == "step":
            self._active_at = time.monotonic()
        elif event["event"] == "fork":
            self.held_out = None

    def take(self, gathered: ipc.Gathered) -> None:
        before, self.gathered = self._collected(), gathered
        step = self._replica.history.step if self._replica.known_history else 0
        self._stepped, self._gathered_at_step = step != self._gathered_at_step, step
        if self._collected() > before or (gathered.roster is not None and not self._enough_trainers()):
            self._active_at = time.monotonic()

    def trainers_verdict(self) -> Divergence | None:
        """Only trainers learn that sound-looking weights give no finite loss, so an auxiliary peer takes their word."""
        replica, roster = self._replica, self.gathered.roster or {}
        trainers = [attendee for attendee in roster.values() if attendee.profile.trains]
        heeds = replica.weights and not (replica.mode.trains or self._stepped) and replica.rules.detect_divergence
        if heeds and replica.run.accepts(replica.history.head) and trainers and all(t.diverged for t in trainers):
            return Divergence.at(replica.history, "its trainers get no finite loss")
        return None

    def _collected(self) -> int:
        return sum(attendee.samples for attendee in (self.gathered.roster or {}).values())

    def _enough_trainers(self) -> bool:
        present = sum(attendee.profile.trains for attendee in (self.gathered.roster or {}).values())
        return present >= self._replica.rules.min_trainers

    def _state(self) -> Condition:
        step = self._replica.history.step
        if self._replica.divergence:
            return "diverged"
        if self._replica.run.ends_by(step):
            return "complete"
        if time.monotonic() - self._active_at > STALL_SECONDS:
            return "stalled"
        return "training" if self._enough_trainers() or step > self._gathered_at_step else "waiting"

    def summary(self) -> Summary:
        run, history, state = self._replica.run, self._replica.history, self._state()
        head, total = history.head.record, run.at(history.step + 1).update.total_steps
        step_seconds, speed = (state == "training" and summary.pace(history)) or (None, None)
        share = min(self._collected() / self._replica.target, 1.0) if self._gathered_at_step == head.step else 0.0
        invitation = self._bootstrap.invitation()
        return Summary(
            name=str(run.manifest.settings.get("experiment_prefix")),
            state=state,
            step=head.step,
            total_steps=total,
            next_step_share=share,
            samples=head.total_samples,
            loss=head.loss,
            held_out=self.held_out,
            samples_per_second=speed,
            seconds_left=step_seconds * max(total - head.step - share, 0) if total and step_seconds else None,
            peers=[
                summary.describe_peer(peer, attendee, self.gathered.metrics.get(peer), history)
                for peer, attendee in sorted((self.gathered.roster or {}).items())
            ],
            leaderboard=summary.leaderboard(run, history),
            incidents=list(reversed(self.incidents)),
            join=dataclasses.replace(invitation, token=invitation.token and "YOUR_INVITE").line,
            divergence=str(self._replica.divergence) if self._replica.divergence else None,
        )
