"""From the rows of a corpus to records: the columns that a task reads, checked, and each held out or not."""

import hashlib
import itertools
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from potluck.peer.data import builtin, chunking, files
from potluck.peer.data.columns import Columns, cell
from potluck.peer.data.corpus import Corpus, DataFile
from potluck.peer.data.schema import CONTINUES as CONTINUES
from potluck.peer.data.schema import DOCUMENT
from potluck.peer.data.schema import Cutting as Cutting
from potluck.peer.data.schema import Record as Record
from potluck.peer.errors import UsageError, one_line

HELD_OUT = "held-out"  # in the names of shared files
_SHARED_SOURCE = re.compile(r"-training-(\d{3})-\d+\.")  # which data set of a mixture such a file is of
# At 0, records with one prompt go together, and documents are whole. At 1, those with one prompt and first answer do,
# and documents lose their ends. At 2, each record draws its own lot. The next is for data that the last splits badly.
GRAINS = (0, 1, 2)
_SHORT_TEXT = (2**13, 2**10)  # characters up to which a file is held out whole or not at all, at 0 and above
_DEEPEST = 64  # lists and objects inside one another
_TOO_DEEP = f"a cell has lists or objects nested over {_DEEPEST} deep, the limit"
_MOST_HUB_BYTES = 2**28  # of a Hub data set among others, which is read whole


class Entry(NamedTuple):
    held_out: bool
    data: bytes  # the record's JSON
    lot: float | None = None  # that it drew together with other records
    source: int = 0  # its data set's place in a mixture


