"""Shards of stored mels: where those that a manifest names are, and what they hold."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shardfeed import _native
from shardfeed._errors import ConfigError, DataError
from shardfeed._lazy import pa, pc
from shardfeed.formats.speech.archives import ArchiveName, scanned
from shardfeed.formats.speech.arrays import arrow_strings
from shardfeed.formats.speech.paths import AUDIO_SUFFIXES, TAR, joined
from shardfeed.formats.speech.sources import OR_SKIP_MISSING, Reading, SpeechSource
from shardfeed.storage.files import File, Store, for_each
from shardfeed.storage.paths import Path, resolver

MEL_SUFFIX = ".mel.npy"
MEL_TABLE = re.compile(r"\.(parquet|(jsonl|csv|tsv)(\.(gz|zst|xz|bz2))?)$")

_MOST_FOLDERS = 64  # that an id may leave out of its member's name
_AUDIO_SUFFIX = r"(?i)\.(wav|flac|mp3|ogg|oga|opus|m4a|mp4|aac|webm|wma|aiff?|sph|au|amr)$"


@dataclass(frozen=True)
class MelFolder:
    """An extracted shard: one file a spectrogram."""

    path: str
    store: Store = field(compare=False, repr=False)

    def __str__(self) -> str:
        return self.path

    def file(self, name: str) -> File | None:
        return self.store.stat(f"{self.path}/{name}")

    def mel_files(self, prefix: str = "") -> Iterator[str]:
        for name in self.store.listdir(f"{self.path}/{prefix}".rstrip("/")) or ():
            if name.endswith(MEL_SUFFIX) and not name.startswith("._"):
                yield prefix + name
            elif not name.endswith((".txt", ".json", *AUDIO_SUFFIXES)) and name[0] != ".":
                yield from self.mel_files(f"{prefix}{name}/") if prefix.count("/") < 16 else ()


MelShard = File | MelFolder


class MelMembers(NamedTuple):
    """What a mel tar holds."""

    keys: pa.Array  # the spectrograms' names, without their suffix
    headers: np.ndarray  # [n, 4]: the offset of the values, bands, frames and layout
    faults: pa.Array  # why a member is unusable; empty for a good one
    side_names: pa.Array  # of the .txt and .json members
    side_contents: pa.Array


def scan_tar(tar: File, with_sides: bool = False) -> MelMembers:
    scans = _native.scan_mel_tar, _native.scan_mel_tar_through
    keys, headers, *others = scanned(tar, *scans, with_sides)
    return MelMembers(
        arrow_strings(*keys), headers.reshape(-1, 4), *(arrow_strings(*o) for o in others)
    )


def shard_stem(name: str) -> str:
    """What a tar, its extracted folder and its index have in common."""
    return MEL_TABLE.sub("", TAR.sub("", name))


def shard_at(store: Store, path: str, first_file: str | None = None) -> MelShard | None:
    if first_file is not None:
        return MelFolder(path, store) if store.stat(f"{path}/{first_file}") else None
    bare = TAR.sub("", path)
    if file := store.stat(f"{bare}.tar"):
        return file
    return MelFolder(bare, store) if store.is_folder(bare) else store.stat(path)


def find_members(shard: MelShard, ids: pa.Array, keys: pa.Array) -> np.ndarray:
    """Each id's member, or -1. An id may add an audio suffix, and leave out leading folders."""
    chosen = np.full(len(ids), -1)
    for _ in range(_MOST_FOLDERS + 1):
        for without_suffix in (False, True):
            rows = np.flatnonzero(chosen < 0)
            wanted = ids.take(rows)
            if without_suffix:
                wanted = pc.replace_substring_regex(wanted, _AUDIO_SUFFIX, "")
            chosen[rows] = _only_place(shard, wanted, keys)
            if chosen.min() >= 0:
                return chosen
        shorter = pc.replace_substring_regex(keys, "^[^/]*/", "", max_replacements=1)
        if shorter.equals(keys):
            break
        keys = shorter
    return chosen


