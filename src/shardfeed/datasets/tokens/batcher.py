"""Turns rows of token views into batches, through the native gather kernel."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import IntEnum
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from shardfeed import _native
from shardfeed._buffers import Allocate
from shardfeed._errors import ConfigError
from shardfeed.datasets.batches import (
    Batch,
    Batcher,
    Fields,
    Located,
    Piece,
    Plan,
    Rows,
    Started,
    field_names,
)
from shardfeed.datasets.tokens.documents import document_index
from shardfeed.datasets.tokens.pieces import JoinedLocator, Locator, Pieces, Recipe
from shardfeed.datasets.tokens.shards import offsets
from shardfeed.formats.tokens.npy import RowBounds
from shardfeed.storage.reading import Extents, FileSet

LARGEST_BATCH = 2**31 - 1  # tokens; cu_seqlens is int32

_PRESETS = {
    "lm": ("input_ids", "targets"),
    "packed": ("input_ids", "targets", "position_ids", "cu_seqlens", "max_seqlen"),
    "hf": (
        "input_ids",
        "labels",
        "position_ids",
        "cu_seq_lens_q",
        "cu_seq_lens_k",
        "max_length_q",
        "max_length_k",
        "use_cache",
    ),
}
_OTHER_FIELDS = (
    "document_ids",
    "attention_mask",
    "source_ids",
    "sample_ids",
    "num_targets",
    "segment_targets",
)
_SYNONYMS = {
    "cu_seq_lens_q": "cu_seqlens",
    "cu_seq_lens_k": "cu_seqlens",
    "max_length_q": "max_seqlen",
    "max_length_k": "max_seqlen",
}
_DOCUMENT_FIELDS = ("position_ids", "document_ids", "cu_seqlens", "max_seqlen")
_INT64, _INT32 = np.dtype(np.int64), np.dtype(np.int32)


class Cuts(IntEnum):
    """As in native/tokens/gather.h."""

    NONE = 0
    AFTER_ID = 1
    BEFORE_ID = 2
    EVERY = 3
    TABLE = 4


class FileRule(NamedTuple):
    """As in native/tokens/gather.h."""

    width: int
    is_signed: bool
    data_offset: int
    cuts: Cuts
    mark: int
    table_base: int
    vocab_size: int
    closing: int
    pad_id: int
    trims: bool
    stored_pad: int


# Takes one field's value from a finished job and its buffer.
Take = Callable[[_native.GatherJob, np.ndarray], Any]


class TokenBatcher(Batcher):
    unit = "tokens"

    def __init__(self, views: Mapping[str, tuple[Recipe, Locator]], fields: Fields) -> None:
        self._names = list(views)
        recipes, locators = zip(*views.values(), strict=True)
        self._seq_len = _shared("seq_len", self._names, [recipe.seq_len for recipe in recipes])
        self._segments = _shared("segments", self._names, [recipe.segments for recipe in recipes])
        self._keys = _keys(fields, self._segments)
        wanted = {_SYNONYMS.get(key, key): key for key in self._keys}
        document_key = next((wanted[name] for name in _DOCUMENT_FIELDS if name in wanted), None)

        self._locator = JoinedLocator(locators, [len(recipe.stream.shards) for recipe in recipes])
        recipes = tuple(recipes[source] for source in self._locator.order)
        self.files = FileSet([s._stored.file for recipe in recipes for s in recipe.stream.shards])
        tables: list[np.ndarray] = []
        rules = np.array(
            [rule for recipe in recipes for rule in _rules(recipe, document_key, tables)], np.int64
        )
        self._width, self._data_offset = rules[:, 0].copy(), rules[:, 2].copy()

        outputs = wanted.keys() - {"max_seqlen", "num_targets", "use_cache"}
        if "max_seqlen" in wanted:
            outputs.add("cu_seqlens")
        self._spec = _native.GatherSpec(
            self._seq_len, rules, tables, self._segments, list(outputs), "num_targets" in wanted
        )
        self._layouts: dict[int, tuple[int, list[tuple[str, Take]]]] = {}
        self.row_bytes = (self._seq_len + 1) * int(self._width.max())
        self.rows_per_plan = min(max((1 << 24) // self._seq_len, 256), 16384)

    def locate(self, rows: Rows) -> Located:
        pieces = self._locator.pieces(rows.source, rows.sample)
        return Located(self._extents(pieces), partial(self._plan, rows, pieces))

    def _plan(self, rows: Rows, pieces: Pieces, ranges: _native.Ranges) -> Plan:
        bounds = [int(bound) for bound in rows.bounds]
        for count in {end - begin for begin, end in pairwise(bounds)} - self._layouts.keys():
            self._layouts[count] = self._layout(count)
        plan = _native.GatherPlan(
            self._spec,
            ranges,
            pieces.placed,
            offsets(np.bincount(pieces.row, minlength=len(rows.sample))),
            rows.source_ids,
            rows.sample_ids,
        )
        return _TokenPlan(plan, bounds, self._layouts)

    def explain(self, rows: Rows) -> list[Piece]:
        pieces = self._locator.pieces(rows.source, rows.sample)
        sources, samples = rows.source.tolist(), rows.sample_ids.tolist()
        files = self.files.files
        return [
            Piece(row, self._names[sources[row]], samples[row], files[shard].path, start, placed)
            for row, shard, start, placed, _ in zip(*(c.tolist() for c in pieces), strict=True)
        ]

    def _extents(self, pieces: Pieces) -> Extents:
        width = self._width[pieces.shard]
        offset = self._data_offset[pieces.shard] + pieces.start * width
        return Extents(pieces.shard, offset, pieces.stored * width)

    def _layout(self, rows: int) -> tuple[int, list[tuple[str, Take]]]:
        """The size of a batch's buffer, and how to take each field from it."""
        if rows * self._seq_len > LARGEST_BATCH:
            raise ConfigError(
                f"{rows:,} rows of {self._seq_len:,} tokens are too many for one batch, which "
                f"holds up to {LARGEST_BATCH:,}. Lower batch_size."
            )
        size, at = self._spec.layout(rows)
        return size, [(key, self._take(_SYNONYMS.get(key, key), rows, at)) for key in self._keys]

    def _take(self, name: str, rows: int, at: Mapping[str, int]) -> Take:
        if name == "use_cache":
            return lambda job, buffer: False
        if name in ("max_seqlen", "num_targets"):
            return lambda job, buffer: getattr(job, name)
        offset = at[name]
        if name == "cu_seqlens":
            return lambda job, buffer: np.ndarray(job.num_sequences + 1, _INT32, buffer, offset)
        if name == "segment_targets":
            parts = [
                ((rows, end - start), offset + 8 * rows * (start - self._segments[0]))
                for start, end in pairwise([*self._segments, self._seq_len])
            ]
            return lambda job, buffer: [np.ndarray(s, _INT64, buffer, first) for s, first in parts]
        shape = (rows,) if name in ("source_ids", "sample_ids") else (rows, self._seq_len)
        return lambda job, buffer: np.ndarray(shape, _INT64, buffer, offset)


