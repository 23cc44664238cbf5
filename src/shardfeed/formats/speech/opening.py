"""From the user's paths to a corpus of stored mels or of audio."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import cast

from shardfeed import _native
from shardfeed._errors import ConfigError, DataError
from shardfeed.discovery import Discovered, Folder, Inputs, Kind, Source, discover, first_source
from shardfeed.discovery.memory import on_disk
from shardfeed.discovery.splits import splits_of
from shardfeed.formats.metadata import NAME, folder_metadata, read_metadata
from shardfeed.formats.speech.corpus import SpeechCorpus
from shardfeed.formats.speech.layouts.kaldi import KaldiDirectory
from shardfeed.formats.speech.layouts.librispeech import TRANSCRIPTS, LibriSpeech
from shardfeed.formats.speech.layouts.manifests import AudioManifest, family, is_table, lists_audio
from shardfeed.formats.speech.layouts.mels import (
    NOT_WITH_AUDIO,
    MelManifest,
    MelShards,
    has_tar_header,
)
from shardfeed.formats.speech.layouts.side_files import AudioFiles, AudioTars, is_bare_tar
from shardfeed.formats.speech.mel_shards import (
    MEL_SUFFIX,
    MEL_TABLE,
    MelFolder,
    scan_tar,
    shard_at,
    shard_stem,
)
from shardfeed.formats.speech.paths import AUDIO_SUFFIXES, TAR, is_audio
from shardfeed.formats.speech.sources import (
    MEL_COLUMNS,
    Reading,
    SpeechLayout,
    SpeechSource,
    is_searched,
)
from shardfeed.storage.files import File
from shardfeed.storage.indexes import IndexWriter, cached_index
from shardfeed.storage.paths import Paths
from shardfeed.tables import find_name, open_table

_MAY_BE_MELS = re.compile(r"\.(npy|tar|tgz|parquet|jsonl|[ct]sv)\b")
_TAR_HEAD = 1 << 16  # bytes in which a tar's first members nearly always show its kind


class _Speech(Kind):
    """What audio and mels have in common."""

    readers: Sequence[SpeechLayout]  # in the order in which they may claim a folder's files

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self.layouts = [self._claim]

    def _claim(self, folder: Folder) -> Sequence[Source]:
        """Named files keep their order, whatever their layouts."""
        places, start = dict(zip(folder.names, itertools.count())), len(folder.path) + 1
        sources = [one for reader in self.readers for one in reader.claim(folder, self._reading)]
        return sorted(sources, key=lambda source: places.get(source.path[start:], -1))


class Audio(_Speech):
    """Audio, with or without manifests."""

    described = "manifest, audio or tar. Check the path"
    readers = KaldiDirectory(), AudioManifest(), LibriSpeech(), AudioFiles(), AudioTars()
    folders_last = True

    def _claim(self, folder: Folder) -> Sequence[Source]:
        if NAME in folder.names and is_searched(folder):
            if folder.path != folder.top:  # what `prepare` has made of this audio
                folder.pass_over(folder.names)
            else:
                folder_metadata(folder.store, folder.path)  # says if it is unfinished
        return super()._claim(folder)

    def is_data(self, name: str) -> bool:
        return is_audio(name) or is_table(name) or bool(TAR.search(name))

    def settle(self, sources: list[Source]) -> list[Source]:
        """Where there is a manifest, audio without transcripts is what it lists. Transcribed clips
        below it must be so too, which shows when its rows are read."""
        found = cast(list[SpeechSource], sources)
        if not (manifests := {one.base: one for one in found[::-1] if one.is_manifest}):
            return sources
        kept: list[Source] = []
        for one in found:
            above = next(filter(None, map(manifests.get, _above(one.path))), None)
            is_below = above and len(one.base) <= len(above.base)  # and not named by itself
            if above and is_below and one.names and (one.sides or one.files):
                above.covers = [*above.covers, one]
            elif (one.files or one.sides) and not is_bare_tar(one):
                kept.append(one)
        return kept

    def check(self, folder: str, sources: Sequence[Source]) -> None:
        found = cast(Sequence[SpeechSource], sources)
        manifests = {one.base: one for one in found if one.is_manifest}
        above = ((manifests.get(up), one) for one in manifests.values() for up in _above(one.base))
        pairs = [(one, other) for one, other in above if one]
        for one, other in itertools.pairwise(found if manifests else ()):
            is_beside = one.base == other.base and family(one.path) != family(other.path)
            if one.is_manifest != other.is_manifest or (one.is_manifest and is_beside):
                pairs.append((one, other))
        for one, other in pairs:
            own, theirs = splits_of([one.path, other.path])
            if own == theirs or not (own and theirs):
                raise ConfigError(
                    f"{one} and {other} may stand for the same clips. Instead of {folder}, name "
                    "those that you want."
                )


class Mels(_Speech):
    """Stored spectrograms, with or without manifests."""

    described = f"manifest, tar or *{MEL_SUFFIX} file. {NOT_WITH_AUDIO[:-1]}"
    readers = MelManifest(), MelShards()

    def is_data(self, name: str) -> bool:
        return bool(TAR.search(name) or MEL_TABLE.search(name))


class _InDoubt(Exception):
    """A folder holds more than loose audio."""


class _LooseAudio(Audio):
    """Audio in folders that hold nothing else. They are large, so they are searched only once."""

    def _claim(self, folder: Folder) -> Sequence[Source]:
        if _MAY_BE_MELS.search("/".join(folder.names)):
            raise _InDoubt
        return super()._claim(folder)


def open_corpus(paths: Inputs, reading: Reading) -> SpeechCorpus:
    try:
        return corpus_of(find_speech(paths, reading), reading)
    except DataError as error:
        if reading.transcripts or not _seem_mels(paths, reading):
            raise
        raise DataError(
            f"{error} These seem to be stored mels, and only audio opens without transcripts: give "
            "the audio that they were made from."
        ) from None


def _seem_mels(paths: Inputs, reading: Reading) -> bool:
    with contextlib.suppress(DataError):
        if isinstance(paths, str | os.PathLike):
            return isinstance(kind_of(paths, replace(reading, transcripts=True)), Mels)
    return False


def corpus_of(found: Discovered, reading: Reading) -> SpeechCorpus:
    return SpeechCorpus(cast(Sequence[SpeechSource], found.sources), reading, found.is_chosen)


def find_speech(
    inputs: Inputs,
    reading: Reading,
    kind: Kind | None = None,
    **report: Callable[[str, DataError], None],
) -> Discovered:
    """`discover`, for the kind of speech that the paths hold. Its sources are `SpeechSource`s."""
    paths = _reusable(on_disk(inputs, reading.split))
    found = None
    if not (kind or report) and isinstance(paths, str | os.PathLike) and os.path.isdir(paths):
        with contextlib.suppress(_InDoubt):
            found = discover(paths, _LooseAudio(reading), reading.split)
    if found is None:
        kind = kind or kind_of(paths, reading)
        found = discover(paths, kind, reading.split, reading.options, **report)
    for source in cast(Sequence[SpeechSource], found.sources if found.others else ()):
        source.covers = ()  # another split may list them
    return found


def kind_of(paths: Paths, reading: Reading) -> Kind:
    """What can be read as stored mels is not audio."""
    columns = reading.columns
    if "audio" in columns or not reading.transcripts:
        return Audio(reading)
    if "shard_path" in columns or "mel_path" in columns:
        return Mels(reading)
    first = first_source(paths, Mels(reading), reading.options)
    return Mels(reading) if first and _holds_mels(first, reading) else Audio(reading)


def _holds_mels(source: Source, reading: Reading) -> bool:
    if not source.files:
        return True
    file = source.files[0]
    if is_audio(file.name) or file.name.endswith(("wav.scp", TRANSCRIPTS)):
        return False
    if file.name.endswith(".npy") or read_metadata(file):
        return True

    def build(writer: IndexWriter) -> None:
        is_tar = TAR.search(file.name)
        writer.facts["mels"] = _is_mel_tar(file) if is_tar else _is_mel_manifest(file, reading)

    # Kept, so that a second start neither imports PyArrow nor scans a tar.
    return bool(cached_index("speech-kind-2", [file], dict(reading.columns), build).facts["mels"])


def _is_mel_tar(tar: File) -> bool:
    head = tar.read(0, min(tar.size, _TAR_HEAD))
    if MEL_SUFFIX.encode() in head:
        return True
    try:
        return len(scan_tar(tar).keys) > 0
    except _native.BrokenTar:
        return not any(f"{suffix}\0".encode() in head.lower() for suffix in AUDIO_SUFFIXES)


def _is_mel_manifest(file: File, reading: Reading) -> bool:
    if has_tar_header(file):
        return True  # the reader of mel manifests explains this mistake
    ours = {name: reading.columns.get(name, name) for name in MEL_COLUMNS}
    try:
        names = open_table(file, ours.values()).first_names
    except DataError:
        return False
    if find_name(names, "shard_path", "mel_path"):
        return True
    if file.name.endswith(".arrow"):  # no shard has such an index
        return False
    if not (has_ids := find_name(names, ours["segment_id"])) or not lists_audio(file, reading):
        return bool(has_ids)
    # It would serve for either, so it is the index of a mel shard if one has its name.
    shard = shard_at(file.store, f"{file.folder}/{shard_stem(file.name)}.tar")
    if isinstance(shard, MelFolder):
        return any(shard.mel_files())
    return shard is not None and _is_mel_tar(shard)


def _above(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def _reusable(paths: Paths) -> Paths:
    """A generator can be read only once. One of `pathlib` has no order of its own."""
    if not isinstance(paths, Iterator):
        return paths
    listed = list(paths)
    return set(listed) if all(hasattr(one, "__fspath__") for one in listed) else listed
