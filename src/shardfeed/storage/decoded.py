"""Files whose bytes are computed from other files, such as a column of a Parquet file.

Such a file is a row of units, each of which is decoded whole. A unit is decoded when it is first
needed and kept in the node's cache of segments. If it is evicted, it is decoded again.
"""

import itertools
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardfeed import _native
from shardfeed._errors import DataError, ShardfeedError
from shardfeed.storage.cache import digest
from shardfeed.storage.files import File, Overlay
from shardfeed.storage.segment_files import lease, remove
from shardfeed.storage.segments import Segments

Decode = Callable[[int], Any]  # from a unit's number to its bytes, as any contiguous buffer

HELD_IN_MEMORY = 512 << 20  # bytes of units that a process keeps when the disk does not


def decoded(
    sources: Sequence[File], settings: object, sizes: Sequence[int] | np.ndarray, decode: Decode
) -> File:
    """A file that holds `decode(0)`, `decode(1)` and so on, which have `sizes` bytes.

    It has the path of the first of `sources`, the files that `decode` reads. `settings` is a JSON
    value that holds all else on which the bytes depend, such as a layout's name and a column.
    `decode` must be picklable, and safe to call on several threads at once.
    """
    bounds = [0, *itertools.accumulate(map(int, sizes))]
    inputs = [(one.name, one.size, one.version, one.change) for one in sources]
    version = digest([settings, inputs, bounds])
    store = DecodedStore(sources, np.array(bounds, np.int64), decode)
    return File(sources[0].path, bounds[-1], version, store)


class DecodedStore(Overlay):
    """Holds one decoded file."""

    def __init__(self, sources: Sequence[File], bounds: np.ndarray, decode: Decode) -> None:
        super().__init__(sources[0].store)
        self.bounds = bounds  # unit i is the bytes from bounds[i] to bounds[i + 1]
        self._sources = sources
        self._decode = decode

    def read(self, file: File, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        cache = Segments()
        parts = [np.empty(length, np.uint8) for _, length in ranges]
        for (offset, length), part in zip(ranges, parts, strict=True):
            first = int(np.searchsorted(self.bounds, offset, "right")) - 1
            for unit in range(first, int(np.searchsorted(self.bounds, offset + length))):
                begin, end = self.bounds[unit : unit + 2]
                start, stop = max(begin, offset), min(end, offset + length)
                if start < stop:
                    piece = np.array([[start - begin], [stop - start], [start - offset]], np.int64)
                    self.copy(cache, file, unit, piece, part)
        cache.report()
        return [part.tobytes() for part in parts]

    def obtain(self, cache: Segments, file: File, unit: int) -> str | bytes:
        """The path of a unit in the cache or, if the cache cannot take it, its bytes."""
        key = ascii((file, unit, [one.store.actual(one) for one in self._sources]))
        if (held := _memory.get(key)) is not None:
            return held
        size = int(self.bounds[unit + 1] - self.bounds[unit])
        source = cache.obtain_whole(key, size, lambda: self._checked(file, unit))
        if isinstance(source, str):
            lease(source, 0)  # a scan of more than the cache holds must be able to evict it
        else:
            _memory.put(key, source)
        return source

    def copy(
        self, cache: Segments, file: File, unit: int, pieces: np.ndarray, out: np.ndarray
    ) -> str | bytes:
        """Copy parts of a unit into `out`, and return what `obtain` gave.

        The three rows of `pieces` are the offsets in the unit, the sizes, and the offsets in `out`.
        """
        offset, size, target = map(np.ascontiguousarray, pieces)
        source = self.obtain(cache, file, unit)
        while len(_native.copy_pieces([source], np.zeros_like(size), offset, size, out, target)):
            remove(str(source))  # evicted or cut short meanwhile
            source = self._checked(file, unit)
        return source

    def _checked(self, file: File, unit: int) -> bytes:
        try:
            data = bytes(memoryview(self._decode(unit)))
        except (ShardfeedError, MemoryError):
            raise
        except Exception as error:
            raise DataError(
                f"{file}: part {unit} cannot be decoded ({error}). Copy or write the file again."
            ) from error
        expected = self.bounds[unit + 1] - self.bounds[unit]
        if len(data) != expected:
            raise DataError(
                f"{file}: part {unit} decodes to {len(data):,} bytes, but its metadata promises "
                f"{expected:,}. Copy or write the file again."
            )
        return data


class _RecentUnits:
    """The units that the disk did not take. The least recently used goes first."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._units: OrderedDict[str, bytes] = OrderedDict()
        self._size = 0

    def get(self, key: str) -> bytes | None:
        with self._lock:
            if key in self._units:
                self._units.move_to_end(key)
            return self._units.get(key)

    def put(self, key: str, data: bytes) -> None:
        with self._lock:
            self._size += len(data) - len(self._units.pop(key, b""))
            self._units[key] = data
            while self._size > HELD_IN_MEMORY and len(self._units) > 1:
                self._size -= len(self._units.popitem(last=False)[1])


_memory = _RecentUnits()
os.register_at_fork(after_in_child=_memory.reset)
