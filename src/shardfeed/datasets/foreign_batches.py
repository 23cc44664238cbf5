"""Batches of `sf.dataset`. Reading, mapping and collating are all user code, run in one call."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardfeed._buffers import Allocate
from shardfeed._checks import one_of
from shardfeed._errors import BadSampleError, ConfigError, DataError
from shardfeed.datasets.base import Dataset, MapStyle, Sample
from shardfeed.datasets.batches import (
    Batch,
    Batcher,
    Call,
    Fields,
    Filled,
    Located,
    Piece,
    PythonJob,
    Rows,
    Started,
    groups_of,
)
from shardfeed.datasets.collation import blank, collate_columns, copied, default_collate, unscored
from shardfeed.datasets.user_code import (
    Failure,
    Mapped,
    Maps,
    failure,
    is_samples_fault,
    name_of,
    stand_ins,
)
from shardfeed.storage.files import Extents
from shardfeed.storage.reading import FileSet

Collate = Callable[[list[Any]], Any]

_OWN_FIELDS = ("source_ids", "sample_ids", "seeds", "scored")


class Items(Maps):
    """The map stage of `sf.dataset`, which also reads the samples and collates them."""

    def __init__(
        self,
        sources: Mapping[str, Dataset],
        items: Sequence[MapStyle],
        collate: Collate | None = None,
        pad_id: int = 0,
    ) -> None:
        super().__init__(sources)
        self._items, self._collate, self._pad_id = items, collate, pad_id
        is_plain = len(items) == 1 and not self.functions[0] and collate is None
        self._table: Any = items[0] if is_plain and _is_hugging_face_table(items[0]) else None

    def run(self, task: tuple[Rows, Any]) -> Mapped:
        # Cutting a table's columns into samples and stacking those again takes a fifth of the time.
        if self._table is not None and task[0].real.all():
            try:
                columns = self._table[task[0].sample.tolist()]
            except Exception as error:  # reading row by row will find the sample
                if not is_samples_fault(error):
                    raise
            else:
                return Mapped(collate_columns(columns, self._pad_id), {}, {})
        return super().run(task)

    def one(self, row: Rows) -> Any:
        """The mapped sample of a single row. A bad one raises."""
        [sample] = self._mapped(row, self._unpack(row, None))
        if type(sample) is Failure:
            raise BadSampleError(sample.message) from sample.cause.error
        return sample

    def _unpack(self, rows: Rows, stored: None) -> list[Any]:
        groups: dict[int, list[int]] = {}
        for row, source in enumerate(rows.source.tolist()):
            groups.setdefault(source, []).append(row)
        numbers = rows.sample.tolist()
        samples: list[Any] = [None] * len(numbers)
        for source, places in groups.items():
            read = self._read(self._items[source], [numbers[row] for row in places], rows, places)
            if self.functions[source]:  # a map may write to its sample
                read = [one if type(one) is Failure else copied(one) for one in read]
            for row, sample in zip(places, read, strict=True):
                samples[row] = sample
        return samples

    def _new_keys(self, given: Any, sample: Sample) -> list[str]:
        return []  # `_repack` collates every key

    def _repack(self, rows: Rows, stored: None, samples: list[Any]) -> Any:
        if failed := [row for row, one in enumerate(samples) if type(one) is Failure]:
            stand_in = unscored(blank(self._any_good(samples, rows)))
            for row in failed:
                samples[row] = copied(stand_in)
        for row, number in enumerate(rows.sample_ids.tolist()):
            if number < 0:
                samples[row] = unscored(samples[row])
        if self._collate is None:
            return default_collate(samples, self._pad_id)
        try:
            return self._collate(samples)
        except Exception as error:
            if not is_samples_fault(error):
                raise
            raise DataError(
                f"The collate function {name_of(self._collate)} raised {error!r} on the samples "
                f"{rows.sample[:32].tolist()}. Fix the function or the samples."
            ) from error

    def _read(
        self, items: MapStyle, numbers: list[int], rows: Rows, places: list[int]
    ) -> list[Any]:
        if read_many := getattr(items, "__getitems__", None):  # as PyTorch's DataLoader does
            try:
                many = read_many(numbers)
                if isinstance(many, list) and sum(one is not None for one in many) == len(numbers):
                    return many
            except Exception as error:
                if not is_samples_fault(error):
                    raise
        samples = []
        for number, row in zip(numbers, places, strict=True):
            try:
                if (sample := items[number]) is None:
                    raise ValueError("the dataset gave None")
            except Exception as error:
                sample = failure(error, f"Reading {self.describe(rows, row)}")
            samples.append(sample)
        return samples

    def _any_good(self, samples: list[Any], rows: Rows) -> Any:
        """A sample whose keys and shapes a bad row can take."""
        for sample in samples:
            if type(sample) is not Failure:
                return sample
        for row in stand_ins(rows, len(self._items[rows.source[0]])):
            with suppress(BadSampleError):
                return self.one(row)
        raise BadSampleError(samples[0].message) from samples[0].cause.error


class ForeignBatcher(Batcher):
    """Makes each batch with a Python job. It reads no files itself."""

    rows_per_plan = 16384
    row_bytes = 0
    only_user_code = True

    def __init__(self, items: Items, lengths: Sequence[np.ndarray], fields: Fields) -> None:
        """`lengths` has an array for each source, or is empty."""
        self.files = FileSet([])
        self.unit = "frames" if lengths else "samples"
        self.user_code = items.run
        self._names = items.names
        self._lengths = lengths
        listed = isinstance(fields, Iterable) and not isinstance(fields, str)
        self._fields = [*fields] if listed else [] if fields is None else [fields]  # type: ignore[misc]

    def locate(self, rows: Rows) -> Located:
        none = np.empty(0, np.int64)
        return _ForeignPlan(self._fill, rows, Extents(none, none, none))

    def explain(self, rows: Rows) -> list[Piece]:
        columns = rows.source.tolist(), rows.sample_ids.tolist(), self._row_lengths(rows).tolist()
        return [
            Piece(row, self._names[source], sample, "", 0, length)
            for row, (source, sample, length) in enumerate(zip(*columns, strict=True))
        ]

    def _row_lengths(self, rows: Rows) -> np.ndarray:
        lengths = np.ones(len(rows.sample), np.int64)
        for source, places in groups_of(rows.source) if self._lengths else ():
            lengths[places] = self._lengths[source][rows.sample[places]]
        return lengths

    def _fill(self, rows: Rows, call: Call) -> Filled:
        step: Mapped = call((rows, None))
        batch = step.made
        if self._fields:
            scored = rows.real
            scored[list(step.failures)] = False
            batch = self._with_fields(batch, rows, scored)
        used, capacity = int(np.count_nonzero(rows.real)), len(rows.sample)
        if self._lengths:
            lengths = self._row_lengths(rows)
            used, capacity = int(lengths @ rows.real), capacity * int(lengths.max())
        return Filled(batch, used, capacity, step.bad_rows)

    def _with_fields(self, batch: Any, rows: Rows, scored: np.ndarray) -> Batch:
        """Add the fields of ours that were asked for. Naming any of the user's narrows to those."""
        if not isinstance(batch, Mapping):
            raise ConfigError(
                f"fields= needs batches that are dicts, and these are of type "
                f"{type(batch).__name__}. Make samples dicts, with map(), or leave fields out."
            )
        values = rows.source_ids.copy(), rows.sample_ids.copy(), rows.seeds_field, scored
        own = dict(zip(_OWN_FIELDS, values, strict=True))
        known = [*map(str, batch), *own]
        names = [one_of("field", name, known) for name in self._fields]
        if clashes := [name for name in names if name in own and name in batch]:
            raise ConfigError(
                f"The samples have a key {clashes[0]!r}, which is also one of the loader's fields. "
                "Rename it, with map()."
            )
        everything = {**batch, **own}
        return {name: everything[name] for name in ([*batch] if {*names} <= {*own} else []) + names}


class _ForeignPlan(NamedTuple):
    """Some steps' rows. Nothing more can be worked out before the user's code runs."""

    fill: Callable[[Rows, Call], Filled]
    rows: Rows
    extents: Extents

    def plan(self, ranges: object) -> "_ForeignPlan":
        return self

    def start(self, step: int, allocate: Allocate) -> Started:
        return Started(PythonJob(partial(self.fill, self.rows.step(step))))


def _is_hugging_face_table(items: Any) -> bool:
    """Whether it is a `datasets.Dataset`, and no subclass, in one of the formats of arrays."""
    table = getattr(sys.modules.get("datasets"), "Dataset", None)
    return type(items) is table and items.format["type"] in (None, "numpy", "torch")
