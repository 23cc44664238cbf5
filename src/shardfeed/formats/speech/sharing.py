"""Rows that name the same audio file."""

from collections.abc import Callable

import numpy as np

from shardfeed._errors import DataError, spelt
from shardfeed.formats.speech.arrays import chunks, hashes
from shardfeed.formats.speech.arrow import pc
from shardfeed.formats.speech.locations import Locations
from shardfeed.formats.speech.paths import public
from shardfeed.formats.speech.rows import UNPLACED
from shardfeed.formats.speech.sources import Reading

_MIXER = np.uint64(0x9E3779B97F4A7C15)


def refuse_unmarked_parts(locations: Locations, reading: Reading) -> None:
    """Rows with one file but different words are parts of it, and must say where they end."""
    table, numbers = locations.table, locations.table.numbers

    def key(rows: np.ndarray) -> list[np.ndarray]:
        is_open = np.isnan(numbers["start"][rows]) | np.isnan(numbers["duration"][rows])
        is_used = ~(numbers["faulty"][rows] | numbers["marked"][rows] | table.blank[rows])
        return [is_open & is_used, numbers["task"][rows], table.language_numbers[rows]]

    rows, firsts = _repeats(locations, reading, key)
    for chunk in chunks(len(rows)):
        differs = table.transcripts.hashes(rows[chunk]) != table.transcripts.hashes(firsts[chunk])
        if differs.any():
            row, first = (int(one[chunk][differs][0]) for one in (rows, firsts))
            unread = f" Its other columns are {spelt(table.column_names)}." * bool(
                table.column_names
            )
            raise DataError(
                f"{locations.sources[locations.source_number(row)]}: {table.ids[first]!r} and "
                f"{table.ids[row]!r} have different transcripts, but both would get all of "
                f"{public(locations.paths[row])}, or all that follows their offset.{unread} Name "
                'those that hold their times with columns={"offset": NAME, "end": NAME}, or pass '
                'columns={"offset": ""} if each transcript covers the whole file.'
            )


def copies(locations: Locations, reading: Reading) -> tuple[np.ndarray, np.ndarray]:
    """The rows that have the very audio of an earlier row, and those earlier rows."""
    numbers = locations.table.numbers

    def key(rows: np.ndarray) -> list[np.ndarray]:
        return [~numbers["faulty"][rows], np.nan_to_num(numbers["start"][rows]).view(np.uint64)]

    return _repeats(locations, reading, key)


def _repeats(
    locations: Locations, reading: Reading, key: Callable[[np.ndarray], list[np.ndarray]]
) -> tuple[np.ndarray, np.ndarray]:
    """The rows that agree with an earlier one in file, channel and `key`; and those earlier rows.

    `key` gives whether each row counts, and then any numbers that must agree.
    """
    keys = np.zeros(len(locations.table), np.uint64)
    numbers, bases = locations.table.numbers, dict[str, int]()
    for number, source in enumerate(locations.sources):
        own = locations.rows_of(number)
        base = bases.setdefault("" if reading.root else source.base, len(bases))
        for chunk in chunks(len(own) if source.is_manifest else 0):
            rows = np.arange(own.start + chunk.start, own.start + chunk.stop)
            counts, *values = key(rows)
            counts &= numbers["offset"][rows] == UNPLACED
            mixed = locations.paths.hashes(rows)
            if reading.root and (dropped := locations.finder(number).base.dropped):
                paths = locations.paths.arrow().take(rows)
                mixed = hashes(
                    pc.replace_substring_regex(paths, rf"^/?([^/\\]+[/\\]+){{0,{dropped}}}", "")
                )
            for value in (*values, locations.numbers[rows], numbers["channel"][rows]):
                mixed = (mixed * _MIXER) ^ value.astype(np.uint64)
            keys[rows[counts]] = (mixed * _MIXER + np.uint64(base))[counts]
    ordered = np.sort(keys)
    repeated = np.unique(ordered[1:][ordered[1:] == ordered[:-1]])
    if not len(repeated := repeated[repeated != 0]):
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    rows = np.flatnonzero(np.isin(keys, repeated))
    _, firsts, groups = np.unique(keys[rows], return_index=True, return_inverse=True)
    firsts = rows[firsts[groups]]
    return rows[rows != firsts], firsts[rows != firsts]
