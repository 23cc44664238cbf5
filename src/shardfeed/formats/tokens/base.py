"""What a reader of a token format gives back: a `TokenFile`, and its parts."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from shardfeed._errors import DataError
from shardfeed._lazy import pa
from shardfeed.formats.tokens.runs import Runs
from shardfeed.storage.files import File

CHUNK = 1 << 18  # documents that are read from a format's index at a time
NOT_LEARNT = -100  # in a column of labels

# The numbers of a shard's columns. Those of `ReadOptions.keep` follow, in its order.
IDS, MASK, FIRST_KEPT = 0, 1, 2


class Bounds(ABC):
    """A format's own record of where documents start."""

    side_file: File | None = None

    @abstractmethod
    def starts(self, near: int = 0) -> Iterator[np.ndarray]:
        """Each document's first token, in order and in chunks. An empty one repeats a value.

        It may pass over early documents, but not over the last that starts before token `near`.
        """

    def sequence_start(self, share: float) -> int | None:
        """Where Megatron would cut at this share of the file, if the format has sequences."""
        return None


class SeekableBounds(Bounds):
    """Bounds of which any stretch can be read."""

    def __init__(self, side_file: File | None, count: int, num_tokens: int) -> None:
        self.side_file = side_file
        self._count = count
        self._num_tokens = num_tokens

    @abstractmethod
    def _read(self, first: int, last: int) -> np.ndarray:
        """The starts of the documents from `first` to before `last`, as int64."""

    def starts(self, near: int = 0) -> Iterator[np.ndarray]:
        firsts = range(0, self._count, CHUNK)
        skipped = bisect_left(firsts, near, 1, key=lambda i: self._read(i, i + 1)[0]) if near else 1
        previous = 0
        for first in firsts[skipped - 1 :]:
            starts = self._read(first, min(first + CHUNK, self._count))
            wrong = (np.diff(starts, prepend=previous) < 0) | (starts > self._num_tokens)
            wrong[0] |= first == 0 and starts[0] != 0
            if wrong.any():
                where = first + int(wrong.argmax())
                raise corrupt(self.side_file, f"document {where:,} starts out of order")
            previous = starts[-1]
            yield starts


class RowBounds(SeekableBounds):
    """Documents that all have one length."""

    def __init__(self, rows: int, length: int) -> None:
        super().__init__(None, rows, rows * length)
        self.length = length

    def _read(self, first: int, last: int) -> np.ndarray:
        return np.arange(first, last, dtype=np.int64) * self.length


class DocumentColumns(ABC):
    """The columns that describe a file's documents, for `Corpus.where` and for fields."""

    file: File  # that holds them

    @property
    @abstractmethod
    def names(self) -> tuple[str, ...]:
        """The columns that hold one value a document."""

    @property
    @abstractmethod
    def lists(self) -> dict[str, bool]:
        """The columns of lists of numbers, and whether each has an entry for each token."""

    @abstractmethod
    def read(self, names: Sequence[str]) -> Iterator["pa.Table"]:
        """These columns, with one row for each document of the file, empty ones included."""


class TokenColumn(NamedTuple):
    """How an entry for each token is stored: its id, whether it is learnt, or any other value."""

    name: str | None  # of a table's column, or of a kind of side file
    dtype: np.dtype  # of one entry; it has a shape if that is a vector
    side_file: File | None = None  # None if it lies in the shard's `source`
    labels: bool = False  # of a mask: whether an entry is -100 or the id; else it is 0 or not


class Note(str, Enum):
    """What opening has seen in a shard that matters to the corpus as a whole."""

    ALL_LEARNT = "all learnt"  # its mask leaves out no token, and so is not read
    UNPADDED = "unpadded"  # a column marks its padding, which is no part of its tokens
    POSITIONS = "positions"  # `position_ids` give its documents
    PAIRS = "pairs"  # each document is a prompt, a chosen answer and a rejected one
    SELECTED = "selected"  # some or all of its rows are of another split, and are left out


