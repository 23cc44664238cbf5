"""The input of `prepare text`, `chat` and `pairs`: its tables, and their records in parts."""

import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shardfeed._errors import ConfigError
from shardfeed.discovery import Discovered, Inputs, discover
from shardfeed.discovery.memory import in_memory, memory_rows
from shardfeed.discovery.splits import ALL, missing_split
from shardfeed.formats.text import TextFiles
from shardfeed.prepare._container_rows import ContainerTable
from shardfeed.storage.files import File, for_each
from shardfeed.storage.paths import StorageOptions
from shardfeed.tables import SPLIT, RowSplit, Slice, Table, find_name, open_table
from shardfeed.tables.table import Row, record_of
from shardfeed.tables.text import Malformed, not_text

T = TypeVar("T")

SLICE_BYTES = 8 << 20
MISSING: Any = object()

_CONTAINER = re.compile(r".*\.mds(\.\w+)?|chunk-[-\d]+(\.\w+)?\.bin")
_NUMBERED = [f"#{number}" for number in range(1, 1000)]  # the columns of a CSV with no header


@dataclass(frozen=True)
class TextInput:
    """The tables of a run. A file of plain text is one too, of the format "text"."""

    tables: Sequence[Table]
    found: Discovered
    split: str | None
    rule: RowSplit
    lines: bool  # whether each line of plain text is a document

    @classmethod
    def open(
        cls,
        inputs: Inputs,
        split: str | None,
        storage_options: StorageOptions | None,
        out: object,
        expected: Sequence[str],
        lines: bool = False,
    ) -> "TextInput":
        """`expected` are names that a header may hold. `#2` says that there is no header."""
        names = _NUMBERED if expected[0] in _NUMBERED else None

        def opened(file: File) -> Table:
            if _CONTAINER.fullmatch(file.name):
                return ContainerTable(file, expected[0] if len(expected) == 1 else None)
            return open_table(file, expected, names=names, plain=True)

        tables: Sequence[Table]
        if in_memory(inputs):
            from shardfeed.tables.memory import MemoryTable  # imports PyArrow

            datasets, is_chosen = memory_rows(inputs, split)
            found = Discovered([], [], is_chosen, [rows.title for rows in datasets])
            tables = list(map(MemoryTable, datasets))
        else:
            found = discover(inputs, TextFiles(str(out), lines), split, storage_options)
            tables = for_each(opened, found.files)
        # The workers will say why a table has no columns at all.
        may_have_it = (table.find(SPLIT) or not table.first_names for table in tables)
        if split and not found.is_chosen and not any(may_have_it):
            raise missing_split([table.file.path for table in tables], split)
        rule = RowSplit(split, found.is_chosen)
        if split != ALL:
            _show_splits(rule, tables)
        return cls(tables, found, split, rule, lines)

    @functools.cached_property
    def slices(self) -> list[Slice]:
        def of(table: Table) -> list[Slice]:
            is_document = table.format == "text" and not self.lines
            return [Slice(table, table.file.size)] if is_document else table.slices(SLICE_BYTES)

        return [one for some in for_each(of, self.tables) for one in some]


def _show_splits(rule: RowSplit, tables: Sequence[Table]) -> None:
    """Workers judge rows apart, against the first. This also refuses most mixtures at once."""

    def values(table: Table) -> list[Any]:
        if not table.file.size:
            return []
        if not find_name(table.first_names, SPLIT):
            return [None]
        return [field(record, SPLIT) for record in table.sample([SPLIT])]

    for table, some in zip(tables, for_each(values, tables), strict=True):
        for value in some:
            rule.keeps(value, table.file)


class BadRecord(NamedTuple):
    """A record that cannot be used."""

    path: str
    unit: str  # what `number` counts: "line" or "row"
    number: int  # within its slice
    cause: str

    def __str__(self) -> str:
        return f"{self.path}, {self.unit} {self.number}: {self.cause}"


