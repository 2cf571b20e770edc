"""Which peers have lately failed us."""

from collections import deque

from potluck.peer.errors import SilentError
from potluck.peer.protocol.state import NodeState

_REMEMBERED_DOWNLOADS = 32


class FailureDetector:
    """Suspects a peer once it has let a timeout pass, so that nobody waits for it twice.

    It is unreliable in the sense of Chandra and Toueg: a suspect may only be slow. Suspicion therefore ends when the
    peer is heard from, or after `metadata_expiration`, and never changes what is committed.
    """

    def __init__(self, state: NodeState) -> None:
        self._state = state
        self._suspected_at: dict[str, float] = {}
        self._refusals: dict[str, tuple[float, float]] = {}  # when each first and last declined to lead this round
        self._failed_downloads: deque[tuple[str | None, float]] = deque(maxlen=_REMEMBERED_DOWNLOADS)

    @property
    def _horizon(self) -> float:
        return self._state.now - self._state.args.metadata_expiration

    def suspect(self, peer: str) -> None:
        if peer not in self._suspected_at:
            self._state.trace(f"suspects {peer}")
        self._suspected_at[peer] = self._state.now

    def heard_from(self, peer: str) -> None:
        self._suspected_at.pop(peer, None)

    def suspects(self) -> list[str]:
        self._suspected_at = {peer: at for peer, at in self._suspected_at.items() if at > self._horizon}
        return list(self._suspected_at)

    def call_failed(self, error: Exception) -> None:
        """A peer that has died fails a call at once, and costs nothing to call again."""
        if isinstance(error, SilentError):
            self.suspect(error.peer)

    def download_failed(self, donor: str | None, error: Exception) -> None:
        self._failed_downloads.append((donor, self._state.now))
        self.call_failed(error)

    def failed_downloads(self, donor: str) -> int:
        return sum(peer == donor and at > self._horizon for peer, at in self._failed_downloads)

    def declined_to_lead(self, peer: str) -> bool:
        """Notes that it has, and returns whether that was not the first time."""
        again, now = peer in self._refusals, self._state.now
        self._refusals[peer] = self._refusals.get(peer, (now, now))[0], now
        return again

    def will_not_lead(self) -> set[str]:
        """An honest peer declines only until it has looked round itself."""
        longest = 2 * self._state.failure_timeout
        return {peer for peer, (first, last) in self._refusals.items() if last - first > longest}

    def forget_refusals(self) -> None:
        self._refusals = {}
