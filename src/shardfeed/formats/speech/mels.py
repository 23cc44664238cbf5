"""A corpus of stored spectrograms.

It has two indexes, because only the manifests tell which shards the second depends on:

- rows: the table of utterances and each row's shard, from the manifests;
- places: offsets, frame counts and layouts, from the shards.

Neither holds a path of this machine.
"""

import hashlib
import shutil
from collections.abc import Sequence
from functools import partial
from typing import NoReturn

import numpy as np

from shardfeed import _native
from shardfeed._errors import DataError
from shardfeed.audio.features import FRAMES_PER_SECOND
from shardfeed.formats.metadata import read_all_metadata
from shardfeed.formats.speech.arrays import Strings
from shardfeed.formats.speech.corpus import (
    LOOSE,
    TEXT_COLUMNS,
    Payload,
    Reading,
    Recorded,
    SpeechCorpus,
)
from shardfeed.formats.speech.references import Reference, locate_shards
from shardfeed.formats.speech.sources import (
    Folder,
    MelSource,
    is_manifest,
)
from shardfeed.formats.speech.table import UtteranceTable
from shardfeed.storage.cache import digest
from shardfeed.storage.files import Extents, File, for_each
from shardfeed.storage.indexes import Index, IndexWriter, cached_index

# Saved states hold a hash of this many bytes from the middle of this many spectrograms.
_PROBES, _PROBE_BYTES = 256, 128
_WATCHED_FILES = 1024  # of folders without a manifest, whose versions key the cache


class _StaleIndexError(DataError):
    """A loose file is no longer as the index describes it."""


def open_mels(sources: Sequence[MelSource], reading: Reading) -> SpeechCorpus:
    files, listings = _versions(sources)
    columns = dict(reading.columns)
    # A tar without a manifest lists no rows if it is broken, so then the setting changes the rows.
    lenient = reading.skip_missing and not all(map(is_manifest, sources))
    settings = [columns, listings, *(["skip_missing"] if lenient else [])]
    recorded = _recorded(sources)  # first, as it refuses an unfinished folder

    def build_rows(writer: IndexWriter) -> None:
        from shardfeed.formats.speech.indexing import write_rows

        write_rows(writer, sources, columns, lenient)

    def build_columns(writer: IndexWriter) -> None:
        from shardfeed.formats.speech.indexing import write_columns

        write_columns(writer, sources, columns, lenient)

    rows = cached_index("mel-rows-1", files, settings, build_rows)
    open_columns = partial(cached_index, "mel-columns-1", files, settings, build_columns)
    own_names = [(name, columns.get(name, name)) for name in TEXT_COLUMNS]
    table = UtteranceTable(rows, files, settings, open_columns, own_names, reading.language)
    payload = StoredMels(rows, sources, reading, files, settings)
    payload.recorded = recorded | _recorded(payload.archives)
    return SpeechCorpus(table, payload, partial(open_mels, sources, reading))


