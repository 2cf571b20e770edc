"""Records on disk, to be read in any order without being held in memory."""

import contextlib
import hashlib
import math
import sqlite3
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Self

import filelock
import msgspec

from potluck.peer.data.records import GRAINS, Entry, Reader, Record, lot_of
from potluck.peer.errors import PotluckError, UsageError

_TABLES = ("training", "held_out")
_FORMAT = 2
Build = Callable[[int], tuple[Reader, Iterable[Entry]]]  # given a grain


class Contents(msgspec.Struct):
    counts: list[int]  # this and the next are indexed by held_out
    sizes: list[int]
    digest: str = ""
    left_out: int = 0
    first_left_out: str = ""
    copies: int = 0  # of records that the run is measured on, which are left out too
    measured: list[str] = []  # the files that are held out in place of a share
    sources: list[list[int]] = []  # the count and the size of the training records of each data set of a mixture
    rows: int = 0  # of a Hub stream, that the records came from


class Store:
    """Keeps training and held-out records in a SQLite file, and reads them by index.

    The file appears whole or not at all, and never changes afterwards, so threads and peers can share it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._database = sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True, check_same_thread=False)
        self.contents = msgspec.json.decode(self._rows("SELECT * FROM contents")[0][0], type=Contents)

    @classmethod
    def cached(
        cls,
        cache: Path,
        key: object,
        state: object,
        build: Build,
        suits: Callable[[Contents, int], bool],
        rows: Callable[[], int] = int,
    ) -> Self:
        """`key` names the data, and `state` is what changes with its files. Only the store of the last state stays.

        It is built at the first grain whose contents `suits` accepts.
        """
        name, version = (hashlib.sha256(repr(each).encode()).hexdigest()[:16] for each in (key, (_FORMAT, state)))
        path = cache / f"{name}-{version}.records"
        try:
            cache.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cache_dir: cannot use {cache}: {error.strerror}") from None
        with filelock.FileLock(cache / f"{name}.lock"):  # peers on one machine may share a cache
            try:
                if not path.exists():
                    for old in cache.glob(f"{name}-*.records"):  # a peer that has it open can still read it
                        old.unlink()
                    for grain in GRAINS:
                        if _write(path, *build(grain), rows, lambda made, grain=grain: suits(made, grain)):  # type: ignore[misc]
                            break
                return cls(path)
            except sqlite3.Error as error:
                raise PotluckError(f"cannot use {path}: {error}. Make room in cache_dir, or delete the file") from None

    def delete(self) -> None:
        for path in (self.path, self.path.with_name(f"{self.path.name.partition('-')[0]}.lock")):
            path.unlink(missing_ok=True)

    def _rows(self, query: str, *values: object) -> list[tuple[bytes]]:
        with self._lock:
            return self._database.execute(query, values).fetchall()

    def records(self, indices: Iterable[int], *, held_out: bool) -> list[Record]:
        query = f"SELECT record FROM {_TABLES[held_out]} WHERE rowid = ?"
        return [msgspec.json.decode(self._rows(query, index + 1)[0][0]) for index in indices]

    def lines(self, *, held_out: bool) -> Iterator[bytes]:
        return (record + b"\n" for (record,) in self._database.execute(f"SELECT record FROM {_TABLES[held_out]}"))

    def counts_of(self, column: str, most: int) -> dict[str, int]:
        """Of up to `most` of a column's values."""
        tables = " UNION ALL ".join(f"SELECT record FROM {table}" for table in _TABLES)
        counts: Counter[str] = Counter()
        query = f"SELECT json_extract(CAST(record AS TEXT), ?) FROM ({tables})"
        for (value,) in self._database.execute(query, (f'$."{column}"',)):
            counts[str(value)] += 1
            if len(counts) == most:
                break
        return counts


def _write(
    path: Path, reader: Reader, entries: Iterable[Entry], rows: Callable[[], int], suits: Callable[[Contents], bool]
) -> bool:
    partial = path.with_suffix(".partial.records")
    partial.unlink(missing_ok=True)
    partial.touch(mode=0o600)
    try:
        with contextlib.closing(sqlite3.connect(partial)) as database:
            database.execute("PRAGMA journal_mode = OFF")
            for table in (*_TABLES, "contents"):
                database.execute(f"CREATE TABLE {table} (record BLOB)")
            contents, nearest = _fill(database, entries, reader)
            if reader.share and not contents.counts[True] and contents.counts[False] > 1:
                contents, _ = _fill(database, _again(database, contents, nearest), reader)
            contents.left_out, contents.first_left_out, contents.rows = reader.left_out, reader.first_left_out, rows()
            contents.copies, contents.measured = reader.copies, list(map(str, reader.measured))
            if not suits(contents):
                return False
            database.execute("INSERT INTO contents VALUES (?)", (msgspec.json.encode(contents),))
            database.commit()
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return True


def _fill(database: sqlite3.Connection, entries: Iterable[Entry], reader: Reader) -> tuple[Contents, set[int]]:
    """With the places of the records that came nearest to being held out, before any was."""
    contents, digests = Contents([0, 0], [0, 0]), (hashlib.sha256(), hashlib.sha256())
    nearest = set[int]()
    lowest = math.inf
    for held_out, data, lot, source in entries:
        database.execute(f"INSERT INTO {_TABLES[held_out]} VALUES (?)", (data,))
        if not (held_out or contents.counts[True]) and reader.share:
            if (lot := lot_of(data) if lot is None else lot) < lowest:
                nearest, lowest = set(), lot
            nearest.update([contents.counts[False]] if lot == lowest else ())
        if not held_out:
            contents.sources += [[0, 0] for _ in range(source + 1 - len(contents.sources))]
            contents.sources[source][0] += 1
            contents.sources[source][1] += len(data)
        contents.counts[held_out] += 1
        contents.sizes[held_out] += len(data)
        digests[held_out].update(data)
    contents.digest = hashlib.sha256(digests[0].digest() + digests[1].digest()).hexdigest()[:16]
    return contents, nearest


def _again(database: sqlite3.Connection, contents: Contents, nearest: set[int]) -> Iterator[Entry]:
    """Of a few rows, chance may hold out none. Then those that came nearest are."""
    database.execute("ALTER TABLE training RENAME TO first_try")
    database.execute("CREATE TABLE training (record BLOB)")
    sources = (source for source, (count, _) in enumerate(contents.sources) for _ in range(count))
    for place, ((data,), source) in enumerate(zip(database.execute("SELECT * FROM first_try"), sources, strict=True)):
        yield Entry(place in nearest, data, source=source)
