"""Turns rows of token views into batches, by describing them to the native gather kernel."""

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple, Protocol, cast

import numpy as np

from shardfeed import _native
from shardfeed._buffers import Allocate
from shardfeed._errors import ConfigError
from shardfeed.datasets.base import RaggedDataset
from shardfeed.datasets.batches import (
    Batch,
    Batcher,
    BatchOptions,
    Located,
    Piece,
    Plan,
    Rows,
    Started,
    ask_each,
    groups_of,
)
from shardfeed.datasets.tokens.columns import token_columns
from shardfeed.datasets.tokens.document_fields import DocumentFields, LocatedValues
from shardfeed.datasets.tokens.document_index import document_index, require_separator
from shardfeed.datasets.tokens.exclusion import excluded_stretches, origin_of
from shardfeed.datasets.tokens.fields import (
    COMPUTED,
    NUMBERS,
    BatchShape,
    TokenFields,
    needs_documents,
)
from shardfeed.datasets.tokens.joined import JoinedStreams
from shardfeed.datasets.tokens.pieces import REJECTED, JoinedLocator, Locator, Pieces, RowRules
from shardfeed.datasets.tokens.shards import Stream
from shardfeed.formats.tokens.base import FIRST_KEPT
from shardfeed.formats.tokens.runs import offsets
from shardfeed.storage.files import Extents
from shardfeed.storage.reading import FileSet

_BUNDLE_BYTES = 2_000_000  # of the batches that one job makes together
_PLAN_BYTES = 1 << 25


class TokenSource(Protocol):
    """What a batcher needs of a view. One of `rows` is also a `RaggedDataset`."""

    _rules: RowRules
    _locator: Locator