class Reader:
    """Makes a task's records of a corpus's rows, and decides which of them are held out.

    The decision depends on the data alone, so all peers agree on it. It counts the rows that it leaves out.
    """

    def __init__(self, corpus: Corpus, cutting: Cutting, grain: int = 0) -> None:
        """At a higher `grain`, less goes together into the held-out share: see GRAINS."""
        self._corpus, self._cutting = corpus, cutting
        self._schema = cutting.schema
        self._grain = grain
        self._released = bool(corpus.released_length)
        self.columns = Columns(self._schema, corpus.columns, optional=not self._released)
        self._wholes, self._openings = set[int](), set[int]()  # of the records that must not be trained on
        for path in map(Path, corpus.evaluation):
            self._keep_apart(self._shared(path))
        self.share = 0.0 if corpus.evaluation else cutting.eval_fraction  # that is held out by lot
        self.left_out, self.first_left_out, self.copies = 0, "", 0
        self.measured: list[Path] = []  # the files that are held out in its place

    def entries(self, hub_rows: Callable[[str], files.Rows]) -> Iterator[Entry]:
        """Of a corpus that is read whole. Those of one source come together."""
        corpus = self._corpus
        if corpus.kind == "shared":
            yield from (entry for path in corpus.files() for entry in self._shared(path))
            return
        listed = corpus.listed(self._cutting.eval_fraction)
        if apart := [file for file in listed if file.split != "train"]:
            self._set_aside(apart)
        shares = {file.path: self.share for file in listed if file.split == "train"} | dict.fromkeys(self.measured, 1)
        for number, source in enumerate(corpus.sources):
            if source in corpus.hub_sources:
                entries = self._bounded(self.entries_in(hub_rows(source), source), source)
            else:
                paths = [file.path for file in listed if file.source == number and file.path in shares]
                read = (self._in_file(path, shares[path], is_alone=len(listed) == 1) for path in paths)
                entries = self._without_copies(itertools.chain.from_iterable(read))
            yield from (entry._replace(source=number) for entry in entries) if corpus.weights else entries
        if self._cutting.eval_fraction < 1:  # the names are for the training data
            self.columns.check_all_seen(corpus)

    def _set_aside(self, apart: list[DataFile]) -> None:
        """Test files stay unseen if there are validation files."""
        looker, usable = Reader(self._corpus, self._cutting), []  # which counts what it leaves out for itself
        for file in apart:
            try:
                if self._keep_apart(entry for entry in looker._in_file(file.path, 1) if entry.held_out):
                    usable.append(file)
            except UsageError:
                if file.split != "test":  # many a test file has no labels
                    raise
        if usable and self.share:
            chosen = [file for file in usable if file.split == "validation"] or usable
            self.share, self.measured = 0.0, [file.path for file in chosen]

    def _keep_apart(self, entries: Iterable[Entry]) -> bool:
        """Whether there were any."""
        keys = []
        for entry in entries:
            self._openings.update(keys := self._keys(entry))
            self._wholes.add(keys[-1])
        return bool(keys)

    def _keys(self, entry: Entry) -> list[int]:
        openings = self._schema.openings_of(msgspec.json.decode(entry.data))
        return [_key(opening.encode()) for opening in openings] or [_key(entry.data)]

    def _shared(self, path: Path) -> Iterator[Entry]:
        """These have been cleaned, and a second time could change them."""
        source = int(found[1]) if (found := _SHARED_SOURCE.search(path.name)) else 0
        for _, row in files.rows_of(path, "utf-8", self.columns.suits):
            yield Entry(HELD_OUT in path.name, msgspec.json.encode(row), source=source)

    def _in_file(self, path: Path, share: float, *, is_alone: bool = False) -> Iterator[Entry]:
        corpus = self._corpus
        if corpus.sources == (builtin.DOCSTRINGS,):
            return self._of_rows(builtin.docstring_rows(path), str(corpus), share)
        if not files.format_of(path):
            return self._plain_text(path, share, is_alone=is_alone)
        rows = files.rows_of(path, corpus.encoding, self.columns.suits, quoting=corpus.quoting)
        if not (first := list(itertools.islice(rows, 1))):  # as a failed export leaves it
            raise UsageError(f"{path} has no rows: export it again, or leave it out")
        return self._of_rows(itertools.chain(first, rows), str(path), share)

    def _bounded(self, entries: Iterable[Entry], source: str) -> Iterator[Entry]:
        size = 0
        for entry in entries:
            if (size := size + len(entry.data)) > _MOST_HUB_BYTES:
                raise UsageError(
                    f"dataset: {source} is over 256 MiB, the limit for a Hub data set among others: download its files"
                )
            yield entry

    def _without_copies(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        for entry in entries:
            keys = self._keys(entry) if self._wholes and not entry.held_out else []
            if keys and (keys[-1] in self._openings or self._wholes.intersection(keys)):
                self.copies += 1
            else:
                yield entry

    def entries_in(self, rows: Iterable[tuple[str, files.Row]], source: str) -> Iterator[Entry]:
        """Of a Hub data set. One bad row far into it, which nobody can mend, must not end the run."""
        return self._without_copies(self._of_rows(rows, source, self.share, strict=False))

    def _of_rows(
        self, rows: Iterable[tuple[str, files.Row]], source: str, share: float, *, strict: bool = True
    ) -> Iterator[Entry]:
        """A row's content decides if it is held out, so copies of it, here or at another peer, are too."""
        schema = self._schema
        size = self._cutting.piece_characters
        for number, (place, row) in enumerate(rows):
            try:
                record = self.columns.picked(row, f"{source}, {place}," if number else source)
            except RecursionError:
                raise UsageError(f"{source}, {place}: {_TOO_DEEP}") from None
            try:
                if empty := next((name for name, value in record.items() if value is None), None):
                    if any(cell(value) is not None for value in row.values()):
                        self._leave_out(f"{source}, {place}: {empty} is empty")
                    continue
                record, data = self._cleaned(record, f"{source}, {place}")
            except UsageError as error:
                if strict:
                    raise
                self._leave_out(str(error))
                continue
            is_text = schema.running_text and "text" in record
            lot = None
            if not isinstance(held_out := schema.split_by(record), bool):
                if is_text and self._grain and share and len(text := record["text"]) > _SHORT_TEXT[1]:
                    yield from self._with_end_held_out([text], len(text), record, share)
                    continue
                lot = lot_of(self._subject(record, data) if held_out is None else held_out.encode())
                held_out, lot = lot < share, None if self._released else lot
            if is_text and len(data) > size:
                yield from (Entry(held_out, piece, lot) for piece in chunking.pieces([record["text"]], record, size))
            else:
                yield Entry(held_out, data, lot)

    def _subject(self, record: Record, data: bytes) -> bytes:
        """What the records that go to one side with this one have in common."""
        if self._released or self._grain == GRAINS[-1]:
            return data
        openings = list(itertools.islice(self._schema.openings_of(record), self._grain + 1))
        return openings[-1].encode() if openings else data

    def _leave_out(self, why: str) -> None:
        self.left_out, self.first_left_out = self.left_out + 1, self.first_left_out or why

    def _cleaned(self, record: Record, place: str) -> tuple[Record, bytes]:
        try:
            cleaned = self._schema.clean(record)
            if "text" in cleaned and self._schema.numbers_documents:
                cleaned = cleaned | {DOCUMENT: zlib.crc32(cleaned["text"].encode())}
            data = msgspec.json.encode(cleaned)
            if len(data) > 2 * _DEEPEST and _is_too_deep(cleaned):
                raise RecursionError
        except RecursionError:
            raise UsageError(f"{place}: {_TOO_DEEP}") from None
        except (ValueError, TypeError) as error:
            raise UsageError(f"{place}: {one_line(error)}") from None
        return cleaned, data

    def _plain_text(self, path: Path, share: float, *, is_alone: bool) -> Iterator[Entry]:
        """A short file is held out or not, like a row. Of any other, the end is."""
        encoding = self._corpus.encoding
        size = self._cutting.piece_characters
        length, number = 0, 0
        if not self._schema.running_text:
            files.refuse_binary(path)
            formats = "JSON Lines, JSON, CSV, Parquet or Arrow"
            raise UsageError(f"{path} is read as plain text, but {self.columns.needs()}, in {formats}")
        for text in files.text_of(path, encoding):
            length, number = length + len(text), zlib.crc32(text.encode(), number)
        whole: Record = {DOCUMENT: number} if self._schema.numbers_documents else {}
        if not share:
            yield from (Entry(False, piece) for piece in chunking.pieces(files.text_of(path, encoding), whole, size))
        elif length <= (size if self._released else _SHORT_TEXT[bool(self._grain)]) and not is_alone:
            text = "".join(files.text_of(path, encoding))
            lot = lot_of(msgspec.json.encode(whole | {"text": text}))
            yield from (Entry(lot < share, piece, lot) for piece in chunking.pieces([text], whole, size))
        else:
            yield from self._with_end_held_out(files.text_of(path, encoding), length, whole, share)

    def _with_end_held_out(self, text: Iterable[str], length: int, whole: Record, share: float) -> Iterator[Entry]:
        halves = chunking.halves(text, round(length * (1 - share)))
        for held_out, half in itertools.groupby(halves, key=lambda item: item[0]):
            pieces = chunking.pieces((text for _, text in half), whole, self._cutting.piece_characters, ends=held_out)
            yield from (Entry(held_out, piece) for piece in pieces)


def _is_too_deep(record: Record) -> bool:
    level: list[Any] = [record]
    for _ in range(_DEEPEST + 1):
        inside = (item for value in level for item in (value.values() if isinstance(value, dict) else value))
        if not (level := [item for item in inside if isinstance(item, list | dict)]):
            return False
    return True


def _key(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


def lot_of(data: bytes) -> float:
    """From 0 to 1."""
    return (_key(data) >> 16) / 2**48
