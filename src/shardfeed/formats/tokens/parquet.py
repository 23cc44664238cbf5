"""Parquet. Its pages are encoded, so a row group is decoded when it is first needed.

The footer's statistics mostly spare that at opening. PyArrow's accessors for them abort the process
on a damaged footer, so they are read here, from Thrift's compact protocol.
"""

import io
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shardfeed._lazy import pa
from shardfeed.formats.tokens.base import TokenFile
from shardfeed.formats.tokens.containers import (
    Cells,
    Container,
    decoded_cells,
    describe,
    element_dtype,
)
from shardfeed.formats.tokens.look import Look, TokenFormat
from shardfeed.formats.tokens.rows import read_rows
from shardfeed.storage.files import File

# Thrift's types, and the fields of parquet.thrift that are used.
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_ROW_GROUPS, _CREATED_BY, _COLUMNS, _METADATA, _NUM_VALUES, _STATISTICS = 4, 6, 1, 3, 5, 12
_NULL_COUNT, _MAX_VALUE, _MIN_VALUE = 3, 5, 6


class _Statistics(NamedTuple):
    """Of one column of lists of integers, in one row group."""

    values: int
    all_ones: bool


class _Footer:
    """The footer of a file that PyArrow has accepted."""

    def __init__(self, file: File) -> None:
        size = int.from_bytes(file.read(file.size - 8, 4), "little")
        self._fields = _struct(io.BytesIO(file.read(file.size - 8 - size, size)))

    def statistics(self, row_group: int, leaf: int) -> _Statistics | None:
        """None unless the footer tells them for certain."""
        # An empty list takes a place among a column's values, which PyArrow's writer counts as a
        # null. Other writers differ in that.
        if not self._fields.get(_CREATED_BY, b"").startswith(b"parquet-cpp"):
            return None
        chunk = self._fields[_ROW_GROUPS][row_group][_COLUMNS][leaf][_METADATA]
        statistics = chunk.get(_STATISTICS, {})
        if not 0 <= statistics.get(_NULL_COUNT, -1) <= chunk[_NUM_VALUES] < 1 << 40:
            return None
        ends = [statistics.get(field, b"").rstrip(b"\0") for field in (_MIN_VALUE, _MAX_VALUE)]
        return _Statistics(chunk[_NUM_VALUES] - statistics[_NULL_COUNT], ends == [b"\1", b"\1"])


def _struct(data: io.BytesIO) -> dict[int, Any]:
    fields, number = {}, 0
    while header := data.read(1)[0]:
        kind = header & 15
        number = number + (header >> 4) if header >> 4 else _value(data, _I16)
        fields[number] = kind == _TRUE if kind in (_TRUE, _FALSE) else _value(data, kind)
    return fields


def _value(data: io.BytesIO, kind: int) -> Any:
    if kind in (_I16, _I32, _I64):
        zigzag = _varint(data)
        return zigzag >> 1 ^ -(zigzag & 1)
    if kind == _STRUCT:
        return _struct(data)
    if kind == _BINARY:
        return data.read(_varint(data))
    if kind in (_LIST, _SET):
        header = data.read(1)[0]
        count = _varint(data) if header >> 4 == 15 else header >> 4
        return [_value(data, header & 15) for _ in range(count)]
    if kind in (_TRUE, _FALSE, _BYTE, _DOUBLE):
        return data.read(8 if kind == _DOUBLE else 1)[0]  # no such field is used
    raise ValueError(f"its footer has a value of the unknown type {kind}")


def _varint(data: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = data.read(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("its footer has an endless number")


class ParquetContainer(Container):
    """A Parquet file. A group is a row group, and its key is its number."""

    format, title = "parquet", "Parquet"

    def __init__(self, file: File, dtype: np.dtype | None) -> None:
        from pyarrow import parquet

        super().__init__(file, dtype)
        self._reader = parquet.ParquetFile(
            file.open(1 << 12), pre_buffer=False, page_checksum_verification=True
        )
        self._schema = self._reader.schema_arrow
        describe(self, self._schema)
        self._leaves = [self._reader.schema.column(i).path for i in range(len(self._reader.schema))]

    def groups(self) -> Iterator[int]:
        # The columns of a table without rows may have no type.
        return iter(range(self._reader.num_row_groups if self._reader.metadata.num_rows else 0))

    def cells(self, key: int, names: Sequence[str]) -> dict[str, Cells]:
        for name in names:  # before a column of text, say, is read in vain
            element_dtype(self, self._schema.field(name))
        return decoded_cells(self, self.scalars(key, names), names)

    def scalars(self, key: int, names: Sequence[str]) -> "pa.Table":
        return self._reader.read_row_group(key, list(names), use_threads=False)

    def count(self, key: int, name: str, padding: str | None) -> tuple[int, np.dtype] | None:
        dtype, ids = element_dtype(self, self._schema.field(name)), self._statistics(key, name)
        if ids is None or dtype.kind not in "iu":
            return None
        if padding is not None and self._statistics(key, padding) != (ids.values, True):
            return None
        return ids.values, dtype

    def _statistics(self, key: int, name: str) -> _Statistics | None:
        leaves = [i for i, path in enumerate(self._leaves) if path.startswith(f"{name}.list.")]
        return self._footer.statistics(key, leaves[0]) if len(leaves) == 1 else None

    @cached_property
    def _footer(self) -> _Footer:
        return _Footer(self.file)


def read(look: Look) -> TokenFile | None:
    named = look.name.endswith(".parquet")
    return read_rows(ParquetContainer, look) if look.head.startswith(b"PAR1") or named else None


FORMAT: TokenFormat = TokenFormat("parquet", read, (".parquet",), container=ParquetContainer)
