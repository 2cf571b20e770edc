"""Where a run's data is."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, Self

from msgspec import Struct

from potluck.peer.data.builtin import DOCSTRINGS, STDLIB, stdlib_files
from potluck.peer.data.files import format_of
from potluck.peer.errors import UsageError
from potluck.peer.settings.arguments import HFTrainerArguments
from potluck.peer.settings.bundled import BUILTIN
from potluck.peer.storage.folder import is_a_peers_file

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
REVISION = re.compile(r"[0-9a-f]{40}")  # a branch could move between two looks at it


class HubPlace(Struct, frozen=True):
    config: str | None
    split: str
    own_token: bool  # only if this peer's user has named the data set: a stranger could name a private one
    revision: str | None = None  # this and the next two are settled when the run is founded
    shards: int = 0  # 0 if all of it fits in one segment
    segment_rows: int = 0


class Corpus(Struct, frozen=True):
    kind: Literal["files", "builtin", "hub", "shared"]
    sources: tuple[str, ...]  # as the user would type them, from any folder
    encoding: str = "utf-8"
    columns: tuple[str, ...] = ()
    hub: HubPlace | None = None

    @classmethod
    def named_by(cls, args: HFTrainerArguments) -> Self | None:
        dataset, stated, columns = args.dataset, args.stated(), tuple(args.columns)
        try:
            "".encode(args.encoding)
        except LookupError:
            raise UsageError(f"encoding: {args.encoding!r} is not a text encoding that Python knows") from None
        if len(dataset) == 1 and _is_hub_name(dataset[0]):
            if "encoding" in stated:
                raise UsageError(f"encoding is for local files, but {dataset[0]} would be a Hub data set")
            place = HubPlace(args.dataset_config_name, args.dataset_split, own_token=True)
            return cls("hub", (dataset[0],), columns=columns, hub=place)
        if idle := [name for name in ("dataset_config_name", "dataset_split") if stated.get(name)]:
            raise UsageError(f"{idle[0]} is for a Hub data set, but dataset names none")
        if not dataset:
            if columns:
                raise UsageError("columns is set, but dataset is not")
            return None
        if builtin := next((source for source in dataset if source.startswith(BUILTIN)), None):
            if builtin not in (STDLIB, DOCSTRINGS):
                raise UsageError(f"dataset: there is no {builtin}; built in: {STDLIB}, {DOCSTRINGS}")
            if len(dataset) > 1:
                raise UsageError(f"dataset: {builtin} cannot be mixed with other data")
            return cls("builtin", (builtin,), columns=columns)
        for source in dataset:
            _files_in(source)
        return cls("files", tuple(str(Path(each).expanduser().absolute()) for each in dataset), args.encoding, columns)

    def files(self) -> list[Path]:
        if self.kind == "files":
            return _distinct(self.sources)
        return stdlib_files() if self.kind == "builtin" else [Path(source) for source in self.sources]

    def __str__(self) -> str:
        return "the run's shared data" if self.kind == "shared" else ", ".join(self.sources)


def _is_hub_name(source: str) -> bool:
    """A mistyped path is not sent to the Hub."""
    path = Path(source)
    return bool(HUB_NAME.fullmatch(source)) and not (path.parent.is_dir() or format_of(path) or path.suffix == ".txt")


def _distinct(sources: tuple[str, ...]) -> list[Path]:
    """Under the names that were given, since a link's target may have no suffix."""
    found: dict[Path, Path] = {}
    for path in (path for source in sources for path in _files_in(source)):
        found.setdefault(path.resolve(), path)
    return list(found.values())


def _files_in(source: str) -> list[Path]:
    path = Path(source).expanduser()
    matches = [path] if path.exists() else [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207
    if not matches:
        raise UsageError(f"dataset: {source} does not exist")
    files = [file for match in matches for file in [match, *sorted(_below(match))] if file.is_file()]
    if not is_a_peers_file(path.absolute()):  # unless the user names them
        files = [file for file in files if not is_a_peers_file(file.absolute())]
    if not files:
        raise UsageError(f"dataset: {source} holds no files")
    return files


def _below(folder: Path) -> Iterator[Path]:
    """Follows links, each once. Hidden files are rarely data to learn from, and often secrets."""
    seen = {folder.resolve()}
    for root, folders, names in os.walk(folder, followlinks=True):
        yield from (Path(root, name) for name in names if not name.startswith("."))
        fresh = {Path(root, name).resolve(): name for name in sorted(folders) if not name.startswith(".")}
        folders[:] = [
            name for target, name in fresh.items() if target not in seen and target not in folder.resolve().parents
        ]
        seen |= fresh.keys()
