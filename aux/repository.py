"""The run's repository on the Hub. docs/publishing.md describes its layout."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
import msgspec
from huggingface_hub import CommitOperationAdd, HfApi, constants
from huggingface_hub.errors import RepositoryNotFoundError

from potluck.peer.errors import DamagedError, UsageError
from potluck.peer.protocol.history import History, SavedHistory
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.signing import MALFORMED, Signed
from potluck.peer.storage.hub import asking

FORMAT_VERSION = 1
INDEX, STATE, FILES = "potluck/checkpoint.json", "potluck/state.zip", "potluck/files"


class _Version(msgspec.Struct):
    format_version: int


class Index(msgspec.Struct):
    """Enough to judge a checkpoint without downloading it."""

    format_version: int
    manifest: Signed
    history: SavedHistory


@dataclass(frozen=True)
class Revision:
    """Reads name a commit, since after a failure the client would otherwise answer from its cache."""

    commit: str
    names: frozenset[str]


def repo_id_of(repo_url: str) -> str:
    host = re.escape(constants.ENDPOINT.partition("://")[2])
    pattern = rf"(?:(?:https?://)?(?:{host}|hf\.co)/)?(\w[\w-]*/\w[\w.-]*?)(?:\.git|/tree/main)?/?"
    if not (match := re.fullmatch(pattern, repo_url, re.ASCII)):
        raise UsageError(f"repo_url: expected OWNER/NAME or {constants.ENDPOINT}/OWNER/NAME, got {repo_url!r}")
    return match[1]


class Repository:
    def __init__(self, repo_url: str, timeout: float) -> None:
        self.id, self._api = repo_id_of(repo_url), HfApi()
        huggingface_hub.get_session().timeout = timeout  # it has none

    def make_writable(self, *, public: bool) -> None:
        with asking("repo_url", self.id, "write to"):
            self._api.create_repo(self.id, private=not public, exist_ok=True)
            self._api.auth_check(self.id, write=True)

    def latest(self) -> Revision | None:
        with asking("repo_url", self.id, "read"):
            try:
                info = self._api.model_info(self.id)
            except RepositoryNotFoundError:
                return None
        return Revision(str(info.sha), frozenset(sibling.rfilename for sibling in info.siblings or ()))

    def download(self, revision: Revision, name: str, folder: Path) -> Path:
        with asking("repo_url", self.id, "read"):
            return Path(self._api.hf_hub_download(self.id, name, revision=revision.commit, local_dir=folder))

    def read(self, revision: Revision, name: str) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            return self.download(revision, name, Path(folder)).read_bytes()

    def checkpoint(self, revision: Revision | None) -> tuple[Run, History] | None:
        if revision is None or INDEX not in revision.names:
            if revision and any(name == "config.json" or name.endswith(".safetensors") for name in revision.names):
                raise UsageError(
                    f"repo_url: {self.id} holds a model that would be overwritten: name another repository"
                )
            return None
        data = self.read(revision, INDEX)
        try:
            if (version := msgspec.json.decode(data, type=_Version).format_version) != FORMAT_VERSION:
                raise UsageError(f"repo_url: {self.id} has format version {version}, which needs a newer Potluck")
            index = msgspec.json.decode(data, type=Index)
            return Run.open(index.manifest), History.restore(index.history)
        except (*MALFORMED, DamagedError) as error:
            raise UsageError(f"repo_url: {INDEX} in {self.id} is damaged: {error}") from None

    def checkpoint_of(self, run: Run, revision: Revision | None) -> tuple[Run, History] | None:
        checkpoint = self.checkpoint(revision)
        if checkpoint and checkpoint[0].id != run.id:
            raise UsageError(f"repo_url: {self.id} holds another run: name another repository")
        return checkpoint

    def commit(self, folder: Path, message: str, after: Revision) -> str:
        """All of `folder` at once, and only if nobody has committed since. upload_folder may split a commit."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        with asking("repo_url", self.id, "write to"):
            additions = [CommitOperationAdd(path.relative_to(folder).as_posix(), path) for path in paths]
            return self._api.create_commit(self.id, additions, commit_message=message, parent_commit=after.commit).oid
