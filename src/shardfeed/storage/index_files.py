"""One index on disk: a folder with one file, which holds the arrays and then their description.

One file takes one mapping, of which a process has some 65,000. A small index is read instead.

Kernels read the arrays unchecked, so damage must be found first. An index is checked whole each
time it is opened. A large one is checked again only when its file has changed, or after a week.
"""

import errno
import itertools
import json
import os
import shutil
import struct
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from shardfeed import _native
from shardfeed._errors import ConfigError, DataError
from shardfeed._progress import progress
from shardfeed.storage.files import File

ARRAYS = "arrays"
CHECKPOINT = "scratch/checkpoint"  # of an unfinished index that another builder can go on with
_CHECKED = "checked"  # the state of that file when it last matched its checksums
_END = struct.Struct("<QI")  # the description's size and checksum

_LARGEST_READ = 1 << 16  # bytes
_ALWAYS_CHECKED = 16 << 20
_CHECK_AGAIN_AFTER = 7 * 24 * 3600  # seconds
_CHECKPOINT_EVERY = 0.25  # or less often, if its state takes long to make
_READ_AT_ONCE = 1 << 20  # bytes


class _Written(NamedTuple):
    """What has been written of an array, and where."""

    number: int  # of the file
    dtype: str = ""
    start: int = 0
    size: int = 0
    checksum: int = 0


class IndexWriter:
    """Takes an index piece by piece, so that building needs little memory.

    `earlier()` yields other cached indexes of this kind that start with one of its files, the most
    recently used first, from which a builder may copy what has not changed.

    If `folder` is as a stopped builder left it, the arrays and facts are those of its last
    `checkpoint`, and `resumed` is the state that it gave.
    """

    def __init__(self, folder: Path, earlier: Callable[[], Iterable["Index"]] = tuple) -> None:
        self.scratch = folder / "scratch"  # for the builder's own files; removed afterwards
        self.facts: dict[str, Any] = {}  # small JSON values to keep with the arrays
        self.earlier, self.resumed = earlier, dict[str, Any]()
        self._folder, self._arrays = folder, dict[str, _Written]()
        self._saver: threading.Thread | None = None
        self._due = time.monotonic() + _CHECKPOINT_EVERY
        if self.scratch.exists():
            try:
                self._resume()
            except (OSError, ValueError, struct.error):
                shutil.rmtree(self.scratch)
        self.scratch.mkdir(parents=True, exist_ok=True)
        self._numbers = itertools.count(len(self._arrays))

    def append(self, name: str, values: Any, dtype: DTypeLike = np.int64) -> None:
        """Add to the one-dimensional array `name`. Threads may add to different arrays at once."""
        array = np.ascontiguousarray(values, dtype).reshape(-1)
        known = self._arrays.get(name) or _Written(next(self._numbers))
        number, _, start, size, checksum = known
        with self._open(known) as out:
            out.seek(start + size)
            out.write(array.data)
        size, checksum = size + array.nbytes, zlib.crc32(array.data, checksum)
        self._arrays[name] = _Written(number, array.dtype.str, start, size, checksum)

    def reserve(self, **most_bytes: int) -> None:
        """Write these arrays straight into one file, with holes between, to spare copying them."""
        if not self.resumed:
            number, start = next(self._numbers), 0
            for name, size in most_bytes.items():
                self._arrays[name], start = _Written(number, start=start), _aligned(start + size)

    def clear(self) -> None:
        """Drop all that was added, to start again."""
        while self._arrays:
            self._file(self._arrays.popitem()[1].number).unlink(missing_ok=True)
        self.facts.clear()
        self._numbers = itertools.count()

    def require_room(self, size: float) -> None:
        """Refuse to go on if an index of so many bytes does not fit on the disk."""
        needed = int(size) - sum(one.size for one in self._arrays.values())
        if (free := shutil.disk_usage(self.scratch).free) < needed:
            cause = f"it needs about {needed:,} bytes, and the disk has {free:,} free"
            raise OSError(errno.ENOSPC, cause)

    def checkpoint(self, state: Callable[[], dict[str, Any]]) -> None:
        """Say that a builder could go on from here with `state()`. Now and then that is saved."""
        is_busy = self._saver and self._saver.is_alive()
        if not is_busy and (now := time.monotonic()) >= self._due:
            latest = state()  # first, as it may write what it still holds
            saved = _described([self._arrays, self.facts, latest])
            files = {self._file(one.number) for one in self._arrays.values()}
            self._saver = threading.Thread(target=self._save, args=[files, saved])
            self._saver.start()
            self._due = now + _CHECKPOINT_EVERY * (1 + 100 * (time.monotonic() - now))

    def finish(self, kind: str, files: Sequence[File]) -> None:
        """Complete the folder, so that `Index` can open it. The largest array is not copied."""
        arrays = dict(self._arrays)
        largest = max(arrays.values(), key=lambda one: one.size, default=_Written(0))
        base = largest.number
        end = max(
            (one.start + one.size for one in arrays.values() if one.number == base), default=0
        )
        # The others are added to its file, which leaves the last checkpoint true until the end.
        with self._open(largest) as out:
            for name, one in self._arrays.items():
                if one.number != base:
                    arrays[name] = one._replace(start=out.seek(_aligned(end)))
                    out.writelines(self._read(one))
                    end = out.tell()
            places = {name: one[1:] for name, one in arrays.items()}
            out.truncate(out.seek(end))
            out.write(_described([kind, files[0].path, places, self.facts]))
            if is_large := out.tell() > _ALWAYS_CHECKED:
                out.flush()
                os.fsync(out.fileno())  # a crash must not leave a finished name on holes
        if self._saver:
            self._saver.join()
        whole = self._file(base).rename(self._folder / ARRAYS)
        shutil.rmtree(self.scratch)
        if is_large:
            with suppress(OSError):  # so that even a write within the same tick of the clock shows
                os.utime(whole, (time.time() - 10,) * 2)
            whole.with_name(_CHECKED).write_text(_state(whole.stat()))

    def _file(self, number: int) -> Path:
        return self.scratch / f"array-{number}"

    def _open(self, array: _Written) -> BinaryIO:
        path = self._file(array.number)
        if array.size and path.stat().st_size < array.start + array.size:
            raise FileNotFoundError("a part of it was deleted as it was written")
        return open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b")

    def _read(self, array: _Written) -> Iterator[bytes]:
        with self._open(array) as file:
            file.seek(array.start)
            for left in range(array.size, 0, -_READ_AT_ONCE):
                yield file.read(min(left, _READ_AT_ONCE))

    def _save(self, files: Iterable[Path], saved: bytes) -> None:
        """On a thread of its own, as it waits for the disk. If it fails, the last one stays."""
        draft = self.scratch / "draft"
        with suppress(OSError):
            draft.write_bytes(saved)
            for path in [*files, draft]:
                with open(path, "rb") as file:
                    os.fsync(file.fileno())
            draft.replace(self._folder / CHECKPOINT)

    def _resume(self) -> None:
        saved, facts, state = describe(np.fromfile(self._folder / CHECKPOINT, np.uint8))
        arrays = {name: _Written(*one) for name, one in saved.items()}
        total = sum(one.size for one in arrays.values())
        with progress("Checking the parts that are built", total) as advance:
            for array in arrays.values():
                checksum = 0
                for data in self._read(array):
                    checksum = zlib.crc32(data, checksum)
                    advance(len(data))
                if checksum != array.checksum:
                    raise ValueError("an array does not match its checksum")
        self._arrays, self.facts, self.resumed = arrays, facts, state


