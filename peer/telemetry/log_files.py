"""Keeps events.jsonl, and the logs of a peer's other processes, within bounds."""

import contextlib
import json
import os
import re
import threading
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from potluck.peer.errors import PotluckError
from potluck.peer.storage import files

KEPT_BYTES = 2**21  # of a log, and of each kind of event other than `step`
TRIM_EVERY_BYTES = 2**24
_KIND = re.compile(rb'\{"event": "([^"]*)"')


def trim_log(path: Path) -> None:
    """Keeps the end of a log that has grown to twice the bound. It is done in place, since its writers hold it open."""
    with contextlib.suppress(OSError):
        if files.size_of(path) > 2 * KEPT_BYTES:
            with path.open("a+b") as file:
                file.seek(-KEPT_BYTES, os.SEEK_END)
                end = file.read(KEPT_BYTES)
                file.truncate(0)
                file.write(end[end.find(b"\n") + 1 :])


def _kind_of(line: bytes) -> str:
    if b'{"event": "step"' in line:  # also behind the broken line that Potluck 0.1 left when it was killed
        return "step"
    return match[1].decode(errors="replace") if (match := _KIND.match(line)) else ""


def read_events(path: Path, kind: str) -> Iterator[dict[str, Any]]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), path.open("rb") as file:
        for line in file:
            if _kind_of(line) == kind:
                with contextlib.suppress(ValueError):  # the last may be half written
                    yield json.loads(line)


def _lines_before(end: int, file: BinaryIO) -> Iterator[bytes]:
    file.seek(0)
    while end > 0 and (line := file.readline()):
        end -= len(line)
        yield line


class EventFile:
    """events.jsonl, which holds only whole lines, every `step` event, and the newest events of every other kind.

    Each time it has grown by TRIM_EVERY_BYTES, a thread drops the oldest events of the kinds that are over their
    bound. So a flood of one kind pushes out no other.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._ends_whole = False
        self._trimming: threading.Thread | None = None

    def append(self, entry: dict[str, Any]) -> None:
        line = json.dumps(entry).encode() + b"\n"
        with self._lock:
            try:
                with self._path.open("a+b") as file:
                    if not self._ends_whole:
                        _drop_broken_line(file)
                    self._ends_whole = False
                    file.write(line)
                    size = file.tell()
            except OSError as error:
                raise files.write_failure(self._path, error) from error
            self._ends_whole = True
            if size % TRIM_EVERY_BYTES < len(line) and not (self._trimming and self._trimming.is_alive()):
                self._trimming = threading.Thread(target=self._trim, args=(size,), name="potluck-events", daemon=True)
                with contextlib.suppress(RuntimeError):  # Python starts no thread while it exits
                    self._trimming.start()

    def close(self) -> None:
        if self._trimming and self._trimming.is_alive():
            self._trimming.join()

    def _trim(self, end: int) -> None:
        # After a failure the old file stays whole, and the next append reports a disk that is full.
        with contextlib.suppress(OSError, PotluckError), self._path.open("rb") as old, contextlib.ExitStack() as held:
            sizes = Counter[str]()
            for line in _lines_before(end, old):
                sizes[_kind_of(line)] += len(line)
            excess = Counter({kind: max(size - KEPT_BYTES, 0) for kind, size in sizes.items() if kind != "step"})
            if excess.total() < KEPT_BYTES:
                return
            with files.atomically(self._path, durable=False) as new:
                for line in _lines_before(end, old):
                    if excess[kind := _kind_of(line)] > 0:
                        excess[kind] -= len(line)
                    else:
                        new.write(line)
                new.flush()
                os.fsync(new.fileno())
                held.enter_context(self._lock)  # only for what has come meanwhile, and the renaming
                new.writelines(old)


def _drop_broken_line(file: BinaryIO) -> None:
    """A kill or a full disk can cut a write short, and the next line would be joined to it."""
    size = end = file.seek(0, os.SEEK_END)
    while end:
        start = file.seek(max(end - 2**16, 0))
        if (last := file.read(end - start).rfind(b"\n")) >= 0:
            end = start + last + 1
            break
        end = start
    if end < size:
        file.truncate(end)
    file.seek(end)