class StoredMels(Payload):
    """Spectrograms in tars and in folders. `files` and `settings` are the key of `rows`."""

    bands: int

    def __init__(
        self,
        rows: Index,
        sources: Sequence[MelSource],
        reading: Reading,
        files: Sequence[File],
        settings: object,
    ) -> None:
        self._rows = rows
        references = [Reference(*fields) for fields in rows.facts["shards"]]
        # With `skip_missing`, a shard that is not found is None.
        self.shards = locate_shards(
            references, sources, reading.root, reading.options, reading.skip_missing
        )
        self.archives = [*dict.fromkeys(s for s in self.shards if isinstance(s, File))]
        folders = [shard for shard in self.shards if isinstance(shard, Folder)]
        self.has_loose = bool(folders)
        self.loose_stores = [*{id(folder.store): folder.store for folder in folders}.values()]
        forms = {"mel tars": self.archives, "mel folders": folders}
        self.format = ", ".join(form for form, shards in forms.items() if shards)
        numbers = {tar: number for number, tar in enumerate(self.archives)}
        places = [numbers[shard] if isinstance(shard, File) else None for shard in self.shards]
        self._archive_numbers = np.array([LOOSE if place is None else place for place in places])

        key = [settings, digest(places)]
        if reading.skip_missing:  # whatever is restored must change the key
            listings = for_each(lambda f: digest(sorted(f.store.listdir(f.path) or ())), folders)
            key.append(digest([[shard is None for shard in self.shards], listings]))
        arguments = [*files, *self.archives], key, reading.skip_missing
        try:
            self._open_places(*arguments)
        except _StaleIndexError:
            self._open_places(*arguments)

    def frames(self, rows: np.ndarray) -> np.ndarray:
        frames: np.ndarray = self._places["frames"][rows].astype(np.int64)
        return frames

    def seconds(self, rows: np.ndarray) -> np.ndarray:
        return self.frames(rows) / FRAMES_PER_SECOND

    def layouts(self, rows: np.ndarray) -> np.ndarray:
        """How each row's values are stored, as `native/speech/mel_shards.h` numbers it."""
        layouts: np.ndarray = self._places["layout"][rows]
        return layouts

    def missing(self, rows: np.ndarray) -> np.ndarray:
        missing: np.ndarray = self.layouts(rows) == 0
        return missing

    def sizes(self, rows: np.ndarray) -> np.ndarray:
        """The bytes of these rows' values."""
        widths = (self.layouts(rows) % _native.FRAME_MAJOR).astype(np.int64)
        sizes: np.ndarray = widths * self.frames(rows) * self.bands
        return sizes

    def shard_numbers(self, rows: np.ndarray) -> np.ndarray:
        """Each row's place in `shards`."""
        numbers: np.ndarray = self._rows["shard"][rows]
        return numbers

    def extents(self, rows: np.ndarray) -> Extents:
        archives = self._archive_numbers[self.shard_numbers(rows)]
        return Extents(archives, self._places["offset"][rows], self.sizes(rows))

    def path(self, row: int) -> str:
        number = self._rows["shard"][row]
        if (shard := self.shards[number]) is None:
            return str(Reference(*self._rows.facts["shards"][number]).path)
        if isinstance(shard, File) or not self._places["layout"][row]:
            return shard.path
        return f"{shard.path}/{Strings(self._places, 'name')[self._places['name_number'][row]]}"

    def loose_files(self, rows: np.ndarray) -> list[File]:
        """Also gives the tar of a row that has one."""
        ends = (self._places["offset"][rows] + self.sizes(rows)).tolist()

        def look(place: int) -> File:
            shard = self.shards[self._rows["shard"][rows[place]]]
            assert shard is not None
            if isinstance(shard, File):
                return shard
            file = shard.store.stat(path := self.path(rows[place]))
            if file is None or file.size != ends[place]:
                self._stale(path, "changed" if file else "removed")
            return file

        return for_each(look, range(len(rows)))

    def _open_places(self, files: Sequence[File], key: object, skip_missing: bool) -> None:
        def build(writer: IndexWriter) -> None:
            from shardfeed.formats.speech.indexing import write_places

            write_places(writer, self._rows, self.shards, skip_missing)

        def keep_probe(writer: IndexWriter) -> None:
            writer.facts["hash"] = self._probe()

        self._places = cached_index("mel-places-1", files, key, build)
        self.bands = self._places.facts["bands"]
        self.mean_bytes_per_frame = 2 * self.bands
        if self.has_loose:  # no key covers their files, so each opening looks at some
            probed = self._probe()
        else:
            probed = cached_index("mel-probes-1", files, key, keep_probe).facts["hash"]
        lengths = self._places.facts["digest"]
        self.lengths_key = [lengths, skip_missing]
        self.identity = {"bands": self.bands, "lengths": lengths, "spectrograms": probed}

    def _probe(self) -> str:
        total = len(self._rows["shard"])
        count = min(total, _PROBES)
        rows = np.arange(count) * (total - 1) // max(count - 1, 1)
        rows = rows[~self.missing(rows)]
        sizes = self.sizes(rows)
        lengths = np.minimum(sizes, _PROBE_BYTES)
        starts = self._places["offset"][rows] + (sizes - lengths) // 2
        reads = [*zip(self.loose_files(rows), starts.tolist(), lengths.tolist(), strict=True)]
        parts = for_each(lambda read: read[0].read(*read[1:]), reads)
        return hashlib.sha256(b"".join(parts)).hexdigest()[:32]

    def _stale(self, path: str, how: str) -> NoReturn:
        shutil.rmtree(self._places.folder, ignore_errors=True)
        raise _StaleIndexError(
            f"{path} was {how} after it was indexed. Restore it, or open the data again, which "
            "builds a new index unless an old one is published beside the data."
        )


def _recorded(sources: Sequence[MelSource]) -> dict[Recorded, File]:
    files = [source for source in sources if isinstance(source, File)]
    return {
        Recorded(metadata.features, metadata.normalize): file
        for file, metadata in zip(files, read_all_metadata(files), strict=True)
        if metadata and metadata.normalize
    }


def _versions(sources: Sequence[MelSource]) -> tuple[list[File], list[str]]:
    """Files whose change means that the sources have changed, and a hash of each folder's names."""
    folders = [source for source in sources if isinstance(source, Folder)]
    each = max(1, _WATCHED_FILES // max(len(folders), 1))
    watched = [(f, name) for f in folders for name in f.names[:: -(-len(f.names) // each)]]
    watched += [(f, next(n for n in f.names if n.endswith(".npy"))) for f in folders[:1]]
    loose = for_each(lambda pair: pair[0].file(pair[1]), watched)
    files = [source for source in (*sources, *loose) if isinstance(source, File)]
    return files, [digest(folder.names) for folder in folders]
