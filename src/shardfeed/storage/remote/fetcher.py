"""Fetches what a loader will read before it asks.

A shuffle reads a block in many small pieces, spread over time. So the fetcher looks far along the
order, merges all that it sees into long ranges, and requests each shortly before its first use.
It knows nothing of blocks, and fetches nothing that the order does not name but short gaps.
"""

import functools
import os
import time
import weakref
from collections import deque
from collections.abc import Sequence
from typing import cast

import numpy as np

from shardfeed import _native
from shardfeed.storage import spans
from shardfeed.storage.files import Ahead, Extents, File
from shardfeed.storage.remote.store import RemoteStore
from shardfeed.storage.requests import Request, Requests
from shardfeed.storage.segments import CELL, LEASE, Segment, Segments, in_memory, lease, remove
from shardfeed.storage.spans import FileLine, Spans

# The lead is the part of the order that has been requested; the horizon is all that is looked at.
# Both grow with the run, so that a short one starts quickly and wastes little.
_LEAST_LEAD, _MOST_LEAD = 32 << 20, 512 << 20
_LEAST_HORIZON = 1 << 30  # bytes: two shuffle windows, for one rank and 32-bit tokens
_LEADS_A_HORIZON = 8  # the more neighbouring blocks are in sight, the fewer the requests
_HORIZON_RANGES = 1 << 19
_HORIZON_CHUNKS = 512
_LEAST_ROOM = 384 << 20  # enough for one shuffle window of 16-bit tokens
_MOST_IN_MEMORY = 1 << 30  # where the disk fails
_REQUESTS_AHEAD = 4096
_GAP = 1 << 15  # fetching this much for nothing is cheaper than another request
_LONGEST_REQUEST = 4 << 20


