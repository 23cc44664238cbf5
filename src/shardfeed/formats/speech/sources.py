"""From the paths that users and manifests give to manifests, tars and folders."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from shardfeed._errors import ConfigError, DataError
from shardfeed.formats.metadata import folder_metadata
from shardfeed.formats.speech.audio.clips import AUDIO_SUFFIXES
from shardfeed.formats.splits import splits_named
from shardfeed.storage.files import File, Store, for_each
from shardfeed.storage.paths import Found, Paths, StorageOptions, find, natural

MEL_SUFFIX = ".mel.npy"

_NO_SOURCES = (".npy", ".txt", ".json", ".lab", *AUDIO_SUFFIXES)
_TAR = re.compile(r"\.(tar(\.\w{1,4})?|tgz)$")
_TABLE = re.compile(r"\.(parquet|(jsonl|csv|tsv)(\.(gz|zst|xz|bz2))?)$")


@dataclass(frozen=True)
class Folder:
    """An extracted shard: one file a spectrogram."""

    path: str
    store: Store = field(compare=False, repr=False)
    names: Sequence[str] = field(default=(), compare=False, repr=False)  # if it describes itself

    def __str__(self) -> str:
        return self.path

    def file(self, name: str) -> File | None:
        return self.store.stat(f"{self.path}/{name}")


MelShard = File | Folder  # a tar, or what was extracted from one
MelSource = File | Folder  # a manifest, or a shard that describes itself


def is_manifest(source: MelSource) -> bool:
    return isinstance(source, File) and not _TAR.search(source.name)


def has_tar_header(file: File) -> bool:
    return file.size > 512 and file.read(257, 5) == b"ustar"


def stem(name: str) -> str:
    return _TABLE.sub("", _TAR.sub("", name))


def find_sources(paths: Paths, options: StorageOptions | None) -> list[MelSource]:
    return mel_sources(find(paths, (), options))


def mel_sources(matches: Sequence[Found]) -> list[MelSource]:
    """The manifests that `find` matched, and the shards there that have none."""
    sources: list[MelSource] = []
    for found in matches:
        if found.kind != "folder":
            sources += _unless_indexed(found.files)
        elif inside := _in_folder(found.store, found.path):
            sources += inside
        else:
            raise DataError(
                f"{found.path} holds no manifest, tar or *{MEL_SUFFIX} file. Check the path. "
                "If it is audio, open it apart from the mels; sf.mix can join the two."
            )
    return sources


def _unless_indexed(files: Sequence[File]) -> list[File]:
    """A pattern may match both `a.tar` and its index `a.parquet`."""
    indexed = {stem(file.path) for file in files if is_manifest(file)}
    return [file for file in files if is_manifest(file) or stem(file.path) not in indexed]


def first_source(found: Found) -> MelSource | None:
    """What `mel_sources` would begin with, whether or not it turns out to hold mels."""
    if found.kind == "folder":
        return _first_in(found.store, found.path, 0)
    return next(iter(_unless_indexed(found.files)), None)


def _first_in(store: Store, path: str, depth: int) -> MelSource | None:
    chosen, own = _entries(store, path, depth)
    inside = (
        store.stat(f"{path}/{name}")
        if _is_file(name)
        else _first_in(store, f"{path}/{name}", depth + 1)
        for name in chosen
    )
    return own or next(filter(None, inside), None)


def _in_folder(store: Store, path: str, depth: int = 0) -> list[MelSource]:
    def look(name: str) -> list[MelSource]:
        if not _is_file(name):
            return _in_folder(store, f"{path}/{name}", depth + 1)
        if file := store.stat(f"{path}/{name}"):
            return [file]
        raise DataError(f"{path}/{name} is a broken link or not a regular file. Fix or remove it.")

    chosen, own = _entries(store, path, depth)
    found = {
        name: inside for name, inside in zip(chosen, for_each(look, chosen), strict=True) if inside
    }
    _refuse_mixture(path, [*found])
    return [*filter(None, [own]), *(source for inside in found.values() for source in inside)]


def _entries(store: Store, path: str, depth: int) -> tuple[list[str], Folder | None]:
    """The names in a folder that may be sources, and the folder itself if it is one."""
    listed = [name for name in store.listdir(path) or () if not name.startswith(".")]
    if not listed or depth > 16:
        return [], None
    folder_metadata(store, path)  # refuses a folder that is still being written
    names = sorted((n for n in listed if not n.endswith(_NO_SOURCES)), key=natural)
    tables = [name for name in names if _TABLE.search(name)]
    shards = {stem(name): name for name in names if not _TABLE.search(name)}  # a.tar, not a/
    shards |= {name[:-4]: name for name in names if name.endswith(".tar")}  # nor a.tar.gz
    whole = [name for name in tables if stem(name) not in shards]
    if whole:
        chosen = [name for name in whole if stem(name) == "manifest"] or whole
    else:
        chosen = [*(shards | {stem(name): name for name in tables}).values()]
        chosen += [name for name in tables if name not in chosen]
    is_shard = not whole and any(name.endswith(MEL_SUFFIX) for name in listed)
    return chosen, Folder(path, store, sorted(listed)) if is_shard else None


def _is_file(name: str) -> bool:
    return bool(_TAR.search(name) or _TABLE.search(name))


def _refuse_mixture(path: str, names: Sequence[str]) -> None:
    splits = {words: name for name in names if (words := splits_named(name))}
    stems: dict[str, str] = {}
    twins = [(twin, n) for n in names if (twin := stems.setdefault(stem(n), n)) != n]
    if len(splits) > 1 or twins:
        first, second, *_ = twins[0] if twins else splits.values()
        raise ConfigError(
            f"{path} holds both {first} and {second}, which would be read as one dataset. "
            "Name the files that you mean, or give a list or a pattern."
        )


def shard_at(store: Store, path: str, first_file: str | None) -> MelShard | None:
    if first_file is not None:
        return Folder(path, store) if store.stat(f"{path}/{first_file}") else None
    bare = _TAR.sub("", path)
    if file := store.stat(f"{bare}.tar"):
        return file
    if store.is_folder(bare):
        return Folder(bare, store)
    return store.stat(path)
