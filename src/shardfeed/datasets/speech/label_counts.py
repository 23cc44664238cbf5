"""How many labels each row of a corpus has. All are tokenized once, into the cache."""

from collections.abc import Callable

import numpy as np

from shardfeed._errors import ConfigError
from shardfeed._progress import progress
from shardfeed.datasets.batches import IGNORED
from shardfeed.datasets.speech.encoding import packed
from shardfeed.datasets.speech.labels import Labeler, Transcripts
from shardfeed.datasets.speech.whisper import space_of
from shardfeed.formats.speech.table import UtteranceTable
from shardfeed.storage.indexes import IndexWriter

_TEXTS_AT_A_TIME = 4096

_Count = Callable[[Transcripts], tuple[np.ndarray, int]]


def label_counts(table: UtteranceTable, labeler: Labeler) -> tuple[np.ndarray, int]:
    """Each row's labels, whatever `max_tokens`, and the most that a row has unscored.

    The count is -1 where the tokenizer fails.
    """
    ignored = packed([IGNORED])

    def count(said: Transcripts) -> tuple[np.ndarray, int]:
        labels, errors = labeler.unlimited(said, fast=True)
        counts = _lengths(labels)
        counts[[*errors]] = -1
        return counts, max(ids.count(ignored) for ids in labels)

    return _counted("speech-tokens-3", table, labeler, count)


def joined_counts(table: UtteranceTable, labeler: Labeler) -> tuple[np.ndarray, int]:
    """The most labels that each row adds to a packed sample, and the most that an empty one has."""
    check_steady(table, labeler, "pack()")
    # A tokenizer may drop a leading space, and yet give one a token between words.
    spare = 1 + 2 * labeler.is_whispers(table)  # and two timestamps

    def count(said: Transcripts) -> tuple[np.ndarray, int]:
        bare = [text.strip() for text in said.texts]
        spaced = [space_of(code) + text for code, text in zip(said.languages, bare, strict=True)]
        empty, first, later = (
            _lengths(labeler.unlimited(said._replace(texts=texts), fast=True)[0])
            for texts in ([""] * len(bare), bare, spaced)
        )
        return np.maximum(np.maximum(first, later) - empty, 0) + spare, int(empty.max())

    return _counted("speech-joined-tokens-1", table, labeler, count)


def check_steady(table: UtteranceTable, labeler: Labeler, user: str) -> None:
    if labeler.fingerprint(table) is None:
        raise ConfigError(
            f"{user} counts labels ahead, but the tokenizer gives other ids each time, as under "
            "BPE dropout, so machines would disagree on the order. Pass a tokenizer= without it."
        )


def _lengths(labels: list[bytes]) -> np.ndarray:
    return np.array([*map(len, labels)], np.int64) // 8


def _counted(
    kind: str, table: UtteranceTable, labeler: Labeler, count: _Count
) -> tuple[np.ndarray, int]:
    """What `count` gives for each row, and the largest of its second results."""

    def build(writer: IndexWriter) -> None:
        most = 0
        with progress("Counting tokens", len(table), "utterances") as advance:
            for first in range(0, len(table), _TEXTS_AT_A_TIME):
                rows = np.arange(first, min(first + _TEXTS_AT_A_TIME, len(table)))
                counts, own = count(Transcripts.of(table, rows))
                writer.append("counts", counts, np.int32)
                most = max(most, own)
                advance(len(rows))
        writer.facts["most"] = most

    index = table.derived_index(kind, labeler.fingerprint(table), build)
    return index["counts"], index.facts["most"]
