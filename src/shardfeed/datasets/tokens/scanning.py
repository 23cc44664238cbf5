"""Finds where a shard's documents start: in its format's own record, or by its separators."""

import os
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from shardfeed import _native
from shardfeed.datasets.tokens.shards import Shard, Stream
from shardfeed.storage.files import Extents
from shardfeed.storage.reading import FileSet

_READ = 1 << 18  # bytes; they are still in the core's cache when they are searched
_READS_PER_JOB = 16


class DocumentFinder:
    """Finds the documents of the stream's shards with these numbers, which rise.

    Separators are searched for on threads that run ahead, so ask for each shard in turn.
    """

    def __init__(self, stream: Stream, numbers: Sequence[int]) -> None:
        self.separators = np.zeros(len(stream.paths), np.int64)  # found so far, in each shard
        self._stream = stream
        self._scanned = [number for number in numbers if not stream.records["indexed"][number]]
        self._id, self._shift = stream.separator or (0, 0)
        self._threads = min(os.cpu_count() or 1, 8) if self._scanned else 0
        self._workers = _native.Workers(self._threads)
        files = FileSet(stream.files if self._scanned else [])
        self._reader = files.reader(extents for _, extents in self._reads())
        self._pending = self._reads()
        self._jobs: deque[_native.ScanJob] = deque()

    def starts(self, number: int) -> Iterator[np.ndarray]:
        """Chunks of documents' starts, counted from the shard's own. An empty one repeats."""
        if self._stream.records["indexed"][number]:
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
            yield starts[(starts > 0) & (starts < length)]

    def _next_places(self) -> np.ndarray:
        while len(self._jobs) <= 2 * self._threads and (read := next(self._pending, None)):
            record, ranges = self._stream.records[read[0]], self._reader.stage(read[1])
            job = _native.ScanJob(ranges, int(record["width"]), bool(record["signed"]), self._id)
            self._workers.submit(job)
            self._jobs.append(job)
        job = self._jobs.popleft()
        job.wait()
        return np.asarray(job.places())

    def _reads(self) -> Iterator[tuple[int, Extents]]:
        """Each job's shard and bytes."""
        stream = self._stream
        for number in self._scanned:
            step, begin = self._tokens_per_read(number), int(stream.starts[number])
            end = begin + int(stream.lengths[number])
            for first in range(begin, end, step * _READS_PER_JOB):
                start = np.arange(first, min(first + step * _READS_PER_JOB, end), step)
                shard = np.full(len(start), number)
                runs = stream.byte_runs(shard, start, np.minimum(end - start, step))
                size = runs.tokens * stream.records["width"][number]
                yield number, Extents(runs.file, runs.offset, size)

    def _tokens_per_read(self, number: int) -> int:
        return _READ // int(self._stream.records["width"][number])


def _recorded_starts(shard: Shard) -> Iterator[np.ndarray]:
    assert shard._stored.bounds is not None
    end = shard.start + shard.num_tokens
    limit = end + 1 if end == shard._stored.num_tokens else end  # a file may end on empty ones
    for starts in shard._stored.bounds.starts(near=shard.start):
        yield starts[(starts >= shard.start) & (starts < limit)] - shard.start
        if starts[-1] >= limit:
            return
