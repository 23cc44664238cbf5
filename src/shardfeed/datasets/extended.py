"""A dataset followed by more of its kind, as `data.extended(more)` makes it.

It has no reader of its own: the loader hands each part to the parts' batcher as a separate source.
How a run takes in the new samples is in `order/passes.py`.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from shardfeed._errors import ConfigError
from shardfeed.datasets.amounts import seq_len_of
from shardfeed.datasets.base import Dataset, MapFunction, RaggedDataset, checked_index
from shardfeed.datasets.batches import Batcher, BatchOptions, Located, Piece, Rows, groups_of


def extended(data: Dataset, more: object) -> "Extended":
    """`data` followed by `more`, which must be of the same kind."""
    if not isinstance(more, Dataset):
        raise ConfigError(
            f"extended() takes a dataset, not a {type(more).__name__}. Open the new data as the "
            "old was opened, as in old.pack(2048).extended(new.pack(2048))."
        )
    parts = (*parts_of(data), *parts_of(more))
    first, last = parts[0], parts[-1]
    if _kind(first) != _kind(last):
        raise ConfigError(
            f"{first!r} cannot be extended by {last!r}, which is of another kind. Open the new "
            "data as the old was opened."
        )
    if (ragged := isinstance(first, RaggedDataset)) != isinstance(last, RaggedDataset):
        raise ConfigError("Only one of the data and its extension has lengths=. Give them to both.")
    if seq_len_of([first]) != seq_len_of([last]):
        raise ConfigError(
            f"The data has seq_len={seq_len_of([first])}, and its extension {seq_len_of([last])}. "
            "Give both the same."
        )
    return ExtendedRagged(parts) if ragged else Extended(parts)


def parts_of(data: Dataset) -> tuple[Any, ...]:
    """The plain datasets that `data` consists of, in order."""
    return data._parts if isinstance(data, Extended) else (data,)


def part_number(data: Dataset, sample: int) -> int:
    """Which of `parts_of(data)` holds a sample."""
    return int(data._starts.searchsorted(sample, "right")) - 1 if isinstance(data, Extended) else 0


def locate(data: Dataset, sample: int) -> tuple[Any, int]:
    """The part that holds a sample, and its index there."""
    if not isinstance(data, Extended):
        return data, sample
    number = part_number(data, sample)
    return data._parts[number], sample - int(data._starts[number])


def split_addition(utterances: Any, shares: dict[str, Any]) -> dict[str, Any]:
    """The splits that get any of these utterances. An addition may be too small to reach all."""
    parts = utterances._split(shares, may_be_empty=True)
    return {name: part for name, part in parts.items() if len(part)}


def batcher_for(sources: Mapping[str, Dataset], options: BatchOptions) -> Batcher:
    """A batcher over `sources`, of which any may be extended."""
    if any(isinstance(source, Extended) for source in sources.values()):
        return _PartsBatcher(sources, options)
    return next(iter(sources.values()))._batcher(sources, options)


class Extended(Dataset):
    """Datasets of one kind, end to end. Each part's samples keep their order, maps and settings."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts = tuple(parts)
        self._starts = np.cumsum([0, *map(len, parts)], dtype=np.int64)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Any:
        index = checked_index(index, len(self))
        part, sample = locate(self, index)
        row = Rows.single(index)  # seeded by its place in the whole, as a loader's row is
        return part._item(row._replace(sample=np.array([sample], np.int64)))

    def __repr__(self) -> str:
        return repr(self._parts[0]) + "".join(f".extended({part!r})" for part in self._parts[1:])

    @property
    def seq_len(self) -> int:
        """For token views."""
        return int(self._parts[0].seq_len)

    @property
    def dropped_tokens(self) -> int:
        """For token views: how many of the parts' tokens are in no sample."""
        return sum(part.dropped_tokens for part in self._parts)

    def map(self, function: MapFunction) -> "Extended":
        """All parts with `function(sample, rng)` applied, after any maps of their own."""
        return self._each(lambda part: part.map(function))

    def _each(self, change: Callable[[Any], Any]) -> "Extended":
        return type(self)([change(part) for part in self._parts])

    def _identity(self) -> dict[str, Any]:
        return {"parts": [part._identity() for part in self._parts]}

    @property
    def _block(self) -> int:
        return int(self._parts[0]._block)  # as before the extension

    def _amount(self, unit: str) -> float | None:
        amounts = [part._amount(unit) for part in self._parts]
        return None if None in amounts else float(np.cumsum(amounts)[-1])

    @classmethod
    def _batcher(cls, sources: Mapping[str, Dataset], options: BatchOptions) -> Batcher:
        return _PartsBatcher(sources, options)


