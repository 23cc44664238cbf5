"""The statistics in a Parquet footer, which is a struct in Thrift's compact protocol.

PyArrow has them too, but its accessors abort the process when they meet a damaged footer.
"""

import io
from typing import Any, NamedTuple

from shardfeed.storage.files import File

# Thrift's types, and the fields of parquet.thrift that are used.
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_ROW_GROUPS, _CREATED_BY, _COLUMNS, _METADATA, _NUM_VALUES, _STATISTICS = 4, 6, 1, 3, 5, 12
_NULL_COUNT, _MAX_VALUE, _MIN_VALUE = 3, 5, 6


class ChunkStatistics(NamedTuple):
    """Of one column of lists of integers, in one row group."""

    values: int
    all_ones: bool


class ParquetFooter:
    """The footer of a file that PyArrow has accepted."""

    def __init__(self, file: File) -> None:
        size = int.from_bytes(file.read(file.size - 8, 4), "little")
        self._fields = _struct(io.BytesIO(file.read(file.size - 8 - size, size)))

    def statistics(self, row_group: int, leaf: int) -> ChunkStatistics | None:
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
        return ChunkStatistics(chunk[_NUM_VALUES] - statistics[_NULL_COUNT], ends == [b"\1", b"\1"])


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
