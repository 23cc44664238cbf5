"""Which utterances are usable, and the rules of `by`, `split` and `where`."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from shardfeed._checks import share
from shardfeed._errors import ConfigError, DataError, warn
from shardfeed._lazy import pa, pc
from shardfeed.datasets.losses import check_loss
from shardfeed.datasets.selection import FILTERED, Selection, sorted_parts, usual_spellings
from shardfeed.datasets.speech.label_counts import label_counts
from shardfeed.datasets.speech.labels import Labeler
from shardfeed.formats.speech.arrays import hashes
from shardfeed.formats.speech.corpus import SpeechCorpus
from shardfeed.formats.speech.table import UNKNOWN, UtteranceTable
from shardfeed.storage.arrays import chunks
from shardfeed.storage.indexes import Index, IndexWriter

if TYPE_CHECKING:
    from shardfeed.datasets.filters import Condition

_OUR_COLUMNS = ("duration", "chars_per_second", "tokens", "language", "transcript", "utterance_id")

_PartOf = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class LimitedCorpus:
    """The `Population` of a corpus whose utterances over `max_frames` are cut or left out."""

    corpus: SpeechCorpus
    max_frames: int
    truncate: bool
    reasons = ("missing", "marked_to_skip", "blank_transcript", "too_long", "no_frames")

    def __len__(self) -> int:
        return len(self.corpus)

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        return np.minimum(self.corpus.payload.frames(rows), self.max_frames)

    def unusable(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        table, payload = self.corpus.table, self.corpus.payload
        frames = payload.frames(rows)
        return {
            "marked_to_skip": table.marked(rows),
            "missing": payload.missing(rows),
            "blank_transcript": table.blank[rows],
            "too_long": (frames > self.max_frames) & (not self.truncate),
            "no_frames": frames == 0,
        }

    def derived_index(
        self, kind: str, settings: object, build: Callable[[IndexWriter], None]
    ) -> Index:
        return self.corpus.derived_index(kind, [self.max_frames, self.truncate, settings], build)


def usable(corpus: SpeechCorpus, max_frames: int, too_long: str | None) -> Selection:
    """The rows that can be trained on. The others are reported, or refused if they are many."""
    whole = Selection.of(LimitedCorpus(corpus, max_frames, too_long == "truncate"))
    table, skipped = corpus.table, whole.skipped
    of_all = f"of the {len(corpus):,} utterances of {table.name} are left out"
    if not len(whole.rows):
        remedy = f"Raise max_frames={max_frames}" if "too_long" in skipped else "Correct those rows"
        raise DataError(f"{len(corpus):,} {of_all}: {skipped}. {remedy} to keep some.")
    if "too_long" in skipped or (too_long == "truncate" and whole.longest == max_frames):
        _check_long_rows(whole, max_frames, too_long)

    faulty = {key: n for key, n in skipped.items() if key not in ("too_long", "marked_to_skip")}
    message = f"{sum(faulty.values()):,} {of_all}: {faulty}."
    if "missing" in faulty:
        row = whole.left_out("missing")[0]
        name, path = table.ids[row], corpus.payload.path(row)
        warn(f"{message} The first that is missing or broken is {name!r}, in {path}.")
    elif 100 * sum(faulty.values()) > len(corpus):
        warn(message)
    return whole


def _check_long_rows(whole: Selection, max_frames: int, too_long: str | None) -> None:
    corpus, cut = whole.population.corpus, too_long == "truncate"
    rows = whole.rows if cut else whole.left_out("too_long")
    count = lost = longest = 0
    for chunk in chunks(len(rows)):
        frames = corpus.payload.frames(rows[chunk])
        count += int((frames > max_frames).sum())
        lost += int((np.maximum(frames - max_frames, 0) if cut else frames).sum())
        longest = max(longest, int(frames.max()))
    check_loss(
        f"{count:,} of the {len(corpus):,} utterances of {corpus.table.name} are "
        f"{'cut' if cut else 'left out'}, as they are longer than max_frames={max_frames}. That "
        f"loses {lost / 100:,.0f} s of the audio",
        lost,
        whole.total + lost,
        f'Pass max_frames={longest} to keep them all, or too_long="skip" to train without them.',
        accepted=too_long is not None,
    )


def by_value(selection: Selection, column: str) -> dict[str, Selection]:
    """See `Utterances.by`."""
    table = selection.population.corpus.table
    _check_grouping(table, "by()", column)
    names, numbers = sorted_parts(usual_spellings(*table.groups(column)))
    rule = partial(_by_value, column, numbers)
    parts = selection.divided(_Division(["by", column], len(names), rule))
    return {name: part for name, part in zip(names, parts, strict=True) if part.total}


def by_share(
    selection: Selection, shares: Mapping[str, object], column: str | None, may_be_empty: bool
) -> dict[str, Selection]:
    """See `Utterances.split`."""
    exact = {name: share(f"The share of {name}", shares[name]) for name in sorted(shares)}
    if not (total := sum(exact.values())):
        raise ConfigError("split() needs a share above 0, as in split(train=98, val=2).")
    placed = f"{len(selection.rows):,} utterances"
    if column is not None:
        table = selection.population.corpus.table
        _check_grouping(table, "split(by=)", column)
        placed = f"{len(table.groups(column)[1]):,} values of {column!r}"
    ends = [int(end * 2**63 / total) for end in itertools.accumulate(exact.values())]
    rule = _Division(["split by audio", ends, column], len(ends), partial(_by_hash, ends, column))
    parts = dict(zip(exact, selection.divided(rule), strict=True))
    for name, part in parts.items():
        if exact[name] and not len(part.rows) and not may_be_empty:
            raise ConfigError(
                f"The split {name!r} gets none of the {placed} at a share of "
                f"{float(exact[name] / total):.3%}. Raise its share, or add data."
                + ' If many audio files have one name, pass by="audio".'
                * (column is None)
            )
    return {name: parts[name] for name in shares}


def where(selection: Selection, text: str, labeler: Labeler | None) -> Selection:
    """See `Utterances.where`."""
    from shardfeed.datasets.filters import Condition  # which imports PyArrow

    condition, table = Condition(text), selection.population.corpus.table
    if others := [name for name in condition.columns if name not in _OUR_COLUMNS]:
        known = [*_OUR_COLUMNS, *table.renamed, *table.column_names]
        condition.check_columns(
            dict.fromkeys([*known, *filter(table.has_column, others)]), table.name
        )
    if "tokens" not in condition.columns:
        labeler = None
    elif labeler is None:
        raise ConfigError(f"{text!r} counts tokens. Pass tokenizer= to sf.utterances.")
    key = ["where", condition.text, labeler and labeler.fingerprint(table)]
    return selection.divided(_Division(key, 1, partial(_meeting, condition, labeler)))[0]


def packable(selection: Selection, frames: int, by: str | None, accepted: bool) -> Selection:
    """The rows that fit into a packed sample. The others are reported, or refused if many."""
    table = selection.population.corpus.table
    if by is not None:
        _check_grouping(table, "pack(by=)", by)
    if selection.longest <= frames:
        return selection
    [kept] = selection.divided(_Division(["at most", frames], 1, partial(_at_most, frames)))
    check_loss(
        f"{len(selection.rows) - len(kept.rows):,} of the {len(selection.rows):,} utterances of "
        f"{table.name} are left out, as they are longer than pack({frames / 100:g}). That loses "
        f"{(selection.total - kept.total) / 100:,.0f} s of the audio",
        selection.total - kept.total,
        selection.total,
        'Pack more seconds, or pass too_long="skip" to sf.utterances to train without them.',
        accepted=accepted,
    )
    return kept


def rows_named(tables: Sequence[UtteranceTable], ids: Any) -> list[np.ndarray]:
    """The rows of each table that have one of these ids. An id that none has is an error."""
    try:
        wanted = pa.array(ids if hasattr(ids, "dtype") else [*ids], pa.large_string())
    except (TypeError, pa.ArrowException):
        raise ConfigError(
            f"exclude() takes a condition, or utterance ids as strings, not {repr(ids)[:80]}."
        ) from None
    wanted = unknown = wanted.cast(pa.large_binary())
    found = []
    for table in tables:
        found.append(np.flatnonzero(pc.is_in(table.ids.arrow(), wanted)))
        unknown = unknown.filter(pc.invert(pc.is_in(unknown, table.ids.arrow().take(found[-1]))))
    if len(unknown):
        raise ConfigError(
            f"{tables[0].name} lacks {len(unknown):,} of the ids given to exclude(), such as "
            f"{unknown.cast(pa.large_string())[0].as_py()!r}. Its own are like "
            f"{tables[0].ids[0]!r}, as the field utterance_ids and explain show them."
        )
    return found


@dataclass(frozen=True)
class _Division:
    """A selection's `Rule`."""

    key: object
    count: int
    bind: Callable[[LimitedCorpus], _PartOf]


