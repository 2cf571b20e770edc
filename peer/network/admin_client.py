"""Errands in a run for a command that is not a peer itself: steering, `potluck status` and `potluck doctor`."""

import asyncio
import contextlib
import time

from potluck.peer.errors import DamagedError, PotluckError, RefusedError, UnreachableError, UsageError
from potluck.peer.network import ipc
from potluck.peer.network.scout import SURVEY_SECONDS, SURVEY_SIZE
from potluck.peer.network.service import Service
from potluck.peer.network.state import State
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.messages import Announce, AskManifest, AskRoster, AskSummary, DialBack, Roster, Status
from potluck.peer.protocol.signing import Signed
from potluck.peer.protocol.summary import Summary

DELIVERY_SECONDS = 3600  # a peer answers once it has fetched any new text


class AdminClient:
    def __init__(self, state: State, service: Service) -> None:
        self._state, self._service = state, service
        self._steps: dict[str, int] = {}
        self._trainers: set[str] = set()

    async def look_around(self) -> ipc.Surveyed:
        await asyncio.gather(*map(self._visit, self._service.transport.book.peers()[:SURVEY_SIZE]))
        return ipc.Surveyed(self._state.run.signed, self._steps, len(self._trainers))

    async def _visit(self, peer: str) -> None:
        state = self._state
        with contextlib.suppress(UnreachableError, UsageError, DamagedError):
            status = await self._service.ask(peer, Status(state.profile), Status, SURVEY_SECONDS)
            run = Run.open(await self._service.ask(peer, AskManifest(), Signed, SURVEY_SECONDS))
            state.adopt_run(state.run.merged(run))
            self._steps[peer] = status.step
            self._trainers |= {peer} if status.profile.trains else set()
            if status.leader == peer:  # only it knows of those that cannot be dialled
                roster = await self._service.ask(peer, AskRoster(), Roster | None, SURVEY_SECONDS)
                self._trainers |= {other for other, attendee in (roster or {}).items() if attendee.profile.trains}

    async def deliver(self, note: ipc.Deliver) -> ipc.Delivered:
        self._state.adopt_run(Run.open(note.manifest))

        async def deliver_to(peer: str) -> bool:
            with contextlib.suppress(UnreachableError):
                return bool(await self._service.ask(peer, Announce(note.manifest), bool, DELIVERY_SECONDS))
            return False

        return ipc.Delivered(sum(await asyncio.gather(*map(deliver_to, note.peers))))

    async def fetch_summary(self) -> ipc.Summarised:
        """From an auxiliary peer if there is one, since only those know the held-out loss."""
        book, found = self._service.transport.book, dict[str, Status | UnreachableError]()

        async def ask(peer: str) -> None:
            try:
                found[peer] = status = await self._service.ask(
                    peer, Status(self._state.profile), Status, SURVEY_SECONDS
                )
                book.learn(status.addresses)
            except UnreachableError as error:
                found[peer] = error

        for _ in ("those that we know", "those that they name"):
            if not any(isinstance(s, Status) and s.current and not s.profile.trains for s in found.values()):
                await asyncio.gather(*(ask(peer) for peer in book.peers()[:SURVEY_SIZE] if peer not in found))
        current = {peer: status for peer, status in found.items() if isinstance(status, Status) and status.current}
        for peer in sorted(current, key=lambda peer: current[peer].profile.trains):
            with contextlib.suppress(UnreachableError):
                return ipc.Summarised(
                    await self._service.ask(peer, AskSummary(), Summary, 2 * self._state.failure_timeout)
                )
        first = found[book.peers()[0]]
        cause = "no peer that holds the run answers" if isinstance(first, Status) else first
        raise (UsageError if isinstance(first, RefusedError) else PotluckError)(
            f"cannot read the run's status: {cause}"
        )

    async def probe(self) -> ipc.Probed:
        transport = self._service.transport
        return ipc.Probed(list(transport.addresses), await asyncio.gather(*map(self._probe, transport.book.initial)))

    async def _probe(self, peer: str) -> ipc.Probe:
        state, transport = self._state, self._service.transport
        address = transport.book.initial[peer][0] or peer
        try:
            await transport.admit(peer)
            began = time.monotonic()
            status = await self._service.ask(peer, Status(state.profile), Status, state.failure_timeout)
            seconds = time.monotonic() - began
            back = state.profile.dialable and await self._service.ask(peer, DialBack(), bool, state.failure_timeout)
        except UnreachableError as error:
            return ipc.Probe(address, str(error), refused=isinstance(error, RefusedError))
        return ipc.Probe(address, None, False, seconds, transport.clock_offsets[peer], back, status.profile.relays)
