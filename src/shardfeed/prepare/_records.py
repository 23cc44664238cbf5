"""Reads the records of text and chat inputs: JSON, Parquet, Arrow, CSV and plain lines.

PyArrow is imported only for the formats that need it, as each worker pays for the import.
"""

import contextlib
import io
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from shardfeed._errors import ConfigError
from shardfeed.formats.json_documents import JsonDocument
from shardfeed.formats.lines import Lines, divisible, not_utf8
from shardfeed.prepare._container_rows import container_rows
from shardfeed.storage.files import File

T = TypeVar("T")

# "json" has a record a line, "json document" is any other JSON, and a "container" is a shard of
# MDS or LitData.
InputKind = Literal["json", "json document", "parquet", "arrow", "csv", "text", "container"]
NumberedRow = tuple[int, Any]  # JSON text, or a dict

SLICE_BYTES = 8 << 20
MISSING: Any = object()

_SAMPLE_ROWS = 32


class FileSlice(NamedTuple):
    """A stretch of a file that can be read without the rest."""

    file: File
    kind: InputKind
    size: int  # in stored bytes
    span: range | None = None  # of bytes, or of Parquet's row groups; None for the whole file

    def __str__(self) -> str:
        return self.file.path


class BadRecord(NamedTuple):
    """A record that cannot be used."""

    path: str
    unit: str  # what `number` counts: "line" or "row"
    number: int
    cause: str

    def __str__(self) -> str:
        return f"{self.path}, {self.unit} {self.number}: {self.cause}"


@dataclass(frozen=True)
class Records:
    """Neighbouring records of a file, as yet unchecked."""

    path: str
    kind: InputKind
    rows: Sequence[NumberedRow]
    size: int
    malformed: Sequence[str] = ()  # messages about lines nearby that are no records

    def __str__(self) -> str:
        return self.path

    def convert(self, function: Callable[[dict], T]) -> tuple[list[T], list[BadRecord | str]]:
        """Apply `function` to each record. One for which it raises `ValueError` is bad."""
        unit = "row" if self.kind in ("parquet", "arrow", "container") else "line"
        good: list[T] = []
        bad: list[BadRecord | str] = list(self.malformed)
        for number, row in self.rows:
            try:
                good.append(function(row if isinstance(row, dict) else _parsed(row)))
            except ValueError as error:
                bad.append(BadRecord(self.path, unit, number, str(error)))
        return good, bad


def slices_of(file: File, kind: InputKind, lines: bool) -> list[FileSlice]:
    """Slices depend on the file alone, as shards may end where they do."""
    if file.size > SLICE_BYTES and kind == "parquet":
        from shardfeed.prepare._arrow_rows import row_group_spans

        if spans := row_group_spans(file, SLICE_BYTES):
            return [FileSlice(file, kind, size, span) for span, size in spans]
    by_line = kind == "json" or (kind == "text" and lines)
    if file.size > SLICE_BYTES and by_line and divisible(file):
        starts = range(0, file.size, SLICE_BYTES)
        ranges = [range(start, min(start + SLICE_BYTES, file.size)) for start in starts]
        return [FileSlice(file, kind, len(span), span) for span in ranges]
    return [FileSlice(file, kind, file.size)]


