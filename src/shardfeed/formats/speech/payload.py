"""Where the spectrogram or the audio of each row lies, and how long it is."""

import contextlib
import hashlib
import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shardfeed import _native, audio
from shardfeed._errors import DataError, warn
from shardfeed.audio.decoding import DURATION_SLACK
from shardfeed.audio.features import FRAMES_PER_SECOND
from shardfeed.formats.metadata import read_all_metadata
from shardfeed.formats.speech import places
from shardfeed.formats.speech.arrays import Strings, sparse, spread
from shardfeed.formats.speech.locations import Locations
from shardfeed.formats.speech.mel_shards import MelFolder
from shardfeed.formats.speech.paths import public
from shardfeed.formats.speech.places import AudioPlacesWriter, Fault, MelPlacesWriter
from shardfeed.storage.cache import digest
from shardfeed.storage.decoded import DecodedStore
from shardfeed.storage.files import TO_THE_END, Extents, File, LooseFile, Store, for_each
from shardfeed.storage.local import LOCAL
from shardfeed.storage.paths import resolve

_NOWHERE = LooseFile(LOCAL, "")  # reading it fails, upon which `clip` tells the reason
_SAMPLED_CLIPS = 32


class Recorded(NamedTuple):
    """What `shardfeed prepare` recorded of some mels."""

    features: str | None
    normalize: str


class AudioClip(NamedTuple):
    """An audio file, or a segment of one. Times are in seconds."""

    encoded: audio.AudioFile
    start: float
    duration: float | None  # of a segment; None reads to the file's end
    channel: int  # an `audio.channel_code`
    planned: float  # the length by which batches are planned; infinite if it is not known

    def decode(self, rate: int) -> np.ndarray:
        """Mono float32 samples, or an `AudioError`."""
        return audio.decode(
            self.encoded,
            rate,
            start=self.start,
            duration=self.duration,
            channel=self.channel,
            longest=self.planned + DURATION_SLACK,
        )


def advised(error: Exception) -> str:
    """The text of an `AudioError`, as a sentence with a remedy."""
    if "stated duration" in str(error):
        return (
            f'{error}. Pass durations="measure" if the transcripts cover the whole files, or '
            'durations="cut" if they cover only the stated time.'
        )
    return f"{error}." if ". " in str(error) else f"{error}. Fix the file or its row."


class Payload(ABC):
    """A length and a run of bytes for each row. Methods take rows of the table.

    It has an index of its own, because only the table tells which archives it depends on.
    """

    format: str  # for people, as in "mel tars"
    has_loose: bool  # whether some rows are files of their own
    loose_stores: Sequence[Store]  # those of the loose files
    bands: int | None = None  # None for audio
    recorded: Mapping[Recorded, File] = {}  # each with one of the files that it describes
    identity: Mapping[str, Any]  # what a saved state knows the payloads by
    mean_bytes_per_frame: int  # an estimate; part of the order under shuffle="local"

    _writer: type[MelPlacesWriter | AudioPlacesWriter]

    def __init__(self, locations: Locations, key: object) -> None:
        """Open the index that is true of the loose files as they are now.

        They are too many to be in its key, so the index records the versions of a sample of them.
        If those have changed, their new versions join the key, which names another index.
        """
        self.locations, reading = locations, locations.reading
        self.archives = locations.archives  # the files that hold many rows each
        key = digest([key, locations.places.tolist(), [one is None for one in locations.found]])
        while True:
            self._index = locations.table.key.index(
                "speech-places-2",
                key,
                lambda writer: self._writer(writer, locations).write(),
                self.archives,
            )
            self._offsets, self._missing = self._sparse("offset"), self._sparse("missing")
            watched = self._index.facts["watched"]
            now = for_each(lambda one: [one[0], places.version(self.file(one[0]))], watched)
            if now == watched:
                break
            key = digest([key, now])
        # A JSON value that determines `frames` and `missing`.
        self.lengths_key = [self._index.facts["digest"], reading.features, reading.sample_rate]

    @property
    def faults(self) -> list[Fault]:
        """Under `Reading.single_pass`, why rows are missing."""
        return [Fault(*fields) for fields in self._index.facts["faults"]]

    def missing(self, rows: np.ndarray) -> np.ndarray:
        """Whether `skip_missing` leaves each row out."""
        return self._missing[rows]

    def extents(self, rows: np.ndarray) -> Extents:
        """Each row's bytes. Its file is a place in `archives`, or `LOOSE`."""
        offsets = np.maximum(self._offsets[rows], 0)
        return Extents(self.locations.archive_places(rows), offsets, self.sizes(rows))

    def first_frame(self, row: int) -> int:
        """Where a row begins in its recording. Only a segment begins after 0."""
        start = np.nan_to_num(self.locations.table.numbers["start"][row]).item()
        return round(float(start) * FRAMES_PER_SECOND)

    @abstractmethod
    def frames(self, rows: np.ndarray) -> np.ndarray:
        """Each row's length in frames of 10 ms, as int64. No payload is read."""

    @abstractmethod
    def seconds(self, rows: np.ndarray) -> np.ndarray:
        """Each row's length, as float64: its corpus's word for it, or else its own."""

    @abstractmethod
    def sizes(self, rows: np.ndarray) -> np.ndarray:
        """The number of each row's bytes, or `TO_THE_END`."""

    @abstractmethod
    def file(self, row: int) -> File | None:
        """A row's archive, or its loose file as it is now."""

    @abstractmethod
    def loose_files(self, rows: np.ndarray) -> Sequence[File | LooseFile]:
        """The files of rows that are `LOOSE`."""

    @abstractmethod
    def path(self, row: int) -> str:
        """The archive or the loose file that holds a row, or should."""

    @property
    @abstractmethod
    def sample_digest(self) -> str:
        """A hash of a few bytes of some payloads, which stays the same when files move."""

    def _sparse(self, name: str) -> np.ndarray:
        return sparse(self._index[name], places.PLACES[name], len(self.locations.table))

    def _forget(self) -> None:
        """A loose file has changed. Without this index, the next opening looks at all again."""
        shutil.rmtree(self._index.folder, ignore_errors=True)


