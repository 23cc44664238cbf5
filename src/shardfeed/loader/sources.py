"""Compares the sources of a state with a loader's: the same, extended, repaired or different."""

import hashlib
import json
from itertools import accumulate, zip_longest
from typing import Any, NamedTuple

import numpy as np

from shardfeed._errors import StateError
from shardfeed.datasets.base import Dataset, RaggedDataset, parts_of
from shardfeed.loader.run import SourceRecord
from shardfeed.order.batching import Budget

_HASHED_AT_ONCE = 1 << 20

# A version 1 state has neither a source's size nor a hash of its lengths. These keys of its
# identities say nothing of the size, and the first three change with the lengths.
_LENGTH_KEYS = {"frames", "lengths", "rows"}
_CONTENT_KEYS = {*_LENGTH_KEYS, "content", "manifest", "spectrograms"}

# Arguments of views that an identity holds only when they differ from these values.
_PLAIN_ARGUMENTS: dict[object, dict[str, object]] = {
    "pack": {
        "too_long": "split",
        "document_multiple": 1,
        "stored_pad": None,
        "max_documents": None,
        "share_prompt": False,
    },
    "rows": {"too_long": "truncate"},
}

_Part = dict[str, Any]  # the identity of a plain dataset, with its facts


class SourceChange(NamedTuple):
    """How a source has changed since a state was saved."""

    old_size: int  # less than its size now, if it has been extended
    new_lengths: bool  # whether the old samples' lengths are different now


def record_of(source: Dataset, budget: Budget | None) -> SourceRecord:
    identity, facts = (
        json.dumps(value, sort_keys=True, separators=(",", ":"))
        for value in (source._identity(), [part._facts() for part in parts_of(source)])
    )
    lengths = _hash_of_lengths(source, len(source), budget.bounds_labels) if budget else None
    return SourceRecord(identity, len(source), lengths, (), facts)


def compare(
    name: str, source: Dataset, now: SourceRecord, then: SourceRecord, repaired: bool
) -> SourceChange:
    """How `source` differs from what was saved, or a `StateError` if a run cannot go on with it."""
    old, new = _comparable(then, now)
    sizes = list(accumulate(map(len, parts_of(source))))
    if old == new[: len(old)]:
        size = sizes[len(old) - 1]
    else:
        size = then.size or (sizes[0] if _differences(old[0], new[0]) <= _CONTENT_KEYS else 0)
        same_size = size in sizes
        repairable = same_size and _same_samples(old, new[: sizes.index(size) + 1])
        if not (repaired and repairable):
            advice = _advice(name, old, new, then, sizes[-1], same_size, repairable)
            raise StateError(advice)
    if then.size not in (None, size):
        raise StateError(f"The state's size of {name!r} is damaged. Load an earlier state.")

    if then.lengths is None:
        return SourceChange(size, bool(_differences(old[0], new[0]) & _LENGTH_KEYS))
    lengths, with_labels = now.lengths, "+" in then.lengths
    if not lengths or size != now.size or with_labels != ("+" in lengths):
        lengths = _hash_of_lengths(source, size, with_labels)
    return SourceChange(size, lengths != then.lengths)


def _hash_of_lengths(source: Dataset, size: int, with_labels: bool) -> str | None:
    """A hash of what a budget sorts by. One of the labels' lengths follows after a plus."""
    if not isinstance(source, RaggedDataset):
        return None
    hashes = []
    for lengths in [source._lengths, source._label_lengths][: 1 + with_labels]:
        digest = hashlib.blake2b(digest_size=8)
        for start in range(0, size, _HASHED_AT_ONCE):
            samples = np.arange(start, min(start + _HASHED_AT_ONCE, size))
            digest.update(np.asarray(lengths(samples, samples.astype(np.uint64)), "<u4").tobytes())
        hashes.append(digest.hexdigest())
    return "+".join(hashes)