class TokenFile(NamedTuple):
    """A shard: columns with an entry for each token, the runs in which they lie, and documents."""

    file: File
    format: str
    fingerprint: str
    token_columns: tuple[TokenColumn | None, ...]  # by number; None for one that it lacks
    runs: Runs
    source: File  # what the runs point into: `file` itself, or its decoded form
    bounds: Bounds | None = None
    columns: DocumentColumns | None = None
    groups: np.ndarray | None = None  # a container's groups of rows: the key and tokens of each
    notes: tuple[Note, ...] = ()
    splits: Mapping[Any, int] = {}  # a table's rows by their `split`, which may be None

    @property
    def num_tokens(self) -> int:
        return int(self.runs.position.item(-1) - self.runs.position.item(0))

    @property
    def is_empty(self) -> bool:
        """Whether it was written with no tokens."""
        return not self.num_tokens and Note.SELECTED not in self.notes

    @property
    def dtype(self) -> np.dtype:
        """Of the ids."""
        return self._ids.dtype

    @property
    def column(self) -> str | None:
        """The name of the ids in a table."""
        return self._ids.name

    @property
    def mask(self) -> TokenColumn | None:
        return self.token_columns[MASK]

    @property
    def _ids(self) -> TokenColumn:
        ids = self.token_columns[IDS]
        assert ids is not None
        return ids

    def with_column(self, number: int, column: TokenColumn, offset: int) -> "TokenFile":
        """A shard of one run, with a column that starts at `offset` in a side file."""
        columns, places = list(self.token_columns), list(self.runs.offsets)
        columns[number], places[number] = column, np.array([offset])
        runs = Runs(self.runs.position, tuple(places))
        return self._replace(token_columns=tuple(columns), runs=runs)

    def entries(self, number: int, starts: np.ndarray, count: int) -> np.ndarray:
        """A column's `count` entries from each of `starts`, end to end and as they are stored."""
        column = self.token_columns[number]
        assert column is not None
        if count <= 0:
            return np.zeros(0, column.dtype)
        positions, width = self.runs.position[0] + starts, column.dtype.itemsize
        parts = self.runs.cut(self.runs.find(positions), positions, np.full(len(starts), count))
        begins = self.runs.offsets[number][parts.run] + parts.skipped * width
        ranges = list(zip(begins.tolist(), (parts.tokens * width).tolist(), strict=True))
        data = (column.side_file or self.source).read_ranges(ranges)
        return np.frombuffer(b"".join(data), column.dtype)

    def read(self, start: int, end: int) -> np.ndarray:
        """The ids of the tokens from `start` to before `end`, as they are stored."""
        return self.entries(IDS, np.array([start]), end - start)

    def read_mask(self, start: int, end: int) -> np.ndarray | None:
        """Whether each of those tokens is learnt, or None if the file has no mask."""
        if self.mask is None:
            return None
        values = self.entries(MASK, np.array([start]), end - start)
        if self.mask.labels:
            return learnt_labels(self.file, self.mask.name, values, self.read(start, end))
        return values.astype(bool)


def are_flags(values: np.ndarray) -> bool:
    """Whether all values are 0 or 1."""
    if values.dtype.kind == "f":
        return bool(np.isin(values, (0, 1)).all())
    return len(values) == 0 or bool(values.min() >= 0 and values.max() <= 1)


def learnt_labels(
    file: object, name: str | None, labels: np.ndarray, ids: np.ndarray
) -> np.ndarray:
    """Which tokens a column of labels marks as learnt."""
    learnt: np.ndarray = labels != NOT_LEARNT
    if (wrong := learnt & (labels != ids)).any():
        at = int(wrong.argmax())
        raise DataError(
            f"{file}: the mask {name!r} has {labels[at]} where the token is {ids[at]}. A label "
            "must be -100 or the token itself; labels that are shifted already would be shifted "
            "twice. Write them unshifted, or pass mask=False to learn every token."
        )
    return learnt


def corrupt(file: File | None, cause: str) -> DataError:
    return DataError(f"{file} is cut short or corrupt: {cause}. Copy or write it again.")


def check_size(file: File, expected: int, witness: object = "its header") -> None:
    if file.size != expected:
        raise corrupt(file, f"it has {file.size:,} bytes, but {witness} describes {expected:,}")
