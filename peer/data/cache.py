"""A corpus as stores of records: one for data that is at hand, and one after another for a stream from the Hub."""

import functools
import hashlib
import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from potluck.peer.data import streams
from potluck.peer.data.corpus import Corpus, HubPlace
from potluck.peer.data.files import Row, Rows
from potluck.peer.data.records import GRAINS, HELD_OUT, Cutting, Entry, Reader, Record
from potluck.peer.data.store import Contents, Store
from potluck.peer.errors import UsageError
from potluck.peer.storage.hub import asking

SEGMENT_BYTES = 2**26
_SEGMENT_ROWS = 2**19
_SEGMENTS_KEPT = 4
_LEEWAY = 0.15  # by which the held-out share may exceed eval_fraction
_FEW_RECORDS = 20  # below which chance alone can take it further


class Values(list[str]):
    """A column's distinct values, which also knows how many records have each."""

    def __init__(self, values: Iterable[str], counts: Mapping[str, int]) -> None:
        super().__init__(values)
        self.counts = counts


class DatasetCache:
    """Holds a corpus's records on disk, so that it is read and checked once and can then be read in any order.

    Data that is at hand makes one store. A long stream from the Hub is fetched a segment at a time, and only the first
    and the latest few are kept. A store is built again when its files or its task's cleaning change.
    """

    def __init__(self, corpus: Corpus, cutting: Cutting, cache: Path, code: str = "") -> None:
        """`code` tells versions of the task's own cleaning apart."""
        self.corpus, self.cutting, self._cache = corpus, cutting, cache
        self._recipe = (cutting.schema.name, cutting.piece_characters, cutting.eval_fraction, corpus.columns)
        self._state = (code, _stamps(map(Path, corpus.evaluation)), bool(corpus.released_length))
        self._stores: dict[tuple[int, int], Store] = {}
        self._fetching = threading.Lock()
        self._cursor: tuple[int, int, Iterator[Row]] | None = None  # a shard, the rows read of it, and the rest
        if corpus.hub and not corpus.hub.revision:
            self._resolve(corpus.hub)

    @property
    def shards(self) -> int:
        """0 if there is only one store."""
        return self.corpus.hub.shards if self.corpus.hub else 0

    @functools.cached_property
    def first(self) -> Store:
        """Its held-out records are the corpus's."""
        store = self.segment(0, 0) if self.corpus.hub else self._whole()
        self._check(store.contents)
        return store

    @property
    def digest(self) -> str:
        """Peers that have the same one can be dealt positions in one order."""
        digest, weights = self.first.contents.digest, self.corpus.weights
        return hashlib.sha256(repr((digest, weights)).encode()).hexdigest()[:16] if weights else digest

    def _whole(self) -> Store:
        corpus = self.corpus
        revisions = {name: streams.repo_info(name).sha for name in corpus.hub_sources}

        def hub_rows(name: str) -> Rows:
            place = corpus.among_files
            assert place is not None
            stream = streams.hub_stream(name, revisions[name], place.config, place.split, self._cache, own_token=True)
            with asking("dataset", name, "read"):
                yield from ((f"row {number}", row) for number, row in enumerate(streams.rows_in(stream), start=1))

        def build(grain: int) -> tuple[Reader, Iterable[Entry]]:
            return (reader := Reader(corpus, self.cutting, grain)), reader.entries(hub_rows)

        reading = (corpus.encoding, corpus.quoting, bool(corpus.weights), corpus.among_files)
        state = (self._state, _stamps(corpus.files()), revisions, reading)
        return Store.cached(self._cache, (self._recipe, corpus.sources), state, build, self._suits)

    def holds_out_too_much(self, contents: Contents) -> bool:
        """As when many rows have one prompt, or a few documents make up the data."""
        corpus, fraction, is_text = self.corpus, self.cutting.eval_fraction, self.cutting.schema.running_text
        if corpus.kind == "shared" or corpus.released_length or contents.measured:
            return False
        amounts = contents.sizes if is_text else contents.counts
        enough = is_text or sum(amounts) >= _FEW_RECORDS or not amounts[False]
        return fraction < 1 and enough and amounts[True] > sum(amounts) * min(fraction + _LEEWAY, 0.99)

    def _suits(self, contents: Contents, grain: int) -> bool:
        """A long stream's segments all have the first grain. The last is only for data with no other split."""
        if self.shards or grain == GRAINS[-1]:
            return True
        is_one_text = self.cutting.schema.running_text and not (contents.counts[True] or self.corpus.evaluation)
        unsplit = self.holds_out_too_much(contents) and not (grain and contents.counts[False])
        return not (unsplit or (is_one_text and not self.corpus.released_length))

    def _check(self, contents: Contents) -> None:
        corpus, fraction, (training, held_out) = self.corpus, self.cutting.eval_fraction, contents.counts
        only_measured = fraction == 1 or (corpus.kind == "shared" and all(HELD_OUT in p.name for p in corpus.files()))
        if not ((held_out or corpus.evaluation) and (training or only_measured)):
            why = f" ({contents.first_left_out})" if contents.left_out else ""
            why = " (all its records are among those that the run is measured on)" if contents.copies else why
            why = why or (" (all its records are alike): name other data with eval_dataset" * (held_out > 1))
            raise UsageError(f"dataset: {corpus} has too little data to train on some and hold some out{why}")
        counts = [count for count, _ in contents.sources] + [0] * len(corpus.weights)
        if corpus.weights and 0 in counts[: len(corpus.weights)]:
            empty = corpus if corpus.kind == "shared" else corpus.sources[counts.index(0)]
            raise UsageError(f"dataset: {empty} has a weight, but no record of its own that is not held out")

    def records(self, *, held_out: bool) -> Iterator[Record]:
        if self.shards:
            name = self.cutting.schema.name
            raise UsageError(f"dataset: {name} reads all its data at once, and {self.corpus} is a long stream")
        return map(msgspec.json.decode, self.first.lines(held_out=held_out))

    def every(self) -> Iterator[Record]:
        """Of a long stream, those of the first segment."""
        return (msgspec.json.decode(line) for side in (False, True) for line in self.first.lines(held_out=side))

    def values_in(self, column: str, most: int) -> Values:
        """A long stream's first segment may lack some, but its features can list them."""
        found = self.first.counts_of(column, most)
        listed = streams.class_names(self._stream).values() if self.shards else ()
        return Values(next((names for names in listed if set(found) <= set(names)), found), found)

    @property
    def _rows_in_all(self) -> int:
        assert self.corpus.hub is not None
        splits, name = self._stream.info.splits, self.corpus.hub.split
        return int(splits[name].num_examples or 0) if splits and name in splits else 0

    @property
    def knows_its_size(self) -> bool:
        return not self.shards or bool(self._rows_in_all)

    def segments_in_all(self) -> float:
        if not self.knows_its_size:
            raise UsageError(f"{self.corpus} does not say how many rows it has: give total_samples or total_steps")
        return self._rows_in_all / self.first.contents.rows if self.shards else 1

    def is_last(self, store: Store) -> bool:
        return not self.corpus.hub or store.contents.rows < self.corpus.hub.segment_rows

    def segments_of(self, shard: int) -> Iterator[Store]:
        for number in itertools.count():
            yield (store := self.segment(shard, number))
            if self.is_last(store):
                return

    def segment(self, shard: int, number: int) -> Store:
        if store := self._stores.get((shard, number)):
            return store
        with self._fetching:
            if (shard, number) not in self._stores:
                self._stores[shard, number] = self._fetch(shard, number)
                for old in [key for key in self._stores if key != (0, 0)][:-_SEGMENTS_KEPT]:
                    self._stores.pop(old).delete()
            return self._stores[shard, number]

    @functools.cached_property
    def _stream(self) -> Any:
        hub = self.corpus.hub
        assert hub and hub.revision
        repo = self.corpus.sources[0]
        return streams.hub_stream(repo, hub.revision, hub.config, hub.split, self._cache, own_token=hub.own_token)

    def _fetch(self, shard: int, number: int) -> Store:
        hub = self.corpus.hub
        count = 0
        assert hub is not None

        def rows() -> Iterator[tuple[str, Row]]:
            nonlocal count
            start = number * hub.segment_rows
            cursor = self._cursor
            self._cursor = None
            with asking("dataset", str(self.corpus), "read"):
                if not (cursor and cursor[0] == shard and cursor[1] <= start):
                    stream = self._stream.shard(hub.shards, shard) if hub.shards else self._stream
                    cursor = (shard, 0, streams.rows_in(stream))
                ahead = start - cursor[1]
                for count, row in enumerate(itertools.islice(cursor[2], ahead, ahead + hub.segment_rows), start=1):
                    yield f"row {start + count}", row
            self._cursor = (shard, start + count, cursor[2])

        def build(grain: int) -> tuple[Reader, Iterable[Entry]]:
            return (reader := Reader(self.corpus, self.cutting, grain)), reader.entries_in(rows(), str(self.corpus))

        key = (self._recipe, self.corpus.sources, replace(hub, own_token=False), shard, number)
        return Store.cached(self._cache, key, self._state, build, self._suits, lambda: count)

    def _resolve(self, hub: HubPlace) -> None:
        """Pins the revision, and reads ahead to see how many rows fill a segment."""
        name = str(self.corpus)
        count, size, shards = 0, 0, 0
        hub = replace(hub, revision=streams.repo_info(name).sha)
        self.corpus = replace(self.corpus, hub=hub)
        reader = Reader(self.corpus, self.cutting)
        with asking("dataset", name, "read"):
            for count, row in enumerate(streams.rows_in(self._stream), start=1):
                size += sum(len(entry.data) for entry in reader.entries_in([(f"row {count}", row)], name))
                if size > SEGMENT_BYTES or count == _SEGMENT_ROWS:
                    shards = self._stream.num_shards
                    break
        reader.columns.check_all_seen(name)
        self.corpus = replace(self.corpus, hub=replace(hub, shards=shards, segment_rows=count + (not shards)))


def _stamps(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    return [(str(path), (stat := path.stat()).st_size, stat.st_mtime_ns) for path in paths]
