"""What the loader needs of a dataset, whatever its kind, and datasets that others extend."""

import copy
import dataclasses
import inspect
import operator
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial, reduce
from typing import Any, Protocol, TypeVar

import numpy as np

from shardfeed._errors import ConfigError
from shardfeed.datasets.batches import Batcher, BatchOptions, Located, Piece, Rows, ask_each

Sample = dict[str, Any]
Costs = Callable[[np.ndarray, np.ndarray], np.ndarray]
MapFunction = Callable[[Any, np.random.Generator], Sample]

_Self = TypeVar("_Self", bound="Dataset")


class MapStyle(Protocol):
    """Anything with a length and indexing."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Dataset(ABC):
    """A map-style dataset that a `Loader` can read.

    Whatever depends on files being open or on `_maps` belongs in a `cached_property`. Those are
    left out of copies and pickles, and computed again on first use.
    """

    _maps: tuple[MapFunction, ...] = ()
    _rows_per_sample = 1  # in a batch: 2 for unpacked pairs

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Any: ...

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }

    def map(self: _Self, function: MapFunction) -> _Self:
        """This dataset with `function(sample, rng)` applied to each sample as it is read.

        The function returns the sample, as a dict, and any new key joins the batch. `rng` is a
        NumPy `Generator` that differs between passes and is the same at any world size. Maps
        chain, and change neither the order nor the state.
        """
        _check_map(function)
        mapped = copy.copy(self)
        mapped._maps = (*self._maps, function)
        return mapped

    def extended(self, more: "Dataset") -> "Dataset":
        """This dataset followed by another of its kind: new shards, or new utterances.

        A state saved with this dataset loads with the result. The rest of that pass gives each
        unread old sample and each new one once, evenly interleaved, and later passes cover all.
        """
        if not isinstance(more, Dataset):
            raise ConfigError(
                f"extended() takes a dataset, not a {type(more).__name__}. Open the new data as "
                "the old was opened, as in old.pack(2048).extended(new.pack(2048))."
            )
        parts = (*parts_of(self), *parts_of(more))
        first, last = parts[0], parts[-1]
        if _kind(first) != _kind(last):
            raise ConfigError(
                f"{first!r} cannot be extended by {last!r}, which is of another kind. Open the "
                "new data as the old was opened."
            )
        ragged = {isinstance(part, RaggedDataset) for part in parts}
        old, new = seq_len_of([first]), seq_len_of([last])
        if len(ragged) > 1 and old is None:
            raise ConfigError("Give lengths= to both the data and its extension, or to neither.")
        if old != new:
            raise ConfigError(
                f"The data has seq_len={old}, and its extension {new}. Give both the same."
            )
        return ExtendedRagged(parts) if all(ragged) else Extended(parts)

    @abstractmethod
    def _identity(self) -> dict[str, Any]:
        """What a state must match: a few JSON values, named so that a difference explains itself.

        It is stored in users' checkpoints, so it never changes, and holds no path or time.
        """

    def _facts(self) -> dict[str, Any]:
        """What else a resume compares, as a few short JSON values by name: the mask, say.

        Leave out what is not known: only a name that both sides have can differ, and None is a
        value. Names and values are stored, so to compute one differently, give it a new name.
        `changed=` accepts any difference but one in "packing", which documents share each sample.
        """
        return {}

    @property
    @abstractmethod
    def _block(self) -> int:
        """How many neighbouring samples `shuffle="local"` keeps together. Part of the order."""

    def _amount(self, unit: str) -> float | None:
        """How many "tokens" or "hours" one pass holds, or None if it has no such measure."""
        return None

    def _costs(self, samples: np.ndarray) -> np.ndarray | None:
        """For packed rows, the sum of each one's squared document lengths. No token is read."""
        return None

    @classmethod
    @abstractmethod
    def _batcher(cls, sources: Mapping[str, "Dataset"], options: BatchOptions) -> Batcher:
        """A batcher over `sources`, or a `ConfigError` if they cannot share a batch."""


