"""Writes the index of what only the payloads' own files can tell: their bytes and their lengths."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from shardfeed import _native, audio
from shardfeed._errors import DataError
from shardfeed._lazy import pa
from shardfeed._progress import progress
from shardfeed._threads import in_threads
from shardfeed.formats.speech import mel_shards
from shardfeed.formats.speech.archives import Ark, AudioTar
from shardfeed.formats.speech.arrays import SparseWriter, StringsWriter, each, spread
from shardfeed.formats.speech.locations import LOOSE, Locations
from shardfeed.formats.speech.mel_shards import MEL_SUFFIX, MelFolder, MelShard, shown
from shardfeed.formats.speech.rows import UNPLACED
from shardfeed.formats.speech.sources import OR_SKIP_MISSING
from shardfeed.storage.arrays import chunks, group_by, scratch_array
from shardfeed.storage.files import File, for_each
from shardfeed.storage.indexes import IndexWriter

# Audio that cannot be measured keeps its row, so that repairing it keeps the number of samples.
UNREADABLE_SECONDS = 0.03  # one frame, in every recipe
PLACES = {"offset": np.int64(UNPLACED), "size": np.int64(UNPLACED), "missing": np.False_}

PROBES = 256  # spectrograms of which saved states hold a hash, and loose files that are watched
_PROBE_BYTES = 128
_WATCHED_FAULTY = 4096
_READERS = 16  # threads, however few the cores: each waits for one header after another
_BLOCK = 256  # files that one thread looks at in one go


class Fault(NamedTuple):
    """Why some rows are missing."""

    rows: list[int]
    kind: str  # "missing", "missing member" or "corrupt"
    message: str


def version(file: File | None) -> list[object] | None:
    """A JSON value that changes when a loose file does."""
    return [file.size, file.version, file.change] if file else None


def middle(file: File, offset: int, size: int) -> bytes:
    """A few bytes that stand for a payload. Saved states hold a hash of them."""
    length = min(size, _PROBE_BYTES)
    return file.read(offset + (size - length) // 2, length)


class PlacesWriter:
    """Fills arrays on disk in any order, an archive or a block of loose files at a time."""

    def __init__(self, writer: IndexWriter, locations: Locations) -> None:
        self._writer, self._locations, self._reading = writer, locations, locations.reading
        self._table = table = locations.table
        self._arrays: dict[str, np.ndarray] = {}
        self._faults: list[Fault] = [*table.index.facts["faults"]]
        self._watched: list[tuple[int, object]] = []  # loose files that each opening looks at
        self._offsets = self._array("offset", np.int64, table.numbers["offset"])
        self._missing = self._array("missing", np.bool_, table.numbers["faulty"])

    def _array(self, name: str, dtype: DTypeLike, values: np.ndarray | None = None) -> np.ndarray:
        self._arrays[name] = array = scratch_array(self._writer, name, len(self._table), dtype)
        if values is not None:
            array[:] = values
        return array

    def _by_archive(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each archive's number, and its rows that are in use."""
        labels = self._locations.numbers
        if labels.min() == LOOSE:
            labels = scratch_array(self._writer, "labels", len(labels), np.int32)
            np.remainder(self._locations.numbers, len(self._locations.names) + 1, out=labels)
        order, bounds = group_by(self._writer, labels, len(self._locations.names) + 1)
        for number in range(len(self._locations.names)):
            rows = order[bounds[number] : bounds[number + 1]]
            if len(rows := rows[~self._is_unused(rows)]):
                yield number, rows

    def _is_unused(self, rows: np.ndarray) -> np.ndarray:
        return self._missing[rows] | self._table.marked(rows)

    def _lose(self, rows: np.ndarray | int, kind: str, message: str) -> None:
        if not self._reading.skip_missing:
            raise DataError(f"{message} {OR_SKIP_MISSING}")
        self._missing[rows] = True
        if self._reading.single_pass:
            self._faults.append(Fault(np.ravel(rows).tolist(), kind, message))

    def _finish(self, lengths: np.ndarray) -> None:
        for name, array in self._arrays.items():
            if name in PLACES:
                column = SparseWriter(self._writer, name, PLACES[name])
                for chunk in chunks(len(array)):
                    column.append(array[chunk])
            else:
                self._writer.append(name, array, array.dtype)
        self._writer.facts.update(
            digest=hashlib.sha256(lengths.data).hexdigest()[:32],
            watched=sorted(self._watched, key=lambda entry: entry[0]),
            faults=self._faults,
        )


