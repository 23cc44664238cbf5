"""The rows of Parquet, Arrow and CSV files, as dicts."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardfeed._errors import DataError
from shardfeed.formats.tables import LINE, Column, Table, open_parquet
from shardfeed.prepare._records import FileSlice, InputKind, spelling
from shardfeed.storage.files import File, refuse_lfs_pointer

_BATCH_ROWS = 128  # few, as rows may be whole books
_END = b"\xff\xff\xff\xff\0\0\0\0"  # of an Arrow stream
_NUMBERED = [f"#{number}" for number in range(1, 1000)]  # the columns of a CSV with no header


def column_names(file: File, kind: InputKind) -> list[str]:
    """Of a Parquet or an Arrow file."""
    if kind == "parquet":
        with open_parquet(file) as stored:
            return stored.schema_arrow.names
    with _open_arrow(file) as (schema, _, _):
        return schema.names


def open_csv(file: File, expected: Sequence[str], skip: Callable[[str], None]) -> Table:
    """`expected` are names that the header may hold, that of the text first."""
    return Table(file, expected, names=_NUMBERED if is_numbered(expected[0]) else None, skip=skip)


def is_numbered(column: str) -> bool:
    """Whether a column is named by its place, as `#1` is, which says that there is no header."""
    return re.fullmatch("#[1-9][0-9]*", column) is not None


def row_group_spans(file: File, size: int) -> list[tuple[range, int]]:
    """Runs of row groups that hold `size` stored bytes or more, and their bytes."""
    with open_parquet(file) as stored:
        metadata = stored.metadata
    spans, start, held = [], 0, 0
    for number in range(metadata.num_row_groups):
        held += file.size * metadata.row_group(number).num_rows // max(metadata.num_rows, 1)
        if held >= size or number + 1 == metadata.num_row_groups:
            spans.append((range(start, number + 1), held))
            start, held = number + 1, 0
    return spans


def table_rows(
    source: FileSlice, columns: Sequence[str], skip: Callable[[str], None]
) -> Iterator[tuple[int, dict, int]]:
    """Each row with its number, and the bytes passed. Text in the first column is left as bytes."""
    if source.kind == "csv":
        batches = _csv_batches(source.file, columns, skip)
    else:
        batches = (_parquet_batches if source.kind == "parquet" else _arrow_batches)(
            source, columns
        )
    for batch, numbers, passed in batches:
        is_kept = spelling(columns[0], columns[1:]) is not None  # and so must stay a string
        first = None if is_kept else spelling(columns[0], batch.schema.names)
        try:
            values = {n: _values(batch[n], as_bytes=n == first) for n in batch.schema.names}
        except ValueError as error:
            raise DataError(
                f"{source.file}: a value from row {numbers[0]} on cannot be read ({error}). "
                "Write the file again."
            ) from error
        for place, number in enumerate(numbers):
            yield number, {name: column[place] for name, column in values.items()}, passed


_Batches = Iterator[tuple[pa.RecordBatch, Sequence[int], int]]


def _csv_batches(file: File, columns: Sequence[str], skip: Callable[[str], None]) -> _Batches:
    table = open_csv(file, columns, skip)
    passed: list[int] = []
    names = [name for name in dict.fromkeys(columns) if table.find(name) is not None]
    keys = {str(place): Column([name]) for place, name in enumerate(names)}  # one may be `LINE`
    for batch in table.read(keys, passed.append):
        values = pa.record_batch([batch[key] for key in keys], names)
        yield values, batch[LINE].to_pylist(), sum(passed)


def _parquet_batches(source: FileSlice, columns: Sequence[str]) -> _Batches:
    with open_parquet(source.file) as stored:
        metadata, names = (
            stored.metadata,
            _stored_names(source.file, columns, stored.schema_arrow.names),
        )
        groups = source.span or range(metadata.num_row_groups)
        before = sum(metadata.row_group(number).num_rows for number in range(groups.start))
        total = max(sum(metadata.row_group(number).num_rows for number in groups), 1)
        done = 0
        for batch in stored.iter_batches(_BATCH_ROWS, list(groups), names, use_threads=False):
            first, done = before + done + 1, done + len(batch)
            if len(batch):
                yield batch, range(first, first + len(batch)), source.size * done // total


def _arrow_batches(source: FileSlice, columns: Sequence[str]) -> _Batches:
    with _open_arrow(source.file) as (schema, batches, tell):
        names, first = _stored_names(source.file, columns, schema.names), 1
        for whole in batches:
            whole.validate()
            for start in range(0, len(whole), _BATCH_ROWS):
                batch = whole.slice(start, _BATCH_ROWS)
                yield batch.select(names), range(first, first + len(batch)), tell()
                first += len(batch)


@contextlib.contextmanager
def _open_arrow(file: File) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch], Callable]]:
    """An IPC stream or file: its schema, its batches, and what tells the bytes that are read."""
    head = file.read(0, min(file.size, 32))
    refuse_lfs_pointer(file, head)
    try:
        with file.open(1 << 16) as stream:
            if head.startswith(b"ARROW1"):
                reader = pa.ipc.open_file(stream)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = reader = pa.ipc.open_stream(stream)
                # A stream that is cut between two batches would otherwise pass for whole.
                if head.startswith(_END[:4]) and file.read(file.size - 8, 8) != _END:
                    raise OSError("its end mark is missing")
            yield reader.schema, iter(batches), stream.tell
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise DataError(
            f"{file} is not a whole Arrow file ({str(error).strip()}). Copy or write it again."
        ) from error


def _stored_names(file: File, columns: Sequence[str], names: Sequence[str]) -> list[str]:
    """The top-level columns that hold `columns`."""
    found = (spelling(one, names) or spelling(one.partition(".")[0], names) for one in columns)
    stored = [*dict.fromkeys(filter(None, found))]
    if repeated := [name for name in stored if names.count(name) > 1]:
        raise DataError(f"{file} has several columns {repeated[0]!r}. Keep only one.")
    return stored


def _values(column: pa.Array, as_bytes: bool) -> list[Any]:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    kind = column.type
    if as_bytes and str(kind) in ("string", "large_string", "string_view"):
        return column.cast(pa.large_binary()).to_pylist()  # bad UTF-8 is then one bad record
    if _is_list(kind) and pa.types.is_integer(kind.value_type):
        flat = column.flatten()
        if not column.null_count and not flat.null_count:
            return np.split(flat.to_numpy(), np.cumsum(column.value_lengths().to_numpy())[:-1])
    values = column.to_pylist()
    return (
        [_as_written(value, kind) for value in values]
        if kind.num_fields or _is_json(kind)
        else values
    )


def _as_written(value: Any, kind: pa.DataType) -> Any:
    """A nested value as it was in JSON: a struct has the keys of all rows, and null for others'."""
    if value is None:
        return None
    if _is_json(kind):
        return json.loads(value)
    if _is_list(kind):
        return [_as_written(item, kind.value_type) for item in value]
    if pa.types.is_struct(kind):
        return {k: _as_written(v, kind.field(k).type) for k, v in value.items() if v is not None}
    return dict(value) if pa.types.is_map(kind) else value


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and (
        not pa.types.is_map(kind)
    )


def _is_json(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"