class RaggedDataset(Dataset):
    """A dataset whose samples differ in length, so that a budget can batch it."""

    @abstractmethod
    def _lengths(self, samples: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Each sample's length in a batch, as int64, given its row's seed. No payload is read."""

    def _label_lengths(self, samples: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """For speech, the most labels that each sample can have."""
        return np.zeros_like(samples)

    @property
    @abstractmethod
    def _longest(self) -> int:
        """The most that `_lengths` can give."""

    @property
    def _longest_labels(self) -> int:
        """The most that `_label_lengths` can give."""
        return 0

    @property
    @abstractmethod
    def _total_length(self) -> int: ...

    @property
    def _padding(self) -> tuple[int | None, int | None]:
        """The `pad_to` and `pad_multiple` that hold where the loader is given none."""
        return None, None


def checked_index(index: int, length: int) -> int:
    """An index as a sequence takes it: from the end if negative, else an `IndexError`."""
    index = operator.index(index)
    if not -length <= index < length:
        raise IndexError(f"index {index} is out of range for {length:,} items")
    return index % length


def _check_map(function: Any) -> None:
    try:
        inspect.signature(function).bind("sample", "rng")
    except TypeError:
        raise ConfigError(
            f"map() takes a function of (sample, rng), which {function!r} is not. "
            "If it needs no random numbers, let it accept rng all the same."
        ) from None
    except ValueError:  # a built-in that has no signature
        pass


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


def costs_in(datasets: Sequence[Dataset]) -> Costs | None:
    """The costs of rows of these datasets, by number and sample, or None if none is packed."""
    if all(data._costs(np.empty(0, np.int64)) is None for data in datasets):
        return None
    return partial(ask_each, [partial(_costs_or_whole, data) for data in datasets])


def _costs_or_whole(data: Any, samples: np.ndarray) -> Any:
    """A row that is not packed counts as one document that fills it."""
    costs = data._costs(samples)
    return np.full_like(samples, data.seq_len**2) if costs is None else costs


def batcher_for(sources: Mapping[str, Dataset], options: BatchOptions) -> Batcher:
    """A batcher over `sources`, of which any may be extended."""
    kinds = sorted(sources.values(), key=lambda source: not isinstance(source, Extended))
    return kinds[0]._batcher(sources, options)


class Extended(Dataset):
    """Datasets of one kind, end to end. Each part's samples keep their order, maps and settings.

    It has no reader of its own: each part is a separate source to the parts' batcher. How a run
    takes in the new samples is in `order/passes.py`.
    """

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts = tuple(parts)
        self._starts = np.cumsum([0, *map(len, parts)], dtype=np.int64)
        self._rows_per_sample = parts[0]._rows_per_sample

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Any:
        index = checked_index(index, len(self))
        part, sample = locate(self, index)
        row = Rows.single(index)  # seeded by its place in the whole, as a loader's row is
        return part._item(row._replace(sample=np.array([sample], np.int64)))

    def __repr__(self) -> str:
        return repr(self._parts[0]) + "".join(f".extended({part!r})" for part in self._parts[1:])

    def __getattr__(self, name: str) -> Any:
        """The public attributes that the parts' kind has, for all parts together."""
        if name not in _OF_ALL_PARTS:
            raise AttributeError(f"An extended dataset has no attribute {name!r}.")
        return _OF_ALL_PARTS[name]([getattr(part, name) for part in self._parts])

    def map(self, function: MapFunction) -> "Extended":
        """All parts with `function(sample, rng)` applied, after any maps of their own."""
        return type(self)([part.map(function) for part in self._parts])

    def _in_parts(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The number of each sample's part, and its index there."""
        numbers = self._starts.searchsorted(samples, "right") - 1
        return numbers, samples - self._starts[numbers]

    def _costs(self, samples: np.ndarray) -> np.ndarray | None:
        costs = costs_in(self._parts)
        return costs(*self._in_parts(samples)) if costs else None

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
    """Extended utterances, or other samples with lengths."""

    def split(self, /, **shares: Any) -> dict[str, Dataset]:
        first, *added = self._parts
        return _joined([first.split(**shares), *(split_addition(part, shares) for part in added)])

    def exclude(self, utterances: Any) -> Extended:
        """As that of utterances. An id need be in only one of the parts."""
        return type(self)(self._parts[0]._excluding(self._parts, utterances))

    def _lengths(self, samples: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        return ask_each([part._lengths for part in self._parts], *self._in_parts(samples), seeds)

    def _label_lengths(self, samples: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        methods = [part._label_lengths for part in self._parts]
        return ask_each(methods, *self._in_parts(samples), seeds)

    @property
    def _longest_labels(self) -> int:
        return max((part._longest_labels for part in self._parts if len(part)), default=0)

    @property
    def _padding(self) -> Any:
        return self._parts[0]._padding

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
        continues = frozenset(parts.keys() - sources.keys())
        inner = self._inner = batcher_for(parts, options._replace(continues=continues))
        for setting in Batcher.__annotations__:
            setattr(self, setting, getattr(inner, setting))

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
            joined[name] = joined[name].extended(part) if name in joined else part
    return joined


def _on_each(methods: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
    """One method of the whole from its parts' own, which give a dataset each, or some by name."""

    def method(*arguments: Any, **settings: Any) -> Any:
        made = [own(*arguments, **settings) for own in methods]
        return _joined(made) if isinstance(made[0], dict) else reduce(Dataset.extended, made)

    return method


# How an extended dataset's attributes follow from the list of its parts' own.
_OF_ALL_PARTS: dict[str, Callable[[list[Any]], Any]] = {
    **dict.fromkeys(["seq_len", "bands"], operator.itemgetter(0)),
    **dict.fromkeys(["dropped_tokens", "hours", "unscored"], sum),
    **dict.fromkeys(["augment", "where", "by", "pack", "crop"], _on_each),
    "skipped": lambda counts: dict(sum(map(Counter, counts), Counter[str]())),
}


def seq_len_of(datasets: Iterable[object]) -> int | None:
    """The `seq_len` that all the datasets share, if they are token views."""
    lengths = {
        getattr(one, "seq_len", None) if isinstance(one, Dataset) else None for one in datasets
    }
    return lengths.pop() if len(lengths) == 1 else None
