"""Where a corpus's documents start: by arithmetic for 2-D shards, else from a cached index."""

import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from shardfeed import _native
from shardfeed._errors import warn
from shardfeed._progress import progress
from shardfeed.datasets.tokens.shards import Shard, Stream, offsets
from shardfeed.formats.tokens.base import CHUNK
from shardfeed.formats.tokens.npy import RowBounds
from shardfeed.storage.indexes import Index, IndexWriter, cached_index
from shardfeed.storage.reading import Extents, FileSet

_READ = 1 << 18  # bytes; they are still in the core's cache when they are searched
_READS_PER_JOB = 16


class Documents(ABC):
    """A stream's documents. Empty ones have no position, and are numbered apart."""

    count: int  # of those that are not empty
    empty: np.ndarray  # for each empty one, how many that are not empty precede it

    @abstractmethod
    def positions(self, numbers: np.ndarray) -> np.ndarray:
        """Where these documents start. Number `count` gives the stream's end."""

    def lengths(self) -> Iterator[np.ndarray]:
        """The length of each that is not empty, in chunks."""
        for first in range(0, self.count, CHUNK):
            yield np.diff(self.positions(np.arange(first, min(first + CHUNK, self.count) + 1)))


class _Rows(Documents):
    def __init__(self, stream: Stream, lengths: Sequence[int]) -> None:
        self._edges = stream.edges
        self._lengths = np.array([*lengths, 0], np.int64)
        self._firsts = offsets(stream.lengths // self._lengths[:-1])
        self.count = int(self._firsts[-1])
        self.empty = np.zeros(0, np.int64)

    def positions(self, numbers: np.ndarray) -> np.ndarray:
        shard = np.searchsorted(self._firsts, numbers, "right") - 1
        return np.asarray(
            self._edges[shard] + (numbers - self._firsts[shard]) * self._lengths[shard]
        )


class _Indexed(Documents):
    def __init__(self, stream: Stream) -> None:
        index = document_index(stream)
        self._starts = index["starts"]
        self.count = len(self._starts) - 1
        self.empty = index["empty"]

    def positions(self, numbers: np.ndarray) -> np.ndarray:
        return np.asarray(self._starts[numbers])


def documents(stream: Stream, needed_by: str) -> Documents:
    stream.require_documents(needed_by)
    bounds = [shard._stored.bounds for shard in stream.shards]
    lengths = [one.length for one in bounds if isinstance(one, RowBounds)]
    return _Rows(stream, lengths) if len(lengths) == len(bounds) else _Indexed(stream)


def stream_index(
    kind: str, stream: Stream, settings: object, build: Callable[[IndexWriter], None]
) -> Index:
    """A cached index that depends on a stream's documents, and on `settings`."""
    stored = [shard._stored for shard in stream.shards]
    files = [one.file for one in stored]
    files += [one.bounds.side_file for one in stored if one.bounds and one.bounds.side_file]
    separator = None if all(one.bounds for one in stored) else stream.separator
    return cached_index(kind, files, [stream.identity, separator, settings], build)


def document_index(stream: Stream) -> Index:
    """`starts` holds the rising positions of documents, and then the stream's end."""
    index = stream_index("documents-1", stream, None, lambda writer: _build(stream, writer))
    if stream.separator and index.facts["separators"] == 0:
        warn(
            f"The separator {stream.separator[0]} never occurs in {stream}, so each shard is one "
            "document. Check eos, bos and dtype."
        )
    return index


def _build(stream: Stream, writer: IndexWriter) -> None:
    count = 0
    writer.append("empty", [])
    with progress("Indexing documents", stream.num_tokens, "tokens") as advance:
        scanner = _Scanner(stream)
        try:
            for shard, edge in zip(stream.shards, stream.edges.tolist(), strict=False):
                # A start is known to be an empty document's only once the next one is seen.
                last, reported = np.zeros(0, np.int64), 0
                chunks = _stored_starts(shard) if shard._stored.bounds else scanner.starts(shard)
                for chunk in chunks:
                    starts = np.concatenate([last, chunk])
                    count += _append(writer, starts, edge, count)
                    last = starts[-1:]
                    if len(last):
                        advance(int(last[0]) - reported)
                        reported = int(last[0])
                count += _append(writer, np.append(last, shard.num_tokens), edge, count)
                advance(shard.num_tokens - reported)
        finally:
            scanner.close()
    writer.append("starts", [stream.num_tokens])
    writer.facts["separators"] = scanner.separators


def _append(writer: IndexWriter, edges: np.ndarray, position: int, count: int) -> int:
    """Record the documents between `edges`, and return how many of them are not empty."""
    filled = edges[1:] > edges[:-1]
    writer.append("starts", edges[:-1][filled] + position)
    if not filled.all():
        writer.append("empty", count + np.cumsum(filled)[~filled])
    return int(np.count_nonzero(filled))


def _stored_starts(shard: Shard) -> Iterator[np.ndarray]:
    """Documents' starts, from the shard's own, as its format records them."""
    assert shard._stored.bounds is not None
    end = shard.start + shard.num_tokens
    limit = end + 1 if end == shard._stored.num_tokens else end  # a file may end on empty ones
    for starts in shard._stored.bounds.starts(near=shard.start):
        yield starts[(starts >= shard.start) & (starts < limit)] - shard.start
        if starts[-1] >= limit:
            return


class _Scanner:
    """Finds separators in the shards that have no index, on threads that run ahead."""

    def __init__(self, stream: Stream) -> None:
        self._shards = [shard for shard in stream.shards if not shard._stored.bounds]
        self._id, self._shift = stream.separator or (0, 0)
        self.separators = 0 if self._shards else None
        self._threads = min(os.cpu_count() or 1, 8) if self._shards else 0
        self._workers = _native.Workers(self._threads)
        self._reader = FileSet([s._stored.file for s in self._shards]).reader(self._extents())
        self._pending = self._extents()
        self._jobs: deque[_native.ScanJob] = deque()

    def starts(self, shard: Shard) -> Iterator[np.ndarray]:
        """Documents' starts, from the shard's own. Shards must be asked for in order."""
        yield np.zeros(1, np.int64)
        for first in range(0, shard.num_tokens, _READ * _READS_PER_JOB // shard.dtype.itemsize):
            places = self._next_places()
            self.separators = (self.separators or 0) + len(places)
            starts = places + (first + self._shift)
            yield starts[(starts > 0) & (starts < shard.num_tokens)]

    def close(self) -> None:
        self._workers.close()
        self._reader.close()

    def _next_places(self) -> np.ndarray:
        while len(self._jobs) <= 2 * self._threads and (extents := next(self._pending, None)):
            dtype = self._shards[extents.file[0]].dtype
            ranges = self._reader.stage(extents)
            self._jobs.append(_native.ScanJob(ranges, dtype.itemsize, dtype.kind == "i", self._id))
            self._workers.submit(self._jobs[-1])
        job = self._jobs.popleft()
        job.wait()
        return np.asarray(job.places())

    def _extents(self) -> Iterator[Extents]:
        for number, shard in enumerate(self._shards):
            begin = shard._stored.data_offset + shard.start * shard.dtype.itemsize
            end = begin + shard.num_tokens * shard.dtype.itemsize
            for first in range(begin, end, _READ * _READS_PER_JOB):
                offset = np.arange(first, min(first + _READ * _READS_PER_JOB, end), _READ)
                yield Extents(np.full(len(offset), number), offset, np.minimum(end - offset, _READ))
