"""Finds what is doubtful about the labels of some speech. It reads no audio and no spectrogram."""

from collections.abc import Iterator, Mapping
from itertools import combinations

import numpy as np

from shardfeed._errors import some
from shardfeed.datasets.inspector import Facts, LabelFinding
from shardfeed.datasets.speech.dataset import Utterances
from shardfeed.datasets.speech.subsets import where
from shardfeed.formats.speech.table import UNKNOWN

_SLOWEST, _FASTEST = 1, 30  # characters a second; English is read at 15, and Chinese at 5
_SPEAKER_COLUMNS = ("speaker", "speaker_id", "client_id", "spk_id", "spk", "reader_id")
_EXAMPLES = 100  # that a finding lists

Splits = Mapping[str, Utterances]


def audit_labels(splits: Splits, settings: Facts) -> list[LabelFinding]:
    plausible = f"{_SLOWEST} <= chars_per_second <= {_FASTEST}"
    fault = "transcripts of {} are too long or too short for their audio"
    said = {name: speech for name, speech in splits.items() if speech._corpus.has_transcripts}
    findings = [*_failing(said, plausible, "speaking rate", fault, "To leave them out, set")]
    labeler = next(iter(splits.values()))._settings.labeler
    if most := labeler and labeler.max_tokens:
        fate = "cut" if settings.get("too_long") == "truncate" else "not scored"
        fault = f"labels of {{}} are over max_tokens={most}, and so {fate}"
        remedy = "Raise max_tokens, or set"
        findings += _failing(splits, f"tokens <= {most}", "over max_tokens", fault, remedy)
    return [*findings, *_duplicate_ids(splits), *_shared_speakers(splits)]


def _failing(
    splits: Splits, condition: str, kind: str, fault: str, remedy: str
) -> Iterator[LabelFinding]:
    """A finding, if any rows fail a condition. `fault` has a place for their number."""
    count, ids = 0, list[str]()
    for speech in splits.values():
        rows = where(speech._selection, f"not ({condition})", speech._settings.labeler).rows
        count += len(rows)
        ids += speech._corpus.table.ids.take(rows[: _EXAMPLES - len(ids)])
    if count:
        fault = fault.format(f"{count:,} of {sum(map(len, splits.values())):,} utterances")
        message = f"The {fault}: {_some(ids, count)}. {remedy} `where: {condition}`."
        yield LabelFinding(kind, count, ids, message)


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


def _some(names: list[str], count: int) -> str:
    more = f" and {count - 3:,} more" if count > 3 else ""
    return some([name[:60] for name in names[:3]]) + more
