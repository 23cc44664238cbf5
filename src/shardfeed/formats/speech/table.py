"""The table of utterances: ids, transcripts, languages and other columns, as mapped arrays.

`table_writer.py` builds it. Reading it needs PyArrow only where Arrow arrays are asked for.
"""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from shardfeed._errors import ConfigError, spelt
from shardfeed.formats.speech.arrays import Strings
from shardfeed.storage.files import File
from shardfeed.storage.indexes import Index, IndexWriter, cached_index

UNKNOWN = "unknown"  # stands for a language, or another value to group by, that is not given
NO_VALUE = ("", "n/a", "na", "nan", "null", "none")  # in lower case, among numbers

_TEXTS = ("segment_id", "utterance_id", "transcript")
_PARSERS: dict[str, Callable[[str], Any]] = {
    "int": int,
    "float": float,
    "bool": lambda text: text.lower() == "true",
}
_ARROW_TYPES = {"int": "int64", "float": "float64", "bool": "bool"}


class TableColumn:
    """One column, stored as text. `kind` is "int", "float", "bool" or "text"."""

    def __init__(self, texts: Strings, kind: str = "text", nulls: np.ndarray | None = None) -> None:
        self.kind = kind
        self.texts = texts
        self._nulls = nulls

    def take(self, rows: np.ndarray) -> list[Any]:
        """Python values, and None where a row has none."""
        values = [parsed(text, self.kind) for text in self.texts.take(rows)]
        for place in () if self._nulls is None else np.flatnonzero(self._nulls[rows]):
            values[place] = None
        return values

    def arrow(self, rows: np.ndarray) -> Any:
        """The same values as an Arrow array."""
        import pyarrow as pa
        import pyarrow.compute as pc

        texts = self.texts.arrow().take(rows).cast(pa.large_string())
        texts = texts if self._nulls is None else pc.if_else(self._nulls[rows], None, texts)
        return typed(texts, self.kind)


class UtteranceTable:
    """What a corpus says of each utterance, apart from its payload.

    Args:
        rows: an index that a `TableWriter` wrote.
        files, settings: what `rows` was built from, and so the key of each index derived from it.
        columns: gives the index that a `ColumnsWriter` wrote, when it is first needed.
        own_names: pairs of one of our names, such as "transcript", and a manifest's name for it.
        language: of the rows that give none.
    """

    def __init__(
        self,
        rows: Index,
        files: Sequence[File],
        settings: object,
        columns: Callable[[], Index],
        own_names: Sequence[Sequence[str]],
        language: str | None,
    ) -> None:
        self.name = files[0].path  # for messages
        self.ids, self.transcripts = Strings(rows, "id"), Strings(rows, "transcript")
        self.languages: list[str] = [
            (language or name) if name == UNKNOWN else name for name in rows.facts["languages"]
        ]
        self.digest: str = rows.facts["digest"]
        self._rows = rows
        self._files = files
        self._settings = [settings, self.digest, language]
        self._open_columns = columns
        # The manifest's names for our columns, where they differ from ours.
        self.renamed = {theirs: ours for ours, theirs in own_names if theirs != ours}
        self._aliases = {plain_name(theirs): ours for ours, theirs in own_names}

    def __len__(self) -> int:
        return len(self.blank)

    @property
    def language_numbers(self) -> np.ndarray:
        """Each row's place in `languages`."""
        return self._rows["language"]

    @property
    def blank(self) -> np.ndarray:
        """Whether each transcript is empty, or only white space."""
        return self._rows["blank"]

    def marked(self, rows: np.ndarray) -> np.ndarray:
        """Whether the manifest marks each row as one to skip."""
        if not self._rows.facts.get("marked"):
            return np.zeros(len(rows), bool)
        marked: np.ndarray = self._rows["marked"][rows]
        return marked

    def languages_of(self, rows: np.ndarray) -> list[str]:
        return [self.languages[number] for number in self.language_numbers[rows].tolist()]

    @property
    def column_names(self) -> list[str]:
        """The columns beside the id, the transcript and the language."""
        return [name for name, _ in self._columns.facts["columns"]]

    def has_column(self, name: str) -> bool:
        """Whether the name is that of the language, or one that `column` takes."""
        known = {*map(plain_name, self.column_names), *self._aliases, "language"}
        return plain_name(name) in known or name in _TEXTS

    def is_language(self, name: str) -> bool:
        return "language" in (plain_name(name), self._aliases.get(plain_name(name)))

    def column(self, name: str, purpose: str = "") -> TableColumn:
        """One of `column_names`, the ids or the transcripts. Letter case need not match."""
        names = self.column_names
        if alike := [n for n in names if n == name] or [
            n for n in names if plain_name(n) == plain_name(name)
        ]:
            number = names.index(alike[0])
            kind = self._columns.facts["columns"][number][1]
            texts = Strings(self._columns, f"column{number}")
            return TableColumn(texts, kind, self._columns[f"column{number}_null"])
        ours = self._aliases.get(plain_name(name), name)
        if ours in _TEXTS:
            return TableColumn(self.transcripts if ours == "transcript" else self.ids)
        if ours == "audio":
            return TableColumn(Strings(self._rows, "path"))
        choices = spelt(["utterance_id", "transcript", "language", *names])
        raise ConfigError(f"{self.name} has no column {name!r}{purpose}. Choose from {choices}.")

    def groups(self, name: str) -> tuple[np.ndarray, list[str]]:
        """A number for each row, and the values of the column `name` that they stand for."""
        if self.is_language(name) and len(set(self.languages)) == len(self.languages):
            return self.language_numbers, self.languages

        def build(writer: IndexWriter) -> None:
            from shardfeed.formats.speech.table_writer import write_groups

            write_groups(writer, self, name)

        index = self.derived_index("speech-groups-1", name, build)
        return index["codes"], index.facts["values"]

    def derived_index(
        self, kind: str, settings: object, build: Callable[[IndexWriter], None]
    ) -> Index:
        """An index that depends on this table alone."""
        return cached_index(kind, self._files, [self._settings, settings], build)

    @cached_property
    def _columns(self) -> Index:
        return self._open_columns()


def parsed(text: str, kind: str) -> Any:
    """The value that `text` stands for in a column of this kind."""
    if kind == "text":
        return text
    return None if text.strip().lower() in NO_VALUE else _PARSERS[kind](text.strip())


def typed(texts: Any, kind: str) -> Any:
    """`parsed`, for an Arrow array."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if kind == "text":
        return texts
    texts = pc.ascii_lower(pc.utf8_trim_whitespace(texts))
    absent = pc.is_in(texts, pa.array(NO_VALUE, texts.type))
    return pc.if_else(absent, None, texts).cast(_ARROW_TYPES[kind])


def plain_name(name: str) -> str:
    """A column's name, without the differences of spelling that do not matter."""
    return re.sub(r'[\s_"-]+', "", name.casefold())