class ExtendedRagged(Extended, RaggedDataset):
    """Extended utterances, or other samples with lengths. Speech's methods apply to every part."""

    @property
    def hours(self) -> float:
        return float(sum(part.hours for part in self._parts))

    @property
    def bands(self) -> int | None:
        return self._parts[0].bands

    @property
    def skipped(self) -> dict[str, int]:
        return dict(sum((Counter(part.skipped) for part in self._parts), Counter[str]()))

    @property
    def unscored(self) -> int:
        return sum(part.unscored for part in self._parts)

    def augment(self, **settings: Any) -> Extended:
        return self._each(lambda part: part.augment(**settings))

    def where(self, condition: str) -> Extended:
        return self._each(lambda part: part.where(condition))

    def by(self, column: str) -> dict[str, Dataset]:
        return _joined([part.by(column) for part in self._parts])

    def split(self, /, **shares: Any) -> dict[str, Dataset]:
        first, *added = self._parts
        return _joined([first.split(**shares), *(split_addition(part, shares) for part in added)])

    def _lengths(self, samples: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        lengths = np.empty_like(samples)
        for number, rows in groups_of(self._starts.searchsorted(samples, "right") - 1):
            own = samples[rows] - self._starts[number]
            lengths[rows] = self._parts[number]._lengths(own, seeds[rows])
        return lengths

    @property
    def _longest(self) -> int:
        return max((part._longest for part in self._parts if len(part)), default=0)

    @property
    def _total_length(self) -> int:
        return sum(part._total_length for part in self._parts)


class _PartsBatcher(Batcher):
    """Reads each part as a source of its own, while batches still name the whole dataset."""

    def __init__(self, sources: Mapping[str, Dataset], options: BatchOptions) -> None:
        parts: dict[str, Dataset] = {}
        self._owners: dict[str, str] = {}
        for name, source in sources.items():
            for number, part in enumerate(parts_of(source)):
                own = f"{name} (extension {number})" if number else name
                parts[own], self._owners[own] = part, name
        # Where each source and each part begin, if all samples were laid end to end.
        self._source_starts = np.cumsum([0, *map(len, sources.values())], dtype=np.int64)
        self._part_starts = np.cumsum([0, *map(len, parts.values())], dtype=np.int64)
        inner = self._inner = batcher_for(parts, options)
        self.files, self.unit, self.user_code = inner.files, inner.unit, inner.user_code
        self.only_user_code = inner.only_user_code
        self.rows_per_plan, self.row_bytes = inner.rows_per_plan, inner.row_bytes
        self.steps_per_plan = inner.steps_per_plan

    def locate(self, rows: Rows) -> Located:
        return self._inner.locate(self._in_parts(rows))

    def explain(self, rows: Rows) -> list[Piece]:
        pieces = self._inner.explain(self._in_parts(rows))
        return [dataclasses.replace(piece, source=self._owners[piece.source]) for piece in pieces]

    def _in_parts(self, rows: Rows) -> Rows:
        places = self._source_starts[rows.source] + rows.sample
        part = self._part_starts.searchsorted(places, "right") - 1
        return rows._replace(source=part, sample=places - self._part_starts[part])


def _kind(data: Dataset) -> object:
    """Datasets are of one kind if the same code makes their batcher."""
    return next(owner for owner in type(data).__mro__ if "_batcher" in vars(owner))


def _joined(groups: Sequence[Mapping[str, Dataset]]) -> dict[str, Dataset]:
    joined: dict[str, Dataset] = {}
    for group in groups:
        for name, part in group.items():
            joined[name] = extended(joined[name], part) if name in joined else part
    return joined
