"""A manifest's columns of times: which they are, their units, and the segments that they mean."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shardfeed._errors import DataError
from shardfeed._lazy import pa, pc
from shardfeed.audio.decoding import DURATION_SLACK
from shardfeed.formats.speech.arrays import flags, hashes
from shardfeed.formats.speech.rows import RowBatch
from shardfeed.formats.speech.values import NO_VALUE, as_text

Measure = Callable[[int], float]  # the seconds of a row's whole file; NaN if it cannot be read

ROLES = {"offset": "offset", "start": "start|begin", "end": "end|stop", "duration": "duration"}
UNUSUAL_SECONDS = 100  # utterances of this length are more likely counted in a smaller unit

_UNIT = r"(?:[ _(\[-]+(s)|[ _(\[-]*(sec|secs|seconds|ms|msec|milliseconds|samples?|frames?))[)\]]?"
_OR_NO_TIMES = 'Or pass columns={"offset": ""} to read each file whole.'


class _TimeColumn(NamedTuple):
    """A column of times."""

    name: str
    scale: float  # the seconds in its unit; NaN for samples and frames
    is_certain: bool  # whether its name, its format or the user gives the unit


class TimeColumns:
    """Reads the times of one manifest.

    Args:
        named: the user's names for "offset", "end" or "duration". An empty one means no column.
        in_seconds: whether the format defines the unit, as NeMo's does.
        cuts: whether a duration makes a segment of a whole file.
    """

    def __init__(
        self,
        file: object,
        names: Sequence[str],
        named: Mapping[str, str],
        in_seconds: bool,
        cuts: bool,
    ) -> None:
        self._file, self._named = file, named
        self._in_seconds = in_seconds
        self._cuts = cuts
        self._columns: dict[str, list[_TimeColumn]] = {}  # a row has the first with a value
        for role, words in ROLES.items():
            pattern = re.compile(rf"(?:{words})(?:[ _-]?time)?(?:{_UNIT})?", re.IGNORECASE)
            found = sorted(filter(pattern.fullmatch, names), key=lambda n: n.lower() != role)
            found = [name for name in found if name not in named.values()]
            is_certain = role in named or (in_seconds and role in ("offset", "duration"))
            chosen = filter(None, [named[role]]) if role in named else found
            self._columns[role] = [_with_unit(name, is_certain) for name in chosen]
        if named.get("offset") == "":
            self._columns["end"] = self._columns["start"] = []
        if not self._columns["end"] + self._columns["duration"]:
            self._columns["start"] = []  # alone, it may be anything
        self._are_cut = False  # whether the latest files that told were cut out already

    def fill(self, rows: RowBatch, batch: Mapping[str, pa.Array], measure: Measure) -> None:
        """Set the starts and the durations of `rows`, and add their faults."""
        given = {
            role: [column for column in columns if _holds_times(batch[column.name], column)]
            for role, columns in self._columns.items()
        }
        first = next(iter(given["offset"] + given["start"]), None)
        is_binding = bool(first) or self._in_seconds or self._cuts or "duration" in self._named
        stated = self._seconds(rows, batch, "duration", given, is_binding)
        stated[~(stated > 0)] = np.nan  # 0 is all that follows, as in NeMo
        rows.numbers["duration"] = stated
        if first is None:
            self._check_durations(rows, given["duration"], measure)
            return
        offsets, ends = (self._seconds(rows, batch, role, given) for role in ("offset", "end"))
        # Beside an offset, a start and its end tell of something else, such as a source's time.
        begins = self._seconds(rows, batch, "start", given, np.isnan(offsets))
        starts = rows.numbers["start"] = np.where(np.isnan(offsets), begins, offsets)
        lengths = (ends - starts).round(9)
        disagree = abs(lengths - stated) > DURATION_SLACK
        if "end" not in self._named:
            is_trusted = "duration" in self._named or (self._in_seconds & ~np.isnan(offsets))
            lengths[disagree & (~np.isnan(offsets + begins) | is_trusted)] = np.nan
            rows.add_fault(
                disagree & ~np.isnan(offsets + lengths),
                'its end and its duration disagree. Name one, as in columns={"end": NAME}.',
            )
        unstarted = np.isnan(starts) & ~np.isnan(ends)
        rows.add_fault(unstarted, "it has an end but no start. Fill that in.")
        rows.add_fault(lengths <= 0, "it does not end after its start. Correct that.")
        is_bounded = ~np.isnan(stated) | ~np.isnan(ends) | (not given["duration"] + given["end"])
        placeholder = flags(pc.not_equal(pc.utf8_trim_whitespace(as_text(batch[first.name])), ""))
        unread = placeholder & np.isnan(starts) & is_bounded  # such as n/a
        rows.add_fault(unread, _not_seconds(first.name, batch[first.name]))
        lengths = np.where(np.isnan(lengths), stated, np.where(lengths > 0, lengths, np.nan))
        rows.numbers["duration"] = lengths

        segments = np.flatnonzero(~np.isnan(starts + lengths))
        usual = np.median(lengths[segments]) if len(segments) and not first.is_certain else 0
        if usual >= UNUSUAL_SECONDS:
            last = segments[(starts + lengths)[segments].argmax()]
            if not measure(last) + 1 >= starts[last] + lengths[last]:
                raise self._unclear(
                    first, f"make segments of {usual:,.0f} s that overrun the audio"
                )
        if given["start"]:
            whole = self._cut_already(rows, segments[np.isnan(offsets[segments])], stated, measure)
            starts[whole], lengths[whole] = np.nan, stated[whole]

    def _seconds(
        self,
        rows: RowBatch,
        batch: Mapping[str, pa.Array],
        role: str,
        given: Mapping[str, Sequence[_TimeColumn]],
        counts: np.ndarray | bool = True,
    ) -> np.ndarray:
        """One role's times. A value that is none is a fault of the rows in which it `counts`."""
        times = np.full(len(rows), np.nan)
        for column in given[role]:
            values, wanted = numbers(batch[column.name]), counts & np.isnan(times)
            if role == "end":
                values[values == -1] = np.nan  # Kaldi's mark for the recording's end
            wrong = (values < 0) | (values >= 1e9 / min(1, column.scale))
            rows.add_fault(wrong & wanted, _not_seconds(column.name, batch[column.name]))
            if math.isnan(column.scale) and role != "duration" and (wanted & (values > 0)).any():
                raise self._unclear(column, "count samples or frames, whose rate is not given")
            times = np.where(np.isnan(times) & ~wrong, values * column.scale, times)
        return times

    def _check_durations(
        self, rows: RowBatch, given: Sequence[_TimeColumn], measure: Measure
    ) -> None:
        """A duration that only describes its file may be in any unit. Then files are measured."""
        durations = rows["duration"]
        stated = np.flatnonzero(durations > 0)
        if not len(stated) or given[0].is_certain or np.median(durations[stated]) < UNUSUAL_SECONDS:
            return
        longest = stated[durations[stated].argmax()]
        excess = measure(longest) - durations[longest]
        if self._cuts and not excess > -1:
            raise self._unclear(given[0], "overrun the audio")
        if not self._cuts and not abs(excess) < 1:
            durations[:] = np.nan

    def _cut_already(
        self, rows: RowBatch, segments: np.ndarray, stated: np.ndarray, measure: Measure
    ) -> np.ndarray:
        """The rows whose times only tell where their file was cut from, as in AMI.

        Such a file is just as long as its segment. The latest few show whether to measure all.
        """
        starts, lengths = rows["start"], rows["duration"]
        if "size" not in rows.numbers:  # a file that rows share is no one's clip
            files = hashes(rows.paths)[segments]
            _, places, counts = np.unique(files, return_index=True, return_counts=True)
            segments = segments[places[counts == 1]]
        latest = segments[starts[segments].argsort()[-3:]]
        seconds = np.array([measure(row) for row in latest[starts[latest] > DURATION_SLACK]])
        latest = latest[len(latest) - len(seconds) :]
        alike = abs(seconds - lengths[latest]) <= DURATION_SLACK
        if len(latest):
            self._are_cut = bool(alike.any())
            if not self._are_cut and (seconds <= starts[latest]).all():
                raise self._unclear(self._columns["start"][0], "lie past the ends of their files")
        if not self._are_cut:
            return segments[:0]
        # A stated duration is checked when the file is read.
        trusted = alike.all() & (abs(stated - lengths) <= DURATION_SLACK)
        fits = [trusted[r] or abs(measure(r) - lengths[r]) <= DURATION_SLACK for r in segments]
        return segments[np.array(fits, bool)]

    def _unclear(self, column: _TimeColumn, because: str) -> DataError:
        return DataError(
            f"{self._file}: the unit of {column.name!r} is unclear, as its times {because}. Write "
            "them in seconds, or in milliseconds under names such as start_ms and end_ms. "
            + _OR_NO_TIMES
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


def _holds_times(values: pa.Array, column: _TimeColumn) -> bool:
    """False for a column without values, and for one that tells when a recording was made."""
    first = as_text(values.drop_null()[:1]).to_pylist()
    return bool(first) and (column.is_certain or not re.match(r"\d{4}-\d\d-\d\d", first[0]))


def _with_unit(name: str, is_certain: bool) -> _TimeColumn:
    found = re.search(rf"{_UNIT}$", name, re.IGNORECASE)
    unit = (found[1] or found[2]).lower() if found else ""
    scale = math.nan if unit.startswith(("sample", "frame")) else 0.001 if "m" in unit else 1.0
    return _TimeColumn(name, scale, is_certain or bool(unit))


def _not_seconds(name: str, written: pa.Array) -> Callable[[int], str]:
    return lambda row: (
        f"its {name} is {str(written[row].as_py())!r}. Write it in seconds, like 1234.5."
    )
