"""From the user's paths to a corpus of stored mels or of audio."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace

from shardfeed import _native
from shardfeed._errors import ConfigError, DataError
from shardfeed.formats.metadata import folder_metadata, read_metadata
from shardfeed.formats.speech.audio.clips import AUDIO_SUFFIXES
from shardfeed.formats.speech.audio.discovery import find_audio, is_source_by_name
from shardfeed.formats.speech.audio.payload import open_audio
from shardfeed.formats.speech.corpus import AUDIO_COLUMNS, MEL_COLUMNS, Reading, SpeechCorpus
from shardfeed.formats.speech.mels import open_mels
from shardfeed.formats.speech.sources import (
    MEL_SUFFIX,
    Folder,
    first_source,
    has_tar_header,
    is_manifest,
    mel_sources,
    shard_at,
    stem,
)
from shardfeed.storage.files import File
from shardfeed.storage.indexes import IndexWriter, cached_index
from shardfeed.storage.paths import Found, Paths, StorageOptions, find, resolve

_TAR_HEAD = 1 << 16  # bytes in which a tar's first members nearly always show its kind


def open_corpus(paths: Paths, reading: Reading) -> SpeechCorpus:
    matches = find_paths(paths, reading.options)
    if holds_audio(matches, reading):
        reading = _with_columns(reading, AUDIO_COLUMNS, "audio")
        return open_audio(find_audio(matches, reading), reading)
    return open_mels(mel_sources(matches), _with_columns(reading, MEL_COLUMNS, "stored mels"))


def find_paths(paths: Paths, options: StorageOptions | None) -> list[Found]:
    """The folders and files that the user's paths stand for."""
    try:
        return find(_with_braces(paths), (), options)
    except DataError:
        if isinstance(paths, str | os.PathLike):  # `prepare` writes its manifest last
            store, path = resolve(paths, options)
            folder_metadata(store, os.path.dirname(path))
        raise


def holds_audio(matches: Sequence[Found], reading: Reading) -> bool:
    """Whether the paths are a corpus of audio. What can be read as stored mels is not."""
    if "audio" in reading.columns or not reading.transcripts:
        return True
    if "shard_path" in reading.columns or "mel_path" in reading.columns:
        return False
    first = first_source(matches[0])
    if isinstance(first, Folder):
        return False
    if first is None or is_source_by_name(first.name):
        return True
    if first.name.endswith(".npy") or read_metadata(first):
        return False

    def build(writer: IndexWriter) -> None:
        is_mel = _is_mel_manifest(first, reading) if is_manifest(first) else _is_mel_tar(first)
        writer.facts["audio"] = not is_mel

    # Kept, so that a second start neither imports PyArrow nor scans a tar.
    index = cached_index("speech-kind-1", [first], dict(reading.columns), build)
    return bool(index.facts["audio"])


def _is_mel_tar(tar: File) -> bool:
    from shardfeed.formats.speech.shards import scan_tar

    head = tar.read(0, min(tar.size, _TAR_HEAD))
    if MEL_SUFFIX.encode() in head:
        return True
    try:
        return len(scan_tar(tar).keys) > 0
    except _native.BrokenTar:
        return not any(f"{suffix}\0".encode() in head.lower() for suffix in AUDIO_SUFFIXES)


def _is_mel_manifest(file: File, reading: Reading) -> bool:
    from shardfeed.formats.speech.audio.reader import lists_audio
    from shardfeed.formats.speech.shards import mel_files
    from shardfeed.formats.tables import Table

    if has_tar_header(file):
        return True  # the reader of mel manifests explains this mistake
    ours = [reading.columns.get(name, name) for name in MEL_COLUMNS]
    try:
        table = Table(file, ours)
        if table.find("shard_path", "mel_path"):
            return True
        has_ids = table.find(reading.columns.get("segment_id", "segment_id"))
    except DataError:
        return False
    if not has_ids or not lists_audio(file, reading):
        return bool(has_ids)
    # It would serve for either, so it is the index of a mel shard if one has its name.
    shard = shard_at(file.store, f"{file.folder}/{stem(file.name)}.tar", None)
    if isinstance(shard, Folder):
        return any(mel_files(shard))
    return shard is not None and _is_mel_tar(shard)


def _with_columns(reading: Reading, known: Sequence[str], kind: str) -> Reading:
    if unknown := [key for key in reading.columns if key not in known]:
        raise ConfigError(
            f"columns= maps {unknown[0]!r}, but the corpus holds {kind}, whose columns are "
            f"{', '.join(known)}. Leave it out."
        )
    return replace(reading, columns={k: reading.columns[k] for k in known if k in reading.columns})


def _with_braces(paths: Paths) -> Paths:
    """NeMo spells braces `_OP_` and `_CL_`."""
    if isinstance(paths, list | tuple):
        return [_with_braces(path) for path in paths]  # type: ignore[misc]
    if isinstance(paths, str) and not os.path.exists(paths):
        return re.sub("_OP_(.*?)_CL_", r"{\1}", paths)
    return paths
