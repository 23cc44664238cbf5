"""Building blocks for indexes that are larger than memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shardfeed import _native
from shardfeed.storage.indexes import Index, IndexWriter

CHUNK = 1 << 20  # rows that are in memory at a time


def chunks(length: int) -> Iterator[slice]:
    return (slice(start, min(start + CHUNK, length)) for start in range(0, length, CHUNK))


def scratch_array(writer: IndexWriter, name: str, length: int, dtype: DTypeLike) -> np.ndarray:
    """Zeros on disk, to be filled in any order."""
    with open(writer.scratch / name, "wb") as out:
        for chunk in chunks(length + 1):  # written out, so that a full disk is no SIGBUS later
            out.write(np.zeros(chunk.stop - chunk.start, dtype).data)
    return np.asarray(np.memmap(writer.scratch / name, dtype, "r+"))[:length]


def group_by(writer: IndexWriter, labels: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Sort by labels below `count`, stably: label i is at `order[bounds[i] : bounds[i + 1]]`."""
    bounds = np.zeros(count + 1, np.int64)
    for chunk in chunks(len(labels)):
        bounds[1:] += np.cumsum(np.bincount(labels[chunk], minlength=count))
    order = scratch_array(writer, "order", len(labels), np.int64)
    filled = bounds[:-1].copy()
    for chunk in chunks(len(labels)):
        places = np.argsort(labels[chunk], kind="stable")
        sizes = np.bincount(labels[chunk], minlength=count)
        shifts = np.repeat(filled - (np.cumsum(sizes) - sizes), sizes)
        order[np.arange(len(places)) + shifts] = places + chunk.start
        filled += sizes
    return order, bounds


class StringsWriter:
    """Appends Arrow strings to a column of an index."""

    def __init__(self, writer: IndexWriter, name: str) -> None:
        self.count = 0
        self._writer, self._name, self._size = writer, name, 0
        writer.append(f"{name}_ends", [0])
        writer.append(f"{name}_bytes", [], np.uint8)

    def append(self, strings: Any) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ends and the bytes that it added."""
        ends, data = string_buffers(strings)
        data = data[ends[0] : ends[-1]]
        ends = ends[1:] + (self._size - ends[0])
        self._writer.append(f"{self._name}_ends", ends)
        self._writer.append(f"{self._name}_bytes", data, np.uint8)
        self.count += len(strings)
        self._size += len(data)
        return ends, data


class Strings:
    """A column that a `StringsWriter` wrote."""

    def __init__(self, index: Index, name: str) -> None:
        self._index, self._name = index, name

    @property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return self._index[f"{self._name}_ends"], self._index[f"{self._name}_bytes"]

    def __getitem__(self, row: int) -> str:
        return self.take(np.array([row]))[0]

    def take(self, rows: np.ndarray) -> list[str]:
        return _native.take_strings(*self._arrays, rows)

    def hashes(self, rows: np.ndarray) -> np.ndarray:
        return _native.hash_strings(*self._arrays, rows)

    def arrow(self) -> Any:
        return arrow_strings(*self._arrays)


def string_buffers(strings: Any) -> tuple[np.ndarray, np.ndarray]:
    """The ends and the bytes of some Arrow strings, as native code takes them."""
    binary = strings.cast("large_binary")
    _, offsets, values = binary.buffers()
    ends = np.frombuffer(offsets, np.int64)[binary.offset :][: len(binary) + 1]
    return ends, np.frombuffer(values or b"", np.uint8)


def arrow_strings(ends: np.ndarray, data: np.ndarray) -> Any:
    """A binary Arrow array over the same memory. Names in a tar need not be UTF-8."""
    import pyarrow as pa

    buffers = [None, pa.py_buffer(ends), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(ends) - 1, buffers)
