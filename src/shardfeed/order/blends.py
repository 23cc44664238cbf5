"""The ways to interleave sources under one set of weights. None keeps a table of positions.

A blend knows its sources by their numbers, and counts positions from 0. All have three methods:
`draw` gives the source at each position and how many samples it gave before, `positions` is the
inverse of that, and `counts` says how many of the first so many samples each source gives.

A source's *lag* is what its weights so far come to, less the samples that it has given. It is
counted in integers, `ONE_SAMPLE` to a sample.
"""

import heapq
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardfeed import _native
from shardfeed._checks import LARGEST

ONE_SAMPLE = 1 << _native.LAG_BITS
_DOUBLINGS = [min(1 << power, LARGEST) for power in range(LARGEST.bit_length() + 1)]

Draws = tuple[np.ndarray, np.ndarray]  # sources, and how many samples each gave before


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

    def draw(self, positions: np.ndarray) -> Draws:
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


class Stretch(NamedTuple):
    """Positions that one even blend interleaves, which counts them from the first."""

    positions: range
    blend: EvenBlend
    sources: np.ndarray  # for each of the blend's own
    given: np.ndarray  # by each of those, before the stretch


class CatchUpBlend:
    """Interleaves sources that begin with lags, and makes those up.

    Positions are cut into stretches that end at 1, 2, 4, 8 and so on, because the weights may
    change again at any moment. The samples of each go to the sources that would lag most at its
    end, which leaves each within 1 of its due, and an `EvenBlend` of those counts adds under 1.7.
    With `quotas`, a stretch also ends at their sum, where each source has given exactly its own.
    """

    def __init__(self, weights: Sequence[int], lags: Sequence[int], quotas: Sequence[int]) -> None:
        self._weights, self._lags = np.array(weights, np.int64), np.array(lags, np.int64)
        self._quotas, self._quotas_end = np.array(quotas, np.int64), sum(quotas)
        self._bounds = sorted({0, self._quotas_end, *_DOUBLINGS})
        self._given = {0: np.zeros_like(self._weights)}  # at each bound, by its number
        self._stretches: dict[int, Stretch] = {}

    def draw(self, positions: np.ndarray) -> Draws:
        return draw_in_parts(self._bounds[:-1], positions, self._draw)

    def counts(self, position: int) -> list[int]:
        number = self._number(position)
        counts = self._given_at(number).copy()
        if into := position - self._bounds[number]:
            stretch = self._stretch(number)
            counts[stretch.sources] += stretch.blend.counts(into)
        return counts.tolist()

    def positions(self, source: int, drawn: np.ndarray) -> np.ndarray:
        found, number = [drawn[:0]], 0
        while len(drawn):
            if inside := int(drawn.searchsorted(self._given_at(number + 1)[source])):
                span, blend, sources, given = self._stretch(number)
                own = int(sources.searchsorted(source))
                found.append(span.start + blend.positions(own, drawn[:inside] - given[own]))
            drawn, number = drawn[inside:], number + 1
        return np.concatenate(found)

    def stretch_at(self, position: int) -> Stretch:
        return self._stretch(self._number(position))

    def _number(self, position: int) -> int:
        return bisect_right(self._bounds, position, hi=len(self._bounds) - 1) - 1

    def _draw(self, number: int, positions: np.ndarray) -> Draws:
        span, blend, sources, given = self._stretch(number)
        source, drawn = blend.draw(positions - span.start)
        return sources.take(source), drawn + given.take(source)

    def _stretch(self, number: int) -> Stretch:
        if number not in self._stretches:
            given = self._given_at(number)
            counts = self._given_at(number + 1) - given
            [sources] = counts.nonzero()
            span, blend = range(*self._bounds[number : number + 2]), counts[sources].tolist()
            self._stretches[number] = Stretch(span, EvenBlend(blend), sources, given[sources])
        return self._stretches[number]

    def _given_at(self, number: int) -> np.ndarray:
        for later in range(len(self._given), number + 1):
            end, counts = self._bounds[later], self._given[later - 1]
            limits = self._quotas if end <= self._quotas_end else np.full_like(counts, end)
            self._given[later] = _native.share_out(self._weights, self._lags, limits, end, counts)
        return self._given[number]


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

    def draw(self, positions: np.ndarray) -> Draws:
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
        """Take a result of `counts` as known, so as not to walk there."""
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


Blend = EvenBlend | CatchUpBlend | GreedyBlend


def lags_after(weights: Sequence[int], lags: Sequence[int], given: Sequence[int]) -> list[int]:
    """The lags once sources with these weights have given so many more samples."""
    whole, due = sum(weights), sum(given) * ONE_SAMPLE
    return [
        lag + due * weight // whole - count * ONE_SAMPLE
        for weight, lag, count in zip(weights, lags, given, strict=True)
    ]


def draw_in_parts(
    starts: Sequence[int], positions: np.ndarray, draw: Callable[[int, np.ndarray], Draws]
) -> Draws:
    """Put together `draw(number, positions)` of the parts that begin at `starts`."""
    if len(starts) == 1:
        return draw(0, positions)
    first, last = (bisect_right(starts, int(at)) - 1 for at in (positions.min(), positions.max()))
    if first == last:
        return draw(first, positions)
    order = positions.argsort(kind="stable")
    source, drawn = np.empty_like(positions), np.empty_like(positions)
    cuts = [0, *positions[order].searchsorted(starts[first + 1 : last + 1]).tolist(), len(order)]
    for number, (low, high) in enumerate(pairwise(cuts), first):
        if len(inside := order[low:high]):
            source[inside], drawn[inside] = draw(number, positions[inside])
    return source, drawn
