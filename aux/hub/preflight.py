"""Before an auxiliary peer with a repository starts: resuming from it, and checking that it can be written."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from potluck.aux.hub.repository import FILES, STATE, Repository
from potluck.peer.auth import encryption
from potluck.peer.auth.keyring import Keyring
from potluck.peer.checkpoint.archive import Archive
from potluck.peer.checkpoint.folder import Folder
from potluck.peer.config.arguments import AuxiliaryPeerArguments
from potluck.peer.errors import DamagedError, PotluckError, UsageError
from potluck.peer.protocol.manifest import DATA_PREFIX, Run
from potluck.peer.protocol.signing import digest
from potluck.peer.storage import files
from potluck.peer.telemetry.console import logger

_TIMEOUT = 15


class Preflight:
    """These checks stop a peer whose repository is wrong, but not one that merely cannot reach the Hub."""

    def __init__(self, args: AuxiliaryPeerArguments) -> None:
        self._args = args
        self._repository = Repository(str(args.repo_url), _TIMEOUT, public=args.public_repo)
        self._hub_is_down = False
        logger.info("Checking %s on the Hub", self._repository.id)

    @contextlib.contextmanager
    def _unless_the_hub_is_down(self) -> Iterator[None]:
        try:
            yield
        except (UsageError, DamagedError):
            raise
        except PotluckError as error:
            self._hub_is_down = True
            logger.warning("%s. Uploads will be tried all the same", error)

    def restore_if_lost(self) -> None:
        """A peer that would otherwise found a run resumes the repository's."""
        args, repository = self._args, self._repository
        folder = Folder(args)
        keyring = Keyring(folder)
        if args.initial_peers or folder.holds_state():
            return
        revision = checkpoint = None
        # With a key and no state, founding afresh would be a guess.
        with contextlib.nullcontext() if keyring.has_founding_key() else self._unless_the_hub_is_down():
            checkpoint = repository.checkpoint(revision := repository.latest())
        if not (revision and checkpoint):
            return
        run, history = checkpoint
        if not (founder := keyring.key_of(run)):
            remedy = f"to resume it, put its founder.key in {folder.root}; to found another, name another repository"
            raise UsageError(f"repo_url: {repository.id} holds a run at step {history.step}: {remedy}")
        repository.check_visibility(revision)
        logger.info("Fetching step %d from %s", history.step, repository.id)
        with folder.claim(), tempfile.TemporaryDirectory(dir=folder.root) as scratch:
            archive = Archive.open(repository.download(revision, STATE, Path(scratch))).verified()
            if not run.includes(archive.run) or archive.history.head.id != history.head.id:
                raise DamagedError(f"repo_url: {STATE} in {repository.id} is not the checkpoint that its index names")
            for name, spec in run.manifest.files.items():
                data = repository.download(revision, f"{FILES}/{name}", Path(scratch)).read_bytes()
                data = encryption.decrypt(data, founder) if name.startswith(DATA_PREFIX) else data
                if digest(data) != spec.hash:
                    raise DamagedError(f"repo_url: {FILES}/{name} in {repository.id} does not match the run's manifest")
                files.write(folder.run_files / name, data)
            folder.keep_manifest(run.signed)
            folder.journal.snapshot.parent.mkdir(exist_ok=True)
            archive.path.replace(folder.journal.snapshot)

    def check_writable(self) -> None:
        if not self._hub_is_down:
            with self._unless_the_hub_is_down():
                self._repository.make_writable()

    def check_same_run(self, run: Run) -> None:
        if not self._hub_is_down:
            with self._unless_the_hub_is_down():
                self._repository.checkpoint_of(run, self._repository.latest())
