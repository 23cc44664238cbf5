"""Finds what is doubtful about the labels of some speech. It reads no audio and no spectrogram."""

from collections.abc import Callable, Iterator, Mapping
from itertools import combinations
from typing import Any, Literal, NamedTuple

import numpy as np

from shardfeed._errors import DataError, some, warn
from shardfeed.config import building
from shardfeed.config.settings import located
from shardfeed.config.sources import SourceConfig
from shardfeed.datasets.speech.dataset import Utterances
from shardfeed.formats.speech.table import UNKNOWN
from shardfeed.inspection.speech_splits import named_splits
from shardfeed.inspection.target import Target

_SLOWEST, _FASTEST = 1, 30  # characters a second; English is read at 15, and Chinese at 5
_CHUNK = 1 << 14  # rows
_SPEAKER_COLUMNS = ("speaker", "speaker_id", "client_id", "spk_id", "spk", "reader_id")
_EXAMPLES = 100  # that a finding lists

Splits = Mapping[str, Utterances]


class LabelFinding(NamedTuple):
    """Something that training would survive, and be the worse for."""

    kind: Literal["speaking rate", "over max_tokens", "duplicate id", "speaker in two splits"]
    source: str
    total: int
    examples: list[str]  # ids, or speakers
    message: str


def audit_labels(target: Target) -> list[LabelFinding]:
    """Over all splits of each source."""
    findings: list[LabelFinding] = []
    tokenizers: dict[str, Any] = {}
    for source in target.config.sources.values():
        with located(source.place):
            splits = _open_splits(source, tokenizers) if source.kind == "utterances" else {}
            checks = (_speaking_rates, _long_labels, _duplicate_ids, _shared_speakers)
            findings += [found for check in checks if splits for found in check(source, splits)]
    return findings


def _open_splits(source: SourceConfig, tokenizers: dict[str, Any]) -> Splits:
    def opened(paths: list[str]) -> Any:
        return building.open_whole(source, paths, tokenizers)

    added = [path for paths in source.additions for path in paths]
    if "splits" in source.settings and source.splits:
        whole = opened([*next(iter(source.splits.values())), *added])
        parts: Any = building.split_shares(source, whole)
        return {name: parts[name] for name in source.splits}
    splits = {}
    for name, paths in (source.splits or named_splits(source, [*source.paths, *added])).items():
        try:
            splits[name] = opened(paths)
        except DataError as error:  # a split may be a header alone
            warn(f"The labels of the split {name!r} were not audited. {error}")
    return splits


def _speaking_rates(source: SourceConfig, splits: Splits) -> Iterator[LabelFinding]:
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
        yield LabelFinding("speaking rate", source.name, count, ids, message)


def _long_labels(source: SourceConfig, splits: Splits) -> Iterator[LabelFinding]:
    labeler = next(iter(splits.values()))._settings.labeler
    if labeler is None:
        return
    most = labeler.max_tokens

    def is_long(speech: Utterances, rows: np.ndarray) -> np.ndarray:
        table = speech._corpus.table
        return labeler.counts(table.transcripts.take(rows), table.languages_of(rows)) > most

    count, ids = _matching(splits, is_long)
    if count:
        fate = "cut" if source.settings.get("too_long") == "truncate" else "not scored"
        message = (
            f"The labels of {_share(count, splits)} are over max_tokens={most}, and so {fate}: "
            f"{_some(ids, count)}. Raise max_tokens, or set `where: tokens <= {most}`."
        )
        yield LabelFinding("over max_tokens", source.name, count, ids, message)


def _duplicate_ids(source: SourceConfig, splits: Splits) -> Iterator[LabelFinding]:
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
        yield LabelFinding("duplicate id", source.name, len(repeated), ids, message)


def _shared_speakers(source: SourceConfig, splits: Splits) -> Iterator[LabelFinding]:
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
            yield LabelFinding("speaker in two splits", source.name, len(shared), examples, message)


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
