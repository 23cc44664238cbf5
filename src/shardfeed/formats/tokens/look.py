"""What a reader of a token format is given, and how a format describes itself."""

import contextlib
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardfeed._errors import DataError
from shardfeed.formats.tokens.base import FIRST_KEPT, Bounds, TokenColumn, TokenFile
from shardfeed.formats.tokens.containers import Container, parsing
from shardfeed.formats.tokens.runs import Runs
from shardfeed.storage.files import File

MOST_INT32 = 2**31 - 1

# The ranges that are hashed. They are part of stored states, so they never change.
_HEAD = 2048
_SAMPLE = 1024


class ReadOptions(NamedTuple):
    """The arguments of `sf.tokens` that say how a file is to be read."""

    dtype: np.dtype | None = None
    column: str | None = None
    mask: bool | str | None = None
    split: str | None = None  # selects a table's rows
    by_name: bool = False  # whether `split` has already chosen the files, by their names
    keep: Sequence[str] = ()  # a table's other columns with an entry for each token

    @property
    def column_count(self) -> int:
        return FIRST_KEPT + len(self.keep)

    def as_json(self) -> list[Any]:
        return [None if self.dtype is None else self.dtype.str, *self[1:]]


class Nearby(NamedTuple):
    """What lies beside some shards."""

    files: Mapping[str, File]  # by path: the side files that their formats name
    lookalikes: Mapping[str, Sequence[File]]  # by a shard's path: others that may be its mask
    requested: frozenset[str]  # the paths of those that were given as shards


class Look(NamedTuple):
    """The one look that opening takes at a file: its head, middle and tail."""

    file: File
    name: str  # the file's, which every format asks for
    head: bytes  # all of a small file
    data: bytes  # the head, middle and tail, end to end. Each starts at a multiple of 8.
    options: ReadOptions
    nearby: Nearby | None  # None if each side file has to be asked for

    @classmethod
    def at(cls, file: File, options: ReadOptions, nearby: Nearby | None = None) -> "Look":
        size = file.size
        ranges = [(0, size)]
        if size > _HEAD + 2 * _SAMPLE:
            middle, tail = size // 16 * 8, (size - _SAMPLE) // 8 * 8
            ranges = [(0, _HEAD), (middle, _SAMPLE), (tail, size - tail)]
        parts = file.read_ranges(ranges) if size else [b""]
        return cls(file, file.name, parts[0], b"".join(parts), options, nearby)

    def sibling(self, name: str) -> File | None:
        """The side file called `name`, if there is one."""
        if self.nearby is None:
            return self.file.sibling(name)
        return self.nearby.files.get(f"{self.file.folder}/{name}") if self.nearby.files else None

    def fingerprint(self, column: str = "") -> str:
        data = self.data + column.encode(errors="backslashreplace")
        return hashlib.blake2b(data, digest_size=8).hexdigest()

    def found(
        self, format: str, dtype: np.dtype, data_offset: int = 0, bounds: Bounds | None = None
    ) -> TokenFile:
        """The file as ids that lie end to end, from `data_offset` to its end."""
        count, spare = divmod(self.file.size - data_offset, dtype.itemsize)
        if spare:
            raise DataError(
                f"{self.file} has {self.file.size:,} bytes, which is no whole number of {dtype} "
                "tokens. It is cut short, or dtype is wrong."
            )
        others = self.options.column_count - 1
        columns = (TokenColumn(None, dtype), *[None] * others)
        runs = Runs.single(count, [data_offset, *[0] * others])
        return TokenFile(self.file, format, self.fingerprint(), columns, runs, self.file, bounds)


class Side(NamedTuple):
    """A kind of side file. Its name and its shard's are patterns that share one `*`."""

    pattern: str
    shard: str
    mask: str | None = None  # if it is a loss mask, what that is called
    is_index: bool = False  # like a mask, it then shows that its shard must exist

    def beside(self, shard: str) -> str | None:
        """The name of a shard's side file; None if a shard of that name has none."""
        return _renamed(shard, self.shard, self.pattern)

    def occurs_in(self, names: str) -> bool:
        """Whether any of many names, joined, may be of this kind. It spares a loop over them."""
        return self.pattern.strip("*") in names

    def shard_of(self, side_file: str) -> str | None:
        return _renamed(side_file, self.pattern, self.shard)


def _renamed(name: str, old: str, new: str) -> str | None:
    start, _, end = old.partition("*")
    if not (name.endswith(end) and name.startswith(start)):
        return None
    return new.replace("*", name[len(start) : len(name) - len(end)])


class TokenWriter(ABC):
    """Streams tokens to one shard, behind a header that is filled in at the end."""

    suffix = ".bin"

    def __init__(self, stem: Path, vocab_size: int) -> None:
        self.path = stem.with_name(stem.name + self.suffix)
        self.dtype = self._dtype(vocab_size)
        self._count = 0
        self._file = open(self.path, "wb")  # noqa: SIM115 - until `close` or `discard`
        self._file.write(self._header(0))

    def write(self, tokens: np.ndarray) -> None:
        """Append ids, which must be below `vocab_size`."""
        self._file.write(tokens.astype(self.dtype, copy=False).data)
        self._count += len(tokens)

    def close(self, ends: np.ndarray) -> list[Path]:
        """Complete a shard whose documents end at `ends`. Returns its files, the tokens' last."""
        self._file.seek(0)
        self._file.write(self._header(self._count))
        self._file.close()
        return [self.path]

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
        self.path.unlink(missing_ok=True)

    def _dtype(self, vocab_size: int) -> np.dtype:
        return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")

    @abstractmethod
    def _header(self, count: int) -> bytes:
        """Of one size, whatever the count."""


class Manifest(NamedTuple):
    """The JSON file in which a format lists a folder's shards."""

    name: str
    keys: tuple[str, ...]  # by which it is told from other files of that name
    shards: Callable[[File, Mapping[str, Any]], list[str]]  # from the file and its content
    stale: str | None = None  # a regular expression for the unlisted shards of an earlier save

    def shards_in(self, file: File | None) -> list[str] | None:
        """The names, in order; None if there is no file, or it is something else."""
        if file is None:
            return None
        with parsing(file, "a list of shards"):
            values = json.loads(file.read())
            is_ours = isinstance(values, dict) and values.keys() >= set(self.keys)
            return self.shards(file, values) if is_ours else None


class TokenFormat(NamedTuple):
    """All that the rest of the package knows of one format."""

    name: str
    read: Callable[[Look], TokenFile | None]  # None for a file of another format
    suffixes: tuple[str, ...] = ()  # by which its files are found in a folder
    sides: tuple[Side, ...] = ()
    writer: type[TokenWriter] | None = None
    container: type[Container] | None = None  # for a format of rows and columns
    manifest: Manifest | None = None
    # Among a folder's names, the files in which its library repeats the tokens of others.
    copies: Callable[[Collection[str]], Iterable[str]] | None = None
