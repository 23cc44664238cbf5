"""JSON lines, JSON arrays, and indented objects in a row."""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardfeed._errors import DataError
from shardfeed._lazy import pa
from shardfeed._threads import ahead, in_threads
from shardfeed.storage.files import File
from shardfeed.tables import text
from shardfeed.tables.table import Arrays, LineTable, Row, Rows, Table, record_of, valid_records
from shardfeed.tables.text import Advance, Fault, ignore

_SPACE = re.compile(r"[ \t\n]*")
_BATCH = 4096  # records that Python parses for one batch


class _Decimal(float):
    """A JSON number with a fraction, and how it was spelt: as text, 1.50 is not 1.5."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


_decode_as_spelt = json.JSONDecoder(
    parse_float=_Decimal, parse_constant=lambda _: None, strict=False
).decode


class _Block(NamedTuple):
    """Whole lines, and the faults that were met in reading them."""

    line: int
    data: bytes
    faults: list[tuple[int, str]]


class _JsonTable(Table):
    """A key is a column wherever it first appears."""

    format = "json"

    @functools.cached_property
    def first_names(self) -> list[str]:
        return _keys(self.sample())

    def _parsed(
        self, rows: Iterable[tuple[int, Row]], names: Mapping[str, bool], fault: Fault
    ) -> tuple[dict[str, Any], np.ndarray]:
        values: dict[str, list[Any]] = {name: [] for name in names}
        lines = []
        for line, row in rows:
            if isinstance(row, str):
                text.encoded(row, self.file, line)
            try:
                record = record_of(row, _decode_as_spelt)
            except ValueError as error:
                fault(line, str(error))
                continue
            lines.append(line)
            for name, column in values.items():
                column.append(value := record.get(name))
                if names[name] and isinstance(value, list | dict):
                    raise DataError(
                        f"{self.where(line)}: {name!r} holds {_json_text(value)[:60]}. Write one "
                        "plain value."
                    )
        try:
            return {n: _array(column, names[n]) for n, column in values.items()}, np.array(lines)
        except RecursionError:
            raise DataError(f"{self.file} has a value that is nested too deeply.") from None


class JsonDocument(_JsonTable):
    """An array of records or of strings, or objects that take several lines each."""

    @functools.cached_property
    def names(self) -> list[str]:
        return _keys(valid_records(self.rows(None)))

    def rows(
        self, columns: Sequence[str] | None, span: range | None = None, advance: Advance = ignore
    ) -> Rows:
        name = columns[0] if columns else "text"
        for line, value in _Values(self.file, advance):
            yield line, {name: json.loads(value, strict=False)} if value[0] == '"' else value

    def _arrays(self, names: Mapping[str, bool], advance: Advance, fault: Fault) -> Arrays:
        rows = self.rows(None, advance=advance)
        while batch := list(itertools.islice(rows, _BATCH)):
            yield self._parsed(batch, names, fault)


class JsonLines(LineTable, _JsonTable):
    """One record a line. Arrow parses the blocks that are like those before; Python the others."""

    def __init__(self, file: File, late_keys: bool = True) -> None:
        super().__init__(file)
        self._late_keys = late_keys

    @functools.cached_property
    def names(self) -> list[str]:
        if not self._late_keys:
            return self.first_names
        examples = self.sample()
        names = {name for record in examples for name in record}
        for line, block in text.read_blocks(self.file, fault=ignore, checked=False):
            if _parsed_strictly(block, examples, {}) is not None:
                continue
            for number, record in enumerate(valid_records(_lines_of(block, line))):
                if (number < 16 and len(examples) < 256) or not record.keys() <= names:
                    names.update(record)
                    examples.append(record)
        return _keys(examples)

    def rows(
        self, columns: Sequence[str] | None, span: range | None = None, advance: Advance = ignore
    ) -> Rows:
        return text.numbered_lines(self.file, span, advance)

    def _arrays(self, names: Mapping[str, bool], advance: Advance, fault: Fault) -> Arrays:
        first, examples = itertools.islice(self.rows(None), 64), self.sample()
        types = _types(self._parsed(first, dict.fromkeys(names, False), ignore)[0], names)

        def by_arrow(block: _Block) -> tuple[_Block, dict[str, Any], Any, np.ndarray]:
            """The block, the types that were assumed, its table if they suit, and its lines."""
            assumed, data = types, block.data
            ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
            lines = block.line + np.flatnonzero(np.diff(ends, prepend=-1) > 1)
            rows = None if self._late_keys else _parsed_strictly(data, examples, assumed)
            if rows is None:
                self._refuse_late_keys(block)
                rows = _parsed_by_arrow(data, pa.schema(assumed), "ignore")
            return block, assumed, rows, lines

        for block, assumed, rows, lines in in_threads(by_arrow, ahead(self._blocks(advance))):
            for earlier in block.faults:
                fault(*earlier)
            if assumed != types:
                _, _, rows, lines = by_arrow(block)
            if rows is not None and len(rows) == len(lines):
                yield {name: rows[name] for name in names}, lines
                continue
            # The types have changed, or there is a fault whose line Arrow does not tell.
            arrays, lines = self._parsed(_lines_of(block.data, block.line), names, fault)
            types = _types(arrays, names)
            yield arrays, lines

    def _blocks(self, advance: Advance) -> Iterator[_Block]:
        faults: list[tuple[int, str]] = []
        for line, data in text.read_blocks(self.file, advance, lambda *one: faults.append(one)):
            yield _Block(line, data, [*faults])
            faults.clear()

    def _refuse_late_keys(self, block: _Block) -> None:
        records = () if self._late_keys else valid_records(_lines_of(block.data, block.line))
        if late := [key for key in _keys(records) if key not in self.first_names]:
            raise DataError(f"{self.file} has the key {late[0]!r}, which its first lines lack.")


def _keys(records: Iterable[dict]) -> list[str]:
    """A key with half a character in it can be no column's name."""
    keys = dict.fromkeys(key for record in records for key in record)
    return [key for key in keys if not re.search("[\ud800-\udfff]", key)]


