"""The names of a corpus's files, and how a path in a manifest leads to an audio file."""

from __future__ import annotations

import functools
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from shardfeed.formats.speech.sources import Reading, SpeechSource
from shardfeed.storage.files import File, LooseFile, Store
from shardfeed.storage.paths import resolver

AUDIO_SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".ogg", ".opus", ".oga", ".aif", ".aiff", ".au", ".sph", ".caf"),
    *(".m4a", ".aac", ".webm", ".wma"),
)
# These are read only if named, or if they have a transcript and no twin among those above.
_OTHER_SUFFIXES = (".mp4", ".mov", ".3gp", ".mka", ".mkv", ".amr", ".wv", ".ape", ".w64", ".aifc")
_ANY_SUFFIXES = AUDIO_SUFFIXES + _OTHER_SUFFIXES
SIDE_SUFFIXES = (".txt", ".lab", ".json")  # of the files that describe the audio of their stem
AUDIO_FOLDERS = ("clips", "wavs")  # in which Common Voice and LJSpeech keep their manifest's audio
TAR = re.compile(r"\.(tar(\.\w{1,4})?|tgz)$")

URL_SECRET = r"(://)[^/\s]*@|(://[^?\s]*)\?[^\s'\"]*"  # a login or a query
ANCHORS = 8  # how many of a manifest's paths decide its base folder


def is_audio(name: str) -> bool:
    return name.lower().endswith(AUDIO_SUFFIXES)


def may_be_audio(name: str) -> bool:
    return name.lower().endswith(_ANY_SUFFIXES)


def stem(name: str) -> str:
    return posixpath.splitext(name)[0]


def public(text: str) -> str:
    """A path or a message, without the logins and queries of its URLs."""
    while (bare := re.sub(URL_SECRET, r"\1\2", text)) != text:
        text = bare
    return text


class _Base(NamedTuple):
    """The one folder from which a manifest's paths start."""

    store: Store
    folder: str
    height: int = 0  # how many folders it lies above the manifest
    dropped: int = 0  # the most leading folders that a path may lose, under `root`

    def candidates(self, path: str) -> Iterator[str]:
        parts = _parts(path.replace("\\", "/") if self.dropped else path)
        # A namesake in a folder above is likely. Only NeMo keeps tars there, one folder up.
        if len(parts) > 1 or self.height <= path.endswith(".tar"):
            for first in range(min(self.dropped + 1, len(parts))):
                yield joined(self.folder, parts[first:])

    def file(self, path: str) -> File | None:
        spellings = (one for spelt in _spellings(path) for one in self.candidates(spelt))
        return next(filter(None, map(self.store.stat, spellings)), None)


class AudioFinder:
    """Finds the files that a source names. `anchors` gives a few of its paths, on first use."""

    def __init__(
        self, source: SpeechSource, reading: Reading, anchors: Callable[[], Sequence[str]]
    ) -> None:
        self._source, self._anchors = source, anchors
        self._resolve = resolver(reading.options)
        self._root = self._resolve(reading.root) if reading.root else None
        self._working = self._resolve(".")

    def file(self, path: str) -> File | None:
        if not self._source.is_manifest:
            return self._source.store.stat(f"{self._source.base}/{path}")
        if not _may_be_path(path):
            return None
        if self._is_relative(path):
            return self.base.file(path)
        found = (store.stat(whole) for store, whole in map(self._resolve, _spellings(path)))
        return next(filter(None, found), None)

    def remote(self, path: str) -> LooseFile | None:
        """The audio file that a row names, if it is remote and there is only one place for it."""
        source = self._source
        if not source.is_manifest:
            store, whole = source.store, f"{source.base}/{path}"
        elif "://" in path and is_audio(path) and not self._root:
            store, whole = self._resolve(path)
        else:
            return None
        return LooseFile(store, whole) if "://" in whole else None

    @functools.cached_property
    def base(self) -> _Base:
        """The first folder that holds any of the anchors. So a missing file is never made up for
        by a namesake in another folder."""
        anchors = [p for p in self._anchors() if _may_be_path(p) and self._is_relative(p)]
        depth = max((len(re.findall(r"[/\\]", p)) for p in anchors), default=0)
        most = 1 + depth if self._root else 1
        bases = list(self._bases())
        tries = (base._replace(dropped=dropped) for dropped in range(most) for base in bases)
        return next((base for base in tries if any(map(base.file, anchors))), bases[0])

    def _bases(self) -> Iterator[_Base]:
        store, top = self._root or (self._source.store, self._source.base)
        inner = filter(store.is_folder, (f"{top}/{name}" for name in AUDIO_FOLDERS))
        yield from (_Base(store, folder) for folder in (top, *inner))
        if not self._root:
            above = [top[: slash.start()] for slash in re.finditer(r"(?<=[^/:])/", top)][::-1]
            heights = {folder: height for height, folder in enumerate(above, 1)}
            yield _Base(*self._working, heights.get(self._working[1], 0))
            yield from (_Base(store, *entry) for entry in heights.items())

    def _is_relative(self, path: str) -> bool:
        """Under `root`, so is a whole path from another machine."""
        return bool(self._root) or not ("://" in path or path.startswith(("/", "~")))


def joined(folder: str, parts: Sequence[str]) -> str:
    while len(parts) > 1 and parts[0] == "..":  # object stores know no parent
        folder, parts = folder.rpartition("/")[0], parts[1:]
    return "/".join([folder, *parts])


def _parts(path: str) -> list[str]:
    return posixpath.normpath(public(path) if "://" in path else path).strip("/").split("/")


def _spellings(path: str) -> list[str]:
    """With Windows' separators mended, and with a suffix for an id such as LJSpeech's."""
    endings = [""] if is_audio(path) or "?" in path else ["", ".wav", ".flac", ".mp3"]
    return [one + end for one in dict.fromkeys([path, path.replace("\\", "/")]) for end in endings]


def _may_be_path(path: str) -> bool:
    """False for a transcript in the wrong column, say, which the file system would refuse."""
    parts = path.partition("?")[0].encode(errors="replace").split(b"/")
    return "\0" not in path and max(map(len, parts)) <= 255
