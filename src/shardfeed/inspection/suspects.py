"""Scores rows by the two usual causes of a loss spike: text that loops, and ids that are noise.

Each token gets a score, which is negative in ordinary text. A row's suspect stretch is the one with
the largest sum, so a short fault in a long row is not averaged away.
"""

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
    """How often each id occurs in a sample of the data."""

    def __init__(self, ids: np.ndarray) -> None:
        self._counts = np.bincount(ids % _BUCKETS, minlength=_BUCKETS)
        self._total = max(len(ids), 1)
        shares = self._counts[self._counts > 0] / self._total
        bits = -np.log2(shares)
        mean = shares @ bits
        self._usual_bits = mean + np.sqrt(shares @ (bits - mean) ** 2)

    def rarity(self, ids: np.ndarray) -> SuspectStretch:
        """A token scores its surprisal, less the mean and the standard deviation of all.

        An id that recurs in its own row is no surprise. That tells another language from noise.
        """
        _, places, counts = np.unique(ids, return_inverse=True, return_counts=True)
        in_row = (counts[places] - 1) / max(len(ids), 1)
        overall = np.maximum(self._counts[ids % _BUCKETS], 1) / self._total
        return _largest_sum(-np.log2(np.maximum(overall, in_row)) - self._usual_bits)


def _largest_sum(scores: np.ndarray) -> SuspectStretch:
    sums = np.concatenate([[0.0], np.cumsum(scores)])
    stop = int(np.argmax(sums - np.minimum.accumulate(sums)))
    start = int(np.argmin(sums[: stop + 1]))
    return SuspectStretch(float(sums[stop] - sums[start]), start, stop)
