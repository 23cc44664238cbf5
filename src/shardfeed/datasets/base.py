"""What the loader needs of a dataset, whatever its kind."""

import copy
import inspect
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Protocol, TypeVar

import numpy as np

from shardfeed._errors import ConfigError
from shardfeed.datasets.batches import Batcher, BatchOptions

Sample = dict[str, Any]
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
        from shardfeed.datasets.extended import extended  # which imports this module

        return extended(self, more)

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

    @classmethod
    @abstractmethod
    def _batcher(cls, sources: Mapping[str, "Dataset"], options: BatchOptions) -> Batcher:
        """A batcher over `sources`, or a `ConfigError` if they cannot share a batch."""


class RaggedDataset(Dataset):
    """A dataset whose samples differ in length, so that a frame budget can batch it."""

    @abstractmethod
    def _lengths(self, samples: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Each sample's length in a batch, as int64, given its row's seed. No payload is read."""

    @property
    @abstractmethod
    def _longest(self) -> int:
        """The most that `_lengths` can give."""

    @property
    @abstractmethod
    def _total_length(self) -> int: ...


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
