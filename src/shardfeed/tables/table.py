"""What every table offers, whatever its format, and tables with a row on each line."""

import contextlib
import functools
import itertools
import json
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from shardfeed._errors import DataError, spelt
from shardfeed._lazy import pa, pc
from shardfeed.storage.files import File
from shardfeed.tables import text
from shardfeed.tables.text import Advance, Fault, Malformed, ignore

LINE = "line"  # the column that `Table.read` adds, for `Table.where`

Skip = Callable[[str], None]  # is told of each line that is no record; else that is an error
Row = dict | str | Malformed  # a record, or its JSON text
Rows = Generator[tuple[int, Row], None, None]
Arrays = Iterator[tuple[Mapping[str, Any], np.ndarray]]  # by the file's names, with rows' numbers

_SAMPLE = 64  # rows
_decode = json.JSONDecoder(strict=False).decode


class Column(NamedTuple):
    """A column to read: the first of `names` that the file has, as `find_name` compares them.

    "text" is a string as it stands, and "key" one without spaces around it. Values that the file
    lacks are null; empty text is "". A "value" keeps its own type, which may differ between
    batches: in CSV it is a string, and so are JSON's objects and mixtures of types.
    """

    names: Sequence[str]
    kind: Literal["text", "key", "value"] = "text"
    required: bool = True


class Slice(NamedTuple):
    """A stretch of a table that can be read without the rest."""

    table: "Table"
    size: int  # in stored bytes
    span: range | None = None  # in units of the table's choice; None for all of it

    def __str__(self) -> str:
        return self.table.file.path


class Table(ABC):
    """Numbered rows with named columns. A table holds nothing open, and can be pickled.

    A format implements `first_names` and `rows`, and `_arrays` if it can be `read`.
    """

    format: str
    unit = "line"  # what rows' numbers count
    typed = True  # False where every value is text
    title_rows = 0  # rows above the header that are shaped like data

    def __init__(self, file: File) -> None:
        self.file = file

    @property
    @abstractmethod
    def first_names(self) -> list[str]:
        """The columns that the start of the file shows."""

    @property
    def names(self) -> list[str]:
        """All columns. For JSON, the first use reads the whole file."""
        return self.first_names

    @abstractmethod
    def rows(
        self, columns: Sequence[str] | None, span: range | None = None, advance: Advance = ignore
    ) -> Rows:
        """The rows of a slice, unchecked. `record_of` makes a record of each.

        Args:
            columns: those that are wanted, or None for all. A row may have others, and lack
                some. A bare string, such as a line of plain text, is given as the first.
            span: that of a `Slice`. To get a row's number in the file, add `rows_before(span)`.
        """

    def slices(self, size: int) -> list[Slice]:
        """Slices of about `size` bytes where the format allows. They depend on the file alone."""
        return [Slice(self, self.file.size)]

    def rows_before(self, span: range | None) -> int:
        return 0

    def where(self, number: int) -> str:
        """A row's place, for messages."""
        return f"{self.file}, {self.unit} {number}"

    def find(self, *names: str) -> str | None:
        """The file's spelling of the first of `names` that it has."""
        for name in names:
            own = self.first_names if name in self.first_names else self.names
            alike = [one for one in own if one == name]
            alike = alike or [one for one in own if _plain(one) == _plain(name)]
            if len(alike) > 1:
                raise DataError(f"{self.file} has {len(alike)} columns {name!r}. Keep only one.")
            if alike:
                return alike[0]
        return None

    def found(self, columns: Sequence[str] | None) -> list[str]:
        """The file's spellings of those `columns` that it has, or of those that hold them."""
        wanted = self.names if columns is None else columns
        found = (self.find(name, name.partition(".")[0]) for name in wanted)
        return [*dict.fromkeys(name for name in found if name is not None)]

    def records(
        self,
        columns: Sequence[str] | None = None,
        advance: Advance = ignore,
        skip: Skip | None = None,
    ) -> Iterator[tuple[int, dict]]:
        """Each row's number and its values, with nested ones as they were written."""
        for number, row in self.rows(columns, advance=advance):
            if isinstance(row, str):
                text.encoded(row, self.file, number)
            try:
                record = record_of(row)
            except ValueError as error:
                self._report(skip, number, str(error))
            else:
                yield number, record

    def sample(self, columns: Sequence[str] | None = None) -> list[dict]:
        """The records among the first few rows."""
        with contextlib.closing(self.rows(columns)) as rows:
            return list(valid_records(itertools.islice(rows, _SAMPLE)))

    def read(
        self, columns: Mapping[str, Column], advance: Advance = ignore, skip: Skip | None = None
    ) -> Iterator["pa.RecordBatch"]:
        """Batches of a few MiB, none empty, with the keys of `columns` and `LINE` as names."""
        found = {key: self.find(*column.names) for key, column in columns.items()}
        for key, column in columns.items():
            if found[key] is None and column.required:
                raise DataError(
                    f"{self.file} has no column {' or '.join(map(repr, column.names))}. Its "
                    f"columns are {spelt(self.names)}. Rename one, or add a header."
                )
        textual = {found[key] for key, column in columns.items() if column.kind != "value"}
        names = {name: name in textual for name in found.values() if name is not None}
        for arrays, numbers in self._arrays(names, advance, functools.partial(self._report, skip)):
            if count := len(numbers):
                values = {
                    key: pa.nulls(count, pa.string())
                    if name is None
                    else self._converted(arrays[name], name, columns[key].kind)
                    for key, name in found.items()
                }
                yield pa.RecordBatch.from_pydict({**values, LINE: pa.array(numbers, pa.int64())})

    def _arrays(self, names: Mapping[str, bool], advance: Advance, fault: Fault) -> Arrays:
        """`names` are the columns to read, each with whether it is wanted as text."""
        raise NotImplementedError

    def _report(self, skip: Skip | None, number: int, cause: str) -> None:
        if skip is None:
            raise DataError(f"{self.where(number)}: {cause}")
        skip(f"{self.where(number)}: {cause}")

    def _converted(self, values: Any, name: str, kind: str) -> "pa.Array":
        if isinstance(values, pa.ChunkedArray):
            values = values.combine_chunks()
        if kind == "value":
            return values
        try:
            values = values.cast(pa.string())
            values.validate(full=True)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise DataError(
                f"{self.file}: column {name!r} holds {values.type}, which cannot be read as "
                "UTF-8 text. Write it again."
            ) from error
        return pc.utf8_trim_whitespace(values) if kind == "key" else values


