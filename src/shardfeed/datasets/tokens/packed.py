"""The view that packs whole documents into rows, from a plan in the cache.

The plan's arrays:
    first_piece: of each row, and then the number of pieces.
    position: of each piece's first token.
    stored: each piece's length; seq_len + 1 for seq_len tokens of a document that goes on.
"""

from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from shardfeed._checks import integer, one_of
from shardfeed._errors import ConfigError, warn
from shardfeed._progress import progress
from shardfeed.datasets.tokens.document_index import stream_index
from shardfeed.datasets.tokens.document_views import DocumentView
from shardfeed.datasets.tokens.filtering import DocumentSelection
from shardfeed.datasets.tokens.pieces import Pieces
from shardfeed.formats.tokens.runs import offsets
from shardfeed.order.packing import group_tokens, pack
from shardfeed.storage.indexes import Index, IndexWriter

# How many packing groups' rows make one block of shuffle="local"; part of that order. A row mixes
# documents from all over its group, and blocks do not start where groups do, so reading a block of
# n groups fetches n + 1 of them. Four keep that overhead at 25%.
_GROUPS_PER_BLOCK = 4


class PackView(DocumentView):
    """Whole documents, packed into rows."""

    _name = "pack"

    def __init__(
        self,
        selection: DocumentSelection,
        seq_len: int,
        pad_id: int,
        too_long: str | None,
        multiple: int,
    ) -> None:
        multiple = integer("document_multiple", multiple)
        if integer("seq_len", seq_len) % multiple:
            raise ConfigError(f"document_multiple={multiple} must divide seq_len={seq_len}.")
        if too_long is None:  # the tail of a conversation would be learnt without its prompt
            too_long = "skip" if selection.stream.masked else "split"
        self._too_long = one_of("value of too_long=", too_long, ("split", "truncate", "skip"))
        super().__init__(selection, seq_len, pad_id, document_multiple=multiple)
        self._length = len(self._plan["first_piece"]) - 1
        self._report_losses()

    @property
    def dropped_tokens(self) -> int:
        """How many tokens `too_long` leaves out."""
        return int(self._plan.facts.get("dropped_tokens", 0))

    @property
    def _dropped_documents(self) -> int:
        """How many documents `too_long` skips or truncates."""
        return int(self._plan.facts.get("dropped_documents", 0))

    @property
    def _block(self) -> int:
        return _GROUPS_PER_BLOCK * group_tokens(self.seq_len) // self.seq_len

    def _identity(self) -> dict[str, Any]:
        return {**super()._identity(), **self._settings()}

    def _settings(self) -> dict[str, Any]:
        """Those that differ from the plain way to pack."""
        plain = {"too_long": "split", "document_multiple": 1}
        own = {"too_long": self._too_long, "document_multiple": self._rules.document_multiple}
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
        others = self._settings() | self._filter_identity()
        settings = [self.seq_len, others] if others else self.seq_len
        series = [self.seq_len, self._settings(), [one.text for one in self._selection.conditions]]
        return stream_index("pack-1", self._rules.stream, settings, self._build_plan, series=series)

    def _build_plan(self, writer: IndexWriter) -> None:
        documents, seq_len = self._documents, self.seq_len
        pieces = placed = long_ones = 0

        def chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            nonlocal long_ones
            for positions, lengths in documents.chunks():
                long_ones += int(np.count_nonzero(lengths > seq_len))
                yield positions, lengths
                advance(int(lengths.sum()))

        writer.append("first_piece", [0])
        with progress("Packing documents", documents.num_tokens, "tokens") as advance:
            for rows in pack(chunks(), seq_len, self._too_long, self._rules.document_multiple):
                writer.append("first_piece", pieces + np.cumsum(rows.sizes))
                writer.append("position", rows.position)
                writer.append("stored", rows.stored, np.uint32)
                pieces += len(rows.position)
                placed += int(np.minimum(rows.stored, seq_len).sum())
        if dropped := documents.num_tokens - placed:
            writer.facts.update(dropped_tokens=dropped, dropped_documents=long_ones)

    def _report_losses(self) -> None:
        documents, what = self._documents, f"pack({self.seq_len}) of {self._selection}"
        remedy = (
            'Raise seq_len, or pass too_long="split" to keep every token'
            + (', or "truncate" to keep their beginnings' if self._too_long == "skip" else "")
            + (". A piece after a split has no prompt." if self._rules.stream.masked else ".")
        )
        if not self._length:
            raise ConfigError(f"{what} has no sample: all its documents are too long. {remedy}")
        if self.dropped_tokens * 100 > documents.num_tokens:
            verb = "skips" if self._too_long == "skip" else "truncates"
            warn(
                f"{what} {verb} {self._dropped_documents:,} of {documents.count:,} documents as "
                f"too long, which loses {self.dropped_tokens:,} tokens "
                f"({self.dropped_tokens / documents.num_tokens:.1%}). {remedy}"
            )
