"""Looks at other peers, to find those that are ahead of us or on a better branch."""

import asyncio
import random
import statistics
import time
from collections import deque
from collections.abc import Iterable

from potluck.peer.errors import DamagedError, SilentError, UnreachableError, UsageError
from potluck.peer.network.dht import Dht
from potluck.peer.network.service import Service
from potluck.peer.network.state import State
from potluck.peer.network.state_transfer.fetcher import Fetcher
from potluck.peer.protocol import notes
from potluck.peer.protocol.election import rank
from potluck.peer.protocol.forks import Claim, Lead, choose
from potluck.peer.protocol.history import Evidence
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.messages import AskEvidence, AskId, AskManifest, Presence, Status
from potluck.peer.protocol.pacing import MOST_CLOCK_SKEW, refresh_delay
from potluck.peer.protocol.signing import Signed

SURVEY_SECONDS = 4.0
SURVEY_SIZE = 32
_STRANGER_SECONDS = 0.5
_VISITS_PER_REFRESH = 4
_SEEK_SECONDS = 5.0
_SEEK_SIZE = 8
_MOST_FAILURES = 3  # after which a peer that cannot deliver its history is not believed for a while
_ACTIVE_SECONDS = 3.0


class Scout:
    def __init__(self, state: State, service: Service, fetcher: Fetcher) -> None:
        self._state, self._service, self._book = state, service, service.transport.book
        self.dht: Dht | None = None
        self._fetcher, self._amending = fetcher, asyncio.Lock()
        self.claims: dict[str, Claim] = {}
        self.outranked = False  # another peer leads the same round as we do, with the better right
        self._silent: dict[str, float] = {}
        self._failed_downloads: deque[tuple[str | None, float]] = deque(maxlen=SURVEY_SIZE)
        self._looking_at: set[str] = set()

    @property
    def lead(self) -> Lead | None:
        state = self._state
        if not self.claims or state.known_history is None:
            return None
        active_trainers, known_at = state.active_trainers
        # Peers that have only just started together have no work of their own to defend.
        working = state.has_committed and time.monotonic() - known_at < _ACTIVE_SECONDS
        claims = [claim for peer, claim in self.claims.items() if self.failures_of(peer) < _MOST_FAILURES]
        return choose(state.history, claims, active_trainers if working else 0)

    def donor_failed(self, donor: str | None) -> None:
        self._failed_downloads.append((donor, time.monotonic()))

    def failures_of(self, donor: str) -> int:
        horizon = time.monotonic() - self._state.args.metadata_expiration
        return sum(peer == donor and at > horizon for peer, at in self._failed_downloads)

    def name_of(self, peer: str) -> str:
        """The name that its work is credited to."""
        transport = self._service.transport
        holder = transport.credentials.invite if peer == self._state.me else transport.admitted.get(peer)
        return holder.name if holder else self.nickname_of(peer) or f"peer {peer[-6:]}"

    def nickname_of(self, peer: str) -> str | None:
        transport = self._service.transport
        return transport.credentials.nickname if peer == self._state.me else transport.nicknames.get(peer)

    def status(self) -> Status:
        state = self._state
        version = state.known_run.version if state.known_run else (0, "")
        if state.known_history is None:
            present = (
                [peer for peer in self._service.transport.admitted if self._book.of(peer)]
                if state.profile.relays
                else []
            )
            return Status(state.profile, version=version, addresses=self.addresses_of(present[:SURVEY_SIZE]))
        head = state.history.head
        peers = [head.record.leader, *(member.peer for member in head.record.members if member.dialable)]
        addresses = self.addresses_of(peers[:8])
        return Status(
            state.profile, head.record.step, head.id, state.current, state.leader, version, state.run.epoch, addresses
        )

    def addresses_of(self, peers: Iterable[str]) -> dict[str, tuple[str, ...]]:
        return {
            peer: self._service.transport.addresses if peer == self._state.me else self._book.of(peer) for peer in peers
        }

    def found_silent(self, peer: str) -> None:
        self._silent[peer] = time.monotonic()

    def silent_peers(self) -> list[str]:
        """Those that have lately kept us waiting in vain. Only visits in the background wait for them again."""
        horizon = time.monotonic() - self._state.args.metadata_expiration
        self._silent = {peer: at for peer, at in self._silent.items() if at > horizon}
        return list(self._silent)

    def heard_from(self, peer: str) -> None:
        self._silent.pop(peer, None)

    async def _ask_status(self, peer: str, timeout: float) -> Status:
        status: Status = await self._service.ask(peer, self.status(), Status, timeout)
        self.heard_from(peer)
        self._book.learn({other: found for other, found in status.addresses.items() if other != self._state.me})
        return status

    async def visit(self, peer: str, timeout: float = SURVEY_SECONDS) -> Status | None:
        try:
            status = await self._ask_status(peer, timeout)
            if self.dht and status.profile.dialable:
                self._state.tasks.spawn(self.dht.introduce(peer))
            if status.version > self._state.run.version:
                await self.take_manifest(await self._service.ask(peer, AskManifest(), Signed, timeout), peer)
            await self._compare(peer, status)
        except UnreachableError as error:
            if isinstance(error, SilentError):
                self.found_silent(peer)
            self._check_not_expelled()
            return None
        return status

    def _check_not_expelled(self) -> None:
        if lapse := self._service.transport.credentials.own_lapse(time.time()):
            raise UsageError(f"this peer is no longer admitted: {lapse}")

    def look_at(self, peer: str) -> None:
        if self.dht and peer not in self._looking_at and peer != self._state.me:
            self._looking_at.add(peer)
            self._state.tasks.spawn(self.visit(peer)).add_done_callback(lambda _: self._looking_at.discard(peer))

    def is_news(self, status: Status) -> bool:
        """Whether a caller's own status is worth a closer look."""
        state = self._state
        if state.known_run and status.version > state.run.version:
            return True
        return bool(
            state.known_history and status.head and status.current and not state.history.holds(status.step, status.head)
        )

    async def survey(self) -> dict[str, Status]:
        """The status of every peer that answers, this one included."""
        state = self._state
        members = state.history.head.record.members if state.known_history else ()
        near = dict.fromkeys([*(m.peer for m in members if m.dialable), *self._service.transport.admitted])
        skipped = {state.me, *self.silent_peers()}
        peers = [peer for peer in near | dict.fromkeys(self._book.peers()) if peer not in skipped][:SURVEY_SIZE]
        visits = {peer: state.tasks.spawn(self.visit(peer)) for peer in peers}
        found = await asyncio.gather(*(visit for peer, visit in visits.items() if peer in near))
        # Most of the peers that a long run remembers have gone for good, and their routers do not say so.
        in_touch = state.has_committed or any(status and status.current for status in found)
        if visits:
            await asyncio.wait(visits.values(), timeout=_STRANGER_SECONDS if in_touch else None)
        statuses = {peer: visit.result() for peer, visit in visits.items() if visit.done()}
        # A newcomer knows only its initial peer, which names the leader or, if it is a relay, those present.
        named = {status.leader for status in statuses.values() if status and status.leader}
        named |= {peer for status in statuses.values() if status and status.profile.relays for peer in status.addresses}
        unvisited = list(named - skipped - statuses.keys())
        statuses |= zip(unvisited, await asyncio.gather(*map(self.visit, unvisited)), strict=True)
        for peer in skipped & {*near, *named}:  # it may have been we who were frozen
            self.look_at(peer)
        answers = {peer: status for peer, status in statuses.items() if status} | {state.me: self.status()}
        active_trainers = sum(
            status.profile.trains and status.head == answers[state.me].head for status in answers.values()
        )
        state.active_trainers = active_trainers, time.monotonic()
        return answers

    async def take_manifest(self, signed: Signed, donor: str) -> bool:
        """Adopts an amendment once we have its files, and passes it on. Returns whether we now have it."""
        state = self._state
        async with self._amending:
            try:
                run = Run.open(signed)
                if state.known_run is None:  # a new relay, which knows the run only from its invite
                    if run.id != self._service.transport.credentials.run_id:
                        return False
                elif state.run.includes(run) or run.id != state.run.id:
                    return run.id == state.run.id
                else:
                    run = state.run.merged(run)
                await self._fetcher.files(run, donor)
            except (UsageError, DamagedError) as error:
                raise UnreachableError(str(error)) from None
            await asyncio.to_thread(state.folder.keep_manifest, run.signed)
            state.adopt_run(run.merged(state.run) if state.known_run else run)
            state.tell(notes.Amended(state.run.signed))
        for peer in list(self._service.transport.admitted):
            self.look_at(peer)
        return True

    async def _compare(self, peer: str, status: Status) -> None:
        state = self._state
        if not status.current or status.head is None or state.known_history is None:
            return
        if status.epoch != state.run.epoch or state.rolled_back:
            return
        head = state.history.head
        if status.head == head.id and status.profile.dialable and state.leader == state.me:
            senior = rank(head, peer, status.profile.trains) < rank(head, state.me, state.profile.trains)
            self.outranked |= not state.profile.dialable or (status.leader == peer and senior)
        elif not state.history.holds(status.step, status.head):
            shared = await self._last_shared_step(peer, min(status.step, head.record.step))
            # If our head has moved meanwhile, the peer may only have heard of the same commit a moment sooner.
            if shared >= 0 and (shared < head.record.step or state.history.head is head):
                evidence = await self._service.ask(peer, AskEvidence(shared), Evidence, state.failure_timeout)
                if shared < head.record.step or state.history.head is head:
                    held = state.held[0] if state.held else None
                    self.claims[peer] = Claim.examine(state.history, peer, status.step, shared, evidence, held)
        state.changed.fire()

    async def _last_shared_step(self, peer: str, highest: int) -> int:
        shared, different, step = -1, highest + 1, highest
        while shared + 1 < different:
            theirs = await self._service.ask(peer, AskId(step), str | None, self._state.failure_timeout)
            shared, different = (step, different) if theirs == self._state.history.id_at(step) else (shared, step)
            step = (shared + different) // 2
        return shared

    async def seek_the_lost(self) -> None:
        """A partition splits the DHT too, so the trainers that have gone missing are called directly."""
        state, transport = self._state, self._service.transport
        while True:
            await asyncio.sleep(min(_SEEK_SECONDS, state.args.max_refresh_period))
            await transport.forget_departed()
            self._book.touch(transport.admitted)
            self._check_not_expelled()
            offsets = list(transport.clock_offsets.values())
            if offsets and abs(offset := statistics.median_low(offsets)) > MOST_CLOCK_SKEW:
                text = (
                    f"This machine's clock is {offset:+.0f} s from its peers', so its metrics may be lost: turn on NTP"
                )
                state.remind("clock", text)
            if state.known_history:
                known = [*state.history.past_trainers(), *self._book.peers()]
                lost = [p for p in dict.fromkeys(known) if self._book.of(p) and not state.history.head.record.member(p)]
                for peer in lost[:_SEEK_SIZE]:
                    self.look_at(peer)

    async def keep_watch(self, dht: Dht) -> None:
        """Stays listed in the DHT, and visits the peers that are listed or remembered but not in our rounds."""
        state, listed, renew_at = self._state, None, 0.0
        while True:
            presence = Presence(self._service.transport.addresses, state.run.version)
            due = presence != listed or time.monotonic() >= renew_at
            if due and await dht.publish(presence, state.args.metadata_expiration):
                listed, renew_at = presence, time.monotonic() + state.args.metadata_expiration / 3
            present = await dht.gather(Presence)
            self._book.learn({peer: entry.addresses for peer, entry in present.items() if peer != state.me})
            self._book.save()
            members = {member.peer for member in state.history.head.record.members} if state.known_history else set()
            listed_strangers = [peer for peer, entry in present.items() if entry.addresses and peer not in members]
            remembered = [peer for peer in self._book.peers()[:SURVEY_SIZE] if peer not in members]
            amended = [peer for peer, entry in present.items() if entry.version > presence.version]
            for peers in (listed_strangers, remembered, amended):
                for peer in random.sample(peers, min(len(peers), _VISITS_PER_REFRESH)):
                    self.look_at(peer)
            left = None if state.due is None or not present else max(state.due - time.monotonic(), 0)
            until_renewal = max(renew_at - time.monotonic(), state.args.min_refresh_period)
            step = state.history.step if state.known_history else None
            await asyncio.sleep(min(refresh_delay(state.args, left, max(len(members), 1)), until_renewal))
            if step is not None and left is not None:
                await self._wait_for_step_after(step, renew_at)

    async def _wait_for_step_after(self, step: int, latest: float) -> None:
        """A look at the DHT costs as many bytes as several calls, so one a step is enough, but for the leader."""
        state = self._state
        longest = state.args.default_refresh_period if state.leader == state.me else state.args.max_refresh_period
        timeout = max(min(latest - time.monotonic(), longest), 0)
        await state.changed.until(lambda: state.leader is None or state.history.step != step, timeout)
