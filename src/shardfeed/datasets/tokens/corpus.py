"""A corpus: token shards, their documents, and the ways to view them as samples."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np

from shardfeed._checks import one_of
from shardfeed.datasets.base import checked_index
from shardfeed.datasets.tokens.documents import Documents, documents
from shardfeed.datasets.tokens.packed import PackView
from shardfeed.datasets.tokens.shards import Shard, Stream, read_tokens
from shardfeed.datasets.tokens.splitting import split_stream
from shardfeed.datasets.tokens.views import BlockView, RowView, TokenView, WindowView


class Corpus:
    """Token shards, as `sf.tokens` opened them. Take a view of it to get samples."""

    def __init__(self, stream: Stream, dtype: np.dtype) -> None:
        self._stream = stream
        self._dtype = dtype

    def __repr__(self) -> str:
        return f"<Corpus of {self.num_tokens:,} {self.dtype} tokens in {self._stream}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Corpus, (self._stream, self._dtype)

    @property
    def shards(self) -> tuple[Shard, ...]:
        return self._stream.shards

    @property
    def dtype(self) -> np.dtype:
        """How tokens are stored; if the shards differ, a type that holds them all."""
        return self._dtype

    @property
    def num_tokens(self) -> int:
        return self._stream.num_tokens

    @property
    def num_documents(self) -> int:
        """Empty ones included. The first use builds the index of documents."""
        return self._documents.count + len(self._documents.empty)

    def document(self, index: int) -> np.ndarray:
        """A document's tokens as int64, with its separator if one is stored."""
        index = checked_index(index, self.num_documents)
        empty = self._documents.empty  # the i-th of them is document number empty[i] + i
        before = bisect_left(range(len(empty)), index, key=lambda i: empty[i] + i)
        if before < len(empty) and empty[before] + before == index:
            return np.zeros(0, np.int64)
        edges = self._documents.positions(np.arange(2) + (index - before))
        (shard,), (start,) = (array.tolist() for array in self._stream.locate(edges[:1]))
        end = start + int(edges[1] - edges[0])
        return read_tokens(self.shards[shard], start, end, self._stream.vocab_size)

    def split(
        self, /, *, by: Literal["document", "shard"] = "document", **shares: float
    ) -> dict[str, "Corpus"]:
        """Divide the tokens into contiguous parts, in the order given: `split(train=98, val=2)`.

        Each cut moves to the nearest boundary between documents, where those are known, or with
        `by="shard"` between files. It builds no index.
        """
        by_shard = one_of("value of by=", by, ("document", "shard")) == "shard"
        parts = split_stream(self._stream, shares, by_shard)
        return {name: Corpus(stream, self._dtype) for name, stream in parts.items()}

    def windows(self, seq_len: int) -> TokenView:
        """Consecutive windows of each shard. Every target is the next stored token.

        A shard of `n` tokens gives `(n - 1) // seq_len` samples, and its tail is dropped.
        """
        return WindowView(self._stream, seq_len)

    def blocks(
        self,
        seq_len: int,
        *,
        align: int | None = None,
        end_token: int | None = None,
        segments: Sequence[int] | None = None,
    ) -> TokenView:
        """Self-contained records of `seq_len` tokens. No target comes from the next record.

        Args:
            seq_len: The length of a record.
            align: Must divide `seq_len` and each file's length: the tokens of an audio frame, say.
            end_token: The target at the end of a record or segment; by default -100.
            segments: The columns where scored segments start. Targets before the first are -100,
                and batches gain `segment_targets`, a list of one array a segment.
        """
        return BlockView(self._stream, seq_len, align, end_token, segments)

    def rows(self, seq_len: int, *, pad_id: int = 0, stored_pad: int | None = None) -> TokenView:
        """One stored row or document a sample, cut or padded to `seq_len`.

        A trailing run of `stored_pad` counts as padding, and so becomes `pad_id`.
        """
        return RowView(self._stream, seq_len, pad_id, stored_pad)

    def pack(self, seq_len: int, *, pad_id: int = 0) -> TokenView:
        """Whole documents packed into rows, best-fit, with no token lost.

        Only a document longer than `seq_len` is cut. The first use builds a cached plan.
        """
        return PackView(self._stream, seq_len, pad_id)

    @cached_property
    def _documents(self) -> Documents:
        return documents(self._stream, "Counting or reading documents")
