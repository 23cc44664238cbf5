"""The map stage: runs the functions given to `map` on a step's samples, for every kind of dataset.

A batcher whose sources have maps sets `user_code = stage.run`, and its `PythonJob` calls that with
the step's rows and what it has read. A subclass of `Maps` says what that kind's samples are like.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardfeed._errors import BadSampleError, ConfigError, ShardfeedError, raised_by_shardfeed
from shardfeed._processes import SendableError
from shardfeed.datasets.base import Dataset, MapFunction, Sample
from shardfeed.datasets.batches import BadRow, Batch, Rows
from shardfeed.datasets.collation import new_fields
from shardfeed.order.seeds import stream_seeds

_STAND_INS = 100


class Failure(NamedTuple):
    """Takes the place of a sample on which user code raised."""

    message: str
    cause: SendableError

    def bad_row(self, row: int) -> BadRow:
        return BadRow(row, self.message, self.cause.error)


class WrongResult(Exception):
    """What a map has returned will not do. The text completes "the map ...", with a remedy."""


class Mapped(NamedTuple):
    """One step after its maps."""

    made: Any  # what the stage's `_repack` gave
    added: Batch  # the keys that the maps added, collated
    failures: dict[int, Failure]  # by row

    @property
    def bad_rows(self) -> list[BadRow]:
        return [failure.bad_row(row) for row, failure in self.failures.items()]

    def check_keys(self, fields: Collection[str]) -> None:
        """Refuse an added key that is also among the loader's own `fields`."""
        for key in self.added.keys() & fields:
            raise ConfigError(
                f"A map returned {key!r}, which is also a field that the loader computes. Give it "
                "another name, or leave it out of fields=."
            )


class Maps:
    """The maps of each of a batcher's sources. It is pickled for worker processes."""

    def __init__(self, sources: Mapping[str, Dataset]) -> None:
        self.names = list(sources)
        self.functions = [source._maps for source in sources.values()]

    def run(self, task: tuple[Rows, Any]) -> Mapped:
        """Map one step. Filler rows are mapped too, so that every batch has the same keys."""
        rows, stored = task
        given = self._unpack(rows, stored)
        samples = self._mapped(rows, given)
        failures = {row: one for row, one in enumerate(samples) if type(one) is Failure}
        added: list[Sample | None] = [None] * len(samples)
        for row, sample in enumerate(samples):
            if sample is not given[row] and row not in failures:
                added[row] = {key: sample[key] for key in self._new_keys(given[row], sample)}
        fields = new_fields(added, rows.real) if any(added) else {}
        return Mapped(self._repack(rows, stored, samples), fields, failures)

    def describe(self, rows: Rows, row: int, sample: Any = None) -> str:
        place = f"sample {rows.sample[row]} of the source {self.names[rows.source[row]]!r}"
        named = isinstance(sample, dict) and "utterance_id" in sample
        return f"{place} (the utterance {sample['utterance_id']!r})" if named else place

    # What a kind of dataset may override

    def _unpack(self, rows: Rows, stored: Any) -> Sequence[Any]:
        """Each row's sample. One that is None or a `Failure` is not mapped."""
        return list(stored)

    def _lend(self, sample: Any) -> Any:
        """What a map gets. It may change that, while `_check` needs `sample` as it was."""
        return dict(sample) if type(sample) is dict else sample

    def _check(self, before: Any, after: Sample, source: int, is_last: bool) -> Sample:
        """What one map has returned, made complete; or else raise `WrongResult`."""
        return after

    def _new_keys(self, given: Any, sample: Sample) -> list[str]:
        """The keys of a mapped sample that join the batch as they are."""
        return [key for key in sample if key not in given]

    def _repack(self, rows: Rows, stored: Any, samples: list[Any]) -> Any:
        """What the batcher gets back of the samples, each of which may be None or a `Failure`."""
        return [None if type(one) is Failure else one for one in samples]

    def _mapped(self, rows: Rows, given: Sequence[Any]) -> list[Any]:
        samples = list(given)
        chains = [self.functions[source] for source in rows.source.tolist()]
        for depth in range(max(map(len, chains))):
            seeds = stream_seeds(rows.seeds, f"map {depth}").tolist()
            for row, (chain, sample) in enumerate(zip(chains, samples, strict=True)):
                if depth < len(chain) and sample is not None and type(sample) is not Failure:
                    samples[row] = self._apply(chain[depth:], sample, seeds[row], rows, row)
        return samples

    def _apply(
        self, rest: Sequence[MapFunction], sample: Any, seed: int, rows: Rows, row: int
    ) -> Any:
        """The sample after the first of the maps that are left."""
        function, lent = rest[0], self._lend(sample)
        try:
            result = function(lent, np.random.Generator(np.random.PCG64(seed)))
        except Exception as error:
            place = self.describe(rows, row, sample)
            return failure(error, f"The map {name_of(function)} on {place}")
        try:
            if not isinstance(result, Mapping):
                raise WrongResult(
                    f"returned {repr(result)[:60]}. It must return the sample, as a dict."
                )
            return self._check(sample, dict(result), int(rows.source[row]), len(rest) == 1)
        except WrongResult as fault:
            place = self.describe(rows, row, sample)
            raise ConfigError(f"For {place}, the map {name_of(function)} {fault}") from None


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