class Index:
    """Read-only arrays by name, and `facts`. It holds no descriptor, and pickles as its path."""

    def __init__(self, folder: Path, content: bytes | None = None) -> None:
        self.folder, path = folder, f"{folder}/{ARRAYS}"
        status = None if content else os.stat(path)
        if status and status.st_size <= _LARGEST_READ:
            content = Path(path).read_bytes()
        self._content = content
        # A mapped file is locked, which tells eviction that the index is in use.
        self._data = data = np.frombuffer(content, np.uint8) if content else _native.map_file(path)
        _, _, places, self.facts = describe(data)
        parts = {name: data[start : start + size] for name, (_, start, size, _) in places.items()}
        is_large = status and status.st_size > _ALWAYS_CHECKED
        if not (status and is_large and _was_checked(folder, status)):
            if any(zlib.crc32(parts[name].data) != place[3] for name, place in places.items()):
                raise ValueError("an array does not match its checksum")
            if status and is_large:
                with suppress(OSError):  # the cache may be read-only
                    (folder / _CHECKED).write_text(_state(status))
        self.arrays = {name: part.view(places[name][0]) for name, part in parts.items()}

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name]

    def __reduce__(self) -> tuple[Any, ...]:
        # One that was read holds no lock, so it may be evicted while it is in use.
        return (Index if self._content else _unpickle), (self.folder, self._content)


def describe(data: np.ndarray) -> list[Any]:
    """An index's kind and first file; each array's dtype, offset, size and checksum; its facts."""
    size, checksum = _END.unpack(data[-_END.size :].data)
    text = data[max(len(data) - _END.size - size, 0) : -_END.size].tobytes()
    if zlib.crc32(text) != checksum:
        raise ValueError("the description does not match its checksum")
    return list(json.loads(text))


def _aligned(offset: int) -> int:
    return -(-offset // 64) * 64


def _described(values: list[Any]) -> bytes:
    """The end of a file, from which `describe` gives back `values`."""
    text = json.dumps(values).encode()
    return text + _END.pack(len(text), zlib.crc32(text))


def open_if_sound(folder: Path) -> Index | None:
    """The index in `folder`, or None if it is absent or damaged."""
    try:
        return Index(folder)
    except (OSError, ValueError, struct.error) as error:
        if getattr(error, "errno", None) in (errno.ENOMEM, errno.EMFILE, errno.ENFILE):
            raise ConfigError(
                f"Cannot map the index {folder}: the process is out of memory, of mappings or of "
                "file descriptors. Raise ulimit -v, vm.max_map_count or ulimit -n."
            ) from error
        return None


def _state(status: os.stat_result) -> str:
    """Any write changes it, as no program can set a ctime."""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _was_checked(folder: Path, status: os.stat_result) -> bool:
    with suppress(OSError, ValueError):
        age = time.time() - (folder / _CHECKED).stat().st_mtime
        return age < _CHECK_AGAIN_AFTER and (folder / _CHECKED).read_text() == _state(status)
    return False


def _unpickle(folder: Path, _: None) -> Index:
    if index := open_if_sound(folder):
        return index
    raise DataError(
        f"This pickle needs the index {folder}, which is gone or damaged. Open the data again "
        "in this process, which builds it."
    )
