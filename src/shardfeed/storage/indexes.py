"""The cache of indexes: named arrays on disk, built once and mapped by every rank of a node."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from shardfeed import _native
from shardfeed._errors import ConfigError
from shardfeed.storage import paths, published
from shardfeed.storage.cache import cache_folder
from shardfeed.storage.cache import digest as digest
from shardfeed.storage.files import File, for_each
from shardfeed.storage.paths import StorageOptions
from shardfeed.storage.segments import Segments

_DESCRIPTION = "index.json"

_lists_of_used: list[dict[Path, "_Use"]] = []


class IndexInfo(NamedTuple):
    """An index in this node's cache, or one that is published."""

    kind: str
    path: str
    size: int
    covers: str  # the first of its files; for a published index, their folder


class _Use(NamedTuple):
    name: str  # under which it is published
    beside: File


class IndexWriter:
    """Takes an index piece by piece, so that building needs little memory."""

    def __init__(self, folder: Path) -> None:
        self.scratch = folder / "scratch"  # for the builder's own files; removed afterwards
        self.facts: dict[str, Any] = {}  # small JSON values to keep with the arrays
        self._folder = folder
        self._arrays: dict[str, tuple[str, int]] = {}
        self.scratch.mkdir(parents=True)

    def append(self, name: str, values: Any, dtype: DTypeLike = np.int64) -> None:
        """Add to the one-dimensional array `name`."""
        array = np.ascontiguousarray(values, dtype).reshape(-1)
        with open(self._folder / name, "ab") as out:
            out.write(array.data)
        _, length = self._arrays.get(name, ("", 0))
        self._arrays[name] = (array.dtype.str, length + len(array))

    def _finish(self, kind: str, files: Sequence[File]) -> None:
        shutil.rmtree(self.scratch)
        description = {
            "kind": kind,
            "first_file": files[0].path,
            "files": len(files),
            "arrays": self._arrays,
            "facts": self.facts,
        }
        (self._folder / _DESCRIPTION).write_text(json.dumps(description))


class Index:
    """Read-only arrays by name, and `facts`. It holds no descriptor, and pickles as its path."""

    def __init__(self, folder: Path) -> None:
        description = json.loads((folder / _DESCRIPTION).read_text())
        if not all(map(published.is_name, description["arrays"])):
            raise ValueError("an array's name is not a plain file name")
        self.folder = folder
        self.facts: dict[str, Any] = description["facts"]
        self._arrays: dict[str, np.ndarray] = {
            name: _native.map_file(str(folder / name)).view(dtype).reshape(length)
            for name, (dtype, length) in description["arrays"].items()
        }

    def __getitem__(self, name: str) -> np.ndarray:
        return self._arrays[name]

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Index, (self.folder,)


def cached_index(
    kind: str, files: Sequence[File], settings: object, build: Callable[[IndexWriter], None]
) -> Index:
    """The index that `build` makes of these versions of `files`: cached, published, or built now.

    `kind` names the layout, as in "documents-1": raise its number when the layout changes.
    `settings` is a JSON value that holds all else on which the result depends. Neither it nor the
    index should hold a whole path, or a published index will not serve where the path differs.
    """
    key = digest([settings, [(file.path, file.size, file.version) for file in files]])
    folder = cache_folder() / "indexes" / f"{kind}-{key}"

    def use() -> _Use:
        return _Use(f"{kind}-{digest([settings, published.places(files)])}", files[0])

    def make(unfinished: Path) -> None:
        if published.fetch(*use(), unfinished):
            if _open(unfinished):
                return
            published.warn_damaged(*use())
            _remove([unfinished])
        writer = IndexWriter(unfinished)
        build(writer)
        writer._finish(kind, files)

    try:
        index = _open(folder) or _make_once(folder, make)
    except OSError as error:
        raise ConfigError(
            f"Cannot write the index of {files[0]} to {folder.parent}: {error.strerror or error}. "
            "Set SHARDFEED_CACHE to a writable folder with room."
        ) from error
    for used in _lists_of_used:
        used[folder] = use()
    return index


@contextmanager
def recording() -> Iterator[dict[Path, _Use]]:
    """The folder of every index that the block uses."""
    used: dict[Path, _Use] = {}
    _lists_of_used.append(used)
    try:
        yield used
    finally:
        _lists_of_used[:] = [other for other in _lists_of_used if other is not used]


@contextmanager
def publishing() -> Iterator[list[IndexInfo]]:
    """Put every index that the block uses beside its data. The list fills as the block ends."""
    done: list[IndexInfo] = []
    with recording() as used:
        yield done

    def publish(folder: Path) -> IndexInfo:
        name, beside = used[folder]
        path = published.publish(folder, name, beside)
        return IndexInfo(_kind(name), path, _size(folder), beside.folder)

    done.extend(for_each(publish, list(used)))


def list_published(folder: paths.Path, options: StorageOptions | None = None) -> list[IndexInfo]:
    store, path = paths.resolve(folder, options)
    files = published.published_in(store, path)
    return [IndexInfo(_kind(file.name), file.path, file.size, path) for file in files]


def clear_published(folder: paths.Path, options: StorageOptions | None = None) -> list[IndexInfo]:
    """Delete the indexes that are published in a folder of data, and return what they were."""
    store, _ = paths.resolve(folder, options)
    found = list_published(folder, options)
    for_each(store.remove, [info.path for info in found])
    return found


def list_cached() -> list[IndexInfo]:
    found = []
    for description in sorted(cache_folder().glob(f"indexes/*/{_DESCRIPTION}")):
        folder = description.parent
        with suppress(OSError, ValueError, KeyError):  # damaged, or removed meanwhile
            covers = json.loads(description.read_text())["first_file"]
            if folder.suffix != ".unfinished":
                found.append(IndexInfo(_kind(folder.name), str(folder), _size(folder), covers))
    return found


def clear_cached(only: Callable[[IndexInfo], bool] | None = None) -> list[IndexInfo]:
    """Delete this node's indexes, but for those being built, and return what they were."""
    from filelock import FileLock, Timeout

    found = [*filter(only, list_cached())]
    for folder in (
        [Path(info.path) for info in found] if only else cache_folder().glob("indexes/*-*")
    ):
        if folder.is_dir():
            with suppress(Timeout), FileLock(folder.with_suffix(".lock"), timeout=0):
                _remove([folder])
    return found


def cached_data_size() -> int:
    """The bytes of remote files in this node's cache."""
    return Segments().size()


def clear_cached_data() -> None:
    Segments().clear()


def _make_once(folder: Path, make: Callable[[Path], None]) -> Index:
    from filelock import FileLock

    unfinished = folder.with_suffix(".unfinished")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if index := _open(folder):
            return index
        _remove([folder, unfinished])
        try:
            make(unfinished)
            for path in unfinished.iterdir():  # a crash must not leave a finished name on holes
                with open(path, "rb") as written:
                    os.fsync(written.fileno())
            unfinished.rename(folder)
        finally:
            _remove([unfinished])
        return Index(folder)


def _kind(name: str) -> str:
    return name.rpartition("-")[0]


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def _open(folder: Path) -> Index | None:
    try:
        return Index(folder)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):  # absent or damaged
        return None


def _remove(folders: Iterable[Path]) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