class Fetcher:
    """Copies ranges out of remote files."""

    def __init__(self, files: FileLine, endless: bool) -> None:
        self._lead_growth = 0.25 if endless else 8  # an endless run is sure to be broken off
        self._files = files
        self._end_in_sight = False
        self._segments = Segments()
        self._queue = Requests()
        self._mappings = _native.KeptMappings()
        # With no cache, or a tiny one, memory holds what is fetched ahead.
        self._share = max(self._segments.share, _LEAST_ROOM)
        self._gathered = 0  # bytes
        self._ahead: deque[Spans] = deque()  # the horizon, from the chunk being gathered on
        self._until_plan = 0  # chunks
        self._held = Spans(np.zeros(0, np.int64), np.zeros(0, np.int64))
        self._requests: list[Request[list[Segment]]] = []  # one for each span held
        self._leased_at = time.monotonic()
        self._finalizer = weakref.finalize(self, _abandon, self._queue, self._requests, os.getpid())

    def close(self) -> None:
        self._finalizer()
        self._mappings = _native.KeptMappings()  # a copy under way keeps the old ones until it ends

    def fill(
        self, extents: Extents, ahead: Ahead, staged: np.ndarray, staged_at: np.ndarray
    ) -> None:
        """Copy each range of a remote file to its place in `staged`."""
        which, wanted = self._files.place(extents)
        self._advance(wanted, ahead)
        self._gathered += wanted.total

        needed = np.unique(spans.overlaps(wanted, self._held)[1])
        # A request that failed long before its use deserves another try.
        self._repeat([i for i in needed.tolist() if self._requests[i].error], cached=True)
        while len(needed):
            needed = self._copy(needed, wanted, staged, staged_at[which])
            self._repeat(needed.tolist(), cached=False)
        self._segments.report()

    @property
    def _room(self) -> int:
        """How many bytes may be held for later."""
        return min(self._share, _MOST_IN_MEMORY) if self._segments.trouble else self._share

    def _advance(self, wanted: Spans, ahead: Ahead) -> None:
        """Move the horizon on by one chunk, and see to it that this chunk is requested."""
        if self._ahead:
            self._ahead.popleft()
            self._until_plan -= 1
        if not self._ahead:
            self._ahead.append(spans.union(wanted))
        if self._until_plan <= 0 or time.monotonic() > self._leased_at + LEASE / 2:
            lead = min(_LEAST_LEAD + self._lead_growth * self._gathered, _MOST_LEAD)
            self._look_ahead(ahead, max(_LEAST_HORIZON, _LEADS_A_HORIZON * lead))
            self._plan(lead)

    def _look_ahead(self, ahead: Ahead, horizon: float) -> None:
        size = sum(one.total for one in self._ahead)
        ranges = sum(len(one.start) for one in self._ahead)
        horizon = min(horizon, self._room * 3 // 4, 2 * self._files.size)
        while not self._queue.closed.is_set():
            if size >= horizon or ranges >= _HORIZON_RANGES or len(self._ahead) >= _HORIZON_CHUNKS:
                break
            if (extents := ahead(len(self._ahead))) is None:
                self._end_in_sight = True
                break
            self._ahead.append(spans.union(self._files.place(extents)[1]))
            size += self._ahead[-1].total
            ranges += len(self._ahead[-1].start)

    def _plan(self, lead: float) -> None:
        """Drop what the horizon no longer needs, and request the lead."""
        exact = spans.union(spans.joined(self._ahead))
        self._keep(np.unique(spans.overlaps(exact, self._held)[1]))

        # Gaps may hold what is needed later, unless the order's end is in sight.
        most = min(self._room, exact.total * 5 // 4) if self._end_in_sight else self._room
        gap = _GAP
        while (merged := spans.union(exact, gap)).total > most and gap:
            gap //= 4
        new = spans.cut(spans.without(merged, self._held), CELL, _LONGEST_REQUEST)

        later = np.cumsum([one.total for one in self._ahead]) - self._ahead[0].total
        # The far half only shows what the near half's ranges should be merged with.
        near = len(later) if self._end_in_sight else (len(later) + 1) // 2
        covered = min(near, int(np.searchsorted(later, lead)) + 1)
        first_use = np.full(len(new.start), covered)
        for number in reversed(range(covered)):
            first_use[spans.overlaps(self._ahead[number], new)[1]] = number

        order = np.argsort(first_use, kind="stable")
        allowed = max(0, _REQUESTS_AHEAD - sum(not one.done for one in self._requests))
        if len(order) > allowed:
            covered = max(1, int(first_use[order[allowed]]))
        self._request(new.take(order[first_use[order] < covered]))
        # A third of the way, in chunks or in bytes: a run's first chunks are small.
        self._until_plan = max(covered // 3, int(np.searchsorted(later, later[covered - 1] / 3)))

    def _keep(self, places: np.ndarray) -> None:
        kept = [self._requests[i] for i in places.tolist()]
        paths = _paths(kept)
        for path in _paths(self._requests) - paths:
            lease(path, 0)
        if time.monotonic() > self._leased_at + LEASE / 2:
            self._leased_at = time.monotonic()
            for path in paths:
                lease(path)
        self._held, self._requests[:] = self._held.take(places), kept

    def _request(self, new: Spans) -> None:
        requests, held = self._make(new, cached=True), spans.joined([self._held, new])
        order, every = np.argsort(held.start), self._requests + requests
        self._held, self._requests[:] = held.take(order), [every[i] for i in order.tolist()]
        self._queue.submit(requests)

    def _repeat(self, places: list[int], cached: bool) -> None:
        requests = self._make(self._held.take(np.array(places, np.int64)), cached)
        for place, request in zip(places, requests, strict=True):
            self._requests[place] = request
        self._queue.submit(requests, urgent=True)

    def _make(self, wanted: Spans, cached: bool) -> list[Request[list[Segment]]]:
        files = np.searchsorted(self._files.base, wanted.start, "right") - 1
        cache = self._segments if cached else None
        return [
            Request(functools.partial(_fetch, cache, self._queue, self._files.files[file], *span))
            for file, *span in np.column_stack([files, self._files.base[files], *wanted]).tolist()
        ]

    def _copy(
        self, places: np.ndarray, wanted: Spans, staged: np.ndarray, at: np.ndarray
    ) -> np.ndarray:
        """Copy what these requests brought. Returns those whose segments have left the cache."""
        sources, rows = [], []
        for place, done, end in np.column_stack([places, *self._held.take(places)]).tolist():
            for start, stop, source in self._queue.wait(self._requests[place]):
                if done < end:  # segments may overlap, and reach past the span
                    sources.append(source)
                    rows.append((place, start, done, min(stop, end)))
                    done = stop
        owner, origin, *bounds = np.array(rows, np.int64).T
        ranges, parts = spans.overlaps(wanted, Spans(*bounds))
        start, stop = spans.common(wanted.take(ranges), Spans(*bounds).take(parts))
        target = at[ranges] + start - wanted.start[ranges]
        lost = _native.copy_pieces(
            sources, parts, start - origin[parts], stop - start, staged, target, self._mappings
        )
        for part in lost:
            remove(str(sources[part]))
        return np.unique(owner[lost])


def _fetch(
    cache: Segments | None, queue: Requests, file: File, base: int, start: int, stop: int
) -> list[Segment]:
    """The segments that cover a span, placed on the line."""
    file = file.store.actual(file)
    get = functools.partial(cast(RemoteStore, file.store).get, file, end=queue.closed)
    if cache is None:
        found = [in_memory(start - base, stop - base, get)]
    else:
        found = cache.obtain(file, start - base, stop - base, get)
    if queue.closed.is_set():
        for path in (one.source for one in found if isinstance(one.source, str)):
            lease(path, 0)
    return [Segment(base + one.start, base + one.stop, one.source) for one in found]


def _paths(requests: Sequence[Request[list[Segment]]]) -> set[str]:
    sources = (segment.source for request in requests if request.done for segment in request.result)
    return {source for source in sources if isinstance(source, str)}


def _abandon(queue: Requests, requests: list[Request[list[Segment]]], process: int) -> None:
    if os.getpid() == process:  # a fork has neither the threads nor the right to the leases
        queue.close()
        for path in _paths(list(requests)):
            lease(path, 0)
