"""Tells a table's format from its name and its first bytes."""

import re
from collections.abc import Iterable, Sequence

from shardfeed._errors import DataError
from shardfeed.storage.files import File
from shardfeed.tables.json_tables import JsonDocument, JsonLines
from shardfeed.tables.table import PlainText, Table, find_name
from shardfeed.tables.text import NotText, read_pieces, suffix_of

_JSON = (".json", ".jsonl", ".ndjson")
_CSV = (".csv", ".tsv")
_COLUMNAR = (b"PAR1\x15", b"ARROW1", b"\xff" * 4)
_PACKED = (".lz4", ".zip", ".tar", ".tgz", ".7z")

_DOCUMENT = re.compile(r'\s*(\[\s*[{"\]]|\{[ \t]*\n)')
_OBJECT = re.compile(r'\s*\{\s*"[^"\n]*"\s*:')
_INDENTED = re.compile(r'\s*(\[\s*\{|\{[ \t]*\n)\s*"[^"\n]*"\s*:')
_CHECKSUMS = re.compile(r"([0-9a-f]{32,128} [ *].+\n)+", re.IGNORECASE)
_HEADER = re.compile(r'((?:"?\w[\w .-]{,40}"?)?(?:[\t,;|]"?\w[\w .-]{,40}"?)+)\n')


def open_table(
    file: File,
    expected: Iterable[str] = (),
    *,
    names: Sequence[str] | None = None,
    separator: str | None = None,
    quoted: bool | None = None,
    plain: bool = False,
    late_keys: bool = True,
) -> Table:
    """Open Parquet, Arrow, JSON, CSV or TSV. Text may be packed with gzip, zstd, xz or bzip2.

    Args:
        expected: names that a CSV's header may hold. They tell it from title rows above it.
        names: the columns of a CSV that has no header. The file may lack the last ones.
        separator: by default a tab, comma, semicolon or bar, whichever the header uses.
        quoted: whether `"` encloses values. By default it does between commas and semicolons,
            and between tabs and bars only if it is used as CSV writers use it.
        plain: whether the file may be plain text. It then is, unless its name says otherwise, it
            holds JSON records, or its first line is a header with one of the `expected` names.
        late_keys: False takes the keys of the first JSON lines for all `names`, which saves a pass
            over the file. `read` then raises a `DataError` when it meets another.
    """
    suffix, expected = suffix_of(file.name), list(expected)
    if suffix in _PACKED:
        raise DataError(f"{file} is packed as {suffix}. Unpack it, or use gzip, zstd, xz or bzip2.")
    magic = b"" if suffix == ".txt" else file.read(0, min(file.size, 6))
    if suffix in (".parquet", ".arrow") or magic.startswith(_COLUMNAR):
        from shardfeed.tables.columnar import ColumnarTable

        return ColumnarTable(file)
    may_be_plain = plain and suffix not in (*_JSON, *_CSV)
    try:
        head = next(read_pieces(file, 1 << 16), "")
    except NotText:
        if not may_be_plain:
            raise
        return PlainText(file)  # its reader reports it as one bad document
    if not head.strip() and not names:
        if plain:
            return PlainText(file) if may_be_plain else JsonLines(file)
        raise DataError(f"{file} is empty. Copy or write it again.")
    if suffix in _JSON or (not names and _holds_json(head, suffix, may_be_plain)):
        table = JsonDocument(file) if _DOCUMENT.match(head) else JsonLines(file, late_keys)
        if not (plain or table.first_names):
            next(table.records(), None)  # says why it has no columns
        return table
    if may_be_plain and not names and not _has_header(head, expected):
        if _CHECKSUMS.fullmatch(head[: head.rfind("\n") + 1] or head + "\n"):
            raise DataError(f"{file} is a list of checksums, not text. Leave it out of the input.")
        return PlainText(file)
    from shardfeed.tables.delimited import Delimited

    return Delimited(file, head, expected, names, separator, quoted)


def _holds_json(head: str, suffix: str, may_be_plain: bool) -> bool:
    """Prose may quote some JSON, so most of its first lines must be records."""
    lines = [line for line in head.split("\n", 16)[:16] if line.strip()]
    records = [_OBJECT.match(line) is not None for line in lines]
    if may_be_plain:
        is_indented = suffix in ("", ".txt") and _INDENTED.match(head) is not None
        return is_indented or 2 * sum(records) > len(lines)
    return any(records[:2]) or re.match(r"\s*(\{|\[\s*[{\]])", head) is not None


def _has_header(head: str, expected: Sequence[str]) -> bool:
    header = _HEADER.match(head.lstrip("\n"))
    return bool(header and find_name(re.split("[\t,;|]", header[1]), *expected))
