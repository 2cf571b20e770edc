"""Finds two running processes that share one identity, and ends the later one.

The two cannot dial each other, so any peer that both talk to carries word between them. It names the later process to
the earlier one, which signs an eviction of it, and hands that on. Only a process that holds the key, and that has run
since the later one started, can sign its number. So neither a restart nor a liar can end a peer.
"""

from dataclasses import dataclass

from potluck.peer.errors import UsageError
from potluck.peer.protocol.messages import Eviction, Heartbeat, RoundState, Status, Twins
from potluck.peer.protocol.signing import verify
from potluck.peer.protocol.state import NodeState

_PURPOSE = "eviction"
_MOST_PEERS = 2048
_SECONDS = 60.0  # for which two processes are spoken of, after one has been heard in place of the other


@dataclass
class _Sighting:
    last: int
    newest: int = 0  # of the last two
    switched_at: float | None = None
    eviction: Eviction | None = None


class TwinDetector:
    """Reads the process numbers in messages, and says what to add to ours. It raises if this process is evicted."""

    def __init__(self, state: NodeState) -> None:
        self._state = state
        self._sightings: dict[str, _Sighting] = {}
        self._eviction: Eviction | None = None

    def observe(self, peer: str, message: object) -> None:
        if not isinstance(message, Heartbeat | RoundState | Status) or peer == self._state.me:
            return
        seen = self._sightings[peer] = self._sightings.pop(peer, _Sighting(message.process))
        if len(self._sightings) > _MOST_PEERS:
            del self._sightings[next(iter(self._sightings))]
        if message.process != seen.last:
            seen.newest, seen.switched_at = max(seen.last, message.process), self._state.now
            seen.last = message.process
        if twins := message.twins:
            seen.eviction = twins.evicts or seen.eviction
            self._heed(twins)

    def _heed(self, twins: Twins) -> None:
        key, process = self._state.config.key, self._state.config.process
        evicted = twins.evicted
        if evicted and evicted.process == process and verify(key.public, _PURPOSE, _bytes(process), evicted.signature):
            raise UsageError(
                "another running peer has this identity: give each its own output_dir and identity_path. "
                "In a copy of a peer's folder, delete identity.key"
            )
        if twins.newest > process and not (self._eviction and self._eviction.process == twins.newest):
            self._eviction = Eviction(twins.newest, key.sign(_PURPOSE, _bytes(twins.newest)))
            self._state.trace("evicts a later process that has its identity")

    def note_for(self, peer: str) -> Twins | None:
        seen = self._sightings.get(peer)
        if seen and seen.switched_at is not None and self._state.now - seen.switched_at < _SECONDS:
            return Twins(seen.newest, seen.eviction, self._eviction)
        return Twins(evicts=self._eviction) if self._eviction else None


def _bytes(process: int) -> bytes:
    return str(process).encode()