class MelPlacesWriter(PlacesWriter):
    """Reads the header of each spectrogram."""

    def __init__(self, writer: IndexWriter, locations: Locations) -> None:
        super().__init__(writer, locations)
        self._frames, self._layouts = self._array("frames", "i4"), self._array("layout", "u1")
        self._probed = spread(len(self._table), PROBES)
        self._probes: dict[int, bytes] = {}
        self._bands, self._example = 0, ""

    def write(self) -> None:
        names = StringsWriter(self._writer, "name")  # of the files in folders
        if any(isinstance(shard, MelFolder) for shard in self._locations.found):
            self._array("name_number", np.int64)
        with progress("Indexing shards", len(self._table), "utterances") as advance:
            for shard, rows, headers, files in in_threads(self._look, self._by_archive(), _READERS):
                self._check_bands(shard, rows, headers)
                self._offsets[rows], _, self._frames[rows], self._layouts[rows] = headers.T
                if files is not None:
                    self._arrays["name_number"][rows] = names.count + np.arange(len(rows))
                    names.append(files)
                advance(len(rows))
        probes = hashlib.sha256(b"".join(self._probes[row] for row in sorted(self._probes)))
        self._writer.facts.update(bands=self._bands, probes=probes.hexdigest()[:32])
        self._finish(self._frames)

    def _look(
        self, group: tuple[int, np.ndarray]
    ) -> tuple[MelShard | None, np.ndarray, np.ndarray, pa.Array | None]:
        """A shard, its rows, their headers (zeros for a missing one), and any files' names."""
        number, rows = group
        locations, files = self._locations, None
        shard, headers = locations.found[number], np.zeros((len(rows), 4), np.int64)
        is_named = bool(locations.paths[rows[0]])
        wanted = (locations.paths if is_named else self._table.ids).arrow().take(rows)
        if shard is None:
            name = locations.names[number]
            self._lose(rows, "missing", mel_shards.no_such_shard(name, locations.sources))
        elif isinstance(shard, File):
            self._read_tar(shard, rows, wanted, headers)
        else:
            files = wanted if is_named else self._names_in(shard, rows, wanted)
            self._read_folder(shard, rows, files, headers)

        def probe(place: int) -> None:
            file = shard.file(os.fsdecode(files[place].as_py())) if files else shard  # type: ignore[union-attr]
            assert isinstance(file, File)
            offset, bands, frames, layout = headers[place].tolist()
            row, size = int(rows[place]), bands * frames * (layout % _native.FRAME_MAJOR)
            self._probes[row] = middle(file, offset, size)
            self._watched += [(row, version(file))] if files else []

        for_each(probe, np.flatnonzero(np.isin(rows, self._probed) & (headers[:, 3] > 0)).tolist())
        return shard, rows, headers, files

    def _read_tar(self, tar: File, rows: np.ndarray, keys: pa.Array, headers: np.ndarray) -> None:
        try:
            members = mel_shards.scan_tar(tar)
        except _native.BrokenTar as error:
            self._lose(rows, "corrupt", str(error))
            return
        chosen = self._match(tar, rows, keys, members.keys)
        headers[chosen >= 0] = members.headers[chosen[chosen >= 0]]
        for place in np.flatnonzero((chosen >= 0) & (headers[:, 3] == 0)).tolist():
            key, fault = (shown(column[chosen[place]]) for column in (members.keys, members.faults))
            message = f"{tar}: {key}{MEL_SUFFIX} {fault}. Write it again, or remove its row."
            self._lose(rows[place], "corrupt", message)

    def _names_in(self, folder: MelFolder, rows: np.ndarray, ids: pa.Array) -> pa.Array:
        names = [os.fsencode(name) for name in folder.mel_files()]
        keys = pa.array([name[: -len(MEL_SUFFIX)] for name in names], pa.large_binary())
        chosen = self._match(folder, rows, ids, keys)
        return pa.array([b"", *names], pa.large_binary()).take(chosen + 1)

    def _read_folder(
        self, folder: MelFolder, rows: np.ndarray, names: pa.Array, headers: np.ndarray
    ) -> None:
        def look(place: int) -> None:
            name = os.fsdecode(names[place].as_py())
            if file := folder.file(name):
                head = file.read(0, min(file.size, _native.LONGEST_MEL_HEADER))
                headers[place], fault = _native.mel_header(head, file.size)
                cause = fault and f"{fault.decode(errors='replace')}. Write it again"
            else:
                cause = "is missing. Restore it"
            if cause:
                kind = "corrupt" if file else "missing member"
                self._lose(rows[place], kind, f"{folder}/{name} {cause}, or remove its row.")

        list(each(look, np.flatnonzero(~self._missing[rows]).tolist()))

    def _match(
        self, shard: MelShard, rows: np.ndarray, ids: pa.Array, keys: pa.Array
    ) -> np.ndarray:
        chosen = mel_shards.find_members(shard, ids, keys)
        example = f" (it holds {shown(keys[0])}{MEL_SUFFIX}, for one)" if len(keys) else ""
        for place in np.flatnonzero(chosen < 0).tolist():
            message = f"{shard} has no {shown(ids[place])}{MEL_SUFFIX}, which the manifest lists"
            message += f"{example}. Restore the shard, or remove that row."
            self._lose(rows[place], "missing member", message)
        return chosen

    def _check_bands(self, shard: MelShard | None, rows: np.ndarray, headers: np.ndarray) -> None:
        ids, present = self._table.ids, np.flatnonzero(headers[:, 3])
        if len(present) and not self._bands:
            self._bands = int(headers[present[0], 1])
            self._example = f"{ids[rows[present[0]]]!r} in {shard}"
        if len(odd := present[headers[present, 1] != self._bands]):
            message = (
                f"{shard}: {ids[rows[odd[0]]]!r} has {headers[odd[0], 1]} bands, but "
                f"{self._example} has {self._bands}. Store every array as [bands, frames], and "
                "make them all with one recipe."
            )
            if not self._reading.single_pass:
                raise DataError(message)
            self._lose(rows[odd], "corrupt", message)