class StoredMels(Payload):
    """Spectrograms in tars and in folders."""

    bands: int
    _writer = MelPlacesWriter

    def __init__(self, locations: Locations) -> None:
        self.shards = locations.found  # with `skip_missing`, one that is not found is None
        folders = [shard for shard in self.shards if isinstance(shard, MelFolder)]
        watched = folders if locations.reading.skip_missing else []  # a restored file counts
        listings = for_each(lambda one: digest(sorted(one.store.listdir(one.path) or ())), watched)
        super().__init__(locations, listings)
        self.has_loose = bool(folders)
        self.loose_stores = [*{id(folder.store): folder.store for folder in folders}.values()]
        forms = {"mel tars": self.archives, "mel folders": folders}
        self.format = ", ".join(form for form, shards in forms.items() if shards)
        facts = self._index.facts
        self.bands, self.mean_bytes_per_frame = facts["bands"], 2 * facts["bands"]
        self.identity = {
            "bands": self.bands,
            "lengths": facts["digest"],
            "spectrograms": facts["probes"],
        }
        files = [*(file for source in locations.sources for file in source.files), *self.archives]
        self.recorded = {
            Recorded(metadata.features, metadata.normalize): file
            for file, metadata in zip(files, read_all_metadata(files), strict=True)
            if metadata and metadata.normalize
        }

    def frames(self, rows: np.ndarray) -> np.ndarray:
        return self._index["frames"][rows].astype(np.int64)

    def seconds(self, rows: np.ndarray) -> np.ndarray:
        return self.frames(rows) / FRAMES_PER_SECOND

    def layouts(self, rows: np.ndarray) -> np.ndarray:
        """How each row's values are stored, as `native/speech/mel_shards.h` numbers it."""
        return self._index["layout"][rows]

    def sizes(self, rows: np.ndarray) -> np.ndarray:
        widths = (self.layouts(rows) % _native.FRAME_MAJOR).astype(np.int64)
        return widths * self.frames(rows) * self.bands

    def shard_numbers(self, rows: np.ndarray) -> np.ndarray:
        """Each row's place in `shards`."""
        return self.locations.numbers[rows]

    def file(self, row: int) -> File | None:
        shard = self.shards[self.locations.numbers[row]]
        return shard.store.stat(self.path(row)) if isinstance(shard, MelFolder) else shard

    def path(self, row: int) -> str:
        number = self.locations.numbers[row]
        if (shard := self.shards[number]) is None:
            return str(self.locations.names[number].path)
        if isinstance(shard, File) or self.locations.table.numbers["faulty"][row]:
            return shard.path
        name = Strings(self._index, "name")[self._index["name_number"][row]]
        return f"{shard.path}/{name}".rstrip("/")

    def loose_files(self, rows: np.ndarray) -> list[File]:
        def look(place: tuple[int, int]) -> File:
            row, end = place
            if (file := self.file(row)) and file.size == end:
                return file
            self._forget()
            raise DataError(
                f"{self.path(row)} was {'changed' if file else 'removed'} after it was indexed. "
                "Restore it, or open the data again, which builds a new index unless an old one is "
                "published beside the data."
            )

        ends = self._offsets[rows] + self.sizes(rows)
        return for_each(look, [*zip(rows.tolist(), ends.tolist(), strict=True)])

    @property
    def sample_digest(self) -> str:
        return str(self._index.facts["probes"])


