"""The indexes that shardfeed 0.1 published beside token data. They spare each node a scan."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from shardfeed.datasets.tokens.shards import Stream
from shardfeed.formats.tokens.base import Note
from shardfeed.order.packing import PackedRows
from shardfeed.storage import published
from shardfeed.storage.arrays import chunks
from shardfeed.storage.cache import private_folder
from shardfeed.storage.indexes import Index

_ROWS_AT_ONCE = 1 << 14


def old_documents(stream: Stream) -> Index | None:
    """Its `starts` leave out the empty documents, and `empty` says how many others precede each."""
    return _fetched("documents-1", stream, None)


def all_starts(old: Index) -> Iterator[np.ndarray]:
    """The starts of `old_documents` and of the empty ones, and then the stream's end."""
    return (old["starts"][places] for places in _with_empty(old))


def old_kept(
    stream: Stream, conditions: list[str], reads_columns: bool, facts: dict[str, Any]
) -> Iterator[tuple[np.ndarray, np.ndarray]] | None:
    """The spans of the documents that meet some conditions. `facts` gains how many do not."""
    old = _fetched("filter-1", stream, conditions, *["columns_file"] * reads_columns)
    if old is None:
        return None
    facts["left_out"] = old.facts["left_out"]
    return _kept_spans(old)


def old_plan(
    stream: Stream, seq_len: int, settings: dict[str, Any], facts: dict[str, Any]
) -> Iterator[PackedRows] | None:
    """The rows of a packing plan. `facts` gains what it says of its losses."""
    old = _fetched("pack-1", stream, [seq_len, settings] if settings else seq_len)
    if old is None:
        return None
    facts.update(old.facts)
    firsts = old["first_piece"]
    edges = (firsts[row : row + _ROWS_AT_ONCE + 1] for row in range(0, len(firsts), _ROWS_AT_ONCE))
    return (
        PackedRows(np.diff(own), old["position"][own[0] : own[-1]], old["stored"][own[0] : own[-1]])
        for own in edges
    )


def _kept_spans(old: Index) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    places = np.zeros(0, np.int64)
    for more in _with_empty(old):
        places = np.append(places[-1:], more)  # a length shows only at the next document
        yield old["starts"][places[:-1]], np.diff(old["tokens_before"][places])


def _with_empty(old: Index) -> Iterator[np.ndarray]:
    """Each place in `starts`, once more for each empty document that precedes it."""
    for chunk in chunks(len(old["starts"])):
        places = np.arange(chunk.start, chunk.stop)
        first, end = np.searchsorted(old["empty"], [chunk.start, chunk.stop])
        yield np.sort(np.append(places, old["empty"][first:end]))


def _fetched(kind: str, stream: Stream, settings: object, *more_files: str) -> Index | None:
    # That release did not find the documents that position_ids or an attention_mask tell apart.
    if stream.paired or any(map(stream.catalog.noted, (Note.POSITIONS, Note.UNPADDED))):
        return None
    files = stream.catalog.files_of(stream.numbers, "file", "index_file", *more_files)
    separator = None if stream.records["indexed"].all() else stream.separator
    path = published.path_of(kind, files, [stream.identity, separator, settings])
    if files[0].store.stat(path) is None:  # as it nearly always is
        return None
    with tempfile.TemporaryDirectory(dir=private_folder("scratch")) as scratch:
        writer = published.fetch(path, files, folder := Path(scratch) / kind)
        if writer is None:
            return None
        writer.finish(kind, files)
        return Index(folder)  # it is mapped, and so outlives its folder
