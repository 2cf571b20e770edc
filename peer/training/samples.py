"""A corpus as a task's samples, tokenized a part at a time."""

import contextlib
import copy
import functools
import hashlib
import itertools
import math
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from potluck.peer.data.cache import DatasetCache
from potluck.peer.data.order import SLOTS, DataOrder
from potluck.peer.data.records import CONTINUES, Record
from potluck.peer.errors import UsageError
from potluck.peer.tasks.base import Random, Sample, Task

T = TypeVar("T")
_FEWEST_IN_A_PART = 256  # a smaller corpus is gone through several times in one
_PARTS_KEPT = 3  # beside those ahead: work that was dropped is dealt again
_PARTS_COUNTED = 3


@dataclass(frozen=True)
class Tokenized:
    samples: list[Sample]
    next: int  # the number of the part after it


def _random(*key: object) -> Random:
    return Random(np.frombuffer(hashlib.sha256(repr(key).encode()).digest(), "<u4"))


def _in_background(work: Callable[[], T]) -> Future[T]:
    """Not in an executor, whose threads would keep a peer that is leaving waiting for a download."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:  # noqa: BLE001 - raised again for whoever needs the result
            future.set_exception(error)

    threading.Thread(target=run, name="potluck-data", daemon=True).start()
    return future


def study(task: Task, dataset: DatasetCache) -> Task:
    if task.reads_whole_corpus:
        task.study(dataset.records(held_out=False), dataset.records(held_out=True))
    return task


class Samples:
    """Gives a dataset as a task's samples, by part, and tokenizes the next parts in the background.

    A part's samples depend only on the records, the task, the seed and the part's number, so peers that share these
    agree on which sample lies at each position.
    """

    def __init__(self, task: Task, dataset: DatasetCache, seed: object) -> None:
        self.task, self.dataset = task, dataset
        self.order = DataOrder(dataset, seed)
        task.is_released = bool(dataset.corpus.released_length)
        self._parts: dict[int, Future[Tokenized]] = {}
        self._idle_tasks: queue.SimpleQueue[Task] = queue.SimpleQueue()
        self._held_out: list[Sample] = []
        self._fruitful, self._tried = False, 0  # whether any record has given a sample, of how many

    @functools.cached_property
    def _studied(self) -> Task:
        return study(self.task, self.dataset)

    @contextlib.contextmanager
    def _own_task(self) -> Iterator[Task]:
        """A tokenizer cannot be used by two threads at once."""
        try:
            task = self._idle_tasks.get_nowait()
        except queue.Empty:
            task = copy.copy(self._studied)
            task.tokenizer = copy.deepcopy(self.task.tokenizer)
        yield task
        self._idle_tasks.put(task)

    def made_from(self, records: list[Record], *key: object, held_out: bool = False) -> list[Sample]:
        random = _random(*key)
        with self._own_task() as task:
            samples = list((task.held_out_samples if held_out else task.samples)(records, random)) if records else []
        return [samples[index] for index in random.permutation(len(samples))]

    def _tokenize(self, number: int) -> Tokenized:
        part, seed = self.order.part(number), self.order.seed
        is_all = part.share == 1 and not self.dataset.shards
        samples = self.made_from(part.records, seed, number)
        self._fruitful, self._tried = self._fruitful or bool(samples), self._tried + len(part.records)
        if not samples and (is_all or (not self._fruitful and self._tried >= self._enough_tries)):
            raise self.nothing_in(self._tried)
        for again in range(1, math.ceil(_FEWEST_IN_A_PART / len(samples)) if is_all else 0):
            samples += self.made_from(part.records, seed, number, again)
        if len(samples) > SLOTS:
            raise UsageError(f"{self.task.name} made {len(samples)} samples of one part, and {SLOTS} is the most")
        return Tokenized(samples, part.next)

    @property
    def _enough_tries(self) -> int:
        return min(_FEWEST_IN_A_PART, 2 * self.dataset.first.contents.counts[False])

    @property
    def why_barren(self) -> str:
        return min(self.task.complaints, default=f"seq_length, {self.task.args.seq_length}, may be too short")

    def nothing_in(self, count: int, which: str = "") -> UsageError:
        return UsageError(
            f"dataset: none of {count} {which}records in {self.dataset.corpus} gives a sample with anything to score: "
            f"{self.why_barren}"
        )

    def part(self, number: int) -> Tokenized:
        workers = self.task.args.dataloader_num_workers
        future = self._parts.pop(number, None)
        if future is None or future.exception():  # the Hub may be back by now
            future = Future()
            future.set_result(self._tokenize(number))
        self._parts[number], part = future, future.result()  # the latest used come last
        for ahead in range(part.next, part.next + (min(workers, 1) if self.dataset.shards else workers)):
            if ahead not in self._parts:
                self._parts[ahead] = _in_background(lambda ahead=ahead: self._tokenize(ahead))  # type: ignore[misc]
                if self.dataset.shards:
                    _in_background(lambda: self.order.fetch_ahead(number))
        for old in list(self._parts)[: -_PARTS_KEPT - 2 * workers]:
            del self._parts[old]
        return part

    def in_order(self) -> Iterator[Sample]:
        """Goes through the data again and again, and never ends."""
        number = 0
        while True:
            part = self.part(number)
            yield from part.samples
            number = part.next

    def first(self, count: int) -> list[Sample]:
        return list(itertools.islice(self.in_order(), count))

    def count(self) -> int:
        """In one pass. Exact for a few parts, and else estimated from the first ones."""
        return self._count

    @functools.cached_property
    def _count(self) -> int:
        parts = [self.order.part(n) for n in range(min(self.order.parts_in(self.dataset.first), _PARTS_COUNTED))]
        counted = sum(len(self.made_from(part.records, self.order.seed, n)) for n, part in enumerate(parts))
        if not counted:
            raise self.nothing_in(sum(len(part.records) for part in parts))
        return round(counted / sum(part.share for part in parts) * self.dataset.segments_in_all())

    def drawn(self, *, held_out: bool = False) -> list[Record]:
        """A few records, at random."""
        return (next(self.order.held_out()) if held_out else self.order.part(0).records)[:_FEWEST_IN_A_PART]

    def barren_share(self, *, held_out: bool = False) -> float:
        """Of a few records, those that give no sample."""
        drawn = [] if self.task.reads_whole_corpus else self.drawn(held_out=held_out)
        records = [record for record in drawn if not (self.task.running_text and "text" in record)]
        return sum(not self.made_from([record]) for record in records) / max(len(drawn), 1)

    def held_out(self) -> list[Sample]:
        self._held_out = self._held_out or list(HeldOut(self))
        return self._held_out


class HeldOut:
    """Up to max_eval_samples held-out samples, made anew for each pass, so that any number of them fit in memory."""

    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self.records: int | None = None  # that the last pass went through, if it reached their end

    def __iter__(self) -> Iterator[Sample]:
        samples = self._samples
        self.records = None
        left = samples.task.args.max_eval_samples
        documents = 0
        for index, records in enumerate(samples.order.held_out()):
            if not left:
                return
            made = samples.made_from(records, "held out", index, held_out=True)
            yield from made[:left]
            if (left := left - len(made)) < 0:
                return
            documents += sum(not record.get(CONTINUES) for record in records)
        if left == samples.task.args.max_eval_samples:
            raise samples.nothing_in(documents, "held-out ")
        self.records = documents
