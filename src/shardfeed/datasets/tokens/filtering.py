"""`Corpus.where`: the selection of a corpus's documents that meet some conditions."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shardfeed._errors import ConfigError, DataError
from shardfeed._progress import progress
from shardfeed.datasets.selection import FILTERED, Selection
from shardfeed.datasets.tokens.document_index import stream_index
from shardfeed.datasets.tokens.documents import Documents, documents
from shardfeed.datasets.tokens.scanning import DocumentFinder
from shardfeed.datasets.tokens.shards import Shard, Stream
from shardfeed.storage.arrays import chunks
from shardfeed.storage.indexes import Index, IndexWriter

if TYPE_CHECKING:
    from shardfeed.datasets.filters import Condition

# `length` counts tokens. Where a table has another column of that name, these tell the two apart.
_LENGTH, _COUNTED, _STORED = "length", "document.length", "stored.length"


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
        every = _AllDocuments(self.stream, documents(self.stream, needed_by))
        return KeptDocuments(Selection.of(every, _Where(self.conditions)))


@dataclass(frozen=True)
class _AllDocuments:
    """The `Population` of a stream."""

    stream: Stream
    documents: Documents
    reasons = ()

    def __len__(self) -> int:
        return self.documents.count

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        return self.documents.spans(rows)[1]

    def unusable(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {}

    def derived_index(
        self, kind: str, settings: object, build: Callable[[IndexWriter], None]
    ) -> Index:
        return stream_index(kind, self.stream, settings, build, reads_columns=True)


class KeptDocuments(Documents):
    """The documents of a selection. Unlike all of a stream's, they have gaps between."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        index = selection.population.derived_index("kept-2", selection.key, self._build)
        super().__init__(index["starts"], index["empty"], selection.total)
        self.tokens_before = index["tokens_before"]  # the kept tokens before each, and then all
        self.left_out = len(selection.population) - self.count  # documents
        self.fingerprint: str = index.facts["fingerprint"]  # part of stored states

    def spans(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._starts[numbers], self.tokens_before[numbers + 1] - self.tokens_before[numbers]

    def tokens_until(self, cuts: Sequence[int] | np.ndarray) -> np.ndarray:
        """How many kept tokens precede each of these boundaries between documents."""
        return np.asarray(self.tokens_before[np.searchsorted(self._starts, cuts)])

    def _build(self, writer: IndexWriter) -> None:
        population, rows = self._selection.population, self._selection.rows
        fingerprint, tokens = hashlib.blake2b(digest_size=8), 0
        writer.append("tokens_before", [0])
        writer.append("empty", [])
        for chunk in chunks(len(rows)):
            positions, lengths = population.documents.spans(rows[chunk])
            writer.append("starts", positions)
            writer.append("tokens_before", tokens + np.cumsum(lengths))
            writer.append("empty", chunk.start + np.flatnonzero(lengths == 0))
            fingerprint.update(positions[lengths > 0].astype("<i8").tobytes())
            tokens += int(lengths.sum())
        writer.append("starts", [population.stream.num_tokens])
        writer.facts["fingerprint"] = fingerprint.hexdigest()


@dataclass(frozen=True)
class _Where:
    """The `Rule` that keeps the documents which meet all the conditions."""

    conditions: Sequence["Condition"]
    count = 1

    @property
    def key(self) -> object:
        return ["where", *(condition.text for condition in self.conditions)]

    def bind(self, population: _AllDocuments) -> Callable[[np.ndarray], np.ndarray]:
        stream = population.stream
        if self._names <= {_LENGTH, _COUNTED} and _LENGTH not in _columns_of(stream.shard(0)):
            return lambda rows: np.where(self._meet({}, population.lengths(rows)), 0, FILTERED)

        kept, done = np.zeros(len(population), bool), 0
        with progress("Filtering documents", len(kept), "documents") as advance:
            for shard, columns, count in self._tables(stream):
                lengths = population.lengths(np.arange(done, done + count))
                if _LENGTH in self._names and _STORED in columns:
                    _check_lengths(shard, columns[_STORED], lengths)
                kept[done : done + count] = self._meet(columns, lengths)
                done += count
                advance(count)
        return lambda rows: np.where(kept[rows], 0, FILTERED)

    @property
    def _names(self) -> set[str]:
        return {name for condition in self.conditions for name in condition.columns}

    def _meet(self, columns: dict[str, Any], lengths: np.ndarray) -> Any:
        columns = {**columns, _LENGTH: lengths, _COUNTED: lengths}
        return np.logical_and.reduce(
            [one.evaluate(columns, len(lengths)) for one in self.conditions]
        )

    def _tables(self, stream: Stream) -> Iterator[tuple[Shard, dict[str, Any], int]]:
        """The stored columns that the conditions need, for so many documents at a time."""
        for shard in stream.shards:
            stored = _columns_of(shard)
            available = [_LENGTH, *stored, *([_STORED] if _LENGTH in stored else [])]
            for condition in self.conditions:
                condition.check_columns(dict.fromkeys([*available, _COUNTED]), shard.path)

        # A table has a row for each document of its file, also where a split has cut the file.
        before = int(stream.starts[0])
        whole = stream.between(-before, int(stream.records["num_tokens"].sum()) - before)
        with closing(DocumentFinder(whole, range(len(whole.paths)))) as finder:
            for number, shard in enumerate(stream.shards):
                starts = np.concatenate(list(finder.starts(number)))
                end = shard.start + shard.num_tokens
                inside = (starts >= shard.start) & ((starts < end) | (end == whole.lengths[number]))
                names = {name: name for name in self._names - {_LENGTH, _COUNTED, _STORED}}
                if _LENGTH in _columns_of(shard) and self._names & {_LENGTH, _STORED}:
                    names[_STORED] = _LENGTH
                if not names:
                    yield shard, {}, int(inside.sum())
                    continue
                for table in _rows_inside(shard, sorted(names.values()), inside):
                    yield shard, {name: table[column] for name, column in names.items()}, len(table)


def _columns_of(shard: Shard) -> tuple[str, ...]:
    return shard._stored.columns.names if shard._stored.columns else ()


def _rows_inside(shard: Shard, names: Sequence[str], inside: np.ndarray) -> Iterator[Any]:
    """Chunks of a file's columns, with the rows for which `inside` is true."""
    columns, rows = shard._stored.columns, 0
    assert columns is not None
    for table in columns.read(names):
        rows += len(table)
        if rows <= len(inside):
            yield table.filter(inside[rows - len(table) : rows])
    if rows != len(inside):
        raise DataError(
            f"{columns.file} has {rows:,} rows, but {shard.path} has {len(inside):,} documents, so "
            "they cannot be matched. Check eos and bos, or prepare the data again."
        )


def _check_lengths(shard: Shard, stored: Any, lengths: np.ndarray) -> None:
    if not np.array_equal(stored.to_numpy(), lengths):
        raise ConfigError(
            f"{shard.path} has a column 'length' that differs from its documents' numbers of "
            f"tokens, so where() cannot tell which is meant. Write {_STORED} for the column, or "
            f"{_COUNTED} for the number of tokens."
        )
