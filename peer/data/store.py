"""Records on disk, to be read in any order without being held in memory."""

import contextlib
import hashlib
import math
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Self

import filelock
import msgspec

from potluck.peer.data.records import Entry, Reader, Record, lot_of
from potluck.peer.errors import PotluckError, UsageError

_TABLES = ("training", "held_out")
_FORMAT = 1


class Contents(msgspec.Struct):
    counts: list[int]  # this and the next are indexed by held_out
    sizes: list[int]
    digest: str = ""
    left_out: int = 0
    first_left_out: str = ""
    rows: int = 0  # of a Hub stream, that the records came from


class Store:
    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.Lock()
        self._database = sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True, check_same_thread=False)
        self.contents = msgspec.json.decode(self._rows("SELECT * FROM contents")[0][0], type=Contents)

    @classmethod
    def cached(
        cls,
        cache: Path,
        key: object,
        reader: Reader,
        entries: Callable[[], Iterable[Entry]],
        rows: Callable[[], int] = int,
    ) -> Self:
        path = cache / f"{hashlib.sha256(repr((_FORMAT, key)).encode()).hexdigest()[:32]}.records"
        try:
            cache.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cache_dir: cannot use {cache}: {error.strerror}") from None
        with filelock.FileLock(path.with_suffix(".lock")):  # peers on one machine may share a cache
            try:
                if not path.exists():
                    _write(path, reader, entries(), rows)
                return cls(path)
            except sqlite3.Error as error:
                raise PotluckError(f"cannot use {path}: {error}. Make room in cache_dir, or delete the file") from None

    def _rows(self, query: str, *values: object) -> list[tuple[bytes]]:
        with self._lock:
            return self._database.execute(query, values).fetchall()

    def records(self, indices: Iterable[int], *, held_out: bool) -> list[Record]:
        query = f"SELECT record FROM {_TABLES[held_out]} WHERE rowid = ?"
        return [msgspec.json.decode(self._rows(query, index + 1)[0][0]) for index in indices]

    def lines(self, *, held_out: bool) -> Iterator[bytes]:
        return (record + b"\n" for (record,) in self._database.execute(f"SELECT record FROM {_TABLES[held_out]}"))

    def distinct(self, column: str, most: int) -> list[str]:
        tables = " UNION ALL ".join(f"SELECT record FROM {table}" for table in _TABLES)
        query = f"SELECT DISTINCT json_extract(CAST(record AS TEXT), ?) FROM ({tables}) LIMIT ?"
        return [str(value) for (value,) in self._rows(query, f'$."{column}"', most)]


def _with_one_held_out(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Of a few rows, chance may hold out none. Then the one that came nearest is."""
    nearest, lot, count, entries = None, math.inf, 0, iter(entries)
    early: list[Entry] = []
    for entry in entries:
        early.append(entry)
        count += len(entry[1])
        if entry[0] or count > 2**24:
            break
        if (drawn := lot_of(entry[1])) < lot:
            nearest, lot = entry[1], drawn
    else:
        early = [(data == nearest and len(early) > 1, data) for _, data in early]
    yield from early
    yield from entries


def _write(path: Path, reader: Reader, entries: Iterable[Entry], rows: Callable[[], int]) -> None:
    partial, contents = path.with_suffix(".partial.records"), Contents([0, 0], [0, 0])
    digests = (hashlib.sha256(), hashlib.sha256())
    partial.unlink(missing_ok=True)
    partial.touch(mode=0o600)
    try:
        with contextlib.closing(sqlite3.connect(partial)) as database:
            database.execute("PRAGMA journal_mode = OFF")
            for table in (*_TABLES, "contents"):
                database.execute(f"CREATE TABLE {table} (record BLOB)")
            for held_out, data in _with_one_held_out(entries):
                database.execute(f"INSERT INTO {_TABLES[held_out]} VALUES (?)", (data,))
                contents.counts[held_out] += 1
                contents.sizes[held_out] += len(data)
                digests[held_out].update(data)
            contents.digest = hashlib.sha256(digests[0].digest() + digests[1].digest()).hexdigest()[:16]
            contents.left_out, contents.first_left_out, contents.rows = reader.left_out, reader.first_left_out, rows()
            database.execute("INSERT INTO contents VALUES (?)", (msgspec.json.encode(contents),))
            database.commit()
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
