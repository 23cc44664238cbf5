"""The rows of audio corpora, as the clips that `prepare speech` hands to its workers."""

import functools
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from shardfeed import audio
from shardfeed._errors import ConfigError, warn
from shardfeed.formats.speech.audio.archives import ArchiveName, no_such_member
from shardfeed.formats.speech.audio.clips import AudioClip, AudioFinder, clip_of, no_such_audio
from shardfeed.formats.speech.audio.discovery import AudioSource
from shardfeed.formats.speech.audio.ids import UniqueIds
from shardfeed.formats.speech.audio.reader import read_audio
from shardfeed.formats.speech.audio.rows import UNPLACED, AudioRows
from shardfeed.formats.speech.audio.unlisted import AudioTar
from shardfeed.formats.speech.corpus import Reading
from shardfeed.formats.speech.table_writer import ColumnKinds
from shardfeed.storage.files import File, for_each

_UNDETERMINED = "und"  # as in BCP 47
_AT_A_TIME = 256
# What an id may not have as the name of a tar's member: it would be hidden, or lie elsewhere.
_UNSAFE = r"(^|/)[./]+|[\x00\\]"

_Archives = Mapping[str | None, File | None]  # tars by their names, and at None the source itself


class Clip(NamedTuple):
    """One utterance, with its audio found."""

    audio: AudioClip
    id: str
    source: str  # the audio, as the corpus names it
    transcript: str
    language: str
    others: Mapping[str, str]
    shown: str  # for messages
    is_segment: bool
    limit: float | None  # seconds to which a whole file is cut if it is clearly longer

    def __str__(self) -> str:
        return self.shown


Listed = Clip | str  # a string says why a record is bad


class ClipLister:
    """Lists clips. Afterwards, `kinds` knows the types of their other columns."""

    def __init__(self, reading: Reading, language_pattern: str | None) -> None:
        self.kinds = ColumnKinds()
        self._reading = reading
        self._pattern = _compiled(language_pattern)
        self._tar = functools.lru_cache(maxsize=16)(AudioTar)

    def clips(self, sources: Sequence[AudioSource]) -> Iterator[Listed]:
        unique, marked = UniqueIds(), 0
        finder = functools.lru_cache(maxsize=1)(lambda n: sources[n].finder(self._reading))
        for number, rows in read_audio(sources, self._reading):
            self.kinds.add(rows.others)
            safe = pc.replace_substring_regex(rows.ids, _UNSAFE, "_")
            rows.ids = unique.claim(safe)
            kept = np.arange(len(rows)) if rows.marked is None else np.flatnonzero(~rows.marked)
            marked += len(rows) - len(kept)
            yield from self._clips_of(sources[number], finder(number), rows, kept.tolist())
        if marked:
            warn(f"Leaving out {marked:,} rows that the manifest marks with _skipme.")

    def _clips_of(
        self, source: AudioSource, finder: AudioFinder, rows: AudioRows, kept: list[int]
    ) -> Iterator[Listed]:
        ids, transcripts, languages, paths = (
            array.to_pylist() for array in (rows.ids, rows.transcripts, rows.languages, rows.paths)
        )
        others = {name: texts.to_pylist() for name, texts in rows.others.texts().items()}
        locate = functools.partial(self._located, rows, finder, _archives_of(source, finder, rows))

        def clip(row: int) -> Listed:
            if row in rows.faults:
                return rows.faults[row]
            path, place = os.fsdecode(paths[row]), rows.place(row)
            prefix = f"{place}: " if place else ""
            if isinstance(encoded := locate(row, path), str):
                return f"{prefix}{encoded}."
            shown = prefix + encoded.file.path + (f", member {path}" if encoded.offset else "")
            if not (language := languages[row] or self._language(path, encoded.file)):
                assert self._pattern
                return (
                    f"{shown}: the path does not match {self._pattern.pattern!r}. Give --language "
                    "for such clips."
                )
            start, duration = float(rows.starts[row]), float(rows.durations[row])
            binds = rows.binding_durations and math.isnan(start) and duration > 0
            return Clip(
                clip_of(encoded, start, duration, int(rows.channels[row]), math.inf),
                ids[row],
                path,
                transcripts[row],
                language,
                {name: texts[row] for name, texts in others.items() if texts[row] is not None},
                shown,
                not math.isnan(start),
                duration if binds else None,
            )

        for first in range(0, len(kept), _AT_A_TIME):
            yield from for_each(clip, kept[first : first + _AT_A_TIME])

    def _located(
        self, rows: AudioRows, finder: AudioFinder, archives: _Archives, row: int, path: str
    ) -> audio.Encoded | str:
        """The bytes of a row's audio, or why there are none."""
        if rows.ranges is not None and rows.ranges[row, 1] != UNPLACED and (own := archives[None]):
            return audio.Encoded(own, *rows.ranges[row].tolist())
        if rows.tars is not None and (tar := archives.get(rows.tars[row].as_py())):
            if member := self._tar(tar).audio(path):
                return audio.Encoded(tar, member.offset, member.size)
            return no_such_member(tar.name, path)
        file = finder.audio(path)
        return audio.Encoded(file, 0, file.size) if file else no_such_audio(path)

    def _language(self, path: str, file: File) -> str | None:
        """For a clip whose corpus gives none. None if the pattern must match, and does not."""
        if self._pattern is None:
            return self._reading.language or _UNDETERMINED
        found = self._pattern.search(path) or self._pattern.search(file.path)
        return (found and found[1]) or self._reading.language


def _archives_of(source: AudioSource, finder: AudioFinder, rows: AudioRows) -> _Archives:
    tars = [] if rows.tars is None else filter(None, rows.tars.unique().to_pylist())
    names = [ArchiveName(0, tar) for tar in tars]
    if rows.ranges is not None:
        names.append(ArchiveName(0, None, *(rows.cells or ())))
    return {name.tar: name.find(source, finder) for name in names}


def _compiled(pattern: str | None) -> re.Pattern[str] | None:
    try:
        compiled = None if pattern is None else re.compile(pattern)
    except (re.error, TypeError) as error:
        raise ConfigError(f"language_pattern {pattern!r} cannot be compiled: {error}.") from None
    if compiled and compiled.groups != 1:
        raise ConfigError(f"language_pattern {pattern!r} needs one group, as in 'fleurs-(..)-'.")
    return compiled
