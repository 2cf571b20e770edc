"""A snapshot as a donor serves it: a listing of its shards, and byte ranges of those."""

import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

import msgspec
from msgspec.structs import replace

from potluck.peer.checkpoint.archive import FORMAT_VERSION, SHARD_BYTES, Archive, Index, places_in
from potluck.peer.errors import DamagedError, UsageError, one_line
from potluck.peer.protocol.history import History
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.signing import MALFORMED
from potluck.peer.storage.hashing import root_hash

_SECTIONS = ("weights", "buffers", "shared")
_ShardName = Annotated[str, msgspec.Meta(pattern=rf"^({'|'.join(_SECTIONS)})/[0-9]{{5}}\Z")]


class _Sent(msgspec.Struct):
    index: Index
    sizes: dict[_ShardName, Annotated[int, msgspec.Meta(ge=1, le=SHARD_BYTES)]]


def section_of(name: str) -> str:
    return name.partition("/")[0]


@dataclass(frozen=True)
class Listing:
    """A snapshot's index and the sizes of its shards, after the checks that need none of their bytes."""

    text: bytes
    index: Index
    sizes: dict[str, int]
    run: Run
    history: History

    @classmethod
    def parse(cls, text: bytes) -> Self:
        try:
            sent = msgspec.json.decode(text, type=_Sent)
            index, run, history = sent.index, Run.open(sent.index.manifest), History.restore(sent.index.history)
        except (*MALFORMED, UsageError, DamagedError) as error:
            raise DamagedError(f"the listing of its snapshot is malformed: {one_line(error)}") from None
        if (index.format_version, index.owner, list(index.entries)) != (FORMAT_VERSION, None, list(sent.sizes)):
            raise DamagedError("its listing is not that of a snapshot")
        hashes = [hash for name, hash in index.entries.items() if section_of(name) != "shared"]
        if run.rules.sync == "local" and (index.mixed or root_hash(hashes) != index.digest):
            raise DamagedError("the shards that it lists do not match their digest")
        return cls(text, index, sent.sizes, run, history)

    @property
    def step(self) -> int:
        return self.history.step

    @property
    def id(self) -> str:
        return self.history.head.id

    @property
    def size(self) -> int:
        return sum(self.sizes.values())


class OpenSnapshot:
    """An open file stays as it is when a newer one takes its name, and is gone if its process dies."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        self._lock = threading.Lock()
        try:
            index, places = Archive.open(path, self._file).index, places_in(path, self._file)
            # A checkpoint from the Hub can stand in for a snapshot, and has more in it.
            entries = {name: hash for name, hash in index.entries.items() if section_of(name) in _SECTIONS}
            index = replace(index, owner=None, state={"shared": index.state.get("shared")}, entries=entries)
            self.listing = Listing.parse(msgspec.json.encode(_Sent(index, {n: len(places[n]) for n in entries})))
        except BaseException:
            self._file.close()
            raise
        self.places = {hash: places[name] for name, hash in entries.items()}

    def read(self, offset: int, size: int) -> bytes:
        """Nothing, once it has been closed."""
        with self._lock:
            if self._file.closed:
                return b""
            self._file.seek(offset)
            return self._file.read(size)

    def close(self) -> None:
        with self._lock:
            self._file.close()
