"""Folders of the cache that hold data made from the user's: one process fills each, once."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from shardfeed._errors import ConfigError
from shardfeed._progress import heartbeat
from shardfeed.storage.cache import private_folder
from shardfeed.storage.locks import lock, unlock

_KINDS = ("prepared", "memory")  # shards of raw data, and copies of data in memory
_IDLE_LIMIT = 30 * 24 * 3600  # seconds
_REMEDY = "Set SHARDFEED_CACHE to a folder on a local disk with room"

_in_use: dict[Path, BinaryIO] = {}  # shared locks, held until the process ends


@contextmanager
def cache_entry(kind: str, key: str, title: str) -> Iterator[Path]:
    """A folder that the block has to itself. It may not exist yet, or be as a killed run left it.

    Args:
        title: what is made there, for the processes that wait.
    """
    folder = private_folder(kind) / key
    with ExitStack() as held:
        try:
            if folder not in _in_use or not folder.with_suffix(".used").exists():
                with suppress(KeyError):
                    _in_use.pop(folder).close()
                _in_use[folder] = lock(f"{folder}.used", fcntl.LOCK_SH)
            os.utime(f"{folder}.used")
            with heartbeat(lambda: f"waiting for another process, which is making {title}"):
                held.callback(unlock, lock(f"{folder}.lock", fcntl.LOCK_EX))
        except OSError as error:
            raise ConfigError(
                f"Cannot make or lock {folder}: {error.strerror}. {_REMEDY}."
            ) from error
        if not folder.exists():
            clear_entries(_IDLE_LIMIT)
        yield folder


def require_room(folder: Path, size: int, title: str) -> None:
    """Refuse to begin on an entry that will take `size` bytes, if the rest would not fit."""
    missing = size - _size(folder)
    if (free := shutil.disk_usage(folder.parent).free) < missing:
        raise ConfigError(
            f"The cache needs about {missing / 1e6:,.1f} MB for {title}, but its disk has "
            f"{free / 1e6:,.1f} MB free. {_REMEDY}, or run: shardfeed index --clear"
        )


def entries_size() -> int:
    return sum(_size(mark.with_suffix("")) for mark in _marks())


def clear_entries(idle: float = 0) -> int:
    """Delete the entries that no job uses, nor has opened for `idle` seconds. Gives their size."""
    freed = 0
    for mark in _marks():
        with suppress(OSError):
            if not idle or time.time() > mark.stat().st_mtime + idle:
                with lock(str(mark), fcntl.LOCK_EX | fcntl.LOCK_NB):
                    freed += _size(mark.with_suffix(""))
                    shutil.rmtree(mark.with_suffix(""))
    return freed


def _marks() -> list[Path]:
    """Each entry's users hold a shared lock on such a file, whose time is that of its last use."""
    return [mark for kind in _KINDS for mark in private_folder(kind).glob("*.used")]


def _size(folder: Path) -> int:
    with suppress(OSError):  # another job is changing it
        return sum(path.lstat().st_size for path in folder.rglob("*"))
    return 0
