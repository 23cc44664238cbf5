"""Where a corpus's documents lie: by arithmetic for rows of one length, else by a cached index."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator

import numpy as np

from shardfeed.datasets.tokens.document_index import document_index
from shardfeed.datasets.tokens.shards import Stream
from shardfeed.formats.tokens.base import CHUNK
from shardfeed.formats.tokens.runs import offsets


class Documents(ABC):
    """A stream's documents.

    Those that hold tokens are numbered from 0 to `count`. A document's *index*, by which users know
    it, counts the empty ones too.
    """

    count: int
    num_tokens: int
    empty: np.ndarray  # for each empty one, how many that are not empty precede it

    @abstractmethod
    def positions(self, numbers: np.ndarray) -> np.ndarray:
        """Where these documents start. Number `count` gives the stream's end."""

    def spans(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The positions and the lengths of these documents."""
        positions = self.positions(numbers)
        return positions, self.positions(numbers + 1) - positions

    def chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The `spans` of all that are not empty, in order."""
        for first in range(0, self.count, CHUNK):
            yield self.spans(np.arange(first, min(first + CHUNK, self.count)))

    def lengths(self) -> Iterator[np.ndarray]:
        return (lengths for _, lengths in self.chunks())

    def number_of(self, index: int) -> int | None:
        """The number of the document with this index, or None if it is empty."""
        empty = self.empty  # the i-th of them has the index empty[i] + i
        before = bisect_left(range(len(empty)), index, key=lambda i: empty[i] + i)
        return None if before < len(empty) and empty[before] + before == index else index - before

    def span(self, number: int) -> tuple[int, int]:
        positions, lengths = self.spans(np.array([number]))
        return int(positions[0]), int(lengths[0])


class _FixedRows(Documents):
    """The documents of shards that each hold rows of one length."""

    def __init__(self, stream: Stream) -> None:
        self._edges = stream.edges
        self._lengths = np.append(stream.records["row_length"], 0)
        self._firsts = offsets(stream.lengths // self._lengths[:-1])
        self.count, self.num_tokens = int(self._firsts[-1]), stream.num_tokens
        self.empty = np.zeros(0, np.int64)

    def positions(self, numbers: np.ndarray) -> np.ndarray:
        shard = np.searchsorted(self._firsts, numbers, "right") - 1
        return np.asarray(
            self._edges[shard] + (numbers - self._firsts[shard]) * self._lengths[shard]
        )


class _IndexedDocuments(Documents):
    """The documents that the cached index lists."""

    def __init__(self, stream: Stream) -> None:
        index = document_index(stream)
        self._starts, self.empty = index["starts"], index["empty"]
        self.count, self.num_tokens = len(self._starts) - 1, stream.num_tokens

    def positions(self, numbers: np.ndarray) -> np.ndarray:
        return np.asarray(self._starts[numbers])


def documents(stream: Stream, needed_by: str) -> Documents:
    """All documents of a stream. `needed_by` begins the error if their starts are not known."""
    stream.require_documents(needed_by)
    return _FixedRows(stream) if stream.records["row_length"].all() else _IndexedDocuments(stream)
