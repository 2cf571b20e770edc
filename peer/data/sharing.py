"""How a manifest says which data its run reads."""

import gzip
import itertools
from collections.abc import Iterator
from pathlib import Path

import msgspec

from potluck.peer.data.builtin import DOCSTRINGS, STDLIB
from potluck.peer.data.corpus import HUB_NAME, REVISION, Corpus, HubPlace
from potluck.peer.data.records import HELD_OUT
from potluck.peer.data.shelf import Shelf
from potluck.peer.data.store import Store
from potluck.peer.errors import DamagedError, UsageError
from potluck.peer.protocol.manifest import DATA_PREFIX, OWN_DATA, SHARED_DATA, Values
from potluck.peer.storage import files

_FILE_BYTES = 2**26  # before compression. Uploads hold one in memory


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

    @classmethod
    def within(cls, settings: Values) -> "Described":
        try:
            return msgspec.convert(settings, cls)
        except msgspec.ValidationError as error:
            raise DamagedError(f"the run's description of its data is malformed: {error}") from None

    def corpus(self, names: list[str], folder: Path, own: Corpus | None) -> Corpus | None:
        """`names` are the run's files in `folder`. Nothing else on this machine can be asked for."""
        if self.dataset == OWN_DATA:
            return own
        if self.dataset == SHARED_DATA:
            prefix = f"{DATA_PREFIX}{self.data_revision}-"
            return Corpus("shared", tuple(str(folder / name) for name in sorted(names) if name.startswith(prefix)))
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


def describe(shelf: Shelf, share: bool, revision: int, folder: Path) -> tuple[Values, list[Path]]:
    """The settings for the manifest, and the files that go with them, which are written to `folder`."""
    corpus, digest, written = shelf.corpus, shelf.first.contents.digest, []
    if hub := corpus.hub:
        if share:
            raise UsageError(f"share_data is for local files: every peer streams {corpus} from the Hub")
        place = (hub.config, hub.split, hub.revision, hub.shards, hub.segment_rows)
        described = Described(str(corpus), digest, revision, list(corpus.columns), *place)
    elif share:
        described, written = Described(SHARED_DATA, digest, revision), list(_write(shelf.first, revision, folder))
    elif corpus.kind == "builtin":
        described = Described(str(corpus), digest, revision, list(corpus.columns))
    else:
        described = Described(OWN_DATA, digest, revision)
    return msgspec.structs.asdict(described), written


def _write(store: Store, revision: int, folder: Path) -> Iterator[Path]:
    """Records, so that the columns that the task does not read stay at home."""
    for held_out, split in enumerate(("training", HELD_OUT)):
        lines, count = store.lines(held_out=bool(held_out)), store.contents.counts[held_out]
        pieces = -(-store.contents.sizes[held_out] // _FILE_BYTES)
        for number in range(pieces):
            path = folder / f"{DATA_PREFIX}{revision}-{split}-{number:05d}.jsonl.gz"
            with files.atomically(path) as file, gzip.GzipFile("", "wb", 3, file, mtime=0) as packed:
                packed.writelines(itertools.islice(lines, -(-count // pieces)))
            yield path
