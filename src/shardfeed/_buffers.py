"""Memory for batches. Fresh memory costs a page fault each 4 KiB, many times a batch's own work."""

import weakref
from collections.abc import Callable

import numpy as np

Allocate = Callable[[int], np.ndarray]  # a size in bytes -> a uint8 array, 64-byte aligned

_SPARE_BYTES = 1 << 27  # kept beyond what prefetching needs, for callers that hold many batches


class BufferPool:
    """Lends buffers, each of which comes back when the last array or tensor over it dies.

    One thread borrows. Buffers come back on any thread, and run no Python code as they do: a Ctrl-C
    that landed in a weak reference's callback would be ignored.
    """

    def __init__(self, allocate: Allocate, needed: int) -> None:
        self._allocate = allocate
        self._needed = needed
        self._size = 0
        self._free: list[memoryview] = []
        self._lent: dict[int, tuple[weakref.ref, memoryview]] = {}
        self._dead: list[weakref.ref] = []

    def take(self, size: int) -> np.ndarray:
        if size > self._size:  # batches that differ a little in size share buffers
            self._size = size + size // 16
        while self._dead:
            if returned := self._lent.pop(id(self._dead.pop()), None):
                self._free.append(returned[1])
        memory = self._free.pop() if self._free else None
        if memory is None or len(memory) < size:
            memory = self._allocate(self._size).data
            if len(self._lent) > self._needed + _SPARE_BYTES // (self._size + 1):
                del self._lent[next(iter(self._lent))]  # the oldest is freed when it dies
        # An array over a memoryview is the base of all views that are made from it.
        array = np.frombuffer(memory, np.uint8, size)
        watch = weakref.ref(array, self._dead.append)
        self._lent[id(watch)] = watch, memory
        return array

    def release(self) -> None:
        """Keep nothing. What is lent is freed when it dies."""
        self._free.clear()
        self._lent.clear()
        self._dead.clear()


def aligned_bytes(size: int) -> np.ndarray:
    """A fresh uint8 array that starts on a cache line."""
    spare = np.empty(size + 64, np.uint8)
    start = -spare.ctypes.data % 64
    return spare[start : start + size]
