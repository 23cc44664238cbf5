"""One index on disk: a folder with a file for each array, a description and their checksums.

Kernels read the arrays straight from their mappings, so damage must be found before they are
mapped. A small index is checked whole each time it is opened. A large one is checked whole once,
and after that when the file system says that one of its files has changed, or a week has passed.
"""

import errno
import json
import os
import re
import shutil
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shardfeed import _native
from shardfeed._errors import ConfigError, DataError
from shardfeed.storage.cache import digest
from shardfeed.storage.files import File

DESCRIPTION = "index.json"
_CHECKSUMS = ".checksums"  # no array's name starts with a dot
_CHECKED = ".checked"  # the state of the files when they last matched their checksums

_NAME = re.compile(r"\w[\w.-]*")
_ALWAYS_CHECKED = 16 << 20  # bytes
_CHECK_AGAIN_AFTER = 7 * 24 * 3600  # seconds
_DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError)


class IndexWriter:
    """Takes an index piece by piece, so that building needs little memory.

    `earlier()` yields other cached indexes of this kind over the same folders, the most recently
    used first, from which a builder may copy what has not changed.
    """

    def __init__(
        self, folder: Path, earlier: Callable[[], Iterator["Index"]] = lambda: iter(())
    ) -> None:
        self.scratch = folder / "scratch"  # for the builder's own files; removed afterwards
        self.facts: dict[str, Any] = {}  # small JSON values to keep with the arrays
        self.earlier = earlier
        self._folder = folder
        self._arrays: dict[str, tuple[str, int]] = {}
        self._checksums: dict[str, int] = {}
        self.scratch.mkdir(parents=True)

    def append(self, name: str, values: Any, dtype: DTypeLike = np.int64) -> None:
        """Add to the one-dimensional array `name`."""
        array = np.ascontiguousarray(values, dtype).reshape(-1)
        self._write(name, array.data)
        _, length = self._arrays.get(name, ("", 0))
        self._arrays[name] = (array.dtype.str, length + len(array))

    def finish(self, kind: str, files: Sequence[File]) -> None:
        """Complete the folder, so that `Index` can open it."""
        shutil.rmtree(self.scratch)
        description = {
            "kind": kind,
            "first_file": files[0].path,
            "files": len(files),
            "arrays": self._arrays,
            "facts": self.facts,
        }
        self._write(DESCRIPTION, json.dumps(description).encode())
        seal(self._folder, self._checksums)

    def _write(self, name: str, data: bytes | memoryview) -> None:
        with open(f"{self._folder}/{name}", "ab") as out:
            out.write(data)
        self._checksums[name] = zlib.crc32(data, self._checksums.get(name, 0))


class Index:
    """Read-only arrays by name, and `facts`. It holds no descriptor, and pickles as its path."""

    def __init__(self, folder: Path) -> None:
        checked = _check(folder)
        self.folder = folder
        # Kept, because a mapped file is locked, which tells eviction that the index is in use.
        self._description = _native.map_file(str(folder / DESCRIPTION))
        description = json.loads(self._description.tobytes())
        if {DESCRIPTION, *description["arrays"]} != set(checked):
            raise ValueError("the description and the checksums name different files")
        self.facts: dict[str, Any] = description["facts"]
        self._arrays: dict[str, np.ndarray] = {
            name: _native.map_file(str(folder / name)).view(dtype).reshape(length)
            for name, (dtype, length) in description["arrays"].items()
        }

    def __getitem__(self, name: str) -> np.ndarray:
        return self._arrays[name]

    def __reduce__(self) -> tuple[Callable[[Path], "Index"], tuple[Path]]:
        return _unpickle, (self.folder,)

    @property
    def files(self) -> list[Path]:
        """The description and the arrays, without what only this node's cache needs."""
        return [self.folder / name for name in sorted([DESCRIPTION, *self._arrays])]


def open_if_sound(folder: Path) -> Index | None:
    """The index in `folder`, or None if it is absent or damaged."""
    try:
        return Index(folder)
    except _DAMAGE as error:
        if getattr(error, "errno", None) in (errno.ENOMEM, errno.EMFILE, errno.ENFILE):
            raise ConfigError(
                f"Cannot map the index {folder}: the process is out of memory, of mappings or of "
                "file descriptors. Raise ulimit -v, vm.max_map_count or ulimit -n."
            ) from error
        return None


def seal(folder: Path, checksums: Mapping[str, int]) -> None:
    """Record the CRC-32 of each newly written file. A large index then counts as checked."""
    (folder / _CHECKSUMS).write_text(json.dumps(checksums))
    if _state(folder, checksums)[0] <= _ALWAYS_CHECKED:
        return
    # With their times set back, even a write within the same tick of the clock shows.
    earlier = time.time() - 10
    for name in [*checksums, _CHECKSUMS]:
        with open(folder / name, "rb") as written:
            os.fsync(written.fileno())  # a crash must not leave a finished name on holes
        with suppress(OSError):
            os.utime(folder / name, (earlier, earlier))
    (folder / _CHECKED).write_text(_state(folder, checksums)[1])


def is_name(name: str) -> bool:
    """Whether an array's name is a plain file name. A published index may come from anyone."""
    return _NAME.fullmatch(name) is not None


def _check(folder: Path) -> Mapping[str, int]:
    """The checksums of the files in `folder`. Raises one of `_DAMAGE` unless they all match."""
    checksums: dict[str, int] = json.loads((folder / _CHECKSUMS).read_text())
    if not all(map(is_name, checksums)):
        raise ValueError("an array's name is not a plain file name")
    size, state = _state(folder, checksums)
    if size > _ALWAYS_CHECKED and _was_checked(folder, state):
        return checksums
    for name, expected in checksums.items():
        if _checksum(folder / name) != expected:
            raise ValueError(f"{name} does not match its checksum")
    if size > _ALWAYS_CHECKED:
        with suppress(OSError):  # the cache may be read-only
            (folder / _CHECKED).write_text(state)
    return checksums


def _state(folder: Path, checksums: Mapping[str, int]) -> tuple[int, str]:
    """The files' size, and a hash that any write changes, as no program can set a ctime."""
    found = [os.stat(folder / name) for name in checksums]
    times = [(one.st_ino, one.st_size, one.st_mtime_ns, one.st_ctime_ns) for one in found]
    return sum(one.st_size for one in found), digest([checksums, times])


def _was_checked(folder: Path, state: str) -> bool:
    try:
        age = time.time() - (folder / _CHECKED).stat().st_mtime
        return age < _CHECK_AGAIN_AFTER and (folder / _CHECKED).read_bytes() == state.encode()
    except OSError:
        return False


def _checksum(path: Path) -> int:
    checksum = 0
    with open(path, "rb", buffering=0) as stream:
        while piece := stream.read(1 << 18):
            checksum = zlib.crc32(piece, checksum)
    return checksum


def _unpickle(folder: Path) -> Index:
    index = open_if_sound(folder)
    if index is None:
        raise DataError(
            f"This pickle needs the index {folder}, which is gone or damaged. Open the data again "
            "in this process, which builds it."
        )
    return index
