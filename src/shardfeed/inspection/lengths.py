"""Distributions of lengths, in tokens or frames."""

import math
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np

FRAMES_A_SECOND = 100


class LengthCounts:
    """How often each length occurs. It stays small, as few lengths can differ."""

    def __init__(self, pieces: Iterable[np.ndarray] = ()) -> None:
        self.counts: Counter[int] = Counter()
        for piece in pieces:
            self.add(piece)

    def add(self, lengths: np.ndarray) -> None:
        values, counts = np.unique(lengths, return_counts=True)
        self.counts.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))

    def histogram(self, edges: list[int]) -> list[int]:
        """How many lengths lie from each edge to before the next."""
        bins = np.searchsorted(edges, list(self.counts), "right") - 1
        counts = np.bincount(bins, list(self.counts.values()), len(edges) - 1)
        return counts.astype(np.int64).tolist()

    def summary(self, unit: str) -> dict[str, Any] | None:
        if not self.counts:
            return None
        values, counts = np.array(sorted(self.counts.items())).T
        ranks = np.cumsum(counts)
        median, p99 = values[np.searchsorted(ranks, ranks[-1] * np.array([0.5, 0.99]))].tolist()
        low, high = int(values[0]), int(values[-1])
        edges = doubling_edges(low, high) if unit == "tokens" else even_edges(high, 12)
        bins = zip(pairwise(edges), self.histogram(edges), strict=True)
        return {
            "unit": unit,
            "min": low,
            "median": median,
            "mean": float(values @ counts / ranks[-1]),
            "p99": p99,
            "max": high,
            "histogram": [{"from": a, "below": b, "count": count} for (a, b), count in bins],
        }


def doubling_edges(low: int, high: int, steps: int = 1) -> list[int]:
    """Edges around `low` to `high`, with `steps` bins from each power of two to the next."""
    powers = range((max(low, 1).bit_length() - 1) * steps, high.bit_length() * steps + 1)
    return sorted({math.ceil(2 ** (power / steps)) for power in powers})


def even_edges(high: int, most_bins: int) -> list[int]:
    """Edges from 0 past `high`, a round number apart."""
    widths = (first * 10**power for power in range(19) for first in (1, 2, 5))
    width = next(width for width in widths if width * most_bins > high)
    return list(range(0, high + width + 1, width))
