"""The views whose samples are made of documents, and the simplest of them: one document a row."""

from abc import abstractmethod
from typing import Any

import numpy as np

from shardfeed._checks import LARGEST, integer, optional_integer
from shardfeed._progress import progress
from shardfeed.datasets.batches import IGNORED, BatchOptions, Rows
from shardfeed.datasets.tokens.batcher import TokenBatcher
from shardfeed.datasets.tokens.document_index import stream_index
from shardfeed.datasets.tokens.filtering import DocumentSelection, KeptDocuments
from shardfeed.datasets.tokens.pieces import Locator, Pieces, RowRules
from shardfeed.datasets.tokens.shards import check_storable
from shardfeed.datasets.tokens.views import BLOCK_TOKENS, TokenView, checked_seq_len
from shardfeed.storage.cache import digest
from shardfeed.storage.indexes import IndexWriter


class DocumentView(TokenView):
    """A view in which no piece crosses from one document into the next."""

    def __init__(
        self,
        selection: DocumentSelection,
        seq_len: int,
        pad_id: int,
        stored_pad: int | None = None,
        document_multiple: int = 1,
    ) -> None:
        self._selection, stream = selection, selection.stream
        self._rules = RowRules(
            stream,
            checked_seq_len(stream, seq_len),
            whole_documents=True,
            closing=IGNORED if stream.bos is None else stream.bos,
            pad_id=integer("pad_id", pad_id, 0),
            stored_pad=optional_integer("stored_pad", stored_pad, -LARGEST),
            document_multiple=document_multiple,
        )
        stream.require_documents(f"{self._name}()")

    @abstractmethod
    def _pieces(self, samples: np.ndarray) -> Pieces: ...

    @property
    def _locator(self) -> Locator:
        return self._pieces

    def _real_tokens(self) -> int:
        return self._documents.num_tokens - self.dropped_tokens

    def _identity(self) -> dict[str, Any]:
        count = self._documents.count
        some = self._documents.positions(np.arange(64) * count // 64).tolist()
        own = {"documents": count, "boundaries": digest(some), **self._filter_identity()}
        return {**super()._identity(), **own}

    def _filter_identity(self) -> dict[str, str]:
        """Which documents `where` keeps. Conditions that keep the same ones count as equal."""
        documents = self._documents
        filtered = documents.num_tokens < self._rules.stream.num_tokens
        if isinstance(documents, KeptDocuments) and filtered:
            return {"where": documents.fingerprint}
        return {}


class RowView(DocumentView):
    """One document a sample, cut or padded."""

    _name = "rows"

    def __init__(
        self, selection: DocumentSelection, seq_len: int, pad_id: int, stored_pad: int | None
    ) -> None:
        super().__init__(selection, seq_len, pad_id, stored_pad)
        if stored_pad is not None:
            check_storable("stored_pad", stored_pad, selection.stream)
        self._length = self._documents.count

    @property
    def dropped_tokens(self) -> int:
        """How many stored tokens lie beyond `seq_len` in their row. Stored padding counts too."""
        chunks = self._documents.lengths()
        return sum(int(np.maximum(lengths - self.seq_len, 0).sum()) for lengths in chunks)

    @property
    def _block(self) -> int:
        return max(BLOCK_TOKENS * self._length // self._rules.stream.num_tokens, 1)

    def _pieces(self, samples: np.ndarray) -> Pieces:
        position, length = self._documents.spans(samples)
        # Whether stored padding is trailing shows only at the document's end.
        trims = self._rules.stored_pad is not None
        stored = length if trims else np.minimum(length, self.seq_len + 1)
        shard, start = self._rules.stream.locate(position)
        return Pieces(
            np.arange(len(samples)), shard, start, np.minimum(length, self.seq_len), stored
        )

    def _samples_holding(self, number: int) -> np.ndarray:
        return np.array([number], np.int64)

    def _real_tokens(self) -> int:
        rules = self._rules
        settings = [rules.seq_len, rules.stored_pad, self._filter_identity()]
        return int(
            stream_index("row-tokens-1", rules.stream, settings, self._count).facts["tokens"]
        )

    def _count(self, writer: IndexWriter) -> None:
        if self._rules.stored_pad is None:
            writer.facts["tokens"] = super()._real_tokens()
            return
        # Stored padding shows only in the ids, so every row is read.
        batcher = TokenBatcher({"": (self._rules, self._locator)}, BatchOptions("scored"))
        writer.facts["tokens"] = 0
        with progress("Counting tokens", len(self), "rows") as advance:
            for first in range(0, len(self), batcher.rows_per_plan):
                samples = np.arange(first, min(first + batcher.rows_per_plan, len(self)))
                zeros = np.zeros_like(samples)
                rows = Rows(zeros, samples, zeros.view(np.uint64), zeros, samples, (0, len(zeros)))
                writer.facts["tokens"] += batcher.run(rows).job.used
                advance(len(samples))
