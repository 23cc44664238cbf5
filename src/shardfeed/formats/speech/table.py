"""The table of utterances: ids, transcripts, languages and other columns, as mapped arrays."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from shardfeed._errors import ConfigError, spelt
from shardfeed._lazy import pa, pc
from shardfeed.formats.speech.arrays import IndexKey, Strings, sparse
from shardfeed.formats.speech.rows import NUMBERS
from shardfeed.formats.speech.values import numbered, parsed, typed
from shardfeed.storage.arrays import chunks
from shardfeed.storage.indexes import Index, IndexWriter
from shardfeed.tables import find_name, plain_spelling

UNKNOWN = "unknown"  # stands for a language, or another value to group by, that is not given
UNDETERMINED = "und"  # BCP 47's code for that, which `prepare speech` stores

STORED_NUMBERS: Mapping[str, np.generic] = {
    **NUMBERS,
    "faulty": np.False_,  # whether the corpus's own description of the row is unusable
    "task": np.int32(0),
    "split_hash": np.uint64(0),
}

_TEXTS = ("segment_id", "utterance_id", "transcript")


class TableColumn:
    """One column, stored as text. `kind` is "int", "float", "bool", "list" or "text"."""

    def __init__(self, texts: Strings, kind: str = "text", nulls: np.ndarray | None = None) -> None:
        self.kind = kind
        self.texts = texts
        self._nulls = nulls

    def take(self, rows: np.ndarray, as_text: bool = False) -> list[Any]:
        """Python values, and None where a row has none."""
        values = [parsed(text, "text" if as_text else self.kind) for text in self.texts.take(rows)]
        for place in () if self._nulls is None else np.flatnonzero(self._nulls[rows]):
            values[place] = None
        return values

    def arrow(self, rows: np.ndarray) -> Any:
        """The same values as an Arrow array."""
        texts = self.texts.arrow().take(rows).cast(pa.large_string())
        texts = texts if self._nulls is None else pc.if_else(self._nulls[rows], None, texts)
        return typed(texts, self.kind)


class UtteranceTable:
    """What a corpus says of each utterance, apart from its payload.

    Args:
        index: what `listing.write_rows` wrote, and `key` what that depends on.
        columns: gives the index of the other columns, when it is first needed.
        language: of the rows that give none.
    """

    def __init__(
        self,
        name: str,
        index: Index,
        key: IndexKey,
        columns: Callable[[], Index],
        language: str | None,
    ) -> None:
        self.name = name  # for messages
        self.index, self.key = index, key
        self.ids, self.transcripts = Strings(index, "id"), Strings(index, "transcript")
        self.numbers = {n: sparse(index[n], v, len(self)) for n, v in STORED_NUMBERS.items()}
        self.digest: str = index.facts["digest"]
        spellings = {plain_spelling(name): name for name in index.facts["languages"]}
        default = language and spellings.get(plain_spelling(language), language)
        self.languages: list[str] = [
            default if default and n in (UNKNOWN, UNDETERMINED) else n for n in spellings.values()
        ]
        self._open_columns = columns
        self._aliases: dict[str, str] = {theirs: ours for ours, theirs in index.facts["own_names"]}
        # The manifest's names for our columns, where they differ from ours.
        self.renamed = {theirs: ours for theirs, ours in self._aliases.items() if theirs != ours}

    def __len__(self) -> int:
        return len(self.blank)

    @property
    def language_numbers(self) -> np.ndarray:
        """Each row's place in `languages`."""
        return self.index["language"]

    @property
    def blank(self) -> np.ndarray:
        """Whether each transcript is empty, or only white space, though one is needed."""
        return self.index["blank"]

    def marked(self, rows: np.ndarray) -> np.ndarray:
        """Whether the manifest marks each row as one to skip."""
        return self.numbers["marked"][rows]

    def languages_of(self, rows: np.ndarray) -> list[str]:
        """The language that is spoken in each row."""
        return [self.languages[number] for number in self.language_numbers[rows].tolist()]

    def tasks(self, rows: np.ndarray) -> list[str]:
        """Each row's: "transcribe", "translate" (into English), "translate to de" or ""."""
        return [self.index.facts["tasks"][number] for number in self.numbers["task"][rows].tolist()]

    @property
    def column_names(self) -> list[str]:
        """The columns beside the id, the transcript and the language."""
        return [name for name, _ in self._columns.facts["columns"]]

    def has_column(self, name: str) -> bool:
        """Whether the name is that of the language, or one that `column` takes."""
        known = [*self.column_names, *self._aliases, "language"]
        return bool(find_name(known, name)) or name in _TEXTS

    def is_language(self, name: str) -> bool:
        return bool(find_name([name], "language")) or self._ours(name) == "language"

    def column(self, name: str, purpose: str = "") -> TableColumn:
        """One of `column_names`, the ids or the transcripts. Letter case need not match."""
        names = self.column_names
        if own := find_name(names, name):
            number = names.index(own)
            kind = self._columns.facts["columns"][number][1]
            texts = Strings(self._columns, f"column{number}")
            return TableColumn(texts, kind, self._columns[f"column{number}_null"])
        if (ours := self._ours(name)) in _TEXTS:
            return TableColumn(self.transcripts if ours == "transcript" else self.ids)
        if ours == "audio":
            return TableColumn(Strings(self.index, "path"))
        choices = spelt(["utterance_id", "transcript", "language", *names])
        raise ConfigError(f"{self.name} has no column {name!r}{purpose}. Choose from {choices}.")

    def groups(self, name: str) -> tuple[np.ndarray, list[str]]:
        """A number for each row, and the values of the column `name` that they stand for."""
        if self.is_language(name) and len(set(self.languages)) == len(self.languages):
            return self.language_numbers, self.languages

        def build(writer: IndexWriter) -> None:
            values: dict[str, int] = {}
            column = None if self.is_language(name) else self.column(name, " to group by")
            for chunk in chunks(len(self)):
                if column is None:
                    texts = pa.array(self.languages).take(self.language_numbers[chunk])
                else:
                    texts = column.texts.arrow()[chunk].cast(pa.large_string())
                texts = pc.utf8_trim_whitespace(texts)
                codes = numbered(pc.if_else(pc.equal(texts, ""), UNKNOWN, texts), values)
                writer.append("codes", codes, np.int32)
            writer.facts["values"] = [*values]

        index = self.derived_index("speech-groups-1", name, build)
        return index["codes"], index.facts["values"]

    def derived_index(
        self, kind: str, settings: object, build: Callable[[IndexWriter], None]
    ) -> Index:
        """An index that depends on this table alone."""
        return self.key.index(kind, [self.digest, self.languages, settings], build)

    def _ours(self, name: str) -> str:
        return self._aliases.get(find_name(self._aliases, name) or "", name)

    @cached_property
    def _columns(self) -> Index:
        return self._open_columns()
