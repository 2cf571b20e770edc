"""The order in which a run reads its records, which every peer can work out from any position on.

The order is a row of parts, each of a few megabytes of records drawn from all over a store. A part is given 2**18
positions, whatever it turns out to hold once it is tokenized; peers tell the leader where its samples end. So nobody
has to tokenize what came before in order to know what is at a position. For a long stream, a part's number also says
which shard and which segment of it to fetch.
"""

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from potluck.peer.data.cache import DatasetCache
from potluck.peer.data.records import Record
from potluck.peer.data.store import Store
from potluck.peer.errors import UsageError

SLOTS = 2**18
_PARTS_IN_A_SEGMENT, _SEGMENTS_IN_A_SHARD = 2**6, 2**10
_PARTS_IN_A_SHARD = _PARTS_IN_A_SEGMENT * _SEGMENTS_IN_A_SHARD
_PART_BYTES, _PART_RECORDS = 2**22, 2**12


def shuffled(indices: Iterable[int], count: int, key: object) -> list[int]:
    """Where a seeded permutation of `count` things sends these. A Feistel network, so it takes no memory."""
    half = np.uint64(max((count - 1).bit_length() + 1, 4) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = np.frombuffer(hashlib.sha512(repr(key).encode()).digest(), "<u8")
    values = np.fromiter(indices, np.uint64)
    outside = np.ones(len(values), bool)
    while outside.any():  # the network permutes a power of four, and each cycle leads back below count
        left, right = values[outside] >> half, values[outside] & mask
        for round_key in keys:
            mixed = (right + round_key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
        values[outside] = (left << half) | right
        outside = values >= count
    return [int(value) for value in values]


@dataclass(frozen=True)
class Part:
    records: list[Record]
    share: float  # of its store's records
    next: int  # the number of the part after it


class DataOrder:
    """Gives the records of any part of the run's order, without reading the parts before it.

    The same records and seed give the same order at every peer, and each pass over the data is shuffled anew.
    """

    def __init__(self, dataset: DatasetCache, seed: object) -> None:
        self.dataset, self.seed = dataset, seed

    def parts_in(self, store: Store, *, held_out: bool = False) -> int:
        count, size = store.contents.counts[held_out], store.contents.sizes[held_out]
        part_bytes = min(2**14 * self.dataset.cutting.seq_length, _PART_BYTES)
        parts = min(math.ceil(max(size / part_bytes, count / _PART_RECORDS)), count)
        return min(parts, _PARTS_IN_A_SEGMENT) if self.dataset.shards else parts

    def part(self, number: int) -> Part:
        dataset = self.dataset
        if dataset.corpus.weights:
            return self._mixed(number)
        if not dataset.shards:
            passes, index = divmod(number, self.parts_in(dataset.first))
            return self._drawn(dataset.first, index, (self.seed, passes), number + 1)
        store, index = self._store_of(number), number % _PARTS_IN_A_SEGMENT
        parts, following = self.parts_in(store), self._next_segment(number)
        if index >= parts:
            return Part([], 0.0, following)
        return self._drawn(store, index, (self.seed, number - index), number + 1 if index + 1 < parts else following)

    def fetch_ahead(self, number: int) -> None:
        """Downloads the segment after this part's."""
        self._store_of(self._next_segment(number))

    def _store_of(self, number: int) -> Store:
        turn, within = divmod(number, _PARTS_IN_A_SHARD)
        passes, place = divmod(turn, self.dataset.shards)
        # The first shard has been fetched already, for its held-out records.
        later = shuffled([place - 1], self.dataset.shards - 1, (self.seed, passes))[0] + 1 if place else 0
        return self.dataset.segment(later, within // _PARTS_IN_A_SEGMENT)

    def _next_segment(self, number: int) -> int:
        is_last = self.dataset.is_last(self._store_of(number))
        stride = _PARTS_IN_A_SHARD if is_last else _PARTS_IN_A_SEGMENT
        following = (number // stride + 1) * stride
        if not (is_last or following % _PARTS_IN_A_SHARD):
            raise UsageError(f"dataset: {self.dataset.corpus} has a file of over {_SEGMENTS_IN_A_SHARD} segments")
        return following

    def _mixed(self, number: int) -> Part:
        """Each data set goes through passes of its own, at the pace that gives it its share of every part."""
        store = self.dataset.first
        weights = self.dataset.corpus.weights
        records, start = [], 0
        parts, contents = self.parts_in(store), store.contents
        # Running text gives samples by its length, and other data by its rows.
        amounts = [size if self.dataset.cutting.schema.running_text else count for count, size in contents.sources]
        for source, ((count, _), weight, amount) in enumerate(zip(contents.sources, weights, amounts, strict=True)):
            pace = weight / sum(weights) * sum(amounts) / amount * count / parts
            places = range(math.floor(number * pace), math.floor((number + 1) * pace))
            for passes, some in itertools.groupby(places, key=lambda place, count=count: place // count):  # type: ignore[misc]
                drawn = shuffled((place % count for place in some), count, (self.seed, source, passes))
                records += store.records((start + index for index in drawn), held_out=False)
            start += count
        order = shuffled(range(len(records)), len(records), (self.seed, number))
        return Part([records[index] for index in order], 1 / parts, number + 1)

    def held_out(self) -> Iterator[list[Record]]:
        """In parts, the same whatever the seed, so that runs can be compared.

        Those of a long stream's first segment, unless all of it is held out.
        """
        dataset, stores = self.dataset, iter([self.dataset.first])
        if dataset.shards and dataset.cutting.eval_fraction == 1:
            stores = (store for shard in range(dataset.shards) for store in dataset.segments_of(shard))
        for store in stores:
            for index in range(self.parts_in(store, held_out=True)):
                yield self._drawn(store, index, "held out", 0, held_out=True).records

    def _drawn(self, store: Store, index: int, key: object, following: int, *, held_out: bool = False) -> Part:
        count, parts = store.contents.counts[held_out], self.parts_in(store, held_out=held_out)
        places = range(index * count // parts, (index + 1) * count // parts)
        return Part(store.records(shuffled(places, count, key), held_out=held_out), len(places) / count, following)
