"""What a reader of a token format is given, and what it gives back."""

import hashlib
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from shardfeed._errors import DataError
from shardfeed.formats.tokens.runs import ByteRuns, Runs
from shardfeed.storage.files import File

if TYPE_CHECKING:
    import pyarrow as pa

# The ranges that are hashed. They are part of stored states, so they never change.
_HEAD = 2048
_SAMPLE = 1024

CHUNK = 1 << 18  # documents that are read from a format's index at a time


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


class Columns(ABC):
    """The columns that describe a file's documents, for `Corpus.where`."""

    file: File  # that holds them
    names: tuple[str, ...]

    @abstractmethod
    def read(self, names: Sequence[str]) -> Iterator["pa.Table"]:
        """These columns, with one row for each document of the file, empty ones included."""


class Mask(NamedTuple):
    """How a loss mask is stored. Its entry i says whether token i is learnt."""

    name: str  # of its column or side file
    dtype: np.dtype
    labels: bool  # whether an entry is -100 or the token's id; else it is 0 or not


class TokenFile(NamedTuple):
    """A shard: runs of ids, and the side channels that go with them."""

    file: File
    format: str
    dtype: np.dtype
    fingerprint: str
    runs: Runs
    sources: tuple[File, ...]  # what the runs point into: `file`, a side file, or decoded units
    bounds: Bounds | None = None
    mask: Mask | None = None
    columns: Columns | None = None

    @property
    def num_tokens(self) -> int:
        return int(self.runs.position[-1])

    @property
    def data_offset(self) -> int:
        return int(self.runs.offset[0])

    def read(self, start: int, end: int) -> np.ndarray:
        """The ids of the tokens from `start` to before `end`, as they are stored."""
        runs = self._cut(start, end)
        return self._values(runs.file, runs.offset, runs.tokens, self.dtype)

    def read_mask(self, start: int, end: int) -> np.ndarray | None:
        """Whether each of those tokens is learnt, or None if the file has no mask."""
        runs = self._cut(start, end)
        if self.mask is None or runs.mask_file is None or runs.mask_offset is None:
            return None
        values = self._values(runs.mask_file, runs.mask_offset, runs.tokens, self.mask.dtype)
        return np.asarray(values != (-100 if self.mask.labels else 0))

    def _cut(self, start: int, end: int) -> ByteRuns:
        mask_width = np.array([self.mask.dtype.itemsize]) if self.mask else None
        width = np.array([self.dtype.itemsize])
        return self.runs.cut(np.array([start]), np.array([end - start]), width, mask_width)

    def _values(
        self, files: np.ndarray, places: np.ndarray, counts: np.ndarray, dtype: np.dtype
    ) -> np.ndarray:
        parts = []
        runs = zip(files.tolist(), places.tolist(), (counts * dtype.itemsize).tolist(), strict=True)
        for file, ranges in groupby(runs, itemgetter(0)):
            parts += self.sources[file].read_ranges([one[1:] for one in ranges])
        return np.frombuffer(b"".join(parts), dtype)


class Look(NamedTuple):
    """The one look that opening takes at a file: its head, middle and tail."""

    file: File
    samples: list[bytes]  # each starts at a multiple of 8
    dtype: np.dtype | None  # the user's

    @classmethod
    def at(cls, file: File, dtype: np.dtype | None) -> "Look":
        ranges = [(0, file.size)]
        if file.size > _HEAD + 2 * _SAMPLE:
            middle, tail = file.size // 16 * 8, (file.size - _SAMPLE) // 8 * 8
            ranges = [(0, _HEAD), (middle, _SAMPLE), (tail, file.size - tail)]
        return cls(file, file.read_ranges(ranges) if file.size else [b""], dtype)

    @property
    def head(self) -> bytes:
        return self.samples[0]

    def looks_32_bit(self) -> bool:
        """Whether, read as uint16, every second id would be 0 to 3 and the others would not."""
        if self.file.size % 4:
            return False
        data = b"".join(self.samples)
        if data[3::4].strip(b"\0") or data[2::4].strip(b"\0\1\2\3"):
            return False
        return bool(np.count_nonzero(np.frombuffer(data, "<u2")[::2] > 3) >= 8)

    def found(
        self, format: str, dtype: np.dtype, data_offset: int = 0, bounds: Bounds | None = None
    ) -> TokenFile:
        count, spare = divmod(self.file.size - data_offset, dtype.itemsize)
        if spare:
            raise DataError(
                f"{self.file} has {self.file.size:,} bytes, which is no whole number of {dtype} "
                "tokens. It is cut short, or dtype is wrong."
            )
        fingerprint = hashlib.blake2b(b"".join(self.samples), digest_size=8).hexdigest()
        runs = Runs.of([count], data_offset)
        return TokenFile(self.file, format, dtype, fingerprint, runs, (self.file,), bounds)


def corrupt(file: File | None, cause: str) -> DataError:
    return DataError(f"{file} is cut short or corrupt: {cause}. Copy or write it again.")


def check_size(file: File, expected: int, witness: object = "its header") -> None:
    if file.size != expected:
        raise corrupt(file, f"it has {file.size:,} bytes, but {witness} describes {expected:,}")
