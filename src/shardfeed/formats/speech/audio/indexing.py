"""Builds the indexes that `payload.py` describes."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow.compute as pc

from shardfeed import _native, audio
from shardfeed._errors import DataError
from shardfeed._progress import progress
from shardfeed.formats.speech.arrays import StringsWriter, chunks, group_by, scratch_array
from shardfeed.formats.speech.audio.archives import ArchiveName, no_such_member
from shardfeed.formats.speech.audio.clips import UNREADABLE_SECONDS, no_such_audio
from shardfeed.formats.speech.audio.discovery import AudioSource
from shardfeed.formats.speech.audio.reader import read_audio
from shardfeed.formats.speech.audio.rows import UNPLACED, AudioRows
from shardfeed.formats.speech.audio.unlisted import AudioTar
from shardfeed.formats.speech.corpus import LOOSE, OR_SKIP_MISSING, Reading
from shardfeed.formats.speech.manifests import refuse_secrets
from shardfeed.formats.speech.shards import in_threads
from shardfeed.formats.speech.table_writer import ColumnsWriter, TableWriter, numbered
from shardfeed.storage.files import for_each
from shardfeed.storage.indexes import IndexWriter

if TYPE_CHECKING:
    from shardfeed.formats.speech.audio.payload import ListedAudio

_BLOCK = 256  # files that one thread looks at in one go
_WATCHED_SOUND, _WATCHED_FAULTY = 256, 4096  # loose files that each opening looks at


def write_rows(writer: IndexWriter, sources: Sequence[AudioSource], reading: Reading) -> None:
    """What the sources say of each utterance."""
    table, others, paths = TableWriter(writer), ColumnsWriter(writer), StringsWriter(writer, "path")
    archives: dict[ArchiveName, int] = {}
    segments, own_names, url = hashlib.sha256(), set[tuple[str, str]](), None
    for source, rows in read_audio(sources, reading):
        marked = np.zeros(len(rows), bool) if rows.marked is None else rows.marked
        faulty = np.zeros(len(rows), bool)
        faulty[[*rows.faults]] = True
        if len(unusable := np.flatnonzero(faulty & ~marked)) and not reading.skip_missing:
            raise DataError(f"{rows.faults[unusable[0]]} {OR_SKIP_MISSING}")
        if faulty.any():  # a command may hold anything
            rows.paths = pc.if_else(faulty, b"", rows.paths)
        if len(urls := rows.paths.filter(pc.match_substring(rows.paths, "://"))):
            refuse_secrets(sources[source].path, urls)
            url = url or os.fsdecode(urls[0].as_py())
        if not reading.trusts_durations:
            rows.durations[np.isnan(rows.starts)] = np.nan
        own_names.update(rows.own_names.items())
        table.append(rows.ids, rows.transcripts, rows.languages)
        others.append(len(rows), rows.others)
        paths.append(rows.paths)
        ranges = np.full((len(rows), 2), UNPLACED) if rows.ranges is None else rows.ranges
        writer.append("source", np.full(len(rows), source), np.int32)
        writer.append("archive", _archive_numbers(source, rows, archives), np.int32)
        writer.append("offset", ranges[:, 0])
        writer.append("size", ranges[:, 1])
        writer.append("start", rows.starts, np.float64)
        writer.append("duration", rows.durations, np.float64)
        writer.append("channel", rows.channels, np.int16)
        writer.append("marked", marked, np.bool_)
        writer.append("faulty", faulty, np.bool_)
        segments.update(np.column_stack([np.nan_to_num(rows.starts), rows.channels]).data)
    if not len(table):
        raise DataError(f"{sources[0].path} lists no utterances. Check that it is the right file.")
    table.finish()
    others.finish()
    writer.facts.update(
        archives=[*archives],
        segments=segments.hexdigest()[:32],
        own_names=sorted(own_names),
        url=url,
        marked=True,
        revision=2,
    )


def _archive_numbers(source: int, rows: AudioRows, known: dict[ArchiveName, int]) -> np.ndarray:
    def number(name: ArchiveName) -> int:
        return known.setdefault(name, len(known))

    numbers = np.full(len(rows), LOOSE)
    if rows.tars is not None:
        tars: dict[str, int] = {}
        codes = numbered(rows.tars, tars)
        numbers = np.array([number(ArchiveName(source, t)) if t else LOOSE for t in tars])[codes]
    if rows.ranges is not None and (placed := rows.ranges[:, 1] != UNPLACED).any():
        column, sizes = rows.cells or (None, ())
        numbers[placed] = number(ArchiveName(source, None, column, tuple(sizes)))
    return numbers


class PlacesBuilder:
    """Finds what the sources do not say: the members of tars, and the lengths of files."""

    def __init__(self, writer: IndexWriter, listed: "ListedAudio", skip_missing: bool) -> None:
        self._writer, self._listed, self._skip_missing = writer, listed, skip_missing
        self._rows = rows = listed.rows
        self._count = len(rows["source"])
        copied = {"offset": "offset", "size": "size", "seconds": "duration", "missing": "faulty"}
        self._arrays = {}
        for name, own in copied.items():
            self._arrays[name] = scratch_array(writer, name, self._count, rows[own].dtype)
            self._arrays[name][:] = rows[own]
        self._unreadable: list[int] = []
        self._watched: list[tuple[int, object]] = []

    def build(self) -> None:
        self._find_members()
        total = sum(map(len, self._to_look_at()))
        step, seen = max(1, total // _WATCHED_SOUND), 0
        blocks = (r[i : i + _BLOCK] for r in self._to_look_at() for i in range(0, len(r), _BLOCK))
        with progress("Measuring audio", total, "files") as advance:
            for looks in in_threads(lambda rows: for_each(self._look, rows.tolist()), blocks):
                for row, is_readable in looks:
                    self._note(row, is_readable, is_sampled=seen % step == 0)
                    seen += 1
                advance(len(looks))
        self._finish()

    def _find_members(self) -> None:
        names, listed = self._listed.archive_names, self._listed
        tars = [n for n, name in enumerate(names) if name.tar and listed.archives[n]]
        if not tars:
            return
        labels = scratch_array(self._writer, "labels", self._count, np.int32)
        np.add(self._rows["archive"], 1, out=labels)
        order, bounds = group_by(self._writer, labels, len(names) + 1)

        def look(number: int) -> int:
            rows = order[bounds[number + 1] : bounds[number + 2]]
            self._place_in_tar(number, rows[~self._is_unused(rows)])
            return len(rows)

        with progress("Indexing tars", self._count, "utterances") as advance:
            for done in in_threads(look, tars):
                advance(done)

    def _place_in_tar(self, number: int, rows: np.ndarray) -> None:
        file = self._listed.archives[number]
        assert file is not None
        try:
            tar = AudioTar(file)
        except _native.BrokenTar as error:
            self._lose(rows, str(error).rstrip("."))
            return
        for row, name in zip(rows.tolist(), self._listed.paths.take(rows), strict=True):
            if member := tar.audio(name):
                self._arrays["offset"][row], self._arrays["size"][row] = member[:2]
            else:
                self._lose(row, no_such_member(file.path, name))

    def _to_look_at(self) -> Iterator[np.ndarray]:
        """The rows whose length is unknown, or whose loose file must be known to exist."""
        for chunk in chunks(self._count):
            rows = np.arange(chunk.start, chunk.stop)
            loose = self._listed.archive_places(rows) == LOOSE
            lost_tar = loose & (self._rows["archive"][chunk] != LOOSE)
            wanted = (
                np.isnan(self._arrays["seconds"][chunk]) | lost_tar | (loose & self._skip_missing)
            )
            yield rows[wanted & ~self._is_unused(rows)]

    def _look(self, row: int) -> tuple[int, bool]:
        """Fill a row's length in. Returns the row, and False if its audio cannot be decoded."""
        arrays, listed = self._arrays, self._listed
        if (file := listed.file(row)) is None:
            number = self._rows["archive"][row]
            tar = "" if number == LOOSE else f"{listed.archive_names[number].tar} is missing, and "
            self._lose(row, f"{listed.source(row).path}: {tar}{no_such_audio(listed.paths[row])}")
            return row, True
        if not np.isnan(arrays["seconds"][row]):
            return row, True
        if arrays["offset"][row] == UNPLACED:
            arrays["size"][row] = file.size  # by which a later change is noticed
        encoded = audio.Encoded(file, max(0, int(arrays["offset"][row])), int(arrays["size"][row]))
        try:
            seconds = audio.probe(encoded).seconds - np.nan_to_num(self._rows["start"][row])
            if seconds <= 0 < self._rows["start"][row]:
                raise audio.AudioError("its start is past its end")
        except audio.AudioError:
            arrays["seconds"][row] = UNREADABLE_SECONDS
            return row, False
        arrays["seconds"][row] = seconds
        return row, True

    def _note(self, row: int, is_readable: bool, is_sampled: bool) -> None:
        if not is_readable:
            self._unreadable.append(row)
        is_faulty = not is_readable or self._arrays["missing"][row]
        watched = is_sampled or (is_faulty and len(self._watched) < _WATCHED_FAULTY)
        if watched and self._arrays["offset"][row] == UNPLACED:
            self._watched.append((row, self._listed.version(row)))

    def _lose(self, rows: np.ndarray | int, message: str) -> None:
        if not self._skip_missing:
            raise DataError(f"{message}. {OR_SKIP_MISSING}")
        self._arrays["missing"][rows] = True

    def _is_unused(self, rows: np.ndarray) -> np.ndarray:
        unused: np.ndarray = self._arrays["missing"][rows] | self._rows["marked"][rows]
        return unused

    def _finish(self) -> None:
        arrays, has_loose = self._arrays, False
        for chunk in chunks(self._count):
            seconds = arrays["seconds"][chunk]
            seconds[np.isnan(seconds) | arrays["missing"][chunk]] = 0
            used = ~self._is_unused(np.arange(chunk.start, chunk.stop))
            has_loose |= bool((arrays["offset"][chunk][used] == UNPLACED).any())
        for name, array in arrays.items():
            self._writer.append(name, array, array.dtype)
        self._writer.facts.update(
            digest=hashlib.sha256(arrays["seconds"].data).hexdigest()[:32],
            has_loose=has_loose,
            watched=self._watched,
            unreadable=len(self._unreadable),
            first_unreadable=self._unreadable[0] if self._unreadable else None,
        )
