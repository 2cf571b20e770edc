"""The branches that a peer has given up, which it keeps in `forks/` so that the founder can bring one back.

It keeps the few that hold the most samples which neither the adopted history nor another of them has. It deletes only
the backups that it has itself written there for this run.
"""

import contextlib
import shlex
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from potluck.peer.checkpoint.archive import Archive
from potluck.peer.checkpoint.folder import Folder
from potluck.peer.errors import DamagedError, PotluckError, UsageError
from potluck.peer.protocol.branches import ForkPoint, last_shared_step, samples_after
from potluck.peer.protocol.history import History
from potluck.peer.protocol.manifest import Run
from potluck.peer.storage import files
from potluck.peer.telemetry.events import Events

MOST_BRANCHES = 3


def name_of(history: History) -> str:
    """What tells a checkpoint from those of its step on other branches."""
    return f"{history.step}-{history.head.id[:8]}"


def archives_of(run: Run, paths: list[Path]) -> Iterator[Archive]:
    """Leaves out the files that are missing, damaged or of another run."""
    for path in paths:
        with contextlib.suppress(DamagedError, UsageError, OSError):
            if (archive := Archive.open(path)).run.id == run.id:
                yield archive


def worth_keeping(branches: Mapping[Path, History], adopted: History) -> set[Path]:
    """Takes the branch that adds the most samples, again and again. Among equals, that is the first."""
    kept, covered = set[Path](), [adopted]

    def adds(path: Path) -> int:
        return samples_after(branches[path], max(last_shared_step(branches[path], other) for other in covered))

    while len(kept) < MOST_BRANCHES and adds(best := max(branches, key=adds)):
        kept.add(best)
        covered.append(branches[best])
    return kept


class Forks:
    """A peer's `forks/`. The fork rule or a rollback puts a branch there, and the founder's rollback takes it out."""

    def __init__(self, folder: Folder, owner: str, events: Events, *, is_founder: bool) -> None:
        self._folder = folder
        self._owner = owner
        self._events = events
        self._is_founder = is_founder

    def give_up(self, run: Run, history: History, save: Callable[[Path, ForkPoint], None]) -> None:
        """Has `save` back `history` up, if it is worth that, before the journal's download takes its place."""
        adopted, path = self._adopted(run, history), self._path_of(history)
        fork = ForkPoint.of(history, adopted)
        branches = self._own(run) | {path: history}
        kept = worth_keeping(branches, adopted)
        surplus = [*(branches.keys() - kept), *self._folder.forks.glob(files.partial_of(Path("step-*-*.zip")).name)]
        if path in kept:
            try:
                save(path, fork)
            except PotluckError:  # the disk may be full of what was to go anyway
                _delete(surplus)
                save(path, fork)
        _delete(surplus)
        self._tell(run, history, fork, path if path in kept else None)

    def _path_of(self, history: History) -> Path:
        return self._folder.forks / f"step-{name_of(history)}.zip"

    def _own(self, run: Run) -> dict[Path, History]:
        archives = archives_of(run, sorted(self._folder.forks.glob("step-*-*.zip")))
        own = (each for each in archives if each.index.owner == self._owner)
        return {each.path: each.history for each in own if each.path == self._path_of(each.history)}

    def _adopted(self, run: Run, ours: History) -> History:
        """The download can be from before the fork, so the steps that came with it count too."""
        journal = self._folder.journal
        download = Archive.open(journal.download)
        history = History.restore(download.index.history)
        while (entry := journal.read_after(history.head, checked=True)) and run.accepts(entry[0]):
            history.append(entry[0])
        # If none came from after the fork, the journal has led along our own branch.
        return download.history if history.holds(ours.step, ours.head.id) else history

    def _tell(self, run: Run, history: History, fork: ForkPoint, path: Path | None) -> None:
        cause = "had forked, and the other branch wins" if run.accepts(history.head) else "is rolled back"
        state = f"This peer's state at step {history.step}"
        if path and self._is_founder:
            command = f"potluck rollback {name_of(history)} --output_dir {shlex.quote(str(self._folder.root))}"
            text = f"{state} is kept in {path}. To bring it back: {command}"
        elif path:
            text = f"{state} is kept in {path}. Given that file, the founder brings it back with potluck rollback FILE"
        elif fork.step < history.step:
            text = f"{state} is not saved, since {self._folder.forks} holds its steps or larger branches"
        else:
            text = "This peer gives up no step"
        self._events.emit("fork", f"The run {cause}. {text}", warning=True, step=history.step, path=path and str(path))


def _delete(paths: list[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):  # it only takes room
            path.unlink()
