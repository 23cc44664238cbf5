"""The values of a corpus's own columns: kept as text, with a kind that gives their type back."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardfeed._lazy import pa, pc
from shardfeed.formats.speech.arrays import StringsWriter
from shardfeed.storage.arrays import chunks
from shardfeed.storage.indexes import IndexWriter
from shardfeed.tables import find_name

NO_VALUE = ("", "n/a", "na", "nan", "null", "none")  # in lower case, among numbers

# A leading zero makes a code, not a number: 007.
_PATTERNS = {
    "int": r"^-?(0|[1-9]\d{0,17})$",
    "float": r"^-?(((0|[1-9]\d{0,17})(\.\d*)?|\.\d+)(e[-+]?\d{1,3})?|inf)$",
    "bool": "^(true|false)$",
}
# A decimal comma, unless it may stand between thousands.
_DECIMAL_COMMA = r"^-?0,\d+$|^-?\d+,(\d\d?|\d{4,})$"
_PARSERS: dict[str, Callable[[str], Any]] = {
    "int": int,
    "float": lambda text: float(text.replace(",", ".")),
    "bool": lambda text: text.lower() == "true",
    "list": json.loads,
}
_ARROW_TYPES = {"int": "int64", "float": "float64", "bool": "bool"}


class OtherColumns(NamedTuple):
    """Some rows of the columns beside the id, the transcript and the language."""

    arrays: Mapping[str, pa.Array]
    typed: bool = True  # False where the file's format has text only, as CSV does

    def texts(self) -> dict[str, pa.Array]:
        """The columns as text. Without types, an empty cell is the only way to write a null."""
        texts = {name: as_text(values) for name, values in self.arrays.items()}
        if self.typed:
            return texts
        return {name: pc.if_else(pc.equal(text, ""), None, text) for name, text in texts.items()}

    def find(self, *names: str) -> pa.Array | None:
        """The first of these columns that there is, as trimmed text without nulls."""
        name = find_name(self.arrays, *names)
        return pc.utf8_trim_whitespace(as_text(self.arrays[name])).fill_null("") if name else None


class ColumnsWriter:
    """Writes other columns to an index, and finds their kinds. One that rows lack is null there."""

    def __init__(self, writer: IndexWriter) -> None:
        self._writer = writer
        self._count = 0
        self._kinds: dict[str, set[str]] = {}
        self._columns: dict[str, tuple[int, StringsWriter]] = {}

    def append(self, count: int, columns: OtherColumns) -> None:
        for name, values in columns.arrays.items():
            kinds = self._kinds.setdefault(name, set())
            if "text" not in kinds and values.null_count < len(values):
                kinds |= _kinds_of(values, columns.typed)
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
        self._writer.facts["columns"] = [(n, _common_kind(k)) for n, k in self._kinds.items()]

    def _append(self, name: str, texts: pa.Array) -> None:
        number, strings = self._columns[name]
        strings.append(texts.fill_null(""))
        nulls = texts.is_null().to_numpy(zero_copy_only=False)
        self._writer.append(f"column{number}_null", nulls, np.bool_)


def parsed(text: str, kind: str) -> Any:
    """The value that `text` stands for in a column of this kind."""
    if kind == "text":
        return text
    return None if text.strip().lower() in NO_VALUE else _PARSERS[kind](text.strip())


def typed(texts: pa.Array, kind: str) -> pa.Array:
    """`parsed`, for an Arrow array. Lists stay JSON."""
    if kind not in _ARROW_TYPES:
        return texts
    texts = pc.ascii_lower(pc.utf8_trim_whitespace(texts))
    absent = pc.is_in(texts, pa.array(NO_VALUE, texts.type))
    texts = pc.replace_substring(texts, ",", ".") if kind == "float" else texts
    return pc.if_else(absent, None, texts).cast(_ARROW_TYPES[kind])


def numbered(values: pa.Array, numbers: dict[Any, int]) -> np.ndarray:
    """Number the values as they first appear, carrying on from `numbers`."""
    encoded = values.dictionary_encode(null_encoding="encode")
    own = [numbers.setdefault(value, len(numbers)) for value in encoded.dictionary.to_pylist()]
    return np.take(np.array(own, np.int32), encoded.indices.to_numpy())


def as_text(values: pa.Array) -> pa.Array:
    """Any values as Arrow strings. Nested ones become JSON."""
    try:
        texts = values.cast(pa.string())
        texts.validate(full=True)
    except pa.ArrowException:
        return _json_texts(values.to_pylist())
    return texts


def columns_of(records: Sequence[Mapping[str, Any]]) -> OtherColumns:
    """The keys of some JSON objects, as columns."""
    names = dict.fromkeys(name for record in records for name in record)
    return OtherColumns({name: _array([one.get(name) for one in records]) for name in names})


def _array(values: list[Any]) -> pa.Array:
    """Of the values' own type if they share one, else of text."""
    types = set(map(type, values)) - {type(None)}
    if types in ({int}, {float}, {int, float}, {bool}, {str}, {list}):
        with contextlib.suppress(pa.ArrowException, OverflowError, UnicodeError):
            return pa.array(values)
    return _json_texts(values)


def _json_texts(values: list[Any]) -> pa.Array:
    def text(value: Any) -> bytes:
        if not isinstance(value, str):
            value = json.dumps(value, ensure_ascii=False, default=str)
        return bytes(value.encode(errors="replace"))

    return pa.array([None if value is None else text(value) for value in values], pa.string())


def _kinds_of(values: pa.Array, typed: bool) -> set[str]:
    """The narrowest kind that holds all of `values`, unless all of them stand for no value."""
    stored = values.type.value_type if pa.types.is_dictionary(values.type) else values.type
    if pa.types.is_floating(stored):
        return {"float"}
    if isinstance(stored, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return {"list"}
    if typed and (pa.types.is_string(stored) or pa.types.is_large_string(stored)):
        return {"text"}
    spellings = pc.ascii_lower(pc.utf8_trim_whitespace(as_text(values).drop_null().unique()))
    spellings = spellings.filter(pc.invert(pc.is_in(spellings, pa.array(NO_VALUE))))
    if not len(spellings):
        return set()
    if pc.any(pc.match_substring_regex(spellings, _DECIMAL_COMMA)).as_py():
        spellings = pc.replace_substring(spellings, ",", ".")
    fits = (
        k for k, p in _PATTERNS.items() if pc.all(pc.match_substring_regex(spellings, p)).as_py()
    )
    return {next(fits, "text")}


def _common_kind(kinds: set[str]) -> str:
    if kinds == {"int", "float"}:
        return "float"
    return next(iter(kinds)) if len(kinds) == 1 else "text"
