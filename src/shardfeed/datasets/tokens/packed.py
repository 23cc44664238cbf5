"""The view that packs whole documents into rows, from a plan in the cache.

The plan's arrays:
    first_piece: of each row, and then the number of pieces.
    position: of each piece's first token.
    stored: each piece's length; seq_len + 1 for seq_len tokens of a document that goes on.
"""

import zlib
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from shardfeed._checks import integer
from shardfeed._errors import ConfigError
from shardfeed._progress import progress
from shardfeed.datasets.tokens.document_index import stream_index
from shardfeed.datasets.tokens.document_views import DocumentView
from shardfeed.datasets.tokens.filtering import DocumentSelection
from shardfeed.datasets.tokens.pieces import Pieces
from shardfeed.formats.tokens.runs import offsets
from shardfeed.order.packing import group_tokens, pack
from shardfeed.storage.cache import digest
from shardfeed.storage.indexes import Index, IndexWriter

# How many packing groups' rows make one block of shuffle="local"; part of that order. A row mixes
# documents from all over its group, and blocks do not start where groups do, so reading a block of
# n groups fetches n + 1 of them. Four keep that overhead at 25%.
_GROUPS_PER_BLOCK = 4


class PackView(DocumentView):
    """Whole documents, packed into rows."""

    _name = "pack"
    _too_long_choices = ("split", "truncate", "skip")

    def __init__(
        self,
        selection: DocumentSelection,
        seq_len: int,
        pad_id: int,
        too_long: str | None,
        stored_pad: int | None,
        multiple: int,
    ) -> None:
        multiple = integer("document_multiple", multiple)
        if integer("seq_len", seq_len) % multiple:
            raise ConfigError(f"document_multiple={multiple} must divide seq_len={seq_len}.")
        super().__init__(selection, seq_len, pad_id, too_long, stored_pad, multiple)
        self._length = len(self._plan["first_piece"]) - 1
        self._check_losses()

    @property
    def _losses(self) -> dict[str, Any]:
        return self._plan.facts

    @property
    def _block(self) -> int:
        return _GROUPS_PER_BLOCK * group_tokens(self.seq_len) // self.seq_len

    def _real_tokens(self) -> int:
        return int(self._plan.facts["tokens"])

    def _identity(self) -> dict[str, Any]:
        return {**super()._identity(), **self._settings()}

    def _facts(self) -> dict[str, Any]:
        return super()._facts() | {"packing": self._plan.facts["checksum"]}

    def _settings(self) -> dict[str, Any]:
        """Those that differ from the plain way to pack."""
        plain = {"too_long": "split", "stored_pad": None, "document_multiple": 1}
        values = self._too_long, self._stored_pad, self._rules.document_multiple
        own = dict(zip(plain, values, strict=True))
        return {name: value for name, value in own.items() if value != plain[name]}

    def _pieces(self, samples: np.ndarray) -> Pieces:
        plan = self._plan
        first = plan["first_piece"][samples]
        sizes = plan["first_piece"][samples + 1] - first
        row = np.repeat(np.arange(len(samples)), sizes)
        piece = np.arange(len(row)) + (first - offsets(sizes)[:-1])[row]
        stored = plan["stored"][piece].astype(np.int64)
        shard, start = self._rules.stream.locate(plan["position"][piece])
        return Pieces(row, shard, start, np.minimum(stored, self.seq_len), stored)

    def _samples_holding(self, number: int) -> np.ndarray:
        begin, length = self._documents.span(number)
        firsts, position = self._plan["first_piece"], self._plan["position"]
        # A piece is packed with its own group or the next, so rows are nearly in the stream's
        # order: a search ends within three groups of the right ones, each at least a third full.
        reach = 9 * (group_tokens(self.seq_len) // self.seq_len + 1)
        low, high = (
            bisect_left(range(len(self)), edge, key=lambda row: position[firsts[row]])
            for edge in (begin, begin + length)
        )
        firsts = firsts[max(low - reach, 0) : high + reach + 1]
        near = position[firsts[0] : firsts[-1]]
        pieces = firsts[0] + np.flatnonzero((near >= begin) & (near < begin + length))
        return np.unique(np.searchsorted(self._plan["first_piece"], pieces, "right") - 1)

    @cached_property
    def _plan(self) -> Index:
        stream = self._rules.stream
        own = [self.seq_len, self._settings(), None if self._stored_pad is None else stream.eos]
        series = [*own, [one.text for one in self._selection.conditions]]
        settings = [*own, self._filter_identity()]
        return stream_index("pack-3", stream, settings, self._build_plan, series=series)

    def _build_plan(self, writer: IndexWriter) -> None:
        documents, seq_len = self._documents, self.seq_len
        pieces = tokens = placed = long_ones = 0
        checksums = [0, 0, 0]  # one an array, so that they do not depend on how rows are chunked

        def chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            nonlocal tokens, long_ones
            for positions, lengths in self._chunks(self._stored_pad):
                tokens += int(lengths.sum())
                long_ones += int(np.count_nonzero(lengths > seq_len))
                yield positions, lengths
                advance(int(lengths.sum()))

        writer.append("first_piece", [0])
        with progress("Packing documents", documents.num_tokens, "tokens") as advance:
            for rows in pack(chunks(), seq_len, self._too_long, self._rules.document_multiple):
                writer.append("first_piece", pieces + np.cumsum(rows.sizes))
                writer.append("position", rows.position)
                writer.append("stored", rows.stored, np.uint32)
                for i, array in enumerate(rows):
                    checksums[i] = zlib.crc32(array.astype("<i8", copy=False).data, checksums[i])
                pieces += len(rows.position)
                placed += int(np.minimum(rows.stored, seq_len).sum())
        writer.facts.update(tokens=placed, checksum=digest(checksums))  # states hold the checksum
        if dropped := tokens - placed:
            writer.facts.update(dropped_tokens=dropped, dropped_documents=long_ones)
