"""The view that packs whole documents into rows, from a plan in the cache."""

from functools import cached_property

import numpy as np

from shardfeed._progress import progress
from shardfeed.datasets.tokens.documents import stream_index
from shardfeed.datasets.tokens.pieces import Pieces
from shardfeed.datasets.tokens.shards import Stream, offsets
from shardfeed.datasets.tokens.views import DocumentView
from shardfeed.order.packing import pack, window_tokens
from shardfeed.storage.indexes import Index, IndexWriter

# Part of the order under shuffle="local". The rows at a block's ends draw on windows that it only
# partly covers: fetching a block whole takes twice its bytes with one window, 1.25 times with four.
_WINDOWS_PER_BLOCK = 4


class PackView(DocumentView):
    _name = "pack"

    def __init__(self, stream: Stream, seq_len: int, pad_id: int) -> None:
        super().__init__(stream, seq_len, pad_id)
        self._length = len(self._plan["first_piece"]) - 1

    @property
    def dropped_tokens(self) -> int:
        return 0

    @property
    def _block(self) -> int:
        return _WINDOWS_PER_BLOCK * window_tokens(self.seq_len) // self.seq_len

    def _pieces(self, samples: np.ndarray) -> Pieces:
        plan = self._plan
        first = plan["first_piece"][samples]
        sizes = plan["first_piece"][samples + 1] - first
        row = np.repeat(np.arange(len(samples)), sizes)
        piece = np.arange(len(row)) + (first - offsets(sizes)[:-1])[row]
        stored = plan["stored"][piece].astype(np.int64)
        shard, start = self._recipe.stream.locate(plan["position"][piece])
        return Pieces(row, shard, start, np.minimum(stored, self.seq_len), stored)

    @cached_property
    def _plan(self) -> Index:
        return stream_index("pack-1", self._recipe.stream, self.seq_len, self._build_plan)

    def _build_plan(self, writer: IndexWriter) -> None:
        documents, pieces = self._documents, 0
        writer.append("first_piece", [0])
        with progress("Packing documents", self._recipe.stream.num_tokens, "tokens") as advance:
            for rows in pack(documents.lengths(), self.seq_len):
                writer.append("first_piece", pieces + np.cumsum(rows.sizes))
                writer.append("position", rows.position)
                writer.append("stored", rows.stored, np.uint32)
                pieces += len(rows.position)
                advance(int(np.minimum(rows.stored, self.seq_len).sum()))
