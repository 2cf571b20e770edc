"""Serves files, snapshots and past steps from disk, so that training goes on meanwhile."""

import asyncio
import os
from collections.abc import AsyncGenerator
from typing import BinaryIO

import msgspec

from potluck.peer.errors import PotluckError
from potluck.peer.network import ipc
from potluck.peer.network.state import State
from potluck.peer.protocol.messages import Parcel, Want, WantFile, WantStep
from potluck.peer.storage.archive import Archive

_CHUNK_BYTES = 2**16  # each is a sign of life, which a thin link must give often enough
_FRESH_STEPS = 2  # a snapshot this recent is served as it is, so that joiners who come together share one


class Donor:
    def __init__(self, state: State) -> None:
        self._state = state
        self._refreshing = asyncio.Lock()

    async def serve(self, want: Want) -> AsyncGenerator[bytes, None]:
        state, step, id = self._state, 0, None
        if isinstance(want, WantFile):
            if want.name not in state.run.manifest.files:
                raise PotluckError("the run has no such file")
            path = state.folder.run_files / want.name
        elif isinstance(want, WantStep):
            path = state.folder.journal.path(want.step, want.parent)
            if state.known_history and state.history.head.id == want.parent and state.held:
                await state.changed.until(path.exists, state.heartbeat)  # we may be storing it right now
        else:
            await self._refresh_snapshot()
            path = state.folder.journal.snapshot
        try:
            file = path.open("rb")  # an open file stays as it is when a newer one takes its name
        except FileNotFoundError:
            raise PotluckError("it does not have that") from None  # and our paths are nobody's business
        with file:
            if path == state.folder.journal.snapshot:
                history = (await asyncio.to_thread(Archive.open, path, file)).history
                step, id = history.step, history.head.id
            async for chunk in _chunks(file, Parcel(os.fstat(file.fileno()).st_size, step, id)):
                yield chunk

    async def _refresh_snapshot(self) -> None:
        state = self._state
        if not state.current:
            raise PotluckError("it is not up to date itself")
        async with self._refreshing:
            saved = (await asyncio.to_thread(Archive.open, state.folder.journal.snapshot)).history
            if state.history.step - saved.step > _FRESH_STEPS:
                count = state.snapshots_saved
                state.tell(ipc.SaveSnapshot())
                # If the replica is busy, the older snapshot and the steps since lead to the same place.
                await state.changed.until(lambda: state.snapshots_saved > count, state.patience)


async def _chunks(file: BinaryIO, header: Parcel) -> AsyncGenerator[bytes, None]:
    yield msgspec.msgpack.encode(header)
    file.seek(0)
    while chunk := await asyncio.to_thread(file.read, _CHUNK_BYTES):
        yield chunk
