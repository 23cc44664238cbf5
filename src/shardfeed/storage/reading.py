"""Hands the byte ranges of batches to the kernels."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import TypeVar

import numpy as np

from shardfeed import _native
from shardfeed._buffers import BufferPool, aligned_bytes
from shardfeed._errors import warn
from shardfeed.storage.cache import cache_limit
from shardfeed.storage.decoded import HELD_IN_MEMORY, DecodedFiles, DecodedStore, Decoder
from shardfeed.storage.deferred import DeferredStore
from shardfeed.storage.file_list import FileList
from shardfeed.storage.files import Extents, File, Store, for_each
from shardfeed.storage.local import LocalStore
from shardfeed.storage.loose import LooseReader
from shardfeed.storage.remote.fetcher import Fetcher
from shardfeed.storage.remote.store import RemoteStore
from shardfeed.storage.segments import CELL
from shardfeed.storage.spans import FileLine

T = TypeVar("T")

_CHUNKS_ALIVE = 4  # being staged, planned ahead and in use
_WORTH_A_REQUEST = 1 << 16  # a read this long spends more time on bytes than on being asked for


class FileSet:
    """The files that a batcher reads. `loose` holds the stores of any loose files."""

    def __init__(self, files: Sequence[File], loose: Sequence[Store] = ()) -> None:
        self.files = files
        self._loose = loose
        columns = FileList.of(files)
        remote, decoded, deferred = _kinds(columns.stores.tolist())
        self._staged = remote | decoded  # the files that a kernel cannot read for itself
        self._unchecked = deferred & ~remote if deferred.any() else None
        mtimes = list(map(int, np.where(self._staged | deferred, 0, columns.stamps)))
        self._table = _native.FileTable(columns.paths.tolist(), columns.sizes.tolist(), mtimes)
        self._remote = FileLine(files, remote, CELL) if remote.any() else None
        self._decoded = DecodedFiles(files, decoded) if decoded.any() else None
        fetches_loose = not all(isinstance(store, LocalStore) for store in loose)
        self.costly = bool(self._staged.any()) or fetches_loose  # a read in vain, in time or money

    def __reduce__(self) -> tuple[type, tuple[Sequence[File], Sequence[Store]]]:
        return FileSet, (self.files, self._loose)

    def stage(self, extents: Extents) -> _native.Ranges:
        """Wait until `extents` can be read with no help from Python."""
        with closing(ExtentReader(self, [(None, extents)])) as reader:
            return next(reader)[1]

    def expect_scattered_reads(self, size: int) -> None:
        """Warn if reads of `size` bytes from all over the files will be slow or expensive."""
        if self._remote and size < _WORTH_A_REQUEST:
            warn(
                f"A full shuffle reads {self._remote.size / 2**20:,.0f} MiB of remote files, such "
                f"as {self._remote.first}, in pieces of {size:,} bytes: up to "
                f"{self._remote.size // max(size, 1):,} requests an epoch, which are slow and may "
                'each be billed. Pass shuffle="local" to fetch whole blocks.'
            )
        if self._decoded and self._decoded.size > (room := cache_limit() or HELD_IN_MEMORY):
            warn(
                f"Compressed files, such as {self._decoded.first}, decode to "
                f"{self._decoded.size / 2**20:,.1f} MiB, but the cache holds {room / 2**20:,.1f} "
                "MiB. A full shuffle will decode the same parts again and again, which is very "
                'slow. Pass shuffle="local", raise SHARDFEED_CACHE_LIMIT, or convert the files '
                "once with `shardfeed prepare`."
            )

    def _check_deferred(self, places: np.ndarray) -> None:
        """Look at the local deferred files among `places` that have not been read before."""
        if self._unchecked is None:
            return
        places = places[places < len(self.files)]
        new = np.unique(places[self._unchecked[places]]).tolist()
        found = for_each(lambda i: self.files[i].store.actual(self.files[i]), new)
        for place, file in zip(new, found, strict=True):
            self._table.set_mtime(place, int(file.version))
        self._unchecked[new] = False


class ExtentReader(Iterator[tuple[T, _native.Ranges]]):
    """Turns each chunk's extents into `Ranges`, which kernels and Python jobs read on any thread.

    A chunk is any value of the caller's, with its extents. The reader draws on `chunks` as far
    ahead as is useful, which for a disk is not at all; say if they are `endless`. `clustered`
    promises that the neighbours of a short read are read soon, so that a disk should bring them in
    together.
    """

    def __init__(
        self,
        files: FileSet,
        chunks: Iterable[tuple[T, Extents]],
        clustered: bool = False,
        endless: bool = False,
    ) -> None:
        self._files, self._staged, self._clustered = files, files._staged, clustered
        self._chunks = iter(chunks)
        self._drawn: deque[tuple[T, Extents]] = deque()
        self._error: Exception | None = None  # what comes after those drawn
        self._stagers: list[Fetcher | Decoder] = []
        if files._remote:
            self._stagers.append(Fetcher(files._remote, endless))
        if files._decoded:
            self._stagers.append(Decoder(files._decoded))
        self._loose = LooseReader(len(files.files)) if files._loose else None
        self._buffers = BufferPool(aligned_bytes, _CHUNKS_ALIVE)

    def __next__(self) -> tuple[T, _native.Ranges]:
        if self._error and not self._drawn:
            raise self._error
        value, extents = self._drawn.popleft() if self._drawn else next(self._chunks)
        return value, self._stage(extents)

    def close(self) -> None:
        """Stop fetching, and make a waiting `next` return or raise. Any thread may call it."""
        for stager in self._stagers:
            stager.close()
        if self._loose:
            self._loose.close()

    def _ahead(self, count: int) -> Extents | None:
        if len(self._drawn) < count and not self._error:
            try:
                self._drawn += islice(self._chunks, count - len(self._drawn))
            except Exception as error:
                self._error = error
        return self._drawn[count - 1][1] if count <= len(self._drawn) else None

    def _stage(self, extents: Extents) -> _native.Ranges:
        table, (file, offset, size, _) = self._files._table, extents
        fetched: dict[int, bytes] = {}
        if self._loose and (opened := self._loose.open(extents, self._ahead)):
            places = np.flatnonzero(file >= len(self._staged))
            paths, file_sizes, mtimes, sizes, contents = map(list, zip(*opened, strict=True))
            table = _native.FileTable(paths, file_sizes, mtimes, after=table)
            file, size = file.copy(), size.copy()
            file[places], size[places] = len(self._staged) + np.arange(len(places)), sizes
            pairs = zip(places.tolist(), contents, strict=True)
            fetched = {place: data for place, data in pairs if data is not None}
        ranges = _native.Ranges(table, file, offset, size, clustered=self._clustered)  # checks them
        self._files._check_deferred(file)
        if not self._stagers and not fetched:
            return ranges

        in_memory = file < len(self._staged)
        in_memory[in_memory] = self._staged[file[in_memory]]
        in_memory[list(fetched)] = True
        staged_size = size * in_memory
        staged_at = np.where(in_memory, np.cumsum(staged_size) - staged_size, -1)
        staged = np.asarray(self._buffers.take(int(staged_size.sum())))
        for place, data in fetched.items():
            staged.data[staged_at[place] : staged_at[place] + len(data)] = data
        for stager in self._stagers:
            stager.fill(extents, self._ahead, staged, staged_at)
        return _native.Ranges(table, file, offset, size, staged, staged_at, self._clustered)


def _kinds(stores: Sequence[Store]) -> np.ndarray:
    """Three rows, which say of each store whether it is remote, decoded and deferred."""
    numbers = {store: number for number, store in enumerate(dict.fromkeys(stores))}
    kinds = np.zeros((3, len(numbers)), bool)
    for store, number in numbers.items():
        beneath = store.beneath if isinstance(store, DeferredStore) else store
        kinds[0, number] = isinstance(beneath, RemoteStore)
        kinds[1, number] = isinstance(beneath, DecodedStore)
        kinds[2, number] = beneath is not store
    return kinds[:, np.fromiter(map(numbers.__getitem__, stores), np.int64, len(stores))]


def direct_table(file: File) -> _native.FileTable | None:
    """A table of this one file, if native code can read it with no help from Python."""
    files = FileSet([file.store.actual(file)])
    return None if files.costly else files._table
