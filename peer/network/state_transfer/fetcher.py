"""Fetches one thing from one donor: the bytes of a parcel, a past step, or the run's files."""

import asyncio
import contextlib
import math
import secrets
import time
from collections.abc import AsyncGenerator, Callable
from pathlib import Path

import msgspec

from potluck.peer.compression.scheme import Scheme, weights_of
from potluck.peer.errors import DamagedError, MissingError, OutpacedError, UnreachableError
from potluck.peer.network import ipc
from potluck.peer.network.host import Host
from potluck.peer.network.service import Service
from potluck.peer.network.state_transfer import disk
from potluck.peer.protocol import validation
from potluck.peer.protocol.heralds import MOST_RECORD_BYTES
from potluck.peer.protocol.history import Step
from potluck.peer.protocol.manifest import FileSpec, Run
from potluck.peer.protocol.messages import Parcel, Want, WantFile, WantStep
from potluck.peer.protocol.signing import MALFORMED
from potluck.peer.storage import files

LONGEST_WRITE = 1200.0  # seconds in which a donor may say that it is still writing its snapshot
_BAR_FROM_BYTES = 2**20


class Bar:
    """The progress bar of one download. Without a label it shows nothing."""

    def __init__(self, host: Host, label: str | None, total: int) -> None:
        self._host = host
        self._label = label
        self._total = total
        self._shown_at = 0.0

    def show(self, done: int) -> None:
        if self._label and (done == self._total or time.monotonic() - self._shown_at > 0.1):
            self._shown_at = time.monotonic()
            self._host.tell(ipc.Downloading(self._label, done, self._total))


class Fetcher:
    """Downloads single things, each within the size that it can rightly have, and checks them before it keeps them."""

    def __init__(self, host: Host, service: Service, on_step: Callable[[int], None]) -> None:
        self._host = host
        self._state = host.state
        self._service = service
        self._on_step = on_step  # is told the step before each one that is asked for

    async def chunks(self, donor: str, want: Want, limit: int) -> AsyncGenerator[bytes, None]:
        """All of a parcel of at most `limit` bytes, or an error."""
        state, done, deadline = self._state, 0, time.monotonic() + LONGEST_WRITE
        stream = self._service.download(donor, want, state.failure_timeout, self._host.stall_timeout)
        async with contextlib.aclosing(stream):
            parcel = Parcel(state="pending")
            while parcel.state == "pending" and time.monotonic() < deadline:
                try:
                    parcel = msgspec.msgpack.decode(await anext(stream, b""), type=Parcel)
                except MALFORMED:
                    raise UnreachableError("it sent nothing") from None
            if parcel.state != "follows":
                raise MissingError("it does not have that")
            if parcel.size > limit:
                raise DamagedError(f"it offers {parcel.size} bytes where {limit} is the most that can be right")
            while done < parcel.size:
                chunk = await anext(stream, b"")
                if state.pursuit.verdict:
                    raise OutpacedError(state.pursuit.verdict)
                done += len(chunk)
                if not chunk or done > parcel.size:
                    raise UnreachableError("the download broke off")
                yield chunk

    async def _save(self, donor: str, want: Want, path: Path, limit: int, label: str | None = None) -> None:
        bar, done = Bar(self._host, label, limit), 0
        async with (
            disk.writing(path, durable=isinstance(want, WantFile)) as write,
            contextlib.aclosing(self.chunks(donor, want, limit)) as chunks,
        ):
            bar.show(0)
            async for chunk in chunks:
                done += await write(chunk)
                bar.show(done)

    async def step(self, donor: str, parent: Step) -> Step:
        """Into the journal, once it has passed its checks."""
        run, journal, number = self._state.run, self._host.folder.journal, parent.record.step + 1
        scheme = Scheme(run, parent.record)
        path = journal.incoming / f"step-{secrets.token_hex(8)}"
        self._on_step(number - 1)

        def check_and_store() -> Step:
            try:
                step, result = journal.unpack(path, number, parent.id)
                if not step.record.works:
                    raise DamagedError(f"step {number} holds no work")
                members, largest = step.record.members, validation.largest_result(step.record.members)
                if step.record.gain is None and run.rules.compression == "sparse":  # protocol 1's mean over senders
                    largest = math.hypot(*(work.norm for work in step.record.works.values()))
                if validation.exceeds(scheme.check_result(result, weights_of(members)), largest):
                    text = f"the result of step {number} is larger than any merge of its contributions can be"
                    raise DamagedError(text)
                journal.take_in(step, path)
                return step
            finally:
                path.unlink(missing_ok=True)

        limit = scheme.most_bytes(run.rules.target_group_size) + MOST_RECORD_BYTES
        await self._save(donor, WantStep(number, parent.id), path, limit)
        return await disk.Disk().run(check_and_store)

    async def files(self, run: Run, donor: str) -> None:
        for name, spec in run.manifest.files.items():
            path = self._host.folder.run_files / name
            if not await asyncio.to_thread(_matches, path, spec):
                await self._save(donor, WantFile(name), path, spec.size, name if spec.size > _BAR_FROM_BYTES else None)
                if not await asyncio.to_thread(_matches, path, spec):
                    await asyncio.to_thread(path.unlink)
                    raise DamagedError(f"its copy of {name} does not match the manifest")


def _matches(path: Path, spec: FileSpec) -> bool:
    return path.exists() and files.hash_of(path) == spec.hash
