"""Who comes and goes, and the trainers' signed metrics, as the auxiliary peer gathers them."""

import time

import msgspec

from potluck.peer.network import ipc
from potluck.peer.optim.session import Session
from potluck.peer.protocol.divergence import Divergence
from potluck.peer.protocol.messages import Metrics, Roster
from potluck.peer.runtime.observer import Observer


class Monitor(Observer):
    """Asks for a gathering every `refresh_period`, records its events, and halts if all trainers have diverged."""

    def __init__(self, session: Session, refresh_period: float) -> None:
        self._session = session
        self._period = refresh_period
        self._events = session.bootstrap.events
        self._due = time.monotonic()
        self._reported: dict[str, Metrics] = {}
        self._present: Roster = {}
        self._gathered_at_step = 0

    def gather_if_due(self) -> float:
        """Returns the seconds until it is next due."""
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + self._period
            self._session.bootstrap.link.send(ipc.GatherMetrics())
        return self._due - time.monotonic()

    def on_gathered(self, gathered: ipc.Gathered) -> None:
        self._heed_trainers(gathered.roster or {})
        if gathered.roster is None or gathered.for_caller:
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

    def _heed_trainers(self, roster: Roster) -> None:
        """Only trainers learn that sound-looking weights give no finite loss, so this peer takes their word."""
        replica = self._session.replica
        same_step = self._gathered_at_step == replica.history.step  # or else the roster may be of another
        self._gathered_at_step = replica.history.step
        trainers = [entry for entry in roster.values() if entry.profile.trains]
        heeds = replica.weights and same_step and replica.rules.detect_divergence
        if heeds and replica.run.accepts(replica.history.head) and trainers and all(t.diverged for t in trainers):
            replica.halt(Divergence.at(replica.history, "its trainers get no finite loss"))
            self._session.engine.report_divergence()
