"""Ids for the rows whose corpus gives none: the audio's name, made unique."""

from __future__ import annotations

import tempfile

import numpy as np

from shardfeed.formats.speech.arrays import flags, hashes
from shardfeed.formats.speech.arrow import pa, pc
from shardfeed.formats.speech.paths import AUDIO_SUFFIXES, URL_SECRET
from shardfeed.formats.speech.rows import RowBatch
from shardfeed.storage.cache import private_folder

_NAMELESS = "clip"
_IN_MEMORY = 1 << 22  # hashes in a run; a longer one is mapped from a file


class UniqueIds:
    """Numbers the ids that it has seen before: a, a_2, a_3. It keeps 8 bytes for each id."""

    def __init__(self) -> None:
        self._runs: list[np.ndarray] = []  # sorted hashes; each run is over twice the next

    def claim(self, ids: pa.Array) -> pa.Array:
        earlier = self._count_and_add(ids)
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
        counts = np.arange(len(run)) - np.searchsorted(run, run)
        for older in self._runs:
            first = np.searchsorted(older, run)
            seen = np.flatnonzero(older[np.minimum(first, len(older) - 1)] == run)
            counts[seen] += np.searchsorted(older, run[seen], "right") - first[seen]
        while self._runs and len(self._runs[-1]) <= 2 * len(run):
            run = _joined(self._runs.pop(), run)
            run.sort(kind="stable")  # a merge of the two
        self._runs.append(run)
        earlier = np.empty_like(counts)
        earlier[order] = counts
        return earlier


def _joined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    if len(first) + len(second) <= _IN_MEMORY:
        return np.concatenate([first, second])
    with tempfile.TemporaryFile(dir=private_folder("scratch")) as file:
        file.writelines([first.data, second.data])
        file.flush()
        return np.asarray(np.memmap(file, first.dtype, "r+"))


def complete_ids(rows: RowBatch, unique: UniqueIds) -> np.ndarray:
    """Give each row that lacks an id its audio's stem, and its start in milliseconds.

    Returns the hashes by which the rows are split, or 0 for that of the id. The number that makes
    an id unique depends on the other rows, so it is no part of the hash.
    """
    rows.ids, split_hashes = rows.ids.cast(pa.string()), np.zeros(len(rows), np.uint64)
    if not rows.ids.null_count:
        return split_hashes
    lacking = flags(rows.ids.is_null())
    names = stems(rows.paths.filter(lacking))
    nameless = flags(pc.equal(names, _NAMELESS))
    starts = np.nan_to_num(rows["start"][lacking])
    if starts.any():
        milliseconds = pa.array(np.rint(starts * 1000).astype(np.int64)).cast(pa.string())
        names = pc.if_else(starts > 0, pc.binary_join_element_wise(names, milliseconds, "_"), names)
    ids = unique.claim(names)
    rows.ids = pc.replace_with_mask(rows.ids, pa.array(lacking), ids)
    if ids is not names or nameless.any():
        words = rows.transcripts.filter(lacking).cast(pa.string())
        keys = pc.if_else(nameless, pc.if_else(pc.equal(words, ""), ids, words), names)
        split_hashes[lacking] = hashes(keys)
    return split_hashes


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
