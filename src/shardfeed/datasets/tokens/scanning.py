"""Finds where a shard's documents start: in its format's own record, or by its separators."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from shardfeed import _native
from shardfeed.datasets.tokens.joined import JoinedStreams
from shardfeed.datasets.tokens.shards import Stream
from shardfeed.formats.tokens.base import IDS
from shardfeed.storage.files import Extents
from shardfeed.storage.reading import ExtentReader, FileSet

_READ = 1 << 18  # bytes; they are still in the core's cache when they are searched
_READS_PER_JOB = 16


class ShardRange(NamedTuple):
    """Tokens of one shard, counted from the shard's own start."""

    shard: int
    begin: int
    end: int


class DocumentStarts(NamedTuple):
    """The documents that begin in a stretch, or after one of its separators."""

    starts: np.ndarray  # positions in the stream; an empty document repeats one
    separators: int = 0


class DocumentFinder:
    """Any thread may use it, and so may another machine that has the files."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __reduce__(self) -> tuple[Any, ...]:
        return DocumentFinder, (self._stream,)

    def find(self, stretches: Sequence[ShardRange]) -> list[DocumentStarts]:
        """A shard whose format records its documents must be one stretch."""
        indexed = self._stream.records["indexed"]
        scanned = iter(self._scanned([one for one in stretches if not indexed[one.shard]]))
        return [
            DocumentStarts(np.concatenate([*self.recorded(shard)]))
            if indexed[shard]
            else next(scanned)
            for shard, _, _ in stretches
        ]

    def recorded(self, number: int) -> Iterator[np.ndarray]:
        """Chunks of the starts of such a shard."""
        shard = self._stream.shard(number)
        assert shard._stored.bounds is not None
        end, origin = shard.start + shard.num_tokens, self._stream.edges[number] - shard.start
        limit = end + 1 if end == shard._stored.num_tokens else end  # a file may end on empty ones
        for starts in shard._stored.bounds.starts(near=shard.start):
            yield starts[(starts >= shard.start) & (starts < limit)] + origin
            if starts[-1] >= limit:
                return

    def _scanned(self, stretches: Sequence[ShardRange]) -> list[DocumentStarts]:
        if not stretches:
            return []
        stream, found = self._stream, []
        separator, shift = stream.separator or (0, 0)
        firsts = [self._cut(one, _READS_PER_JOB) for one in stretches]  # of each job
        with closing(ExtentReader(self._files, self._reads(stretches))) as reader:
            for (shard, begin, _), own in zip(stretches, firsts, strict=True):
                width, signed = (stream.records[name].item(shard) for name in ("width", "signed"))
                edge, end = stream.edges[shard : shard + 2]
                chunks, separators = [np.full(int(begin == 0), edge)], 0
                for first, (_, ranges) in zip(own, islice(reader, len(own)), strict=True):
                    job = _native.ScanJob(ranges, width, signed, separator)
                    job.wait()  # which runs it on this thread
                    starts = np.asarray(job.places()) + (edge + first + shift)
                    chunks.append(starts[slice(*starts.searchsorted([edge + 1, end]))])
                    separators += len(starts)
                found.append(DocumentStarts(np.concatenate(chunks), separators))
        return found

    def _reads(self, stretches: Sequence[ShardRange]) -> Iterator[tuple[None, Extents]]:
        """Each job's bytes."""
        pieces, jobs = list[tuple[int, int, int]](), list[int]()
        for one in stretches:
            firsts = self._cut(one, 1)
            jobs += range(len(pieces), len(pieces) + len(firsts), _READS_PER_JOB)
            pieces += [(one.shard, first, min(firsts.step, one.end - first)) for first in firsts]
        shard, start, count = np.array(pieces, np.int64).T.copy()
        extents, first = self._ids.extents(shard, start + self._stream.starts[shard], count)
        edges = first[[*jobs, len(pieces)]].tolist()
        for own in map(slice, edges, edges[1:]):
            yield None, Extents(extents.file[own], extents.offset[own], extents.size[own])

    def _cut(self, stretch: ShardRange, reads: int) -> range:
        width = self._stream.records["width"].item(stretch.shard)
        return range(stretch.begin, stretch.end, reads * (_READ // width))

    @cached_property
    def _ids(self) -> JoinedStreams:
        return JoinedStreams([self._stream], [IDS])

    @cached_property
    def _files(self) -> FileSet:
        return FileSet(self._ids.files)
