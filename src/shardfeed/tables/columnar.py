"""Parquet files, and Arrow's IPC files and streams."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from shardfeed._errors import DataError
from shardfeed.storage.files import File, refuse_lfs_pointer
from shardfeed.tables.table import Arrays, Rows, Slice, Table
from shardfeed.tables.text import Advance, Fault, ignore, suffix_of

Batch = TypeVar("Batch", pa.RecordBatch, pa.Table)

BATCH_ROWS = 1 << 15
RECORD_ROWS = 128  # few, as rows may be whole books

_STREAM_END = b"\xff\xff\xff\xff\0\0\0\0"


class ColumnarTable(Table):
    """The spans of a Parquet file are ranges of its row groups."""

    unit = "row"

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._head = file.read(0, min(file.size, 32))
        refuse_lfs_pointer(file, self._head)
        is_arrow = self._head.startswith((b"ARROW1", _STREAM_END[:4]))
        is_parquet = self._head.startswith(b"PAR1") or suffix_of(file.name) == ".parquet"
        self.format = "parquet" if is_parquet and not is_arrow else "arrow"
        with self._opened() as (reader, _):
            self.schema: pa.Schema = getattr(reader, "schema_arrow", None) or reader.schema
            self._names: list[str] = self.schema.names
            groups = range(reader.num_row_groups if self.format == "parquet" else 0)
            self._group_rows = [reader.metadata.row_group(number).num_rows for number in groups]

    @property
    def first_names(self) -> list[str]:
        return self._names

    def slices(self, size: int) -> list[Slice]:
        if self.file.size <= size or not self._group_rows:
            return super().slices(size)
        slices, start, held, total = [], 0, 0, max(sum(self._group_rows), 1)
        for end, rows in enumerate(self._group_rows, 1):
            held += self.file.size * rows // total
            if held >= size or end == len(self._group_rows):
                slices.append(Slice(self, held, range(start, end)))
                start, held = end, 0
        return slices

    def rows_before(self, span: range | None) -> int:
        return sum(self._group_rows[: span.start if span else 0])

    def rows(
        self, columns: Sequence[str] | None, span: range | None = None, advance: Advance = ignore
    ) -> Rows:
        first = 1
        for batch in self._batches(self.found(columns), span, RECORD_ROWS, advance):
            yield from enumerate(batch_records(self, batch, self.rows_before(span) + first), first)
            first += len(batch)

    def groups(
        self, names: Sequence[str], first: int = 0, stream: Any = None
    ) -> Iterator[pa.Table]:
        """Each row group or record batch from number `first` on, read through `stream` if given.

        A column of a row group is then read in one piece.
        """
        with self._opened(stream) as (reader, _):
            if self.format == "parquet":
                for number in range(first, reader.num_row_groups):
                    group = reader.read_row_group(number, names, use_threads=False)
                    yield named_labels(group, self.schema)
            else:
                for batch in self._record_batches(reader, first):
                    yield named_labels(pa.Table.from_batches([batch]).select(names), self.schema)

    def _arrays(self, names: Mapping[str, bool], advance: Advance, fault: Fault) -> Arrays:
        done = 0
        for batch in self._batches([*names], None, BATCH_ROWS, advance):
            yield {name: batch[name] for name in names}, done + 1 + np.arange(len(batch))
            done += len(batch)

    def _batches(
        self, names: list[str], span: range | None, rows: int, advance: Advance
    ) -> Iterator[pa.RecordBatch]:
        count = done = 0
        total = max(sum(self._group_rows), 1)
        with self._opened() as (reader, stream):
            if self.format == "parquet":
                batches = reader.iter_batches(rows, span and [*span], names, use_threads=False)
            else:
                batches = (
                    whole.select(names).slice(start, rows)
                    for whole in self._record_batches(reader, 0)
                    for start in range(0, len(whole), rows)
                )
            for batch in batches:
                count += len(batch)
                passed = self.file.size * count // total if self._group_rows else stream.tell()
                advance(passed - done)
                done = passed
                yield named_labels(batch, self.schema)

    def _record_batches(self, reader: Any, first: int) -> Iterator[pa.RecordBatch]:
        if self._head.startswith(b"ARROW1"):
            batches: Any = map(reader.get_batch, range(first, reader.num_record_batches))
        else:
            batches = itertools.islice(reader, first, None)
        for batch in batches:
            _check_offsets(batch)
            yield batch

    @contextlib.contextmanager
    def _opened(self, through: Any = None) -> Iterator[tuple[Any, Any]]:
        """PyArrow's reader and its stream. Whatever goes wrong in reading is a `DataError`."""
        file, options = self.file, pa.ipc.IpcReadOptions(use_threads=False)
        try:
            with file.open(1 << 16) as own:
                stream = _Bounded(through or own, file.size)
                if self.format == "parquet":
                    buffer = 0 if through else 1 << 20
                    reader = parquet.ParquetFile(stream, buffer_size=buffer, pre_buffer=False)
                elif self._head.startswith(b"ARROW1"):
                    reader = pa.ipc.open_file(stream, options=options)
                else:
                    reader = pa.ipc.open_stream(stream, options=options)
                    # A stream that is cut between two batches would otherwise pass for whole.
                    marked = self._head.startswith(_STREAM_END[:4])
                    if marked and file.read(file.size - 8, 8) != _STREAM_END:
                        raise OSError("its end mark is missing")
                yield reader, stream
        except MemoryError:
            raise
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise DataError(
                f"{file} is not a whole {self.format.title()} file ({str(error).strip()}). Copy or "
                "write it again."
            ) from error


