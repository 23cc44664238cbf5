"""Best-fit packing of documents into rows. The result is part of the order, so it never changes.

Each packing group takes over some pieces from the one before, so the groups are fitted one after
another. A guess at those pieces does not help: on ordinary text at 8,192 tokens, a run that starts
without them still differs hundreds of groups later. All else is done for many parts at once.
"""

from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from shardfeed import _native

_PIECES_AT_ONCE = 1 << 19

_Spans = tuple[np.ndarray, np.ndarray]  # positions and lengths


class PackedRows(NamedTuple):
    """Some rows, each of which is pieces of documents."""

    sizes: np.ndarray  # of each row, in pieces
    position: np.ndarray  # of each piece's first token, row after row
    stored: np.ndarray  # its length; seq_len + 1 for seq_len tokens of a document that goes on


def group_tokens(seq_len: int) -> int:
    """The size of a packing group. A larger one would pad less, but scatter a row's reads."""
    return max(1 << 20, 64 * seq_len)


class PackingPart(NamedTuple):
    """Some whole packing groups."""

    rules: _native.PackingRules
    documents: _Spans
    pieces: int  # how many of theirs it has; -1 for all, if they are the stream's last
    waiting: _Spans  # the documents after it that the packer had been given
    carried_in: "Future[_Spans]"
    carried_out: "Future[_Spans]"

    def pack(self) -> PackedRows:
        """It waits for the part before, so that one must have begun, on any thread."""
        try:
            groups = _native.PackingGroups(self.rules, *self.documents, self.pieces)
            self.carried_out.set_result(groups.fit(*self.carried_in.result()))
        except BaseException as error:
            self.carried_out.set_exception(error)
            raise
        return PackedRows(*groups.rows())

    def state(self) -> list[list[int]]:
        """Once it is packed, a JSON value from which a `Packer` goes on."""
        return [array.tolist() for array in (*self.waiting, *self.carried_out.result())]


class Packer:
    """Divides documents into parts. The rows are the same however the documents are chunked.

    A document that is longer than `seq_len` is "split" into pieces, cut off ("truncate") or left
    out ("skip"). Each piece takes up a multiple of `multiple` columns, and a row holds up to
    `most_pieces`.
    """

    def __init__(
        self,
        seq_len: int,
        too_long: str = "split",
        multiple: int = 1,
        most_pieces: int | None = None,
        state: Any = None,
    ) -> None:
        self._longest = seq_len if too_long == "skip" else np.iinfo(np.int64).max
        self._rules = _native.PackingRules(
            seq_len, group_tokens(seq_len), multiple, most_pieces or seq_len, too_long == "split"
        )
        arrays = [np.array(values, np.int64) for values in state or [[]] * 4]
        self._waiting = arrays[0], arrays[1]
        self._carried: Future[_Spans] = Future()
        self._carried.set_result((arrays[2], arrays[3]))

    def add(self, positions: np.ndarray, lengths: np.ndarray, last: bool) -> Iterator[PackingPart]:
        """The parts that these documents complete."""
        if not (kept := (lengths > 0) & (lengths <= self._longest)).all():
            positions, lengths = positions[kept], lengths[kept]
        self._waiting = np.append(self._waiting[0], positions), np.append(self._waiting[1], lengths)
        while True:
            documents = self._waiting
            pieces, document, token = self._rules.group_start(*documents, _PIECES_AT_ONCE)
            if not pieces or (last and pieces < _PIECES_AT_ONCE):
                break
            positions, lengths = (array[document:].copy() for array in documents)
            positions[0] += token  # what is left of a document is cut as a whole one would be
            lengths[0] -= token
            yield self._part(pieces, (positions, lengths))
        if last:
            yield self._part(-1, (positions[:0], lengths[:0]))

    def _part(self, pieces: int, waiting: _Spans) -> PackingPart:
        part = PackingPart(self._rules, self._waiting, pieces, waiting, self._carried, Future())
        self._waiting, self._carried = waiting, part.carried_out
        return part
