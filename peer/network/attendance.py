"""A member's side of one round, under one leader."""

import asyncio
import contextlib
import itertools
import time

from msgspec.structs import replace

from potluck.peer.errors import UnreachableError
from potluck.peer.network import ipc
from potluck.peer.network.allreduce import AllReduce
from potluck.peer.network.service import Service
from potluck.peer.network.state import State
from potluck.peer.protocol import notes, spans, validation
from potluck.peer.protocol.messages import Committed, Heartbeat, NoPlace, NotLeading, Outcome, RoundState, Twin, Verdict
from potluck.peer.protocol.pacing import report_delay

_serials = itertools.count(1)
_MOST_CALLS = 3  # in flight for progress alone
_WAIT_BEFORE_SAYING_SO = 3.0

Ending = Committed | NotLeading | NoPlace | Twin | UnreachableError


class Attendance:
    def __init__(self, state: State, service: Service, leader: str) -> None:
        self._state, self._service, self.leader = state, service, leader
        self._parent = state.history.head
        self._began = time.monotonic()
        self._round_state: RoundState | None = None
        self._outcome: Outcome | None = None
        self._exchange: asyncio.Task[None] | None = None
        self._calls: set[asyncio.Task[None]] = set()
        self._sent: Heartbeat | None = None
        self._cut_asked = False
        self._offered_at = self._grouped_at = 0.0
        self.ending: Ending | None = None
        self.repair_from: str | None = None

    @property
    def exchanging(self) -> bool:
        return self._exchange is not None and self.ending is None

    async def attend(self) -> None:
        """Keeps the leader told of where we stand, and does as it directs, until there is an ending."""
        state, report_at = self._state, 0.0
        try:
            while self.ending is None:
                heartbeat, sent, now = self.heartbeat(), self._sent, time.monotonic()
                progressed = sent is not None and heartbeat.samples != sent.samples and self._collecting()
                may_report = progressed and len(self._calls) < _MOST_CALLS
                if sent is None or self._urgent(heartbeat, sent) or (may_report and now >= report_at):
                    self._offered_at = self._offered_at or (now if heartbeat.offer else 0.0)
                    self._sent = replace(heartbeat, serial=next(_serials))
                    self._calls.add(state.tasks.spawn(self._call(self._sent)))
                    left = None if state.due is None else state.due - now
                    report_at, may_report = now + report_delay(left, overlap=bool(state.run.rules.overlap)), False
                await state.changed.wait(report_at - now if may_report else None)
        finally:
            if self._exchange and isinstance(self.ending, Committed):
                held_up = self._grouped_at - (self._offered_at or self._grouped_at)
                state.round_seconds = (held_up, time.monotonic() - self._grouped_at)
            self._drop_attempt()
            for call in self._calls:
                call.cancel()
            if self._cut_asked and not isinstance(self.ending, Committed):
                state.tell(notes.Resume())

    def heartbeat(self) -> Heartbeat:
        state, round_state = self._state, self._round_state
        ready = state.progress.head == self._parent.id
        contribution = self._contribution()
        return Heartbeat(
            serial=0,
            step=self._parent.record.step,
            parent=self._parent.id,
            profile=state.profile,
            hold=state.heartbeat,
            started=state.started,
            ready=ready,
            samples=state.progress.samples if ready else 0,
            beats=state.progress.beats,
            ticks=state.ticks,
            prepared=state.progress.prepared if ready else 0,
            rate=state.progress.rate,
            need=state.progress.need,
            lease=state.lease,
            gaps=state.progress.gaps,
            trainers=round_state.trainers if round_state else 0,
            attempt=round_state.attempt if round_state else "",
            phase=round_state.phase if round_state else None,
            offer=contribution.offer if contribution and round_state and round_state.phase == "preparing" else None,
            outcome=self._outcome,
            diverged=ready and state.progress.diverged,
        )

    def _collecting(self) -> bool:
        return self._round_state is None or self._round_state.phase == "collecting"

    def _contribution(self) -> ipc.Offered | None:
        contribution = self._state.contribution
        return (
            contribution
            if contribution and self._round_state and contribution.attempt == self._round_state.attempt
            else None
        )

    def _urgent(self, new: Heartbeat, old: Heartbeat) -> bool:
        target = self._state.run.at(new.step + 1).target_batch_size
        leased, before = (spans.size(spans.without(new.lease, heartbeat.gaps)) for heartbeat in (new, old))
        return (
            (new.attempt, new.phase, new.offer, new.outcome) != (old.attempt, old.phase, old.offer, old.outcome)
            or (new.phase == "preparing" and new.ticks != old.ticks)
            or old.samples < target <= new.samples
            or (old.need <= before and leased < new.need)
            or leased < min(before, new.need)
        )

    async def _call(self, heartbeat: Heartbeat) -> None:
        try:
            verdict = await self._service.ask(self.leader, heartbeat, Verdict, self._state.failure_timeout)
            if isinstance(verdict, RoundState):
                self._follow(verdict)
            elif isinstance(verdict, Committed) or self.ending is None:
                self.ending = verdict
        except UnreachableError as error:
            self.ending = self.ending or error
        finally:
            self._calls.discard(asyncio.current_task())
            if heartbeat is self._sent:
                self._sent = None
            self._state.changed.fire()

    def _follow(self, round_state: RoundState) -> None:
        state, before = self._state, self._round_state
        if self.ending or (before and before.serial >= round_state.serial):
            return
        self._round_state, state.active_trainers = round_state, (round_state.active_trainers, time.monotonic())
        if round_state.rejected and round_state.rejected != (before.rejected if before else 0):
            state.tell(notes.Reject(round_state.rejected))
        state.due = None if round_state.seconds_left is None else time.monotonic() + round_state.seconds_left
        if not before or (before.lease, before.trainers) != (round_state.lease, round_state.trainers):
            state.lease = round_state.lease
            state.tell(notes.Joined(round_state.trainers, round_state.lease))
        self.repair_from = round_state.repair_from
        if before and before.attempt != round_state.attempt:
            self._drop_attempt()
            if round_state.last_failure:
                text = f"Step {self._parent.record.step + 1} failed, and is tried again: {round_state.last_failure}"
                state.notice("round_failed", text, warning=True, step=self._parent.record.step + 1)
        if round_state.phase == "collecting":
            self._go_on_collecting(round_state)
        elif round_state.phase == "preparing" and (
            not before or (before.attempt, before.phase) != (round_state.attempt, "preparing")
        ):
            self._cut_asked = True
            state.tell(notes.Prepare(round_state.attempt, round_state.counted))
        elif self._exchange is None and any(member.peer == state.me for member in round_state.group):
            self._service.transport.book.learn(round_state.addresses)
            self._exchange, self._grouped_at = state.tasks.spawn(self._take_part(round_state)), time.monotonic()

    def _go_on_collecting(self, round_state: RoundState) -> None:
        state = self._state
        if self._cut_asked:
            self._cut_asked = False
            state.tell(notes.Resume())
        if round_state.repair_from:
            self.ending = NotLeading()
        needed = state.run.at(self._parent.record.step + 1).rules.min_trainers
        if 0 < round_state.trainers < needed and time.monotonic() - self._began > _WAIT_BEFORE_SAYING_SO:
            remedy = ". The founder can lower it with potluck amend"
            state.waiting(f"Waiting for trainers: {round_state.trainers} present, and min_trainers is {needed}{remedy}")

    async def _take_part(self, round_state: RoundState) -> None:
        state, contribution = self._state, self._contribution()
        work = next(member.work for member in round_state.group if member.peer == state.me)
        if work and (not contribution or work != contribution.offer.work):
            self._outcome = Outcome(failure="the group names work that it did not offer")
        elif not any(member.work for member in round_state.group) or not any(
            member.share for member in round_state.group
        ):
            self._outcome = Outcome(failure="the group has no work, or no reducer")
        else:
            works = [member.work for member in round_state.group if member.work]
            exchange = AllReduce(
                self._service,
                round_state.attempt,
                round_state.group,
                state.scheme,
                parts=state.parts if work else None,
                folder=state.folder.journal.incoming,
                stall_timeout=state.args.averaging_timeout,
                largest_result=validation.largest_result(works, state.run.rules.compression),
            )
            self._service.route_parts_to(exchange)
            self._outcome = await exchange.complete()
            if self._outcome.result:
                state.held = self._outcome.result, exchange.result
        state.changed.fire()

    def _drop_attempt(self) -> None:
        if self._exchange:
            self._exchange.cancel()
            self._service.route_parts_to(None)
        self._exchange = self._outcome = self._state.contribution = None
        self._state.parts, self._offered_at = (), 0.0

    async def say_goodbye(self) -> None:
        """Spares the others the wait for a member that will not come."""
        with contextlib.suppress(UnreachableError):
            await self._service.ask(self.leader, replace(self.heartbeat(), leaving=True), Verdict, 1.0)
