"""A peer's secrets: its identity, its invite and, for a founder, the run's key and the invites issued with it."""

import base64
import contextlib
import os
import re
import secrets
import time
from pathlib import Path

from potluck.peer.checkpoint.folder import Folder
from potluck.peer.config.arguments import NAME, BasePeerArguments
from potluck.peer.errors import UsageError
from potluck.peer.protocol.invites import Invite
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.signing import Key
from potluck.peer.storage import files, hub

FOUNDER, GUEST = "founder", "guest"
_NAME = re.compile(NAME)


def milliseconds() -> int:
    """The time, as the founder signs it."""
    return time.time_ns() // 10**6


def load_key(path: Path, variable: str | None = None) -> Key:
    """The key whose file is in the environment `variable` as base64, or else in `path`, which is made if missing."""
    try:
        if variable and (encoded := os.environ.get(variable)):
            return Key.from_file_contents(base64.b64decode(encoded))
    except ValueError:
        raise UsageError(f"{variable} does not hold a key file in base64") from None
    if not os.path.lexists(path):
        files.write(path, Key.file_contents(secrets.token_bytes(32)), mode=0o600)
    try:
        return Key.from_file_contents(path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read the key {path}: {error.strerror}") from None
    except ValueError:
        raise UsageError(f"the key {path} is damaged: restore it, or delete it to have a new one made") from None


def stated_invite(args: BasePeerArguments) -> Invite | None:
    """A joiner's, from its flag, the Hub or the environment."""
    token = args.invite or (
        hub.fetch_invite(args.invite_repo) if args.invite_repo else os.environ.get("POTLUCK_INVITE")
    )
    return Invite.parse(token) if token else None


class Keyring:
    """The keyring reads and writes a folder's secrets, in files that only their owner can read."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def identity(self) -> Key:
        path = self._folder.identity
        if encoded := os.environ.get("POTLUCK_IDENTITY"):  # p2pd reads it from a file
            given = load_key(path, "POTLUCK_IDENTITY")
            if not path.exists():
                files.write(path, base64.b64decode(encoded), mode=0o600)
            elif load_key(path).public != given.public:
                raise UsageError(f"POTLUCK_IDENTITY is not the key in {path}: unset it, or use a new output_dir")
        return load_key(path)

    def founding_key(self) -> Key:
        return load_key(self._folder.founder_key, "POTLUCK_FOUNDER_KEY")

    def has_founding_key(self) -> bool:
        return self._folder.founder_key.exists() or bool(os.environ.get("POTLUCK_FOUNDER_KEY"))

    def key_of(self, run: Run) -> Key | None:
        if not self.has_founding_key():
            return None
        key = self.founding_key()
        return key if key.public == run.signed.key else None

    def own_invite(self, run: Run) -> Invite | None:
        return _read(self._folder.invite, run)

    def keep_own(self, invite: Invite) -> None:
        _write(self._folder.invite, invite)

    def issued(self, run: Run, name: str) -> Invite | None:
        return _read(self._folder.invites / name, run) if _NAME.fullmatch(name) else None

    def issued_names(self) -> list[str]:
        return sorted(path.name for path in self._folder.invites.glob("*"))

    def issue(self, founder: Key, run: Run, name: str, seconds: float | None = None, *, keep: bool = True) -> Invite:
        issued = max(milliseconds(), run.manifest.revoked.get(name, 0) + 1)
        expires = None if seconds is None else milliseconds() + int(1000 * seconds)
        invite = Invite.issue(founder, run.manifest.nonce, name, issued, expires, secrets.token_bytes(32))
        if keep:
            _write(self._folder.invites / name, invite)
        return invite


def _read(path: Path, run: Run) -> Invite | None:
    with contextlib.suppress(UsageError, FileNotFoundError):
        invite = Invite.parse(path.read_text("ascii", errors="replace"))
        return invite if invite.run_id == run.id else None
    return None


def _write(path: Path, invite: Invite) -> None:
    files.write(path, f"{invite.token}\n".encode(), mode=0o600)
