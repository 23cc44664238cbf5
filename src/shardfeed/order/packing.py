"""Best-fit packing of documents into rows. The result is part of the order, so it never changes."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from shardfeed import _native

_PIECES_AT_ONCE = 1 << 16


class PackedRows(NamedTuple):
    """Some rows. A position counts tokens through the documents laid end to end."""

    sizes: np.ndarray  # of each row, in pieces
    position: np.ndarray  # of each piece, row after row
    stored: np.ndarray  # its length; seq_len + 1 for seq_len tokens of a document that goes on


def window_tokens(seq_len: int) -> int:
    """How much of the stream is packed together. More would pad less, but scatter a row's reads."""
    return max(1 << 20, 64 * seq_len)


def pack(lengths: Iterable[np.ndarray], seq_len: int) -> Iterator[PackedRows]:
    """Pack documents whose lengths come in chunks. How they are chunked makes no difference."""
    packer = _native.Packer(seq_len, window_tokens(seq_len))
    for chunk in lengths:
        for stored in _cut(chunk, seq_len):
            yield PackedRows(*packer.add(stored))
    yield PackedRows(*packer.finish())


def _cut(lengths: np.ndarray, seq_len: int) -> Iterator[np.ndarray]:
    """The documents' pieces: as many of `seq_len` tokens as each holds, and a rest."""
    counts = -(-lengths // seq_len)
    ends, total = np.cumsum(counts), int(counts.sum())
    for first in range(0, total, _PIECES_AT_ONCE):
        piece = np.arange(first, min(first + _PIECES_AT_ONCE, total))
        document = np.searchsorted(ends, piece, "right")
        taken = (piece - ends[document] + counts[document]) * seq_len
        yield np.minimum(lengths[document] - taken, seq_len + 1)
