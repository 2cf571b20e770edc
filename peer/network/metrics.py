"""Gathers who is present and what they report, for the auxiliary peer and for `potluck status`."""

import asyncio
import contextlib
import time

from potluck.peer.errors import PotluckError, UnreachableError
from potluck.peer.network import ipc
from potluck.peer.network.scout import SURVEY_SECONDS, Scout
from potluck.peer.network.service import Service
from potluck.peer.network.state import State
from potluck.peer.protocol.messages import AskRoster, Metrics, Roster
from potluck.peer.protocol.summary import Summary

_FRESH_SECONDS = 1.0


class MetricsCollector:
    def __init__(self, state: State, service: Service, scout: Scout) -> None:
        self._state, self._service, self._scout = state, service, scout
        self._metrics: dict[str, Metrics] = {}
        self._looking: asyncio.Task[None] | None = None
        self._summary: Summary | None = None
        self._summarised_at, self._summarising = 0.0, asyncio.Lock()

    async def _look_in_dht(self) -> None:
        if self._scout.dht:
            self._metrics = await self._scout.dht.gather(Metrics)

    async def gather(self, *, for_caller: bool = False) -> None:
        state, roster = self._state, None
        if not self._looking or self._looking.done():
            self._looking = state.tasks.spawn(self._look_in_dht())
        await asyncio.wait([self._looking], timeout=SURVEY_SECONDS)  # departed peers can slow a look-up down
        if state.leader:
            with contextlib.suppress(UnreachableError):
                roster = await self._service.ask(state.leader, AskRoster(), Roster | None, SURVEY_SECONDS)
        state.tell(ipc.Gathered(self._metrics, roster, for_caller))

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
                await state.changed.until(lambda: self._summary, state.failure_timeout)
            return self._summary
