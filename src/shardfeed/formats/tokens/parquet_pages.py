"""Any stretch of a Parquet column of numbers, from the pages that hold it.

PyArrow reads a row group only from its start, and a shuffle wants a little from the middle of each.
Its accessors for the footer's statistics also abort the process on a damaged file. So the footer
and the pages' headers, which are in Thrift's compact protocol, are read here.

A column has a *level* for each value, and for each list that is empty or null.
"""

import functools
import io
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shardfeed import _native
from shardfeed._lazy import pa
from shardfeed.storage.files import File

Struct = dict[int, Any]  # by the numbers that parquet.thrift gives its fields

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_DATA, _DICTIONARY, _DATA_V2 = 0, 2, 3  # kinds of page
_PLAIN, _RLE, _INDEXED = 0, 3, (2, 8)  # encodings; the last are places in the dictionary
_BIT_PACKED = 4  # which parquet-mr names for levels that a column lacks
_CODECS = {0: None, 1: "snappy", 2: "gzip", 4: "brotli", 6: "zstd", 7: "lz4_raw"}
_TYPES = {0: "?", 1: "<i4", 2: "<i8", 4: "<f4", 5: "<f8", 7: "<f2"}
_LONGEST_HEADER = 1024
_LARGEST_PAGE = 4 << 20  # bytes; a larger one is not worth unpacking for each stretch of it


class _Page(NamedTuple):
    """A page's header, and where its content lies."""

    kind: int
    start: int
    stored: int
    size: int  # when it is decompressed
    checksum: int | None
    levels: int  # of a dictionary: its values
    encoding: int
    level_sizes: tuple[int, int] | None  # in version 2, where levels are never compressed
    is_compressed: bool


