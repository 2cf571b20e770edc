"""The parts of a contribution or a result, which go to disk when they are large."""

import tempfile
import threading
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Self

from potluck.peer.storage.files import write_failure

_IN_MEMORY_BYTES = 2**24


def scratch_file(folder: Path) -> IO[bytes]:
    """It has no name, so not even a kill leaves it behind. The system's folder for such files may be in memory."""
    return tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, dir=str(folder))


class Spool(Sequence[bytes]):
    """Owns `file`, in which `places` gives each part's offset and length. Threads may share it."""

    def __init__(self, file: IO[bytes], folder: Path, places: Iterable[tuple[int, int]] = ()) -> None:
        self._file, self._folder, self._places = file, folder, dict(enumerate(places))
        self._lock = threading.Lock()
        weakref.finalize(self, file.close)

    @classmethod
    def of(cls, parts: Iterable[bytes], folder: Path) -> Self:
        spool = cls(scratch_file(folder), folder)
        for index, part in enumerate(parts):
            spool.put(index, part)
        return spool

    def put(self, index: int, part: bytes) -> None:
        try:
            with self._lock:
                self._places[index] = self._file.seek(0, 2), self._file.write(part)
                self._file.flush()
        except OSError as error:
            raise write_failure(self._folder, error) from error

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> bytes:  # type: ignore[override]
        offset, length = self._places[range(len(self))[index]]
        with self._lock:
            self._file.seek(offset)
            return self._file.read(length)
