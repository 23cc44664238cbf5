"""Many files as a few arrays, because an object for each of 100,000 slows every start."""

import hashlib
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from operator import add, attrgetter
from typing import overload

import numpy as np

from shardfeed.storage.files import File

_HASHED_AT_ONCE = 1024  # files; the same memory then serves again, which spares page faults


@dataclass(frozen=True, eq=False)
class FileList(Sequence[File]):
    """Makes a `File` only when it is asked for."""

    paths: np.ndarray  # of str
    sizes: np.ndarray
    stamps: np.ndarray  # of str: each file's time or ETag
    stores: np.ndarray
    prefixes: np.ndarray  # of bytes that come before the stamp in a version; a listing has them
    changes: np.ndarray  # a listing has only zeros

    @classmethod
    def of(cls, files: Sequence[File]) -> "FileList":
        if isinstance(files, FileList):
            return files
        paths, sizes, versions, stores, changes = (
            np.fromiter(map(attrgetter(name), files), int if name in ("size", "change") else object)
            for name in ("path", "size", "version", "store", "change")
        )
        return cls(paths, sizes, versions, stores, np.zeros(len(files), "S1"), changes)

    @classmethod
    def joined(cls, lists: Sequence["FileList"]) -> "FileList":
        if len(filled := [one for one in lists if len(one)]) == 1:
            return filled[0]
        names = (one.name for one in fields(cls))
        return cls(*(np.concatenate([getattr(one, name) for one in lists]) for name in names))

    def replacing(self, places: np.ndarray, files: Sequence[File]) -> "FileList":
        """A copy that has `files` at these places."""
        order = np.arange(len(self))
        order[places] = len(self) + np.arange(len(files))
        return FileList.joined([self, FileList.of(files)])[order]

    def __len__(self) -> int:
        return len(self.paths)

    def __iter__(self) -> Iterator[File]:
        sizes, changes = self.sizes.tolist(), self.changes.tolist()
        return map(File, self.paths, sizes, self.versions(), self.stores, changes)

    @overload
    def __getitem__(self, at: int) -> File: ...

    @overload
    def __getitem__(self, at: slice | np.ndarray) -> "FileList": ...

    def __getitem__(self, at: int | slice | np.ndarray) -> "File | FileList":
        columns = [getattr(self, one.name)[at] for one in fields(self)]
        if isinstance(at, slice | np.ndarray):
            return FileList(*columns)
        path, size, stamp, store, prefix, change = columns
        return File(path, int(size), prefix.decode() + stamp, store, int(change))

    def versions(self) -> Iterator[str]:
        return map(add, map(bytes.decode, self.prefixes.tolist()), self.stamps)

    def states(self) -> Iterator[tuple[str, int, str, int]]:
        """All that tells whether each file is as it was: its path, size, stamp and change."""
        return zip(self.paths, self.sizes.tolist(), self.stamps, self.changes.tolist(), strict=True)

    @cached_property
    def digest(self) -> str:
        """A hash of the paths, sizes and stamps, which is the same with and without a listing."""
        hashed = hashlib.sha256(self.sizes.astype("<i8").data)
        for texts in (self.paths, self.stamps):
            for first in range(0, len(self), _HASHED_AT_ONCE):
                some = "\0".join([*texts[first : first + _HASHED_AT_ONCE].tolist(), ""])
                hashed.update(some.encode(errors="surrogatepass"))
        return hashed.hexdigest()

    @property
    def changes_digest(self) -> str:
        return f"{zlib.crc32(self.changes.tobytes()):08x}"


def objects(values: Iterable[object]) -> np.ndarray:
    return np.fromiter(values, object)