class _Bounded:
    """Python makes room for all the bytes asked for, and a damaged header may ask for many."""

    def __init__(self, stream: Any, size: int) -> None:
        self._stream, self._size = stream, size

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def read(self, size: int) -> Any:
        return self._stream.read(min(size, self._size))


def _check_offsets(batch: pa.RecordBatch) -> None:
    """Arrow trusts an IPC file, and would read outside a buffer. Bad UTF-8 spoils only its row."""
    for column in batch.columns:
        wide = pa.types.is_large_string(column.type)
        if wide or pa.types.is_string(column.type):
            column.validate()
            column.view(pa.large_binary() if wide else pa.binary()).validate(full=True)
        else:
            column.validate(full=True)


def batch_records(table: Table, batch: Batch, first: int) -> list[dict]:
    """Some rows of `table`, from number `first` on, with nested values as they were written."""
    try:
        values = [_values(column) for column in batch.columns]
    except (ValueError, OverflowError, RecursionError) as error:
        raise DataError(
            f"{table.file}: a value from row {first} on cannot be read ({error}). Write it again."
        ) from error
    names, rows = batch.schema.names, zip(range(len(batch)), *values, strict=True)
    return [dict(zip(names, cells, strict=True)) for _, *cells in rows]


def named_labels(batch: Batch, schema: pa.Schema | None = None) -> Batch:
    """The batch, with names in place of the numbers that `datasets` stores for a `ClassLabel`."""
    metadata = (schema or batch.schema).metadata or {}
    if b"ClassLabel" not in metadata.get(b"huggingface", b""):
        return batch
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        names = batch.schema.names
        columns = [_named(batch.column(n), features.get(name)) for n, name in enumerate(names)]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise pa.ArrowInvalid(f"its class labels do not match its values: {error}") from error
    return type(batch).from_arrays(columns, names)


def _named(values: Any, feature: Any) -> Any:
    feature = {"feature": feature[0]} if isinstance(feature, list) else feature
    if not isinstance(feature, dict) or "ClassLabel" not in str(feature):
        return values
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    if feature.get("_type") == "ClassLabel" and pa.types.is_integer(values.type):
        unlabelled = pc.less(values, 0)
        return pa.array(feature["names"], pa.string()).take(pc.if_else(unlabelled, None, values))
    if _is_list(values.type):
        offsets = np.cumsum([0, *values.value_lengths().fill_null(0).to_numpy()], dtype=np.int32)
        items = _named(values.flatten(), feature.get("feature"))
        return pa.ListArray.from_arrays(offsets, items, mask=values.is_null())
    if pa.types.is_struct(values.type):
        keys = [field.name for field in values.type]
        fields = [_named(v, feature.get(k)) for k, v in zip(keys, values.flatten(), strict=True)]
        return pa.StructArray.from_arrays(fields, keys, mask=values.is_null())
    return values


def _values(column: pa.Array) -> list[Any]:
    """Python's values, except that lists of integers are NumPy arrays."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    kind = column.type
    if _is_list(kind) and pa.types.is_integer(kind.value_type):
        flat = column.flatten()
        if len(column) and not column.null_count and not flat.null_count:
            return np.split(flat.to_numpy(), np.cumsum(column.value_lengths().to_numpy())[:-1])
    try:
        values: list[Any] = column.to_pylist()
    except UnicodeDecodeError:
        if kind.num_fields:
            raise
        stored = column.cast(pa.large_binary()).to_pylist()
        return [None if one is None else one.decode(errors="surrogateescape") for one in stored]
    return (
        [_as_written(one, kind) for one in values] if kind.num_fields or _is_json(kind) else values
    )


def _as_written(value: Any, kind: pa.DataType, in_list: bool = False, mixed: bool = False) -> Any:
    """A nested value as it was in the JSON from which such tables are made.

    A struct has the keys of all rows, with null for the others'. And where one call of a tool has
    the argument 2.5, another's 3 is stored as 3.0: so whole numbers are integers where types are
    `mixed`, which is inside a list's objects.
    """
    if value is None:
        return None
    if _is_json(kind):
        return json.loads(value)
    if _is_list(kind):
        return [_as_written(item, kind.value_type, True, mixed) for item in value]
    if pa.types.is_struct(kind):
        given = ((key, item) for key, item in value.items() if item is not None)
        return {k: _as_written(v, kind.field(k).type, in_list, in_list) for k, v in given}
    if pa.types.is_map(kind):
        return {k: _as_written(v, kind.item_type, in_list, in_list) for k, v in value}
    is_whole = mixed and isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


def _is_list(kind: pa.DataType) -> bool:
    is_list = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    return is_list and not pa.types.is_map(kind)


def _is_json(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"
