"""The leader's side of a round: feeds members' calls and the time to a Round, and answers with its decisions."""

import asyncio
import secrets
import time
from collections import deque

from msgspec.structs import replace

from potluck.peer.network.allreduce import share_out
from potluck.peer.network.scout import Scout
from potluck.peer.network.state import Signal, State
from potluck.peer.network.transport import Transport
from potluck.peer.protocol import notes
from potluck.peer.protocol.messages import Attendee, Committed, Heartbeat, NoPlace, NotLeading, Roster, Twin, Verdict
from potluck.peer.protocol.pacing import HEARTBEAT_INTERVAL
from potluck.peer.protocol.round import Round

_TICK = 0.1
_PROBE_AFTER = 1.5 * HEARTBEAT_INTERVAL


class Desk:
    def __init__(self, state: State, transport: Transport, scout: Scout) -> None:
        self._state, self._transport, self._scout = state, transport, scout
        self._round: Round | None = None
        self._committed: dict[str, Committed] = {}  # by parent: our last record, perhaps not yet in our own history
        self._committed_at = 0.0
        self._changed = Signal()
        self._calls: dict[str, Signal] = {}
        self._known: object = None
        self._processes: dict[str, list[int]] = {}  # the last two that called under each id
        self._twins: deque[int] = deque(maxlen=64)

    def close(self) -> None:
        self._round = None
        self._calls, calls = {}, self._calls
        for call in (self._changed, *calls.values()):
            call.fire()

    async def lead(self) -> None:
        """Leads the round after our head until cancelled."""
        state = self._state
        self._round = round = Round(
            state.run,
            state.history,
            state.me,
            name=secrets.token_hex(8),
            averaging_expiration=state.args.averaging_expiration,
            share_out=share_out,
            now=time.monotonic(),
            began=self._committed_at if state.history.head.record.parent in self._committed else None,
        )
        self._changed.fire()
        for peer in self._scout.silent_peers():
            round.lose(peer, time.monotonic())  # it has had its wait, as the leader before us
        probes: dict[str, asyncio.Task[None]] = {}
        try:
            while True:
                slept_at = time.monotonic()
                await asyncio.sleep(_TICK)
                if (
                    time.monotonic() - slept_at > state.failure_timeout / 2
                ):  # we were frozen, and the others may have gone on
                    await self._scout.survey()
                if round.reputation.leader_is_unfit:  # while we restart, the others elect another
                    return state.tell(notes.Lost("its exchanges keep failing"))
                now = time.monotonic()
                round.run = state.run
                # On a thin link calls queue behind the exchange's data. A frozen member soon stops all of that.
                congested = round.phase == "exchanging" and now - self._transport.streamed_at < state.failure_timeout
                for peer in () if congested else round.silent(state.failure_timeout, now):
                    self._scout.found_silent(peer)
                    round.lose(peer, now)
                for peer in round.silent(_PROBE_AFTER, now):
                    if peer not in probes or probes[peer].done():
                        probes[peer] = state.tasks.spawn(self._probe(round, peer))
                if held_for := round.held_for(now):
                    name = self._scout.name_of(held_for[0])
                    state.waiting(f"Waiting for {name} to catch up: steps come faster than it can fetch them")
                round.advance(now)
                self._announce(round)
        finally:
            for probe in probes.values():
                probe.cancel()
            if self._round is round:
                self.close()

    async def _probe(self, round: Round, peer: str) -> None:
        """Tells a dead member from a slow one, and asks whether it holds a record that we lack."""
        if await self._scout.visit(peer, self._state.failure_timeout) is None:
            round.lose(peer, time.monotonic())
        await asyncio.sleep(HEARTBEAT_INTERVAL)

    async def hear(self, peer: str, heartbeat: Heartbeat) -> Verdict:
        def leading() -> Round | None:
            return self._round if self._round and self._round.parent.id == heartbeat.parent else None

        if self._is_twin(peer, heartbeat.started):
            return Twin()
        if not heartbeat.leaving:
            # The caller may have stored the last step a moment before we have.
            await self._changed.until(lambda: leading() or self._record_after(heartbeat), HEARTBEAT_INTERVAL)
        if round := leading():
            if not round.has_place_for(peer):
                return NoPlace()
            round.hear(peer, heartbeat, time.monotonic(), self._scout.name_of(peer))
            self._announce(round)
            call = self._calls.setdefault(peer, Signal())
            call.fire()  # releases the call that this one replaces
            await call.until(
                lambda: (
                    leading() is not round
                    or not round.is_latest(peer, heartbeat)
                    or round.has_news_for(peer, heartbeat)
                ),
                heartbeat.hold,
            )
            if leading() is round and round.record is None and peer in round.members:
                round_state = round.round_state_for(peer, time.monotonic())
                reducers = [member.peer for member in round_state.group if member.share]
                return replace(round_state, addresses=self._scout.addresses_of(reducers))
        if committed := self._record_after(heartbeat):
            return committed
        if self._state.known_history and not self._state.history.holds(heartbeat.step, heartbeat.parent):
            self._scout.look_at(peer)
        return NotLeading()

    def hear_catching_up(self, peer: str, step: int) -> None:
        if self._round:
            self._round.hear_catching_up(peer, step, time.monotonic())

    async def roster(self) -> Roster | None:
        def all_have_called() -> bool:
            return self._round is not None and all(map(self._round.heartbeats().get, self._round.members))

        deadline = time.monotonic() + HEARTBEAT_INTERVAL
        while not all_have_called() and time.monotonic() < deadline:  # as they do within moments of a step
            await asyncio.sleep(_TICK / 10)
        if self._round is None:
            return None
        scout = self._scout
        return {
            peer: Attendee(scout.name_of(peer), scout.nickname_of(peer), s.profile, s.rate, s.samples, s.diverged)
            for peer, s in self._round.heartbeats().items()
        }

    def _is_twin(self, peer: str, started: int) -> bool:
        """A restart replaces a process for good. If the earlier one calls again, both are running."""
        seen = self._processes.pop(peer, [])
        if started not in self._twins:
            if seen[:-1] == [started]:
                self._twins.append(seen.pop())
            elif started not in seen:
                seen = [*seen[-1:], started]
        self._processes[peer] = seen
        if len(self._processes) > 2 * self._state.run.rules.target_group_size:
            del self._processes[next(iter(self._processes))]
        return started in self._twins

    def _record_after(self, heartbeat: Heartbeat) -> Committed | None:
        step = self._state.known_history and self._state.history.after(heartbeat.parent)
        return Committed(step.signed) if step else self._committed.get(heartbeat.parent)

    def _announce(self, round: Round) -> None:
        known = (round.attempt, round.phase, round.trainers, round.record is None)
        if known != self._known:
            self._known = known
            if round.record:
                self._committed = {round.parent.id: Committed(self._state.key.sign_value(round.record))}
                self._committed_at = round.committed_at
            for call in self._calls.values():
                call.fire()
