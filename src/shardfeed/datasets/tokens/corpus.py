"""A corpus: token shards, their documents, and the ways to view them as samples."""

import copy
from collections.abc import Iterable, Sequence
from functools import cached_property
from hashlib import sha1
from typing import Any, Literal

import numpy as np

from shardfeed._checks import one_of
from shardfeed._errors import ConfigError
from shardfeed.datasets.base import checked_index
from shardfeed.datasets.tokens.columns import columns_of
from shardfeed.datasets.tokens.document_views import PackView, RowView
from shardfeed.datasets.tokens.documents import Documents, read_span
from shardfeed.datasets.tokens.exclusion import checked_numbers
from shardfeed.datasets.tokens.filtering import DocumentSelection, Exclusion, KeptDocuments
from shardfeed.datasets.tokens.shards import Shard, Stream
from shardfeed.datasets.tokens.splitting import split_stream
from shardfeed.datasets.tokens.views import BlockView, TokenView, WindowView


class Corpus:
    """Token shards, as `sf.tokens` opened them. Take a view of it to get samples."""

    def __init__(self, stream: Stream, dtype: np.dtype) -> None:
        self._dtype, self._selection = dtype, DocumentSelection(stream)

    def __repr__(self) -> str:
        return f"<Corpus of {self.num_tokens:,} {self.dtype} tokens in {self._selection}>"

    def __getstate__(self) -> dict[str, Any]:
        return {"_dtype": self._dtype, "_selection": self._selection}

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
        filtered = self._with(self._selection.meeting(Condition(condition)))
        if not filtered.num_tokens and self._stream.paths:
            raise ConfigError(
                f"There is no document in {filtered._selection}: all "
                f"{filtered.left_out['documents']:,} are left out. Loosen the condition."
            )
        return filtered

    def by(self, column: str) -> dict[str, "Corpus"]:
        """One corpus for each value of a column. Read each with `pack` or `rows`.

        Values that differ only in case or in `_` for `-` are one, and a null is "unknown".
        """
        self._stream.require_documents("by()")
        if not self._stream.paths:
            return {}
        if not (columns := columns_of(self._stream.shard(0))):
            raise ConfigError(
                f"by() needs a column, and {self._stream} has none. Prepare the data with keep=."
            )
        groups = self._selection.groups(one_of("column", column, columns))
        return {group.value: self._with(self._selection.meeting(group)) for group in groups}

    def exclude(self, documents: Iterable[int] | str) -> "Corpus":
        """This corpus with some documents hidden: in every view, they become unscored padding.

        Nothing else moves, so the order stays, and a saved state loads into the result.

        Args:
            documents: Their numbers, as `document(i)`, `document_numbers` and `explain` have them;
                or a condition that they meet, as for `where`.
        """
        self._stream.require_documents("exclude()")
        selection = self._selection._replace(exclusions=())
        if isinstance(documents, str):
            from shardfeed.datasets.filters import Condition

            exclusion = Exclusion(selection.meeting(Condition(documents)))
            count = exclusion.among.documents("exclude()").count
        else:
            numbers = checked_numbers(documents, selection, self.num_documents)
            exclusion, count = (
                Exclusion(selection, numbers, sha1(numbers.data).hexdigest()),
                len(numbers),
            )
        exclusions = (*self._selection.exclusions, *[exclusion] * bool(count))
        return self._with(selection._replace(exclusions=exclusions))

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
        return {name: self._with(self._selection._replace(stream=parts[name])) for name in parts}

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
        selection = self._unfiltered("blocks", stored_pad)
        return BlockView(selection, seq_len, align, end_token, segments, drop_tails)

    def rows(
        self,
        seq_len: int,
        *,
        pad_id: int = 0,
        too_long: Literal["truncate", "skip"] | None = None,
        stored_pad: int | Literal[False] | None = None,
    ) -> TokenView:
        """One stored row or document a sample, padded to `seq_len`. A pair takes two rows.

        Under a loader's `token_budget` or `pad_multiple`, a batch is as wide as its longest row.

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
        max_documents: int | None = None,
        share_prompt: bool = False,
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
            max_documents: The most documents in a row; its padding is one more sequence. A pair
                counts as two, unless it shares its prompt.
            share_prompt: For pairs: holds the prompt once, for both answers to attend to.
        """
        return PackView(
            self._selection,
            seq_len,
            pad_id,
            too_long,
            stored_pad,
            document_multiple,
            max_documents,
            share_prompt,
        )

    def _with(self, selection: DocumentSelection) -> "Corpus":
        corpus = copy.copy(self)
        corpus._selection = selection
        return corpus

    def _unfiltered(self, view: str, stored_pad: Literal[False] | None) -> DocumentSelection:
        """The selection, for a view that can leave nothing out."""
        if self._stream.paired:
            raise ConfigError(
                f"{self._stream} holds pairs, which {view}() would cut apart. Use rows() or pack()."
            )
        if self._stream.check_stored_pad(stored_pad, view) is not None:
            raise ConfigError(
                f"{view}() cannot leave out padding. Pass stored_pad={stored_pad} to rows or pack."
            )
        if self._selection.conditions:
            raise ConfigError(
                f"{view}() cuts the shards wherever a sample ends, so it cannot leave out "
                f"documents of {self._selection}. Use pack() or rows()."
            )
        return self._selection

    @property
    def _stream(self) -> Stream:
        return self._selection.stream

    @property
    def _kept(self) -> KeptDocuments | None:
        documents = self._documents if self._selection.conditions else None
        return documents if isinstance(documents, KeptDocuments) else None

    @cached_property
    def _documents(self) -> Documents:
        return self._selection.documents("Counting or reading documents")
