"""The two ways to interleave sources under one set of weights. Neither keeps a table."""

import heapq
from bisect import bisect_right
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from shardfeed import _native


class Blend(Protocol):
    """Interleaves sources, which it knows by their numbers, from position 0 on."""

    def draw(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The source at each position, and how many samples it gave before."""

    def counts(self, position: int) -> list[int]:
        """How many of the first `position` samples each source gives."""

    def positions(self, source: int, drawn: np.ndarray) -> np.ndarray:
        """The inverse of `draw`: where the source comes after it has given so many samples."""

    def remember(self, counts: Sequence[int]) -> None:
        """Take a result of `counts` as known, if that saves work."""


class EvenBlend:
    """Sends samples down a Huffman tree of the weights, rounding at each node.

    A rounding is off by at most a half, and reaches a source scaled by its share of that node.
    Weights grow towards the root at least like Fibonacci's numbers, so all add up to under 1.7.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        nodes = [int(weight) for weight in weights]
        children: list[int] = []
        heap = sorted((weight, node) for node, weight in enumerate(nodes))
        while len(heap) > 1:
            (_, right), (_, left) = heapq.heappop(heap), heapq.heappop(heap)
            children += left, right
            nodes.append(nodes[left] + nodes[right])
            heapq.heappush(heap, (nodes[-1], len(nodes) - 1))
        self._weights = np.array(nodes, np.int64)
        self._children = np.array(children, np.int64)

    def draw(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not len(self._children):  # a single source, as in every loader without a mix
            return np.zeros_like(positions), positions
        return _native.draw_evenly(self._weights, self._children, positions)

    def counts(self, position: int) -> list[int]:
        return _native.count_evenly(self._weights, self._children, position).tolist()

    def positions(self, source: int, drawn: np.ndarray) -> np.ndarray:
        return _native.place_evenly(self._weights, self._children, source, drawn)

    def deal(
        self, sizes: np.ndarray, offsets: np.ndarray, bounds: np.ndarray, rows: range
    ) -> np.ndarray:
        """The positions that take the places `rows` of each step, once it is sorted by lane."""
        tree = self._weights, self._children
        return _native.deal_evenly(*tree, sizes, offsets, bounds, rows.start, len(rows))

    def remember(self, counts: Sequence[int]) -> None:
        pass


class GreedyBlend:
    """Megatron's choice. It is sequential, so it goes on from the nearest known counts.

    Threads may share it without a lock: any counts that it keeps are right, whichever survive.
    """

    _KEPT_BYTES = 1 << 23

    def __init__(self, shares: Sequence[float]) -> None:
        self._shares = np.array(shares, np.float64)
        self._most_kept = max(16, self._KEPT_BYTES // (256 + 8 * len(shares)))
        self._spacing = 256
        self._checkpoints = {0: np.zeros(len(shares), np.int64)}  # at multiples of the spacing
        self._recent: list[tuple[int, np.ndarray]] = []  # where the last few walks ended
        self._remembered: list[tuple[int, np.ndarray]] = []  # from a state

    def draw(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        wanted, back = np.unique(positions, return_inverse=True)
        counts = self._counts(int(wanted[0]))
        source, drawn, counts = self._walk(counts, wanted, int(wanted[-1]) + 1)
        self._note(counts)
        return source[back], drawn[back]

    def counts(self, position: int) -> list[int]:
        counts = self._counts(position)
        self._note(counts)
        return list(map(int, counts))

    def positions(self, source: int, drawn: np.ndarray) -> np.ndarray:
        def position(count: int) -> int:  # no source strays further from its share than this
            low, high = ((count + len(self._shares) * side) / share for side in (-1, 2))
            near = range(max(0, int(low)), int(high) + 2)
            return near[bisect_right(near, count, key=lambda at: self._counts(at)[source])] - 1

        share = self._shares[source]
        return np.array([position(count) for count in drawn.tolist()], np.int64)

    def remember(self, counts: Sequence[int]) -> None:
        self._remembered = [(sum(counts), np.array(counts, np.int64))]

    def _note(self, counts: np.ndarray) -> None:
        self._recent = [(int(counts.sum()), counts), *self._recent[:15]]

    def _counts(self, position: int) -> np.ndarray:
        checkpoints, spacing = self._checkpoints, self._spacing
        at = position - position % spacing
        if at not in checkpoints:
            at = max(earlier for earlier in list(checkpoints) if earlier <= position)
        known = [(at, checkpoints[at]), *self._recent, *self._remembered]
        at, counts = max((pair for pair in known if pair[0] <= position), key=lambda pair: pair[0])
        return self._walk(counts, np.empty(0, np.int64), position)[2] if at < position else counts

    def _walk(
        self, counts: np.ndarray, wanted: np.ndarray, stop: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Go on from `counts` to `stop`, drawing at `wanted` and leaving checkpoints."""
        at, sources, drawns = int(counts.sum()), [wanted[:0]], [wanted[:0]]
        while at < stop:
            at = min(stop, at - at % self._spacing + self._spacing)
            passed = int(wanted.searchsorted(at))
            source, drawn, counts = _native.draw_greedily(self._shares, counts, wanted[:passed], at)
            if passed:
                sources.append(source)
                drawns.append(drawn)
                wanted = wanted[passed:]
            if at % self._spacing == 0:
                self._keep(at, counts)
        return np.concatenate(sources), np.concatenate(drawns), counts

    def _keep(self, position: int, counts: np.ndarray) -> None:
        self._checkpoints[position] = counts.copy()  # a kernel's array takes a kilobyte more
        if len(self._checkpoints) > self._most_kept:
            self._spacing *= 2
            kept = list(self._checkpoints.items())
            self._checkpoints = {at: known for at, known in kept if at % self._spacing == 0}
