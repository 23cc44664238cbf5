"""Which sample a source gives next."""

from collections.abc import Mapping
from typing import Literal

import numpy as np

from shardfeed import _native
from shardfeed.order.seeds import key_of, row_seeds

Shuffling = bool | Literal["local"]

# Sorted by this, the lanes fall into 2, 4, 8 ... equal groups by their lowest bits. Any run of
# samples is spread evenly over such groups, so a rank keeps its lanes from step to step.
_LANE_BITS = (_native.LANES - 1).bit_length()
_REVERSED = np.array(
    [int(f"{lane:0{_LANE_BITS}b}"[::-1], 2) for lane in range(_native.LANES)], np.uint8
)


class Shuffle:
    """The orders of some sources. Each hangs on the seed and the source's name alone."""

    def __init__(
        self, seed: int, kind: Shuffling, sizes: Mapping[str, int], blocks: Mapping[str, int]
    ) -> None:
        self.seed = seed
        self.kind = kind
        self.sizes = np.array(list(sizes.values()), np.int64)
        self._blocks = np.array([blocks.get(name, 0) for name in sizes], np.int64)
        self._keys = np.array([key_of(seed, name) for name in sizes], np.uint64)

    def samples(self, source: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        """The sample that each `source` gives when it has given `drawn` already."""
        if not self.kind:
            return np.remainder(drawn, self.sizes[source])
        return _native.shuffled_samples(source, drawn, self.sizes, self._blocks, self._keys)

    def seeds(self, source: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        """The seed of each draw. Without a shuffle, every pass repeats the first one's."""
        return row_seeds(self._keys[source], drawn if self.kind else drawn % self.sizes[source])

    def lanes(self, source: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        """Sort keys that bring together the draws which a local shuffle reads side by side."""
        return _REVERSED[drawn % self.sizes[source] % _native.LANES]

    def permutation(self, size: int, *use: object) -> np.ndarray:
        """`range(size)`, in an order of its own for each `use`, a few JSON values."""
        index, zeros = np.arange(size, dtype=np.int64), np.zeros(size, np.int64)
        if not self.kind or size < 2:
            return index
        key = np.array([key_of(self.seed, use)], np.uint64)
        return _native.shuffled_samples(zeros, index, np.array([size], np.int64), zeros[:1], key)
