"""The source files in a corpus, each whole."""

import importlib.util
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from potluck import HFTrainerArguments, UsageError
from potluck.commands import Corpus, format_of, hub_rows, rows_of

MOST_BYTES = 2**23


def texts_in(dataset: list[str], column: str) -> Iterator[str | None]:
    """With \\n for each line's end. None for a file that is not text, or is too large."""
    corpus = Corpus.named_by(HFTrainerArguments(dataset=dataset))
    assert corpus is not None
    if corpus.hub:
        yield from _column_of(
            ((f"row {n}", row) for n, row in enumerate(hub_rows(str(corpus)), 1)), column, str(corpus)
        )
        return
    paths = corpus.files()
    if not any(path.suffix.lower() == ".py" or format_of(path) for path in paths):
        raise UsageError(f"dataset_name: {corpus} holds neither .py files nor JSON Lines, JSON, CSV or Parquet")
    has_source = any(path.suffix.lower() == ".py" for path in paths)
    for path in paths:
        if path.suffix.lower() == ".py":
            yield _source_in(path)
        elif format_of(path):
            rows = rows_of(path, "utf-8", lambda names: column.casefold() in map(_folded, names))
            texts = _column_of(rows, column, str(path))
            try:
                first = list(itertools.islice(texts, 1))
            except UsageError:
                if has_source:  # a project's own data and settings
                    continue
                raise
            yield from itertools.chain(first, texts)


def _folded(name: str) -> str:
    return name.strip().casefold()


def _column_of(rows: Iterable[tuple[str, dict[str, Any]]], column: str, source: str) -> Iterator[str | None]:
    for place, row in rows:
        cells = {_folded(name): value for name, value in row.items()}
        if _folded(column) not in cells:
            raise UsageError(f"{source}, {place}, has no column {column}, but {', '.join(row)[:300]}: set text_column")
        text = cells[_folded(column)]
        if isinstance(text, str) and len(text) <= MOST_BYTES and text.encode(errors="replace").decode() == text:
            yield text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        else:
            yield None


def _source_in(path: Path) -> str | None:
    """Read as Python would."""
    try:
        text = importlib.util.decode_source(path.read_bytes()) if path.stat().st_size <= MOST_BYTES else None
    except (SyntaxError, UnicodeError, LookupError):
        return None
    return None if text and "\0" in text else text
