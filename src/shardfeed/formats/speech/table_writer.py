"""Builds the indexes that `table.py` reads, a batch of rows at a time."""

import contextlib
import hashlib
import json
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardfeed.formats.speech.arrays import StringsWriter, chunks
from shardfeed.formats.speech.table import NO_VALUE, UNKNOWN, UtteranceTable
from shardfeed.storage.cache import digest
from shardfeed.storage.indexes import IndexWriter

# A leading zero makes a code, not a number: 007.
_PATTERNS = {
    "int": r"^-?(0|[1-9]\d{0,17})$",
    "float": r"^-?(((0|[1-9]\d{0,17})(\.\d*)?|\.\d+)(e[-+]?\d{1,3})?|inf)$",
    "bool": "^(true|false)$",
}


class OtherColumns(NamedTuple):
    """Some rows of the columns that shardfeed keeps without interpreting them."""

    arrays: Mapping[str, pa.Array]
    typed: bool = True  # False where the file's format has text only, as CSV does

    def texts(self) -> dict[str, pa.Array]:
        """The columns as text. Without types, an empty cell is the only way to write a null."""
        texts = {name: as_text(values) for name, values in self.arrays.items()}
        if self.typed:
            return texts
        return {name: pc.if_else(pc.equal(text, ""), None, text) for name, text in texts.items()}


class TableWriter:
    """Takes the ids, transcripts and languages, as Arrow strings without nulls."""

    def __init__(self, writer: IndexWriter) -> None:
        self._writer = writer
        self._ids = StringsWriter(writer, "id")
        self._transcripts = StringsWriter(writer, "transcript")
        self._languages: dict[str, int] = {}
        # One hash an array, so that the result does not depend on where batches end.
        self._hashes = [hashlib.sha256() for _ in range(5)]

    def __len__(self) -> int:
        return self._ids.count

    def append(self, ids: pa.Array, transcripts: pa.Array, languages: pa.Array) -> None:
        numbers = numbered(_or_unknown(languages), self._languages)
        arrays = (*self._ids.append(ids), *self._transcripts.append(transcripts), numbers)
        for running, array in zip(self._hashes, arrays, strict=True):
            running.update(array.data)
        blank = pc.binary_length(pc.utf8_trim_whitespace(transcripts)).to_numpy() == 0
        self._writer.append("language", numbers, np.int32)
        self._writer.append("blank", blank, np.bool_)

    def finish(self) -> None:
        hashes, languages = [one.hexdigest() for one in self._hashes], [*self._languages]
        self._writer.facts.update(languages=languages, digest=digest([hashes, languages]))


class ColumnKinds:
    """Finds the kind of each column, as `TableColumn` has it, from all of its batches."""

    def __init__(self) -> None:
        self._seen: dict[str, set[str]] = {}

    def add(self, columns: OtherColumns) -> None:
        for name, values in columns.arrays.items():
            kinds = self._seen.setdefault(name, set())
            if "text" not in kinds and values.null_count < len(values):
                kinds |= _kinds_of(values, columns.typed)

    def common(self) -> dict[str, str]:
        return {name: _common_kind(kinds) for name, kinds in self._seen.items()}


class ColumnsWriter:
    """Takes any other columns. One that some rows lack is null there."""

    def __init__(self, writer: IndexWriter) -> None:
        self._writer = writer
        self._count = 0
        self._kinds = ColumnKinds()
        self._columns: dict[str, tuple[int, StringsWriter]] = {}

    def append(self, count: int, columns: OtherColumns) -> None:
        self._kinds.add(columns)
        for name in columns.arrays:
            if name not in self._columns:
                number = len(self._columns)
                self._columns[name] = number, StringsWriter(self._writer, f"column{number}")
                for chunk in chunks(self._count):
                    self._append(name, pa.nulls(chunk.stop - chunk.start, pa.string()))
        texts = columns.texts()
        for name in self._columns:
            self._append(name, texts.get(name, pa.nulls(count, pa.string())))
        self._count += count

    def finish(self) -> None:
        self._writer.facts["columns"] = [*self._kinds.common().items()]

    def _append(self, name: str, texts: pa.Array) -> None:
        number, strings = self._columns[name]
        strings.append(texts.fill_null(""))
        nulls = texts.is_null().to_numpy(zero_copy_only=False)
        self._writer.append(f"column{number}_null", nulls, np.bool_)


