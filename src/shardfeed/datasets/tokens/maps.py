"""Token batches whose samples go through the user's maps.

The gather kernel reads a step's samples, `TokenMaps` changes them, perhaps in a worker process, and
a second kernel derives the batch's fields from the result. All work on single samples is done in
`TokenMaps`, as each NumPy call in the training process may have to wait for the GIL.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from shardfeed import _native
from shardfeed._buffers import Allocate, aligned_bytes
from shardfeed.datasets.base import Sample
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
from shardfeed.datasets.tokens.batcher import LocatedTokens, TokenBatcher
from shardfeed.datasets.tokens.document_fields import LocatedValues
from shardfeed.datasets.tokens.fields import NUMBERS, BatchShape, TokenFields, stored_columns
from shardfeed.datasets.tokens.pieces import RowRules
from shardfeed.datasets.user_code import Mapped, Maps, WrongResult

_SAMPLE_KEYS = ("input_ids", "targets", "attention_mask", "document_ids")


class _Scoring(NamedTuple):
    """What a worker needs to know of a source to compute its targets. It pickles small."""

    keys: tuple[str, ...]  # of the int64 arrays that its samples have
    optional: tuple[str, ...]  # the fields that a map may ask for: columns and document numbers
    masked: bool
    whole_documents: bool
    unpacked: bool
    closing: int
    segments: tuple[int, ...]

    @classmethod
    def of(cls, rules: RowRules, is_mapped: bool) -> "_Scoring":
        stream, keys = rules.stream, (*_SAMPLE_KEYS, "branch_ids")
        return cls(
            keys[: 3 + stream.has_documents + stream.paired],
            (*stored_columns(stream), *[NUMBERS] * stream.has_documents) if is_mapped else (),
            stream.masked or stream.paired,
            rules.whole_documents,
            rules.unpacked,
            rules.closing,
            rules.segments,
        )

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


class _GatheredStep(NamedTuple):
    """One step's samples, as the gather kernel has read them."""

    shape: BatchShape
    arrays: Batch  # those with an entry a token
    values: LocatedValues | None
    lengths: np.ndarray | None  # of the samples, if a map is not to see the batch's padding
    bad: set[int]
    asked: Mapping[str, Mapping[int, Any]] = {}  # other fields that maps have asked for, by row

    def margins(self, row: int) -> tuple[int, int]:
        """The columns before and after a sample."""
        spare = 0 if self.lengths is None else self.arrays["targets"].shape[1] - self.lengths[row]
        return (spare, 0) if self.shape.pads_left else (0, spare)

    def parts(self, row: int, unpacked: bool) -> Sample:
        """A sample's parts of the arrays and of the values; they can be written to."""
        (rows, width), (before, after) = self.arrays["targets"].shape, self.margins(row)
        own = slice(row, None, rows // 2) if self.shape.halves else row
        parts = {key: one[own, before : width - after] for key, one in self.arrays.items()}
        if self.values:
            first, end = self.values.places.searchsorted(
                np.array([row, row + 1]) * self.shape.seq_len
            )
            entries = (first, ...) if unpacked else slice(first, end)
            parts |= {key: one[entries] for key, one in self.values.values.items()}
        return parts


class _Unread(BaseException):
    """A map has asked for a field that is not read yet. It passes through the map's handlers."""


class _TokenSample(dict[str, Any]):
    """A sample on its way through a chain of maps.

    It also answers for its source's optional fields, but reads one only once a map asks for it.
    """

    __slots__ = ("last_stored_target", "optional", "predicted", "row", "step", "stored")
    step: _GatheredStep
    row: int
    optional: tuple[str, ...]
    stored: Sample  # its parts of the step
    last_stored_target: int
    predicted: np.ndarray  # the ids as they were when a map last saw to their targets

    def __missing__(self, key: str) -> Any:
        if key not in self.optional:
            raise KeyError(key)
        if key not in self.step.asked:
            raise _Unread(key)
        return _own(self.step.asked[key][self.row])

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self.optional

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def get(self, key: str, default: Any = None, /) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def holding(self, values: Sample) -> "_TokenSample":
        sample = _TokenSample(values)
        for name in self.__slots__:
            setattr(sample, name, getattr(self, name))
        return sample


def _own(value: Any) -> Any:
    """A copy of an array, or the value itself if it is a single one."""
    if not isinstance(value, np.ndarray):
        return value
    return value.tolist() if value.ndim == 0 or value.dtype == object else value.copy()


class TokenMaps(Maps):
    """The map stage of token views. It takes a `_GatheredStep`."""

    def __init__(self, sources: Mapping[str, Any], uses_targets: bool) -> None:
        super().__init__(sources)
        self.scoring = [_Scoring.of(one._rules, bool(one._maps)) for one in sources.values()]
        self._uses_targets = uses_targets

    def attempt(self, task: tuple[Rows, _GatheredStep]) -> Mapped | str:
        """`run`, or else the name of a field that must be read first."""
        try:
            return self.run(task)
        except _Unread as unread:
            return str(unread)

    def _unpack(self, rows: Rows, step: _GatheredStep) -> list[_TokenSample | None]:
        samples: list[_TokenSample | None] = [None] * len(rows.source)
        for row, source in enumerate(rows.source.tolist()):
            if self.functions[source] and row not in step.bad:
                scoring = self.scoring[source]
                stored = step.parts(row, scoring.unpacked)
                if "document_ids" not in scoring.keys:
                    del stored["document_ids"]
                samples[row] = sample = _TokenSample(stored)
                sample.step, sample.row, sample.stored = step, row, stored
                sample.optional, sample.predicted = scoring.optional, stored["input_ids"]
                sample.last_stored_target = stored["targets"].item(-1)
        return samples

    def _lend(self, sample: _TokenSample) -> Sample:
        return sample.holding({**sample, **{key: _own(sample[key]) for key in sample.stored}})

    def _check(self, before: _TokenSample, after: Sample, source: int, is_last: bool) -> Sample:
        scoring, sample = self.scoring[source], before.holding(after)
        if "input_ids" not in after:
            raise WrongResult("returned no input_ids. Return the whole sample.")
        for key, stored in before.stored.items():
            sample[key] = _like(key, stored, after.get(key, before[key]))
        if is_last and any(margins := before.step.margins(before.row)):
            for key in after.keys() - before.stored.keys():
                sample[key] = _widened(key, after[key], sample["input_ids"].shape, margins)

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

    def _new_keys(self, given: _TokenSample, sample: Sample) -> list[str]:
        return [key for key in sample if key not in given.stored]

    def _repack(self, rows: Rows, step: _GatheredStep, samples: list[Any]) -> Any:
        """The step with the samples written back, and the rows that have labels of their own."""
        labelled = []
        for row, sample in enumerate(samples):
            if isinstance(sample, _TokenSample):
                for key, part in sample.stored.items():
                    part[...] = sample[key]
                if sample.get("labels") is not None:
                    labelled.append(row)
        return step._replace(asked={}), labelled


def _like(key: str, stored: np.ndarray, value: Any) -> np.ndarray:
    """What a map has returned for a stored field. It is copied, as the map may use it again."""
    if stored.dtype == object:
        listed = [*value] if stored.ndim else [value]
        array = np.fromiter(listed, object, len(listed)).reshape([-1] * stored.ndim)
    else:
        array = np.asarray(value)
    kind, kinds = ("integers", "biu") if stored.dtype.kind in "biu" else ("values", "biufO")
    if array.shape != stored.shape or array.dtype.kind not in kinds:
        raise WrongResult(
            f"returned {key} as {array.dtype} of shape {array.shape}, but they must stay {kind} "
            f"of shape {stored.shape}. Cut or pad them to that length, or use another key."
        )
    return array.astype(stored.dtype)


def _widened(key: str, value: Any, shape: tuple[int, ...], margins: tuple[int, int]) -> Any:
    """A new key's value, padded to the batch's width if it has an entry for each token."""
    array = np.asarray(value) if key == "labels" or hasattr(value, "__array__") else None
    if array is None or array.shape[: len(shape)] != shape:
        return value
    widths = [margins if axis == len(shape) - 1 else (0, 0) for axis in range(array.ndim)]
    if key == "labels" and array.dtype.kind in "iu":
        return np.pad(array.astype(np.int64), widths, constant_values=IGNORED)
    return np.pad(array, widths)


def _is_stale(before: _TokenSample, after: Sample) -> bool:
    """Whether a target predicts a replaced id, and the map has set no target at any such id."""
    old, targets = before.predicted.ravel(), after["targets"].ravel()
    replaced = after["input_ids"].ravel() != old
    if not replaced.any() or not (replaced[1:] & (targets[:-1] == old[1:])).any():
        return False
    near = replaced | np.append(replaced[1:], False)  # a masked LM's targets are not shifted
    return not (near & (targets != before["targets"].ravel()) & (targets != IGNORED)).any()


class MappedTokenBatcher(TokenBatcher):
    """Batches of token views of which at least one has a map."""

    steps_per_plan = Batcher.steps_per_plan

    def __init__(self, views: Mapping[str, Any], options: BatchOptions) -> None:
        self._views, self._options = views, options
        self._mapped = [bool(view._maps) for view in views.values()]
        super().__init__(views, options)
        self.assembled = TokenFields(self.shape, self.computed, {})
        uses_targets = {"targets", "labels", "segment_targets", "completion_mask"} & {*self.keys}
        self._maps = TokenMaps(views, bool(uses_targets))
        self.user_code = self._maps.attempt
        # For each other field that a map has asked for: the sources that have it, and their reader.
        self._readers: dict[str, tuple[list[int], MappedTokenBatcher]] = {}

    def plan(self, located: LocatedTokens, plan: _native.GatherPlan) -> Plan:
        return _MappedPlan(self, located, plan)

    def fill(
        self,
        located: LocatedTokens,
        step: int,
        gather: _native.GatherJob,
        buffer: np.ndarray,
        call: Call,
    ) -> Filled:
        rows, placed = located.rows.step(step), located.placed.step(step)
        gathered, hidden = _gathered_step(located, step, gather)
        # An excluded row is mapped as a filler row is, so that every batch has the same keys.
        shown = rows._replace(sample_ids=np.where(hidden, -1, rows.sample_ids))
        asked = {key: self._read(key, rows) for key in [*self._readers]}
        while isinstance(mapped := call((shown, gathered._replace(asked=asked))), str):
            asked[mapped] = self._read(mapped, rows)
        mapped.check_keys({*self.keys} - {"labels"})
        gathered, labelled = mapped.made
        bad_rows = [*(BadRow(*bad) for bad in gather.bad_rows), *mapped.bad_rows]
        is_bad = np.isin(range(len(hidden)), [bad.row for bad in bad_rows])

        arrays, halves = dict(gathered.arrays), 1 + self.shape.halves
        columns = {key: arrays.pop(key) for key in self.columns}
        job = _native.AssembleJob(
            self.assembled.format,
            lambda size: buffer,
            **arrays,
            source_ids=placed.source_ids,
            sample_ids=placed.sample_ids,
            seeds=placed.seeds_field,
            bad=np.tile(is_bad, halves),
            hidden=np.tile(hidden, halves),
        )
        job.wait()
        batch = job.batch()
        for key, column in columns.items():
            column[np.tile(is_bad | ~shown.real, halves)] = 0
            batch[key] = self._folded(column)
        if gathered.values:
            values = gathered.values.of_batch(batch)
            batch |= values.as_fields()
        width = arrays["targets"].shape[1]
        added = {key: self._in_rows(values, width) for key, values in mapped.added.items()}
        if labelled and "labels" in batch and np.shape(added["labels"]) == batch["labels"].shape:
            # Rows whose maps gave no labels keep those that follow from their targets.
            others = np.tile(self._folded(~np.isin(range(len(is_bad)), labelled)), halves)
            added["labels"] = np.where(others[:, None], batch["labels"], added["labels"])
        elif not labelled:
            added.pop("labels", None)
        batch |= added
        if labelled and "num_targets" in batch and "targets" not in batch:
            batch["num_targets"] = int(np.count_nonzero(np.asarray(batch["labels"]) != IGNORED))
        return Filled(batch, job.used, job.capacity, bad_rows, gather.excluded)

    def _gathered(self) -> TokenFields:
        keys = (*_SAMPLE_KEYS, *["branch_ids"] * self.shape.paired, " scored")
        shape = self.shape._replace(row_length=self.shape.seq_len)
        return TokenFields(shape, (*keys, *self.documents.helper_keys), self.columns)

    def _finds_documents(self, source: int) -> bool:
        rules = self._rules[source]
        is_for_map = self._mapped[source] and rules.stream.has_documents
        return (is_for_map and not rules.whole_documents) or super()._finds_documents(source)

    def _read(self, key: str, rows: Rows) -> dict[int, Any]:
        """A field that is not among the loader's, for each of these rows whose source has it."""
        if key not in self._readers:
            sources = [n for n, one in enumerate(self._maps.scoring) if key in one.optional]
            views = {self._names[source]: self._views[self._names[source]] for source in sources}
            self._readers[key] = sources, type(self)(views, self._options._replace(fields=key))
        sources, reader = self._readers[key]
        if not len(places := np.flatnonzero(np.isin(rows.source, sources))):
            return {}
        own = rows.take(places)
        located = reader.locate(own._replace(source=np.searchsorted(sources, own.source)))
        _, located, plan = cast(_MappedPlan, located.plan(reader.files.stage(located.extents)))
        step, _ = _gathered_step(located, 0, located.gather(plan, 0, aligned_bytes))
        return {
            row: step.parts(number, self._rules[rows.source[row]].unpacked)[key]
            for number, row in enumerate(places.tolist())
        }

    def _in_rows(self, values: Any, width: int) -> Any:
        """A new key's values as a batch has them, where a sample is several rows."""
        if self.shape.halves and isinstance(values, np.ndarray) and values.shape[1:3] == (2, width):
            return np.concatenate([values[:, 0], values[:, 1]])
        return self._folded(values)

    def _folded(self, values: Any) -> Any:
        """Under `fold_to`, values are cut if they have one entry a token, and else repeated."""
        seq_len, width = self.shape.seq_len, self.shape.row_length
        if width == seq_len:
            return values
        if not isinstance(values, np.ndarray):
            return [value for value in values for _ in range(seq_len // width)]
        if values.shape[1:2] == (seq_len,):
            return values.reshape(-1, width, *values.shape[2:])
        return np.repeat(values, seq_len // width, axis=0)


def _gathered_step(
    located: LocatedTokens, step: int, job: _native.GatherJob
) -> tuple[_GatheredStep, np.ndarray]:
    """What a job gathers, and which of its samples are excluded whole."""
    job.wait()
    arrays, (begin, end) = job.batch(), located.rows.bounds[step : step + 2]
    bad = {row for row, _ in job.bad_rows}
    hidden = ~arrays[" scored"][: end - begin]
    hidden[[*bad]] = False
    values = located.values and located.values.of_batch(arrays, begin)
    arrays.pop(" scored", None)
    lengths = None if located.lengths is None else located.lengths[begin:end]
    return _GatheredStep(located.batcher.shape, arrays, values, lengths, bad), hidden


class _MappedPlan(NamedTuple):
    """Some steps, each of which is a Python job."""

    batcher: MappedTokenBatcher
    located: LocatedTokens
    plan: _native.GatherPlan

    def start(self, step: int, allocate: Allocate) -> Started:
        batcher, located, plan = self
        gather = located.gather(plan, step, allocate)
        buffer = allocate(batcher.assembled.buffer_size(*located.size_of(step)))
        return Started(PythonJob(partial(batcher.fill, located, step, gather, buffer)))
