"""Where a run's data is."""

import glob
import itertools
import os
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Literal, NamedTuple, Self

from msgspec import Struct

from potluck.peer.checkpoint.folder import is_a_peers_file
from potluck.peer.config.arguments import HFTrainerArguments
from potluck.peer.config.bundled import BUILTIN
from potluck.peer.data.builtin import DOCSTRINGS, STDLIB, stdlib_files
from potluck.peer.data.files import format_of
from potluck.peer.data.splits import Split, splits_of
from potluck.peer.errors import UsageError

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
REVISION = re.compile(r"[0-9a-f]{40}")  # a branch could move between two looks at it
_MOST_MIXED = 100
_ARROW_METADATA = ("dataset_info.json", "state.json", "dataset_dict.json")  # that `save_to_disk` writes


class HubPlace(Struct, frozen=True):
    config: str | None
    split: str
    own_token: bool  # only if this peer's user has named the data set: a stranger could name a private one
    revision: str | None = None  # this and the next two are fixed when the run is founded
    shards: int = 0  # 0 if all of it fits in one segment
    segment_rows: int = 0


class DataFile(NamedTuple):
    path: Path
    source: int  # the place of the source that names it
    split: Split


class Corpus(Struct, frozen=True):
    """Says where a run's data is and how to read it. It holds no data, and is stored in an export's metadata."""

    kind: Literal["files", "builtin", "hub", "shared"]
    sources: tuple[str, ...]  # as the user would type them, from any folder
    encoding: str = "utf-8"
    columns: tuple[str, ...] = ()
    hub: HubPlace | None = None
    quoting: bool = True
    weights: tuple[float, ...] = ()  # of a mixture's data sets
    among_files: HubPlace | None = None  # how to read Hub data sets that are among several sources
    evaluation: tuple[str, ...] = ()  # the run's files of its eval_dataset. With them, nothing is held out
    released_length: int = 0  # the seq_length of a run that keeps the split of 0.1.0, which depends on it

    @classmethod
    def named_by(cls, args: HFTrainerArguments) -> Self | None:
        if args.stated().get("dataset_split") and not any(map(_is_hub_name, args.dataset)):
            raise UsageError("dataset_split is for a Hub data set, but dataset names none")
        _refuse_idle(args)
        if not args.dataset:
            return None
        if len(args.dataset_weights) not in (0, len(args.dataset)) or len(args.dataset_weights) == 1:
            counts = f"{len(args.dataset_weights)} numbers, and dataset names {len(args.dataset)}"
            raise UsageError(f"dataset_weights has {counts}: give one for each of two or more data sets")
        if len(args.dataset_weights) > _MOST_MIXED:
            raise UsageError(f"dataset_weights: a mixture has at most {_MOST_MIXED} data sets")
        place = HubPlace(args.dataset_config_name, args.dataset_split, own_token=True)
        return cls._of("dataset", args.dataset, args, place, tuple(map(float, args.dataset_weights)))

    @classmethod
    def for_evaluation(cls, args: HFTrainerArguments) -> Self | None:
        if not args.eval_dataset:
            return None
        if "eval_fraction" in args.stated():
            raise UsageError("eval_dataset is measured in place of a held-out share: leave out eval_fraction")
        of_another = any(map(_is_hub_name, args.dataset)) and not set(args.eval_dataset) <= set(args.dataset)
        place = HubPlace(None if of_another else args.dataset_config_name, args.eval_dataset_split, own_token=True)
        return cls._of("eval_dataset", args.eval_dataset, args, place, ())

    @classmethod
    def _of(
        cls, setting: str, named: list[str], args: HFTrainerArguments, place: HubPlace, weights: tuple[float, ...]
    ) -> Self:
        columns, on_hub = tuple(args.columns), list(filter(_is_hub_name, named))
        if len(named) == 1 and on_hub:
            return cls("hub", (named[0],), columns=columns, hub=place)
        if builtin := next((source for source in named if source.startswith(BUILTIN)), None):
            if builtin not in (STDLIB, DOCSTRINGS):
                raise UsageError(f"{setting}: there is no {builtin}; built in: {STDLIB}, {DOCSTRINGS}")
            if len(named) > 1:
                raise UsageError(f"{setting}: {builtin} cannot be mixed with other data")
            return cls("builtin", (builtin,), columns=columns)
        paths = [path for source in named if source not in on_hub for path in _files_in(source, setting)]
        if not (args.quoting or args.eval_dataset or "csv" in map(format_of, paths)):
            raise UsageError(f"quoting is for CSV and TSV files, but {setting} names none")
        sources = tuple(each if each in on_hub else str(Path(each).expanduser().absolute()) for each in named)
        return cls("files", sources, args.encoding, columns, None, args.quoting, weights, place if on_hub else None)

    @property
    def hub_sources(self) -> list[str]:
        return [source for source in self.sources if self.among_files and HUB_NAME.fullmatch(source)]

    @property
    def typed_weights(self) -> list[str]:
        return [format(Decimal(repr(weight)).normalize(), "f") for weight in self.weights]

    def flags(self) -> list[str]:
        """That name these files again."""
        place = self.among_files
        named = {
            "dataset": self.sources,
            "dataset_weights": self.typed_weights,
            "dataset_config_name": [place.config] if place and place.config else [],
            "dataset_split": [place.split] if place and place.split != "train" else [],
            "encoding": [self.encoding] if self.encoding != "utf-8" else [],
            "quoting": [] if self.quoting else ["false"],
            "columns": self.columns,
        }
        return [word for name, values in named.items() if values for word in (f"--{name}", *values)]

    def files(self) -> list[Path]:
        return [file.path for file in self.listed()]

    def listed(self, eval_fraction: float = 1) -> list[DataFile]:
        """A file that two sources name is of the first. With an `eval_fraction` of 1, all files are alike."""
        if self.kind != "files":
            paths = stdlib_files() if self.kind == "builtin" else map(Path, self.sources)
            return [DataFile(path, 0, "train") for path in paths]
        found: dict[Path, tuple[Path, int]] = {}  # under the names that were given: a link's target may have no suffix
        for number, source in enumerate(self.sources):
            for path in () if source in self.hub_sources else _files_in(source):
                found.setdefault(path.resolve(), (path, number))
        roots = {path: _above(self.sources[number]) for path, number in found.values()}
        splits = splits_of(roots) if roots and eval_fraction < 1 and not self.released_length else {}
        return [DataFile(path, number, splits.get(path, "train")) for path, number in found.values()]

    def __str__(self) -> str:
        return "the run's shared data" if self.kind == "shared" else ", ".join(self.sources)


