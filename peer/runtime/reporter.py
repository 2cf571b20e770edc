"""Joins a peer's telemetry to its engine and its network process."""

import dataclasses
from collections.abc import Callable

from potluck.peer.config.arguments import TrainingPeerArguments
from potluck.peer.network import ipc
from potluck.peer.protocol.bottleneck import JUDGED_STEPS
from potluck.peer.protocol.messages import Metrics
from potluck.peer.protocol.summary import Summary
from potluck.peer.runtime.bootstrap import Bootstrap
from potluck.peer.runtime.observer import Applied, Observer
from potluck.peer.telemetry.hints import Hints
from potluck.peer.telemetry.status import ReplicaView, StatusTracker
from potluck.peer.telemetry.step_log import StepLog, StepReport


class Reporter(Observer):
    """Logs each step, publishes a trainer's metrics, gives hints, and answers those who ask how the run stands."""

    def __init__(
        self, bootstrap: Bootstrap, replica: ReplicaView, device: str, on_step: Callable[[StepReport], None] | None
    ) -> None:
        self._bootstrap = bootstrap
        self._replica = replica
        self._device = device
        self._on_step = on_step
        self._log = StepLog(bootstrap.events, bootstrap.key.peer_id, replica.run.manifest.optimizer.rate)
        self._hints = Hints(bootstrap.key.peer_id, is_founder=bootstrap.is_founder)
        self._stall_told = False
        self.status = StatusTracker(replica, bootstrap.collab_args.averaging_expiration)

    def summary(self) -> Summary:
        invitation = self._bootstrap.invitation()
        line = dataclasses.replace(invitation, token=invitation.token and "YOUR_INVITE").line
        return self.status.summary(self._bootstrap.events.incidents.latest(), line)

    def on_step(self, applied: Applied) -> None:
        terms = self._replica.run.at(applied.step.record.step)
        report = self._log.write(applied.step, applied.digest, applied.traffic, terms, self._replica.history)
        self.status.take_step()
        self._stall_told = False
        records = self._replica.history.last_records(JUDGED_STEPS)
        if hint := self._hints.own_delay(records, terms.rules, applied.times.ended):
            self._bootstrap.events.emit("advice", hint, warning=True, step=applied.step.record.step)
        if args := self._bootstrap.trainer_args:
            self._report_own_work(applied, args)
        if self._on_step:
            self._on_step(report)

    def _report_own_work(self, applied: Applied, args: TrainingPeerArguments) -> None:
        record, rules = applied.step.record, self._replica.rules
        work = record.works.get(self._bootstrap.key.peer_id)
        if work and (hint := self._hints.consider(applied.times, rules, self._replica.target)):
            self._bootstrap.events.emit("advice", hint, warning=True, step=record.step)
        loss, rate = work.loss if work else None, applied.samples_per_second
        metrics = Metrics(record.step, loss, rate, self._log.own_samples, self._device, applied.waiting_share)
        self._bootstrap.link.send(ipc.Publish(metrics, args.statistics_expiration))

    def on_state_loaded(self, *, abandons_branch: bool) -> None:
        self.status.start_clock()
        if abandons_branch:
            self.status.take_held_out(None)

    def on_trainers(self, count: int) -> None:
        self.status.take_trainers(count)

    def on_gathered(self, gathered: ipc.Gathered) -> None:
        self.status.take_gathering(gathered.roster, gathered.metrics, gathered.waiting)
        state, reason = self.status.state()
        if state == "stalled" and not self._stall_told:
            self._stall_told = True
            text = f"The run has stalled. {reason}"
            self._bootstrap.events.emit("stalled", text, warning=True, step=self._replica.history.step)
        if gathered.for_caller:
            self._bootstrap.link.send(ipc.Summarised(self.summary()))