class StoredAudio(Payload):
    """Audio in loose files, archives and tables.

    A loose file whose duration is given is not touched until it is read.
    """

    mean_bytes_per_frame = 160  # typical of 16 kHz FLAC
    _writer = AudioPlacesWriter

    def __init__(self, locations: Locations) -> None:
        super().__init__(locations, None)
        table, reading, facts = locations.table, locations.reading, self._index.facts
        self._sizes = self._sparse("size")
        self.format = ", ".join(dict.fromkeys(source.layout for source in locations.sources))
        self.identity = {"lengths": facts["digest"], "segments": table.index.facts["segments"]}
        self.has_loose = facts["has_loose"]
        stores = [source.store for source in locations.sources]
        named = filter(None, [reading.root, table.index.facts["url"]])
        stores += [resolve(path, reading.options)[0] for path in named]
        self.loose_stores = [*{id(one): one for one in stores if self.has_loose}.values()]
        count, first = facts["unreadable"]
        if count:
            warn(
                f"{count:,} audio files of {table.name} cannot be decoded, such as "
                f"{self.path(first)}. Each is an error when its batch is due. Repair them, or pass "
                "skip_bad=True to the Loader."
            )

    def seconds(self, rows: np.ndarray) -> np.ndarray:
        return self._index["seconds"][rows]

    def frames(self, rows: np.ndarray) -> np.ndarray:
        reading = self.locations.reading
        return audio.planned_frames(self.seconds(rows), reading.features, reading.sample_rate)

    def sizes(self, rows: np.ndarray) -> np.ndarray:
        return np.where(self._offsets[rows] < 0, TO_THE_END, self._sizes[rows])

    def parts(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's start, its duration or -1 for all that follows, and its channels' code."""
        numbers = self.locations.table.numbers
        starts, durations = numbers["start"][rows], numbers["duration"][rows]
        is_open = np.isnan(durations) | (
            np.isnan(starts) & (self.locations.reading.durations != "cut")
        )
        return np.nan_to_num(starts), np.where(is_open, -1, durations), numbers["channel"][rows]

    def file(self, row: int) -> File | None:
        return self.locations.audio_file(row)

    def path(self, row: int) -> str:
        locations = self.locations
        file = None if locations.table.numbers["faulty"][row] else self.file(row)
        return file.path if file else public(locations.paths[row]) or locations.source_of(row).path

    def loose_files(self, rows: np.ndarray) -> list[File | LooseFile]:
        def look(row: int) -> File | LooseFile:
            finder = self.locations.finder_of(row)
            try:
                return finder.remote(self.locations.paths[row]) or self._encoded(row).file
            except audio.AudioError:
                return _NOWHERE

        return for_each(look, rows.tolist())

    def clip(self, row: int) -> AudioClip:
        """A row's audio, or an `AudioError` if its loose file is gone or has changed."""
        start, duration, channel = (one.item() for one in self.parts(np.array([row])))
        planned = float(self._index["seconds"][row])
        return AudioClip(
            self._encoded(row), start, None if duration < 0 else duration, channel, planned
        )

    def check_measured(self, row: int) -> None:
        """Raise the `AudioError` that kept a row from being measured, if one did."""
        if self._index["seconds"][row] == places.UNREADABLE_SECONDS:
            audio.probe(self._encoded(row))

    def place(self, row: int, file: File | None = None) -> str:
        """A row's line in its manifest, its file and its member, for messages."""
        locations, line = self.locations, self.locations.table.numbers["line"][row]
        source = locations.source_of(row)
        unit = "row" if source.path.lower().endswith((".parquet", ".arrow")) else "line"
        listed = f"{source}, {unit} {line}: " if line else ""
        member = locations.paths[row] if self._offsets[row] >= 0 else ""
        return f"{listed}{file or self.path(row)}{member and f', member {public(member)}'}"

    @cached_property
    def sample_digest(self) -> str:
        def look(row: int) -> bytes:
            with contextlib.suppress(audio.AudioError, DataError):
                file, offset, size = self._encoded(row)
                if isinstance(file.store, DecodedStore):  # a read would decode a whole row group
                    return str(size).encode()
                return places.middle(file, offset, size or 0)
            return b""

        rows = spread(len(self.locations.table), _SAMPLED_CLIPS)
        rows = rows[~(self.missing(rows) | self.locations.table.marked(rows))]
        return hashlib.sha256(b"".join(for_each(look, rows.tolist()))).hexdigest()[:32]

    def _encoded(self, row: int) -> audio.AudioFile:
        if (file := self.file(row)) is None:
            raise audio.AudioError(self.locations.why_absent(row))
        offset, size = int(self._offsets[row]), int(self._sizes[row])
        if offset >= 0:
            return audio.AudioFile(file, offset, size)
        if size >= 0 and size != file.size:
            self._forget()
            raise audio.AudioError("it changed after its length was indexed. Open the data again")
        return audio.AudioFile(file, 0, file.size)
