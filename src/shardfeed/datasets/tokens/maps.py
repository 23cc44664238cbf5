"""Token batches whose samples go through the user's maps.

The gather kernel reads a step's samples, `TokenMaps` changes them, perhaps in a worker process, and
a second kernel derives the batch's fields from the result. All work on single samples is done in
`TokenMaps`, as each NumPy call in the training process may have to wait for the GIL.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardfeed import _native
from shardfeed._buffers import Allocate
from shardfeed._errors import ConfigError, warn
from shardfeed.datasets.base import Dataset, MapFunction, Sample
from shardfeed.datasets.batches import (
    IGNORED,
    BadRow,
    Batch,
    Batcher,
    BatchOptions,
    Call,
    Filled,
    Located,
    PythonJob,
    Rows,
    Started,
)
from shardfeed.datasets.collation import collated, new_fields
from shardfeed.datasets.tokens.batcher import TokenBatcher, Views
from shardfeed.datasets.tokens.fields import TokenFields
from shardfeed.datasets.tokens.gathering import Gatherer
from shardfeed.datasets.tokens.pieces import Locator, RowRules
from shardfeed.datasets.user_code import Failure, Maps, name_of

_SAMPLE_KEYS = ("input_ids", "targets", "attention_mask", "document_ids")


class _Scoring(NamedTuple):
    """What a worker needs to know of a source to compute its targets. It pickles small."""

    keys: tuple[str, ...]  # those of `_SAMPLE_KEYS` that its samples have
    masked: bool
    whole_documents: bool
    closing: int
    segments: tuple[int, ...]

    @classmethod
    def of(cls, rules: RowRules) -> "_Scoring":
        keys = _SAMPLE_KEYS if rules.stream.has_documents else _SAMPLE_KEYS[:-1]
        return cls(keys, rules.stream.masked, rules.whole_documents, rules.closing, rules.segments)

    def targets(self, sample: Sample, last_stored_target: int) -> np.ndarray:
        """The targets that the view would give if it had stored this sample."""
        ids, real = sample["input_ids"], sample["attention_mask"] != 0
        # A row that stops inside a document has no next token once its ids have changed.
        last = self.closing if last_stored_target in (self.closing, IGNORED) else IGNORED
        targets = np.append(ids[1:], last)
        ends = ~real[1:]
        if self.whole_documents:
            ends |= np.diff(sample["document_ids"]) != 0
        targets[:-1][ends] = self.closing
        if self.segments:
            targets[[start - 1 for start in self.segments[1:]]] = self.closing
            targets[: self.segments[0]] = IGNORED
        targets[~real] = IGNORED
        return targets


class _InProgress(NamedTuple):
    """A sample on its way through a chain of maps."""

    sample: Sample
    last_stored_target: int
    recomputed: bool = False  # whether a map has left its targets to be computed


class _MappedTokens(NamedTuple):
    """One step's samples after their maps."""

    arrays: Batch  # the `_SAMPLE_KEYS`, each [samples, seq_len]
    added: Batch  # the maps' new keys
    failures: dict[int, Failure]  # by row
    stale: str | None  # names a sample whose ids changed while its targets did not


class TokenMaps(Maps):
    """The maps of token views. It checks and completes what each one returns."""

    def __init__(self, sources: Mapping[str, Dataset], rules: Sequence[RowRules]) -> None:
        super().__init__(sources)
        self._scoring = [_Scoring.of(one) for one in rules]

    def map_step(self, task: tuple[Rows, Batch, set[int]]) -> _MappedTokens:
        """Map the rows that have a map and are not bad. The task's arrays are overwritten."""
        rows, arrays, bad = task
        keys = [self._scoring[source].keys for source in rows.source.tolist()]
        stored = [
            _InProgress({key: arrays[key][row].copy() for key in keys[row]}, last_target)
            if self.functions[rows.source[row]] and row not in bad
            else None
            for row, last_target in enumerate(arrays["targets"][:, -1].tolist())
        ]
        added: list[Sample | None] = [None] * len(stored)
        failures, stale = {}, None
        for row, result in enumerate(self((rows, stored))):
            if isinstance(result, Failure):
                failures[row] = result
            elif result is not None:
                if not (stale or result.recomputed) and _targets_are_stale(
                    result.sample, arrays, row
                ):
                    stale = self.describe(rows, row)
                for key in keys[row]:
                    arrays[key][row] = result.sample.pop(key)
                added[row] = result.sample or None
        return _MappedTokens(arrays, _collated(added, rows), failures, stale)

    def _apply(self, function: MapFunction, sample: Any, seed: int, rows: Rows, row: int) -> Any:
        given, last_stored_target, recomputed = sample
        result = super()._apply(function, dict(given), seed, rows, row)
        if isinstance(result, Failure):
            return result

        def refused(fault: str) -> ConfigError:
            return ConfigError(
                f"For {self.describe(rows, row)}, the map {name_of(function)} {fault}"
            )

        scoring = self._scoring[rows.source[row]]
        if "input_ids" not in result:
            raise refused("returned no input_ids. Return the whole sample.")
        recomputes = "targets" not in result
        for key in scoring.keys:
            array, shape = np.asarray(result.get(key, given[key])), given[key].shape
            if array.shape != shape or array.dtype.kind not in "biu":
                raise refused(
                    f"returned {key} as {array.dtype} of shape {array.shape}, but they must stay "
                    f"integers of shape {shape}. Cut or pad them to that length."
                )
            result[key] = array.astype(np.int64)  # a copy, which the next map may write to
        if recomputes:
            if scoring.masked:
                raise refused(
                    "returned no targets. The data has a loss mask, which targets computed from "
                    "the ids would lose. Return them too, with -100 where nothing is learnt."
                )
            result["targets"] = scoring.targets(result, last_stored_target)
        return _InProgress(result, last_stored_target, recomputed or recomputes)


