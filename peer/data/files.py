"""The rows in one file.

JSON and CSV do not go through the loaders of `datasets`, which infer types and layouts: they read the text "007" as 7
and "2020-01-01" as a time, and shift a table's columns when its first row has a cell too many.
"""

import contextlib
import csv
import itertools
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from potluck.peer.data.streams import parquet_rows
from potluck.peer.errors import UsageError, reading

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]  # each with its place in the file

MOST_ROW_CHARACTERS = 2**26
_MOST_ARRAY_CHARACTERS = 2**28  # a JSON array is parsed whole
_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}
_FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}


def format_of(path: Path) -> str | None:
    """None for plain text."""
    inner = Path(path.stem) if path.suffix.lower() in _COMPRESSIONS else path
    return _FORMATS.get(inner.suffix.lower())


def _opened(path: Path, mode: str, **options: str) -> Any:
    import fsspec

    return fsspec.filesystem("file").open(
        str(path), mode, compression=_COMPRESSIONS.get(path.suffix.lower()), **options
    )


@contextlib.contextmanager
def _text_in(path: Path, encoding: str) -> Iterator[IO[str]]:
    with reading(str(path)):
        try:
            with _opened(path, "rt", encoding=encoding) as file:
                yield file
        except UnicodeError:
            raise UsageError(f"{path} is not {encoding} text: save it as that, or set encoding") from None


def _checked(text: str, path: Path, encoding: str) -> str:
    if "\0" in text:
        raise UsageError(f"{path} has NUL characters, so it is not {encoding} text: set encoding, or leave it out")
    return text


def text_of(path: Path, encoding: str) -> Iterator[str]:
    """In pieces of any length."""
    with _text_in(path, encoding) as file:
        yield _checked(file.read(1).removeprefix("\ufeff"), path, encoding)
        while text := file.read(2**20):
            yield _checked(text, path, encoding)


def _lines(path: Path, encoding: str, most: int = MOST_ROW_CHARACTERS) -> Iterator[str]:
    with _text_in(path, encoding) as file:
        while line := file.readline(most + 1):
            if len(line) > most:
                raise UsageError(f"{path} has a line of over {most:,} characters, the limit for one row")
            yield _checked(line, path, encoding).removeprefix("\ufeff")  # joined files have one mark each


def rows_of(path: Path, encoding: str, suits: Callable[[Sequence[str]], bool]) -> Rows:
    """`suits` says whether a table with these columns will do."""
    kind = format_of(path)
    if kind == "parquet":
        return _parquet_rows(path)
    return _table_rows(path, encoding, suits) if kind == "csv" else _json_rows(path, encoding)


def _parquet_rows(path: Path) -> Rows:
    with reading(str(path)), tempfile.TemporaryDirectory() as scratch, path.open("rb") as file:
        plain = path
        if file.read(4) != b"PAR1":  # a suffix such as .gzip usually tells of the compression inside
            with _opened(path, "rb") as packed, (plain := Path(scratch) / "table.parquet").open("wb") as unpacked:
                shutil.copyfileobj(packed, unpacked)
        yield from ((f"row {number}", row) for number, row in enumerate(parquet_rows(plain, scratch), start=1))


def _json_rows(path: Path, encoding: str) -> Rows:
    """People name both an array and JSON Lines .json."""
    is_array = next((start for text in text_of(path, encoding) if (start := text.lstrip())), "").startswith("[")
    values = _array_items(path, encoding) if is_array else _line_items(path, encoding)
    for place, value in values:
        if not isinstance(value, dict):
            raise UsageError(f'{path}, {place}: expected an object, such as {{"text": "..."}}')
        yield place, value


def _parsed(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line, fault = first_line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        raise UsageError(f"{path}, line {line}: neither JSON Lines nor one array of objects: {fault}") from None


def _array_items(path: Path, encoding: str) -> Iterator[tuple[str, Any]]:
    pieces, size = [], 0
    for piece in text_of(path, encoding):
        pieces.append(piece)
        if (size := size + len(piece)) > _MOST_ARRAY_CHARACTERS:
            raise UsageError(f"{path} is over 256 MiB, the limit for a JSON array: save it as JSON Lines")
    return ((f"item {number}", item) for number, item in enumerate(_parsed("".join(pieces), path, 1), start=1))


def _line_items(path: Path, encoding: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(_lines(path, encoding), start=1):
        if line.strip():
            yield f"line {number}", _parsed(line.rstrip(), path, number)


def _table_rows(path: Path, encoding: str, suits: Callable[[Sequence[str]], bool]) -> Rows:
    csv.field_size_limit(MOST_ROW_CHARACTERS)
    lines = _lines(path, encoding)
    above, heading = next(((count, line) for count, line in enumerate(lines) if line.strip(",; \t\n")), (0, ""))

    def names(delimiter: str) -> list[str]:
        return next(csv.reader([heading], delimiter=delimiter, skipinitialspace=True), [])

    # The delimiter is the one under which the heading has the task's columns.
    candidates = "\t,;" if ".tsv" in path.name.lower() else ",;\t"
    delimiter = max(candidates, key=lambda each: (suits(names(each)), len(names(each))))
    columns, spaced = names(delimiter), f"{delimiter} " in heading
    folded = [name.strip().casefold() for name in columns]
    if twice := next((name for name in folded if name and folded.count(name) > 1), None):
        raise UsageError(f"{path} has the column {twice} twice")
    reader = csv.reader(itertools.chain([heading], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = above + 1
    try:
        for number, cells in enumerate(reader):
            if number and any(map(str.strip, cells)):
                if any(folded[len(cells) :]) or any(map(str.strip, cells[len(columns) :])):
                    raise csv.Error(f"it has {len(cells)} cells where the heading has {len(columns)}")
                if delimiter == "\t" and any(0 < c.count("\t") == c.count("\n") * (len(columns) - 1) for c in cells):
                    raise csv.Error('it opens a " that a later row closes')  # many such files are written unquoted
                yield f"line {line}", dict(zip(columns, cells, strict=False))
            line = above + reader.line_num + 1
    except csv.Error as error:
        remedy = 'A cell that holds a delimiter or a " goes in quotes, with each " doubled'
        raise UsageError(f"{path}, line {line}: {error}. {remedy}") from None
