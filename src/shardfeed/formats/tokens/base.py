"""What a reader of a token format is given, and what it gives back."""

import hashlib
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardfeed._errors import DataError
from shardfeed.storage.files import File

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


class TokenFile(NamedTuple):
    """Where a file's tokens lie: end to end, from `data_offset` to the end of the file."""

    file: File
    format: str
    dtype: np.dtype
    data_offset: int
    num_tokens: int
    fingerprint: str
    bounds: Bounds | None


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
        return TokenFile(self.file, format, dtype, data_offset, count, fingerprint, bounds)


def corrupt(file: File | None, cause: str) -> DataError:
    return DataError(f"{file} is cut short or corrupt: {cause}. Copy or write it again.")


def check_size(file: File, expected: int, witness: object = "its header") -> None:
    if file.size != expected:
        raise corrupt(file, f"it has {file.size:,} bytes, but {witness} describes {expected:,}")
