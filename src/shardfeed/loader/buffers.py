"""Memory for batches. Fresh memory costs a page fault each 4 KiB, many times a batch's own work."""

import weakref

import numpy as np

from shardfeed.datasets.base import Allocate

_SPARE_BYTES = 1 << 27  # kept beyond what prefetching needs, for callers that hold many batches


class BufferPool:
    """Lends buffers, each of which comes back when the last array or tensor over it dies.

    One thread borrows. Buffers come back on any thread, with only steps that the GIL makes atomic.
    """

    def __init__(self, allocate: Allocate, needed: int) -> None:
        self._allocate = allocate
        self._needed = needed
        self._size = 0
        self._free: list[memoryview] = []
        self._lent: dict[int, tuple[weakref.ref, memoryview]] = {}

    def take(self, size: int) -> np.ndarray:
        if size > self._size:  # batches that differ a little in size share buffers
            self._size = size + size // 16
        memory = self._free.pop() if self._free else None
        if memory is None or len(memory) < size:
            memory = self._allocate(self._size).data
        # An array over a memoryview is the base of all views that are made from it.
        array = np.frombuffer(memory, np.uint8, size)
        watch = weakref.ref(array, self._give_back)
        self._lent[id(watch)] = watch, memory
        return array

    def release(self) -> None:
        """Keep nothing that is not lent."""
        self._needed = self._size = 0
        self._free.clear()

    def _give_back(self, watch: weakref.ref) -> None:
        _, memory = self._lent.pop(id(watch))
        if self._needed and len(self._free) < self._needed + _SPARE_BYTES // (self._size + 1):
            self._free.append(memory)
