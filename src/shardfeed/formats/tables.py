"""Parquet, JSON, CSV and TSV tables, streamed as Arrow record batches.

It imports PyArrow, which is slow: import this module inside the function that needs it.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from shardfeed._errors import DataError, spelt
from shardfeed.formats.delimited import Delimited
from shardfeed.formats.json_documents import JsonDocument, is_json_document
from shardfeed.formats.json_records import JsonRecords, Texts
from shardfeed.formats.lines import Lines
from shardfeed.storage.files import File

LINE = "line"  # the column that `Table.read` adds: for `Table.where`

_HEAD = 1 << 16
_PARQUET_ROWS = 1 << 15

_Part = tuple[dict[str, Any], np.ndarray]  # Arrow arrays by the file's names, and rows' lines


class Column(NamedTuple):
    """A column to read: the first of `names` that the file has, in any letter case.

    "text" is a string as it stands, and "key" one without spaces around it. Values that the file
    lacks are null; empty text is "". A "value" keeps its own type, which may differ between
    batches: in CSV it is a string, and so are JSON's lists, objects and mixtures of types.
    """

    names: Sequence[str]
    kind: Literal["text", "key", "value"] = "text"
    required: bool = True


class Table:
    """A table file, whose format is told from its content.

    Args:
        expected: names that the header may hold. They tell it from title rows above it.
        names: the columns of a file that has no header. The file may lack the last ones.
        separator: by default a tab, comma, semicolon or bar, whichever the header uses.
        quoted: whether `"` encloses values. By default it does between commas and semicolons,
            and between tabs and bars only if it is used as CSV writers use it.
        skip: is told of each line that is no record, which is then passed over and no error.
    """

    def __init__(
        self,
        file: File,
        expected: Iterable[str] = (),
        *,
        names: Sequence[str] | None = None,
        separator: str | None = None,
        quoted: bool | None = None,
        skip: Callable[[str], None] | None = None,
    ) -> None:
        self.file = file
        self.title_rows = 0  # rows above a CSV's header, which are passed over
        self._skip = skip or _refuse
        self.format: Literal["parquet", "jsonl", "csv"]
        self.names: list[str]  # the file's columns; in JSON lines, the keys of the first records
        if file.name.endswith(".parquet") or (file.size >= 12 and file.read(0, 4) == b"PAR1"):
            self.format = "parquet"
            with open_parquet(self.file) as stored:
                self.names = stored.schema_arrow.names
            return
        if not names and is_json_document(next(Lines(file, _HEAD).pieces(), b"")):
            self._open_json(JsonDocument(file, _HEAD), skip)
            return
        head = b"".join(block for _, block in itertools.islice(Lines(file, _HEAD), 2))
        if not head.strip() and not names:
            raise DataError(f"{file} is empty. Copy or write it again.")
        if not names and re.match(rb'\s*(\{|\[\s*[{\]]|.*\n\{")', head):
            self._open_json(enumerate(head.split(b"\n"), 1), skip)
        else:
            self.format = "csv"
            known = set(map(_plain, expected))
            self._csv = Delimited(
                file, head, lambda n: _plain(n) in known, names, separator, quoted
            )
            self.names, self.title_rows = self._csv.names, self._csv.rows_above

    def _open_json(self, first: Texts, skip: Callable[[str], None] | None) -> None:
        self.format = "jsonl"
        self._json = JsonRecords(self.file, first, skip)
        self.names = self._json.names

    def find(self, *names: str) -> str | None:
        """The file's spelling of the first of `names` that it has."""
        for name in names:
            alike = [own for own in self.names if own == name]
            alike = alike or [own for own in self.names if _plain(own) == _plain(name)]
            if len(alike) > 1:
                raise DataError(f"{self.file} has {len(alike)} columns {name!r}. Keep only one.")
            if alike:
                return alike[0]
        return None

    def where(self, line: int) -> str:
        """A value of the column `LINE` as a place, for messages."""
        return f"{self.file}, {'row' if self.format == 'parquet' else 'line'} {line}"

    def read(
        self, columns: Mapping[str, Column], advance: Callable[[int], None] = lambda done: None
    ) -> Iterator[pa.RecordBatch]:
        """Batches of a few MiB, none empty, with the keys of `columns` and `LINE` as names.

        `advance` is told of the file's bytes as they are passed.
        """
        found = {key: self._source(column) for key, column in columns.items()}
        names = [*dict.fromkeys(name for name in found.values() if name is not None)]
        textual = {found[key] for key, column in columns.items() if column.kind != "value"}
        if self.format == "jsonl":
            parts = self._read_json({name: name in textual for name in names}, advance)
        else:
            parts = (self._read_csv if self.format == "csv" else self._read_parquet)(names, advance)
        for arrays, lines in parts:
            if len(lines):
                values = {
                    key: self._converted(arrays, name, columns[key].kind, len(lines))
                    for key, name in found.items()
                }
                yield pa.RecordBatch.from_pydict({**values, LINE: pa.array(lines, pa.int64())})

    def _source(self, column: Column) -> str | None:
        name = self.find(*column.names)
        if name is None and column.required:
            raise DataError(
                f"{self.file} has no column {' or '.join(map(repr, column.names))}. Its columns "
                f"are {spelt(self.names)}. Rename one, or add a header."
            )
        if name is None and self.format == "jsonl":
            return column.names[0]  # later records may have it
        return name

    def _read_parquet(self, names: list[str], advance: Callable[[int], None]) -> Iterator[_Part]:
        with open_parquet(self.file) as stored:
            done, total, size = 0, stored.metadata.num_rows, self.file.size
            for batch in stored.iter_batches(_PARQUET_ROWS, columns=names, use_threads=False):
                start, done = done, done + len(batch)
                advance(size * done // max(total, 1) - size * start // max(total, 1))
                yield {name: batch[name] for name in names}, np.arange(start, done) + 1

    def _blocks(self, advance: Callable[[int], None]) -> Iterator[tuple[int, bytes]]:
        lines, done = Lines(self.file), 0
        for block in lines:
            advance(lines.consumed - done)
            done = lines.consumed
            yield block

    def _read_csv(self, names: list[str], advance: Callable[[int], None]) -> Iterator[_Part]:
        for rows, lines in self._csv.read(self._blocks(advance), self._skip):
            yield {name: rows.column(self.names.index(name)) for name in names}, lines

    def _read_json(
        self, names: Mapping[str, bool], advance: Callable[[int], None]
    ) -> Iterator[_Part]:
        """`names` tells for each key whether it is wanted as text."""
        if not self._json.is_document:
            for line, block in self._blocks(advance):
                yield self._json.parse_lines(block, line, names)
            return
        document, done = JsonDocument(self.file), 0
        texts = iter(document)
        while some := list(itertools.islice(texts, 4096)):
            advance(document.consumed - done)
            done = document.consumed
            yield self._json.parse(some, names)

    def _converted(
        self, arrays: Mapping[str, Any], name: str | None, kind: str, count: int
    ) -> pa.Array:
        if name is None:
            return pa.nulls(count, pa.string())
        values = arrays[name]
        if isinstance(values, pa.ChunkedArray):
            values = values.combine_chunks()
        if kind == "value":
            return values
        try:
            values = values.cast(pa.string())
            values.validate(full=True)
        except pa.ArrowException as error:
            raise DataError(
                f"{self.file}: column {name!r} holds {values.type}, which cannot be read as "
                "UTF-8 text. Write it again."
            ) from error
        return pc.utf8_trim_whitespace(values) if kind == "key" else values


@contextlib.contextmanager
def open_parquet(file: File) -> Iterator[parquet.ParquetFile]:
    """Whatever goes wrong in reading it is a `DataError`."""
    try:
        with file.open(1 << 16) as stream:
            yield parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise DataError(
            f"{file} is not a whole Parquet file ({str(error).strip()}). Copy or write it again."
        ) from error


def _refuse(message: str) -> None:
    raise DataError(message)


def _plain(name: str) -> str:
    return re.sub(r'[\s_"-]+', "", name.casefold())
