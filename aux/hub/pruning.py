"""Frees the storage of older checkpoints on the Hub. That cannot be undone, so whatever is in doubt stays."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import msgspec
from huggingface_hub import CommitOperationAdd

from potluck.aux.hub.ledger import Ledger, Sent, Upload
from potluck.aux.hub.repository import FILES, STATE, Repository, Revision
from potluck.aux.jobs import Answer
from potluck.peer.checkpoint.archive import Archive
from potluck.peer.errors import DamagedError, PotluckError, UsageError
from potluck.peer.storage import files

# It also tells our commits from all others, so it must not change.
NOTICE = "Potluck deletes this checkpoint's large files once it has enough newer ones. Tag the commit to keep them."
_MAIN = "refs/heads/main"


class Pruner:
    """The pruner deletes only files that the ledger lists as ours, and that no kept checkpoint or other commit needs.

    `unfinished` names the files of uploads that were begun, which take storage even if no commit follows.
    """

    def __init__(self, repository: Repository, limit: int | None, unfinished: Path) -> None:
        self._repository = repository
        self._limit = limit
        self._path = unfinished
        self._unfinished: dict[str, Sent] = {}
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            by_repository = msgspec.json.decode(unfinished.read_bytes(), type=dict[str, dict[str, Sent]])
            self._unfinished = by_repository.get(repository.id, {})

    def enter(self, ledger: Ledger, archive: Archive, additions: Sequence[CommitOperationAdd], at: Revision) -> Ledger:
        """The ledger to commit with these files. Makes room first, if an earlier upload left something to delete."""
        if self._limit is None:  # for good, so that a limit that is stated later does not delete them
            self._note({})
            return Ledger()
        hashes = {addition.path_in_repo: addition.upload_info.sha256.hex() for addition in additions}
        self.prune(ledger, sending=hashes.values())  # if it fails again after the upload, that is reported
        try:
            stored = self._repository.stored()
        except (UsageError, DamagedError):
            return ledger  # nobody can tell what is new, so none of it is ours to delete
        new = {hash: Sent(path, at.commit) for path, hash in hashes.items() if hash not in stored}
        self._note({hash: sent for hash, sent in self._unfinished.items() if hash in stored} | new)

        own = {hash for path, hash in hashes.items() if not path.startswith(f"{FILES}/")}  # the run's are for good
        history, norm = archive.history, archive.index.weights.norm if archive.index.weights else 0.0
        upload = Upload.judged(history, norm, hashes[STATE], own, ledger.last_in(history))
        sent = {hash: self._unfinished[hash] for hash in own & self._unfinished.keys()}
        return ledger.with_upload(upload, history, sent).within(self._limit, own | stored.keys())

    def prune(self, ledger: Ledger, sending: Collection[str] = ()) -> Answer:
        """`ledger` must have been committed."""
        if self._limit is None:
            return Answer()
        try:
            stored = self._repository.stored()
            kept = ledger.within(self._limit, stored)
            if kept.uploads[-1:] != ledger.uploads[-1:]:
                raise PotluckError(f"{self._repository.id} does not list the files of its newest checkpoint")
            ours, needed = self._unfinished | kept.objects, kept.needed | set(sending)
            due = {hash: sent for hash, sent in ours.items() if hash in stored and hash not in needed}
            if unused := due and self._unused(due, kept.objects):
                self._repository.delete(stored[hash] for hash in unused)
            self._note({hash: sent for hash, sent in self._unfinished.items() if hash in sending})
        except PotluckError as error:
            return Answer.of(error)
        return Answer()

    def _note(self, unfinished: dict[str, Sent]) -> None:
        self._unfinished = unfinished
        files.write(self._path, msgspec.json.encode({self._repository.id: unfinished}))

    def _unused(self, due: Mapping[str, Sent], committed: Mapping[str, Sent]) -> set[str]:
        """Those that no branch, tag or pull request holds, and that nobody has copied in a commit of their own."""
        repository, tips, unused = self._repository, self._repository.tips(), set(due)
        for tip in set(tips.values()):
            unused -= set(repository.large_files(tip).values())
        if not unused:
            return unused
        main = {commit.commit_id: commit for commit in repository.log(tips[_MAIN])}
        sent_after = {due[hash].after for hash in unused}
        for id, commit in main.items():
            sent_after.discard(id)
            if not sent_after:
                break
            if NOTICE not in commit.message:
                # An edit of the model card holds our files too, but only where we put them.
                held = repository.large_files(id).items()
                unused -= {hash for path, hash in held if hash not in committed or committed[hash].path != path}
        aside = {commit.commit_id: commit for tip in set(tips.values()) - main.keys() for commit in repository.log(tip)}
        for id in aside.keys() - main.keys():
            if NOTICE not in aside[id].message:
                unused -= set(repository.large_files(id).values())
        if repository.tips() != tips:
            raise PotluckError(f"{repository.id} changed while it was being looked through")
        return unused
