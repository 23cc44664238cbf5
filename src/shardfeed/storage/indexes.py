"""Indexes: named arrays on disk, built once and mapped by every rank of a node."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from errno import ENOSPC
from pathlib import Path
from typing import NamedTuple

from shardfeed import _native
from shardfeed._errors import ConfigError
from shardfeed.storage import paths, published
from shardfeed.storage.file_list import FileList
from shardfeed.storage.files import File, for_each
from shardfeed.storage.index_cache import IndexSlot, discard, indexes_folder, sweep
from shardfeed.storage.index_files import ARRAYS, describe
from shardfeed.storage.index_files import Index as Index
from shardfeed.storage.index_files import IndexWriter as IndexWriter
from shardfeed.storage.paths import StorageOptions
from shardfeed.storage.segments import Segments

_lists_of_used: list[dict[Path, "_Use"]] = []


class IndexInfo(NamedTuple):
    """An index in this node's cache, or one that is published."""

    kind: str
    path: str
    size: int
    covers: str  # the first of its files; for a published index, their folder


class _Use(NamedTuple):
    """An index that was used, and where it would be published."""

    opened: Index
    path: str
    files: FileList


def cached_index(
    kind: str,
    files: Sequence[File],
    settings: object,
    build: Callable[[IndexWriter], None],
    series: object = None,
) -> Index:
    """The index that `build` makes of these versions of `files`: cached, published, or built now.

    `kind` names the layout, as in "documents-1": raise its number when the layout changes.
    `settings` is a JSON value that holds all else on which the result depends. Neither it nor the
    index should hold a whole path, or a published index will not serve where the path differs.

    A long `build` calls `writer.checkpoint`, and after a kill goes on from `writer.resumed`.

    A new index supersedes older ones of its `series`, by default its `settings`, that cover no
    other files. They are evicted unless a process is using them.
    """
    covered = FileList.of(files)
    slot = IndexSlot(kind, covered, settings, settings if series is None else series)

    def make(unfinished: Path) -> None:
        writer = published.fetch(published.path_of(kind, covered, settings), covered, unfinished)
        if writer is None:
            build(writer := IndexWriter(unfinished, slot.earlier))
        writer.finish(kind, files)

    try:
        index = slot.obtain(make)
    except OSError as error:
        freeing = ", or free some with: shardfeed index --clear" if error.errno == ENOSPC else "."
        raise ConfigError(
            f"Cannot write the index of {files[0]} to {slot.folder.parents[1]}: "
            f"{error.strerror or error}. Set SHARDFEED_CACHE to a writable folder with room"
            + freeing
        ) from error
    for used in _lists_of_used:
        used[slot.folder] = _Use(index, published.path_of(kind, covered, settings), covered)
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

    def publish(use: _Use) -> IndexInfo:
        published.publish(*use)
        size = sum(array.nbytes for array in use.opened.arrays.values())
        return IndexInfo(_kind(use.path), use.path, size, use.files[0].folder)

    done.extend(for_each(publish, list(used.values())))


def list_published(folder: paths.Path, options: StorageOptions | None = None) -> list[IndexInfo]:
    store, path = paths.resolve(folder, options)
    inside = f"{path}/{published.FOLDER}"
    names = sorted(name for name in store.listdir(inside) or () if name.endswith(published.SUFFIX))
    files = filter(None, for_each(store.stat, [f"{inside}/{name}" for name in names]))
    return [IndexInfo(_kind(file.path), file.path, file.size, path) for file in files]


def clear_published(folder: paths.Path, options: StorageOptions | None = None) -> list[IndexInfo]:
    """Delete the indexes that are published in a folder of data, and return what they were."""
    store, _ = paths.resolve(folder, options)
    found = list_published(folder, options)
    for_each(store.remove, [info.path for info in found])
    return found


def list_cached() -> list[IndexInfo]:
    found = []
    for path in sorted(indexes_folder().glob(f"*/*/{ARRAYS}")):
        with suppress(OSError, ValueError, struct.error):  # damaged, or removed meanwhile
            data, folder = _native.map_file(str(path)), path.parent
            if not folder.suffix:
                kind, first_file, places, _ = describe(data)
                size = sum(size for _, _, size, _ in places.values())  # the file may have holes
                found.append(IndexInfo(kind, str(folder), size, first_file))
    return found


def clear_cached(only: Callable[[IndexInfo], bool] | None = None) -> list[IndexInfo]:
    """Delete this node's indexes, but for those being built, and return what they were."""
    found = [*filter(only, list_cached())]
    for folder in [Path(info.path) for info in found] if only else indexes_folder().glob("*/*"):
        if not folder.suffix:
            discard(folder)
    sweep(keep_resumable=bool(only))
    return found


def cached_data_size() -> int:
    """The bytes of remote files in this node's cache."""
    return Segments().size()


def clear_cached_data() -> None:
    Segments().clear()


def _kind(path: str) -> str:
    return path.rpartition("/")[2].rpartition("-")[0]
