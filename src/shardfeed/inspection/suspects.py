"""Scores rows by the two usual causes of a loss spike: text that loops, and ids that are noise.

Each token gets a score, which is negative in ordinary text. A row's suspect stretch is the one with
the largest sum, so a short fault in a long row is not averaged away.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

_NGRAM = 6  # tokens; shorter ones repeat all the time in ordinary text
_NEW_NGRAM = -1.0  # the score of a token that repeats nothing
_HASH = np.uint64(0x9E3779B97F4A7C15)
_BUCKETS = 1 << 21  # ids are counted modulo this


class SuspectStretch(NamedTuple):
    """The most suspect tokens of a row: those from `start` to before `stop`."""

    score: float
    start: int
    stop: int


def repetition(ids: np.ndarray) -> SuspectStretch:
    """A token scores more the more often the n-gram that it ends came earlier in the row.

    So a short loop that runs long outranks a paragraph that is merely printed twice.
    """
    count = len(ids) - _NGRAM + 1
    if count < 2:
        return SuspectStretch(0.0, 0, 0)
    ngrams = np.zeros(count, np.uint64)
    for shift in range(_NGRAM):
        ngrams = (ngrams + ids[shift : shift + count].astype(np.uint64)) * _HASH
    order, places = np.argsort(ngrams, kind="stable"), np.arange(count)
    is_first = np.concatenate([[True], np.diff(ngrams[order]) != 0])
    earlier = np.empty(count)
    earlier[order] = places - np.maximum.accumulate(np.where(is_first, places, 0))
    score, start, stop = _largest_sum(np.where(earlier > 0, np.log2(1 + earlier), _NEW_NGRAM))
    return SuspectStretch(score, start, stop + _NGRAM - 1 if score else stop)


class TokenFrequencies:
    """How often each id occurs in the rows that were added. Add all before scoring any."""

    def __init__(self) -> None:
        self.total = 0
        self._counts = np.zeros(_BUCKETS, np.int64)

    def add(self, ids: np.ndarray) -> None:
        np.add.at(self._counts, ids % _BUCKETS, 1)
        self.total += len(ids)

    def rarity(self, ids: np.ndarray) -> SuspectStretch:
        """A token scores its surprisal, less what is usual.

        An id that recurs in its own row is no surprise. That tells another language from noise.
        """
        _, places, counts = np.unique(ids, return_inverse=True, return_counts=True)
        in_row = (counts[places] - 1) / max(len(ids), 1)
        overall = np.maximum(self._counts[ids % _BUCKETS], 1) / max(self.total, 1)
        return _largest_sum(-np.log2(np.maximum(overall, in_row)) - self._usual_bits)

    @cached_property
    def _usual_bits(self) -> float:
        """The mean surprisal of all tokens, plus its standard deviation."""
        shares = self._counts[self._counts > 0] / max(self.total, 1)
        bits = -np.log2(shares)
        mean = shares @ bits
        return float(mean + np.sqrt(shares @ (bits - mean) ** 2))


def _largest_sum(scores: np.ndarray) -> SuspectStretch:
    sums = np.concatenate([[0.0], np.cumsum(scores)])
    stop = int(np.argmax(sums - np.minimum.accumulate(sums)))
    start = int(np.argmin(sums[: stop + 1]))
    return SuspectStretch(float(sums[stop] - sums[start]), start, stop)
