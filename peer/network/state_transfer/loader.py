"""Gets a snapshot into the replica: from donors, or from the checkpoint of a rollback."""

import asyncio
import contextlib
import shutil

from potluck.peer.checkpoint.archive import Archive
from potluck.peer.errors import DamagedError
from potluck.peer.network import ipc
from potluck.peer.network.host import Host
from potluck.peer.network.service import Service
from potluck.peer.network.state_transfer.client import StateClient
from potluck.peer.network.state_transfer.fetcher import Fetcher
from potluck.peer.network.transport import retrieve
from potluck.peer.protocol.effects import LoadSnapshot
from potluck.peer.protocol.history import History, Step
from potluck.peer.storage import files


class StateLoader:
    """Runs one transfer at a time. The journal loses its own steps only once the replica has loaded the new state."""

    def __init__(self, host: Host, service: Service, fetcher: Fetcher) -> None:
        self._host = host
        self._journal = host.folder.journal
        self.client = StateClient(host, service, fetcher)
        self._busy = asyncio.Lock()
        self.loaded: ipc.Loaded | None = None  # the replica's answer

    async def prefetch(self, donor: str) -> None:
        """Goes on until it is cancelled. What it has fetched is on disk, where the next transfer finds it."""
        async with self._busy:
            fetching = asyncio.create_task(self.client.fetch(donor, None))
            fetching.add_done_callback(retrieve)
            try:
                await asyncio.shield(fetching)
            finally:
                async with self.client.agreeing:
                    fetching.cancel()
                await asyncio.wait([fetching])

    async def load(self, operation: LoadSnapshot) -> tuple[History, list[Step]]:
        async with self._busy:
            if operation.donor:
                fetched = await self.client.fetch(operation.donor, operation)
                history, steps = fetched.download.listing.history, list(fetched.steps)
            else:
                await self.client.discard()
                history, steps = await asyncio.to_thread(self._copy_checkpoint), []
            failure = await self._have_replica_load(operation.abandons_branch)
            await self.client.discard(failed=bool(failure))
            if failure:
                raise DamagedError(failure)
            kept = {self._journal.path(step.record.step, step.record.parent) for step in steps}
            await asyncio.to_thread(self._journal.keep_only, kept)
            return history, steps

    async def _have_replica_load(self, abandons_branch: bool) -> str | None:
        self.loaded = None
        self._host.tell(ipc.Load(abandons_branch))
        await self._host.changed.until(lambda: self.loaded, None)
        assert self.loaded is not None
        return self.loaded.failure

    def holds_checkpoint(self) -> bool:
        with contextlib.suppress(OSError, DamagedError):
            return self._host.state.run.accepts(Archive.open(self._host.folder.rollback).history.head)
        return False

    def _copy_checkpoint(self) -> History:
        run, path = self._host.state.run, self._journal.download
        with self._host.folder.rollback.open("rb") as checkpoint, files.atomically(path, mode=0o600) as file:
            shutil.copyfileobj(checkpoint, file)
        archive = Archive.open(path).verified()
        if archive.run.id != run.id or not run.accepts(archive.history.head):
            raise DamagedError("the checkpoint is of another run, or has been rolled back")
        return archive.history
