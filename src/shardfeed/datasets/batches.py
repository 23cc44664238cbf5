"""How the loader asks any kind of dataset for batches.

`Rows` go to a `Batcher`, which works in three stages:

1. `locate` finds the rows' bytes. For remote files this runs far ahead, to guide fetching.
2. `Located.plan` does the slow Python work for many steps at once, on the planner thread.
3. `Plan.start` makes one step's job, which a worker thread then runs.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from shardfeed import _native
from shardfeed._buffers import Allocate, aligned_bytes
from shardfeed._checks import one_of
from shardfeed._errors import BadSampleError, ConfigError
from shardfeed.order.seeds import key_of, row_seeds, stream_seeds
from shardfeed.storage.files import Extents
from shardfeed.storage.reading import FileSet

IGNORED = -100  # the target that losses skip

Batch = dict[str, Any]
Fields = str | Iterable[str] | None
Call = Callable[[Any], Any]  # runs `Batcher.user_code` on a task, here or in a worker process


class BatchOptions(NamedTuple):
    """The loader's arguments that shape a batch. A kind of dataset refuses those that it lacks."""

    fields: Fields = None
    pad_to: int | None = None
    pad_multiple: int | None = None
    fold_to: int | None = None
    label_multiple: int | None = None  # the second of a pair in `pad_multiple`
    pad_side: str = "right"
    budgeted: bool = False  # whether a budget counts on batches as wide as their longest row
    continues: frozenset[str] = frozenset()  # the sources that extend the one before them


class Rows(NamedTuple):
    """One rank's rows of one or more steps. Each array has one entry per row.

    `source` and `sample` say what to read. `source_ids` and `sample_ids` are what the user is told,
    which differs for filler rows and for the parts of an extended dataset.
    """

    source: np.ndarray  # int64: the number of the row's dataset among the batcher's
    sample: np.ndarray  # int64: its index in that dataset
    seeds: np.ndarray  # uint64: pass them through `stream_seeds` for each use
    source_ids: np.ndarray  # int64
    sample_ids: np.ndarray  # int64: -1 in a filler row, which only completes an epoch's last step
    bounds: Sequence[int]  # step i has the rows from bounds[i] to bounds[i + 1]

    @classmethod
    def of(
        cls,
        source: np.ndarray,
        sample: np.ndarray,
        seeds: np.ndarray,
        real: np.ndarray,
        bounds: Sequence[int],
    ) -> "Rows":
        return cls(source, sample, seeds, source, np.where(real, sample, -1), bounds)

    @classmethod
    def single(cls, sample: int) -> "Rows":
        """The row for `data[sample]`, seeded as in an unshuffled loader with seed 0."""
        source, samples = np.zeros(1, np.int64), np.array([sample], np.int64)
        seeds = row_seeds(np.array([key_of(0, "default")], np.uint64), samples)
        return cls(source, samples, seeds, source, samples, (0, 1))

    @property
    def real(self) -> np.ndarray:
        """False for filler rows."""
        return self.sample_ids >= 0

    @property
    def seeds_field(self) -> np.ndarray:
        """The values of the batch's field `seeds`."""
        return stream_seeds(self.seeds, "seeds")

    def step(self, number: int) -> "Rows":
        """The rows of one step alone."""
        return self.take(slice(self.bounds[number], self.bounds[number + 1]))

    def take(self, which: np.ndarray | slice) -> "Rows":
        """Some of the rows, as one step."""
        arrays = [array[which] for array in self[:5]]
        return Rows._make([*arrays, (0, len(arrays[0]))])


@dataclass(frozen=True)
class Piece:
    """A stretch of a file that went into a batch. `offset` and `length` count tokens or frames."""

    row: int
    source: str
    sample: int  # -1 in a filler row
    path: str
    offset: int
    length: int
    document: int | None = None  # under `rows` and `pack`, and for speech, its number in the corpus


class BadRow(NamedTuple):
    """A row whose sample could not be made, and which holds unscored zeros instead.

    Batchers report these and never raise for them: the loader raises at the row's own step, or
    counts it under `skip_bad`. A failure of storage is not a bad row, and is raised as usual.
    """

    row: int  # counted from the start of its step
    message: str  # whole sentences: the file or utterance, the cause and the remedy
    cause: BaseException | None = None


class Filled(NamedTuple):
    """What a `PythonJob` makes."""

    batch: Batch
    used: int  # tokens or frames, without padding
    capacity: int  # with padding
    bad_rows: Sequence[BadRow] = ()
    excluded: int = 0  # tokens or utterances that `exclude` has hidden


