"""The layout that MDS and LitData share: a count, a table of offsets, and then the items.

An item starts with the sizes (uint32) of some of its fields, and then holds each field's bytes.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardfeed._lazy import pa
from shardfeed.formats.tokens.containers import Cells, Container
from shardfeed.formats.tokens.runs import offsets

_FEW_RANGES = 4  # which are read by themselves; for more, the whole file is


class ItemField(NamedTuple):
    """One field of every item."""

    name: str
    type: str  # in the format's own words
    size: int | None  # in bytes, if it is the same in every item
    announced: bool  # whether the item's header gives its size
    scalar: str | None  # the dtype of a number or a flag, or "str"; None for anything else


class ItemContainer(Container):
    """A file of items, which are all one group."""

    _unpacked: bytes | None = None  # the file's content, if it is compressed as a whole or in parts

    @abstractmethod
    def _lists(self, field: ItemField, begin: np.ndarray, size: np.ndarray) -> Cells:
        """A field whose bytes lie at these places, as lists of numbers or of vectors."""

    def groups(self) -> Iterator[int]:
        yield 0

    def cells(self, key: int, names: Sequence[str]) -> dict[str, Cells]:
        return {name: self._lists(self._fields[name], *self._spans[name]) for name in names}

    def scalars(self, key: int, names: Sequence[str]) -> "pa.Table":
        def values(name: str) -> object:
            if (scalar := self._fields[name].scalar) is None:
                cells = self.cells(key, [name])[name]
                return pa.LargeListArray.from_arrays(offsets(cells.lengths), cells.values())
            stored = self._read(*self._spans[name])
            if scalar == "str":
                return pa.array([str(one, "utf-8") for one in stored], pa.string())
            return np.frombuffer(b"".join(stored), scalar, len(stored))

        return pa.table({name: values(name) for name in names})

    def _describe(self, fields: Sequence[ItemField]) -> None:
        self._fields = {field.name: field for field in fields}
        if len(self._fields) < len(fields):
            raise ValueError("two of its columns have one name")
        self.types = {field.name: field.type for field in fields}
        self.scalar_names = tuple(field.name for field in fields if field.scalar)
        self.list_names = tuple(field.name for field in fields if not field.scalar)

    @cached_property
    def _edges(self) -> np.ndarray:
        """Where each item starts, and then the end."""
        size = self.file.size if self._unpacked is None else len(self._unpacked)
        return item_edges(self._read_one(0, 8 + 4 * item_count(self._read_one(0, 4))), size)

    @cached_property
    def _spans(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Where each field starts in each item, and its size there."""
        fields, items = self._fields.values(), np.diff(self._edges)
        announced = [field.name for field in fields if field.announced]
        header = 4 * len(announced)
        sizes = {f.name: np.full(len(items), f.size) for f in fields if f.size is not None}
        varying = [field.name for field in fields if field.size is None]
        if len(varying) == 1:  # so the offsets tell all, and no item need be read
            sizes[varying[0]] = items - header - sum(sizes.values())
        elif varying:
            headers = b"".join(self._read(self._edges[:-1], np.full(len(items), header)))
            stored = np.frombuffer(headers, "<u4").reshape(len(items), len(announced))
            sizes |= dict(zip(announced, stored.T.astype(np.int64), strict=True))

        spans, begin = {}, self._edges[:-1] + header
        for field in fields:
            spans[field.name] = begin, sizes[field.name]
            begin = begin + sizes[field.name]
        if (begin != self._edges[1:]).any() or any((one < 0).any() for one in sizes.values()):
            raise ValueError("the fields of an item do not add up to its size")
        return spans

    def _plain(self, dtype: np.dtype, begin: np.ndarray, size: np.ndarray) -> Cells:
        """Cells whose values lie end to end at these places."""
        if (size % dtype.itemsize).any() or (size < 0).any():
            raise ValueError(f"an item holds no whole number of {dtype} values")

        def first(count: int) -> np.ndarray:
            rows = int(np.searchsorted(np.cumsum(size), count * dtype.itemsize)) + 1
            return np.frombuffer(b"".join(self._read(begin[:rows], size[:rows])), dtype, count)

        return Cells(
            dtype, size // dtype.itemsize, begin if self._unpacked is None else None, first
        )

    def _read(self, begin: np.ndarray, size: np.ndarray) -> Sequence[bytes | memoryview]:
        ranges = list(zip(begin.tolist(), size.tolist(), strict=True))
        if self._unpacked is None and len(ranges) <= _FEW_RANGES:
            return self.file.read_ranges(ranges)
        return [self._content[start : start + length] for start, length in ranges]

    def _read_one(self, begin: int, size: int) -> bytes:
        return bytes(self._read(np.array([begin]), np.array([size]))[0])

    @cached_property
    def _content(self) -> memoryview:
        return memoryview(self.file.read() if self._unpacked is None else self._unpacked)


def item_count(data: bytes) -> int:
    return int.from_bytes(data[:4], "little")


def item_edges(data: bytes, size: int) -> np.ndarray:
    """The table of offsets at the start of `data`, which begins a file of `size` bytes."""
    count = item_count(data)
    edges = np.frombuffer(data, "<u4", count + 1, 4).astype(np.int64)
    if edges[0] < 8 + 4 * count or (edges[1:] < edges[:-1]).any():
        raise ValueError("the offsets of its items are out of order")
    if edges[-1] != size:
        raise ValueError(f"it has {size:,} bytes, but its offsets describe {edges[-1]:,}")
    return edges


def decompressed(data: bytes | memoryview, codec: str) -> bytes:
    """`codec` is one of PyArrow's."""
    if codec != "snappy":
        return bytes(pa.CompressedInputStream(pa.BufferReader(data), codec).read())
    size = 0  # Snappy has no streaming form. It starts with its size, at 7 bits a byte.
    for place, byte in enumerate(data[:5]):
        size |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            break
    if size > 32 * len(data):
        raise ValueError("it claims more than Snappy can hold")
    return bytes(pa.decompress(data, size, codec, asbytes=True))
