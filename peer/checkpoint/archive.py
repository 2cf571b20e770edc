"""The zip file that backups and snapshots are. docs/state.md describes the format; nothing in it is pickled."""

import errno
import hashlib
import shutil
import struct
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

import msgspec
from blake3 import blake3

from potluck.peer.errors import DamagedError, UsageError, one_line
from potluck.peer.protocol.branches import ForkPoint
from potluck.peer.protocol.history import Hash, History, SavedHistory
from potluck.peer.protocol.manifest import Run, TensorSpec
from potluck.peer.protocol.messages import Fingerprint
from potluck.peer.protocol.signing import MALFORMED, Signed
from potluck.peer.storage import files
from potluck.peer.storage.hashing import piece_hash

FORMAT_VERSION = 2
SHARD_BYTES = 2**24
_HASHES: dict[int, Any] = {1: hashlib.sha256, 2: blake3}  # by format
_INDEX = "state.json"
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip entry: it ends with the lengths of the two fields before the data
_SIGNS_OF_DAMAGE = (
    zipfile.BadZipFile,
    EOFError,
    KeyError,
    NotImplementedError,  # zipfile raises it for a damaged flag bit
    UnicodeError,
    struct.error,
    *MALFORMED,
    DamagedError,
)


class _Version(msgspec.Struct):
    format_version: int


class Index(msgspec.Struct):
    format_version: int
    step: int
    digest: Hash
    manifest: Signed
    history: SavedHistory
    owner: str | None  # the peer whose own state is in here; None in a snapshot
    state: dict[str, Any]  # by section; a tensor in it is a reference to one of that section's
    entries: dict[str, Hash]
    tensors: dict[str, tuple[TensorSpec, ...]] = {}  # by section, as they lie in its shards
    weights: Fingerprint | None = None  # by which the shards of unlike devices are known to be near each other
    mixed: bool = False  # it has such shards of several donors, so its weights are only near `weights` and `digest`
    fork: ForkPoint | None = None  # of a branch that was given up


def write_archive(path: Path, index: Index, entries: Iterable[tuple[str, bytes | memoryview | Path]]) -> None:
    """Writes the entries one at a time, and then the index with their hashes."""
    with files.atomically(path, mode=0o600) as file, zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
        for name, source in entries:
            if isinstance(source, Path):
                archive.write(source, name)
                index.entries[name] = files.hash_of(source, blake3)
            else:
                archive.writestr(name, source)
                index.entries[name] = piece_hash(source)
        write_index(archive, index)


def write_index(archive: zipfile.ZipFile, index: Index) -> None:
    archive.writestr(_INDEX, msgspec.json.encode(index))


@contextmanager
def _opened(path: Path, file: IO[bytes] | None = None) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(file or path) as archive:
            if any(entry.compress_type != zipfile.ZIP_STORED or entry.flag_bits & 1 for entry in archive.infolist()):
                raise DamagedError("it has been compressed or encrypted")  # so nothing unpacks larger than the file
            yield archive
    except (*_SIGNS_OF_DAMAGE, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.EINVAL:  # that one is a seek to a damaged offset
            raise
        raise DamagedError(f"{path} is damaged, or is not a Potluck backup ({one_line(error)})") from None


def places_in(path: Path, file: IO[bytes]) -> dict[str, range]:
    """Where in the open file each entry's bytes lie."""
    places = {}
    with _opened(path, file) as archive:
        for entry in archive.infolist():
            file.seek(entry.header_offset)
            start = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)), file.tell())
            places[entry.filename] = range(start, start + entry.file_size)
    return places


@dataclass(frozen=True)
class Archive:
    """An archive is a backup or snapshot whose manifest and history have been checked. `verified` checks the rest."""

    path: Path
    index: Index
    run: Run
    history: History

    @classmethod
    def open(cls, path: Path, file: IO[bytes] | None = None) -> Self:
        """Reads and checks the index, from `file` if `path` is already open."""
        with _opened(path, file) as archive:
            text = archive.read(_INDEX)
            version = msgspec.json.decode(text, type=_Version).format_version
            if version not in _HASHES:
                raise UsageError(f"{path} has format version {version}, which needs a newer Potluck")
            index = msgspec.json.decode(text, type=Index)
            return cls(path, index, Run.open(index.manifest), History.restore(index.history))

    def verified(self, file: IO[bytes] | None = None) -> Self:
        kind = _HASHES[self.index.format_version]
        with _opened(self.path, file) as archive:
            for name, expected in self.index.entries.items():
                with archive.open(name) as entry:
                    if hashlib.file_digest(entry, kind).hexdigest() != expected:  # type: ignore[call-overload]
                        raise DamagedError(f"{name} does not match its hash")
        return self

    def read_all(self, prefix: str) -> Iterator[bytes]:
        with _opened(self.path) as archive:
            yield from (archive.read(name) for name in self.index.entries if name.startswith(prefix))

    def extract(self, name: str, target: Path) -> None:
        with _opened(self.path) as archive, archive.open(name) as source, files.atomically(target) as copy:
            shutil.copyfileobj(source, copy)
