"""Runs the functions given to `map`, and turns their exceptions into bad rows.

A batcher whose sources have maps sets `user_code = Maps.of(sources)`. In a `PythonJob`, it unpacks
each row into a sample, calls `mapped`, and builds its own fields from what comes back. Then
`collation.new_fields` gives it the keys that the maps added.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardfeed._errors import BadSampleError, ConfigError, ShardfeedError, raised_by_shardfeed
from shardfeed._processes import SendableError
from shardfeed.datasets.base import Dataset, MapFunction, Sample
from shardfeed.datasets.batches import BadRow, Call, Rows
from shardfeed.order.seeds import stream_seeds

_STAND_INS = 100


class Failure(NamedTuple):
    """Takes the place of a sample on which user code raised."""

    message: str
    cause: SendableError

    def bad_row(self, row: int) -> BadRow:
        return BadRow(row, self.message, self.cause.error)


class Maps:
    """The maps of each of a batcher's sources. Calling it applies them to one step's samples."""

    def __init__(self, sources: Mapping[str, Dataset]) -> None:
        self.names = list(sources)
        self.functions = [source._maps for source in sources.values()]

    @classmethod
    def of(cls, sources: Mapping[str, Dataset]) -> "Maps | None":
        return cls(sources) if any(source._maps for source in sources.values()) else None

    def __call__(self, task: tuple[Rows, Sequence[Any]]) -> list[Any]:
        """Each sample, mapped, or a `Failure`. One that is None or a `Failure` stays as it is."""
        rows, samples = task[0], list(task[1])
        chains = [self.functions[source] for source in rows.source.tolist()]
        for depth in range(max(map(len, chains))):
            seeds = stream_seeds(rows.seeds, f"map {depth}").tolist()
            for row, (chain, sample) in enumerate(zip(chains, samples, strict=True)):
                if depth < len(chain) and sample is not None and type(sample) is not Failure:
                    samples[row] = self._apply(chain[depth], sample, seeds[row], rows, row)
        return samples

    def describe(self, rows: Rows, row: int) -> str:
        return f"sample {rows.sample[row]} of the source {self.names[rows.source[row]]!r}"

    def _apply(self, function: MapFunction, sample: Any, seed: int, rows: Rows, row: int) -> Any:
        try:
            result = function(sample, np.random.Generator(np.random.PCG64(seed)))
        except Exception as error:
            place = self.describe(rows, row)
            if isinstance(sample, dict) and "utterance_id" in sample:
                place += f" (the utterance {sample['utterance_id']!r})"
            return failure(error, f"The map {name_of(function)} on {place}")
        if not isinstance(result, Mapping):
            raise ConfigError(
                f"The map {name_of(function)} returned {repr(result)[:60]} for "
                f"{self.describe(rows, row)}. It must return the sample, as a dict."
            )
        return dict(result)


def mapped(
    call: Call, rows: Rows, samples: Sequence[Sample | None]
) -> tuple[list[Sample | None], list[BadRow]]:
    """One step's samples after their sources' maps, and the rows on which a map raised.

    Pass None for a row that is bad already or needs no map; a row on which a map raises becomes
    None too. Filler rows are mapped like any other, so that every batch has the same keys. Maps
    may write to the samples' arrays, and may return others.
    """
    results = call((rows, samples))
    bad = [one.bad_row(row) for row, one in enumerate(results) if type(one) is Failure]
    return [None if type(one) is Failure else one for one in results], bad


def stand_ins(rows: Rows, source_size: int) -> Iterator[Rows]:
    """Single rows to try when all of `rows` are bad, until one shows a batch's keys and shapes.

    They are spread over the first row's source, because damage tends to lie together.
    """
    for sample in range(0, source_size, -(-source_size // _STAND_INS)):
        yield Rows.single(sample)._replace(source=rows.source[:1])


def failure(error: Exception, culprit: str) -> Failure:
    """Record an exception from user code, or raise it again if the sample is not at fault."""
    if not is_samples_fault(error):
        vars(error).setdefault("__notes__", []).append(f"{culprit} raised this.")  # add_note
        raise error
    return Failure(f"{culprit} raised {error!r}. Fix the code or the sample.", SendableError(error))


def is_samples_fault(error: BaseException) -> bool:
    """Whether `skip_bad` may pass over an exception from user code. Never one from storage."""
    if isinstance(error, ShardfeedError) and raised_by_shardfeed(error):
        return isinstance(error, BadSampleError)
    return not isinstance(error, OSError | MemoryError)


def name_of(function: object) -> str:
    function = getattr(function, "func", function)  # through functools.partial
    return getattr(function, "__qualname__", type(function).__qualname__)
