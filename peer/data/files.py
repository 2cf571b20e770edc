"""The rows in one file.

JSON and CSV do not go through the loaders of `datasets`, which infer types and layouts: they read the text "007" as 7
and "2020-01-01" as a time, and shift a table's columns when its first row has a cell too many.
"""

import contextlib
import csv
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from potluck.peer.data.streams import table_rows
from potluck.peer.errors import UsageError, reading

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]  # each with its place in the file

MOST_ROW_CHARACTERS = 2**26
_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}
_FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}
_FORMATS[".arrow"] = "arrow"
# Some of these decode as text, and would be learnt. What the others lack is no encoding.
_NOT_TEXT = {
    rb"%PDF-\d": "a PDF document",
    rb"\{\\rtf\d": "an RTF document",
    rb"%!PS-Adobe": "a PostScript document",
    rb"PK\x03\x04": "a ZIP archive, as Word, Excel and EPUB files are",
    rb"\xd0\xcf\x11\xe0": "a Word or Excel file",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": "an image",
    rb"RIFF.{4}(WAVE|WEBP|AVI )|ID3[\x02-\x04]|OggS\0|fLaC\0|.{4}ftyp": "sound, video or an image",
    rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ|7z\xbc\xaf|Rar!\x1a|.{257}ustar": "an archive or a compressed file",
    rb"SQLite format 3\0|\x93NUMPY|PAR1\x15|\x80[\x04\x05]\x95": "a database or an array",
    rb"version https://git-lfs": "a Git LFS pointer, which git lfs pull replaces with the data",
}
_SPACE = re.compile(r"[ \t\n\r]*")


def format_of(path: Path) -> str | None:
    """None for plain text."""
    inner = Path(path.stem) if path.suffix.lower() in _COMPRESSIONS else path
    return _FORMATS.get(inner.suffix.lower())


def _opened(path: Path, mode: str, **options: str) -> Any:
    import fsspec

    return fsspec.filesystem("file").open(
        str(path), mode, compression=_COMPRESSIONS.get(path.suffix.lower()), **options
    )


def refuse_binary(path: Path) -> None:
    """By its first bytes."""
    with reading(str(path)), _opened(path, "rb") as file:
        start = file.read(512)
    if kind := next((kind for mark, kind in _NOT_TEXT.items() if re.match(mark, start, re.DOTALL)), None):
        raise UsageError(f"{path} is not text, but {kind}: save what it holds as text, or leave it out")


@contextlib.contextmanager
def _text_in(path: Path, encoding: str) -> Iterator[IO[str]]:
    refuse_binary(path)
    with reading(str(path)):
        try:
            with _opened(path, "rt", encoding=encoding) as file:
                yield file
        except UnicodeError:
            raise UsageError(f"{path} is not {encoding} text: save it as that, set encoding, or leave it out") from None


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


def _too_long(path: Path, what: str) -> UsageError:
    return UsageError(f"{path} has {what} of over {MOST_ROW_CHARACTERS:,} characters, the limit for one row")


def _lines(path: Path, encoding: str) -> Iterator[str]:
    with _text_in(path, encoding) as file:
        while line := file.readline(MOST_ROW_CHARACTERS + 1):
            if len(line) > MOST_ROW_CHARACTERS:
                raise _too_long(path, "a line")
            yield _checked(line, path, encoding).removeprefix("\ufeff")  # joined files have one mark each


def rows_of(path: Path, encoding: str, suits: Callable[[Sequence[str]], bool], *, quoting: bool = True) -> Rows:
    """`suits` says whether a table with these columns will do."""
    kind = format_of(path)
    if kind in ("parquet", "arrow"):
        return _columnar_rows(path, kind)
    return _table_rows(path, encoding, suits, quoting) if kind == "csv" else _json_rows(path, encoding)


def _columnar_rows(path: Path, kind: str) -> Rows:
    with reading(str(path)), tempfile.TemporaryDirectory() as scratch, path.open("rb") as file:
        plain = path
        # A Parquet file's suffix, such as .gzip, usually tells of the compression inside.
        if path.suffix.lower() in _COMPRESSIONS and file.read(4) != b"PAR1":
            with _opened(path, "rb") as packed, (plain := Path(scratch) / f"table.{kind}").open("wb") as unpacked:
                shutil.copyfileobj(packed, unpacked)
        yield from ((f"row {number}", row) for number, row in enumerate(table_rows(plain, kind, scratch), start=1))


