"""`Corpus.where`: the selection of a corpus's documents that meet some conditions."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shardfeed._errors import ConfigError
from shardfeed._lazy import pa
from shardfeed._progress import progress
from shardfeed.datasets.selection import FILTERED, UNKNOWN, Selection, sorted_parts, usual_spellings
from shardfeed.datasets.tokens.columns import columns_of, document_tables
from shardfeed.datasets.tokens.document_index import stream_index
from shardfeed.datasets.tokens.documents import Documents, documents
from shardfeed.datasets.tokens.migration import old_kept
from shardfeed.datasets.tokens.shards import Shard, Stream
from shardfeed.storage.arrays import chunks
from shardfeed.storage.indexes import Index, IndexWriter
from shardfeed.tables import plain_spelling

if TYPE_CHECKING:
    from shardfeed.datasets.filters import Condition

# `length` counts tokens. Where a table has another column of that name, these tell the two apart.
_LENGTH, _COUNTED, _STORED = "length", "document.length", "stored.length"
_MOST_GROUPS = 100_000


class Group(NamedTuple):
    """The condition of a part of `by`."""

    column: str
    value: str

    @property
    def text(self) -> str:
        return f"by({self.column!r}) is {self.value!r}"


class Exclusion(NamedTuple):
    """The documents with these numbers in a selection, or all of them."""

    among: "DocumentSelection"
    numbers: np.ndarray | None = None
    checksum: str | None = None  # of the numbers


class DocumentSelection(NamedTuple):
    """Which documents a corpus has: those of the stream that meet all the conditions.

    Those of `exclusions` stay among them, and are hidden only as they are read.
    """

    stream: Stream
    conditions: tuple["Condition | Group", ...] = ()
    exclusions: tuple[Exclusion, ...] = ()

    def __str__(self) -> str:
        texts = " and ".join(map(repr, self.texts))
        return f"{self.stream} where {texts}" if texts else str(self.stream)

    @property
    def texts(self) -> list[str]:
        return [condition.text for condition in self.conditions]

    def meeting(self, condition: "Condition | Group") -> "DocumentSelection":
        return self._replace(conditions=(*self.conditions, condition))

    def documents(self, needed_by: str) -> Documents:
        if not self.conditions or not self.stream.paths:
            return documents(self.stream, needed_by)
        self.stream.require_documents(needed_by)
        return KeptDocuments(self)

    def groups(self, column: str) -> list[Group]:
        """Those that hold any tokens, sorted by their values."""
        rule = _ByColumn(self.stream, column)
        parts = zip(rule.names, self.selected().divided(rule), strict=False)
        return [Group(column, name) for name, part in parts if part.total]

    def selected(self) -> Selection:
        every = _AllDocuments(self.stream, documents(self.stream, "Selecting documents"))
        conditions = [one for one in self.conditions if not isinstance(one, Group)]
        selection = Selection.of(every, _Meets(conditions) if conditions else None)
        for group in self.conditions:
            if isinstance(group, Group):
                rule = _ByColumn(self.stream, group.column)
                selection = selection.divided(rule)[rule.part_of(group.value)]
        return selection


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

    def __init__(self, selection: DocumentSelection) -> None:
        self._selection, stream = selection, selection.stream
        index = stream_index("kept-3", stream, selection.texts, self._build, reads_columns=True)
        self.tokens_before = index["tokens_before"]  # the kept tokens before each, and then all
        super().__init__(index["starts"], index["empty"], int(self.tokens_before[-1]))
        self.left_out: int = index.facts["left_out"]  # documents
        self.fingerprint: str = index.facts["fingerprint"]  # part of stored states

    def spans(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._starts[numbers], self.tokens_before[numbers + 1] - self.tokens_before[numbers]

    def in_stream(self, numbers: np.ndarray) -> np.ndarray:
        return np.asarray(self._rows.rows[numbers])

    def tokens_until(self, cuts: Sequence[int] | np.ndarray) -> np.ndarray:
        """How many kept tokens precede each of these boundaries between documents."""
        return np.asarray(self.tokens_before[np.searchsorted(self._starts, cuts)])

    @cached_property
    def _rows(self) -> Selection:
        return self._selection.selected()

    def _build(self, writer: IndexWriter) -> None:
        fingerprint, count, tokens = hashlib.blake2b(digest_size=8), 0, 0
        writer.append("tokens_before", [0])
        writer.append("empty", [])
        for positions, lengths in self._published(writer.facts) or self._spans(writer.facts):
            writer.append("starts", positions)
            writer.append("tokens_before", tokens + np.cumsum(lengths))
            writer.append("empty", count + np.flatnonzero(lengths == 0))
            fingerprint.update(positions[lengths > 0].astype("<i8").tobytes())
            count, tokens = count + len(lengths), tokens + int(lengths.sum())
        writer.append("starts", [self._selection.stream.num_tokens])
        writer.facts["fingerprint"] = fingerprint.hexdigest()

    def _spans(self, facts: dict[str, Any]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        every, rows = self._rows.population.documents, self._rows.rows
        facts["left_out"] = every.count - len(rows)
        return (every.spans(rows[chunk]) for chunk in chunks(len(rows)))

    def _published(self, facts: dict[str, Any]) -> Iterator[tuple[np.ndarray, np.ndarray]] | None:
        stream, conditions, _ = self._selection
        used = {name for one in conditions if not isinstance(one, Group) for name in one.columns}
        if _LENGTH in used and _LENGTH in columns_of(stream.shard(0)):  # it may be refused now
            return None
        return old_kept(stream, self._selection.texts, bool(used - {_LENGTH}), facts)


class _ByColumn:
    """The `Rule` with a part for each value of a column, and then an empty one."""

    def __init__(self, stream: Stream, column: str) -> None:
        self._stream, self._column, self.key = stream, column, ["by", column]
        self._index = stream_index("groups-1", stream, column, self._build, reads_columns=True)
        spellings = usual_spellings(self._index["codes"], self._index.facts["values"])
        self.names, self._parts = sorted_parts(spellings)
        self.count = len(self.names) + 1

    def part_of(self, value: str) -> int:
        """A part of a split may spell a value otherwise, or lack it."""
        return [*map(plain_spelling, self.names), plain_spelling(value)].index(
            plain_spelling(value)
        )

    def bind(self, population: _AllDocuments) -> Callable[[np.ndarray], np.ndarray]:
        return lambda rows: self._parts[self._index["codes"][rows]]

    def _build(self, writer: IndexWriter) -> None:
        import pyarrow.compute as pc

        values: dict[str, int] = {}
        for shard, table in document_tables(self._stream, [self._column]):
            try:
                texts = pc.utf8_trim_whitespace(table[self._column].cast(pa.large_string()))
            except pa.ArrowException:
                raise ConfigError(
                    f"by() cannot group by {self._column!r}, which is {table[self._column].type} "
                    f"in {shard.path}. Name a column of text or numbers."
                ) from None
            encoded = texts.fill_null("").combine_chunks().dictionary_encode()
            found = (value or UNKNOWN for value in encoded.dictionary.to_pylist())
            codes = np.array([values.setdefault(value, len(values)) for value in found], np.int32)
            writer.append("codes", codes[encoded.indices.to_numpy()], np.int32)
            if len(values) > _MOST_GROUPS:
                raise ConfigError(
                    f"by() would make over {_MOST_GROUPS:,} corpora of {self._stream}, one for "
                    f"each value of {self._column!r}. Name another column, or use where()."
                )
        writer.facts["values"] = [*values]


@dataclass(frozen=True)
class _Meets:
    """The `Rule` that keeps the documents which meet all the conditions."""

    conditions: Sequence["Condition"]
    count = 1

    @property
    def key(self) -> object:
        return ["where", *(condition.text for condition in self.conditions)]

    def bind(self, population: _AllDocuments) -> Callable[[np.ndarray], np.ndarray]:
        stream = population.stream
        used = {name for condition in self.conditions for name in condition.columns}
        stored = columns_of(stream.shard(0))
        available = [_LENGTH, *stored, *[_STORED] * (_LENGTH in stored), _COUNTED]
        for condition in self.conditions:
            condition.check_columns(dict.fromkeys(available), stream.paths[0])
        names = {name: _LENGTH if name == _STORED else name for name in used - {_LENGTH, _COUNTED}}
        if _LENGTH in used and all(_LENGTH in columns_of(shard) for shard in stream.shards):
            names[_STORED] = _LENGTH
        if not names:
            return lambda rows: np.where(self._meet({}, population.lengths(rows)), 0, FILTERED)

        kept, done = np.zeros(len(population), bool), 0
        with progress("Filtering documents", len(kept), "documents") as advance:
            for shard, table in document_tables(stream, sorted({*names.values()})):
                lengths = population.lengths(np.arange(done, done + len(table)))
                columns = {name: table[column] for name, column in names.items()}
                if _LENGTH in used and _STORED in columns:
                    _check_lengths(shard, columns[_STORED], lengths)
                kept[done : done + len(table)] = self._meet(columns, lengths)
                done += len(table)
                advance(len(table))
        return lambda rows: np.where(kept[rows], 0, FILTERED)

    def _meet(self, columns: dict[str, Any], lengths: np.ndarray) -> Any:
        columns = {**columns, _LENGTH: lengths, _COUNTED: lengths}
        return np.logical_and.reduce(
            [one.evaluate(columns, len(lengths)) for one in self.conditions]
        )


def _check_lengths(shard: Shard, stored: Any, lengths: np.ndarray) -> None:
    if not np.array_equal(stored.to_numpy(), lengths):
        raise ConfigError(
            f"{shard.path} has a column 'length' that differs from its documents' numbers of "
            f"tokens, so where() cannot tell which is meant. Write {_STORED} for the column, or "
            f"{_COUNTED} for the number of tokens."
        )