def _by_value(column: str, parts: np.ndarray, population: LimitedCorpus) -> _PartOf:
    """`parts` has the part of each of the column's values."""
    codes = population.corpus.table.groups(column)[0]
    return lambda rows: parts[codes[rows]]


def _at_most(frames: int, population: LimitedCorpus) -> _PartOf:
    return lambda rows: np.where(population.lengths(rows) <= frames, 0, FILTERED)


def _by_hash(ends: Sequence[int], column: str | None, population: LimitedCorpus) -> _PartOf:
    """Part i takes the hashes below `ends[i]`: those of the utterances, or of a column's values."""

    def part_of(keys: np.ndarray) -> np.ndarray:
        return np.searchsorted(np.array(ends, np.uint64), keys >> np.uint64(1), "right")

    if column is None:
        return lambda rows: part_of(population.corpus.split_hashes(rows))
    values = pa.array(usual_spellings(*population.corpus.table.groups(column)), pa.large_string())
    return _by_value(column, part_of(hashes(values)), population)


def _meeting(condition: "Condition", labeler: Labeler | None, population: LimitedCorpus) -> _PartOf:
    """One part: the rows that meet a condition. `labeler` is None unless it uses `tokens`."""
    corpus, names = population.corpus, condition.columns
    tokens = labeler and label_counts(corpus.table, labeler)[0]

    def part_of(rows: np.ndarray) -> np.ndarray:
        columns = {name: _values(corpus, name, rows, tokens) for name in names}
        return np.where(condition.evaluate(columns, len(rows)), 0, FILTERED)

    return part_of


def _values(corpus: SpeechCorpus, name: str, rows: np.ndarray, tokens: Any) -> Any:
    """What a name in a condition stands for, in these rows."""
    table = corpus.table
    if name == "duration":
        return corpus.payload.seconds(rows)
    if name == "chars_per_second":
        seconds = corpus.payload.seconds(rows)
        characters = pc.utf8_length(table.column("transcript").arrow(rows))
        return pc.divide(characters.cast(pa.float64()), pa.array(seconds, mask=seconds == 0))
    if name == "tokens":
        return pa.array(tokens[rows], mask=tokens[rows] < 0)
    if table.is_language(name):
        return pa.array(table.languages).take(table.language_numbers[rows])
    return table.column(name).arrow(rows)


def _check_grouping(table: UtteranceTable, caller: str, column: str) -> None:
    if not isinstance(column, str):
        raise ConfigError(f"{caller} takes the name of a column, not {column!r}.")
    if table.groups(column)[1] == [UNKNOWN]:
        raise ConfigError(
            f"No utterance of {table.name} has a {column!r} to group by. Check the name, or map "
            "it with columns=."
        )
