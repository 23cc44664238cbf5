"""The columns beside a corpus's ids: those with an entry for each token, or for each document."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from shardfeed._errors import ConfigError, DataError, spelt
from shardfeed._lazy import pa
from shardfeed._progress import progress
from shardfeed.datasets.tokens.document_index import stream_index
from shardfeed.datasets.tokens.scanning import DocumentFinder, ShardRange
from shardfeed.datasets.tokens.shards import Shard, Stream
from shardfeed.formats.tokens.runs import offsets
from shardfeed.storage.indexes import Index, IndexWriter


def token_columns(stream: Stream) -> tuple[str, ...]:
    """The names of those with an entry for each token, as the first shard has them."""
    return tuple(name for name, per_token in _lists(stream.shard(0)).items() if per_token)


def document_columns(stream: Stream) -> tuple[str, ...]:
    """The names of those with a value or a vector for each document."""
    lists = _lists(stream.shard(0))
    names = dict.fromkeys([*columns_of(stream.shard(0)), *lists])
    return tuple(name for name in names if not lists.get(name))


def columns_of(shard: Shard) -> tuple[str, ...]:
    """The names of a shard's columns that a condition may use."""
    return shard._stored.columns.names if shard._stored.columns else ()


def document_tables(stream: Stream, names: Sequence[str]) -> Iterator[tuple[Shard, "pa.Table"]]:
    """These columns in chunks, with a row for each of the stream's documents, even empty ones."""
    # A table has a row for each document of its file, also where a split has cut the file.
    before = int(stream.starts[0])
    whole = stream.between(-before, int(stream.records["num_tokens"].sum()) - before)
    finder = DocumentFinder(whole)
    for number, shard in enumerate(stream.shards):
        columns, known, rows = shard._stored.columns, columns_of(shard), 0
        absent = [name for name in names if name not in known and name not in _lists(shard)]
        if absent or columns is None:
            raise ConfigError(
                f"{shard.path} has no column {spelt(absent)}. Open only shards that have it."
            )
        [found] = finder.find([ShardRange(number, 0, int(whole.lengths[number]))])
        starts, end = found.starts - whole.edges[number], shard.start + shard.num_tokens
        inside = (starts >= shard.start) & ((starts < end) | (end == whole.lengths[number]))
        for table in columns.read(names):
            rows += len(table)
            if rows <= len(inside):
                yield shard, table.filter(inside[rows - len(table) : rows])
        if rows != len(inside):
            raise DataError(
                f"{columns.file} has {rows:,} rows, but {shard.path} has {len(inside):,} "
                "documents, so they cannot be matched. Check eos and bos, or prepare the data "
                "again."
            )


class DocumentValues:
    """A column's value for each document. Indexed with numbers, it gives an array or texts."""

    def __init__(self, index: Index, name: str) -> None:
        self._index, self._name = index, name

    def __getitem__(self, numbers: np.ndarray) -> Any:
        index, shape = self._index, self._index.facts["shape"]
        values, nulls = index["values"], index["nulls"]
        missing = np.searchsorted(nulls, numbers, "right") > np.searchsorted(nulls, numbers)
        if shape is None:
            spans = zip(index["edges"][numbers], index["edges"][numbers + 1], missing, strict=True)
            return [None if null else values[a:b].tobytes().decode() for a, b, null in spans]
        if missing.any():
            raise DataError(
                f"Document {numbers[missing][0]:,} has no value in the column {self._name!r}. Give "
                "it one, or leave such documents out with where()."
            )
        return values.reshape(-1, *shape)[numbers]


class _Wider(Exception):
    """A column must be read again, as the type that is the argument."""


def document_values(stream: Stream, name: str, least: Any = None) -> DocumentValues:
    """Numbers keep their stored type, and a missing float is NaN. Any other value becomes text.

    Where shards differ, as when the first has only whole numbers or nulls, all take the widest
    type. `least` is the widest found so far.
    """

    def build(writer: IndexWriter) -> None:
        common = least
        kind, done, size = None, 0, 0
        writer.append("values", [], np.uint8)
        writer.append("nulls", [])
        writer.append("edges", [0])
        with progress(f"Reading the column {name}", None, "documents") as advance:
            for shard, table in document_tables(stream, [name]):
                if not len(table):
                    continue
                column = table[name].combine_chunks()
                common = column.type if common is None else common
                if column.type != common:
                    column = _converted(column, common)
                values, lengths, nulls = _flattened(shard, name, column)
                own = None if lengths is not None else (values.dtype, values.shape[1:])
                kind = kind if done else own
                if own != kind and not (own and kind and own[1] == kind[1] and own[0] <= kind[0]):
                    raise DataError(
                        f"{shard.path}: the column {name!r} holds {table[name].type}, unlike in "
                        "the rows before. Write it with one type and size in all shards."
                    )
                writer.append("values", values, kind[0] if kind else np.uint8)
                writer.append("nulls", done + np.flatnonzero(nulls))
                if lengths is not None:
                    writer.append("edges", size + offsets(lengths)[1:])
                done, size = done + len(table), size + len(values)
                advance(len(table))
        writer.facts["shape"] = kind and kind[1]

    try:
        index = stream_index("column-1", stream, name, build, reads_columns=True)
    except _Wider as wider:
        return document_values(stream, name, *wider.args)
    return DocumentValues(index, name)


def _converted(column: "pa.Array", common: "pa.DataType") -> "pa.Array":
    """As the type of the rows before it, if the two agree. Raises `_Wider` if it is too narrow."""
    with suppress(pa.ArrowException):
        schemas = [pa.schema({"": type}) for type in (common, column.type)]
        if (wider := pa.unify_schemas(schemas, promote_options="permissive")[0].type) != common:
            raise _Wider(wider)
        return column.cast(common)
    return column


def _flattened(
    shard: Shard, name: str, column: "pa.Array"
) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    """Numbers or vectors, or the bytes of texts with their lengths; and which are missing."""
    column = getattr(column, "storage", column)
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    nulls, type = np.asarray(column.is_null()), column.type
    if pa.types.is_floating(type):
        return column.to_numpy(zero_copy_only=False), None, np.zeros(0, bool)
    if pa.types.is_integer(type) or pa.types.is_boolean(type):
        return np.asarray(column.fill_null(pa.scalar(0).cast(type))), None, nulls
    if not pa.types.is_nested(type):
        texts = [b"" if one is None else str(one).encode() for one in column.to_pylist()]
        return np.frombuffer(b"".join(texts), np.uint8), np.array([*map(len, texts)]), nulls
    values, sizes = column.flatten(), column.value_lengths().unique().to_pylist()
    if len(sizes) > 1 or not sizes[0] or values.null_count or pa.types.is_nested(values.type):
        raise DataError(
            f"{shard.path}: the column {name!r} has neither a number, or a vector of one size, for "
            "each token, nor a list of one length for each document. Write it as one of those."
        )
    return np.asarray(values).reshape(-1, sizes[0]), None, nulls


def _lists(shard: Shard) -> dict[str, bool]:
    return shard._stored.columns.lists if shard._stored.columns else {}
