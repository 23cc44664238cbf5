"""The views whose samples are whole documents: one to a row, or many packed into it."""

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
from shardfeed.datasets.tokens.pieces import Pieces, RowRules
from shardfeed.datasets.tokens.shards import Stream, read_tokens
from shardfeed.datasets.tokens.views import BLOCK_TOKENS, TokenView, checked_seq_len
from shardfeed.formats.tokens.runs import offsets
from shardfeed.order.packing import group_tokens, pack
from shardfeed.storage.cache import digest
from shardfeed.storage.indexes import Index, IndexWriter

_READ_AT_ONCE = 1 << 22  # tokens, roughly

# How many packing groups' rows make one block of shuffle="local"; part of that order. A row mixes
# documents from all over its group, and blocks do not start where groups do, so reading a block of
# n groups fetches n + 1 of them. Four keep that overhead at 25%.
_GROUPS_PER_BLOCK = 4


class DocumentView(TokenView):
    """A view in which no piece crosses from one document into the next."""

    _too_long_choices: tuple[str, ...]  # the first is the default for data with no loss mask
    _trims_while_reading = False  # whether the kernel finds stored padding, or a plan has done so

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
        seq_len = checked_seq_len(stream, seq_len)
        if seq_len % (multiple := integer("document_multiple", document_multiple)):
            raise ConfigError(f"document_multiple={multiple} must divide seq_len={seq_len}.")
        self._pad_id = integer("pad_id", pad_id, 0)
        self._stored_pad = stream.check_stored_pad(stored_pad, self._name)
        self._rules = RowRules(
            stream,
            seq_len,
            whole_documents=True,
            closing=IGNORED if stream.bos is None else stream.bos,
            pad_id=self._pad_id,
            stored_pad=self._stored_pad if self._trims_while_reading else None,
            document_multiple=multiple,
        )
        if not (is_chosen := too_long is not None):  # a cut would part an answer from its prompt
            too_long = "skip" if stream.masked else self._too_long_choices[0]
        self._too_long = one_of("value of too_long=", too_long, self._too_long_choices)
        stream.require_documents(f"{self._name}()")
        self._length = self._count_samples()
        if self.dropped_tokens:
            self._check_losses(accepted=is_chosen)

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
    def _count_samples(self) -> int: ...

    def _survey(
        self, title: str, stored_pad: int | None, facts: dict[str, Any]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The positions of the documents that are not empty, and their lengths less `stored_pad`.

        At the end, `facts` gains the losses, and the number of "tokens" that are left.
        """
        tokens = long_tokens = long_ones = 0
        with progress(title, self._documents.num_tokens, "tokens") as advance:
            for positions, stored in self._documents.chunks():
                positions, lengths = positions[stored > 0], stored[stored > 0]
                if stored_pad is not None and len(lengths):
                    parts = _unpadded(self._rules.stream, positions, lengths, stored_pad)
                    lengths = np.concatenate(list(parts))
                tokens += int(lengths.sum())
                if self._too_long != "split":
                    long = lengths[lengths > self.seq_len]
                    long_tokens, long_ones = long_tokens + int(long.sum()), long_ones + len(long)
                yield positions, lengths
                advance(int(stored.sum()))
        dropped = long_tokens - (long_ones * self.seq_len if self._too_long == "truncate" else 0)
        facts.update(tokens=tokens - dropped, dropped_tokens=dropped, dropped_documents=long_ones)

    def _check_losses(self, accepted: bool) -> None:
        what = f"{self._name}({self.seq_len}) of {self._selection}"
        if not self._length:
            other = "" if self._rules.stream.masked else ', or pass too_long="truncate"'
            raise ConfigError(
                f"{what} has no sample: all its documents are too long. Raise seq_len{other}."
            )
        skips = self._too_long == "skip"
        check_loss(
            f"{what} {'skips' if skips else 'truncates'} {self._dropped_documents:,} of "
            f"{self._documents.filled:,} documents as too long, which loses "
            f"{self.dropped_tokens:,} tokens",
            self.dropped_tokens,
            self.dropped_tokens + self._real_tokens(),
            f"Raise seq_len{'' if skips else ', use pack() to keep every token'}, or pass "
            f'too_long="{self._too_long}" to accept the loss.',
            accepted=accepted,
        )

    def _identity(self) -> dict[str, Any]:
        documents, count = self._documents, self._documents.filled
        some = documents.spans(documents.among_filled(np.arange(64) * count // 64))[0].tolist()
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
    _trims_while_reading = True

    def _count_samples(self) -> int:
        return self._documents.filled if self._kept is None else len(self._kept)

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
        """Each sample's place among the documents that are not empty, if any is skipped."""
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

    def _locator(self, samples: np.ndarray) -> Pieces:
        places = samples if self._kept is None else self._kept[samples]
        position, length = self._documents.spans(self._documents.among_filled(places))
        # Whether stored padding is trailing shows only at the document's end.
        trims = self._stored_pad is not None
        stored = length if trims else np.minimum(length, self.seq_len + 1)
        shard, start = self._rules.stream.locate(position)
        return Pieces(
            np.arange(len(samples)), shard, start, np.minimum(length, self.seq_len), stored
        )

    def _real_tokens(self) -> int:
        if self._stored_pad is None:
            return self._documents.num_tokens - self.dropped_tokens
        return int(self._measured(self._stored_pad).facts["tokens"])

    def _measured(self, stored_pad: int | None) -> Index:
        stream = self._rules.stream
        settings = [self.seq_len, self._too_long, stored_pad, stream.eos, self._filter_identity()]
        return stream_index("rows-2", stream, settings, partial(self._measure, stored_pad))

    def _measure(self, stored_pad: int | None, writer: IndexWriter) -> None:
        first = 0
        for _, lengths in self._survey("Measuring rows", stored_pad, writer.facts):
            if self._too_long == "skip":
                writer.append("kept", first + np.flatnonzero(lengths <= self.seq_len))
            first += len(lengths)


class PackView(DocumentView):
    """Whole documents, packed into rows by a plan in the cache.

    The plan's arrays:
        first_piece: of each row, and then the number of pieces.
        position: of each piece's first token.
        stored: each piece's length; seq_len + 1 for seq_len tokens of a document that goes on.
    """

    _name = "pack"
    _too_long_choices = ("split", "truncate", "skip")

    def _count_samples(self) -> int:
        return len(self._plan["first_piece"]) - 1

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

    def _locator(self, samples: np.ndarray) -> Pieces:
        plan = self._plan
        first = plan["first_piece"][samples]
        sizes = plan["first_piece"][samples + 1] - first
        row = np.repeat(np.arange(len(samples)), sizes)
        piece = np.arange(len(row)) + (first - offsets(sizes)[:-1])[row]
        stored = plan["stored"][piece].astype(np.int64)
        shard, start = self._rules.stream.locate(plan["position"][piece])
        return Pieces(row, shard, start, np.minimum(stored, self.seq_len), stored)

    @property
    def _disorder(self) -> int:
        # A piece is packed with its own group or the next, so a search ends within three groups
        # of the right rows, each of which is at least a third full.
        return 9 * (group_tokens(self.seq_len) // self.seq_len + 1)

    @cached_property
    def _plan(self) -> Index:
        stream = self._rules.stream
        own = [self.seq_len, self._settings(), None if self._stored_pad is None else stream.eos]
        series = [*own, [one.text for one in self._selection.conditions]]
        settings = [*own, self._filter_identity()]
        return stream_index("pack-3", stream, settings, self._build_plan, series=series)

    def _build_plan(self, writer: IndexWriter) -> None:
        documents = self._survey("Packing documents", self._stored_pad, writer.facts)
        pieces = 0
        checksums = [0, 0, 0]  # one an array, so that they do not depend on how rows are chunked
        writer.append("first_piece", [0])
        for rows in pack(documents, self.seq_len, self._too_long, self._rules.document_multiple):
            writer.append("first_piece", pieces + np.cumsum(rows.sizes))
            writer.append("position", rows.position)
            writer.append("stored", rows.stored, np.uint32)
            for i, array in enumerate(rows):
                checksums[i] = zlib.crc32(array.astype("<i8", copy=False).data, checksums[i])
            pieces += len(rows.position)
        writer.facts["checksum"] = digest(checksums)  # states hold it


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