def _json_rows(path: Path, encoding: str) -> Rows:
    """People name both an array and JSON Lines .json."""
    is_array = next((start for text in text_of(path, encoding) if (start := text.lstrip())), "").startswith("[")
    values = _array_items(path, encoding) if is_array else _line_items(path, encoding)
    for place, value in values:
        if not isinstance(value, dict):
            raise UsageError(f'{path}, {place}: expected an object, such as {{"text": "..."}}')
        yield place, value


def _not_json(path: Path, first_line: int, error: Exception) -> UsageError:
    line, fault = first_line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
    if isinstance(error, RecursionError):
        return UsageError(f"{path}, line {line}: its lists or objects are nested too deeply to be read")
    return UsageError(f"{path}, line {line}: neither JSON Lines nor one array of objects: {fault}")


def _array_items(path: Path, encoding: str) -> Iterator[tuple[str, Any]]:
    """One at a time: parsed whole, an array can take thirty times its size."""
    pieces = text_of(path, encoding)
    decode = json.JSONDecoder().raw_decode
    text, at, line = "", 0, 1

    def read_more() -> bool:
        """Doubles what is at hand, so that a long item is parsed only a few times."""
        nonlocal text, at, line
        if not (more := list(itertools.islice(pieces, 1 + (len(text) - at) // 2**20))):
            return False
        text, at, line = text[at:] + "".join(more), 0, line + text.count("\n", 0, at)
        return True

    def sign() -> str:
        nonlocal at
        while (at := _SPACE.match(text, at).end()) == len(text) and read_more():  # type: ignore[union-attr]
            pass
        return text[at : at + 1]

    def item() -> Any:
        nonlocal at
        while True:
            try:
                value, at = decode(text, at)
                return value
            except json.JSONDecodeError as error:
                if not (error.msg.startswith("Unterminated") or error.pos > len(text) - 16):
                    raise
                if len(text) - at > MOST_ROW_CHARACTERS:
                    raise _too_long(path, "an item") from None
                if not read_more():
                    raise

    try:
        sign()
        at += 1
        for number in itertools.count(1) if sign() != "]" else ():
            yield f"item {number}", item()
            if sign() != ",":
                break
            at += 1
            sign()
        closed = sign() == "]"
        at += closed
        if sign() or not closed:
            raise json.JSONDecodeError("Extra data" if closed else "Expecting ',' or ']'", text, at)
    except UsageError:
        raise
    except (ValueError, RecursionError) as error:
        before = 0 if isinstance(error, json.JSONDecodeError) else text.count("\n", 0, at)
        raise _not_json(path, line + before, error) from None


def _line_items(path: Path, encoding: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(_lines(path, encoding), start=1):
        if line.strip():
            try:
                yield f"line {number}", json.loads(line.rstrip())
            except (ValueError, RecursionError) as error:
                raise _not_json(path, number, error) from None


def _table_rows(path: Path, encoding: str, suits: Callable[[Sequence[str]], bool], quoting: bool) -> Rows:
    csv.field_size_limit(MOST_ROW_CHARACTERS)
    lines = _lines(path, encoding)
    quotes: Any = csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE
    above, heading = next(((count, line) for count, line in enumerate(lines) if line.strip(",; \t\n")), (0, ""))

    def names(delimiter: str) -> list[str]:
        return next(csv.reader([heading], delimiter=delimiter, skipinitialspace=True, quoting=quotes), [])

    # The delimiter is the one under which the heading has the task's columns.
    candidates = "\t,;" if ".tsv" in path.name.lower() else ",;\t"
    delimiter = max(candidates, key=lambda each: (suits(names(each)), len(names(each))))
    columns = names(delimiter)
    spaced = f"{delimiter} " in heading
    folded = [name.strip().casefold() for name in columns]
    if twice := next((name for name in folded if name and folded.count(name) > 1), None):
        raise UsageError(f"{path} has the column {twice} twice")
    rows = itertools.chain([heading], lines)
    reader = csv.reader(rows, delimiter=delimiter, skipinitialspace=spaced, strict=True, quoting=quotes)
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
        remedy += ". If no cell is quoted so, pass --quoting false" if quoting else ", and quoting must then be true"
        raise UsageError(f"{path}, line {line}: {error}. {remedy}") from None