class PythonJob:
    """Makes one batch in Python, for user code and decoders. It mirrors the native `Job`.

    `work` runs on a worker thread, beside other jobs. It must reach user code only through the
    `Call` that it is given, and should release the GIL for anything slow.
    """

    def __init__(self, work: Callable[[Call], Filled]) -> None:
        self.succeeded = False
        self._work = work
        self._error: BaseException | None = None
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def run(self, call: Call) -> None:
        try:
            self._batch, self.used, self.capacity, self.bad_rows, self.excluded = self._work(call)
            self.succeeded = True
        except BaseException as error:
            self.fail(error)
            del self  # the error holds this frame, and a cycle would keep the user's data alive
        else:
            self._unfinished.release()

    def fail(self, error: BaseException) -> None:
        self._error = error
        self._unfinished.release()

    def wait(self) -> None:
        """Block until the job has run, and raise its error. Call it once."""
        with self._unfinished:
            if self._error is not None:
                try:
                    raise self._error
                finally:
                    self._error = None  # it now holds the frames that hold this job

    def batch(self) -> Batch:
        return self._batch


class Started:
    """A batch that is about to be made. A subclass may add to it in `finish`."""

    def __init__(
        self, job: "_native.Job | PythonJob", known_bad_rows: Sequence[BadRow] = ()
    ) -> None:
        self.job: Any = job  # a native job fills the batch's arrays without the GIL
        self.known_bad_rows = known_bad_rows  # found while planning; the job reports any others

    def finish(self) -> Batch:
        """The batch, once the job is done. Quick, as the training thread calls it."""
        batch: Batch = self.job.batch()
        return batch

    def bad_rows(self) -> list[BadRow]:
        """All bad rows of the finished job, each once and in order."""
        found = [BadRow(*bad) for bad in (*self.job.bad_rows, *self.known_bad_rows)]
        return [bad for _, bad in sorted({bad.row: bad for bad in found}.items())]


class Plan(Protocol):
    """Everything that Python must work out for some steps before their jobs can run."""

    def start(self, step: int, allocate: Allocate) -> Started:
        """Set up the plan's `step`-th batch. Quick, as the training thread calls it.

        Only this method may call `allocate`; a job may not.
        """


@runtime_checkable
class BundlingPlan(Plan, Protocol):
    """A plan whose batches may be so small that starting a job costs more than running it."""

    @property
    def steps_per_bundle(self) -> int:
        """How many steps make a job that is worth starting."""

    def start_bundle(self, steps: range, allocate: Allocate) -> _native.GatherBundle:
        """As `start`, but one job makes the batches of all these steps."""


class Located(Protocol):
    """The bytes that some rows need, and how to go on once they can be read."""

    @property
    def extents(self) -> Extents: ...

    def plan(self, ranges: _native.Ranges, /) -> Plan:
        """Plan the rows' steps. `ranges` are the extents, staged."""


class Batcher(ABC):
    """Turns rows of some datasets of one kind into batches."""

    files: FileSet
    unit: str  # what lengths count: "tokens", "frames" or "samples"
    rows_per_plan: int  # how many rows are best planned in one go
    steps_per_plan: int = 256  # at most, as each planned row takes memory until its step is due
    row_bytes: int  # roughly what is read for one row
    user_code: Callable[[Any], Any] | None = None  # pickled once for each worker process
    only_user_code: bool = False  # whether its Python jobs do nothing else: threads cannot help
    takes: tuple[str, ...] = ()  # which of the options `pad_side` and `label_multiple` it applies
    label_padding: int = IGNORED  # a row of speech whose labels are all this is unscored

    @abstractmethod
    def locate(self, rows: Rows) -> Located:
        """Find the rows' bytes, with no payload read and no user code run."""

    @abstractmethod
    def explain(self, rows: Rows) -> list[Piece]:
        """Where these rows come from."""

    def run(self, rows: Rows, call: Call | None = None) -> Started:
        """Run the job of one step on this thread, into fresh arrays."""
        located = self.locate(rows)
        started = located.plan(self.files.stage(located.extents)).start(0, aligned_bytes)
        if isinstance(started.job, PythonJob):
            started.job.run(call or self.user_code or no_user_code)
        started.job.wait()
        return started

    def read(self, rows: Rows) -> Batch:
        """The batch of one step, at once. A bad sample raises."""
        started = self.run(rows)
        for bad in started.bad_rows():
            raise BadSampleError(bad.message) from bad.cause
        return started.finish()


def no_user_code(task: Any) -> Any:
    """The `Call` of a batcher that has no user code."""
    raise TypeError("The batcher has no user code to call.")


def listed_fields(fields: object) -> tuple[Any, ...]:
    return (*fields,) if isinstance(fields, Iterable) and not isinstance(fields, str) else (fields,)


def field_names(
    fields: Fields, presets: Mapping[str, Sequence[str]], others: Sequence[str]
) -> tuple[str, ...]:
    """Expand presets and keys to keys. The first preset is the default."""
    if fields is None:
        fields = next(iter(presets))
    if not (asked := listed_fields(fields)):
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


def ask_each(
    functions: Sequence[Callable[..., Any]], numbers: np.ndarray, *columns: np.ndarray
) -> np.ndarray:
    """An integer for each row, which the function with the row's number gives for its columns."""
    if len(functions) == 1:
        return np.asarray(functions[0](*columns))
    answers = np.empty(len(numbers), np.int64)
    narrow = numbers.astype(np.min_scalar_type(len(functions)))  # which sorts by radix
    for number, rows in groups_of(narrow):
        answers[rows] = functions[number](*(column[rows] for column in columns))
    return answers