def _lines_of(block: bytes, first: int) -> Iterator[tuple[int, Row]]:
    lines = enumerate(block.decode(errors="surrogateescape").split("\n"), first)
    return ((number, line) for number, line in lines if line.strip())


def _parsed_strictly(block: bytes, examples: list[dict], types: Mapping[str, Any]) -> Any:
    """A table, if the block surely has no keys but those of the examples. `types` count first."""
    with contextlib.suppress(pa.ArrowException, OverflowError, UnicodeError):
        rest = [{key: one[key] for key in one if key not in types} for one in [{}, *examples]]
        inferred = {field.name: field.type for field in pa.infer_type(rest)}
        return _parsed_by_arrow(block, pa.schema({**inferred, **types}), "error")
    return None


def _parsed_by_arrow(block: bytes, schema: Any, other_keys: str) -> Any:
    """A table, or None if the lines do not suit the schema."""
    from pyarrow import json as arrow_json

    own = pa.BufferOutputStream()  # Arrow's threads would need the GIL to release Python's bytes
    own.write(block)
    options = arrow_json.ParseOptions(schema, unexpected_field_behavior=other_keys)
    if block.lstrip().startswith(b"{"):
        with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return arrow_json.read_json(own.getvalue(), parse_options=options)
    return None


def _types(arrays: Mapping[str, Any], textual: Mapping[str, bool]) -> dict[str, Any]:
    """The types as which Arrow can parse more such values. Whole numbers are made text later."""
    return {
        name: "string" if textual[name] and array.type != "int64" else array.type
        for name, array in arrays.items()
    }


def _array(values: list[Any], textual: bool) -> Any:
    """Numbers, truth values and lists keep their type if all share it. All else becomes text."""
    seen = set(map(type, values)) - {type(None)}
    if not textual and seen and (seen <= {int, _Decimal} or seen in ({bool}, {list})):
        with contextlib.suppress(pa.ArrowException, OverflowError, ValueError):
            array = pa.array(values)
            if "struct" not in str(array.type):  # which gives each row the keys of the others
                return array
    texts = [v if v is None or isinstance(v, str) else _json_text(v) for v in values]
    return pa.array([None if t is None else t.encode(errors="replace") for t in texts], pa.string())


def _json_text(value: Any) -> str:
    return value.spelling if isinstance(value, _Decimal) else json.dumps(value, ensure_ascii=False)


class _Values:
    """Iterates over a document's records as (first line, JSON text), without holding all of it.

    ijson 3.6 is not used, as it refuses the NaN that `json.dump` writes for a missing value and
    integers over 64 bits, and silently turns half of a character into "?".
    """

    def __init__(self, file: File, advance: Advance) -> None:
        self._file = file
        self._pieces = text.read_pieces(file, min(text.BLOCK, 1 << 18), advance)
        self._parse = json.JSONDecoder(strict=False).raw_decode
        self._text, self._at, self._line = "", 0, 1

    def __iter__(self) -> Iterator[tuple[int, str]]:
        if not self._take("["):
            while self._peek():
                yield self._value()
            return
        while not self._take("]"):
            yield self._value()
            if not self._take(",") and self._peek() != "]":
                raise self._error("the array has no ',' or ']' here")
        if self._peek():
            raise self._error("more follows the array")

    def _value(self) -> tuple[int, str]:
        self._peek()
        while True:
            try:
                end = self._parse(self._text, self._at)[1]
                if end < len(self._text) or not self._read():  # else a number may go on
                    break
            except (ValueError, RecursionError) as error:
                if len(self._text) - self._at > text.LONGEST_RECORD or not self._read():
                    self._move(max(getattr(error, "pos", 0), self._at))
                    raise self._error(getattr(error, "msg", "nested too deeply")) from None
        found = self._line, self._text[self._at : end]
        self._move(end)
        return found

    def _peek(self) -> str:
        """The next character that is not white space; empty at the end of the file."""
        while True:
            self._move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read():
                return self._text[self._at : self._at + 1]

    def _take(self, sign: str) -> bool:
        found = self._peek() == sign
        self._at += found
        return found

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read(self) -> bool:
        """Double what is held, so that a long record is parsed only a few times."""
        pieces, wanted = [], len(self._text) - self._at
        while wanted >= 0 and (piece := next(self._pieces, None)) is not None:
            pieces.append(piece)
            wanted -= len(piece)
        if pieces:
            self._text, self._at = "".join([self._text[self._at :], *pieces]), 0
        return bool(pieces)

    def _error(self, cause: str) -> DataError:
        return DataError(
            f"{self._file}, line {self._line}: not valid JSON ({cause}). The file may be cut "
            "short. Write one whole array of objects, or one object a line."
        )
