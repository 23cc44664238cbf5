"""A corpus of audio, read where it lies.

It has two indexes, because only the manifests tell which tars the second depends on:

- rows: the table of utterances, and each row's audio as the corpus names it;
- places: each row's byte range and length, from the corpus if it says, and else from the files.

A loose file whose duration is given is not touched until it is read.
"""

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from shardfeed import audio
from shardfeed._checks import import_extra
from shardfeed._errors import warn
from shardfeed.audio.features import FRAMES_PER_SECOND
from shardfeed.formats.speech.arrays import Strings
from shardfeed.formats.speech.audio.archives import ArchiveName
from shardfeed.formats.speech.audio.clips import (
    SIDE_SUFFIXES,
    UNREADABLE_SECONDS,
    AudioClip,
    clip_of,
    no_such_audio,
    stem,
)
from shardfeed.formats.speech.audio.discovery import AudioSource
from shardfeed.formats.speech.corpus import LOOSE, Payload, Reading, SpeechCorpus
from shardfeed.formats.speech.table import UtteranceTable
from shardfeed.storage.cache import digest
from shardfeed.storage.files import TO_THE_END, Extents, File, LooseFile, Store, for_each
from shardfeed.storage.indexes import Index, IndexWriter, cached_index
from shardfeed.storage.local import LOCAL
from shardfeed.storage.paths import resolve

_NOWHERE = LooseFile(LOCAL, "")  # reading it fails, upon which `clip` tells the reason
_PART = ("start", "duration", "channel")
_TIME_NAME = re.compile("offset|start|begin|end|stop|duration", re.IGNORECASE)
_WATCHED_CLIPS = 512  # of folders without a manifest, whose files' versions key the cache


def open_audio(sources: Sequence[AudioSource], reading: Reading) -> SpeechCorpus:
    import_extra("soundfile", "audio")
    files = _versions(sources)
    names = digest([[source.layout, source.names] for source in sources])
    root = reading.root and digest(os.fspath(reading.root))  # audio may settle what columns mean
    switches = [reading.skip_missing, reading.transcripts, reading.trusts_durations]
    settings = [dict(reading.columns), names, root, *switches]

    def build(writer: IndexWriter) -> None:
        from shardfeed.formats.speech.audio.indexing import write_rows

        write_rows(writer, sources, replace(reading, measures=True))

    rows = cached_index("audio-rows-1", files, settings, build)
    if _may_be_revised(rows, sources, reading):
        settings = [*settings, "revision 2"]  # also for the indexes that are derived from it
        if "revision" not in rows.facts:
            rows = cached_index("audio-rows-1", files, settings, build)
    own_names = rows.facts["own_names"]
    table = UtteranceTable(rows, files, settings, lambda: rows, own_names, reading.language)
    table.name = sources[0].path
    payload = StoredAudio(ListedAudio(rows, sources, reading), reading, files, settings)
    return SpeechCorpus(table, payload, partial(open_audio, sources, reading))


