"""Audio without a manifest: files and tar members with text beside them, and LibriSpeech."""

import json
import math
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from shardfeed import _native
from shardfeed._errors import DataError
from shardfeed.formats.lines import Lines
from shardfeed.formats.speech.arrays import arrow_strings
from shardfeed.formats.speech.audio.clips import AUDIO_SUFFIXES, is_audio, stem, warn_of_unlisted
from shardfeed.formats.speech.audio.discovery import AudioSource
from shardfeed.formats.speech.audio.rows import LANGUAGE_KEYS, TRANSCRIPT_KEYS, AudioRecord
from shardfeed.formats.speech.audio.times import UNUSUAL_SECONDS
from shardfeed.formats.speech.audio.transcripts import words_of_side_file
from shardfeed.formats.speech.corpus import Reading
from shardfeed.formats.speech.tars import scanned
from shardfeed.storage.files import File, for_each

_AT_A_TIME = 256

_Side = Callable[[str], tuple[str, bytes] | None]  # a suffix -> that file's name and content


class TarMember(NamedTuple):
    """A file in a tar."""

    offset: int
    size: int
    content: bytes  # only of a side file, and only if those were asked for


class AudioTar:
    """A tar's visible files, by name."""

    def __init__(self, file: File, with_sides: bool = False) -> None:
        scans = _native.list_tar, _native.list_tar_through
        names, ranges, contents = scanned(file, *scans, with_sides)
        names, contents = (arrow_strings(*strings).to_pylist() for strings in (names, contents))
        self.members: dict[str, TarMember] = {}
        for stored, place, content in zip(
            names, ranges.reshape(-1, 2).tolist(), contents, strict=True
        ):
            name = posixpath.normpath(os.fsdecode(stored))
            if posixpath.basename(name).startswith("."):
                continue
            if name in self.members or place[1] < 0:
                raise DataError(
                    f"{file}: the member {name} is a link, is sparse or comes twice. Unpack the "
                    "tar, and give the folder."
                )
            self.members[name] = TarMember(place[0], place[1], content)

    def audio(self, name: str) -> TarMember | None:
        """The member that a manifest means. Shar leaves its suffix out, and NeMo adds -sub1."""
        if member := self.members.get(name):
            return member
        names = [re.sub(r"-sub\d+(?=\.\w+$|$)", "", name), *(name + end for end in AUDIO_SUFFIXES)]
        return next(filter(None, map(self.members.get, names)), None)


def loose_records(source: AudioSource, reading: Reading) -> Iterator[AudioRecord]:
    def record(name: str) -> AudioRecord:
        def side(suffix: str) -> tuple[str, bytes] | None:
            file = source.store.stat(f"{source.base}/{stem(name)}{suffix}")
            return (file.path, file.read()) if file else None

        return _described(AudioRecord(name), f"{source.base}/{name}", side, reading)

    for start in range(0, len(source.names), _AT_A_TIME):
        yield from for_each(record, source.names[start : start + _AT_A_TIME])


def tar_records(file: File, reading: Reading) -> Iterator[AudioRecord]:
    members = AudioTar(file, with_sides=True).members
    names = [name for name in members if is_audio(name)]
    warn_of_unlisted(file, members)
    if not names:
        listed = ", ".join(AUDIO_SUFFIXES[:5])
        raise DataError(f"{file} holds no audio ({listed}, ...). Leave it out.")

    def record(name: str) -> AudioRecord:
        def side(suffix: str) -> tuple[str, bytes] | None:
            if (member := members.get(stem(name) + suffix)) is None:
                return None
            content = member.content or file.read(member.offset, member.size)  # a large one
            return f"{file}, member {stem(name)}{suffix}", content

        bare = AudioRecord(name, range=members[name][:2])
        return _described(bare, f"{file}, member {name}", side, reading)

    return map(record, names)


def librispeech_records(source: AudioSource) -> Iterator[AudioRecord]:
    """Each line of `19-198.trans.txt` is an id, such as 19-198-0001, and its transcript."""
    paths = {stem(posixpath.basename(path)): path for path in source.names}
    unlisted = dict(paths)
    for file in source.files:
        for line, text in _numbered_lines(file):
            name, *words = text.split(maxsplit=1)
            place = f"{file}, line {line}"
            parts = re.fullmatch(r"([^-]+)-([^-]+)-[^-]+", name)
            others = {"speaker": parts[1], "chapter": parts[2]} if parts else {}
            fault = f"{place}: there is no audio file {name}.flac. Restore it, or remove the line."
            unlisted.pop(name, None)
            yield AudioRecord(
                paths.get(name, name),
                "".join(words),
                name,
                others=others,
                place=place,
                fault=None if name in paths else fault,
            )
    for path in unlisted.values():
        fault = f"{source.base}/{path} has no transcript. Add its line to {source.files[0].name}."
        yield AudioRecord(path, fault=fault)


def _numbered_lines(file: File) -> Iterator[tuple[int, str]]:
    for first, block in Lines(file):
        lines = enumerate(block.decode().split("\n"), first)
        yield from ((line, text.strip()) for line, text in lines if text.strip())


def _described(record: AudioRecord, shown: str, side: _Side, reading: Reading) -> AudioRecord:
    """`record`, with what the files of its audio's stem say. `shown` names it in messages."""
    if not reading.transcripts:
        return record
    transcript = None
    if described := side(".json"):
        try:
            record, transcript = _with_json(record, json.loads(described[1]), reading.columns)
        except (ValueError, AttributeError, RecursionError) as error:
            fault = f"{described[0]} is not a JSON object ({error}). Fix or remove it."
            return record._replace(fault=fault)
    is_named = transcript is not None and "transcript" in reading.columns
    if not is_named and (written := side(".txt") or side(".lab")):
        name, content = written
        wide = content[:2] in (b"\xff\xfe", b"\xfe\xff")
        try:
            text = content.decode("utf-16" if wide else "utf-8-sig")
            transcript = words_of_side_file(text, record.path)
        except UnicodeDecodeError:
            fault = f"{name} is not UTF-8. Convert it, for example with iconv -f cp1252 -t utf-8."
            return record._replace(fault=fault)
        except ValueError as error:
            fault = f"{name} is no plain transcript: {error}. Keep only the words there."
            return record._replace(fault=fault)
    if transcript is None:
        fault = f"{shown} has no transcript. Put a .txt or .lab beside it, or give a manifest."
        return record._replace(fault=fault)
    return record._replace(transcript="\n".join(transcript.strip().splitlines()))


def _with_json(
    record: AudioRecord, facts: Mapping[str, object], columns: Mapping[str, str]
) -> tuple[AudioRecord, str | None]:
    """`record` with the language, duration and other keys of a .json file; and its transcript."""

    def key_of(ours: str, usual: Sequence[str]) -> str:
        keys = [columns[ours]] if ours in columns else usual
        return next((key for key in keys if isinstance(facts.get(key), str)), "")

    keys = key_of("transcript", TRANSCRIPT_KEYS), key_of("language", LANGUAGE_KEYS)
    transcript, language = (str(facts[key]) if key else None for key in keys)
    f"{transcript}{language}".encode()  # lone surrogates are an error
    stated = facts.get("duration")
    known = isinstance(stated, float) and 0 < stated < UNUSUAL_SECONDS
    record = record._replace(
        language=language or "",
        duration=float(str(stated)) if known else math.nan,
        others={key: value for key, value in facts.items() if key not in keys},
    )
    return record, transcript