class AudioPlacesWriter(PlacesWriter):
    """Finds the members of archives, and measures the audio whose length is not given."""

    def __init__(self, writer: IndexWriter, locations: Locations) -> None:
        super().__init__(writer, locations)
        self._sizes = self._array("size", np.int64, self._table.numbers["size"])
        self._seconds = self._array("seconds", np.float64, self._table.numbers["duration"])
        self._unreadable: list[int] = []

    def write(self) -> None:
        table, names, seconds = self._table, self._locations.names, self._seconds
        if self._reading.transcripts and self._reading.columns.get("offset") != "":
            self._locations.refuse_unmarked_parts()
        for chunk in chunks(len(table) if self._reading.durations == "measure" else 0):
            is_whole = np.isnan(table.numbers["start"][chunk])
            # A table's own audio was measured as it was read.
            seconds[chunk][is_whole & (self._offsets[chunk] == UNPLACED)] = np.nan
        if any(name.path for name in names):
            with progress("Indexing archives", len(table), "utterances") as advance:
                for done in in_threads(self._find_members, self._by_archive(), _READERS):
                    advance(done)
        if not self._reading.single_pass:
            self._measure_all()
        has_loose = False
        for chunk in chunks(len(table)):
            unused = self._is_unused(np.arange(chunk.start, chunk.stop))
            unknown = np.inf if self._reading.single_pass else 0
            seconds[chunk][np.isnan(seconds[chunk])] = unknown
            seconds[chunk][self._missing[chunk]] = 0
            has_loose |= bool((self._offsets[chunk][~unused] == UNPLACED).any())
        unreadable = [len(self._unreadable), min(self._unreadable, default=0)]
        self._writer.facts.update(has_loose=has_loose, unreadable=unreadable)
        self._finish(seconds)

    def _find_members(self, group: tuple[int, np.ndarray]) -> int:
        number, rows = group
        file, written = self._locations.found[number], self._locations.names[number].path
        if written is None or not isinstance(file, File):
            return len(rows)
        try:
            archive = Ark(file) if written.endswith(".ark") else AudioTar(file)
        except _native.BrokenTar as error:
            self._lose(rows, "corrupt", str(error))
            return len(rows)
        for row, name in zip(rows.tolist(), self._locations.paths.take(rows), strict=True):
            if member := archive.audio(name):
                self._offsets[row], self._sizes[row] = member[:2]
            else:
                message = f"{file} has no member {name} that is audio. Copy it again."
                self._lose(row, "missing member", message)
        return len(rows)

    def _measure_all(self) -> None:
        total = sum(map(len, self._to_look_at()))
        step, seen = max(1, total // PROBES), 0
        wanted = self._to_look_at()
        blocks = (r[i : i + _BLOCK].tolist() for r in wanted for i in range(0, len(r), _BLOCK))
        with progress("Measuring audio", total, "files") as advance:
            for looks in in_threads(partial(for_each, self._look), blocks, _READERS):
                for row, file in looks:
                    is_faulty = not file or self._seconds[row] == UNREADABLE_SECONDS
                    is_watched = is_faulty and len(self._watched) < _WATCHED_FAULTY
                    if (is_watched or seen % step == 0) and self._offsets[row] == UNPLACED:
                        self._watched.append((row, version(file)))
                    seen += 1
                advance(len(looks))

    def _to_look_at(self) -> Iterator[np.ndarray]:
        """The rows whose length is unknown, or whose loose file must be known to exist."""
        for chunk in chunks(len(self._table)):
            rows = np.arange(chunk.start, chunk.stop)
            loose = self._locations.archive_places(rows) == LOOSE
            must_exist = self._reading.skip_missing | (self._locations.numbers[chunk] != LOOSE)
            wanted = np.isnan(self._seconds[chunk]) | (loose & must_exist)
            yield rows[wanted & ~self._is_unused(rows)]

    def _look(self, row: int) -> tuple[int, File | None]:
        locations = self._locations
        if (file := locations.audio_file(row)) is None:
            self._lose(row, "missing", f"{locations.source_of(row)}: {locations.why_absent(row)}.")
        elif np.isnan(self._seconds[row]):
            if self._offsets[row] == UNPLACED:
                self._sizes[row] = file.size  # by which a later change is noticed
            encoded = audio.AudioFile(file, max(0, int(self._offsets[row])), int(self._sizes[row]))
            start = np.nan_to_num(self._table.numbers["start"][row])
            try:
                self._seconds[row] = audio.probe(encoded).seconds - start
                if self._seconds[row] <= 0 < start:
                    raise audio.AudioError("its start is past its end")
            except audio.AudioError:
                self._seconds[row] = UNREADABLE_SECONDS
                self._unreadable.append(row)
        return row, file
