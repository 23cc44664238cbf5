"""Memory for batches. Fresh memory costs a page fault each 4 KiB, many times a batch's own work."""

from collections.abc import Callable

import numpy as np

from shardfeed import _native

Allocate = Callable[[int], np.ndarray]  # a size in bytes -> a uint8 array, 64-byte aligned

_SPARE_BYTES = 1 << 27  # kept beyond what prefetching needs, for callers that hold many batches


class BufferPool(_native.BufferLender):
    """Lends buffers, each of which comes back when the last array or tensor over it dies."""

    def __init__(self, allocate: Allocate, needed: int) -> None:
        super().__init__(allocate, needed, _SPARE_BYTES)


def aligned_bytes(size: int) -> np.ndarray:
    """A fresh uint8 array that starts on a cache line."""
    spare = np.empty(size + 64, np.uint8)
    start = -spare.ctypes.data % 64
    return spare[start : start + size]
