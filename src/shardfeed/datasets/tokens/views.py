"""The views of a corpus. They differ only in which pieces of the shards a sample names."""

from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from shardfeed._checks import flag, integer
from shardfeed._errors import ConfigError, DataError
from shardfeed.datasets.agreement import check_tokenizers
from shardfeed.datasets.base import Dataset, checked_index
from shardfeed.datasets.batches import IGNORED, Batcher, BatchOptions, Rows
from shardfeed.datasets.losses import check_loss
from shardfeed.datasets.tokens.batcher import TokenBatcher
from shardfeed.datasets.tokens.documents import Documents
from shardfeed.datasets.tokens.fields import LARGEST_BATCH
from shardfeed.datasets.tokens.filtering import DocumentSelection
from shardfeed.datasets.tokens.maps import MappedTokenBatcher
from shardfeed.datasets.tokens.pieces import Grid, Locator, RowRules
from shardfeed.datasets.tokens.shards import Stream
from shardfeed.formats.fingerprints import RecordedTokenizer

BLOCK_TOKENS = 1 << 19  # part of the order under shuffle="local"


class TokenView(Dataset):
    """A corpus as samples of `seq_len` tokens.

    `view[i]` holds `input_ids` and `targets`, and any keys that the view's maps add.
    """

    _name: str
    _rules: RowRules
    _locator: Locator
    _length: int

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._item(Rows.single(checked_index(index, self._length)))

    def _item(self, row: Rows) -> dict[str, Any]:
        """The sample of one row, with that row's seed."""
        batch = self._own_batcher.read(row)
        batch.pop("segment_targets", None)
        rows = self._rows_per_sample
        return {key: one if len(one) == rows > 1 else one[0] for key, one in batch.items()}

    def __repr__(self) -> str:
        return f"<{self._name}({self.seq_len}) of {self._rules.selection}: {len(self):,} samples>"

    @property
    def seq_len(self) -> int:
        return self._rules.seq_len

    @property
    @abstractmethod
    def dropped_tokens(self) -> int:
        """How many of the corpus's tokens are in no sample."""

    @abstractmethod
    def _real_tokens(self) -> int:
        """How many tokens the samples hold, padding aside."""

    @property
    def _disorder(self) -> int:
        """How many samples away from its place in the stream's order a token may lie."""
        return 1

    def _samples_of(self, document: int) -> np.ndarray:
        """The samples whose `input_ids` hold any token of `corpus.document(document)`, in order."""
        stream, (begin, length) = self._rules.stream, self._documents.span(document)
        origins = stream.edges[:-1] - stream.starts  # of the files, as positions

        def position_of(sample: int) -> int:
            pieces = self._locator(np.array([sample]))
            return int(origins[pieces.shard[0]] + pieces.start[0])

        ends = begin, begin + length
        low, high = (bisect_left(range(len(self)), end, key=position_of) for end in ends)
        near = np.arange(max(low - self._disorder, 0), min(high + self._disorder, len(self)))
        pieces = self._locator(near)
        starts = origins[pieces.shard] + pieces.start
        overlaps = np.maximum(starts, begin) < np.minimum(starts + pieces.placed, begin + length)
        return np.unique(near[pieces.row[overlaps]])

    def _amount(self, unit: str) -> float | None:
        return self._real_tokens() if unit == "tokens" else None

    def _identity(self) -> dict[str, Any]:
        # Only what decides which tokens a sample holds: pad_id and the like may change at a resume.
        return {"view": self._name, "seq_len": self.seq_len, **self._rules.stream.identity}

    def _facts(self) -> dict[str, Any]:
        return self._rules.stream.facts

    @property
    def _tokenizer(self) -> RecordedTokenizer | None:
        return self._rules.stream.tokenizer

    @property
    def _block(self) -> int:
        return max(BLOCK_TOKENS // self.seq_len, 1)

    @classmethod
    def _batcher(cls, sources: Mapping[str, Dataset], options: BatchOptions) -> Batcher:
        views = {}
        for name, source in sources.items():
            if not isinstance(source, TokenView):
                raise ConfigError(
                    f"The source {name!r} is no token view, so it cannot share a batch with one. "
                    "Give it a Loader of its own."
                )
            if options.fold_to is not None:
                _check_fold(name, source, options.fold_to)
            views[name] = source
        check_tokenizers(sources)
        if any(source._maps for source in sources.values()):
            return MappedTokenBatcher(views, options)
        return TokenBatcher(views, options)

    @cached_property
    def _own_batcher(self) -> Batcher:
        return self._batcher({"default": self}, BatchOptions())

    @cached_property
    def _documents(self) -> Documents:
        return self._rules.selection.documents(f"Finding the documents of {self._name}()")


class _GridView(TokenView):
    """A view whose samples lie at even steps through each shard."""

    def __init__(
        self, rules: RowRules, origins: np.ndarray, overlap: int, drop_tails: bool
    ) -> None:
        """Samples follow each shard's origin, and read `overlap` tokens of the next."""
        stream, seq_len = rules.stream, rules.seq_len
        counts = np.maximum(stream.starts + stream.lengths - origins - overlap, 0) // seq_len
        self._rules = rules
        self._locator = Grid(seq_len, origins, counts, np.full(len(counts), seq_len + overlap))
        self._length = int(counts.sum())
        if not self._length:
            raise ConfigError(
                f"{self._name}({seq_len}) of {stream} has no sample: one takes "
                f"{seq_len + overlap:,} tokens of a shard, and the longest has "
                f"{stream.lengths.max():,}. Lower seq_len."
            )
        tails = stream.lengths - counts * seq_len - overlap * (counts > 0)
        self._dropped = int(tails.sum())
        check_loss(
            f"{self._name}({seq_len}) drops {self._dropped:,} tokens of {stream}, as the tail of "
            "each shard fills no sample",
            self._dropped,
            stream.num_tokens,
            "Pass drop_tails=True to accept that. A shorter seq_len loses less, and pack() none.",
            accepted=flag("drop_tails", drop_tails) or int(np.count_nonzero(tails)) < 2,
        )

    @property
    def dropped_tokens(self) -> int:
        return self._dropped

    def _real_tokens(self) -> int:
        return self._length * self.seq_len


class WindowView(_GridView):
    """Consecutive windows of each shard."""

    _name = "windows"

    def __init__(self, selection: DocumentSelection, seq_len: int, drop_tails: bool) -> None:
        stream = selection.stream
        rules = RowRules(selection, checked_seq_len(stream, seq_len), whole_documents=False)
        super().__init__(rules, stream.starts, overlap=1, drop_tails=drop_tails)


class BlockView(_GridView):
    """Records of a fixed length, none of which takes a target from the next."""

    _name = "blocks"

    def __init__(
        self,
        selection: DocumentSelection,
        seq_len: int,
        align: int | None,
        end_token: int | None,
        segments: Sequence[int] | None,
        drop_tails: bool,
    ) -> None:
        stream = selection.stream
        seq_len = checked_seq_len(stream, seq_len)
        if align is not None:
            _check_alignment(stream, seq_len, integer("align", align))
        rules = RowRules(
            selection,
            seq_len,
            whole_documents=False,
            closing=IGNORED if end_token is None else integer("end_token", end_token, 0),
            segments=() if segments is None else _checked_segments(segments, seq_len),
        )
        # Records keep to their file's grid, also where a split has cut through one.
        origins = -(-stream.starts // seq_len) * seq_len
        super().__init__(rules, origins, overlap=0, drop_tails=drop_tails)


def checked_seq_len(stream: Stream, seq_len: int) -> int:
    if not stream.paths:
        raise ConfigError("This part of the corpus is empty. Give it a share above 0 in split().")
    return integer("seq_len", seq_len, 1, LARGEST_BATCH)


def _check_fold(name: str, view: TokenView, fold_to: int) -> None:
    if not isinstance(view, WindowView):
        raise ConfigError(
            f"fold_to cuts only windows, and the source {name!r} is {view._name}({view.seq_len}), "
            "whose documents or records would be cut apart. Use windows(), or leave fold_to out."
        )
    if view._rules.stream.masked:
        raise ConfigError(
            f"fold_to cannot cut the source {name!r}: it has a loss mask, and answers would be "
            "parted from their prompts. Leave fold_to out."
        )
    if view.seq_len % integer("fold_to", fold_to):
        raise ConfigError(
            f"fold_to={fold_to} must divide seq_len, which is {view.seq_len} in {name!r}."
        )


def _check_alignment(stream: Stream, seq_len: int, align: int) -> None:
    if seq_len % align:
        raise ConfigError(f"align={align} must divide seq_len={seq_len}.")
    lengths = stream.records["num_tokens"]
    for shard in np.flatnonzero(lengths % align):
        raise DataError(
            f"{stream.paths[shard]} has {lengths[shard]:,} tokens, which align={align} does not "
            "divide. It is cut short, or align or dtype is wrong."
        )


def _checked_segments(segments: Sequence[int], seq_len: int) -> tuple[int, ...]:
    listed = segments if isinstance(segments, Iterable) else ()
    starts = tuple(integer("A segment's start", start, 0, seq_len - 1) for start in listed)
    if not starts or any(first >= second for first, second in pairwise(starts)):
        raise ConfigError(
            f"segments must be the rising columns where segments start, such as (1024, 2048), "
            f"not {segments!r}."
        )
    return starts
