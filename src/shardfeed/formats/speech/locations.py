"""The files that the rows of an index name, as they are now."""

import bisect
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import numpy as np

from shardfeed._errors import DataError, spelt
from shardfeed.formats.speech.archives import ArchiveName
from shardfeed.formats.speech.arrays import Strings, hashes, spread
from shardfeed.formats.speech.arrow import pc
from shardfeed.formats.speech.layouts.embedded import decode_group
from shardfeed.formats.speech.mel_shards import MelShard, locate_shards
from shardfeed.formats.speech.paths import ANCHORS, AudioFinder, public
from shardfeed.formats.speech.rows import UNPLACED
from shardfeed.formats.speech.sources import Reading, SpeechSource
from shardfeed.formats.speech.table import UtteranceTable
from shardfeed.storage.arrays import chunks
from shardfeed.storage.decoded import decoded
from shardfeed.storage.files import File, for_each

LOOSE = -1  # in place of an archive's number, for a payload that is a file of its own
_MIXER = np.uint64(0x9E3779B97F4A7C15)

_Key = Callable[[np.ndarray], list[np.ndarray]]


class Locations:
    """Archives are looked for at once. Loose files are too many, and are found when needed.

    Attributes:
        names: each archive as its source names it. `numbers` has each row's place here.
        found: for each of those, its file, its folder of mels, or None. The rows of a missing tar
            of audio may name loose files, as after unpacking it.
        archives: the distinct files among them.
    """

    def __init__(
        self, table: UtteranceTable, sources: Sequence[SpeechSource], reading: Reading
    ) -> None:
        self.table, self.sources = table, sources
        self.paths = Strings(table.index, "path")
        self.numbers = table.index["archive"]
        self.names = [
            ArchiveName._make([*one[:-1], tuple(one[-1])]) for one in table.index.facts["archives"]
        ]
        self._ends: list[int] = table.index["source_ends"].tolist()
        self.reading = reading
        self._finders: dict[int, AudioFinder] = {}
        self.found: Sequence[MelShard | None]
        if sources[0].reader.holds_mels:
            self.found = locate_shards(self.names, sources, reading)
        else:
            self.found = for_each(self._audio_archive, self.names)
        files: dict[File, int] = {}
        places = [
            files.setdefault(f, len(files)) if isinstance(f, File) else LOOSE for f in self.found
        ]
        self.archives = [*files]
        self.places = np.array([*places, LOOSE], np.int64)  # the last is that of LOOSE itself

    def archive_places(self, rows: np.ndarray) -> np.ndarray:
        """Each row's place in `archives`, or `LOOSE`."""
        return self.places[self.numbers[rows]]

    def source_of(self, row: int) -> SpeechSource:
        return self.sources[bisect.bisect_right(self._ends, row)]

    def finder_of(self, row: int) -> AudioFinder:
        return self._finder(bisect.bisect_right(self._ends, row))

    def audio_file(self, row: int) -> File | None:
        """A row's archive, or else its loose file."""
        if (place := int(self.places[self.numbers[row]])) != LOOSE:
            return self.archives[place]
        return self.finder_of(row).file(self.paths[row])

    def why_absent(self, row: int) -> str:
        """The cause and the remedy, for a row whose audio file is not found."""
        if (number := self.numbers[row]) == LOOSE:
            cause = f"there is no audio file {public(self.paths[row])!r}"
        else:
            cause = f"{public(str(self.names[number].path))} is missing"
        return f"{cause}. Restore it, or name the folder that holds the audio with root="

    def refuse_unmarked_parts(self) -> None:
        """Rows with one file but different words are parts of it, and must say where they end."""
        table, numbers = self.table, self.table.numbers

        def key(rows: np.ndarray) -> list[np.ndarray]:
            is_open = np.isnan(numbers["start"][rows]) | np.isnan(numbers["duration"][rows])
            is_used = ~(numbers["faulty"][rows] | numbers["marked"][rows] | table.blank[rows])
            return [is_open & is_used, numbers["task"][rows], table.language_numbers[rows]]

        rows, firsts = self._repeats(key)
        for at in np.flatnonzero(
            table.transcripts.hashes(rows) != table.transcripts.hashes(firsts)
        ):
            row, names = rows[at], table.column_names
            unread = f" Its other columns are {spelt(names)}." if names else ""
            raise DataError(
                f"{self.source_of(row)}: {table.ids[firsts[at]]!r} and {table.ids[row]!r} have "
                f"different transcripts, but both would get all of {public(self.paths[row])}, or "
                f"all that follows their offset.{unread} Name those that hold their times with "
                'columns={"offset": NAME, "end": NAME}, or pass columns={"offset": ""} if each '
                "transcript covers the whole file."
            )

    @cached_property
    def copies(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows that have the very audio of an earlier row, and those earlier rows."""
        faulty, starts = self.table.numbers["faulty"], self.table.numbers["start"]
        return self._repeats(lambda rows: [~faulty[rows], np.nan_to_num(starts[rows]).view("u8")])

    def _repeats(self, key: _Key) -> tuple[np.ndarray, np.ndarray]:
        """The rows that agree with an earlier one in file, channel and `key`; and those rows.

        `key` gives whether each row counts, and then any numbers that must agree.
        """
        ordered = np.zeros(len(self.table), np.uint64)
        for rows, keys in self._keys(key):
            ordered[rows] = keys
        ordered.sort()  # in place, and the keys are made again if needed: they may be many
        ordered = ordered[ordered.searchsorted(np.uint64(1)) :]
        if not len(repeated := np.unique(ordered[1:][ordered[1:] == ordered[:-1]])):
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        found = []
        for rows, keys in self._keys(key):
            is_repeated = repeated.take(repeated.searchsorted(keys), mode="clip") == keys
            found.append((rows[is_repeated], keys[is_repeated]))
        rows, keys = map(np.concatenate, zip(*found, strict=True))
        _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
        firsts = rows[firsts[groups]]
        return rows[rows != firsts], firsts[rows != firsts]

    def _keys(self, key: _Key) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The rows of manifests that count, a chunk at a time, and a hash of what must agree."""
        numbers, root, bases = self.table.numbers, self.reading.root, dict[str, int]()
        for number, source in enumerate(self.sources):
            own = self._rows_of(number)
            base = bases.setdefault("" if root else source.base, len(bases))
            for chunk in chunks(len(own) if source.is_manifest else 0):
                rows = np.arange(chunk.start, chunk.stop) + own.start
                counts, *values = key(rows)
                counts &= numbers["offset"][rows] == UNPLACED
                mixed = self.paths.hashes(rows)
                if root and (dropped := self._finder(number).base.dropped):
                    paths, leading = self.paths.arrow(), rf"^/?([^/\\]+[/\\]+){{0,{dropped}}}"
                    mixed = hashes(pc.replace_substring_regex(paths.take(rows), leading, ""))
                for value in (*values, self.numbers[rows], numbers["channel"][rows]):
                    mixed = (mixed * _MIXER) ^ value.astype(np.uint64)
                yield rows[counts], (mixed * _MIXER + np.uint64(base))[counts]

    def _rows_of(self, source: int) -> range:
        return range(self._ends[source - 1] if source else 0, self._ends[source])

    def _finder(self, source: int) -> AudioFinder:
        if source not in self._finders:
            anchors = partial(self._anchors, source)
            self._finders[source] = AudioFinder(self.sources[source], self.reading, anchors)
        return self._finders[source]

    def _anchors(self, source: int) -> list[str]:
        own = self._rows_of(source)
        rows = own.start + spread(len(own), ANCHORS)
        archives = [self.names[n].path for n in self.numbers[rows].tolist() if n != LOOSE]
        return [*dict.fromkeys(filter(None, [*archives, *self.paths.take(rows)]))]

    def _audio_archive(self, name: ArchiveName) -> File | None:
        if name.path is not None:
            return self._finder(name.source).file(name.path)
        file = self.sources[name.source].files[0]
        if name.column is None:
            return file
        decode = partial(decode_group, file, name.column)
        return decoded([file], ["audio-files-1", name.column], name.sizes, decode)
