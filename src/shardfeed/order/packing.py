"""Best-fit packing of documents into rows. The result is part of the order, so it never changes."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from shardfeed import _native

_PIECES_AT_ONCE = 1 << 16
_MOST_AHEAD = 8  # chunks of that size


class PackedRows(NamedTuple):
    """Some rows, each of which is pieces of documents."""

    sizes: np.ndarray  # of each row, in pieces
    position: np.ndarray  # of each piece's first token, row after row
    stored: np.ndarray  # its length; seq_len + 1 for seq_len tokens of a document that goes on


def group_tokens(seq_len: int) -> int:
    """The size of a packing group. A larger one would pad less, but scatter a row's reads."""
    return max(1 << 20, 64 * seq_len)


def pack(
    documents: Iterable[tuple[np.ndarray, np.ndarray]],
    seq_len: int,
    too_long: str = "split",
    multiple: int = 1,
    most_pieces: int | None = None,
) -> Iterator[PackedRows]:
    """Pack documents that come as chunks of positions and lengths, however they are chunked.

    One that is longer than `seq_len` is "split" into pieces, cut off ("truncate") or left out
    ("skip"). Each piece takes up a multiple of `multiple` columns, and a row holds up to
    `most_pieces`.
    """
    packer = _native.Packer(seq_len, group_tokens(seq_len), multiple, most_pieces or seq_len)
    # Each group takes over pieces from the one before, so only one thread can pack. It does so
    # while this one cuts the next pieces, and the caller stores the last rows.
    with ThreadPoolExecutor(1, "shardfeed-pack") as thread:
        packing: deque[Future[Any]] = deque()
        for positions, lengths in documents:
            counts = -(-lengths // seq_len)
            if too_long != "split":
                counts[counts > 1] = too_long == "truncate"
            for pieces in _cut(positions, lengths, counts, seq_len):
                packing.append(thread.submit(packer.add, *pieces))
                if len(packing) > _MOST_AHEAD:
                    yield PackedRows(*packing.popleft().result())
        yield from (PackedRows(*future.result()) for future in packing)
    yield PackedRows(*packer.finish())


def _cut(
    positions: np.ndarray, lengths: np.ndarray, counts: np.ndarray, seq_len: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The first `counts` pieces of each document. All but a document's last hold `seq_len`."""
    ends, total = np.cumsum(counts), int(counts.sum())
    for first in range(0, total, _PIECES_AT_ONCE):
        piece = np.arange(first, min(first + _PIECES_AT_ONCE, total))
        low, high = np.searchsorted(ends, piece[[0, -1]], "right")
        own = np.diff(np.minimum(ends[low : high + 1], first + len(piece)), prepend=first)
        document = np.arange(low, high + 1).repeat(own)
        taken = (piece - ends[document] + counts[document]) * seq_len
        yield positions[document] + taken, np.minimum(lengths[document] - taken, seq_len + 1)
