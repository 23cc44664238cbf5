"""Work on arrays that may be larger than memory, for building indexes."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from shardfeed.storage.index_files import IndexWriter

CHUNK = 1 << 20  # rows that are in memory at a time


def chunks(length: int) -> Iterator[slice]:
    return (slice(start, min(start + CHUNK, length)) for start in range(0, length, CHUNK))


def scratch_array(writer: IndexWriter, name: str, length: int, dtype: DTypeLike) -> np.ndarray:
    """Zeros on disk, to be filled in any order."""
    with open(writer.scratch / name, "wb") as out:
        for chunk in chunks(length + 1):  # written out, so that a full disk is no SIGBUS later
            out.write(np.zeros(chunk.stop - chunk.start, dtype).data)
    return np.asarray(np.memmap(writer.scratch / name, dtype, "r+"))[:length]


def group_by(writer: IndexWriter, labels: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Sort by labels below `count`, stably: label i is at `order[bounds[i] : bounds[i + 1]]`."""
    bounds = np.zeros(count + 1, np.int64)
    for chunk in chunks(len(labels)):
        bounds[1:] += np.cumsum(np.bincount(labels[chunk], minlength=count))
    order = scratch_array(writer, "order", len(labels), np.int64)
    filled = bounds[:-1].copy()
    for chunk in chunks(len(labels)):
        places = np.argsort(labels[chunk], kind="stable")
        sizes = np.bincount(labels[chunk], minlength=count)
        shifts = np.repeat(filled - (np.cumsum(sizes) - sizes), sizes)
        order[np.arange(len(places)) + shifts] = places + chunk.start
        filled += sizes
    return order, bounds