def _is_hub_name(source: str) -> bool:
    """A mistyped path is not sent to the Hub."""
    path = Path(source)
    return bool(HUB_NAME.fullmatch(source)) and not (path.parent.is_dir() or format_of(path) or path.suffix == ".txt")


def _refuse_idle(args: HFTrainerArguments) -> None:
    stated, named = args.stated(), [*args.dataset, *args.eval_dataset]
    try:
        "".encode(args.encoding)
    except LookupError:
        raise UsageError(f"encoding: {args.encoding!r} is not a text encoding that Python knows") from None
    for name in ("encoding", "quoting"):
        if name in stated and named and all(map(_is_hub_name, named)):
            raise UsageError(f"{name} is for local files, but {named[0]} would be a Hub data set")
    if stated.get("dataset_config_name") and not any(map(_is_hub_name, named)):
        raise UsageError("dataset_config_name is for a Hub data set, but dataset names none")
    if stated.get("eval_dataset_split") and not any(map(_is_hub_name, args.eval_dataset)):
        raise UsageError("eval_dataset_split is for a Hub data set, but eval_dataset names none")
    if not args.dataset and (idle := [name for name in ("columns", "dataset_weights") if stated.get(name)]):
        raise UsageError(f"{idle[0]} is set, but dataset is not")


def _above(source: str) -> Path:
    """The folder that holds what a path or a pattern names."""
    path = Path(source)
    return path.parent if path.exists() else Path(*itertools.takewhile(lambda p: p == glob.escape(p), path.parts))


def _files_in(source: str, setting: str = "dataset") -> list[Path]:
    path = Path(source).expanduser()
    matches = [path] if path.exists() else [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207
    if not matches:
        raise UsageError(f"{setting}: {source} does not exist")
    files = [file for match in matches for file in [match, *sorted(_below(match))] if file.is_file()]
    if not is_a_peers_file(path.absolute()):  # unless the user names them
        files = [file for file in files if not is_a_peers_file(file.absolute())]
    if any(file.suffix == ".arrow" for file in files):
        files = [file for file in files if file.name not in _ARROW_METADATA and not file.match("cache-*.arrow")]
    if not files:
        raise UsageError(f"{setting}: {source} holds no files")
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
