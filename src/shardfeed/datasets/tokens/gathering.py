"""Describes token sources, and pieces of their shards, to the native gather kernel."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from shardfeed import _native
from shardfeed.datasets.batches import Rows
from shardfeed.datasets.tokens.document_index import document_index, require_separator
from shardfeed.datasets.tokens.fields import TokenFields
from shardfeed.datasets.tokens.joined import JoinedStreams
from shardfeed.datasets.tokens.pieces import JoinedLocator, Locator, Pieces, RowRules
from shardfeed.datasets.tokens.shards import Stream
from shardfeed.formats.tokens.base import IDS, MASK
from shardfeed.formats.tokens.runs import offsets
from shardfeed.storage.files import Extents
from shardfeed.storage.reading import FileSet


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


class Gatherer:
    """Reads the samples of some views into the arrays that `fields` names.

    `with_documents` says for each view whether the kernel should find its documents' starts.
    """

    def __init__(
        self,
        views: Sequence[tuple[RowRules, Locator]],
        fields: TokenFields,
        with_documents: Sequence[bool],
    ) -> None:
        rules, locators = zip(*views, strict=True)
        self._locator = JoinedLocator(locators, [len(one.stream.paths) for one in rules])
        self._streams = JoinedStreams(
            [rules[source].stream for source in self._locator.order], (IDS, MASK)
        )
        self.paths = self._streams.paths
        self.files = FileSet(self._streams.files)

        tables: list[np.ndarray] = []
        shard_rules = [
            _shard_rules(
                rules[i].stream, with_documents[i] and not rules[i].whole_documents, tables
            )
            for i in self._locator.order
        ]
        source_rules = np.array([_source_rule(one) for one in rules], np.int64)
        joined = shard_rules[0] if len(shard_rules) == 1 else np.concatenate(shard_rules)
        self.row_bytes = (fields.seq_len + 1) * int(joined[:, 0].max())  # by the widest ids
        self._spec = _native.GatherSpec(fields.format, source_rules, joined, self.paths, tables)

    def pieces(self, rows: Rows) -> Pieces:
        """The rows' pieces. Their shards are places in `paths`."""
        return self._locator.pieces(rows.source, rows.sample)

    def locate(self, rows: Rows) -> tuple[Extents, Callable[[_native.Ranges], _native.GatherPlan]]:
        """The rows' bytes, and a function that makes the kernel's plan once they are staged."""
        pieces = self.pieces(rows)
        extents, first_range = self._streams.extents(pieces.shard, pieces.start, pieces.stored)

        def plan(ranges: _native.Ranges) -> _native.GatherPlan:
            return _native.GatherPlan(
                self._spec,
                ranges,
                shard=pieces.shard,
                start=pieces.start,
                placed=pieces.placed,
                first_range=first_range,
                first_piece=offsets(np.bincount(pieces.row, minlength=len(rows.sample))),
                source=rows.source,
                source_ids=rows.source_ids,
                sample_ids=rows.sample_ids,
                seeds=rows.seeds_field,
            )

        return extents, plan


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
