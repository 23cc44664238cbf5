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
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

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
_CHECKPOINT_EVERY = 1.0
_COPIED_AT_ONCE = 1 << 20  # bytes


class _Written(NamedTuple):
    """What an array's file holds so far."""

    number: int  # of the file
    dtype: str = ""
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
        self._saved_at = time.monotonic()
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
        number, _, size, checksum = self._arrays.get(name) or _Written(next(self._numbers))
        with open(self._file(number), "r+b" if size else "wb") as out:
            out.seek(size)
            out.write(array.data)
        checksum = zlib.crc32(array.data, checksum)
        self._arrays[name] = _Written(number, array.dtype.str, size + array.nbytes, checksum)

    def clear(self) -> None:
        """Drop all that was added, to start again."""
        while self._arrays:
            self._file(self._arrays.popitem()[1].number).unlink()
        self.facts.clear()
        self._numbers = itertools.count()

    def require_room(self, *sizes: float) -> None:
        """Refuse to go on if arrays that will have so many bytes do not fit on the disk."""
        peak = 2 * sum(sizes) - max(sizes)  # `finish` copies all but the largest
        needed = int(peak) - sum(one.size for one in self._arrays.values())
        if (free := shutil.disk_usage(self.scratch).free) < needed:
            cause = f"it needs about {needed:,} bytes, and the disk has {free:,} free"
            raise OSError(errno.ENOSPC, cause)

    def checkpoint(self, state: Callable[[], dict[str, Any]]) -> None:
        """Say that a builder could go on from here with `state()`. Now and then that is saved."""
        is_busy = self._saver and self._saver.is_alive()
        if not is_busy and time.monotonic() >= self._saved_at + _CHECKPOINT_EVERY:
            latest = state()  # first, as it may write what it still holds
            saved = _described([self._arrays, self.facts, latest])
            self._saver = threading.Thread(
                target=self._save, args=[[*self._arrays.values()], saved]
            )
            self._saver.start()
            self._saved_at = time.monotonic()

    def finish(self, kind: str, files: Sequence[File]) -> None:
        """Complete the folder, so that `Index` can open it. The largest array is not copied."""
        by_size = sorted(self._arrays.items(), key=lambda one: -one[1].size)
        places: dict[str, object] = {}
        # The others are added to its file, which leaves the last checkpoint true until the end.
        largest = self._file(by_size[0][1].number if by_size else 0)
        with open(largest, "ab") as out:
            for name, (number, dtype, size, checksum) in by_size:
                start = -(-out.tell() // 64) * 64 if places else 0
                if places:
                    out.write(bytes(start - out.tell()))
                    with open(self._file(number), "rb") as part:
                        shutil.copyfileobj(part, out, min(size + 1, _COPIED_AT_ONCE))
                if out.tell() != start + size:
                    raise FileNotFoundError("a part of it was deleted as it was written")
                places[name] = dtype, start, size, checksum
            out.write(_described([kind, files[0].path, places, self.facts]))
            if is_large := out.tell() > _ALWAYS_CHECKED:
                out.flush()
                os.fsync(out.fileno())  # a crash must not leave a finished name on holes
        if self._saver:
            self._saver.join()
        whole = largest.rename(self._folder / ARRAYS)
        shutil.rmtree(self.scratch)
        if is_large:
            with suppress(OSError):  # so that even a write within the same tick of the clock shows
                os.utime(whole, (time.time() - 10,) * 2)
            whole.with_name(_CHECKED).write_text(_state(whole.stat()))

    def _file(self, number: int) -> Path:
        return self.scratch / f"array-{number}"

    def _save(self, arrays: Sequence[_Written], saved: bytes) -> None:
        """On a thread of its own, as it waits for the disk. If it fails, the last one stays."""
        draft = self.scratch / "draft"
        with suppress(OSError):
            draft.write_bytes(saved)
            for path in [*(self._file(one.number) for one in arrays), draft]:
                with open(path, "rb") as file:
                    os.fsync(file.fileno())
            draft.replace(self._folder / CHECKPOINT)

    def _resume(self) -> None:
        saved, facts, state = describe(np.fromfile(self._folder / CHECKPOINT, np.uint8))
        arrays = {name: _Written(*one) for name, one in saved.items()}
        total = sum(one.size for one in arrays.values())
        with progress("Checking the parts that are built", total) as advance:
            for number, _, size, expected in arrays.values():
                checksum = 0
                with open(self._file(number), "r+b") as kept:
                    kept.truncate(size)
                    while data := kept.read(_COPIED_AT_ONCE):
                        checksum = zlib.crc32(data, checksum)
                        advance(len(data))
                if checksum != expected:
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
