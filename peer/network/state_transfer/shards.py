"""Fetches the missing shards of one snapshot from several donors at once."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable

from potluck.peer.checkpoint.download import PIECE_BYTES, Download
from potluck.peer.checkpoint.snapshot import Listing, section_of
from potluck.peer.errors import DamagedError, MissingError, UnreachableError
from potluck.peer.network.host import Host, Signal
from potluck.peer.network.state_transfer.disk import Disk
from potluck.peer.network.state_transfer.fetcher import Bar, Fetcher
from potluck.peer.network.state_transfer.pieces import Pieces, Request
from potluck.peer.protocol.drift import DRIFT_TOLERANCE, drift
from potluck.peer.protocol.messages import WantShard

_LANES = 2  # requests to one donor at a time, so that its link does not rest between two
_TRIES, _PAUSE_SECONDS = 8, 10.0  # for a donor that has failed, while the others go on
_LOOK_SECONDS = 0.1


def usable_shards(ours: Listing, theirs: Listing, *, mixing: bool) -> dict[str, str]:
    """The hashes of a donor's shards that can stand for ours. With `mixing` they may differ by rounding."""
    if theirs.id != ours.id:
        return {}
    first, second = ours.index.weights, theirs.index.weights
    # Half of it, since a mixture's sketch can be further from ours than either's is.
    near = mixing and first and second and drift(first, second) <= DRIFT_TOLERANCE / 2
    alike = {section for section, specs in ours.index.tensors.items() if theirs.index.tensors.get(section) == specs}
    return {
        name: hash
        for name, hash in theirs.index.entries.items()
        if theirs.sizes[name] == ours.sizes.get(name)
        and (hash == ours.index.entries[name] or (near and section_of(name) in alike))
    }


class ShardFetch:
    """One attempt. A donor that fails is left out, and the attempt fails only when the rest cannot complete it."""

    def __init__(self, host: Host, fetcher: Fetcher, disk: Disk, download: Download, pieces: Pieces) -> None:
        self._host = host
        self._state = host.state
        self._fetcher = fetcher
        self._disk = disk
        self._download = download
        self._pieces = pieces
        self._changed = Signal()
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._unanswered: set[str] = set()
        self.errors: dict[str, UnreachableError | DamagedError] = {}
        self.received: Counter[str] = Counter()

    async def run(self, donors: Iterable[str], shards_of: Callable[[str], Awaitable[dict[str, str]]], bar: Bar) -> None:
        """Returns when every shard is on disk and checked. Otherwise it raises the first donor's error."""
        pieces, size = self._pieces, self._download.listing.size
        self._tasks = {donor: self._host.tasks.spawn(self._draw_on(donor, shards_of)) for donor in donors}
        self._unanswered = set(self._tasks)
        try:
            while not pieces.done:
                bar.show(min(size - pieces.missing_bytes, size - 1))
                if due := pieces.complete():
                    await self._check(*due)
                elif self._unanswered or pieces.obtainable:
                    await self._changed.wait(_LOOK_SECONDS)
                else:
                    errors = (self.errors[donor] for donor in self._tasks if donor in self.errors)
                    raise next(errors, MissingError("no peer has the rest of the snapshot"))
            bar.show(size)
        finally:
            for task in self._tasks.values():
                task.cancel()

    async def _check(self, name: str, hash: str) -> None:
        if await self._disk.run(self._download.check, name, hash):
            self._pieces.accept(name)
        elif donor := self._pieces.reject(name):
            self._tasks[donor].cancel()
            self._leave_out(donor, DamagedError(f"its shard {name} does not match its hash"))

    def _leave_out(self, donor: str, error: UnreachableError | DamagedError) -> None:
        self.errors[donor] = error
        self._unanswered.discard(donor)
        self._pieces.remove(donor)
        self._changed.fire()

    async def _draw_on(self, donor: str, shards_of: Callable[[str], Awaitable[dict[str, str]]]) -> None:
        for _ in range(_TRIES):
            lanes: list[asyncio.Task[None]] = []
            try:
                self._pieces.add(donor, await shards_of(donor))
                self._unanswered.discard(donor)
                lanes = [asyncio.create_task(self._pull(donor, lane)) for lane in range(_LANES)]
                await asyncio.gather(*lanes)
            except (UnreachableError, DamagedError) as error:
                self._leave_out(donor, error)
                if isinstance(error, MissingError | DamagedError):
                    return
            finally:
                for lane in lanes:
                    lane.cancel()
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _pull(self, donor: str, lane: int) -> None:
        pieces = self._pieces
        while not pieces.done:
            rests = lane and pieces.is_slow(donor)  # on a thin link, more streams only make each look stalled
            if not rests and (request := pieces.request(donor, time.monotonic(), whole=len(self._tasks) == 1)):
                pieces.end(request, await self._fetch(request), time.monotonic())
            else:
                await asyncio.sleep(_LOOK_SECONDS)

    async def _fetch(self, request: Request) -> int:
        """Returns the number of pieces that came."""
        listing, data = self._download.listing, bytearray()
        start = request.pieces.start * PIECE_BYTES
        stop = min(request.pieces.stop * PIECE_BYTES, listing.sizes[request.name])
        want = WantShard(listing.id, request.hash, start, stop)
        async with contextlib.aclosing(self._fetcher.chunks(request.donor, want, stop - start)) as chunks:
            for count, piece in enumerate(request.pieces, start=1):
                size = min(PIECE_BYTES, stop - piece * PIECE_BYTES)
                while len(data) < size:
                    if not (chunk := await anext(chunks, b"")):
                        raise DamagedError(f"its shard {request.name} is too short")
                    data += chunk
                self.received[request.donor] += size
                if self._pieces.arrive(request, piece):
                    await self._disk.run(self._download.write, request.name, request.hash, piece, bytes(data[:size]))
                del data[:size]
                if not self._pieces.stands(request):
                    return count
        self._changed.fire()
        return len(request.pieces)
