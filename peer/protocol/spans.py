"""Sets of positions in the run's order of samples, as sorted half-open ranges."""

import bisect
from collections.abc import Iterable, Iterator
from typing import Annotated

from msgspec import Meta

END = 2**53  # the order never ends: it runs on through one pass over the data after another
Position = Annotated[int, Meta(ge=0, le=END)]
Spans = Annotated[tuple[tuple[Position, Position], ...], Meta(max_length=8192)]
EVERYTHING: Spans = ((0, END),)
MOST_SKIPPED = 2**37  # positions without a sample, by one member in one step


def union(*sets: Iterable[tuple[int, int]]) -> Spans:
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(span for spans in sets for span in spans if span[0] < span[1]):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(stop, merged[-1][1]))
        else:
            merged.append((start, stop))
    return tuple(merged)


def _complement(spans: Spans) -> Spans:
    edges = [0, *(edge for span in union(spans) for edge in span), END]
    return union(zip(edges[::2], edges[1::2], strict=True))


def without(spans: Spans, removed: Spans) -> Spans:
    return _complement(union(_complement(spans), removed))


def common(first: Spans, second: Spans) -> Spans:
    """Only as much of `second` is read as `first` touches, since a large swarm leaves thousands of spans unread."""
    found = []
    for start, stop in union(first):
        index = bisect.bisect_right(second, start, key=lambda span: span[1])
        while index < len(second) and second[index][0] < stop:
            found.append((max(start, second[index][0]), min(stop, second[index][1])))
            index += 1
    return union(found)


def size(spans: Spans) -> int:
    return sum(stop - start for start, stop in spans)


def first(spans: Spans, count: int) -> Spans:
    taken = []
    for start, stop in spans:
        if count <= 0:
            break
        taken.append((start, min(stop, start + count)))
        count -= stop - start
    return tuple(taken)


def positions(spans: Spans) -> Iterator[int]:
    for start, stop in spans:
        yield from range(start, stop)


def of(positions: Iterable[int]) -> Spans:
    return union((position, position + 1) for position in positions)
