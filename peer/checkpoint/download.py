"""A snapshot that is being downloaded, kept so that a kill loses none of it.

Pieces are written straight to their places in the zip file that will be loaded, so nothing is copied afterwards. Beside
it lie the listing, and a table that gives for each piece the hash of the shard that it was fetched as a part of. The
table is only a hint: a shard counts once its bytes on disk have been hashed.
"""

import os
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

from msgspec.structs import replace

from potluck.peer.checkpoint.archive import write_index
from potluck.peer.checkpoint.snapshot import Listing
from potluck.peer.errors import DamagedError
from potluck.peer.storage import files
from potluck.peer.storage.hashing import piece_hash

PIECE_BYTES = 2**18
_NO_LABEL = bytes(32)


@dataclass(frozen=True)
class _Place:
    entry: zipfile.ZipInfo
    offset: int  # of its data
    labels: range  # its rows in the table


def _files_of(path: Path) -> tuple[Path, Path]:
    """The listing and the table."""
    return path.with_suffix(".json"), path.with_suffix(".pieces")


def discard(path: Path) -> None:
    for each in (*_files_of(path), path):
        each.unlink(missing_ok=True)


@contextmanager
def _changing(path: Path, offset: int) -> Iterator[BinaryIO]:
    try:
        with path.open("r+b") as file:
            file.seek(offset)
            yield file
    except OSError as error:
        raise files.write_failure(path, error) from error


class Download:
    """A download fills a snapshot's file piece by piece. Its methods block, and only one may run at a time."""

    def __init__(self, path: Path, listing: Listing) -> None:
        self._path = path
        self._table = _files_of(path)[1]
        self.listing = listing
        self._places: dict[str, _Place] = {}
        self._checked: dict[str, str] = {}
        self._end = rows = 0
        for name, size in listing.sizes.items():
            entry = zipfile.ZipInfo(name)
            entry.header_offset, entry.file_size, entry.compress_size, entry.CRC = self._end, size, size, 0
            place = _Place(entry, self._end + len(entry.FileHeader()), range(rows, rows - (-size // PIECE_BYTES)))
            self._places[name], self._end, rows = place, place.offset + size, place.labels.stop

    @classmethod
    def create(cls, path: Path, listing: Listing) -> Self:
        discard(path)
        described, table = _files_of(path)
        for each, data in ((path, b""), (table, b""), (described, listing.text)):
            files.write(each, data, mode=0o600, durable=False)
        return cls(path, listing)

    @classmethod
    def find(cls, path: Path) -> Self | None:
        """The one that an earlier process has left."""
        described, table = _files_of(path)
        try:
            return cls(path, Listing.parse(described.read_bytes())) if path.exists() and table.exists() else None
        except (FileNotFoundError, DamagedError):
            return None

    def stored(self) -> dict[str, tuple[str, list[int]]]:
        """For each shard that has been begun, its hash and the numbers of its pieces on disk."""
        table, found, width = self._table.read_bytes(), {}, len(_NO_LABEL)
        for name, place in self._places.items():
            labels = [table[row * width : (row + 1) * width] for row in place.labels]
            for common, _ in Counter(x for x in labels if len(x) == width and x != _NO_LABEL).most_common(1):
                found[name] = common.hex(), [piece for piece, label in enumerate(labels) if label == common]
        return found

    def write(self, name: str, hash: str, piece: int, data: bytes) -> None:
        self._checked.pop(name, None)
        with _changing(self._path, self._places[name].offset + piece * PIECE_BYTES) as file:
            file.write(data)
        self._label(self._places[name].labels[piece], bytes.fromhex(hash))

    def _label(self, row: int, labels: bytes) -> None:
        with _changing(self._table, row * len(_NO_LABEL)) as file:
            file.write(labels)

    def check(self, name: str, hash: str) -> bool:
        """Whether the shard on disk has this hash. If not, its pieces are forgotten."""
        if self._checked.get(name) == hash:
            return True
        place = self._places[name]
        with _changing(self._path, place.offset) as file:
            if piece_hash(data := file.read(place.entry.file_size)) != hash or len(data) != place.entry.file_size:
                self._label(place.labels.start, _NO_LABEL * len(place.labels))
                return False
            place.entry.CRC = zlib.crc32(data)
            file.seek(place.entry.header_offset)
            file.write(place.entry.FileHeader())
        self._checked[name] = hash
        return True

    def finish(self) -> bool:
        """Makes it an archive, once every shard is checked. Returns whether that mixes those of unlike donors."""
        index = self.listing.index
        entries = {name: self._checked[name] for name in index.entries}
        mixed = entries != index.entries
        with _changing(self._path, self._end) as file:
            file.truncate(self._end)
            with zipfile.ZipFile(file, "w") as archive:
                archive.filelist += [place.entry for place in self._places.values()]
                write_index(archive, replace(index, entries=entries, mixed=index.mixed or mixed))
            file.flush()
            os.fsync(file.fileno())
        return mixed
