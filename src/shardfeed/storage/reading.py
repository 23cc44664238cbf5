"""Hands the byte ranges of batches to the native kernels."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardfeed import _native
from shardfeed._errors import warn
from shardfeed.storage.files import File
from shardfeed.storage.remote.fetcher import Fetcher, RemoteFiles
from shardfeed.storage.remote.store import RemoteStore

_WORTH_A_REQUEST = 1 << 16  # a read this long spends more time on bytes than on being asked for


class Extents(NamedTuple):
    """Byte ranges, as three int64 arrays of one length."""

    file: np.ndarray  # places in a `FileSet`
    offset: np.ndarray
    size: np.ndarray


class FileSet:
    """The files that a batcher reads."""

    def __init__(self, files: Sequence[File]) -> None:
        self.files = files
        remote = [isinstance(file.store, RemoteStore) for file in files]
        self._table = _native.FileTable(
            [file.path for file in files],
            [file.size for file in files],
            [0 if far else int(file.version) for file, far in zip(files, remote, strict=True)],
        )
        self._remote = RemoteFiles(files, remote) if any(remote) else None
        self.costly = any(remote)  # whether a read in vain takes noticeable time, or money

    def __reduce__(self) -> tuple[type, tuple[Sequence[File]]]:
        return FileSet, (self.files,)

    def reader(
        self,
        upcoming: Iterator[Extents] | None = None,
        clustered: bool = False,
        endless: bool = False,
    ) -> "Reader":
        """A reader for one thread.

        `upcoming` lazily yields, call for call, what `Reader.stage` will be given; say if it is
        `endless`. A reader draws on it as far ahead as is useful, which for a disk is not at all.
        `clustered` promises that the neighbours of a short read are read soon, so that a disk
        should bring them in together.
        """
        fetcher = Fetcher(self._remote, upcoming, endless) if self._remote else None
        return Reader(self._table, fetcher, clustered)

    def expect_scattered_reads(self, size: int) -> None:
        """Warn if reads of `size` bytes from all over the files will be slow or dear."""
        if self._remote and size < _WORTH_A_REQUEST:
            warn(
                f"A full shuffle reads {self._remote.size / 2**20:,.0f} MiB of remote files, such "
                f"as {self._remote.first}, in pieces of {size:,} bytes: up to "
                f"{self._remote.size // max(size, 1):,} requests an epoch, which are slow and may "
                'each be billed. Pass shuffle="local" to fetch whole blocks.'
            )


class Reader:
    def __init__(self, table: _native.FileTable, fetcher: Fetcher | None, clustered: bool) -> None:
        self._table = table
        self._fetcher = fetcher
        self._clustered = clustered

    def stage(self, extents: Extents) -> _native.Ranges:
        """Wait until a kernel can read `extents` with no help from Python."""
        ranges = _native.Ranges(self._table, *extents, clustered=self._clustered)  # checks them
        if self._fetcher is None:
            return ranges
        staged = self._fetcher.gather(extents)
        return _native.Ranges(self._table, *extents, *staged, clustered=self._clustered)

    def close(self) -> None:
        """Stop fetching, and make a waiting `stage` return or raise. Any thread may call it."""
        if self._fetcher:
            self._fetcher.close()
