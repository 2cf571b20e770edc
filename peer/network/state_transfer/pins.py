"""The snapshots that a donor keeps for other peers while the run goes on, and what it will write for them.

A pin is an open snapshot. The main process keeps the steps after the oldest one, within the journal's own bounds.
"""

import asyncio
import contextlib
import math
import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from potluck.peer.checkpoint.snapshot import OpenSnapshot
from potluck.peer.errors import DamagedError
from potluck.peer.network import ipc
from potluck.peer.network.host import Host
from potluck.peer.network.state_transfer.fetcher import LONGEST_WRITE
from potluck.peer.protocol.history import History, Step
from potluck.peer.protocol.messages import WantSnapshot
from potluck.peer.protocol.pacing import HEARTBEAT_INTERVAL
from potluck.peer.storage import files

_KEPT_SECONDS = 600.0  # after a holder's last request: time for a killed peer to be started again
_IDLE_SECONDS = 30.0  # after which a pin gives way to a new one
_SLOWEST_LINK = 2**16  # bytes a second. No pin is kept for longer than this needs
_PINS, _PINNED_BYTES = range(3, 33), 2**30
_NOTICE_SECONDS = 2.0  # that all donors need, to hear of a step before they pass it
_WINDOW_SECONDS, _WRITES_EACH, _WRITING_SECONDS = 600.0, 8, 60.0


class _Use(NamedTuple):
    at: float
    step: int  # our head then


@dataclass
class _Pin:
    snapshot: OpenSnapshot
    history: History  # ours. It is replaced when our state is
    ends: float
    holders: dict[str, _Use] = field(default_factory=dict)

    @property
    def used(self) -> float:
        return max((use.at for use in self.holders.values()), default=-math.inf)


class WriteBudget:
    """In ten minutes, a member can ask for eight snapshots, and all together for two or a minute's writing."""

    def __init__(self) -> None:
        self._writes: deque[tuple[float, str, float]] = deque(maxlen=1024)

    def allows(self, peer: str, now: float) -> bool:
        recent = [(asker, seconds) for at, asker, seconds in self._writes if now - at < _WINDOW_SECONDS]
        if len(recent) == self._writes.maxlen or sum(asker == peer for asker, _ in recent) >= _WRITES_EACH:
            return False
        return len(recent) < 2 or sum(seconds for _, seconds in recent) < _WRITING_SECONDS

    def count(self, peer: str, began: float, now: float) -> None:
        self._writes.append((now, peer, now - began))


