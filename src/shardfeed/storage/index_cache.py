"""The folder of indexes: building each once, finding earlier ones, and evicting unused ones.

An index lies in `<kind>-<hash of its first file's path>/<key>`, so that none of this has to look
through the indexes of other files, of which a mix may have tens of thousands.

A lock only saves work. Every builder has a folder of its own, which it renames when it is done, so
builders whose locks do not reach each other all end with a whole index.
"""

import fcntl
import os
import re
import secrets
import shutil
import socket
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from shardfeed._progress import heartbeat
from shardfeed.storage.cache import digest, names_in, private_folder
from shardfeed.storage.file_list import FileList
from shardfeed.storage.index_files import ARRAYS, Index, open_if_sound
from shardfeed.storage.locks import is_locked, unlock

_COVERS = "covers"  # hashes of the series and of each file's path
_UNFINISHED = re.compile(r".*@(?P<host>.*)@(?P<process>[0-9]{1,9})@\w+\.unfinished")
_FEW_FILES = 256  # for more, one listing of the cache is quicker than a look for each
_DAY = 24 * 3600
_IDLE_LIMIT = 30 * _DAY
_TRIES = 5  # to build an index in a cache that keeps being deleted

_swept: dict[Path, float] = {}  # when this process last looked through each cache


def indexes_folder() -> Path:
    return private_folder("indexes")


class IndexSlot:
    """The place in the cache of one kind of index, of these versions of `files`."""

    def __init__(self, kind: str, files: FileList, settings: object, series: object) -> None:
        home, key = indexes_folder() / _home(kind, files.paths[0]), digest([settings, files.digest])
        self.folder = home / f"{key}{files.changes_digest}"
        if files.prefixes[0]:  # a listing knows no change times, so any index of its files serves
            self.folder = max(home.glob(key + "?" * 8), key=_last_use, default=self.folder)
        self._kind, self._files, self._series = kind, files, series

    def obtain(self, make: Callable[[Path], None]) -> Index:
        """Open the index. If it is absent or damaged, `make` first writes it to a new folder."""
        index = open_if_sound(self.folder)
        if index is None:
            with self._turn_to_build():
                index = open_if_sound(self.folder) or self._build(make)
        with suppress(OSError):
            os.utime(self.folder)  # its last use
        return index

    def earlier(self) -> Iterator[Index]:
        """The other sound indexes of this kind that start with one of these files, latest first."""
        folders = sorted(self._relatives(), key=_last_use, reverse=True)
        return filter(None, map(open_if_sound, folders))

    @property
    def _title(self) -> str:
        more = f" and {len(self._files) - 1:,} more" if len(self._files) > 1 else ""
        return f"the index {self._kind} of {self._files[0]}{more}"

    @contextmanager
    def _turn_to_build(self) -> Iterator[None]:
        """Wait for any other builder that the lock reaches."""
        self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        path = self.folder.with_suffix(".lock")
        lock = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)

        def waiting() -> str:
            builder = os.pread(lock.fileno(), 200, 0).decode(errors="replace").strip()
            return f"waiting for {builder or 'another process'}, which is building {self._title}"

        try:
            with heartbeat(waiting), suppress(OSError):  # some file systems have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            os.pwrite(lock.fileno(), f"{socket.gethostname()}:{os.getpid()}".encode().ljust(200), 0)
            yield
        finally:
            unlock(lock)

    def _build(self, make: Callable[[Path], None]) -> Index:
        sweep(self.folder.parent)
        texts = [digest(self._series), *self._files.paths]
        covers = np.array([zlib.crc32(ascii(text).encode()) for text in texts], "<u4")
        for tries_left in reversed(range(_TRIES)):
            unfinished = _unfinished(self.folder)
            try:
                unfinished.mkdir(0o700, parents=True)
                with heartbeat(lambda: f"building {self._title}", on_terminal=False):
                    make(unfinished)
                covers.tofile(unfinished / _COVERS)
                if (built := open_if_sound(unfinished)) is None:
                    raise FileNotFoundError("a part of it was deleted or damaged as it was written")
                index = self._install(built)
                break
            except Exception as error:
                cleared = isinstance(error, FileNotFoundError) or not unfinished.exists()
                if not tries_left or not cleared:
                    raise
            finally:
                shutil.rmtree(unfinished, ignore_errors=True)
        self._evict_superseded(covers)
        return index

    def _install(self, built: Index) -> Index:
        """Move an index into place, unless another builder's is there."""
        for _ in range(_TRIES):
            with suppress(OSError):
                built.folder.rename(self.folder)
                break
            if winner := open_if_sound(self.folder):
                return winner
            discard(self.folder)
        built.folder = self.folder  # its arrays are mapped, so it works even if the cache is gone
        return built

    def _relatives(self) -> list[Path]:
        root, homes = self.folder.parents[1], {_home(self._kind, one) for one in self._files.paths}
        if len(homes) > _FEW_FILES:
            homes.intersection_update(names_in(root))
        found = (root / home / name for home in homes for name in names_in(f"{root}/{home}"))
        return [folder for folder in found if not folder.suffix and folder != self.folder]

    def _evict_superseded(self, covers: np.ndarray) -> None:
        """Remove what was built in the same series before files were added or rewritten."""
        for folder in self._relatives():
            with suppress(OSError, IndexError):
                theirs = np.fromfile(folder / _COVERS, "<u4")
                if theirs[0] == covers[0] and np.isin(theirs, covers).all():
                    _evict(folder)


def _unfinished(folder: Path) -> Path:
    """A new name beside `folder`, which tells whose it is, so that `sweep` can clear it up."""
    owner = f"{socket.gethostname()}@{os.getpid()}@{secrets.token_hex(4)}"
    return folder.with_name(f"{folder.name}@{owner}.unfinished")


def discard(folder: Path) -> None:
    """Delete an index, so that no process sees a part of it."""
    gone = _unfinished(folder)
    with suppress(OSError):
        folder.rename(gone)
    shutil.rmtree(gone, ignore_errors=True)


def sweep(home: Path | None = None) -> None:
    """Remove what killed builders have left, and the indexes that have been idle for long.

    A builder names its `home`, and looks at the others only once an hour.
    """
    root, now = indexes_folder(), time.time()
    if not home or now > _swept.get(root, 0) + 3600:
        home, _swept[root] = None, now
    for folder in [home] if home else map(root.joinpath, names_in(root)):
        if now > _last_use(folder) + _IDLE_LIMIT and not any(folder.glob(f"*/{ARRAYS}")):
            shutil.rmtree(folder, ignore_errors=True)
        for path in map(folder.joinpath, names_in(folder)):
            if path.suffix == ".unfinished" and _is_abandoned(path):
                shutil.rmtree(path, ignore_errors=True)
            elif not path.suffix and now > _last_use(path) + _IDLE_LIMIT:
                _evict(path)


def _evict(folder: Path) -> None:
    if not is_locked(f"{folder}/{ARRAYS}"):
        discard(folder)
        with suppress(OSError):
            folder.with_suffix(".lock").unlink()
            folder.parent.rmdir()


def _is_abandoned(unfinished: Path) -> bool:
    owner = _UNFINISHED.fullmatch(unfinished.name)
    if owner and owner["host"] == socket.gethostname():
        try:
            os.kill(int(owner["process"]), 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
    written = max(map(_last_use, [unfinished, *unfinished.rglob("*")]))
    return time.time() > written + _DAY


def _home(kind: str, path: str) -> str:
    return f"{kind}-{zlib.crc32(ascii(path).encode()):08x}"


def _last_use(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return time.time()
