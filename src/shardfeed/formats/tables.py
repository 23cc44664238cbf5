"""Parquet, JSON, CSV and TSV tables, streamed as Arrow record batches.

It imports PyArrow, which is slow: import this module inside the function that needs it.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import json as arrow_json
from pyarrow import parquet

from shardfeed._errors import DataError, spelt
from shardfeed.formats.delimited import Delimited
from shardfeed.formats.json_documents import JsonDocument, is_json_document
from shardfeed.formats.lines import Lines, not_utf8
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
        self._is_document = not names and is_json_document(next(Lines(file, _HEAD).pieces(), b""))
        if self._is_document:
            self._read_sample(JsonDocument(file, _HEAD), bool(skip))
            return
        head = b"".join(block for _, block in itertools.islice(Lines(file, _HEAD), 2))
        if not head.strip() and not names:
            raise DataError(f"{file} is empty. Copy or write it again.")
        if not names and re.match(rb'\s*(\{|\[\s*[{\]]|.*\n\{")', head):
            self._read_sample(enumerate(head.split(b"\n"), 1), bool(skip))
        else:
            self.format = "csv"
            known = set(map(_plain, expected))
            self._csv = Delimited(
                file, head, lambda n: _plain(n) in known, names, separator, quoted
            )
            self.names, self.title_rows = self._csv.names, self._csv.rows_above

    def _read_sample(self, texts: Iterable[tuple[int, bytes]], skipping: bool) -> None:
        """Take the names, and the types that Arrow is to expect, from the first JSON records."""
        self.format = "jsonl"
        faults: list[str] = []
        records = list(self._records(itertools.islice(texts, 64), faults.append))
        if faults and not (skipping and records):
            _refuse(faults[0])
        self._sample: dict[str, set[type]] = {}
        for _, record in records:
            for key, value in record.items():
                self._sample.setdefault(key, set()).add(type(value))
        self.names = list(self._sample)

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
        if self._is_document:
            document, done = JsonDocument(self.file), 0
            texts = iter(document)
            while some := list(itertools.islice(texts, 4096)):
                advance(document.consumed - done)
                done = document.consumed
                yield self._parse_slowly(some, names)
            return
        schemas = [
            pa.schema(
                {n: _expected_type(self._sample.get(n, set()), names[n], wide) for n in names}
            )
            for wide in (False, True)  # whole numbers in the sample may be followed by fractions
        ]
        for line, block in self._blocks(advance):
            ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n"))
            lines = line + np.flatnonzero(np.diff(ends, prepend=-1) > 1)
            rows = _parse_quickly(block, schemas)
            if rows is not None and len(rows) == len(lines):
                yield {name: rows[name] for name in names}, lines
            else:  # mixed types, or a fault whose line Arrow does not tell
                yield self._parse_slowly(enumerate(block.split(b"\n"), line), names)

    def _parse_slowly(self, texts: Iterable[tuple[int, bytes]], names: Mapping[str, bool]) -> _Part:
        values: dict[str, list[Any]] = {name: [] for name in names}
        lines = []
        for line, record in self._records(texts, self._skip):
            lines.append(line)
            for name, column in values.items():
                value = record.get(name)
                if names[name] and isinstance(value, list | dict):
                    raise DataError(
                        f"{self.where(line)}: {name!r} holds {_json_text(value)[:60]}. "
                        "Write one plain value."
                    )
                column.append(value)
        return {n: _json_column(column, names[n]) for n, column in values.items()}, np.array(lines)

    def _records(
        self, texts: Iterable[tuple[int, bytes]], skip: Callable[[str], None]
    ) -> Iterator[tuple[int, dict]]:
        decoder = json.JSONDecoder(parse_float=_Decimal, parse_constant=lambda _: None)
        for line, text in texts:
            if not text.strip():
                continue
            try:
                record = decoder.decode(text.decode())
                cause = "not a JSON object"
            except UnicodeDecodeError as error:
                raise DataError(f"{self.where(line)}: {not_utf8(error)}") from None
            except (ValueError, RecursionError) as error:
                record, cause = None, f"not valid JSON ({getattr(error, 'msg', error)})"
            if isinstance(record, dict):
                yield line, record
            else:
                skip(
                    f"{self.where(line)}: {cause}: {text.decode()[:60]!r}. Write one whole object "
                    "for each record."
                )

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


class _Decimal(str):
    """A JSON number with a fraction, as it was spelt: as text, 1.50 is not 1.5."""


def _expected_type(seen: set[type], textual: bool, wide: bool) -> pa.DataType:
    """The type as which Arrow parses a JSON key whose first values had the types `seen`."""
    seen = seen - {type(None)}
    if seen == {int} and (textual or not wide):
        return pa.int64()
    if textual or not seen:
        return pa.string()
    return (
        pa.float64() if seen <= {int, _Decimal} else pa.bool_() if seen == {bool} else pa.string()
    )


def _parse_quickly(block: bytes, schemas: Iterable[pa.Schema]) -> pa.Table | None:
    """JSON lines by the first of the schemas that fits them."""
    whole = arrow_json.ReadOptions(use_threads=False, block_size=len(block) + 1)
    for schema in schemas if block.lstrip().startswith(b"{") else ():
        options = arrow_json.ParseOptions(schema, unexpected_field_behavior="ignore")
        with contextlib.suppress(pa.ArrowInvalid):
            return arrow_json.read_json(pa.py_buffer(block), whole, options)
    return None


def _json_column(values: list[Any], textual: bool) -> pa.Array:
    seen = set(map(type, values))
    kind = pa.string() if textual else _expected_type(seen, False, False)
    if kind != pa.string():
        with contextlib.suppress(OverflowError, pa.ArrowInvalid):
            return pa.array([float(v) if isinstance(v, _Decimal) else v for v in values], kind)
    texts = [v if v is None or isinstance(v, str) else _json_text(v) for v in values]
    return pa.array([None if t is None else t.encode(errors="replace") for t in texts], pa.string())


def _json_text(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_json_text, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_json_text(k)}: {_json_text(v)}' for k, v in value.items())}}}"
    return value if isinstance(value, _Decimal) else json.dumps(value, ensure_ascii=False)


def _refuse(message: str) -> None:
    raise DataError(message)


def _plain(name: str) -> str:
    return re.sub(r'[\s_"-]+', "", name.casefold())
