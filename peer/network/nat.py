"""Whether others can dial this peer, and a relay for when they cannot."""

import asyncio
import contextlib

from msgspec.structs import replace

from potluck.peer.config import multiaddrs
from potluck.peer.errors import UnreachableError
from potluck.peer.network.host import Host
from potluck.peer.network.service import Service
from potluck.peer.protocol import notes
from potluck.peer.protocol.messages import DialBack, Ping, Profile, Status
from potluck.peer.protocol.pacing import SURVEY_SECONDS

_WATCH_SECONDS = 5.0


class Nat:
    """Tests by a dial-back whether others can reach this peer, and moves it behind a libp2p circuit relay if not."""

    def __init__(self, host: Host, service: Service, relay: str | None) -> None:
        self._host = host
        self._state = host.state
        self._service = service
        self._relay = relay
        if relay:
            service.transport.addresses = (f"{relay}/p2p-circuit",)

    async def check(self, peer: str) -> Profile:
        profile, transport = self._state.profile, self._service.transport
        if self._relay or not profile.dialable:
            return profile
        if await self._service.ask(peer, DialBack(), bool, self._state.failure_timeout):
            return profile
        text = f"This peer cannot be dialled at {', '.join(multiaddrs.furthest(list(transport.addresses)))}"
        remedy = "forward a port to it and set announce_maddrs"
        if profile.relays:
            self._host.notice("undialable", f"{text}, so it can relay for nobody: {remedy}", warning=True)
            return profile
        await self._move_to_relay()
        self._host.notice("undialable", f"{text}, so it works through those that can. To share the averaging, {remedy}")
        return replace(profile, dialable=False)

    async def _move_to_relay(self) -> None:
        """Returns only if no initial peer is a relay."""
        state, book = self._state, self._service.transport.book
        for peer, addresses in book.initial.items():
            with contextlib.suppress(UnreachableError):
                status = await self._service.ask(peer, Status(state.profile), Status, SURVEY_SECONDS)
                if status.profile.relays and addresses[0]:
                    await self._start_again(f"{addresses[0]}/p2p/{peer}")

    async def _start_again(self, relay: str) -> None:
        self._host.tell(notes.Lost("it needs a place at its relay", relay))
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
