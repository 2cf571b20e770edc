"""The run's repository on the Hub. docs/publishing.md describes its layout."""

import re
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
import msgspec
from huggingface_hub import CommitOperationAdd, HfApi, constants
from huggingface_hub.errors import RepositoryNotFoundError
from huggingface_hub.hf_api import GitCommitInfo, LFSFileInfo, RepoFile

from potluck.aux.hub.ledger import Ledger
from potluck.peer.errors import DamagedError, UsageError
from potluck.peer.protocol.history import History, SavedHistory
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.signing import MALFORMED, Signed
from potluck.peer.storage.hub import asking

FORMAT_VERSION = 1
INDEX, STATE, FILES = "potluck/checkpoint.json", "potluck/state.zip", "potluck/files"
LEDGER = "potluck/uploads.json"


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
    private: bool


def repo_id_of(repo_url: str) -> str:
    host = re.escape(constants.ENDPOINT.partition("://")[2])
    pattern = rf"(?:(?:https?://)?(?:{host}|hf\.co)/)?(\w[\w-]*/\w[\w.-]*?)(?:\.git|/tree/main)?/?"
    if not (match := re.fullmatch(pattern, repo_url, re.ASCII)):
        raise UsageError(f"repo_url: expected OWNER/NAME or {constants.ENDPOINT}/OWNER/NAME, got {repo_url!r}")
    return match[1]


class Repository:
    """A repository makes the calls to the Hub. A commit succeeds only on top of the revision that was read."""

    def __init__(self, repo_url: str, timeout: float, *, public: bool) -> None:
        self.id = repo_id_of(repo_url)
        self._api = HfApi()
        self._public = public
        huggingface_hub.get_session().timeout = timeout  # it has none

    def make_writable(self) -> None:
        with asking("repo_url", self.id, "write to"):
            self._api.create_repo(self.id, private=not self._public, exist_ok=True)
            self._api.auth_check(self.id, write=True)
        self.check_visibility(self.latest())

    def check_visibility(self, revision: Revision | None) -> None:
        if revision and not (revision.private or self._public):
            raise UsageError(f"repo_url: {self.id} is public: make it private, or pass --public_repo to publish there")

    def latest(self) -> Revision | None:
        with asking("repo_url", self.id, "read"):
            try:
                info = self._api.model_info(self.id)
            except RepositoryNotFoundError:
                return None
        names = frozenset(sibling.rfilename for sibling in info.siblings or ())
        return Revision(str(info.sha), names, bool(info.private))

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

    def ledger(self, revision: Revision) -> Ledger:
        """0.1.0 wrote none, so nothing of its uploads is ever deleted. Nor is what a damaged one named."""
        data = self.read(revision, LEDGER) if LEDGER in revision.names else b"{}"
        try:
            return msgspec.json.decode(data, type=Ledger)
        except MALFORMED:
            return Ledger()

    def commit(self, additions: Sequence[CommitOperationAdd], title: str, description: str, after: Revision) -> None:
        """All at once, and only if nobody has committed since. upload_folder may split a commit."""
        with asking("repo_url", self.id, "write to"):
            self._api.preupload_lfs_files(self.id, additions, free_memory=False)
            self.check_visibility(self.latest())  # the transfer may have taken hours
            self._api.create_commit(
                self.id, additions, commit_message=title, commit_description=description, parent_commit=after.commit
            )

    def stored(self) -> dict[str, LFSFileInfo]:
        """The large files that count against the quota, by SHA-256, whether or not a commit holds them."""
        with asking("repo_url", self.id, "list the large files of"):
            return {file.file_oid: file for file in self._api.list_lfs_files(self.id)}

    def tips(self) -> dict[str, str]:
        """The commit of every branch, tag and pull request."""
        with asking("repo_url", self.id, "read"):
            refs = self._api.list_repo_refs(self.id, include_pull_requests=True)
        every = (*refs.branches, *refs.tags, *refs.converts, *(refs.pull_requests or ()))
        return {ref.ref: ref.target_commit for ref in every}

    def log(self, commit: str) -> list[GitCommitInfo]:
        """The newest first."""
        with asking("repo_url", self.id, "read"):
            return self._api.list_repo_commits(self.id, revision=commit)

    def large_files(self, commit: str) -> dict[str, str]:
        """The SHA-256 of each, by path."""
        with asking("repo_url", self.id, "read"):
            tree = self._api.list_repo_tree(self.id, revision=commit, recursive=True)
            return {file.path: file.lfs.sha256 for file in tree if isinstance(file, RepoFile) and file.lfs}

    def delete(self, files: Iterable[LFSFileInfo]) -> None:
        """For good. Rewriting the history would change the ids of commits that others have pinned or tagged."""
        with asking("repo_url", self.id, "delete from"):
            self._api.permanently_delete_lfs_files(self.id, files, rewrite_history=False)
