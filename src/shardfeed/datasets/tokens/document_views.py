"""The views whose samples are whole documents: one to a row, or many packed into it."""

import zlib
from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from shardfeed._checks import flag, integer, one_of, optional_integer
from shardfeed._errors import ConfigError
from shardfeed._progress import progress
from shardfeed._workers import run_parts
from shardfeed.datasets.base import RaggedDataset
from shardfeed.datasets.batches import IGNORED, groups_of
from shardfeed.datasets.losses import check_loss
from shardfeed.datasets.tokens.document_index import stream_index
from shardfeed.datasets.tokens.filtering import DocumentSelection, KeptDocuments
from shardfeed.datasets.tokens.migration import old_plan
from shardfeed.datasets.tokens.pairs import PairLayout
from shardfeed.datasets.tokens.pieces import Pieces, RowRules
from shardfeed.datasets.tokens.shards import Stream, read_tokens
from shardfeed.datasets.tokens.views import BLOCK_TOKENS, TokenView, checked_seq_len
from shardfeed.formats.tokens.runs import offsets
from shardfeed.order.packing import PackedRows, Packer, PackingPart, group_tokens
from shardfeed.storage.cache import digest
from shardfeed.storage.indexes import Index, IndexWriter

_READ_AT_ONCE = 1 << 22  # tokens, roughly
_PIECES_AT_ONCE = 1 << 20
_DOCUMENTS_AT_ONCE = 1 << 18
_SAMPLED = 4096  # documents, to estimate a plan's size
_PACKING_THREADS = 8  # more would only wait for the one that is fitting, and hold memory

# How many packing groups' rows make one block of shuffle="local"; part of that order. A row mixes
# documents from all over its group, and blocks do not start where groups do, so reading a block of
# n groups fetches n + 1 of them. Four keep that overhead at 25%.
_GROUPS_PER_BLOCK = 4


