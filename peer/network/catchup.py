"""Moves this peer's history on: by a step that it took part in, by replaying others, or from a snapshot."""

import asyncio
import contextlib
import shutil
import time
from collections.abc import Iterator

from potluck.peer.checkpoint.archive import Archive
from potluck.peer.errors import DamagedError, SilentError, UnreachableError
from potluck.peer.network import ipc
from potluck.peer.network.service import Service
from potluck.peer.network.state import State
from potluck.peer.network.state_transfer.client import StateClient
from potluck.peer.network.state_transfer.fetcher import Fetcher
from potluck.peer.protocol import notes, spans
from potluck.peer.protocol.forks import Lead
from potluck.peer.protocol.history import RECENT_RECORDS, History, Step
from potluck.peer.protocol.messages import CatchUpProgress, Status
from potluck.peer.protocol.pacing import HEARTBEAT_INTERVAL
from potluck.peer.storage import files


class CatchUp:
    def __init__(self, state: State, service: Service, fetcher: Fetcher) -> None:
        self._state, self._service, self._journal = state, service, state.folder.journal
        self._fetcher, self.transfer = fetcher, StateClient(state, service, fetcher)
        self.donor: str | None = None  # of the latest step or snapshot

    @contextlib.contextmanager
    def in_sight_of(self, peer: str, status: Status | None = None) -> Iterator[None]:
        """Meanwhile tells the peer, or the leader that its status names, how far we have come. It may wait for us."""
        state, leader = self._state, (status and status.leader) or peer

        async def tell(step: int) -> None:
            with contextlib.suppress(UnreachableError):
                await self._service.ask(leader, CatchUpProgress(step), None, state.args.averaging_timeout)

        async def keep_telling() -> None:
            async with asyncio.TaskGroup() as calls:  # their answers queue behind the download
                while True:
                    await asyncio.sleep(HEARTBEAT_INTERVAL / 2)
                    if self._fetcher.fetched_through is not None:
                        calls.create_task(tell(self._fetcher.fetched_through))

        self._fetcher.fetched_through, telling = None, state.tasks.spawn(keep_telling())
        try:
            yield
        finally:
            telling.cancel()

    async def adopt(self, step: Step, donor: str) -> None:
        """Adopts the step after our head, with the result that we hold or else with the donor's."""
        state = self._state
        if (step.record.parent, step.record.step) != (state.history.head.id, state.history.step + 1):
            raise DamagedError(f"its record does not follow step {state.history.step}")
        if state.held and state.held[0] == step.record.result:
            await asyncio.to_thread(self._journal.write, step, state.held[1])
        else:
            step = await self._fetch_step(donor, step.record.step, step.record.parent)
        await self._advance(step)

    async def follow(self, lead: Lead) -> None:
        state = self._state
        if (
            state.known_history
            and not (lead.forks or state.needs_state)
            and self.transfer.replay_is_cheaper(
                lead.step - state.history.step, state.history.head, state.scheme.snapshot_bytes
            )
        ):
            try:
                while state.history.step < lead.step:
                    step = await self._fetch_step(lead.peer, state.history.step + 1, state.history.head.id)
                    await self._advance(step)
                return
            except SilentError:
                raise
            except UnreachableError:
                pass  # it may no longer have them
        await self.load_snapshot(lead.peer, abandons_branch=lead.forks)

    async def _advance(self, step: Step) -> None:
        state, transport = self._state, self._service.transport
        if not state.run.accepts(step):
            raise DamagedError(f"step {step.record.step} has been rolled back")
        state.history.append(step)
        state.held = None
        state.stepped_at.append(time.monotonic())
        state.lease = spans.common(state.lease, step.record.unread)
        state.tell(notes.Apply(transport.sent_bytes, transport.received_bytes, *state.round_seconds))
        state.round_seconds = (0.0, 0.0)
        state.changed.fire()

        def keeping_up() -> bool:
            return state.needs_state or state.history.step - state.progress.step < RECENT_RECORDS

        if not keeping_up():  # the training loop has stopped calling us, and the journal must not fill the disk
            state.current, state.leader, self._fetcher.fetched_through = False, None, None  # nor may anyone wait for us
            await state.changed.until(keeping_up, None)

    async def load_snapshot(self, donor: str | None, *, abandons_branch: bool, repair: bool = False) -> None:
        """Without a donor, from the checkpoint that `potluck rollback` has left in our own folder."""
        state, self.donor = self._state, donor
        state.current = False
        if state.known_history and not state.needs_state:  # the replica still reads our own steps from the journal
            await state.changed.until(lambda: state.needs_state or state.progress.head == state.history.head.id, None)
        if donor:
            fetched = await self.transfer.fetch(donor, repair=repair)
            history, steps = fetched.download.listing.history, list(fetched.steps)
        else:
            await self.transfer.discard()
            history, steps = await asyncio.to_thread(self._copy_checkpoint), []
        state.loaded = None
        state.tell(ipc.Load(abandons_branch))
        await state.changed.until(lambda: state.loaded, None)
        assert state.loaded is not None
        await self.transfer.discard(failed=bool(state.loaded.failure))
        if state.loaded.failure:
            raise DamagedError(state.loaded.failure)
        kept = {self._journal.path(step.record.step, step.record.parent) for step in steps}
        await asyncio.to_thread(self._journal.keep_only, kept)
        state.known_history, state.needs_state = history, False
        state.held = None
        for step in steps:
            await self._advance(step)

    def _copy_checkpoint(self) -> History:
        state, path = self._state, self._journal.download
        with state.folder.rollback.open("rb") as checkpoint, files.atomically(path, mode=0o600) as file:
            shutil.copyfileobj(checkpoint, file)
        archive = Archive.open(path).verified()
        if archive.run.id != state.run.id or not state.run.accepts(archive.history.head):
            raise DamagedError("the checkpoint is of another run, or has been rolled back")
        return archive.history

    async def _fetch_step(self, donor: str, number: int, parent: str) -> Step:
        self.donor = donor
        return await self._fetcher.step(donor, number, parent)