class ListedAudio:
    """The index of rows, with the means to find the files that it names."""

    def __init__(self, rows: Index, sources: Sequence[AudioSource], reading: Reading) -> None:
        self.rows = rows
        self.sources = sources
        self.paths = Strings(rows, "path")
        self._finders = [source.finder(reading) for source in sources]
        self.archive_names = [ArchiveName(*fields) for fields in rows.facts["archives"]]
        # None for a tar that is not found. Its rows may name loose files, as after unpacking it.
        self.archives = for_each(
            lambda name: name.find(sources[name.source], self._finders[name.source]),
            self.archive_names,
        )
        numbers: dict[File, int] = {}
        places = [numbers.setdefault(f, len(numbers)) if f else LOOSE for f in self.archives]
        self.found_archives = [*numbers]
        self._places = np.array([*places, LOOSE], np.int64)  # the last is that of LOOSE itself

    def archive_places(self, rows: np.ndarray) -> np.ndarray:
        """Each row's place in `found_archives`, or `LOOSE`."""
        places: np.ndarray = self._places[self.rows["archive"][rows]]
        return places

    def source(self, row: int) -> AudioSource:
        return self.sources[int(self.rows["source"][row])]

    def file(self, row: int) -> File | None:
        """A row's archive, or its loose file as it is now."""
        if (place := int(self._places[self.rows["archive"][row]])) != LOOSE:
            return self.found_archives[place]
        return self._finders[int(self.rows["source"][row])].audio(self.paths[row])

    def unchecked(self, row: int) -> LooseFile | None:
        """A row's loose file, if it is remote and can be named without a request."""
        return self._finders[int(self.rows["source"][row])].remote(self.paths[row])

    def stores(self, reading: Reading) -> list[Store]:
        """Those in which loose files may lie."""
        named = filter(None, [reading.root, self.rows.facts["url"]])
        stores = [
            *(s.store for s in self.sources),
            *(resolve(p, reading.options)[0] for p in named),
        ]
        return [*{id(store): store for store in stores}.values()]

    def version(self, row: int) -> list[object] | None:
        """A JSON value that changes when a row's file does."""
        file = self.file(row)
        return [file.size, file.version] if file else None


