"""Whether others can dial this peer, and a relay for when they cannot."""

import asyncio
import contextlib

from msgspec.structs import replace

from potluck.peer.config import multiaddrs
from potluck.peer.errors import UnreachableError
from potluck.peer.network.scout import SURVEY_SECONDS
from potluck.peer.network.service import Service
from potluck.peer.network.state import State
from potluck.peer.protocol import notes
from potluck.peer.protocol.messages import DialBack, Ping, Status

_WATCH_SECONDS = 5.0


class Nat:
    def __init__(self, state: State, service: Service, relay: str | None) -> None:
        self._state, self._service, self._relay = state, service, relay
        if relay:
            service.transport.addresses = (f"{relay}/p2p-circuit",)
            state.profile = replace(state.profile, dialable=True, relayed=True)

    async def check(self, host: str) -> None:
        state, transport = self._state, self._service.transport
        if self._relay or not state.profile.dialable:
            return
        if await self._service.ask(host, DialBack(), bool, state.failure_timeout):
            return
        text = f"This peer cannot be dialled at {', '.join(multiaddrs.furthest(list(transport.addresses)))}"
        remedy = "forward a port to it and set announce_maddrs"
        if state.profile.relays:
            return state.notice("undialable", f"{text}, so it can relay for nobody: {remedy}", warning=True)
        await self._move_to_relay()
        state.notice("undialable", f"{text}, so it works through those that can. To share the averaging, {remedy}")
        state.profile = replace(state.profile, dialable=False)

    async def _move_to_relay(self) -> None:
        """Returns only if no initial peer is a relay."""
        state, book = self._state, self._service.transport.book
        for peer, addresses in book.initial.items():
            with contextlib.suppress(UnreachableError):
                status = await self._service.ask(peer, Status(state.profile), Status, SURVEY_SECONDS)
                if status.profile.relays and addresses[0]:
                    await self._start_again(f"{addresses[0]}/p2p/{peer}")

    async def _start_again(self, relay: str) -> None:
        self._state.tell(notes.Lost("it needs a place at its relay", relay))
        await asyncio.Event().wait()

    async def keep_relay(self) -> None:
        """libp2p waits an hour before it asks a relay that it has lost for a place again."""
        seen: object = None
        while self._relay:
            try:
                peer = multiaddrs.split_peer(self._relay)[1]
                process = await self._service.ask(peer, Ping(), int, self._state.failure_timeout)
                if seen not in (None, process):
                    await self._start_again(self._relay)
                seen = process
            except UnreachableError:
                seen = "lost"
            await asyncio.sleep(_WATCH_SECONDS)