@dataclass(frozen=True)
class RecordReader:
    """Reads slices as `Records` of about `part_bytes`.

    Attributes:
        columns: those to read, if a file has them. A line of plain text is given as the first.
        measured: how many of the columns, from the first, count towards a part's size.
    """

    columns: Sequence[str]
    part_bytes: int
    measured: int = 1

    def read(self, source: FileSlice) -> Iterator[tuple[Records, int]]:
        """Each part, and how many of the slice's bytes have been passed."""
        malformed: list[str] = []
        rows: list[NumberedRow] = []
        size, path = 0, source.file.path
        for number, row, passed in self._rows(source, malformed.append):
            rows.append((number, row))
            size += 1 + (self._size(row) if isinstance(row, dict) else len(row))
            if size >= self.part_bytes:
                yield Records(path, source.kind, rows, size, malformed[:]), passed
                rows, size, malformed[:] = [], 0, []
        if rows or malformed:
            yield Records(path, source.kind, rows, size, malformed), source.size

    def sample(self, file: File, kind: InputKind) -> list[dict]:
        """The first few records that can be parsed."""
        rows = replace(self, part_bytes=0)._rows(FileSlice(file, kind, 0), lambda message: None)
        with contextlib.closing(rows):  # type: ignore[type-var]
            first = [row[:2] for row in itertools.islice(rows, _SAMPLE_ROWS)]
        return Records(file.path, kind, first, 0).convert(dict)[0]

    def _size(self, row: dict) -> int:
        return sum(_size(field(row, name)) for name in self.columns[: self.measured])

    def _rows(
        self, source: FileSlice, skip: Callable[[str], None]
    ) -> Iterator[tuple[int, Any, int]]:
        """Each record with its number, and the bytes that have been passed."""
        file, kind, size, span = source
        block = 1 << 20 if self.part_bytes else 1 << 16
        if kind == "json document":
            document = JsonDocument(file, block)
            for number, text in document:
                is_string = text.startswith(b'"')
                row = (
                    {self.columns[0]: json.loads(_loose(text), strict=False)} if is_string else text
                )
                yield number, row, document.consumed
        elif kind in ("json", "text"):
            lines, start = Lines(file, block, checked=False, span=span), span.start if span else 0
            for first, text in lines:
                passed = min(lines.consumed - start, size)
                for number, ended in enumerate(io.BytesIO(text), first):  # faster than `split`
                    if not ended.isspace():
                        line = ended[:-1]
                        yield number, line if kind == "json" else {self.columns[0]: line}, passed
        elif kind == "container":
            yield from container_rows(file, self.columns[0])
        else:
            from shardfeed.prepare._arrow_rows import table_rows

            yield from table_rows(source, self.columns, skip)


def check_column_name(column: object) -> None:
    if not (column is None or (isinstance(column, str) and column)):
        raise ConfigError(f"column must be a column's name, not {column!r}.")


def field(record: Any, name: str) -> Any:
    """A record's value for a name in any letter case, or for a path such as `data.text`."""
    if not isinstance(record, dict):
        return MISSING
    if name in record:
        return record[name]
    if (key := spelling(name, record)) is not None:
        return record[key]
    first, dot, rest = name.partition(".")
    return field(field(record, first), rest) if dot else MISSING


def spelling(wanted: str, names: Iterable[str]) -> str | None:
    """`wanted` as it is among `names`, which may differ in letter case and outer spaces."""
    names = list(names)
    alike = (name for name in names if name.strip().lower() == wanted.strip().lower())
    return wanted if wanted in names else next(alike, None)


def as_text(value: Any, name: str) -> str:
    """Raises `ValueError` unless the value of column `name` is whole Unicode text."""
    try:
        if isinstance(value, bytes):
            return value.decode()
        if isinstance(value, str):
            if not value.isascii():
                value.encode("utf-16")  # fails on half a character, as UTF-8 does, and is faster
            return value
    except UnicodeDecodeError as error:
        raise ValueError(not_utf8(error)) from None
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{value[error.start]!r} is half of a character. Fix or remove the record."
        ) from None
    raise ValueError(f"{name!r} is {shown(value, 'a string')}. Fix or remove the record.")


def shown(value: Any, wanted: str) -> str:
    """What a value is instead of `wanted`, for a message."""
    if value is MISSING or value is None:
        return "null" if value is None else "missing"
    return f"{json.dumps(value, default=str)[:60]}, not {wanted}"


def _loose(text: bytes) -> str:
    return text.decode(errors="surrogateescape")


_parse = json.JSONDecoder(strict=False).decode


def _parsed(line: bytes) -> dict:
    text = as_text(line, "")
    try:
        record = _parse(text)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise ValueError(
            f"not valid JSON ({cause}): {text[:60]!r}. Write one whole object a line."
        ) from None
    if not isinstance(record, dict):
        raise ValueError(f"not a JSON object: {text[:60]!r}. Write one whole object a line.")
    return record


def _size(value: Any) -> int:
    if isinstance(value, bytes | str):
        return len(value)
    if isinstance(value, np.ndarray):
        return 4 * len(value)
    if isinstance(value, list | dict):
        return sum(map(_size, value.values() if isinstance(value, dict) else value)) + len(value)
    return 0