class Pins:
    """Keeps a snapshot readable while a peer downloads it, within bounds on their number, age and writing."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._state = host.state
        self._budget = WriteBudget()
        self._pins: dict[str, _Pin] = {}  # by the id of their step
        self._writes: dict[int, asyncio.Task[None]] = {}
        self._kept_after: int | None = -1  # as the main process was last told; at first it must be, in any case
        self._last_read: tuple[object, Step] | None = None  # the journal's snapshot: which file it was, and its step

    async def held(self) -> list[int]:
        """The steps of the snapshots that can be had without another being written."""
        self._sweep()
        steps = {*self._writes, *(pin.snapshot.listing.step for pin in self._pins.values())}
        if self._has_room() and (newest := await self._newest_step()):
            steps.add(newest.record.step)
        return sorted(steps)

    def next_step(self, peer: str) -> int | None:
        """The step at which to agree on a new snapshot, if we would write one. The last place is left for a repair."""
        state, now = self._state, time.monotonic()
        if not (self._budget.allows(peer, now) and self._has_room(spare=1)):
            return None
        ahead = max(sum(now - at < _NOTICE_SECONDS for at in self._host.stepped_at), bool(state.held))
        last = state.run.latest.last_step(state.history)
        return min(state.history.step + ahead, max(2**62 if last is None else last, state.history.step))

    async def take(self, peer: str, want: WantSnapshot) -> OpenSnapshot | None:
        """Pins the newest snapshot that fits, and has one written if there is none."""
        state = self._state
        if snapshot := await self._pin(peer, want):
            return snapshot
        await self._host.changed.until(lambda: state.history.step >= want.first, 2 * _NOTICE_SECONDS)
        step = next((step for step in self._writes if want.fits(step)), state.history.step)
        if step not in self._writes:
            busy = len(self._writes) >= _PINS[0] or not self._budget.allows(peer, time.monotonic())
            if busy or not (want.fits(step) and state.current and self._has_room()):
                return await self._pin(peer, want)  # another peer may have asked for it meanwhile
            while step in self._host.snapshots_saved:  # of a state that has been replaced since
                self._host.snapshots_saved.remove(step)
            self._host.tell(
                ipc.SaveSnapshot()
            )  # the replica takes this in order with the steps, so at exactly our head
            self._writes[step] = self._host.tasks.spawn(self._await_write(peer, step))
        await asyncio.shield(self._writes[step])
        return await self._pin(peer, want)

    async def _await_write(self, peer: str, step: int) -> None:
        state, began = self._state, time.monotonic()
        paths = [files.partial_of(path) for path in (self._host.folder.journal.snapshot, self._host.folder.backup)]
        seen: object = None
        moved = began
        try:
            while not await self._host.changed.until(lambda: step in self._host.snapshots_saved, HEARTBEAT_INTERVAL):
                sizes, now = await asyncio.to_thread(lambda: list(map(files.size_of, paths))), time.monotonic()
                if seen != (signs := (sizes, state.ticks, min(state.progress.step, step))):
                    seen, moved = signs, now
                # The fsync at a file's end shows no progress.
                if (
                    now - moved > (self._host.stall_timeout if any(sizes) else state.failure_timeout)
                    or now - began > LONGEST_WRITE
                ):
                    return
            await self._pin(peer, WantSnapshot(step, step))
        finally:
            self._budget.count(peer, began, time.monotonic())
            del self._writes[step]

    async def _pin(self, peer: str, want: WantSnapshot) -> OpenSnapshot | None:
        self._sweep()
        known = self._step_if_unchanged()
        of_use = known is None or (want.fits(known.record.step) and known.id not in self._pins)
        newest = await self._open_newest() if of_use else None
        self._sweep()
        if newest and want.fits(newest.listing.step) and newest.listing.id not in self._pins and self._has_room():
            if len(self._pins) >= self._most:
                self._close(self._pins.pop(min(self._pins, key=lambda id: self._pins[id].used)).snapshot)
            ends = time.monotonic() + 2 * _KEPT_SECONDS + newest.listing.size / _SLOWEST_LINK
            self._pins[newest.listing.id] = _Pin(newest, self._state.history, ends)
        elif newest:
            self._close(newest)
        fitting = [pin for pin in self._pins.values() if want.fits(pin.snapshot.listing.step)]
        if chosen := max(fitting, key=lambda pin: pin.snapshot.listing.step, default=None):
            for pin in self._pins.values():  # each peer holds one at most
                pin.holders.pop(peer, None)
            chosen.holders[peer] = _Use(time.monotonic(), self._state.history.step)
        self._sweep()
        return chosen.snapshot if chosen else None

    def _file_now(self) -> object:
        with contextlib.suppress(OSError):
            found = self._host.folder.journal.snapshot.stat()
            return found.st_ino, found.st_mtime_ns, found.st_size
        return None

    def _step_if_unchanged(self) -> Step | None:
        """Opening a snapshot checks all its signatures, which no member should have us do at will."""
        return self._last_read[1] if self._last_read and self._last_read[0] == self._file_now() else None

    async def _newest_step(self) -> Step | None:
        if not self._step_if_unchanged() and (snapshot := await self._open_newest()):
            self._close(snapshot)
        return self._step_if_unchanged()

    async def _open_newest(self) -> OpenSnapshot | None:
        state, history, file = self._state, self._state.history, self._file_now()
        with contextlib.suppress(OSError, DamagedError):
            snapshot = await asyncio.to_thread(OpenSnapshot, self._host.folder.journal.snapshot)
            listing = snapshot.listing
            if state.current and history is state.history and history.holds(listing.step, listing.id):
                self._last_read = file, listing.history.head
                return snapshot
            self._close(snapshot)
        return None

    def snapshot_at(self, id: str) -> OpenSnapshot | None:
        return self._pins[id].snapshot if id in self._pins else None

    def renew(self, peer: str) -> None:
        for pin in self._pins.values():
            if peer in pin.holders:
                pin.holders[peer] = _Use(time.monotonic(), self._state.history.step)

    @property
    def _most(self) -> int:
        return min(max(_PINNED_BYTES // self._host.scheme.snapshot_bytes, _PINS[0]), _PINS[-1])

    def _has_room(self, spare: int = 0) -> bool:
        return sum(time.monotonic() - pin.used < _IDLE_SECONDS for pin in self._pins.values()) + spare < self._most

    def _close(self, snapshot: OpenSnapshot) -> None:
        """The last close of a replaced file frees its blocks, which takes as long as an unlink."""
        self._host.tasks.spawn(asyncio.to_thread(snapshot.close))

    def _sweep(self) -> None:
        state, now = self._state, time.monotonic()
        for id, pin in list(self._pins.items()):
            head = state.history.head.record
            pin.holders = {
                peer: use
                for peer, use in pin.holders.items()
                if now - use.at < _KEPT_SECONDS and not (head.step > use.step and head.member(peer))  # it has arrived
            }
            if not pin.holders or now > pin.ends or pin.history is not state.history or state.rolled_back:
                self._close(self._pins.pop(id).snapshot)
        oldest = min((pin.snapshot.listing.step for pin in self._pins.values()), default=None)
        if oldest != self._kept_after:
            self._kept_after = oldest
            self._host.tell(ipc.KeepSteps(oldest))

    async def keep_sweeping(self) -> None:
        while True:
            self._sweep()
            await asyncio.sleep(HEARTBEAT_INTERVAL)
