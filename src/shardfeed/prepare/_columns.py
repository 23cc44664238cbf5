"""Chooses the one column that `prepare text` reads."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardfeed._checks import one_of
from shardfeed._errors import ConfigError, spelt, warn
from shardfeed.prepare._container_rows import UNNAMED, open_container
from shardfeed.prepare._records import MISSING, InputKind, RecordReader, field, spelling
from shardfeed.storage.files import File, for_each

ID_COLUMNS = ("input_ids", "tokens")

_USUAL = ("content", "contents", "raw_content", "body", "code", "story")
_LABEL = re.compile(
    r"(.*[\W_])?(id|uid|uuid|key|hash|url|uri|link|path|file|filename|name|label|tag|category|class"
    r"|source|split|lang|language|date|time|timestamp|version|type|license)s?",
    re.IGNORECASE,
)
_IDS = re.compile(r".*token.*|(.*[\W_])?ids", re.IGNORECASE)


class ColumnChoice(NamedTuple):
    """The column that is read from a file."""

    file: File
    kind: InputKind
    name: str
    holds_ids: bool
    names: Sequence[str]  # of all the file's columns
    doubt: str | None = None  # a warning, where the evidence is not conclusive


def choose_column(
    files: Sequence[tuple[File, InputKind]], column: str | None, can_tokenize: bool
) -> list[ColumnChoice]:
    """The choice for each file that has records. They all name the same column."""
    choices = list(filter(None, for_each(lambda one: _choose(*one, column, can_tokenize), files)))
    for choice in choices:
        first = choices[0]
        if not spelling(first.name, [choice.name]) or choice.holds_ids != first.holds_ids:
            raise ConfigError(
                f"{first.file} has its {'ids' if first.holds_ids else 'text'} in {first.name!r}, "
                f"but {choice.file} in {choice.name!r}, and a run reads one column. Leave out "
                "files that are not data, prepare the two kinds apart, or pass --column."
            )
    if doubt := next((choice.doubt for choice in choices if choice.doubt), None):
        warn(doubt)
    return choices


def _choose(
    file: File, kind: InputKind, column: str | None, can_tokenize: bool
) -> ColumnChoice | None:
    wanted = column or "text"
    if kind in ("json", "json document"):
        sample = RecordReader([wanted], 0).sample(file, kind)
        names = [*dict.fromkeys(name for record in sample for name in record)]
    elif kind == "container":
        stored = open_container(file, column)
        name = stored.column or UNNAMED
        return ColumnChoice(file, kind, name, True, [name, *(["labels"] if stored.mask else [])])
    elif kind == "csv":
        return _choose_in_csv(file, column)
    else:
        from shardfeed.prepare._arrow_rows import column_names

        names = column_names(file, kind)
        read = [wanted] if spelling(wanted, names) else names  # the others may be large
        sample = RecordReader(read, 0).sample(file, kind)
    if not sample:
        return None  # the workers report each line
    leaves = {name: values_of(sample, name) for name in leaf_names(sample)}
    if column is not None or spelling(wanted, names):
        values = [field(record, wanted) for record in sample]
        if all(value is MISSING for value in values):
            require_column(file, wanted, [*leaves])
        name, values = spelling(wanted, names) or wanted, values_of(sample, wanted)
        if values and not any(map(_is_text, values)) and not any(map(_is_ids, values)):
            raise ConfigError(
                f"{file}: column {name!r} does not hold strings or token ids. Name another with "
                f"--column; the columns are {spelt([*dict.fromkeys([*leaves, *names])])}."
            )
        return ColumnChoice(file, kind, name, _holds_ids(values), names)
    name = _infer(file, names, leaves, can_tokenize)
    doubt = _doubt(name, leaves, can_tokenize)
    advice = doubt and f"{file}: {doubt}. Name the right column with --column."
    return ColumnChoice(file, kind, name, _holds_ids(leaves[name]), names, advice)


def _doubt(name: str, leaves: dict[str, list], can_tokenize: bool) -> str | None:
    """What speaks against a column that was inferred."""
    if name in _USUAL:
        return None
    if _holds_ids(leaves[name]):
        prose = [n for n in leaves if not _LABEL.fullmatch(n) and _is_prose(leaves[n])]
        if prose and can_tokenize:
            return f"copying the ids in {name!r}, though {prose[0]!r} holds text"
        return None
    if lists := [other for other in leaves if _holds_ids(leaves[other])]:
        return f"tokenizing {name!r}, though {lists[0]!r} may hold token ids"
    if not any(map(_has_words, leaves[name])):
        return (
            f"tokenizing {name!r}, the only column of strings, though its values are single words "
            f"such as {leaves[name][0][:40]!r}"
        )
    return None


def _infer(file: File, names: Sequence[str], leaves: dict[str, list], can_tokenize: bool) -> str:
    """The column of a file that has none called `text`, if the first records leave no doubt."""
    textual = [name for name in names if any(map(_is_text, leaves.get(name, ())))]
    usual = [name for name in textual if name.strip().lower() in _USUAL]
    ids = [name for name in ID_COLUMNS if _holds_ids(leaves.get(name, []))]
    candidates = usual or [name for name in textual if not _LABEL.fullmatch(name.strip())]
    sole = leaves[candidates[0]] if len(candidates) == len(usual or textual) == 1 else []

    def is_source(name: str) -> bool:
        """Whether the ids could have been made from the text, which has more characters."""
        return _characters(sole) >= sum(map(len, filter(_is_ids, leaves[name])))

    if ids and not usual and not (can_tokenize and _is_prose(sole) and is_source(ids[0])):
        return ids[0]
    if sole and (usual or all(map(is_source, filter(_IDS.fullmatch, leaves)))):
        # The text may be in a list or a nested object, and this column only its title.
        rivals = [name for name in leaves if name not in textual and name not in ids]
        size = _characters(sole)
        if not any(n.endswith(".text") or _characters(leaves[n]) > size for n in rivals):
            return candidates[0]
    raise _undecided(file, [*leaves])


def _choose_in_csv(file: File, column: str | None) -> ColumnChoice:
    from shardfeed.prepare._arrow_rows import open_csv

    table = open_csv(file, [column] if column else ["text", *_USUAL], lambda message: None)
    names, doubt = table.names, None
    if spelling(column or "text", names) == "input_ids" or names == ["input_ids"]:
        raise ConfigError(
            f"{file}: ids are not read from a CSV, which holds only text. Save them as Parquet or "
            "JSON lines."
        )
    numbered = "If the file has no header, name the column by its number, as in --column '#1'."
    if column is not None and spelling(column, names) is None:
        require_column(file, column, names)
    usual = [name for name in names if name.strip().lower() in _USUAL]
    if name := spelling(column or "text", names) or (usual[0] if len(usual) == 1 else None):
        if table.title_rows and len(names) == 1:
            doubt = (
                f"{file}: the row {name!r} is taken as the header, and the {table.title_rows} rows "
                f"above it are left out. {numbered}"
            )
        return ColumnChoice(file, "csv", name, False, names, doubt)
    if len(names) != 1 or _LABEL.fullmatch(names[0]) or not re.fullmatch(r"[\w -]{,32}", names[0]):
        raise _undecided(file, names, numbered)
    doubt = f"{file}: the first row, {names[0]!r}, is taken as a header and left out. {numbered}"
    return ColumnChoice(file, "csv", names[0], False, names, doubt)


def _undecided(file: File, names: Sequence[str], advice: str = "") -> ConfigError:
    if {"messages", "conversations"} & set(names):
        advice = "For conversations, use `shardfeed prepare chat`."
    return ConfigError(
        f"{file}: cannot tell which column holds the text. Name it with --column (column=), or "
        f"leave the file out if it is not data; the columns are {spelt(names)}. {advice}".strip()
    )


def require_column(file: File, column: str, names: Sequence[str]) -> None:
    try:
        one_of("column", column, names)
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from None


def leaf_names(records: Sequence[dict], depth: int = 4) -> list[str]:
    """The names of the records' values, with nested ones as paths such as `data.text`."""

    def paths(record: dict) -> Iterator[str]:
        for name, value in record.items():
            if isinstance(value, dict) and value and depth:
                yield from (f"{name}.{path}" for path in leaf_names([value], depth - 1))
            else:
                yield name

    return [*dict.fromkeys(path for record in records for path in paths(record))]


def values_of(sample: Sequence[dict], name: str) -> list:
    """A column's values in the records that have one."""
    values = (field(record, name) for record in sample)
    return [value for value in values if value is not None and value is not MISSING]


def _is_text(value: Any) -> bool:
    return isinstance(value, str | bytes)


def _is_ids(value: Any) -> bool:
    is_list = isinstance(value, list) and all(type(item) is int for item in value)
    return (is_list or isinstance(value, np.ndarray)) and len(value) > 0


def _holds_ids(values: Sequence[Any]) -> bool:
    return any(map(_is_ids, values)) and not any(map(_is_text, values))


def _has_words(value: Any) -> bool:
    return _is_text(value) and (len(value.split()) > 1 or len(value) > 99 or not value.isascii())


def _is_prose(values: Sequence[Any]) -> bool:
    """Whether these are words that, unlike labels, mostly differ from row to row."""
    texts = [value for value in values if _has_words(value)]
    return 2 * len(set(texts)) > len(values)


def _characters(value: Any) -> int:
    if isinstance(value, list | dict):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if _is_text(value) else 0
