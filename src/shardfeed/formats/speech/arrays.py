"""Building blocks for indexes that are larger than memory."""

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from shardfeed import _native
from shardfeed._errors import ConfigError
from shardfeed._lazy import pa
from shardfeed.storage.arrays import chunks
from shardfeed.storage.cache import private_folder
from shardfeed.storage.file_list import FileList
from shardfeed.storage.files import File, for_each
from shardfeed.storage.indexes import Index, IndexWriter, cached_index

T = TypeVar("T")
R = TypeVar("R")

_IN_MEMORY = 1 << 22  # values of a `gathered` array; a longer one is mapped from a file


@dataclass(frozen=True)
class IndexKey:
    """What all the indexes of a corpus depend on. Temporary ones stay out of the cache."""

    files: FileList
    settings: object
    is_temporary: bool

    def index(
        self,
        kind: str,
        settings: object,
        build: Callable[[IndexWriter], None],
        files: Sequence[File] = (),
    ) -> Index:
        """An index that also depends on `settings` and `files`."""
        covered = FileList.joined([self.files, FileList.of(files)])
        if not self.is_temporary:
            return cached_index(kind, covered, [self.settings, settings], build)
        with scratch_folder() as folder:
            build(writer := IndexWriter(folder))
            writer.finish(kind, covered)
            return Index(folder)


def spread(length: int, most: int) -> np.ndarray:
    """Up to `most` places, evenly apart, with the first and the last."""
    count = min(length, most)
    return np.arange(count) * (length - 1) // max(count - 1, 1)


def each(look: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """`for_each`, with only some results in memory at a time."""
    for first in range(0, len(items), 4096):
        yield from for_each(look, items[first : first + 4096])


def gathered(parts: Iterable[np.ndarray], dtype: DTypeLike) -> np.ndarray:
    """The parts end to end. A long result is mapped from a file, and is writable too."""
    parts, held, count = iter(parts), [np.zeros(0, dtype)], 0
    for part in parts:
        held.append(part)
        if (count := count + len(part)) > _IN_MEMORY:
            with scratch_folder() as folder, open(folder / "values", "w+b") as file:
                file.writelines(one.data for one in itertools.chain(held, parts))
                file.flush()
                return np.asarray(np.memmap(file, dtype, "r+"))
    return np.concatenate(held)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder for the length of a block. Files that are mapped outlive it."""
    folder = private_folder("scratch")  # not /tmp, which may be memory
    try:
        with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as own:
            yield Path(own)
    except OSError as error:
        raise ConfigError(
            f"Cannot write the list of utterances to {folder}: {error.strerror or error}. Set "
            "SHARDFEED_CACHE to a writable folder with room."
        ) from error


class SparseWriter:
    """Appends to a column of an index, which takes no room while all its values are `default`."""

    def __init__(self, writer: IndexWriter, name: str, default: np.generic) -> None:
        self._writer, self._name, self._default = writer, name, default
        self._blank: int | None = 0  # how many rows are not yet written; None once any are
        writer.append(name, [], default.dtype)

    def append(self, values: np.ndarray) -> None:
        default = self._default
        if self._blank is not None:
            if (np.isnan(values) if np.isnan(default) else values == default).all():
                self._blank += len(values)
                return
            for chunk in chunks(self._blank):
                blank = np.full(chunk.stop - chunk.start, default)
                self._writer.append(self._name, blank, default.dtype)
            self._blank = None
        self._writer.append(self._name, values, default.dtype)


def sparse(stored: np.ndarray, default: np.generic, length: int) -> np.ndarray:
    """A column that a `SparseWriter` wrote."""
    return stored if len(stored) else np.broadcast_to(default, length)


class StringsWriter:
    """Appends Arrow strings to a column of an index."""

    def __init__(self, writer: IndexWriter, name: str) -> None:
        self.count = 0
        self._writer, self._name, self._size = writer, name, 0
        writer.append(f"{name}_ends", [0])
        writer.append(f"{name}_bytes", [], np.uint8)

    def append(self, strings: Any) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ends and the bytes that it added."""
        ends, data = string_buffers(strings)
        data = data[ends[0] : ends[-1]]
        ends = ends[1:] + (self._size - ends[0])
        self._writer.append(f"{self._name}_ends", ends)
        self._writer.append(f"{self._name}_bytes", data, np.uint8)
        self.count += len(strings)
        self._size += len(data)
        return ends, data


class Strings:
    """A column that a `StringsWriter` wrote."""

    def __init__(self, index: Index, name: str) -> None:
        self._index, self._name = index, name

    @property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return self._index[f"{self._name}_ends"], self._index[f"{self._name}_bytes"]

    def __getitem__(self, row: int) -> str:
        return self.take(np.array([row]))[0]

    def take(self, rows: np.ndarray) -> list[str]:
        return _native.take_strings(*self._arrays, rows)

    def hashes(self, rows: np.ndarray) -> np.ndarray:
        return _native.hash_strings(*self._arrays, rows)

    def arrow(self) -> Any:
        return arrow_strings(*self._arrays)


def string_buffers(strings: Any) -> tuple[np.ndarray, np.ndarray]:
    """The ends and the bytes of some Arrow strings, as native code takes them."""
    binary = strings.cast("large_binary")
    _, offsets, values = binary.buffers()
    ends = np.frombuffer(offsets, np.int64)[binary.offset :][: len(binary) + 1]
    return ends, np.frombuffer(values or b"", np.uint8)


def hashes(strings: Any) -> np.ndarray:
    """`Strings.hashes`, for Arrow strings."""
    return _native.hash_strings(*string_buffers(strings), np.arange(len(strings)))


def flags(values: Any) -> np.ndarray:
    """Arrow booleans in NumPy, with False for null."""
    return values.fill_null(False).to_numpy(zero_copy_only=False)


def arrow_strings(ends: np.ndarray, data: np.ndarray) -> Any:
    """A binary Arrow array over the same memory. Names in a tar need not be UTF-8."""
    buffers = [None, pa.py_buffer(ends), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(ends) - 1, buffers)
