"""The checkpoints that a founder can take its run to, and how it names one."""

import re
from pathlib import Path

from potluck.peer.checkpoint import backups
from potluck.peer.checkpoint.archive import Archive
from potluck.peer.checkpoint.folder import Folder
from potluck.peer.checkpoint.forks import archives_of, name_of
from potluck.peer.errors import UsageError
from potluck.peer.protocol.branches import last_shared_step, samples_after
from potluck.peer.protocol.history import History
from potluck.peer.protocol.manifest import Run


class Checkpoints:
    """Those in the founder's folder: of its present history, and of the branches that it has given up."""

    def __init__(self, folder: Folder, run: Run, history: History) -> None:
        self._folder = folder
        self._run = run
        self._history = history
        self._divergence = folder.journal.divergence_at(history.head)
        paths = [folder.rollback, *sorted(folder.forks.glob("*.zip")), folder.journal.earlier, folder.journal.snapshot]
        paths += [*backups.older_than(folder.backup), folder.backup]
        kept = {archive.history.head.id: archive for archive in archives_of(run, paths)}
        self._kept = sorted(kept.values(), key=lambda archive: archive.history.step)

    def _is_present(self, archive: Archive) -> bool:
        return self._history.holds(archive.history.step, archive.history.head.id)

    def is_sound(self, archive: Archive) -> bool:
        """Whether it has none of the steps that made the run diverge."""
        return not self._divergence or last_shared_step(archive.history, self._history) <= self._divergence.last_good

    @property
    def sound_steps(self) -> list[int]:
        """Of the present history."""
        return [each.history.step for each in self._kept if self._is_present(each) and self.is_sound(each)]

    def choose(self, choice: str | None, *, backup_is_named: bool) -> Archive:
        """By its step, its name or its file. A step means the named backup's, or else the present history's."""
        if choice is None:
            raise self._refusal("name the step to go back to")
        if not re.fullmatch(r"\d+(-[0-9a-f]{8})?", choice):
            return self._open(Path(choice).expanduser())
        found = [each for each in self._kept if choice in (str(each.history.step), name_of(each.history))]
        named = [each for each in found if backup_is_named and each.path == self._folder.backup]
        found = named or [each for each in found if self._is_present(each)] or found
        if len(found) != 1:
            fault = "more than one checkpoint" if found else "no checkpoint"
            raise self._refusal(f"{fault} of step {choice} is kept")
        return found[0]

    def _open(self, path: Path) -> Archive:
        try:
            archive = Archive.open(path)
        except OSError as error:
            raise self._refusal(f"cannot read {path}: {error.strerror}") from None
        if archive.run.id != self._run.id:
            raise UsageError(f"{path} is a checkpoint of another run")
        return archive

    def _refusal(self, fault: str) -> UsageError:
        steps = self.sound_steps or [each.history.step for each in self._kept if self._is_present(each)]
        text = f"{fault}; there are: {', '.join(map(str, steps)) or 'none'}"
        given_up = [self._describe(each.history) for each in self._kept if not self._is_present(each)]
        return UsageError(f"{text}; and of branches that were given up: {', '.join(given_up)}" if given_up else text)

    def _describe(self, branch: History) -> str:
        shared = last_shared_step(branch, self._history)
        return f"{name_of(branch)} ({samples_after(branch, shared):,} samples after step {shared})"
