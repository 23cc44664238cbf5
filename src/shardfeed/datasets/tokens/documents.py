"""Where a corpus's documents lie: by arithmetic for rows of one length, else by a cached index."""

from collections.abc import Iterator

import numpy as np

from shardfeed.datasets.tokens.document_index import document_index
from shardfeed.datasets.tokens.shards import Stream, read_tokens
from shardfeed.formats.tokens.base import CHUNK
from shardfeed.formats.tokens.runs import offsets


class Documents:
    """Documents of a stream, numbered as users know them: the empty ones count."""

    def __init__(self, starts: np.ndarray, empty: np.ndarray, num_tokens: int) -> None:
        self._starts = starts  # of each, and then the stream's end
        self.empty = empty  # their numbers
        self._filled_before = empty - np.arange(len(empty))
        self.count, self.num_tokens = len(starts) - 1, num_tokens

    def spans(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The positions and the lengths of these documents."""
        positions = self._starts[numbers]
        return positions, self._starts[numbers + 1] - positions

    def containing(self, positions: np.ndarray) -> np.ndarray:
        """The number of the document that holds each of these tokens."""
        return np.searchsorted(self._starts, positions, "right") - 1

    def filled_spans(self, first: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        """The `spans` of those with these places among the documents that are not empty."""
        if type(self) is Documents and not len(self.empty):  # far quicker
            starts = self._starts[first : end + 1]
            return starts[:-1], np.diff(starts)
        return self.spans(self.among_filled(np.arange(first, end)))

    def in_stream(self, numbers: np.ndarray) -> np.ndarray:
        """The numbers of these documents among all of the stream's."""
        return numbers

    def span(self, number: int) -> tuple[int, int]:
        positions, lengths = self.spans(np.array([number]))
        return int(positions[0]), int(lengths[0])

    def chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The `spans` of all, in order."""
        for first in range(0, self.count, CHUNK):
            yield self.spans(np.arange(first, min(first + CHUNK, self.count)))

    @property
    def filled(self) -> int:
        """How many are not empty."""
        return self.count - len(self.empty)

    def among_filled(self, places: np.ndarray) -> np.ndarray:
        """The numbers of the documents that have these places among those that are not empty."""
        return places + np.searchsorted(self._filled_before, places, "right")


class _FixedRows(Documents):
    """The documents of shards that each hold rows of one length."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream.edges, np.zeros(0, np.int64), stream.num_tokens)
        self._lengths = stream.records["row_length"]
        self._firsts = offsets(stream.lengths // self._lengths)
        self.count = int(self._firsts[-1])

    def spans(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shard = np.searchsorted(self._firsts, numbers, "right") - 1
        lengths = self._lengths[shard]
        return self._starts[shard] + (numbers - self._firsts[shard]) * lengths, lengths

    def containing(self, positions: np.ndarray) -> np.ndarray:
        shard = super().containing(positions)
        within = (positions - self._starts[shard]) // self._lengths[shard]
        return np.asarray(self._firsts[shard] + within)


def documents(stream: Stream, needed_by: str) -> Documents:
    """All documents of a stream. `needed_by` begins the error if their starts are not known."""
    stream.require_documents(needed_by)
    if stream.records["row_length"].all():
        return _FixedRows(stream)
    index = document_index(stream)
    return Documents(index["starts"], index["empty"], stream.num_tokens)


def read_span(stream: Stream, position: int, length: int) -> np.ndarray:
    """Tokens of one shard, as int64."""
    if not length:
        return np.zeros(0, np.int64)
    (shard,), (start,) = (array.tolist() for array in stream.locate(np.array([position])))
    return read_tokens(stream.shard(shard), start, start + length, stream.vocab_size)
