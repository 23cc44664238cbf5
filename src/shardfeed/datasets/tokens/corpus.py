"""A corpus: token shards, their documents, and the ways to view them as samples."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from shardfeed._checks import one_of
from shardfeed._errors import ConfigError
from shardfeed.datasets.base import checked_index
from shardfeed.datasets.tokens.document_views import PackView, RowView
from shardfeed.datasets.tokens.documents import Documents, read_span
from shardfeed.datasets.tokens.filtering import DocumentSelection, KeptDocuments
from shardfeed.datasets.tokens.shards import Shard, Stream
from shardfeed.datasets.tokens.splitting import split_stream
from shardfeed.datasets.tokens.views import BlockView, TokenView, WindowView

if TYPE_CHECKING:
    from shardfeed.datasets.filters import Condition


class Corpus:
    """Token shards, as `sf.tokens` opened them. Take a view of it to get samples."""

    def __init__(
        self, stream: Stream, dtype: np.dtype, conditions: tuple["Condition", ...] = ()
    ) -> None:
        self._stream = stream
        self._dtype = dtype
        self._selection = DocumentSelection(stream, conditions)

    def __repr__(self) -> str:
        return f"<Corpus of {self.num_tokens:,} {self.dtype} tokens in {self._selection}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Corpus, (self._stream, self._dtype, self._selection.conditions)

    @property
    def shards(self) -> tuple[Shard, ...]:
        return self._stream.shards

    @property
    def dtype(self) -> np.dtype:
        """How tokens are stored; if the shards differ, a type that holds them all."""
        return self._dtype

    @property
    def num_tokens(self) -> int:
        """After `where`, this and the documents are those that it keeps."""
        return self._kept.num_tokens if self._kept else self._stream.num_tokens

    @property
    def left_out(self) -> dict[str, int]:
        """How many "documents" and "tokens" of the shards `where` has left out."""
        tokens = self._stream.num_tokens - self.num_tokens
        return {"documents": self._kept.left_out if self._kept else 0, "tokens": tokens}

    @property
    def num_documents(self) -> int:
        """Empty ones included. The first use builds the index of documents."""
        return self._documents.count

    def document(self, index: int) -> np.ndarray:
        """A document's tokens as int64, with its separator if one is stored."""
        position, length = self._documents.span(checked_index(index, self.num_documents))
        return read_span(self._stream, position, length)

    def where(self, condition: str) -> "Corpus":
        """The documents that meet a condition, such as `"length >= 64 and score > 3"`.

        It may name `length`, in tokens, and the columns of the shards' tables. No token is copied,
        and the result is cached. Read it with `pack` or `rows`.
        """
        from shardfeed.datasets.filters import Condition

        self._stream.require_documents("where()")
        conditions = (*self._selection.conditions, Condition(condition))
        filtered = Corpus(self._stream, self._dtype, conditions)
        if not filtered.num_tokens and self._stream.paths:
            raise ConfigError(
                f"There is no document in {filtered._selection}: all "
                f"{filtered.left_out['documents']:,} are left out. Loosen the condition."
            )
        return filtered

    def split(
        self, /, *, by: Literal["document", "shard", "megatron"] = "document", **shares: float
    ) -> dict[str, "Corpus"]:
        """Divide the tokens into contiguous parts, in the order given: `split(train=98, val=2)`.

        The shares count tokens. Each cut moves to the nearest boundary between documents, where
        those are known, or with `by="shard"` between files. With `by="megatron"` the shares count
        one file's sequences, as those of Megatron's --split do.
        """
        unit = one_of("value of by=", by, ("document", "shard", "megatron"))
        parts = split_stream(self._stream, shares, unit, self._kept)
        conditions = self._selection.conditions
        return {name: Corpus(stream, self._dtype, conditions) for name, stream in parts.items()}

    def windows(
        self, seq_len: int, *, drop_tails: bool = False, stored_pad: Literal[False] | None = None
    ) -> TokenView:
        """Consecutive windows of each shard. Every target is the next stored token.

        A shard of `n` tokens gives `(n - 1) // seq_len` samples, and its tail is dropped.

        Args:
            seq_len: The length of a window.
            drop_tails: Accepts that the tails of several shards hold over 10% of the tokens.
            stored_pad: False says that a run of one id at the end of stored rows is to be learnt.
        """
        return WindowView(self._unfiltered("windows", stored_pad), seq_len, drop_tails)

    def blocks(
        self,
        seq_len: int,
        *,
        align: int | None = None,
        end_token: int | None = None,
        segments: Sequence[int] | None = None,
        drop_tails: bool = False,
        stored_pad: Literal[False] | None = None,
    ) -> TokenView:
        """Self-contained records of `seq_len` tokens. No target comes from the next record.

        Args:
            seq_len: The length of a record.
            align: Must divide `seq_len` and each file's length: the tokens of an audio frame, say.
            end_token: The target at the end of a record or segment; by default -100.
            segments: The columns where scored segments start. Targets before the first are -100,
                and batches gain `segment_targets`, a list of one array a segment.
            drop_tails: Accepts that the tails of several shards hold over 10% of the tokens.
            stored_pad: False says that a run of one id at the end of stored rows is to be learnt.
        """
        stream = self._unfiltered("blocks", stored_pad)
        return BlockView(stream, seq_len, align, end_token, segments, drop_tails)

    def rows(
        self,
        seq_len: int,
        *,
        pad_id: int = 0,
        too_long: Literal["truncate", "skip"] | None = None,
        stored_pad: int | Literal[False] | None = None,
    ) -> TokenView:
        """One stored row or document a sample, padded to `seq_len`.

        Args:
            seq_len: The length of a row.
            pad_id: The id that fills what is left of a row.
            too_long: What becomes of a document longer than `seq_len`. By default "skip" if the
                data has a loss mask, else "truncate". It must be given to lose over 10% of tokens.
            stored_pad: The id that pads the stored rows, whose trailing run is then left out. False
                says that such a run is to be learnt.
        """
        return RowView(self._selection, seq_len, pad_id, too_long, stored_pad)

    def pack(
        self,
        seq_len: int,
        *,
        pad_id: int = 0,
        too_long: Literal["split", "truncate", "skip"] | None = None,
        stored_pad: int | Literal[False] | None = None,
        document_multiple: int = 1,
    ) -> TokenView:
        """Whole documents packed into rows, best-fit. The first use builds a cached plan.

        Args:
            seq_len: The length of a row.
            pad_id: The id that fills what is left of a row.
            too_long: What becomes of a document longer than `seq_len`: "split" into pieces,
                "truncate" or "skip". By default "skip" if the data has a loss mask, else "split".
                It must be given to lose over 10% of tokens.
            stored_pad: The id that pads the stored rows, whose trailing run is then left out. False
                says that such a run is to be learnt.
            document_multiple: Pads each document to a multiple of this, which must divide
                `seq_len`, as context parallelism needs.
        """
        return PackView(self._selection, seq_len, pad_id, too_long, stored_pad, document_multiple)

    def _unfiltered(self, view: str, stored_pad: Literal[False] | None) -> Stream:
        """The stream, for a view that can leave nothing out."""
        if self._stream.check_stored_pad(stored_pad, view) is not None:
            raise ConfigError(
                f"{view}() cannot leave out padding. Pass stored_pad={stored_pad} to rows or pack."
            )
        if self._selection.conditions:
            raise ConfigError(
                f"{view}() cuts the shards wherever a sample ends, so it cannot leave out "
                f"documents of {self._selection}. Use pack() or rows()."
            )
        return self._stream

    @property
    def _kept(self) -> KeptDocuments | None:
        documents = self._documents if self._selection.conditions else None
        return documents if isinstance(documents, KeptDocuments) else None

    @cached_property
    def _documents(self) -> Documents:
        return self._selection.documents("Counting or reading documents")
