"""Finds what is doubtful about the labels of some speech. It reads no audio and no spectrogram."""

from collections.abc import Callable, Iterator, Mapping
from itertools import combinations

import numpy as np

from shardfeed._errors import some
from shardfeed.datasets.inspector import Facts, LabelFinding
from shardfeed.datasets.speech.dataset import Utterances
from shardfeed.formats.speech.table import UNKNOWN

_SLOWEST, _FASTEST = 1, 30  # characters a second; English is read at 15, and Chinese at 5
_CHUNK = 1 << 14  # rows
_SPEAKER_COLUMNS = ("speaker", "speaker_id", "client_id", "spk_id", "spk", "reader_id")
_EXAMPLES = 100  # that a finding lists

Splits = Mapping[str, Utterances]


def audit_labels(splits: Splits, settings: Facts) -> list[LabelFinding]:
    return [
        *_speaking_rates(splits),
        *_long_labels(splits, settings),
        *_duplicate_ids(splits),
        *_shared_speakers(splits),
    ]


def _speaking_rates(splits: Splits) -> Iterator[LabelFinding]:
    def is_implausible(speech: Utterances, rows: np.ndarray) -> np.ndarray:
        characters = np.array([*map(len, speech._corpus.table.transcripts.take(rows))])
        rates = characters / speech._corpus.payload.seconds(rows)
        return (rates < _SLOWEST) | (rates > _FASTEST)

    count, ids = _matching(splits, is_implausible)
    if count:
        message = (
            f"The transcripts of {_share(count, splits)} are too long or too short for their "
            f"audio: {_some(ids, count)}. To leave them out, set "
            f"`where: {_SLOWEST} <= chars_per_second <= {_FASTEST}`."
        )
        yield LabelFinding("speaking rate", count, ids, message)


def _long_labels(splits: Splits, settings: Facts) -> Iterator[LabelFinding]:
    labeler = next(iter(splits.values()))._settings.labeler
    if labeler is None or labeler.max_tokens is None:
        return
    most = labeler.max_tokens

    def is_long(speech: Utterances, rows: np.ndarray) -> np.ndarray:
        return labeler.counts(speech._corpus.table, rows) > most

    count, ids = _matching(splits, is_long)
    if count:
        fate = "cut" if settings.get("too_long") == "truncate" else "not scored"
        message = (
            f"The labels of {_share(count, splits)} are over max_tokens={most}, and so {fate}: "
            f"{_some(ids, count)}. Raise max_tokens, or set `where: tokens <= {most}`."
        )
        yield LabelFinding("over max_tokens", count, ids, message)


def _duplicate_ids(splits: Splits) -> Iterator[LabelFinding]:
    tables = [(speech._corpus.table, speech._selection.rows) for speech in splits.values()]
    hashes = [table.ids.hashes(rows) for table, rows in tables]
    values, counts = np.unique(np.concatenate(hashes), return_counts=True)
    if len(repeated := values[counts > 1]):
        found = (
            table.ids.take(rows[np.isin(own, repeated[:_EXAMPLES])][: 2 * _EXAMPLES])
            for (table, rows), own in zip(tables, hashes, strict=True)
        )
        ids = [*dict.fromkeys(name for names in found for name in names)]
        message = (
            f"Ids that occur more than once: {_some(ids, len(repeated))}. Remove the rows that are "
            "repeats, and give the others ids of their own."
        )
        yield LabelFinding("duplicate id", len(repeated), ids, message)


def _shared_speakers(splits: Splits) -> Iterator[LabelFinding]:
    speakers = {name: _speakers(speech) for name, speech in splits.items() if len(splits) > 1}
    for first, second in combinations(speakers, 2):
        (column, own), (_, others) = speakers[first], speakers[second]
        if shared := sorted(own & others):
            message = (
                f"The splits {first!r} and {second!r} share speakers, so scores will be too good: "
                f"{_some(shared, len(shared))}. Divide one corpus with `splits: 98,2` and "
                f"`split_by: {column}`."
            )
            examples = shared[:_EXAMPLES]
            yield LabelFinding("speaker in two splits", len(shared), examples, message)


def _speakers(speech: Utterances) -> tuple[str, set[str]]:
    """The column that names speakers, and its values."""
    table = speech._corpus.table
    columns = {name.lower(): name for name in table.column_names}
    column = next((columns[name] for name in _SPEAKER_COLUMNS if name in columns), None)
    if column is None:
        return "", set()
    codes, values = table.groups(column)
    return column, {values[code] for code in np.unique(codes[speech._selection.rows])} - {UNKNOWN}


def _matching(
    splits: Splits, test: Callable[[Utterances, np.ndarray], np.ndarray]
) -> tuple[int, list[str]]:
    """How many rows a test picks, and the first few ids."""
    count, ids = 0, list[str]()
    for speech in splits.values():
        rows = speech._selection.rows
        for first in range(0, len(rows), _CHUNK):
            own = rows[first : first + _CHUNK]
            picked = own[test(speech, own)]
            count += len(picked)
            ids += speech._corpus.table.ids.take(picked[: _EXAMPLES - len(ids)])
    return count, ids


def _share(count: int, splits: Splits) -> str:
    return f"{count:,} of {sum(map(len, splits.values())):,} utterances"


def _some(names: list[str], count: int) -> str:
    more = f" and {count - 3:,} more" if count > 3 else ""
    return some([name[:60] for name in names[:3]]) + more
