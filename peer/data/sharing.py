"""How a manifest says which data its run reads."""

import gzip
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from potluck.peer.config.arguments import HFTrainerArguments
from potluck.peer.data.builtin import DOCSTRINGS, STDLIB
from potluck.peer.data.cache import DatasetCache
from potluck.peer.data.corpus import HUB_NAME, REVISION, Corpus, HubPlace
from potluck.peer.data.records import HELD_OUT
from potluck.peer.errors import DamagedError, UsageError
from potluck.peer.protocol.manifest import DATA_PREFIX, OWN_DATA, SHARED_DATA, Values
from potluck.peer.storage import files

_FILE_BYTES = 2**26  # before compression. Uploads hold one in memory
_EVALUATION = f"{DATA_PREFIX}evaluation-{HELD_OUT}"
_FORMAT = 2  # of the split and the records. Runs of 0.1.0 name none, and keep theirs


class Described(msgspec.Struct, frozen=True):
    """Some of a manifest's settings. An amendment replaces all of them."""

    dataset: str
    data_digest: str  # peers whose records have this one share the run's order
    data_revision: int
    data_columns: list[str] = []
    hub_config: str | None = None
    hub_split: str = ""
    hub_revision: str | None = None
    hub_shards: int = 0
    hub_segment_rows: int = 0
    data_weights: list[str] = []
    data_format: int = 1

    @classmethod
    def within(cls, settings: Values) -> "Described":
        try:
            return msgspec.convert(settings, cls)
        except msgspec.ValidationError as error:
            raise DamagedError(f"the run's description of its data is malformed: {error}") from None

    def as_read(self, corpus: Corpus, names: list[str], folder: Path, seq_length: int) -> Corpus:
        """With what the run decides of how it is split."""
        evaluation = evaluation_in(names, folder)
        return msgspec.structs.replace(
            corpus,
            evaluation=evaluation.sources if evaluation else (),
            released_length=seq_length if self.data_format == 1 else 0,
        )

    def corpus(self, names: list[str], folder: Path, own: Corpus | None) -> Corpus | None:
        """`names` are the run's files in `folder`. Nothing else on this machine can be asked for."""
        if self.dataset == OWN_DATA:
            return own
        if self.dataset == SHARED_DATA:
            prefix = f"{DATA_PREFIX}{self.data_revision}-"
            try:
                weights = tuple(map(float, HFTrainerArguments(dataset_weights=self.data_weights).dataset_weights))
            except UsageError as error:
                raise DamagedError(f"the run's description of its data is malformed: {error}") from None
            return Corpus("shared", _named(prefix, names, folder), weights=weights)
        columns = tuple(self.data_columns)
        if self.dataset in (STDLIB, DOCSTRINGS):
            return Corpus("builtin", (self.dataset,), columns=columns)
        if not (
            HUB_NAME.fullmatch(self.dataset)
            and REVISION.fullmatch(self.hub_revision or "")
            and self.hub_segment_rows > 0 <= self.hub_shards
        ):
            raise DamagedError("the run's dataset is neither built in, shared nor a Hub data set")
        named = own is not None and own.sources == (self.dataset,)
        place = HubPlace(
            self.hub_config, self.hub_split, named, self.hub_revision, self.hub_shards, self.hub_segment_rows
        )
        return Corpus("hub", (self.dataset,), columns=columns, hub=place)


def _named(prefix: str, names: Iterable[str], folder: Path) -> tuple[str, ...]:
    return tuple(str(folder / name) for name in sorted(names) if name.startswith(prefix))


def evaluation_in(names: Iterable[str], folder: Path) -> Corpus | None:
    """The run's eval_dataset, among its files."""
    paths = _named(_EVALUATION, names, folder)
    return Corpus("shared", paths) if paths else None


def is_evaluation(corpus: Corpus) -> bool:
    return corpus.kind == "shared" and all(Path(source).name.startswith(_EVALUATION) for source in corpus.sources)


def write_evaluation(dataset: DatasetCache, folder: Path) -> Corpus | None:
    store = dataset.first
    written = _write(
        store.lines(held_out=True), store.contents.counts[True], store.contents.sizes[True], folder / _EVALUATION
    )
    return evaluation_in([path.name for path in written], folder)


def describe(dataset: DatasetCache, share: bool, revision: int, folder: Path) -> tuple[Values, list[Path]]:
    """The settings for the manifest, and the files that go with them, which are written to `folder`."""
    corpus = dataset.corpus
    digest = dataset.digest
    written = []
    if hub := corpus.hub:
        if share:
            raise UsageError(f"share_data is for local files: every peer streams {corpus} from the Hub")
        place = (hub.config, hub.split, hub.revision, hub.shards, hub.segment_rows)
        described = Described(str(corpus), digest, revision, list(corpus.columns), *place)
    elif share:
        described = Described(SHARED_DATA, digest, revision, data_weights=corpus.typed_weights)
        written = list(_write_all(dataset, folder / f"{DATA_PREFIX}{revision}"))
    elif corpus.kind == "builtin":
        described = Described(str(corpus), digest, revision, list(corpus.columns))
    else:
        described = Described(OWN_DATA, digest, revision)
    return msgspec.structs.asdict(described) | {"data_format": _FORMAT}, written


def _write_all(dataset: DatasetCache, start: Path) -> Iterator[Path]:
    """Records, so that the columns that the task does not read stay at home."""
    store, training = dataset.first, dataset.first.lines(held_out=False)
    for source, (count, size) in enumerate(store.contents.sources):
        yield from _write(training, count, size, Path(f"{start}-training-{source:03d}"))
    count, size = store.contents.counts[True], store.contents.sizes[True]
    yield from _write(store.lines(held_out=True), count, size, Path(f"{start}-{HELD_OUT}"))


def _write(lines: Iterator[bytes], count: int, size: int, start: Path) -> Iterator[Path]:
    """The next `count` lines."""
    pieces = -(-size // _FILE_BYTES)
    for number in range(pieces):
        path = Path(f"{start}-{number:05d}.jsonl.gz")
        with files.atomically(path) as file, gzip.GzipFile("", "wb", 3, file, mtime=0) as packed:
            packed.writelines(itertools.islice(lines, (number + 1) * count // pieces - number * count // pieces))
        yield path
