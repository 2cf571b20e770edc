"""Who comes and goes, and the trainers' signed metrics, as the auxiliary peer gathers them."""

import time

import msgspec

from potluck.peer.network import ipc
from potluck.peer.optim.session import Session
from potluck.peer.protocol.messages import Metrics, Roster


class Monitor:
    def __init__(self, session: Session, refresh_period: float) -> None:
        self._session, self._period = session, refresh_period
        self._events = session.bootstrap.events
        self._due = time.monotonic()
        self._reported: dict[str, Metrics] = {}
        self._present: Roster = {}
        session.engine.on_gathered = self._take

    def gather_if_due(self) -> float:
        """Returns the seconds until it is next due."""
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + self._period
            self._session.bootstrap.link.send(ipc.GatherMetrics())
        return self._due - time.monotonic()

    def _take(self, gathered: ipc.Gathered) -> None:
        if gathered.roster is None:
            return
        step = self._session.replica.history.step
        for peer in self._present.keys() - gathered.roster.keys():
            name = self._present[peer].nickname or self._present[peer].name
            self._events.emit("peer_left", f"{name} has left, or lost its link", step=step, peer=peer)
        self._present = gathered.roster
        # Metrics outlive their trainer by statistics_expiration.
        speeds = [entry.samples_per_second for peer, entry in gathered.metrics.items() if peer in self._present]
        if gathered.metrics and gathered.metrics != self._reported:
            self._reported = gathered.metrics
            self._events.emit(
                "metrics",
                f"Trainers reporting: {len(speeds)}, able to process {sum(speeds):.1f} samples/s",
                step=step,
                trainers=len(speeds),
                samples_per_second=sum(speeds),
                peers=msgspec.to_builtins(gathered.metrics),
            )
