"""Which stored state a peer resumes from, and how older backups make way."""

import contextlib
import glob
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from potluck.peer.checkpoint.archive import Archive
from potluck.peer.checkpoint.folder import Folder
from potluck.peer.checkpoint.journal import Journal
from potluck.peer.errors import DamagedError, UsageError
from potluck.peer.protocol.history import History
from potluck.peer.storage.files import second_name
from potluck.peer.telemetry.events import Events


def older_than(backup: Path) -> list[Path]:
    """The kept backups, newest first."""
    pattern = re.compile(rf"{re.escape(backup.stem)}\.step-\d+{re.escape(backup.suffix)}")
    found = [path for path in backup.parent.glob(f"{glob.escape(backup.stem)}.step-*") if pattern.fullmatch(path.name)]
    return sorted(found, key=lambda path: path.stat().st_mtime_ns, reverse=True)  # after a rollback, not by step


@contextlib.contextmanager
def rotating(backup: Path, new_head: str, limit: int | None) -> Iterator[None]:
    """Keeps the backup that the block replaces under its step's name. `backup` itself is never missing.

    Without a `limit` none is removed.
    """
    if limit != 1 and backup.exists():
        with contextlib.suppress(DamagedError):
            old = Archive.open(backup).history
            if old.head.id != new_head:
                second_name(backup, backup.with_name(f"{backup.stem}.step-{old.step}{backup.suffix}"))
    yield
    for path in older_than(backup)[limit - 1 :] if limit else ():
        path.unlink()


@contextlib.contextmanager
def keeping_earlier(journal: Journal, new: History, last_proven: int) -> Iterator[None]:
    """Keeps the snapshot that the block replaces, if the steps since have shown it to be sound."""
    with contextlib.suppress(DamagedError, FileNotFoundError):
        old = Archive.open(journal.snapshot).history
        if (old.step <= last_proven or not journal.earlier.exists()) and new.holds(old.step, old.head.id):
            second_name(journal.snapshot, journal.earlier)
    yield


def set_aside(path: Path, fault: str, events: Events) -> None:
    aside = path.replace(path.with_name(path.name + ".damaged"))
    events.emit("damaged", f"{fault}; moved to {aside.name}", warning=True, path=str(aside))


@dataclass(frozen=True)
class Stored:
    newest: Archive  # the backup, or the journal's snapshot if that is further on
    backup: Archive | None


def stored_state(folder: Folder, events: Events) -> Stored | None:
    found: dict[Path, Archive] = {}
    damage: dict[Path, DamagedError] = {}
    for path in (folder.backup, folder.journal.snapshot):
        try:
            found[path] = Archive.open(path).verified()
        except FileNotFoundError:
            continue
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
        except DamagedError as error:
            damage[path] = error
    for path, fault in damage.items():
        if not found:
            older = older_than(folder.backup)
            remedy = f"copy {older[0]} over {folder.backup}" if older else "restore it, or move it away to start afresh"
            raise UsageError(f"{fault}: {remedy}")
        set_aside(path, str(fault), events)
    backup, snapshot = found.get(folder.backup), found.get(folder.journal.snapshot)
    if not backup or not snapshot:
        only = backup or snapshot
        return Stored(only, backup) if only else None
    if backup.history.id_at(0) != snapshot.history.id_at(0):
        raise UsageError(
            f"{folder.backup} is of another run than the rest of {folder.root}: use a new output_dir for it"
        )
    backup_is_newest = backup.history.holds(snapshot.history.step, snapshot.history.head.id)
    undone = not snapshot.run.accepts(backup.history.head)
    return Stored(backup if backup_is_newest and not undone else snapshot, backup)
