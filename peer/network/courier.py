"""Carries a founder's new manifest to the run's peers, for a command that is not a peer itself."""

import asyncio
import contextlib

from potluck.peer.errors import UsageError
from potluck.peer.network import ipc
from potluck.peer.network.gate import UnreachableError
from potluck.peer.network.scout import SURVEY_SECONDS, SURVEY_SIZE
from potluck.peer.network.service import Service
from potluck.peer.network.state import State
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.messages import Announce, AskManifest, Status
from potluck.peer.protocol.signing import Signed

_DELIVERY_SECONDS = 3600  # a peer answers once it has fetched any new text


class Courier:
    def __init__(self, state: State, service: Service) -> None:
        self._state, self._service = state, service
        self._steps: dict[str, int] = {}

    async def look_around(self) -> ipc.Surveyed:
        await asyncio.gather(*map(self._visit, self._service.gate.book.peers()[:SURVEY_SIZE]))
        return ipc.Surveyed(self._state.run.signed, self._steps)

    async def _visit(self, peer: str) -> None:
        state = self._state
        with contextlib.suppress(UnreachableError, UsageError):
            status = await self._service.ask(peer, Status(state.profile), Status, SURVEY_SECONDS)
            run = Run.open(await self._service.ask(peer, AskManifest(), Signed, SURVEY_SECONDS))
            if run.amends(state.run):
                state.adopt_run(run)
            self._steps[peer] = status.step

    async def deliver(self, note: ipc.Deliver) -> ipc.Delivered:
        self._state.adopt_run(Run.open(note.manifest))

        async def deliver_to(peer: str) -> bool:
            with contextlib.suppress(UnreachableError):
                return bool(await self._service.ask(peer, Announce(note.manifest), bool, _DELIVERY_SECONDS))
            return False

        return ipc.Delivered(sum(await asyncio.gather(*map(deliver_to, note.peers))))
