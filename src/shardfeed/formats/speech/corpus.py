"""Every row of some manifests, with the place of its spectrogram, as memory-mapped arrays.

There are two indexes, because only the manifests tell which shards the second depends on:

- rows: ids, transcripts, languages and shard numbers, from the manifests;
- places: offsets, frame counts and layouts, from the shards.

Neither holds a path of this machine.
"""

import hashlib
import shutil
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

import numpy as np

from shardfeed import _native
from shardfeed._errors import DataError
from shardfeed.formats.speech.arrays import Strings
from shardfeed.formats.speech.sources import Folder, Reference, Source, locate_shards
from shardfeed.storage.files import File, for_each
from shardfeed.storage.indexes import Index, IndexWriter, cached_index, digest
from shardfeed.storage.paths import Path, StorageOptions

# Saved states hold a hash of this many bytes from the middle of this many spectrograms.
_PROBES, _PROBE_BYTES = 256, 128
_WATCHED_FILES = 1024  # of folders without a manifest, whose versions key the cache


class _StaleError(DataError):
    """A loose file is no longer as the index describes it."""


class MelCorpus:
    """Rows are numbered in the order of the sources, and none is left out."""

    def __init__(
        self,
        sources: Sequence[Source],
        columns: Mapping[str, str],
        root: Path | None,
        options: StorageOptions | None,
    ) -> None:
        self._columns = dict(columns)
        self._source_files, listings = _versions(sources)
        self._settings = [self._columns, listings]
        self.sources = sources
        self._rows = cached_index("mel-rows-1", self._source_files, self._settings, self._list)
        self.ids, self.transcripts = Strings(self._rows, "id"), Strings(self._rows, "transcript")
        self.languages: list[str] = self._rows.facts["languages"]

        references = [Reference(*fields) for fields in self._rows.facts["shards"]]
        self.shards = locate_shards(references, sources, root, options)
        self.tars = [*dict.fromkeys(shard for shard in self.shards if isinstance(shard, File))]
        self.has_folders = any(isinstance(shard, Folder) for shard in self.shards)
        try:
            self._open_places()
        except _StaleError:
            self._open_places()

    def __len__(self) -> int:
        return len(self.frames)

    @property
    def frames(self) -> np.ndarray:
        return self._places["frames"]

    @property
    def offsets(self) -> np.ndarray:
        return self._places["offset"]

    @property
    def layouts(self) -> np.ndarray:
        return self._places["layout"]

    @property
    def shard_numbers(self) -> np.ndarray:
        return self._rows["shard"]

    @property
    def language_numbers(self) -> np.ndarray:
        return self._rows["language"]

    @property
    def blank(self) -> np.ndarray:
        """Whether each transcript is empty, or only white space."""
        return self._rows["blank"]

    def sizes(self, rows: np.ndarray) -> np.ndarray:
        """The bytes of these rows' values."""
        widths = (self.layouts[rows] % _native.FRAME_MAJOR).astype(np.int64)
        sizes: np.ndarray = widths * self.frames[rows] * self.bands
        return sizes

    def path(self, row: int) -> str:
        """The tar or the loose file that holds a row's spectrogram."""
        shard = self.shards[self.shard_numbers[row]]
        if isinstance(shard, File):
            return shard.path
        return f"{shard.path}/{Strings(self._places, 'name')[self._places['name_number'][row]]}"

    def files(self, rows: np.ndarray) -> list[File]:
        """Those files as they are now. Loose ones are too many to look at before they are used."""
        ends = (self.offsets[rows] + self.sizes(rows)).tolist()

        def look(place: int) -> File:
            shard = self.shards[self.shard_numbers[rows[place]]]
            if isinstance(shard, File):
                return shard
            file = shard.store.stat(path := self.path(rows[place]))
            if file is None or file.size != ends[place]:
                self._stale(path, "changed" if file else "removed")
            return file

        return for_each(look, range(len(rows)))

    def column(self, name: str) -> tuple[np.ndarray, list[str]]:
        """A number for each row, and the values of the column `name` that they stand for."""
        if name in ("language", self._columns.get("language")):
            return self.language_numbers, self.languages

        def build(writer: IndexWriter) -> None:
            from shardfeed.formats.speech.indexing import write_labels

            write_labels(writer, self.sources, self._columns, name)

        index = cached_index("mel-column-1", self._source_files, [self._settings, name], build)
        return index["codes"], index.facts["values"]

    def derived_index(
        self, kind: str, settings: object, build: Callable[[IndexWriter], None]
    ) -> Index:
        """An index that hangs on these rows and their lengths."""
        key = [self._settings, self.identity["manifest"], self.identity["lengths"], settings]
        return cached_index(kind, self._source_files, key, build)

    def _list(self, writer: IndexWriter) -> None:
        from shardfeed.formats.speech.indexing import write_rows

        write_rows(writer, self.sources, self._columns)

    def _open_places(self) -> None:
        def build(writer: IndexWriter) -> None:
            from shardfeed.formats.speech.indexing import write_places

            write_places(writer, self._rows, self.shards)

        numbers = {tar: number for number, tar in enumerate(self.tars)}
        which = digest([numbers[s] if isinstance(s, File) else None for s in self.shards])
        key = [*self._source_files, *self.tars], [self._settings, which]
        self._places = cached_index("mel-places-1", *key, build)
        self.bands: int = self._places.facts["bands"]
        if self.has_folders:  # no key covers their files, so each opening looks at some
            probed = self._probe()
        else:
            kept = cached_index("mel-probes-1", *key, lambda w: w.facts.update(hash=self._probe()))
            probed = kept.facts["hash"]
        self.identity = {
            "bands": self.bands,
            "manifest": self._rows.facts["digest"],
            "lengths": self._places.facts["digest"],
            "spectrograms": probed,
        }

    def _probe(self) -> str:
        count = min(len(self), _PROBES)
        rows = np.arange(count) * (len(self) - 1) // max(count - 1, 1)
        sizes = self.sizes(rows)
        lengths = np.minimum(sizes, _PROBE_BYTES)
        starts = self.offsets[rows] + (sizes - lengths) // 2
        reads = [*zip(self.files(rows), starts.tolist(), lengths.tolist(), strict=True)]
        parts = for_each(lambda read: read[0].read(*read[1:]), reads)
        return hashlib.sha256(b"".join(parts)).hexdigest()[:32]

    def _stale(self, path: str, how: str) -> NoReturn:
        shutil.rmtree(self._places.folder, ignore_errors=True)
        raise _StaleError(
            f"{path} was {how} after it was indexed. Restore it, or open the data again, which "
            "builds a new index unless an old one is published beside the data."
        )


def _versions(sources: Sequence[Source]) -> tuple[list[File], list[str]]:
    """Files whose change means that the sources have changed, and a hash of each folder's names."""
    folders = [source for source in sources if isinstance(source, Folder)]
    each = max(1, _WATCHED_FILES // max(len(folders), 1))
    watched = [(f, name) for f in folders for name in f.names[:: -(-len(f.names) // each)]]
    watched += [(f, next(n for n in f.names if n.endswith(".npy"))) for f in folders[:1]]
    loose = for_each(lambda pair: pair[0].file(pair[1]), watched)
    files = [source for source in (*sources, *loose) if isinstance(source, File)]
    return files, [digest(folder.names) for folder in folders]
