"""Compares the sources of a state with a loader's: the same, extended, repaired or different."""

import hashlib
import json
from collections.abc import Collection, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from shardfeed._errors import StateError
from shardfeed.datasets.base import Dataset, RaggedDataset
from shardfeed.datasets.extended import parts_of
from shardfeed.loader.run import SourceRecord

_HASHED_AT_ONCE = 1 << 20

# A version 1 state has neither a source's size nor a hash of its lengths. These keys of its
# identities say nothing of the size, and the first three change with the lengths.
_LENGTH_KEYS = ("frames", "lengths", "rows")
_CONTENT_KEYS = (*_LENGTH_KEYS, "content", "manifest", "spectrograms")


class SourceChange(NamedTuple):
    """How a source has changed since a state was saved."""

    old_size: int  # less than its size now, if it has been extended
    new_lengths: bool  # whether the old samples' lengths are different now


def record_of(source: Dataset, with_lengths: bool) -> SourceRecord:
    identity = json.dumps(source._identity(), sort_keys=True, separators=(",", ":"))
    lengths = _hash_of_lengths(source, len(source)) if with_lengths else None
    return SourceRecord(identity, len(source), lengths, ())


def compare(
    name: str, source: Dataset, now: SourceRecord, then: SourceRecord, repaired: bool
) -> SourceChange:
    """How `source` differs from what was saved, or a `StateError` if a run cannot go on with it."""
    old, new = _parts_in(then.identity), _parts_in(now.identity)
    sizes = list(accumulate(map(len, parts_of(source))))
    if old == new[: len(old)]:
        size = sizes[len(old) - 1]
    elif repaired and then.size in sizes:
        size = then.size
    elif repaired and then.size is None and _same_but(_CONTENT_KEYS, old[0], new[0]):
        size = sizes[0]
    else:
        raise _other_data(name, old, new, then.size, sizes)
    if then.size not in (None, size):
        raise StateError(f"The state's size of {name!r} is damaged. Load an earlier state.")

    if then.lengths is None:
        return SourceChange(size, any(old[0].get(key) != new[0].get(key) for key in _LENGTH_KEYS))
    lengths = now.lengths if now.lengths and size == now.size else _hash_of_lengths(source, size)
    return SourceChange(size, lengths != then.lengths)


def _hash_of_lengths(source: Dataset, size: int) -> str | None:
    if not isinstance(source, RaggedDataset):
        return None
    digest = hashlib.blake2b(digest_size=8)
    for start in range(0, size, _HASHED_AT_ONCE):
        samples = np.arange(start, min(start + _HASHED_AT_ONCE, size))
        digest.update(source._lengths(samples, samples.astype(np.uint64)).astype("<u4").tobytes())
    return digest.hexdigest()


def _parts_in(identity: str) -> list[dict[str, Any]]:
    """The identity of each part of an extended dataset, or the only one of any other."""
    whole = json.loads(identity)
    parts = whole.get("parts")
    listed = isinstance(parts, list) and parts and all(isinstance(part, dict) for part in parts)
    return parts if listed else [whole]


def _same_but(keys: Collection[str], old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    return all(key in keys or old.get(key) == new.get(key) for key in old.keys() | new.keys())


def _other_data(
    name: str,
    old: list[dict[str, Any]],
    new: list[dict[str, Any]],
    old_size: int | None,
    sizes: list[int],
) -> StateError:
    different = [pair for pair in zip(old, new, strict=False) if pair[0] != pair[1]]
    if not different:
        return StateError(
            f"The state was saved with the source {name!r} in {len(old)} parts, and it now has "
            f"{len(new)}. Extend it as before, with extended()."
        )
    then, now = different[0]
    changes = "; ".join(
        f"{key} was {then.get(key)!r} and is {now.get(key)!r}"
        for key in sorted(then.keys() | now.keys())
        if then.get(key) != now.get(key)
    )
    if old_size in sizes or (old_size is None and _same_but(_CONTENT_KEYS, then, now)):
        advice = f"If it is the same data, repaired, pass changed=[{name!r}]. Otherwise restore"
    elif then.get("seq_len") != now.get("seq_len"):
        advice = "To change the context length in a run, keep seq_len and use fold_to. Or restore"
    else:
        counts = "" if old_size is None else f"It had {old_size:,} samples and has {sizes[-1]:,}. "
        advice = f"{counts}To add data, open it apart and use old.extended(new). Or restore"
    return StateError(
        f"The state was saved with other data for the source {name!r}: {changes}. {advice} the "
        "data and its settings; or mix it in under a new name, and pass remix=True."
    )
