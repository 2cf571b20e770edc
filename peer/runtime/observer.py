"""How the engine tells the rest of a peer what has happened to its replica."""

from dataclasses import dataclass

from potluck.peer.network import ipc
from potluck.peer.protocol import notes
from potluck.peer.protocol.history import Step
from potluck.peer.telemetry.hints import RoundTimes


@dataclass(frozen=True)
class Applied:
    """A step that the replica has just taken in, and what the round was like at this peer."""

    step: Step
    digest: str  # of the shared weights after it
    traffic: notes.Apply
    times: RoundTimes
    waiting_share: float  # of the last few rounds
    samples_per_second: float


class Observer:
    """Is called under the engine's lock, so the replica stands still meanwhile, and no call may take long."""

    def on_step(self, applied: Applied) -> None:
        """Called once for each step, even if a repair goes over it again."""

    def on_state_loaded(self, *, abandons_branch: bool) -> None:
        """The replica has been founded, resumed or downloaded, and so may stand at any step."""

    def on_amended(self) -> None:
        """The replica's run has a change by the founder."""

    def on_trainers(self, count: int) -> None:
        """The leader has said how many trainers are present."""

    def on_gathered(self, gathered: ipc.Gathered) -> None:
        """The network process has found out who is present, and what they report."""
