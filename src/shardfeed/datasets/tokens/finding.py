"""Which files the paths given to `sf.tokens` stand for."""

import json
import re
from collections.abc import Sequence
from itertools import compress

from shardfeed._errors import ConfigError, DataError, some, warn
from shardfeed.formats.metadata import NAME, folder_metadata
from shardfeed.formats.splits import (
    SPLITS,
    VALIDATION,
    MissingSplit,
    has_word,
    in_split,
    relative_paths,
    splits_named,
    splits_of,
)
from shardfeed.formats.tokens import FORMATS, SUFFIXES, TABLE_SUFFIXES, is_side_file, shards_of
from shardfeed.formats.tokens.containers import parsing
from shardfeed.formats.tokens.datatrove import UNSHUFFLED
from shardfeed.formats.tokens.litdata import may_be_chunk, unpacked_name
from shardfeed.storage.files import File, Store, for_each
from shardfeed.storage.paths import Found, Paths, StorageOptions, files_among, find

_FOUND_SUFFIXES = (*SUFFIXES, *TABLE_SUFFIXES)


def find_paths(paths: Paths, storage_options: StorageOptions | None) -> list[Found]:
    return find(paths, _FOUND_SUFFIXES, storage_options, prefix_of=".bin")


def token_files(found: Sequence[Found], split: str | None) -> list[File]:
    """The shards among what was found, in order."""
    chosen: list[list[File]] = []  # by a folder of the split's name
    named: list[list[File]] = []  # still to be chosen by their paths
    for one in _without_side_files(found):
        files = shards_in(one)
        by_name = split is not None and any(has_word(file.name, split) for file in files)
        below = _split_folders(one, split) if one.kind == "folder" and not by_name else []
        if below and (split is not None or not files):
            chosen.append(
                [file for folder in below for file in _required(folder, shards_in(folder))]
            )
            named.append([])
            continue
        if split is None and one.kind != "file":
            _check_one_split(one, _required(one, files))
        chosen.append([])
        named.append(_required(one, files, split))

    paths = [file.path for files in named for file in files]
    kept = iter([True] * len(paths) if split is None else in_split(paths, split))
    files = [
        f for own, rest in zip(chosen, named, strict=True) for f in (*own, *compress(rest, kept))
    ]
    if not files:
        raise MissingSplit(
            f"No file in {paths[0].rpartition('/')[0]} has the word {split!r} in its name or its "
            f"folder's; there is {some(relative_paths(paths))}. Name another split, or leave "
            "split= out and divide the corpus with .split(train=98, val=2)."
        )
    if split is not None:
        _report_passed_over(files, [file for own in named for file in own], split)
    return files


def _report_passed_over(kept: Sequence[File], others: Sequence[File], split: str) -> None:
    """Warn of folders that `split` leaves out whole, though they seem to belong to no other."""
    folders = {file.folder for file in kept}
    left = [file for file in others if file.folder not in folders]
    if not left or split.lower() not in (*SPLITS, *VALIDATION):
        return
    wanted = splits_named(split)
    # One file that is kept shows which folders all of them share.
    splits = splits_of([file.path for file in (*left, kept[0])])[:-1]
    labelled = {file.folder for file, own in zip(left, splits, strict=True) if own}
    if lost := [
        file.path
        for file, own in zip(left, splits, strict=True)
        if own == wanted or (wanted == ("train",) and file.folder not in labelled)
    ]:
        warn(
            f"split={split!r} leaves out {some(lost)}, without that word in the file's own name. "
            "To read such files, list the paths of the split and leave split= out."
        )


def splits_held(found: Found) -> list[str]:
    """The values of `split` that choose among what a path holds. Empty if it is one whole."""
    if files := shards_in(found):
        words = dict.fromkeys(
            word for words in splits_of([f.path for f in files]) for word in words
        )
        return list(words) if len(words) > 1 else []
    return _split_names(found.store, found.path) if found.kind == "folder" else []


def _without_side_files(found: Sequence[Found]) -> list[Found]:
    """A list of all that a folder holds names each shard once, not once more by its index."""
    listed = {one.path for one in found}

    def beside_its_shard(file: File) -> bool:
        return any(f"{file.folder}/{name}" in listed for name in shards_of(file.name))

    return [one for one in found if not (one.kind == "file" and beside_its_shard(one.files[0]))]


