"""`sf.dataset`: any object with a length and indexing, as a source.

Reading, mapping and collating are all user code, so one call makes a whole batch.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardfeed._buffers import Allocate
from shardfeed._checks import LARGEST, one_of, optional_integer
from shardfeed._errors import BadSampleError, ConfigError, DataError
from shardfeed.datasets.base import Dataset, MapStyle, RaggedDataset, Sample, checked_index
from shardfeed.datasets.batches import (
    Batch,
    Batcher,
    BatchOptions,
    Call,
    Fields,
    Filled,
    Located,
    Piece,
    PythonJob,
    Rows,
    Started,
    ask_each,
    listed_fields,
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


def dataset(
    items: MapStyle,
    *,
    lengths: Sequence[int] | np.ndarray | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
    pad_id: int | None = None,
    version: str = "",
) -> "ForeignDataset":
    """Make any object with `__len__` and `__getitem__` a source for `Loader` and `mix`.

    Args:
        items: The samples: a list, a PyTorch or Hugging Face dataset, or the like.
        lengths: Each sample's length, as a whole number in any unit. With them, a loader takes a
            `frame_budget` or a `token_budget` in that unit.
        collate: Makes a batch of a list of samples. By default, numbers and arrays are stacked,
            ragged ones are padded with 0 (`labels` and `targets` with -100), and anything else
            becomes a list.
        pad_id: What the default `collate` pads `input_ids` with, instead of 0.
        version: A state knows the dataset only by its length and this. Change it with the data.
    """
    _check_items(items)
    if collate is not None and not callable(collate):
        raise ConfigError(f"collate must be a function of a list of samples, not {collate!r}.")
    if not isinstance(version, str):
        raise ConfigError(f"version must be text, such as {str(version)[:40]!r}.")
    if (pad_id := optional_integer("pad_id", pad_id, 0)) is not None and collate is not None:
        raise ConfigError("pad_id does not apply under collate=. Pad in that, or leave it out.")
    settings = items, len(items), collate, pad_id, version
    if lengths is None:
        return ForeignDataset(*settings)
    return RaggedForeignDataset(*settings, _checked_lengths(lengths, len(items)))


@dataclass(eq=False, repr=False)
class ForeignDataset(Dataset):
    """The user's own samples. Made by `sf.dataset`."""

    _items: MapStyle
    _length: int
    _collate: Collate | None
    _pad_id: int | None
    _version: str
    _block = 256

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return self._item(Rows.single(checked_index(index, self._length)))

    def _item(self, row: Rows) -> Any:
        """The sample of one row, with that row's seed."""
        if not self._maps:
            return self._items[int(row.sample[0])]
        return _Items({"default": self}, [self._items]).one(row)

    def __repr__(self) -> str:
        return f"<Dataset of {self._length:,} samples from a {type(self._items).__name__}>"

    def _identity(self) -> dict[str, Any]:
        return {"kind": "dataset", "samples": self._length, "version": self._version}

    @classmethod
    def _batcher(cls, sources: Mapping[str, Dataset], options: BatchOptions) -> Batcher:
        own = _alike(sources)
        collate = own[0]._collate
        if options.fold_to is not None:
            raise ConfigError("fold_to is for windows of tokens, not for sf.dataset.")
        if collate is None and (options.pad_to or options.pad_multiple):
            raise ConfigError(
                "pad_to and pad_multiple do not say which of a sample's arrays to pad. Pad in the "
                "collate= of sf.dataset; a budget then counts with them."
            )
        lengths = [one._own_lengths for one in own if isinstance(one, RaggedForeignDataset)]
        items = _Items(sources, [one._items for one in own], collate, own[0]._pad_id or 0)
        return _ForeignBatcher(items, lengths, options.fields)


@dataclass(eq=False, repr=False)
class RaggedForeignDataset(ForeignDataset, RaggedDataset):
    """The user's own samples, with a length for each."""

    _own_lengths: np.ndarray

    def _lengths(self, samples: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        return self._own_lengths[samples]

    @property
    def _longest(self) -> int:
        return int(self._own_lengths.max(initial=0))

    @property
    def _total_length(self) -> int:
        return int(self._own_lengths.sum())


def _alike(sources: Mapping[str, Dataset]) -> list[ForeignDataset]:
    first, own = next(iter(sources)), []
    for name, source in sources.items():
        if not isinstance(source, ForeignDataset):
            raise ConfigError(
                f"The source {first!r} is from sf.dataset and {name!r} is not, so they cannot "
                f"share a batch. Wrap {name!r} in sf.dataset too, or give it its own loader."
            )
        own.append(source)
        if type(source) is not type(own[0]):
            raise ConfigError(
                f"Only one of the sources {first!r} and {name!r} has lengths=. Give them to both, "
                "or to neither."
            )
        if (source._collate, source._pad_id or 0) != (own[0]._collate, own[0]._pad_id or 0):
            raise ConfigError(
                f"The sources {first!r} and {name!r} share each batch, so they need the same "
                "collate= and the same pad_id=. Make their samples alike with map()."
            )
    return own


def _check_items(items: Any) -> None:
    kind = type(items).__name__
    if isinstance(items, str | bytes):
        advice = "Open files with sf.tokens or sf.utterances."
    elif not (hasattr(items, "__len__") and hasattr(items, "__getitem__")):
        advice = "It needs __len__ and __getitem__: a stream cannot be shuffled or resumed exactly."
    elif hasattr(items, "iloc"):
        advice = "Its index is not a row's number. Pass items.to_dict('records'), or list(items)."
    elif isinstance(items, Mapping) and items and not {0, len(items) - 1} <= items.keys():
        advice = f"It is indexed by name. Pick one entry, such as items[{next(iter(items))!r}]."
    else:
        return
    raise ConfigError(f"sf.dataset cannot read a {kind}. {advice}")


def _checked_lengths(lengths: Any, count: int) -> np.ndarray:
    try:
        array = np.asarray(lengths)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.shape != (count,) or array.dtype.kind not in "iuf":
        raise ConfigError(
            f"lengths must hold one number for each of the {count:,} samples, but it has the shape "
            f"{array.shape} and the type {array.dtype}."
        )
    if not (whole := (array >= 0) & (array <= LARGEST >> 31) & (array == np.floor(array))).all():
        at = int(whole.argmin())
        raise ConfigError(
            f"lengths[{at}] is {array[at]}, but lengths must be whole numbers from 0 to 2^31. "
            "For seconds, use a smaller unit: np.ceil(100 * seconds)."
        )
    return np.maximum(array.astype(np.int64), 1)  # an empty sample still takes a row


class _Items(Maps):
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


class _ForeignBatcher(Batcher):
    """Makes each batch with a Python job. It reads no files itself."""

    rows_per_plan = 16384
    row_bytes = 0
    only_user_code = True

    def __init__(self, items: _Items, lengths: Sequence[np.ndarray], fields: Fields) -> None:
        """`lengths` has an array for each source, or is empty."""
        self.files = FileSet([])
        self.unit = "frames" if lengths else "samples"
        self.user_code = items.run
        self._names = items.names
        self._lengths = lengths
        self._fields = [] if fields is None else listed_fields(fields)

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
        if not self._lengths:
            return np.ones(len(rows.sample), np.int64)
        return ask_each([own.take for own in self._lengths], rows.source, rows.sample)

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
