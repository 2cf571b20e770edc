"""Cutting a document into pieces that can be shuffled, and off the end that is held out."""

from collections.abc import Iterable, Iterator

import msgspec

from potluck.peer.data.schema import CONTINUES, Record

_LONGEST_LINE = 200  # characters by which the held-out end of a file may start early


def pieces(texts: Iterable[str], whole: Record, size: int, *, ends: bool = True) -> Iterator[bytes]:
    """Of one document. Each keeps the other columns of the `whole` record."""
    rest = ""
    for text in texts:
        rest, start = rest + text, 0
        while len(rest) - start > size:
            stop = _break_before(rest, start, start + size)
            yield msgspec.json.encode(whole | {"text": rest[start:stop], CONTINUES: True})
            start = stop
        rest = rest[start:]
    if rest:
        yield msgspec.json.encode(whole | ({"text": rest} if ends else {"text": rest, CONTINUES: True}))


def halves(texts: Iterable[str], first: int) -> Iterator[tuple[bool, str]]:
    """The texts, cut after about `first` characters, each with whether it lies past the cut."""
    for text in texts:
        cut = _break_before(text, max(first - _LONGEST_LINE, 0), first) if 0 < first < len(text) else first
        yield from ((past, half) for past, half in ((False, text[:cut]), (True, text[cut:])) if half)
        first = max(first - len(text), 0)


def _break_before(text: str, start: int, end: int) -> int:
    """At a line's end, or else at a space."""
    stop = text.rfind("\n", start, end) + 1 or text.rfind(" ", start + 1, end)
    return stop if stop > start else end
