"""Looks at other peers, to find those that are ahead of us or on a better branch."""

import asyncio
import random
import time
from collections.abc import Iterable
from dataclasses import dataclass

from potluck.peer.errors import UsageError
from potluck.peer.network import ipc
from potluck.peer.network.directory import Directory
from potluck.peer.network.gate import SilentError, UnreachableError
from potluck.peer.network.service import Service
from potluck.peer.network.state import State
from potluck.peer.protocol.election import rank
from potluck.peer.protocol.history import Branch
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.messages import AskBranch, AskId, AskManifest, Presence, Status
from potluck.peer.protocol.pacing import refresh_delay
from potluck.peer.protocol.signing import Signed

SURVEY_SECONDS = 4.0
_SURVEY_SIZE = 32
_VISITS_PER_REFRESH = 4


@dataclass(frozen=True)
class Lead:
    """A peer whose history we should adopt."""

    peer: str
    step: int
    fork: bool


class Scout:
    def __init__(self, state: State, service: Service) -> None:
        self._state, self._service, self._book = state, service, service.gate.book
        self.directory: Directory | None = None
        self.lead: Lead | None = None
        self.outranked = False  # another peer leads the same round as we do, with the better right
        self._silent: dict[str, float] = {}
        self._looking_at: set[str] = set()

    def status(self) -> Status:
        state = self._state
        revision = state.known_run.manifest.revision if state.known_run else 0
        if state.known_history is None:
            return Status(state.profile, revision=revision)
        head = state.history.head
        peers = [head.record.leader, *(member.peer for member in head.record.members if member.dialable)]
        addresses = self.addresses_of(peers[:8])
        return Status(state.profile, head.record.step, head.id, state.current, state.leader, revision, addresses)

    def addresses_of(self, peers: Iterable[str]) -> dict[str, tuple[str, ...]]:
        return {peer: self._service.gate.addresses if peer == self._state.me else self._book.of(peer) for peer in peers}

    def found_silent(self, peer: str) -> None:
        self._silent[peer] = time.monotonic()

    def silent_peers(self) -> list[str]:
        """Those that have lately kept us waiting in vain. Only visits in the background wait for them again."""
        horizon = time.monotonic() - self._state.args.metadata_expiration
        self._silent = {peer: at for peer, at in self._silent.items() if at > horizon}
        return list(self._silent)

    def heard_from(self, peer: str) -> None:
        self._silent.pop(peer, None)

    async def ask_status(self, peer: str, timeout: float) -> Status:
        try:
            status: Status = await self._service.ask(peer, self.status(), Status, timeout)
        except SilentError:
            self.found_silent(peer)
            raise
        self.heard_from(peer)
        self._book.learn({other: found for other, found in status.addresses.items() if other != self._state.me})
        return status

    async def visit(self, peer: str, timeout: float = SURVEY_SECONDS) -> Status | None:
        try:
            status = await self.ask_status(peer, timeout)
            if self.directory and status.profile.dialable:
                self._state.tasks.spawn(self.directory.introduce(peer))
            if status.revision > self._state.run.manifest.revision:
                await self._fetch_amendment(peer)
            await self._compare(peer, status)
        except UnreachableError:
            return None
        return status

    def look_at(self, peer: str) -> None:
        if self.directory and peer not in self._looking_at and peer != self._state.me:
            self._looking_at.add(peer)
            self._state.tasks.spawn(self.visit(peer)).add_done_callback(lambda _: self._looking_at.discard(peer))

    def is_news(self, status: Status) -> bool:
        """Whether a caller's own status is worth a closer look."""
        state = self._state
        if state.known_history is None or status.head is None or not status.current:
            return False
        return not state.history.holds(status.step, status.head) or status.revision > state.run.manifest.revision

    async def survey(self) -> dict[str, Status]:
        """The status of every peer that answers, this one included."""
        state = self._state
        members = state.history.head.record.members if state.known_history else ()
        known = [*(m.peer for m in members if m.dialable), *self._service.gate.admitted, *self._book.peers()]
        skipped = {state.me, *self.silent_peers()}
        peers = [peer for peer in dict.fromkeys(known) if peer not in skipped][:_SURVEY_SIZE]
        statuses = dict(zip(peers, await asyncio.gather(*map(self.visit, peers)), strict=True))
        # A newcomer knows only its initial peer, which names the leader.
        for leader in {status.leader for status in statuses.values() if status and status.leader} - {state.me, *peers}:
            statuses[leader] = await self.visit(leader)
        return {peer: status for peer, status in statuses.items() if status} | {state.me: self.status()}

    async def _fetch_amendment(self, peer: str) -> None:
        state = self._state
        signed = await self._service.ask(peer, AskManifest(), Signed, state.patience)
        try:
            run = Run.open(signed)
        except UsageError as error:
            raise UnreachableError(str(error)) from None
        if run.id == state.run.id and run.manifest.revision > state.run.manifest.revision:
            state.adopt_run(run)
            state.tell(ipc.Amended(signed))

    async def _compare(self, peer: str, status: Status) -> None:
        state = self._state
        if not status.current or status.head is None:
            return
        if state.known_history is None:
            if self.lead is None or status.step > self.lead.step:
                self.lead = Lead(peer, status.step, fork=False)
            return
        head = state.history.head
        if status.head == head.id and status.profile.dialable and state.leader == state.me:
            senior = rank(head, peer, status.profile.trains) < rank(head, state.me, state.profile.trains)
            self.outranked |= not state.profile.dialable or (status.leader == peer and senior)
        elif not state.history.holds(status.step, status.head):
            shared = await self._last_shared_step(peer, min(status.step, head.record.step))
            if shared == head.record.step:
                if state.history.head is head:  # otherwise it only heard of the same commit a moment sooner
                    self.lead = Lead(peer, status.step, fork=False)
            elif shared >= 0:
                theirs = await self._service.ask(peer, AskBranch(shared), Branch, state.patience)
                if theirs > state.history.branch_since(shared) and not state.history.holds(status.step, status.head):
                    self.lead = Lead(peer, status.step, fork=True)
        state.changed.fire()

    async def _last_shared_step(self, peer: str, highest: int) -> int:
        shared, different, step = -1, highest + 1, highest
        while shared + 1 < different:
            theirs = await self._service.ask(peer, AskId(step), str | None, self._state.patience)
            shared, different = (step, different) if theirs == self._state.history.id_at(step) else (shared, step)
            step = (shared + different) // 2
        return shared

    async def keep_watch(self, directory: Directory) -> None:
        """Stays listed in the DHT, and visits the peers that are listed or remembered but not in our rounds."""
        state, listed, renew_at = self._state, None, 0.0
        while True:
            presence = Presence(self._service.gate.addresses, state.run.manifest.revision)
            due = presence != listed or time.monotonic() >= renew_at
            if due and await directory.publish(presence, state.args.metadata_expiration):
                listed, renew_at = presence, time.monotonic() + state.args.metadata_expiration / 3
            present = await directory.gather(Presence)
            self._book.learn({peer: entry.addresses for peer, entry in present.items() if peer != state.me})
            self._book.save()
            members = {member.peer for member in state.history.head.record.members} if state.known_history else set()
            listed_strangers = [peer for peer, entry in present.items() if entry.addresses and peer not in members]
            remembered = [peer for peer in self._book.peers()[:_SURVEY_SIZE] if peer not in members]
            amended = [peer for peer, entry in present.items() if entry.revision > presence.revision]
            for peers in (listed_strangers, remembered, amended):
                for peer in random.sample(peers, min(len(peers), _VISITS_PER_REFRESH)):
                    self.look_at(peer)
            left = None if state.due is None or not present else max(state.due - time.monotonic(), 0)
            until_renewal = max(renew_at - time.monotonic(), state.args.min_refresh_period)
            await asyncio.sleep(min(refresh_delay(state.args, left, max(len(members), 1)), until_renewal))