@dataclass(frozen=True)
class Records:
    """Neighbouring rows of a file, as yet unchecked."""

    path: str
    unit: str
    rows: Sequence[tuple[int, Row]]
    size: int

    def __str__(self) -> str:
        return self.path

    def selected(self, rule: RowSplit) -> "Records":
        """Without the rows of other splits."""
        rows: list[tuple[int, Row]] = []
        keys, column, keeps = None, None, True
        for number, row in self.rows:
            try:
                record = record_of(row)
            except ValueError as error:
                rows.append((number, Malformed(str(error))))
                continue
            if record.keys() != keys:  # seldom, so most input pays nothing for the rule
                keys, column = record.keys(), find_name(record, SPLIT)
                keeps = column is None and rule.without_column(self.path)
            if keeps or rule.keeps(record.get(column), self.path):
                rows.append((number, record))
        return replace(self, rows=rows)

    def convert(self, function: Callable[[dict], T]) -> tuple[list[T], list[BadRecord]]:
        """Apply `function` to each record. One for which it raises `ValueError` is bad."""
        good, bad = [], []
        for number, row in self.rows:
            try:
                good.append(function(record_of(row)))
            except ValueError as error:
                bad.append(BadRecord(self.path, self.unit, number, str(error)))
        return good, bad


@dataclass(frozen=True)
class RecordReader:
    """Reads slices as `Records` of about `part_bytes`.

    Attributes:
        columns: those to read, if a file has them. A line of plain text is given as the first.
        whole_rows: whether all of a row counts towards a part's size, or only the first column.
    """

    columns: Sequence[str]
    part_bytes: int
    whole_rows: bool = False

    def read(self, source: Slice) -> Iterator[tuple[Records, int]]:
        """Each part, and how many of the slice's bytes have been passed."""
        table, path = source.table, source.table.file.path
        rows: list[tuple[int, Row]] = []
        size = passed = 0

        def advance(count: int) -> None:
            nonlocal passed
            passed = min(passed + count, source.size)

        for numbered in table.rows([*self.columns, SPLIT], source.span, advance):
            rows.append(numbered)
            row = numbered[1]
            size += 1 + (self._size(row) if isinstance(row, dict) else _bytes(row))
            if size >= self.part_bytes:
                yield Records(path, table.unit, rows, size), passed
                rows, size = [], 0
        if rows:
            yield Records(path, table.unit, rows, size), source.size

    def _size(self, row: dict) -> int:
        return _size(row) if self.whole_rows else _bytes(field(row, self.columns[0]))


def check_column_name(column: object) -> None:
    if not (column is None or (isinstance(column, str) and column)):
        raise ConfigError(f"column must be a column's name, not {column!r}.")


def field(record: Any, name: str) -> Any:
    """A record's value for a name in any letter case, or for a path such as `data.text`."""
    if not isinstance(record, dict):
        return MISSING
    if name in record:
        return record[name]
    if (key := find_name(record, name)) is not None:
        return record[key]
    first, dot, rest = name.partition(".")
    return field(field(record, first), rest) if dot else MISSING


def as_text(value: Any, name: str) -> str:
    """Raises `ValueError` unless the value of column `name` is whole Unicode text."""
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if not isinstance(value, str):
        raise ValueError(f"{name!r} is {shown(value, 'a string')}. Fix or remove the record.")
    try:
        if not value.isascii():
            value.encode("utf-16")  # fails on half a character, as UTF-8 does, and is faster
    except UnicodeEncodeError as error:
        raise ValueError(not_text(error)) from None
    return value


def shown(value: Any, wanted: str) -> str:
    """What a value is instead of `wanted`, for a message."""
    if value is MISSING or value is None:
        return "null" if value is None else "missing"
    return f"{json.dumps(value, default=str)[:60]}, not {wanted}"


def _bytes(value: Any) -> int:
    if isinstance(value, str):
        return len(value if value.isascii() else value.encode(errors="replace"))
    return _size(value)


def _size(value: Any) -> int:
    if isinstance(value, bytes | str):
        return len(value)
    if isinstance(value, np.ndarray):
        return 4 * len(value)
    if isinstance(value, list | dict):
        return sum(map(_size, value.values() if isinstance(value, dict) else value)) + len(value)
    return 0