class _TokenPlan(NamedTuple):
    plan: _native.GatherPlan
    bounds: list[int]
    layouts: Mapping[int, tuple[int, list[tuple[str, Take]]]]

    def start(self, step: int, allocate: Allocate) -> Started:
        begin, end = self.bounds[step], self.bounds[step + 1]
        size, takes = self.layouts[end - begin]
        buffer = allocate(size)
        job = _native.GatherJob(self.plan, begin, end, buffer)

        def finish() -> Batch:
            return {key: take(job, buffer) for key, take in takes}

        return Started(job, finish)


def _shared(what: str, names: Sequence[str], values: Sequence[Any]) -> Any:
    for name, value in zip(names, values, strict=True):
        if value != values[0]:
            raise ConfigError(
                f"Sources that share a batch need the same {what}, but {names[0]!r} has "
                f"{values[0] or None} and {name!r} has {value or None}."
            )
    return values[0]


def _keys(fields: Fields, segments: Sequence[int]) -> tuple[str, ...]:
    keys = field_names(fields, _PRESETS, _OTHER_FIELDS)
    if "segment_targets" in keys:
        if not segments:
            raise ConfigError("The field segment_targets needs a view of blocks(segments=...).")
    elif segments and "targets" in keys:  # "hf" must hold nothing but the model's arguments
        return (*keys, "segment_targets")
    return keys


def _rules(
    recipe: Recipe, document_key: str | None, tables: list[np.ndarray]
) -> Iterator[FileRule]:
    """One rule a shard. If one needs the stream's table of documents, that joins `tables`."""
    stream, table = recipe.stream, len(tables)
    finds_documents = document_key is not None and not recipe.whole_documents
    if finds_documents:
        stream.require_documents(f"The field {document_key}")
    same = (
        stream.vocab_size or 0,
        recipe.closing,
        recipe.pad_id,
        recipe.stored_pad is not None,
        recipe.stored_pad or 0,
    )
    for shard, edge in zip(stream.shards, stream.edges.tolist(), strict=False):
        stored, cuts, mark = shard._stored, Cuts.NONE, 0
        if not finds_documents:
            pass
        elif isinstance(stored.bounds, RowBounds):
            cuts, mark = Cuts.EVERY, stored.bounds.length
        elif stored.bounds:
            cuts, mark = Cuts.TABLE, table
            if len(tables) == table:
                tables.append(document_index(stream)["starts"])
        elif stream.separator:
            mark, shift = stream.separator
            cuts = Cuts.AFTER_ID if shift else Cuts.BEFORE_ID
        width, signed = stored.dtype.itemsize, stored.dtype.kind == "i"
        yield FileRule(width, signed, stored.data_offset, cuts, mark, edge - shard.start, *same)
