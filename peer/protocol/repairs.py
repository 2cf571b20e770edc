"""Tells a rare repair, which rounding can cause, from repairs that will never end."""

from potluck.peer.errors import UsageError

_MOST_IN_A_ROW = 3
_LASTING_STEPS = 64  # a repair that holds for this long has worked


class Repairs:
    """Counts the repairs of this peer's weights, and ends the peer if several in a row do not hold."""

    def __init__(self) -> None:
        self._in_a_row = self._ended_at = 0

    def check(self, step: int, sync: str) -> None:
        """This peer has been found to have drifted at `step`."""
        if step - self._ended_at >= _LASTING_STEPS:
            self._in_a_row = 0
        if self._in_a_row >= _MOST_IN_A_ROW:
            remedy = "use the same optimizer and torch version as they do, and let nothing else change the weights"
            remedy += ", or found the run with sync: local, which allows for that" if sync == "gradients" else ""
            raise UsageError(
                f"this peer's weights have drifted from the swarm's again, after {self._in_a_row} repairs that each "
                f"held for under {_LASTING_STEPS} steps. It computes a step differently from the other peers: {remedy}"
            )

    def count(self, step: int) -> None:
        """A repair has ended at `step`. The steps that passed during it do not show that it holds."""
        self._in_a_row += 1
        self._ended_at = step
