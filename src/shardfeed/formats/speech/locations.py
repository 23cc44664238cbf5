"""The files that the rows of an index name, as they are now."""

import bisect
from collections.abc import Sequence
from functools import partial

import numpy as np

from shardfeed.formats.speech.archives import ArchiveName
from shardfeed.formats.speech.arrays import Strings, spread
from shardfeed.formats.speech.layouts.embedded import decode_group
from shardfeed.formats.speech.mel_shards import MelShard, locate_shards
from shardfeed.formats.speech.paths import ANCHORS, AudioFinder
from shardfeed.formats.speech.sources import Reading, SpeechSource
from shardfeed.formats.speech.table import UtteranceTable
from shardfeed.storage.decoded import decoded
from shardfeed.storage.files import File, for_each

LOOSE = -1  # in place of an archive's number, for a payload that is a file of its own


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
        self._reading = reading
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
        places: np.ndarray = self.places[self.numbers[rows]]
        return places

    def source_number(self, row: int) -> int:
        return bisect.bisect_right(self._ends, row)

    def rows_of(self, source: int) -> range:
        return range(self._ends[source - 1] if source else 0, self._ends[source])

    def audio_file(self, row: int) -> File | None:
        """A row's archive, or else its loose file."""
        if (place := int(self.places[self.numbers[row]])) != LOOSE:
            return self.archives[place]
        return self.finder(self.source_number(row)).file(self.paths[row])

    def finder(self, source: int) -> AudioFinder:
        if source not in self._finders:
            anchors = partial(self._anchors, source)
            self._finders[source] = AudioFinder(self.sources[source], self._reading, anchors)
        return self._finders[source]

    def _anchors(self, source: int) -> list[str]:
        own = self.rows_of(source)
        rows = own.start + spread(len(own), ANCHORS)
        archives = [self.names[n].path for n in self.numbers[rows].tolist() if n != LOOSE]
        return [*dict.fromkeys(filter(None, [*archives, *self.paths.take(rows)]))]

    def _audio_archive(self, name: ArchiveName) -> File | None:
        if name.path is not None:
            return self.finder(name.source).file(name.path)
        file = self.sources[name.source].files[0]
        if name.column is None:
            return file
        decode = partial(decode_group, file, name.column)
        return decoded([file], ["audio-files-1", name.column], name.sizes, decode)
