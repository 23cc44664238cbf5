"""The files that the rows of an index name, as they are now."""

import bisect
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import numpy as np

from shardfeed._errors import DataError, spelt
from shardfeed._lazy import pc
from shardfeed._threads import in_threads, pieces
from shardfeed.formats.speech.archives import ArchiveName
from shardfeed.formats.speech.arrays import Strings, gathered, hashes, spread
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

        for rows, firsts in self._repeats(key):
            differ = table.transcripts.hashes(rows) != table.transcripts.hashes(firsts)
            if not differ.any():
                continue
            row, first, names = rows[differ][0], firsts[differ][0], table.column_names
            unread = f" Its other columns are {spelt(names)}." if names else ""
            raise DataError(
                f"{self.source_of(row)}: {table.ids[first]!r} and {table.ids[row]!r} have "
                f"different transcripts, but both would get all of {public(self.paths[row])}, or "
                f"all that follows their offset.{unread} Name those that hold their times with "
                'columns={"offset": NAME, "end": NAME}, or pass columns={"offset": ""} if each '
                "transcript covers the whole file."
            )

    @cached_property
    def copies(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows that have the very audio of an earlier row, and those earlier rows."""
        faulty, starts = self.table.numbers["faulty"], self.table.numbers["start"]
        found = self._repeats(lambda rows: [~faulty[rows], np.nan_to_num(starts[rows]).view("u8")])
        pairs = gathered((np.column_stack(both).ravel() for both in found), np.int64)
        later = gathered((pairs[::2][one].copy() for one in chunks(len(pairs) // 2)), np.int64)
        return later, pairs[1::2]  # the first is searched, which would copy a strided one

    def _repeats(self, key: _Key) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The rows that agree with an earlier one in file, channel and `key`; and those rows.

        `key` gives whether each row counts, and then any numbers that must agree.
        """
        ordered = gathered((keys for _, keys in self._keys(key)), np.uint64)
        ordered.sort()  # in place, and the keys are made again if needed: they may be many
        before, after = ordered[:-1], ordered[1:]
        twice = (after[one][after[one] == before[one]] for one in chunks(len(after)))
        if not len(repeated := gathered(twice, np.uint64)):
            return
        none = (np.full(one.stop - one.start, len(self.table)) for one in chunks(len(repeated)))
        firsts = gathered(none, np.int64)
        for rows, keys in self._keys(key):
            places = repeated.searchsorted(keys)
            is_repeated = repeated.take(places, mode="clip") == keys
            rows, places = rows[is_repeated], places[is_repeated]
            np.minimum.at(firsts, places, rows)
            is_later = firsts[places] < rows
            yield rows[is_later], firsts[places[is_later]]

    def _keys(self, key: _Key) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The rows of manifests that count, some at a time, and a hash of what must agree."""
        numbers, root = self.table.numbers, self.reading.root
        bases = {source.base: 0 if root else n for n, source in enumerate(self.sources)}

        def keys(piece: tuple[int, range]) -> tuple[np.ndarray, np.ndarray]:
            source, rows = piece[0], np.arange(piece[1].start, piece[1].stop)
            counts, *values = key(rows)
            counts &= numbers["offset"][rows] == UNPLACED
            mixed = self.paths.hashes(rows)
            if root and (dropped := self._finder(source).base.dropped):
                paths, leading = self.paths.arrow(), rf"^/?([^/\\]+[/\\]+){{0,{dropped}}}"
                mixed = hashes(pc.replace_substring_regex(paths.take(rows), leading, ""))
            for value in (*values, self.numbers[rows], numbers["channel"][rows]):
                mixed = (mixed * _MIXER) ^ value.astype(np.uint64)
            base = np.uint64(bases[self.sources[source].base])
            return rows[counts], (mixed * _MIXER + base)[counts]

        owns = [(n, self._rows_of(n)) for n, one in enumerate(self.sources) if one.is_manifest]
        return in_threads(keys, ((n, own[one]) for n, own in owns for one in pieces(len(own))))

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
