"""Best-fit packing of documents into rows. The result is part of the order, so it never changes."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from shardfeed import _native

_PIECES_AT_ONCE = 1 << 16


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
) -> Iterator[PackedRows]:
    """Pack documents that come as chunks of positions and lengths, however they are chunked.

    One that is longer than `seq_len` is "split" into pieces, cut off ("truncate") or left out
    ("skip"). Each piece takes up a multiple of `multiple` columns.
    """
    packer = _native.Packer(seq_len, group_tokens(seq_len), multiple)
    for positions, lengths in documents:
        counts = -(-lengths // seq_len)
        if too_long != "split":
            counts[counts > 1] = too_long == "truncate"
        for position, stored in _cut(positions, lengths, counts, seq_len):
            yield PackedRows(*packer.add(position, stored))
    yield PackedRows(*packer.finish())


def _cut(
    positions: np.ndarray, lengths: np.ndarray, counts: np.ndarray, seq_len: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The first `counts` pieces of each document. All but a document's last hold `seq_len`."""
    ends, total = np.cumsum(counts), int(counts.sum())
    for first in range(0, total, _PIECES_AT_ONCE):
        piece = np.arange(first, min(first + _PIECES_AT_ONCE, total))
        document = np.searchsorted(ends, piece, "right")
        taken = (piece - ends[document] + counts[document]) * seq_len
        yield positions[document] + taken, np.minimum(lengths[document] - taken, seq_len + 1)
