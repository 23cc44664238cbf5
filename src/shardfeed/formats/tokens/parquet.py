"""Parquet. Its pages are encoded, so a row group, or a part of a large one, is decoded when needed.

The footer's statistics mostly spare that at opening.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shardfeed._lazy import pa
from shardfeed.formats.tokens.base import TokenFile
from shardfeed.formats.tokens.containers import (
    PART,
    Cells,
    Container,
    decoded_cells,
    describe,
    element_dtype,
)
from shardfeed.formats.tokens.look import Look, TokenFormat
from shardfeed.formats.tokens.parquet_pages import ColumnChunk, column_chunks
from shardfeed.formats.tokens.rows import read_rows
from shardfeed.storage.files import File

# In values of a column. Listings hold the keys of parts, so their size never changes.
_PART_SIZE = 1 << 17
_LARGEST_WHOLE = 1 << 21
_BATCH_SIZE = 1 << 20  # PyArrow takes some 40 bytes for each


class ParquetContainer(Container):
    """A Parquet file. A group is a row group, and its key is its number."""

    format, title = "parquet", "Parquet"

    def __init__(self, file: File, dtype: np.dtype | None) -> None:
        super().__init__(file, dtype)
        metadata, self._chunks = _footer(file, file.change)
        self._reader = _reader(file, metadata)
        self._schema = self._reader.schema_arrow
        describe(self, self._schema)
        self._leaves = [self._reader.schema.column(i) for i in range(len(self._reader.schema))]

    def groups(self) -> Iterator[int]:
        # The columns of a table without rows may have no type.
        return iter(range(self._reader.num_row_groups if self._reader.metadata.num_rows else 0))

    def cells(self, key: int, names: Sequence[str]) -> dict[str, Cells]:
        for name in names:  # before a column of text, say, is read in vain
            element_dtype(self, self._schema.field(name))
        if key < PART:
            return decoded_cells(self, self.scalars(key, names), names)
        return {name: self._part(key, name, self._chunk(key, names[0]).levels) for name in names}

    def batches(self, key: int, names: Sequence[str]) -> Iterator[dict[str, Cells]]:
        # Any choice of columns is cut at the same rows.
        largest = max(chunk.levels for chunk in self._chunks[key % PART])
        if key >= PART or largest <= _LARGEST_WHOLE:
            yield self.cells(key, names)
            return
        rows = max(self._reader.metadata.row_group(key).num_rows * _BATCH_SIZE // largest, 1)
        for batch in self._reader.iter_batches(rows, [key], list(names), use_threads=False):
            yield decoded_cells(self, batch, names)

    def parts(self, key: int, names: Sequence[str]) -> Sequence[int]:
        """A part is a stretch of the levels of the first column, and the same tokens of others."""
        if any(self._leaf(name) is None for name in names):
            return [key]
        chunks = [self._chunk(key, name) for name in names]
        levels = chunks[0].levels
        if levels <= _PART_SIZE or max(one.levels for one in chunks) <= _LARGEST_WHOLE:
            return [key]
        if any(one.levels % levels or (one.levels > levels and one.nulls) for one in chunks):
            return [key]  # vectors, and empty rows, which have one level in each column
        if not all(one.is_seekable for one in chunks):
            return [key]
        return range(key + PART, key + PART * (1 - -levels // _PART_SIZE), PART)

    def scalars(self, key: int, names: Sequence[str]) -> "pa.Table":
        return self._reader.read_row_group(key, list(names), use_threads=False)

    def count(self, key: int, name: str, padding: str | None) -> tuple[int, np.dtype] | None:
        dtype = element_dtype(self, self._schema.field(name))
        if dtype.kind not in "iu" or None in map(self._leaf, filter(None, (name, padding))):
            return None
        ids, flags = self._chunk(key, name), self._chunk(key, padding or name)
        if padding and not (
            flags.all_ones and (flags.levels, flags.nulls) == (ids.levels, ids.nulls)
        ):
            return None
        if key >= PART:
            return (len(_stretch(key, ids.levels)), dtype) if ids.nulls == 0 else None
        return None if ids.nulls is None else (ids.levels - ids.nulls, dtype)

    def numbers(self, key: int, name: str) -> int:
        """How many a column of lists holds in a group."""
        if self._leaf(name) is not None and (chunk := self._chunk(key, name)).nulls is not None:
            return chunk.levels - chunk.nulls
        return sum(cells[name].values().size for cells in self.batches(key, [name]))

    def _part(self, key: int, name: str, levels: int) -> Cells:
        chunk, stretch = self._chunk(key, name), _stretch(key, levels)
        field = self._schema.field(name)
        dtype, size = element_dtype(self, field), chunk.levels // levels
        leaf = self._leaves[self._leaf(name) or 0]
        depths = leaf.max_repetition_level, leaf.max_definition_level, int(field.nullable)
        values, lengths = chunk.read(stretch.start * size, stretch.stop * size, depths)
        values = values.astype(dtype.base, copy=False)
        if not dtype.shape:
            return Cells.of(values, lengths)
        if (lengths % size).any():
            raise self.uneven(name)
        return Cells.of(values.reshape(-1, size), lengths // size)

    def _leaf(self, name: str) -> int | None:
        """The number of a column of lists among those that the file stores."""
        found = [i for i, one in enumerate(self._leaves) if one.path.startswith(f"{name}.list.")]
        return found[0] if len(found) == 1 else None

    def _chunk(self, key: int, name: str) -> ColumnChunk:
        # The cached footer's file may have been opened with credentials that have since expired.
        return self._chunks[key % PART][self._leaf(name) or 0]._replace(file=self.file)


def _stretch(key: int, levels: int) -> range:
    start = (key // PART - 1) * _PART_SIZE
    return range(start, min(start + _PART_SIZE, levels))


def _reader(file: File, metadata: Any = None) -> Any:
    from pyarrow import parquet

    options = {"pre_buffer": False, "buffer_size": 1 << 20, "page_checksum_verification": True}
    return parquet.ParquetFile(file.open(1 << 12), metadata=metadata, **options)


@functools.lru_cache(maxsize=16)  # the file is opened again for each group or part that is decoded
def _footer(file: File, change: int) -> tuple[Any, list[list[ColumnChunk]]]:
    metadata = _reader(file).metadata
    size = metadata.serialized_size
    return metadata, column_chunks(file, file.read(file.size - 8 - size, size))


def read(look: Look) -> TokenFile | None:
    named = look.name.endswith(".parquet")
    return read_rows(ParquetContainer, look) if look.head.startswith(b"PAR1") or named else None


FORMAT: TokenFormat = TokenFormat("parquet", read, (".parquet",), container=ParquetContainer)
