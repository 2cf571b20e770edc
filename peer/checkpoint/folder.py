"""The places in a peer's output folder."""

import contextlib
import os
import re
from pathlib import Path

import filelock
import msgspec

from potluck.peer.checkpoint.journal import Journal
from potluck.peer.config.arguments import BasePeerArguments
from potluck.peer.errors import DamagedError, UsageError
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.signing import Signed
from potluck.peer.storage import files

UPLOAD_FOLDER = "potluck-upload"
BEST_METADATA = "potluck-best.json"  # tells a peer's best/ from a user's own
_MANIFEST_LOCK_SECONDS = 60
_OWN_NAMES = re.compile(
    r"(identity\.key|founder\.key|invites?|manifest\.json|rollback\.zip|events\.jsonl|model|forks|run-files|journal"
    r"|addresses\.json|network\.log|jobs\.log|history\.sqlite(-\w+)?|wandb|best\.partial)(\.partial)?"
)


def is_a_peers_file(path: Path) -> bool:
    """Whether some peer wrote this file. A folder of text can have output folders in it, and their secrets."""
    owned = (
        (_OWN_NAMES.fullmatch(part.name) or part.name == "cache" or part.suffix == ".zip")
        and (part.parent / ".lock").exists()
        for part in (path, *path.parents)
    )
    best = path.parent.name == "best" and path.with_name(BEST_METADATA).exists()
    return path.suffix in (".records", ".lock") or UPLOAD_FOLDER in path.parts or best or any(owned)


class Folder:
    """A folder names every file that a peer keeps, and admits one peer at a time."""

    def __init__(self, args: BasePeerArguments) -> None:
        self.root = Path(args.output_dir).expanduser().resolve()
        self.backup = self.root / Path(args.state_path).expanduser()
        self.cache = self.root / Path(args.cache_dir or "cache").expanduser()
        identity = Path(args.identity_path).expanduser().resolve() if args.identity_path else None
        self.identity = identity or self.root / "identity.key"
        self.founder_key = self.root / "founder.key"
        self.invite = self.root / "invite"
        self.invites = self.root / "invites"
        self.manifest = self.root / "manifest.json"
        self.rollback = self.root / "rollback.zip"
        self.events = self.root / "events.jsonl"
        self.model = self.root / "model"
        self.best = self.root / "best"
        self.forks = self.root / "forks"
        self.run_files = self.root / "run-files"
        self.addresses = self.root / "addresses.json"
        self.network_log = self.root / "network.log"
        self.jobs_log = self.root / "jobs.log"
        self.metrics_store = self.root / "history.sqlite"
        self._lock = self.root / ".lock"
        self.journal = Journal(self.root / "journal")
        inside = Path(os.path.relpath(self.backup, self.root)).parts
        if inside and _OWN_NAMES.fullmatch(inside[0]):
            raise UsageError(f"state_path: {inside[0]} is a name that Potluck uses itself; choose another")

    def holds_state(self) -> bool:
        return self.backup.exists() or self.journal.snapshot.exists()

    def is_in_use(self) -> bool:
        try:
            with filelock.FileLock(self._lock, blocking=False):
                return False
        except filelock.Timeout:
            return True

    def claim(self) -> contextlib.ExitStack:
        """Makes the folder and the identity ours until the result is closed or this process ends."""
        if self.backup.is_dir():
            raise UsageError(f"state_path: {self.backup} is a folder; name a file")
        places = [("output_dir", self.root, self._lock)]
        if self.identity.parent != self.root and os.access(self.identity.parent, os.W_OK):
            places.append(("identity_path", self.identity, self.identity.with_name(f".{self.identity.name}.lock")))
        with contextlib.ExitStack() as locks:
            for setting, place, path in places:
                try:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    lock = filelock.FileLock(path, thread_local=False)
                    lock.acquire(timeout=2)  # a peer that was killed a moment ago may still be ending
                    locks.callback(lock.release)
                except filelock.Timeout:
                    raise UsageError(f"another peer is using {place}: give each peer its own {setting}") from None
                except OSError as error:
                    raise UsageError(f"{setting}: cannot use {place}: {error.strerror}") from None
            return locks.pop_all()

    def kept_run(self) -> Run | None:
        """The merge of all the manifests that this peer has seen. It can be newer than that of any backup."""
        try:
            return Run.open(msgspec.json.decode(self.manifest.read_bytes(), type=Signed))
        except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError, DamagedError):
            return None

    def keep_manifest(self, signed: Signed) -> None:
        """Merges it into the kept one. A peer's two processes and the founder's commands may do so at once."""
        run = Run.open(signed)
        try:
            with filelock.FileLock(self.root / ".manifest.lock", timeout=_MANIFEST_LOCK_SECONDS):
                kept = self.kept_run()
                if not (kept and kept.includes(run)):
                    files.write(self.manifest, msgspec.json.encode((run.merged(kept) if kept else run).signed))
        except OSError as error:  # the lock's timeout is one too
            raise files.write_failure(self.manifest, error) from error
