"""Memory for batches. Fresh memory costs a page fault each 4 KiB, many times a batch's own work."""

from collections.abc import Callable

import numpy as np

from shardfeed import _native

Allocate = Callable[[int], np.ndarray]  # a size in bytes -> a uint8 array, 64-byte aligned

_HUGE_PAGE = 1 << 21
_SPARE_BYTES = 1 << 27  # kept beyond what prefetching needs, for callers that hold many batches


class BufferPool(_native.BufferLender):
    """Lends buffers, each of which comes back when the last array or tensor over it dies.

    A gather job that is given the pool itself takes the buffer that suits the thread that runs it.
    """

    def __init__(self, allocate: Allocate, needed: int) -> None:
        super().__init__(allocate, needed, _SPARE_BYTES)

    __call__ = _native.BufferLender.take  # so a pool is an `Allocate`


def aligned_bytes(size: int) -> np.ndarray:
    """A fresh uint8 array that starts on a cache line or, if it fills one, a huge page.

    A few large batches in small pages outgrow the TLB. NumPy asks Linux for huge pages from 4 MiB.
    """
    unit = _HUGE_PAGE if size >= _HUGE_PAGE else 64
    spare = np.empty(size + -size % unit + unit, np.uint8)
    start = -spare.ctypes.data % unit
    return spare[start : start + size]
