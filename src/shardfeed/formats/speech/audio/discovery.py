"""From the user's paths to sources of audio, by the names of files wherever those tell."""

import itertools
import json
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from shardfeed._errors import ConfigError, DataError, some, warn
from shardfeed.formats import compression
from shardfeed.formats.folders import files_named, listing, subfolders, training_split
from shardfeed.formats.speech.audio.clips import (
    SIDE_SUFFIXES,
    AudioFinder,
    is_audio,
    stem,
    warn_of_unlisted,
)
from shardfeed.formats.speech.corpus import Reading
from shardfeed.formats.splits import splits_of
from shardfeed.storage.files import File, Store
from shardfeed.storage.paths import Found

Layout = Literal[
    "audio manifest", "Kaldi directory", "LibriSpeech folder", "audio files", "audio tar"
]

LIBRISPEECH_SUFFIX = ".trans.txt"
KALDI_FILES = ("wav.scp", "text", "segments", "utt2spk", "utt2dur", "utt2lang", "spk2gender")

_TABLES = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".arrow")
_TARS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
# Manifests that make the other tables of their folder beside the point, by rank.
_STANDARD = (
    r"metadata\.(csv|jsonl|parquet)",
    r"(dev|test|train)\.tsv",
    r"validated\.tsv",
    r"cuts\.\d+\.jsonl(\.gz)?",  # Lhotse's Shar
)
_DATASETS_OWN = re.compile(r"(dataset_dict|dataset_infos?|state)\.json|cache-\w+\.arrow")
_DATASETS_SHARD = re.compile(r"-\d{5}-of-\d{5}(-[0-9a-f]+)?\.(parquet|arrow)$")


@dataclass(frozen=True)
class AudioSource:
    """One manifest, tar or folder, which lists some utterances."""

    layout: Layout
    path: str
    store: Store = field(compare=False, repr=False)
    base: str  # the folder from which its rows name their audio
    files: Sequence[File] = ()  # those that hold its rows; the first is the manifest or the tar
    names: Sequence[str] = ()  # in a folder: its audio files, as paths from `base`
    has_transcripts: bool = True

    @classmethod
    def of_file(cls, layout: Layout, file: File, has_transcripts: bool = True) -> "AudioSource":
        return cls(layout, file.path, file.store, file.folder, [file], (), has_transcripts)

    @property
    def is_listed(self) -> bool:
        """Whether it names audio that may lie anywhere, and not the files of its own folder."""
        return self.layout in ("audio manifest", "Kaldi directory")

    def finder(self, reading: Reading) -> AudioFinder:
        return AudioFinder(self.store, self.base, reading.root, reading.options, not self.is_listed)


def find_audio(matches: Sequence[Found], reading: Reading, out: str = "") -> list[AudioSource]:
    """The sources at the paths that `find` matched. The folder `out` is passed over."""
    sources: list[AudioSource] = []
    for found in matches:
        if found.kind == "folder":
            sources += _in_tree(found.store, found.path, reading, out)
            continue
        runs = itertools.groupby(found.files, lambda file: is_audio(file.name) and file.folder)
        for folder, files in runs:
            if folder:
                names = [file.name for file in files]
                sources.append(AudioSource("audio files", folder, found.store, folder, (), names))
            else:
                sources += map(_of_named_file, files)
    _warn_of_unused_columns(sources, reading)
    return sources


def is_source_by_name(name: str) -> bool:
    """Whether a file's name alone shows that it belongs to a corpus of audio."""
    return is_audio(name) or name == "wav.scp" or name.endswith((".arrow", LIBRISPEECH_SUFFIX))


def _warn_of_unused_columns(sources: Sequence[AudioSource], reading: Reading) -> None:
    layouts = {source.layout for source in sources}
    if "audio manifest" in layouts:
        return
    with_sides = not layouts.isdisjoint(("audio files", "audio tar"))
    used = ("audio", *(("transcript", "language") if with_sides else ()))
    if unused := [key for key in reading.columns if key not in used]:
        warn(
            f"columns= maps {unused[0]!r}, which has no effect on {sources[0].path}, as that is no "
            "table. Leave it out, or list the audio in a manifest."
        )


def _of_named_file(file: File) -> AudioSource:
    if file.name == "wav.scp":
        return _kaldi(file.store, file.folder)
    if file.name.endswith(LIBRISPEECH_SUFFIX):
        prefix = file.name.removesuffix(LIBRISPEECH_SUFFIX)
        beside = listing(file.store, file.folder) or ()
        names = [name for name in beside if is_audio(name) and name.startswith(prefix)]
        return AudioSource("LibriSpeech folder", file.path, file.store, file.folder, [file], names)
    return AudioSource.of_file("audio tar" if file.name.endswith(_TARS) else "audio manifest", file)