class LineTable(Table):
    """Its spans are ranges of bytes, and the lines of each are numbered from 1."""

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._counted = 0, 0  # an offset, and how many lines begin before it

    def slices(self, size: int) -> list[Slice]:
        end = self.file.size
        if end <= size or not text.is_divisible(self.file):
            return super().slices(size)
        spans = (range(start, min(start + size, end)) for start in range(0, end, size))
        return [Slice(self, len(span), span) for span in spans]

    def rows_before(self, span: range | None) -> int:
        start = span.start if span else 0
        offset, lines = self._counted if self._counted[0] <= start else (0, 0)
        if offset < start:
            lines += text.count_lines(self.file, range(offset, start))
        self._counted = start, lines
        return lines


class PlainText(LineTable):
    """Text with no columns. Each line that is not blank is a row."""

    format = "text"

    @property
    def first_names(self) -> list[str]:
        return []

    def rows(
        self, columns: Sequence[str] | None, span: range | None = None, advance: Advance = ignore
    ) -> Rows:
        name = columns[0] if columns else "text"
        for number, line in text.numbered_lines(self.file, span, advance):
            yield number, {name: line} if isinstance(line, str) else line


def record_of(row: Row, decode: Any = _decode) -> dict:
    """Raises `ValueError` for a row that is no record."""
    if isinstance(row, dict):
        return row
    if isinstance(row, Malformed):
        raise ValueError(row.cause)
    try:
        record, cause = decode(row), "not a JSON object"
    except (ValueError, RecursionError) as error:
        record, cause = None, f"not valid JSON ({getattr(error, 'msg', error)})"
    if not isinstance(record, dict):
        raise ValueError(f"{cause}: {row[:60]!r}. Write one whole object for each record.")
    return record


def valid_records(rows: Iterable[tuple[int, Row]]) -> Iterator[dict]:
    """For a look at the data. Whoever reads it later reports the rows that are no records."""
    for _, row in rows:
        with contextlib.suppress(ValueError):
            yield record_of(row)


def find_name(names: Iterable[str], *wanted: str) -> str | None:
    """The first of `wanted` as it is spelt among `names`: "Segment ID" is "segment_id"."""
    names = list(names)
    for one in wanted:
        if one in names:
            return one
        plain = _plain(one)
        for name in names:
            if _plain(name) == plain:
                return name
    return None


def plain_spelling(value: str) -> str:
    """A value to group by, without the differences of spelling that do not matter."""
    return unicodedata.normalize("NFKC", value).casefold().replace("_", "-").rstrip(".")


@functools.lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    return re.sub(r'[\s_"-]+', "", name.casefold())
