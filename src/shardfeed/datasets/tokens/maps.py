"""Token batches whose samples go through the user's maps.

The gather kernel reads a step's samples, `TokenMaps` changes them, perhaps in a worker process, and
a second kernel derives the batch's fields from the result. All work on single samples is done in
`TokenMaps`, as each NumPy call in the training process may have to wait for the GIL.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from shardfeed import _native
from shardfeed._buffers import Allocate
from shardfeed.datasets.base import Dataset, Sample
from shardfeed.datasets.batches import (
    IGNORED,
    BadRow,
    Batch,
    Batcher,
    BatchOptions,
    Call,
    Filled,
    Plan,
    PythonJob,
    Rows,
    Started,
)
from shardfeed.datasets.tokens.batcher import TokenBatcher, Views
from shardfeed.datasets.tokens.fields import TokenFields
from shardfeed.datasets.tokens.pieces import RowRules
from shardfeed.datasets.user_code import Mapped, Maps, WrongResult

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


class _TokenSample(dict[str, Any]):
    """A sample on its way through a chain of maps."""

    __slots__ = ("last_stored_target", "predicted")
    last_stored_target: int
    predicted: np.ndarray  # the ids as they were when a map last saw to their targets


class TokenMaps(Maps):
    """The map stage of token views. It takes `_SAMPLE_KEYS` arrays and the bad rows' numbers."""

    def __init__(
        self, sources: Mapping[str, Dataset], rules: Sequence[RowRules], uses_targets: bool
    ) -> None:
        super().__init__(sources)
        self._scoring = [_Scoring.of(one) for one in rules]
        self._uses_targets = uses_targets

    def _unpack(self, rows: Rows, stored: tuple[Batch, set[int]]) -> list[_TokenSample | None]:
        arrays, bad = stored
        samples: list[_TokenSample | None] = [None] * len(rows.source)
        last_targets = arrays["targets"][:, -1].tolist()
        for row, source in enumerate(rows.source.tolist()):
            if self.functions[source] and row not in bad:
                sample = _TokenSample({key: arrays[key][row] for key in self._scoring[source].keys})
                sample.last_stored_target, sample.predicted = last_targets[row], sample["input_ids"]
                samples[row] = sample
        return samples

    def _lend(self, sample: _TokenSample) -> Sample:
        return {key: one.copy() if key in _SAMPLE_KEYS else one for key, one in sample.items()}

    def _check(self, before: _TokenSample, after: Sample, source: int, is_last: bool) -> Sample:
        scoring, sample = self._scoring[source], _TokenSample(after)
        sample.last_stored_target = before.last_stored_target
        if "input_ids" not in after:
            raise WrongResult("returned no input_ids. Return the whole sample.")
        for key in scoring.keys:
            array, shape = np.asarray(after.get(key, before[key])), before[key].shape
            if array.shape != shape or array.dtype.kind not in "biu":
                raise WrongResult(
                    f"returned {key} as {array.dtype} of shape {array.shape}, but they must stay "
                    f"integers of shape {shape}. Cut or pad them to that length."
                )
            sample[key] = array.astype(np.int64)  # a copy, as the map may use its array again

        sample.predicted = sample["input_ids"]
        if "targets" not in after and not scoring.masked:
            sample["targets"] = scoring.targets(sample, sample.last_stored_target)
        elif after.get("labels") is not None or not self._uses_targets:
            pass
        elif "targets" not in after:
            raise WrongResult(
                "returned no targets. The data has a loss mask, which targets computed from the "
                "ids would lose. Return them too, with -100 where nothing is learnt."
            )
        elif _is_stale(before, sample):
            sample.predicted = before.predicted  # a later map may yet see to them
            if is_last:
                drop = "" if scoring.masked else "delete sample['targets'] to have them computed, "
                raise WrongResult(
                    "returned input_ids that differ from the stored ones, with targets that still "
                    f"predict those. Change the targets too, {drop}or return the labels to learn."
                )
        return sample

    def _repack(self, rows: Rows, stored: tuple[Batch, set[int]], samples: list[Any]) -> Any:
        """The arrays with the samples written back, and the rows that have labels of their own."""
        arrays, labelled = stored[0], []
        for row, source in enumerate(rows.source.tolist()):
            if isinstance(sample := samples[row], _TokenSample):
                for key in self._scoring[source].keys:
                    arrays[key][row] = sample[key]
                if sample.get("labels") is not None:
                    labelled.append(row)
        return arrays, labelled


