"""A corpus as stores of records: one for data that is at hand, and one after another for a stream from the Hub."""

import functools
import itertools
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from potluck.peer.data import streams
from potluck.peer.data.corpus import Corpus, HubPlace
from potluck.peer.data.files import Row
from potluck.peer.data.records import Cutting, Reader, Record
from potluck.peer.data.store import Store
from potluck.peer.errors import UsageError
from potluck.peer.storage.hub import asking

SEGMENT_BYTES, _SEGMENT_ROWS = 2**26, 2**19
_SEGMENTS_KEPT = 4


class Shelf:
    def __init__(self, corpus: Corpus, cutting: Cutting, cache: Path, code: str = "") -> None:
        """`code` tells versions of the task's own cleaning apart."""
        self.corpus, self.cutting, self._cache = corpus, cutting, cache
        self._recipe = (cutting.schema.name, code, cutting.piece_characters, cutting.eval_fraction, corpus.columns)
        self._stores: dict[tuple[int, int], Store] = {}
        self._fetching = threading.Lock()
        self._cursor: tuple[int, int, Iterator[Row]] | None = None  # a shard, the rows read of it, and the rest
        if corpus.hub and not corpus.hub.revision:
            self._settle(corpus.hub)

    @property
    def shards(self) -> int:
        """0 if there is only one store."""
        return self.corpus.hub.shards if self.corpus.hub else 0

    @functools.cached_property
    def first(self) -> Store:
        """Its held-out records are the corpus's."""
        if self.corpus.hub:
            store = self.segment(0, 0)
        else:
            paths, reader = self.corpus.files(), Reader(self.corpus, self.cutting)
            stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
            key = (self._recipe, self.corpus.sources, stamps, self.corpus.encoding)
            store = Store.cached(self._cache, key, reader, reader.entries)
        if not (store.contents.counts[True] and (store.contents.counts[False] or self.cutting.eval_fraction == 1)):
            why = f" ({store.contents.first_left_out})" if store.contents.left_out else ""
            raise UsageError(f"dataset: {self.corpus} has too little data to train on some and hold some out{why}")
        return store

    def records(self, *, held_out: bool) -> Iterator[Record]:
        if self.shards:
            name = self.cutting.schema.name
            raise UsageError(f"dataset: {name} reads all its data at once, and {self.corpus} is a long stream")
        return map(msgspec.json.decode, self.first.lines(held_out=held_out))

    def values_in(self, column: str, most: int) -> list[str]:
        """Distinct ones. A long stream's first segment may lack some, but its features can list them."""
        found = self.first.distinct(column, most)
        listed = streams.class_names(self._stream).values() if self.shards else ()
        return next((names for names in listed if set(found) <= set(names)), found)

    def segments_in_all(self) -> float:
        assert self.corpus.hub is not None
        splits, name = self._stream.info.splits, self.corpus.hub.split
        if not (splits and name in splits and splits[name].num_examples):
            raise UsageError(f"{self.corpus} does not say how many rows it has: give total_samples or total_steps")
        return float(splits[name].num_examples / self.first.contents.rows)

    def is_last(self, store: Store) -> bool:
        return not self.corpus.hub or store.contents.rows < self.corpus.hub.segment_rows

    def segment(self, shard: int, number: int) -> Store:
        if store := self._stores.get((shard, number)):
            return store
        with self._fetching:
            if (shard, number) not in self._stores:
                self._stores[shard, number] = self._fetch(shard, number)
                for old in [key for key in self._stores if key != (0, 0)][:-_SEGMENTS_KEPT]:
                    path = self._stores.pop(old).path
                    for file in (path, path.with_suffix(".lock")):
                        file.unlink(missing_ok=True)
            return self._stores[shard, number]

    @functools.cached_property
    def _stream(self) -> Any:
        hub = self.corpus.hub
        assert hub and hub.revision
        repo = self.corpus.sources[0]
        return streams.hub_stream(repo, hub.revision, hub.config, hub.split, self._cache, own_token=hub.own_token)

    def _fetch(self, shard: int, number: int) -> Store:
        hub, reader, count = self.corpus.hub, Reader(self.corpus, self.cutting), 0
        assert hub is not None

        def rows() -> Iterator[tuple[str, Row]]:
            nonlocal count
            start, cursor, self._cursor = number * hub.segment_rows, self._cursor, None
            with asking("dataset", str(self.corpus), "read"):
                if not (cursor and cursor[0] == shard and cursor[1] <= start):
                    stream = self._stream.shard(hub.shards, shard) if hub.shards else self._stream
                    cursor = (shard, 0, streams.rows_in(stream))
                ahead = start - cursor[1]
                for count, row in enumerate(itertools.islice(cursor[2], ahead, ahead + hub.segment_rows), start=1):
                    yield f"row {start + count}", row
            self._cursor = (shard, start + count, cursor[2])

        # One bad row far into a stream, which nobody can mend, must not end the run.
        entries = functools.partial(reader.entries_in, rows(), str(self.corpus), strict=False)
        key = (self._recipe, self.corpus.sources, replace(hub, own_token=False), shard, number)
        return Store.cached(self._cache, key, reader, entries, lambda: count)

    def _settle(self, hub: HubPlace) -> None:
        """Pins the revision, and reads ahead to see how many rows fill a segment."""
        name, count, size, shards = str(self.corpus), 0, 0, 0
        hub = replace(hub, revision=streams.repo_info(name).sha)
        self.corpus = replace(self.corpus, hub=hub)
        reader = Reader(self.corpus, self.cutting)
        with asking("dataset", name, "read"):
            for count, row in enumerate(streams.rows_in(self._stream), start=1):
                size += sum(len(data) for _, data in reader.entries_in([(f"row {count}", row)], name, strict=False))
                if size > SEGMENT_BYTES or count == _SEGMENT_ROWS:
                    shards = self._stream.num_shards
                    break
        self.corpus = replace(self.corpus, hub=replace(hub, shards=shards, segment_rows=count + (not shards)))