class _FilledDocuments(NamedTuple):
    """Some documents that are not empty."""

    positions: np.ndarray
    columns: np.ndarray  # that each needs
    end: int  # how many have been surveyed, with these
    facts: dict[str, int]  # of all those: the losses, and the number of "tokens" that are left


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
        **rules: Any,
    ) -> None:
        """`rules` are those of `RowRules` that only one kind of view has."""
        stream = selection.stream
        seq_len = checked_seq_len(stream, seq_len)
        self._pad_id = integer("pad_id", pad_id, 0)
        if stream.paired and stored_pad is not None and stored_pad is not False:
            raise ConfigError(f"{stream} holds pairs, which have no stored_pad. Leave it out.")
        self._stored_pad = (
            None if stream.paired else stream.check_stored_pad(stored_pad, self._name)
        )
        self._rules = RowRules(
            selection,
            seq_len,
            whole_documents=True,
            closing=IGNORED if stream.bos is None or stream.paired else stream.bos,
            pad_id=self._pad_id,
            stored_pad=self._stored_pad if rules.get("unpacked") else None,  # else a plan trims
            **rules,
        )
        if seq_len % (multiple := self._rules.document_multiple):
            raise ConfigError(f"document_multiple={multiple} must divide seq_len={seq_len}.")
        if not (is_chosen := too_long is not None):  # a cut would part an answer from its prompt
            too_long = "skip" if stream.masked or stream.paired else self._too_long_choices[0]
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

    @cached_property
    def _pairs(self) -> PairLayout | None:
        return PairLayout(self._rules, self._documents) if self._rules.paired else None

    def _survey(
        self, stored_pad: int | None, first: int = 0, facts: dict[str, int] | None = None
    ) -> Iterator[_FilledDocuments]:
        """At least one chunk, from `first` on. `facts` are those of the documents before."""
        documents, rules, filled = self._documents, self._rules, self._documents.filled
        facts = facts or {"tokens": 0, "dropped_tokens": 0, "dropped_documents": 0}
        firsts = range(first, max(filled, first + 1), _DOCUMENTS_AT_ONCE)
        spans = (documents.filled_spans(one, min(one + firsts.step, filled)) for one in firsts)
        if stored_pad is not None:
            parts = run_parts(partial(_unpadded, rules.stream, stored_pad), spans)
            spans = ((positions, lengths) for (positions, _), lengths in parts)
        for begin, (positions, needed) in zip(firsts, spans, strict=True):
            end, sequences = begin + len(needed), needed[:, None]
            if self._pairs:
                sequences = self._pairs.lengths(documents.among_filled(np.arange(begin, end)))
                packed = (-(-sequences // rules.document_multiple) * rules.document_multiple).sum(1)
                needed = sequences.max(1) if rules.unpacked else packed
            long = sequences[:0] if self._too_long == "split" else sequences[needed > self.seq_len]
            kept = self.seq_len if self._too_long == "truncate" else 0
            dropped = int(np.maximum(long - kept, 0).sum())
            facts = {
                "tokens": facts["tokens"] + int(sequences.sum()) - dropped,
                "dropped_tokens": facts["dropped_tokens"] + dropped,
                "dropped_documents": facts["dropped_documents"] + len(long),
            }
            yield _FilledDocuments(positions, needed, end, facts)

    def _index(self, kind: str, settings: list[Any], build: Callable[[IndexWriter], None]) -> Index:
        """A cached index that depends on the view's documents and on `settings`."""
        stream, texts = self._rules.stream, self._rules.selection.texts
        settings = [self.seq_len, *settings, stream.paired]
        key, series = [settings, self._filter_identity()], [settings, texts]
        return stream_index(kind, stream, key, build, series, reads_columns=stream.paired)

    def _check_losses(self, accepted: bool) -> None:
        what = f"{self._name}({self.seq_len}) of {self._rules.selection}"
        if not self._length:
            other = (
                "" if self._rules.stream.masked or self._pairs else ', or pass too_long="truncate"'
            )
            raise ConfigError(
                f"{what} has no sample: all its documents are too long. Raise seq_len{other}."
            )
        skips = self._too_long == "skip"
        packing = "" if skips or self._pairs else ", use pack() to keep every token"
        check_loss(
            f"{what} {'skips' if skips else 'truncates'} {self._dropped_documents:,} of "
            f"{self._documents.filled:,} documents as too long, which loses "
            f"{self.dropped_tokens:,} tokens",
            self.dropped_tokens,
            self.dropped_tokens + self._real_tokens(),
            f'Raise seq_len{packing}, or pass too_long="{self._too_long}" to accept the loss.',
            accepted=accepted,
        )

    def _identity(self) -> dict[str, Any]:
        documents, count = self._documents, self._documents.filled
        numbers = documents.among_filled(np.arange(64) * count // 64)
        some = documents.spans(numbers)[0].tolist()
        own = {"documents": count, "boundaries": digest(some), **self._filter_identity()}
        if self._pairs:
            own["pairs"] = digest(self._pairs.lengths(numbers).tolist())
        return {**super()._identity(), **own}

    def _filter_identity(self) -> dict[str, str]:
        """Which documents `where` keeps. Conditions that keep the same ones count as equal."""
        documents = self._documents
        filtered = documents.num_tokens < self._rules.stream.num_tokens
        if isinstance(documents, KeptDocuments) and filtered:
            return {"where": documents.fingerprint}
        return {}


class RowView(DocumentView, RaggedDataset):
    """One document or pair a sample."""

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
        self._rows_per_sample = 1 + selection.stream.paired
        super().__init__(selection, seq_len, pad_id, too_long, stored_pad, unpacked=True)

    def _count_samples(self) -> int:
        return self._documents.filled if self._kept is None else len(self._kept)

    @cached_property
    def _losses(self) -> dict[str, Any]:
        # Stored padding shows only in the ids, which are read only if some row may be too long.
        lengths = self._rules.stream.records["row_length"]
        if lengths.all() and lengths.max() <= self.seq_len and not self._pairs:
            return {}
        return self._sizes.facts if self._measured(None).facts["dropped_tokens"] else {}

    @cached_property
    def _kept(self) -> np.ndarray | None:
        """Each sample's place among the documents that are not empty, if any is skipped."""
        skips = self._too_long == "skip" and self.dropped_tokens
        return self._sizes["kept"] if skips else None

    @property
    def _block(self) -> int:
        return max(BLOCK_TOKENS * self._length // self._rules.stream.num_tokens, 1)

    def _identity(self) -> dict[str, Any]:
        return super()._identity() | ({} if self._kept is None else {"too_long": "skip"})

    def _facts(self) -> dict[str, Any]:
        kept = None if self._kept is None else zlib.crc32(self._kept.data)
        return super()._facts() | {"stored_pad": self._stored_pad, "packing": kept}

    def _lengths(self, samples: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        places = self._places(samples)
        if self._pairs or self._stored_pad is not None:
            return self._sizes["lengths"][places].astype(np.int64)
        lengths = self._documents.spans(self._documents.among_filled(places))[1]
        return np.minimum(lengths, self.seq_len)

    @property
    def _longest(self) -> int:
        return int(self._sizes.facts["longest"])

    @property
    def _total_length(self) -> int:
        return int(self._sizes.facts["total"])

    def _places(self, samples: np.ndarray) -> np.ndarray:
        return samples if self._kept is None else self._kept[samples]

    def _locator(self, samples: np.ndarray) -> Pieces:
        numbers = self._documents.among_filled(self._places(samples))
        if self._pairs:
            return self._pairs.pieces(np.arange(len(samples)), numbers)
        position, length = self._documents.spans(numbers)
        # Whether stored padding is trailing shows only at the document's end.
        trims = self._stored_pad is not None
        stored = length if trims else np.minimum(length, self.seq_len + 1)
        shard, start = self._rules.stream.locate(position)
        return Pieces(
            np.arange(len(samples)), shard, start, np.minimum(length, self.seq_len), stored
        )

    def _real_tokens(self) -> int:
        if self._stored_pad is None and not self._pairs:
            return self._documents.num_tokens - self.dropped_tokens
        return int(self._sizes.facts["tokens"])

    @cached_property
    def _sizes(self) -> Index:
        return self._measured(self._stored_pad)

    def _measured(self, stored_pad: int | None) -> Index:
        settings = [self._too_long, stored_pad, self._rules.stream.eos]
        return self._index("rows-3", settings, partial(self._measure, stored_pad))

    def _measure(self, stored_pad: int | None, writer: IndexWriter) -> None:
        longest = total = 0
        with progress("Measuring rows", self._documents.filled, "documents") as advance:
            for _, lengths, end, facts in self._survey(stored_pad):
                widths = np.minimum(lengths, self.seq_len)
                if self._pairs or stored_pad is not None:  # else the documents' own lengths serve
                    writer.append("lengths", widths, np.uint32)
                if self._too_long == "skip":
                    writer.append("kept", end - len(lengths) + np.flatnonzero(lengths == widths))
                    widths = widths[lengths == widths]
                longest, total = max(longest, int(widths.max(initial=0))), total + int(widths.sum())
                writer.facts.update(facts, longest=longest, total=total)
                advance(len(lengths))


class PackView(DocumentView):
    """Whole documents, packed into rows by a plan in the cache.

    The plan's arrays:
        first_piece: of each row, and then the number of pieces.
        position: of each piece's first token.
        stored: each piece's length; seq_len + 1 for seq_len tokens of a document that goes on.
            A pair is one piece here, of all the columns that it takes.
    """

    _name = "pack"
    _too_long_choices = ("split", "truncate", "skip")

    def __init__(
        self,
        selection: DocumentSelection,
        seq_len: int,
        pad_id: int,
        too_long: str | None,
        stored_pad: int | None,
        document_multiple: int,
        max_documents: int | None,
        share_prompt: bool,
    ) -> None:
        stream, share_prompt = selection.stream, flag("share_prompt", share_prompt)
        if share_prompt and not stream.paired:
            raise ConfigError(f"share_prompt is for sf.pairs, and {stream} holds no pairs.")
        if stream.paired and too_long not in (None, "skip"):
            raise ConfigError(
                f'pack() keeps a pair whole, so too_long can only be "skip", not {too_long!r}. '
                'rows() also takes "truncate".'
            )
        each = 2 if stream.paired and not share_prompt else 1  # the documents of a piece
        self._max_documents = optional_integer("max_documents", max_documents, each)
        self._most_pieces = self._max_documents and self._max_documents // each
        multiple = integer("document_multiple", document_multiple)
        super().__init__(
            selection,
            seq_len,
            pad_id,
            too_long,
            stored_pad,
            document_multiple=multiple,
            share_prompt=share_prompt,
        )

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
        settings = [
            ("too_long", self._too_long, "split"),
            ("stored_pad", self._stored_pad, None),
            ("document_multiple", self._rules.document_multiple, 1),
            ("max_documents", self._max_documents, None),
            ("share_prompt", self._rules.share_prompt, False),
        ]
        return {name: value for name, value, plain in settings if value != plain}

    def _costs(self, samples: np.ndarray) -> np.ndarray:
        return self._row_costs[samples] if len(samples) else samples

    @cached_property
    def _row_costs(self) -> np.ndarray:
        def build(writer: IndexWriter) -> None:
            firsts = self._plan["first_piece"]
            step = max(_PIECES_AT_ONCE * len(self) // int(firsts[-1]), 1)
            for first in range(0, len(self), step):
                own = firsts[first : first + step + 1]
                pieces = slice(own[0], own[-1])
                lengths = np.minimum(self._plan["stored"][pieces], self.seq_len).astype(np.int64)
                costs = lengths**2
                if self._pairs:
                    numbers = self._documents.containing(self._plan["position"][pieces])
                    costs = self._pairs.costs(numbers)
                writer.append("costs", np.add.reduceat(costs, own[:-1] - own[0]))

        return self._index("costs-1", self._plan_settings, build)["costs"]

    def _locator(self, samples: np.ndarray) -> Pieces:
        plan = self._plan
        first = plan["first_piece"][samples]
        sizes = plan["first_piece"][samples + 1] - first
        row = np.repeat(np.arange(len(samples)), sizes)
        piece = np.arange(len(row)) + (first - offsets(sizes)[:-1])[row]
        if self._pairs:
            return self._pairs.pieces(row, self._documents.containing(plan["position"][piece]))
        stored = plan["stored"][piece].astype(np.int64)
        shard, start = self._rules.stream.locate(plan["position"][piece])
        return Pieces(row, shard, start, np.minimum(stored, self.seq_len), stored)

    @property
    def _disorder(self) -> int:
        # A piece is packed with its own group or the next, so a search ends within three groups
        # of the right rows, each of which is at least a third full, or has its most pieces.
        fullest = min(self._most_pieces or self.seq_len, self.seq_len)
        return 9 * (group_tokens(self.seq_len) // fullest + 1)

    @property
    def _plan_settings(self) -> list[Any]:
        return [self._settings(), None if self._stored_pad is None else self._rules.stream.eos]

    @cached_property
    def _plan(self) -> Index:
        return self._index("pack-3", self._plan_settings, self._build_plan)

    def _build_plan(self, writer: IndexWriter) -> None:
        most = self._documents.filled + self._documents.num_tokens // self.seq_len  # pieces
        writer.require_room(self._plan_size(most))
        writer.reserve(position=8 * most, stored=4 * most, first_piece=8 * most + 8)
        facts, plan = writer.facts, _PlanWriter(writer)
        settings = self._settings() | self._filter_identity()
        if not writer.resumed and (
            old := old_plan(self._rules.stream, self.seq_len, settings, facts)
        ):
            facts["tokens"] = self._documents.num_tokens - facts.get("dropped_tokens", 0)
            for rows in old:
                plan.add(rows)
        else:
            self._pack(writer, plan)
        facts["checksum"] = digest(plan.checksums)  # states hold it

    def _plan_size(self, most_pieces: int) -> float:
        """About how many bytes the plan will have."""
        documents, filled = self._documents, self._documents.filled
        places = np.arange(0, filled, filled // _SAMPLED + 1)
        lengths = documents.spans(documents.among_filled(places))[1]
        counts = -(-lengths // self.seq_len)
        if self._too_long != "split":
            counts[counts > 1] = self._too_long == "truncate"
        share, columns = filled / max(len(places), 1), np.minimum(lengths, counts * self.seq_len)
        pieces = min(share * counts.sum(), most_pieces)  # the sample may hold a giant
        tokens = min(share * columns.sum(), documents.num_tokens)
        rows = max(tokens / self.seq_len, pieces / (self._most_pieces or self.seq_len))
        return float(8 * rows + 12 * pieces)

    def _pack(self, writer: IndexWriter, plan: "_PlanWriter") -> None:
        resumed, filled = writer.resumed, self._documents.filled
        done, multiple = resumed.get("surveyed", 0), self._rules.document_multiple
        packer = Packer(
            self.seq_len, self._too_long, multiple, self._most_pieces, resumed.get("packer")
        )
        parts = (
            (chunk, part)
            for chunk in self._survey(self._stored_pad, done, writer.facts.copy())
            for part in packer.add(chunk.positions, chunk.columns, last=chunk.end == filled)
        )

        def state(surveyed: int, part: PackingPart) -> dict[str, Any]:
            written = {"pieces": plan.pieces, "checksums": plan.checksums}
            return {"surveyed": surveyed, "packer": part.state(), **written}

        with progress("Packing documents", filled, "documents", done) as advance:
            for (chunk, part), rows in run_parts(
                lambda one: one[1].pack(), parts, _PACKING_THREADS
            ):
                plan.add(rows)
                writer.facts.update(chunk.facts)
                writer.checkpoint(partial(state, chunk.end, part))
                advance(chunk.end - done)
                done = chunk.end


class _PlanWriter:
    """Writes the arrays of a `PackView`'s plan."""

    def __init__(self, writer: IndexWriter) -> None:
        self._writer, self.pieces = writer, writer.resumed.get("pieces", 0)
        # One for each array, so that they do not depend on how rows are chunked.
        self.checksums = writer.resumed.get("checksums", [0, 0, 0])
        writer.append("first_piece", [] if writer.resumed else [0])

    def add(self, rows: PackedRows) -> None:
        self._writer.append("first_piece", self.pieces + np.cumsum(rows.sizes))
        self._writer.append("position", rows.position)
        self._writer.append("stored", rows.stored, np.uint32)
        for i, array in enumerate(rows):
            self.checksums[i] = zlib.crc32(array.astype("<i8", copy=False).data, self.checksums[i])
        self.pieces += len(rows.position)


def _unpadded(stream: Stream, pad: int, spans: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """The lengths of these documents without their trailing runs of `pad`.

    If `pad` is also the end token, the first of a run stays: a model learns from it to stop.
    """
    positions, lengths = spans[0], spans[1].copy()
    shards, starts = stream.locate(positions)
    for _, some in groups_of(shards + positions // _READ_AT_ONCE) if len(positions) else ():
        begins, ends = starts[some], starts[some] + lengths[some]
        ids = read_tokens(stream.shard(int(shards[some[0]])), int(begins[0]), int(ends[-1]))
        real_ends = np.append(0, begins[0] + 1 + np.flatnonzero(ids != pad))
        own_ends = np.maximum(real_ends[np.searchsorted(real_ends, ends, "right") - 1], begins)
        lengths[some] = np.minimum(own_ends + (pad == stream.eos), ends) - begins
    return lengths
