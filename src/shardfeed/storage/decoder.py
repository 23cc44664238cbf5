"""Stages the ranges of decoded files, and decodes the units of coming batches in the background."""

import contextlib
import functools
import time
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from shardfeed import _native
from shardfeed._errors import ShardfeedError
from shardfeed.storage import spans
from shardfeed.storage.decoded import HELD_IN_MEMORY, DecodedStore
from shardfeed.storage.files import Extents, File
from shardfeed.storage.requests import Request, Requests
from shardfeed.storage.segments import Segments
from shardfeed.storage.spans import FileLine, Spans

_THREADS = 4  # each holds a whole unit in memory
_CHUNKS_AHEAD = 16
_REFRESH = 60  # seconds after which the units in use are marked as recently used again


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
    """Copies ranges out of decoded units. `upcoming` yields what `fill` will be given."""

    def __init__(self, files: DecodedFiles, upcoming: Iterator[Extents] | None) -> None:
        self._files = files
        self._upcoming = upcoming
        self._cache = Segments()
        self._queue = Requests(_THREADS)
        self._paths: dict[int, str] = {}  # of the units that were last seen in the cache
        self._refreshed_at = time.monotonic()
        self._ahead: deque[np.ndarray] = deque()  # the units of each coming chunk
        self._started: dict[int, Request[bool]] = {}  # decoded ahead, and not used yet

    def close(self) -> None:
        self._queue.close()

    def fill(self, extents: Extents, staged: np.ndarray, staged_at: np.ndarray) -> None:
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
        self._look_ahead()
        self._cache.report()

    def _await_started(self, units: list[int]) -> None:
        for unit in self._started.keys() & units:
            with contextlib.suppress(ShardfeedError):  # it is tried again, and raises then
                self._queue.wait(self._started.pop(unit))

    def _look_ahead(self) -> None:
        if time.monotonic() > self._refreshed_at + _REFRESH:
            self._refreshed_at = time.monotonic()
            self._paths.clear()
        if self._upcoming is None:
            return
        try:
            if self._ahead:
                self._ahead.popleft()
            else:
                next(self._upcoming)
            for _ in range(min(2, _CHUNKS_AHEAD - len(self._ahead))):  # the lead grows with the run
                wanted = self._files.place(next(self._upcoming))[1]
                self._ahead.append(np.unique(spans.overlaps(wanted, self._files.units)[1]))
                self._start(self._ahead[-1].tolist())
        except (StopIteration, ShardfeedError):  # a fault is raised when its turn comes
            self._upcoming = None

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

    def _obtain(self, unit: int) -> bool:
        store, file, number = self._files.unit(unit)
        return self._remember(unit, store.obtain(self._cache, file, number))

    def _copy(self, unit: int, pieces: np.ndarray, staged: np.ndarray) -> bool:
        store, file, number = self._files.unit(unit)
        return self._remember(unit, store.copy(self._cache, file, number, pieces, staged))

    def _remember(self, unit: int, source: str | bytes) -> bool:
        self._paths[unit] = source if isinstance(source, str) else ""
        return True
