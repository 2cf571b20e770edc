"""The places in a peer's output folder, and its keys."""

import os
import secrets
from pathlib import Path

import filelock

from potluck.peer.errors import UsageError
from potluck.peer.protocol.signing import Key
from potluck.peer.settings.arguments import BasePeerArguments
from potluck.peer.storage import files
from potluck.peer.storage.journal import Journal


class Folder:
    def __init__(self, args: BasePeerArguments) -> None:
        self.root = Path(args.output_dir).expanduser().resolve()
        self.backup = self.root / Path(args.state_path).expanduser()
        self.cache = self.root / Path(args.cache_dir or "cache").expanduser()
        identity = Path(args.identity_path).expanduser().resolve() if args.identity_path else None
        self.identity = identity or self.root / "identity.key"
        self.founder_key = self.root / "founder.key"
        self.invite = self.root / "invite"
        self.events = self.root / "events.jsonl"
        self.model = self.root / "model"
        self.forks = self.root / "forks"
        self.run_files = self.root / "run-files"
        self.addresses = self.root / "addresses.json"
        self.network_log = self.root / "network.log"
        self.journal = Journal(self.root / "journal")

    def claim(self) -> filelock.FileLock:
        """Makes the folder ours until the lock is released or this process ends."""
        lock = filelock.FileLock(self.root / ".lock", thread_local=False)
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=2)  # a peer that was killed a moment ago may still be ending
        except filelock.Timeout:
            raise UsageError(f"another peer is using {self.root}: give each peer its own output_dir") from None
        except OSError as error:
            raise UsageError(f"output_dir: cannot use {self.root}: {error.strerror}") from None
        if self.backup.is_dir():
            lock.release()
            raise UsageError(f"state_path: {self.backup} is a folder; name a file")
        return lock


def load_key(path: Path) -> Key:
    """The key in `path`, which is made if it is missing."""
    if not os.path.lexists(path):
        files.write(path, Key.file_contents(secrets.token_bytes(32)), mode=0o600)
    try:
        return Key.from_file_contents(path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read the key {path}: {error.strerror}") from None
    except ValueError:
        raise UsageError(f"the key {path} is damaged: restore it, or delete it to have a new one made") from None
