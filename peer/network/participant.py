"""A peer's life in the swarm: reach it, catch up, and attend one round after another."""

import asyncio
import contextlib
import itertools
import time

from potluck.peer.checkpoint.archive import Archive
from potluck.peer.errors import DamagedError, RefusedError, SilentError, UnreachableError, UsageError
from potluck.peer.network.admin_client import DELIVERY_SECONDS
from potluck.peer.network.attendance import Attendance
from potluck.peer.network.catchup import CatchUp
from potluck.peer.network.desk import Desk
from potluck.peer.network.metrics import MetricsCollector
from potluck.peer.network.nat import Nat
from potluck.peer.network.repairs import Repairs
from potluck.peer.network.scout import Scout
from potluck.peer.network.service import Service
from potluck.peer.network.state import State
from potluck.peer.network.state_transfer.fetcher import Fetcher
from potluck.peer.network.state_transfer.server import StateServer
from potluck.peer.protocol import notes
from potluck.peer.protocol.election import elect
from potluck.peer.protocol.history import Step
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.messages import (
    Announce,
    AskEvidence,
    AskId,
    AskManifest,
    AskRoster,
    AskSnapshots,
    AskSummary,
    CatchUpProgress,
    Committed,
    DialBack,
    Heartbeat,
    NoPlace,
    Ping,
    Question,
    Status,
    Twin,
)
from potluck.peer.protocol.signing import Signed

_RETRY_SECONDS = 0.25
_REMEMBERED_TRIED = 16


