"""Gathers who is present and what they report, for the auxiliary peer and for `potluck status`."""

import asyncio
import contextlib
import time

from potluck.peer.errors import PotluckError, UnreachableError
from potluck.peer.network import ipc
from potluck.peer.network.dht import Dht
from potluck.peer.network.host import Host
from potluck.peer.network.service import Service
from potluck.peer.protocol.messages import AskRoster, Metrics, Roster
from potluck.peer.protocol.pacing import SURVEY_SECONDS, crowd
from potluck.peer.protocol.summary import Summary

_FRESH_SECONDS = 1.0
_SPACING_SECONDS = 10.0  # storing metrics in the DHT costs as many bytes as the calls of a whole round


class MetricsCollector:
    """Publishes this peer's metrics, and gathers the others'. No round waits for either."""

    def __init__(self, host: Host, service: Service) -> None:
        self._host = host
        self._state = host.state
        self._service = service
        self.dht: Dht | None = None
        self._own: ipc.Publish | None = None
        self._metrics: dict[str, Metrics] = {}
        self._looking: asyncio.Task[None] | None = None
        self._summary: Summary | None = None
        self._summarised_at = 0.0
        self._summarising = asyncio.Lock()

    def publish(self, note: ipc.Publish) -> None:
        self._own = note

    async def keep_publishing(self, dht: Dht) -> None:
        self.dht = dht
        while await self._host.changed.until(lambda: self._own, None):
            note, self._own = self._own, None
            assert note is not None
            spacing = crowd(self._state.swarm_size)
            await dht.publish(note.metrics, spacing * note.lifetime)
            await asyncio.sleep(spacing * min(_SPACING_SECONDS, note.lifetime / 2))

    async def _look_in_dht(self) -> None:
        if self.dht:
            self._metrics = await self.dht.gather(Metrics)

    async def gather(self, *, for_caller: bool = False) -> None:
        state, roster = self._state, None
        if not self._looking or self._looking.done():
            self._looking = self._host.tasks.spawn(self._look_in_dht())
        await asyncio.wait([self._looking], timeout=SURVEY_SECONDS)  # departed peers can slow a look-up down
        if state.leader:
            with contextlib.suppress(UnreachableError):
                roster = await self._service.ask(state.leader, AskRoster(), Roster | None, SURVEY_SECONDS)
        self._host.tell(ipc.Gathered(self._metrics, roster, for_caller, state.obstacle))

    def take(self, summary: Summary) -> None:
        self._summary, self._summarised_at = summary, time.monotonic()

    async def summary(self) -> Summary | None:
        state = self._state
        async with self._summarising:
            if time.monotonic() - self._summarised_at > _FRESH_SECONDS:
                if not state.current:
                    raise PotluckError("it is not up to date itself")
                self._summary = None
                await self.gather(for_caller=True)
                await self._host.changed.until(lambda: self._summary, state.failure_timeout)
            return self._summary
