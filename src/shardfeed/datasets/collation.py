"""Joins values of the user's own into a batch."""

import copy
import sys
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from shardfeed._errors import ConfigError
from shardfeed.datasets.batches import IGNORED, Batch

_NUMBERS = (bool, int, float, np.number, np.bool_)


def new_fields(samples: Sequence[Mapping[str, Any] | None], real: np.ndarray) -> Batch:
    """The keys that maps have added, each collated. A row without any is None.

    Integer `labels` are -100 where there are none, and in rows that are not `real`.
    """
    keys = dict.fromkeys(key for sample in samples if sample for key in sample)
    batch = {}
    for key in keys:
        values = [sample.get(key) if sample else None for sample in samples]
        if key == "labels" and not real.all():
            pairs = zip(values, real, strict=True)
            values = [one if is_real else unscored({key: one})[key] for one, is_real in pairs]
        batch[key] = collated(key, values, IGNORED if key == "labels" else 0)
    return batch


def default_collate(samples: Sequence[Any], pad_id: int = 0) -> Any:
    """A batch with the structure of one sample: a dict of columns, a tuple of them, or just one."""
    if all(issubclass(kind, Mapping) for kind in {*map(type, samples)}):
        keys = dict.fromkeys(chain.from_iterable(samples))
        return collate_columns({key: [one.get(key) for one in samples] for key in keys}, pad_id)
    if all(isinstance(sample, tuple) and len(sample) == len(samples[0]) for sample in samples):
        return tuple(default_collate(column, pad_id) for column in zip(*samples, strict=True))
    return collated("samples", samples)


def collate_columns(columns: Mapping[Any, Any], pad_id: int) -> Batch:
    """A batch from each key's values, which may be one array or tensor already."""
    return {key: collated(key, values, _padding(key, pad_id)) for key, values in columns.items()}


def _padding(key: object, pad_id: int) -> int:
    """Keys such as `decoder_input_ids` and `chosen_labels` are padded as the plain ones are."""
    if _is_loss_key(key):
        return IGNORED
    return pad_id if "input_ids" in str(key) else 0


def _is_loss_key(key: object) -> bool:
    """By convention, losses skip -100 in these."""
    return key in ("labels", "targets") or str(key).endswith("_labels")


def collated(key: object, values: Sequence[Any], padding: int = 0) -> Any:
    """Numbers and arrays stacked, with ragged ones padded; anything else as a list.

    A list of numbers counts as an array. A row whose value is None is all padding.
    """
    if (stacked := _stacked_at_once(values)) is not None:
        return stacked
    arrays = {}
    for row, value in enumerate(values):
        if value is not None:
            if (array := _as_array(value)) is None:
                return list(values)
            arrays[row] = array
    if not arrays:
        return list(values)

    shapes = {array.shape for array in arrays.values()}
    if len({len(shape) for shape in shapes}) > 1:
        raise ConfigError(
            f"The values of {key!r} cannot be stacked, as their shapes include "
            f"{min(shapes, key=len)} and {max(shapes, key=len)}. Give all the same number of axes."
        )
    is_padded = len(shapes) > 1 or len(arrays) < len(values)
    # An empty list has no type of its own.
    typed = [array for row, array in arrays.items() if array.size or array is values[row]]
    if (dtype := _common_type(typed, needs_sign=is_padded and padding < 0)) is None:
        return list(values)
    shape = (len(values), *map(max, zip(*shapes, strict=True)))
    stacked = np.empty(shape, dtype)
    if is_padded:
        stacked[...] = padding if dtype.kind in "iu" else 0
    for row, array in arrays.items():
        corner: tuple[Any, ...] = (row, *map(slice, array.shape))
        stacked[corner] = array
    return stacked


def _common_type(arrays: Sequence[np.ndarray], needs_sign: bool) -> np.dtype | None:
    """NumPy's choice, but integers stay exact: it makes floats of uint64 beside int64."""
    types = {array.dtype for array in arrays} or {np.dtype(np.int64)}
    dtype = np.result_type(*types)
    is_rounded = dtype.kind == "f" and all(one.kind != "f" for one in types)
    if not (is_rounded or (needs_sign and dtype.kind == "u")):
        return dtype
    if all(int(array.max(initial=0)) < 2**63 for array in arrays):
        return np.dtype(np.int64)
    needs_sign = needs_sign or any(array.min(initial=0) < 0 for array in arrays)
    return None if needs_sign else np.dtype(np.uint64)


def _stacked_at_once(values: Sequence[Any]) -> np.ndarray | None:
    """The quick way for the usual case: values of one type and shape. None in any other."""
    torch = sys.modules.get("torch")
    try:
        if torch and isinstance(values, torch.Tensor):
            return values.contiguous().numpy()
        first = values[0]
        if len({*map(type, values)}) > 1:
            return None
        if torch and isinstance(first, torch.Tensor):
            return torch.stack(tuple(values)).numpy()
        if isinstance(first, (*_NUMBERS, np.ndarray, list)):
            stacked = np.array(values)
            kinds = "iu" if type(first) is int else "biufc"  # 64-bit hashes would become floats
            return stacked if stacked.size and stacked.dtype.kind in kinds else None
    except (RuntimeError, TypeError, ValueError):
        pass
    return None


def _as_array(value: Any) -> np.ndarray | None:
    """None unless the value is a number, or an array, tensor or nested list of numbers."""
    if not (isinstance(value, (*_NUMBERS, list, tuple)) or hasattr(value, "__array__")):
        return None
    try:
        array = np.asarray(value)
    except (RuntimeError, TypeError, ValueError):  # ragged inside, or of a type that NumPy lacks
        return None
    return array if array.dtype.kind in "biufc" else None


def copied(value: Any) -> Any:
    """A copy that shares no container, array or tensor with `value`. Quicker than `deepcopy`."""
    if isinstance(value, Mapping):
        return {key: copied(item) for key, item in value.items()}
    if type(value) is list and value and isinstance(value[0], _NUMBERS):
        return value.copy()
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    if isinstance(value, np.ndarray):
        return np.array(value)
    return value.clone() if hasattr(value, "clone") else copy.deepcopy(value)


def blank(value: Any) -> Any:
    """A value of the same structure, with zeros for numbers and nothing for text."""
    if isinstance(value, Mapping):
        return {key: blank(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(map(blank, value))
    if isinstance(value, (*_NUMBERS, str, bytes)):
        return type(value)()
    if isinstance(value, np.ndarray):
        return np.zeros_like(value)
    return value.new_zeros(value.shape) if hasattr(value, "new_zeros") else value


def unscored(sample: Any) -> Any:
    """The sample with -100 throughout its `labels` and `targets`, if those are integers."""
    if not isinstance(sample, Mapping):
        return sample
    sample = dict(sample)
    for key in filter(_is_loss_key, list(sample)):
        if (array := _as_array(value := sample.get(key))) is not None and array.dtype.kind in "iu":
            ignored = np.full_like(
                array, IGNORED, array.dtype if array.dtype.kind == "i" else np.int64
            )
            if hasattr(value, "new_tensor"):
                sample[key] = sys.modules["torch"].from_numpy(ignored)
            else:
                sample[key] = ignored if hasattr(value, "dtype") else ignored.tolist()
    return sample
