"""`where` for utterances: the columns that a condition may use. It imports PyArrow."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardfeed._errors import ConfigError, warn
from shardfeed._progress import progress
from shardfeed.datasets.filters import Condition
from shardfeed.datasets.speech.labels import Labeler
from shardfeed.datasets.speech.selection import FILTERED, Selection
from shardfeed.formats.speech.corpus import SpeechCorpus
from shardfeed.formats.speech.table import UtteranceTable
from shardfeed.storage.cache import digest
from shardfeed.storage.indexes import IndexWriter

_OURS = ("duration", "chars_per_second", "tokens", "language", "transcript", "utterance_id")
_TEXTS_AT_A_TIME = 4096
_TEXTS_THAT_IDENTIFY = 1024  # a tokenizer has no version, so it is known by its counts on these


@dataclass(frozen=True)
class _Where:
    """One part: the rows that meet a condition. `labeler` is None unless it uses `tokens`."""

    condition: Condition
    labeler: Labeler | None
    labeler_key: str | None
    count = 1

    @property
    def key(self) -> object:
        return ["where", self.condition.text, self.labeler_key]

    def bind(self, corpus: SpeechCorpus) -> Callable[[np.ndarray], np.ndarray]:
        def part_of(rows: np.ndarray) -> np.ndarray:
            columns = {name: self._column(corpus, name, rows) for name in self.condition.columns}
            return np.where(self.condition.evaluate(columns, len(rows)), 0, FILTERED)

        return part_of

    def _column(self, corpus: SpeechCorpus, name: str, rows: np.ndarray) -> Any:
        table = corpus.table
        if name == "duration":
            return corpus.payload.seconds(rows)
        if name == "chars_per_second":
            seconds = corpus.payload.seconds(rows)
            characters = pc.utf8_length(table.column("transcript").arrow(rows))
            return pc.divide(characters.cast(pa.float64()), pa.array(seconds, mask=seconds == 0))
        if name == "tokens":
            counts = self._token_counts(table)[rows]
            return pa.array(counts, mask=counts < 0)
        if table.is_language(name):
            return pa.array(table.languages).take(table.language_numbers[rows])
        return table.column(name).arrow(rows)

    def _token_counts(self, table: UtteranceTable) -> np.ndarray:
        def build(writer: IndexWriter) -> None:
            assert self.labeler is not None
            with progress("Counting tokens", len(table), "utterances") as advance:
                for first in range(0, len(table), _TEXTS_AT_A_TIME):
                    rows = np.arange(first, min(first + _TEXTS_AT_A_TIME, len(table)))
                    writer.append("counts", _counts(self.labeler, table, rows), np.int32)
                    advance(len(rows))

        return table.derived_index("speech-tokens-1", self.labeler_key, build)["counts"]


def where(selection: Selection, text: str, labeler: Labeler | None) -> Selection:
    """See `Utterances.where`."""
    condition, table = Condition(text), selection.corpus.table
    if others := [name for name in condition.columns if name not in _OURS]:
        known = [*_OURS, *table.renamed, *table.column_names, *filter(table.has_column, others)]
        condition.check_columns(dict.fromkeys(known), table.name)
    rule = _Where(condition, None, None)
    if "tokens" in condition.columns:
        if labeler is None:
            raise ConfigError(f"{text!r} counts tokens. Pass tokenizer= to sf.utterances.")
        rows = np.unique(np.arange(_TEXTS_THAT_IDENTIFY) * len(table) // _TEXTS_THAT_IDENTIFY)
        rule = _Where(condition, labeler, digest(_counts(labeler, table, rows).tolist()))
    [kept] = selection.divided(rule)
    if len(selection.rows) and not len(kept.rows):
        warn(
            f"None of the {len(selection.rows):,} utterances of {table.name} meets {text!r}. Check "
            "the condition; a row that has no value in one of its columns fails it."
        )
    return kept


def _counts(labeler: Labeler, table: UtteranceTable, rows: np.ndarray) -> np.ndarray:
    return labeler.counts(table.transcripts.take(rows), table.languages_of(rows))
