"""`sf.dataset`: any object with a length and indexing, as a source."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from shardfeed._checks import LARGEST, optional_integer
from shardfeed._errors import ConfigError
from shardfeed.datasets.base import Dataset, MapStyle, RaggedDataset, checked_index
from shardfeed.datasets.batches import Batcher, BatchOptions, Rows
from shardfeed.datasets.foreign_batches import Collate, ForeignBatcher, Items

_BLOCK = 256  # part of the order under shuffle="local"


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
            `frame_budget` in that unit.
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
    if lengths is None:
        return ForeignDataset(items, collate, pad_id, version)
    checked = _checked_lengths(lengths, len(items))
    return RaggedForeignDataset(items, collate, pad_id, version, checked)


class ForeignDataset(Dataset):
    """The user's own samples. Made by `sf.dataset`."""

    def __init__(
        self, items: MapStyle, collate: Collate | None, pad_id: int | None, version: str
    ) -> None:
        self._items = items
        self._collate = collate
        self._pad_id = pad_id
        self._version = version
        self._length = len(items)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return self._item(Rows.single(checked_index(index, self._length)))

    def _item(self, row: Rows) -> Any:
        """The sample of one row, with that row's seed."""
        if not self._maps:
            return self._items[int(row.sample[0])]
        return Items({"default": self}, [self._items]).one(row)

    def __repr__(self) -> str:
        return f"<Dataset of {self._length:,} samples from a {type(self._items).__name__}>"

    def _identity(self) -> dict[str, Any]:
        return {"kind": "dataset", "samples": self._length, "version": self._version}

    @property
    def _block(self) -> int:
        return _BLOCK

    @classmethod
    def _batcher(cls, sources: Mapping[str, Dataset], options: BatchOptions) -> Batcher:
        own = _alike(sources)
        collate = own[0]._collate
        if options.fold_to is not None:
            raise ConfigError("fold_to is for windows of tokens, not for sf.dataset.")
        if collate is None and (options.pad_to or options.pad_multiple):
            raise ConfigError(
                "pad_to and pad_multiple do not say which of a sample's arrays to pad. Pad in the "
                "collate= of sf.dataset; a frame budget then counts with them."
            )
        lengths = [one._own_lengths for one in own if isinstance(one, RaggedForeignDataset)]
        items = Items(sources, [one._items for one in own], collate, own[0]._pad_id or 0)
        return ForeignBatcher(items, lengths, options.fields)


class RaggedForeignDataset(ForeignDataset, RaggedDataset):
    """The user's own samples, with a length for each."""

    def __init__(
        self,
        items: MapStyle,
        collate: Collate | None,
        pad_id: int | None,
        version: str,
        lengths: np.ndarray,
    ) -> None:
        super().__init__(items, collate, pad_id, version)
        self._own_lengths = lengths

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
        if source._collate != own[0]._collate:
            raise ConfigError(
                f"The sources {first!r} and {name!r} have different collate= functions, but share "
                "each batch. Give both the same one, and make their samples alike with map()."
            )
        if (source._pad_id or 0) != (own[0]._pad_id or 0):
            raise ConfigError(
                f"The sources {first!r} and {name!r} share each batch. Give both the same pad_id=."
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