def _kaldi(store: Store, folder: str) -> AudioSource:
    files = [file for name in KALDI_FILES if (file := store.stat(f"{folder}/{name}"))]
    return AudioSource("Kaldi directory", f"{folder}/wav.scp", store, folder, files)


def _walk(
    store: Store, top: str, reading: Reading, out: str, folder: str, names: list[str]
) -> Iterator[AudioSource]:
    if "wav.scp" in names:
        yield _kaldi(store, folder)
        return
    if manifests := _manifests(store, folder, names, reading):
        yield from (AudioSource.of_file("audio manifest", file) for file in manifests)
        return
    warn_of_unlisted(folder, names)
    if any(map(is_audio, names)):
        yield _of_audio_folder(store, top, folder, names)
    for tar in files_named(store, folder, [name for name in names if name.endswith(_TARS)]):
        from_nemo = re.fullmatch(r"audio_\d+\.tar", tar.name)
        yield AudioSource.of_file("audio tar", tar, has_transcripts=not from_nemo)
    rest = [n for n in names if not is_audio(n) and not n.endswith(SIDE_SUFFIXES)]
    for path, inside in subfolders(store, folder, rest, out):
        yield from _walk(store, top, reading, out, path, inside)


def _in_tree(store: Store, top: str, reading: Reading, out: str) -> list[AudioSource]:
    sources = list(_walk(store, top, reading, out, top, listing(store, top) or []))
    if any(source.is_listed for source in sources):  # bare audio elsewhere is what they list
        sources = [source for source in sources if source.has_transcripts]
    if not sources:
        raise DataError(f"{top} holds no manifest, audio or tar. Check the path.")
    if not reading.all_splits:
        sources = training_split(top, sources, lambda source: source.path)
    for one, other in itertools.pairwise(sources):
        if reading.all_splits and len({*splits_of([one.path, other.path])}) > 1:
            continue
        beside = one.is_listed and one.base == other.base
        if one.is_listed != other.is_listed or (
            beside and _family(one.path) != _family(other.path)
        ):
            raise ConfigError(
                f"{one.path} and {other.path} may stand for the same clips. Instead of {top}, "
                "name those that you want."
            )
    return sources


def _of_audio_folder(store: Store, top: str, folder: str, names: Sequence[str]) -> AudioSource:
    audio = [name for name in names if is_audio(name)]
    paths = [posixpath.join(folder[len(top) + 1 :], name) for name in audio]
    described = {stem(name) for name in names if name.endswith(SIDE_SUFFIXES)}
    has_sides = not described.isdisjoint(map(stem, audio))
    lists = [name for name in names if name.endswith(LIBRISPEECH_SUFFIX)]
    if lists and not has_sides:
        files = files_named(store, folder, lists)
        return AudioSource("LibriSpeech folder", folder, store, top, files, paths)
    return AudioSource("audio files", folder, store, top, (), paths, has_sides)


def _manifests(store: Store, folder: str, names: list[str], reading: Reading) -> list[File]:
    """The tables of a folder that list audio."""
    tables = [name for name in names if compression.SUFFIX.sub("", name.lower()).endswith(_TABLES)]
    for standard in _STANDARD:
        if present := [name for name in tables if re.fullmatch(standard, name.lower())]:
            return files_named(store, folder, present)
    clips = {stem(name) for name in names if is_audio(name)} if tables else set()
    tables = [n for n in tables if stem(n) not in clips and not _DATASETS_OWN.fullmatch(n)]
    if not tables:
        return []
    from shardfeed.formats.speech.audio.reader import lists_audio

    verdicts: dict[str, bool] = {}  # one for all the shards of a Hugging Face dataset
    manifests, others = [], []
    for file in files_named(store, folder, _saved_by_datasets(store, folder, names) or tables):
        key = _DATASETS_SHARD.sub("", file.name)
        if key not in verdicts:
            verdicts[key] = lists_audio(file, reading)
        if verdicts[key]:
            manifests.append(file)
        else:
            others.append(file.name)
    if others:
        warn(
            f"Passing over {some(others)} in {folder}: no columns of audio and transcripts are "
            "found there. Name such a file to learn why."
        )
    return manifests


def _saved_by_datasets(store: Store, folder: str, names: Sequence[str]) -> list[str]:
    """The Arrow files of a `save_to_disk` folder, without any that an earlier save left there."""
    state = store.stat(f"{folder}/state.json") if "state.json" in names else None
    try:
        saved = (
            [entry["filename"] for entry in json.loads(state.read())["_data_files"]]
            if state
            else []
        )
    except (ValueError, LookupError, TypeError, RecursionError):
        return []
    if missing := [str(name) for name in saved if name not in names]:
        raise DataError(f"{folder} lacks {some(missing)}, which state.json lists. Copy it again.")
    return saved


def _family(path: str) -> str:
    """What the numbered shards of one manifest have in common."""
    return re.sub(r"\d", "", _DATASETS_SHARD.sub("", path))
