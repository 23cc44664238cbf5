"""`Corpus.where`: the documents that meet some conditions, as a cached index."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shardfeed._errors import DataError
from shardfeed._progress import progress
from shardfeed.datasets.tokens.document_index import stream_index
from shardfeed.datasets.tokens.documents import Documents, documents
from shardfeed.datasets.tokens.scanning import DocumentFinder
from shardfeed.datasets.tokens.shards import Stream
from shardfeed.storage.indexes import IndexWriter

if TYPE_CHECKING:
    from shardfeed.datasets.filters import Condition

_LENGTH = "length"

# Some documents' positions, and their columns. Empty documents are among them.
_Chunk = tuple[np.ndarray, dict[str, Any]]


class DocumentSelection(NamedTuple):
    """Which documents a corpus has: those of the stream that meet all the conditions."""

    stream: Stream
    conditions: tuple["Condition", ...] = ()

    def __str__(self) -> str:
        texts = " and ".join(repr(condition.text) for condition in self.conditions)
        return f"{self.stream} where {texts}" if texts else str(self.stream)

    def documents(self, needed_by: str) -> Documents:
        if not self.conditions or not self.stream.paths:
            return documents(self.stream, needed_by)
        self.stream.require_documents(needed_by)
        return KeptDocuments(self.stream, self.conditions)


class KeptDocuments(Documents):
    """The documents that meet some conditions. Unlike all of a stream's, they have gaps between."""

    def __init__(self, stream: Stream, conditions: Sequence["Condition"]) -> None:
        names = sorted({name for one in conditions for name in one.columns} - {_LENGTH})

        def build(writer: IndexWriter) -> None:
            chunks = _with_columns(stream, conditions, names) if names else _with_lengths(stream)
            _write(writer, stream, conditions, chunks)

        texts = [one.text for one in conditions]
        index = stream_index("filter-1", stream, texts, build, reads_columns=bool(names))
        self.starts = index["starts"]  # of each, and then the stream's end
        self.tokens_before = index["tokens_before"]  # the kept tokens before each, and then all
        self.empty = index["empty"]
        self.count, self.num_tokens = len(self.starts) - 1, int(self.tokens_before[-1])
        self.left_out: int = index.facts["left_out"]  # documents
        self.fingerprint: str = index.facts["fingerprint"]  # of `starts`; part of stored states

    def positions(self, numbers: np.ndarray) -> np.ndarray:
        return np.asarray(self.starts[numbers])

    def spans(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.starts[numbers], self.tokens_before[numbers + 1] - self.tokens_before[numbers]


def _write(
    writer: IndexWriter, stream: Stream, conditions: Sequence["Condition"], chunks: Iterator[_Chunk]
) -> None:
    count = tokens = left_out = 0
    fingerprint = hashlib.blake2b(digest_size=8)
    writer.append("tokens_before", [0])
    writer.append("empty", [])
    with progress("Filtering documents", stream.num_tokens, "tokens") as advance:
        for positions, columns in chunks:
            results = [condition.evaluate(columns, len(positions)) for condition in conditions]
            kept = np.logical_and.reduce(results)
            lengths = columns[_LENGTH][kept]
            filled = lengths > 0
            starts = positions[kept][filled].astype("<i8")
            writer.append("starts", starts)
            writer.append("tokens_before", tokens + np.cumsum(lengths[filled]))
            writer.append("empty", count + np.cumsum(filled)[~filled])
            fingerprint.update(starts.tobytes())
            count, tokens = count + len(starts), tokens + int(lengths.sum())
            left_out += len(kept) - len(lengths)
            advance(int(columns[_LENGTH].sum()))
    writer.append("starts", [stream.num_tokens])
    writer.facts.update(left_out=left_out, fingerprint=fingerprint.hexdigest())


def _with_lengths(stream: Stream) -> Iterator[_Chunk]:
    every, first = documents(stream, "where()"), 0
    for positions, lengths in every.chunks():
        end = first + len(lengths)
        low, high = np.searchsorted(every.empty, [first, end + (end == every.count)])
        places = every.empty[low:high] - first
        yield np.insert(positions, places, 0), {_LENGTH: np.insert(lengths, places, 0)}
        first = end


def _with_columns(
    stream: Stream, conditions: Sequence["Condition"], names: Sequence[str]
) -> Iterator[_Chunk]:
    for shard in stream.shards:
        stored = shard._stored.columns.names if shard._stored.columns else ()
        available = dict.fromkeys([_LENGTH, *stored])
        for condition in conditions:
            condition.check_columns(available, shard.path)

    # A table has a row for each document of its file, also where a split has cut the file.
    before = int(stream.starts[0])
    whole = stream.between(-before, int(stream.records["num_tokens"].sum()) - before)
    with closing(DocumentFinder(whole, range(len(whole.paths)))) as finder:
        for number, shard in enumerate(stream.shards):
            starts = np.concatenate(list(finder.starts(number)))
            lengths = np.diff(starts, append=whole.lengths[number])
            end = shard.start + shard.num_tokens
            inside = (starts >= shard.start) & ((starts < end) | (end == whole.lengths[number]))
            positions = starts + (whole.edges[number] - before)
            for rows, table in _tables(shard._stored.columns, names, len(starts), shard.path):
                table = table.filter(inside[rows])
                columns = {name: table[name] for name in names}
                yield (
                    positions[rows][inside[rows]],
                    {**columns, _LENGTH: lengths[rows][inside[rows]]},
                )


def _tables(
    columns: Any, names: Sequence[str], count: int, path: str
) -> Iterator[tuple[slice, Any]]:
    """A file's columns in chunks, each with the documents that it describes."""
    rows = 0
    for table in columns.read(names):
        rows += len(table)
        if rows <= count:
            yield slice(rows - len(table), rows), table
    if rows != count:
        raise DataError(
            f"{columns.file} has {rows:,} rows, but {path} has {count:,} documents, so they cannot "
            "be matched. Check eos and bos, or prepare the data again."
        )