class Participant:
    def __init__(self, state: State, service: Service, relay: str | None) -> None:
        self._state, self._service = state, service
        self._fetcher, self.donor = Fetcher(state, service), StateServer(state, service.transport)
        self._catch_up, self._repairs = CatchUp(state, service, self._fetcher), Repairs()
        self._early: asyncio.Task[None] | None = None
        self.scout = Scout(state, service, self._fetcher)
        self.reach, self.lookout = Nat(state, service, relay), MetricsCollector(state, service, self.scout)
        self._desk = Desk(state, service.transport, self.scout)
        self._attendance: Attendance | None = None
        self._leaving = self._offended = False

    async def answer(self, peer: str, question: Question) -> object:
        state = self._state
        self.scout.heard_from(peer)
        match question:
            case Heartbeat():
                return await self._desk.hear(peer, question)
            case Status():
                if self.scout.is_news(question):
                    self.scout.look_at(peer)
                return self.scout.status()
            case Ping():
                return state.started
            case CatchUpProgress(step):
                self._desk.hear_catching_up(peer, step)
                return None
            case AskRoster():
                return await self._desk.roster()
            case AskSummary():
                return await self.lookout.summary()
            case AskSnapshots():
                return await self.donor.snapshots(peer)
            case DialBack():
                return await self._service.transport.can_dial(peer)
            case AskManifest():
                return state.known_run.signed if state.known_run else None
            case AskId(step):
                return state.history.id_at(step)
            case AskEvidence(shared):
                return state.history.evidence_since(shared)
            case Announce(manifest):
                return await self.scout.take_manifest(manifest, peer)

    async def reach_swarm(self) -> None:
        """Returns with the newest manifest and its files. A joiner waits for its peers, and never founds instead."""
        book = self._service.transport.book
        remembered = itertools.cycle(book.peers()[len(book.initial) :] if self._state.known_run else ())
        while book.initial:
            peers = {*book.initial, *itertools.islice(remembered, _REMEMBERED_TRIED)}
            calls = {peer: asyncio.create_task(self._ask_for_run(peer)) for peer in peers}
            try:
                for call in asyncio.as_completed(calls.values()):
                    with contextlib.suppress(UnreachableError, DamagedError):
                        return await self._enter(*await call)
            finally:
                for call in calls.values():
                    call.cancel()
            errors = {peer: calls[peer].exception() for peer in book.initial}
            if all(isinstance(error, RefusedError) for error in errors.values()):
                peer, error = errors.popitem()
                raise UsageError(f"cannot join through {book.initial[peer][0] or peer}: {error}")
            for peer, error in errors.items():
                cause = error or "it did not send the run's files"
                self._state.waiting(f"Waiting for the initial peer at {book.initial[peer][0] or peer}: {cause}")
            await asyncio.sleep(2 * _RETRY_SECONDS)

    async def _ask_for_run(self, peer: str) -> tuple[str, Run]:
        if peer == self._state.me:
            raise RefusedError("that is this peer's own id; two peers must not share an identity")
        await self._service.transport.admit(peer)
        signed = await self._service.ask(peer, AskManifest(), Signed | None, self._state.failure_timeout)
        if signed is None:
            if self._state.known_run is None:
                raise UnreachableError("it is a relay that no member has reached yet")
            await self._service.ask(peer, Announce(signed := self._state.run.signed), bool, DELIVERY_SECONDS)
        run = Run.open(signed)
        if self._service.transport.credentials.run_id not in (None, run.id):
            raise RefusedError("it sent the manifest of another run")
        return peer, run

    async def _enter(self, peer: str, run: Run) -> None:
        state = self._state
        state.adopt_run(state.run.merged(run) if state.known_run else run)
        await self._service.transport.admit(peer)  # again, now that we know whether it needs an invite
        await self._fetcher.files(state.run, peer)
        await self.reach.check(peer)

    def begin_early(self) -> None:
        """Starts on the run's weights while the main process builds its model. No leader waits for us meanwhile."""
        if not self._catch_up.transfer.is_small:
            self._early = self._state.tasks.spawn(self._fetch_early())

    async def _fetch_early(self) -> None:
        pause = _RETRY_SECONDS
        while True:
            if donor := self._best_donor(await self.scout.survey()):
                try:
                    await self._catch_up.transfer.fetch(donor, early=True)
                    return
                except (UnreachableError, DamagedError) as error:
                    self._blame(donor, error)
            await asyncio.sleep(pause)
            pause = min(2 * pause, self._state.args.max_refresh_period)

    async def _end_early(self) -> None:
        """What it has fetched is on disk, where the next attempt finds it."""
        if early := self._early:
            async with self._catch_up.transfer.agreeing:
                self._early = None
                early.cancel()
            await asyncio.wait([early])

    def _best_donor(self, statuses: dict[str, Status]) -> str | None:
        state, initial = self._state, self._service.transport.book.initial
        able = [peer for peer, s in statuses.items() if s.current and s.epoch == state.run.epoch and peer != state.me]
        # The initial peer is the only one that the user has vouched for.
        return max(able, key=lambda p: (-self.scout.failures_of(p), p in initial, statuses[p].step), default=None)

    def _blame(self, donor: str | None, error: Exception) -> None:
        self.scout.donor_failed(donor)
        if isinstance(error, SilentError):
            self.scout.found_silent(error.peer)

    async def take_part(self) -> None:
        await self._end_early()
        state, leader, repair_from, pause = self._state, None, None, _RETRY_SECONDS
        while not self._leaving:
            try:
                if repair_from:
                    await self._repair(repair_from)
                leader = leader or await self._find_leader()
                if state.run.ends_by(state.history.step):
                    state.tell(notes.Ended())
                    await state.changed.until(
                        lambda: self.scout.lead or state.rolled_back or not state.run.ends_by(state.history.step), None
                    )
                    leader = None
                    continue
                attendance = await self._attend(leader)
                leader, repair_from = await self._conclude(attendance), attendance.repair_from
                pause = _RETRY_SECONDS
            except (UnreachableError, DamagedError) as error:
                self._blame(self._catch_up.donor, error)
                state.waiting(f"Catching up failed, and is tried again: {error}")
                state.tell(notes.Resume())
                leader = repair_from = state.leader = None
                await asyncio.sleep(pause)
                pause = min(2 * pause, state.args.max_refresh_period)
            if repair_from or state.needs_state or state.rolled_back:
                leader = None

    async def _repair(self, donor: str) -> None:
        self._state.leader = None
        self._repairs.check(self._state.history.step, self._state.run.rules.sync)
        text = f"This peer's weights have drifted from the swarm's; fetching them from {donor}"
        self._state.notice("repair", text, warning=True, step=self._state.history.step, donor=donor)
        with self._catch_up.in_sight_of(self._state.history.head.record.leader):
            await self._catch_up.load_snapshot(donor, abandons_branch=False, repair=True)
        self._repairs.count(self._state.history.step)

    async def _find_leader(self) -> str:
        """Brings our history up to the best that any peer has, and returns who leads the next round."""
        state, scout = self._state, self.scout
        state.leader, began = None, time.monotonic()
        while True:
            scout.claims, scout.outranked = {}, False
            statuses = await scout.survey()
            if lead := scout.lead:
                with self._catch_up.in_sight_of(lead.peer, statuses.get(lead.peer)):
                    await self._catch_up.follow(lead)
                scout.claims = {}
                if leader := self._leader_named_by(statuses.get(lead.peer)):
                    return leader
                continue
            if state.rolled_back and await asyncio.to_thread(self._holds_checkpoint):
                await self._catch_up.load_snapshot(None, abandons_branch=True)
                continue
            if state.known_history is None or state.needs_state or state.rolled_back:
                if donor := self._best_donor(statuses):
                    with self._catch_up.in_sight_of(donor, statuses[donor]):
                        await self._catch_up.load_snapshot(donor, abandons_branch=state.rolled_back)
                    if leader := self._leader_named_by(statuses[donor]):
                        return leader
                    continue
                reason = "Waiting for a peer that holds the run's weights"
            else:
                state.current = True
                statuses[state.me] = scout.status()
                if leader := elect(state.history.head, state.me, statuses):
                    return leader
                if state.run.ends_by(state.history.step):
                    return state.me
                reason = "Waiting for a peer that this one can dial, to lead the round"
            if time.monotonic() - began > 2:
                state.waiting(reason)
            await asyncio.sleep(
                min(_RETRY_SECONDS + (time.monotonic() - began) / 10, state.args.default_refresh_period)
            )

    def _leader_named_by(self, donor: Status | None) -> str | None:
        """After catching up, surveying again could take longer than a round, and we would never arrive."""
        state = self._state
        if donor is None or donor.leader in (None, state.me, *self.scout.silent_peers()) or state.rolled_back:
            return None
        state.current = True
        return donor.leader

    def _holds_checkpoint(self) -> bool:
        with contextlib.suppress(OSError, DamagedError):
            return self._state.run.accepts(Archive.open(self._state.folder.rollback).history.head)
        return False

    async def _attend(self, leader: str) -> Attendance:
        state, scout = self._state, self.scout
        state.leader = leader
        self._attendance = attendance = Attendance(state, self._service, leader)
        tasks = [state.tasks.spawn(self._desk.lead())] if leader == state.me else []
        tasks.append(state.tasks.spawn(attendance.attend()))
        try:
            await state.changed.until(
                lambda: (
                    attendance.ending
                    or scout.lead
                    or state.needs_state
                    or state.rolled_back
                    or (scout.outranked and not attendance.exchanging)
                ),
                None,
            )
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        return attendance

    async def _conclude(self, attendance: Attendance) -> str | None:
        """Acts on how a round ended. Returns the next round's leader, if that is clear."""
        state, ending = self._state, attendance.ending
        if isinstance(ending, Committed):
            step = Step.open(ending.record)
            with self._catch_up.in_sight_of(attendance.leader):
                await self._catch_up.adopt(step, attendance.leader)
            if not state.has_committed:  # a download that an earlier process has left is of no use now
                await self._catch_up.transfer.discard()
            member, state.has_committed = step.record.member(state.me), True
            self._offended |= state.me in step.record.offences
            if member and member.demoted and not self._offended:
                text = "Others cannot reach this peer, so it does no averaging: check announce_maddrs and the firewall"
                state.remind("undialable", text)
            if not state.current or self.scout.lead:
                return None
            self.scout.claims = {}
            # A leader that cannot be dialled led only because it was alone.
            return attendance.leader if attendance.leader != state.me or state.profile.dialable else None
        if isinstance(ending, Twin):
            raise UsageError("another running peer has this identity: give each its own output_dir and identity_path")
        if isinstance(ending, SilentError):
            self.scout.found_silent(attendance.leader)
        if isinstance(ending, UnreachableError):
            state.notice("leader_lost", None, leader=attendance.leader, cause=str(ending))
        elif isinstance(ending, NoPlace):
            state.waiting(
                f"Waiting for a place: the run has its target_group_size of {state.run.rules.target_group_size}"
            )
            await asyncio.sleep(state.args.default_refresh_period)
        return None

    async def leave(self, taking_part: asyncio.Task[None], linger: float) -> None:
        """Stays for up to `linger` seconds, for an exchange that is under way and for peers that still need us."""
        state, attendance = self._state, self._attendance
        self._leaving = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(linger):
                if attendance and attendance.exchanging:
                    await asyncio.wait([taking_part])
                taking_part.cancel()
                state.leader = None
                while state.current and state.run.ends_by(state.history.step) and await self._others_lag():
                    await asyncio.sleep(_RETRY_SECONDS)
        taking_part.cancel()
        state.current, state.leader = False, None
        if attendance and attendance.leader != state.me and not state.run.ends_by(state.history.step):
            await Attendance(state, self._service, attendance.leader).say_goodbye()
        await asyncio.sleep(_RETRY_SECONDS)  # for our last answers to leave p2pd

    async def _others_lag(self) -> bool:
        peers = self._service.transport.admitted.keys() - set(self.scout.silent_peers())
        statuses = await asyncio.gather(*map(self.scout.visit, peers))
        return any(
            status and not status.profile.relays and status.step < self._state.history.step for status in statuses
        )