def _targets_are_stale(sample: Sample, stored: Batch, row: int) -> bool:
    same_ids = np.array_equal(sample["input_ids"], stored["input_ids"][row])
    return not same_ids and np.array_equal(sample["targets"], stored["targets"][row])


def _collated(added: Sequence[Sample | None], rows: Rows) -> Batch:
    batch = new_fields(added, ())
    if "labels" in batch:  # a row that has none, or is a filler, must not teach the id 0
        values = [sample.get("labels") if sample else None for sample in added]
        batch["labels"] = labels = collated("labels", values, IGNORED)
        if isinstance(labels, np.ndarray) and labels.dtype.kind == "i":
            labels[~rows.real] = IGNORED
    return batch


class MappedTokenBatcher(TokenBatcher):
    """Batches of token views of which at least one has a map."""

    steps_per_plan = Batcher.steps_per_plan

    def __init__(self, views: Views, options: BatchOptions, sources: Mapping[str, Dataset]) -> None:
        self._maps = TokenMaps(sources, [rules for rules, _ in views.values()])
        self.user_code = self._maps.map_step
        self._warned = False
        super().__init__(views, options)

    def locate(self, rows: Rows) -> Located:
        # Maps see a filler row as the sample that it repeats. It is unscored afterwards.
        extents, plan = self._gatherer.locate(rows._replace(sample_ids=rows.sample))
        return Located(extents, lambda ranges: _MappedPlan(self, plan(ranges), rows))

    def start(self, plan: _native.GatherPlan, rows: Rows, step: int, allocate: Allocate) -> Started:
        begin, end = int(rows.bounds[step]), int(rows.bounds[step + 1])
        stored = allocate(self._sample_fields.buffer_size(end - begin))
        gather = _native.GatherJob(plan, begin, end, stored)
        buffer = allocate(self._fields.buffer_size(end - begin))
        return PythonJob(partial(self._fill, gather, rows.step(step), buffer)).started()

    def _make_gatherer(self, views: Sequence[tuple[RowRules, Locator]]) -> Gatherer:
        seq_len, segments = self._fields.seq_len, self._rules[0].segments
        self._sample_fields = TokenFields(_SAMPLE_KEYS, seq_len, seq_len, segments)
        with_documents = [
            bool(self._fields.document_key or (functions and rules.stream.has_documents))
            for rules, functions in zip(self._rules, self._maps.functions, strict=True)
        ]
        return Gatherer(views, self._sample_fields, with_documents)

    def _fill(
        self, gather: _native.GatherJob, rows: Rows, buffer: np.ndarray, call: Call
    ) -> Filled:
        gather.wait()
        bad_rows = [BadRow(*bad) for bad in gather.bad_rows]
        step: _MappedTokens = call((rows, gather.batch(), {bad.row for bad in bad_rows}))
        bad_rows += [failure.bad_row(row) for row, failure in step.failures.items()]
        if step.stale and not self._warned:
            self._warned = True
            warn(
                f"A map changed the input_ids of {step.stale} but not its targets, which are still "
                "those of the stored ids. Unless that is meant, delete sample['targets'] to have "
                "them computed from the new ids, or change them too."
            )

        is_bad = np.zeros(len(rows.sample), bool)
        is_bad[[bad.row for bad in bad_rows]] = True
        job = _native.AssembleJob(
            self._fields.format,
            buffer,
            **step.arrays,
            source_ids=rows.source_ids,
            sample_ids=rows.sample_ids,
            seeds=rows.seeds_field,
            bad=is_bad,
        )
        job.wait()
        batch = job.batch()
        for key, values in step.added.items():
            if key in batch:
                raise ConfigError(
                    f"A map returned {key!r}, which the loader computes from input_ids, targets, "
                    "attention_mask and document_ids. Change those, or leave it out of fields."
                )
            batch[key] = self._folded(values)
        return Filled(batch, job.used, job.capacity, bad_rows)

    def _folded(self, values: Any) -> Any:
        """A new key's values, one a row: cut if they have one entry a token, else repeated."""
        seq_len, width = self._fields.seq_len, self._fields.row_length
        if width == seq_len:
            return values
        if not isinstance(values, np.ndarray):
            return [value for value in values for _ in range(seq_len // width)]
        if values.shape[1:2] == (seq_len,):
            return values.reshape(-1, width, *values.shape[2:])
        return np.repeat(values, seq_len // width, axis=0)


class _MappedPlan(NamedTuple):
    """Some steps, each of which is a Python job."""

    batcher: MappedTokenBatcher
    plan: _native.GatherPlan
    rows: Rows

    def start(self, step: int, allocate: Allocate) -> Started:
        return self.batcher.start(self.plan, self.rows, step, allocate)
