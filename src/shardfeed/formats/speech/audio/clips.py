"""One utterance's audio, and how a path in a corpus leads to a file."""

import functools
import math
import posixpath
import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from shardfeed import audio
from shardfeed._errors import some, warn
from shardfeed.storage.files import File, LooseFile, Store
from shardfeed.storage.paths import Path, StorageOptions, resolver

AUDIO_SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".ogg", ".opus", ".oga", ".aif", ".aiff", ".au", ".sph", ".caf"),
    *(".m4a", ".aac", ".webm", ".wma"),
)
# Files that can be decoded if a manifest names them, but are not taken from a folder or a tar.
OTHER_SUFFIXES = (".mp4", ".mov", ".3gp", ".mka", ".mkv", ".amr", ".wv", ".ape", ".w64", ".aifc")
SIDE_SUFFIXES = (".txt", ".lab", ".json")  # of the files that describe the audio of their stem
ALL_CHANNELS = -1
# Audio that cannot be measured keeps its row, so that repairing it keeps the number of samples.
UNREADABLE_SECONDS = 0.03  # one frame, in every recipe

_AUDIO_FOLDERS = ("clips", "wavs")


class AudioClip(NamedTuple):
    """An audio file, or a segment of one. Times are in seconds."""

    encoded: audio.Encoded
    start: float
    duration: float | None  # of a segment; None reads to the file's end
    channel: int | None  # None gives the mean of all
    planned: float  # the length by which batches are planned; infinite where there are none

    def decode(self, rate: int) -> np.ndarray:
        """Mono float32 samples, or an `AudioError`."""
        return audio.decode(
            self.encoded,
            rate,
            start=self.start,
            duration=self.duration,
            channel=self.channel,
            longest=self.planned + audio.decoding.DURATION_SLACK,
        )


def clip_of(
    encoded: audio.Encoded, start: float, duration: float, channel: int, planned: float
) -> AudioClip:
    """From a row's values, where a `start` of NaN means the whole file."""
    is_segment = not math.isnan(start)
    return AudioClip(
        encoded,
        start if is_segment else 0.0,
        duration if is_segment and not math.isnan(duration) else None,
        None if channel == ALL_CHANNELS else channel,
        planned,
    )


def is_audio(name: str) -> bool:
    return name.lower().endswith(AUDIO_SUFFIXES)


def warn_of_unlisted(place: object, names: Collection[str]) -> None:
    """Warn of files that have a transcript beside them, but would be no utterance."""
    if not (others := [name for name in names if name.lower().endswith(OTHER_SUFFIXES)]):
        return
    described = {stem(name) for name in names if name.endswith(SIDE_SUFFIXES)}
    unread = described - {stem(name) for name in names if is_audio(name)}
    if lost := [name for name in others if stem(name) in unread]:
        warn(
            f"Passing over {some(lost)} in {place}: files with such a suffix are read only if a "
            "manifest names them. Write one, or convert them to FLAC."
        )


def stem(name: str) -> str:
    return posixpath.splitext(name)[0]


def no_such_audio(path: str) -> str:
    return (
        f"there is no audio file {path!r}. If the audio has moved, name its folder with root= "
        "(--root)"
    )


class AudioFinder:
    """Finds the files that a source in `folder` names. It touches only those it is asked for.

    With `exact`, paths lie under `folder` as they stand, because they come from its listing.
    """

    def __init__(
        self,
        store: Store,
        folder: str,
        root: Path | None,
        options: StorageOptions | None,
        exact: bool = False,
    ) -> None:
        self._store, self._folder, self._root, self._exact = store, folder, root, exact
        self._resolve = resolver(options)

    def audio(self, written: str) -> File | None:
        """The audio file that a row names, perhaps by Windows' separators or without a suffix."""
        if self._exact:
            return self._store.stat(f"{self._folder}/{written}")
        endings = [""] if is_audio(written) else ["", ".wav", ".flac", ".mp3"]  # LJSpeech has ids
        paths = dict.fromkeys([written, written.replace("\\", "/")])
        found = (self.file(path + ending) for path in paths for ending in endings)
        return next(filter(None, found), None)

    def remote(self, written: str) -> LooseFile | None:
        """The audio file that a row names, if it is remote and there is only one place for it."""
        if self._exact:
            path = f"{self._folder}/{written}"
            return LooseFile(self._store, path) if "://" in path else None
        is_plain_url = "://" in written and not written.startswith("file:") and is_audio(written)
        return LooseFile(*self._resolve(written)) if is_plain_url and not self._root else None

    def file(self, path: str) -> File | None:
        parts = path.encode(errors="replace").split(b"/")
        if "\0" in path or max(map(len, parts)) > 255:  # a transcript, say
            return None
        whole = "://" in path or path.startswith(("/", "~"))
        if whole and not self._root:
            store, path = self._resolve(path)
            return store.stat(path)
        # Of a path from another machine, some last part lies under the root.
        steps = path.split("/")
        tails = ["/".join(steps[n:]) for n in range(1, len(steps))] if whole else [path]
        found = (
            store.stat(_joined(folder, posixpath.normpath(tail)))
            for store, folder in self._places
            for tail in tails
        )
        return next(filter(None, found), None)

    @functools.cached_property
    def _places(self) -> list[tuple[Store, str]]:
        """Where relative paths are tried, in order."""
        store, top = self._resolve(self._root) if self._root else (self._store, self._folder)
        inner = [f"{top}/{name}" for name in _AUDIO_FOLDERS]
        places = [(store, folder) for folder in (top, *filter(store.is_folder, inner))]
        if not self._root:
            above = [top[: slash.start()] for slash in re.finditer(r"(?<=[^/:])/", top)]
            places += [self._resolve("."), *((store, folder) for folder in reversed(above))]
        return places


def _joined(folder: str, path: str) -> str:
    while path.startswith("../"):  # object stores know no parent
        folder, path = folder.rpartition("/")[0], path[3:]
    return f"{folder}/{path}"
