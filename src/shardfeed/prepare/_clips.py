"""The rows of a corpus of audio, as the clips that `prepare speech` hands to its workers."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple, cast

import numpy as np
import pyarrow.compute as pc

from shardfeed import audio
from shardfeed._errors import ConfigError, warn
from shardfeed.formats.speech.arrays import hashes
from shardfeed.formats.speech.corpus import SpeechCorpus
from shardfeed.formats.speech.ids import UniqueIds
from shardfeed.formats.speech.paths import public
from shardfeed.formats.speech.payload import AudioClip, StoredAudio, advised
from shardfeed.formats.speech.rows import SPLIT_HASH
from shardfeed.formats.speech.table import UNDETERMINED, UNKNOWN
from shardfeed.storage.arrays import chunks
from shardfeed.storage.files import for_each

# What an id may not have as the name of a tar's member: it would be hidden, or lie elsewhere.
_UNSAFE = r"(^|/)[./]+|[\x00\\]"
# A URL that grants access. Other queries, such as a video's id, are data.
_SIGNED = re.compile(r"://([^/\s]*@|\S*[?&][\w-]*(sig|token|key|credential|auth)[\w-]*=)", re.I)


class Clip(NamedTuple):
    """One utterance, with its audio found."""

    audio: AudioClip
    id: str
    source: str  # the audio, as the corpus names it
    transcript: str
    language: str
    others: Mapping[str, str]
    shown: str  # for messages

    def __str__(self) -> str:
        return self.shown


Listed = Clip | str  # a string says why a record is bad


class ClipLister:
    """Makes the clips of any rows. `kinds` has the types of their other columns."""

    def __init__(
        self, corpus: SpeechCorpus, language: str | None, pattern: re.Pattern[str] | None
    ) -> None:
        self._corpus, self._language, self._pattern = corpus, language, pattern
        self._payload = cast(StoredAudio, corpus.payload)
        self._faults = {row: one.message for one in self._payload.faults for row in one.rows}
        table = corpus.table
        self._columns = {name: table.column(name) for name in table.column_names}
        self.kinds = {name: column.kind for name, column in self._columns.items()}
        self._renamed: dict[int, str] = {}  # the rows whose ids would not do for a tar's members
        unique = UniqueIds()
        for chunk in chunks(len(table)):
            rows = np.arange(chunk.start, chunk.stop)
            own = table.ids.arrow()[chunk].cast("string")
            ids = unique.claim(pc.replace_substring_regex(own, _UNSAFE, "_"))
            changed = pc.indices_nonzero(pc.not_equal(ids, own)).to_numpy().astype(np.int64)
            self._renamed.update(
                zip(rows[changed].tolist(), ids.take(changed).to_pylist(), strict=True)
            )
            if (corpus.split_hashes(rows) != hashes(ids)).any():
                self.kinds[SPLIT_HASH] = "text"  # so that the mels are split as the audio is
        if marked := np.count_nonzero(table.numbers["marked"]):
            warn(f"Leaving out {marked:,} rows that the manifest marks with _skipme.")

    def clips(self, rows: np.ndarray) -> list[Listed]:
        table = self._corpus.table
        rows = rows[~table.marked(rows)]
        others = {name: column.take(rows, as_text=True) for name, column in self._columns.items()}
        if SPLIT_HASH in self.kinds:
            others[SPLIT_HASH] = [str(one >> 1) for one in self._corpus.split_hashes(rows).tolist()]
        ids, transcripts = table.ids.take(rows), table.transcripts.take(rows)
        languages, paths = table.languages_of(rows), self._payload.locations.paths.take(rows)

        def clip(at: int) -> Listed:
            if (row := int(rows[at])) in self._faults:
                return self._faults[row]
            try:
                found = self._payload.clip(row)
            except audio.AudioError as error:
                return f"{self._payload.place(row)}: {advised(error)}"
            shown, path = self._payload.place(row, found.encoded.file), public(paths[at])
            language = languages[at] if languages[at] != UNKNOWN else self._language_of(path, found)
            if not language:
                assert self._pattern
                cause = f"the path does not match {self._pattern.pattern!r}"
                return f"{shown}: {cause}. Pass language= for such clips."
            own = {
                name: _unsigned(texts[at])
                for name, texts in others.items()
                if texts[at] is not None
            }
            source = os.fsencode(path).decode(errors="replace")
            name = self._renamed.get(row, ids[at])
            return Clip(found, name, source, transcripts[at], language, own, shown)

        return for_each(clip, range(len(rows)))

    def _language_of(self, path: str, clip: AudioClip) -> str | None:
        """For a clip whose corpus gives none. None if the pattern must match, and does not."""
        if self._pattern is None:
            return self._language or UNDETERMINED
        found = self._pattern.search(path) or self._pattern.search(clip.encoded.file.path)
        return (found and found[1]) or self._language


def compiled_pattern(pattern: str | None) -> re.Pattern[str] | None:
    try:
        compiled = None if pattern is None else re.compile(pattern)
    except (re.error, TypeError) as error:
        raise ConfigError(f"language_pattern {pattern!r} cannot be compiled: {error}.") from None
    if compiled and compiled.groups != 1:
        raise ConfigError(f"language_pattern {pattern!r} needs one group, as in 'fleurs-(..)-'.")
    return compiled


def _unsigned(text: str) -> str:
    return public(text) if "://" in text and _SIGNED.search(text) else text