def locate_shards(
    references: Sequence[ArchiveName], sources: Sequence[SpeechSource], reading: Reading
) -> list[MelShard | None]:
    """Where the shards are now. With `skip_missing`, None for one that is not found."""
    resolve_path = resolver(reading.options)
    root_folder = None if reading.root is None else resolve_path(reading.root)
    # Shards that were written side by side have moved together, which saves most looks.
    moved: dict[tuple[int, str], tuple[Store, str]] = {}

    def search(reference: ArchiveName) -> MelShard | None:
        source = sources[reference.source]
        if reference.path is None:
            return source.files[0] if source.files else MelFolder(source.path, source.store)
        parent, _, name = reference.path.rpartition("/")
        known = moved.get((reference.source, parent))
        if known and (shard := shard_at(known[0], f"{known[1]}/{name}", reference.first_file)):
            return shard
        for store, path in _candidates(reference, source.files[0], root_folder, resolve_path):
            if shard := shard_at(store, path, reference.first_file):
                if path.endswith(f"/{name}"):
                    moved.setdefault((reference.source, parent), (store, path[: -len(name) - 1]))
                return shard
        return None

    def locate(reference: ArchiveName) -> MelShard | None:
        if shard := search(reference):
            return shard
        if reading.skip_missing:  # the folder's first file may be the only one that is missing
            return search(reference._replace(first_file=None)) if reference.first_file else None
        raise DataError(f"{no_such_shard(reference, sources)} {OR_SKIP_MISSING}")

    groups = {(r.source, (r.path or "").rpartition("/")[0]): r for r in reversed(references)}
    firsts = dict(zip(groups.values(), for_each(locate, [*groups.values()]), strict=True))
    shards = for_each(lambda reference: firsts.get(reference) or locate(reference), references)
    _refuse_confusion(references, shards, sources)
    return shards


def no_such_shard(reference: ArchiveName, sources: Sequence[SpeechSource]) -> str:
    written = "/".join(filter(None, [reference.path, reference.first_file]))
    return (
        f"{sources[reference.source]} names {written}, which is not there. Restore it, or name the "
        "folder where the shards are now with root=."
    )


def _candidates(
    reference: ArchiveName,
    manifest: File,
    root: tuple[Store, str] | None,
    resolve: Callable[[Path], tuple[Store, str]],
) -> Iterator[tuple[Store, str]]:
    """The path as written, then ever shorter ends of it under the root or beside the manifest."""
    written = reference.path or ""
    origin = manifest.path.split("/", 3)[:3]
    if root is None and "://" in written:
        same = written.split("/", 3)[:3] == origin  # then it is read with the manifest's login
        yield (manifest.store, written) if same else resolve(written)
    elif root is None and written.startswith("/") and (own := manifest.store.as_written(written)):
        yield manifest.store, own
    store, base = root or (manifest.store, manifest.folder)
    parts = [part for part in written.split("/") if part not in ("", ".")]
    for dropped in range(len(parts)):
        yield store, joined(base, parts[dropped:])
    if reference.first_file is not None:
        yield store, f"{base}/{shard_stem(manifest.name)}"
        yield store, base
    is_relative = root is None and parts and "://" not in written
    if is_relative and (own := store.as_written("/".join(parts))):
        yield store, own


def _refuse_confusion(
    references: Sequence[ArchiveName],
    shards: Sequence[MelShard | None],
    sources: Sequence[SpeechSource],
) -> None:
    """`en/0.tar` and `de/0.tar` must not be taken for one `0.tar`, nor one shard for two."""
    seen: dict[tuple[int, str], str] = {}
    alone = {source.path for source in sources if not source.is_manifest}
    for reference, shard in zip(references, shards, strict=True):
        if shard is None:
            continue
        if reference.path is not None and shard.path in alone:
            raise ConfigError(
                f"{shard} would be read twice: by itself, and as a shard of "
                f"{sources[reference.source]}. Give only the manifest."
            )
        path = "/" + shard_stem(reference.path or "").lstrip("./")
        other = seen.setdefault((reference.source, shard.path), path)
        if not (path.endswith(other) or other.endswith(path)):
            raise DataError(
                f"{sources[reference.source]} names shards at both {other} and {path}, but only "
                f"{shard} was found. Set root= to the folder above those that tell them apart."
            )


def _only_place(shard: MelShard, wanted: pa.Array, keys: pa.Array) -> np.ndarray:
    """Where each of `wanted` is among `keys`, or -1."""
    first: np.ndarray = pc.index_in(wanted, keys).fill_null(-1).to_numpy()
    if len(keys.unique()) < len(keys):
        last = len(keys) - 1 - pc.index_in(wanted, keys[::-1]).fill_null(len(keys)).to_numpy()
        if len(twice := np.flatnonzero(first != last)):
            raise DataError(
                f"{shard} holds {shown(wanted[twice[0]])}{MEL_SUFFIX} more than once. Keep one, "
                "or tell them apart by folders that the manifest's ids name too."
            )
    return first


def shown(value: pa.Scalar) -> str:
    return str(value.as_py().decode(errors="replace"))