def _comparable(then: SourceRecord, now: SourceRecord) -> tuple[list[_Part], list[_Part]]:
    """The parts of both, each with the facts that its counterpart knows too."""
    old, new = _parts_in(then.identity), _parts_in(now.identity)
    facts = (json.loads(record.facts or "[]") for record in (then, now))
    for old_part, new_part, old_facts, new_facts in zip(old, new, *facts, strict=False):
        for key in old_facts.keys() & new_facts.keys():
            old_part[key], new_part[key] = old_facts[key], new_facts[key]
    return old, new


def _parts_in(identity: str) -> list[_Part]:
    """The identity of each part of an extended dataset, or the only one of any other."""
    whole = json.loads(identity)
    parts = whole.get("parts")
    listed = isinstance(parts, list) and parts and all(isinstance(part, dict) for part in parts)
    return [
        _PLAIN_ARGUMENTS.get(str(part.get("view")), {}) | part
        for part in (parts if listed else [whole])
    ]


def _differences(old: _Part, new: _Part) -> set[str]:
    return {key for key in old.keys() | new.keys() if old.get(key) != new.get(key)}


def _same_samples(old: list[_Part], new: list[_Part]) -> bool:
    """Whether each sample is made of the same documents as before, whatever those hold now."""
    nothing: _Part = {}
    for then, now in zip_longest(old, new, fillvalue=nothing):
        deciding = {"packing"}
        if then.get("packing") is None:  # as in an older state, which has only the identity
            deciding |= {"view", "where"} if then and now else set()
            if "pack" in (then.get("view"), now.get("view")):
                deciding |= {"seq_len", "tokens", "documents", "boundaries", "pairs"}
                deciding |= _PLAIN_ARGUMENTS["pack"].keys()
        if deciding & _differences(then, now):
            return False
    return True


def _advice(
    name: str,
    old: list[_Part],
    new: list[_Part],
    saved: SourceRecord,
    size: int,
    same_size: bool,
    repairable: bool,
) -> str:
    """What differs, and how to go on."""
    different = [pair for pair in zip(old, new, strict=False) if pair[0] != pair[1]]
    if not different:
        return (
            f"The state was saved with the source {name!r} in {len(old)} parts, and it now has "
            f"{len(new)}. Extend it as before, with extended()."
        )
    then, now = different[0]
    keys = sorted(_differences(then, now))
    changes = "; ".join(f"{key} was {then.get(key)!r} and is {now.get(key)!r}" for key in keys)
    arguments = [key for key in _PLAIN_ARGUMENTS.get(str(now.get("view")), {}) if key in keys]
    if arguments and "view" not in keys:
        values = {key: then[key] for key in arguments}
        if values.get("stored_pad", False) is None:
            values["stored_pad"] = False
        passed = ", ".join(f"{key}={value!r}" for key, value in values.items()).replace("'", '"')
        advice = f"Pass {passed} to {now['view']}(), as the run had it. Or restore"
    elif repairable:
        advice = f"If that is meant, as after a repair, pass changed=[{name!r}]. Otherwise restore"
    elif "seq_len" in keys:
        advice = "To change the context length in a run, keep seq_len and use fold_to. Or restore"
    elif same_size:
        advice = (
            "Its samples now hold other documents, so going on would repeat some and lose others, "
            "and changed= cannot accept that. Restore"
        )
    else:
        counts = "" if saved.size is None else f"It had {saved.size:,} samples and has {size:,}. "
        advice = f"{counts}To add data, open it apart and use old.extended(new). Or restore"
    corrected = (
        " The state is from shardfeed 0.1. If you have changed nothing, this release reads the "
        "data differently: CHANGELOG.md says why, and which argument, if any, reads it as before."
    )
    return (
        f"The state was saved with other data for the source {name!r}: {changes}. {advice} the "
        "data and its settings; or begin it again under a new name in sf.mix, and pass remix=True."
        + (corrected if saved.facts is None else "")
    )
