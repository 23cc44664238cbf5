"""Files whose bytes are computed from other files, such as a column of a Parquet file.

Such a file is a row of units, each of which is decoded whole. A unit is decoded when it is first
needed and kept in the node's cache of segments. If it is evicted, it is decoded again.
"""

import contextlib
import functools
import os
import threading
import time
import weakref
import zlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from shardfeed import _native
from shardfeed._errors import DataError, ShardfeedError
from shardfeed.storage import spans
from shardfeed.storage.cache import digest
from shardfeed.storage.files import Ahead, Extents, File, Overlay
from shardfeed.storage.requests import Request, Requests
from shardfeed.storage.segments import Segments, lease, remove
from shardfeed.storage.spans import FileLine, Spans

Decode = Callable[[int], Any]  # from a unit's number to its bytes, as any contiguous buffer

HELD_IN_MEMORY = 512 << 20  # bytes of units that a process keeps when the disk does not
_THREADS = 4  # each holds a whole unit in memory
_CHUNKS_AHEAD = 16
_REFRESH = 60  # seconds after which the units in use are marked as recently used again


def decoded(
    sources: Sequence[File], settings: object, sizes: Sequence[int] | np.ndarray, decode: Decode
) -> File:
    """A file that holds `decode(0)`, `decode(1)` and so on, which have `sizes` bytes.

    It has the path of the first of `sources`, the files that `decode` reads. `settings` is a JSON
    value that holds all else on which the bytes depend, such as a layout's name and a column.
    `decode` must be picklable, and safe to call on several threads at once.
    """
    bounds = np.append(0, np.cumsum(sizes, dtype=np.int64))
    inputs = [(one.name, one.size, one.version, one.change) for one in sources]
    version = digest([settings, inputs, zlib.crc32(bounds.data)])
    store = DecodedStore(sources, bounds, decode)
    return File(sources[0].path, int(bounds[-1]), version, store)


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


class DecodedFiles(FileLine):
    """The decoded files of a set, and where their units lie on the line."""

    def __init__(self, files: Sequence[File], chosen: np.ndarray) -> None:
        super().__init__(files, chosen, alignment=1)
        places = np.flatnonzero(chosen).tolist()
        bounds = [cast(DecodedStore, files[i].store).bounds + self.base[i] for i in places]
        start = np.concatenate([one[:-1] for one in bounds])
        stop = np.concatenate([one[1:] for one in bounds])
        filled = start < stop
        self.units = Spans(start[filled], stop[filled])
        self._file = np.repeat(places, [len(one) - 1 for one in bounds])[filled]
        self._number = np.concatenate([np.arange(len(one) - 1) for one in bounds])[filled]

    def unit(self, place: int) -> tuple[DecodedStore, File, int]:
        """The store and the file of one of `units`, and its number in that file."""
        file = self.files[self._file[place]]
        return cast(DecodedStore, file.store), file, int(self._number[place])


class Decoder:
    """Copies ranges out of decoded units, and decodes those of coming batches in the background."""

    def __init__(self, files: DecodedFiles) -> None:
        self._files = files
        self._cache = Segments()
        self._queue = Requests(_THREADS)
        self._paths: dict[int, str] = {}  # of the units that were last seen in the cache
        self._refreshed_at = time.monotonic()
        self._lead = 0  # how many of the coming chunks have been looked at
        self._started: dict[int, Request[None]] = {}  # decoded ahead, and not used yet

    def close(self) -> None:
        self._queue.close()

    def fill(
        self, extents: Extents, ahead: Ahead, staged: np.ndarray, staged_at: np.ndarray
    ) -> None:
        """Copy each range of a decoded file to its place in `staged`."""
        which, wanted = self._files.place(extents)
        ranges, units = spans.overlaps(wanted, self._files.units)
        start, stop = spans.common(wanted.take(ranges), self._files.units.take(units))
        target = staged_at[which[ranges]] + start - wanted.start[ranges]
        pieces = np.stack([start - self._files.units.start[units], stop - start, target])

        needed, place = np.unique(units, return_inverse=True)
        self._await_started(needed.tolist())
        # An empty path cannot be opened, so a unit of unknown place is lost like an evicted one.
        sources: list[str | bytes] = [self._paths.get(unit, "") for unit in needed.tolist()]
        lost = _native.copy_pieces(sources, place, pieces[0], pieces[1], staged, pieces[2])
        requests = [
            Request(functools.partial(self._copy, unit, pieces[:, units == unit], staged))
            for unit in needed[lost].tolist()
        ]
        self._queue.submit(requests, urgent=True)
        for request in requests:
            self._queue.wait(request)
        self._look_ahead(ahead)
        self._cache.report()

    def _await_started(self, units: list[int]) -> None:
        for unit in self._started.keys() & units:
            with contextlib.suppress(ShardfeedError):  # it is tried again, and raises then
                self._queue.wait(self._started.pop(unit))

    def _look_ahead(self, ahead: Ahead) -> None:
        if time.monotonic() > self._refreshed_at + _REFRESH:
            self._refreshed_at = time.monotonic()
            self._paths.clear()
        self._lead = max(0, self._lead - 1)
        for _ in range(min(2, _CHUNKS_AHEAD - self._lead)):  # the lead grows with the run
            if (extents := ahead(self._lead + 1)) is None:
                return
            self._lead += 1
            wanted = self._files.place(extents)[1]
            self._start(np.unique(spans.overlaps(wanted, self._files.units)[1]).tolist())

    def _start(self, units: list[int]) -> None:
        """Decode ahead, but not so much that it would be evicted before its use."""
        on_disk = 0 if self._cache.trouble else self._cache.share
        room = max(on_disk, HELD_IN_MEMORY) // 2
        room -= self._files.units.take(np.fromiter(self._started, np.int64)).total
        for unit in units:
            if unit not in self._paths and unit not in self._started:
                room -= int(self._files.units.stop[unit] - self._files.units.start[unit])
                if room < 0:
                    return
                me = weakref.proxy(self)  # a cycle would keep the files open until a collection
                self._started[unit] = Request(functools.partial(Decoder._obtain, me, unit))
                self._queue.submit([self._started[unit]])

    def _obtain(self, unit: int) -> None:
        store, file, number = self._files.unit(unit)
        self._remember(unit, store.obtain(self._cache, file, number))

    def _copy(self, unit: int, pieces: np.ndarray, staged: np.ndarray) -> None:
        store, file, number = self._files.unit(unit)
        self._remember(unit, store.copy(self._cache, file, number, pieces, staged))

    def _remember(self, unit: int, source: str | bytes) -> None:
        self._paths[unit] = source if isinstance(source, str) else ""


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