def write_groups(writer: IndexWriter, table: UtteranceTable, name: str) -> None:
    """Number the values of a column as they first appear."""
    values: dict[str, int] = {}
    column = None if table.is_language(name) else table.column(name, " to group by")
    for chunk in chunks(len(table)):
        if column is None:
            texts = pa.array(table.languages).take(table.language_numbers[chunk])
        else:
            texts = column.texts.arrow()[chunk].cast(pa.large_string())
        writer.append("codes", numbered(_or_unknown(pc.utf8_trim_whitespace(texts)), values), "i4")
    writer.facts["values"] = [*values]


def numbered(values: pa.Array, numbers: dict[Any, int]) -> np.ndarray:
    """Number the values as they first appear, carrying on from `numbers`."""
    encoded = values.dictionary_encode()
    own = [numbers.setdefault(value, len(numbers)) for value in encoded.dictionary.to_pylist()]
    codes: np.ndarray = np.array(own, np.int32)[encoded.indices.to_numpy()]
    return codes


def as_text(values: pa.Array) -> pa.Array:
    """Any values as Arrow strings. Nested ones become JSON."""
    try:
        texts = values.cast(pa.string())
        texts.validate(full=True)
    except pa.ArrowException:
        return _json_texts(values.to_pylist())
    return texts


def columns_of(records: Sequence[Mapping[str, Any]], without: Container[str] = ()) -> OtherColumns:
    """The keys of some JSON objects, as columns."""
    names = dict.fromkeys(name for record in records for name in record if name not in without)
    return OtherColumns({name: _array([one.get(name) for one in records]) for name in names})


def _array(values: list[Any]) -> pa.Array:
    """Of the values' own type if they share one, else of text."""
    if set(map(type, values)) - {type(None)} in ({int}, {float}, {int, float}, {bool}, {str}):
        with contextlib.suppress(pa.ArrowException, OverflowError, UnicodeError):
            return pa.array(values)
    return _json_texts(values)


def _json_texts(values: list[Any]) -> pa.Array:
    def text(value: Any) -> bytes:
        if not isinstance(value, str):
            value = json.dumps(value, ensure_ascii=False, default=str)
        return bytes(value.encode(errors="replace"))

    return pa.array([None if value is None else text(value) for value in values], pa.string())


def _or_unknown(texts: pa.Array) -> pa.Array:
    return pc.if_else(pc.equal(texts, ""), UNKNOWN, texts)


def _kinds_of(values: pa.Array, typed: bool) -> set[str]:
    """The narrowest kind that holds all of `values`, unless all of them stand for no value."""
    stored = values.type.value_type if pa.types.is_dictionary(values.type) else values.type
    if pa.types.is_floating(stored):
        return {"float"}
    if typed and (pa.types.is_string(stored) or pa.types.is_large_string(stored)):
        return {"text"}
    spellings = pc.ascii_lower(pc.utf8_trim_whitespace(as_text(values).drop_null().unique()))
    spellings = spellings.filter(pc.invert(pc.is_in(spellings, pa.array(NO_VALUE))))
    if not len(spellings):
        return set()
    fits = (
        k for k, p in _PATTERNS.items() if pc.all(pc.match_substring_regex(spellings, p)).as_py()
    )
    return {next(fits, "text")}


def _common_kind(kinds: set[str]) -> str:
    if kinds == {"int", "float"}:
        return "float"
    return next(iter(kinds)) if len(kinds) == 1 else "text"
