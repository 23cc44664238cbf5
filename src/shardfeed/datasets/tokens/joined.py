"""From pieces of shards to ranges of bytes. No other module knows where a token lies in a file."""

from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from shardfeed.formats.tokens.runs import RunParts, Runs, concatenated, offsets
from shardfeed.storage.file_list import FileList

if TYPE_CHECKING:
    from shardfeed.datasets.tokens.shards import Stream

_LARGEST_COPIED = 1 << 15  # runs; a longer table stays mapped, and is searched apart


class ByteRuns(NamedTuple):
    """Where the bytes of some pieces lie. Piece i is the runs from `first[i]` to `first[i + 1]`.

    Every piece has a run. All arrays are int64, and all but `first` have one entry a run.
    """

    first: np.ndarray
    tokens: np.ndarray
    file: np.ndarray  # places in `JoinedStreams.files`
    offset: np.ndarray  # it need not be a multiple of the tokens' width
    mask_file: np.ndarray | None  # -1 in a run that has no mask; None if no shard has one
    mask_offset: np.ndarray | None


class JoinedStreams:
    """The shards of some streams, numbered through all of them, so that a mix is one look-up."""

    def __init__(self, streams: Sequence["Stream"]) -> None:
        records = [stream.records for stream in streams]
        self.records = records[0] if len(records) == 1 else np.concatenate(records)
        self.paths = list(chain.from_iterable(stream.paths for stream in streams))
        self.masked = any(stream.masked for stream in streams)
        # Each shard's ids, in place or decoded, and then the masks that are side files.
        self.files = FileList.joined(
            [one.catalog.sources(one.numbers) for one in streams]
            + [one.catalog.files_of(one.numbers, "mask_file") for one in streams]
        )
        self._width = self.records["width"].astype(np.int64)
        self._mask_width = self.records["mask_width"].astype(np.int64)
        self._last_token = self.records["num_tokens"] - 1
        self._mask_file = np.where(self._mask_width > 0, np.arange(len(self.paths)), -1)
        beside = self.records["mask_file"] >= 0
        self._mask_file[beside] = np.arange(len(self.paths), len(self.files))
        self._join_tables(streams)

    def byte_runs(self, shard: np.ndarray, start: np.ndarray, count: np.ndarray) -> ByteRuns:
        """Where each piece lies: `count` tokens of a shard's file, from its token `start`."""
        if len(self._tables) == 1:
            piece, *columns = self._cut(self._tables[0], shard, start, count)
        else:
            piece, *columns = self._cut_apart(shard, start, count)
        first = np.arange(len(shard) + 1)
        if piece is not None:
            first, shard = offsets(np.bincount(piece, minlength=len(shard))), shard[piece]
        tokens, offset, mask_offset = columns
        mask_file = self._mask_file[shard] if self.masked else None
        return ByteRuns(
            first, tokens, shard, offset, mask_file, mask_offset if self.masked else None
        )

    def _join_tables(self, streams: Sequence["Stream"]) -> None:
        """Set the tables of runs, each shard's table, and its first token's position in it."""
        own = [
            s.catalog.runs.part(*s.catalog.first_run[[s.numbers.start, s.numbers.stop]])
            for s in streams
        ]
        copied = [
            len(runs.offset) <= max(_LARGEST_COPIED, len(stream.paths))
            for runs, stream in zip(own, streams, strict=True)
        ]
        self._tables = []
        if any(copied):
            self._tables.append(
                Runs.joined([r for r, copy in zip(own, copied, strict=True) if copy])
            )
        tables, origins, position = [], [], 0
        for stream, runs, copy in zip(streams, own, copied, strict=True):
            edges = stream.catalog.edges[stream.numbers]
            if copy:
                edges = edges + (position - runs.position[0])
                position += int(runs.position[-1] - runs.position[0])
            else:
                self._tables.append(runs)
            tables.append(np.full(len(edges), 0 if copy else len(self._tables) - 1))
            origins.append(edges)
        self._table, self._origin = concatenated(tables), concatenated(origins)
        self._one_run_each = bool((self.records["runs"] == 1).all())

    def _cut(self, runs: Runs, shard: np.ndarray, start: np.ndarray, count: np.ndarray) -> "_Cut":
        if self._one_run_each:
            parts = RunParts(None, shard, start, count)
        else:
            origin = self._origin[shard]
            run = runs.find(origin + np.minimum(start, self._last_token[shard]))
            parts = runs.cut(run, origin + start, count)
        if parts.piece is not None:
            shard = shard[parts.piece]
        offset = mask_offset = runs.offset[parts.run] + parts.skipped * self._width[shard]
        if self.masked:
            mask_offset = runs.mask_offset[parts.run] + parts.skipped * self._mask_width[shard]
        return _Cut(parts.piece, parts.tokens, offset, mask_offset)

    def _cut_apart(self, shard: np.ndarray, start: np.ndarray, count: np.ndarray) -> "_Cut":
        """`_cut`, table by table."""
        table, cuts = self._table[shard], []
        for number, runs in enumerate(self._tables):
            own = np.flatnonzero(table == number)
            cut = self._cut(runs, shard[own], start[own], count[own])
            cuts.append(cut._replace(piece=own if cut.piece is None else own[cut.piece]))
        columns = [concatenated(column) for column in zip(*cuts, strict=True)]
        order = np.argsort(columns[0], kind="stable")
        return _Cut(*(column[order] for column in columns))


class _Cut(NamedTuple):
    """Parts of runs, as in `RunParts`, with their places in bytes."""

    piece: np.ndarray | None
    tokens: np.ndarray
    offset: np.ndarray
    mask_offset: np.ndarray
