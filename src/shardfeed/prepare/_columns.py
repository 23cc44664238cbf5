"""Chooses the one column that `prepare text` reads."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shardfeed._checks import one_of
from shardfeed._errors import ConfigError, spelt
from shardfeed.formats.tokens.roles import ID_COLUMNS
from shardfeed.prepare._records import MISSING, field
from shardfeed.storage.files import File, for_each
from shardfeed.tables import Table, find_name

TEXT_NAMES = ("text", "content", "contents", "raw_content", "body", "code", "story")
LABEL_NAME = re.compile(
    r"(.*[\W_])?(id|uid|uuid|key|hash|url|uri|link|path|file|filename|name|label|tag|category|class"
    r"|source|split|lang|language|date|time|timestamp|version|type|license)s?",
    re.IGNORECASE,
)

# As the first row of a lone column, these are surely its header.
_HEADERS = (*TEXT_NAMES, "sentence", "sentences", "review", "document", "article", "paragraph")
_IDS = re.compile(r".*token.*|(.*[\W_])?ids", re.IGNORECASE)
_MASK = re.compile(r"labels|(?!attention|special).*_masks?")
_NUMBER_IT = 'If the file has no header, name the column by its number, as in column="#1".'


class ColumnChoice(NamedTuple):
    """The column that is read from a table."""

    table: Table
    name: str
    holds_ids: bool

    @property
    def file(self) -> File:
        return self.table.file


def choose_column(
    tables: Sequence[Table], column: str | None, can_tokenize: bool
) -> list[ColumnChoice]:
    """The choice for each table that has records. They all name the same column."""
    choices = list(filter(None, for_each(lambda one: _choose(one, column, can_tokenize), tables)))
    for choice in choices:
        first = choices[0]
        if not find_name([choice.name], first.name) or choice.holds_ids != first.holds_ids:
            raise ConfigError(
                f"{first.file} has its {'ids' if first.holds_ids else 'text'} in {first.name!r}, "
                f"but {choice.file} in {choice.name!r}, and a run reads one column. Leave out "
                "files that are not data, prepare the two kinds apart, or pass column=."
            )
    return choices


def _choose(table: Table, column: str | None, can_tokenize: bool) -> ColumnChoice | None:
    if table.format == "container":
        return ColumnChoice(table, table.first_names[0], True)
    if table.format == "csv":
        return ColumnChoice(table, _choose_in_csv(table, column), False)
    wanted, names = column or "text", table.first_names
    is_masked = find_name(names, *ID_COLUMNS) and any(map(_MASK.fullmatch, names))
    if is_masked and column is None and find_name(names, *TEXT_NAMES):
        raise _undecided(table.file, names, "Only the ids would keep their loss mask.")
    # Other columns may be large. An array of strings has whichever is wanted.
    is_there = table.format == "json" or find_name(names, wanted)
    if not (sample := table.sample([wanted] if is_there else None)):
        return None  # the workers report each line
    leaves = {name: values_of(sample, name) for name in leaf_names(sample)}
    is_absent = all(field(record, wanted) is MISSING for record in sample)
    if is_absent and column is None:
        name = _infer(table, leaves, can_tokenize)
        return ColumnChoice(table, name, _holds_ids(leaves[name]))
    if is_absent and not table.find(wanted):
        require_column(table.file, wanted, [*leaves])
    name, values = find_name(names, wanted) or wanted, values_of(sample, wanted)
    if values and not any(map(_is_text, values)) and not any(map(_is_ids, values)):
        raise ConfigError(
            f"{table.file}: column {name!r} does not hold strings or token ids. Name another with "
            f"column=; the columns are {spelt([*dict.fromkeys([*leaves, *names])])}."
        )
    return ColumnChoice(table, name, _holds_ids(values))


def _infer(table: Table, leaves: dict[str, list], can_tokenize: bool) -> str:
    """The column of a table that has none called `text`, if the first records leave no doubt."""
    textual = [name for name in table.first_names if any(map(_is_text, leaves.get(name, ())))]
    usual = [name for name in textual if find_name(TEXT_NAMES, name)]
    ids = [name for name in ID_COLUMNS if _holds_ids(leaves.get(name, []))]
    prose = [n for n in leaves if not LABEL_NAME.fullmatch(n.strip()) and _is_prose(leaves[n])]
    if ids and not usual and not (can_tokenize and prose):
        return ids[0]
    if len(usual or textual) == 1:
        [name] = usual or textual
        # The text may be in a list or a nested object, and this column only its title.
        size, others = _characters(leaves[name]), [n for n in leaves if n not in textual]
        has_rival = any(n.endswith(".text") or _characters(leaves[n]) > size for n in others)
        if usual:
            is_certain = _lives_up_to_its_name(name, prose)
        else:
            has_ids = any(_IDS.fullmatch(n) and _holds_ids(leaves[n]) for n in others)
            is_certain = name in prose and not has_ids
        if is_certain and not has_rival:
            return name
    raise _undecided(table.file, [*leaves])


def _choose_in_csv(table: Table, column: str | None) -> str:
    names = table.first_names
    if find_name(names, column or "text") == "input_ids" or names == ["input_ids"]:
        raise ConfigError(
            f"{table.file}: ids are not read from a CSV, which holds only text. Save them as "
            "Parquet or JSON lines."
        )
    if column is not None:
        return table.find(column) or require_column(table.file, column, names)
    usual = [name for name in names if find_name(TEXT_NAMES if names[1:] else _HEADERS, name)]
    text = table.find("text")
    if name := text or (usual[0] if len(usual) == 1 else None):
        # In a file with no header, a row may happen to hold one of the usual names.
        sample = table.sample([n for n in names if names.count(n) == 1])
        prose = [one for one in names if _is_prose(values_of(sample, one))]
        if table.title_rows:
            is_certain = text in prose
        elif text:
            is_certain = text in prose or not any(len(one.split()) > 2 for one in prose)
        else:
            is_certain = _lives_up_to_its_name(name, prose)
        if is_certain:
            return name
    raise _undecided(table.file, names, _NUMBER_IT)


def _lives_up_to_its_name(name: str, prose: Sequence[str]) -> bool:
    """Whether a column with a usual name holds the text, if the columns `prose` hold some."""
    return name in prose or not (prose or find_name([name], "code"))  # such as a country's code


def _undecided(file: File, names: Sequence[str], advice: str = "") -> ConfigError:
    if {"messages", "conversations"} & set(names):
        advice = "For conversations, use sf.chats or `shardfeed prepare chat`."
    return ConfigError(
        f"{file}: cannot tell which column holds the text. Name it with column=, or leave the file "
        f"out if it is not data; the columns are {spelt(names)}. {advice}".strip()
    )


def require_column(file: File, column: str, names: Sequence[str]) -> str:
    try:
        return one_of("column", column, names)
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from None


def leaf_names(records: Sequence[dict], depth: int = 4) -> list[str]:
    """The names of the records' values, with nested ones as paths such as `data.text`."""
    names = []
    for record in records:
        for name, value in record.items():
            inner = leaf_names([value], depth - 1) if isinstance(value, dict) and depth else []
            names += [f"{name}.{path}" for path in inner] or [name]
    return [*dict.fromkeys(names)]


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


def _is_prose(values: Sequence[Any]) -> bool:
    """Whether these are texts and not labels, which are single words, or are short and repeat."""
    texts = [value for value in values if _is_text(value) and value.strip()]
    # Some scripts put no spaces between words.
    has_words = (len(t.split()) > 1 or len(t) > (99 if t.isascii() else 15) for t in texts)
    is_short = all(len(text) <= 40 and len(text.split()) <= 4 for text in texts)
    return any(has_words) and not (is_short and len(set(texts)) < len(texts))


def _characters(value: Any, depth: int = 8) -> int:
    if isinstance(value, list | dict) and depth:
        items = value.values() if isinstance(value, dict) else value
        return sum(_characters(item, depth - 1) for item in items)
    return len(value) if _is_text(value) else 0
