"""The folder of indexes: building each once, finding earlier ones, and evicting unused ones.

An index lies in `<kind>-<hash of its first file's path>/<key>`, so that none of this has to look
through the indexes of other files, of which a mix may have tens of thousands.

A lock only saves work. Every builder has a folder of its own, which it renames when it is done, so
builders whose locks do not reach each other all end with a whole index.

The builder writes its progress into the lock file, where those who wait can read it. If it dies,
the next one takes over its folder, provided that has a checkpoint.
"""

import fcntl
import os
import re
import secrets
import shutil
import socket
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from shardfeed._progress import heartbeat, progress_of, repeating
from shardfeed.storage.cache import digest, names_in, private_folder
from shardfeed.storage.file_list import FileList
from shardfeed.storage.index_files import ARRAYS, CHECKPOINT, Index, open_if_sound
from shardfeed.storage.locks import is_locked, unlock

_COVERS = "covers"  # hashes of the series and of each file's path
_UNFINISHED = re.compile(r".*@(?P<host>.*)@(?P<process>[0-9]{1,9})@\w+\.unfinished")
_FEW_FILES = 256  # for more, one listing of the cache is quicker than a look for each
_IDLE_LIMIT, _RESUMABLE_LIMIT = 30 * 24 * 3600, 7 * 24 * 3600
_PULSE = 0.5  # seconds between a builder's reports
_SILENT_PULSES = 6  # after which the parts of a builder on another host are taken over
_SILENCE_LIMIT = 600  # seconds, after which they may be deleted
_REPORT_SIZE = 400  # bytes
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
            with self._turn_to_build() as lock:
                index = open_if_sound(self.folder) or self._build(make, lock)
        with suppress(OSError):
            os.utime(self.folder)  # its last use
        return index

    def earlier(self) -> Iterator[Index]:
        """The other sound indexes of this kind that start with one of these files, latest first."""
        finished = (folder for folder in self._relatives() if not folder.suffix)
        folders = sorted(finished, key=_last_use, reverse=True)
        return filter(None, map(open_if_sound, folders))

    @property
    def _title(self) -> str:
        more = f" and {len(self._files) - 1:,} more" if len(self._files) > 1 else ""
        return f"the index {self._kind} of {self._files[0]}{more}"

    @contextmanager
    def _turn_to_build(self) -> Iterator[int]:
        """Wait for any other builder that the lock reaches. Yields the lock file's descriptor."""
        self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        path = self.folder.with_suffix(".lock")
        lock = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)

        def waiting() -> str:
            builder, _, progress = self._report().partition("\n")[2].strip().partition("\n")
            who = f"{builder or 'another process'}, which is building {self._title}"
            return f"waiting for {who}. {progress}".removesuffix(". ")

        try:
            with suppress(OSError):  # some file systems have no locks
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    with heartbeat(waiting):
                        fcntl.flock(lock, fcntl.LOCK_EX)
            yield lock.fileno()
        finally:
            unlock(lock)

    def _report(self) -> str:
        """Three lines: how long the last builder had worked, who it is, and its progress."""
        try:
            return self.folder.with_suffix(".lock").read_text(errors="replace")
        except OSError:
            return ""

    def _build(self, make: Callable[[Path], None], lock: int) -> Index:
        sweep(self.folder.parent)
        texts = [digest(self._series), *self._files.paths]
        covers = np.array([zlib.crc32(ascii(text).encode()) for text in texts], "<u4")
        stopped, thread = self._stopped_build(), threading.get_ident()

        def report(seconds: float) -> None:
            text = f"{seconds}\n{socket.gethostname()}:{os.getpid()}\n{progress_of(thread)}"
            os.pwrite(lock, text.encode(errors="replace").ljust(_REPORT_SIZE)[:_REPORT_SIZE], 0)
            os.utime(unfinished)

        for tries_left in reversed(range(_TRIES)):
            unfinished = _unfinished(self.folder)
            try:
                if stopped:
                    with suppress(OSError):  # another builder was quicker
                        stopped.rename(unfinished)
                unfinished.mkdir(0o700, parents=True, exist_ok=True)
                covers.tofile(unfinished / _COVERS)
                report(0)
                building = heartbeat(lambda: f"building {self._title}", on_terminal=False)
                with building, repeating(report, _PULSE):
                    make(unfinished)
                if (built := open_if_sound(unfinished)) is None:
                    raise FileNotFoundError("a part of it was deleted or damaged as it was written")
                index = self._install(built)
                break
            except Exception as error:
                cleared = isinstance(error, FileNotFoundError) or not unfinished.exists()
                if not tries_left or not cleared:
                    raise
                discard(unfinished)
            finally:
                if not (unfinished / CHECKPOINT).exists():
                    shutil.rmtree(unfinished, ignore_errors=True)
        self._evict_superseded(covers)
        return index

    def _stopped_build(self) -> Path | None:
        """The folder of an earlier builder of this very index, if one can go on with it."""
        home, start = self.folder.parent, f"{self.folder.name}@"
        found = [home / name for name in names_in(home) if name.startswith(start)]
        found = [folder for folder in found if (folder / CHECKPOINT).exists()]
        latest = max(found, key=lambda folder: _last_use(folder / CHECKPOINT), default=None)
        if latest and not _is_abandoned(latest):  # the lock may not reach its builder
            before = self._report()
            time.sleep(_SILENT_PULSES * _PULSE)
            return latest if self._report() == before else None
        return latest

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
        return [folder for folder in found if folder.suffix != ".lock" and folder != self.folder]

    def _evict_superseded(self, covers: np.ndarray) -> None:
        """Remove what was built in the same series before files were added or rewritten."""
        for folder in self._relatives():
            with suppress(OSError, IndexError):
                theirs = np.fromfile(folder / _COVERS, "<u4")
                if theirs[0] == covers[0] and np.isin(theirs, covers).all():
                    if not folder.suffix:
                        _evict(folder)
                    elif _is_abandoned(folder):
                        shutil.rmtree(folder)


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


def sweep(home: Path | None = None, keep_resumable: bool = True) -> None:
    """Remove what killed builders have left, and the indexes that have been idle for long.

    What another can go on with stays for a week, if `keep_resumable`.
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
                resumable = (saved := path / CHECKPOINT).exists() and keep_resumable
                if not resumable or now > _last_use(saved) + _RESUMABLE_LIMIT:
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
    return time.time() > _last_use(unfinished) + _SILENCE_LIMIT


def _home(kind: str, path: str) -> str:
    return f"{kind}-{zlib.crc32(ascii(path).encode()):08x}"


def _last_use(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return time.time()
