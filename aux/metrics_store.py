"""history.sqlite: the run's curves and incidents, kept across restarts. docs/state.md describes the format."""

import contextlib
import sqlite3
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from potluck.peer.checkpoint.backups import set_aside
from potluck.peer.errors import PotluckError, UsageError
from potluck.peer.protocol.history import History
from potluck.peer.protocol.summary import MOST_INCIDENTS, HeldOut, Incident
from potluck.peer.telemetry.events import Events

FORMAT_VERSION = 1
_MOST_POINTS = 500
_INCIDENTS_KEPT = 10_000
_SCHEMA = f"""
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS steps (
        serial INTEGER PRIMARY KEY AUTOINCREMENT, step INTEGER UNIQUE, id TEXT, loss REAL, samples INTEGER,
        total_samples INTEGER, seconds REAL, trainers INTEGER, learning_rate REAL, rollbacks INTEGER);
    CREATE TABLE IF NOT EXISTS evals (serial INTEGER PRIMARY KEY AUTOINCREMENT, step INTEGER UNIQUE, loss REAL);
    CREATE TABLE IF NOT EXISTS incidents (serial INTEGER PRIMARY KEY AUTOINCREMENT, time REAL, text TEXT);
    CREATE TABLE IF NOT EXISTS cursors (name TEXT PRIMARY KEY, serial INTEGER);
    PRAGMA user_version = {FORMAT_VERSION};
"""


@contextlib.contextmanager
def opened(path: Path) -> Iterator[sqlite3.Connection]:
    """One transaction, on a connection of its own, so that readers never wait for the writer."""
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=30)) as database, database:
            database.row_factory = sqlite3.Row
            yield database
    except sqlite3.Error as error:
        raise PotluckError(f"cannot use {path}: {error}") from error


def curves(path: Path) -> dict[str, dict[str, list[Any]]]:
    """Means over even runs of steps, so that the size does not grow with the run."""
    found = {}
    with opened(path) as database:
        for name, table, value in (
            ("training", "steps", "SUM(loss * samples) / SUM(samples * (loss IS NOT NULL))"),
            ("throughput", "steps", "SUM(samples) / SUM(seconds)"),
            ("held_out", "evals", "AVG(loss)"),
        ):
            span = database.execute(f"SELECT (SELECT MAX(step) FROM {table}) - (SELECT MIN(step) FROM {table})")
            width = (span.fetchone()[0] or 0) // _MOST_POINTS + 1
            rows = database.execute(f"SELECT MAX(step), {value} FROM {table} GROUP BY step / ?", (width,)).fetchall()
            found[name] = {"steps": [row[0] for row in rows], "values": [row[1] for row in rows]}
    return found


def last_held_out(path: Path) -> HeldOut | None:
    with opened(path) as database:
        row = database.execute("SELECT step, loss FROM evals ORDER BY step DESC LIMIT 1").fetchone()
    return HeldOut(*row) if row else None


def last_incidents(path: Path) -> list[Incident]:
    with opened(path) as database:
        rows = database.execute("SELECT time, text FROM incidents ORDER BY serial DESC LIMIT ?", (MOST_INCIDENTS,))
        return [Incident(*row) for row in rows][::-1]


class MetricsStore:
    """Writes history.sqlite, from any thread. A write that fails leaves a gap in the curves, and stops nothing."""

    def __init__(self, path: Path, events: Events) -> None:
        self.path = path
        self._events = events
        self._lock = threading.Lock()
        self._failing = False
        self.revision = 0  # rises whenever the curves change
        try:
            self._database = self._connect()
        except sqlite3.OperationalError as error:
            raise PotluckError(f"cannot use {path}: {error}") from error
        except sqlite3.DatabaseError as error:
            set_aside(path, f"{path} is damaged ({error})", events)
            self._database = self._connect()
        events.incidents.restore(last_incidents(path))

    def _connect(self) -> sqlite3.Connection:
        with contextlib.ExitStack() as on_failure:
            database = sqlite3.connect(self.path, timeout=30, check_same_thread=False)
            on_failure.callback(database.close)
            if (version := database.execute("PRAGMA user_version").fetchone()[0]) > FORMAT_VERSION:
                raise UsageError(f"{self.path} has format version {version}, which needs a newer Potluck")
            if (verdict := database.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(verdict)
            database.executescript(_SCHEMA)
            database.execute("PRAGMA busy_timeout = 100")
            on_failure.pop_all()
        return database

    @contextlib.contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        """A chart is no reason to hold up a round, or to leave the run."""
        try:
            with self._lock, self._database:
                yield self._database
            self._failing = False
        except sqlite3.Error as error:
            if not self._failing:
                self._events.say(f"Cannot write {self.path}, so the curves may have a gap: {error}", warning=True)
            self._failing = True

    def add_held_out(self, held_out: HeldOut) -> None:
        with self._writing() as database:
            database.execute("REPLACE INTO evals (step, loss) VALUES (?, ?)", (held_out.step, held_out.loss))
        self.revision += 1

    def store_incidents(self) -> None:
        """Adds those that have been recorded since the last call."""
        if rows := [(incident.time, incident.text) for incident in self._events.incidents.take_unstored()]:
            with self._writing() as database:
                database.executemany("INSERT INTO incidents (time, text) VALUES (?, ?)", rows)
                database.execute("DELETE FROM incidents WHERE serial <= last_insert_rowid() - ?", (_INCIDENTS_KEPT,))

    def follow(self, history: History, full_rate: float, rollbacks_by: Callable[[int], int]) -> None:
        """Drops the steps that a fork or a rollback has undone, and adds those whose records are at hand."""
        with self._writing() as database:
            rows = database.execute("SELECT step, id FROM steps ORDER BY step DESC")
            kept = next((step for step, id in rows if history.holds(step, id)), 0)
            rows.close()
            if database.execute("DELETE FROM steps WHERE step > ?", (kept,)).rowcount:
                database.execute("DELETE FROM evals WHERE step > ?", (kept,))
            database.executemany(
                "INSERT INTO steps VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                [
                    (
                        r.step,
                        s.id,
                        r.loss,
                        r.samples,
                        r.total_samples,
                        r.seconds,
                        len(r.works),
                        full_rate * r.lr_factor,
                        rollbacks_by(r.epoch),
                    )
                    for s in history.latest()
                    if (r := s.record).step > kept
                ],
            )
        self.revision += 1

    def close(self) -> None:
        self.store_incidents()
        self._database.close()
