"""Builders for the tests of storage."""

from contextlib import closing

import numpy as np

from shardfeed.discovery.patterns import find
from shardfeed.storage.files import Extents
from shardfeed.storage.paths import in_natural_order
from shardfeed.storage.reading import ExtentReader

QUICK_RETRIES = {"max_retries": 3, "backoff": {"init_backoff": 0.005}}


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def files_at(paths, options=None, suffixes=(".bin",)):
    """The files that the paths name. A folder gives its own that have one of `suffixes`."""
    files = []
    for found in find(paths, options):
        names = found.store.listdir(found.path) if found.kind == "folder" else ()
        wanted = in_natural_order(n for n in names if n.endswith(suffixes) and n[0] != ".")
        files += [*found.files, *(found.store.stat(f"{found.path}/{name}") for name in wanted)]
    return list(filter(None, files))


def extents(ranges):
    """From (file, offset, size) triples."""
    return Extents(*np.array(ranges, np.int64).reshape(-1, 3).T.copy())


def shuffled_chunks(sizes, piece=4096, block=1 << 18, blocks=4, per_chunk=32, seed=0):
    """Chunks that read every byte once: blocks in any order, pieces shuffled within a few."""
    random = np.random.default_rng(seed)
    starts = [(file, at) for file, size in enumerate(sizes) for at in range(0, size, block)]
    random.shuffle(starts)
    order = []
    for first in range(0, len(starts), blocks):
        window = [
            (file, at, min(piece, sizes[file] - at))
            for file, start in starts[first : first + blocks]
            for at in range(start, min(start + block, sizes[file]), piece)
        ]
        random.shuffle(window)
        order += window
    return [extents(order[at : at + per_chunk]) for at in range(0, len(order), per_chunk)]


def reading(files, chunks):
    """A reader that gives each chunk with its ranges."""
    return closing(ExtentReader(files, ((chunk, chunk) for chunk in chunks)))


def check_staging(chunk, ranges, contents):
    """Compare each staged range with its file's content."""
    for i, (file, offset, size) in enumerate(zip(*chunk[:3], strict=True)):
        assert ranges.read(i) == contents[file][offset : offset + size]
