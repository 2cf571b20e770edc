"""A model's files: in a folder, on the Hub, or in the Hugging Face cache while the Hub does not give them."""

import functools
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from potluck.peer.errors import PotluckError, UsageError
from potluck.peer.storage.hub import asking
from potluck.peer.telemetry.console import logger

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


@dataclass(frozen=True)
class Files:
    """Lists a model's files, and fetches those that are asked for. All those of a Hub model come from one commit."""

    source: str
    setting: str  # that names it
    names: Collection[str]
    revision: str | None = None  # None for a folder of the user's
    folder: Path | None = None  # None if they are to be downloaded

    @classmethod
    def at(cls, source: str, setting: str = "model_name_or_path", revision: str | None = None) -> Self:
        from huggingface_hub import HfApi, constants

        if Path(source).is_dir():
            return cls(source, setting, _names_in(Path(source)), folder=Path(source))
        try:
            with asking(setting, source, "read"):
                info = HfApi().model_info(source, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
                HfApi().resolve_revision(source, revision=revision)  # records in the cache which commit is the newest
            return cls(source, setting, {file.rfilename for file in info.siblings or ()}, info.sha)
        except PotluckError as error:
            if not (folder := cached_folder(source, revision)):
                raise error if isinstance(error, UsageError) else _not_cached(setting, source) from error.__cause__
        if not constants.is_offline_mode():
            _tell_once(f"The Hub does not give {source} now, so it is read from the Hugging Face cache")
        return cls(source, setting, _names_in(folder), folder.name, folder)

    def lacks(self, what: str) -> PotluckError:
        if self.revision and self.folder:
            return _not_cached(self.setting, f"{what} of {self.source}")
        return UsageError(f"{self.setting}: {self.source} has no {what}")

    def fetch(self, names: Iterable[str]) -> Path:
        """The folder that then holds them."""
        from huggingface_hub import hf_hub_download

        folder = self.folder
        for name in names:
            if name not in self.names:
                raise self.lacks(name)
            if not self.folder:
                with asking(self.setting, self.source, "read"):
                    folder = Path(hf_hub_download(self.source, name, revision=self.revision)).parent
        if not folder:
            raise self.lacks("model")
        return folder


def cached_folder(repo: str, revision: str | None) -> Path | None:
    """With whichever of the repository's files have been downloaded."""
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    if not HUB_ID.fullmatch(repo):
        return None
    root = Path(constants.HF_HUB_CACHE).expanduser() / repo_folder_name(repo_id=repo, repo_type="model")
    if not revision and (newest := root / "refs" / constants.DEFAULT_REVISION).is_file():
        revision = newest.read_text("ascii").strip()
    return folder if revision and (folder := root / "snapshots" / revision).is_dir() else None


def _names_in(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if path.is_file()}


def _not_cached(setting: str, what: str) -> PotluckError:
    from huggingface_hub import constants

    text = f"{setting}: {what} is not in the Hugging Face cache, {constants.HF_HUB_CACHE}, and"
    if constants.is_offline_mode():
        return UsageError(f"{text} HF_HUB_OFFLINE is set: run once without it, or name a folder")
    return PotluckError(f"{text} the Hub cannot be reached: try again, or name a folder")


@functools.cache
def _tell_once(text: str) -> None:
    logger.warning("%s", text)
