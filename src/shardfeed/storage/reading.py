"""Hands the byte ranges of batches to the native kernels."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardfeed import _native
from shardfeed.storage.files import File


class Extents(NamedTuple):
    """Byte ranges, as three int64 arrays of one length."""

    file: np.ndarray  # places in a `FileSet`
    offset: np.ndarray
    size: np.ndarray


class FileSet:
    """The files that a batcher reads."""

    def __init__(self, files: Sequence[File]) -> None:
        self.files = files
        self._table = _native.FileTable(
            [file.path for file in files],
            [file.size for file in files],
            [int(file.version) for file in files],
        )

    def __reduce__(self) -> tuple[type, tuple[Sequence[File]]]:
        return FileSet, (self.files,)

    def reader(self, upcoming: Iterator[Extents] | None = None) -> "Reader":
        """A reader for one thread.

        `upcoming` lazily yields, call for call, what `Reader.stage` will be given. It may be
        endless. A reader draws on it as far ahead as is useful, which for a disk is not at all.
        """
        return Reader(self._table)

    def expect_scattered_reads(self, size: int) -> None:
        """Warn if reads of `size` bytes from all over the files will be slow or dear."""


class Reader:
    def __init__(self, table: _native.FileTable) -> None:
        self._table = table

    def stage(self, extents: Extents) -> _native.Ranges:
        """Wait until a kernel can read `extents` with no help from Python."""
        return _native.Ranges(self._table, *extents)

    def close(self) -> None:
        """Stop fetching, and make a waiting `stage` return or raise. Any thread may call it."""
