"""Which sample a source gives next."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from shardfeed import _native
from shardfeed.order.passes import ExtendedOrder, Extension, Lookup, SteadyOrder
from shardfeed.order.seeds import key_of, row_seeds
from shardfeed.order.timeline import Counts

Shuffling = bool | Literal["local"]
Extensions = Mapping[str, Sequence[Extension]]

_TURNS = np.array([*map(_native.lane_in_turn, range(_native.LANES))], np.uint8)


class Shuffle:
    """The orders of some sources. Each depends only on the seed, its name and its extensions.

    A `source` is a place in `sizes`, and `drawn` is how many samples it gave before.
    """

    def __init__(
        self,
        seed: int,
        kind: Shuffling,
        sizes: Mapping[str, int],
        blocks: Mapping[str, int],
        extensions: Extensions | None = None,
    ) -> None:
        self.seed = seed
        self.kind = kind
        self.names = list(sizes)
        self.sizes = np.array(list(sizes.values()), np.int64)
        self.extensions = {name: own for name, own in (extensions or {}).items() if own}
        self._by_name = sizes, blocks
        self._blocks = np.array([blocks.get(name, 0) for name in sizes], np.int64)
        self._keys = np.array([key_of(seed, name) for name in sizes], np.uint64)
        self._extended = {
            source: self._extended_order(source, self.extensions[name])
            for source, name in enumerate(sizes)
            if name in self.extensions
        }

    def extended(self, extensions: Extensions) -> "Shuffle":
        """The same sources, which reached their present sizes by these extensions."""
        return Shuffle(self.seed, self.kind, *self._by_name, extensions)

    def order(self, source: int) -> SteadyOrder | ExtendedOrder:
        return self._extended.get(source) or self._steady_order(source, int(self.sizes[source]))

    def samples(self, source: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        """The sample of each draw."""
        if self.kind:
            samples = _native.shuffled_samples(source, drawn, self.sizes, self._blocks, self._keys)
        else:
            samples = np.remainder(drawn, self.sizes[source])
        return self._with_extended(samples, SteadyOrder.samples, source, drawn)

    def seeds(self, source: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        """The seed of each draw. Without a shuffle, every pass repeats the first one's."""
        return row_seeds(self._keys[source], drawn if self.kind else self.samples(source, drawn))

    def lanes(self, source: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        """Sort keys that bring together the draws which a local shuffle reads side by side."""
        lanes = drawn % self.sizes[source] % _native.LANES
        return _TURNS[self._with_extended(lanes, SteadyOrder.lanes, source, drawn)]

    def shifts(self, counts: Counts) -> np.ndarray | None:
        """What to add to each source's count, from `counts` on, to number whole passes of its size.

        None if a source is not yet past the pass in which it was extended.
        """
        shifts = np.zeros_like(self.sizes)
        for source, order in self._extended.items():
            if counts.get(self.names[source], 0) < order.steady_from:
                return None
            shifts[source] = order.shift
        return shifts

    def may_repeat(self, before: Counts, after: Counts) -> np.ndarray:
        """For each source, whether its draws between two counts are from more than one pass."""
        first = np.array([before.get(name, 0) for name in self.names], np.int64)
        last = np.array([after.get(name, 0) - 1 for name in self.names], np.int64)
        sizes = np.maximum(self.sizes, 1)
        repeats = first // sizes < last // sizes
        for source, order in self._extended.items():
            low, high = (order.pass_number(int(ends[source])) for ends in (first, last))
            repeats[source] = low < high
        return repeats

    def earliest_pass(self, counts: Counts) -> int:
        """The pass of the source that is least far, when the sources have given `counts`."""
        orders = self._orders().items()
        return min((order.pass_number(counts.get(name, 0)) for name, order in orders), default=0)

    def rest_of_pass(self, counts: Counts) -> dict[str, int] | None:
        """What each source has left of the pass that all are in, or None if they are not in one."""
        number, orders = self.earliest_pass(counts), self._orders().items()
        rest = {name: order.pass_end(number) - counts.get(name, 0) for name, order in orders}
        return rest if min(rest.values()) >= 0 < max(rest.values()) else None

    def permutation(self, size: int, *use: object) -> np.ndarray:
        """`range(size)`, in an order of its own for each `use`, a few JSON values."""
        index = np.arange(size, dtype=np.int64)
        if not self.kind or size < 2:
            return index
        return SteadyOrder(size, 0, key_of(self.seed, use)).samples(index)

    def _orders(self) -> dict[str, SteadyOrder | ExtendedOrder]:
        return {name: self.order(i) for i, name in enumerate(self.names) if self.sizes[i]}

    def _steady_order(self, source: int, size: int) -> SteadyOrder:
        key = int(self._keys[source]) if self.kind else None
        return SteadyOrder(size, int(self._blocks[source]), key)

    def _extended_order(self, source: int, extensions: Sequence[Extension]) -> ExtendedOrder:
        sizes = [*(extension.old_size for extension in extensions), int(self.sizes[source])]
        order: SteadyOrder | ExtendedOrder = self._steady_order(source, sizes[0])
        for extension, size in zip(extensions, sizes[1:], strict=True):
            whole, first = self._steady_order(source, size), extension.old_size
            key = key_of(self.seed, ["added", self.names[source], first]) if self.kind else None
            added = SteadyOrder(size - first, whole.block, key, first)
            order = extended = ExtendedOrder(order, extension, added, whole)
        return extended

    def _with_extended(
        self, values: np.ndarray, lookup: Lookup, source: np.ndarray, drawn: np.ndarray
    ) -> np.ndarray:
        """`values`, corrected for the sources that grew during the run."""
        if self._extended:
            for own in self._extended.keys() & set(np.flatnonzero(np.bincount(source)).tolist()):
                rows = source == own
                values[rows] = self._extended[own].look_up(lookup, drawn[rows])
        return values
