"""Finds where a shard's documents start: in its format's own record, or by its separators."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from shardfeed import _native
from shardfeed.datasets.tokens.joined import JoinedStreams
from shardfeed.datasets.tokens.shards import Shard, Stream
from shardfeed.formats.tokens.base import IDS
from shardfeed.formats.tokens.runs import offsets
from shardfeed.storage.files import Extents
from shardfeed.storage.reading import ExtentReader, FileSet

_READ = 1 << 18  # bytes; they are still in the core's cache when they are searched
_READS_PER_JOB = 16
_JOBS_LOCATED_TOGETHER = 64


class DocumentFinder:
    """Finds the documents of the stream's shards with these numbers, which rise.

    Separators are searched for on threads that run ahead, so ask for each shard in turn.
    """

    def __init__(self, stream: Stream, numbers: Sequence[int]) -> None:
        self.separators = np.zeros(len(stream.paths), np.int64)  # found so far, in each shard
        self._stream = stream
        self._indexed, self._widths = stream.records["indexed"], stream.records["width"]
        self._signed = stream.records["signed"]
        self._scanned = [number for number in numbers if not self._indexed[number]]
        self._id, self._shift = stream.separator or (0, 0)
        self._threads = min(os.cpu_count() or 1, 8) if self._scanned else 0
        self._workers = _native.Workers(self._threads)
        self._ids = JoinedStreams([stream], [IDS]) if self._scanned else None
        files = FileSet(self._ids.files if self._ids else [])
        self._reader = ExtentReader(files, self._reads())
        self._jobs: deque[_native.ScanJob] = deque()

    def starts(self, number: int) -> Iterator[np.ndarray]:
        """Chunks of documents' starts, counted from the shard's own. An empty one repeats."""
        if self._indexed[number]:
            return _recorded_starts(self._stream.shard(number))
        return self._scanned_starts(number)

    def close(self) -> None:
        self._workers.close()
        self._reader.close()

    def _scanned_starts(self, number: int) -> Iterator[np.ndarray]:
        yield np.zeros(1, np.int64)
        length = self._stream.lengths[number]
        for first in range(0, length, _READS_PER_JOB * self._tokens_per_read(number)):
            places = self._next_places()
            self.separators[number] += len(places)
            starts = places + (first + self._shift)
            if len(starts) and not (starts[0] > 0 and starts[-1] < length):
                starts = starts[(starts > 0) & (starts < length)]
            yield starts

    def _next_places(self) -> np.ndarray:
        while len(self._jobs) <= 2 * self._threads and (read := next(self._reader, None)):
            width, signed = int(self._widths[read[0]]), bool(self._signed[read[0]])
            job = _native.ScanJob(read[1], width, signed, self._id)
            self._workers.submit(job)
            self._jobs.append(job)
        job = self._jobs.popleft()
        job.wait()
        return np.asarray(job.places())

    def _reads(self) -> Iterator[tuple[int, Extents]]:
        """Each job's shard and bytes."""
        jobs = self._stretches()
        while self._ids and (some := list(islice(jobs, _JOBS_LOCATED_TOGETHER))):
            pieces = [
                (number, start, min(starts.step, starts.stop - start))
                for number, starts in some
                for start in starts
            ]
            extents, first = self._ids.extents(*np.array(pieces, np.int64).T.copy())
            edges = first[offsets([len(starts) for _, starts in some])].tolist()
            for (number, _), own in zip(some, map(slice, edges, edges[1:]), strict=True):
                yield number, Extents(extents.file[own], extents.offset[own], extents.size[own])

    def _stretches(self) -> Iterator[tuple[int, range]]:
        """Each job's shard, and the tokens of its file at which the job's reads start."""
        for number in self._scanned:
            step, begin = self._tokens_per_read(number), int(self._stream.starts[number])
            end = begin + int(self._stream.lengths[number])
            for first in range(begin, end, step * _READS_PER_JOB):
                yield number, range(first, min(first + step * _READS_PER_JOB, end), step)

    def _tokens_per_read(self, number: int) -> int:
        return _READ // int(self._widths[number])


def _recorded_starts(shard: Shard) -> Iterator[np.ndarray]:
    assert shard._stored.bounds is not None
    end = shard.start + shard.num_tokens
    limit = end + 1 if end == shard._stored.num_tokens else end  # a file may end on empty ones
    for starts in shard._stored.bounds.starts(near=shard.start):
        yield starts[(starts >= shard.start) & (starts < limit)] - shard.start
        if starts[-1] >= limit:
            return
