"""What the layers above know of a file and of the place that keeps it."""

import io
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

import numpy as np

from shardfeed._errors import DataError

T = TypeVar("T")
R = TypeVar("R")

TO_THE_END = -1  # as the size of a range of a loose file

_QUICK_LOOK = 100e-6  # seconds
_LOOKS_JUDGED_TOGETHER = 1024


class Store(ABC):
    """A file system or a bucket. Paths are whole: absolute, or URLs. Stores can be pickled."""

    @abstractmethod
    def stat(self, path: str) -> "File | None":
        """The file at `path`, or None if there is nothing or a folder."""

    @abstractmethod
    def listdir(self, path: str) -> list[str] | None:
        """The names of the files and folders in a folder, or None if `path` is not one."""

    @abstractmethod
    def read(self, file: "File", ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """The bytes of each (offset, length), whole. A `DataError` if the file has changed."""

    @abstractmethod
    def write(self, path: str, source: Path) -> None:
        """Copy a local file to `path`, where it appears whole or not at all."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """Delete a file."""

    def actual(self, file: "File") -> "File":
        """The file with its own time or ETag as its version. See `DeferredStore`."""
        return file

    def is_folder(self, path: str) -> bool:
        """Whether `path` is a folder. On a disk this is quick, however many files it holds."""
        return self.listdir(path) is not None

    def glance(self, path: str, looks: int) -> list[str] | None:
        """`listdir`, or None if that is refused or would cost far more than `looks` of `stat`."""
        try:
            return self.listdir(path)
        except DataError:
            return None

    def hides(self, path: str) -> bool:
        """Whether `stat` found nothing at `path` only because it was refused."""
        return False

    def as_written(self, path: str) -> str | None:
        """The whole path that `path` means as it stands, when a manifest in this store names it.

        None for a bucket: a manifest from elsewhere may not name this machine's files.
        """
        return None

    def why_missing(self) -> str:
        """A sentence to add to the news that a path names nothing."""
        return ""


class Overlay(Store):
    """Reads its files in a way of its own, and passes all else to the store `beneath`."""

    def __init__(self, beneath: Store) -> None:
        self.beneath = beneath

    def stat(self, path: str) -> "File | None":
        return self.beneath.stat(path)

    def listdir(self, path: str) -> list[str] | None:
        return self.beneath.listdir(path)

    def write(self, path: str, source: Path) -> None:
        self.beneath.write(path, source)

    def remove(self, path: str) -> None:
        self.beneath.remove(path)


@dataclass(slots=True, unsafe_hash=True)  # never changed, but `frozen` makes each slow to create
class File:
    """One version of a file. Reading it after a change is a `DataError`, never other bytes."""

    path: str  # safe to show and to store: it holds no secret
    size: int
    version: str  # the modification time in nanoseconds, or the ETag
    store: Store = field(compare=False, repr=False)
    # A hash of a local file's change time and inode; else 0. Unlike `version`, it tells a rewrite
    # that kept the size and time, but no copy keeps it. So it is for the keys of the cache alone.
    change: int = field(default=0, compare=False)

    def __str__(self) -> str:
        return self.path

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def folder(self) -> str:
        return self.path.rpartition("/")[0]

    def sibling(self, name: str) -> "File | None":
        """The file called `name` in the same folder, if there is one."""
        return self.store.stat(f"{self.folder}/{name}")

    def read(self, offset: int = 0, length: int | None = None) -> bytes:
        """Exactly `length` bytes from `offset`; by default, all to the end."""
        return self.read_ranges([(offset, self.size - offset if length is None else length)])[0]

    def read_ranges(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        # Checked first, so that no header can ask for more memory than its file justifies.
        for offset, length in ranges:
            if not 0 <= offset <= offset + length <= self.size:
                raise DataError(
                    f"{self}: bytes {offset:,} to {offset + length:,} are needed, but the file has "
                    f"{self.size:,}. It is cut short or corrupt: copy or write it again."
                )
        return self.store.read(self, ranges)

    def open(self, buffer_size: int = 1 << 20) -> BinaryIO:
        """A seekable stream over the file, for libraries that want one."""
        return io.BufferedReader(_RawFile(self), buffer_size)


class LooseFile(NamedTuple):
    """A file that is not looked at until a batch needs it."""

    store: Store
    path: str


class Extents(NamedTuple):
    """Byte ranges, as three int64 arrays of one length.

    `file` holds places in a `FileSet`. The number `len(file_set.files) + k` means `loose[k]`, and
    such a range may have the size `TO_THE_END`.
    """

    file: np.ndarray
    offset: np.ndarray
    size: np.ndarray
    loose: Sequence[File | LooseFile] = ()


# The extents that come so many (1 or more) after those being staged. None past the last ones, and
# where finding them failed: that fault is raised when its turn comes.
Ahead = Callable[[int], Extents | None]


class _RawFile(io.RawIOBase):
    """The unbuffered stream beneath `File.open`."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._file.size)[whence])
        return self._at

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        length = max(0, min(len(buffer), self._file.size - self._at))
        if length:
            buffer[:length] = self._file.read(self._at, length)
            self._at += length
        return length


def refuse_lfs_pointer(file: File, head: bytes) -> None:
    """`head` is the file's first bytes: 23 or more, if it has them."""
    if head.startswith(b"version https://git-lfs"):
        raise DataError(f"{file} is a Git LFS pointer, not the data. Run git lfs pull.")


def for_each(look: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Apply `look`, which reads a little, to each item in order.

    Threads hide the latency of a network but slow a warm disk down, so they take over only once
    many looks have been slow, and have spent most of their time waiting. A busy processor makes
    only a few slow.
    """
    results: list[R] = []
    for done, item in enumerate(items):
        if done % _LOOKS_JUDGED_TOGETHER == 0:
            slow, began, busy = 0, time.perf_counter(), time.thread_time()
        before = time.perf_counter()
        results.append(look(item))
        if (now := time.perf_counter()) - before < _QUICK_LOOK:
            continue
        slow += 1
        waited = now - began > 0.02 + 4 * (time.thread_time() - busy)
        if waited and 8 * slow > done % _LOOKS_JUDGED_TOGETHER and done + 1 < len(items):
            pool = ThreadPoolExecutor(32, thread_name_prefix="shardfeed-open")
            try:
                return [*results, *pool.map(look, items[done + 1 :])]
            finally:
                pool.shutdown(cancel_futures=True)
    return results
