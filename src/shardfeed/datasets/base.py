"""What the loader needs of a dataset. It knows no more of text or speech than this."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from shardfeed import _native
from shardfeed._checks import one_of
from shardfeed._errors import ConfigError
from shardfeed.storage.reading import Extents, FileSet

IGNORED = -100  # the target that losses skip

Batch = dict[str, Any]
Fields = str | Iterable[str] | None
Allocate = Callable[[int], np.ndarray]  # a size in bytes -> a uint8 array, 64-byte aligned


class Rows(NamedTuple):
    """One rank's rows of one or more steps."""

    source: np.ndarray  # int64: the place of each row's dataset among the batcher's
    sample: np.ndarray  # int64: its index in that dataset
    real: np.ndarray  # bool: False on rows that only fill the last step up
    bounds: Sequence[int]  # step i has the rows from bounds[i] to bounds[i + 1]

    @classmethod
    def single(cls, sample: int) -> "Rows":
        return cls(np.zeros(1, np.int64), np.array([sample], np.int64), np.ones(1, bool), (0, 1))


@dataclass(frozen=True)
class Piece:
    """A stretch of a file that went into a batch. `offset` and `length` count tokens or frames."""

    row: int
    source: str
    sample: int  # -1 in a row that only fills the last step up
    path: str
    offset: int
    length: int


class Started(NamedTuple):
    """A batch that is about to be read."""

    job: _native.Job  # fills the batch's arrays, without the GIL
    finish: Callable[[], Batch]  # for when the job is done; quick, as the training thread calls it


class Plan(Protocol):
    """Everything that Python must work out for some steps before kernels can read them."""

    def start(self, step: int, allocate: Allocate) -> Started:
        """Set up the plan's `step`-th batch. Quick, as the training thread calls it."""


class Batcher(ABC):
    """Turns rows of some datasets of one kind into batches."""

    files: FileSet
    unit: str  # what lengths count: "tokens" or "frames"
    rows_per_plan: int  # how many rows are best planned in one go
    row_bytes: int  # roughly what is read for one row

    @abstractmethod
    def extents(self, rows: Rows) -> Extents:
        """The bytes that `plan` will stage for these rows."""

    @abstractmethod
    def plan(self, rows: Rows, stage: Callable[[Extents], _native.Ranges]) -> Plan:
        """Do the slow Python work, off the training thread. Calls `stage` exactly once."""

    @abstractmethod
    def explain(self, rows: Rows) -> list[Piece]:
        """Where these rows come from."""

    def read(self, rows: Rows) -> Batch:
        """The batch of one step, at once and into fresh arrays."""
        reader = self.files.reader()
        try:
            job, finish = self.plan(rows, reader.stage).start(0, aligned_bytes)
        finally:
            reader.close()
        job.wait()
        return finish()


class Dataset(ABC):
    """A map-style dataset that a `Loader` can read natively."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> dict[str, Any]: ...

    @abstractmethod
    def _identity(self) -> dict[str, Any]:
        """What a state must match: a few JSON values, named so that a difference explains itself.

        It is stored in users' checkpoints, so it never changes, and holds no path or time.
        """

    @property
    @abstractmethod
    def _block(self) -> int:
        """How many neighbouring samples `shuffle="local"` keeps together. Part of the order."""

    @classmethod
    @abstractmethod
    def _batcher(
        cls,
        sources: Mapping[str, "Dataset"],
        fields: Fields,
        pad_to: int | None,
        pad_multiple: int | None,
    ) -> Batcher:
        """A batcher over `sources`, or a `ConfigError` if they cannot share a batch."""


class RaggedDataset(Dataset):
    """A dataset whose samples differ in length, so that a frame budget can batch it."""

    @abstractmethod
    def _lengths(self, samples: np.ndarray) -> np.ndarray:
        """The frames that each sample takes in a batch, as int64, with no payload read."""

    @property
    @abstractmethod
    def _longest(self) -> int: ...

    @property
    @abstractmethod
    def _total_length(self) -> int: ...


def checked_index(index: int, length: int) -> int:
    """An index as a sequence takes it: from the end if negative, else an `IndexError`."""
    index = operator.index(index)
    if not -length <= index < length:
        raise IndexError(f"index {index} is out of range for {length:,} items")
    return index % length


def field_names(
    fields: Fields, presets: Mapping[str, Sequence[str]], others: Sequence[str]
) -> tuple[str, ...]:
    """Expand presets and keys to keys. The first preset is the default."""
    if fields is None:
        fields = next(iter(presets))
    asked = [fields] if isinstance(fields, str) or not isinstance(fields, Iterable) else [*fields]
    if not asked:
        raise ConfigError("fields is empty. Name a preset or keys, or leave it out.")
    keys = [key for preset in presets.values() for key in preset]
    known = dict.fromkeys([*presets, *keys, *others])
    names = [one_of("field", name, known) for name in asked]
    return tuple(dict.fromkeys(key for name in names for key in presets.get(name, [name])))


def groups_of(numbers: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each value that occurs, with its places."""
    order = np.argsort(numbers, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
        if len(places):
            yield int(numbers[places[0]]), places


def aligned_bytes(size: int) -> np.ndarray:
    """A fresh uint8 array that starts on a cache line."""
    spare = np.empty(size + 64, np.uint8)
    start = -spare.ctypes.data % 64
    return spare[start : start + size]
