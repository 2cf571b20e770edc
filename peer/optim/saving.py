"""Writing state to disk while training goes on.

A save reads the live tensors, a shard at a time, on a thread of its own. Before they change, what it has yet to read is
copied aside if memory allows, and is otherwise waited for.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from potluck.peer.checkpoint.archive import Index, write_archive
from potluck.peer.errors import is_out_of_memory
from potluck.peer.optim.device import HOST, Lane, staging
from potluck.peer.optim.digest import Fingerprinter
from potluck.peer.optim.flat import Flat, Stored, spec_of
from potluck.peer.optim.memory import release_freed_memory

_MOST_SAVES = 4  # a snapshot, a backup, an evaluation and an upload can fall due at one step


class NonFiniteError(Exception):
    """The shared state is not finite, or may be ruined, so it was not saved."""


class Section:
    """Tensors whose shards are read once, in order."""

    def __init__(self, tensors: Mapping[str, Stored]) -> None:
        self.specs = tuple(spec_of(*item) for item in tensors.items())
        self._flat = Flat(tensors.values())
        self.longest_shard = self._flat.longest_shard
        self._live = deque(self._flat.shards)
        self._copied: deque[Tensor] = deque()  # these come before the live ones
        self._lock = threading.RLock()
        self.released = threading.Event()  # the tensors may change

    @property
    def live_bytes(self) -> int:
        return len(self._live) * self.longest_shard

    @property
    def copied_bytes(self) -> int:
        return len(self._copied) * self.longest_shard

    def shards(self, buffer: Tensor) -> Iterator[Tensor]:
        while True:
            with self._lock:
                if self._copied:
                    shard = buffer[: len(self._copied[0])].copy_(self._copied.popleft())
                elif self._live:
                    shard = self._flat.read(self._live.popleft(), buffer)
                else:
                    return self.give_up()
            yield shard

    def copy_aside(self, device: torch.device) -> None:
        with self._lock:
            while self._live:
                room = torch.empty(self.longest_shard, dtype=torch.uint8, device=device)
                self._copied.append(self._flat.read(self._live[0], room))
                self._live.popleft()
            self.released.set()

    def give_up(self) -> None:
        with self._lock:
            self._flat = Flat(())
            self._live.clear()
            self._copied.clear()
        self.released.set()


@dataclass
class Save:
    """One archive on its way to disk."""

    path: Path
    index: Index  # its digest is measured from what is written
    sections: dict[str, Section]  # the weights first, and then the buffers
    exact: bool
    files: Mapping[str, Path] = field(default_factory=dict)
    within: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext
    then: Callable[[], None] | None = None  # without one, a failure is for the caller to `check`
    done: threading.Event = field(default_factory=threading.Event)
    error: Exception | None = None

    def check(self) -> None:
        """Waits for its end, and raises its failure."""
        self.done.wait()
        if self.error:
            raise self.error

    def write(self, lane: Lane) -> None:
        self.index.tensors = {name: section.specs for name, section in self.sections.items()}
        try:
            with self.within(), lane.working():
                write_archive(self.path, self.index, self._entries(lane))
        finally:
            for section in self.sections.values():
                section.give_up()
            release_freed_memory()

    def _entries(self, lane: Lane) -> Iterator[tuple[str, memoryview | Path]]:
        measured = Fingerprinter(exact=self.exact)
        measures: dict[str, Callable[[Tensor], object]]
        measures = {"weights": measured.add_parameters, "buffers": measured.add_bytes}
        buffer = staging(max(section.longest_shard for section in self.sections.values()), lane.device)
        for name, section in self.sections.items():
            for number, shard in enumerate(section.shards(buffer)):
                if name in measures:
                    measures[name](shard)
                yield f"{name}/{number:05d}", shard.numpy().data
        if not (weights := measured.result()):
            raise NonFiniteError
        self.index.digest, self.index.weights = weights.digest, weights
        yield from ((f"files/{name}", path) for name, path in self.files.items())


class Saver:
    """Writes saves one after another. Its callers hold the engine's lock."""

    def __init__(self, lane: Lane, *, copies_aside: bool) -> None:
        self._lane = lane
        self._copies_aside = copies_aside
        self._saves: deque[Save] = deque()
        self.on_done: Callable[[], None] | None = None  # on a save's thread. Without it, saves are written at once
        self.lost_seconds = 0.0  # in waiting for saves, and copying for them

    @property
    def busy(self) -> bool:
        return bool(self._saves)

    def is_writing(self, path: Path) -> bool:
        return any(save.path == path for save in self._saves)

    @property
    def has_news(self) -> bool:
        return bool(self._saves) and self._saves[0].done.is_set()

    def begin(self, save: Save, changing: Collection[str] = ()) -> Save:
        """The sections named in `changing` may change as soon as this returns."""
        ahead = list(self._saves)
        sections = [each for name, each in save.sections.items() if name in changing or not self._lane.concurrent]
        if len(ahead) >= _MOST_SAVES:
            ahead[-_MOST_SAVES].done.wait()
        copied = self.on_done is not None and self._copy_aside(sections)
        if self.on_done and (copied or self._lane.concurrent):
            threading.Thread(target=self._write, args=(save, ahead), name="potluck-saver", daemon=True).start()
            self._saves.append(save)
            self._wait_for(sections)
        else:
            self._write(save, ahead)
            self._saves.append(save)
        return save

    def _write(self, save: Save, ahead: list[Save]) -> None:
        while ahead:
            ahead.pop().done.wait()
        try:
            with torch.no_grad():
                save.write(self._lane)
        except Exception as error:  # noqa: BLE001 - raised again by `collect`
            save.error = error
        save.done.set()
        if on_done := self.on_done:
            on_done()

    def release(self) -> None:
        """Returns when the tensors of all saves may change."""
        sections = [section for save in list(self._saves) for section in save.sections.values()]
        if self._copies_aside:
            self._copy_aside(sections)
        self._wait_for(sections)

    def _copy_aside(self, sections: list[Section]) -> bool:
        size = sum(section.live_bytes for section in sections)
        lent = sum(section.copied_bytes for save in list(self._saves) for section in save.sections.values())
        if (device := self._lane.room_for(size, lent) if size else HOST) is None:
            return False
        try:
            with self._losing_time(), self._lane.working() if size else contextlib.nullcontext():
                for section in sections:
                    section.copy_aside(device)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    def _wait_for(self, sections: list[Section]) -> None:
        with self._losing_time():
            for section in sections:
                section.released.wait()

    @contextlib.contextmanager
    def _losing_time(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.lost_seconds += time.monotonic() - began

    def collect(self, *, wait: bool = False) -> None:
        """Follows up the saves that have ended, or all of them, and raises their failures."""
        while self._saves and (wait or self.has_news):
            self._saves[0].done.wait()
            save = self._saves.popleft()
            if save.then:
                save.check()
                save.then()