def shards_in(found: Found) -> list[File]:
    """The shards that one path stands for, of whatever split."""
    if found.kind == "file":
        file = found.files[0]
        if not file.name.endswith(".idx"):
            return [file]
        if data := file.sibling(file.name[:-4] + ".bin"):
            return [data]
        raise DataError(f"{file} is an index, and its .bin is missing. Put the two side by side.")

    files = [file for file in found.files if not is_side_file(file.name)]
    if any(file.path.endswith(SUFFIXES) for file in files):  # a table beside them does not join
        files = _without_tables(found, files)
    if found.kind == "pattern":
        if files and found.barren:
            warn(
                f"Leaving out {some(found.barren)}, where no token files lie. For those in folders "
                "below, use a pattern such as folder/**/*.bin."
            )
        return _without_repeats(found, _only_described(found, files))

    if metadata := folder_metadata(found.store, found.path):
        written = {name for name in metadata.files if name.endswith(SUFFIXES)}
        if missing := sorted(written - {file.name for file in files}):
            warn(f"{found.path} lacks {some(missing)}, which its {NAME} lists. Copy it again.")
    plain = (
        files and files[0].path.endswith(SUFFIXES) and not any(may_be_chunk(f.name) for f in files)
    )
    names = None if plain else _manifest(found.store, found.path)
    if names is None:
        return _without_repeats(found, _of_one_kind(found, files))
    return _described(found, names, files)


def _without_tables(found: Found, files: list[File]) -> list[File]:
    """A table beside token files is taken to describe them. One in another folder may be data."""
    tables = [file for file in files if file.path.endswith(TABLE_SUFFIXES)]
    if not tables:
        return files
    files = [file for file in files if not file.path.endswith(TABLE_SUFFIXES)]
    folders = {file.folder for file in files if file.path.endswith(SUFFIXES)}
    if apart := [table.path for table in tables if table.folder not in folders]:
        warn(
            f"Leaving out {some(apart)}: {found.path} also matches token files, which tables do "
            "not join. To read both, give a list with a path for each."
        )
    return files


def _required(found: Found, files: list[File], split: str | None = None) -> list[File]:
    if files:
        return files
    if found.kind == "folder" and (names := _split_names(found.store, found.path)):
        choice = f'Choose one, as in split="{names[0]}".'
        if split is None:
            held = "several splits" if len(names) > 1 else "only the folder of a split"
            raise ConfigError(f"{found.path} holds {held} ({', '.join(names)}). {choice}")
        raise MissingSplit(f"{found.path} has no split {split!r}, but {', '.join(names)}. {choice}")
    raise DataError(
        f"{found.path} holds no token files ({', '.join(SUFFIXES)}, Arrow, Parquet or MDS). For "
        "those in folders below, use a pattern such as folder/**/*.bin."
    )


def _manifest(store: Store, folder: str) -> list[str] | None:
    """The shards that the folder's own description lists, if it has one."""
    for format in FORMATS:
        if format.manifest and (names := format.manifest(store, folder)) is not None:
            if outside := [name for name in names if name[:1] == "/" or ".." in name.split("/")]:
                raise DataError(
                    f"The index in {folder} lists {outside[0][:200]!r}, which lies outside that "
                    "folder. Name the shards with a pattern."
                )
            return names
    return None


def _described(found: Found, names: Sequence[str], files: Sequence[File]) -> list[File]:
    """The files that a manifest lists, in its order."""
    present = {file.name: file for file in files}

    def look(name: str) -> File | None:
        return present.get(name) or found.store.stat(f"{found.path}/{name}")

    listed = for_each(look, names)
    if missing := [name for name, file in zip(names, listed, strict=True) if file is None]:
        raise DataError(
            f"{found.path} lacks {some(missing)}, which its index lists. Copy it again, or name "
            "the shards that are there with a pattern."
        )
    unlisted = present.keys() - {*names, *map(unpacked_name, names)}
    if others := [name for name in unlisted if not _is_leftover(name, present)]:
        warn(f"Leaving out {some(sorted(others))}, which the index in {found.path} does not list.")
    return [file for file in listed if file]


def _is_leftover(name: str, others: dict[str, File]) -> bool:
    """Whether a library left this beside its shards: a cache of `map`, or a compressed twin."""
    return name.startswith("cache-") or name.rpartition(".")[0] in others


