"""Finding a task's columns in a row."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from potluck.peer.config.arguments import column_pair
from potluck.peer.data.files import Row
from potluck.peer.data.schema import Record, Schema
from potluck.peer.errors import UsageError

_NONE = "none"  # as in system=none, for an optional column that is not to be read


class Columns:
    """A task's layouts, under the names that the user has given for its columns."""

    def __init__(self, schema: Schema, pairs: Sequence[str], *, optional: bool) -> None:
        self._task = schema.name
        self._mapping = dict(map(column_pair, pairs))
        self._layouts = (schema.columns, *schema.other_columns)
        self._optional = schema.optional_columns if optional else ()
        known = list(dict.fromkeys(itertools.chain(*self._layouts, self._optional)))
        if unknown := self._mapping.keys() - set(known):
            raise UsageError(f"columns: {schema.name} has no column {min(unknown)}, but {', '.join(known)}")
        if not schema.mixes_layouts:
            named = self._mapping.keys() & set(itertools.chain(*self._layouts))
            self._layouts = tuple(each for each in self._layouts if named <= set(each)) or self._layouts
        self._unseen = {name for name in self._mapping.keys() & set(self._optional) if self._sources(name) != [_NONE]}
        self._found: tuple[tuple[str, ...], list[tuple[str, ...]], list[str]] | None = None

    def _layouts_in(self, names: Iterable[str]) -> list[tuple[str, ...]]:
        present = {name.strip().casefold() for name in names}
        return [layout for layout in self._layouts if present.issuperset(self._sources(*layout))]

    def _sources(self, *columns: str) -> list[str]:
        return [source.casefold() for column in columns for source in self._mapping.get(column, [column])]

    def suits(self, names: Sequence[str]) -> bool:
        return bool(self._layouts_in(names))

    def needs(self) -> str:
        layouts = [layout for layout in self._layouts if not any(set(other) < set(layout) for other in self._layouts)]
        return f"{self._task} needs {', or '.join(' and '.join(self._sources(*each)) for each in layouts)}"

    def picked(self, row: Row, place: str) -> Record:
        """By the first layout that the row fills. If it fills none, an empty column is None."""
        if not (self._found and self._found[0] == tuple(row)):  # most rows have the columns of the one before
            self._found = (tuple(row), *self._find(row, place))
        _, layouts, optional = self._found
        cells = {name.strip().casefold(): value for name, value in row.items()}
        for layout in layouts:
            if None not in (record := {column: self._joined(column, cells) for column in layout}).values():
                break
        return record | {name: value for name in optional if (value := self._joined(name, cells)) is not None}

    def _find(self, row: Row, place: str) -> tuple[list[tuple[str, ...]], list[str]]:
        names = [name.strip().casefold() for name in row]
        if not (layouts := self._layouts_in(row)):
            theirs = ", ".join(row)[:300] or "none"
            layout = max(self._layouts, key=lambda each: (len(set(self._sources(*each)) & set(names)), len(each) == 2))
            lacking = next(column for column in layout if not set(self._sources(column)) <= set(names))
            remedy = f"name yours as in --columns {lacking}=YOUR_COLUMN"
            raise UsageError(f"{place} has the columns {theirs}, but {self.needs()}: {remedy}")
        optional = [name for name in self._optional if set(names) >= set(self._sources(name))]
        if twice := next((name for name in self._sources(*layouts[0], *optional) if names.count(name) > 1), None):
            raise UsageError(f"{place} has the column {twice} twice")
        self._unseen -= {*optional, *itertools.chain(*layouts)}
        return layouts, optional

    def check_all_seen(self, corpus: object) -> None:
        """Once the rows are read. Any one of them may lack an optional column, so a mistyped name shows only now."""
        if self._unseen:
            theirs = "+".join(self._mapping[min(self._unseen)])
            raise UsageError(f"columns: no row of {corpus} has the column {theirs}")

    def _joined(self, column: str, cells: Row) -> Any:
        values = [value for source in self._sources(column) if (value := cell(cells[source])) is not None]
        return "\n\n".join(map(str, values)) if len(values) > 1 else next(iter(values), None)


def cell(value: Any) -> Any:
    """None if it is empty. A number becomes text, as it would be in a table."""
    if isinstance(value, str):
        return value if value and not value.isspace() else None
    if value is None or isinstance(value, list | dict | bytes):
        return value or None
    if isinstance(value, float):
        return None if math.isnan(value) else str(int(value) if value.is_integer() else value)
    return str(value)
