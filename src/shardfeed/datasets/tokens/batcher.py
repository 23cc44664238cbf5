"""Turns rows of token views into batches, by describing them to the native gather kernel."""

import operator
from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from shardfeed import _native
from shardfeed._buffers import Allocate
from shardfeed._errors import ConfigError
from shardfeed.datasets.batches import Batcher, BatchOptions, Located, Piece, Plan, Rows, Started
from shardfeed.datasets.tokens.document_index import document_index, require_separator
from shardfeed.datasets.tokens.fields import TokenFields, batch_keys
from shardfeed.datasets.tokens.joined import JoinedStreams
from shardfeed.datasets.tokens.pieces import JoinedLocator, Locator, Pieces, RowRules
from shardfeed.datasets.tokens.shards import Stream
from shardfeed.formats.tokens.base import IDS, MASK
from shardfeed.formats.tokens.runs import offsets
from shardfeed.storage.files import Extents
from shardfeed.storage.reading import FileSet

Views = Mapping[str, tuple[RowRules, Locator]]

_BUNDLE_BYTES = 2_000_000  # of the batches that one job makes together


class TokenBatcher(Batcher):
    """Batches of token views that have no maps. The native gather kernel makes them."""

    unit = "tokens"
    steps_per_plan = 4096  # bundled batches are so quick that each plan's fixed cost shows

    def __init__(self, views: Views, options: BatchOptions) -> None:
        self._names = list(views)
        self._rules = [rules for rules, _ in views.values()]
        seq_len, segments = self._shared("seq_len"), self._shared("segments")
        keys = batch_keys(options.fields, segments)
        self._fields = TokenFields(keys, seq_len, options.fold_to or seq_len, segments)
        if key := self._fields.document_key:
            for rules in self._rules:
                rules.stream.require_documents(f"The field {key}")

        self._locator = JoinedLocator(
            [locator for _, locator in views.values()],
            [len(rules.stream.paths) for rules in self._rules],
        )
        streams = [self._rules[source].stream for source in self._locator.order]
        self._streams = JoinedStreams(streams, (IDS, MASK))
        self.files = FileSet(self._streams.files)

        tables: list[np.ndarray] = []
        shards = [
            _shard_rules(stream, self._finds_documents(source), tables)
            for source, stream in zip(self._locator.order, streams, strict=True)
        ]
        joined = shards[0] if len(shards) == 1 else np.concatenate(shards)
        sources = np.array([_source_rule(rules) for rules in self._rules], np.int64)
        gathered, paths = self._gathered.format, self._streams.paths
        self.spec = _native.GatherSpec(gathered, sources, joined, paths, tables)
        self.row_bytes = (seq_len + 1) * int(joined[:, 0].max())  # by the widest ids
        self.rows_per_plan = min(max((1 << 24) // seq_len, 256), 16384)

    def locate(self, rows: Rows) -> Located:
        pieces = self._locator.pieces(rows.source, rows.sample)
        ranges = self._streams.extents(pieces.shard, pieces.start, pieces.stored)
        return _LocatedTokens(self, rows, pieces, *ranges)

    def plan(self, plan: _native.GatherPlan, rows: Rows) -> Plan:
        bounds = list(map(int, rows.bounds))
        counts = set(map(operator.sub, bounds[1:], bounds))
        return _NativePlan(
            plan, bounds, {count: self._fields.buffer_size(count) for count in counts}
        )

    def explain(self, rows: Rows) -> list[Piece]:
        width, paths = self._fields.row_length, self._streams.paths
        folds = self._fields.seq_len // width  # if above 1, a sample is one piece of seq_len
        names = [self._names[source] for source in rows.source.tolist()]
        samples = rows.sample_ids.tolist()
        columns = (column.tolist() for column in self._locator.pieces(rows.source, rows.sample))
        return [
            Piece(
                row * folds + fold,
                names[row],
                samples[row],
                paths[shard],
                start + fold * width,
                placed // folds,
            )
            for row, shard, start, placed, _ in zip(*columns, strict=True)
            for fold in range(folds)
        ]

    @property
    def _gathered(self) -> TokenFields:
        """The fields that the gather kernel fills."""
        return self._fields

    def _finds_documents(self, source: int) -> bool:
        """Whether the kernel must find where documents start inside a source's pieces."""
        return bool(self._fields.document_key) and not self._rules[source].whole_documents

    def _shared(self, setting: str) -> Any:
        values = [getattr(rules, setting) for rules in self._rules]
        for name, value in zip(self._names, values, strict=True):
            if value != values[0]:
                raise ConfigError(
                    f"Sources that share a batch need the same {setting}, but {self._names[0]!r} "
                    f"has {values[0] or None} and {name!r} has {value or None}."
                )
        return values[0]


class _LocatedTokens(NamedTuple):
    """The pieces of some rows, and their bytes."""

    batcher: TokenBatcher
    rows: Rows
    pieces: Pieces
    extents: Extents
    first_extent: np.ndarray  # of each piece, and then the number of extents

    def plan(self, ranges: _native.Ranges) -> Plan:
        batcher, rows, pieces = self[:3]
        # Maps see a filler row as the sample that it repeats. It is unscored afterwards.
        sample_ids = rows.sample if batcher.user_code else rows.sample_ids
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
            sample_ids=sample_ids,
            seeds=rows.seeds_field,
        )
        return batcher.plan(plan, rows)


class _NativePlan(NamedTuple):
    """Some steps that the gather kernel makes without Python, one or a bundle to a job."""

    plan: _native.GatherPlan
    bounds: list[int]
    sizes: Mapping[int, int]  # of a batch's buffer, by its number of samples

    def start(self, step: int, allocate: Allocate) -> Started:
        plan, bounds, sizes = self
        begin, end = bounds[step], bounds[step + 1]
        return Started(_native.GatherJob(plan, begin, end, allocate(sizes[end - begin])))

    @property
    def steps_per_bundle(self) -> int:
        return _BUNDLE_BYTES // max(1, *self.sizes.values())

    def start_bundle(self, steps: range, allocate: Allocate) -> _native.GatherBundle:
        buffer = allocate(len(steps) * max(self.sizes.values()))
        return _native.GatherBundle(self.plan, self.bounds[steps.start : steps.stop + 1], buffer)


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


def _source_rule(rules: RowRules) -> SourceRule:
    return SourceRule(
        rules.stream.vocab_size or 0,
        rules.closing,
        rules.pad_id,
        0 if rules.stored_pad is None else 1 + (rules.stored_pad == rules.stream.eos),
        rules.stored_pad or 0,
        rules.document_multiple,
    )


def _shard_rules(stream: Stream, finds_documents: bool, tables: list[np.ndarray]) -> np.ndarray:
    """One row a shard. If any needs the stream's table of documents, that is added to `tables`."""
    records = stream.records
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
    stored = (records[name] for name in ShardRule._fields[:4])
    return np.column_stack([*stored, cuts, cut_value, stream.edges[:-1] - stream.starts])
