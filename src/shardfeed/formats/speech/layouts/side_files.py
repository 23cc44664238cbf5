"""Audio without a manifest: files, or members of tars, with text of the same stem beside them."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from shardfeed import _native
from shardfeed._errors import DataError
from shardfeed.discovery import Folder
from shardfeed.formats.speech.archives import AudioTar
from shardfeed.formats.speech.arrays import each
from shardfeed.formats.speech.layouts.times import UNUSUAL_SECONDS
from shardfeed.formats.speech.layouts.transcripts import words_of_side_file
from shardfeed.formats.speech.paths import SIDE_SUFFIXES, TAR, is_audio, may_be_audio, stem
from shardfeed.formats.speech.rows import LANGUAGE_KEYS, TRANSCRIPT_KEYS, Row, RowBatch, batched
from shardfeed.formats.speech.sources import (
    OR_NO_TRANSCRIPTS,
    Reading,
    SpeechLayout,
    SpeechSource,
    is_searched,
)
from shardfeed.storage.files import for_each
from shardfeed.tables import decode_text
from shardfeed.tables.text import Advance


class AudioFiles(SpeechLayout):
    """The clips of one folder."""

    name = "audio files"
    columns = ("transcript", "language")

    def claim(self, folder: Folder, reading: Reading) -> Sequence[SpeechSource]:
        if is_searched(folder):
            clips, sides = clips_and_sides(folder.names)
        else:  # a pattern or a list need not name the transcripts
            clips = [*filter(may_be_audio, folder.names)]
            sides = clips_and_sides([*clips, *_sides_beside(folder, clips)])[1]
        folder.pass_over([*clips, *sides])
        if not clips:
            return ()
        with_columns = [name for name in sides if name.lower().endswith(".json")]
        place = self.name, folder.path, folder.store, (), clips, bool(with_columns)
        sides = sides if reading.transcripts else with_columns
        return [SpeechSource(*place, reader=self, base=folder.top, sides=sides)]

    def rows(self, source: SpeechSource, reading: Reading, advance: Advance) -> Iterator[RowBatch]:
        sides = _Sides(f"{source.path}/", source.sides, source.read, reading)
        return batched(each(lambda n: sides.described(Row(source.prefix + n), n), source.names))


class AudioTars(SpeechLayout):
    """A plain tar, as WebDataset has it."""

    name = "audio tar"
    columns = ("transcript", "language")

    def claim(self, folder: Folder, reading: Reading) -> Sequence[SpeechSource]:
        return [*map(self.source, folder.take(filter(TAR.search, folder.names)))]

    def rows(self, source: SpeechSource, reading: Reading, advance: Advance) -> Iterator[RowBatch]:
        tar = source.files[0]
        try:
            members = AudioTar(tar, with_sides=True).members
        except _native.BrokenTar as error:  # its rows are unknown, so it counts as one
            return batched([Row(tar.name, fault=str(error))])
        clips, names = clips_and_sides(members)
        if not clips:
            raise DataError(f"{tar} holds no audio (.wav, .flac, .mp3, ...). Leave it out.")

        def read(name: str) -> bytes:
            offset, size, content = members[name]
            return content or tar.read(offset, size)

        sides = _Sides(f"{tar}, member ", names, read, reading)
        bare = (Row(n, offset=members[n].offset, size=members[n].size) for n in clips)
        return batched(sides.described(record, record.path) for record in bare)


def clips_and_sides(names: Collection[str]) -> tuple[list[str], list[str]]:
    """The audio files among some names, and the files that describe them."""
    sides = {name: _key(name) for name in names if name.lower().endswith(SIDE_SUFFIXES)}
    clips = {name: _key(name) for name in names if name not in sides and may_be_audio(name)}
    if not all(map(is_audio, clips)):
        unheard = {*sides.values()} - {key for name, key in clips.items() if is_audio(name)}
        clips = {name: key for name, key in clips.items() if is_audio(name) or key in unheard}
    keys = {*clips.values()}
    return [*clips], [name for name, key in sides.items() if key in keys]


def is_bare_tar(source: SpeechSource) -> bool:
    """Whether a source is one of NeMo's tars, which hold no transcripts."""
    return re.search(r"/audio_\d+\.tar$", source.path) is not None


def _key(name: str) -> str:
    return name.rpartition(".")[0].lower()


def _sides_beside(folder: Folder, clips: Sequence[str]) -> list[str]:
    listed = folder.store.listdir(folder.path) if len(clips) > 1 else None
    if listed is not None:
        return sorted(name for name in listed if name.lower().endswith(SIDE_SUFFIXES))
    suffixes = [*SIDE_SUFFIXES, ".TXT"]
    names = [stem(name) + suffix for name in clips for suffix in suffixes]
    return [file.name for file in for_each(folder.file, names) if file]


class _Sides:
    """The files that describe some clips. In messages, `place` comes before their names."""

    def __init__(
        self, place: str, names: Iterable[str], read: Callable[[str], bytes], reading: Reading
    ) -> None:
        self._place, self._read, self._reading = place, read, reading
        self._names = {stem(name) + name[len(stem(name)) :].lower(): name for name in names}

    def described(self, record: Row, clip: str) -> Row:
        """`record`, with what the files of the stem of `clip` say."""
        facts, text, lab = (self._names.get(stem(clip) + end) for end in (".json", ".txt", ".lab"))
        transcript, columns = None, self._reading.columns

        def faulty(name: str, cause: str) -> Row:
            return record._replace(fault=f"{self._place}{name} {cause}")

        if facts:
            try:
                record, transcript = _with_json(record, json.loads(self._read(facts)), columns)
                if self._reading.durations == "measure":
                    record = record._replace(duration=math.nan)
            except (ValueError, AttributeError, RecursionError) as error:
                return faulty(facts, f"is not a JSON object ({error}). Fix or remove it.")
        if not self._reading.transcripts:
            return record
        if (name := text or lab) and (transcript is None or "transcript" not in columns):
            try:
                transcript = words_of_side_file(decode_text(self._read(name)), record.path)
            except UnicodeError:
                return faulty(name, "is not UTF-8. Convert it, as with iconv -f cp1252 -t utf-8.")
            except ValueError as error:
                return faulty(name, f"is no plain transcript: {error}. Keep only the words there.")
        if transcript is None:
            remedy = f"Put a .txt or .lab beside it, or give a manifest. {OR_NO_TRANSCRIPTS}"
            return faulty(clip, f"has no transcript. {remedy}")
        return record._replace(transcript="\n".join(transcript.strip().splitlines()))


def _with_json(
    record: Row, facts: Mapping[str, object], columns: Mapping[str, str]
) -> tuple[Row, str | None]:
    """`record` with the language, duration and other keys of a .json file; and its transcript."""

    def key_of(ours: str, usual: Sequence[str]) -> str:
        keys = [columns[ours]] if ours in columns else usual
        return next((key for key in keys if isinstance(facts.get(key), str)), "")

    keys = key_of("transcript", TRANSCRIPT_KEYS), key_of("language", LANGUAGE_KEYS)
    transcript, language = (str(facts[key]) if key else None for key in keys)
    f"{transcript}{language}".encode()  # lone surrogates are an error
    stated = facts.get("duration")
    known = isinstance(stated, float) and 0 < stated < UNUSUAL_SECONDS
    duration = float(str(stated)) if known else math.nan
    others = {key: one for key, one in facts.items() if key not in keys or key == "source_lang"}
    return record._replace(language=language or "", duration=duration, others=others), transcript