class ColumnChunk(NamedTuple):
    """One column of one row group."""

    file: File
    change: int  # of the file, which its equality leaves out and the caches here need
    type: int
    codec: int
    encodings: frozenset[int]
    start: int
    stop: int
    levels: int
    nulls: int | None  # the levels that have no value, if the footer tells them for certain
    all_ones: bool

    @property
    def is_seekable(self) -> bool:
        known = self.encodings <= {_PLAIN, _RLE, _BIT_PACKED, *_INDEXED}
        if not (known and self.codec in _CODECS and self.type in _TYPES):
            return False
        first = next((page for page in _walk(self) if page.kind != _DICTIONARY), None)
        return bool(first and first.size <= _LARGEST_PAGE and self.levels >> 12 < self.file.size)

    def read(
        self, start: int, stop: int, depths: tuple[int, int, int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The values among these levels, and how many of them each row, or part of one, has.

        `depths` are the column's highest levels of repetition and of definition, and the level of
        definition of an empty row.
        """
        dictionary, pages, ends = _pages(self)
        repeats, defined, values = [], [], []
        for number in range(np.searchsorted(ends, start, "right"), np.searchsorted(ends, stop) + 1):
            page, end = pages[number], int(ends[number])
            skip = max(start - (end - page.levels), 0)
            count = min(stop, end) - (end - page.levels) - skip
            repetition, definition, data = _sections(self, page)
            repeats.append(_unpack(repetition, depths[0].bit_length(), skip, count)[0])
            levels, before = _unpack(definition, depths[1].bit_length(), skip, count, depths[1])
            if ((levels > depths[2]) & (levels != depths[1])).any():
                raise ValueError("a list holds a null")
            defined.append(levels == depths[1])
            values.append(self._values(page, data, before, int(defined[-1].sum()), dictionary))
        begins = np.concatenate(repeats) == 0
        begins[0] = True
        lengths = np.add.reduceat(np.concatenate(defined), np.flatnonzero(begins), dtype=np.int64)
        return np.concatenate(values), lengths

    def _values(
        self, page: _Page, data: memoryview, skip: int, count: int, dictionary: _Page | None
    ) -> np.ndarray:
        dtype = np.dtype(_TYPES[self.type])
        if not count:
            return np.zeros(0, dtype)
        if page.encoding in _INDEXED and dictionary:
            known = np.frombuffer(_sections(self, dictionary)[2], dtype, dictionary.levels)
            return known.take(_unpack(data[1:], data[0], skip, count)[0])
        if page.encoding == _RLE and dtype.kind == "b":
            return _unpack(data[4:], 1, skip, count)[0].astype(bool)
        if page.encoding != _PLAIN:
            raise ValueError(f"a page has the encoding {page.encoding}, which its footer lacks")
        if dtype.kind == "b":
            data = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little").data
        return np.frombuffer(data, dtype, count, skip * dtype.itemsize)


def column_chunks(file: File, footer: bytes) -> list[list[ColumnChunk]]:
    """Those of each row group, from a footer that PyArrow has accepted."""
    fields = _struct(io.BytesIO(footer))
    # PyArrow's writer counts an empty list as a null. Other writers differ in that.
    counts_nulls = fields.get(6, b"").startswith(b"parquet-cpp")

    def chunk(meta: Struct) -> ColumnChunk:
        levels, statistics = meta[5], meta.get(12, {})
        nulls = statistics.get(3, -1)
        ends = [statistics.get(field, b"").rstrip(b"\0") for field in (5, 6)]
        start = min(meta.get(11) or meta[9], meta[9])  # of the dictionary, else of the data
        return ColumnChunk(
            *(file, file.change, meta[1], meta[4], frozenset(meta[2]), start, start + meta[7]),
            levels,
            nulls if counts_nulls and 0 <= nulls <= levels < 1 << 40 else None,
            ends == [b"\1", b"\1"],
        )

    return [[chunk(column[3]) for column in group[1]] for group in fields[4]]


def _walk(chunk: ColumnChunk) -> Iterator[_Page]:
    at = chunk.start
    while at < chunk.stop:
        data = io.BytesIO(chunk.file.read(at, min(_LONGEST_HEADER, chunk.file.size - at)))
        header = _struct(data)
        kind, size, stored = header[1], header[2], header[3]
        own = header[{_DATA: 5, _DICTIONARY: 7, _DATA_V2: 8}[kind]]
        if min(size, stored, own[1]) < 0 or (kind == _DATA and {own[3], own[4]} != {_RLE}):
            raise ValueError(f"the page at byte {at:,} has an impossible header")
        rest = (own[4], (own[6], own[5]), own.get(7, True)) if kind == _DATA_V2 else None
        at += data.tell()
        yield _Page(kind, at, stored, size, header.get(4), own[1], *(rest or (own[2], None, True)))
        at += stored


@functools.lru_cache(maxsize=512)
def _pages(chunk: ColumnChunk) -> tuple[_Page | None, list[_Page], np.ndarray]:
    """The dictionary, the pages of data, and the level at which each of those ends."""
    pages = list(_walk(chunk))
    dictionary = pages.pop(0) if pages[0].kind == _DICTIONARY else None
    ends = np.cumsum([page.levels for page in pages])
    if ends[-1] != chunk.levels:
        raise ValueError(f"a column's pages have {ends[-1]:,} of its {chunk.levels:,} values")
    return dictionary, pages, ends


@functools.lru_cache(maxsize=16)  # neighbouring stretches share a page
def _sections(chunk: ColumnChunk, page: _Page) -> tuple[memoryview, memoryview, memoryview]:
    """A page's levels of repetition, its levels of definition, and its values."""
    data = memoryview(chunk.file.read(page.start, page.stored))
    if page.checksum is not None and zlib.crc32(data) != page.checksum & 0xFFFFFFFF:
        raise ValueError(f"the page at byte {page.start:,} does not match its checksum")
    first, second = page.level_sizes or (0, 0)
    levels, data = [data[:first], data[first : first + second]], data[first + second :]
    if (codec := _CODECS[chunk.codec]) and page.is_compressed and len(data):
        data = memoryview(pa.decompress(data, page.size - first - second, codec, asbytes=True))
    for number in (0, 1) if page.kind == _DATA else ():
        end = 4 + int.from_bytes(data[:4], "little")
        levels[number], data = data[4:end], data[end:]
    return levels[0], levels[1], data


def _unpack(
    data: memoryview, width: int, skip: int, count: int, counted: int = -1
) -> tuple[np.ndarray, int]:
    """`count` values after the first `skip`, and how many of those first equal `counted`."""
    out = np.empty(count, np.uint32)
    return out, _native.unpack_hybrid(np.frombuffer(data, np.uint8), width, skip, counted, out)


def _struct(data: io.BytesIO) -> Struct:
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
    raise ValueError(f"its metadata has a value of the unknown type {kind}")


def _varint(data: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = data.read(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("its metadata has an endless number")
