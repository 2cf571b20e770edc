"""Moves this peer's history on: by a step that it took part in, by replaying others, or from a snapshot."""

import asyncio
import contextlib
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import msgspec

from potluck.peer.errors import DamagedError
from potluck.peer.network import ipc
from potluck.peer.network.gate import SilentError, UnreachableError
from potluck.peer.network.service import Service
from potluck.peer.network.state import State
from potluck.peer.protocol import screening, spans
from potluck.peer.protocol.forks import Lead
from potluck.peer.protocol.history import RECENT_RECORDS, Step
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.messages import Parcel, Pursuing, Status, Want, WantFile, WantSnapshot, WantStep
from potluck.peer.protocol.pacing import HEARTBEAT
from potluck.peer.storage import files
from potluck.peer.storage.archive import Archive

_CHEAP_BYTES = 2**26
_RECORD_BYTES = 2**22
_SNAPSHOT_BYTES_PER_VALUE = 32  # the weights, and up to seven more copies of optimizer state
_BAR_FROM_BYTES = 2**20


class CatchUp:
    def __init__(self, state: State, service: Service) -> None:
        self._state, self._service, self._journal = state, service, state.folder.journal
        self.donor: str | None = None  # of the latest download
        self._fetched_through: int | None = None

    @contextlib.contextmanager
    def in_sight_of(self, peer: str, status: Status | None = None) -> Iterator[None]:
        """Meanwhile tells the peer, or the leader that its status names, how far we have come. It may wait for us."""
        state, leader = self._state, (status and status.leader) or peer

        async def tell(step: int) -> None:
            with contextlib.suppress(UnreachableError):
                await self._service.ask(leader, Pursuing(step), None, state.args.averaging_timeout)

        async def keep_telling() -> None:
            async with asyncio.TaskGroup() as calls:  # their answers queue behind the download
                while True:
                    await asyncio.sleep(HEARTBEAT / 2)
                    if self._fetched_through is not None:
                        calls.create_task(tell(self._fetched_through))

        self._fetched_through, telling = None, state.tasks.spawn(keep_telling())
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
            and self._replay_is_cheaper(lead.step - state.history.step)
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

    def _replay_is_cheaper(self, steps: int) -> bool:
        scheme = self._state.scheme
        senders = max(len(self._state.history.head.record.works), 1)
        snapshot_bytes = scheme.size * (12 if self._state.run.rules.sync == "gradients" else 4)
        return steps * scheme.most_bytes(senders) <= max(snapshot_bytes, _CHEAP_BYTES)

    async def _advance(self, step: Step) -> None:
        state, gate = self._state, self._service.gate
        if not state.run.accepts(step):
            raise DamagedError(f"step {step.record.step} has been rolled back")
        state.history.append(step)
        state.held = None
        state.lease = spans.common(state.lease, step.record.unread)
        state.tell(ipc.Apply(gate.sent_bytes, gate.received_bytes, *state.round_seconds))
        state.round_seconds = (0.0, 0.0)
        state.changed.fire()

        def keeping_up() -> bool:
            return state.needs_state or state.history.step - state.progress.step < RECENT_RECORDS

        if not keeping_up():  # the training loop has stopped calling us, and the journal must not fill the disk
            state.current, state.leader, self._fetched_through = False, None, None  # nor may anyone wait for us
            await state.changed.until(keeping_up, None)

    async def load_snapshot(self, donor: str | None, *, abandons_branch: bool) -> None:
        """Without a donor, from the checkpoint that `potluck rollback` has left in our own folder."""
        state = self._state
        state.current = False
        if state.known_history and not state.needs_state:  # the replica still reads our own steps from the journal
            await state.changed.until(lambda: state.needs_state or state.progress.head == state.history.head.id, None)
        model = state.run.manifest.model
        limit = _CHEAP_BYTES + _SNAPSHOT_BYTES_PER_VALUE * sum(spec.size for spec in model.parameters + model.buffers)
        collected: list[Step] = []
        downloaded = asyncio.Event()
        collectors: list[asyncio.Task[None]] = []

        def collect_after(parcel: Parcel) -> None:
            assert donor is not None
            collectors.append(state.tasks.spawn(self._collect(donor, parcel, collected, downloaded)))

        try:
            with files.atomically(self._journal.download, mode=0o600) as file:
                if donor:
                    await self._download(donor, WantSnapshot(), file, limit, "the model", collect_after)
                else:
                    with state.folder.rollback.open("rb") as checkpoint:
                        await asyncio.to_thread(shutil.copyfileobj, checkpoint, file)
            downloaded.set()
            archive = await asyncio.to_thread(lambda: Archive.open(self._journal.download).verified())
            if archive.run.id != state.run.id or not state.run.accepts(archive.history.head):
                raise DamagedError("its snapshot is of another run, or has been rolled back")
            state.loaded = None
            state.tell(ipc.Load(abandons_branch))
            await state.changed.until(lambda: state.loaded, None)
            assert state.loaded is not None
            if state.loaded.failure:
                raise DamagedError(state.loaded.failure)
            await asyncio.gather(*collectors)
        finally:
            for collector in collectors:
                collector.cancel()
            self._journal.download.unlink(missing_ok=True)
        state.known_history, state.held, state.needs_state = archive.history, None, False
        self._journal.keep_only({self._journal.path(step.record.step, step.record.parent) for step in collected})
        for step in collected:
            await self._advance(step)

    async def _collect(self, donor: str, pinned: Parcel, steps: list[Step], downloaded: asyncio.Event) -> None:
        """Fetches the steps that pass during a download, before the donor forgets them."""
        while True:
            last_try = downloaded.is_set()
            parent = steps[-1].id if steps else pinned.id
            try:
                steps.append(await self._fetch_step(donor, pinned.step + len(steps) + 1, parent or ""))
            except (UnreachableError, DamagedError):
                if not last_try:
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(downloaded.wait(), 1.0)
                    continue
            if last_try:
                return

    async def _fetch_step(self, donor: str, number: int, parent: str) -> Step:
        scheme, path = self._state.scheme, self._journal.incoming / f"step-{secrets.token_hex(8)}"
        self._fetched_through = number - 1
        limit = scheme.most_bytes(self._state.run.rules.target_group_size) + _RECORD_BYTES

        def check_and_store() -> Step:
            step, result = self._journal.unpack(path, number, parent)
            works = step.record.works.values()
            squares = scheme.check_result(result, len(works))
            if screening.exceeds(squares, screening.largest_result(works, self._state.run.rules.compression)):
                raise DamagedError(f"the result of step {number} is larger than any merge of its contributions can be")
            self._journal.take_in(step, path)
            return step

        try:
            with files.atomically(path, durable=False) as file:
                await self._download(donor, WantStep(number, parent), file, limit)
            return await asyncio.to_thread(check_and_store)
        finally:
            path.unlink(missing_ok=True)

    async def fetch_files(self, run: Run, donor: str) -> None:
        for name, spec in run.manifest.files.items():
            path: Path = self._state.folder.run_files / name
            if not path.exists() or await asyncio.to_thread(files.hash_of, path) != spec.hash:
                with files.atomically(path) as file:
                    await self._download(
                        donor, WantFile(name), file, spec.size, name if spec.size > _BAR_FROM_BYTES else None
                    )
                if await asyncio.to_thread(files.hash_of, path) != spec.hash:
                    path.unlink()
                    raise DamagedError(f"its copy of {name} does not match the manifest")

    async def _download(
        self,
        donor: str,
        want: Want,
        file: IO[bytes],
        limit: int,
        label: str | None = None,
        on_header: Callable[[Parcel], None] | None = None,
    ) -> None:
        state, done, shown_at = self._state, 0, 0.0
        self.donor = donor
        stall_timeout = max(state.args.averaging_timeout, 2 * state.patience)  # a donor may first write its snapshot
        async with contextlib.aclosing(self._service.download(donor, want, state.patience, stall_timeout)) as chunks:
            try:
                parcel = msgspec.msgpack.decode(await anext(chunks, b""), type=Parcel)
            except msgspec.DecodeError:
                raise UnreachableError("it sent nothing") from None
            if parcel.size > limit:
                raise DamagedError(f"it offers {parcel.size} bytes where {limit} is the most that can be right")
            if on_header:
                on_header(parcel)
            while True:
                if label and (done == parcel.size or time.monotonic() - shown_at > 0.1):
                    shown_at = time.monotonic()
                    state.tell(ipc.Downloading(label, done, parcel.size))
                if done == parcel.size:
                    return
                chunk = await anext(chunks, b"")
                done += len(chunk)
                if not chunk or done > parcel.size:
                    raise UnreachableError("the download broke off")
                file.write(chunk)