def _is_stale(before: _TokenSample, after: Sample) -> bool:
    """Whether a target predicts a replaced id, and the map has set no target at any such id."""
    old, targets = before.predicted, after["targets"]
    replaced = after["input_ids"] != old
    if not replaced.any() or not (replaced[1:] & (targets[:-1] == old[1:])).any():
        return False
    near = replaced | np.append(replaced[1:], False)  # a masked LM's targets are not shifted
    return not (near & (targets != before["targets"]) & (targets != IGNORED)).any()


class MappedTokenBatcher(TokenBatcher):
    """Batches of token views of which at least one has a map."""

    steps_per_plan = Batcher.steps_per_plan

    def __init__(self, views: Views, options: BatchOptions, sources: Mapping[str, Dataset]) -> None:
        self._mapped = [bool(source._maps) for source in sources.values()]
        super().__init__(views, options)
        uses_targets = bool({"targets", "labels", "segment_targets"} & {*self._fields.keys})
        self.user_code = TokenMaps(sources, self._rules, uses_targets).run

    def plan(self, plan: _native.GatherPlan, rows: Rows) -> Plan:
        return _MappedPlan(self, plan, rows)

    @cached_property
    def _gathered(self) -> TokenFields:
        seq_len = self._fields.seq_len
        return TokenFields(_SAMPLE_KEYS, seq_len, seq_len, self._rules[0].segments)

    def _finds_documents(self, source: int) -> bool:
        rules = self._rules[source]
        is_for_map = self._mapped[source] and rules.stream.has_documents
        return (is_for_map and not rules.whole_documents) or super()._finds_documents(source)

    def _fill(
        self, gather: _native.GatherJob, rows: Rows, buffer: np.ndarray, call: Call
    ) -> Filled:
        gather.wait()
        bad_rows = [BadRow(*bad) for bad in gather.bad_rows]
        step: Mapped = call((rows, (gather.batch(), {bad.row for bad in bad_rows})))
        step.check_keys({*self._fields.keys} - {"labels"})
        arrays, labelled = step.made
        bad_rows += step.bad_rows

        is_bad = np.zeros(len(rows.sample), bool)
        is_bad[[bad.row for bad in bad_rows]] = True
        job = _native.AssembleJob(
            self._fields.format,
            buffer,
            **arrays,
            source_ids=rows.source_ids,
            sample_ids=rows.sample_ids,
            seeds=rows.seeds_field,
            bad=is_bad,
        )
        job.wait()
        batch = job.batch()
        added = {key: self._folded(values) for key, values in step.added.items()}
        if labelled and "labels" in batch and np.shape(added["labels"]) == batch["labels"].shape:
            # Rows whose maps gave no labels keep those that follow from their targets.
            others = np.repeat(
                ~np.isin(range(len(is_bad)), labelled), len(batch["labels"]) // len(is_bad)
            )
            added["labels"] = np.where(others[:, None], batch["labels"], added["labels"])
        elif not labelled:
            added.pop("labels", None)
        batch |= added
        if labelled and "num_targets" in batch and "targets" not in batch:
            batch["num_targets"] = int(np.count_nonzero(np.asarray(batch["labels"]) != IGNORED))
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
        batcher, (begin, end) = self.batcher, map(int, self.rows.bounds[step : step + 2])
        stored = allocate(batcher._gathered.buffer_size(end - begin))
        gather = _native.GatherJob(self.plan, begin, end, stored)
        buffer = allocate(batcher._fields.buffer_size(end - begin))
        return Started(PythonJob(partial(batcher._fill, gather, self.rows.step(step), buffer)))