class TokenBatcher(Batcher):
    """Batches of token views that have no maps. The native gather kernel makes them."""

    unit = "tokens"
    takes = ("pad_side",)
    steps_per_plan = 4096  # bundled batches are so quick that each plan's fixed cost shows

    def __init__(self, views: Mapping[str, TokenSource], options: BatchOptions) -> None:
        rules = {name: view._rules for name, view in views.items()}
        self._names, self._rules = list(views), list(rules.values())
        self.shape = shape = BatchShape.of(rules, options)
        self._lengths = [
            cast(RaggedDataset, one)._lengths for one in views.values() if shape.multiple
        ]
        streams = {name: one.stream for name, one in rules.items()}
        self.keys = shape.keys(options.fields, streams)
        stored = [key for key in self.keys if key not in COMPUTED]
        kept, self.columns = _with_columns(streams, [key for key in stored if key != NUMBERS])
        described = [key for key in stored if key not in self.columns]
        self._document_key = next(filter(needs_documents, self.keys), [*described, None][0])
        for stream in streams.values() if self._document_key else ():
            stream.require_documents(f"The field {self._document_key}")
        self.documents = DocumentFields(described, shape, rules, options.continues)
        self.computed = (
            *(key for key in self.keys if key in COMPUTED),
            *self.documents.helper_keys,
        )
        self.gathered = self._gathered()

        self._locator = JoinedLocator(
            [view._locator for view in views.values()], [len(one.paths) for one in kept]
        )
        order = self._locator.order
        columns = range(FIRST_KEPT + len(self.columns))
        self._streams = JoinedStreams([kept[source] for source in order], columns)
        self.files = FileSet(self._streams.files)

        tables: list[np.ndarray] = []
        shards = [
            _shard_rules(kept[source], self._rules[source], self._finds_documents(source), tables)
            for source in order
        ]
        joined = shards[0] if len(shards) == 1 else np.concatenate(shards)
        self._origins = joined[:, -1].copy()  # of each shard's file, as a position in its stream
        sources = np.array([_source_rule(one, tables) for one in self._rules], np.int64)
        paths = self._streams.paths
        self.spec = _native.GatherSpec(self.gathered.format, sources, joined, paths, tables)
        token_bytes = int(joined[:, 0].max()) + sum(one.itemsize for one in self.columns.values())
        self.row_bytes = (shape.seq_len + 1) * token_bytes * (1 + shape.halves)
        # A plan's size goes by its extents, of which a long row may have one or hundreds.
        uncut = self._streams.one_run_each and not any(one.whole_documents for one in self._rules)
        fewest = 2048 if uncut and not self.documents.names else 256
        self.rows_per_plan = min(max((1 << 24) // shape.seq_len, fewest), 16384)
        if self.files.costly:  # the bytes of a few plans are then held in memory
            self.rows_per_plan = max(min(self.rows_per_plan, _PLAN_BYTES // self.row_bytes), 1)

    def locate(self, rows: Rows) -> Located:
        pieces, values, lengths = self._locator.pieces(rows.source, rows.sample), None, None
        if self.documents.names:
            positions = self._origins[pieces.shard] + pieces.start
            values = self.documents.locate(rows.source, pieces, positions)
        if self.shape.multiple:
            lengths = np.maximum(ask_each(self._lengths, rows.source, rows.sample, rows.seeds), 1)
        placed, pieces = self._in_halves(rows, pieces) if self.shape.halves else (rows, pieces)
        cut, firsts = pieces.stretches() if self.shape.paired else (pieces, None)
        extents, first_extent = self._streams.extents(cut.shard, cut.start, cut.stored)
        first_extent = first_extent if firsts is None else first_extent[firsts]
        return LocatedTokens(self, rows, placed, pieces, extents, first_extent, lengths, values)

    def plan(self, located: "LocatedTokens", plan: _native.GatherPlan) -> Plan:
        bounds = list(map(int, located.placed.bounds))
        if self.shape.multiple or self.shape.halves or located.values:
            return _SingleSteps(located, plan)
        width = self.shape.seq_len
        largest = self.gathered.buffer_size(int(np.diff(bounds).max()), width)
        return _NativePlan(plan, bounds, width, _BUNDLE_BYTES // max(1, largest))

    def explain(self, rows: Rows) -> list[Piece]:
        pieces, shape = self._locator.pieces(rows.source, rows.sample), self.shape
        if shape.halves:
            rows, pieces = self._in_halves(rows, pieces)
        if shape.paired:
            pieces = pieces.stretches()[0]
            pieces = pieces.take(pieces.placed > 0)
        documents = np.full(len(pieces.row), None)
        for source, own in groups_of(rows.source[pieces.row]):
            if self._rules[source].whole_documents:
                positions = self._origins[pieces.shard[own]] + pieces.start[own]
                documents[own] = self.documents.numbers(source, positions)
        folds = shape.seq_len // shape.row_length  # if above 1, a sample is one piece of seq_len
        names = [self._names[source] for source in rows.source.tolist()]
        samples, paths = rows.sample_ids.tolist(), self._streams.paths
        columns = (column.tolist() for column in (*pieces[:4], documents))
        return [
            Piece(
                row * folds + fold,
                names[row],
                samples[row],
                paths[shard],
                start + fold * shape.row_length,
                placed // folds,
                document,
            )
            for row, shard, start, placed, document in zip(*columns, strict=True)
            for fold in range(folds)
        ]

    def _gathered(self) -> TokenFields:
        """The fields that the gather kernel fills."""
        return TokenFields(self.shape, self.computed, self.columns)

    def _finds_documents(self, source: int) -> bool:
        """Whether the kernel must find where documents start inside a source's pieces."""
        return bool(self._document_key) and not self._rules[source].whole_documents

    @staticmethod
    def _in_halves(rows: Rows, pieces: Pieces) -> tuple[Rows, Pieces]:
        """Each step's pairs as twice as many rows: all the chosen, and then all the rejected."""
        step = np.searchsorted(rows.bounds, pieces.row, "right")
        pieces = pieces.take(np.argsort(2 * step + (pieces.branch == REJECTED), kind="stable"))
        bounds = [2 * bound for bound in rows.bounds]
        halves = Rows._make([*(column[pieces.row] for column in rows[:5]), bounds])
        return halves, pieces._replace(row=np.arange(len(pieces.row)))


class LocatedTokens(NamedTuple):
    """The pieces of some rows, and their bytes."""

    batcher: TokenBatcher
    rows: Rows
    placed: Rows  # as the kernel has them, where a pair may be two
    pieces: Pieces
    extents: Extents
    first_extent: np.ndarray  # of each piece, and then the number of extents
    lengths: np.ndarray | None  # of the samples, if they decide their batches' widths
    values: LocatedValues | None

    def plan(self, ranges: _native.Ranges) -> Plan:
        batcher, rows, pieces = self.batcher, self.placed, self.pieces
        plan = _native.GatherPlan(
            batcher.spec,
            ranges,
            shard=pieces.shard,
            start=pieces.start,
            placed=pieces.placed,
            first_range=self.first_extent,
            first_piece=offsets(np.bincount(pieces.row, minlength=len(rows.sample))),
            source=rows.source,
            source_ids=rows.source_ids,
            sample_ids=rows.sample_ids,
            seeds=rows.seeds_field,
            parts=np.column_stack(pieces[-3:]) if batcher.shape.paired else None,
            scores_fillers=batcher.user_code is not None,
        )
        return batcher.plan(self, plan)

    def size_of(self, step: int) -> tuple[int, int]:
        """The samples of a step as the kernel has them, and their width."""
        shape, (begin, end) = self.batcher.shape, self.rows.bounds[step : step + 2]
        width = shape.seq_len
        if self.lengths is not None and shape.multiple:
            width = -(-int(self.lengths[begin:end].max()) // shape.multiple) * shape.multiple
        return int(end - begin) * (1 + shape.halves), width

    def gather(self, plan: _native.GatherPlan, step: int, allocate: Allocate) -> _native.GatherJob:
        begin, (count, width) = int(self.placed.bounds[step]), self.size_of(step)
        self.batcher.gathered.buffer_size(count, width)  # refuses a batch that is too large
        return _native.GatherJob(plan, begin, begin + count, allocate, width)


class _NativePlan(NamedTuple):
    """Some steps of one width that the kernel makes without Python, one or a bundle to a job."""

    plan: _native.GatherPlan
    bounds: list[int]
    width: int
    steps_per_bundle: int

    def start(self, step: int, allocate: Allocate) -> Started:
        plan, bounds, width, _ = self
        return Started(_native.GatherJob(plan, bounds[step], bounds[step + 1], allocate, width))

    def start_bundle(self, steps: range, allocate: Allocate) -> _native.GatherBundle:
        return _native.GatherBundle(self.plan, self.bounds[steps.start : steps.stop + 1], allocate)


class _SingleSteps(NamedTuple):
    """Steps that need a job each: of their own widths, of pairs, or with documents' values."""

    located: LocatedTokens
    plan: _native.GatherPlan

    def start(self, step: int, allocate: Allocate) -> Started:
        job, values = self.located.gather(self.plan, step, allocate), self.located.values
        return _WithValues(job, values, self.located.rows.bounds[step]) if values else Started(job)


class _WithValues(Started):
    """A batch that gains its documents' values once the kernel has found its sequences."""

    def __init__(self, job: _native.GatherJob, values: LocatedValues, first_sample: int) -> None:
        super().__init__(job)
        self._values, self._first_sample = values, first_sample

    def finish(self) -> Batch:
        batch = super().finish()
        values = self._values.of_batch(batch, self._first_sample)
        return batch | values.as_fields()


def _with_columns(
    streams: Mapping[str, Stream], names: list[str]
) -> tuple[list[Stream], dict[str, np.dtype]]:
    """The streams with those of these columns that have an entry a token, and their types."""
    names = [name for name in names if any(name in token_columns(one) for one in streams.values())]
    kept = [stream.keeping(names) if names else stream for stream in streams.values()]
    for name in names:
        dtypes = (one.catalog.kept_dtype(name) for one in kept)
        if len(found := dict(zip(dtypes, streams, strict=True))) > 1:
            types = " but ".join(f"{dtype} in {source!r}" for dtype, source in found.items())
            raise ConfigError(f"The column {name!r} is {types}. Store it alike in all sources.")
    return kept, {name: kept[0].catalog.kept_dtype(name) for name in names}


class Cuts(IntEnum):
    """Where documents start inside a piece, as in native/tokens/gather.h."""

    NONE = 0
    AFTER_ID = 1
    BEFORE_ID = 2
    EVERY = 3
    TABLE = 4


class ShardRule(NamedTuple):
    """How one shard is read, as in native/tokens/gather.h. With arrays, how several are."""

    width: int | np.ndarray
    signed: bool | np.ndarray
    mask_width: int | np.ndarray
    mask_labels: bool | np.ndarray
    cuts: Cuts | np.ndarray
    cut_value: int | np.ndarray
    table_base: int | np.ndarray


class SourceRule(NamedTuple):
    """How one source's pieces become samples, as in native/tokens/gather.h."""

    vocab_size: int
    closing: int
    pad_id: int
    trims: int
    stored_pad: int
    document_multiple: int
    excluded_table: int = -1
    excluded_shift: int = 0
    excluded_base: int = 0
    whole_documents: int = 0


def _source_rule(rules: RowRules, tables: list[np.ndarray]) -> SourceRule:
    """If the source has excluded documents, their two tables are added to `tables`."""
    excluded: tuple[int, ...] = ()
    if rules.selection.exclusions:
        index = excluded_stretches(rules.selection.exclusions)
        excluded = len(tables), index.facts["shift"], origin_of(rules.stream), rules.whole_documents
        tables += [index["edges"], index["directory"]]
    return SourceRule(
        rules.stream.vocab_size or 0,
        rules.closing,
        rules.pad_id,
        0 if rules.stored_pad is None else 1 + (rules.stored_pad == rules.stream.eos),
        rules.stored_pad or 0,
        rules.document_multiple,
        *excluded,
    )


def _shard_rules(
    kept: Stream, rules: RowRules, finds_documents: bool, tables: list[np.ndarray]
) -> np.ndarray:
    """One row a shard. If any needs the stream's table of documents, that is added to `tables`."""
    stream, records = rules.stream, rules.stream.records
    cuts, cut_value = np.zeros((2, len(records)), np.int64)
    if finds_documents:
        if stream.separator:
            require_separator(stream)
            separator, shift = stream.separator
            cuts[:], cut_value[:] = Cuts.AFTER_ID if shift else Cuts.BEFORE_ID, separator
        fixed = records["row_length"] > 0
        cuts[fixed], cut_value[fixed] = Cuts.EVERY, records["row_length"][fixed]
        if (listed := records["indexed"] & ~fixed).any():
            cuts[listed], cut_value[listed] = Cuts.TABLE, len(tables)
            tables.append(document_index(stream)["starts"])
    stored = (kept.records[name] for name in ShardRule._fields[:4])
    return np.column_stack([*stored, cuts, cut_value, stream.edges[:-1] - stream.starts])
