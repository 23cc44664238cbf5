"""What a reader of a token format gives back: a `TokenFile`, and its parts."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from shardfeed._errors import DataError
from shardfeed.formats.tokens.runs import Runs
from shardfeed.storage.files import File

if TYPE_CHECKING:
    import pyarrow as pa

CHUNK = 1 << 18  # documents that are read from a format's index at a time
NOT_LEARNT = -100  # in a column of labels


class Bounds(ABC):
    """A format's own record of where documents start."""

    side_file: File | None = None

    @abstractmethod
    def starts(self, near: int = 0) -> Iterator[np.ndarray]:
        """Each document's first token, in order and in chunks. An empty one repeats a value.

        It may pass over early documents, but not over the last that starts before token `near`.
        """


class SeekableBounds(Bounds):
    """Bounds of which any stretch can be read."""

    def __init__(self, side_file: File | None, count: int, num_tokens: int) -> None:
        self.side_file = side_file
        self._count = count
        self._num_tokens = num_tokens

    @abstractmethod
    def _read(self, first: int, last: int) -> np.ndarray:
        """The starts of the documents from `first` to before `last`, as int64."""

    def starts(self, near: int = 0) -> Iterator[np.ndarray]:
        firsts = range(0, self._count, CHUNK)
        skipped = bisect_left(firsts, near, 1, key=lambda i: self._read(i, i + 1)[0]) if near else 1
        previous = 0
        for first in firsts[skipped - 1 :]:
            starts = self._read(first, min(first + CHUNK, self._count))
            wrong = (np.diff(starts, prepend=previous) < 0) | (starts > self._num_tokens)
            wrong[0] |= first == 0 and starts[0] != 0
            if wrong.any():
                where = first + int(wrong.argmax())
                raise corrupt(self.side_file, f"document {where:,} starts out of order")
            previous = starts[-1]
            yield starts


class RowBounds(SeekableBounds):
    """Documents that all have one length."""

    def __init__(self, rows: int, length: int) -> None:
        super().__init__(None, rows, rows * length)
        self.length = length

    def _read(self, first: int, last: int) -> np.ndarray:
        return np.arange(first, last, dtype=np.int64) * self.length


class Columns(ABC):
    """The columns that describe a file's documents, for `Corpus.where`."""

    file: File  # that holds them

    @property
    @abstractmethod
    def names(self) -> tuple[str, ...]:
        """The columns that hold one value a document."""

    @abstractmethod
    def read(self, names: Sequence[str]) -> Iterator["pa.Table"]:
        """These columns, with one row for each document of the file, empty ones included."""


class Mask(NamedTuple):
    """How a loss mask is stored. Its entry i says whether token i is learnt."""

    name: str  # of its columns, or of its kind of side file
    width: int  # of an entry, in bytes
    labels: bool  # whether an entry is -100 or the token's id; else it is 0 or not
    side_file: File | None = None  # None if it lies in the same file as the ids


class TokenFile(NamedTuple):
    """A shard: runs of ids, and the side channels that go with them."""

    file: File
    format: str
    dtype: np.dtype
    fingerprint: str
    runs: Runs
    source: File  # what the runs point into: `file` itself, or its decoded form
    bounds: Bounds | None = None
    mask: Mask | None = None
    columns: Columns | None = None
    column: str | None = None  # that holds the ids, in a container
    groups: np.ndarray | None = None  # a container's groups of rows: the key and tokens of each
    doubts: tuple[str, ...] = ()  # warnings for the user, to follow the file's name

    @property
    def num_tokens(self) -> int:
        return int(self.runs.position.item(-1) - self.runs.position.item(0))

    def read(self, start: int, end: int) -> np.ndarray:
        """The ids of the tokens from `start` to before `end`, as they are stored."""
        return self._values(self.source, self.runs.offset, self.dtype, start, end)

    def read_mask(self, start: int, end: int) -> np.ndarray | None:
        """Whether each of those tokens is learnt, or None if the file has no mask."""
        if self.mask is None:
            return None
        source, dtype = self.mask.side_file or self.source, np.dtype(f"<i{self.mask.width}")
        values = self._values(source, self.runs.mask_offset, dtype, start, end)
        if self.mask.labels:
            return learnt_labels(self.file, self.mask.name, values, self.read(start, end))
        return values.astype(bool)

    def _values(
        self, source: File, places: np.ndarray, dtype: np.dtype, start: int, end: int
    ) -> np.ndarray:
        if start >= end:
            return np.zeros(0, dtype)
        position = self.runs.position[:1] + start
        parts = self.runs.cut(self.runs.find(position), position, np.array([end - start]))
        begins = places[parts.run] + parts.skipped * dtype.itemsize
        ranges = zip(begins.tolist(), (parts.tokens * dtype.itemsize).tolist(), strict=True)
        return np.frombuffer(b"".join(source.read_ranges(list(ranges))), dtype)


def learnt_labels(file: File, name: str, labels: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Which tokens a column of labels marks as learnt."""
    learnt: np.ndarray = labels != NOT_LEARNT
    if (wrong := learnt & (labels != ids)).any():
        at = int(wrong.argmax())
        raise DataError(
            f"{file}: the column {name!r} has {labels[at]} where the token is {ids[at]}. A label "
            "must be -100 or the token itself; labels that are shifted already would be shifted "
            "twice. Write them unshifted, or pass mask=False to learn every token."
        )
    return learnt


def corrupt(file: File | None, cause: str) -> DataError:
    return DataError(f"{file} is cut short or corrupt: {cause}. Copy or write it again.")


def check_size(file: File, expected: int, witness: object = "its header") -> None:
    if file.size != expected:
        raise corrupt(file, f"it has {file.size:,} bytes, but {witness} describes {expected:,}")
