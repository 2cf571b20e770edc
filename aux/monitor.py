"""The trainers' signed metrics, as the auxiliary peer gathers them from the DHT."""

import time

import msgspec

from potluck.peer.network import ipc
from potluck.peer.optimizer.participation import Participation
from potluck.peer.protocol.messages import Metrics


class Monitor:
    def __init__(self, participation: Participation, refresh_period: float) -> None:
        self._participation, self._period = participation, refresh_period
        self._due = time.monotonic()
        self._reported: dict[str, Metrics] = {}
        participation.engine.on_metrics = self._report

    def gather_if_due(self) -> float:
        """Returns the seconds until it is next due."""
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + self._period
            self._participation.membership.link.send(ipc.GatherMetrics())
        return self._due - time.monotonic()

    def _report(self, metrics: dict[str, Metrics]) -> None:
        if not metrics or metrics == self._reported:
            return
        self._reported = metrics
        head = self._participation.replica.history.head.record
        # Metrics outlive their trainer by statistics_expiration, so only those in the last step count as present.
        speeds = [entry.samples_per_second for peer, entry in metrics.items() if head.member(peer)]
        self._participation.membership.events.emit(
            "metrics",
            f"Trainers reporting: {len(speeds)}, able to process {sum(speeds):.1f} samples/s",
            step=head.step,
            trainers=len(speeds),
            samples_per_second=sum(speeds),
            peers=msgspec.to_builtins(metrics),
        )
