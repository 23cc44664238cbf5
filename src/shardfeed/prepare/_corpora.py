"""Tells what kind of speech corpus each input is, and lists its clips."""

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shardfeed._errors import ConfigError, DataError, some, warn
from shardfeed.formats.folders import files_named, listing, subfolders, training_split
from shardfeed.prepare._clips import SIDE_SUFFIXES, Listed, is_audio, loose_clips, stem, tar_clips
from shardfeed.prepare._manifests import Manifest
from shardfeed.storage.files import File, Store
from shardfeed.storage.paths import Found, Paths, StorageOptions, find

_TABLES = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".json.gz", ".jsonl.gz")
_TARS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
# Manifests that make the other tables of their folder beside the point, by rank.
_STANDARD = (
    ("metadata.csv", "metadata.jsonl", "metadata.parquet"),
    ("dev.tsv", "test.tsv", "train.tsv"),
    ("validated.tsv",),
)


class _Source(NamedTuple):
    path: str
    clips: Callable[[], Iterator[Listed]]
    is_manifest: bool = False
    has_transcripts: bool = True


def find_corpora(paths: Paths, options: StorageOptions | None) -> list[Found]:
    return find(_with_braces(paths), (), options)


def list_clips(
    corpora: list[Found], manifest: Callable[[File], Manifest], out: str
) -> Iterator[Listed]:
    for found in corpora:
        if found.kind == "folder":
            for source in _in_folder(found.store, found.path, manifest, out):
                yield from source.clips()
            continue
        for file in found.files:
            if is_audio(file.name):
                yield from loose_clips(file.store, file.folder, [file.name], file.folder)
            elif file.name.endswith(_TARS):
                yield from tar_clips(file)
            else:
                yield from manifest(file).clips()


def _with_braces(paths: Paths) -> Paths:
    """NeMo spells braces `_OP_` and `_CL_`."""
    if isinstance(paths, list | tuple):
        return [_with_braces(path) for path in paths]  # type: ignore[misc]
    if isinstance(paths, str) and not os.path.exists(paths):
        return paths.replace("_OP_", "{").replace("_CL_", "}")
    return paths


def _in_folder(
    store: Store, top: str, manifest: Callable[[File], Manifest], out: str
) -> list[_Source]:
    def walk(folder: str, names: list[str]) -> Iterator[_Source]:
        if manifests := _manifests(store, folder, names, manifest):
            yield from (_Source(one.file.path, one.clips, True) for one in manifests)
            return
        if audio := [name for name in names if is_audio(name)]:
            written = {stem(name) for name in names if name.endswith(SIDE_SUFFIXES)}
            clips = functools.partial(loose_clips, store, folder, audio, top)
            yield _Source(folder, clips, has_transcripts=not written.isdisjoint(map(stem, audio)))
        for tar in files_named(store, folder, [name for name in names if name.endswith(_TARS)]):
            from_nemo = re.fullmatch(r"audio_\d+\.tar", tar.name)
            yield _Source(tar.path, functools.partial(tar_clips, tar), False, not from_nemo)
        rest = [n for n in names if not is_audio(n) and not n.endswith(SIDE_SUFFIXES)]
        for path, inside in subfolders(store, folder, rest, out):
            yield from walk(path, inside)

    sources = list(walk(top, listing(store, top) or []))
    if any(source.is_manifest for source in sources):  # bare audio elsewhere is what they list
        sources = [source for source in sources if source.has_transcripts]
    if not sources:
        raise DataError(f"{top} holds no manifest, audio or tar. Check the path.")
    sources = training_split(top, sources, lambda source: source.path)
    for one, other in itertools.pairwise(sources):
        beside = one.is_manifest and os.path.dirname(one.path) == os.path.dirname(other.path)
        numbered = re.sub(r"\d", "", one.path) == re.sub(r"\d", "", other.path)
        if one.is_manifest != other.is_manifest or (beside and not numbered):
            raise ConfigError(
                f"{one.path} and {other.path} may stand for the same clips. Instead of {top}, "
                "name those that you want."
            )
    return sources


def _manifests(
    store: Store, folder: str, names: list[str], manifest: Callable[[File], Manifest]
) -> list[Manifest]:
    tables = [name for name in names if name.lower().endswith(_TABLES)]
    for standard in _STANDARD:
        if present := [name for name in tables if name.lower() in standard]:
            return [manifest(file) for file in files_named(store, folder, present)]
    clips = {stem(name) for name in names if is_audio(name)} if tables else set()
    files = files_named(store, folder, [name for name in tables if stem(name) not in clips])
    found = {one: one.names_audio() for one in map(manifest, files)}
    if others := [one.file.name for one, is_manifest in found.items() if not is_manifest]:
        warn(
            f"Passing over {some(others)} in {folder}: no "
            "columns of audio and transcripts are found there. Name such a file to learn why."
        )
    return [one for one, is_manifest in found.items() if is_manifest]
