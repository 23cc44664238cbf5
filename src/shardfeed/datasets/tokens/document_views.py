"""The views whose samples are made of documents, and the simplest of them: one document a row."""

import zlib
from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

from shardfeed._checks import integer, one_of
from shardfeed._errors import ConfigError
from shardfeed._progress import progress
from shardfeed.datasets.batches import IGNORED, groups_of
from shardfeed.datasets.losses import check_loss
from shardfeed.datasets.tokens.document_index import stream_index
from shardfeed.datasets.tokens.filtering import DocumentSelection, KeptDocuments
from shardfeed.datasets.tokens.pieces import Locator, Pieces, RowRules
from shardfeed.datasets.tokens.shards import Stream, read_tokens
from shardfeed.datasets.tokens.views import BLOCK_TOKENS, TokenView, checked_seq_len
from shardfeed.storage.cache import digest
from shardfeed.storage.indexes import Index, IndexWriter

_READ_AT_ONCE = 1 << 22  # tokens, roughly


class DocumentView(TokenView):
    """A view in which no piece crosses from one document into the next."""

    _too_long_choices: tuple[str, ...]  # the first is the default for data with no loss mask

    def __init__(
        self,
        selection: DocumentSelection,
        seq_len: int,
        pad_id: int,
        too_long: str | None,
        stored_pad: int | None,
        document_multiple: int = 1,
    ) -> None:
        self._selection, stream = selection, selection.stream
        self._rules = RowRules(
            stream,
            checked_seq_len(stream, seq_len),
            whole_documents=True,
            closing=IGNORED if stream.bos is None else stream.bos,
            pad_id=integer("pad_id", pad_id, 0),
            document_multiple=document_multiple,
        )
        self._stored_pad = stream.check_stored_pad(stored_pad, self._name)
        self._accepts_loss = too_long is not None
        if too_long is None:  # a cut would part a conversation's answer from its prompt
            too_long = "skip" if stream.masked else self._too_long_choices[0]
        self._too_long = one_of("value of too_long=", too_long, self._too_long_choices)
        stream.require_documents(f"{self._name}()")

    @property
    def dropped_tokens(self) -> int:
        """How many tokens `too_long` leaves out."""
        return int(self._losses.get("dropped_tokens", 0))

    @property
    def _dropped_documents(self) -> int:
        """How many documents `too_long` skips or truncates."""
        return int(self._losses.get("dropped_documents", 0))

    @property
    @abstractmethod
    def _losses(self) -> dict[str, Any]:
        """The two counts above, by name. Both may be missing if they are 0."""

    @abstractmethod
    def _pieces(self, samples: np.ndarray) -> Pieces: ...

    @property
    def _pad_id(self) -> int:
        return self._rules.pad_id

    @property
    def _locator(self) -> Locator:
        return self._pieces

    def _chunks(self, stored_pad: int | None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The documents' positions, and their lengths without a trailing run of `stored_pad`."""
        for positions, lengths in self._documents.chunks():
            if stored_pad is not None:
                parts = _unpadded(self._rules.stream, positions, lengths, stored_pad)
                lengths = np.concatenate(list(parts))
            yield positions, lengths

    def _check_losses(self) -> None:
        if not self.dropped_tokens:
            return
        what = f"{self._name}({self.seq_len}) of {self._selection}"
        if not self._length:
            other = "" if self._rules.stream.masked else ', or pass too_long="truncate"'
            raise ConfigError(
                f"{what} has no sample: all its documents are too long. Raise seq_len{other}."
            )
        skips = self._too_long == "skip"
        check_loss(
            f"{what} {'skips' if skips else 'truncates'} {self._dropped_documents:,} of "
            f"{self._documents.count:,} documents as too long, which loses "
            f"{self.dropped_tokens:,} tokens",
            self.dropped_tokens,
            self.dropped_tokens + self._real_tokens(),
            f"Raise seq_len{'' if skips else ', use pack() to keep every token'}, or pass "
            f'too_long="{self._too_long}" to accept the loss.',
            accepted=self._accepts_loss,
        )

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
    """One document a sample."""

    _name = "rows"
    _too_long_choices = ("truncate", "skip")

    def __init__(
        self,
        selection: DocumentSelection,
        seq_len: int,
        pad_id: int,
        too_long: str | None,
        stored_pad: int | None,
    ) -> None:
        super().__init__(selection, seq_len, pad_id, too_long, stored_pad)
        self._rules = self._rules._replace(stored_pad=self._stored_pad)  # the kernel trims rows
        self._length = self._documents.count if self._kept is None else len(self._kept)
        self._check_losses()

    @cached_property
    def _losses(self) -> dict[str, Any]:
        # Stored padding shows only in the ids, which are read only if some row may be too long.
        lengths = self._rules.stream.records["row_length"]
        if lengths.all() and lengths.max() <= self.seq_len:
            return {}
        if not self._measured(None).facts["dropped_tokens"]:
            return {}
        return self._measured(self._stored_pad).facts

    @cached_property
    def _kept(self) -> np.ndarray | None:
        """Each sample's document, if any is skipped."""
        skips = self._too_long == "skip" and self.dropped_tokens
        return self._measured(self._stored_pad)["kept"] if skips else None

    @property
    def _block(self) -> int:
        return max(BLOCK_TOKENS * self._length // self._rules.stream.num_tokens, 1)

    def _identity(self) -> dict[str, Any]:
        return super()._identity() | ({} if self._kept is None else {"too_long": "skip"})

    def _facts(self) -> dict[str, Any]:
        kept = None if self._kept is None else zlib.crc32(self._kept.data)
        return super()._facts() | {"stored_pad": self._stored_pad, "packing": kept}

    def _pieces(self, samples: np.ndarray) -> Pieces:
        numbers = samples if self._kept is None else self._kept[samples]
        position, length = self._documents.spans(numbers)
        # Whether stored padding is trailing shows only at the document's end.
        trims = self._stored_pad is not None
        stored = length if trims else np.minimum(length, self.seq_len + 1)
        shard, start = self._rules.stream.locate(position)
        return Pieces(
            np.arange(len(samples)), shard, start, np.minimum(length, self.seq_len), stored
        )

    def _samples_holding(self, number: int) -> np.ndarray:
        if self._kept is None:
            return np.array([number], np.int64)
        return np.arange(*np.searchsorted(self._kept, [number, number + 1]))

    def _real_tokens(self) -> int:
        if self._stored_pad is None:
            return self._documents.num_tokens - self.dropped_tokens
        return int(self._measured(self._stored_pad).facts["tokens"]) - self.dropped_tokens

    def _measured(self, stored_pad: int | None) -> Index:
        stream = self._rules.stream
        settings = [self.seq_len, self._too_long, stored_pad, stream.eos, self._filter_identity()]
        return stream_index("rows-1", stream, settings, partial(self._measure, stored_pad))

    def _measure(self, stored_pad: int | None, writer: IndexWriter) -> None:
        skips = self._too_long == "skip"
        first = tokens = dropped = long_ones = 0
        with progress("Measuring rows", self._documents.count, "rows") as advance:
            for _, lengths in self._chunks(stored_pad):
                long = lengths > self.seq_len
                if skips:
                    writer.append("kept", first + np.flatnonzero(~long))
                tokens += int(lengths.sum())
                dropped += int((lengths[long] - (0 if skips else self.seq_len)).sum())
                first, long_ones = first + len(lengths), long_ones + int(long.sum())
                advance(len(lengths))
        writer.facts.update(tokens=tokens, dropped_tokens=dropped, dropped_documents=long_ones)


def _unpadded(
    stream: Stream, positions: np.ndarray, lengths: np.ndarray, pad: int
) -> Iterator[np.ndarray]:
    """The lengths of these documents without their trailing runs of `pad`, a few at a time.

    If `pad` is also the end token, the first of a run stays: a model learns from it to stop.
    """
    shards, starts = stream.locate(positions)
    for _, some in groups_of(shards + positions // _READ_AT_ONCE):
        begins, ends = starts[some], starts[some] + lengths[some]
        ids = read_tokens(stream.shard(int(shards[some[0]])), int(begins[0]), int(ends[-1]))
        real_ends = np.append(0, begins[0] + 1 + np.flatnonzero(ids != pad))
        own_ends = np.maximum(real_ends[np.searchsorted(real_ends, ends, "right") - 1], begins)
        yield np.minimum(own_ends + (pad == stream.eos), ends) - begins
