"""Serves files, snapshots and past steps from disk, so that training goes on meanwhile."""

import asyncio
import contextlib
import os
import random
from collections.abc import AsyncGenerator, Callable
from pathlib import Path

import msgspec

from potluck.peer.network.host import Host
from potluck.peer.network.state_transfer.pins import Pins
from potluck.peer.network.transport import Transport
from potluck.peer.protocol.messages import (
    MOST_LISTED,
    Parcel,
    Snapshots,
    WantFile,
    WantShard,
    WantSnapshot,
    WantStep,
)
from potluck.peer.protocol.pacing import HEARTBEAT_INTERVAL

_CHUNK_BYTES = 2**16  # each is a sign of life, which a thin link must give often enough
_READ_BYTES = 2**20
_MISSING, _PENDING = (msgspec.msgpack.encode(parcel) for parcel in (Parcel(state="missing"), Parcel(state="pending")))


class StateServer:
    """The donor's side of a transfer. It serves only the run's own files, and weights only while it is current."""

    def __init__(self, host: Host, transport: Transport) -> None:
        self._host = host
        self._state = host.state
        self._transport = transport
        self.pins = Pins(host)

    async def snapshots(self, peer: str) -> Snapshots | None:
        """None if we are not up to date ourselves."""
        state, book = self._state, self._transport.book
        if not state.current:
            return None
        held, first_step = await self.pins.held(), await asyncio.to_thread(self._host.folder.journal.first_step)
        members = [member.peer for member in state.history.head.record.members if member.dialable]
        if len(members) > MOST_LISTED:  # or the same few would serve every joiner
            random.shuffle(members)
        known = [
            other for other in dict.fromkeys([*members, *self._transport.admitted]) if other not in (peer, state.me)
        ]
        others = {other: book.of(other) for other in [other for other in known if book.of(other)][:MOST_LISTED]}
        head = state.history.step
        return Snapshots(head, held[-MOST_LISTED:], self.pins.next_step(peer), first_step or head + 1, others)

    def serve(self, peer: str, want: WantFile | WantSnapshot | WantShard | WantStep) -> AsyncGenerator[bytes, None]:
        self.pins.renew(peer)
        match want:
            case WantSnapshot():
                return self._listing(peer, want)
            case WantShard():
                return self._shard(want)
            case WantStep():
                return self._file(self._host.folder.journal.path(want.step, want.parent), want.parent)
            case WantFile(name):
                return self._file(
                    self._host.folder.run_files / name if name in self._state.run.manifest.files else None
                )

    async def _listing(self, peer: str, want: WantSnapshot) -> AsyncGenerator[bytes, None]:
        snapshot = None
        if self._state.current:
            taking = self._host.tasks.spawn(self.pins.take(peer, want))
            try:
                while not (await asyncio.wait([taking], timeout=HEARTBEAT_INTERVAL))[0]:
                    yield _PENDING
            finally:
                taking.cancel()
            snapshot = taking.result()
        if snapshot is None:
            yield _MISSING
            return
        text = snapshot.listing.text
        async for chunk in _parcel(lambda offset, size: text[offset : offset + size], range(len(text))):
            yield chunk

    async def _shard(self, want: WantShard) -> AsyncGenerator[bytes, None]:
        snapshot = self.pins.snapshot_at(want.id)
        if snapshot is None or want.hash not in snapshot.places:
            yield _MISSING
            return
        async for chunk in _parcel(snapshot.read, snapshot.places[want.hash][want.start : want.stop]):
            yield chunk

    async def _file(self, path: Path | None, parent: str | None = None) -> AsyncGenerator[bytes, None]:
        state, file = self._state, None
        if path and state.known_history and state.history.head.id == parent and state.held:
            await self._host.changed.until(
                path.exists, state.config.heartbeat_interval
            )  # we may be storing that step right now
        with contextlib.suppress(FileNotFoundError):
            file = await asyncio.to_thread(lambda: path.open("rb")) if path else None
        if file is None:
            yield _MISSING
            return

        def read(offset: int, size: int) -> bytes:
            file.seek(offset)
            return file.read(size)

        try:
            async for chunk in _parcel(read, range(os.fstat(file.fileno()).st_size)):
                yield chunk
        finally:
            self._host.tasks.spawn(asyncio.to_thread(file.close))  # which frees its blocks, if it has been deleted


async def _parcel(read: Callable[[int, int], bytes], place: range) -> AsyncGenerator[bytes, None]:
    yield msgspec.msgpack.encode(Parcel(len(place)))
    for offset in place[::_READ_BYTES]:
        data = await asyncio.to_thread(read, offset, min(_READ_BYTES, place.stop - offset))
        if not data:
            raise OSError("it has let that go")
        for start in range(0, len(data), _CHUNK_BYTES):
            yield data[start : start + _CHUNK_BYTES]
