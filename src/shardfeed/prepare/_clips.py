"""A clip of a speech corpus, and the clips of folders and tars that have no manifest."""

import json
import posixpath
import tarfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from shardfeed._errors import DataError
from shardfeed.formats.folders import files_named
from shardfeed.storage.files import File, Store, for_each

# Those of the second row cannot be decoded. They are listed so as to be reported.
AUDIO = (
    *(".wav", ".flac", ".mp3", ".ogg", ".opus", ".oga", ".aif", ".aiff", ".au", ".sph", ".caf"),
    *(".m4a", ".aac", ".webm", ".wma"),
)
TRANSCRIPT_KEYS = ("transcript", "transcription", "text", "sentence", "normalized_text")
LANGUAGE_KEYS = ("language", "lang", "locale", "source_lang")
SIDE_SUFFIXES = (".txt", ".lab", ".json")

_AT_A_TIME = 256


class Stored(NamedTuple):
    """A file, or a member of a tar."""

    file: File
    start: int
    size: int
    member: str | None = None

    @classmethod
    def whole(cls, file: File) -> "Stored":
        return cls(file, 0, file.size)

    def __str__(self) -> str:
        return f"{self.file}, member {self.member}" if self.member else self.file.path

    def read(self) -> bytes:
        return self.file.read(self.start, self.size)


class Clip(NamedTuple):
    audio: Stored
    source: str  # the audio, as the corpus names it
    transcript: str
    language: str | None
    listed_at: str | None = None  # the manifest and its line
    offset: float | None = None  # in seconds
    duration: float | None = None

    def __str__(self) -> str:
        return f"{self.listed_at}: {self.audio}" if self.listed_at else str(self.audio)


Listed = Clip | str  # a string says why a record is bad


def is_audio(name: str) -> bool:
    return name.lower().endswith(AUDIO)


def stem(name: str) -> str:
    return posixpath.splitext(name)[0]


def loose_clips(store: Store, folder: str, names: Sequence[str], top: str) -> Iterator[Listed]:
    """The audio files `names` in `folder`, named from the folder `top`."""

    def pair(file: File) -> Listed:
        def side(suffix: str) -> Stored | None:
            found = file.sibling(stem(file.name) + suffix)
            return Stored.whole(found) if found else None

        return _paired(Stored.whole(file), file.path[len(top) + 1 :], side)

    for start in range(0, len(names), _AT_A_TIME):
        yield from for_each(pair, files_named(store, folder, names[start : start + _AT_A_TIME]))


def tar_clips(file: File) -> Iterator[Listed]:
    members = tar_members(file)
    audio = [name for name in members if is_audio(name)]
    if not audio:
        raise DataError(f"{file} holds no audio ({', '.join(AUDIO[:5])}, ...). Leave it out.")
    for name in audio:
        sides = {suffix: members.get(stem(name) + suffix) for suffix in SIDE_SUFFIXES}
        yield _paired(members[name], name, sides.get)


def tar_members(file: File) -> Mapping[str, Stored]:
    """A tar's visible files by name."""
    members = {}
    with file.open(1 << 12) as stream:
        try:
            with tarfile.open(fileobj=stream, mode="r:") as tar:
                for member in tar:
                    name = posixpath.normpath(member.name)
                    if member.isdir() or posixpath.basename(name).startswith("."):
                        continue
                    if name in members or member.issparse() or not member.isfile():
                        raise DataError(
                            f"{file}: the member {name} is a link, is sparse or comes twice. "
                            "Unpack the tar, and give the folder."
                        )
                    members[name] = Stored(file, member.offset_data, member.size, name)
                stream.seek(tar.offset)
            # tarfile takes a damaged or missing header for the end.
            if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("its end is missing")
        except tarfile.TarError as error:
            raise DataError(
                f"{file} is cut short, compressed or not a tar ({error}). Copy it again; if it is "
                "compressed, unpack it with tar -xf and give the folder."
            ) from error
    return members


def _paired(audio: Stored, source: str, side: Callable[[str], Stored | None]) -> Listed:
    """A clip with the transcript and language of the files of the same stem."""
    written, described = side(".txt") or side(".lab"), side(".json")
    try:
        facts = json.loads(described.read()) if described else {}
        transcript, language = (
            next((facts[key] for key in keys if isinstance(facts.get(key), str)), None)
            for keys in (TRANSCRIPT_KEYS, LANGUAGE_KEYS)
        )
        (transcript or "").encode(), (language or "").encode()
    except (ValueError, AttributeError, RecursionError) as error:
        return f"{described} is not a JSON object ({error}). Mend or remove it."
    if written:
        content = written.read()
        wide = content[:2] in (b"\xff\xfe", b"\xfe\xff")
        try:
            transcript = content.decode("utf-16" if wide else "utf-8-sig")
        except UnicodeDecodeError:
            return f"{written} is not UTF-8. Convert it, for example with iconv -f cp1252 -t utf-8."
    if transcript is None:
        return f"{audio} has no transcript. Put a .txt or .lab beside it, or give a manifest."
    return Clip(audio, source, "\n".join(transcript.strip().splitlines()), language)
