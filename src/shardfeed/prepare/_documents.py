"""Text inputs: finds the files and their text column, and cuts them into parts."""

import codecs
import contextlib
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from shardfeed._checks import one_of
from shardfeed._errors import ConfigError, DataError, spelt, warn
from shardfeed.formats.lines import Lines, not_utf8
from shardfeed.formats.tables import LINE, Column, Table, open_parquet
from shardfeed.prepare._inputs import files_named, listing, subfolders, training_split
from shardfeed.storage.files import File, Store
from shardfeed.storage.paths import Found

_KINDS = {
    ".jsonl": "json",
    ".json": "json",
    ".ndjson": "json",
    ".parquet": "parquet",
    ".csv": "table",
    ".tsv": "table",
    ".txt": "text",
}
_USUAL_COLUMNS = ("content", "contents", "raw_content", "body", "code", "story")
# What the hub's tools leave beside the data.
_NOT_DATA = re.compile(
    r"(dataset_infos?|dataset_dict|state)\.json|(readme|licen[sc]e)(\..*)?", re.I
)


@dataclass(frozen=True)
class Records:
    """Neighbouring documents of a file, as yet unchecked."""

    path: str
    unit: str  # what `numbers` count: "line" or "row"
    numbers: Sequence[int]
    values: Sequence[bytes | None]
    column: str | None = None  # if the values are JSON objects, the key of the text
    malformed: Sequence[str] = ()  # messages about lines nearby that are no records

    def __str__(self) -> str:
        return self.where(self.numbers[0]) if self.numbers else self.path

    def where(self, number: int) -> str:
        return f"{self.path}, {self.unit} {number}"

    def texts(self) -> tuple[list[str], list[str]]:
        """The documents, and a message for each bad record."""
        texts, bad = [], list(self.malformed)
        for number, value in zip(self.numbers, self.values, strict=True):
            try:
                texts.append(self._text(value))
            except ValueError as error:
                bad.append(f"{self.where(number)}: {error}")
        return texts, bad

    def _text(self, value: bytes | None) -> str:
        if value is None:
            raise ValueError("the text is null. Fill it in, or remove the record.")
        try:
            text = value.decode()
        except UnicodeDecodeError as error:
            raise ValueError(not_utf8(error)) from None
        if self.column is None:
            return text
        try:
            record = json.loads(text, strict=False)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise ValueError(
                f"not valid JSON ({cause}): {text[:60]!r}. Write one whole object a line."
            ) from None
        if not isinstance(record, dict):
            raise ValueError(f"not a JSON object: {text[:60]!r}. Write one whole object a line.")
        key = self.column if self.column in record else _spelling(self.column, list(record))
        found = record.get(key)
        if not isinstance(found, str):
            what = "missing" if key is None else f"{json.dumps(found)[:60]}, not a string"
            raise ValueError(f"{self.column!r} is {what}. Mend or remove the record.")
        try:
            found.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"{found[error.start]!r} is half of a character. Mend or remove the record."
            ) from None
        return found


def text_files(inputs: Sequence[Found], out: str) -> list[File]:
    files = []
    for found in inputs:
        if found.kind != "folder":
            files += found.files
            continue
        store, folder = found.store, found.path
        others: list[str] = []
        inside = list(_walk(store, folder, listing(store, folder) or [], out, others))
        if not inside:
            raise DataError(
                f"{folder} holds no {', '.join(_KINDS)} file, plain or compressed. Name other "
                "text files by a pattern, such as '**/*.md'."
            )
        if others:
            warn(
                f"Passing over {len(others):,} files of other kinds in {folder}, such as "
                f"{others[0]}. Name them by a pattern to read them as text."
            )
        files += training_split(folder, inside, str)
    return files


def _walk(
    store: Store, folder: str, names: list[str], out: str, others: list[str]
) -> Iterator[File]:
    files = {file.name: file for file in files_named(store, folder, names)}
    for name in names:
        if name not in files:
            for path, inside in subfolders(store, folder, [name], out):
                yield from _walk(store, path, inside, out, others)
        elif not _NOT_DATA.fullmatch(name):
            if _suffix(name) in _KINDS:
                yield files[name]
            else:
                others.append(name)


def _suffix(name: str) -> str:
    plain = re.sub(r"\.(gz|gzip|zst|zstd)$", "", name.lower())
    return plain[plain.rfind(".") :] if "." in plain else ""


def kind_of(file: File) -> str:
    """Whether a file is "json", "parquet", a "table" or plain "text"."""
    suffix = _suffix(file.name)
    if suffix in (".bz2", ".xz", ".lz4", ".zip", ".tar", ".tgz", ".7z"):
        raise DataError(f"{file} is packed as {suffix}. Unpack it, or use gzip or zstd.")
    if suffix in _KINDS:
        return _KINDS[suffix]
    if file.read(0, min(file.size, 4)) == b"PAR1":
        return "parquet"
    first_line = next(Lines(file).pieces(), b"").removeprefix(codecs.BOM_UTF8).partition(b"\n")[0]
    return "text" if _object(first_line) is None else "json"


