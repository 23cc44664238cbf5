"""JSON records as Arrow columns: parsed by Arrow where their types are regular, else by Python."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import json as arrow_json

from shardfeed._errors import DataError
from shardfeed.formats.json_documents import JsonDocument
from shardfeed.formats.lines import not_utf8
from shardfeed.storage.files import File

Texts = Iterable[tuple[int, bytes]]  # each record's line, and its JSON
_Part = tuple[dict[str, Any], np.ndarray]  # Arrow arrays by key, and the rows' lines

_SAMPLE = 64  # records


class JsonRecords:
    """The records of one file. The `first` give the names, and the types that Arrow is to expect.

    `skip` is told of each line that is no record. Without it, such a line is a `DataError`.
    """

    def __init__(self, file: File, first: Texts, skip: Callable[[str], None] | None) -> None:
        self.is_document = isinstance(first, JsonDocument)
        self._file = file
        self._skip = skip
        faults: list[str] = []
        records = list(self._records(itertools.islice(first, _SAMPLE), faults.append))
        if faults and not (skip and records):
            raise DataError(faults[0])
        self._types: dict[str, set[type]] = {}
        for _, record in records:
            for key, value in record.items():
                self._types.setdefault(key, set()).add(type(value))
        self.names = list(self._types)

    def parse_lines(self, block: bytes, line: int, names: Mapping[str, bool]) -> _Part:
        """As `parse`, but faster, for a block of JSON lines that begins on `line`."""
        schemas = [
            pa.schema({n: _expected_type(self._types.get(n, set()), names[n], wide) for n in names})
            for wide in (False, True)  # whole numbers in the sample may be followed by fractions
        ]
        ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n"))
        lines = line + np.flatnonzero(np.diff(ends, prepend=-1) > 1)
        rows = _parse_quickly(block, schemas)
        if rows is not None and len(rows) == len(lines):
            return {name: rows[name] for name in names}, lines
        # The types are mixed, or there is a fault whose line Arrow does not tell.
        return self.parse(enumerate(block.split(b"\n"), line), names)

    def parse(self, texts: Texts, names: Mapping[str, bool]) -> _Part:
        """`names` are the keys to read, each with whether it is wanted as text."""
        values: dict[str, list[Any]] = {name: [] for name in names}
        lines = []
        for line, record in self._records(texts, self._skip):
            lines.append(line)
            for name, column in values.items():
                value = record.get(name)
                if names[name] and isinstance(value, list | dict):
                    raise DataError(
                        f"{self._file}, line {line}: {name!r} holds {_json_text(value)[:60]}. "
                        "Write one plain value."
                    )
                column.append(value)
        return {n: _json_column(column, names[n]) for n, column in values.items()}, np.array(lines)

    def _records(
        self, texts: Texts, skip: Callable[[str], None] | None
    ) -> Iterator[tuple[int, dict]]:
        decoder = json.JSONDecoder(parse_float=_Decimal, parse_constant=lambda _: None)
        for line, text in texts:
            if not text.strip():
                continue
            try:
                record = decoder.decode(text.decode())
                cause = "not a JSON object"
            except UnicodeDecodeError as error:
                raise DataError(f"{self._file}, line {line}: {not_utf8(error)}") from None
            except (ValueError, RecursionError) as error:
                record, cause = None, f"not valid JSON ({getattr(error, 'msg', error)})"
            if isinstance(record, dict):
                yield line, record
                continue
            message = (
                f"{self._file}, line {line}: {cause}: {text.decode()[:60]!r}. Write one whole "
                "object for each record."
            )
            if skip is None:
                raise DataError(message)
            skip(message)


class _Decimal(str):
    """A JSON number with a fraction, as it was spelt: as text, 1.50 is not 1.5."""


def _expected_type(seen: set[type], textual: bool, wide: bool) -> pa.DataType:
    """The type as which Arrow parses a JSON key whose first values had the types `seen`."""
    seen = seen - {type(None)}
    if seen == {int} and (textual or not wide):
        return pa.int64()
    if textual or not seen:
        return pa.string()
    return (
        pa.float64() if seen <= {int, _Decimal} else pa.bool_() if seen == {bool} else pa.string()
    )


def _parse_quickly(block: bytes, schemas: Iterable[pa.Schema]) -> pa.Table | None:
    """JSON lines by the first of the schemas that fits them."""
    whole = arrow_json.ReadOptions(use_threads=False, block_size=len(block) + 1)
    for schema in schemas if block.lstrip().startswith(b"{") else ():
        options = arrow_json.ParseOptions(schema, unexpected_field_behavior="ignore")
        with contextlib.suppress(pa.ArrowInvalid):
            return arrow_json.read_json(pa.py_buffer(block), whole, options)
    return None


def _json_column(values: list[Any], textual: bool) -> pa.Array:
    seen = set(map(type, values))
    kind = pa.string() if textual else _expected_type(seen, False, False)
    if kind != pa.string():
        with contextlib.suppress(OverflowError, pa.ArrowInvalid):
            return pa.array([float(v) if isinstance(v, _Decimal) else v for v in values], kind)
    texts = [v if v is None or isinstance(v, str) else _json_text(v) for v in values]
    return pa.array([None if t is None else t.encode(errors="replace") for t in texts], pa.string())


def _json_text(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_json_text, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_json_text(k)}: {_json_text(v)}' for k, v in value.items())}}}"
    return value if isinstance(value, _Decimal) else json.dumps(value, ensure_ascii=False)