class StoredAudio(Payload):
    """Audio in loose files, tars and tables. `files` and `settings` are the key of the rows."""

    bands = None
    mean_bytes_per_frame = 160  # typical of 16 kHz FLAC

    def __init__(
        self, listed: ListedAudio, reading: Reading, files: Sequence[File], settings: object
    ) -> None:
        self._listed, self._reading = listed, reading
        self.archives = listed.found_archives
        self.recorded = {}
        self.format = ", ".join(dict.fromkeys(source.layout for source in listed.sources))
        found = [archive is not None for archive in listed.archives]
        self._places = self._current_places([*files, *self.archives], [settings, digest(found)])
        facts = self._places.facts
        self.has_loose = facts["has_loose"]
        self.loose_stores = listed.stores(reading) if self.has_loose else []
        self.identity = {"lengths": facts["digest"], "segments": listed.rows.facts["segments"]}
        self.lengths_key = [facts["digest"], reading.features, reading.sample_rate]
        if facts["unreadable"]:
            warn(
                f"{facts['unreadable']:,} audio files of {listed.sources[0].path} cannot be "
                f"decoded, such as {self.path(facts['first_unreadable'])}. Each is an error when "
                "its batch is due. Repair them, or pass skip_bad=True to the Loader."
            )

    def seconds(self, rows: np.ndarray) -> np.ndarray:
        seconds: np.ndarray = self._places["seconds"][rows]
        return seconds

    def frames(self, rows: np.ndarray) -> np.ndarray:
        reading = self._reading
        return audio.planned_frames(self.seconds(rows), reading.features, reading.sample_rate)

    def missing(self, rows: np.ndarray) -> np.ndarray:
        missing: np.ndarray = self._places["missing"][rows]
        return missing

    def extents(self, rows: np.ndarray) -> Extents:
        offsets = self._places["offset"][rows]
        sizes = np.where(offsets < 0, TO_THE_END, self._places["size"][rows])
        return Extents(self._listed.archive_places(rows), np.maximum(offsets, 0), sizes)

    def parts(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's start, its duration or -1 for all that follows, and its channel or -1."""
        starts, durations, channels = (self._listed.rows[name][rows] for name in _PART)
        durations = np.where(np.isnan(starts) | np.isnan(durations), -1, durations)
        return np.nan_to_num(starts), durations, channels

    def loose_files(self, rows: np.ndarray) -> list[File | LooseFile]:
        def look(row: int) -> File | LooseFile:
            try:
                return self._listed.unchecked(row) or self._file(row)
            except audio.AudioError:
                return _NOWHERE

        return for_each(look, rows.tolist())

    def path(self, row: int) -> str:
        written = self._listed.paths[row]
        file = None if self._listed.rows["faulty"][row] else self._listed.file(row)
        return file.path if file else written or self._listed.source(row).path

    def first_frame(self, row: int) -> int:
        return round(np.nan_to_num(self._listed.rows["start"][row]).item() * FRAMES_PER_SECOND)

    def clip(self, row: int) -> AudioClip:
        """A row's audio, or an `AudioError` if its loose file is gone or has changed."""
        file, places = self._file(row), self._places
        offset, size = int(places["offset"][row]), int(places["size"][row])
        encoded = audio.Encoded(file) if offset < 0 else audio.Encoded(file, offset, size)
        start, duration, channel = (self._listed.rows[name][row].item() for name in _PART)
        return clip_of(encoded, start, duration, channel, float(places["seconds"][row]))

    def check_measured(self, row: int) -> None:
        """Raise the `AudioError` that kept a row from being measured, if one did."""
        if self._places["seconds"][row] == UNREADABLE_SECONDS:
            audio.probe(self.clip(row).encoded)

    def _file(self, row: int) -> File:
        if (file := self._listed.file(row)) is None:
            raise audio.AudioError(no_such_audio(self._listed.paths[row]))
        is_loose, measured_size = self._places["offset"][row] < 0, self._places["size"][row]
        if is_loose and measured_size >= 0 and measured_size != file.size:
            # Without the index of lengths, the next opening measures the files again.
            shutil.rmtree(self._places.folder, ignore_errors=True)
            raise audio.AudioError("it changed after its length was indexed. Open the data again")
        return file

    def _current_places(self, files: Sequence[File], key: object) -> Index:
        """The index of places that is true of the loose files as they are now.

        They are too many to be in its key, so the index records the versions of a sample of them.
        If those have changed, their new versions join the key, which names another index.
        """

        def build(writer: IndexWriter) -> None:
            from shardfeed.formats.speech.audio.indexing import PlacesBuilder

            PlacesBuilder(writer, self._listed, self._reading.skip_missing).build()

        while True:
            places = cached_index("audio-places-1", files, key, build)
            watched = places.facts["watched"]
            now = for_each(lambda entry: [entry[0], self._listed.version(entry[0])], watched)
            if now == watched:
                return places
            key = digest([key, now])


def _may_be_revised(rows: Index, sources: Sequence[AudioSource], reading: Reading) -> bool:
    """Whether an index without a "revision" may have misread its corpus. Others remain good."""
    has_sides = any(source.layout in ("audio files", "audio tar") for source in sources)
    if "duration" in reading.columns or (has_sides and "transcript" in reading.columns):
        return True
    channel = reading.columns.get("channel", "channel").lower()
    if any(kind == "text" and channel in name.lower() for name, kind in rows.facts["columns"]):
        return True
    times = {name.lower() for name, _ in rows.facts["columns"] if _TIME_NAME.match(name)}
    if "offset" in times and any(name.startswith(("start", "begin")) for name in times):
        return True
    manifests = [source.path for source in sources if source.layout == "audio manifest"]
    may_be_json = not all(
        path.endswith((".parquet", ".arrow", ".csv", ".tsv")) for path in manifests
    )
    return may_be_json and not times <= {"offset", "start", "end", "duration"}


def _versions(sources: Sequence[AudioSource]) -> list[File]:
    """Files whose change means that the sources have changed."""
    clips = [(s, name) for s in sources if s.layout == "audio files" for name in s.names]
    watched = [
        (source.store, f"{source.base}/{path}")
        for source, name in clips[:: max(1, len(clips) // _WATCHED_CLIPS)]
        for path in (name, *(stem(name) + suffix for suffix in SIDE_SUFFIXES))
    ]
    loose = for_each(lambda pair: pair[0].stat(pair[1]), watched)
    return [*(file for source in sources for file in source.files), *filter(None, loose)]
