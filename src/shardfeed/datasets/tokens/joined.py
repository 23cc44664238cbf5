"""From pieces of shards to ranges of bytes. No other module knows where a token lies in a file."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from shardfeed.datasets.tokens.shards import Stream
from shardfeed.formats.tokens.base import IDS
from shardfeed.formats.tokens.catalog import field
from shardfeed.formats.tokens.runs import RunParts, Runs, concatenated, offsets
from shardfeed.storage.file_list import FileList
from shardfeed.storage.files import Extents

_LARGEST_COPIED = 1 << 15  # runs; a longer table stays mapped, and is searched apart


class _JoinedColumn(NamedTuple):
    """One column of all the shards."""

    number: int
    width: np.ndarray  # of an entry, in bytes; 0 in a shard that lacks the column
    file: np.ndarray  # a place in `JoinedStreams.files`; -1 in such a shard


class _Cut(NamedTuple):
    """Parts of runs, as in `RunParts`, with their places in bytes in each column."""

    piece: np.ndarray | None
    tokens: np.ndarray
    offsets: Sequence[np.ndarray]


class JoinedStreams:
    """The shards of some streams, numbered through all of them, so that a mix is one look-up.

    `columns` are the numbers of the columns that are read.
    """

    def __init__(self, streams: Sequence[Stream], columns: Sequence[int]) -> None:
        def joined(name: str) -> np.ndarray:
            return concatenated([stream.records[name] for stream in streams])

        self.paths = list(chain.from_iterable(stream.paths for stream in streams))
        # Each shard's own file, in place or decoded, and then each column's side files.
        files = [one.catalog.sources(one.numbers) for one in streams]
        self._columns = []
        for number in columns:
            width = joined(field(number, "width"))
            if not width.any():
                continue
            file = np.where(width > 0, np.arange(len(self.paths)), -1)
            if number != IDS:
                beside = joined(field(number, "file")) >= 0
                file[beside] = sum(map(len, files)) + np.arange(np.count_nonzero(beside))
                files += [one.catalog.side_files(one.numbers, number) for one in streams]
            self._columns.append(_JoinedColumn(number, width, file))
        self.files = FileList.joined(files)
        self._last_token = joined("num_tokens") - 1
        self.one_run_each = bool((joined("runs") == 1).all())
        self._join_tables(streams)

    def extents(
        self, shard: np.ndarray, start: np.ndarray, count: np.ndarray
    ) -> tuple[Extents, np.ndarray]:
        """The bytes of pieces, each of which is `count` tokens of a shard's file from `start`.

        A piece has one or more runs, and a run has an extent for each column that its shard has.
        The second array holds each piece's first extent, and then the number of extents.
        """
        if len(self._tables) == 1:
            piece, tokens, places = self._cut(self._tables[0], shard, start, count)
        else:
            piece, tokens, places = self._cut_apart(shard, start, count)
        first = np.arange(len(shard) + 1)
        if piece is not None:
            first, shard = offsets(np.bincount(piece, minlength=len(shard))), shard[piece]
        parts = [
            (column.file[shard], offset, tokens * column.width[shard])
            for column, offset in zip(self._columns, places, strict=True)
        ]
        if len(parts) == 1:
            return Extents(*parts[0]), first
        file, offset, size = (np.column_stack(one).ravel() for one in zip(*parts, strict=True))
        first *= len(parts)
        if (present := file >= 0).all():
            return Extents(file, offset, size), first
        return Extents(file[present], offset[present], size[present]), offsets(present)[first]

    def _join_tables(self, streams: Sequence[Stream]) -> None:
        """Set the tables of runs, each shard's table, and its first token's position in it."""
        self._tables: list[Runs] = []
        copied: list[Runs] = []
        tables, origins, position = [], [], 0
        for stream in streams:
            catalog, numbers = stream.catalog, stream.numbers
            runs = catalog.runs.part(*catalog.first_run[[numbers.start, numbers.stop]])
            runs = Runs(runs.position, tuple(runs.offsets[one.number] for one in self._columns))
            edges = catalog.edges[numbers]
            if runs.size <= max(_LARGEST_COPIED, len(edges)):
                edges = edges + (position - runs.position[0])
                position += int(runs.position[-1] - runs.position[0])
                tables.append(np.full(len(edges), -1))
                copied.append(runs)
            else:
                tables.append(np.full(len(edges), len(self._tables)))
                self._tables.append(runs)
            origins.append(edges)
        if copied:
            self._tables.append(Runs.joined(copied, len(self._columns)))
        self._table, self._origin = concatenated(tables) % len(self._tables), concatenated(origins)

    def _cut(self, runs: Runs, shard: np.ndarray, start: np.ndarray, count: np.ndarray) -> _Cut:
        if self.one_run_each:
            parts = RunParts(None, shard, start, count)
        else:
            origin = self._origin[shard]
            run = runs.find(origin + np.minimum(start, self._last_token[shard]))
            parts = runs.cut(run, origin + start, count)
        if parts.piece is not None:
            shard = shard[parts.piece]
        places = [
            offset[parts.run] + parts.skipped * column.width[shard]
            for column, offset in zip(self._columns, runs.offsets, strict=True)
        ]
        return _Cut(parts.piece, parts.tokens, places)

    def _cut_apart(self, shard: np.ndarray, start: np.ndarray, count: np.ndarray) -> _Cut:
        """`_cut`, table by table."""
        table, cuts = self._table[shard], []
        for number, runs in enumerate(self._tables):
            own = np.flatnonzero(table == number)
            cut = self._cut(runs, shard[own], start[own], count[own])
            cuts.append((own if cut.piece is None else own[cut.piece], cut.tokens, *cut.offsets))
        arrays = [concatenated(one) for one in zip(*cuts, strict=True)]
        order = np.argsort(arrays[0], kind="stable")
        piece, tokens, *places = (one[order] for one in arrays)
        return _Cut(piece, tokens, places)
