"""The network side of the commands that visit a run without joining it: the founder's, `status` and `doctor`."""

import asyncio
import contextlib
import time
from itertools import compress

from potluck.peer.errors import PotluckError, RefusedError, UnreachableError, UsageError
from potluck.peer.network import ipc
from potluck.peer.network.host import Host
from potluck.peer.network.service import Service
from potluck.peer.network.state_transfer.fetcher import Fetcher
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.messages import Announce, AskManifest, AskRoster, AskSummary, DialBack, Roster, Status
from potluck.peer.protocol.pacing import DELIVERY_SECONDS, SURVEY_SECONDS
from potluck.peer.protocol.signing import Signed
from potluck.peer.protocol.summary import Summary

_WAVE_SIZE = 64
_MOST_WAVES = 12  # a full address book, and then the peers that its last ones name
_THOROUGH_SECONDS = 6.0  # for which a change goes on through the book although it has found the run

_Answers = dict[str, Status | UnreachableError]


def _current(answers: _Answers) -> dict[str, Status]:
    return {peer: status for peer, status in answers.items() if isinstance(status, Status) and status.current}


class AdminClient:
    """It finds a run through any peer that is in the address book or that an answer names, within a bounded time."""

    def __init__(self, host: Host, service: Service) -> None:
        self._host = host
        self._state = host.state
        self._service = service

    async def _search(self, *, thorough: bool) -> _Answers:
        """A `thorough` search does not settle for the first peer that answers, which may be cut off from the others."""
        book, began = self._service.transport.book, time.monotonic()
        answers: _Answers = {}
        asked_at: dict[str, tuple[str, ...]] = {}
        named: list[str] = []

        async def ask(peer: str) -> None:
            asked_at[peer] = book.of(peer)
            try:
                status = await self._service.ask(peer, Status(self._state.profile), Status, SURVEY_SECONDS)
            except UnreachableError as error:
                answers[peer] = error
            else:
                answers[peer] = status
                book.learn(status.addresses)
                named.extend(status.addresses)

        for _ in range(_MOST_WAVES):
            found = _current(answers)
            if not thorough and any(not status.profile.trains for status in found.values()):
                break
            goes_on = not found or (thorough and time.monotonic() - began < _THOROUGH_SECONDS)
            wanted = dict.fromkeys([*named, *(book.peers() if goes_on else ())])
            unanswered = (peer for peer in wanted if not isinstance(answers.get(peer), Status))
            if not (wave := [peer for peer in unanswered if asked_at.get(peer) != book.of(peer)][:_WAVE_SIZE]):
                break
            await asyncio.gather(*map(ask, wave))
        return answers

    async def look_around(self) -> ipc.Surveyed:
        """Merges the manifests of the peers that answer."""
        answers = (await self._search(thorough=True)).items()
        statuses = {peer: status for peer, status in answers if isinstance(status, Status) and any(status.version)}
        trainers = {peer for peer, status in statuses.items() if status.profile.trains}
        merged = {self._state.run.version}
        for peer, status in statuses.items():
            with contextlib.suppress(PotluckError):  # a change that is signed without this peer's still merges with it
                if status.version not in merged:
                    await self._merge_manifest_of(peer)
                    merged.add(status.version)
                if status.leader == peer:  # only it knows of those that cannot be dialled
                    roster = await self._service.ask(peer, AskRoster(), Roster | None, SURVEY_SECONDS)
                    trainers |= {other for other, entry in (roster or {}).items() if entry.profile.trains}
        steps = {peer: status.step for peer, status in statuses.items()}
        return ipc.Surveyed(self._state.run.signed, steps, len(trainers), self._service.transport.clock_offset)

    async def _merge_manifest_of(self, peer: str) -> None:
        state = self._state
        run = state.run.merged(Run.open(await self._service.ask(peer, AskManifest(), Signed, SURVEY_SECONDS)))
        if run.manifest.files != state.run.manifest.files:  # whoever keeps a manifest has its files, and serves them
            await Fetcher(self._host, self._service, lambda _: None).files(run, peer)
        state.adopt_run(run)

    async def deliver(self, note: ipc.Deliver) -> ipc.Delivered:
        self._state.adopt_run(Run.open(note.manifest))

        tickets, revoked = dict(self._service.transport.admitted), self._state.run.manifest.revoked

        async def deliver_to(peer: str) -> bool:
            with contextlib.suppress(UnreachableError):
                taken = await self._service.ask(peer, Announce(note.manifest), bool, DELIVERY_SECONDS)
                # One that it revokes stops, and passes nothing on.
                return bool(taken) and not ((ticket := tickets.get(peer)) and ticket.lapse(revoked, 0))
            return False

        return ipc.Delivered(list(compress(note.peers, await asyncio.gather(*map(deliver_to, note.peers)))))

    async def fetch_summary(self) -> ipc.Summarised:
        """From an auxiliary peer if there is one, since only those know the held-out loss."""
        answers = await self._search(thorough=False)
        current = _current(answers)
        for peer in sorted(current, key=lambda peer: current[peer].profile.trains):
            with contextlib.suppress(UnreachableError):
                return ipc.Summarised(
                    await self._service.ask(peer, AskSummary(), Summary, 2 * self._state.failure_timeout)
                )
        first = answers[self._service.transport.book.peers()[0]]
        if isinstance(first, RefusedError):
            raise UsageError(f"cannot read the run's status: {first}")
        cause = "" if isinstance(first, Status) else f" (the first: {first})"
        raise PotluckError(f"cannot read the run's status: no peer that holds it answers{cause}. Is one running?")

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
