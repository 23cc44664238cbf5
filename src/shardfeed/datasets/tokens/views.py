"""The views of a corpus. They differ only in which pieces of the shards a sample names."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from shardfeed._checks import LARGEST, integer, optional_integer
from shardfeed._errors import ConfigError, DataError, warn
from shardfeed.datasets.base import Dataset, checked_index
from shardfeed.datasets.batches import IGNORED, Batcher, BatchOptions, Rows
from shardfeed.datasets.tokens.batcher import LARGEST_BATCH, TokenBatcher
from shardfeed.datasets.tokens.documents import Documents, documents
from shardfeed.datasets.tokens.pieces import Grid, Locator, Pieces, Recipe
from shardfeed.datasets.tokens.shards import Stream, check_storable
from shardfeed.storage.indexes import digest

_BLOCK_TOKENS = 1 << 19  # part of the order under shuffle="local"


class TokenView(Dataset):
    """A corpus as samples of `seq_len` tokens. `view[i]` holds `input_ids` and `targets`."""

    _name: str
    _recipe: Recipe
    _length: int

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> dict[str, Any]:
        batch = self._own_batcher.read(Rows.single(checked_index(index, self._length)))
        return {key: batch[key][0] for key in ("input_ids", "targets")}

    def __repr__(self) -> str:
        return f"<{self._name}({self.seq_len}) of {self._recipe.stream}: {len(self):,} samples>"

    @property
    def seq_len(self) -> int:
        return self._recipe.seq_len

    @property
    @abstractmethod
    def dropped_tokens(self) -> int:
        """How many of the corpus's tokens are in no sample."""

    @property
    @abstractmethod
    def _locator(self) -> Locator: ...

    def _identity(self) -> dict[str, Any]:
        # Only what decides which tokens a sample holds: pad_id and the like may change at a resume.
        return {"view": self._name, "seq_len": self.seq_len, **self._recipe.stream.identity}

    @property
    def _block(self) -> int:
        return max(_BLOCK_TOKENS // self.seq_len, 1)

    @classmethod
    def _batcher(cls, sources: Mapping[str, Dataset], options: BatchOptions) -> Batcher:
        if options.pad_to is not None or options.pad_multiple is not None:
            raise ConfigError(
                "pad_to and pad_multiple are for speech. A token view's seq_len sets the width."
            )
        views = {}
        for name, source in sources.items():
            if not isinstance(source, TokenView):
                raise ConfigError(
                    f"The source {name!r} is no token view, so it cannot share a batch with one. "
                    "Give it a Loader of its own."
                )
            views[name] = (source._recipe, source._locator)
        return TokenBatcher(views, options.fields)

    @cached_property
    def _own_batcher(self) -> Batcher:
        return self._batcher({"default": self}, BatchOptions())


class _GridView(TokenView):
    def __init__(self, recipe: Recipe, origins: np.ndarray, overlap: int) -> None:
        """Samples follow each shard's origin, and read `overlap` tokens of the next."""
        stream, seq_len = recipe.stream, recipe.seq_len
        counts = np.maximum(stream.starts + stream.lengths - origins - overlap, 0) // seq_len
        self._recipe = recipe
        self._grid = Grid(seq_len, origins, counts, np.full(len(counts), seq_len + overlap))
        self._length = len(self._grid)
        if not self._length:
            raise ConfigError(
                f"{self._name}({seq_len}) of {stream} has no sample: one takes "
                f"{seq_len + overlap:,} tokens of a shard, and the longest has "
                f"{stream.lengths.max():,}. Lower seq_len."
            )
        kept = self._length * seq_len + overlap * int(np.count_nonzero(counts))
        self._dropped = stream.num_tokens - kept
        if self._dropped * 100 > stream.num_tokens:
            warn(
                f"{self._name}({seq_len}) drops {self._dropped:,} tokens of {stream} "
                f"({self._dropped / stream.num_tokens:.1%}): the tail of each shard. "
                "Larger shards or a shorter seq_len lose less, and pack() loses none."
            )

    @property
    def dropped_tokens(self) -> int:
        return self._dropped

    @property
    def _locator(self) -> Locator:
        return self._grid


class WindowView(_GridView):
    _name = "windows"

    def __init__(self, stream: Stream, seq_len: int) -> None:
        recipe = Recipe(stream, checked_seq_len(stream, seq_len), whole_documents=False)
        super().__init__(recipe, stream.starts, overlap=1)


class BlockView(_GridView):
    _name = "blocks"

    def __init__(
        self,
        stream: Stream,
        seq_len: int,
        align: int | None,
        end_token: int | None,
        segments: Sequence[int] | None,
    ) -> None:
        seq_len = checked_seq_len(stream, seq_len)
        if align is not None:
            _check_alignment(stream, seq_len, integer("align", align))
        recipe = Recipe(
            stream,
            seq_len,
            whole_documents=False,
            closing=IGNORED if end_token is None else integer("end_token", end_token, 0),
            segments=() if segments is None else _checked_segments(segments, seq_len),
        )
        # Records keep to their file's grid, also where a split has cut through one.
        super().__init__(recipe, -(-stream.starts // seq_len) * seq_len, overlap=0)


class DocumentView(TokenView):
    """A view in which no piece crosses from one document into the next."""

    def __init__(
        self, stream: Stream, seq_len: int, pad_id: int, stored_pad: int | None = None
    ) -> None:
        self._recipe = Recipe(
            stream,
            checked_seq_len(stream, seq_len),
            whole_documents=True,
            closing=IGNORED if stream.bos is None else stream.bos,
            pad_id=integer("pad_id", pad_id, 0),
            stored_pad=optional_integer("stored_pad", stored_pad, -LARGEST),
        )
        self._num_documents = self._documents.count

    @abstractmethod
    def _pieces(self, samples: np.ndarray) -> Pieces: ...

    @property
    def _locator(self) -> Locator:
        return self._pieces

    def _identity(self) -> dict[str, Any]:
        count = self._num_documents
        some = self._documents.positions(np.arange(64) * count // 64).tolist()
        return {**super()._identity(), "documents": count, "boundaries": digest(some)}

    @cached_property
    def _documents(self) -> Documents:
        return documents(self._recipe.stream, f"{self._name}()")


class RowView(DocumentView):
    _name = "rows"

    def __init__(self, stream: Stream, seq_len: int, pad_id: int, stored_pad: int | None) -> None:
        super().__init__(stream, seq_len, pad_id, stored_pad)
        if stored_pad is not None:
            check_storable("stored_pad", stored_pad, stream.shards)
        self._length = self._num_documents

    @property
    def dropped_tokens(self) -> int:
        """How many stored tokens lie beyond `seq_len` in their row. Stored padding counts too."""
        chunks = self._documents.lengths()
        return sum(int(np.maximum(lengths - self.seq_len, 0).sum()) for lengths in chunks)

    @property
    def _block(self) -> int:
        return max(_BLOCK_TOKENS * self._length // self._recipe.stream.num_tokens, 1)

    def _pieces(self, samples: np.ndarray) -> Pieces:
        position = self._documents.positions(samples)
        length = self._documents.positions(samples + 1) - position
        # Whether stored padding is trailing shows only at the document's end.
        trims = self._recipe.stored_pad is not None
        stored = length if trims else np.minimum(length, self.seq_len + 1)
        shard, start = self._recipe.stream.locate(position)
        return Pieces(
            np.arange(len(samples)), shard, start, np.minimum(length, self.seq_len), stored
        )


def checked_seq_len(stream: Stream, seq_len: int) -> int:
    if not stream.shards:
        raise ConfigError("This part of the corpus is empty. Give it a share above 0 in split().")
    return integer("seq_len", seq_len, 1, LARGEST_BATCH)


def _check_alignment(stream: Stream, seq_len: int, align: int) -> None:
    if seq_len % align:
        raise ConfigError(f"align={align} must divide seq_len={seq_len}.")
    for shard in stream.shards:
        if shard._stored.num_tokens % align:
            raise DataError(
                f"{shard.path} has {shard._stored.num_tokens:,} tokens, which align={align} does "
                "not divide. It is cut short, or align or dtype is wrong."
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
