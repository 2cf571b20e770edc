"""The parts of a contribution or a result, in one file that both of a peer's processes can read."""

import contextlib
import os
import secrets
import threading
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

from potluck.peer.storage.files import close_aside, delete_aside, write_failure

Place = tuple[int, int]  # a part's offset and length
FIRST_OFFSET = 4  # room for the mark that makes a result's file a step of the journal


class Spool(Sequence[bytes]):
    """Holds the parts of a contribution or a result in one file, which both of a peer's processes can read.

    Threads may share it. It is not mapped: that reads no faster, and a full disk would end the process.
    """

    def __init__(self, path: Path, places: Iterable[Place] = (), flags: int = os.O_RDONLY) -> None:
        self.path = path
        self._descriptor = os.open(path, flags, 0o600)
        weakref.finalize(self, close_aside, self._descriptor).atexit = False  # a peer may leave later in the exit
        self._places = dict(enumerate(places))
        self._lock = threading.Lock()
        self._end = max(os.fstat(self._descriptor).st_size, FIRST_OFFSET)

    @classmethod
    def create(cls, folder: Path, after: "Spool | None" = None) -> Self:
        """Its file goes when it does, unless that has been renamed.

        It begins with all but the last part of `after`, if it can be the only one to go on in that one's file.
        """
        path = folder / secrets.token_hex(8)
        places = []
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(OSError):  # network drives and FAT have no hard links
                if after and after.path.stat().st_nlink == 1:
                    os.link(after.path, path)
                    places = after.places[:-1]
            spool = cls(path, places, os.O_RDWR | os.O_CREAT)
        except OSError as error:
            raise write_failure(folder, error) from error
        weakref.finalize(spool, delete_aside, path).atexit = False
        return spool

    def holds(self, index: int) -> bool:
        return index in self._places

    @property
    def places(self) -> list[Place]:
        return [self._places[index] for index in range(len(self))]

    def put(self, index: int, part: bytes) -> None:
        self._places[index] = self.append(part), len(part)

    def append(self, data: bytes) -> int:
        """Returns its offset."""
        with self._lock:
            offset = self._end
            self._end = self._end + len(data)
        try:
            written = 0
            while written < len(data):
                written += os.pwrite(self._descriptor, memoryview(data)[written:], offset + written)
        except OSError as error:
            raise write_failure(self.path.parent, error) from error
        return offset

    def get(self, index: int) -> bytes:
        """Also while parts before it are missing."""
        offset, length = self._places[index]
        return os.pread(self._descriptor, length, offset)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> bytes:  # type: ignore[override]
        return self.get(range(len(self))[index])