def line_records(
    file: File, column: str | None, is_json: bool, size: int
) -> Iterator[tuple[Records, int]]:
    """A file's lines, blank ones aside, about `size` bytes at a time, and the bytes passed."""
    key = _json_column(file, column) if is_json else None
    lines = Lines(file, 1 << 20, checked=False)
    rows = (
        (number, line)
        for first, block in lines
        for number, line in enumerate(block.split(b"\n"), first)
        if line and not line.isspace()
    )
    for records in _grouped(file, "line", rows, size):
        yield replace(records, column=key), lines.consumed


def parquet_records(file: File, column: str | None, size: int) -> Iterator[tuple[Records, int]]:
    with open_parquet(file) as stored:
        schema, total = stored.schema_arrow, stored.metadata.num_rows
        textual = [field.name for field in schema if _is_text(field.type)]
        name = _text_column(file, column, schema.names, textual)
        # In small batches, as rows may be whole books.
        batches = stored.iter_batches(128, columns=[name], use_threads=False)
        values = (v for batch in batches for v in batch[0].cast(pa.large_binary()).to_pylist())
        for records in _grouped(file, "row", enumerate(values, 1), size):
            yield records, file.size * records.numbers[-1] // total


def table_records(file: File, column: str | None, size: int) -> Iterator[tuple[Records, int]]:
    malformed: list[str] = []
    table = Table(file, [column] if column else ["text", *_USUAL_COLUMNS], skip=malformed.append)
    name = _text_column(file, column, table.names, table.names)
    passed: list[int] = []
    rows = (
        row
        for batch in table.read({"text": Column([name])}, passed.append)
        for row in zip(
            batch[LINE].to_pylist(), batch["text"].cast(pa.binary()).to_pylist(), strict=True
        )
    )
    for records in _grouped(file, "line", rows, size):
        yield replace(records, malformed=malformed[:]), sum(passed)
        malformed.clear()
    if malformed:
        yield Records(file.path, "line", [], [], malformed=malformed), file.size


def whole_text(file: File, size: int) -> Iterator[str]:
    """A text file in pieces, with its line ends made bare newlines.

    Raises:
        ValueError: with a message that names the line, if the file is not UTF-8.
    """
    lines, decoder = Lines(file, size), codecs.getincrementaldecoder("utf-8-sig")()
    line, held = 1, ""
    for piece in itertools.chain(lines.pieces(), [None]):
        try:
            text = held + decoder.decode(piece or b"", final=piece is None)
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise ValueError(f"{file}, line {line}: {not_utf8(error)}") from None
        held = "\r" if piece is not None and text.endswith("\r") else ""  # may be half of a pair
        text = text.removesuffix(held).replace("\r\n", "\n").replace("\r", "\n")
        line += text.count("\n")
        yield text


def _grouped(
    file: File, unit: str, rows: Iterator[tuple[int, bytes | None]], size: int
) -> Iterator[Records]:
    numbers, values, held = [], [], 0
    for number, value in rows:
        numbers.append(number)
        values.append(value)
        held += len(value or b"") + 1
        if held >= size:
            yield Records(file.path, unit, numbers, values)
            numbers, values, held = [], [], 0
    if numbers:
        yield Records(file.path, unit, numbers, values)


def _json_column(file: File, column: str | None) -> str:
    """The key of the text, going by the file's first records."""
    blocks = Lines(file, 1 << 16, checked=False)
    filled = (line for _, block in blocks for line in block.split(b"\n") if line.strip())
    head = list(itertools.islice(filled, 32))
    records = [record for record in map(_object, head) if record]
    if head and re.match(rb"\s*(\[\s*($|[{\"])|\{\s*$)", head[0]):
        raise DataError(
            f"{file} is one JSON value, not JSON lines. Write one object a line; jq -c '.[]' "
            "converts a list of them."
        )
    if not records:
        return column or "text"  # the workers report each line
    names = list({name: None for record in records for name in record})
    textual = [name for name in names if any(isinstance(r.get(name), str) for r in records)]
    unknown = [name for name in names if all(r.get(name) is None for r in records)]
    return _text_column(file, column, names, textual or unknown)


def _text_column(file: File, column: str | None, names: list[str], textual: list[str]) -> str:
    if name := _spelling(column or "text", names):
        if name not in textual:
            raise ConfigError(
                f"{file}: column {name!r} does not hold strings. Name another with --column."
            )
        return name
    if column is not None:
        try:
            one_of("column", column, names)
        except ConfigError as error:
            raise ConfigError(f"{file}: {error}") from None
    usual = [name for name in textual if name.strip().lower() in _USUAL_COLUMNS] or textual
    if len(usual) != 1:
        raise ConfigError(
            f"{file}: cannot tell which column holds the text. Name it with --column (column=); "
            f"the columns are {spelt(names)}."
        )
    return usual[0]


def _spelling(wanted: str, names: list[str]) -> str | None:
    alike = (name for name in names if name.strip().lower() == wanted.lower())
    return wanted if wanted in names else next(alike, None)


def _is_text(kind: Any) -> bool:
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    return str(kind) in ("string", "large_string", "string_view", "binary", "large_binary")


def _object(line: bytes) -> dict | None:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(line.decode(errors="replace"), strict=False), dict):
            return record
    return None
