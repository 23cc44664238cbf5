"""A manifest's columns of times: which they are, their units, and the segments that they mean."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardfeed._errors import DataError, spelt, warn
from shardfeed.audio.decoding import DURATION_SLACK
from shardfeed.formats.speech.audio.rows import AudioRows
from shardfeed.formats.speech.table import NO_VALUE
from shardfeed.formats.speech.table_writer import as_text

Measure = Callable[[int], float | None]  # the seconds of a row's whole file, if it can be read

ROLES = {"offset": "offset", "start": "start|begin", "end": "end|stop", "duration": "duration"}
UNUSUAL_SECONDS = 100  # utterances of this length are more likely counted in a smaller unit

_UNIT = r"(?:[ _(\[-]+(s)|[ _(\[-]*(sec|secs|seconds|ms|msec|milliseconds|samples?|frames?))[)\]]?"
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_TIME_WORD = re.compile(
    r"(?<![a-z])(start|begin|from|onset|offset|end|stop)(?![a-z])", re.IGNORECASE
)


class _TimeColumn(NamedTuple):
    """A column of times."""

    name: str
    scale: float  # the seconds in its unit; NaN for samples and frames
    is_certain: bool  # whether its name, its format or the user gives the unit


class TimeColumns:
    """Reads the times of one manifest. Its first rows decide what the columns mean.

    Args:
        names: the manifest's columns.
        late: more names, of columns that only later rows may have.
        named: those that the user gave for "offset", "end" or "duration".
        in_seconds: whether the format defines the unit, as NeMo's does.
    """

    def __init__(
        self,
        file: object,
        names: Sequence[str],
        late: Sequence[str],
        named: Mapping[str, str],
        in_seconds: bool,
    ) -> None:
        self._file = file
        self._columns = _by_role([*names, *late], named, in_seconds)
        # Such as `start_time`, where a late `start` has taken the role: see `_bears_out`.
        self._untried = {
            role: column
            for role, column in _by_role(names, named, in_seconds).items()
            if column != self._columns[role] and not math.isnan(column.scale)
        }
        self._has_named_duration = "duration" in named and "end" not in named
        self._is_binding = in_seconds or "duration" in named
        self._has_warned = False
        self._decided = False
        self._durations_are_known = True

    @property
    def names(self) -> list[str]:
        return [column.name for column in (*self._columns.values(), *self._untried.values())]

    def fill(self, rows: AudioRows, batch: Mapping[str, pa.Array], measure: Measure) -> None:
        """Set the starts and the durations of `rows`, and add their faults."""
        if self._untried and self._bears_out(rows, batch, measure):
            self._columns |= self._untried
        self._untried = {}
        given = _given(self._columns, batch)
        first = given.get("offset") or given.get("start")
        rows.binding_durations = self._is_binding or "offset" in given
        self._fill(rows, batch, given)
        segments = np.flatnonzero(_is_segment(rows))
        if first and len(segments) and not self._decided:
            self._decided = True
            self._check_units(rows, segments, first, measure)
            if "start" in given and _are_cut_already(rows, segments, measure):
                del self._columns["start"]
                self.fill(rows, batch, measure)
        elif not first:
            self._warn_of_unread(rows)
            if "duration" in given:
                self._check_durations(rows, given["duration"], measure)
        elif given.keys() == {"offset"}:
            self._warn_of_endless(rows, first)

    def _bears_out(self, rows: AudioRows, batch: Mapping[str, pa.Array], measure: Measure) -> bool:
        """Whether the untried columns make segments that lie in their files and leave some out.

        In JSON such keys often just tell where a clip came from, or how long its file is.
        """
        usual, trial = replace(rows, faults={}), replace(rows, faults={})
        self._fill(usual, batch, _given(self._columns, batch))
        self._fill(trial, batch, _given(self._columns | self._untried, batch))
        segments = np.flatnonzero(_is_segment(trial))
        if _is_segment(usual).any() or not len(segments):
            return False
        ends = trial.starts + trial.durations
        by_end = segments[ends[segments].argsort(kind="stable")]
        telling = [by_end[len(by_end) // 2], by_end[-1], by_end[trial.durations[by_end].argmin()]]
        seconds = np.array([measure(row) or 0 for row in telling])
        fit = ends[telling] <= seconds + 1
        left_out = seconds - np.nan_to_num(usual.starts[telling]) - trial.durations[telling]
        return bool(fit[0] and left_out[fit].max() > DURATION_SLACK)

    def _fill(
        self, rows: AudioRows, batch: Mapping[str, pa.Array], given: Mapping[str, _TimeColumn]
    ) -> None:
        times = {role: np.full(len(rows), np.nan) for role in ROLES}
        for role, column in given.items():
            values = numbers(batch[column.name])
            if role == "end":
                values[values == -1] = np.nan  # Kaldi's mark for the recording's end
            wrong = (values < 0) | (values >= 1e9 / min(1, column.scale))
            if len(given) > 1 or rows.binding_durations:  # else it only describes the file
                rows.add_fault(wrong, _not_seconds(role, batch[column.name]))
            if math.isnan(column.scale) and role != "duration":
                raise self._unclear(column, "count samples or frames, whose rate is not given")
            times[role] = np.where(wrong, np.nan, values * column.scale)
        starts = times["offset" if "offset" in given else "start"]
        unstarted = np.isnan(starts) & ~np.isnan(times["end"])
        rows.add_fault(unstarted, lambda row: "it has an end but no start. Fill that in.")
        lengths = (times["end"] - starts).round(9)
        start = self._columns.get("start")
        ends_a_start = "offset" in given and start and _may_hold_times(batch[start.name], start)
        if self._has_named_duration or ends_a_start:  # then the end may be that of something else
            lengths[abs(lengths - times["duration"]) > DURATION_SLACK] = np.nan
        rows.add_fault(lengths <= 0, lambda row: "it does not end after its start. Correct that.")
        durations = np.where(np.isnan(lengths), times["duration"], lengths)
        rows.starts, rows.durations = starts, np.where(durations > 0, durations, np.nan)

    def _check_units(
        self, rows: AudioRows, segments: np.ndarray, first: _TimeColumn, measure: Measure
    ) -> None:
        usual = float(np.median(rows.durations[segments]))
        if first.is_certain or usual < UNUSUAL_SECONDS:
            return
        ends = (rows.starts + rows.durations)[segments]
        if (measure(segments[ends.argmax()]) or 0) + 1 < ends.max():
            raise self._unclear(first, f"make segments of {usual:,.0f} s that overrun the audio")

    def _check_durations(self, rows: AudioRows, column: _TimeColumn, measure: Measure) -> None:
        """A duration that only describes its file may be in any unit. Then files are measured."""
        stated = np.flatnonzero(rows.durations > 0)
        unchecked = len(stated) and not (self._decided or column.is_certain)
        if unchecked and np.median(rows.durations[stated]) >= UNUSUAL_SECONDS:
            longest = stated[rows.durations[stated].argmax()]
            self._durations_are_known = abs((measure(longest) or 0) - rows.durations[longest]) < 1
        if not self._durations_are_known:
            rows.durations[:] = np.nan

    def _warn_of_unread(self, rows: AudioRows) -> None:
        """Rows that share a file are probably segments, under names that are not known here."""
        names = [name for name in rows.others.arrays if _TIME_WORD.search(name)]
        if names and not self._has_warned and _share_files(rows):
            self._has_warned = True
            warn(
                f"{self._file}: several rows name the same audio file, and each gets all of it. If "
                f"{spelt(names)} tell of segments, name the columns in seconds with "
                'columns={"offset": NAME, "end": NAME} (--column offset=NAME --column end=NAME).'
            )

    def _warn_of_endless(self, rows: AudioRows, offset: _TimeColumn) -> None:
        if not self._has_warned and _share_files(rows):
            self._has_warned = True
            warn(
                f"{self._file}: several rows name the same audio file, and each gets all of it "
                f"from its {offset.name!r} on. If a column tells where they stop, name it with "
                'columns={"duration": NAME} or {"end": NAME} (--column duration=NAME).'
            )

    def _unclear(self, column: _TimeColumn, because: str) -> DataError:
        return DataError(
            f"{self._file}: the unit of {column.name!r} is unclear, as its times {because}. Write "
            "them in seconds, or in milliseconds under names such as start_ms and end_ms."
        )


def numbers(values: pa.Array) -> np.ndarray:
    """A column as float64: NaN where it has no value, and infinity where it has no number."""
    if not (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
        values = pc.utf8_trim_whitespace(as_text(values))
        values = pc.if_else(pc.equal(values, ""), None, values)
    try:
        return np.array(values.cast(pa.float64()).to_numpy(zero_copy_only=False))
    except pa.ArrowInvalid:
        return np.array([_number(text) for text in as_text(values).to_pylist()], np.float64)


def _number(text: str | None) -> float:
    if text is None or text.lower() in NO_VALUE:
        return math.nan
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):  # a decimal comma, or one between thousands
        return math.inf
    text = text.replace(",", ".")
    if clock := re.fullmatch(r"(?:(\d{1,4}):)?([0-5]?\d):([0-5]\d(?:\.\d*)?)", text):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3])
    try:
        return float(text)
    except ValueError:
        return math.inf


def _by_role(
    names: Sequence[str], named: Mapping[str, str], in_seconds: bool
) -> dict[str, _TimeColumn]:
    columns = {}
    for role, words in ROLES.items():
        pattern = re.compile(rf"(?:{words})(?:[ _-]?time)?(?:{_UNIT})?", re.IGNORECASE)
        matching = sorted(filter(pattern.fullmatch, names), key=lambda n: n.lower() != role)
        if name := named.get(role) or next(iter(matching), None):
            certain = role in named or (in_seconds and role in ("offset", "duration"))
            columns[role] = _with_unit(name, certain)
    return columns


def _given(
    columns: Mapping[str, _TimeColumn], batch: Mapping[str, pa.Array]
) -> dict[str, _TimeColumn]:
    """The columns that count in a batch, by role."""
    given = {role: c for role, c in columns.items() if _may_hold_times(batch[c.name], c)}
    if "offset" in given or given.keys().isdisjoint(("end", "duration")):
        given.pop("start", None)  # alone, it may be a date or anything else
    if given.keys().isdisjoint(("offset", "start")):
        given.pop("end", None)
    return given


def _is_segment(rows: AudioRows) -> np.ndarray:
    result: np.ndarray = ~np.isnan(rows.starts) & (rows.durations > 0)
    return result


def _may_hold_times(values: pa.Array, column: _TimeColumn) -> bool:
    """False for a column without values, and for one that tells when a recording was made."""
    first = as_text(values.drop_null()[:1]).to_pylist()
    return bool(first) and (column.is_certain or not _DATE.match(first[0]))


def _with_unit(name: str, is_certain: bool) -> _TimeColumn:
    found = re.search(rf"{_UNIT}$", name, re.IGNORECASE)
    unit = (found[1] or found[2]).lower() if found else ""
    scale = math.nan if unit.startswith(("sample", "frame")) else 0.001 if "m" in unit else 1.0
    return _TimeColumn(name, scale, is_certain or bool(unit))


def _not_seconds(role: str, written: pa.Array) -> Callable[[int], str]:
    return lambda row: (
        f"its {role} is {str(written[row].as_py())!r}. Write it in seconds, like 1234.5."
    )


def _share_files(rows: AudioRows) -> bool:
    named = rows.paths.filter(pc.greater(pc.binary_length(rows.paths), 0))
    return len(named.unique()) < len(named)


def _are_cut_already(rows: AudioRows, segments: np.ndarray, measure: Measure) -> bool:
    """Whether the times tell where in some recording each file was cut from, as AMI's do."""
    if _share_files(rows):
        return False
    later = segments[rows.starts[segments] > 1][:3]
    return len(later) > 0 and all(
        abs((measure(row) or math.inf) - rows.durations[row]) <= DURATION_SLACK for row in later
    )
