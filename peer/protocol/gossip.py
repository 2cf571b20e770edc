"""How the founder's changes spread."""

from collections.abc import Callable

from potluck.peer.protocol import notes
from potluck.peer.protocol.effects import Call, FetchFiles, SaveManifest
from potluck.peer.protocol.messages import AskManifest, Presence, Status
from potluck.peer.protocol.pacing import SURVEY_SIZE
from potluck.peer.protocol.scheduler import Procedure
from potluck.peer.protocol.signing import Signed
from potluck.peer.protocol.state import NodeState


class ManifestGossip:
    """Merges other peers' manifests into ours, by anti-entropy: the peer with the lower version pulls.

    A change is adopted only once its files and the manifest are on disk.
    """

    def __init__(self, state: NodeState, visit: Callable[[str], None]) -> None:
        self._state = state
        self._visit = visit
        self._merging = False

    def is_news(self, message: Status | Presence) -> bool:
        return self._state.known_run is not None and message.version > self._state.run.version

    def pull(self, peer: str, timeout: float) -> Procedure[None]:
        yield from self.merge((yield Call(peer, AskManifest(), Signed, timeout)), peer)

    def merge(self, signed: Signed, donor: str) -> Procedure[None]:
        state = self._state
        theirs = state.open_manifest(signed)
        yield from state.scheduler.until(lambda: not self._merging)
        # A new relay knows the run only from its invite.
        merged = state.run.merged(theirs) if state.known_run else theirs
        if merged is not state.known_run:
            self._merging = True
            try:
                yield FetchFiles(merged, donor)
                yield SaveManifest(merged)
            finally:
                self._merging = False
            state.adopt_run(merged.merged(state.run) if state.known_run else merged)
            state.trace(f"adopts the founder's changes from {donor}")
            state.tell(notes.Amended(state.run.signed))
            peers = list(state.env.connected_peers())  # they pull when they see our version
            for peer in peers if state.leader == state.me else peers[:SURVEY_SIZE]:
                self._visit(peer)
