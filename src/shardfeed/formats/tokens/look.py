"""What a reader of a token format is given, and how a format describes itself."""

import hashlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from shardfeed._errors import DataError
from shardfeed.formats.tokens.base import Bounds, TokenFile
from shardfeed.formats.tokens.runs import Runs
from shardfeed.formats.tokens.writing import TokenWriter
from shardfeed.storage.files import File, Store

if TYPE_CHECKING:
    from shardfeed.formats.tokens.containers import Container

# The ranges that are hashed. They are part of stored states, so they never change.
_HEAD = 2048
_SAMPLE = 1024


class ReadOptions(NamedTuple):
    """The arguments of `sf.tokens` that say how a file is to be read."""

    dtype: np.dtype | None = None
    column: str | None = None
    mask: bool | str | None = None

    def as_json(self) -> list[str | bool | None]:
        return [None if self.dtype is None else self.dtype.str, self.column, self.mask]


class Look(NamedTuple):
    """The one look that opening takes at a file: its head, middle and tail."""

    file: File
    name: str  # the file's, which every format asks for
    head: bytes  # all of a small file
    data: bytes  # the head, middle and tail, end to end. Each starts at a multiple of 8.
    options: ReadOptions
    nearby: Mapping[str, File] | None  # by path, all side files that exist, if they are known

    @classmethod
    def at(
        cls, file: File, options: ReadOptions, nearby: Mapping[str, File] | None = None
    ) -> "Look":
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
        return self.nearby.get(f"{self.file.folder}/{name}") if self.nearby else None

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
        runs = Runs.single(count, data_offset)
        return TokenFile(self.file, format, dtype, self.fingerprint(), runs, self.file, bounds)


class TokenFormat(NamedTuple):
    """All that the rest of the package knows of one format."""

    name: str
    read: Callable[[Look], TokenFile | None]  # None for a file of another format
    suffixes: tuple[str, ...] = ()  # by which its files are found in a folder
    sides: Mapping[str, str] = {}  # the suffix of each side file, and that of its shard
    writer: type[TokenWriter] | None = None
    container: "type[Container] | None" = None  # for a format of rows and columns
    # The shards that a folder's own description lists, in order; None if it has none.
    manifest: Callable[[Store, str], list[str] | None] | None = None