def _only_described(found: Found, files: list[File]) -> list[File]:
    """A pattern's matches, without what datasets, Mosaic and LitData leave beside their shards."""
    present = {file.path: file for file in files}
    caches = {f.path for f in files if f.name.startswith("cache-") and f.path.endswith(".arrow")}
    left = {path for path in present if ".mds." in path and path.rpartition(".")[0] in present}
    chunks = [f.path for f in files if ".zstd" in f.path and may_be_chunk(f.name)]
    left |= {unpacked_name(path) for path in chunks}.difference(chunks).intersection(present)
    left |= caches if len(caches) < len(files) else set()
    if left:
        warn(
            f"Leaving out {some(relative_paths(sorted(left)))} in {found.path}: such files repeat "
            "the tokens of the others. To read them all the same, list them by name."
        )
    return [file for file in files if file.path not in left]


def _of_one_kind(found: Found, files: list[File]) -> list[File]:
    """Tables of several formats in one folder are likely copies of each other."""
    if not files or files[0].path.endswith(SUFFIXES):
        return files
    kinds = {
        next(f.name for f in FORMATS if file.path.endswith(f.suffixes)): file for file in files
    }
    if len(kinds) > 1:
        names = " and ".join(file.name for file in kinds.values())
        raise ConfigError(f"{found.path} holds both {names}. Choose one format with a pattern.")
    return _only_described(found, files)


def _split_names(store: Store, folder: str) -> list[str]:
    """The folders in `folder` that are splits: a DatasetDict's, or those named like one."""
    if described := store.stat(f"{folder}/dataset_dict.json"):
        with parsing(described, "the list of a DatasetDict's splits"):
            return [name for name in json.loads(described.read())["splits"] if "/" not in name]
    names = sorted(
        filter(splits_named, store.listdir(folder) or ()), key=lambda n: (n != "train", n)
    )
    return [name for name in names if store.is_folder(f"{folder}/{name}")]


def _split_folders(found: Found, split: str | None) -> list[Found]:
    """The folders below that hold `split`; without one, the only split of a DatasetDict."""
    store, folder = found.store, found.path
    if split is None:
        only = not found.files and store.stat(f"{folder}/dataset_dict.json")
        names = _split_names(store, folder) if only else []
        names = names if len(names) == 1 else []
    elif "/" not in split and split != ".." and store.is_folder(f"{folder}/{split}"):
        names = [split]
    else:
        names = [name for name in store.listdir(folder) or () if has_word(name, split)]
        names = sorted(name for name in names if store.is_folder(f"{folder}/{name}"))

    def opened(path: str) -> Found:
        names = [name for name in store.listdir(path) or () if not name.startswith(".")]
        paths = [f"{path}/{name}" for name in names if name.endswith(_FOUND_SUFFIXES)]
        return Found(path, "folder", files_among(store, paths), store)

    return [opened(f"{folder}/{name}") for name in names]


def _check_one_split(found: Found, files: Sequence[File]) -> None:
    """Held-out files that slip into training spoil every evaluation, and nothing would show it."""
    paths = relative_paths([file.path for file in files])
    shapes = set(re.sub("[0-9]+", "0", "\0".join(paths)).split("\0"))  # shards differ in numbers
    if not any(map(splits_named, shapes)):
        return
    examples = dict(zip(splits_of(paths[::-1]), paths[::-1], strict=True))
    if len(examples.keys() - {(), ("train",)}) == 0 or len(examples) == 1:
        return
    message = (
        f"{found.path} holds several splits ({', '.join(sorted(examples.values()))}). "
        'Choose one, with split="train" or a narrower pattern.'
    )
    if found.kind == "folder" and len(examples.keys() - {()}) > 1:
        raise ConfigError(message)
    warn(message)


def _without_repeats(found: Found, files: list[File]) -> list[File]:
    """datatrove leaves its unshuffled files beside the shuffled ones, with the same tokens."""
    own = [file for file in files if file.path.endswith(".ds")]
    shuffled = {file.folder for file in own if UNSHUFFLED not in file.name}
    repeats = {file for file in own if file.name.endswith(UNSHUFFLED) and file.folder in shuffled}
    if not repeats:
        return files
    warn(
        f"Leaving out {some(sorted(file.name for file in repeats))} in {found.path}: the shuffled "
        "files there hold the same tokens. To read them all the same, list them by name."
    )
    return [file for file in files if file not in repeats]
