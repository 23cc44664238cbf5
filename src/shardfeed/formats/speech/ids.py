"""Ids for the rows whose corpus gives none: the audio's name, made unique."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from shardfeed._lazy import pa, pc
from shardfeed._threads import in_threads
from shardfeed.formats.speech.arrays import flags, gathered, hashes
from shardfeed.formats.speech.paths import AUDIO_SUFFIXES, URL_SECRET
from shardfeed.formats.speech.rows import RowBatch
from shardfeed.storage.arrays import CHUNK

_NAMELESS = "clip"
_WORTH_THREADS = 4096  # ids that are looked up together


class UniqueIds:
    """Numbers the ids that it has seen before: a, a_2, a_3. It keeps 8 bytes for each id."""

    def __init__(self) -> None:
        self._runs: list[np.ndarray] = []  # sorted hashes; each run is over twice the next

    def claim(self, ids: pa.Array) -> pa.Array:
        earlier = self._count_and_add(ids) if len(ids) else np.zeros(0, np.int64)
        if not (taken := earlier > 0).any():
            return ids
        numbers = pa.array(earlier[taken] + 1).cast(pa.string())
        numbered = pc.binary_join_element_wise(ids.filter(taken), numbers, "_")
        return pc.replace_with_mask(ids, pa.array(taken), self.claim(numbered))

    def _count_and_add(self, ids: pa.Array) -> np.ndarray:
        """How often each id has come before."""
        run = hashes(ids)
        order = np.argsort(run, kind="stable")
        run = run[order]
        firsts = np.flatnonzero(np.append(True, run[1:] != run[:-1]))
        sizes = np.diff(firsts, append=len(run))
        mapped = in_threads if len(firsts) >= _WORTH_THREADS else map
        before = sum(mapped(partial(_occurrences, run[firsts]), self._runs))
        earlier = np.empty_like(order)
        earlier[order] = np.arange(len(run)) + np.repeat(before - firsts, sizes)
        while self._runs and len(self._runs[-1]) <= 2 * len(run):
            run = gathered(_merged(self._runs.pop(), run), np.uint64)
        self._runs.append(run)
        return earlier


def _occurrences(keys: np.ndarray, run: np.ndarray) -> np.ndarray:
    first, counts = run.searchsorted(keys), np.zeros(len(keys), np.int64)
    seen = np.flatnonzero(run.take(first, mode="clip") == keys)
    counts[seen] = run.searchsorted(keys[seen], "right") - first[seen]
    return counts


def _merged(*runs: np.ndarray) -> Iterator[np.ndarray]:
    """Sorted runs as one, in pieces of at most a chunk from each, unless values repeat."""
    cuts = np.sort(np.concatenate([run[CHUNK::CHUNK] for run in runs]))
    for pieces in zip(*(np.split(run, run.searchsorted(cuts)) for run in runs), strict=True):
        (merged := np.concatenate(pieces)).sort(kind="stable")  # which finds the runs
        yield merged


class AudioNames(NamedTuple):
    """For the rows that lack an id: their audio's stem, and its start in milliseconds."""

    lacking: np.ndarray
    names: pa.Array
    nameless: np.ndarray  # of those, the ones whose audio has no name

    @classmethod
    def of(cls, rows: RowBatch) -> AudioNames | None:
        if not rows.ids.null_count:
            return None
        lacking = flags(rows.ids.is_null())
        names = stems(rows.paths.filter(lacking))
        nameless = flags(pc.equal(names, _NAMELESS))
        starts = np.nan_to_num(rows["start"][lacking])
        if starts.any():
            milliseconds = pa.array(np.rint(starts * 1000).astype(np.int64)).cast(pa.string())
            timed = pc.binary_join_element_wise(names, milliseconds, "_")
            names = pc.if_else(starts > 0, timed, names)
        return cls(lacking, names, nameless)

    def give(self, rows: RowBatch, unique: UniqueIds) -> None:
        """Make the names the rows' ids.

        The number that makes one unique depends on the other rows, so the row gets a hash without
        it, by which it is split.
        """
        ids = unique.claim(self.names)
        rows.ids = pc.replace_with_mask(rows.ids.cast(pa.string()), pa.array(self.lacking), ids)
        if ids is not self.names or self.nameless.any():
            words = rows.transcripts.filter(self.lacking).cast(pa.string())
            words = pc.if_else(pc.equal(words, ""), ids, words)
            keys = pc.if_else(self.nameless, words, self.names)
            rows.numbers["split_hash"] = np.zeros(len(rows), np.uint64)
            rows.numbers["split_hash"][self.lacking] = hashes(keys)


def _readable(paths: pa.Array) -> pa.Array:
    """Bytes as text. The name of a file need not be UTF-8."""
    try:
        return paths.cast(pa.string())
    except pa.ArrowInvalid:
        return pa.array([path.decode(errors="replace") for path in paths.to_pylist()], pa.string())


def stems(paths: pa.Array) -> pa.Array:
    """The name of each file, without its folders and an audio suffix."""

    def last_parts(texts: pa.Array, separator: str) -> pa.Array:
        parts = pc.split_pattern(texts, separator, max_splits=1, reverse=True)
        return parts.values.take(pc.subtract(parts.offsets[1:], 1))

    paths = _readable(paths)
    if flags(pc.match_substring(paths, "?")).any():
        paths = pc.replace_substring_regex(paths, URL_SECRET, r"\1\2")
    names = last_parts(last_parts(paths, "/"), "\\")
    suffixes = pa.array([suffix[1:] for suffix in AUDIO_SUFFIXES])
    has_suffix = pc.is_in(pc.ascii_lower(last_parts(names, ".")), suffixes)
    bare = pc.list_element(pc.split_pattern(names, ".", max_splits=1, reverse=True), 0)
    # Readers pass over hidden members of tars, and over the spaces around a manifest's ids.
    names = pc.utf8_ltrim(pc.utf8_trim_whitespace(pc.if_else(has_suffix, bare, names)), ". \t")
    return pc.if_else(pc.equal(names, ""), _NAMELESS, names)
